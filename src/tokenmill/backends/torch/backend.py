"""Runs steps with torch. Calls only queue work, so the engine prepares a step while one runs."""

import contextlib
import math
import threading
import time
from array import array
from collections.abc import Iterator, Sequence
from types import ModuleType

import numpy as np
import torch

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import (
    ABSENT_LOGIT,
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
from tokenmill.backends.passes import Adapted, among, part, passes
from tokenmill.backends.torch import reference
from tokenmill.backends.torch.adapters import Adapters
from tokenmill.backends.torch.caches import TorchCache, block_bytes
from tokenmill.backends.torch.eager import eager_mode, is_eager
from tokenmill.backends.torch.graphs import Graphs
from tokenmill.backends.torch.loading import DeviceWeights
from tokenmill.backends.torch.program import Extras, TorchProgram
from tokenmill.backends.torch.step import StepWriter, pinned, upload
from tokenmill.backends.torch.weights import empty_rows
from tokenmill.errors import SetupError
from tokenmill.host import ceil_div
from tokenmill.weights.adapter import LoRAAdapter
from tokenmill.weights.draft_heads import TokenIds
from tokenmill.weights.tensor import Tensors

# Logits are made for this many rows at a time, which bounds their memory when scoring a prompt.
_SLICE_REQUESTS = 256
PATIENCE_SECONDS = 100.0  # A GPU that takes longer over a step has hung.


def kernels_for(device: torch.device) -> tuple[ModuleType, torch.dtype]:
    if device.type == "cpu":
        return reference, torch.bfloat16
    from tokenmill.backends.torch import kernels

    return kernels, torch.bfloat16


def graphs_for(device: torch.device, max_rows: int) -> Graphs | None:
    return Graphs(max_rows) if device.type == "cuda" else None


class Runtime:
    """What one model runs on: a device, its kernels and their precision, and a GPU's stream."""

    def __init__(self, device: str, bits: int, eager: bool) -> None:
        self.device, self._bits, self.eager = torch.device(device), bits, is_eager() or eager
        self.kernels, self.dtype = kernels_for(self.device)
        self.stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

    def load(self, graph: Graph, tensors: Tensors, context: int) -> DeviceWeights:
        return DeviceWeights(graph, tensors, self._bits, context, self.dtype, self.device)

    @contextlib.contextmanager
    def on_stream(self) -> Iterator[None]:
        """Queues work on the stream, and raises `DeviceFault` if it finds the device broken.

        After a fault CUDA fails every call, which tells it from an error in one step.
        """
        stream, eager = self.stream, eager_mode(self.eager)
        if stream is None:
            with eager:
                yield
            return
        try:
            with eager, torch.cuda.device(stream.device), torch.cuda.stream(stream):
                yield
        except RuntimeError:
            try:
                stream.query()
            except RuntimeError as error:
                raise DeviceFault(str(error).partition("\n")[0]) from error
            raise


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
    ) -> None:
        """With a `target` it is a draft head, whose logits may be those of only some `ids`."""
        self._vocabulary: int = target._vocabulary if target else graph.vocab_size
        self._graph, self._context, self._usable = graph, context, usable_ids
        self._layout, self._max_rows = graph.cache_layout(), max_rows
        self._embedding_width = next(n.width for n in graph.nodes if isinstance(n, EmbedNode))
        self._device = where = runtime.device
        self._kernels, self._stream = runtime.kernels, runtime.stream
        self._on_stream = runtime.on_stream
        self._graphs = None if runtime.eager else graphs_for(where, max_rows)
        torch.cuda.empty_cache()  # A model may just have left.
        self._others = torch.cuda.memory_reserved(where) if self._stream else 0
        with self._starting(), self._on_stream():
            weights = runtime.load(graph.owned, tensors, context)
            if target:
                weights.borrow(graph.borrowed, target._program.weights)
            self._ids = None if ids is None else torch.tensor(ids, device=where)
            width = graph.features.width if graph.features else 0
            self._features = torch.zeros(max_rows, width, device=where)
            self._taps = {
                n: empty_rows(max_rows, n.width, runtime.dtype, where) for n in graph.taps
            }
            self._body, head = graph.only(graph.nodes[:-1]), graph.nodes[-1]
            self._program: TorchProgram = TorchProgram(self._body, weights, self._kernels)
            self._head = weights.of[head]
            self._adapters = Adapters(graph, weights, self._kernels, max_rows)
            self._writer = StepWriter.of(
                graph, self._layout.groups, self._vocabulary, context, where
            )
            self._hidden = empty_rows(max_rows, head.inputs[0].width, runtime.dtype, where)
            chosen = max((node.experts.chosen for node in graph.routed), default=0)
            size = max_rows, len(graph.routed), chosen
            self._routes = torch.empty(size, dtype=torch.int32, device=where)
            self._routes_of = {node: self._routes[:, i] for i, node in enumerate(graph.routed)}
            self._drawn = torch.empty(0, device=where)
        if graph.lookups:  # The host reads their rows, so it must know the step's tokens.
            self.runs_ahead = False
        self._all_logits: torch.Tensor | None = None
        self._adapted: Adapted = []  # In the last step.
        self.block_bytes = block_bytes(self._layout)
        self._queueing = threading.Lock()  # A graph's capture would take in another thread's work.

    def trial_step(self) -> int:
        """Runs the largest step on one block of each group."""
        rows, context = self._max_rows, self._context
        lengths = [min(context, rows - first) for first in range(0, rows, context)]
        blocks = [0] * ceil_div(lengths[0], BLOCK_SIZE)
        sliding = [dict(enumerate(blocks)) for _ in self._layout.groups[1:]]
        self.allocate([1] * len(self._layout.groups))
        with self._starting():
            torch.cuda.empty_cache()
            held = torch.cuda.memory_reserved(self._device)
            spans = [Span(0, n, blocks, sliding, source_length=1) for n in lengths]
            self.forward(Batch([0] * rows, spans, []))
            sampled = (index * rows // _SLICE_REQUESTS for index in range(_SLICE_REQUESTS))
            self.sample([SampleRequest(row, 0, 1) for row in sampled])()
            working = torch.cuda.memory_reserved(self._device) - held
        return held - self._others + 2 * working  # Graphs keep their working memory apart.

    def allocate(self, counts: list[int]) -> None:
        with self._starting(), self._on_stream():
            self.cache = TorchCache(self._layout, counts, self._hidden.dtype, self._device)
            if self._graphs:
                self._graphs.forget()

    def share_cache(self, other: Backend) -> None:
        assert isinstance(other, TorchBackend)
        self.cache = other.cache

    def touch_blocks(self, first: int) -> Iterator[None]:
        return iter(())

    def forward(self, batch: Batch) -> None:
        with self._queueing, self._on_stream():
            for group, source, target in batch.copies:
                for blocks in self.cache.by_block(group):
                    blocks[target] = blocks[source]
            count, self._adapted = len(batch.tokens), batch.adapted
            each = passes(batch.adapted, count, lambda adapter: adapter.replaced)
            plain = not batch.embeddings and not any(adapter for _, adapter in each)
            graphs = self._graphs if plain else None
            rows = graphs.padded(count) if graphs else count
            if batch.adapted and self._adapters.assign(batch.adapted, rows) and self._graphs:
                self._graphs.forget()
            if batch.features is not None:
                self._features[:count] = torch.from_numpy(batch.features)
            for some, adapter in each:
                self._run(part(batch, some), range(rows) if graphs else some, adapter, graphs)
            whole = batch.has_drafts and count <= _SLICE_REQUESTS
            self._all_logits = self._logits(list(range(count))) if whole else None

    def sample(self, requests: list[SampleRequest]) -> Results:
        starts = range(0, len(requests), _SLICE_REQUESTS)
        slices = [requests[at : at + _SLICE_REQUESTS] for at in starts]
        with self._on_stream():
            most = min(max((request.top for request in requests), default=0), self._usable)
            parts = [self._sample(some, most) for some in slices] or [self._drawn.new_empty(0, 4)]
            table = parts[0] if len(parts) == 1 else torch.cat(parts)
            self._drawn, arriving = table[:, 0], [table.to("cpu", non_blocking=True)]
            if rows := array("i", [request.row for request in requests if request.routes]):
                routes = self._routes[upload(rows, self._device)]
                arriving.append(routes.to("cpu", non_blocking=True))
            if self._stream:
                pinned.extend(arriving)
            done = self._stream and self._stream.record_event()

        def results() -> list[SampledToken | None]:
            if done:
                pinned.extend(arriving)  # Again: the step before has cleared the list since.
                with self._on_stream():
                    _wait(done)
                pinned.clear()
            listed = iter(arriving[1].tolist() if rows else ())
            routes = [next(listed) if request.routes else None for request in requests]
            return list(map(_sampled, requests, arriving[0].tolist(), routes))

        return results

    def hidden(self, rows: Sequence[int]) -> Rows:
        with self._on_stream():
            taps = [self._taps[node][list(rows)] for node in self._graph.taps]
            return torch.cat(taps, 1).float().cpu().numpy()

    def logits(self, rows: list[int]) -> Rows:
        with self._on_stream():
            return self._logits(rows).cpu().numpy()

    def wait(self) -> None:
        if self._stream:
            with self._queueing:
                done = self._stream.record_event()
            done.synchronize()

    def read_blocks(self, group: int, blocks: list[int]) -> Pages:
        """On the default stream, so that it does not wait for the step in flight."""
        parts = [one[blocks].view(torch.uint8).flatten(1) for one in self.cache.by_block(group)]
        return torch.cat(parts, 1).cpu().numpy() if parts else np.empty((len(blocks), 0), np.uint8)

    def write_blocks(self, group: int, blocks: list[int], pages: Pages) -> None:
        """In turn with the steps, since one in flight may have a block's last owner in it."""
        index, start = torch.tensor(blocks, device=self._device), 0
        for cache in self.cache.by_block(group):
            end = start + cache[0].nbytes
            values, start = torch.from_numpy(pages[:, start:end]), end
            values = values.contiguous().view(cache.dtype).view(len(blocks), *cache.shape[1:])
            values = values.to(self._device)
            with self._queueing, self._on_stream():
                cache.index_copy_(0, index, values)
            if self._stream:
                values.record_stream(self._stream)
                index.record_stream(self._stream)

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

    def _run(
        self, batch: Batch, rows: range, own: LoRAAdapter | None, graphs: Graphs | None
    ) -> None:
        """One pass, on the base's weights or an adapter's `own`. `rows` include any padding."""
        program, place = self._program, slice(rows.start, rows.stop)
        if own:
            program = TorchProgram(self._body, self._adapters.held[own].weights, self._kernels)
        tensors = program.weights.tensors
        step = self._writer.write(batch, len(rows), self.cache.counts, self._drawn, tensors)
        width = self._embedding_width
        extras = Extras(
            embeddings=[(row, torch.tensor(some[:, :width])) for row, some in batch.embeddings],
            media=[(row, torch.tensor(some[:, width:])) for row, some in batch.embeddings],
            adapters=self._adapters if batch.adapted else None,
            rows=place,
            routes=self._routes_of,
            features=self._features[place],
            taps=self._taps,
        )

        def run() -> None:
            self._hidden[place] = program.run(step, self.cache, extras)

        if graphs:
            graphs.run(run, len(rows), step.numbers, bool(batch.adapted))
        else:
            run()

    def _logits(self, rows: list[int]) -> torch.Tensor:
        hidden = self._hidden[rows[0] : rows[-1] + 1]
        if len(hidden) > len(rows):
            chosen = self._hidden[upload(array("i", rows), self._device)]
            hidden = empty_rows(len(rows), chosen.shape[1], chosen.dtype, self._device)
            hidden.copy_(chosen)
        adapted, node, change = among(self._adapted, rows), self._graph.nodes[-1], None
        if adapted and self._adapters.changes(node):
            slots = self._adapters.slots[upload(array("i", rows), self._device)]
            change = self._adapters.change(node, hidden, slots)
        parts: list[torch.Tensor] = []
        for some, adapter in passes(adapted, len(rows), lambda one: one.head):
            head = self._adapters.held[adapter].head if adapter else self._head
            place = slice(some.start, some.stop)
            own = None if change is None else change[place]
            parts.append(self._kernels.matmul(hidden[place], head, torch.float32, own))
        logits = parts[0] if len(parts) == 1 else torch.cat(parts)
        if self._ids is None:
            return logits
        absent = logits.new_full((len(rows), self._vocabulary), ABSENT_LOGIT)
        return absent.index_copy_(1, self._ids, logits)

    def _sample(self, requests: list[SampleRequest], top: int) -> torch.Tensor:
        """The kernel's four columns, then the likeliest ids, each with its log-probability."""
        logits, places = self._all_logits, [request.row for request in requests]
        if logits is None:
            place = {row: index for index, row in enumerate(dict.fromkeys(places))}
            logits, places = self._logits(list(place)), [place[row] for row in places]
        table: torch.Tensor = self._kernels.sample(logits, self._usable, places, requests)
        if not top:
            return table
        ids = _likeliest(logits[:, : self._usable], top)
        index = upload(array("i", places), self._device)
        logprobs = logits.gather(1, ids)[index] - table[:, 3:]
        return torch.cat([table, torch.stack([ids[index], logprobs], 2).flatten(1)], 1)


def _wait(event: torch.cuda.Event) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not event.query():
        if time.monotonic() > deadline:
            raise DeviceFault(f"a step did not end within {PATIENCE_SECONDS:.0f} s")
        time.sleep(1e-5)


def _likeliest(logits: torch.Tensor, count: int) -> torch.Tensor:
    """Ids, from the largest logit down. The lower id wins a tie, which `topk` alone leaves open."""
    bits = logits.view(torch.int32)
    order = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long() << 32
    return (order - torch.arange(logits.shape[1], device=logits.device)).topk(count).indices


def _sampled(
    request: SampleRequest, numbers: list[float], routes: list[list[int]] | None
) -> SampledToken | None:
    token, logprob, rank = numbers[:3]
    if not math.isfinite(logprob):
        return None
    top = [(int(numbers[at]), numbers[at + 1]) for at in range(4, len(numbers), 2)[: request.top]]
    return SampledToken(int(token), logprob, int(rank), top, routes)
