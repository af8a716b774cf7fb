"""A prompt's blocks, on their way from the engine that computed them to one that goes on.

Bytes move on other threads, while steps run: a leased block does not change, and a block that is
being pulled is in no sequence. The pool changes only on the engine's thread, between steps.
"""

import contextlib
import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from tokenmill.backends.interface import BLOCK_SIZE, Backend, Pages
from tokenmill.engine.interface import PullFailed, RemoteBlocks
from tokenmill.engine.request_state import RequestState
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.stats import StatsCollector
from tokenmill.kv_cache.leases import Lease, Leases
from tokenmill.kv_cache.pool import BlockPool
from tokenmill.kv_cache.recent import Entries

logger = logging.getLogger(__name__)

_RUN_BYTES = 1 << 20  # Are copied, checked and sent at a time, within the processor's cache.
_PULLS = 64  # At once. Most of a pull is waiting, and a silent peer must not hold up the others.


@dataclass(eq=False)
class _Pull:
    state: RequestState
    prompt: Sequence  # Its computed blocks were here already, and the rest are being filled.
    recent: Entries  # Are filled after the blocks.
    started: float
    filled: int = 0


class KVTransfers:
    """Engines with one `identity` have the same bytes in blocks of one key."""

    def __init__(self, pool: BlockPool, backend: Backend, collector: StatsCollector, identity: str):
        self._pool, self._backend, self._collector = pool, backend, collector
        self.identity, self.leases = identity, Leases(pool)
        self.pulls: dict[Future[None], _Pull] = {}
        self._threads = ThreadPoolExecutor(_PULLS, "tokenmill-pulls")

    @property
    def busy(self) -> bool:
        return bool(self.leases.open or self.pulls)

    def publish(self, state: RequestState, prompt: Sequence) -> Lease:
        prompt.choose_factors(self._pool)
        lease = self.leases.grant(prompt.keys(), state.number)
        self._collector.transfer(state.number, "published", blocks=len(lease.blocks))
        return lease

    def read(self, lease: Lease, first: int) -> Iterator[tuple[list[bytes], Pages]]:
        """On any thread: keys and pages from that block on. It stops short if the lease ends."""
        backend, entries = self._backend, [lease.keys[index] for index in lease.recent]
        for recent, size, keys, places in (
            (False, backend.block_bytes, lease.keys[first:], lease.blocks[first:]),
            (True, backend.entry_bytes, entries, list(lease.recent.values())),
        ):
            count = -(-_RUN_BYTES // max(size, 1))
            for start in range(0, len(places), count):
                lease.renew()
                pages = backend.read_blocks(places[start : start + count], recent)
                if lease.id not in self.leases.open:
                    return
                yield keys[start : start + count], pages

    def pull(self, state: RequestState, prompt: Sequence, source: RemoteBlocks) -> None:
        """`tend` gives the job back, with whatever has arrived in the prefix cache."""
        prompt.choose_factors(self._pool)
        pool, keys = self._pool, prompt.keys()[: source.blocks]
        state.leased_tokens = len(keys) * BLOCK_SIZE
        whole = len(pool.find(keys)[0]) == len(keys)
        prompt.resume(pool.lookup(keys), {}, pool)
        pull, lacking = _Pull(state, prompt, {}, time.monotonic()), len(keys) - len(prompt.blocks)
        wanted = pool.recent.reach.read(state.leased_tokens) if pool.recent and not whole else ()
        if room := lacking <= pool.free and len(wanted) <= (pool.recent or pool).free:
            prompt.blocks += (pool.allocate() for _ in range(lacking))
            pull.recent = {index: (pool.recent or pool).allocate() for index in wanted}
        self.pulls[self._threads.submit(self._fill, pull, source, keys, room)] = pull

    def tend(self) -> list[RequestState]:
        """Between steps. Gives the open jobs whose pulls have ended."""
        for lease in self.leases.sweep():
            self._collector.transfer(lease.track, "released", "" if lease.released else "expired")
        ended = [self._land(future) for future in list(self.pulls) if future.done()]
        return [state for state in ended if state.open]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _fill(self, pull: _Pull, source: RemoteBlocks, keys: list[bytes], room: bool) -> None:
        backend, first, blocks = self._backend, pull.prompt.computed // BLOCK_SIZE, len(keys)
        places = [*pull.prompt.blocks, *pull.recent.values()]
        keys = keys + [keys[index] for index in pull.recent]
        sizes = [backend.block_bytes] * blocks + [backend.entry_bytes] * len(pull.recent)
        try:
            if not room:
                raise PullFailed("no_room", "running requests hold too much of the cache")
            if first == len(keys):
                return
            with contextlib.closing(source.read(self.identity, keys, first, sizes)) as runs:
                for pages in runs:
                    if not pull.state.open:
                        raise PullFailed("aborted", "the request has ended")
                    start = first + pull.filled
                    backend.write_blocks(places[start : start + len(pages)], pages, start >= blocks)
                    pull.filled += len(pages)
        finally:  # The request does not wait for this.
            self._threads.submit(source.release)

    def _land(self, future: Future[None]) -> RequestState:
        pull = self.pulls.pop(future)
        state, seconds = pull.state, time.monotonic() - pull.started
        prompt = pull.prompt
        blocks = min(pull.filled, len(prompt.blocks) - prompt.computed // BLOCK_SIZE)
        prompt.advance(blocks * BLOCK_SIZE, self._pool)
        prompt.recent = pull.recent
        if pull.filled < blocks + len(pull.recent):  # Then its entries stay out of the index.
            prompt.computed = 0
        prompt.release(self._pool)
        if error := future.exception():
            code = error.code if isinstance(error, PullFailed) else "internal"
            logger.warning(f"{state.request.label} could not pull its blocks ({code}): {error}")
            self._collector.transfer(state.number, "pull_failed", code, blocks=pull.filled)
        else:
            self._collector.transfer(state.number, "pulled", blocks=pull.filled, seconds=seconds)
        return state
