"""The media processor of Qwen3-VL, Qwen3.5 and Qwen4."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokenmill.host import ceil_div
from tokenmill.models.config import Config, in_range
from tokenmill.models.qwen_vl import PatchGeometry
from tokenmill.multimodal.levels import Levels, normalised, read_levels
from tokenmill.multimodal.processor import (
    MediaHeader,
    MediaLayout,
    Modality,
    PieceLayout,
    ProcessorConfigs,
    Size,
)
from tokenmill.multimodal.resize import Pixels, resize
from tokenmill.text.content_parts import MediaKind
from tokenmill.text.tokenizer import Tokenizer

_START, _END = "<|vision_start|>", "<|vision_end|>"
_PADS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_MAX_ASPECT = 200
_LOW_DETAIL_TOKENS = 256  # 512 pixels square, as at OpenAI.
# The published settings leave a long video's pieces so many. A lower bound drops frames instead.
_LEAST_PIECE_TOKENS = 32


@dataclass(frozen=True)
class QwenVLProcessor:
    """Keeps an image's shape, and shows a video as pairs of frames, each after its time."""

    side: int  # Of a token, in pixels.
    frames: int  # In a piece of video.
    # By kind. An item is scaled until the pixels of all its frames are within the first two.
    least_pixels: dict[str, int]
    most_pixels: dict[str, int]
    most_tokens: dict[str, int]  # In a piece.
    resample: dict[str, int]
    levels: dict[str, Levels]
    fps: float
    least_frames: int
    most_frames: int

    @classmethod
    def from_configs(cls, configs: ProcessorConfigs) -> Self:
        patch, token_side, frames = PatchGeometry.of(configs.model)
        side, video, bounds = patch * token_side, configs.video, configs.most_tokens
        each = {"image": configs.image, "video": video}
        for config in each.values():
            config.require("do_resize", True)
            config.require("patch_size", patch)
            config.require("merge_size", token_side)
            config.require("temporal_patch_size", frames)
        video.require("do_sample_frames", True)
        least, most = (
            {kind: _pixels(config, *names) for kind, config in each.items()}
            for names in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))
        )
        most["image"] = min(most["image"], bounds["image"] * side**2)
        most["video"] = min(most["video"], bounds["video"] * frames * side**2)
        # Qwen's own code has this cap, and transformers will by default.
        is_capped = video.get("cap_pixels_per_frame", True)
        frame_tokens = video.size("max_video_tokens", 768) if is_capped else bounds["video"]
        return cls(
            side=side,
            frames=frames,
            least_pixels=least,
            most_pixels=most,
            most_tokens={
                "image": max(most["image"] // side**2, 1),
                "video": min(frame_tokens, bounds["image"] or frame_tokens, bounds["video"]),
            },
            resample={k: one.size("resample", 3, least=0, most=5) for k, one in each.items()},
            levels={kind: read_levels(config) for kind, config in each.items()},
            fps=video.number("fps", 2),
            least_frames=video.size("min_frames", 4),
            most_frames=min(
                video.size("max_frames", 768),
                frames * max(bounds["video"] // _LEAST_PIECE_TOKENS, 1),
            ),
        )

    @property
    def modalities(self) -> dict[MediaKind, Modality]:
        return {
            "image": Modality(_PADS["image"], self.most_tokens["image"]),
            "video": Modality(_START + _PADS["video"] + _END, self.most_tokens["video"]),
        }

    def layout(self, header: MediaHeader, tokenizer: Tokenizer) -> MediaLayout:
        pad, (columns, rows) = _PADS[header.kind], self._grid(header)
        if (token := tokenizer.token_id(pad)) is None:
            raise ValueError(f"the model's tokenizer lacks {pad}")
        positions = np.indices((1, rows, columns), np.int32).reshape(3, -1).T
        piece, text = PieceLayout(len(positions), positions=positions), pad * len(positions)
        if header.kind == "image":
            return MediaLayout(text, token, [piece])
        frames = self._sampled(header)
        frames += frames[-1:] * (-len(frames) % self.frames)
        ends = zip(frames[:: self.frames], frames[self.frames - 1 :: self.frames], strict=True)
        times = [(first / header.rate + last / header.rate) / 2 for first, last in ends]
        text = "".join(f"<{time:.1f} seconds>{_START}{text}{_END}" for time in times)
        return MediaLayout(text, token, [piece] * len(times), frames)

    def inputs(self, header: MediaHeader, decoded: Iterable[Pixels]) -> Iterator[Pixels]:
        columns, rows = self._grid(header)
        size, resample = (columns * self.side, rows * self.side), self.resample[header.kind]
        resized = (resize(one, size, resample) for one in decoded)
        while frames := list(itertools.islice(resized, self.frames)):
            yield np.stack(frames)

    def normalise(self, kind: MediaKind, inputs: Pixels) -> NDArray[np.float32]:
        return normalised(inputs, self.levels[kind])

    def _sampled(self, header: MediaHeader) -> list[int]:
        count = max(int(header.seconds * self.fps), self.least_frames)
        count = min(count, self.most_frames, header.length)
        return [round(at) for at in np.linspace(0, header.length - 1, count).tolist()]

    def _grid(self, header: MediaHeader) -> Size:
        """A piece's columns and rows of tokens."""
        (width, height), kind, area = header.size, header.kind, self.side**2
        if max(width, height) > _MAX_ASPECT * min(width, height):
            raise ValueError(f"one side is more than {_MAX_ASPECT} times the other")
        tokens, count, frames = self.most_tokens[kind], 1, 1
        if header.low_detail:
            tokens = min(tokens, _LOW_DETAIL_TOKENS)
        if kind == "video":
            count = max(len(self._sampled(header)), self.frames)
            frames = ceil_div(count, self.frames) * self.frames
            if (scale := self.side / min(width, height)) > 1:
                width, height = int(width * scale), int(height * scale)
        most = min(tokens * area, self.most_pixels[kind] // count) * count
        least, pixels = min(self.least_pixels[kind], most), frames * height * width

        sides = [round(one / self.side) for one in (width, height)]
        if frames * math.prod(sides) * area > most:
            sides = [int(one / math.sqrt(pixels / most) / self.side) for one in (width, height)]
        elif frames * math.prod(sides) * area < least:
            scale = math.sqrt(least / pixels)
            sides = [math.ceil(one * scale / self.side) for one in (width, height)]
        # Rounding up, as for a thin strip, must not pass the bound.
        tokens = max(most // (frames * area), 1)
        short = min(max(min(sides), 1), math.isqrt(tokens))
        long = min(max(*sides, 1), tokens // short)
        return (long, short) if width >= height else (short, long)


def _pixels(config: Config, older: str, name: str) -> int:
    """A bound on the area, though its newer name speaks of an edge."""
    sizes = config.part("size")
    given = config.get(older, sizes.get(name, sizes.get(older)))
    return int(in_range(name, given, 1, 2**40))
