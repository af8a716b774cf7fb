"""Prometheus metrics under vLLM's names, so that its dashboards and routers work."""

import functools
import time
from collections import Counter as Tally
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.engine.interface import Stats
from tokenmill.outputs import RequestOutput


def _buckets(least_power: int, most_power: int) -> list[float]:
    return [float(f"{m}e{p}") for p in range(least_power, most_power + 1) for m in (1, 2, 5)]


def _usage(stats: Stats) -> float:
    return stats.used_blocks / max(stats.blocks, 1)


_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival at the server to the first token.",
    "inter_token_latency_seconds": "Between two tokens of a choice.",
    "request_time_per_output_token_seconds": "A choice's mean time between tokens.",
    "e2e_request_latency_seconds": "From arrival at the server to the end.",
    "request_queue_time_seconds": "From joining the queue to the first step.",
    "request_inference_time_seconds": "From the first step to the end.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the end.",
    "request_prompt_tokens": "Tokens in a prompt.",
    "request_generation_tokens": "Tokens in a choice.",
    "request_max_num_generation_tokens": "Tokens in a request's longest choice.",
}
_GAUGES: dict[str, tuple[str, Callable[[Stats], float]]] = {
    "num_requests_running": ("Sequences that hold blocks.", lambda s: s.running),
    "num_requests_waiting": ("Sequences in the queue.", lambda s: s.waiting),
    "kv_cache_usage_perc": ("The share of blocks in use, from 0 to 1.", _usage),
    "gpu_cache_usage_perc": ("The older name of kv_cache_usage_perc.", _usage),
}
_COUNTERS: dict[str, tuple[str, Callable[[Stats], float]]] = {
    "prompt_tokens": ("Prompt tokens admitted.", lambda s: s.prompt_tokens),
    "generation_tokens": ("Tokens generated.", lambda s: s.generated_tokens),
    "prefix_cache_queries": ("Prompt tokens looked up.", lambda s: s.prompt_tokens),
    "prefix_cache_hits": ("Prompt tokens found cached.", lambda s: s.cached_tokens),
    "external_prefix_cache_hits": ("Tokens loaded from disk.", lambda s: s.disk_tokens),
    "num_preemptions": ("Sequences that lost their blocks.", lambda s: s.preemptions),
    "spec_decode_num_drafts": ("Drafts that a step checked.", lambda s: s.drafts),
    "spec_decode_num_draft_tokens": ("Their tokens.", lambda s: s.drafted_tokens),
    "spec_decode_num_accepted_tokens": ("Those kept.", lambda s: s.accepted_tokens),
}


class ModelMetrics(NamedTuple):
    """One model's histograms, and its counts of finished choices by reason."""

    histograms: dict[str, Histogram]
    ended: dict[str, Counter]


class Metrics(Collector):
    """The server's Prometheus registry. It reads the engines' counts at each scrape."""

    def __init__(self, read: Callable[[], Mapping[str, Stats]]) -> None:
        """`read` gives those of each model that is listed now."""
        self._read, self.of_model = read, functools.cache(self._of_model)
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        self._histograms = {
            name: Histogram(
                f"vllm:{name}",
                meaning,
                ["model_name"],
                buckets=_buckets(-3, 3) if name.endswith("seconds") else _buckets(0, 5),
                registry=registry,
            )
            for name, meaning in _HISTOGRAMS.items()
        }
        self._ended = Counter(
            "vllm:request_success",
            "Choices that have ended.",
            ["model_name", "finished_reason"],
            registry=registry,
        )
        self.requests = Counter(
            "tokenmill:http_requests",
            "Requests that have ended. A stream that fails has its failure's status.",
            ["route", "status"],
            registry=registry,
        )

    def _of_model(self, model: str) -> ModelMetrics:
        return ModelMetrics(
            {name: histogram.labels(model) for name, histogram in self._histograms.items()},
            {why: self._ended.labels(model, why) for why in ("stop", "length", "abort", "error")},
        )

    def render(self) -> bytes:
        for model in self._read():  # One that has had no request shows its zeros.
            self.of_model(model)
        return generate_latest(self.registry)

    def collect(self) -> Iterator[Metric]:
        each = self._read()
        for family, table in (GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS):
            for name, (meaning, value) in table.items():
                metric = family(f"vllm:{name}", meaning, labels=["model_name"])
                for model, stats in each.items():
                    metric.add_metric([model], value(stats))
                yield metric
        labels = ["model_name", "block_size", "num_gpu_blocks"]
        cache = GaugeMetricFamily("vllm:cache_config_info", "The cache's size.", labels=labels)
        for model, stats in each.items():
            cache.add_metric([model, str(BLOCK_SIZE), str(stats.blocks)], 1)
        yield cache
        meaning, labels = "Stages that KV transfers have reached.", ["model_name", "state", "code"]
        transfers = CounterMetricFamily("tokenmill:kv_transfers", meaning, labels=labels)
        for model, stats in each.items():
            for (state, code), count in stats.transfers.items():
                transfers.add_metric([model, state, code], count)
        yield transfers


class RequestObserver:
    """Feeds the histograms from one request's deltas."""

    def __init__(self, metrics: ModelMetrics, choices: int, age: float) -> None:
        """The request spent `age` seconds in the server before the engine's clock started."""
        self._metrics, self._open, self._age = metrics, choices, age
        self._tokens: Tally[int] = Tally()
        self._last_token: dict[int, float] = {}

    def observe(self, delta: RequestOutput) -> None:
        [choice], times = delta.outputs, delta.metrics
        elapsed, first = time.time() - times.arrival_time, times.time_to_first_token or 0.0
        if choice.token_ids:
            if not self._tokens:
                self._observe("time_to_first_token_seconds", self._age + first)
            if (last := self._last_token.get(choice.index)) is not None:
                self._observe("inter_token_latency_seconds", elapsed - last)
            self._last_token[choice.index] = elapsed
            self._tokens[choice.index] += len(choice.token_ids)
        if choice.finish_reason:
            self._open -= 1
            self._metrics.ended[choice.finish_reason].inc()
            self._observe("request_generation_tokens", tokens := self._tokens[choice.index])
            if tokens > 1:
                pace = (elapsed - first) / (tokens - 1)
                self._observe("request_time_per_output_token_seconds", pace)
        if delta.finished and times.queue_wait is not None:
            first = first or elapsed
            self._observe("e2e_request_latency_seconds", self._age + elapsed)
            self._observe("request_queue_time_seconds", times.queue_wait)
            self._observe("request_inference_time_seconds", elapsed - times.queue_wait)
            self._observe("request_prefill_time_seconds", first - times.queue_wait)
            self._observe("request_decode_time_seconds", elapsed - first)
            self._observe("request_prompt_tokens", delta.num_prompt_tokens)
            longest = max(self._tokens.values(), default=0)
            self._observe("request_max_num_generation_tokens", longest)

    def close(self, reason: str) -> None:
        """For the choices that are still open."""
        self._metrics.ended[reason].inc(self._open)

    def _observe(self, name: str, value: float) -> None:
        self._metrics.histograms[name].observe(value)
