"""Saves blocks behind the step loop.

It holds no blocks, so a slow disk takes no room from a request. What leaves the prefix cache
before its turn is not saved.
"""

import collections
import logging
import threading
import time
from collections.abc import Iterator

from tokenmill.backends.interface import Backend, Pages
from tokenmill.engine.disk_cache.prefix import Prefix
from tokenmill.kv_cache.files import BlockFiles
from tokenmill.kv_cache.manager import KVCacheManager
from tokenmill.kv_cache.runs import Run

logger = logging.getLogger(__name__)

_BUSY_SHARE = 0.015  # Of one core, while the engine steps.
_SLICE_SECONDS = 0.001  # Of work, between two rests.
_BACKLOG = 4096
CLOSE_SECONDS = 1.0  # A model that leaves waits so long for its backlog.


class _Evicted(Exception):
    """A block has left the prefix cache."""


class DiskWriter:
    """A thread that copies runs from the prefix cache to their files."""

    def __init__(self, files: BlockFiles, cache: KVCacheManager, backend: Backend) -> None:
        self._files, self._pools, self._backend = files, cache.pools, backend
        self._backlog = collections.deque[tuple[Prefix, list[Run]]](maxlen=_BACKLOG)
        self._changed, self._is_closing = threading.Condition(), False
        self._has_warned, self._rested_at = False, 0.0
        self.engine_is_idle = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tokenmill-kv-writer", daemon=True)
        self._thread.start()

    def offer(self, prefix: Prefix, runs: list[Run]) -> None:
        with self._changed:
            self._backlog.append((prefix, runs))
            self._changed.notify()

    def drop_backlog(self) -> None:
        with self._changed:
            self._backlog.clear()

    def close(self) -> None:
        self.engine_is_idle.set()
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._thread.join(CLOSE_SECONDS)
        self.drop_backlog()

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog or self._is_closing)
                if not self._backlog:
                    return
                prefix, runs = self._backlog.popleft()
            for run in runs:
                if not (prefix.has_gap or self._save(prefix, run)):
                    prefix.has_gap = run.group == 0
                self._rest()

    def _save(self, prefix: Prefix, run: Run) -> bool:
        files, secrets = self._files, prefix.secrets
        keys = prefix.keys[run.blocks.start : run.blocks.stop]
        try:
            if not files.exists(run, secrets):
                if len(self._pools[run.group].lookup(keys)) < len(keys):
                    return False
                if not files.make_room(run, prefix.used_ns, self._rest):
                    return False
                files.write(run, secrets, self._copies(run.group, keys), self._rest)
            files.touch(run, secrets, prefix.used_ns)
        except (_Evicted, FileNotFoundError):  # Or its file was, by another process.
            return False
        except Exception as error:
            if not self._has_warned:
                logger.warning(f"cannot save KV blocks in {files.root}: {error}")
            self._has_warned = True
            return False
        return True

    def _copies(self, group: int, keys: list[bytes]) -> Iterator[Pages]:
        def read(block: int) -> Pages:
            self._backend.wait()  # A GPU may still be computing it.
            return self._backend.read_blocks(group, [block])

        for key in keys:
            if (pages := self._pools[group].copy(key, read)) is None:
                raise _Evicted
            yield pages

    def _rest(self) -> None:
        if (worked := time.thread_time() - self._rested_at) > _SLICE_SECONDS:
            self.engine_is_idle.wait(worked / _BUSY_SHARE - worked)
            self._rested_at = time.thread_time()
