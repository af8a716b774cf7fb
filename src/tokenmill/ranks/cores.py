"""Shares a machine's NUMA nodes out among its ranks."""

import os
from collections.abc import Sequence

from tokenmill import host
from tokenmill.backends.shards.ranks import Rank


def take_cores(rank: Rank, neighbours: Sequence[Rank]) -> int:
    """Keeps this thread, those that it starts and so their memory on the rank's own nodes.

    Gives its share of their cores. Stages take turns, so only a stage's shards divide them.
    `neighbours` are all of the machine's ranks.
    """
    nodes = list(host.numa_nodes().values())

    def nodes_of(one: Rank) -> range:
        first, end = ((neighbours.index(one) + n) * len(nodes) // len(neighbours) for n in (0, 1))
        return range(first, max(first + 1, end))

    if len(nodes) > 1:
        os.sched_setaffinity(0, {cpu for node in nodes_of(rank) for cpu in nodes[node]})
    rivals = [n for n in neighbours if n.stage == rank.stage and nodes_of(n) == nodes_of(rank)]
    return max(1, host.usable_cores() // len(rivals))
