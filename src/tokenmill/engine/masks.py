"""The threads that work out grammars' forced tokens and masks, while the model runs.

Each tenant has two lanes, which each do one thing at a time: one for requests whose last mask was
quick, and one for the rest. A step waits a moment for the quick ones. Time decides only in which
step a token is drawn, and never which token.
"""

import collections
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tokenmill.engine.request_state import RequestState
from tokenmill.sampling.grammar_matcher import SLOW_SECONDS, GrammarMatcher
from tokenmill.sampling.sampling_state import SamplingState

_THREADS = 32
# Beside other tenants, a slow lane rests for this many times as long as it has worked. The kernels
# use every core, and all of their threads wait for one that has to share its own.
_REST = 3

_Lane = tuple[str, bool]  # A tenant, and whether its masks are slow.


@dataclass(eq=False, slots=True)
class MaskTask:
    """One choice's work up to its next draw: first its forced tokens, and then its mask."""

    state: RequestState
    sampling: SamplingState
    matcher: GrammarMatcher | None = None
    has_forced: bool = False
    done: bool = False
    seconds: float = 0
    error: BaseException | None = None


class MaskPool:
    """The threads that make masks, with a queue for each tenant."""

    def __init__(self) -> None:
        self.shared = False  # Whether several tenants have requests.
        self._executor = ThreadPoolExecutor(_THREADS, "tokenmill-masks")
        self._lanes: dict[_Lane, collections.deque[MaskTask]] = {}  # Those that have a thread.
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._awaited: list[MaskTask] = []
        self._awaits_masks = False

    def start(self, tasks: list[MaskTask]) -> None:
        with self._changed:
            for task in tasks:
                self._enqueue(task)

    def wait(self, tasks: list[MaskTask], seconds: float, *, masks: bool) -> None:
        """Until they have their forced tokens, or with `masks` are done."""
        with self._changed:
            self._awaited, self._awaits_masks = tasks.copy(), masks
            self._changed.wait_for(self._wait_is_over, seconds)
            self._awaited = []

    def close(self) -> None:
        self._closed.set()
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _wait_is_over(self) -> bool:
        tasks = self._awaited
        while tasks and (tasks[-1].done if self._awaits_masks else tasks[-1].has_forced):
            tasks.pop()
        return not tasks

    def _enqueue(self, task: MaskTask) -> None:
        lane = task.state.request.tenant, task.state.has_slow_masks
        if lane not in self._lanes and not self._closed.is_set():
            self._executor.submit(self._drain, lane)
        self._lanes.setdefault(lane, collections.deque()).append(task)

    def _drain(self, lane: _Lane) -> None:
        while task := self._next(lane):
            started = time.thread_time()
            self._work(task)
            spent = time.thread_time() - started
            task.seconds += spent
            if task.done or task.seconds > SLOW_SECONDS:
                task.state.has_slow_masks = task.seconds > SLOW_SECONDS
            with self._changed:
                if not task.done:  # The others' forced tokens are needed sooner than its mask.
                    self._enqueue(task)
                if self._wait_is_over():
                    self._changed.notify()
            if self.shared and lane[1]:
                self._closed.wait(_REST * spent)

    def _next(self, lane: _Lane) -> MaskTask | None:
        with self._changed:
            queue = self._lanes[lane]
            while queue and not self._closed.is_set():
                task = queue.popleft()
                if lane[1] or not task.state.has_slow_masks:
                    return task
                self._enqueue(task)
            del self._lanes[lane]
            return None

    def _work(self, task: MaskTask) -> None:
        try:
            if task.state.open and not task.has_forced:
                task.matcher = task.sampling.find_forced()
                task.has_forced = True
                return
            if task.state.open and task.matcher:
                task.matcher.find_mask()
        except BaseException as error:  # A panic in Rust is no `Exception`.
            task.error = error
        task.has_forced = task.done = True
