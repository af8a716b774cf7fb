"""Gemma 4's encoder of audio: two strided convolutions over a mel spectrogram, and a conformer."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tokenmill import numerics
from tokenmill.backends.layers import Attention, Convolution, Matrix, Norm
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import ZERO, Value, join, parameter
from tokenmill.host import ceil_div
from tokenmill.models.config import Config, in_range, unsupported
from tokenmill.models.gemma4_towers.layers import EPSILON, Embedder, Linear
from tokenmill.models.rows import normed
from tokenmill.models.tower import Derived, Encoding, Floats, RunStage, Tables, Tower, TowerStage

FRAMES_PER_TOKEN = 4
_TOWER = "model.audio_tower"
_SUBSAMPLING = f"{_TOWER}.subsample_conv_projection"
_DEFAULTS = {
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "subsampling_conv_channels": [128, 32],
    "conv_kernel_size": 5,
    "residual_weight": 0.5,
    "attention_context_left": 13,
    "attention_logit_cap": 50.0,
    "use_clipped_linears": True,
    "rms_norm_eps": EPSILON,
    "output_proj_dims": 1536,
}


@dataclass(frozen=True)
class Subsampling:
    """A convolution's result for each 3 by 3 window, after a layer norm with no bias and a ReLU."""

    kernel: Matrix
    norm: Norm

    def forward(self, ops: Ops) -> Value:
        x = ops.linear(ops.features(self.kernel.inputs), self.kernel)
        centred = x - x.mean(x.width)  # Same bits: it is a row op.
        return normed(centred, self.norm).at_least(0)


@dataclass(frozen=True)
class ConformerLayer:
    """A `phase` is a token's position modulo the attention's window, one-hot."""

    name: str
    config: Config

    def forward(self, ops: Ops, x: Value, phase: Value) -> Value:
        x = self._feed_forward(ops, x, "feed_forward1")
        attended = self._attention(ops, ops.norm(x, self._norm("norm_pre_attn")), phase)
        x = ops.norm(attended, self._norm("norm_post_attn"), residual=x)
        x = self._feed_forward(ops, self._convolution(ops, x), "feed_forward2")
        return ops.norm(x, self._norm("norm_out"))

    def _feed_forward(self, ops: Ops, stream: Value, name: str) -> Value:
        x = ops.norm(stream, self._norm(f"{name}.pre_layer_norm"))
        x = self._linear(ops, x, f"{name}.ffw_layer_1", 4 * stream.width).silu()
        x = self._linear(ops, x, f"{name}.ffw_layer_2", stream.width)
        x = normed(x, self._norm(f"{name}.post_layer_norm"))
        return ops.computed(stream + x * self.config.number("residual_weight"))

    def _convolution(self, ops: Ops, stream: Value) -> Value:
        hidden, epsilon = stream.width, self.config.number("rms_norm_eps")
        x = ops.norm(stream, self._norm("lconv1d.pre_layer_norm", epsilon))
        x, gate = self._linear(ops, x, "lconv1d.linear_start", 2 * hidden).split(hidden, hidden)
        taps = self.config.size("conv_kernel_size", most=16)
        op = Convolution(f"{self.name}.lconv1d.depthwise_conv1d", hidden, taps)
        x = ops.convolution(op, x * gate.sigmoid())
        x = normed(x, self._norm("lconv1d.conv_norm", epsilon)).silu()
        return ops.computed(stream + self._linear(ops, x, "lconv1d.linear_end", hidden))

    def _attention(self, ops: Ops, x: Value, phase: Value) -> Value:
        """A score also has the query's product with a vector for the key's distance.

        Within a window, phases tell keys apart. So each key gets its phase as further columns, and
        each query that product for each phase. Plain attention then adds the right one.
        """
        heads, window = self.config.size("num_attention_heads"), phase.width
        dim = x.width // heads
        query, key, value = (self._linear(ops, x, f"self_attn.{n}_proj", x.width) for n in "qkv")
        scales = parameter(f"{self.name}.self_attn.per_dim_scale", dim).tile(heads)
        query = query * scales.apply("softplus") * (1 / math.sqrt(dim) / _log(2))
        key = key * (_log(1 + math.e) / _log(2))
        relative = self._by_phase(ops.computed(query), phase, heads)
        cap = self.config.number("attention_logit_cap")
        x = ops.attention(
            Attention(heads, heads, dim + window, None, window=window, scale=1.0, cap=cap),
            join(query, relative, heads),
            join(key, phase.tile(heads), heads),
            value.of_heads(heads, [*range(dim), *[ZERO] * window]),
        )
        return self._linear(ops, x.of_heads(heads, range(dim)), "self_attn.post", heads * dim)

    def _by_phase(self, query: Value, phase: Value, heads: int) -> Value:
        """For each head and phase, the relative term of the score of the last key in that phase."""
        window, hidden, dim = phase.width, query.width, query.width // heads
        vectors = parameter(f"{self.name}.self_attn.relative_keys", window * hidden)
        by_distance = (query.tile(window) * vectors).sum(dim)  # Same bits: it is a row op.
        cells = list(itertools.product(range(heads), range(window), range(window)))
        terms = by_distance.take([distance * hidden + head * dim for head, _, distance in cells])
        queries_phases = [(keys_phase + distance) % window for _, keys_phase, distance in cells]
        by_phase = (terms * phase.take(queries_phases)).sum(window)  # Same bits: it is a row op.
        return by_phase.take(range(0, len(cells), window))

    def _linear(self, ops: Ops, x: Value, name: str, outputs: int) -> Value:
        is_clipped = bool(self.config.get("use_clipped_linears"))
        return Linear(f"{self.name}.{name}", outputs, x.width, is_clipped)(ops, x)

    def _norm(self, name: str, epsilon: float = EPSILON) -> Norm:
        return Norm(f"{self.name}.{name}", self.config.size("hidden_size"), epsilon)


@dataclass(frozen=True)
class Conformer:
    """From the subsampled spectrogram, with each row's phase beside it, to embeddings."""

    input: Matrix
    window: int
    layers: Sequence[ConformerLayer]
    output: Matrix
    embedder: Embedder

    def forward(self, ops: Ops) -> Value:
        widths = self.input.inputs, self.window
        x, phase = ops.features(sum(widths)).split(*widths)
        x = ops.linear(x, self.input)
        for layer in self.layers:
            x = layer.forward(ops, x, phase)
            ops.pause()
        return self.embedder(ops, ops.linear(x, self.output))


def _encode(window: int, inputs: Floats, run: RunStage, tables: Tables) -> Encoding:
    """Of a recording's log-mel frames."""
    x = inputs[..., None]  # [time, band, channel]
    for stage in "layer0", "layer1":
        padded = np.pad(x, ((1, 1), (1, 1), (0, 0)))
        windows = sliding_window_view(padded, (3, 3), (0, 1))[::2, ::2]
        bands = []
        for band in windows.swapaxes(0, 1):  # One at a time, or the buffers would be huge.
            bands.append((yield from run(stage, band.reshape(len(band), -1))))
        x = np.stack(bands, 1)
    phases = np.eye(window, dtype=np.float32)[np.arange(len(x)) % window]
    return (yield from run("conformer", np.hstack([x.reshape(len(x), -1), phases])))


def mels(config: Config) -> int:
    """The bands that it reads. They are as many as its first convolution's channels."""
    return _channels(config.with_defaults(**_DEFAULTS))[0]


def conformer_tower(config: Config, width: int) -> Tower:
    config = config.with_defaults(**_DEFAULTS)
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    window = config.size("attention_context_left", least=2, most=65) - 1
    config.with_defaults(attention_chunk_size=12).require("attention_chunk_size", window)
    config.require("attention_context_right", 0)
    config.require("hidden_act", "silu")
    config.require("gradient_clipping", 1e10)  # No activation comes near it.
    if hidden % (2 * heads):
        raise unsupported(f"{heads} heads in a hidden_size of {hidden}")

    def subsampling(name: str, outputs: int, inputs: int) -> Subsampling:
        kernel = Matrix(f"{_SUBSAMPLING}.{name}.conv", outputs, 9 * inputs, precise=True)
        norm = Norm(f"{_SUBSAMPLING}.{name}.norm", outputs, config.number("rms_norm_eps"))
        return Subsampling(kernel, norm)

    (first, second), outputs = _channels(config), config.size("output_proj_dims")
    names = [f"{_TOWER}.layers.{i}" for i in range(config.size("num_hidden_layers", most=1024))]
    conformer = Conformer(
        Matrix(f"{_SUBSAMPLING}.input_proj_linear", hidden, ceil_div(first, 4) * second),
        window,
        [ConformerLayer(name, config) for name in names],
        Matrix(f"{_TOWER}.output_proj", outputs, hidden, bias=True),
        Embedder.of(config, "audio", width, outputs),
    )
    compute = functools.partial(_relative_keys, window)
    derived = {
        f"{name}.self_attn.relative_keys": Derived(
            f"{name}.self_attn.relative_k_proj.weight", (hidden, hidden), compute
        )
        for name in names
    }
    stages = {
        "layer0": TowerStage(subsampling("layer0", first, 1), FRAMES_PER_TOKEN // 2),
        "layer1": TowerStage(subsampling("layer1", second, first), 1),
        "conformer": TowerStage(conformer, 1, derived),
    }
    return Tower(stages, width, functools.partial(_encode, window))


def _channels(config: Config) -> tuple[int, int]:
    name = "subsampling_conv_channels"
    if len(given := config.items(name)) != 2:
        raise unsupported(f"{len(given)} {name}")
    first, second = (in_range(name, count, 1, 4096) for count in given)
    return first, second


def _relative_keys(window: int, projection: Floats) -> numerics.Doubles:
    """The projection of each distance's sines and cosines, one after another."""
    count = len(projection) // 2
    frequencies = numerics.exp(np.arange(count) * -_log(10_000) / max(count - 1, 1))
    half_turns = np.arange(window)[:, None] * frequencies / math.pi
    sinusoids = numerics.sin_pi(np.hstack([half_turns, half_turns + 0.5]))
    return numerics.matmul(sinusoids, projection.T).ravel()


def _log(x: float) -> float:
    return float(numerics.log(x))
