"""How weights are laid out for the kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tokenmill.backends.entries import EntryAttention, Indexer, Pooling
from tokenmill.backends.layers import (
    Activation,
    Attention,
    Convolution,
    Experts,
    Gate,
    Matrix,
    Recurrence,
)
from tokenmill.backends.nodes import RowNode
from tokenmill.host import ceil_div

GROUP = 64  # Quantised weights share a scale and an offset in runs of this many inputs.
# On a shard: fills in the results of the experts that other shards have, in a row for each use.
Merge = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Weight:
    """Matrices as one: side by side, or with the rows of gate and up taking turns.

    Quantised `values` are unsigned codes, two to a byte at 4 bits with the first in the low half.
    Then `scales` is [groups, outputs] of int32: a bf16 scale in the low half, and an offset.
    """

    values: torch.Tensor
    bits: int = 16
    scales: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    gate: Gate | None = None
    activation: Activation | None = None
    scale: float = 1.0
    cap: float | None = None  # With a `limited_swiglu`, its limit.
    groups: int = 1  # Each share of the outputs reads its own share of the input.

    @property
    def gated(self) -> bool:
        return self.gate is not None


class NormWeight(NamedTuple):
    weight: torch.Tensor
    epsilon: float
    bias: torch.Tensor | None = None  # With one, it is a layer norm.


@dataclass(frozen=True)
class AttentionWeights:
    shape: Attention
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
    shape: Convolution
    taps: torch.Tensor  # [taps, channels], the oldest first.
    bias: torch.Tensor | None = None


@dataclass(frozen=True)
class RecurrenceWeights:
    shape: Recurrence
    rates: torch.Tensor | None = None  # A `DeltaRule` has these two. This is exp(A_log).
    biases: torch.Tensor | None = None


@dataclass(frozen=True)
class PoolingWeights:
    shape: Pooling
    bias: torch.Tensor | None


@dataclass(frozen=True)
class IndexerWeights:
    shape: Indexer
    context: int  # No token's position reaches it.


@dataclass(frozen=True)
class EntryAttentionWeights:
    shape: EntryAttention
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

    shape: Experts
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


def quantise(values: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The `values` and `scales` of a `Weight`: the nearest of even steps over a group's range."""
    padded = torch.nn.functional.pad(values.float(), (0, -values.shape[1] % GROUP))
    groups, steps = padded.unflatten(1, (-1, GROUP)), 2**bits - 1
    offset = groups.amin(2, keepdim=True).bfloat16()
    scale = ((groups.amax(2, keepdim=True) - offset) / steps).bfloat16()
    codes = ((groups - offset) / scale).nan_to_num().round().clamp(0, steps).byte().flatten(1)
    if bits == 4:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    return codes, torch.cat([scale, offset], 2).view(torch.int32)[..., 0].T.contiguous()
