"""How weights are laid out for the kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tokenmill.backends.entries import EntryAttention, Indexer, Pooling
from tokenmill.backends.layers import (
    GATES,
    Activation,
    Attention,
    Convolution,
    Experts,
    Gate,
    Matrix,
    Recurrence,
)
from tokenmill.backends.nodes import RowNode
from tokenmill.backends.torch.packing import Packing
from tokenmill.host import ceil_div

# On a shard: fills in the results of the experts that other shards have, in a row for each use.
Merge = Callable[[torch.Tensor], torch.Tensor]


class Part(NamedTuple):
    """Rows of weights that are held in one way: in 16 bits, or as the words of a `packing`."""

    values: torch.Tensor
    packing: Packing | None = None
    order: torch.Tensor | None = None  # The input that each column is, in a line for each expert.


@dataclass(frozen=True)
class Weight:
    """Matrices as one: side by side, or with the outputs of gate and up taking turns.

    It has several `parts` where a file codes its matrices in different ways. If it is gated, they
    are then the gate and up, though their biases and results still take turns.
    """

    parts: tuple[Part, ...]
    bias: torch.Tensor | None = None
    function: Gate | Activation | None = None
    scale: float = 1.0
    cap: float | None = None  # With a `limited_swiglu`, its limit.
    groups: int = 1  # Each share of the outputs reads its own share of the input.

    @property
    def gated(self) -> bool:
        return self.function in GATES

    @property
    def outputs(self) -> int:
        return sum(len(part.values) for part in self.parts)


class NormWeight(NamedTuple):
    weight: torch.Tensor
    epsilon: float
    bias: torch.Tensor | None = None  # With one, it is a layer norm.


@dataclass(frozen=True)
class AttentionWeights:
    op: Attention
    # A line for each position: the cosines, then the sines. LongRoPE has the short context's lines
    # first, and then those of its long frequencies.
    turns: torch.Tensor | None
    query_norm: NormWeight | None
    key_norm: NormWeight | None
    sinks: torch.Tensor | None = None
    axes: torch.Tensor | None = None  # The rotary's.
    bias: torch.Tensor | None = None  # [heads, distances], as the `buckets` of a `RelativeBias` go.


@dataclass(frozen=True)
class ConvolutionWeights:
    op: Convolution
    taps: torch.Tensor  # [taps, channels], the oldest first.
    bias: torch.Tensor | None = None


@dataclass(frozen=True)
class RecurrenceWeights:
    op: Recurrence
    rates: torch.Tensor | None = None  # A `DeltaRule` has these two. This is exp(A_log).
    biases: torch.Tensor | None = None


@dataclass(frozen=True)
class PoolingWeights:
    op: Pooling
    bias: torch.Tensor | None


@dataclass(frozen=True)
class IndexerWeights:
    op: Indexer
    context: int  # No token's position reaches it.


@dataclass(frozen=True)
class EntryAttentionWeights:
    op: EntryAttention
    sinks: torch.Tensor | None


@dataclass(frozen=True)
class RowWeights:
    """What a row pass's loads read beside its inputs, by the number of the instruction."""

    node: RowNode
    parameters: dict[int, torch.Tensor]  # And constants.
    indices: dict[int, torch.Tensor]  # Of columns that are not a range.


@dataclass(frozen=True)
class ExpertsWeights:
    """Each weight has one expert's outputs after another's."""

    op: Experts
    up: Weight
    down: Weight


class LowRanks(NamedTuple):
    """One adapter's matrices. Each is contiguous, with zeros up to a multiple of 16 inputs."""

    matrices: list[torch.Tensor | None]
    table: torch.Tensor  # For each, its address, outputs and inputs, or zeros.

    @classmethod
    def of(cls, matrices: list[torch.Tensor | None], device: torch.device) -> "LowRanks":
        entries = [(0, 0, 0) if one is None else (one.data_ptr(), *one.shape) for one in matrices]
        return cls(matrices, torch.tensor(entries, device=device))

    @property
    def address(self) -> int:
        return self.table.data_ptr()


class RowAdapters(NamedTuple):
    addresses: torch.Tensor  # For each row, that of its adapter's `LowRanks`, or 0.
    by_address: Mapping[int, LowRanks]


def places(matrices: Sequence[Matrix], gated: bool) -> list[NDArray[np.int64]]:
    """The rows of a `Weight` that each of its matrices has."""
    sizes = [matrix.outputs for matrix in matrices]
    rows = np.arange(sum(sizes))
    return np.split(rows.reshape(-1, 2).T.ravel() if gated else rows, np.cumsum(sizes)[:-1])


def empty_rows(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Each row starts on a multiple of 16 elements, as wide loads and the copy engine need."""
    stride = ceil_div(width, 16) * 16
    return torch.empty_strided((rows, width), (stride, 1), dtype=dtype, device=device)
