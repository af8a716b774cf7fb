"""An image encoder: a tower, and a connector from its states to a decoder's embeddings."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.ops import Model


@dataclass(frozen=True)
class Vision:
    """A model's image encoder, and the geometry of its tiles."""

    tower: Model
    connector: Model
    patch_side: int  # In pixels.
    tile_side: int  # In patches.
    token_side: int  # In patches.
    token: int  # Its embedding gives way to the image's.

    @property
    def tile_tokens(self) -> int:
        return (self.tile_side // self.token_side) ** 2

    def tower_input(self, pixels: NDArray[np.float32]) -> NDArray[np.float32]:
        """From [height, width, channels]."""
        grid = pixels.reshape(self.tile_side, self.patch_side, self.tile_side, self.patch_side, -1)
        return grid.transpose(0, 2, 4, 1, 3).reshape(self.tile_side**2, -1)

    def connector_input(self, states: NDArray[np.float32]) -> NDArray[np.float32]:
        """A token has the states of a square of patches, side by side."""
        side = self.tile_side // self.token_side
        grid = states.reshape(side, self.token_side, side, -1)
        return grid.transpose(0, 2, 1, 3).reshape(self.tile_tokens, -1)
