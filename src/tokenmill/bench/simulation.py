"""A simulated fleet. The picker, schedulers and block pools are real; a step is only its time."""

import heapq
import itertools
import logging
import random
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.bench import engines
from tokenmill.bench.runner import read_graph
from tokenmill.bench.timing import run
from tokenmill.cluster.wire import HEARTBEAT_SECONDS, Blocks
from tokenmill.engine.interface import Request
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import QueueOrder, Sequence
from tokenmill.estimate.workloads import Workload
from tokenmill.kv_cache.events import Change, KVEventLog
from tokenmill.kv_cache.manager import KVCacheManager
from tokenmill.kv_cache.pool import BlockPool
from tokenmill.options import Options
from tokenmill.params import SamplingParams
from tokenmill.router.picker import Picker, Reservation, RoutingRequest, WorkerLoad

logger = logging.getLogger(__name__)

SIZES = 8, 64, 512
POLICIES = "picker", "round robin", "one pooled cache"

# For each worker: its cache, its agents, the system prompts among theirs, and its requests.
_CACHE_TOKENS, _AGENTS, _PREFIXES, _REQUESTS = 16_384, 4, 8, 48
_PREFIX, _NEW, _OUTPUT, _TURNS = 2048, 96, 48, 3  # As in the workload `agents`.
_STEP_TOKENS, _MOST_RUNNING = 256, 128
_PARAMS = SamplingParams()


@dataclass(frozen=True)
class Outcome:
    """Of the second half of the requests. Only the picks' times are real."""

    workers: int
    policy: str
    hit_rate: float
    tokens_per_second: float
    first_token_seconds: float  # The median.
    pick_ms: dict[str, float]


async def measure_steps(options: Options) -> dict[int, float]:
    """Seconds by the rows in a step. Decoding streams have 2,048 tokens behind them."""
    vocabulary, costs = read_graph(options.model).vocab_size, {}
    async with engines.in_process(options) as complete:
        for rows in 1, 4, 16:
            timing = await run(complete, vocabulary, Workload(1, 24, streams=rows, prefix=_PREFIX))
            costs[rows] = statistics.median(timing.token_gaps())
        timing = await run(complete, vocabulary, Workload(_PREFIX, 1))
    return costs | {_STEP_TOKENS: timing.seconds("prefill") * _STEP_TOKENS / _PREFIX}


@dataclass
class _AgentTurn:
    """An agent's request. The next one adds to its tokens."""

    number: int
    sent: float
    reservation: Reservation
    prompt_tokens: int
    turns_left: int
    cached: int | None = None
    first_token: float | None = None


@dataclass(eq=False)
class _SimulatedWorker:
    load: WorkerLoad
    scheduler: Scheduler
    turns: dict[Sequence, _AgentTurn] = field(default_factory=dict)
    step: dict[Sequence, int] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)  # That the picker has yet to hear of.
    last_beat: float = 0.0


class Simulation:
    """A pooled cache has all workers' blocks, and its requests go by load alone."""

    def __init__(self, size: int, policy: str, costs: Mapping[int, float]) -> None:
        self._policy, self._picker, self._rng = policy, Picker(), random.Random(size)
        self._costs = np.interp(range(_STEP_TOKENS + 1), list(costs), list(costs.values())).tolist()
        blocks = _CACHE_TOKENS // BLOCK_SIZE
        pooled = BlockPool(size * blocks) if policy == "one pooled cache" else None
        self._workers = [
            self._worker(pooled or BlockPool(blocks, KVEventLog(""))) for _ in range(size)
        ]
        self._loads = [worker.load for worker in self._workers]
        # Some system prompts are far more popular than others.
        self._popularity = list(itertools.accumulate(1 / n for n in range(1, size * _PREFIXES + 1)))
        self._now, self._steps = 0.0, list[tuple[float, int]]()
        self._numbers, self._tokens = itertools.count(), itertools.count(len(self._popularity))
        self._pick_seconds: list[float] = []

    def run(self) -> Outcome:
        size = len(self._workers)
        for _ in range(size * _AGENTS):
            self._send([], 0)
        turns, half = self._finished_turns(), size * _REQUESTS // 2
        list(itertools.islice(turns, half))
        start, self._pick_seconds = self._now, []
        done = list(itertools.islice(turns, half))
        return Outcome(
            size,
            self._policy,
            sum(turn.cached or 0 for turn in done) / sum(turn.prompt_tokens for turn in done),
            half * _OUTPUT / (self._now - start),
            statistics.median((turn.first_token or 0) - turn.sent for turn in done),
            {f"p{p}": 1000 * float(np.percentile(self._pick_seconds, p)) for p in (50, 99)},
        )

    def _worker(self, pool: BlockPool) -> _SimulatedWorker:
        worker = _SimulatedWorker(
            self._picker.new_load(), Scheduler(KVCacheManager(pool), _STEP_TOKENS, _MOST_RUNNING)
        )
        worker.load.reports, worker.load.cache_blocks = True, pool.size
        if self._policy == "picker":
            pool.event_log.follow(lambda _, change: worker.changes.append(change))
        return worker

    def _send(self, history: list[int], turns_left: int) -> None:
        if not turns_left:
            weights = self._popularity
            history = self._rng.choices(range(len(weights)), cum_weights=weights) * _PREFIX
        request = Request("", history + [next(self._tokens)] * _NEW, _PARAMS)
        number, loads = next(self._numbers), self._loads
        routing_request = (
            RoutingRequest.of("", request) if self._policy == "picker" else RoutingRequest()
        )
        if self._policy == "round robin":
            loads = [loads[number % len(loads)]]
        started = time.perf_counter()
        reservation = self._picker.pick(routing_request, loads)
        self._pick_seconds.append(time.perf_counter() - started)

        worker = self._workers[reservation.load.number]
        sequence = Sequence(QueueOrder(0, number), request.prompt, request.root(""))
        left = (turns_left or _TURNS) - 1
        worker.turns[sequence] = _AgentTurn(
            number, self._now, reservation, len(request.prompt), left
        )
        worker.scheduler.add(sequence)
        self._start_step(worker)

    def _start_step(self, worker: _SimulatedWorker) -> None:
        if worker.step or not worker.turns:
            return
        plan = worker.scheduler.schedule()
        for sequence in plan.admitted:
            if (turn := worker.turns[sequence]).cached is None:
                turn.cached = sequence.computed
        worker.step = plan.counts
        end = self._now + self._costs[sum(plan.counts.values())]
        heapq.heappush(self._steps, (end, worker.load.number))

    def _finished_turns(self) -> Iterator[_AgentTurn]:
        while True:
            self._now, number = heapq.heappop(self._steps)
            worker = self._workers[number]
            for sequence, count in worker.step.items():
                sequence.advance(count, worker.scheduler.cache)
            self._report(worker)
            for sequence in [sequence for sequence in worker.step if not sequence.uncomputed]:
                turn = worker.turns[sequence]
                sequence.tokens.append(turn.number)
                turn.first_token = turn.first_token or self._now
                turn.reservation.prefilled()
                if len(sequence.tokens) == turn.prompt_tokens + _OUTPUT:
                    worker.scheduler.remove(sequence)
                    worker.turns.pop(sequence).reservation.release()
                    self._send(sequence.tokens, turn.turns_left)
                    yield turn
            worker.step = {}
            self._start_step(worker)

    def _report(self, worker: _SimulatedWorker) -> None:
        for change in worker.changes:
            self._picker.apply(worker.load, Blocks.of("", change))
        worker.changes.clear()
        if self._now >= worker.last_beat + HEARTBEAT_SECONDS:
            pool, worker.last_beat = worker.scheduler.cache.full, self._now
            worker.load.kv_use = 1 - pool.free / pool.size


def simulate(costs: Mapping[int, float]) -> Iterator[Outcome]:
    for size, policy in itertools.product(SIZES, POLICIES):
        logger.info(f"simulating {size} workers: {policy}")
        yield Simulation(size, policy, costs).run()
