"""Decides which columns of each node's result each tensor shard computes.

A matmul is shared out by output column, attention and recurrences by head, and a convolution by
channel. Each column is then computed just as it is on one rank. A node takes the columns that its
readers want on the same shard where it can, and is gathered where it cannot.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenmill.backends.entries import EntryAttention
from tokenmill.backends.layers import Attention, Convolution, Recurrence
from tokenmill.backends.nodes import LinearNode, MixerNode, Node, ReaderNode, RowNode
from tokenmill.backends.row_ops import ZERO
from tokenmill.backends.shards.ranks import Held
from tokenmill.host import ceil_div

# Matmuls are shared out in whole panels of the native kernels, so that packed weights can be too.
_PANEL = 16
_MOST_SHARE = 1.25  # Of an even share: what a shard will take of a matmul to save a gather.


class Heads(NamedTuple):
    """Each shard's KV heads, or in a recurrence its key heads, and the heads that those serve."""

    shared: Held
    own: Held

    @classmethod
    def of(cls, node: Node, shards: int) -> "Heads | None":
        """With more shards than KV heads, each has one, and some of the heads that it serves."""
        match getattr(node, "op", None):
            case Attention(kv_heads=groups, heads=heads):
                pass
            case Recurrence(key_heads=groups, value_heads=heads):
                pass
            case EntryAttention(kv_heads=1, heads=heads):  # Every shard has all of the entries.
                groups = 1
            case _:
                return None
        shared = evenly(groups, shards)
        own = shared.repeat(heads // groups, 1)
        for having, served in zip(shared.T, np.split(own, groups, 1), strict=True):
            served[having] = evenly(heads // groups, int(having.sum()))
        return cls(shared, own)

    def of_part(self, node: MixerNode | ReaderNode, name: str) -> Held | None:
        """The heads that one of the node's inputs has. None if it is the same for all."""
        keyed = ("query", "key") if isinstance(node.op, Recurrence) else ("key", "value")
        return None if name == "chosen" else self.shared if name in keyed else self.own


def evenly(count: int, shards: int, least: int = 1) -> Held:
    """A run of the items for each shard. None has fewer than `least`, if there are so many."""
    edges, items = count * np.arange(shards + 1)[:, None] // shards, np.arange(count)
    starts = np.minimum(edges[:-1], count - least)
    return np.asarray((starts <= items) & (items < np.maximum(edges[1:], starts + least)))


def even_rows(sizes: list[int], shards: int) -> Held:
    """Of matrices side by side: an even share of each, in whole panels."""
    held = np.zeros((shards, ceil_div(sum(sizes), _PANEL)), bool)
    for start, end in itertools.pairwise([0, *itertools.accumulate(sizes)]):
        panels = held[:, start // _PANEL : ceil_div(end, _PANEL)]
        panels |= evenly(panels.shape[1], shards)
    return _whole_panels(held.repeat(_PANEL, 1)[:, : sum(sizes)], sizes)


def plan_columns(
    nodes: list[Node], whole: set[Node], shards: int
) -> tuple[dict[Node, Held], set[Node]]:
    """Each node's columns on each shard, and the nodes to gather. Some are to stay `whole`."""
    wanted = {node: np.zeros((shards, node.width), bool) for node in nodes}
    wanted[nodes[-1]][:] = True
    held: dict[Node, Held] = {}
    for node in reversed(nodes):
        own = None if node in whole else _columns(node, wanted[node])
        held[node] = np.ones_like(wanted[node]) if own is None else own
        for x, columns in zip(node.inputs, needs(node, held[node]), strict=True):
            wanted[x] |= columns
    return held, {node for node in nodes if ((wanted[node] | node.adds) & ~held[node]).any()}


def needs(node: Node, held: Held) -> Iterator[Held]:
    """The columns of each input that each shard reads, to compute those that it holds."""
    shards = len(held)
    heads = Heads.of(node, shards)
    for index, x in enumerate(node.inputs):
        read = np.zeros((shards, x.width), bool)
        match node:
            case LinearNode() if not index:  # Any residual is added after a gather.
                groups = held.reshape(shards, node.groups, -1).any(2)
                read = groups.repeat(x.width // node.groups, 1)
            case RowNode():
                loads = (np.array(one.columns) for one in node.instructions if one.source == index)
                for columns, shard in itertools.product(loads, range(shards)):
                    read[shard, columns[held[shard] & (columns != ZERO)]] = True
            case MixerNode() | ReaderNode():
                name, part = list(node.parts.items())[index]
                if heads and (some := heads.of_part(node, name)) is not None:
                    read[:, part] = some.repeat((part.stop - part.start) // some.shape[1], 1)
                else:
                    read[:, part] = held if isinstance(node.op, Convolution) else True
            case _:
                read[:] = True
        yield read


def _columns(node: Node, wanted: Held) -> Held | None:
    """None if every shard computes them all."""
    shards = len(wanted)
    if heads := Heads.of(node, shards):
        return heads.own.repeat(node.width // heads.own.shape[1], 1)
    match node:
        case RowNode(group=None) if wanted.any(1).all():
            return wanted
        case MixerNode(op=Convolution()):
            return wanted if _is_fair(wanted, [node.width]) else evenly(node.width, shards)
        case LinearNode(groups=1):
            sizes = [node.width] if node.gated else [one.outputs for one in node.matrices]
            held = _whole_panels(wanted, sizes)
            return held if _is_fair(held, sizes) else even_rows(sizes, shards)
        case LinearNode():  # With only one group, it would be another kind of product.
            return evenly(node.groups, shards, least=2).repeat(node.width // node.groups, 1)
    return None


def _whole_panels(wanted: Held, sizes: list[int]) -> Held:
    """Every shard has any panel in which a matrix ends, so that it packs as the whole does."""
    width = wanted.shape[1]
    panels = np.logical_or.reduceat(wanted, np.arange(0, width, _PANEL), 1)
    panels[:, [end // _PANEL for end in itertools.accumulate(sizes) if end % _PANEL]] = True
    return panels.repeat(_PANEL, 1)[:, :width]


def _is_fair(held: Held, sizes: list[int]) -> bool:
    """Whether each shard has some of each matrix, and none has much more than its share."""
    has_each = all(
        part.any(1).all() for part in np.split(held, np.cumsum(sizes[:-1], dtype=int), 1)
    )
    return has_each and bool(held.sum(1).max() <= _MOST_SHARE * sum(sizes) / len(held))
