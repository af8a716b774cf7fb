"""Opens models on the torch backend."""

from collections.abc import Mapping

from tokenmill.backends.entries import EntryAttention
from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import Backend, BackendFactory, Encoder
from tokenmill.backends.torch import caches, gpu, layout
from tokenmill.backends.torch.backend import Runtime, TorchBackend
from tokenmill.backends.torch.encoder import TorchEncoder
from tokenmill.backends.torch.tasks import MAX_ENTRY_KEY_DIM, MAX_HEAD_DIM, tile_rows
from tokenmill.errors import SetupError
from tokenmill.options import WEIGHT_BITS, Options, format_size
from tokenmill.weights.coding import Coding
from tokenmill.weights.draft_heads import TokenIds
from tokenmill.weights.tensor import Tensors


class TorchFactory(BackendFactory):
    """The `BackendFactory` of the Triton kernels, and on the CPU of their plain reference."""

    cache_bits = 16

    def __init__(
        self, options: Options, graph: Graph, codings: Mapping[str, Coding], device: str
    ) -> None:
        if options.kv_cache_dtype == "int8":
            raise SetupError("kv_cache_dtype=int8 runs only on the native backend; leave it out")
        if options.dtype == "float16":
            raise SetupError(
                "dtype=float16 runs only on the native backend, since the torch backend computes "
                "in bfloat16; use auto or bfloat16"
            )
        graph.check_heads(MAX_HEAD_DIM, tile_rows)
        for op in (node.op for node in graph.entry_readers if isinstance(node.op, EntryAttention)):
            if op.key_dim > MAX_ENTRY_KEY_DIM or op.value_dim > MAX_HEAD_DIM:
                raise SetupError(
                    f"on the torch backend, a head's keys have at most {MAX_ENTRY_KEY_DIM} "
                    f"dimensions and its values {MAX_HEAD_DIM}; use another model"
                )
        self._graph, self._device, self._eager = graph, device, options.enforce_eager
        self._expects_adapters = options.enable_lora
        self._bits = WEIGHT_BITS[options.quantization]
        self.kernels = "torch's reference ops on the CPU" if device == "cpu" else gpu.check(device)
        self.name = self.kernels if device == "cpu" else f"{self.kernels} as {device}"
        self.weight_bytes = layout.weight_bytes(graph.owned, self._bits, codings)
        self.block_bytes = caches.block_bytes(graph.cache_layout())
        self.max_rows = options.max_num_batched_tokens or (256 if device == "cpu" else 8192)
        self.max_rows += graph.longest_run
        self._native = None
        if graph.on_cpu:
            from tokenmill.backends.native.factory import NativeFactory

            # They take most of a step's time, so steps are as short as on the CPU.
            self._native = native = NativeFactory(options, graph.cpu_part, codings)
            self.max_rows, layers = native.max_rows, f"the experts of {len(graph.on_cpu)} layers"
            self.kernels += f", {layers} on {native.kernels}"
            self.name += f", and {format_size(native.weight_bytes)} for {layers} on {native.name}"

    def open(
        self, tensors: Tensors, context: int, usable_ids: int, calibration: list[int]
    ) -> Backend:
        runtime = Runtime(self._device, self._bits, self._eager, self._expects_adapters)
        experts = self._native.open_experts(tensors) if self._native else None
        sizes = context, self.max_rows, usable_ids
        return TorchBackend(runtime, self._graph, tensors, *sizes, cpu_experts=experts)

    def open_head(
        self, tensors: Tensors, context: int, usable_ids: int, target: Backend, ids: TokenIds | None
    ) -> Backend:
        assert isinstance(target, TorchBackend)
        runtime, sizes = Runtime(self._device, self._bits, self._eager), (self.max_rows, usable_ids)
        return TorchBackend(runtime, self._graph, tensors, context, *sizes, target, ids)

    def open_encoder(
        self, tensors: Tensors, context: int, blocks: int, decoder: Backend | None = None
    ) -> Encoder:
        assert decoder is None or isinstance(decoder, TorchBackend)
        runtime = Runtime(self._device, self._bits, self._eager)
        return TorchEncoder(runtime, self._graph, tensors, context, blocks, decoder)
