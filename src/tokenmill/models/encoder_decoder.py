"""What encoder-decoders share: cross-attention, and an encoder that ends by writing its KV."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tokenmill.backends.interface import Rows
from tokenmill.backends.layers import Attention, Matrix, Norm
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.config import Config, unsupported
from tokenmill.models.decoder import Decoder, Layer, Mlp, SelfAttention, Sublayer
from tokenmill.models.encoder_layers import ACTIVATIONS


@dataclass(frozen=True)
class CrossAttention:
    """A decoder's attention to the source. The encoder runs the keys' and values' products."""

    query: Matrix
    key: Matrix
    value: Matrix
    op: Attention
    output: Matrix

    @classmethod
    def like(cls, layer: SelfAttention, longest_source: int) -> "CrossAttention":
        query, key, value = layer.inputs
        op = replace(layer.op, causal=False, cross=True, bias=None, longest_source=longest_source)
        return cls(query, key, value, op, layer.output)

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        x = ops.cross_attention(self.op, ops.linear(x, self.query))
        return ops.linear(x, self.output, residual=residual)

    def write(self, ops: Ops, states: Value) -> Value:
        both = ops.linear(states, self.key, self.value)
        return ops.write_source(self.op, *both.split(*self.op.widths[1:]))


@dataclass(frozen=True)
class Features:
    """An encoder's input where that is no text: an array of one shape, and how it becomes rows."""

    shape: tuple[int, int]
    width: int  # Of a row.
    rows: Callable[[Rows], Rows]


@dataclass(frozen=True)
class SourceEncoder:
    """From a source's tokens or features to the KV that each of the `readers` attends to."""

    input: Matrix | Features
    sublayers: Sequence[Sublayer]
    readers: Sequence[CrossAttention]
    embedding_scale: float = 1.0

    def forward(self, ops: Ops) -> Value:
        if isinstance(self.input, Features):
            x = ops.features(self.input.width)
        else:
            x = ops.embed(self.input, scale=self.embedding_scale)
        for sublayer in self.sublayers:
            ops.pause()
            x = sublayer.forward(ops, x)
        for reader in self.readers:
            written = reader.write(ops, x)
            ops.pause()
        return written


@dataclass(frozen=True, kw_only=True)
class EncoderDecoder(Decoder):
    """A decoder, and the encoder of the source that it attends to."""

    encoder: SourceEncoder


@dataclass(frozen=True)
class Normalise:
    """A `Sublayer` that is only a norm."""

    norm: Norm

    def forward(self, ops: Ops, stream: Value) -> Value:
        return ops.norm(stream, self.norm)


@dataclass(frozen=True)
class Positions:
    """A `Sublayer` that adds learned positions, which start at row `offset` of their table."""

    table: Matrix
    offset: int = 0

    def forward(self, ops: Ops, stream: Value) -> Value:
        return ops.embed(self.table, "position", offset=self.offset, residual=stream)


class Half:
    """Builds the encoder's or the decoder's layers, under the names that BART and Whisper share."""

    def __init__(self, config: Config, side: str, key_bias: bool = True) -> None:
        self._config, self._side, self._key_bias = config, side, key_bias
        self.hidden, self._heads = config.size("d_model"), config.size(f"{side}_attention_heads")
        if self.hidden % (2 * self._heads):
            raise unsupported(f"{self._heads} heads in a d_model of {self.hidden}")

    def matrix(self, name: str, outputs: int, inputs: int, bias: bool = True) -> Matrix:
        return Matrix(f"model.{self._side}.{name}", outputs, inputs, bias)

    def table(self, name: str, rows: int) -> Matrix:
        return self.matrix(name, rows, self.hidden, bias=False)

    def norm(self, name: str) -> Norm:
        return Norm(f"model.{self._side}.{name}", self.hidden, 1e-5, centred=True)

    def layers(self, longest_source: int = 0) -> list[tuple[Norm, Layer]]:
        """Attention, in the decoder cross-attention, and an MLP, in turn. Each has its norm."""
        config, found = self._config, list[tuple[Norm, Layer]]()
        inner = config.size(f"{self._side}_ffn_dim")
        activation = config.choice("activation_function", "gelu", ACTIVATIONS)
        for index in range(config.size(f"{self._side}_layers", most=1024)):
            name = f"layers.{index}"
            own = self._attention(f"{name}.self_attn")
            found.append((self.norm(f"{name}.self_attn_layer_norm"), own))
            if longest_source:
                cross = CrossAttention.like(self._attention(f"{name}.encoder_attn"), longest_source)
                found.append((self.norm(f"{name}.encoder_attn_layer_norm"), cross))
            up = self.matrix(f"{name}.fc1", inner, self.hidden)
            mlp = Mlp((up,), activation, self.matrix(f"{name}.fc2", self.hidden, inner))
            found.append((self.norm(f"{name}.final_layer_norm"), mlp))
        return found

    def _attention(self, name: str) -> SelfAttention:
        hidden, heads = self.hidden, self._heads
        *inputs, output = (
            self.matrix(f"{name}.{part}_proj", hidden, hidden, part != "k" or self._key_bias)
            for part in ("q", "k", "v", "out")
        )
        op = Attention(heads, heads, hidden // heads, None, causal=self._side == "decoder")
        return SelfAttention(tuple(inputs), op, output)


def readers(layers: Sequence[tuple[Norm, Layer]]) -> list[CrossAttention]:
    return [layer for _, layer in layers if isinstance(layer, CrossAttention)]
