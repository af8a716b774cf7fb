"""Runs steps with torch. Calls only queue work, so the engine prepares a step while one runs."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import torch

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import (
    BLOCK_SIZE,
    Backend,
    Batch,
    DeviceFault,
    Pages,
    Results,
    Rows,
    SampledToken,
    SampleRequest,
    Span,
)
from tokenmill.backends.nodes import EmbedNode
from tokenmill.backends.passes import passes, sub_batch
from tokenmill.backends.torch import reference
from tokenmill.backends.torch.adapters import Adapters
from tokenmill.backends.torch.caches import TorchCache, block_bytes
from tokenmill.backends.torch.cpu_experts import CpuExperts
from tokenmill.backends.torch.dry_run import dry_run
from tokenmill.backends.torch.eager import eager_mode, is_eager
from tokenmill.backends.torch.graphs import Graphs, empty_cache, step_sizes
from tokenmill.backends.torch.head import OutputHead
from tokenmill.backends.torch.loading import DeviceWeights
from tokenmill.backends.torch.program import Extras, TorchProgram
from tokenmill.backends.torch.sampling import SLICE_REQUESTS, Sampler
from tokenmill.backends.torch.staging import Staging
from tokenmill.backends.torch.step import StepWriter
from tokenmill.backends.torch.weights import empty_rows
from tokenmill.errors import SetupError
from tokenmill.host import ceil_div
from tokenmill.weights.adapter import LoRAAdapter
from tokenmill.weights.draft_heads import TokenIds
from tokenmill.weights.tensor import Tensors

if TYPE_CHECKING:
    from tokenmill.backends.native.experts import NativeExperts

PATIENCE_SECONDS = 100.0  # A GPU that takes longer over a step has hung.
_BLANK_ADAPTER = LoRAAdapter({}, "")  # Its steps take the kernels and graphs of any other.


def kernels_for(device: torch.device) -> tuple[ModuleType, torch.dtype]:
    if device.type == "cpu":
        return reference, torch.bfloat16
    from tokenmill.backends.torch import kernels

    return kernels, torch.bfloat16


def graphs_for(device: torch.device, max_rows: int) -> Graphs | None:
    return Graphs(max_rows) if device.type == "cuda" else None


@functools.cache
def _lock_of(stream: torch.cuda.Stream) -> threading.Lock:
    """Torch hands out 32 streams in turn, so two models may have the same one."""
    return threading.Lock()


class Runtime:
    """What one model runs on: a device, its kernels and their precision, and a GPU's stream."""

    def __init__(self, device: str, bits: int, eager: bool, expects_adapters: bool = False) -> None:
        self.device, self._bits, self.eager = torch.device(device), bits, is_eager() or eager
        self.kernels, self.dtype = kernels_for(self.device)
        self.stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        self.warms_up = bool(self.stream) and not self.eager
        self.expects_adapters = expects_adapters
        self._staging = self.stream and Staging(self.stream)
        self._queueing = _lock_of(self.stream) if self.stream else threading.Lock()

    def load(self, graph: Graph, tensors: Tensors, context: int) -> DeviceWeights:
        return DeviceWeights(graph, tensors, self._bits, context, self.dtype, self.device)

    @contextlib.contextmanager
    def on_stream(self) -> Iterator[None]:
        """Queues work on the stream, one thread at a time: a capture would take in another's."""
        with self._queueing, eager_mode(self.eager), contextlib.ExitStack() as stack:
            if self.stream and self._staging:
                stack.enter_context(_finding_faults(self.stream))
                stack.enter_context(torch.cuda.device(self.stream.device))
                stack.enter_context(torch.cuda.stream(self.stream))
                stack.enter_context(self._staging.in_use())
            yield

    def mark(self) -> torch.cuda.Event | None:
        """Within `on_stream`: the end of the work so far."""
        return self.stream.record_event() if self.stream else None

    def wait_for(self, mark: torch.cuda.Event | None) -> None:
        if self.stream and mark:
            with _finding_faults(self.stream):
                _wait(mark)


class TorchBackend:
    """The `Backend` of the Triton kernels and their reference."""

    runs_ahead = True
    digest: str | None = None
    fault: str | None = None

    def __init__(
        self,
        runtime: Runtime,
        graph: Graph,
        tensors: Tensors,
        context: int,
        max_rows: int,
        usable_ids: int,
        target: "TorchBackend | None" = None,
        ids: TokenIds | None = None,
        cpu_experts: "NativeExperts | None" = None,
    ) -> None:
        """With a `target` it is a draft head, whose logits may be those of only some `ids`."""
        self._vocabulary: int = target._vocabulary if target else graph.vocab_size
        self._runtime, self._graph, self._context = runtime, graph, context
        self._layout, self._max_rows = graph.cache_layout(), max_rows
        nodes = (graph.whole or graph).nodes
        self._embedding_width = next(node.width for node in nodes if isinstance(node, EmbedNode))
        self._device = where = runtime.device
        self._kernels, self._stream = runtime.kernels, runtime.stream
        self._on_stream = runtime.on_stream
        empty_cache()  # A model may just have left.
        self._others = torch.cuda.memory_reserved(where) if self._stream else 0
        with self._starting(), self._on_stream():
            self._graphs = None if runtime.eager else graphs_for(where, max_rows)
            weights = runtime.load(graph.owned, tensors, context)
            if target:
                weights.borrow(graph.borrowed, target._program.weights)
            if cpu_experts:
                layer = CpuExperts(graph.on_cpu, cpu_experts, max_rows, where)
                weights.of |= dict.fromkeys(graph.on_cpu, layer)
            width = graph.features.width if graph.features else 0
            self._features = torch.zeros(max_rows, width, device=where)
            self._taps = {
                n: empty_rows(max_rows, n.width, runtime.dtype, where) for n in graph.taps
            }
            self._body = graph.body
            self._program: TorchProgram = TorchProgram(self._body, weights, self._kernels)
            self._adapters = Adapters(graph, weights, self._kernels, max_rows)
            self._writer = StepWriter.of(
                graph, self._layout.groups, self._vocabulary, context, where
            )
            sizes = max_rows, self._vocabulary, ids
            self._head = OutputHead(graph, weights, self._kernels, self._adapters, *sizes)
            chosen = max((node.experts.chosen for node in graph.routed), default=0)
            size = max_rows, len(graph.routed), chosen
            routes = torch.empty(size, dtype=torch.int32, device=where)
            self._routes = {node: routes[:, i] for i, node in enumerate(graph.routed)}
            self._sampler = Sampler(self._head, self._kernels, usable_ids, routes)
        # The host must know a step's tokens to read a lookup's rows, and works in its experts.
        if graph.lookups or cpu_experts:
            self.runs_ahead = False
        self.block_bytes = block_bytes(self._layout)

    def trial_step(self) -> int:
        """Runs the largest step on one block of each group."""
        self._new_cache([1] * len(self._layout.groups))
        with self._starting():
            empty_cache()
            held = torch.cuda.memory_reserved(self._device)
            self._filler_step(self._max_rows, self._runtime.expects_adapters)()
            working = torch.cuda.memory_reserved(self._device) - held
        return held - self._others + 2 * working  # Graphs keep their working memory apart.

    def allocate(self, counts: list[int]) -> None:
        self._new_cache(counts)
        self._warm_up()

    def share_cache(self, other: Backend) -> None:
        assert isinstance(other, TorchBackend)
        self._use_cache(other.cache)
        self._warm_up()

    def touch_blocks(self, first: int) -> Iterator[None]:
        return iter(())

    def forward(self, batch: Batch) -> None:
        with self._on_stream():
            for group, source, target in batch.copies:
                for blocks in self.cache.by_block(group):
                    blocks[target] = blocks[source]
            count, self._head.adapted = len(batch.tokens), batch.adapted
            each = passes(batch.adapted, count, lambda adapter: adapter.replaced)
            is_whole = not any(adapter for _, adapter in each)
            graphs = self._graphs if is_whole and not batch.embeddings else None
            # Padding also keeps a step with media to the kernels that are compiled.
            rows = self._graphs.padded(count) if self._graphs and is_whole else count
            if batch.adapted:
                self._adapters.assign(batch.adapted, rows)
            if batch.features is not None:
                self._features[:count] = torch.from_numpy(batch.features)
            for some, adapter in each:
                padded = range(rows) if is_whole else some
                self._run(sub_batch(batch, some), padded, adapter, graphs)
            self._sampler.begin_step(count, batch.has_drafts and self._graph.rank.is_last)

    def sample(self, requests: list[SampleRequest]) -> Results:
        with self._on_stream():
            read, done = self._sampler.sample(requests), self._runtime.mark()

        def results() -> list[SampledToken | None]:
            self._runtime.wait_for(done)
            return read()

        return results

    def hidden(self, rows: Sequence[int]) -> Rows:
        with self._on_stream():
            taps = [self._taps[node][list(rows)] for node in self._graph.taps]
            return torch.cat(taps, 1).float().cpu().numpy()

    def logits(self, rows: list[int]) -> Rows:
        with self._on_stream():
            return self._head.logits(rows).cpu().numpy()

    def wait(self) -> None:
        with self._on_stream():
            done = self._runtime.mark()
        if done:
            done.synchronize()

    def read_blocks(self, group: int, blocks: list[int]) -> Pages:
        """On the default stream, so that it does not wait for the step in flight."""
        parts = [one[blocks].view(torch.uint8).flatten(1) for one in self.cache.by_block(group)]
        return torch.cat(parts, 1).cpu().numpy() if parts else np.empty((len(blocks), 0), np.uint8)

    def write_blocks(self, group: int, blocks: list[int], pages: Pages) -> None:
        """In turn with the steps, since one in flight may have a block's last owner in it."""
        start = 0
        for cache in self.cache.by_block(group):
            end = start + cache[0].nbytes
            values = torch.from_numpy(pages[:, start:end]).contiguous()
            values = values.view(cache.dtype).view(len(blocks), *cache.shape[1:])
            start = end
            # These copies take the default stream, and so do not wait for that step.
            index, values = torch.tensor(blocks, device=self._device), values.to(self._device)
            with self._on_stream():
                try:
                    if self._stream:
                        index.record_stream(self._stream)
                        values.record_stream(self._stream)
                    cache.index_copy_(0, index, values)
                finally:
                    del index, values  # To free them records an event on the stream.

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        """Says why a start has failed."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise SetupError(
                f"too little memory on {self._device} for the weights and a step of "
                f"{self._max_rows} tokens; free some, or lower --max-num-batched-tokens"
            ) from error
        except DeviceFault as error:
            raise SetupError(f"{self._device} has failed ({error}); check `nvidia-smi`") from error

    def _new_cache(self, counts: list[int]) -> None:
        with self._starting(), self._on_stream():
            cache = TorchCache(self._layout, counts, self._runtime.dtype, self._device)
        self._use_cache(cache)

    def _use_cache(self, cache: TorchCache) -> None:
        with self._on_stream():
            self.cache: TorchCache = cache
            if self._graphs:
                self._graphs.forget()

    def _warm_up(self) -> None:
        """Compiles and captures what steps will need. No kernel runs, so the cache is untouched.

        Its steps follow from the options alone, so every rank takes the same ones.
        """
        if not self._runtime.warms_up:
            return
        with self._starting(), dry_run():
            for rows in step_sizes(self._max_rows):  # The smaller reuse the memory of the larger.
                self._filler_step(rows, is_adapted=False)
                if self._runtime.expects_adapters:
                    self._filler_step(rows, is_adapted=True)
            if self._graph.rank.is_last:  # The sampler's kernel for other modes of logprobs.
                self.sample([SampleRequest(0, 0, 1, logits=True)])
            self.wait()

    def _filler_step(self, rows: int, is_adapted: bool) -> Results:
        """A step of sequences that are all on block 0 of each group."""
        lengths = [min(self._context, rows - first) for first in range(0, rows, self._context)]
        blocks = [0] * ceil_div(lengths[0], BLOCK_SIZE)
        sliding = [dict(enumerate(blocks)) for _ in self._layout.groups[1:]]
        spans = [Span(0, length, blocks, sliding, source_length=1) for length in lengths]
        adapted = [(range(rows), _BLANK_ADAPTER)] if is_adapted else []
        self.forward(Batch([0] * rows, spans, [], adapted=adapted))
        count = min(rows, SLICE_REQUESTS) if self._graph.rank.is_last else 0
        return self.sample([SampleRequest(at * rows // count, 0, 1) for at in range(count)])

    def _run(
        self, batch: Batch, rows: range, own: LoRAAdapter | None, graphs: Graphs | None
    ) -> None:
        """One pass, on the base's weights or an adapter's `own`. `rows` include any padding."""
        program, place = self._program, slice(rows.start, rows.stop)
        if own:
            program = TorchProgram(self._body, self._adapters.held[own].weights, self._kernels)
        tensors, drawn = program.weights.tensors, self._sampler.drawn
        step = self._writer.write(batch, len(rows), self.cache.counts, drawn, tensors)
        width = self._embedding_width
        extras = Extras(
            embeddings=[(row, torch.tensor(some[:, :width])) for row, some in batch.embeddings],
            media=[(row, torch.tensor(some[:, width:])) for row, some in batch.embeddings],
            adapters=self._adapters if batch.adapted else None,
            rows=place,
            routes=self._routes,
            features=self._features[place],
            taps=self._taps,
        )

        def run() -> None:
            self._head.hidden[place] = program.run(step, self.cache, extras)

        if graphs:
            graphs.run(run, len(rows), step.numbers, bool(batch.adapted))
        else:
            run()


@contextlib.contextmanager
def _finding_faults(stream: torch.cuda.Stream) -> Iterator[None]:
    """After a fault CUDA fails every call, which tells it from an error in one step."""
    try:
        yield
    except RuntimeError:
        try:
            stream.query()
        except RuntimeError as error:
            raise DeviceFault(str(error).partition("\n")[0]) from error
        raise


def _wait(event: torch.cuda.Event) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not event.query():
        if time.monotonic() > deadline:
            raise DeviceFault(f"a step did not end within {PATIENCE_SECONDS:.0f} s")
        time.sleep(1e-5)
