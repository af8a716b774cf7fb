"""Nemotron-H and Nemotron 3: each layer is just one of Mamba-2, attention, an MLP or experts."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tokenmill.backends.layers import Matrix
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.config import Config
from tokenmill.models.decoder import Branch, Decoder, Layer, Mlp
from tokenmill.models.mamba import mamba2
from tokenmill.models.parts import EXPERT_SIZE, FULL, LINEAR, Parts
from tokenmill.models.routing import CORRECTION_BIAS, RoutedMoE, routed_moe

_UNGATED = "up_proj", "down_proj"


@dataclass(frozen=True)
class LatentMoE:
    """Routed experts that work on a narrower row. The router and the shared one read the whole."""

    mixture: RoutedMoE
    into_latent: Matrix
    out_of_latent: Matrix

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        scores, weights = self.mixture.router.forward(ops, x)
        if self.mixture.shared:
            residual = self.mixture.shared.forward(ops, x, residual)
        x = ops.experts(ops.linear(x, self.into_latent), scores, self.mixture.experts, weights)
        return ops.linear(x, self.out_of_latent, residual=residual)


def nemotron_h(config: Config) -> Decoder:
    config = config.with_defaults(num_key_value_heads=8, head_dim=128, max_position_embeddings=4096)
    config.require("mamba_hidden_act", "silu")
    config.require("mlp_hidden_act", "relu2")
    config.require("sliding_window", None)
    kinds = config.items("layers_block_type") or [*str(config.get("hybrid_override_pattern", ""))]
    renamed = {
        "layers_block_type": kinds,
        "num_hidden_layers": len(kinds),
        "rms_norm_eps": config.get("layer_norm_epsilon", 1e-5),
        "mamba_n_heads": config.size("mamba_num_heads", 128),
        "mamba_d_head": config.size("mamba_head_dim", 64, most=256),
        "mamba_d_state": config.size("ssm_state_size", 128, most=256),
        "mamba_proj_bias": config.get("use_bias"),
    }
    unless_given = {
        "mamba_n_groups": config.size("n_groups", 8),
        "mamba_d_conv": config.size("conv_kernel", 4, most=16),
        "mamba_conv_bias": config.get("use_conv_bias"),
        "time_step_limit": config.get("mamba_dt_limit"),
    }
    parts, branches = Parts(Config(unless_given | config.values | renamed)), list[Branch]()
    for layer in parts.layers:
        build = parts.kind(layer, "layers_block_type", _MIXERS, _mlp)
        mixer = build(parts, parts.name(layer, "mixer"))
        branches.append(Branch(parts.norm_in(layer, "norm"), mixer))
    return replace(parts.around(branches), norm=parts.norm("model.norm_f"))


def _attention(parts: Parts, name: str) -> Layer:
    return parts.named_attention(name, rotates=False)


def _mlp(parts: Parts, name: str, size: str = "intermediate_size") -> Mlp:
    bias = bool(parts.config.get("mlp_bias"))
    return replace(parts.named_mlp(name, size=size, bias=bias, names=_UNGATED), function="relu2")


def _mixture(parts: Parts, name: str) -> Layer:
    config, hidden, bias = parts.config, parts.hidden, bool(parts.config.get("mlp_bias"))
    config.require("n_shared_experts", 1)
    width, inner = config.size("moe_latent_size", hidden), config.size(EXPERT_SIZE)
    routed = routed_moe(parts, name, CORRECTION_BIAS, size=inner, names=_UNGATED, width=width)
    shared = _mlp(parts, f"{name}.shared_experts", "moe_shared_expert_intermediate_size")
    mixture = RoutedMoE(routed.router, replace(routed.experts, gate="relu2"), shared)
    if config.get("moe_latent_size") is None:
        return mixture
    return LatentMoE(
        mixture,
        Matrix(f"{name}.fc1_latent_proj", width, hidden, bias),
        Matrix(f"{name}.fc2_latent_proj", hidden, width, bias),
    )


_MIXERS: dict[str, Callable[[Parts, str], Layer]] = {
    **dict.fromkeys(("M", "mamba", LINEAR), mamba2),
    **dict.fromkeys(("*", "attention", FULL), _attention),
    **dict.fromkeys(("-", "mlp"), _mlp),
    **dict.fromkeys(("E", "moe"), _mixture),
}
