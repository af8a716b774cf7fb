"""The layer that text and image encoders share: full attention, layer norms and a GELU."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenmill.backends.layers import Activation, Attention, Matrix, Norm
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.config import Config, unsupported

ACTIVATIONS: Mapping[str, Activation] = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class Block:
    qkv: tuple[Matrix, ...]
    attention: Attention
    output: Matrix
    attention_norm: Norm
    up: Matrix
    activation: Activation
    down: Matrix
    mlp_norm: Norm

    def attend(self, ops: Ops, x: Value, residual: Value) -> Value:
        parts = ops.linear(x, *self.qkv).split(*self.attention.widths)
        attended = ops.attention(self.attention, *parts)
        return ops.linear(attended, self.output, residual=residual)

    def mlp(self, ops: Ops, x: Value, residual: Value) -> Value:
        return ops.linear(ops.activated(x, self.up, self.activation), self.down, residual=residual)


def layer_norm(config: Config, name: str) -> Norm:
    return Norm(name, config.size("hidden_size"), config.number("layer_norm_eps"), centred=True)


def blocks(config: Config, prefix: str, parts: tuple[str, ...]) -> list[Block]:
    """`parts` names Q, K, V, the output, its norm, up, down, and their norm."""
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads = config.size("num_attention_heads")
    if hidden % (2 * heads):
        raise unsupported(f"{heads} heads in a hidden_size of {hidden}")

    def block(index: int) -> Block:
        *qkv, output, first, up, down, second = (f"{prefix}.{index}.{part}" for part in parts)
        return Block(
            qkv=tuple(Matrix(name, hidden, hidden, bias=True) for name in qkv),
            attention=Attention(heads, heads, hidden // heads, rotary=None, causal=False),
            output=Matrix(output, hidden, hidden, bias=True),
            attention_norm=layer_norm(config, first),
            up=Matrix(up, inner, hidden, bias=True),
            activation=config.choice("hidden_act", "gelu", ACTIVATIONS),
            down=Matrix(down, hidden, inner, bias=True),
            mlp_norm=layer_norm(config, second),
        )

    return list(map(block, range(config.size("num_hidden_layers", most=1024))))
