"""What a rank trades with the others. A program calls these between its kernels, with its rows."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.interface import Rows
from tokenmill.backends.shards.ranks import Peers, Shares


def gather_columns(shares: Shares, part: Rows, whole: Rows, adds: bool, rows: int) -> None:
    own, width = np.zeros((rows, shares.most), np.float32), shares.held.shape[1]
    own[:, : part.shape[1]] = part[:rows, : shares.most]
    every = _gathered(shares, own)
    runs = [every[shard, :, places] for shard, places in shares.runs]
    if adds:
        whole[:rows, :width] += np.concatenate(runs, 1)
    else:
        np.concatenate(runs, 1, out=whole[:rows, :width])
        whole[:rows, width:] = 0


def gather_rows(shares: Shares, items: NDArray[np.int32], values: Rows, rows: int) -> None:
    """For each of a row's tokens or experts, `values` has a run that only its owner has filled."""
    owners = shares.owners[items[:rows].ravel()]
    runs = values[:rows].reshape(len(owners), -1)
    counts = np.bincount(owners, minlength=len(shares.held))
    own = np.zeros((counts.max(), runs.shape[1]), np.float32)
    own[: counts[shares.shard]] = runs[owners == shares.shard]
    for shard, part in enumerate(_gathered(shares, own)):
        runs[owners == shard] = part[: counts[shard]]


def send(peers: Peers, values: Rows, rows: int) -> None:
    peers.send(values[:rows])


def receive(peers: Peers, values: Rows, rows: int) -> None:
    peers.receive(values[:rows])


def _gathered(shares: Shares, own: Rows) -> Rows:
    every = np.empty((len(shares.held), *own.shape), np.float32)
    shares.peers.gather(own, every)
    return every
