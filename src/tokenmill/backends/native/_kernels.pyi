import enum
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.entries import Entries, EntryAttention, Indexer, Pooling
from tokenmill.backends.interface import SampleRequest, Span
from tokenmill.backends.layers import Attention, Recurrence
from tokenmill.weights.coding import Coding

_Floats = NDArray[np.float32]
_Pairs = NDArray[np.uint32]
_Norm = tuple[_Floats, int, float] | None
# Input scales and their order first, and bias last.
_Product = tuple[_Floats | None, NDArray[np.int32] | None, _Pairs, Coding, _Floats | None]
_Source = tuple[Entries, _Pairs, int, int]
_Parts = dict[str, tuple[_Floats, int]]  # A mixing op's inputs, with their first columns.
_Instruction = tuple[Function, int, int, float, _Floats | None, int, NDArray[np.int32] | None]

ARITHMETIC_VERSION: int
PANEL: int
SLAB: int
MAX_HEAD_DIM: int
MAX_QUERY_FLOATS: int
MAX_QUERY_ROWS: int
MAX_GROUP: int
GIVEN: int
ROTATION: int
UNIT: int

def panel_lines(coding: Coding, depth: int) -> int: ...
def delta_floats(key_dim: int, value_dim: int, decays: int) -> int: ...
def instruction_sets() -> list[str]: ...
def move_pages(pages: NDArray[np.uintp], nodes: NDArray[np.int32]) -> None: ...
def report_bus_errors() -> None: ...
def self_check(isa: str) -> bytes: ...

class Dtype(enum.Enum):
    BF16 = 0
    F16 = 1
    F32 = 2

class Epilogue(enum.Enum):
    store = 0
    add = 1
    capped = 2
    gelu = 3
    gelu_tanh = 4
    relu2 = 5
    swiglu = 6
    geglu = 7
    exact_geglu = 8
    clamped_swiglu = 9
    limited_swiglu = 10

class Weighting(enum.Enum):
    all = 0
    chosen = 1
    sigmoid = 2
    given = 3

class Function(enum.Enum):
    load = 0
    constant = 1
    add = 2
    multiply = 3
    divide = 4
    maximum = 5
    sigmoid = 6
    silu = 7
    softplus = 8
    exp = 9
    log = 10
    sqrt = 11
    floor = 12
    cos = 13
    sin = 14
    mean = 15
    largest = 16
    normalise = 17
    top = 18
    balance = 19

class Index(enum.Enum):
    token = 0
    position = 1
    type = 2

class Adapter:
    def __init__(self, linears: int) -> None: ...
    def set(self, number: int, down: _Pairs, up: _Pairs, starts: NDArray[np.int32]) -> None: ...

class Pool:
    def __init__(self, threads: int) -> None: ...
    def pin(self, thread: int, cpus: list[int]) -> None: ...

class Machine:
    task_panels: int
    def __init__(self, isa: str, pool: Pool) -> None: ...
    def pack(
        self,
        source: NDArray[np.uint8],
        dtype: Dtype,
        columns: NDArray[np.int64],
        packed: _Pairs,
        held: Dtype = ...,
    ) -> bool: ...
    def quantise(
        self, source: _Pairs, input_scales: _Floats | None, coding: Coding, packed: _Pairs
    ) -> None: ...
    def quantise_groups(
        self,
        source: _Pairs,
        input_scales: _Floats,
        groups: list[int],
        rows: _Floats,
        row_scales: _Floats,
        column_scales: _Floats,
        damping: _Floats,
        packed: _Pairs,
    ) -> bool: ...
    def row_squares(self, rows: _Floats) -> list[float]: ...
    def column_squares(self, rows: _Floats, scales: _Floats) -> list[float]: ...
    def sample(
        self,
        logits: _Floats,
        size: int,
        usable: int,
        rows: list[int],
        requests: list[SampleRequest],
    ) -> list[tuple[int, float, int, list[tuple[int, float]]]]: ...
    def read_memory(self, words: _Pairs) -> None: ...
    def multiply_add(self, tasks: int, weight_bits: int) -> float: ...

class Pager:
    def __init__(
        self,
        file: _Pairs,
        experts: list[tuple[int, int]],
        tables: list[tuple[int, int]],
        budget: int,
    ) -> None: ...

class Program:
    def __init__(self, machine: Machine, max_rows: int) -> None: ...
    def page(self, pager: Pager) -> None: ...
    def embed(
        self,
        table: _Pairs,
        coding: Coding,
        size: int,
        output: _Floats,
        index: Index = ...,
        offset: int = 0,
        adds: bool = False,
        scale: float = 1,
    ) -> None: ...
    def normalise(
        self, input: _Floats, norm: _Norm, bias: _Floats | None, output: _Floats, adds: bool
    ) -> None: ...
    def linear(
        self,
        input: _Floats,
        norm: _Norm,
        product: _Product,
        epilogue: Epilogue,
        output: _Floats,
        first_column: int,
        operands: _Floats,
        number: int,
        scale: float = 1,
        cap: float = 0,
        has_gates: bool = False,
        groups: int = 1,
    ) -> None: ...
    def experts(
        self,
        input: _Floats,
        scores: _Floats,
        weighting: Weighting,
        gate: Epilogue,
        each: list[list[_Product]],
        routes: NDArray[np.int32],
        output: _Floats,
        weights: _Floats | None = None,
        limit: float = 0,
        adds: bool = True,
        shard: tuple[int, int, _Floats, Callable[[int], None]] | None = None,
    ) -> None: ...
    def exchange(self, call: Callable[[int], None], /) -> None: ...
    def store(self, parts: _Parts, source: _Source) -> None: ...
    def pool(self, op: Pooling, source: _Source, bias: _Floats | None, output: _Floats) -> None: ...
    def choose(self, parts: _Parts, op: Indexer, source: _Source, output: _Floats) -> None: ...
    def entry_attention(
        self,
        parts: _Parts,
        op: EntryAttention,
        sources: list[_Source],
        budget: int,
        run: int,
        sinks: _Floats | None,
        output: _Floats,
    ) -> None: ...
    def attention(
        self,
        parts: _Parts,
        attention: Attention,
        query_norm: _Norm,
        key_norm: _Norm,
        sinks: _Floats | None,
        bias: _Floats | None,
        bits: int,
        cache: _Pairs,
        group: int,
        layer: int,
        output: _Floats,
    ) -> None: ...
    def row_pass(
        self, instructions: list[_Instruction], size: int, group: int, output: _Floats
    ) -> None: ...
    def convolution(
        self,
        parts: _Parts,
        channels: int,
        taps: _Floats,
        bias: _Floats | None,
        silu: bool,
        cache: _Floats,
        group: int,
        layer: int,
        output: _Floats,
    ) -> None: ...
    def recurrence(
        self,
        parts: _Parts,
        op: Recurrence,
        rates: _Floats | None,
        biases: _Floats | None,
        cache: _Floats,
        group: int,
        layer: int,
        output: _Floats,
    ) -> None: ...
    def run_experts(self, number: int, rows: int) -> None: ...
    def run(
        self,
        rows: int,
        tokens: list[int],
        spans: list[Span],
        types: Sequence[int] = (),
        adapted: Sequence[tuple[int, int, Adapter]] = (),
    ) -> None: ...
