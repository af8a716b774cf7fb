import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.contract import Pick, Span

_Floats = NDArray[np.float32]
_Pairs = NDArray[np.uint32]
_Norm = tuple[_Floats, int, float] | None
_Coding = tuple[int, int, bool]

PANEL: int
SLAB: int
MAX_HEAD_DIM: int
MAX_QUERY_ROWS: int
MAX_GROUP: int
GIVEN: int
ROTATION: int

def instruction_sets() -> list[str]: ...

class Dtype(enum.Enum):
    BF16 = 0
    F16 = 1
    F32 = 2

class Epilogue(enum.Enum):
    store = 0
    add = 1
    gate = 2
    gelu = 3
    gelu_tanh = 4

class Index(enum.Enum):
    token = 0
    position = 1
    type = 2

class Adapter:
    def __init__(self, linears: int) -> None: ...
    def set(self, number: int, down: _Pairs, up: _Pairs, starts: NDArray[np.int32]) -> None: ...

class Pool:
    def __init__(self, threads: int) -> None: ...

class Machine:
    def __init__(self, isa: str, pool: Pool) -> None: ...
    def pack(
        self, source: NDArray[np.uint8], dtype: Dtype, columns: NDArray[np.int64], packed: _Pairs
    ) -> None: ...
    def quantise(
        self, source: _Pairs, input_scales: _Floats | None, coding: _Coding, packed: _Pairs
    ) -> None: ...
    def sample(
        self, logits: _Floats, size: int, usable: int, rows: list[int], picks: list[Pick]
    ) -> list[tuple[int, float, int, list[tuple[int, float]]]]: ...
    def read_memory(self, words: _Pairs) -> None: ...
    def multiply_add(self, tasks: int, bytes: bool) -> float: ...

class Program:
    def __init__(self, machine: Machine, max_rows: int) -> None: ...
    def embed(
        self,
        table: _Pairs,
        coding: _Coding,
        size: int,
        output: _Floats,
        index: Index = ...,
        offset: int = 0,
        adds: bool = False,
    ) -> None: ...
    def normalise(
        self, input: _Floats, norm: _Norm, bias: _Floats | None, output: _Floats
    ) -> None: ...
    def linear(
        self,
        input: _Floats,
        norm: _Norm,
        input_scales: _Floats | None,
        weights: _Pairs,
        coding: _Coding,
        bias: _Floats | None,
        epilogue: Epilogue,
        output: _Floats,
        first_column: int,
        operands: _Floats,
        number: int,
    ) -> None: ...
    def attention(
        self,
        qkv: _Floats,
        heads: int,
        head_dim: int,
        query_norm: _Norm,
        key_norm: _Norm,
        frequencies: Sequence[float],
        scale: float,
        cache: _Pairs,
        bits: int,
        layer: int,
        output: _Floats,
        causal: bool,
    ) -> None: ...
    def run(
        self,
        rows: int,
        tokens: list[int],
        spans: list[Span],
        types: Sequence[int] = (),
        adapted: Sequence[tuple[int, int, Adapter]] = (),
    ) -> None: ...
