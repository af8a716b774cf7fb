"""The protocol that each family of multimodal models implements, and its records."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from tokenmill.models.config import Config
from tokenmill.text.content_parts import MediaKind
from tokenmill.text.tokenizer import Tokenizer

Size = tuple[int, int]  # Width and height.


class ProcessorConfigs(NamedTuple):
    """A checkpoint's settings, from whichever files transformers saved them in."""

    model: Config  # config.json.
    processor: Config  # The top level of processor_config.json.
    image: Config
    video: Config
    audio: Config
    most_tokens: Mapping[str, int]  # The operator's bounds on an image and a video of free size.


class Modality(NamedTuple):
    """How a model takes one kind of media."""

    marker: int | str  # The token or the text that stands for an item in a prompt.
    most_tokens: int  # In one piece. This sizes the tower's buffers.
    most_seconds: float = 3600
    sample_rate: int = 16_000  # Of audio.
    both_ways: bool = False  # Whether its pieces may attend both ways, and so need room in a step.


class MediaHeader(NamedTuple):
    """What is known of an item before it is decoded for the model."""

    kind: MediaKind
    size: Size = (0, 0)  # Upright.
    length: int = 1  # A video's frames, or a recording's samples at the model's rate.
    rate: float = 1  # Of those, in a second. Frame i of a video is what it shows at i / rate.
    low_detail: bool = False

    @property
    def seconds(self) -> float:
        return self.length / self.rate


class PieceLayout(NamedTuple):
    """The tokens that the tower encodes in one pass: a tile, a whole image, or a few frames."""

    tokens: int
    both_ways: bool = False  # These two are described in the engine's `Piece`.
    positions: NDArray[np.int32] | None = None


class MediaLayout(NamedTuple):
    """An item's placeholder."""

    text: str  # It replaces the marker, and is tokenised with the text around it.
    token: int  # The pieces take its copies in `text` in order, whatever stands between them.
    pieces: Sequence[PieceLayout]
    frames: Sequence[int] = ()  # Those of a video that are needed, in order. They may repeat.


class MediaProcessor(Protocol):
    """Turns an item of media into a placeholder for the prompt, and inputs for a tower.

    An implementation is a dataclass of JSON values, so that it fits in a `ProcessorSpec`. It
    refuses an item by raising `ValueError` with the cause.
    """

    @classmethod
    def from_configs(cls, configs: ProcessorConfigs) -> Self:
        """Raises `SetupError` for what it does not support. The model then reads only text."""

    @property
    def modalities(self) -> Mapping[MediaKind, Modality]: ...

    def layout(self, header: MediaHeader, tokenizer: Tokenizer) -> MediaLayout:
        """It has only the header, so that a prompt that is too long is refused undecoded."""

    def inputs(
        self, header: MediaHeader, decoded: Iterable[NDArray[Any]]
    ) -> Iterable[NDArray[Any]]:
        """An array for each piece. These are hashed and kept, so pixels should stay 8-bit.

        `decoded` has an image, or the layout's frames, as upright [height, width, RGB]. For a
        recording it has one array of all its mono float32 samples.
        """

    def normalise(self, kind: MediaKind, inputs: NDArray[Any]) -> NDArray[np.float32]:
        """A piece's inputs as the tower takes them. This runs on the engine's thread."""
