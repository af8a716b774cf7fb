"""A batch as the kernels read it: one array of int32, which goes to the device in one copy."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tokenmill.backends.interface import BLOCK_SIZE, Batch, Span
from tokenmill.backends.ops import Attention, LongRope
from tokenmill.backends.torch import tasks

_FIRST_CAPACITY = 1 << 20
_ALIGN = 4  # Numbers. Triton compiles afresh for a pointer that is not aligned.

# Torch reuses a pinned buffer once it is freed and its copy has run. But to free one after a fault
# aborts the process, so they are held here until a step is seen to end well.
pinned: list[torch.Tensor] = []


def upload(numbers: "array[int]", device: torch.device) -> torch.Tensor:
    return _staged(numbers, device).to(device, non_blocking=True)


def _staged(numbers: "array[int] | NDArray[np.int32]", device: torch.device) -> torch.Tensor:
    host = torch.frombuffer(numbers, dtype=torch.int32)
    if device.type == "cuda":
        pinned.append(host := host.pin_memory())
    return host


class Work(NamedTuple):
    """On one of the caches."""

    slots: torch.Tensor  # For each row, its place there: page * BLOCK_SIZE + offset, or negative.
    tasks: torch.Tensor  # Their number, and how far on from here they start.


@dataclass(frozen=True)
class Step:
    """Views of `numbers`, whose places depend on the number of rows alone, as a graph needs."""

    spans: list[Span]
    numbers: torch.Tensor
    sources: torch.Tensor  # For each row, the place of its token in `numbers`.
    positions: torch.Tensor
    owners: torch.Tensor  # The index of its span. A row of padding has -1.
    blocks: Work
    recent: Work
    partials: torch.Tensor  # For each segment and head: its output, maximum and sum.
    arrivals: torch.Tensor  # Counts a row's finished segments. Zero between kernels.
    long_positions: torch.Tensor | None = None  # With LongRoPE: each row's line in its `turns`.

    def turn_lines(self, attention: Attention) -> torch.Tensor:
        """For each row, its line in the layer's `turns`."""
        if self.long_positions is not None and isinstance(attention.rotary, LongRope):
            return self.long_positions
        return self.positions

    def work(self, attention: Attention) -> Work:
        return self.recent if attention.window else self.blocks


class StepWriter:
    """Steps share one buffer on the device, which moves only when a step outgrows it."""

    def __init__(
        self, attentions: Sequence[Attention], deltas: bool, vocabulary: int, device: torch.device
    ) -> None:
        self._deltas, self._vocabulary, self._device = deltas, vocabulary, device
        self._lasting = next((one for one in attentions if not one.window), None)
        widest = max(attentions, key=lambda one: one.window or 0, default=Attention(1, 1, 2, None))
        self._windowed = widest if widest.window else None
        rotaries = (one.rotary for one in attentions)
        self._long_rope = next((one for one in rotaries if isinstance(one, LongRope)), None)
        self._numbers = torch.empty(_FIRST_CAPACITY, dtype=torch.int32, device=device)
        self._partials = torch.empty(
            tasks.PARTIALS, widest.heads, widest.head_dim + 4, device=device
        )
        self._arrivals = self._numbers.new_zeros(tasks.PARTIALS, widest.kv_heads)

    def write(self, batch: Batch, rows: int, sizes: tuple[int, int], drawn: torch.Tensor) -> Step:
        """Pads the batch to `rows`. Placeholders stand for tokens of `drawn`, on the device.

        `sizes` are the caches'. A bad index would take the device down, and every request with it.
        """
        spans, tokens = batch.spans, np.asarray(array("i", batch.tokens))
        if not -len(drawn) <= (least := tokens.min()) <= tokens.max() < self._vocabulary:
            raise ValueError("a token is outside the vocabulary")
        row, lengths = np.arange(len(tokens)), np.array([span.length for span in spans])
        owners = np.repeat(np.arange(len(spans)), lengths)
        positions = row + ([span.position for span in spans] + lengths - lengths.cumsum())[owners]

        # Sources, positions, owners, each cache's slots, and with LongRoPE the long positions.
        # Then each cache's `Work.tasks`.
        padding = [[0], [0], [-1], [-1], [-1]] + [[0]] * bool(self._long_rope)
        by_row = np.full((len(padding), -(-rows // _ALIGN) * _ALIGN), padding, np.int32)
        real, headers = by_row[:, : len(tokens)], np.zeros((2, _ALIGN), np.int32)
        parts, size = [by_row.ravel(), headers.ravel()], by_row.size + headers.size
        for cache, (tables, work) in enumerate(self._work(spans, *sizes)):
            pages = tables.pages[np.array(tables.starts)[owners] + positions // BLOCK_SIZE]
            real[3 + cache] = pages * BLOCK_SIZE + positions % BLOCK_SIZE
            headers[cache, :2] = len(work), size - by_row.size - cache * _ALIGN
            parts.append(tasks.pack(work, tables))
            size += len(parts[-1])
        real[:3] = size + np.where(tokens < 0, len(tokens) + ~tokens, row), positions, owners
        by_row[0, len(tokens) :] = by_row[0, 0]  # Padding repeats a token that is sure to exist.
        if self._long_rope:
            short = self._long_rope.short_context
            is_long = np.array([s.is_long or s.position + s.length > short for s in spans])
            real[5] = positions + short * is_long[owners]

        whole = self._send(np.concatenate([*parts, tokens]), drawn, least < 0)
        sources, places, owned, *rest = whole[: by_row.size].view(by_row.shape)[:, :rows]
        blocks, recent = (Work(rest[i], whole[by_row.size + i * _ALIGN :]) for i in (0, 1))
        scratch = self._partials, self._arrivals
        return Step(spans, whole, sources, places, owned, blocks, recent, *scratch, *rest[2:])

    def _work(
        self, spans: list[Span], blocks: int, entries: int
    ) -> Iterator[tuple[tasks.Tables, list[tasks.Task]]]:
        """On the blocks, and then on the entries if the model has any."""
        tables = tasks.block_tables(spans, blocks)
        yield tables, tasks.attention_tasks(spans, tables, self._lasting) if self._lasting else []
        if self._windowed:
            tables = tasks.entry_tables(spans, entries, self._windowed.window)
            yield tables, tasks.attention_tasks(spans, tables, self._windowed)
        elif self._deltas:
            tables = tasks.entry_tables(spans, entries, None)
            yield tables, tasks.delta_tasks(spans, tables)

    def _send(self, numbers: NDArray[np.int32], drawn: torch.Tensor, ahead: bool) -> torch.Tensor:
        size = len(numbers)
        if size + len(drawn) > len(self._numbers):
            self._numbers = self._numbers.new_empty(2 * (size + len(drawn)))
        self._numbers[:size].copy_(_staged(numbers, self._device), non_blocking=True)
        if ahead:
            self._numbers[size : size + len(drawn)] = drawn
        return self._numbers
