"""Runs steps on all ranks, as one backend."""

import collections
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tokenmill.backends.interface import (
    Backend,
    Batch,
    Pages,
    Results,
    Rows,
    SampledToken,
    SampleRequest,
)
from tokenmill.ranks.group import RankGroup, encode, encode_model
from tokenmill.ranks.tables import TableSender
from tokenmill.weights.adapter import LoRAAdapter


class ShardedBackend:
    """The `Backend` of a group of ranks, which end when it is dropped.

    A call returns once it has returned on every rank, so an error comes when it would on one. A
    block's page is its ranks' pages, one after another.
    """

    def __init__(
        self,
        group: RankGroup,
        shards: int,
        block_bytes: list[list[int]],
        runs_ahead: bool,
        digest: str | None,
    ) -> None:
        """`block_bytes` has those of each rank."""
        weakref.finalize(self, group.close)
        self._group, self.runs_ahead, self.digest = group, runs_ahead, digest
        self._last_stage = range(len(block_bytes))[-shards:]
        self._parts = [_places(sizes) for sizes in zip(*block_bytes, strict=True)]
        self.block_bytes = list(map(sum, zip(*block_bytes, strict=True)))
        self.sites, self._tables = group.sites, TableSender()
        self._adapters = weakref.WeakKeyDictionary[LoRAAdapter, int]()  # That the ranks have.
        self._numbers, self._dropped = itertools.count(), collections.deque[int]()

    @property
    def fault(self) -> str | None:
        return self._group.fault

    def trial_step(self) -> int:
        return max(self.trial_steps())

    def trial_steps(self) -> list[int]:
        """Each rank's."""
        with self._group.starting():
            return self._group.call(encode("trial_step"))

    def allocate(self, counts: list[int]) -> None:
        with self._group.starting():
            self._group.call(encode("allocate", counts))

    def share_cache(self, other: Backend) -> None:
        raise NotImplementedError("no other backend can work on the ranks' caches")

    def touch_blocks(self, first: int) -> Iterator[None]:
        if self.fault:
            return
        self._group.step(encode("start_touching", first))
        while any(self._group.step(encode("touch"))):
            yield

    def forward(self, batch: Batch) -> None:
        self._update_adapters([adapter for _, adapter in batch.adapted])
        adapted = [(rows, self._adapters[adapter]) for rows, adapter in batch.adapted]
        rest, spans = replace(batch, spans=[], adapted=[]), self._tables.pack(batch.spans)
        try:
            self._group.step(encode("forward", rest, spans, adapted))
        except Exception:
            self._tables = TableSender()  # A rank may not have taken these.
            raise

    def sample(self, requests: list[SampleRequest]) -> Results:
        group, last_stage = self._group, self._last_stage

        def ask(call: bytes) -> list[SampledToken | None]:
            return list(group.step(dict.fromkeys(last_stage, call))[0])

        if not self.runs_ahead:
            results = ask(encode("sample", requests, True))
            return lambda: results
        ask(encode("sample", requests, False))
        return functools.cache(lambda: ask(encode("results")))

    def hidden(self, rows: Sequence[int]) -> Rows:
        raise NotImplementedError("ranks give out no hidden states")

    def logits(self, rows: list[int]) -> Rows:
        logits: Rows = self._group.step(dict.fromkeys(self._last_stage, encode("logits", rows)))[0]
        return logits

    def wait(self) -> None:
        self._group.call_beside(encode("wait"))

    def read_blocks(self, group: int, blocks: list[int]) -> Pages:
        calls = dict.fromkeys(self._parts[group], encode("read_blocks", group, blocks))
        return np.hstack([np.empty((len(blocks), 0), np.uint8), *self._group.call_beside(calls)])

    def write_blocks(self, group: int, blocks: list[int], pages: Pages) -> None:
        calls = {
            number: encode("write_blocks", group, blocks, pages[:, place].copy())
            for number, place in self._parts[group].items()
        }
        self._group.call_beside(calls)

    def _update_adapters(self, needed: list[LoRAAdapter]) -> None:
        """Sends those that the ranks lack, and says which the engine has dropped since."""
        new = {next(self._numbers): one for one in set(needed) if one not in self._adapters}
        if not (new or self._dropped):
            return
        dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
        for number, adapter in new.items():
            weakref.finalize(adapter, self._dropped.append, number)
        self._group.step(encode_model("update_adapters", new, dropped))
        self._adapters.update((adapter, number) for number, adapter in new.items())


def _places(sizes: Sequence[int]) -> dict[int, slice]:
    """Where each rank's part lies in a page, for the ranks that have one."""
    ends = enumerate(zip(itertools.accumulate(sizes), sizes, strict=True))
    return {number: slice(end - size, end) for number, (end, size) in ends if size}
