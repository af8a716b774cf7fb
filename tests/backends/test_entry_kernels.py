"""The Triton kernels on entries against plain torch, as in test_kernels.py."""

import math
import random

import pytest
import torch

from tokenmill.backends.cache_groups import CacheLayout
from tokenmill.backends.entries import Entries, EntryAttention, Indexer, Pooling
from tokenmill.backends.interface import BLOCK_SIZE, Batch, Span
from tokenmill.backends.torch import reference
from tokenmill.backends.torch.caches import Stored
from tokenmill.backends.torch.step import StepWriter
from tokenmill.backends.torch.weights import EntryAttentionWeights, IndexerWeights, PoolingWeights
from tokenmill.host import ceil_div

kernels = pytest.importorskip("tokenmill.backends.torch.kernels")
BLOCKS = 300
TABLE = random.Random(0).sample(range(BLOCKS), BLOCKS)


class Caches:
    """Caches of random entries. All spans read the same sequence, which lies in `TABLE`."""

    def __init__(self, device, *entries, run=0):
        torch.manual_seed(0)
        self.device, self.dtype = device, torch.float16 if device == "cpu" else torch.bfloat16
        self.sources = [
            Stored(one, self.randn(BLOCKS, ceil_div(BLOCK_SIZE, one.every), one.width))
            for one in entries
        ]
        self.last = self.sources[-1] = self.sources[-1]._replace(run=run)
        self.groups = CacheLayout({one: one.cache for one in entries}, {}).groups
        self.writer = StepWriter(entries, self.groups, 1, torch.device(device))

    def randn(self, *shape):
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def step(self, *runs, padding=0):
        """A run is its first position and its length."""
        sliding = [dict(enumerate(TABLE))] * len(self.groups)
        spans, rows = [Span(*run, TABLE, sliding) for run in runs], sum(run[1] for run in runs)
        counts = [BLOCKS] * len(self.groups)
        return self.writer.write(
            Batch([0] * rows, spans, []), rows + padding, counts, torch.empty(0)
        )

    def assert_close(self, got, want):
        errors = (got.float() - want.float()).norm(dim=1) / want.float().norm(dim=1)
        assert errors.max() < torch.finfo(self.dtype).eps


@pytest.mark.parametrize("every", [1, 3, 128])
def test_store(device, every):
    caches = Caches(device, entries := Entries(300, every))
    step, x = caches.step((124, 6), (2, 1), padding=1), caches.randn(8, 310).float()[:, 10:]
    before, got, want = (caches.last.cache.clone() for _ in range(3))
    kernels.store(entries, got, step, x)
    reference.store(entries, want, step, x)
    assert got.equal(want)
    assert (got != before).any(2).sum() == {1: 7, 3: 3, 128: 1}[every]


@pytest.mark.parametrize(
    "op", [Pooling(300, 4), Pooling(20, 4, "bias", overlaps=True), Pooling(20, 40, "bias")], ids=str
)
def test_pool(device, op):
    width = (1 + op.overlaps) * op.width
    caches = Caches(device, Entries(width * (2 if op.bias else 1), window=2 * op.size))
    layer = PoolingWeights(op, caches.randn(op.size, width).float() if op.bias else None)
    arguments = layer, caches.last, caches.step((op.size - 2, 3), (79, 1), padding=1)
    got = kernels.pool(*arguments)
    torch.testing.assert_close(got, reference.pool(*arguments))
    assert got.any(1).tolist() == [False, True, False, True, False]


@pytest.mark.parametrize(("every", "weighted"), [(1, True), (4, False)])
def test_choose(device, every, weighted, monkeypatch):
    """Small whole numbers make the scores exact, and many of them equal."""
    monkeypatch.setattr("tokenmill.backends.torch.kernels.indexer._MOST_RANKS", 2 * 1200)
    caches = Caches(device, Entries(20, every))
    caches.last.cache.round_()
    layer = IndexerWeights(Indexer(3, 20, 50), context=1200 * every)
    step = caches.step((51 * every - 2, 2), (1100 * every, 1), padding=1)
    weights = caches.randn(4, 3).round().float() if weighted else None
    arguments = layer, caches.last, step, caches.randn(4, 60).round(), weights
    assert kernels.choose(*arguments)[1:3].equal(reference.choose(*arguments)[1:3])


@pytest.mark.parametrize("weight", [1.0, -1.0])
def test_of_equal_entries_the_earliest_are_chosen(device, weight):
    caches = Caches(device, Entries(16))
    caches.last.cache.fill_(-1)
    caches.last.cache[TABLE[70], 3] = caches.last.cache[TABLE[0], 1] = 1
    query, weights = caches.randn(1, 16).abs(), torch.full((1, 1), weight, device=device)
    layer, step = IndexerWeights(Indexer(1, 16, 4), context=1200), caches.step((1150, 1))
    for ops in kernels, reference:
        [chosen] = ops.choose(layer, caches.last, step, query, weights).tolist()
        assert chosen == ([0, 1, 2, 70 * BLOCK_SIZE + 3] if weight > 0 else [0, 2, 3, 4])


# Each has its op, its sources, and the run of entries that a choice stands for.
ATTENTIONS = {
    "latent": (EntryAttention(128, 1, 576, 512, 0, 0.04), [Entries(576)], 0),
    "chosen runs": (EntryAttention(6, 2, 24, 20, 48, 0.2), [Entries(88)], 4),
    "window and chosen": (
        EntryAttention(3, 1, 32, 32, 0, 0.2, "sinks"),
        [Entries(32, window=37), Entries(32, 4)],
        1,
    ),
    "window and all": (
        EntryAttention(3, 1, 10, 10, 0, 0.2),
        [Entries(10, window=150), Entries(10, 128)],
        0,
    ),
}


def attention(device, case):
    op, entries, run = ATTENTIONS[case]
    caches = Caches(device, *entries, run=run)
    sinks = 2 + caches.randn(op.heads).float() if op.sinks else None
    return caches, EntryAttentionWeights(op, sinks)


def some_choices(caches, positions, budget=40):
    """NaN for a row that has no choice to make."""
    if not caches.last.run:
        return None
    chosen = torch.full((len(positions), budget), math.nan)
    for row, position in enumerate(positions):
        seen = (position + 1) // (caches.last.entries.every * caches.last.run)
        if seen > budget:
            chosen[row] = torch.randperm(seen)[:budget].sort().values
    return chosen.to(caches.device)


@pytest.mark.parametrize("case", ATTENTIONS)
def test_attend_entries(device, case):
    """The middle two rows are the last without a choice, and the first with one."""
    caches, layer = attention(device, case)
    positions = [40] if case == "latent" else [0, 162, 163, 301]
    step = caches.step(*((at, 1) for at in positions), padding=1)
    query = caches.randn(len(step.owners), layer.op.heads * layer.op.key_dim)
    arguments = layer, caches.sources, step, query, some_choices(caches, [*positions, 0])
    got, want = (ops.attend_entries(*arguments)[:-1] for ops in (kernels, reference))
    caches.assert_close(got, want)


@pytest.mark.parametrize(
    ("case", "position"), [("window and chosen", 4500), ("window and all", 400)]
)
def test_a_split_changes_no_bit(device, case, position):
    """A lone row has a program for each segment. With this much padding, it has one in all."""
    caches, layer = attention(device, case)
    rows, budget = 3 if device == "cpu" else 300, 150
    query = caches.randn(rows, layer.op.heads * layer.op.key_dim)
    chosen = some_choices(caches, [position] * rows, budget)

    def attend(ops, count):
        step, own = caches.step((position, 1), padding=count - 1), chosen
        return ops.attend_entries(layer, caches.sources, step, query[:count], own)[:1]

    assert attend(kernels, 1).equal(attend(kernels, rows))
    caches.assert_close(attend(kernels, 1), attend(reference, 1))


def test_segments_grow_with_a_long_context(device):
    caches = Caches(device, Entries(16))
    layer = EntryAttentionWeights(EntryAttention(1, 1, 16, 16, 0, 0.3), None)
    arguments = layer, caches.sources, caches.step((4200, 1)), caches.randn(1, 16)
    caches.assert_close(kernels.attend_entries(*arguments), reference.attend_entries(*arguments))


def test_only_chosen_entries_are_read(device):
    caches, layer = attention(device, "chosen runs")
    query, chosen = caches.randn(1, 6 * 24), torch.tensor([[0.0, 5.0, 249.0]], device=device)
    arguments = layer, caches.sources, caches.step((1001, 1)), query, chosen
    want, cache = reference.attend_entries(*arguments), caches.last.cache
    kept = cache.clone()
    cache.fill_(math.nan)
    for at in *range(4), *range(20, 24), *range(996, 1002):
        place = TABLE[at // BLOCK_SIZE], at % BLOCK_SIZE
        cache[place] = kept[place]
    caches.assert_close(kernels.attend_entries(*arguments), want)
    assert reference.attend_entries(*arguments).equal(want)
