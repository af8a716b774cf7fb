"""A step's work on one cache group, as block tables and tasks for the kernels.

A task is its first row, its number of rows, the first row's position, and the place of its table.
Attention's go on with the start and end of the keys to read, the row's first partial if its
segments have a task each or else -1, and the rows' open end: no key before that is hidden from them
for being later.
"""

from array import array
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cache_groups import CacheGroup
from tokenmill.backends.interface import BLOCK_SIZE, Span
from tokenmill.backends.layers import Attention
from tokenmill.host import ceil_div

SEGMENT = 256
TILE_ROWS = 64  # Of attention: query heads times tokens.
TILE_FLOATS = TILE_ROWS * 256  # Of its result, so wider heads get fewer rows.
MAX_HEAD_DIM = 512
MAX_ENTRY_KEY_DIM = 640
TASK_FIELDS = 8
PARTIALS = 2048  # The most segments in a step that have a task to themselves.
_BUSY_TASKS = 128  # This many of even length fill a GPU without being split.

Task = list[int]


class Tables(NamedTuple):
    """The spans' block tables, end to end."""

    pages: NDArray[np.int32]
    starts: list[int]  # For each span, where its block 0 is or would be.


def full_tables(spans: list[Span], size: int) -> Tables:
    pages, starts = array("i"), []
    for span in spans:
        starts.append(len(pages))
        pages.fromlist(span.blocks)
    if not 0 <= (used := np.asarray(pages)).min() <= used.max() < size:
        raise ValueError("a block is outside the cache")
    return Tables(used, starts)


def sliding_tables(spans: list[Span], size: int, number: int, group: CacheGroup) -> Tables:
    """Of the group with that number. A block that need not be there may be -1."""
    pages, starts = array("i"), []
    for span in spans:
        table, required = span.sliding[number - 1], group.required(span)
        end = ceil_div(span.position + span.length, BLOCK_SIZE)
        own = [table.get(index, -1) for index in range(required.start, end)]
        if min(own[: len(required)], default=0) < 0:
            raise ValueError("a span lacks a block")
        starts.append(len(pages) - required.start)
        pages.fromlist(own)
    if (used := np.asarray(pages)).max() >= size:
        raise ValueError("a block is outside the cache")
    return Tables(used, starts)


def span_tasks(spans: list[Span], tables: Tables) -> list[Task]:
    """One for each span, in order."""
    tasks, row = [], 0
    for span, table in zip(spans, tables.starts, strict=True):
        tasks.append([row, span.length, span.position, table, 0, 0, 0, 0])
        row += span.length
    return tasks


def oldest_seen(shape: Attention, position: int) -> int:
    if not shape.window:
        return 0
    return position - (
        position % shape.window if shape.chunked else min(position, shape.window - 1)
    )


def horizon(shape: Attention, position: int, open_end: int) -> int:
    """The end of the keys that a position sees."""
    if shape.causal:
        return max(position + 1, open_end)
    return min(position + shape.window, open_end) if shape.window else open_end


def mask_runs(shape: Attention, span: Span) -> list[tuple[int, int, int]]:
    """Cuts a span where its mask changes. Gives each run's start, end and open end."""
    at, end = span.position, span.position + span.length
    if not shape.causal:
        return [(at, end, span.source_length if shape.cross else end)]
    runs = []
    for start, stop in span.both_ways if shape.both_ways else ():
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


def tile_rows(shape: Attention) -> int:
    """A tile has at least one token."""
    fits = TILE_ROWS * shape.head_dim <= TILE_FLOATS
    return TILE_ROWS if fits or shape.heads > TILE_ROWS // 2 * shape.kv_heads else TILE_ROWS // 2


def attention_tasks(spans: list[Span], tables: Tables, shape: Attention) -> list[Task]:
    """The longest first. A lone row with a long context is split by segment."""
    tasks, row, partial, most = [], 0, 0, tile_rows(shape) // (shape.heads // shape.kv_heads)
    contexts = (
        span.source_length if shape.cross else span.position - oldest_seen(shape, span.position)
        for span in spans
    )
    fair_share = max(SEGMENT, sum(contexts) // _BUSY_TASKS)
    for span, table in zip(spans, tables.starts, strict=True):
        for first, last, open_end in mask_runs(shape, span):
            for at in range(first, last, most):
                count = min(most, last - at)
                start, end = oldest_seen(shape, at), horizon(shape, at + count - 1, open_end)
                segments = range(start // SEGMENT * SEGMENT, end, SEGMENT)
                is_long = span.length == 1 and end - start > fair_share
                if is_long and partial + len(segments) <= PARTIALS:
                    for segment in segments:
                        keys = max(segment, start), min(segment + SEGMENT, end)
                        tasks.append([row, 1, at, table, *keys, partial, open_end])
                    partial += len(segments)
                else:
                    tasks.append([row, count, at, table, start, end, -1, open_end])
                row += count
    return sorted(tasks, key=lambda task: task[4] - task[5])


def pack(tasks: list[Task], tables: Tables) -> NDArray[np.int32]:
    """The tasks and then the tables, whose places now count from the first task."""
    numbers = array("i")
    for task in tasks:
        task[3] += len(tasks) * TASK_FIELDS
        numbers.fromlist(task)
    return np.concatenate([numbers, tables.pages])
