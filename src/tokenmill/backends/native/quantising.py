"""Quantises a model a node at a time, so that only one is ever held in 16 bits."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.contract import BLOCK_SIZE, Span
from tokenmill.backends.graph import Graph, Node, NormNode
from tokenmill.backends.native import _kernels
from tokenmill.backends.native.layout import Format
from tokenmill.backends.native.packing import PackedWeights, Words
from tokenmill.backends.native.program import Buffer, Program, reads, scratch_cache

_SAMPLED_PANELS = 32


def quantise(
    graph: Graph, weights: PackedWeights, machine: _kernels.Machine, sample: list[int]
) -> None:
    """Fills `weights`. If they are calibrated, the tokens of `sample` go through the model too."""
    nodes = [node for node in graph.nodes if not isinstance(node, NormNode)]
    last_reader = {x: node for node in nodes for x in reads(node)}
    values: dict[Node, Buffer] = {}
    done = set()
    for node in nodes:
        layouts = [layout for layout in weights.plan.get(node, []) if layout not in done]
        plan = {node: [replace(layout, format=Format()) for layout in layouts]}
        plain = PackedWeights(plan, weights.tensors)
        plain.pack(machine)
        for layout, panels in zip(layouts, plain.panels.values(), strict=True):
            if (scales := weights.input_scales.get(layout)) is not None:
                scales[:] = _input_scales(_seen_by(node, values, plain), panels)
            machine.quantise(panels, scales, layout.format, weights.panels[layout])
            done.add(layout)
        if weights.input_scales and node in last_reader:
            values[node] = _run(graph, node, values, plain, machine, sample)
            values = {x: value for x, value in values.items() if last_reader[x] is not node}


def _run(
    graph: Graph,
    node: Node,
    values: dict[Node, Buffer],
    weights: PackedWeights,
    machine: _kernels.Machine,
    tokens: list[int],
) -> Buffer:
    rows, blocks = len(tokens), -(-len(tokens) // BLOCK_SIZE)
    cache = scratch_cache(graph, blocks)
    program = Program(
        [node], reads(node), [node], machine=machine, weights=weights, cache=cache, rows=rows
    )
    for x, buffer in program.inputs.items():
        buffer[:] = values[x]
    program.run(rows, tokens, [Span(0, rows, list(range(blocks)))])
    return program.buffers[node]


def _seen_by(node: Node, values: dict[Node, Buffer], weights: PackedWeights) -> NDArray[np.float64]:
    """The mean square of each input of a linear node."""
    squares = np.square(values[reads(node)[0]], dtype=np.float64)
    if isinstance(x := node.inputs[0], NormNode) and (norm := weights.norm(x.norm)):
        squares *= np.square(norm[0]) / (squares.mean(1, keepdims=True) + x.norm.epsilon)
    return np.asarray(squares.mean(0))


def _input_scales(activations: NDArray[np.float64], panels: Words) -> NDArray[np.float64]:
    """Inputs are multiplied by these, and weights divided, so that large inputs meet small errors.

    After the rotation a group's weights share one error, and the output's squared error goes as
    sum((w / s)^2) * sum((x * s)^2). That is least where s^2 = |w| / |x|.
    """
    some = panels[:: -(-len(panels) // _SAMPLED_PANELS)]
    halves = np.stack([some << 16, some & 0xFFFF0000], 2).view(np.float32)
    weights = np.square(halves, dtype=np.float64).mean((0, 3)).ravel()

    def relative(squares: NDArray[np.float64]) -> NDArray[np.float64]:
        """With a floor, since another text may use an input that this one leaves idle."""
        return np.asarray(np.nan_to_num(squares / np.median(squares), nan=1).clip(0.05, 1e6))

    with np.errstate(divide="ignore", invalid="ignore"):
        return np.sqrt(np.sqrt(relative(weights) / relative(activations)))
