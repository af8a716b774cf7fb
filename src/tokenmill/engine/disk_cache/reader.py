"""Fills an admitted sequence's blocks from disk, for as long as that beats computing them.

A lookup finds how far the files reach. The sequence then sits steps out while they are loaded into
its own blocks. If the disk falls behind, the sequence computes instead, and races a lookup that
reads the files into the system's cache first. If that wins, the rest is loaded after all.
"""

import concurrent.futures
import contextlib
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from tokenmill.backends.interface import BLOCK_SIZE, Backend
from tokenmill.engine.disk_cache.prefix import Prefix
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import Sequence
from tokenmill.kv_cache.files import BlockFiles
from tokenmill.kv_cache.runs import RunLayout
from tokenmill.kv_cache.sliding import SlidingTable

logger = logging.getLogger(__name__)

LOOKUP_SECONDS = 0.02  # A step waits so long for its new sequences' lookups.
GRACE_SECONDS = 0.1  # Loads may be so far behind what computing would have reached,
STALL_SECONDS = 1.0  # and may stand still for so long, however far ahead they were.
_SLOW_SECONDS = 60  # After either has run out, the disk counts as slow, and nothing waits for it.
_PRESUMED_RATE = 200e6  # In bytes a second, of computing, until a step has shown it.
_LEAST_BLOCKS = 4  # Are worth a load.
_MOST_THREADS = 256  # Those of a disk that hangs never end.


class _Cancelled(Exception):
    pass


@dataclass(eq=False)
class _Restore:
    """One sequence's lookup, and then its load."""

    sequence: Sequence
    prefix: Prefix
    may_retry: bool
    work: Future[int] = field(default_factory=Future)  # Gives the blocks that the files reach.
    tables: list[SlidingTable] = field(default_factory=list)  # To fill, for each group from 0.
    filled: int = 0  # Group 0's blocks up to here are whole.
    is_cancelled: bool = False  # From then on, its blocks are not written to.
    lock: threading.Lock = field(default_factory=threading.Lock)


class DiskReader:
    """The open lookups and loads. Each has a thread, and only loads' pages cross over."""

    def __init__(self, files: BlockFiles, scheduler: Scheduler, backend: Backend) -> None:
        self._files, self._scheduler, self._backend = files, scheduler, backend
        self._cache, self._layout = scheduler.cache, RunLayout(scheduler.cache)
        self._open: dict[Sequence, _Restore] = {}
        self._threads, self._turn = threading.Semaphore(_MOST_THREADS), threading.Lock()
        self._deadline = self._slow_until = 0.0

    def begin(self, prefixes: dict[Sequence, Prefix]) -> None:
        """Of sequences that have just been admitted."""
        is_slow = time.monotonic() < self._slow_until
        for sequence, prefix in prefixes.items():
            self._look_up(_Restore(sequence, prefix, may_retry=not is_slow), read_ahead=is_slow)
        lookups = [self._open[sequence].work for sequence in prefixes if sequence in self._open]
        if not is_slow and concurrent.futures.wait(lookups, LOOKUP_SECONDS).not_done:
            self._slow_until = time.monotonic() + _SLOW_SECONDS

    def poll(self, token_seconds: float | None) -> dict[Sequence, int]:
        """Before a step's budget is shared out. Gives the tokens that sequences have gained."""
        gained = {}
        for restore in list(self._open.values()):
            sequence, is_done = restore.sequence, restore.work.done()
            if sequence.is_loading and (is_done or time.monotonic() > self._deadline):
                gained[sequence] = self._land(restore, is_done)
            elif is_done:
                self._start_load(restore, token_seconds)
        return gained

    def cancel(self, sequence: Sequence) -> None:
        """Before its blocks can go to another sequence."""
        if restore := self._open.pop(sequence, None):
            with restore.lock:
                restore.is_cancelled = True
            self._cache.release([], restore.tables[1:])
            sequence.is_loading = False

    def _look_up(self, restore: _Restore, *, read_ahead: bool) -> None:
        sequence, files, secrets = restore.sequence, self._files, restore.prefix.secrets
        start, limit = sequence.computed // BLOCK_SIZE, len(sequence.reusable_keys())
        restore.prefix.extend(sequence, limit)

        def check(_: int) -> None:
            if restore.is_cancelled:
                raise _Cancelled

        def look_up() -> int:
            end = self._layout.reach(start, limit, lambda run: files.exists(run, secrets))
            if read_ahead and end > start:
                with self._turn:
                    for run in self._layout.to_resume(start, end):
                        for _ in files.read(run, secrets, check):
                            pass
            return end

        self._open[sequence] = restore
        self._spawn(restore, look_up)

    def _start_load(self, restore: _Restore, token_seconds: float | None) -> None:
        sequence, pools = restore.sequence, self._cache.sliding
        start, end = sequence.computed // BLOCK_SIZE, restore.work.result()
        needed = [self._layout.needed(group, end) for group in range(1, len(pools) + 1)]
        spares = zip(needed, self._scheduler.spare_sliding(), strict=True)
        if end < start + _LEAST_BLOCKS or any(len(some) > spare for some, spare in spares):
            return self.cancel(sequence)
        restore.tables = [{index: sequence.blocks[index] for index in range(start, end)}]
        for pool, indices in zip(pools, needed, strict=True):
            restore.tables.append({index: pool.allocate() for index in indices})
        runs = self._layout.to_resume(start, end)
        size = sum(len(run.blocks) * self._files.block_bytes[run.group] for run in runs)
        saved = (
            token_seconds * (end - start) * BLOCK_SIZE if token_seconds else size / _PRESUMED_RATE
        )
        if not any(one.is_loading for one in self._open):
            self._deadline = time.monotonic() + GRACE_SECONDS

        def earn(count: int) -> None:
            earned = self._deadline + saved * count / size
            self._deadline = min(earned, time.monotonic() + STALL_SECONDS)

        def load() -> int:
            with self._turn:
                for run in runs:
                    blocks = self._files.read(run, restore.prefix.secrets, earn)
                    for index, pages in zip(run.blocks, blocks, strict=True):
                        with restore.lock:
                            if restore.is_cancelled:
                                raise _Cancelled
                            if (block := restore.tables[run.group].get(index)) is not None:
                                self._backend.write_blocks(run.group, [block], pages)
                        restore.filled = 0 if run.group else index + 1
            return end

        sequence.is_loading = True
        self._spawn(restore, load)

    def _land(self, restore: _Restore, is_done: bool) -> int:
        """Moves the sequence on by what has arrived. Sliding groups need all of it."""
        sequence, cache = restore.sequence, self._cache
        end = restore.work.result() if is_done else 0
        if end:
            sequence.sliding, restore.tables[1:] = restore.tables[1:], sequence.sliding
        self.cancel(sequence)
        tokens = max((end if cache.sliding else restore.filled) * BLOCK_SIZE - sequence.computed, 0)
        sequence.advance(tokens, cache)
        if not is_done:
            self._slow_until = time.monotonic() + _SLOW_SECONDS
        if not end and restore.may_retry:
            self._look_up(_Restore(sequence, restore.prefix, may_retry=False), read_ahead=True)
        return tokens

    def _spawn(self, restore: _Restore, work: Callable[[], int]) -> None:
        """A failure gives 0. An executor would keep the process from ending on a hung disk."""
        restore.work = future = Future[int]()

        def run() -> None:
            end = 0
            try:
                with contextlib.suppress(_Cancelled, FileNotFoundError):
                    end = work()
            except Exception as error:
                logger.warning(f"cannot load KV blocks, so they are computed: {error}")
            future.set_result(end)
            self._threads.release()

        if self._threads.acquire(blocking=False):
            threading.Thread(target=run, name="tokenmill-kv-reader", daemon=True).start()
        else:
            future.set_result(0)
