"""What all kinds of draft head have in common."""

from dataclasses import dataclass

from tokenmill.backends.graph import Graph
from tokenmill.backends.nodes import Node
from tokenmill.errors import SetupError
from tokenmill.models.decoder import Decoder
from tokenmill.weights.draft_heads import HeadKind


@dataclass(frozen=True)
class DraftHead:
    """A head's graph, whose `taps` are its own hidden state, and the target's nodes that it reads.

    The target's states fill the features from the left, and its own fill them from the right.
    """

    kind: HeadKind
    graph: Graph
    target_taps: list[Node]
    vocabulary: int  # The target's.
    context: int


def head_graph(model: Decoder, target: Graph, *, embedding: bool, output: bool) -> Graph:
    """It borrows the target's embedding, its output head, or both."""
    graph = Graph(model)
    ends = [0] * embedding + [-1] * output
    graph.borrowed = {graph.nodes[end]: target.nodes[end] for end in ends}
    return graph


def final_state(graph: Graph) -> Node:
    """What the output head reads."""
    return graph.nodes[-1].inputs[0]


def require_equal(what: str, ours: int, targets: int) -> None:
    if ours != targets:
        raise SetupError(
            f"the draft head is for a {what} of {ours:,}, but the model's is {targets:,}; "
            "use a head that was trained for this model"
        )
