"""Sends the ranks only what is new in each block table, which for a long context is very little.

A rank's copy stays one list from step to step, as the engine's is, so its backend can tell it too.
"""

from typing import NamedTuple

from tokenmill.backends.interface import Span


class SentSpan(NamedTuple):
    """A span whose `blocks` are those that follow the first `kept` of the table `key`."""

    span: Span
    key: int
    kept: int


class TableSender:
    """The engine's side. It and a `TableReceiver` both remember the last step's tables alone."""

    def __init__(self) -> None:
        self._sent: dict[int, list[int]] = {}

    def pack(self, spans: list[Span]) -> list[SentSpan]:
        last, self._sent, packed = self._sent, {}, []
        for span in spans:
            before = last.get(key := id(span.blocks), [])
            kept = len(before) if span.blocks[: len(before)] == before else 0
            self._sent[key] = span.blocks.copy()
            packed.append(SentSpan(span._replace(blocks=span.blocks[kept:]), key, kept))
        return packed


class TableReceiver:
    """A rank's side."""

    def __init__(self) -> None:
        self._tables: dict[int, list[int]] = {}

    def unpack(self, packed: list[SentSpan]) -> list[Span]:
        last, self._tables, spans = self._tables, {}, []
        for span, key, kept in packed:
            table = self._tables[key] = last.get(key, [])
            table[kept:] = span.blocks
            spans.append(span._replace(blocks=table))
        return spans
