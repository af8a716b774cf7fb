"""Where a model runs, and how its memory is shared out between weights and cache."""

import bisect
import contextlib
import importlib.util
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

from tokenmill import host
from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE, Backend, DeviceFault
from tokenmill.errors import SetupError
from tokenmill.kv_cache.sizes import CacheSizes
from tokenmill.options import CACHE_BITS, WEIGHT_BITS, Options, format_size, parse_size
from tokenmill.weights.tensor import Coding, Tensors

if TYPE_CHECKING:
    from tokenmill.backends.native.packing import PackedWeights

logger = logging.getLogger(__name__)

_LEAST_CACHE_TOKENS = 256
_MOST_BLOCKS = 2**31 // BLOCK_SIZE - 1  # Kernels count a cache's tokens in int32.
_HOST_RESERVE = 128 << 20  # Activations, logits and the server, beside weights and cache.
_GPU_RESERVE = 512 << 20  # Kernels and graphs that are loaded later.


class Opened(NamedTuple):
    backend: Backend
    blocks: int  # In its cache.
    digest: str | None = None  # Of the packed weights, if they are cached on disk.


class Extra(NamedTuple):
    """What a drafter and an image encoder take from the same budget."""

    weight_bytes: int = 0
    cache: CacheSizes = CacheSizes()
    encoder_bytes: int = 0


_ALONE = Extra()
# A drafter's cache: so many blocks of its own, or that of another backend of its kind.
Cache = int | Backend | None


class Place(Protocol):
    """Making one refuses what it can, before the weights download."""

    name: str
    kernels: str  # What about it bears on the bits.
    weight_bytes: int
    cache: CacheSizes
    blocks: int  # At most.
    extra: Extra
    max_rows: int
    hint: str | None  # How it could be faster.

    def open(
        self,
        tensors: Tensors,
        context: int,
        usable_ids: int,
        sample: list[int],
        cache: Cache = None,
    ) -> Opened:
        """`sample` is ordinary text's tokens, for calibration."""

    def on_disk(self, tensors: Tensors, sample: list[int]) -> bool | None:
        """Whether its quantised weights are packed already. None if they are never kept."""


def choose_device(options: Options) -> str:
    """`cpu`, or a GPU that works. `auto` is the CPU while the GPU's backend is unproven."""
    if options.device.startswith("cuda"):
        _check_gpu(options.device)
        return options.device
    if options.device == "auto" and options.backend != "native" and host.has_gpu():
        logger.warning("running on the CPU; to try the GPU, which is untested, pass --device cuda")
    return "cpu"


def choose_place(
    options: Options, graph: Graph, codings: Mapping[str, Coding], extra: Extra = _ALONE
) -> Place:
    device = choose_device(options)
    if device == "cpu" and options.backend != "torch":
        return _Native(options, graph, codings, extra)
    return _Torch(options, graph, device, extra)


def available_memory(options: Options) -> int:
    """For weights and caches, now."""
    if (device := choose_device(options)) == "cpu":
        free = host.free_memory() - _HOST_RESERVE
    else:
        from tokenmill.backends.torch import gpu

        free, total = gpu.memory(device)
        free = min(free - _GPU_RESERVE, int(options.gpu_memory_utilization * total))
    return free if options.memory is None else min(free, parse_size(options.memory))


def _check_gpu(device: str) -> None:
    if not host.has_gpu():
        raise SetupError("no NVIDIA GPU is visible; check `nvidia-smi`, or pass --device cpu")
    require("torch", "triton")
    from tokenmill.backends.torch import gpu

    gpu.check(device)


def require(*packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise SetupError(
                f"{package} is missing; install tokenmill's extra: pip install '.[gpu]'"
            )


class _Native:
    def __init__(
        self, options: Options, graph: Graph, codings: Mapping[str, Coding], extra: Extra
    ) -> None:
        from tokenmill.backends.native import caches, layout, machine

        self.extra = extra
        self._loaded: tuple[PackedWeights, str | None] | None = None
        self._graph, self._threads = graph, options.threads or host.usable_cores()
        self._plan = layout.plan_weights(graph, WEIGHT_BITS[options.quantization], codings)
        self._cache_bits = CACHE_BITS[options.kv_cache_dtype]
        self.kernels = machine.instruction_set()
        self.name = f"{self.kernels} on {self._threads} threads"
        self.weight_bytes = layout.weight_bytes(self._plan)
        # Each expert sees only some of a step's rows, and needs enough to pay for its reading.
        self.max_rows = options.max_num_batched_tokens or (512 if graph.mixtures else 256)
        self.cache = CacheSizes.of(
            graph, *caches.page_bytes(graph, self._cache_bits), self.max_rows
        )
        self.hint: str | None = None
        if options.quantization == "none" and not codings:
            smaller = layout.weight_bytes(layout.plan_weights(graph, 8))
            self.hint = (
                f"--quantization int8 would hold the weights in {format_size(smaller)}, and run "
                f"one stream up to {self.weight_bytes / smaller:.1f} times as fast"
            )
        self.blocks = _host_blocks(options, self)

    def on_disk(self, tensors: Tensors, sample: list[int]) -> bool | None:
        from tokenmill.backends.native.backend import load_weights
        from tokenmill.backends.native.weight_cache import NotCached

        if not any(tensor.file for tensor in tensors.values()):
            return None
        with contextlib.suppress(NotCached):
            self._loaded = load_weights(
                self._graph, self._plan, tensors, sample, self._threads, if_cached=True
            )
        return bool(self._loaded)

    def open(
        self,
        tensors: Tensors,
        context: int,
        usable_ids: int,
        sample: list[int],
        cache: Cache = None,
    ) -> Opened:
        from tokenmill.backends.native.backend import NativeBackend, load_weights

        weights, digest = self._loaded or load_weights(
            self._graph, self._plan, tensors, sample, self._threads
        )
        blocks = cache if isinstance(cache, int) else self.blocks
        backend = NativeBackend(
            self._graph,
            weights,
            blocks=blocks,
            entries=self.cache.entries(blocks),
            max_rows=self.max_rows,
            usable_ids=usable_ids,
            threads=self._threads,
            cache_bits=self._cache_bits,
            caches=cache.caches if isinstance(cache, NativeBackend) else None,
        )
        return Opened(backend, blocks, digest)


class _Torch:
    hint: str | None = None

    def __init__(self, options: Options, graph: Graph, device: str, extra: Extra) -> None:
        if options.kv_cache_dtype != "auto":
            raise SetupError("kv_cache_dtype=int8 runs only on the native backend; leave it out")
        require("torch")
        from tokenmill.backends.torch import caches, gpu, loading

        self._options, self._graph, self._device = options, graph, device
        self.extra = extra
        self._bits = WEIGHT_BITS[options.quantization]
        self.weight_bytes = loading.weight_bytes(graph, self._bits)
        self.max_rows = options.max_num_batched_tokens or (256 if device == "cpu" else 8192)
        self.cache = CacheSizes.of(graph, *caches.page_bytes(graph), self.max_rows)
        if device == "cpu":
            self.name = self.kernels = "torch's reference ops on the CPU"
            self.blocks = _host_blocks(options, self)
        else:
            self.kernels = gpu.check(device)
            self.name = f"{self.kernels} as {device}"
            self._free, self._total = gpu.memory(device)
            self.blocks = self._gpu_blocks(working=0)

    def on_disk(self, tensors: Tensors, sample: list[int]) -> None:
        return None

    def open(
        self,
        tensors: Tensors,
        context: int,
        usable_ids: int,
        sample: list[int],
        cache: Cache = None,
    ) -> Opened:
        import torch

        from tokenmill.backends.torch.backend import TorchBackend

        try:
            backend = TorchBackend(
                self._graph,
                tensors,
                device=self._device,
                bits=self._bits,
                context=context,
                max_rows=self.max_rows,
                usable_ids=usable_ids,
                eager=self._options.enforce_eager,
            )
            if isinstance(cache, int):
                self.blocks = cache
            elif not cache and self._device != "cpu":
                self.blocks = self._gpu_blocks(backend.trial_step() - self.weight_bytes)
            if isinstance(cache, TorchBackend):
                backend.caches = cache.caches
            else:
                backend.allocate(self.blocks, self.cache.entries(self.blocks))
        except torch.OutOfMemoryError as error:
            raise SetupError(
                f"too little memory on {self._device} for the weights and a step of "
                f"{self.max_rows} tokens; free some, or lower --max-num-batched-tokens"
            ) from error
        except DeviceFault as error:
            raise SetupError(f"{self._device} has failed ({error}); check `nvidia-smi`") from error
        return Opened(backend, self.blocks)

    def _gpu_blocks(self, working: int) -> int:
        share = int(self._options.gpu_memory_utilization * self._total)
        usable = max(0, min(self._free - _GPU_RESERVE, share) - working)
        limit = f"{format_size(usable)} of {self._device} can be used"
        remedy = "free some, raise --gpu-memory-utilization, or try --quantization or --device cpu"
        return _blocks(self._options, self, usable, limit, remedy, default=usable)


def _host_blocks(options: Options, place: Place) -> int:
    free = host.free_memory()
    limit, remedy = f"{format_size(free)} is free", "free some, or try --quantization"
    return _blocks(options, place, free - _HOST_RESERVE, limit, remedy, default=free // 4)


def _blocks(
    options: Options, place: Place, budget: int, limit: str, remedy: str, default: int
) -> int:
    """`budget` is for weights and cache. Unless an option says more, the cache takes `default`."""
    weights = place.weight_bytes + place.extra.weight_bytes + place.extra.encoder_bytes

    def cache(blocks: int) -> int:
        return place.cache.bytes(blocks) + place.extra.cache.bytes(blocks)

    if options.memory is not None and (given := parse_size(options.memory)) < budget:
        budget, limit, remedy = given, f"--memory is {format_size(given)}", "raise --memory"
    if place.extra.weight_bytes:
        remedy = f"leave --speculative out, or {remedy}"
    if options.kv_cache_tokens:
        remedy = f"lower --kv-cache-tokens, or {remedy}"

    needed = (options.kv_cache_tokens or _LEAST_CACHE_TOKENS) // BLOCK_SIZE
    if weights + cache(needed) > budget:
        raise SetupError(
            f"too little memory: the weights need {format_size(weights)} and a cache of "
            f"{needed * BLOCK_SIZE:,} tokens {format_size(cache(needed))}, but {limit}; {remedy}"
        )
    if options.kv_cache_tokens:
        return needed
    room = budget - weights if options.memory is not None else min(budget - weights, default)
    return max(needed, bisect.bisect(range(_MOST_BLOCKS + 1), room, key=cache) - 1)
