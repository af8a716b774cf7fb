"""How each format lays out a matrix."""

from collections.abc import Callable, Sequence

import numpy as np

from tokenmill.errors import SetupError
from tokenmill.host import ceil_div
from tokenmill.weights.coding import (
    MXFP4,
    NVFP4,
    Bytes,
    Codes,
    Coding,
    Floats,
    Steps,
    constant_scales,
)
from tokenmill.weights.quantised.config import Scheme
from tokenmill.weights.quantised.parts import EXPONENTS, BlockValues, StoredParts
from tokenmill.weights.quantised.tensor import Levels, QuantisedTensor
from tokenmill.weights.safetensors import PlainTensor
from tokenmill.weights.tables import RowIndex
from tokenmill.weights.tensor import ITEM_BYTES, MISMATCH, Shapes

_WORDS, _PAIRS = ["I32"], ["U8", "I8"]  # A byte of the latter holds two FP4 values.
_AWQ_PLACES = 0, 4, 1, 5, 2, 6, 3, 7  # Of eight outputs, in their word.


def take_quantised(
    stored: dict[str, PlainTensor], shapes: Shapes, scheme: Scheme
) -> dict[str, QuantisedTensor]:
    """The matrices that are quantised. Their parts leave `stored`."""
    read = _FORMATS[scheme.method]
    matrices = (name for name, shape in shapes.items() if len(shape) == 2)
    each = (StoredParts(stored, name, shapes[name], scheme) for name in matrices)
    found = {parts.name: read(parts) or _fp8(parts) for parts in each}  # Any method may mix in FP8.
    return {name: tensor for name, tensor in found.items() if tensor}


def _awq(parts: StoredParts) -> QuantisedTensor | None:
    if not parts.dtype("qweight"):
        return None
    words = _words(parts.outputs, 4)
    codes = parts.take("qweight", _WORDS, (parts.inputs, words)).transposed()
    scales = parts.by_block("scales", transposed=True)
    zeros = parts.take("qzeros", _WORDS, (scales.tensor.shape[1], words)).transposed()

    def read(rows: RowIndex) -> Levels:
        levels, zero = (_down(one, rows, _AWQ_PLACES) for one in (codes, zeros))
        return Levels(levels, scales.read(rows), zero, parts.groups(scales))

    return parts.matrix(read, parts.coding(_with_zeros(4), scales))


def _gptq(parts: StoredParts) -> QuantisedTensor | None:
    if not parts.dtype("qweight"):
        return None
    widths = {_words(parts.inputs, bits): bits for bits in (4, 8)}
    codes = parts.take("qweight", _WORDS, *((n, parts.outputs) for n in widths)).transposed()
    bits, scales = widths[codes.shape[1]], parts.by_block("scales", transposed=True)
    shape = scales.tensor.shape[1], _words(parts.outputs, bits)
    zeros = parts.take("qzeros", _WORDS, shape).transposed()
    order = parts.take("g_idx", _WORDS, (parts.inputs,)) if parts.dtype("g_idx") else None
    # The ones were taken from whole words, so a zero of 0 borrowed from its neighbour.
    ones = 0xFFFF_FFFF // (2**bits - 1) if parts.scheme.zeros_less_one else 0

    def read(rows: RowIndex) -> Levels:
        levels = _across(codes, rows, bits)[:, : parts.inputs]
        zero = _down(zeros, rows, range(32 // bits), ones)
        return Levels(levels, scales.read(rows), zero, parts.groups(scales, order))

    coding = parts.coding(_with_zeros(bits), scales, act_order=parts.scheme.act_order)
    return parts.matrix(read, coding)


def _fp8(parts: StoredParts) -> QuantisedTensor | None:
    if parts.dtype("weight") != "F8_E4M3":
        return None
    values = parts.take("weight", ["F8_E4M3"], (parts.outputs, parts.inputs))
    scales = parts.by_block(_scales_name(parts), [*ITEM_BYTES, *EXPONENTS])
    parts.drop("weight_zero_point")

    def read(rows: RowIndex) -> Levels:
        return Levels(values.rows(rows), scales.read(rows), None, parts.groups(scales))

    return parts.matrix(read, parts.coding(Coding(8, e4m3=True), scales))


def _compressed_tensors(parts: StoredParts) -> QuantisedTensor | None:
    """Its integers are signed. Those in words have half of their range added."""
    outputs, inputs = parts.outputs, parts.inputs
    if parts.dtype("weight_packed") == "U8":
        return _fp4(parts, "weight_packed", "weight_global_scale", divides=True)
    if parts.dtype("weight_packed"):
        widths = {_words(inputs, bits): bits for bits in (4, 8)}
        codes = parts.take("weight_packed", _WORDS, *((outputs, n) for n in widths))
        bits = widths[codes.shape[1]]
        parts.drop("weight_shape")
    elif parts.dtype("weight") == "I8":
        codes, bits = parts.take("weight", ["I8"], (outputs, inputs)), 8
    else:
        return None
    scales, half = parts.by_block("weight_scale"), 2 ** (bits - 1)
    signed = packed = order = None
    if parts.dtype(name := "weight_zero_point") == "I8":
        signed = parts.by_block(name, ["I8"])
    elif parts.dtype(name):
        packed = parts.take(name, _WORDS, (_words(outputs, bits), scales.tensor.shape[1]))
    if parts.dtype("weight_g_idx"):
        order = parts.take("weight_g_idx", _WORDS, (inputs,))

    def read(rows: RowIndex) -> Levels:
        levels = _across(codes, rows, bits)[:, :inputs]
        if codes.dtype == "I8":
            levels = levels ^ np.uint8(half)
        zeros: Bytes | Floats | None = half + signed.read(rows) if signed else None
        if packed:
            zeros = _down(packed, rows, range(32 // bits))
        return Levels(levels, scales.read(rows), zeros, parts.groups(scales, order))

    kind = _with_zeros(bits) if signed or packed else Coding(bits, zero=half)
    return parts.matrix(read, parts.coding(kind, scales, act_order=bool(order)))


def _mxfp4(parts: StoredParts) -> QuantisedTensor | None:
    if not parts.dtype("blocks"):
        return None
    blocks = parts.take("blocks", ["U8"], (parts.outputs, _words(parts.inputs, 1), 16))
    scales = parts.take("scales", ["U8"], blocks.shape[:2])

    def read(rows: RowIndex) -> Codes:
        stored = blocks[_run(rows)].read()
        codes = _nibbles(stored.reshape(len(stored), -1))[:, : parts.inputs]
        ones = constant_scales(MXFP4, codes.shape)
        return Codes(codes, ones, scale_steps=scales.rows(rows))

    return parts.matrix(read, MXFP4)


def _floats(parts: StoredParts) -> QuantisedTensor | None:
    """FP8 or FP4, as ModelOpt and DeepSeek store them. One model may have both."""
    is_fp4 = parts.dtype("weight") in _PAIRS
    return _fp4(parts, "weight", "weight_scale_2", divides=False) if is_fp4 else _fp8(parts)


def _fp4(parts: StoredParts, name: str, scale_name: str, *, divides: bool) -> QuantisedTensor:
    """NVFP4, which has a scale for the whole matrix, or MXFP4 if the steps are bare exponents."""
    coding = MXFP4 if parts.dtype(_scales_name(parts)) in EXPONENTS else NVFP4
    pairs = parts.take(name, _PAIRS, (parts.outputs, ceil_div(parts.inputs, 2)))
    groups = ceil_div(parts.inputs, coding.group)
    steps = parts.take(_scales_name(parts), ["F8_E4M3", *EXPONENTS], (parts.outputs, groups))
    whole = None
    if coding is NVFP4:
        scale = parts.take(scale_name, ITEM_BYTES, (), (1,))
        whole = BlockValues(scale.reshaped(1, 1), (parts.outputs, parts.inputs))

    def read(rows: RowIndex) -> Codes:
        codes, fields = _nibbles(pairs.rows(rows))[:, : parts.inputs], steps.rows(rows)
        scale = whole.read(rows) if whole else np.ones(1, np.float32)
        if (fields >> coding.scale_steps.bits).any() or (divides and not scale.all()):
            raise SetupError(f"{parts.name} has a scale that is not positive; {MISMATCH}")
        scales = constant_scales(coding, codes.shape, np.reciprocal(scale) if divides else scale)
        return Codes(codes, scales, scale_steps=fields)

    return parts.matrix(read, coding)


def _scales_name(parts: StoredParts) -> str:
    """Despite the name, `weight_scale_inv` multiplies too."""
    return "weight_scale_inv" if parts.dtype("weight_scale_inv") else "weight_scale"


def _run(rows: RowIndex) -> slice:
    """For a format whose rows do not lie apart."""
    if not isinstance(rows, slice):
        raise SetupError(
            "a table of embeddings is quantised in a way that packs several rows together; "
            "use a copy of the model that has it in bf16, FP8 or FP4"
        )
    return rows


def _with_zeros(bits: int) -> Coding:
    return Coding(bits, offset_steps=Steps(bits))


def _words(count: int, bits: int) -> int:
    return ceil_div(count * bits, 32)


def _across(words: PlainTensor, rows: RowIndex, bits: int) -> Bytes:
    """Unpacks words that each hold part of a row, from the low bits up."""
    stored = words.rows(rows).view(np.uint8)
    return stored if bits == 8 else _nibbles(stored)


def _nibbles(stored: Bytes) -> Bytes:
    """The low one of each byte comes first."""
    pairs = stored.astype("<u2")
    return np.asarray((pairs | pairs << 4) & 0x0F0F).view(np.uint8)


def _down(words: PlainTensor, rows: RowIndex, places: Sequence[int], add: int = 0) -> Bytes:
    """Unpacks words that each hold part of a column. `rows` starts where a word does."""
    rows, bits = _run(rows), 32 // len(places)
    stored = words[rows.start // len(places) : _words(rows.stop, bits)].read() + np.uint32(add)
    shifts = bits * np.array(places, np.uint32)[:, None]
    levels: Bytes = (stored[:, None] >> shifts).astype(np.uint8)
    return levels.reshape(-1, stored.shape[1])[: rows.stop - rows.start] & np.uint8(2**bits - 1)


_FORMATS: dict[str, Callable[[StoredParts], QuantisedTensor | None]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _floats,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _mxfp4,
    "modelopt": _floats,
}
