"""Latent attention: DeepSeek V3, Kimi K2 and GLM 4.7 Flash. DeepSeek V3.2 and GLM 5 add an indexer.

The cache holds only a token's latent and its rotated key. Each head's query is taken into the
latent's space, and its result out of it. Prefill does the same, which keeps the bits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from tokenmill.backends.entries import EntryAttention, Indexer, Pooling, Reading
from tokenmill.backends.layers import Matrix, Norm
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value, join
from tokenmill.models.config import Config, unsupported
from tokenmill.models.decoder import Decoder
from tokenmill.models.parts import FULL, INDEXED, Parts
from tokenmill.models.rope import latent_scale
from tokenmill.models.routing import mixture
from tokenmill.models.rows import Rotation, normed

_EPSILON = 1e-6  # Of the norms within attention, whatever the config says.


@dataclass(frozen=True)
class TokenIndexer:
    """Chooses among tokens, or among runs of them whose keys are pooled by gates."""

    op: Indexer
    queries: Matrix  # It reads the latent of attention's queries.
    key: Matrix
    norm: Norm
    weights: Matrix
    rotation: Rotation | None
    pooling: tuple[Pooling, Matrix] | None = None

    def forward(self, ops: Ops, x: Value, query_latent: Value) -> Value:
        query, key = ops.linear(query_latent, self.queries), ops.linear(x, self.key)
        key, every = ops.norm(key, self.norm), 1
        if self.rotation:
            query, key = self.rotation(ops, query), self.rotation(ops, key)
        if self.pooling:
            pooling, gates = self.pooling
            key, every = ops.pool(pooling, join(key, ops.linear(x, gates))), pooling.size
        return ops.choose(self.op, query, ops.store(key, every=every), ops.linear(x, self.weights))


@dataclass(frozen=True)
class LatentAttention:
    inputs: tuple[Matrix, Matrix]  # For the queries or their latent, and the keys' latent.
    queries: tuple[Norm, Matrix] | None  # From their latent.
    latent_norm: Norm
    into_latent: Matrix
    rotation: Rotation | None
    op: EntryAttention
    out_of_latent: Matrix
    output: Matrix
    is_sparse: bool = False
    indexer: TokenIndexer | None = None  # A sparse layer with none takes the last one's choice.

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        heads, plain = self.op.heads, self.into_latent.inputs
        query, key = ops.linear(x, *self.inputs).split(*(one.outputs for one in self.inputs))
        if self.queries:
            query_latent = ops.computed(normed(query, self.queries[0]))
            if self.indexer:
                ops.shared[TokenIndexer] = self.indexer.forward(ops, x, query_latent)
            query = ops.linear(query_latent, self.queries[1])
        entry = normed(key.take(range(self.latent_norm.size)), self.latent_norm)
        if self.rotation:
            entry = join(entry, self.rotation(ops, key.take(range(entry.width, key.width))))
        stored = ops.store(entry)
        absorbed = ops.grouped(query.of_heads(heads, range(plain)), self.into_latent)
        if self.rotation:
            rotated = self.rotation(ops, query.of_heads(heads, range(plain, query.width // heads)))
            absorbed = join(absorbed, rotated, heads)
        chosen = ops.shared[TokenIndexer] if self.is_sparse else None
        x = ops.entry_attention(self.op, absorbed, Reading(stored, chosen))
        return ops.linear(ops.grouped(x, self.out_of_latent), self.output, residual=residual)


def deepseek_v3(config: Config) -> Decoder:
    parts = latent_parts(config.with_defaults(n_group=8, topk_group=4, first_k_dense_replace=3))
    return _decoder(parts, lambda layer: latent_attention(parts, layer))


def glm4_moe_lite(config: Config) -> Decoder:
    defaults = {"first_k_dense_replace": 1, "routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5}
    parts = latent_parts(config.with_defaults(**defaults))
    return _decoder(parts, lambda layer: latent_attention(parts, layer))


def deepseek_v32(config: Config) -> Decoder:
    parts = latent_parts(config.with_defaults(n_group=8, topk_group=4, first_k_dense_replace=3))
    return _decoder(parts, lambda layer: _indexed(parts, layer, interleaved=False))


def glm_moe_dsa(config: Config) -> Decoder:
    parts = latent_parts(config.with_defaults(first_k_dense_replace=3, rms_norm_eps=1e-5))
    interleaved = bool(config.get("indexer_rope_interleave", True))
    return _decoder(parts, lambda layer: _indexed(parts, layer, interleaved))


def latent_parts(config: Config) -> Parts:
    """Their `head_dim` is that of the rotated part of a key."""
    config = config.with_defaults(routed_scaling_factor=2.5, qk_rope_head_dim=64)
    rotated = config.size("qk_rope_head_dim", least=0, most=128)
    return Parts(config.with_values(head_dim=rotated or 2))


def _decoder(parts: Parts, attention: Callable[[int], LatentAttention]) -> Decoder:
    return parts.decoder(attention, lambda layer: mixture(parts, layer))


def latent_attention(parts: Parts, layer: int, epsilon: float = _EPSILON) -> LatentAttention:
    """`weights/latents.py` makes `k_b_proj` and `v_b_proj` from the stored `kv_b_proj`."""
    config, name, heads = parts.config, parts.name(layer, "self_attn"), parts.heads
    hidden, bias = parts.hidden, bool(config.get("attention_bias"))
    latent = config.size("kv_lora_rank", 512, most=512)
    rotated = config.size("qk_rope_head_dim", least=0)
    plain, value = config.size("qk_nope_head_dim", 128), config.size("v_head_dim", 128)
    if any(size % 16 for size in (latent, plain, value)):
        raise unsupported("a kv_lora_rank, qk_nope_head_dim or v_head_dim that 16 does not divide")
    first, queries = Matrix(f"{name}.q_proj", heads * (plain + rotated), hidden), None
    if config.get("q_lora_rank"):
        rank = config.size("q_lora_rank")
        norm = Norm(f"{name}.q_a_layernorm", rank, epsilon)
        queries = norm, Matrix(f"{name}.q_b_proj", first.outputs, rank)
        first = Matrix(f"{name}.q_a_proj", rank, hidden, bias)
    interleaved = bool(config.get("rope_interleave", True))
    scale = latent_scale(config) / math.sqrt(plain + rotated)
    return LatentAttention(
        (first, Matrix(f"{name}.kv_a_proj_with_mqa", latent + rotated, hidden, bias)),
        queries,
        Norm(f"{name}.kv_a_layernorm", latent, epsilon),
        Matrix(f"{name}.k_b_proj", heads * latent, plain),
        Rotation(parts.rotary, rotated, interleaved=interleaved) if rotated else None,
        EntryAttention(heads, 1, latent + rotated, latent, 0, scale),
        Matrix(f"{name}.v_b_proj", heads * value, latent),
        Matrix(f"{name}.o_proj", hidden, heads * value, bias),
    )


def _indexed(parts: Parts, layer: int, interleaved: bool) -> LatentAttention:
    known = dict.fromkeys((INDEXED, FULL, "deepseek_sparse_attention"))
    parts.kind(layer, "layer_types", known, None)  # It refuses any other.
    indexer = token_indexer(parts, layer)
    if indexer:
        rotation = Rotation(parts.rotary, indexer.op.head_dim, interleaved=interleaved)
        indexer = replace(indexer, rotation=rotation)
    elif layer == 0:
        raise unsupported("indexer_types that start with a shared one")
    return replace(latent_attention(parts, layer), is_sparse=True, indexer=indexer)


def token_indexer(parts: Parts, layer: int, run: int = 1) -> TokenIndexer | None:
    """It has no rotation or pooling yet. None for a layer that shares an earlier one's."""
    config, name = parts.config, parts.name(layer, "self_attn.indexer")
    skipped = config.size("index_skip_topk_offset", 2, least=0)
    has_own = max(layer - skipped + 1, 0) % config.size("index_topk_freq", 1) == 0
    kinds = {"full": True, "F": True, "shared": False, "S": False}
    has_own = parts.kind(layer, "index_topk_pattern", kinds, has_own)
    if not parts.kind(layer, "indexer_types", kinds, has_own):
        return None
    heads = config.size("index_n_heads", most=64)
    dim = config.size("index_head_dim", 128, least=parts.head_dim, most=512)
    return TokenIndexer(
        Indexer(heads, dim, config.size("index_topk", 2048, least=run, most=32_768) // run),
        Matrix(f"{name}.wq_b", heads * dim, config.size("q_lora_rank")),
        Matrix(f"{name}.wk", dim, parts.hidden),
        Norm(f"{name}.k_norm", dim, _EPSILON, centred=True),
        Matrix(f"{name}.weights_proj", heads, parts.hidden, precise=True),
        None,
    )
