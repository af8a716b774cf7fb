"""Opens models on the native backend."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping

from xxhash import xxh3_128

from tokenmill import host
from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import Backend, BackendFactory, Encoder
from tokenmill.backends.native import numa, paging
from tokenmill.backends.native._kernels import (
    ARITHMETIC_VERSION,
    MAX_HEAD_DIM,
    MAX_QUERY_FLOATS,
    MAX_QUERY_ROWS,
)
from tokenmill.backends.native.backend import NativeBackend
from tokenmill.backends.native.caches import block_bytes
from tokenmill.backends.native.encoder import NativeEncoder
from tokenmill.backends.native.experts import NativeExperts
from tokenmill.backends.native.layout import layouts, plan_weights, weight_bytes
from tokenmill.backends.native.machine import EarlyZeros, Words, instruction_set, open_machine
from tokenmill.backends.native.packing import PackedWeights
from tokenmill.backends.native.quantising import quantise
from tokenmill.backends.native.weight_cache import NotCached, cached
from tokenmill.errors import SetupError
from tokenmill.options import WEIGHT_BITS, Options, format_size
from tokenmill.weights.coding import BF16, Coding
from tokenmill.weights.draft_heads import TokenIds
from tokenmill.weights.quantised.tensor import QuantisedTensor
from tokenmill.weights.rows import whole_of
from tokenmill.weights.tensor import Tensors, all_floats, files_of

logger = logging.getLogger(__name__)


class NativeFactory(BackendFactory):
    """The `BackendFactory` of the C++ kernels. Tensors with `codings` keep their integers."""

    def __init__(self, options: Options, graph: Graph, codings: Mapping[str, Coding]) -> None:
        graph.check_heads(
            MAX_HEAD_DIM, lambda op: min(MAX_QUERY_ROWS, MAX_QUERY_FLOATS // op.head_dim)
        )
        if options.kv_cache_dtype == "int8" and graph.entry_readers:
            raise SetupError(
                "latent and sparse attention keep their cache in 16 bits; "
                "leave --kv-cache-dtype out"
            )
        self._graph, self._threads = graph, options.threads or host.usable_cores()
        self._plan = plan_weights(graph.owned, WEIGHT_BITS[options.quantization], codings)
        # A rank takes its settings from the whole model, so that all ranks have the same.
        self._whole = NativeFactory(options, graph.whole, codings) if graph.whole else None
        used = (layout.coding for layout in layouts((self._whole or self)._plan))
        self._narrowest = min(used, key=lambda coding: coding.bits, default=BF16)
        self._dtype = options.dtype
        self.cache_bits = options.cache_bits(self._narrowest.bits)
        self._loaded: tuple[PackedWeights, str | None] | None = None
        self._early: EarlyZeros | None = None
        self.kernels = f"cpu{ARITHMETIC_VERSION}"
        self.name = f"{instruction_set()} on {self._threads} threads"
        self.weight_bytes = weight_bytes(self._plan)
        self.block_bytes = block_bytes(graph.cache_layout(), self.cache_bits)
        # Each expert sees only some of a step's rows, and needs enough to pay for its reading.
        has_experts = bool((graph.whole or graph).mixtures)
        self.max_rows = options.max_num_batched_tokens or (512 if has_experts else 256)
        self.max_rows += graph.longest_run
        # Random weights have no file to stay in.
        is_random = options.load_format == "dummy"
        self.pageable = None if is_random else paging.pageable(graph, self._plan, self.max_rows)

    @property
    def _resident(self) -> int | None:
        """The bytes of experts in memory, if the weights are paged."""
        return self.pageable.resident if self.pageable else None

    def hint(self) -> str | None:
        if self._narrowest.bits < 16:
            return None
        smaller = weight_bytes(plan_weights(self._graph, 8))
        return (
            f"--quantization int8 would hold the weights in {format_size(smaller)}, and run "
            f"one stream up to {self.weight_bytes / smaller:.1f} times as fast"
        )

    @contextlib.contextmanager
    def expecting(self) -> Iterator[None]:
        # Drafters are placed meanwhile, so it must take too little to change what fits.
        is_small = 8 * self.weight_bytes < host.free_memory()
        if is_small and self._narrowest.bits == 16 and self._resident is None:
            self._early = self._early or EarlyZeros(self.weight_bytes)
        try:
            yield
        finally:
            if self._early:
                self._early.take()
            self._early = None

    def is_packed(self, tensors: Tensors, calibration: list[int]) -> bool | None:
        if not any(tensor.files for tensor in tensors.values()):
            return None
        with contextlib.suppress(NotCached):
            self._loaded = self._load(tensors, calibration, may_build=False)
        return bool(self._loaded)

    def open(
        self, tensors: Tensors, context: int, usable_ids: int, calibration: list[int]
    ) -> NativeBackend:
        machine = open_machine(self._threads)
        weights, digest = self._loaded or self._load(tensors, calibration, may_build=True)
        self._loaded = None  # The next `open` may have other tensors.
        if self._resident is None:
            paging.fault_in(weights.words)
        else:
            weights.pager = paging.open_pager(self._graph, weights, self._resident)
        if nodes := numa.thread_nodes(self._threads):
            try:
                for matrix in weights.panels.values():
                    numa.place(matrix, machine.task_panels, nodes)
            except RuntimeError as error:
                logger.warning(f"the weights cannot move to their threads' NUMA nodes: {error}")
        sizes = self.max_rows, usable_ids, self.cache_bits
        return NativeBackend(self._graph, weights, digest, machine, *sizes)

    def open_head(
        self, tensors: Tensors, context: int, usable_ids: int, target: Backend, ids: TokenIds | None
    ) -> Backend:
        head = self.open(tensors, context, usable_ids, [])  # Text alone cannot calibrate it.
        head.draft_for(target, ids)
        return head

    def open_encoder(
        self, tensors: Tensors, context: int, blocks: int, decoder: Backend | None = None
    ) -> Encoder:
        weights = self._build(tensors, [])
        shared = decoder.cache if isinstance(decoder, NativeBackend) else None
        return NativeEncoder(self._graph, weights, open_machine(self._threads), blocks, shared)

    def open_experts(self, tensors: Tensors) -> NativeExperts:
        """For a graph of mixtures alone, which text cannot calibrate."""
        own = {name: tensors[name] for name in self._graph.tensor_shapes()}
        weights, _ = self._load(own, [], may_build=True)
        paging.fault_in(weights.words)
        machine = open_machine(self._threads)
        return NativeExperts(self._graph.mixtures, weights, machine, self.max_rows)

    def _build(
        self, tensors: Tensors, calibration: list[int], words: Words | None = None
    ) -> PackedWeights:
        weights = PackedWeights(self._plan, tensors, words, self._dtype)
        machine = open_machine(self._threads)
        if self._whole and any(layout.calibrated for layout in layouts(self._whole._plan)):
            # Calibration runs the whole model. One rank of a machine does that for all of them.
            originals = {name: whole_of(tensor) for name, tensor in tensors.items()}
            whole, _ = self._whole._load(originals, calibration, may_build=True)
            weights.copy_part(whole, self._graph.rows)
        elif self._narrowest.rotated:
            quantise(self._graph, weights, machine, calibration)
        else:
            weights.pack(machine)
        return weights

    def _load(
        self, tensors: Tensors, calibration: list[int], may_build: bool
    ) -> tuple[PackedWeights, str | None]:
        """Weights from files go through the disk cache if they are quantised or paged.

        Only quantised ones have a digest, so that paging does not change the fingerprint.
        """
        files = [*files_of(tensors.values())]
        is_paged, is_plain = self._resident is not None, self._narrowest.bits == 16
        if not is_paged and (is_plain or not files):
            words = self._early.take() if self._early else None
            return self._build(tensors, calibration, words), None
        # Calibration runs the model, so all of its settings count.
        used = layouts(self._plan)
        stored = map(whole_of, tensors.values())
        schemes = {one.scheme for one in stored if isinstance(one, QuantisedTensor)}
        recipe = repr(
            (used, self._dtype, self._graph.nodes, calibration, sorted(map(repr, schemes)))
        )
        build = functools.partial(self._build, tensors, calibration) if may_build else None
        variant = self._variant()
        words, digest = cached(files, variant, recipe, self.weight_bytes, build, is_paged)
        weights = PackedWeights(self._plan, tensors, words, self._dtype)
        if is_plain:
            return weights, None
        whole = xxh3_128(digest + recipe.encode())
        packed = {f"{matrix.name}.weight" for layout in used for matrix in layout.matrices}
        # Tables on disk are too large to read here. The fingerprint has their files' hashes.
        for name in self._graph.owned.in_memory.tensor_shapes():
            if name not in packed:
                whole.update(all_floats(tensors[name]).data)
        return weights, whole.hexdigest()

    def _variant(self) -> str:
        """Names its file in the disk cache, among those that are packed from the same sources."""
        name = f"int{self._narrowest.bits}-{self.kernels}" if self._narrowest.rotated else "stored"
        if self._graph.features:  # A head may share its target's files.
            name += "-head"
        if not self._graph.products:
            name += "-experts"
        if self._whole:
            name += "-shard{}of{}-stage{}of{}".format(*self._graph.rank)
        return name
