"""A batch as the kernels read it: one array of int32, which goes to the device in one copy."""

from array import array
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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
from tokenmill.backends.torch.staging import staged
from tokenmill.backends.torch.staging import upload as upload
from tokenmill.host import ceil_div
from tokenmill.weights.tensor import Tensors

_FIRST_CAPACITY = 1 << 20
AXES = 3
_ALIGN = 4  # Numbers. Triton compiles afresh for a pointer that is not aligned.


class Work(NamedTuple):
    """What a step asks of the layers that have one cache group and one kind of task."""

    slots: torch.Tensor  # For each row, block * BLOCK_SIZE + offset, or negative.
    tasks: torch.Tensor  # Their number, and how far on from here they start.


@dataclass(frozen=True)
class Step:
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
        self._ops = {_work_key(op): op for op in ops}
        attentions = [op for op in ops if isinstance(op, Attention)]
        rotaries = (op.rotary for op in attentions)
        self._long_rope = next((one for one in rotaries if isinstance(one, LongRope)), None)
        self._numbers = torch.empty(_FIRST_CAPACITY, dtype=torch.int32, device=device)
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
        """Pads the batch to `rows`. Placeholders stand for tokens of `drawn`, on the device.

        `counts` are the cache's. A bad index would take the device down, and every request with it.
        `tensors` has the tables of any lookups.
        """
        spans, tokens = batch.spans, np.asarray(array("i", batch.tokens))
        if not -len(drawn) <= (least := tokens.min()) <= tokens.max() < self._vocabulary:
            raise ValueError("a token is outside the vocabulary")
        if least < 0 and self._lookups:
            raise ValueError("a lookup needs real tokens, not placeholders")
        row, lengths = np.arange(len(tokens)), np.array([span.length for span in spans])
        owners = np.repeat(np.arange(len(spans)), lengths)
        positions = row + ([span.position for span in spans] + lengths - lengths.cumsum())[owners]

        # Sources, positions, owners, each work's slots, and with LongRoPE the long positions.
        # Then the head of each work's tasks, any coordinates, each lookup's rows, and the tasks.
        works = len(self._ops)
        padding = [[0], [0], [-1]] + [[-1]] * works + [[0]] * bool(self._long_rope)
        by_row = np.full((len(padding), ceil_div(rows, _ALIGN) * _ALIGN), padding, np.int32)
        real, headers = by_row[:, : len(tokens)], np.zeros((works, _ALIGN), np.int32)
        parts, size = [by_row.ravel(), headers.ravel()], by_row.size + headers.size
        if self._extent:
            parts.append(self._coordinates(spans, positions, by_row.shape[1]).ravel())
            size += len(parts[-1])
        starts = {}
        for lookup in self._lookups:
            found = np.zeros((by_row.shape[1], lookup.width), np.float32)
            found[: len(tokens)] = lookup.read(tensors or {}, batch.tokens, spans)
            parts.append(found.view(np.int32).ravel())
            starts[lookup], size = size, size + found.size
        for index, op in enumerate(self._ops.values()):
            tables, work = self._tasks(op, spans, counts)
            if self._writes_sources or not _is_cross(op):
                pages = tables.pages[np.array(tables.starts)[owners] + positions // BLOCK_SIZE]
                real[3 + index] = pages * BLOCK_SIZE + positions % BLOCK_SIZE
            headers[index, :2] = len(work), size - by_row.size - index * _ALIGN
            parts.append(tasks.pack(work, tables))
            size += len(parts[-1])
        real[:3] = size + np.where(tokens < 0, len(tokens) + ~tokens, row), positions, owners
        by_row[0, len(tokens) :] = by_row[0, 0]  # Padding repeats a token that is sure to exist.
        if self._long_rope:
            short = self._long_rope.short_context
            is_long = np.array([s.is_long or s.position + s.length > short for s in spans])
            real[-1] = positions + short * is_long[owners]

        whole = self._send(np.concatenate([*parts, tokens]), drawn, least < 0)
        sources, places, owned, *rest = whole[: by_row.size].view(by_row.shape)[:, :rows]
        each = {
            key: Work(rest[index], whole[by_row.size + index * _ALIGN :])
            for index, key in enumerate(self._ops)
        }
        looked_up = {
            lookup: whole[start:][: rows * lookup.width].view(torch.float32).view(rows, -1)
            for lookup, start in starts.items()
        }
        coordinates = None
        if self._extent:
            coordinates = whole[by_row.size + headers.size :][: rows * AXES].view(rows, AXES)
        views = whole, sources, places, owned
        return Step(
            spans,
            *views,
            self._groups,
            each,
            looked_up,
            self._partials,
            self._arrivals,
            coordinates,
            *rest[works:],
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

    def _tasks(
        self, op: MixingOp, spans: list[Span], counts: list[int]
    ) -> tuple[tasks.Tables, list[tasks.Task]]:
        reads_source = _is_cross(op) and not self._writes_sources
        cached = list(map(tasks.source_of, spans)) if reads_source else spans
        if number := self._groups.index(group := op.cache.group):
            tables = tasks.sliding_tables(cached, counts[number], number, group)
        else:
            tables = tasks.full_tables(cached, counts[0])
        if _is_cross(op) and self._writes_sources:
            return tables, []
        if isinstance(op, Attention):
            return tables, tasks.attention_tasks(spans, tables, op)
        return tables, tasks.span_tasks(spans, tables)

    def _send(self, numbers: NDArray[np.int32], drawn: torch.Tensor, ahead: bool) -> torch.Tensor:
        size = len(numbers)
        if size + len(drawn) > len(self._numbers):
            self._numbers = self._numbers.new_empty(2 * (size + len(drawn)))
        self._numbers[:size].copy_(staged(numbers, self._device), non_blocking=True)
        if ahead:
            self._numbers[size : size + len(drawn)] = drawn
        return self._numbers
