"""A batch as the kernels read it: one array of int32, which goes to the device in one copy.

The device's buffer starts with the block tables, which stay. Then come the step's sources,
positions, owners, each work's slots, and with LongRoPE the long positions; the head of each work's
tasks; any coordinates; and each lookup's rows. Only the number of rows moves those. Last are the
tasks, the tables' changes, the tokens, and those that the last step drew.
"""

from array import array
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tokenmill.backends.cache_groups import CacheGroup, CacheSpec
from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE, Batch, Span
from tokenmill.backends.layers import Attention, LongRope, MixingOp
from tokenmill.backends.lookups import Lookup
from tokenmill.backends.nodes import PositionsNode
from tokenmill.backends.torch import tasks
from tokenmill.backends.torch.block_tables import BlockTables
from tokenmill.backends.torch.staging import staged
from tokenmill.host import ceil_div
from tokenmill.weights.tensor import Tensors

_FIRST_CAPACITY = 1 << 21  # Ample, since graphs end when the buffer moves.
AXES = 3
_ALIGN = 4  # Numbers. Triton compiles afresh for a pointer that is not aligned.


class Work(NamedTuple):
    """What a step asks of the layers that have one cache group and one kind of task."""

    slots: torch.Tensor  # For each row, block * BLOCK_SIZE + offset, or negative.
    tasks: torch.Tensor  # Their number, and how far on from here they start.


class Step(NamedTuple):
    """A batch on the device, as views of `numbers`. For a graph's sake, only the rows move them."""

    spans: list[Span]
    numbers: torch.Tensor
    sources: torch.Tensor  # For each row, the place of its token in `numbers`.
    positions: torch.Tensor
    owners: torch.Tensor  # The index of its span. A row of padding has -1.
    groups: list[CacheGroup]
    works: dict[Hashable, Work]
    looked_up: dict[Lookup, torch.Tensor]  # The rows that the host has read, in float32.
    partials: torch.Tensor  # For each segment and head: its output, maximum and sum.
    arrivals: torch.Tensor  # Counts a row's finished segments. Zero between kernels.
    coordinates: torch.Tensor | None = None  # [rows, AXES], if the model reads any.
    long_positions: torch.Tensor | None = None  # With LongRoPE: each row's line in its `turns`.

    def turn_lines(self, attention: Attention) -> torch.Tensor:
        """For each row, its line in the layer's `turns`, or with axes its line for each."""
        if self.coordinates is not None and attention.rotary and attention.rotary.axes:
            return self.coordinates
        if self.long_positions is not None and isinstance(attention.rotary, LongRope):
            return self.long_positions
        return self.positions

    def work(self, op: MixingOp) -> Work:
        return self.works[_work_key(op)]

    def tables(self, spec: CacheSpec) -> Iterator[tuple[int, Span, Mapping[int, int]]]:
        """For the reference: each span, with its first row and its block table in that cache."""
        row, number = 0, self.groups.index(spec.group)
        for span in self.spans:
            yield row, span, span.sliding[number - 1] if number else dict(enumerate(span.blocks))
            row += span.length


def _work_key(op: MixingOp) -> Hashable:
    if isinstance(op, Attention):
        mask = op.causal, op.window, op.chunked, op.both_ways, op.cross
        return mask, op.heads // op.kv_heads, tasks.tile_rows(op)
    return op.cache.group


def _is_cross(op: MixingOp) -> bool:
    return isinstance(op, Attention) and op.cross


def _aligned(rows: int) -> int:
    return ceil_div(rows, _ALIGN) * _ALIGN


class StepWriter:
    """Turns batches into `Step`s. They share one buffer, which moves only when one outgrows it."""

    def __init__(
        self,
        ops: Sequence[MixingOp],
        groups: list[CacheGroup],
        vocabulary: int,
        device: torch.device,
        lookups: Sequence[Lookup] = (),
        extent: int = 0,
        writes_sources: bool = False,
    ) -> None:
        """With an `extent`, steps have coordinates, which must be less than it.

        With `writes_sources`, the spans are sources, whose keys and values cross-attention stores.
        """
        self._lookups, self._extent, self._writes_sources = lookups, extent, writes_sources
        self._groups, self._vocabulary, self._device = groups, vocabulary, device
        self._ops = list({_work_key(op): op for op in ops}.values())
        self._group_numbers = [groups.index(op.cache.group) for op in self._ops]  # Of each op.
        attentions = [op for op in ops if isinstance(op, Attention)]
        rotaries = (op.rotary for op in attentions)
        self._long_rope = next((one for one in rotaries if isinstance(one, LongRope)), None)
        # A row of padding's source, position and owner, its slots, and any long position.
        padding = [0, 0, -1, *[-1] * len(self._ops)] + ([0] if self._long_rope else [])
        self._padding = np.array(padding, np.int32)[:, None]
        self._tables = BlockTables(groups)
        self._last: Step | None = None
        self._pages = self._numbers = torch.empty(0, dtype=torch.int32, device=device)
        self._make_room(0)
        floats = max((op.heads * (op.head_dim + 4) for op in attentions), default=0)
        self._partials = torch.empty(tasks.PARTIALS * floats, device=device)
        kv_heads = max((op.kv_heads for op in attentions), default=0)
        self._arrivals = self._numbers.new_zeros(tasks.PARTIALS * kv_heads)

    @classmethod
    def of(
        cls,
        graph: Graph,
        groups: list[CacheGroup],
        vocabulary: int,
        context: int,
        device: torch.device,
    ) -> "StepWriter":
        """For the steps of these nodes."""
        has_axes = any(op.rotary and op.rotary.axes for op in graph.attentions) or any(
            isinstance(node, PositionsNode) and node.width == AXES for node in graph.nodes
        )
        return cls(
            [node.op for node in graph.mixers],
            groups,
            vocabulary,
            device,
            [node.lookup for node in graph.lookups],
            extent=context if has_axes else 0,
            writes_sources=any(_is_cross(n.op) and "key" in n.parts for n in graph.mixers),
        )

    def write(
        self,
        batch: Batch,
        rows: int,
        counts: list[int],
        drawn: torch.Tensor,
        tensors: Tensors | None = None,
    ) -> Step:
        """Pads the batch to `rows`. Pending tokens stand for those of `drawn`, on the device.

        `counts` are the cache's. A bad index would take the device down, and every request with it.
        `tensors` has the tables of any lookups.
        """
        tokens = np.asarray(array("i", batch.tokens))
        if not -drawn.shape[0] <= (least := tokens.min()) <= tokens.max() < self._vocabulary:
            raise ValueError("a token is outside the vocabulary")
        if least < 0 and self._lookups:
            raise ValueError("a lookup needs real tokens, not pending ones")
        try:
            self._write(batch, tokens, rows, counts, drawn if least < 0 else None, tensors or {})
        except BaseException:
            self._tables.forget()
            raise
        if not self._last or self._last.owners.shape[0] != rows:
            self._last = self._views(rows)
        return self._last._replace(spans=batch.spans)

    def _write(
        self,
        batch: Batch,
        tokens: NDArray[np.int32],
        rows: int,
        counts: list[int],
        drawn: torch.Tensor | None,
        tensors: Tensors,
    ) -> None:
        spans = tasks.Spans.of(batch.spans)
        owners, offsets = tasks.spread(spans.lengths)
        positions = spans.positions[owners] + offsets
        works = list(zip(self._ops, self._group_numbers, strict=True))
        cached = {number: self._cached(op, spans) for op, number in works}
        tables, changed = self._tables.update(cached, counts)
        pages = self._tables.pages

        by_row = self._padding.repeat(_aligned(rows), 1)
        real, headers = by_row[:, : len(tokens)], np.zeros((len(self._ops), _ALIGN), np.int32)
        parts: list[NDArray[np.integer]] = [by_row.ravel(), headers.ravel()]
        if self._extent:
            parts.append(self._coordinates(batch.spans, positions, _aligned(rows)).ravel())
        for lookup in self._lookups:
            found = np.zeros((_aligned(rows), lookup.width), np.float32)
            found[: len(tokens)] = lookup.read(tensors, batch.tokens, batch.spans)
            parts.append(found.view(np.int32).ravel())
        size = sum(map(len, parts))
        for index, (op, number) in enumerate(works):
            starts = tables[number]
            if self._writes_sources or not _is_cross(op):
                blocks = pages[starts[owners] + positions // BLOCK_SIZE]
                real[3 + index] = blocks * BLOCK_SIZE + positions % BLOCK_SIZE
            work = self._tasks(op, spans, starts - (len(pages) + size))  # From the first task.
            headers[index, :2] = len(work), size - by_row.size - index * _ALIGN
            parts.append(work.ravel())
            size += work.size
        first_token = len(pages) + size + 3 * len(changed)
        real[0] = first_token + np.where(tokens < 0, len(tokens) + ~tokens, np.arange(len(tokens)))
        real[1], real[2] = positions, owners
        by_row[0, len(tokens) :] = by_row[0, 0]  # Padding repeats a token that is sure to exist.
        if self._long_rope:
            short = self._long_rope.short_context
            is_long = np.array([s.is_long or s.position + s.length > short for s in batch.spans])
            real[-1] = positions + short * is_long[owners]

        parts += changed.view(np.int32), pages[changed], tokens
        self._send(np.concatenate(parts, dtype=np.int32), drawn)
        if len(changed):
            middle = len(pages) + size + 2 * len(changed)
            places = self._numbers[len(pages) + size : middle].view(torch.int64)
            self._pages.index_copy_(0, places, self._numbers[middle:first_token])

    def _views(self, rows: int) -> Step:
        """A step of so many rows, without its spans."""
        rest, padded = self._numbers[len(self._pages) :], _aligned(rows)
        by_row, rest = rest.tensor_split([len(self._padding) * padded])
        sources, positions, owners, *others = by_row.view(-1, padded)[:, :rows]
        works = {
            _work_key(op): Work(others.pop(0), rest[index * _ALIGN :])
            for index, op in enumerate(self._ops)
        }
        rest, coordinates, looked_up = rest[len(works) * _ALIGN :], None, {}
        if self._extent:
            coordinates, rest = rest[: rows * AXES].view(rows, AXES), rest[padded * AXES :]
        for lookup in self._lookups:
            looked_up[lookup] = rest[: rows * lookup.width].view(torch.float32).view(rows, -1)
            rest = rest[padded * lookup.width :]
        return Step(
            spans=[],
            numbers=self._numbers,
            sources=sources,
            positions=positions,
            owners=owners,
            groups=self._groups,
            works=works,
            looked_up=looked_up,
            partials=self._partials,
            arrivals=self._arrivals,
            coordinates=coordinates,
            long_positions=others.pop() if self._long_rope else None,
        )

    def _coordinates(
        self, spans: list[Span], positions: NDArray[np.int64], rows: int
    ) -> NDArray[np.int32]:
        found, row = np.zeros((rows, AXES), np.int32), 0
        found[: len(positions)] = positions[:, None]
        for span in spans:
            if span.coordinates:
                if len(span.coordinates) != span.length:
                    raise ValueError("each row needs its coordinates")
                found[row : row + span.length] = span.coordinates
            row += span.length
        if not 0 <= found.min() <= found.max() < self._extent:
            raise ValueError("a coordinate is outside the model's context")
        return found

    def _cached(self, op: MixingOp, spans: tasks.Spans) -> list[Span]:
        """The spans whose positions its cache must have."""
        reads_source = _is_cross(op) and not self._writes_sources
        return list(map(tasks.source_of, spans.each)) if reads_source else spans.each

    def _tasks(self, op: MixingOp, spans: tasks.Spans, tables: tasks.Numbers) -> tasks.Numbers:
        if _is_cross(op) and self._writes_sources:
            return np.empty((0, tasks.TASK_FIELDS), np.int64)
        if isinstance(op, Attention):
            return tasks.attention_tasks(spans, tables, op)
        return tasks.span_tasks(spans, tables)

    def _send(self, numbers: NDArray[np.int32], drawn: torch.Tensor | None) -> None:
        more = 0 if drawn is None else drawn.shape[0]
        self._make_room(len(numbers) + more)
        start = len(self._tables.pages)
        end = start + len(numbers)
        self._numbers[start:end].copy_(staged(numbers, self._device), non_blocking=True)
        if drawn is not None:
            self._numbers[end : end + more] = drawn

    def _make_room(self, size: int) -> None:
        """For the tables, and a step of that size."""
        pages = len(self._tables.pages)
        if pages != self._pages.shape[0] or pages + size > self._numbers.shape[0]:
            self._numbers = self._numbers.new_empty(pages + max(2 * size, _FIRST_CAPACITY))
            self._numbers[: len(self._pages)] = self._pages
            self._pages, self._last = self._numbers[:pages], None
