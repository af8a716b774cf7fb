"""SigLIP's image encoder, and the connector that turns its states into a decoder's embeddings."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.layers import Matrix, Norm
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.block import Block


@dataclass(frozen=True)
class Tower:
    """From a square tile's patches, row by row, to their states."""

    patches: Matrix
    positions: Matrix
    layers: list[Block]
    norm: Norm

    def forward(self, ops: Ops) -> Value:
        x = ops.linear(ops.features(self.patches.inputs), self.patches)
        x = ops.embed(self.positions, "position", residual=x)
        for layer in self.layers:
            x = layer.attend(ops, ops.norm(x, layer.attention_norm), x)
            x = layer.mlp(ops, ops.norm(x, layer.mlp_norm), x)
        return ops.norm(x, self.norm)


@dataclass(frozen=True)
class Connector:
    projection: Matrix

    def forward(self, ops: Ops) -> Value:
        return ops.linear(ops.features(self.projection.inputs), self.projection)


@dataclass(frozen=True)
class Vision:
    """A model's image encoder, and the geometry of its tiles."""

    tower: Tower
    connector: Connector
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
