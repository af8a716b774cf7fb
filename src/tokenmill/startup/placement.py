"""Shares a device's memory out between weights and KV cache."""

import bisect
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from tokenmill import host
from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE, Backend, Encoder
from tokenmill.errors import SetupError
from tokenmill.kv_cache.sizes import CacheSizes
from tokenmill.options import Options, format_size, parse_size
from tokenmill.startup.devices import backend_factory, choose_device
from tokenmill.weights.coding import Coding
from tokenmill.weights.tensor import Tensors

logger = logging.getLogger(__name__)

USEFUL_CACHE_TOKENS = 8192
_LEAST_CACHE_TOKENS = 256
_MOST_BLOCKS = 2**31 // BLOCK_SIZE - 1  # Kernels count a cache's tokens in int32.
_HOST_RESERVE = 128 << 20  # Activations, logits and the server, beside weights and cache.
_GPU_RESERVE = 512 << 20  # Kernels and graphs that are loaded later.
_PROCESS_BYTES = 512 << 20  # With weights on disk the budget covers Python and the tokenizer too.
# The cache then takes one part in so many of the room, and experts the rest.
_PAGED_CACHE_SHARE = 8


class Companions(NamedTuple):
    """What a drafter and the encoders of media take from the same budget."""

    weight_bytes: int = 0
    cache: CacheSizes = CacheSizes()
    encoder_bytes: int = 0


_ALONE = Companions()


def available_memory(options: Options) -> int:
    """For weights and caches, now."""
    device = choose_device(options)
    free = host.free_memory() - _HOST_RESERVE if device == "cpu" else _gpu_memory(options)
    return free if options.memory is None else min(free, parse_size(options.memory))


def _gpu_memory(options: Options) -> int:
    from tokenmill.backends.torch import gpu

    free, total = gpu.memory(options.device)
    return min(free - _GPU_RESERVE, int(options.gpu_memory_utilization * total))


class Placement:
    """A generator's backend and the size of its cache.

    If it does not fit beside a useful cache, what can stay on disk does. If it does not fit beside
    the smallest one either way, it is refused.
    """

    def __init__(
        self,
        options: Options,
        graph: Graph,
        codings: Mapping[str, Coding],
        companions: Companions = _ALONE,
    ) -> None:
        self._options, self.companions = options, companions
        self.factory = factory = backend_factory(options, graph, codings)
        self.cache = CacheSizes.of(graph, factory.block_bytes, factory.max_rows)
        self._on_gpu = options.device.startswith("cuda")
        self._free = _gpu_memory(options) if self._on_gpu else host.free_memory()
        self.blocks = self._fit(working=0)  # In cache group 0.

    @property
    def disk_bytes(self) -> int:
        """Of the weights, those that are read from disk as they are needed. 0 if all fit."""
        pageable = self.factory.pageable
        if not pageable or pageable.resident is None:
            return 0
        return pageable.tables + pageable.experts - pageable.resident

    def open(
        self, tensors: Tensors, context: int, usable_ids: int, calibration: list[int]
    ) -> Backend:
        """On a GPU, `blocks` then shrinks by what a step turns out to need."""
        if self.disk_bytes:
            logger.warning(
                f"{format_size(self.disk_bytes)} of the weights do not fit in memory, and will be "
                "read from disk as they are needed; `tokenmill info` estimates the speed"
            )
        backend = self.factory.open(tensors, context, usable_ids, calibration)
        if self._on_gpu:
            self.blocks = self._fit(backend.trial_step() - self.factory.weight_bytes)
        backend.allocate(self.cache.counts(self.blocks))
        return backend

    def _fit(self, working: int) -> int:
        """Unless an option says more, the cache takes a GPU's rest or a quarter of the host's."""
        options, others = self._options, self.companions
        if self._on_gpu:
            default = budget = max(0, self._free - working)
            limit = f"{format_size(budget)} of {options.device} can be used"
            remedy = "free some, raise --gpu-memory-utilization, or try --device cpu"
        else:
            default, budget = self._free // 4, self._free - _HOST_RESERVE
            limit, remedy = f"{format_size(self._free)} is free", "free some"
        if options.memory is not None and (given := parse_size(options.memory)) < budget:
            budget, limit, remedy = given, f"--memory is {format_size(given)}", "raise --memory"
        if others.weight_bytes:
            remedy = f"leave --speculative out, or {remedy}"
        if options.kv_cache_tokens:
            remedy = f"lower --kv-cache-tokens, or {remedy}"

        def cache(blocks: int) -> int:
            return self.cache.bytes(blocks) + others.cache.bytes(blocks)

        weights = self.factory.weight_bytes + others.weight_bytes + others.encoder_bytes
        needed = (options.kv_cache_tokens or _LEAST_CACHE_TOKENS) // BLOCK_SIZE

        def most_blocks(room: int, size: Callable[[int], int] = cache) -> int:
            if options.kv_cache_tokens:
                return needed
            return max(needed, bisect.bisect(range(_MOST_BLOCKS + 1), room, key=size) - 1)

        whole = most_blocks(budget - weights) if weights + cache(needed) <= budget else 0
        if options.memory is None:  # A drafter's cache comes on top, and so costs no context.
            whole = min(whole, most_blocks(default, self.cache.bytes))
        useful = options.kv_cache_tokens or options.max_model_len or USEFUL_CACHE_TOKENS
        cramped = not whole or weights + cache(useful // BLOCK_SIZE) > budget
        paged = ""
        if cramped and (pageable := self.factory.pageable):
            beside = weights - self.factory.weight_bytes + _PROCESS_BYTES
            least, room = (
                beside + max(pageable.fixed, pageable.packing),
                budget - beside - pageable.fixed,
            )
            blocks = most_blocks(max(room // _PAGED_CACHE_SHARE, room - pageable.experts))
            if least + cache(needed) <= budget and blocks > whole:
                pageable.resident = min(room - cache(blocks), pageable.experts)
                return blocks
            if least < weights:
                paged = f" ({format_size(least)} with some left on disk)"
        if whole:
            return whole
        raise SetupError(
            f"too little memory: the weights need {format_size(weights)}{paged} and a cache of "
            f"{needed * BLOCK_SIZE:,} tokens {format_size(cache(needed))}, but {limit}; {remedy}"
        )


def without_int4(options: Options) -> Options:
    return replace(options, quantization="none" if options.quantization == "none" else "int8")


def activation_bytes(graph: Graph, rows: int) -> int:
    """Of a step: one float buffer of each width, and two of the widest."""
    widths = {node.width for node in graph.nodes}
    return 4 * rows * (sum(widths) + 2 * max(widths))


class EncoderPlacement:
    """An encoder's backend, for steps of up to `rows` and sequences of up to `context`."""

    def __init__(
        self,
        options: Options,
        graph: Graph,
        rows: int,
        context: int,
        codings: Mapping[str, Coding] | None = None,
    ) -> None:
        self.graph, self.rows, self._context = graph, rows, context
        self.blocks = host.ceil_div(rows, BLOCK_SIZE)
        options = replace(without_int4(options), kv_cache_dtype="bfloat16")  # It lasts only a step.
        self.factory = backend_factory(options, graph, codings or {})
        self.bytes = self.factory.weight_bytes + activation_bytes(graph, rows)

    def open(self, tensors: Tensors) -> Encoder:
        return self.factory.open_encoder(tensors, self._context, self.blocks)
