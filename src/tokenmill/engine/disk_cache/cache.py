"""Decides which prefixes are saved and looked up."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future

from tokenmill.backends.interface import BLOCK_SIZE, Backend
from tokenmill.engine.disk_cache.prefix import Prefix
from tokenmill.engine.disk_cache.reader import DiskReader
from tokenmill.engine.disk_cache.writer import DiskWriter
from tokenmill.engine.request_state import RequestState
from tokenmill.engine.scheduler import Scheduler, SchedulerOutput
from tokenmill.engine.sequence import Sequence
from tokenmill.kv_cache.files import BlockFiles
from tokenmill.kv_cache.keys import long_root
from tokenmill.kv_cache.runs import RUN_BLOCKS, RunLayout

_BEST_READ_RATE = 2e9  # In bytes a second, decrypted. A large GPU computes KV faster than that.
_TIMED_TOKENS = 64  # A step with so many shows how fast prompts are computed.
_REPLY_BLOCKS = 4  # A shorter reply is not worth a stop of its own.


class DiskCache:
    """A generator's disk cache. It follows each sequence from its admission to its release.

    So forks, which are never admitted, are not saved.
    """

    def __init__(
        self,
        files: BlockFiles,
        scheduler: Scheduler,
        backend: Backend,
        state_of: Mapping[Sequence, RequestState],
    ) -> None:
        self._files, self._state_of, self._layout = files, state_of, RunLayout(scheduler.cache)
        self._writer = DiskWriter(files, scheduler.cache, backend)
        self._reader = DiskReader(files, scheduler, backend)
        self._prefixes: dict[Sequence, Prefix] = {}
        self._token_seconds: float | None = None

    def admitted(self, scheduled: SchedulerOutput) -> None:
        self._writer.engine_is_idle.clear()
        wanted = {}
        for sequence in scheduled.admitted if self._is_quicker() else ():
            if sequence.blocks:  # Or another has displaced it already.
                root = self._state_of[sequence].request.root(self._files.identity)
                root = long_root(root) if sequence.is_long else root
                self._prefixes[sequence] = prefix = Prefix(root, sequence.keys())
                if len(sequence.reusable_keys()) - sequence.computed // BLOCK_SIZE >= RUN_BLOCKS:
                    wanted[sequence] = prefix
        if wanted:
            self._reader.begin(wanted)
        scheduled.loaded = self._reader.poll(self._token_seconds)

    def stepped(self, scheduled: SchedulerOutput, seconds: float) -> None:
        if (tokens := sum(scheduled.counts.values())) >= _TIMED_TOKENS:
            latest = seconds / tokens
            self._token_seconds = (latest + (self._token_seconds or latest)) / 2
        for sequence in scheduled.counts:
            prefix = self._prefixes.get(sequence)
            if prefix and prefix.computed != sequence.computed // BLOCK_SIZE:
                prefix.computed = sequence.computed // BLOCK_SIZE
                self._save(sequence, prefix, sequence.computed, has_ended=False)

    def released(self, sequence: Sequence, computed: int) -> None:
        if prefix := self._prefixes.pop(sequence, None):
            self._reader.cancel(sequence)
            self._save(sequence, prefix, computed, has_ended=True)

    def idle(self) -> None:
        self._writer.engine_is_idle.set()

    def clear(self, done: Future[None]) -> None:
        self._writer.drop_backlog()
        clear_files(self._files, done)

    def close(self) -> None:
        self._writer.close()

    def join(self) -> None:
        """After `close`: waits for the run that is being saved, whose keys may soon mean others."""
        self._writer.join()

    def _is_quicker(self) -> bool:
        """Whether reading blocks can beat computing them."""
        reading = self._files.block_bytes[0] / _BEST_READ_RATE
        return not self._token_seconds or reading < BLOCK_SIZE * self._token_seconds

    def _save(self, sequence: Sequence, prefix: Prefix, computed: int, has_ended: bool) -> None:
        def offer(end: int, *, is_stop: bool) -> None:
            if end > prefix.offered and end >= RUN_BLOCKS:
                prefix.extend(sequence, end)
                self._writer.offer(prefix, self._layout.to_save(prefix.offered, end, is_stop))
                prefix.offered = end

        blocks = min(computed // BLOCK_SIZE, len(prefix.keys))
        prompt_end = (sequence.prompt_length - 1) // BLOCK_SIZE  # The last token always runs.
        if blocks >= prompt_end:
            offer(prompt_end, is_stop=True)
        if has_ended and not prompt_end <= blocks < prompt_end + _REPLY_BLOCKS:
            prefix.offered = min(prefix.offered, blocks - 1)  # It may have passed with no stop.
            offer(blocks, is_stop=True)
        offer(blocks - blocks % RUN_BLOCKS, is_stop=False)


def clear_files(files: BlockFiles, done: Future[None]) -> None:
    """Deletes a model's files, on a thread."""

    def delete() -> None:
        try:
            files.clear()
            done.set_result(None)
        except OSError as error:
            done.set_exception(error)

    threading.Thread(target=delete, name="tokenmill-kv-clear", daemon=True).start()
