"""DeepSeek V4: attention over a window and over compressed runs of tokens, on hyper-connections.

Its tensors have DeepSeek's own names, which transformers saves too.
"""

import math
from dataclasses import dataclass, replace

from tokenmill.backends.entries import EntryAttention, Indexer, Pooling, Reading
from tokenmill.backends.layers import Matrix, Norm
from tokenmill.backends.lookups import Lookup
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value, constants, total
from tokenmill.models.config import Config, unsupported
from tokenmill.models.decoder import Decoder, Streams, Sublayer
from tokenmill.models.hyper_connections import hyper_connection
from tokenmill.models.parts import EXPERT_SIZE, NUMBERED, PARTIAL, SLIDING, Parts
from tokenmill.models.rope import read_rope, rope_settings
from tokenmill.models.routing import RoutedMoE, Router, routed_moe
from tokenmill.models.rows import Rotation, normed

SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_RUNS = {SPARSE: 4, HEAVY: 128}


@dataclass(frozen=True)
class Compressor:
    """Caches one entry for each run of tokens, at the position of the run's first."""

    inputs: tuple[Matrix, ...]  # For the values and their gates.
    pooling: Pooling
    norm: Norm
    rotation: Rotation

    def forward(self, ops: Ops, x: Value) -> Value:
        x, run = ops.pool(self.pooling, ops.linear(x, *self.inputs)), self.pooling.size
        return ops.store(replace(self.rotation, lag=run - 1)(ops, normed(x, self.norm)), every=run)


@dataclass(frozen=True)
class RunIndexer:
    op: Indexer
    keys: Compressor
    queries: Matrix
    weights: Matrix

    def forward(self, ops: Ops, x: Value, query_latent: Value) -> Value:
        stored = self.keys.forward(ops, x)
        query = self.keys.rotation(ops, ops.linear(query_latent, self.queries))
        return ops.choose(self.op, query, stored, ops.linear(x, self.weights))


@dataclass(frozen=True)
class CompressedAttention:
    """All heads share one key, which is their value too. So the result is turned back."""

    inputs: tuple[Matrix, Matrix]  # For the queries' latent, and the key.
    norms: tuple[Norm, Norm]  # Of these.
    queries: Matrix
    rotation: Rotation
    window: int
    compressor: Compressor | None
    indexer: RunIndexer | None
    op: EntryAttention
    outputs: tuple[Matrix, Matrix]  # The first takes a group of heads at a time.

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        both = ops.linear(x, *self.inputs).split(*(one.outputs for one in self.inputs))
        query_latent, key = map(normed, both, self.norms)
        readings = [Reading(ops.store(self.rotation(ops, key), window=self.window))]
        if self.compressor:
            stored = self.compressor.forward(ops, x)
            chosen = self.indexer.forward(ops, x, query_latent) if self.indexer else None
            readings.append(Reading(stored, chosen))
        query = ops.linear(query_latent, self.queries).normalised(key.width, self.norms[0].epsilon)
        x = ops.entry_attention(self.op, self.rotation(ops, query), *readings)
        x = ops.grouped(self.rotation(ops, x, backwards=True), self.outputs[0])
        return ops.linear(x, self.outputs[1], residual=residual)


@dataclass(frozen=True, kw_only=True)
class HashRouter(Router):
    """A table lists each token's experts."""

    table: Matrix

    def forward(self, ops: Ops, x: Value) -> tuple[Value, Value]:
        numbers, listed = constants(range(self.matrix.outputs)), ops.lookup(Lookup(self.table))
        distances = ((numbers - one).abs() for one in listed.split(*[1] * listed.width))
        uses = ops.computed(total((far * -1 + 1).at_least(0) for far in distances))
        return uses, self.weights(self.affinity(ops.linear(x, self.matrix)) * uses)


def deepseek_v4(config: Config) -> Decoder:
    config = config.with_defaults(
        head_dim=512,
        max_position_embeddings=1_048_576,
        num_key_value_heads=1,
        routed_scaling_factor=1.5,
        scoring_func="sqrtsoftplus",
    )
    config.require("num_key_value_heads", 1)
    config.require("mlp_bias", False)
    dim = config.size("head_dim", most=512)
    config = config.with_defaults(**{PARTIAL: config.size("qk_rope_head_dim", dim // 8) / dim})
    parts = Parts(_with_rope(config, compresses=True), honours=[PARTIAL])
    parts.limit_gates(config.number("swiglu_limit", 10))
    sublayers: list[Sublayer] = [Streams(config.size("hc_mult", 4))]
    for layer in parts.layers:
        for name, body in (
            ("attn", _attention(parts, config, layer)),
            ("ffn", _mixture(parts, layer)),
        ):
            norm = parts.norm_in(layer, f"{name}_norm")
            sublayers.append(hyper_connection(parts, parts.name(layer, f"hc_{name}"), (norm, body)))
    return parts.around([*sublayers, hyper_connection(parts, "model.hc_head", None)])


def _with_rope(config: Config, compresses: bool) -> Config:
    """Only the layers that compress have the scaling, and they have a base of their own."""
    given = rope_settings(config)
    if given.get("main"):
        rope = given.part("compress" if compresses else "main").values
    elif compresses:
        rope = given.values | {"rope_theta": config.get("compress_rope_theta", 160_000.0)}
        if "yarn" in (given.get("rope_type"), given.get("type")):
            rope.setdefault("attention_factor", 1.0)
    else:
        rope = {}
    return config.with_values(rope_scaling=None, rope_parameters=rope)


def _attention(parts: Parts, config: Config, layer: int) -> CompressedAttention:
    name, hidden, heads, dim = parts.name(layer, "attn"), parts.hidden, parts.heads, parts.head_dim
    kind = SPARSE if layer > 2 and layer % 2 else HEAVY
    kind = parts.kind(layer, "compress_ratios", {0: SLIDING, 4: SPARSE, 128: HEAVY}, kind)
    kind = parts.kind(layer, "layer_types", {one: one for one in (SLIDING, SPARSE, HEAVY)}, kind)
    rotary, _ = read_rope(_with_rope(config, compresses=kind != SLIDING), dim)
    rotated, rank = 2 * len(rotary.frequencies), config.size("q_lora_rank", 1024)

    def rotation(size: int) -> Rotation:
        return Rotation(rotary, size, first=size - rotated, interleaved=True)

    def compressor(name: str, size: int) -> Compressor:
        run = config.part("compress_rates").size(kind, _RUNS[kind], most=1024)
        overlaps = kind == SPARSE
        return Compressor(
            tuple(Matrix(f"{name}.{x}", (1 + overlaps) * size, hidden) for x in ("wkv", "wgate")),
            Pooling(size, run, f"{name}.ape", overlaps),
            parts.norm(f"{name}.norm", size),
            rotation(size),
        )

    def indexer(name: str) -> RunIndexer:
        count = config.size("index_n_heads", 64, most=64)
        size = config.size("index_head_dim", 128, least=rotated, most=512)
        return RunIndexer(
            Indexer(count, size, config.size("index_topk", 512, most=32_768)),
            compressor(f"{name}.compressor", size),
            Matrix(f"{name}.wq_b", count * size, rank),
            Matrix(f"{name}.weights_proj", count, hidden, precise=True),
        )

    groups, group_rank = config.size("o_groups", 8), config.size("o_lora_rank", 1024)
    if heads * dim % (16 * groups) or group_rank % 16:
        raise unsupported(
            f"o_groups={groups} or o_lora_rank={group_rank} in pieces that 16 does not divide"
        )
    return CompressedAttention(
        (Matrix(f"{name}.wq_a", rank, hidden), Matrix(f"{name}.wkv", dim, hidden)),
        (parts.norm(f"{name}.q_norm", rank), parts.norm(f"{name}.kv_norm", dim)),
        Matrix(f"{name}.wq_b", heads * dim, rank),
        rotation(dim),
        config.size("sliding_window", 128),
        None if kind == SLIDING else compressor(f"{name}.compressor", dim),
        indexer(f"{name}.indexer") if kind == SPARSE else None,
        EntryAttention(heads, 1, dim, dim, 0, 1 / math.sqrt(dim), f"{name}.attn_sink"),
        (
            Matrix(f"{name}.wo_a", groups * group_rank, heads * dim // groups),
            Matrix(f"{name}.wo_b", hidden, groups * group_rank),
        ),
    )


def _mixture(parts: Parts, layer: int) -> RoutedMoE:
    config, name = parts.config, parts.name(layer, "ffn")
    config.require("n_shared_experts", 1)
    config.require("norm_topk_prob", True)
    routed = routed_moe(parts, name, "gate.bias", size=EXPERT_SIZE, names=NUMBERED)
    hashes = layer < config.size("num_hash_layers", 3, least=0)
    if parts.kind(layer, "mlp_layer_types", {"hash_moe": True, "moe": False}, hashes):
        table = Matrix(f"{name}.gate.tid2eid", config.size("vocab_size"), routed.experts.chosen)
        routed = replace(routed, router=HashRouter(**vars(routed.router), table=table))
    shared = parts.named_mlp(f"{name}.shared_experts", size=EXPERT_SIZE, names=NUMBERED)
    return replace(routed, shared=shared)
