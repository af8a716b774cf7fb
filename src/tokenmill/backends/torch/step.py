"""A batch as the kernels read it: one array of int32, which goes to the device in one copy."""

from array import array
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tokenmill.backends.contract import BLOCK_SIZE, Batch, Span
from tokenmill.backends.ops import Attention

SEGMENT = 256
TILE_ROWS = 64  # Of attention: query heads times tokens.
# An attention task is its first row, its number of rows, the first row's position, the place of its
# block table, the start and end of the keys to read, the row's first partial or -1, and a spare.
TASK_FIELDS = 8
_PARTIALS = 2048  # The most segments in a step that have a task to themselves.
_FIRST_CAPACITY = 1 << 20
_BUSY_TASKS = 128  # This many of even length fill a GPU without being split.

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


@dataclass(frozen=True)
class Step:
    """Views of `numbers`, whose places depend on the number of rows alone, as a graph needs."""

    spans: list[Span]
    numbers: torch.Tensor
    sources: torch.Tensor  # For each row, the place of its token in `numbers`.
    positions: torch.Tensor
    slots: torch.Tensor  # Where its KV goes. A row of padding has -1.
    tasks: torch.Tensor  # Their number, the tasks, and the block tables.
    partials: torch.Tensor  # For each segment and head: its output, maximum and sum.
    arrivals: torch.Tensor  # Counts a row's finished segments. Zero between kernels.


class StepWriter:
    """Steps share one buffer on the device, which moves only when a step outgrows it."""

    def __init__(self, shape: Attention, vocabulary: int, device: torch.device) -> None:
        self._vocabulary, self._device = vocabulary, device
        self._group, self._causal = shape.heads // shape.kv_heads, shape.causal
        self._numbers = torch.empty(_FIRST_CAPACITY, dtype=torch.int32, device=device)
        self._partials = torch.empty(_PARTIALS, shape.heads, shape.head_dim + 4, device=device)
        self._arrivals = torch.zeros(_PARTIALS, shape.kv_heads, dtype=torch.int32, device=device)

    def write(self, batch: Batch, rows: int, blocks: int, drawn: torch.Tensor) -> Step:
        """Pads the batch to `rows`. Placeholders stand for tokens of `drawn`, on the device."""
        tasks, tables, starts = self._tasks(batch.spans)
        tokens, used = np.asarray(array("i", batch.tokens)), np.asarray(tables)
        # A bad index would take the device down, and every request with it.
        if not -len(drawn) <= (least := tokens.min()) <= tokens.max() < self._vocabulary:
            raise ValueError("a token is outside the vocabulary")
        if not 0 <= used.min() <= used.max() < blocks:
            raise ValueError("a block is outside the cache")

        width = -(-rows // 4) * 4  # Triton compiles afresh for a pointer that is not aligned.
        first_token = 3 * width + len(tasks) + len(tables)
        size, row = first_token + len(tokens), np.arange(len(tokens))
        shift, table = np.repeat(starts, [span.length for span in batch.spans], 0).T
        positions = row + shift
        by_row = np.full((3, width), [[0], [0], [-1]], np.int32)
        by_row[:, : len(tokens)] = (
            np.where(tokens < 0, size + ~tokens, first_token + row),
            positions,
            used[table + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
        )
        by_row[0, len(tokens) :] = by_row[0, 0]  # Padding repeats a token that is sure to exist.
        numbers = np.concatenate([by_row.ravel(), tasks, used, tokens])

        if size + len(drawn) > len(self._numbers):
            self._numbers = self._numbers.new_empty(2 * (size + len(drawn)))
        whole = self._numbers
        whole[:size].copy_(_staged(numbers, self._device), non_blocking=True)
        if least < 0:
            whole[size : size + len(drawn)] = drawn
        return Step(
            batch.spans,
            whole,
            whole[:rows],
            whole[width : width + rows],
            whole[2 * width : 2 * width + rows],
            whole[3 * width :],
            self._partials,
            self._arrivals,
        )

    def _tasks(self, spans: list[Span]) -> tuple["array[int]", "array[int]", list[tuple[int, int]]]:
        """The tasks, longest first; the block tables; and each span's place in the two.

        A lone row with a long context is split by segment.
        """
        tasks, tables, starts = [], array("i"), []
        row = partial = 0
        most = TILE_ROWS // self._group
        fair_share = max(SEGMENT, sum(span.position for span in spans) // _BUSY_TASKS)
        for position, length, blocks, _ in spans:
            end, table = position + length, len(tables)
            tables.fromlist(blocks)
            starts.append((position - row, table))
            segments = range(0, end, SEGMENT)
            if length == 1 and end > fair_share and partial + len(segments) <= _PARTIALS:
                for start in segments:
                    stop = min(start + SEGMENT, end)
                    tasks.append([row, 1, position, table, start, stop, partial, 0])
                partial += len(segments)
            else:
                for at in range(position, end, most):
                    stop = min(at + most, end)
                    seen = stop if self._causal else end
                    tasks.append([row + at - position, stop - at, at, table, 0, seen, -1, 0])
            row += length
        tasks.sort(key=lambda task: task[4] - task[5])
        numbers = array("i", [len(tasks)] * TASK_FIELDS)
        for task in tasks:
            task[3] += (1 + len(tasks)) * TASK_FIELDS
            numbers.fromlist(task)
        return numbers, tables, starts
