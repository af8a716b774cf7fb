"""GLM 5 Next: Kimi's delta attention and sparse latent attention, on hyper-connections."""

import math
from dataclasses import dataclass, replace

from tokenmill.backends.entries import Pooling
from tokenmill.backends.layers import Convolution, Matrix, Norm, Recurrence
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value, parameter, total
from tokenmill.models.config import Config, in_range, unsupported
from tokenmill.models.decoder import Decoder, Streams, Sublayer
from tokenmill.models.deepseek import LatentAttention, latent_attention, latent_parts, token_indexer
from tokenmill.models.hyper_connections import hyper_connection
from tokenmill.models.parts import FULL, INDEXED, LINEAR, Parts
from tokenmill.models.routing import mixture
from tokenmill.models.rows import normed


@dataclass(frozen=True)
class KimiDeltaAttention:
    """A gated delta net with a decay for each of a key's channels."""

    name: str
    op: Recurrence
    taps: int
    least_log_decay: float | None
    norm: Norm

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        name, heads, dim, hidden = self.name, self.op.value_heads, self.op.key_dim, x.width
        width = heads * dim
        sizes = {"q": width, "k": width, "v": width, "f_a": dim, "g_a": dim, "b": heads}
        inputs = (Matrix(f"{name}.{part}_proj", size, hidden) for part, size in sizes.items())
        *qkv, forget, gate, beta = ops.linear(x, *inputs).split(*sizes.values())
        query, key, value = (
            ops.convolution(Convolution(f"{name}.{part}_conv1d", width, self.taps, silu=True), one)
            for part, one in zip("qkv", qkv, strict=True)
        )
        query = query.normalised(dim, 1e-6 / dim) * (1 / dim)
        key = key.normalised(dim, 1e-6 / dim) * (1 / math.sqrt(dim))
        forget = ops.linear(forget, Matrix(f"{name}.f_b_proj", width, dim))
        forget += parameter(f"{name}.dt_bias", width)
        rates = parameter(f"{name}.A_log", heads).apply("exp").spread(dim)
        if self.least_log_decay is None:
            log_decay = rates * forget.apply("softplus") * -1
        else:
            log_decay = (rates * forget).sigmoid() * self.least_log_decay
        x = ops.recurrence(self.op, query, key, value, log_decay.apply("exp"), beta.sigmoid())
        gate = ops.linear(gate, Matrix(f"{name}.g_b_proj", width, dim))
        x = normed(x, self.norm) * gate.sigmoid()
        return ops.linear(x, Matrix(f"{name}.o_proj", hidden, width), residual=residual)


@dataclass(frozen=True)
class MeanOfStreams:
    hidden: int

    def forward(self, ops: Ops, stream: Value) -> Value:
        count = stream.width // self.hidden
        return total(stream.split(*[self.hidden] * count)) * (1 / count)


def glm5_next(config: Config) -> Decoder:
    config = config.with_defaults(
        first_k_dense_replace=3,
        max_position_embeddings=1_048_576,
        qk_rope_head_dim=0,
        rms_norm_eps=1e-5,
    )
    config.require("qk_rope_head_dim", 0)
    for name in "mhc", "index_kpool_compress", "index_kpool_always_select_tail":
        config.require(name, True)
    parts = latent_parts(config)
    parts.limit_gates(config.number("swiglu_limit", 10))
    sublayers: list[Sublayer] = [Streams(config.size("hc_mult", 4))]
    kinds = {LINEAR: True, INDEXED: False, FULL: False, "deepseek_sparse_attention": False}
    has_chosen = False
    for layer in parts.layers:
        mixer: KimiDeltaAttention | LatentAttention
        if parts.kind(layer, "layer_types", kinds, layer % 4 != 3):
            mixer = _delta_attention(parts, layer)
        else:
            mixer = _sparse_attention(parts, layer)
            if not (has_chosen := has_chosen or bool(mixer.indexer)):
                raise unsupported("indexer_types that start with a shared one")
        for name, norm, body in (
            ("attn", "input", mixer),
            ("ffn", "post_attention", mixture(parts, layer)),
        ):
            before = parts.norm_in(layer, f"{norm}_layernorm")
            sublayers.append(
                hyper_connection(parts, parts.name(layer, f"hc_{name}"), (before, body))
            )
    return parts.around([*sublayers, MeanOfStreams(parts.hidden)])


def _delta_attention(parts: Parts, layer: int) -> KimiDeltaAttention:
    config, name = parts.config, parts.name(layer, "self_attn")
    own = config.part("linear_attn_config")
    heads = own.size("num_heads", config.get("linear_num_heads", 64))
    dim = own.size("head_dim", config.get("linear_head_dim", 128), least=2, most=128)
    taps = own.size("short_conv_kernel_size", config.get("linear_conv_kernel_dim", 4), most=16)
    bound = own.values.get("gate_lower_bound", config.values.get("linear_lower_bound", -5.0))
    if bound is None and own.values and own.get("safe_gate", True):
        bound = -5.0
    if bound is not None:
        in_range("gate_lower_bound", bound, -1e3, 0.0)
    op = Recurrence(heads, heads, dim, dim, by_channel=True)
    return KimiDeltaAttention(name, op, taps, bound, parts.norm(f"{name}.o_norm", dim))


def _sparse_attention(parts: Parts, layer: int) -> LatentAttention:
    name = parts.name(layer, "self_attn.indexer.index_kpool_compress")
    run = parts.config.size("index_kpool", 16, most=1024)
    if indexer := token_indexer(parts, layer, run):
        dim = indexer.op.head_dim
        pooling = Pooling(dim, run, f"{name}_ape"), Matrix(f"{name}_gate", dim, parts.hidden)
        indexer = replace(indexer, pooling=pooling)
    attention = latent_attention(parts, layer, parts.config.number("rms_norm_eps"))
    return replace(attention, is_sparse=True, indexer=indexer)
