"""Whisper: an encoder of a window of log-mel frames, and a decoder of its text."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tokenmill.backends.interface import Rows
from tokenmill.backends.layers import Matrix
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import ZERO, Value, total
from tokenmill.models.config import Config
from tokenmill.models.decoder import Branch, Sublayer
from tokenmill.models.encoder_decoder import (
    EncoderDecoder,
    Features,
    Half,
    Normalise,
    Positions,
    SourceEncoder,
    readers,
)

_TAPS, _STRIDE = 3, 2  # Both convolutions have these taps, and the second has this stride.
_REACH = 2 * _TAPS - 1  # The frames that one position depends on.


def _neighbourhoods(frames: Rows) -> Rows:
    """For each position, each mel bin's values in the frames that it depends on."""
    windows = sliding_window_view(np.pad(frames, ((2, 1), (0, 0))), _REACH, axis=0)[::_STRIDE]
    return windows.reshape(len(windows), -1)


@dataclass(frozen=True)
class Convolutions:
    """The two convolutions, as products within a row: the first runs for each tap of the second."""

    first: Matrix
    second: Matrix

    def forward(self, ops: Ops, stream: Value) -> Value:
        mels, taps = stream.width // _REACH, list[Value]()
        for tap in range(_TAPS):
            x = ops.expand(stream.of_heads(mels, range(tap, tap + _TAPS)), (self.first,), "gelu")
            taps.append(x.of_heads(x.width, [0 if at == tap else ZERO for at in range(_TAPS)]))
        # At position 0, the first tap reads the second convolution's padding.
        taps[0] *= ops.computed((ops.positions() * -1).at_least(-1) * -1)
        return ops.expand(total(taps), (self.second,), "gelu")


def whisper(config: Config) -> EncoderDecoder:
    encoder, decoder = (Half(config, side, key_bias=False) for side in ("encoder", "decoder"))
    hidden, mels = encoder.hidden, config.size("num_mel_bins", 80)
    longest = config.size("max_source_positions", 1500, most=2**15)
    context = config.size("max_target_positions", 448)
    convolutions = Convolutions(
        replace(encoder.matrix("conv1", hidden, _TAPS * mels), precise=True),
        encoder.matrix("conv2", hidden, _TAPS * hidden),
    )
    sublayers: list[Sublayer] = [convolutions, Positions(encoder.table("embed_positions", longest))]
    sublayers += [
        *(Branch(*one) for one in encoder.layers()),
        Normalise(encoder.norm("layer_norm")),
    ]
    features = Features((_STRIDE * longest, mels), _REACH * mels, _neighbourhoods)

    layers = decoder.layers(longest)
    table = decoder.table("embed_tokens", config.size("vocab_size"))
    return EncoderDecoder(
        table,
        [Branch(*one) for one in layers],
        decoder.norm("layer_norm"),
        table if config.get("tie_word_embeddings", True) else replace(table, name="proj_out"),
        context,
        decoder.table("embed_positions", context),
        encoder=SourceEncoder(features, sublayers, readers(layers)),
    )
