"""The native ops on entries against numpy, at sizes and in cases that tiny models do not reach."""

from types import SimpleNamespace

import numpy as np
import pytest

from tokenmill.backends.entries import EntryAttention, Indexer, Reading
from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import Span
from tokenmill.backends.native.caches import NativeCache
from tokenmill.backends.native.machine import open_machine
from tokenmill.backends.native.packing import PackedWeights
from tokenmill.backends.native.program import NativeProgram

TOKENS, INDEX_DIM, BUDGET, RUN = 600, 8, 70, 4
BLOCKS = list(range(47, 7, -1))
SPARSE = EntryAttention(4, 2, 24, 20, 48, 0.2)
LATENT = EntryAttention(128, 1, 576, 512, 0, 0.04)  # DeepSeek's.


class Layer:
    """A row is a query, an entry, an indexer's two queries, their weights, and its key."""

    def __init__(self, op, is_sparse=True, tokens=TOKENS):
        self.op, self.is_sparse = op, is_sparse
        size = max(op.kv_heads * op.key_dim, op.values_at + op.kv_heads * op.value_dim)
        widths = op.heads * op.key_dim, size, 2 * INDEX_DIM, 2, INDEX_DIM

        def forward(ops):
            query, entry, index_query, weights, key = ops.features(sum(widths)).split(*widths)
            indexer, keys = Indexer(2, INDEX_DIM, BUDGET), ops.store(key, every=RUN)
            chosen = ops.choose(indexer, index_query, keys, weights) if is_sparse else None
            return ops.entry_attention(op, query, Reading(ops.store(entry), chosen))

        graph = Graph(SimpleNamespace(forward=forward))
        self.cache, [self._input, *nodes] = NativeCache(graph.cache_layout(), [48]), graph.nodes
        self._output = nodes[-1]
        self._program = NativeProgram(
            nodes,
            [self._input],
            [self._input, self._output],
            machine=open_machine(3),
            weights=PackedWeights({}, {}),
            cache=self.cache,
            rows=tokens,
        )
        # Small integers make the indexer's scores exact, and often equal.
        self.rows = np.random.default_rng(0).integers(-2, 3, (tokens, sum(widths))).astype("f4")
        self.parts = np.split(self.rows, np.cumsum(widths[:-1]), 1)

    def run(self, start, end):
        self._program.inputs[self._input][: end - start, : self._input.width] = self.rows[start:end]
        self._program.run(end - start, [], [Span(start, end - start, BLOCKS)])
        return self._program.buffers[self._output][: end - start, : self._output.width].copy()

    def read_by(self, token):
        _, _, queries, weights, keys = self.parts
        keys = keys[RUN - 1 : token + 1 : RUN]
        scores = weights[token] @ np.maximum(queries[token].reshape(2, -1) @ keys.T, 0)
        passed_over = np.argsort(-scores, stable=True)[BUDGET:] if self.is_sparse else []
        return np.flatnonzero(~np.isin(np.arange(token + 1) // RUN, passed_over))

    def expected(self, token):
        op, entries = self.op, self.parts[1][self.read_by(token)].astype(np.float64)
        query = self.parts[0][token].reshape(op.kv_heads, -1, op.key_dim)
        keys = entries[:, : op.kv_heads * op.key_dim].reshape(len(entries), op.kv_heads, -1)
        values = entries[:, op.values_at :][:, : op.kv_heads * op.value_dim]
        weights = np.exp(query @ keys.transpose(1, 2, 0) * op.scale)
        weights /= weights.sum(2, keepdims=True)
        return (weights @ values.reshape(len(entries), op.kv_heads, -1).swapaxes(0, 1)).ravel()


def test_the_best_runs_are_read_and_ties_go_to_the_earliest(isa):
    layer = Layer(SPARSE)
    whole = layer.run(0, TOKENS)
    np.testing.assert_allclose(whole, list(map(layer.expected, range(TOKENS))), atol=0.03)
    for step in 1, 7, 100:
        steps = [layer.run(at, min(at + step, TOKENS)) for at in range(0, TOKENS, step)]
        assert np.array_equal(np.concatenate(steps), whole)


def test_a_decode_step_reads_only_the_entries_that_it_chose():
    layer, last = Layer(SPARSE), TOKENS - 2
    [expected] = layer.run(0, TOKENS)[last : last + 1]
    [array] = (one for spec, one in layer.cache.arrays.items() if spec.shape[1] == 1)
    entries = array.reshape(48, 16, -1)
    unread = np.setdiff1d(np.arange(last), layer.read_by(last))
    assert len(unread) > TOKENS / 2
    entries[np.take(BLOCKS, unread // 16), unread % 16] = 0xFFFFFFFF  # NaNs.
    assert np.array_equal(layer.run(last, last + 1), [expected])
    first = layer.read_by(last)[0]
    entries[BLOCKS[first // 16], first % 16] = 0xFFFFFFFF
    assert np.isnan(layer.run(last, last + 1)).all()


def test_many_heads_on_one_wide_latent():
    layer = Layer(LATENT, is_sparse=False, tokens=20)
    np.testing.assert_allclose(layer.run(0, 20), list(map(layer.expected, range(20))), atol=0.03)


def test_an_entry_that_is_not_finite_spoils_only_the_tokens_that_see_it(isa):
    layer = Layer(EntryAttention(3, 1, 40, 32, 0, 0.2), is_sparse=False, tokens=40)
    whole = layer.run(0, 40)
    layer.parts[1][25, 7] = np.inf
    spoilt = layer.run(0, 40)
    assert np.array_equal(spoilt[:25], whole[:25]) and np.isnan(spoilt[25:]).all()


@pytest.mark.parametrize(
    "op", [EntryAttention(2, 1, 700, 32, 0, 1), EntryAttention(3, 2, 8, 8, 16, 1)]
)
def test_sizes_past_the_kernels_are_refused(op):
    with pytest.raises(ValueError, match="wrong shape"):
        Layer(op, tokens=1)
