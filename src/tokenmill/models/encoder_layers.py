"""The layers that text and image encoders share: full attention, layer norms and a GELU."""

from collections.abc import Mapping

from tokenmill.backends.layers import Activation, Attention, Gate, Matrix, Norm
from tokenmill.models.config import Config, unsupported
from tokenmill.models.decoder import Layer, Mlp, SelfAttention

ACTIVATIONS: Mapping[str, Activation] = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
GATES: Mapping[str, Gate] = {"gelu": "exact_geglu", "gelu_pytorch_tanh": "geglu", "silu": "swiglu"}


def layer_norm(config: Config, name: str) -> Norm:
    return Norm(name, config.size("hidden_size"), config.number("layer_norm_eps"), centred=True)


def full_attention(config: Config) -> Attention:
    """With heads that share the hidden size out, and no rotary."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    if hidden % (2 * heads):
        raise unsupported(f"{heads} heads in a hidden_size of {hidden}")
    return Attention(heads, heads, hidden // heads, rotary=None, causal=False)


def encoder_layers(config: Config, prefix: str, parts: tuple[str, ...]) -> list[tuple[Layer, Norm]]:
    """Attention and MLPs in turn, each with its norm.

    `parts` names Q, K, V, the output, its norm, up, down, and their norm.
    """
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    found = list[tuple[Layer, Norm]]()
    for index in range(config.size("num_hidden_layers", most=1024)):
        *qkv, output, first, up, down, second = (f"{prefix}.{index}.{part}" for part in parts)
        attention = SelfAttention(
            tuple(Matrix(name, hidden, hidden, bias=True) for name in qkv),
            full_attention(config),
            Matrix(output, hidden, hidden, bias=True),
        )
        mlp = Mlp(
            (Matrix(up, inner, hidden, bias=True),),
            config.choice("hidden_act", "gelu", ACTIVATIONS),
            Matrix(down, hidden, inner, bias=True),
        )
        found += (attention, layer_norm(config, first)), (mlp, layer_norm(config, second))
    return found
