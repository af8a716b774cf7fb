"""The protocol that each family of image models implements."""

from typing import TYPE_CHECKING, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from tokenmill.models.config import Config
from tokenmill.models.vision import Vision
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # Only a model that reads images may import Pillow.
    from PIL.Image import Image

Size = tuple[int, int]  # Width and height.
Tile = NDArray[np.uint8]  # [height, width, RGB]: what the encoder reads in one pass.


class MediaProcessor(Protocol):
    """Turns an image into placeholder tokens for the prompt, and tiles for the encoder.

    An implementation is a dataclass of JSON values, so that it fits in a `ProcessorSpec`.
    """

    @property
    def token(self) -> int:
        """The token that a chat template writes for an image."""

    @classmethod
    def from_config(cls, config: Config, vision: Vision) -> Self:
        """Reads preprocessor_config.json, and refuses what it does not support."""

    def grid(self, size: Size, low_detail: bool) -> Size:
        """Chooses an image's layout from its size, so that a long prompt is refused undecoded."""

    def placeholder(self, grid: Size, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
        """The tokens that replace `token`, and where each tile's embeddings start among them."""

    def tiles(self, image: "Image", grid: Size) -> list[Tile]:
        """Resizes and cuts an upright RGB image, in the order of the placeholder's tiles."""

    def normalise(self, tile: Tile) -> NDArray[np.float32]:
        """The pixel values that the encoder takes."""
