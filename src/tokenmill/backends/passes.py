"""Cuts a step into passes, for adapters that have whole tensors of their own.

LoRA's products join the base's, so all such rows share one pass. An adapter that replaces tensors
has its rows computed apart, by the same kernels, so that neither side's bits depend on the other.
"""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Callable

from tokenmill.backends.interface import Batch, Span
from tokenmill.weights.adapter import LoRAAdapter

Adapted = list[tuple[range, LoRAAdapter]]  # In order of row.


def passes(
    adapted: Adapted, rows: int, runs_apart: Callable[[LoRAAdapter], object]
) -> list[tuple[range, LoRAAdapter | None]]:
    """The rows of each adapter that runs apart, and with None the rows in between."""
    found: list[tuple[range, LoRAAdapter | None]] = []
    done = 0
    for some, adapter in adapted:
        if runs_apart(adapter):
            if done < some.start:
                found.append((range(done, some.start), None))
            found.append((some, adapter))
            done = some.stop
    if done < rows or not found:
        found.append((range(done, rows), None))
    return found


def among(adapted: Adapted, rows: range | list[int]) -> Adapted:
    """Each adapter's places among these rising rows."""
    places = (
        (range(bisect_left(rows, some.start), bisect_left(rows, some.stop)), adapter)
        for some, adapter in adapted
    )
    return [(some, adapter) for some, adapter in places if some]


def sub_batch(batch: Batch, rows: range) -> Batch:
    """A pass's own batch. The step's copies of blocks must have been made."""
    if len(rows) == len(batch.tokens):
        return batch
    starts = itertools.accumulate((span.length for span in batch.spans), initial=0)
    return Batch(
        batch.tokens[rows.start : rows.stop],
        [span for span, start in zip(batch.spans, starts, strict=False) if start in rows],
        [],
        adapted=among(batch.adapted, rows),
        embeddings=[(row - rows.start, values) for row, values in batch.embeddings if row in rows],
    )


def spans_of(spans: list[Span], rows: list[int]) -> list[Span]:
    """For only these rising rows of a step, once its caches are written."""
    starts = [0, *itertools.accumulate(span.length for span in spans)]
    # A run of neighbouring rows of one span has one owner, and one distance from its indices.
    places = [(bisect_right(starts, row) - 1, row - index) for index, row in enumerate(rows)]
    found, done = [], 0
    for (owner, _), run in itertools.groupby(places):
        span, length = spans[owner], len(list(run))
        first = rows[done] - starts[owner]
        own = span.coordinates[first : first + length]
        found.append(span._replace(position=span.position + first, length=length, coordinates=own))
        done += length
    return found
