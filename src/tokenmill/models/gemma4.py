"""Gemma 4: wider heads in the global layers, and as it is set, an embedding for each layer, layers
that share KV, keys that serve as values, and experts beside the MLP.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

from tokenmill.backends.layers import Experts, Matrix, Norm
from tokenmill.backends.lookups import Lookup
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value, parameter
from tokenmill.models.config import Config, unsupported
from tokenmill.models.decoder import Branch, Decoder, Mlp, SelfAttention, Sublayer
from tokenmill.models.parts import EXPERT_SIZE, FULL, SLIDING, Parts
from tokenmill.models.rows import normed

MEDIA_TOKENS = "media_token_ids"  # A setting of ours. For each layer, they embed as padding does.
_DEFAULTS = {
    "vocab_size": 262_144,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
}
_ROPES = {
    SLIDING: {"rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


@dataclass(frozen=True)
class NormedAttention:
    """Attention with normalised values. With no matrix for them, the keys' serves.

    With none for the keys either, it reads the cache of the last layer of its `kind` that has one.
    """

    plain: SelfAttention
    kind: str

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        op, inputs = self.plain.op, self.plain.inputs
        query, *kv = ops.linear(x, *inputs).split(*op.widths[: len(inputs)])
        if op.key_norm:
            value = kv[-1].normalised(op.head_dim, op.key_norm.epsilon)
            x = ops.shared[self.kind] = ops.attention(op, query, kv[0], value)
        else:
            x = ops.shared_attention(op, query, ops.shared[self.kind])
        return ops.linear(x, self.plain.output, residual=residual)


@dataclass(frozen=True)
class MlpAndExperts:
    """A `Layer` on the stream itself: the MLP, the router and the experts each norm it."""

    mlp: tuple[Norm, Mlp, Norm]
    experts: tuple[Norm, Experts, Norm]
    router_name: str
    router: Matrix

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        before, mlp, after = self.mlp
        residual = ops.norm(mlp.forward(ops, ops.norm(x, before), None), after, residual=residual)
        (before, experts, after), count = self.experts, self.router.outputs
        gains = parameter(f"{self.router_name}.scale", x.width)
        scaled = x.normalised(x.width, before.epsilon) * gains
        scores = ops.linear(scaled, self.router, scale=1 / math.sqrt(x.width))
        terms = (scores - scores.largest(count)).apply("exp") * scores.top(count, experts.chosen)
        per_expert = parameter(f"{self.router_name}.per_expert_scale", count)
        weights = terms / terms.sum(count) * per_expert
        x = ops.experts(ops.norm(x, before), scores, experts, weights)
        return ops.norm(x, after, residual=residual)


@dataclass(frozen=True)
class LayerEmbeddings:
    """A `Sublayer` that leaves each layer its input: a token's own, and a view of its embedding."""

    table: Lookup
    projection: Matrix
    norm: Norm

    def forward(self, ops: Ops, stream: Value) -> Value:
        own = ops.lookup(self.table) * math.sqrt(self.norm.size)
        projected = ops.linear(stream, self.projection, scale=1 / math.sqrt(stream.width))
        both = (normed(projected, self.norm) + own) * math.sqrt(0.5)
        ops.shared[LayerEmbeddings] = ops.computed(both)
        return stream


@dataclass(frozen=True)
class LayerInput:
    columns: range
    gate: Matrix
    output: Matrix

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        gate = ops.expand(x, (self.gate,), "gelu_tanh")
        x = gate * ops.shared[LayerEmbeddings].take(self.columns)
        return ops.linear(x, self.output, residual=residual)


@dataclass(frozen=True)
class Scaling:
    name: str

    def forward(self, ops: Ops, stream: Value) -> Value:
        return ops.computed(stream * parameter(self.name, 1))


def gemma4(config: Config) -> Decoder:
    config = config.with_defaults(
        max_position_embeddings=131_072, sliding_window=512, hidden_size_per_layer_input=256
    )
    return _gemma4(config)


def gemma4_unified(config: Config) -> Decoder:
    return _gemma4(config.with_defaults(max_position_embeddings=262_144, sliding_window=1024))


def _gemma4(config: Config) -> Decoder:
    config = config.with_defaults(**_DEFAULTS)
    parts, sublayers = _parts(config, SLIDING), list[Sublayer]()
    hidden, count = parts.hidden, len(parts.layers)
    kinds = [_kind(parts, layer) for layer in parts.layers]
    first_shared = count - config.size("num_kv_shared_layers", 0, least=0, most=count - 1)
    if set(kinds) != set(kinds[:first_shared]):
        raise unsupported("num_kv_shared_layers with no earlier layer of the same type")
    if size := config.size("hidden_size_per_layer_input", 0, least=0):
        rows = config.size("vocab_size_per_layer_input", 262_144, least=config.size("vocab_size"))
        padding = config.size("pad_token_id", 0, least=0, most=rows - 1)
        aliases = tuple((token, padding) for token in config.items(MEDIA_TOKENS))
        table = Lookup(Matrix("model.embed_tokens_per_layer", rows, count * size), aliases=aliases)
        projection = Matrix("model.per_layer_model_projection", count * size, hidden)
        norm = parts.norm("model.per_layer_projection_norm", size)
        sublayers.append(LayerEmbeddings(table, projection, norm))
    for layer, kind in enumerate(kinds):
        sublayers += _layer(_parts(config, kind, layer), layer, kind, layer >= first_shared)
    cap = config.optional("final_logit_softcapping")
    return replace(parts.around(sublayers), embedding_scale=math.sqrt(hidden), logit_cap=cap)


def _kind(parts: Parts, layer: int) -> str:
    slides = parts.is_of_kind(layer, SLIDING, (layer + 1) % 6 > 0)
    return SLIDING if slides and layer + 1 < len(parts.layers) else FULL


def _parts(config: Config, kind: str, layer: int | None = None) -> Parts:
    """With the settings of one layer."""
    own = {
        "hidden_act": config.get("hidden_activation", "gelu_pytorch_tanh"),
        "num_experts_per_tok": config.get("top_k_experts"),
        "rope_parameters": config.part("rope_parameters").get(kind, _ROPES[kind]),
    }
    if config.get("use_bidirectional_attention") == "vision":  # Text is causal.
        own["use_bidirectional_attention"] = False
    if config.get("per_layer_config") is not None:
        layers = config.part("per_layer_config")
        for key in (key for key in layers.values if key.isdecimal() and int(key) == layer):
            own |= layers.part(key).values
    elif kind == FULL:
        own["head_dim"] = config.get("global_head_dim", 512)
        if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = config.get("num_global_key_value_heads")
    return Parts(config.with_values(**own), honours=["final_logit_softcapping"])


def _layer(parts: Parts, layer: int, kind: str, shares: bool) -> list[Sublayer]:
    config, hidden, norm = parts.config, parts.hidden, partial(parts.norm_in, layer)
    window = parts.window(layer) if kind == SLIDING else None
    plain = parts.attention(layer, qk_norm=True, window=window)
    matrices = 1 if shares else 2 if kind == FULL and config.get("attention_k_eq_v") else 3
    # Only the sliding layers heed an image that attends both ways.
    key_norm, both_ways = None if shares else plain.op.key_norm, kind == SLIDING
    plain = plain.changed(scale=1.0, key_norm=key_norm, both_ways=both_ways)
    attention = NormedAttention(replace(plain, inputs=plain.inputs[:matrices]), kind)
    sublayers: list[Sublayer] = [
        Branch(norm("input_layernorm"), attention, norm("post_attention_layernorm")),
        _feed_forward(parts, layer, is_double=shares and bool(config.get("use_double_wide_mlp"))),
    ]
    if size := config.size("hidden_size_per_layer_input", 0, least=0):
        if parts.gate != "geglu":
            raise unsupported("embeddings for each layer with a hidden_activation other than GELU")
        gate = Matrix(parts.name(layer, "per_layer_input_gate"), size, hidden)
        output = Matrix(parts.name(layer, "per_layer_projection"), hidden, size)
        own = LayerInput(range(layer * size, (layer + 1) * size), gate, output)
        sublayers.append(Branch(None, own, norm("post_per_layer_input_norm")))
    return [*sublayers, Scaling(parts.name(layer, "layer_scalar"))]


def _feed_forward(parts: Parts, layer: int, is_double: bool) -> Branch:
    config, name = parts.config, partial(parts.name, layer)
    before, after, after_mlp, before_experts, after_experts = (
        parts.norm_in(layer, f"{side}_feedforward_layernorm{end}")
        for side, end in [("pre", ""), ("post", ""), ("post", "_1"), ("pre", "_2"), ("post", "_2")]
    )
    mlp = parts.named_mlp(name("mlp"), size=(1 + is_double) * config.size("intermediate_size"))
    if not config.get("enable_moe_block"):
        return Branch(before, mlp, after)
    module = f"{parts.prefix}.layers.{layer}"  # The layer itself holds the experts.
    router, experts = parts.routed(module, "router.proj", "given", size=EXPERT_SIZE)
    sides = (before, mlp, after_mlp), (before_experts, experts, after_experts)
    return Branch(None, MlpAndExperts(*sides, name("router"), router), after)
