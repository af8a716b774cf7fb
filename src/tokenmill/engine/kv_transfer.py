"""A prompt's blocks, on their way from the engine that computed them to one that goes on.

Bytes move on other threads, while steps run: a leased block does not change, and a block that is
being pulled is in no sequence. The pool changes only on the engine's thread, between steps.
"""

import contextlib
import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from tokenmill.backends.interface import BLOCK_SIZE, Backend, Pages
from tokenmill.engine.interface import PullFailed, RemoteBlocks
from tokenmill.engine.request_state import RequestState
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.stats import StatsCollector
from tokenmill.host import ceil_div
from tokenmill.kv_cache.leases import Lease, Leases
from tokenmill.kv_cache.manager import KVCacheManager
from tokenmill.kv_cache.sliding import SlidingTable

logger = logging.getLogger(__name__)

_RUN_BYTES = 1 << 20  # Are copied, checked and sent at a time, within the processor's cache.
_PULLS = 64  # At once. Most of a pull is waiting, and a silent peer must not hold up the others.


@dataclass(eq=False)
class _Pull:
    """One request's blocks, while they arrive from another engine."""

    state: RequestState
    prompt: Sequence  # Its computed blocks were here already, and the rest are being filled.
    sliding: list[SlidingTable]  # Are filled after group 0.
    started: float
    filled: int = 0


class KVTransfers:
    """An engine's leases and pulls. Those with one `identity` have the same bytes for one key."""

    def __init__(self, cache: KVCacheManager, collector: StatsCollector) -> None:
        self._cache, self._collector, self.leases = cache, collector, Leases(cache)
        self.backend: Backend | None = None  # Neither is set while the model is not loaded.
        self.identity = ""
        self.pulls: dict[Future[None], _Pull] = {}
        self._threads = ThreadPoolExecutor(_PULLS, "tokenmill-pulls")

    @property
    def busy(self) -> bool:
        return bool(self.leases.open or self.pulls)

    def publish(self, state: RequestState, prompt: Sequence) -> Lease:
        prompt.choose_factors(self._cache)
        lease = self.leases.grant(prompt.keys(), state.number)
        self._collector.transfer(state.number, "published", blocks=len(lease.blocks))
        return lease

    def read(self, lease: Lease, first: int) -> Iterator[tuple[list[bytes], Pages]]:
        """On any thread: keys and pages from that block on. It stops short if the lease ends."""
        if not (backend := self.backend):
            return
        wanted = dict(enumerate(lease.blocks[first:], first))
        for group, table in enumerate([wanted, *lease.sliding]):
            keys, blocks = [lease.keys[index] for index in table], list(table.values())
            count = ceil_div(_RUN_BYTES, max(backend.block_bytes[group], 1))
            for start in range(0, len(blocks), count):
                lease.renew()
                pages = backend.read_blocks(group, blocks[start : start + count])
                if lease.id not in self.leases.open:
                    return
                yield keys[start : start + count], pages

    def pull(self, state: RequestState, prompt: Sequence, remote: RemoteBlocks) -> None:
        """`poll` gives the request back, with whatever has arrived in the prefix cache."""
        prompt.choose_factors(self._cache)
        cache, keys = self._cache, prompt.keys()[: remote.blocks]
        state.leased_tokens = len(keys) * BLOCK_SIZE
        is_here = len(cache.find(keys)[0]) == len(keys)
        prompt.resume(cache.full.lookup(keys), [], cache)
        pull = _Pull(state, prompt, [], time.monotonic())
        lacking = len(keys) - len(prompt.blocks)
        wanted = {p: p.retention.read(state.leased_tokens) for p in cache.sliding if not is_here}
        has_room = lacking <= cache.full.free and all(len(wanted[p]) <= p.free for p in wanted)
        if has_room:
            prompt.blocks += (cache.full.allocate() for _ in range(lacking))
            pull.sliding = [{index: pool.allocate() for index in wanted[pool]} for pool in wanted]
        self.pulls[self._threads.submit(self._fill, pull, remote, keys, has_room)] = pull

    def poll(self) -> list[RequestState]:
        """Between steps. Gives the open requests whose pulls have ended."""
        for lease in self.leases.sweep():
            self._collector.transfer(lease.track, "released", "" if lease.released else "expired")
        ended = [self._land(future) for future in list(self.pulls) if future.done()]
        return [state for state in ended if state.open]

    def finish(self) -> list[RequestState]:
        """Ends the leases, and waits for the pulls. Then as `poll`."""
        for lease in self.leases.open.values():
            lease.released = True
        wait(self.pulls)
        return self.poll()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _fill(self, pull: _Pull, remote: RemoteBlocks, keys: list[bytes], has_room: bool) -> None:
        backend, first = self.backend, pull.prompt.computed // BLOCK_SIZE
        assert backend
        groups, places = [0] * len(keys), pull.prompt.blocks.copy()
        for group, table in enumerate(pull.sliding, 1):
            keys = keys + [keys[index] for index in table]
            groups += [group] * len(table)
            places += table.values()
        sizes = [backend.block_bytes[group] for group in groups]
        try:
            if not has_room:
                raise PullFailed("no_room", "running requests hold too much of the cache")
            if first == len(keys):
                return
            with contextlib.closing(remote.read(self.identity, keys, first, sizes)) as runs:
                for pages in runs:
                    if not pull.state.open:
                        raise PullFailed("aborted", "the request has ended")
                    start = first + pull.filled
                    backend.write_blocks(groups[start], places[start : start + len(pages)], pages)
                    pull.filled += len(pages)
        finally:  # The request does not wait for this.
            self._threads.submit(remote.release)

    def _land(self, future: Future[None]) -> RequestState:
        pull = self.pulls.pop(future)
        state, seconds = pull.state, time.monotonic() - pull.started
        prompt = pull.prompt
        blocks = min(pull.filled, len(prompt.blocks) - prompt.computed // BLOCK_SIZE)
        prompt.advance(blocks * BLOCK_SIZE, self._cache)
        prompt.sliding = pull.sliding
        if pull.filled < blocks + sum(map(len, pull.sliding)):  # Then they stay out of the index.
            prompt.computed = 0
        prompt.release(self._cache)
        if error := future.exception():
            code = error.code if isinstance(error, PullFailed) else "internal"
            logger.warning(f"{state.request.label} could not pull its blocks ({code}): {error}")
            self._collector.transfer(state.number, "pull_failed", code, blocks=pull.filled)
        else:
            self._collector.transfer(state.number, "pulled", blocks=pull.filled, seconds=seconds)
        return state
