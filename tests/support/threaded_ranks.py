"""Ranks as threads of the test's own process, which start far sooner than real ones."""

import itertools
import queue
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import torch

from tokenmill.backends.shards.factory import RankFactory
from tokenmill.backends.shards.ranks import Rank
from tokenmill.startup import placement

_PATIENCE = 60  # Seconds. Where one rank has failed, the others wait in vain.


class Peers:
    def __init__(self, rank, meetings, parts, pipes):
        self._rank, self._meeting = rank, meetings[rank.stage]
        self._parts, self._pipes = parts, pipes

    def gather(self, own, every):
        shard, shards, stage, _ = self._rank
        self._parts[stage, shard] = _done(own)
        self._meeting.wait()
        for other in range(shards):
            every[other] = self._parts[stage, other]
        _done(every)
        self._meeting.wait()

    def send(self, values):
        copy = values.clone() if hasattr(values, "clone") else values.copy()
        self._pipes[self._rank.stage + 1, self._rank.shard].put(_done(copy))

    def receive(self, values):
        values[:] = self._pipes[self._rank.stage, self._rank.shard].get(timeout=_PATIENCE)
        _done(values)


def _done(values):
    """On a GPU, each rank has a stream of its own."""
    if getattr(values, "is_cuda", False):
        torch.cuda.current_stream().synchronize()
    return values


class Together:
    """A factory or a backend of all the ranks. It has the attributes and answers of the last."""

    def __init__(self, each):
        self.each, self._threads = each, ThreadPoolExecutor(len(each))

    def __getattr__(self, name):
        return getattr(self.each[-1], name)

    @property
    def block_bytes(self):
        return [sum(sizes) for sizes in zip(*(one.block_bytes for one in self.each), strict=True)]

    def _call(self, each, name, *arguments):
        return list(self._threads.map(lambda one: getattr(one, name)(*arguments), each))

    def is_packed(self, *arguments):
        return None

    def open(self, *arguments):
        backend = Together(self._call(self.each, "open", *arguments))
        backend.last_stage = backend.each[-self.shards :]
        return backend

    def allocate(self, counts):
        self._call(self.each, "allocate", counts)

    def forward(self, batch):
        self._call(self.each, "forward", batch)

    def sample(self, requests):
        return self._call(self.last_stage, "sample", requests)[-1]


def use_threaded_ranks(monkeypatch, shards, stages=1):
    """Engines that start from now on have these ranks. Gives a list of their factories."""
    plain, made = placement.backend_factory, []

    def backend_factory(options, graph, codings):
        if not graph.streams:  # It is a tower.
            return plain(options, graph, codings)
        places = list(itertools.product(range(stages), range(shards)))
        meetings = defaultdict(lambda: threading.Barrier(shards, timeout=_PATIENCE))
        shared = meetings, {}, {place: queue.SimpleQueue() for place in places}
        made[:] = [
            RankFactory(graph, rank, lambda own: plain(options, own, codings), Peers(rank, *shared))
            for rank in (Rank(shard, shards, stage, stages) for stage, shard in places)
        ]
        factory = Together(made.copy())
        factory.shards = shards
        return factory

    monkeypatch.setattr(placement, "backend_factory", backend_factory)
    return made
