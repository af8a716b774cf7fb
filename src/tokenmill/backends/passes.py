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
    found, done = list[tuple[range, LoRAAdapter | None]](), 0
    for some, adapter in adapted:
        if runs_apart(adapter):
            found += (range(done, some.start), None), (some, adapter)
            done = some.stop
    rest = range(done, rows), None
    return [one for one in (*found, rest) if one[0]] if found else [rest]


def among(adapted: Adapted, rows: range | list[int]) -> Adapted:
    """Each adapter's places among these rising rows."""
    places = (
        (range(bisect_left(rows, some.start), bisect_left(rows, some.stop)), adapter)
        for some, adapter in adapted
    )
    return [(some, adapter) for some, adapter in places if some]


def part(batch: Batch, rows: range) -> Batch:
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
    starts, found = [0, *itertools.accumulate(span.length for span in spans)], []
    places = [(bisect_right(starts, row) - 1, row - index) for index, row in enumerate(rows)]
    done = 0
    for (owner, _), run in itertools.groupby(places):
        span, length = spans[owner], len(list(run))
        first = rows[done] - starts[owner]
        own = span.coordinates[first : first + length]
        found.append(span._replace(position=span.position + first, length=length, coordinates=own))
        done += length
    return found
