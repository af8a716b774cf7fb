"""Qwen4: Qwen3.5's layers on several gated streams, with sparse attention and an n-gram table."""

import math
from dataclasses import dataclass, replace

from tokenmill.backends.entries import EntryAttention, Indexer, Pooling, Reading
from tokenmill.backends.interface import MAX_PRECEDING
from tokenmill.backends.layers import Convolution, Matrix, Norm
from tokenmill.backends.lookups import Lookup, NGramHash
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value, constants, join, total
from tokenmill.errors import SetupError, range_problem
from tokenmill.host import ceil_div
from tokenmill.models.config import Config, in_range, unsupported
from tokenmill.models.decoder import Decoder, Layer, SelfAttention, Streams, Sublayer
from tokenmill.models.parts import FULL, INDEXED, LINEAR, Parts
from tokenmill.models.qwen import mixture
from tokenmill.models.qwen_hybrid import delta_net, hybrid_parts
from tokenmill.models.rows import Rotation, normed
from tokenmill.weights.ngrams import DEFAULTS, head_sizes, multipliers


@dataclass(frozen=True)
class GatedStreams:
    """A `Sublayer` that reads a gated mean of the streams, and adds its body's result to each.

    With no body, it gives that mean.
    """

    count: int
    norm: Norm
    down: Matrix
    up: Matrix
    body: tuple[Layer, Matrix] | None  # With the matrix that gives each stream its share.

    def forward(self, ops: Ops, stream: Value) -> Value:
        hidden, share = stream.width // self.count, 1 / self.count
        x = ops.computed(normed(stream, self.norm, hidden))
        low = ops.linear(x, self.down, *self.body[1:] if self.body else (), scale=share)
        gates = ops.linear(low.take(range(self.down.outputs)).silu(), self.up)
        each = zip(*(one.split(*[hidden] * self.count) for one in (gates, x)), strict=True)
        mean = ops.computed(total(gate.sigmoid() * own for gate, own in each) * share)
        if not self.body:
            return mean
        shares = ops.computed(low.take(range(self.down.outputs, low.width)).sigmoid() * 2)
        result = self.body[0].forward(ops, mean, None)
        return ops.computed(stream + result.tile(self.count) * shares.spread(hidden))


@dataclass(frozen=True)
class NGramEmbedding:
    """A `Sublayer` that adds the rows of a token's n-grams to each stream, where they match it."""

    lookup: Lookup
    key: Matrix
    value: Matrix
    norms: tuple[Norm, ...]  # Of the key, the streams, and what is convolved.
    convolution: Convolution

    def forward(self, ops: Ops, stream: Value) -> Value:
        hidden, (key_norm, query_norm, last_norm) = self.value.outputs, self.norms
        both = ops.linear(ops.lookup(self.lookup), self.key, self.value)
        key, value = both.split(stream.width, hidden)
        products = normed(key, key_norm, hidden) * normed(stream, query_norm, hidden)
        match = (products.mean(hidden) * math.sqrt(hidden)).take(range(0, stream.width, hidden))
        gate = (match / match.abs().at_least(1e-6).apply("sqrt")).sigmoid()
        gated = ops.computed(gate.spread(hidden) * value.tile(gate.width))
        convolved = ops.convolution(self.convolution, normed(gated, last_norm, hidden))
        return ops.computed(stream + (gated + convolved))


@dataclass(frozen=True)
class SparseAttention:
    """Gated attention over the runs of tokens that an indexer chooses, by each run's mean key."""

    plain: SelfAttention
    index_inputs: Matrix
    index_norms: tuple[Norm, ...]  # Of the queries and the keys.
    indexer: Indexer
    run: int

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        op, (queries, keys, values) = self.plain.op, self.plain.inputs
        assert op.rotary and op.query_norm and op.key_norm
        inputs = replace(queries, outputs=2 * queries.outputs), keys, values, self.index_inputs
        both, key, value, index = ops.linear(x, *inputs).split(*(one.outputs for one in inputs))
        dim, rotation = op.head_dim, Rotation(op.rotary, op.head_dim)
        query, gate = (both.of_heads(op.heads, range(at, at + dim)) for at in (0, dim))
        stored = ops.store(join(rotation(ops, normed(key, op.key_norm)), value))
        chosen = self._choose(ops, index, replace(rotation, head_dim=self.indexer.head_dim))
        x = ops.entry_attention(
            EntryAttention(op.heads, op.kv_heads, dim, dim, key.width, 1 / math.sqrt(dim)),
            rotation(ops, normed(query, op.query_norm)),
            Reading(stored, chosen),
        )
        return ops.linear(x * gate.sigmoid(), self.plain.output, residual=residual)

    def _choose(self, ops: Ops, x: Value, rotation: Rotation) -> Value:
        dim, (query_norm, key_norm) = self.indexer.head_dim, self.index_norms
        query, key = x.split(x.width - dim, dim)
        key = normed(ops.pool(Pooling(dim, self.run), key), key_norm)
        firsts = _first_coordinates(ops, self.run) if rotation.rotary.axes else None
        key = replace(rotation, lag=self.run - 1, coordinates=firsts)(ops, key)
        stored = ops.store(key, every=self.run)
        return ops.choose(self.indexer, rotation(ops, normed(query, query_norm)), stored)


def _first_coordinates(ops: Ops, run: int) -> Value:
    """Gives the last token of each run the first one's, which an earlier step may have computed.

    So they pass through a cache, as a mean with zeros for the other tokens. An entry has 8
    significant bits, so each is split into three bytes.
    """
    if (key := (_first_coordinates, run)) not in ops.shared:
        units = constants([unit for unit in (1.0, 256.0, 65_536.0) for _ in range(3)])
        shifted = (ops.coordinates().tile(3) / units).apply("floor")
        digits = shifted - (shifted / 256).apply("floor") * 256
        run_start = ((ops.positions() + 0.5) / run).apply("floor") * run
        is_first = ops.computed((run_start - ops.positions() + 1).at_least(0))
        means = ops.pool(Pooling(digits.width, run), digits * is_first)
        parts = ops.computed((means * run + 0.5).apply("floor") * units)
        ops.shared[key] = ops.computed(total(parts.split(3, 3, 3)))
    return ops.shared[key]


def qwen4(config: Config) -> Decoder:
    return _qwen4(hybrid_parts(config.with_defaults(indexer_n_heads=16)), has_experts=False)


def qwen4_moe(config: Config) -> Decoder:
    return _qwen4(hybrid_parts(config), has_experts=True)


def _qwen4(parts: Parts, has_experts: bool) -> Decoder:
    config = parts.config
    sublayers: list[Sublayer] = [Streams(config.size("hc_count", 4, least=2, most=64))]
    tables = config.items("ple_layer_ids")
    if any(range_problem("", one, 1, len(parts.layers)) for one in tables):
        raise SetupError("in the model's config, ple_layer_ids must count layers from 1; mend it")
    for layer in parts.layers:
        if layer + 1 in tables:
            sublayers.append(_ngrams(parts, layer, sorted(set(tables)).index(layer + 1)))
        between = (layer + 1) % config.size("full_attention_interval", 4) > 0
        kinds = {LINEAR: True, INDEXED: False, FULL: False}
        mixer = delta_net if parts.kind(layer, "layer_types", kinds, between) else _attention
        mlp = mixture(parts, layer, shared=True) if has_experts else parts.mlp(layer)
        sublayers += (
            _streams(parts, parts.name(layer, "attn_hyper_connection"), mixer(parts, layer)),
            _streams(parts, parts.name(layer, "mlp_hyper_connection"), mlp),
        )
    sublayers.append(_streams(parts, "model.hyper_connection_mixer", None))
    return replace(parts.around(sublayers), norm=None)


def _streams(parts: Parts, name: str, body: Layer | None) -> GatedStreams:
    count, rank = parts.config.size("hc_count", 4), parts.config.size("hc_lowrank", 320)
    width = count * parts.hidden
    return GatedStreams(
        count,
        parts.norm(f"{name}.hc_norm", width),
        Matrix(f"{name}.input_mix_weight_down", rank, width),
        Matrix(f"{name}.input_mix_weight_up", width, rank),
        (body, Matrix(f"{name}.block_inject_weight", count, width)) if body else None,
    )


def _attention(parts: Parts, layer: int) -> SparseAttention:
    config, name = parts.config, parts.name(layer, "self_attn.indexer")
    config.require("indexer_kv_heads", 1)
    config.size("head_dim", most=512)  # The limit of attention over entries.
    heads = config.size("indexer_n_heads", 4, most=64)
    dim = config.size("indexer_head_dim", 256, least=2 * len(parts.rotary.frequencies), most=512)
    run = config.size("indexer_compress_ratio", 4, most=1024)
    return SparseAttention(
        parts.attention(layer, qk_norm=True),
        Matrix(f"{name}.index_qk_proj", (heads + 1) * dim, parts.hidden),
        tuple(parts.norm(f"{name}.{x}_layernorm", dim) for x in "qk"),
        Indexer(heads, dim, config.size("indexer_budget", 2048, least=run, most=32_768) // run),
        run,
    )


def _ngrams(parts: Parts, layer: int, index: int) -> NGramEmbedding:
    """A GGUF file gives the hash's numbers. Otherwise they follow from the config."""
    config, name, hidden = parts.config, parts.name(layer, "ple"), parts.hidden
    length = config.size("ngram_size", DEFAULTS["ngram_size"], least=2, most=MAX_PRECEDING + 1)
    heads = (length - 1) * config.size("heads_per_ngram", DEFAULTS["heads_per_ngram"], most=64)
    least = config.size("ngram_vocab_size_base", DEFAULTS["ngram_vocab_size_base"], most=2**31)
    seed = config.size("seed", DEFAULTS["seed"], least=0, most=2**63)
    vocabulary = config.size("vocab_size")
    first_end = next(iter(config.items("eos_token_id")), None)
    ngrams = NGramHash(
        _listed(config, "ngram_multipliers", length, (2**63 - 1) // vocabulary)
        or multipliers(vocabulary, length, seed, index),
        _listed(config, "ngram_head_sizes", heads, 2**31) or head_sizes(least, heads, index),
        in_range("eos_token_id", first_end, 0, 2**24),
    )
    width, wide = config.size("ple_embed_dim", hidden), config.size("hc_count", 4) * hidden
    if width % heads:
        raise unsupported(f"a ple_embed_dim of {width} for {heads} heads")
    unit = config.size("make_ngram_vocab_size_divisible_by", 128)
    rows = ceil_div(sum(ngrams.sizes), unit) * unit
    taps = config.size("ple_conv_kernel_size", 4, most=15 // length + 1)
    return NGramEmbedding(
        Lookup(Matrix(f"{name}.ple_embedding.ngram_embedding", rows, width // heads), ngrams),
        Matrix(f"{name}.key_proj", wide, width),
        Matrix(f"{name}.value_proj", hidden, width),
        tuple(parts.norm(f"{name}.norm_{x}", wide) for x in ("key", "query", "conv")),
        Convolution(f"{name}.conv1d", wide, taps, silu=True, dilation=length),
    )


def _listed(config: Config, name: str, count: int, most: int) -> tuple[int, ...]:
    numbers = tuple(in_range(name, one, 1, most) for one in config.items(name))
    if len(numbers) not in (0, count):
        raise unsupported(f"{name} with {len(numbers)} entries, and not {count}")
    return numbers
