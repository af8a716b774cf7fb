"""Mixtures of experts on the native kernels: within a program, or alone for a model on a GPU."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.interface import Rows
from tokenmill.backends.native._kernels import Epilogue, Machine, Program, Weighting
from tokenmill.backends.native.machine import padded, zeros
from tokenmill.backends.native.packing import PackedWeights
from tokenmill.backends.nodes import ExpertsNode

Routes = NDArray[np.int32]  # [rows, chosen]


def add_experts(
    program: Program,
    node: ExpertsNode,
    weights: PackedWeights,
    inputs: Sequence[Rows],
    routes: Routes,
    output: Rows,
    adds: bool = False,
    shard: tuple[int, int, Rows, Callable[[int], None]] | None = None,
) -> None:
    experts, products = node.experts, [*map(weights.product, weights.plan[node])]
    count = len(products) // len(experts.each)
    program.experts(
        inputs[0],
        inputs[1],
        Weighting[experts.weighting],
        Epilogue[experts.gate],
        [products[at : at + count] for at in range(0, len(products), count)],
        routes,
        output,
        weights=inputs[2] if experts.weighting == "given" else None,
        limit=experts.limit or 0,
        adds=adds,
        shard=shard,
    )


class NativeExperts:
    """Runs one mixture at a time, without its residual. Those of one shape share their buffers."""

    def __init__(
        self, nodes: Sequence[ExpertsNode], weights: PackedWeights, machine: Machine, rows: int
    ) -> None:
        self._program = Program(machine, rows)
        self._ops: dict[ExpertsNode, tuple[int, list[Rows], Routes]] = {}
        shared: dict[tuple[int, ...], list[Rows]] = {}
        for number, node in enumerate(nodes):
            widths = tuple(x.width for x in (node, node.inputs[0], *node.routing))
            if widths not in shared:
                shared[widths] = [zeros((rows, padded(width)), np.float32) for width in widths]
            output, *inputs = shared[widths]
            routes = np.zeros((rows, node.experts.chosen), np.int32)
            add_experts(self._program, node, weights, inputs, routes, output)
            self._ops[node] = number, shared[widths], routes

    def __call__(self, node: ExpertsNode, inputs: Sequence[Rows]) -> tuple[Rows, Routes]:
        """From the rows and their routing. The results are valid until the next call."""
        number, (output, *buffers), routes = self._ops[node]
        count = len(inputs[0])
        for buffer, x in zip(buffers, inputs, strict=True):
            buffer[:count, : x.shape[1]] = x
        self._program.run_experts(number, count)
        return output[:count, : node.width], routes[:count]
