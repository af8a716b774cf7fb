"""The rules that every backend follows in planning how its matrices are held."""

import itertools
from collections.abc import Sequence

from tokenmill.backends.graph import Graph
from tokenmill.backends.nodes import LinearNode, Node
from tokenmill.weights.coding import Coding


def least_bits(graph: Graph) -> dict[Node, int]:
    """What each node's matrices keep, however far the model is quantised.

    The output head keeps 8 bits, and so do grouped products, which have no calibration. Routers
    keep all: they are small, and their errors change which experts run.
    """
    linears = (node for node in graph.nodes if isinstance(node, LinearNode))
    wide = {node: 8 for node in linears if node.groups > 1 or node is graph.head}
    return dict.fromkeys(graph.nodes, 0) | wide | dict.fromkeys(graph.precise, 16)


def shared_runs(codings: Sequence[Coding | None]) -> list[slice]:
    """Neighbours with one coding are held as one, unless each has its own order of inputs."""
    starts = [0]
    for index, (before, own) in enumerate(itertools.pairwise(codings), 1):
        if own != before or (own and own.ordered):
            starts.append(index)
    return [slice(start, end) for start, end in itertools.pairwise([*starts, len(codings)])]
