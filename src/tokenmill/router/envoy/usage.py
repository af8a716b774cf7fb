"""Reads the usage in replies as they pass, and counts it for each worker."""

import collections
import weakref
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector
from starlette.datastructures import Headers

from tokenmill.errors import RequestError
from tokenmill.router.envoy.grpc_wire import Deframer
from tokenmill.router.envoy.vllm_grpc import Method, Usage
from tokenmill.router.parsers import ReplyReader
from tokenmill.router.worker import Worker

_COUNTERS = {
    "in": ("worker_prompt_tokens", "Tokens of prompts, as replies state them."),
    "cached": ("worker_cached_tokens", "Those that came from the worker's cache."),
    "out": ("worker_generation_tokens", "Tokens that were generated."),
}


class JsonReply(ReplyReader):
    """Reads a stream of events, or one document unless that is over `most_bytes`."""

    def __init__(self, headers: Headers, most_bytes: int) -> None:
        super().__init__()
        self._is_stream = headers.get("content-type", "").startswith("text/event-stream")
        self._most_bytes, self._document = most_bytes, bytearray()

    def feed(self, chunk: bytes, ended: bool) -> None:
        if self._is_stream:
            self.read_events(chunk)
        elif len(self._document) <= self._most_bytes:
            self._document += chunk
            if ended:
                self.read(bytes(self._document))


class GrpcReply:
    """Counts a gRPC reply's tokens. A message that cannot be read only ends the count."""

    def __init__(self, method: Method, headers: Headers, most_bytes: int) -> None:
        self._method, self._usage = method, Usage()
        self._deframer: Deframer | None = Deframer(headers, most_bytes)

    def feed(self, chunk: bytes, ended: bool) -> None:
        try:
            for message in self._deframer.feed(chunk) if self._deframer else ():
                self._method.read_response(message, self._usage)
        except RequestError:
            self._deframer = None

    def tokens(self) -> dict[str, int]:
        return self._usage.tokens()


class UsageMetrics(Collector):
    """Counters of tokens, for the workers that are in the fleet now."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = workers
        self._totals = weakref.WeakKeyDictionary[Worker, collections.Counter[str]]()

    def add(self, worker: Worker, tokens: Mapping[str, int]) -> None:
        self._totals.setdefault(worker, collections.Counter()).update(tokens)

    def collect(self) -> Iterator[CounterMetricFamily]:
        for kind, (name, meaning) in _COUNTERS.items():
            family = CounterMetricFamily(f"tokenmill:{name}", meaning, labels=["worker"])
            for worker in list(self._workers):
                family.add_metric(
                    [worker.url], self._totals.get(worker, collections.Counter())[kind]
                )
            yield family
