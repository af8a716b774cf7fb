"""The stored tensors that make up one quantised matrix, checked against its shape."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import SetupError
from tokenmill.host import ceil_div
from tokenmill.weights.coding import Coding, Floats
from tokenmill.weights.names import module_of
from tokenmill.weights.quantised.config import Block, Scheme
from tokenmill.weights.quantised.tensor import QuantisedTensor, Reader
from tokenmill.weights.safetensors import PlainTensor
from tokenmill.weights.tables import RowIndex
from tokenmill.weights.tensor import ITEM_BYTES, MISMATCH, to_floats

# The kernels round activations by a coding's groups, so a longer one would cost accuracy.
_GROUP, _LEAST_GROUP, _LONGEST_SPAN = 32, 16, 256
EXPONENTS = "U8", "F8_E8M0"  # A scale of these types is a bare exponent.


@dataclass(frozen=True)
class BlockValues:
    """A number for each block of a matrix. The last blocks may be short."""

    tensor: PlainTensor
    block: Block

    def read(self, rows: RowIndex) -> Floats:
        """[rows, groups]"""
        dtype, height = self.tensor.dtype, self.block[0]
        if isinstance(rows, slice):
            own = np.arange(rows.start, rows.stop) // height
            bits, places = self.tensor.rows(slice(own[0], own[-1] + 1)), own - own[0]
        else:
            distinct, places = np.unique(rows // height, return_inverse=True)
            bits = self.tensor.rows(distinct)
        if dtype == "I8":
            values = bits.view(np.int8).astype(np.float32)
        elif dtype in EXPONENTS:
            values = (bits.astype(np.uint32) << 23).view(np.float32)
        else:
            values = to_floats(bits.view(np.uint8), dtype)
        return np.asarray(values[places])


class StoredParts:
    """Takes one matrix's tensors out of `stored`. It reads only their headers."""

    def __init__(
        self, stored: dict[str, PlainTensor], name: str, shape: tuple[int, ...], scheme: Scheme
    ) -> None:
        self._stored, self.name, self._module = stored, name, module_of(name)
        self.outputs, self.inputs = shape
        self.scheme, self._files = scheme, set[Path]()

    def dtype(self, part: str) -> str | None:
        tensor = self._stored.get(f"{self._module}.{part}")
        return tensor.dtype if tensor else None

    def drop(self, part: str) -> None:
        self._stored.pop(f"{self._module}.{part}", None)

    def take(self, part: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> PlainTensor:
        if not (tensor := self._stored.pop(name := f"{self._module}.{part}", None)):
            raise SetupError(f"the weights lack the tensor {name}; {MISMATCH}")
        if tensor.dtype not in dtypes:
            known = " or ".join(dtypes)
            raise SetupError(f"{name} is stored as {tensor.dtype}, not {known}; {MISMATCH}")
        if tensor.shape not in shapes:
            raise SetupError(f"{name} has the shape {tensor.shape}, not {shapes[0]}; {MISMATCH}")
        self._files.add(tensor.file)
        return tensor

    def by_block(
        self, part: str, dtypes: Collection[str] = ITEM_BYTES, *, transposed: bool = False
    ) -> BlockValues:
        blocks = *self.scheme.blocks, (1, self.inputs), (self.outputs, self.inputs)
        grids = {(ceil_div(self.outputs, b[0]), ceil_div(self.inputs, b[1])): b for b in blocks}
        shapes = [shape[::-1] if transposed else shape for shape in grids]
        shapes_4d = [(rows, 1, columns, 1) for rows, columns in shapes]  # ModelOpt's blocks.
        tensor = self.take(part, dtypes, *shapes, *shapes_4d, (self.outputs,), (1,), ())
        if len(tensor.shape) == 4:
            tensor = tensor.reshaped(*tensor.shape[::2])
        if len(tensor.shape) < 2:
            tensor = tensor.reshaped(max(tensor.shape, default=1), 1)
        elif transposed:
            tensor = tensor.transposed()
        return BlockValues(tensor, grids[tensor.shape[0], tensor.shape[1]])

    def groups(self, scales: BlockValues, order: PlainTensor | None = None) -> NDArray[np.intp]:
        """The group of each input."""
        if not order:
            return np.arange(self.inputs) // scales.block[1]
        if (groups := order.read()).max() >= scales.tensor.shape[1]:
            raise SetupError(f"the g_idx of {self._module} names a group with no scale; {MISMATCH}")
        return groups.astype(np.intp)

    def coding(self, kind: Coding, scales: BlockValues, *, act_order: bool = False) -> Coding:
        """`kind`, with the groups that suit these scales."""
        grouped = scales.block[1] < self.inputs
        span = math.gcd(scales.block[1], _LONGEST_SPAN) if grouped else _LONGEST_SPAN
        group = math.gcd(span, self.inputs if kind.e4m3 else _GROUP)
        ordered = act_order and grouped
        dtype = scales.tensor.dtype if scales.tensor.dtype in ITEM_BYTES else "BF16"
        group = group if group >= _LEAST_GROUP else 0
        return replace(kind, group=group, span=span, dtype=dtype, ordered=ordered)

    def matrix(self, read: Reader, coding: Coding) -> QuantisedTensor:
        shape, files = (self.outputs, self.inputs), frozenset(self._files)
        return QuantisedTensor(self.name, shape, coding, self.scheme, read, files)
