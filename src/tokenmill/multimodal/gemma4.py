"""The media processors of Gemma 4 and its unified model, which differ only in how they hear."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tokenmill import numerics
from tokenmill.host import ceil_div
from tokenmill.models.config import Config, unsupported
from tokenmill.models.gemma4_towers import media_tokens
from tokenmill.models.gemma4_towers.audio import FRAMES_PER_TOKEN, mels
from tokenmill.models.gemma4_towers.layers import sides
from tokenmill.models.gemma4_towers.unified import samples_per_token
from tokenmill.models.tower import Floats
from tokenmill.multimodal.levels import Levels, normalised, read_levels
from tokenmill.multimodal.mel import MelSpectrogram, frames_of
from tokenmill.multimodal.processor import (
    MediaHeader,
    MediaLayout,
    Modality,
    PieceLayout,
    ProcessorConfigs,
    Size,
)
from tokenmill.multimodal.resize import resize
from tokenmill.text.content_parts import MediaKind
from tokenmill.text.tokenizer import Tokenizer

_FEWEST_TOKENS, _MOST_TOKENS = 70, 1120  # The model was trained on budgets between these.
_RATE, _MOST_SECONDS = 16_000, 30
_MOST_SAMPLES = _MOST_SECONDS * _RATE  # A codec may pad a recording a little past this.
_FRAME, _HOP, _FFT_LENGTH, _MEL_FLOOR = 320, 160, 512, 1e-3
_SPECTROGRAM = {
    "frame_length": _FRAME,
    "hop_length": _HOP,
    "fft_length": _FFT_LENGTH,
    "min_frequency": 0,
    "max_frequency": _RATE / 2,
    "preemphasis": 0,
    "input_scale_factor": 1,
    "mel_floor": _MEL_FLOOR,
    "per_bin_mean": None,
    "per_bin_stddev": None,
}


@dataclass(frozen=True)
class Gemma4Processor:
    """Scales an image or a frame to a budget of tokens, and hears log-mel frames."""

    tokens: Mapping[str, tuple[int, int, int]]  # By kind: the first, the repeated one and the last.
    budgets: Mapping[str, int]  # These three are for images and for video.
    resample: Mapping[str, int]
    levels: Mapping[str, Levels]
    side: int  # Of a token, in pixels.
    both_ways: bool
    most_frames: int
    audio_width: int  # Of a row of the audio tower's inputs.

    @classmethod
    def from_configs(cls, configs: ProcessorConfigs) -> Self:
        model, own = configs.model, media_tokens(configs.model)
        boi, eoi = model.size("boi_token_id", 255_999), model.size("eoi_token_id", 258_882)
        boa, eoa = model.size("boa_token_id", 256_000), model.size("eoa_token_index", 258_883)
        configs.audio.require("sampling_rate", _RATE)
        visual, bounds = _visual_settings(configs), configs.most_tokens  # A bound may be 0.
        budgets = {
            kind: min(config.size("max_soft_tokens", most=_MOST_TOKENS), bounds[kind] or 1)
            for kind, config in visual.items()
        }
        frames = configs.video.size("num_frames", 32, most=4096)
        if max(budgets.values()) > (longest := cls._longest_side(model.part("vision_config"))):
            raise unsupported(f"more max_soft_tokens than the {longest} that have positions")
        return cls(
            tokens={k: (boa, own[k], eoa) if k == "audio" else (boi, own[k], eoi) for k in own},
            budgets=budgets,
            resample={k: one.size("resample", 3, least=0, most=5) for k, one in visual.items()},
            levels={kind: read_levels(config) for kind, config in visual.items()},
            side=math.prod(sides(model.part("vision_config"))),
            both_ways=model.part("text_config").get("use_bidirectional_attention") == "vision",
            most_frames=min(frames, bounds["video"] // budgets["video"]),
            audio_width=cls._audio_width(configs),
        )

    @property
    def modalities(self) -> dict[MediaKind, Modality]:
        image, audio = self.tokens["image"][1], self.tokens["audio"][1]
        return {
            "image": Modality(image, self.budgets["image"], both_ways=self.both_ways),
            "video": Modality("<|video|>", self.budgets["video"], both_ways=self.both_ways),
            "audio": Modality(audio, self._audio_tokens(_MOST_SAMPLES), _MOST_SECONDS),
        }

    def layout(self, header: MediaHeader, tokenizer: Tokenizer) -> MediaLayout:
        if header.kind != "audio":
            piece = PieceLayout(math.prod(self._grid(header)), self.both_ways)
        elif tokens := self._audio_tokens(min(header.length, _MOST_SAMPLES)):
            piece = PieceLayout(tokens)
        else:
            raise ValueError("it is too short")
        first, repeated, last = map(tokenizer.spelling, self.tokens[header.kind])
        text, token = first + repeated * piece.tokens + last, self.tokens[header.kind][1]
        if header.kind != "video":
            return MediaLayout(text, token, [piece])
        count = min(self.most_frames, header.length)
        frames = [index * header.length // count for index in range(count)]
        times = (divmod(int(frame / header.rate), 60) for frame in frames)
        text = " ".join(f"{minutes:02}:{seconds:02} {text}" for minutes, seconds in times)
        return MediaLayout(text, token, [piece] * count, frames)

    def inputs(
        self, header: MediaHeader, decoded: Iterable[NDArray[Any]]
    ) -> Iterator[NDArray[Any]]:
        if header.kind == "audio":
            return (self._audio_rows(samples[:_MOST_SAMPLES]) for samples in decoded)
        width, height = (count * self.side for count in self._grid(header))
        return (resize(one, (width, height), self.resample[header.kind]) for one in decoded)

    def normalise(self, kind: MediaKind, inputs: NDArray[Any]) -> Floats:
        return inputs if kind == "audio" else normalised(inputs, self.levels[kind])

    def _grid(self, header: MediaHeader) -> Size:
        """The most columns and rows of tokens that keep its shape, within the budget."""
        budget, (width, height) = self.budgets[header.kind], header.size
        budget = min(budget, _FEWEST_TOKENS) if header.low_detail else budget
        factor = math.sqrt(budget * self.side**2 / (width * height))
        columns, rows = int(factor * width / self.side), int(factor * height / self.side)
        if columns and rows:
            return columns, rows
        along = min(max(width, height) // min(width, height), budget)
        return (along, 1) if width > height else (1, along)

    @staticmethod
    def _longest_side(vision: Config) -> int:
        """In tokens."""
        return vision.size("position_embedding_size", 10_240) // sides(vision)[1]

    @staticmethod
    def _audio_width(configs: ProcessorConfigs) -> int:
        width = mels(configs.model.part("audio_config"))
        for name, value in (_SPECTROGRAM | {"feature_size": width}).items():
            configs.audio.require(name, value)
        return width

    def _audio_tokens(self, samples: int) -> int:
        return ceil_div((samples - 1) // _HOP, FRAMES_PER_TOKEN)

    def _audio_rows(self, samples: Floats) -> Floats:
        """Frames are centred on their hops, and each needs one more sample after its end."""
        frames = frames_of(np.pad(samples[:-1], (_FRAME // 2, 0)), _FRAME, _HOP)
        energies = _spectrogram(self.audio_width).energies(frames)
        return numerics.log(energies + _MEL_FLOOR).astype(np.float32)


class Gemma4UnifiedProcessor(Gemma4Processor):
    """Hears the samples themselves."""

    @staticmethod
    def _longest_side(vision: Config) -> int:
        return vision.size("mm_posemb_size", 1120)

    @staticmethod
    def _audio_width(configs: ProcessorConfigs) -> int:
        return samples_per_token(configs.model.part("audio_config"))

    def _audio_tokens(self, samples: int) -> int:
        return ceil_div(samples, self.audio_width)

    def _audio_rows(self, samples: Floats) -> Floats:
        return np.pad(samples, (0, -len(samples) % self.audio_width)).reshape(-1, self.audio_width)


def _visual_settings(configs: ProcessorConfigs) -> dict[str, Config]:
    plain = {"image_mean": 0, "image_std": 1}
    image = configs.image.with_defaults(**plain, max_soft_tokens=280, do_normalize=False)
    video = configs.video.with_defaults(**plain, max_soft_tokens=_FEWEST_TOKENS)
    if configs.video == configs.image:  # Video has no settings of its own.
        video = video.with_values(max_soft_tokens=_FEWEST_TOKENS)
    for config in image, video:
        config.require("do_resize", True)
    return {"image": image, "video": video}


@functools.cache
def _spectrogram(bands: int) -> MelSpectrogram:
    return MelSpectrogram(_RATE, _FFT_LENGTH, bands, "htk", squared=False)
