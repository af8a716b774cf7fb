"""The host's work on an image's grid of pixels or states, which is [rows, columns, channels]."""

import numpy as np

from tokenmill import numerics
from tokenmill.models.tower import Floats


def patches(grid: Floats, side: int, *, channels_first: bool) -> Floats:
    """A row for each whole square, in reading order. A convolution has its channels first."""
    rows, columns = grid.shape[0] // side, grid.shape[1] // side
    squares = grid[: rows * side, : columns * side].reshape(rows, side, columns, side, -1)
    within = (4, 1, 3) if channels_first else (1, 3, 4)
    return squares.transpose(0, 2, *within).reshape(rows * columns, -1)


def averaged(grid: Floats, side: int) -> Floats:
    """The mean of each square, in reading order."""
    squares = patches(grid, side, channels_first=False).reshape(-1, side**2, grid.shape[2])
    return numerics.mean(squares, 1).astype(np.float32)


def coordinates(rows: int, columns: int) -> list[tuple[int, int, int]]:
    """Each cell's time, row and column, in reading order."""
    return [(0, row, column) for row in range(rows) for column in range(columns)]


def positions(by_row: Floats, by_column: Floats) -> Floats:
    """Each cell's position embedding, as the sum of its row's and its column's."""
    return np.reshape(by_row[:, None] + by_column, (-1, by_row.shape[1]))
