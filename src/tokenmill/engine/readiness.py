"""Which sequences may draw in a step. The others sit it out, so that it never waits for them.

A sequence sits out while its mask is being made, or while its tenant has used up a step's
allowance of listed tokens. Its last row is then computed again later, with the same bits.
"""

import collections
import time
from collections.abc import Collection, Iterable

from tokenmill.engine.masks import MaskPool, MaskTask
from tokenmill.engine.request_state import RequestState
from tokenmill.engine.sequence import Sequence

# How long one step may wait for masks, or if that is more, half as long as the last one worked.
_PATIENCE_SECONDS, _SHARED_PATIENCE_SECONDS = 0.05, 0.001
# The biases, penalties and allowed ids that a tenant's draws may list in a step. Beside others, it
# gets what a backend reads in about a fifth of a step, within a range. A draw with few is free.
_LISTED, _FEW_LISTED = 4_000_000, 8192
_LISTED_A_SECOND, _LEAST_SHARED, _MOST_SHARED = 4_000_000, 4096, 250_000


class Readiness:
    """Knows which sequences have their masks, and pauses the others."""

    def __init__(self) -> None:
        self._mask_pool = MaskPool()
        self._tasks: dict[Sequence, MaskTask] = {}
        self._fresh: list[MaskTask] = []  # Those that are worth this step's wait.
        self._paused: dict[Sequence, int] = {}  # With the tokens that their draws list.
        self._listed = collections.Counter[str]()  # By tenant. An excess carries over.
        self._allowance, self._patience, self._lone = _LISTED, _PATIENCE_SECONDS, True
        self._waited = 0.0

    @property
    def is_over_allowance(self) -> bool:
        """Whether a tenant is over its allowance, which even an empty step helps to mend."""
        return bool(self._listed)

    def begin_step(self, states: Collection[RequestState], last_seconds: float) -> None:
        """Wakes the sequences that can go on."""
        self._lone = len(states) == 1
        if self._tasks or self._listed or self._paused:
            self._mask_pool.shared = len({state.request.tenant for state in states}) > 1
        shared = self._mask_pool.shared
        worked, self._waited = last_seconds - self._waited, 0
        self._patience = max(_SHARED_PATIENCE_SECONDS if shared else _PATIENCE_SECONDS, worked / 2)
        share = min(max(int(worked * _LISTED_A_SECOND), _LEAST_SHARED), _MOST_SHARED)
        self._allowance = share if shared else _LISTED
        self._fresh = [task for task in self._fresh if not task.done]
        if self._listed:
            self._listed -= collections.Counter(dict.fromkeys(self._listed, self._allowance))
        promised = self._listed.copy() if self._paused else self._listed
        for sequence, count in list(self._paused.items()):
            if self.is_idle(sequence) and self._charge(promised, sequence.tenant, count):
                sequence.paused = False
                del self._paused[sequence]

    def prepare(self, sequences: Iterable[tuple[Sequence, RequestState]]) -> None:
        """Starts the work that their grammars need before they can draw."""
        tasks = []
        for sequence, state in sequences:
            sampling = state.choices[sequence.order.choice].sampling
            if sampling.has_work and self.is_idle(sequence) and not self.error(sequence):
                self._tasks[sequence] = task = MaskTask(state, sampling)
                tasks.append(task)
        if tasks:
            self._fresh += (task for task in tasks if self._lone or not task.state.has_slow_masks)
            self._mask_pool.start(tasks)

    def wait(self, *, masks: bool) -> None:
        """For forced tokens, or masks too, as far as this step's patience goes."""
        if self._fresh:
            started = time.perf_counter()
            self._mask_pool.wait(self._fresh, self._patience - self._waited, masks=masks)
            self._waited += time.perf_counter() - started
            if masks:  # What is late now is not waited for again.
                self._fresh = []

    def has_forced(self, sequence: Sequence) -> bool:
        return not (task := self._tasks.get(sequence)) or task.has_forced

    def is_idle(self, sequence: Sequence) -> bool:
        """Whether no other thread is using its sampling state."""
        return not (task := self._tasks.get(sequence)) or task.done

    def error(self, sequence: Sequence) -> BaseException | None:
        return task.error if (task := self._tasks.get(sequence)) else None

    def may_draw(self, sequence: Sequence, state: RequestState) -> bool:
        """If not, it is paused until it may."""
        if error := self.error(sequence):
            raise error
        choice = state.choices.get(sequence.order.choice)
        ready = not choice or choice.end or (self.is_idle(sequence) and choice.sampling.ready)
        count = state.listed(sequence)
        if ready and self._charge(self._listed, sequence.tenant, count):
            return True
        if not ready:
            self.prepare([(sequence, state)])
        sequence.paused, self._paused[sequence] = True, count
        return False

    def forget(self, sequence: Sequence) -> None:
        self._tasks.pop(sequence, None)
        self._paused.pop(sequence, None)

    def close(self) -> None:
        self._mask_pool.close()

    def _charge(self, listed: collections.Counter[str], tenant: str, count: int) -> bool:
        """Counts a sequence's next draws, unless its tenant has no allowance left."""
        if count > _FEW_LISTED:
            if listed[tenant] >= self._allowance:
                return False
            listed[tenant] += count
        return True
