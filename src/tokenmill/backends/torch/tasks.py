"""A step's work on one cache group, as tasks for the kernels.

A task is its first row, its number of rows, the first row's position, and the place of its table.
Attention's go on with the start and end of the keys to read, the rows' first partial if their
segments have a task each or else -1, and the rows' open end: no key before that is hidden from them
for being later.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.interface import Span
from tokenmill.backends.layers import Attention

SEGMENT = 256
TILE_ROWS = 64  # Of attention: query heads times tokens. The widest heads get half.
MAX_HEAD_DIM = 512
MAX_ENTRY_KEY_DIM = 640
TASK_FIELDS = 8
PARTIALS = 4096  # The most results in a step of one row over one segment.
_BUSY_TASKS = 96  # This many of even length fill a GPU without being split.
_SHORT_SPAN = 32  # A longer one has tiles enough, and would write more partials than it reads.

Numbers = NDArray[np.int64]


class Spans(NamedTuple):
    """A step's spans, and their sizes as arrays."""

    each: list[Span]
    lengths: Numbers
    positions: Numbers

    @classmethod
    def of(cls, spans: list[Span]) -> "Spans":
        lengths = np.array([span.length for span in spans], np.int64)
        positions = np.array([span.position for span in spans], np.int64)
        if np.minimum(lengths - 1, positions).min() < 0:
            raise ValueError("a span is empty, or starts before its sequence")
        return cls(spans, lengths, positions)


def spread(counts: Numbers) -> tuple[Numbers, Numbers]:
    """For so many pieces of each item: every piece's item, and its place among that item's."""
    items = np.arange(len(counts)).repeat(counts)
    if len(items) == len(counts):  # As when all decode. No count is 0.
        return items, np.zeros(len(items), np.int64)
    return items, np.arange(len(items)) - (counts.cumsum() - counts)[items]


def span_tasks(spans: Spans, tables: Numbers) -> Numbers:
    """One for each span, in order."""
    tasks = np.zeros((len(tables), TASK_FIELDS), np.int64)
    tasks.T[:4] = spans.lengths.cumsum() - spans.lengths, spans.lengths, spans.positions, tables
    return tasks


def oldest_seen(op: Attention, position: Any) -> Any:
    """The first key that a position sees. Like `horizon`, it takes a number or an array."""
    if not op.window:
        return position * 0
    if op.chunked:
        return position - position % op.window
    return np.maximum(position + 1 - op.window, 0)


def horizon(op: Attention, position: Any, open_end: Any) -> Any:
    """The end of the keys that a position sees."""
    if op.causal:
        return np.maximum(position + 1, open_end)
    return np.minimum(position + op.window, open_end) if op.window else open_end


def mask_runs(op: Attention, span: Span) -> list[tuple[int, int, int]]:
    """Cuts a span where its mask changes. Gives each run's start, end and open end."""
    at, end = span.position, span.position + span.length
    if not op.causal:
        return [(at, end, span.source_length if op.cross else end)]
    runs = []
    for start, stop in span.both_ways if op.both_ways else ():
        if start < end < stop:
            raise ValueError("a step ends within a run that attends both ways")
        if at < stop <= end:
            if at < start:
                runs.append((at, start, 0))
            runs.append((max(at, start), stop, stop))
            at = stop
    return [*runs, (at, end, 0)] if at < end else runs


def source_of(span: Span) -> Span:
    """The positions that its cross-attention reads, as a span."""
    if span.source_length < 1:
        raise ValueError("a span lacks a source")
    return span._replace(position=0, length=span.source_length)


def tile_rows(op: Attention) -> int:
    """It orders a row's sums, so it may not depend on how many heads a shard has."""
    return TILE_ROWS if op.head_dim <= 256 else TILE_ROWS // 2


def attention_tasks(spans: Spans, tables: Numbers, op: Attention) -> Numbers:
    """One for each tile of rows, the longest first. A short span's long ones go by segment."""
    owners, positions, ends, open_ends = _runs(spans, op)
    most = tile_rows(op) // (op.heads // op.kv_heads)
    counts = ends - positions
    if counts.max() > most:
        runs, tiles = spread((counts + most - 1) // most)
        owners, positions, open_ends = owners[runs], positions[runs] + tiles * most, open_ends[runs]
        counts = np.minimum(ends[runs] - positions, most)
    starts, ends = oldest_seen(op, positions), horizon(op, positions + counts - 1, open_ends)
    rows, whole = counts.cumsum() - counts, np.full(len(counts), -1)
    fields = rows, counts, positions, tables[owners], starts, ends, whole, open_ends
    tasks: Numbers = np.array(fields)
    keys = ends - starts
    if keys.max() > (fair_share := max(SEGMENT, keys.sum() // _BUSY_TASKS)):
        tasks = _split(tasks, (keys > fair_share) & (spans.lengths[owners] <= _SHORT_SPAN))
    longest_first: Numbers = (tasks[4] - tasks[5]).argsort()
    return tasks.T[longest_first]


def _runs(spans: Spans, op: Attention) -> tuple[Numbers, ...]:
    """The owners of all `mask_runs`, and their starts, ends and open ends."""
    if op.causal and not (op.both_ways and any(span.both_ways for span in spans.each)):
        owners = np.arange(len(spans.each))
        return owners, spans.positions, spans.positions + spans.lengths, owners * 0
    runs = [(i, *run) for i, span in enumerate(spans.each) for run in mask_runs(op, span)]
    return tuple(np.array(runs).T)


def _split(tasks: Numbers, wanted: NDArray[np.bool_]) -> Numbers:
    """Cuts the wanted tasks by segment, as far as the partials last. A task is a column."""
    firsts = tasks[4] // SEGMENT
    segments = (tasks[5] - 1) // SEGMENT + 1 - firsts
    partials = segments * tasks[1]
    partials *= wanted & (partials <= PARTIALS)
    ends = partials.cumsum()
    is_split = (partials > 0) & (ends <= PARTIALS)
    tasks[6] = np.where(is_split, ends - partials, -1)
    parents, places = spread(np.where(is_split, segments, 1))
    tasks, segment = tasks[:, parents], (firsts[parents] + places) * SEGMENT
    np.maximum(tasks[4], segment, out=tasks[4])
    np.minimum(tasks[5], segment + SEGMENT, out=tasks[5], where=is_split[parents])
    return tasks
