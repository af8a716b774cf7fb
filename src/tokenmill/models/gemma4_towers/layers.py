"""What Gemma 4's towers share."""

from dataclasses import dataclass
from typing import Self

from tokenmill.backends.layers import Matrix
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value, parameter
from tokenmill.models.config import Config

EPSILON = 1e-6  # Of norms, unless a config says otherwise.


def sides(vision: Config) -> tuple[int, int]:
    """A patch's in pixels, and a token's in patches."""
    return vision.size("patch_size", 16, most=256), vision.size("pooling_kernel_size", 3, most=16)


@dataclass(frozen=True)
class Linear:
    """A product whose inputs and results may be held within the bounds that training had."""

    name: str
    outputs: int
    inputs: int
    is_clipped: bool

    def __call__(self, ops: Ops, x: Value) -> Value:
        matrix = Matrix(f"{self.name}.linear", self.outputs, self.inputs)
        return self._clipped(ops.linear(self._clipped(x, "input"), matrix), "output")

    def _clipped(self, x: Value, side: str) -> Value:
        if not self.is_clipped:
            return x
        low, high = (parameter(f"{self.name}.{side}_{end}") for end in ("min", "max"))
        return (x.at_least(low) * -1).at_least(high.tile(x.width) * -1) * -1


@dataclass(frozen=True)
class Embedder:
    """From a tower's states to the decoder's embeddings."""

    projection: Matrix
    epsilon: float

    @classmethod
    def of(cls, config: Config, tower: str, outputs: int, inputs: int) -> Self:
        projection = Matrix(f"model.embed_{tower}.embedding_projection", outputs, inputs)
        return cls(projection, config.number("rms_norm_eps", EPSILON))

    def __call__(self, ops: Ops, x: Value) -> Value:
        return ops.linear(x.normalised(x.width, self.epsilon), self.projection)

    def forward(self, ops: Ops) -> Value:
        return self(ops, ops.features(self.projection.inputs))
