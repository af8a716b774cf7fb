"""Chooses the layers whose experts run on the CPU, while the rest of a model runs on a GPU."""

import bisect
from collections.abc import Callable, Mapping
from dataclasses import replace

from tokenmill import host
from tokenmill.backends.graph import Graph
from tokenmill.errors import SetupError
from tokenmill.options import ONE_RANK, Options, format_size
from tokenmill.startup.best_fit import Footprint
from tokenmill.startup.devices import backend_factory
from tokenmill.startup.placement import activation_bytes, available_memory
from tokenmill.weights.coding import Coding


def as_given(options: Options, graph: Graph) -> Graph:
    """With the split that `--n-cpu-moe` names. The native backend has all experts there anyway."""
    if not options.n_cpu_moe or (options.device == "cpu" and options.backend != "torch"):
        return graph
    if options.ranks > 1:
        raise SetupError(f"--n-cpu-moe needs the model on one rank; {ONE_RANK}")
    return graph.with_cpu_experts(options.n_cpu_moe)


def as_fits(
    options: Options,
    graph: Graph,
    codings: Mapping[str, Coding],
    footprint: Callable[[], Footprint],
) -> Graph:
    """Unless a split is given: the fewest layers that leave a GPU room for the cache and towers."""
    if options.n_cpu_moe is None and options.device != "cpu" and options.ranks == 1:
        budget, free = available_memory(options), available_memory(replace(options, memory=None))
        rest = footprint().rest

        def fits(layers: int) -> bool:
            factory = backend_factory(options, graph.with_cpu_experts(layers), codings)
            room = min(budget, free - _step_bytes(graph, factory.max_rows))
            return factory.weight_bytes + rest <= room

        counts = range(1, len(graph.routed))
        moved = 0 if fits(0) else 1 + bisect.bisect_left(counts, True, key=fits)
        graph = graph.with_cpu_experts(moved)
    if graph.on_cpu:
        from tokenmill.backends.native.factory import NativeFactory

        needed = NativeFactory(options, graph.cpu_part, codings).weight_bytes
        if needed > (free := host.free_memory()):
            raise SetupError(
                f"too little memory: the experts of {len(graph.on_cpu)} layers need "
                f"{format_size(needed)} on the CPU, but {format_size(free)} is free; free some, "
                "or use narrower weights"
            )
    return graph


def _step_bytes(graph: Graph, rows: int) -> int:
    """About what the trial step will ask for, beside `--memory`. Graphs have a second copy."""
    from tokenmill.backends.torch.sampling import SLICE_REQUESTS

    logits = 4 * min(rows, SLICE_REQUESTS) * graph.vocab_size
    return 2 * (activation_bytes(graph.body, rows) + logits)
