"""Several residual streams, which each layer mixes by a doubly stochastic matrix of its own."""

from dataclasses import dataclass

from tokenmill.backends.layers import Matrix, Norm
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value, parameter, total
from tokenmill.models.decoder import Layer
from tokenmill.models.parts import Parts


@dataclass(frozen=True)
class HyperConnection:
    """A `Sublayer`. Its tensors are `name_fn`, `name_base` and `name_scale`.

    With no body, it only gives what a body would read.
    """

    name: str
    count: int
    norm_epsilon: float
    epsilon: float
    rounds: int  # Of Sinkhorn's.
    body: tuple[Norm, Layer] | None

    def forward(self, ops: Ops, stream: Value) -> Value:
        count, hidden = self.count, stream.width // self.count
        sizes = [count, count, count * count] if self.body else [count]
        matrix = Matrix(f"{self.name}_fn", sum(sizes), stream.width, precise=True)
        scales = parameter(f"{self.name}_scale", len(sizes))
        logits = ops.linear(stream.normalised(stream.width, self.norm_epsilon), matrix)
        logits *= scales.take([part for part, size in enumerate(sizes) for _ in range(size)])
        reads, *rest = (logits + parameter(f"{self.name}_base", sum(sizes))).split(*sizes)

        streams = stream.split(*[hidden] * count)
        reads = reads.sigmoid() + self.epsilon
        x = total(own * reads.take([i]) for i, own in enumerate(streams))
        if not self.body:
            return x
        (norm, body), (writes, mix) = self.body, rest
        x = body.forward(ops, ops.norm(x, norm), None)

        mix = ops.computed(mix.softmax(count) + self.epsilon)
        for _ in range(2 * self.rounds - 1):  # An odd number, so a row is then a new stream's.
            mix = mix.balanced(self.epsilon)
        columns = (mix.take(range(i, mix.width, count)).spread(hidden) for i in range(count))
        kept = total(own.tile(count) * share for own, share in zip(streams, columns, strict=True))
        return ops.computed((writes.sigmoid() * 2).spread(hidden) * x.tile(count) + kept)


def hyper_connection(parts: Parts, name: str, body: tuple[Norm, Layer] | None) -> HyperConnection:
    config = parts.config
    return HyperConnection(
        name,
        config.size("hc_mult", 4, most=8),
        config.number("rms_norm_eps", 1e-6),
        config.number("hc_eps", 1e-6),
        config.size("hc_sinkhorn_iters", 20, most=50),
        body,
    )
