"""Weights that can stay on disk, since a token reads few of them: experts, and untied tables."""

import itertools
import mmap

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import Pageable
from tokenmill.backends.native import _kernels
from tokenmill.backends.native.layout import Layout, WeightPlan, layouts, weight_bytes
from tokenmill.backends.native.machine import Words
from tokenmill.backends.native.numa import HUGE_PAGE
from tokenmill.backends.native.packing import PackedWeights
from tokenmill.backends.native.quantising import MOST_TOKENS, TOKENS_A_COLUMN
from tokenmill.backends.nodes import EmbedNode, ExpertsNode, LinearNode

_FAULT_BYTES = 2 * HUGE_PAGE  # What reading some weights may map on either side of them.


def pageable(graph: Graph, plan: WeightPlan, rows: int) -> Pageable | None:
    """For steps of up to `rows`. None if a token reads nearly all of the weights."""
    layers = [_bytes(plan[node]) for node in graph.routed]
    experts, tables = sum(layers), _bytes(_tables(plan))
    if not experts + tables:
        return None
    # A step may read all of a layer's experts, and each has a copy of its rows and its results.
    copies = max((3 * 4 * rows * n.experts.chosen * n.width for n in graph.routed), default=0)
    shared_pages = mmap.PAGESIZE * sum(len(node.experts.each) for node in graph.routed)
    working = max(layers, default=0) + copies + shared_pages + _FAULT_BYTES
    fixed = weight_bytes(plan) - experts - tables + working
    return Pageable(experts, tables, fixed, _quantising_bytes(plan))


def open_pager(graph: Graph, weights: PackedWeights, budget: int) -> _kernels.Pager:
    """For weights that are mapped from a file. It keeps `budget` bytes of experts resident."""

    def extent(run: list[Layout]) -> tuple[int, int]:
        first, last = (weights.panels[run[end]].ctypes.data for end in (0, -1))
        return first - base, last - base + _bytes(run[-1:])

    plan, base = weights.plan, weights.words.ctypes.data
    experts = [run for node in graph.routed for run in _experts(node, plan)]
    tables = [[table] for table in _tables(plan)]
    pager = _kernels.Pager(weights.words, [*map(extent, experts)], [*map(extent, tables)], budget)
    on_disk = set(itertools.chain(*experts, *tables))
    for layout in weights.panels.keys() - on_disk:
        fault_in(weights.panels[layout])
    return pager


def fault_in(words: Words) -> None:
    """Maps every page now, so that the first request does not wait for them."""
    words.reshape(-1)[:: mmap.PAGESIZE // 4].max()


def _experts(node: ExpertsNode, plan: WeightPlan) -> list[list[Layout]]:
    """Each expert's layouts, which are packed one after another."""
    owners = {m: at for at, expert in enumerate(node.experts.each) for m in expert.matrices}
    runs = itertools.groupby(plan[node], lambda layout: owners[layout.matrices[0]])
    return [list(run) for _, run in runs]


def _tables(plan: WeightPlan) -> list[Layout]:
    """The large ones that no head multiplies by."""
    tables, tied = layouts(plan, EmbedNode), layouts(plan, LinearNode)
    return [table for table in tables if table not in tied and _bytes([table]) > _FAULT_BYTES]


def _quantising_bytes(plan: WeightPlan) -> int:
    """The quantiser holds a matrix in 16 bits, and for 4 bits a layer's rows for every token."""
    rotated = [one for one in layouts(plan) if one.coding.rotated]
    matrix = max((2 * one.outputs * one.depth for one in rotated), default=0)
    if not (calibrated := [one for one in rotated if one.calibrated]):
        return matrix
    width, widest = calibrated[0].depth, max(max(one.depth, one.outputs) for one in calibrated)
    return matrix + 4 * min(TOKENS_A_COLUMN * width, MOST_TOKENS) * (widest + 3 * width)


def _bytes(some: list[Layout]) -> int:
    return 4 * sum(layout.words for layout in some)
