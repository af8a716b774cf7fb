"""The part of `reference` that works on entries. `backends/entries.py` describes the ops."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from tokenmill.backends.entries import Entries
from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.backends.torch.caches import Stored
from tokenmill.backends.torch.reference_math import dots, total
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import EntryAttentionWeights, IndexerWeights, PoolingWeights

Table = Mapping[int, int]


def store(entries: Entries, cache: torch.Tensor, step: Step, x: torch.Tensor) -> None:
    """`cache` is [blocks, a block's entries, width]."""
    for row, end, table in _rows(step, entries):
        if end % entries.every == 0:
            cache[_places(entries, table, [end // entries.every - 1])] = x[row].to(cache.dtype)


def pool(layer: PoolingWeights, stored: Stored, step: Step) -> torch.Tensor:
    op = layer.op
    results = stored.cache.new_zeros(len(step.owners), op.width, dtype=torch.float32)
    for row, end, table in _rows(step, stored.entries):
        if end % op.size:
            continue
        positions = range(max(0, end - (1 + op.overlaps) * op.size), end)
        both = _read(stored, table, positions).view(len(positions), -1, 1 + op.overlaps, op.width)
        halves = [int(op.overlaps and at >= end - op.size) for at in positions]
        both = both[range(len(positions)), :, halves]
        gates = torch.zeros_like(both[:, 0])
        if layer.bias is not None:
            bias = layer.bias.view(op.size, -1, op.width)
            gates = both[:, 1] + bias[[at % op.size for at in positions], halves]
        results[row] = total(gates.T.softmax(1) * both[:, 0].T)
    return results


def choose(
    layer: IndexerWeights,
    stored: Stored,
    step: Step,
    query: torch.Tensor,
    weights: torch.Tensor | None = None,
) -> torch.Tensor:
    """The entries' numbers are float32, which is exact for 16 million of them."""
    op = layer.op
    results = query.new_zeros(len(query), op.budget, dtype=torch.float32)
    for row, end, table in _rows(step, stored.entries):
        if (seen := end // stored.entries.every) <= op.budget:
            continue
        heads = query[row].to(stored.cache.dtype).float().view(op.heads, -1)
        scores = dots(heads, _read(stored, table, range(seen))).relu()
        if weights is not None:
            scores *= weights[row, :, None]
        best = total(scores, 0).sort(descending=True, stable=True).indices[: op.budget]
        results[row] = best.sort().values
    return results


def attend_entries(
    layer: EntryAttentionWeights,
    sources: Sequence[Stored],
    step: Step,
    query: torch.Tensor,
    chosen: torch.Tensor | None = None,
) -> torch.Tensor:
    op, dtype = layer.op, sources[0].cache.dtype
    keys, values = op.kv_heads * op.key_dim, op.kv_heads * op.value_dim
    results = query.new_zeros(len(query), op.heads * op.value_dim, dtype=dtype)
    for each in zip(*(_rows(step, one.entries) for one in sources), strict=True):
        parts = []
        for stored, (row, end, table) in zip(sources, each, strict=True):
            own = chosen[row] if chosen is not None and stored.run else None
            entries = _read(stored, table, _readings(stored, end, own))
            parts.append(torch.cat([entries[:, :keys], entries[:, op.values_at :][:, :values]], 1))
        k, v = (
            part.unflatten(1, (op.kv_heads, -1)).transpose(0, 1).contiguous()
            for part in torch.cat(parts).split([keys, values], 1)
        )
        scores = dots(query[row].to(dtype).float().view(op.kv_heads, -1, op.key_dim), k) * op.scale
        if layer.sinks is not None:
            scores = torch.cat([scores, layer.sinks.view(op.kv_heads, -1, 1)], 2)
        results[row] = dots(scores.softmax(2)[..., : k.shape[1]], v.mT).flatten()
    return results


def _readings(stored: Stored, end: int, chosen: torch.Tensor | None) -> Iterable[int]:
    """The entries that the token before position `end` reads."""
    every, window, run = stored.entries.every, stored.entries.window or end, stored.run
    seen = end // every
    if chosen is None or seen // run <= len(chosen):
        return range(max(0, end - window) // every, seen)
    listed = (first * run + offset for first in chosen.int().tolist() for offset in range(run))
    return [*listed, *range(seen // run * run, seen)]


def _rows(step: Step, entries: Entries) -> Iterator[tuple[int, int, Table]]:
    """Each row but for padding, with the position after its own and its block table."""
    for first, span, table in step.tables(entries.cache):
        for offset in range(span.length):
            yield first + offset, span.position + offset + 1, table


def _places(entries: Entries, table: Table, numbers: Iterable[int]) -> tuple[list[int], list[int]]:
    """Their blocks, and their places in those."""
    positions = [(number + 1) * entries.every - 1 for number in numbers]
    blocks = [table[at // BLOCK_SIZE] for at in positions]
    return blocks, [at % BLOCK_SIZE // entries.every for at in positions]


def _read(stored: Stored, table: Table, numbers: Iterable[int]) -> torch.Tensor:
    return stored.cache[_places(stored.entries, table, numbers)].float()
