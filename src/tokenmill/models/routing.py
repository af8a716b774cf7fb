"""Mixtures in DeepSeek's manner, which many others have taken up.

Each expert gets an affinity of its own. A bias then steers which are chosen, but not their weights.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.backends.layers import Experts, Matrix
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value, parameter
from tokenmill.models.config import unsupported
from tokenmill.models.decoder import Layer
from tokenmill.models.parts import EXPERT_SIZE, Parts

_AFFINITIES: Mapping[str, Callable[[Value], Value]] = {
    "sigmoid": Value.sigmoid,
    "softmax": lambda logits: logits.softmax(logits.width),
    "sqrtsoftplus": lambda logits: logits.apply("softplus").apply("sqrt"),
}
_SHUT_OUT = 1e30
CORRECTION_BIAS = "gate.e_score_correction_bias"


@dataclass(frozen=True)
class Router:
    """Scores a token's experts, and weighs those that the scores choose."""

    matrix: Matrix
    affinity: Callable[[Value], Value]
    bias: str | None
    chosen: int
    groups: int = 1
    chosen_groups: int = 1  # A group's score is the sum of its best two experts'.
    epsilon: float | None = 1e-20  # With one, the weights are divided by their sum plus this.
    scale: float = 1.0

    def forward(self, ops: Ops, x: Value) -> tuple[Value, Value]:
        """Each expert's score and weight."""
        count, size = self.matrix.outputs, self.matrix.outputs // self.groups
        affinities = ops.computed(self.affinity(ops.linear(x, self.matrix)))
        scores: Value = affinities
        if self.bias:
            scores += parameter(self.bias, count)
        if self.chosen_groups < self.groups:
            scores = ops.computed(scores)
            best = (scores * scores.top(size, 2)).mean(size).take(range(0, count, size))
            scores += (best.top(self.groups, self.chosen_groups).spread(size) - 1) * _SHUT_OUT
        scores = ops.computed(scores)
        return scores, self.weights(affinities * scores.top(count, self.chosen))

    def weights(self, affinities: Value) -> Value:
        """From affinities that are 0 for all but the chosen."""
        if self.epsilon is not None:
            affinities /= affinities.sum(affinities.width) + self.epsilon
        return affinities * self.scale


@dataclass(frozen=True)
class RoutedMoE:
    """Experts that a `Router` chooses, beside any that every token takes."""

    router: Router
    experts: Experts
    shared: Layer | None = None

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        scores, weights = self.router.forward(ops, x)
        if self.shared:
            residual = self.shared.forward(ops, x, residual)
        return ops.experts(x, scores, self.experts, weights, residual=residual)


def routed_moe(
    parts: Parts, name: str, bias: str | None, epsilon: float = 1e-20, **settings: Any
) -> RoutedMoE:
    """With no shared expert yet. `bias` is within the module, and the settings are an expert's."""
    matrix, experts = parts.routed(name, "gate", "given", **settings)
    config, groups = parts.config, parts.config.size("n_group", 1, most=matrix.outputs)
    chosen_groups = config.size("topk_group", 1, most=min(groups, 64))
    size, uneven = divmod(matrix.outputs, groups)
    if uneven or experts.chosen > chosen_groups * size or (size == 1 and chosen_groups < groups):
        raise unsupported(f"{experts.chosen} of {matrix.outputs} experts, in n_group={groups}")
    config.require("topk_method", "noaux_tc")
    router = Router(
        matrix,
        config.choice("scoring_func", "sigmoid", _AFFINITIES),
        bias and f"{name}.{bias}",
        experts.chosen,
        groups,
        chosen_groups,
        epsilon if config.get("norm_topk_prob", True) else None,
        config.number("routed_scaling_factor", 1),
    )
    return RoutedMoE(router, experts)


def mixture(parts: Parts, layer: int) -> Layer:
    """A layer's MLP, under DeepSeek V3's names and settings."""
    config, name = parts.config, parts.name(layer, "mlp")
    is_dense = layer < config.size("first_k_dense_replace", 0, least=0)
    config.require("moe_layer_freq", 1)
    if parts.kind(layer, "mlp_layer_types", {"dense": True, "sparse": False}, is_dense):
        return parts.mlp(layer)
    inner = config.size(EXPERT_SIZE)
    routed = routed_moe(parts, name, CORRECTION_BIAS, size=inner)
    if not (shared := config.size("n_shared_experts", 1, least=0)):
        return routed
    return replace(routed, shared=parts.named_mlp(f"{name}.shared_experts", size=shared * inner))
