"""Granite: Llama with multipliers. Granite 4 may have Mamba-2 layers, and experts."""

from dataclasses import dataclass, replace

from tokenmill.backends.layers import Matrix
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, Layer, Mlp, MoE, SelfAttention
from tokenmill.models.mamba import IS_MAMBA, mamba2
from tokenmill.models.parts import Parts

_MULTIPLIERS = (
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "logits_scaling",
)


@dataclass(frozen=True)
class ScaledSum:
    """A `Layer` that adds up the results of others, and scales the sum."""

    layers: tuple[Layer, ...]
    scale: float

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        result = None
        for layer in self.layers:
            result = layer.forward(ops, x, result)
        assert result and residual
        return ops.computed(residual + result * self.scale)


def granite(config: Config) -> Decoder:
    parts, scale = Parts(config, honours=_MULTIPLIERS), config.number("residual_multiplier", 1)
    bias = bool(config.get("mlp_bias"))
    model = parts.decoder(
        lambda layer: _attention(parts, layer),
        lambda layer: replace(parts.mlp(layer, bias), scale=scale),
    )
    return _scaled(model, config)


def granite_hybrid(config: Config) -> Decoder:
    config = config.with_defaults(
        num_local_experts=8, mamba_n_heads=128, mamba_n_groups=1, mamba_d_state=256
    )
    config.require("hidden_act", "silu")
    config.require("normalization_function", "rmsnorm")
    if config.get("mamba_d_head", "auto") == "auto":
        inner = config.size("mamba_expand", 2) * config.size("hidden_size")
        config = config.with_values(mamba_d_head=inner // config.size("mamba_n_heads"))
    parts, scale = Parts(config, honours=_MULTIPLIERS), config.number("residual_multiplier", 1)
    rotates = config.choice("position_embedding_type", "nope", {"rope": True, "nope": False})

    def mixer(layer: int) -> Layer:
        if parts.kind(layer, "layer_types", IS_MAMBA, True):
            return ScaledSum((mamba2(parts, parts.name(layer, "mamba")),), scale)
        return _attention(parts, layer, rotates)

    return _scaled(parts.decoder(mixer, lambda layer: _feed_forward(parts, layer, scale)), config)


def _attention(parts: Parts, layer: int, rotates: bool = True) -> SelfAttention:
    config = parts.config
    mixer = parts.attention(layer, rotates=rotates)
    mixer = mixer.changed(scale=config.number("attention_multiplier", 1))
    return replace(mixer, scale=config.number("residual_multiplier", 1))


def _feed_forward(parts: Parts, layer: int, scale: float) -> Layer:
    name = parts.name(layer, "shared_mlp")
    inner = parts.config.size("shared_intermediate_size", 1024)
    both = Matrix(f"{name}.input_linear", 2 * inner, parts.hidden)
    shared = Mlp((both,), parts.gate, Matrix(f"{name}.output_linear", parts.hidden, inner))
    if not parts.config.get("num_local_experts"):
        return replace(shared, scale=scale)
    routed = parts.routed(parts.name(layer, "block_sparse_moe"), "router")
    return ScaledSum((shared, MoE([routed])), scale)


def _scaled(model: Decoder, config: Config) -> Decoder:
    embedding, *_, divisor = (config.number(name, 1) for name in _MULTIPLIERS)
    return replace(model, embedding_scale=embedding, logit_scale=1 / divisor)
