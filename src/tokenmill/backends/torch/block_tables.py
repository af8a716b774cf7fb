"""Block tables that stay on the device from step to step, so that only their changes are sent."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cache_groups import CacheGroup
from tokenmill.backends.interface import BLOCK_SIZE, Span
from tokenmill.host import ceil_div

_FIRST_CAPACITY = 1 << 21  # Enough for a step whose contexts come to 8 million tokens.
_LEAST_ROOM = 64  # For a table of group 0. It also bounds how many are kept.


class _Full(NamedTuple):
    """A table of group 0, as it was sent."""

    blocks: list[int]
    start: int
    room: int


class _Sliding(NamedTuple):
    """A table of another group, as it was when a part of it was sent."""

    blocks: Mapping[int, int]
    start: int  # Where its block 0 would be.


class BlockTables:
    """The host's copy of the device's block tables, which lie end to end in `pages`.

    A span's table is looked up by its last block, and then compared with what was sent. So the
    engine may edit a table in any way, or be in another process, and need not say what changed.
    A table that has grown by a block sends just that, and any other change sends it whole, to a new
    place. Nothing is freed: once `pages` is full, it starts again with the tables of one step.
    """

    def __init__(self, groups: list[CacheGroup]) -> None:
        self.pages = np.empty(_FIRST_CAPACITY, np.int32)
        self._groups, self._counts = groups, list[int]()
        self.forget()

    def forget(self) -> None:
        """To be called if the result of `update` may not have reached the device."""
        self._full: dict[int, _Full] = {}
        self._sliding: dict[int, dict[Hashable, _Sliding]] = {}  # The last step's, by group.
        self._used = 0

    def update(
        self, spans: Mapping[int, list[Span]], counts: list[int]
    ) -> tuple[dict[int, NDArray[np.int64]], NDArray[np.int64]]:
        """Takes the spans for each group's number, and the sizes of the groups' pools.

        Gives where each span's block 0 is or would be, and the places in `pages` that have changed.
        """
        if counts != self._counts:
            self.forget()
            self._counts = counts.copy()
        self._places, self._blocks = list[int](), list[int]()
        was_empty = not self._used
        starts = {
            number: np.array(self._place_sliding(own, number) if number else self._place_full(own))
            for number, own in spans.items()
        }
        if was_empty and 2 * self._used > len(self.pages):
            self.pages = np.empty(1 << (2 * self._used).bit_length(), np.int32)
        elif self._used > len(self.pages):
            self.forget()
            return self.update(spans, counts)
        places = np.array(self._places, np.int64)
        self.pages[places] = self._blocks
        return starts, places

    def _place_full(self, spans: list[Span]) -> list[int]:
        starts, tables = [], self._full
        for span in spans:
            blocks = span.blocks
            if span.position + span.length > len(blocks) * BLOCK_SIZE:
                raise ValueError("a span lacks a block")
            sent = tables.get(blocks[-1])
            if not sent or sent.blocks != blocks:
                sent = tables[blocks[-1]] = self._send_full(blocks)
            starts.append(sent.start)
        return starts

    def _send_full(self, blocks: list[int]) -> _Full:
        if len(blocks) > 1 and (sent := self._full.pop(blocks[-2], None)):
            sent.blocks.append(blocks[-1])
            if len(blocks) <= sent.room and sent.blocks == blocks:
                self._send(0, sent.start + len(blocks) - 1, blocks[-1:])
                return sent
        room = max(2 * len(blocks), _LEAST_ROOM)
        self._send(0, start := self._take(room), blocks)
        return _Full(blocks.copy(), start, room)

    def _place_sliding(self, spans: list[Span], number: int) -> list[int]:
        """Only the blocks that a span reaches are sent. One that need not be there may be -1."""
        starts, group, before = [], self._groups[number], self._sliding.get(number, {})
        tables = self._sliding[number] = {}
        for span in spans:
            table, required = span.sliding[number - 1], group.required(span)
            first, end = required.start, ceil_div(span.position + span.length, BLOCK_SIZE)
            sent = before.get(key := (first, required.stop, end, table.get(end - 1)))
            if not sent or sent.blocks != table:
                blocks = [table.get(index, -1) for index in range(first, end)]
                if min(blocks[: len(required)], default=0) < 0:
                    raise ValueError("a span lacks a block")
                self._send(number, place := self._take(len(blocks)), blocks)
                sent = _Sliding(dict(table), place - first)
            tables[key] = sent
            starts.append(sent.start)
        return starts

    def _take(self, room: int) -> int:
        self._used += room
        return self._used - room

    def _send(self, number: int, place: int, blocks: list[int]) -> None:
        if max(blocks) >= self._counts[number] or (not number and min(blocks) < 0):
            raise ValueError("a block is outside the cache")
        self._places += range(place, place + len(blocks))
        self._blocks += blocks
