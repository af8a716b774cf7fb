"""What a draft head costs beside a decode step, and the gain that an acceptance rate then implies.

Costs do not depend on what the weights have learnt, so random ones serve.
"""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tokenmill.backends.interface import BLOCK_SIZE, Backend, Batch, Rows, SampleRequest
from tokenmill.engine.sequence import QueueOrder, Sequence
from tokenmill.errors import SetupError
from tokenmill.kv_cache.manager import KVCacheManager
from tokenmill.options import Options
from tokenmill.startup.drafting import (
    DraftModel,
    Target,
    choose_draft_model,
    draft_tensors,
    open_backend,
    share_memory,
)
from tokenmill.startup.loader import GeneratorPlan, find_model
from tokenmill.text.calibration import calibration_tokens
from tokenmill.text.tokenizer import Tokenizer

_PROMPT, _MOST_DRAFT_TOKENS, _ROUNDS = 256, 5, 9
_CACHE_TOKENS = 1024


@dataclass(frozen=True)
class HeadCost:
    """For one stream. Times are medians, in milliseconds."""

    head_bytes: int
    step_ms: list[float]  # The target's, with no draft token, with one, and so on.
    draft_token_ms: float
    prefill_ms: float
    head_prefill_ms: float  # With what the target computes only for the head.

    def estimate(self, acceptance: float) -> tuple[float, int]:
        """The gain and the best length of draft, if each token is accepted at this rate."""
        gains, tokens, chance = [], 0.0, 1.0
        for length, step in enumerate(self.step_ms):
            tokens, chance = tokens + chance, chance * acceptance
            gains.append((tokens * self.step_ms[0] / (step + length * self.draft_token_ms), length))
        return max(gains)


class _Stream:
    """One sequence on a backend. Each pass has random tokens, so that experts vary."""

    def __init__(self, backend: Backend, cache: KVCacheManager, vocabulary: int) -> None:
        self.backend, self._vocabulary, self._random = backend, vocabulary, random.Random(0)
        self._sequence = Sequence(QueueOrder(0, 0), [0] * _PROMPT, None)
        self._sequence.resume(*cache.find([]), cache)
        self._sequence.reserve_sliding(0, _PROMPT, cache)
        self._sequence.reserve(BLOCK_SIZE, cache)

    def run(self, position: int, rows: int, features: Rows | None = None) -> None:
        """A prompt samples its last row, and a decode step all."""
        tokens = self._random.choices(range(self._vocabulary), k=rows)
        spans = [self._sequence.span(position, rows)]
        self.backend.forward(Batch(tokens, spans, [], position > 0 and rows > 1, features=features))
        sampled = range(rows) if position else [rows - 1]
        self.backend.sample([SampleRequest(row, 0, 0) for row in sampled])()


def measure_head(options: Options) -> HeadCost:
    """Of the head that `speculative` names. For `auto`, a shape's assistant or the MTP layer."""
    if options.speculative == "auto":
        assistant = Path(options.model, "assistant")
        options = replace(options, speculative=str(assistant) if assistant.is_dir() else "mtp")
    options = replace(options, kv_cache_tokens=_CACHE_TOKENS, max_num_batched_tokens=_PROMPT)
    plan = GeneratorPlan(options, source := find_model(options))
    plan.fit()
    graph, context = plan.graph, min(plan.context, _CACHE_TOKENS)
    model = choose_draft_model(options, Target(source, graph, plan.place, context), Tokenizer(None))
    if not (model and model.head):
        raise SetupError("--workload draft-head needs a draft head; name one with --speculative")
    place = share_memory(options, plan.place, model)
    assert place
    tensors, size = plan.tensors(), graph.vocab_size
    # Real weights are calibrated as a server's are, since the two share them on disk.
    is_random = options.load_format == "dummy"
    calibration = [] if is_random else calibration_tokens(Tokenizer(source), size)
    backend = place.open(tensors, context, size, calibration)
    own = draft_tensors(options, model, graph, tensors)
    head = open_backend(model, backend, place.blocks, own, size, [])
    head_cache = (model.place if model.has_own_cache else place).cache.manager(place.blocks)
    return _measure(
        _Stream(backend, place.cache.manager(place.blocks), size),
        _Stream(head, head_cache, size),
        model,
    )


def _measure(target: _Stream, head: _Stream, model: DraftModel) -> HeadCost:
    assert model.graph.features
    width, size = model.graph.features.width, model.place.factory.weight_bytes
    times = defaultdict[object, list[float]](list)

    def timed(name: object, work: Callable[..., object], *arguments: int) -> None:
        started = time.perf_counter()
        work(*arguments)
        times[name].append(1000 * (time.perf_counter() - started))

    def run_head(position: int, rows: int) -> None:
        states = target.backend.hidden(range(rows))
        head.run(position, rows, np.pad(states, ((0, 0), (0, width - states.shape[1]))))
        head.backend.hidden([rows - 1])

    for _ in range(3):
        timed("prefill", target.run, 0, _PROMPT)
        if model.has_own_cache:
            timed("head prefill", run_head, 0, _PROMPT)
    for _ in range(_ROUNDS):
        for rows in range(1, _MOST_DRAFT_TOKENS + 2):
            timed(rows, target.run, _PROMPT, rows)
            timed("draft token", run_head, _PROMPT, 1)
    medians = {name: statistics.median(own) for name, own in times.items()}
    steps = [medians[rows] for rows in range(1, _MOST_DRAFT_TOKENS + 2)]
    return HeadCost(
        size, steps, medians["draft token"], medians["prefill"], medians.get("head prefill", 0)
    )
