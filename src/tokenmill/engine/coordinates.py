"""Where a rotary with several axes puts the tokens of a request that has media."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokenmill.engine.interface import Piece


@dataclass(frozen=True, eq=False)
class Coordinates:
    """Each token's time, row and column. They follow from the prompt, so no cache holds them.

    A piece takes up fewer positions than it has tokens, which shifts all the text after it.
    """

    table: NDArray[np.int64]  # As far as the last piece's end.
    shift: int  # Of every axis from there on.

    @classmethod
    def of(cls, pieces: Iterable[Piece]) -> Self | None:
        """None if all of them count as text does."""
        placed = [(one.places, one.positions) for one in pieces if one.positions is not None]
        if not placed:
            return None
        table = np.arange(placed[-1][0][-1] + 1)[:, None].repeat(3, 1)
        done = shift = 0
        for places, offsets in placed:
            start, end = places[0] + shift, places[-1] + 1
            table[done:end] += shift
            table[places] = start + offsets
            done, shift = end, start + int(offsets.max()) + 1 - end
        return cls(table, shift)

    def rows(self, position: int, length: int) -> list[tuple[int, int, int]]:
        listed = list(map(tuple, self.table[position : position + length].tolist()))
        rest = range(position + len(listed) + self.shift, position + length + self.shift)
        return listed + [(at, at, at) for at in rest]
