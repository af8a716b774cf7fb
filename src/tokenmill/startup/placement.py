"""Shares each device's memory out between weights and KV cache."""

import bisect
import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, cast

from tokenmill import host
from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE, Backend, BackendFactory, Encoder
from tokenmill.errors import SetupError
from tokenmill.kv_cache.sizes import CacheSizes
from tokenmill.options import Options, format_size, parse_size
from tokenmill.startup.devices import backend_factory, choose_device, rank_launcher, sharded_factory
from tokenmill.weights.coding import Coding
from tokenmill.weights.tensor import Tensors

if TYPE_CHECKING:
    from tokenmill.ranks.backend import ShardedBackend
    from tokenmill.ranks.factory import ShardedFactory
    from tokenmill.ranks.launcher import Site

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


class _Device(NamedTuple):
    """A GPU, or a machine's own memory, with the ranks that share it."""

    name: str  # A GPU's, and then where it is if that is another machine.
    free: int
    ranks: list[int]


def available_memory(options: Options) -> int:
    """For the weights and caches of all ranks, now."""
    on_cpu = choose_device(options) == "cpu"
    devices = _devices(options, rank_launcher(options).survey() if options.ranks > 1 else ())
    free = sum(device.free - _HOST_RESERVE * on_cpu for device in devices)
    return free if options.memory is None else min(free, options.ranks * parse_size(options.memory))


def generator_factory(
    options: Options, graph: Graph, codings: Mapping[str, Coding]
) -> BackendFactory:
    return (sharded_factory if options.ranks > 1 else backend_factory)(options, graph, codings)


def _devices(options: Options, sites: Sequence["Site"] = ()) -> list[_Device]:
    """Those of the ranks at these sites, or else the engine's own."""

    def usable(free: int, total: int) -> int:
        return min(free - _GPU_RESERVE, int(options.gpu_memory_utilization * total))

    if not sites and options.device.startswith("cuda"):
        from tokenmill.backends.torch import gpu

        return [_Device(options.device, usable(*gpu.memory(options.device)), [0])]
    if not sites:
        return [_Device("", host.free_memory(), [0])]
    devices: dict[object, _Device] = {}
    for rank, site in enumerate(sites):
        where = f" on {site.address}" if site.machine else ""
        if site.device == "cpu":
            devices.setdefault(site.machine, _Device(where, site.free, [])).ranks.append(rank)
        else:
            devices[rank] = _Device(site.device + where, usable(site.free, site.total), [rank])
    return list(devices.values())


class Placement:
    """A generator's backend and the size of its cache.

    If it does not fit beside a useful cache, what can stay on disk does. If it does not fit beside
    the smallest one either way, it is refused. All ranks get the blocks that the fullest device
    has room for, and the first device has the companions.
    """

    def __init__(
        self,
        options: Options,
        graph: Graph,
        codings: Mapping[str, Coding],
        companions: Companions = _ALONE,
    ) -> None:
        self._options, self.graph, self.codings = options, graph, codings
        self.companions, self.cpu_layers = companions, len(graph.on_cpu)
        self.factory = factory = generator_factory(options, graph, codings)
        self.cache = CacheSizes.of(graph, factory.block_bytes, factory.max_rows)
        self._on_gpu = options.device.startswith("cuda")
        self._can_move_experts = options.ranks == 1 and self.cpu_layers < len(graph.routed)
        sharded = cast("ShardedFactory", factory) if options.ranks > 1 else None
        self._parts = sharded.parts if sharded else [factory]  # Each rank's sizes.
        self._devices = _devices(options, sharded.launcher.survey() if sharded else ())
        self.blocks = self._fit()  # In cache group 0.

    @property
    def disk_bytes(self) -> int:
        """Of the weights, those that are read from disk as they are needed. 0 if all fit."""
        pageable = self.factory.pageable
        if not pageable or pageable.resident is None:
            return 0
        return pageable.tables + pageable.experts - pageable.resident

    def open(
        self,
        tensors: Tensors,
        context: int,
        usable_ids: int,
        calibration: list[int],
        blocks: int | None = None,
    ) -> Backend:
        """On a GPU, `blocks` then shrinks by what a step turns out to need, unless it is given."""
        if self.disk_bytes:
            logger.warning(
                f"{format_size(self.disk_bytes)} of the weights do not fit in memory, and will be "
                "read from disk as they are needed; `tokenmill info` estimates the speed"
            )
        if (moved := self.cpu_layers) and self._options.n_cpu_moe is None:
            logger.warning(
                f"the experts of {moved} layers do not fit on the GPU, and will run on the CPU; "
                f"--n-cpu-moe {moved} keeps this split, and so the same bits, in other runs"
            )
        backend = self.factory.open(tensors, context, usable_ids, calibration)
        if self._options.ranks > 1:  # Only now is it sure where they run.
            sharded = cast("ShardedBackend", backend)
            self._devices = _devices(self._options, sharded.sites)
            self.blocks = self._fit(sharded.trial_steps() if self._on_gpu else ())
        elif self._on_gpu:
            self.blocks = self._fit([backend.trial_step()])
        self.blocks = blocks or self.blocks
        backend.allocate(self.cache.counts(self.blocks))
        return backend

    def _fit(self, trials: Sequence[int] = ()) -> int:
        """`trials` has the memory that each rank needs beside its cache, once that is known."""
        return min(self._fit_on(device, trials) for device in self._devices)

    def _fit_on(self, device: _Device, trials: Sequence[int]) -> int:
        """Unless an option says more, the cache takes a GPU's rest or a quarter of the host's."""
        options, parts = self._options, [self._parts[rank] for rank in device.ranks]
        others = self.companions if 0 in device.ranks else _ALONE
        own_weights = sum(part.weight_bytes for part in parts)
        block_bytes = list(map(sum, zip(*(part.block_bytes for part in parts), strict=True)))
        if self._on_gpu:
            working = trials[device.ranks[0]] - own_weights if trials else 0
            default = budget = max(0, device.free - working)
            limit = f"{format_size(budget)} of {device.name} can be used"
            remedy = "free some, raise --gpu-memory-utilization, or try --device cpu"
        else:
            default, budget = device.free // 4, device.free - _HOST_RESERVE
            limit, remedy = f"{format_size(device.free)} is free{device.name}", "free some"
        each = None if options.memory is None else parse_size(options.memory)
        if each is not None and each * len(parts) < budget:
            budget, remedy = each * len(parts), "raise --memory"
            limit = f"--memory is {format_size(each)}"
            limit += f" for each of {len(parts)} ranks" if len(parts) > 1 else ""
        if self._on_gpu and self._can_move_experts:
            remedy = f"set --n-cpu-moe above {self.cpu_layers}, or {remedy}"
        if others.weight_bytes:
            remedy = f"leave --speculative out, or {remedy}"
        if options.kv_cache_tokens:
            remedy = f"lower --kv-cache-tokens, or {remedy}"

        def own_cache(blocks: int) -> int:
            return sum(map(operator.mul, self.cache.counts(blocks), block_bytes))

        def cache(blocks: int) -> int:
            return own_cache(blocks) + others.cache.bytes(blocks)

        weights = own_weights + others.weight_bytes + others.encoder_bytes
        needed = (options.kv_cache_tokens or _LEAST_CACHE_TOKENS) // BLOCK_SIZE

        def most_blocks(room: int, size: Callable[[int], int] = cache) -> int:
            if options.kv_cache_tokens:
                return needed
            return max(needed, bisect.bisect(range(_MOST_BLOCKS + 1), room, key=size) - 1)

        whole = most_blocks(budget - weights) if weights + cache(needed) <= budget else 0
        if options.memory is None:  # A drafter's cache comes on top, and so costs no context.
            whole = min(whole, most_blocks(default, own_cache))
        useful = options.kv_cache_tokens or options.max_model_len or USEFUL_CACHE_TOKENS
        cramped = not whole or weights + cache(useful // BLOCK_SIZE) > budget
        paged = ""
        if cramped and (pageable := self.factory.pageable):
            beside = weights - own_weights + _PROCESS_BYTES
            least = beside + max(pageable.fixed, pageable.packing)
            room = budget - beside - pageable.fixed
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
