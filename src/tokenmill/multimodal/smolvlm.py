"""The media processor of SmolVLM2: that of Idefics3, with video."""

import datetime
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tokenmill.multimodal.idefics3 import Idefics3Processor
from tokenmill.multimodal.processor import MediaHeader, MediaLayout, Modality, ProcessorConfigs
from tokenmill.text.content_parts import MediaKind
from tokenmill.text.tokenizer import Tokenizer

_UNITS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"),
    "nineteen",
)
_TENS = "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"


@dataclass(frozen=True)
class SmolVLMProcessor(Idefics3Processor):
    """Shows a video as evenly spaced frames, each in one tile after its time."""

    fps: float = 1
    most_frames: int = 64

    @classmethod
    def from_configs(cls, configs: ProcessorConfigs) -> Self:
        video, sampling = configs.video, configs.video.part("video_sampling")
        return replace(
            super().from_configs(configs),
            fps=sampling.number("fps", video.get("fps", cls.fps)),
            most_frames=sampling.size(
                "max_frames", video.get("num_frames", cls.most_frames), most=999
            ),
        )

    @property
    def modalities(self) -> dict[MediaKind, Modality]:
        return super().modalities | {"video": Modality("<video>", self.tile_tokens)}

    def layout(self, header: MediaHeader, tokenizer: Tokenizer) -> MediaLayout:
        tiles = super().layout(header, tokenizer)
        if header.kind == "image":
            return tiles
        frames, duration = self._frames(header), datetime.timedelta(seconds=int(header.seconds))
        # The model was trained on exactly these words.
        text = f"You are provided the following series of {_in_words(len(frames))} frames"
        text += f" from a {duration} [H:MM:SS] video.\n"
        for frame in frames:
            minutes, seconds = divmod(int(frame / header.rate), 60)
            text += f"\nFrame from {minutes:02}:{seconds:02}:{tiles.text}"
        return MediaLayout(f"{text}\n\n", self.token, [*tiles.pieces] * len(frames), frames)

    def _frames(self, header: MediaHeader) -> list[int]:
        count = max(1, min(round(self.fps * header.seconds), self.most_frames))
        first, last = 0, header.length - 1
        if header.seconds - 2 > self.most_frames * self.fps:  # It loses a second at each end.
            first, last = int(header.rate), min(int(header.length - header.rate), last)
        return sorted(set(np.linspace(first, last, count, dtype=int).tolist()))


def _in_words(number: int) -> str:
    """A number below a thousand."""
    if number < 20:
        return _UNITS[number]
    if number < 100:
        tens, rest = divmod(number, 10)
        return _TENS[tens - 2] + (f"-{_UNITS[rest]}" if rest else "")
    hundreds, rest = divmod(number, 100)
    return f"{_UNITS[hundreds]} hundred" + (f" and {_in_words(rest)}" if rest else "")
