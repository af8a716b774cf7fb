"""How each node's matrices are held on the device. It needs no weights."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tokenmill.backends.graph import Graph
from tokenmill.backends.layers import Matrix
from tokenmill.backends.nodes import EmbedNode, ExpertsNode, LinearNode, Node
from tokenmill.backends.precision import least_bits, shared_runs
from tokenmill.backends.torch.packing import packing_of, rounded_coding
from tokenmill.weights.coding import Coding

Sets = Sequence[tuple[Matrix, ...]]  # A node's matrices, or those of each of its experts.


class Layout(NamedTuple):
    """The matrices of one `Part`, a set after another. With no coding they have 16 bits."""

    sets: tuple[tuple[Matrix, ...], ...]
    coding: Coding | None
    rounded: bool = False  # By us. Otherwise the coding is the file's.

    @property
    def shape(self) -> tuple[int, int]:
        first = self.sets[0]
        return len(self.sets) * sum(matrix.outputs for matrix in first), first[0].inputs

    @property
    def bytes(self) -> int:
        outputs, inputs = self.shape
        if not self.coding:
            return 2 * outputs * inputs
        orders = self.coding.ordered * len(self.sets) * inputs
        return 4 * (outputs * packing_of(self.coding, inputs).words + orders)


def plan_weights(
    graph: Graph, bits: int, codings: Mapping[str, Coding]
) -> dict[Node, list[Layout]]:
    """What is not rounded to `bits` keeps its `codings`. The last of a mixture's is `down`.

    Tables are never rounded.
    """

    def place(sets: Sets, least: int = 0, gated: bool = False, plain: bool = True) -> list[Layout]:
        if (own := max(bits, least)) < 16:
            return [Layout(tuple(sets), rounded_coding(own), rounded=True)]
        first, *rest = layouts = _as_stored(sets, codings)
        # Only a plain product can be in parts, or take its inputs in another order.
        is_simple = not rest and not (first.coding and first.coding.ordered)
        are_halves = [layout.shape for layout in rest] in ([], [first.shape])
        is_usable = is_simple or (plain and (are_halves or not gated))
        return layouts if is_usable else [Layout(tuple(sets), None)]

    plan: dict[Node, list[Layout]] = {}
    floors = least_bits(graph)
    for node in graph.nodes:
        if isinstance(node, EmbedNode):
            plan[node] = place([(node.table,)], 16, plain=False)
        elif isinstance(node, LinearNode):
            plan[node] = place([node.matrices], floors[node], node.gated, node.groups == 1)
        elif isinstance(node, ExpertsNode):
            plan[node] = place([one.inputs for one in node.experts.each], gated=True)
            plan[node] += place([(one.down,) for one in node.experts.each])
    return plan


def _as_stored(sets: Sets, codings: Mapping[str, Coding]) -> list[Layout]:
    """In the file's codings. Experts that are coded in different ways are decoded."""
    kinds = []
    for alike in zip(*sets, strict=True):
        found = {codings.get(f"{matrix.name}.weight") for matrix in alike}
        kinds.append(found.pop() if len(found) == 1 else None)
    return [Layout(tuple(one[run] for one in sets), kinds[run.start]) for run in shared_runs(kinds)]


def weight_bytes(graph: Graph, bits: int, codings: Mapping[str, Coding]) -> int:
    """A tied head that has the embedding's layout is the embedding."""
    plan = plan_weights(graph, bits, codings)
    return sum(one.bytes for one in {layout for own in plan.values() for layout in own})
