"""Decodes quantised rows as `packing.unpack` does, with no type that sm_80 lacks.

Every load is of int32. After a narrower one, or a `tl.join`, Triton would shuffle the inputs of a
small tile and not those of a large one, so their sums would differ. `compile_kernels.py` checks.
"""

import torch
import triton
import triton.language as tl

from tokenmill.backends.torch.kernels.launch import launch, take_turn
from tokenmill.backends.torch.weights import Part
from tokenmill.host import ceil_div

_LOOK_UP_DEPTH = 1024


def look_up(table: Part, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not (packing := table.packing):
        return table.values.index_select(0, ids)
    out = torch.empty(len(ids), packing.inputs, dtype=dtype, device=ids.device)
    grid = len(ids), ceil_div(packing.inputs, _LOOK_UP_DEPTH)
    launch(_look_up, ids.device, grid, table.values, ids, out, packing, _LOOK_UP_DEPTH)
    return out


@triton.jit(do_not_specialize_on_alignment=["ids"])
def _look_up(
    words: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    PACKING: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, step = tl.program_id(0).to(tl.int64), tl.program_id(1)
    take_turn(EARLY)
    values = decode(words, tl.load(ids + row + tl.arange(0, 1)), step, PACKING, DEPTH)
    inputs = step * DEPTH + tl.arange(0, DEPTH)[None, :]
    tl.store(out + row * PACKING.inputs + inputs, values, inputs < PACKING.inputs)


@triton.jit
def decode(
    words: tl.tensor, rows: tl.tensor, step: tl.tensor, PACKING: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """[rows, DEPTH] in float32, from input `step * DEPTH`. Those past the last are finite.

    It is written for each weight. The compiler does once what a thread's weights share.
    """
    starts = words + rows.to(tl.int64)[:, None] * PACKING.words
    codes = _fields(starts, step, PACKING, "low", DEPTH)
    if PACKING.high is not None:
        codes |= _fields(starts, step, PACKING, "high", DEPTH) << PACKING.high_shift
    if PACKING.book:
        first = tl.full((), PACKING.book % 2**64, tl.uint64)
        entries = tl.where(codes < 8, first, tl.full((), PACKING.book // 2**64, tl.uint64))
        codes = (entries >> ((codes & 7) * 8).to(tl.uint64)).to(tl.int32) & 255
    values = _e4m3(codes) if PACKING.low.form == "e4m3" else _integer(codes, PACKING.zero)
    scales = _numbers(starts, step, PACKING, "scales", DEPTH)
    if PACKING.scale_steps is not None:
        scales *= _numbers(starts, step, PACKING, "scale_steps", DEPTH)
    if PACKING.offsets is not None:
        offsets = _numbers(starts, step, PACKING, "offsets", DEPTH)
        if PACKING.offset_steps is not None:
            offsets *= _numbers(starts, step, PACKING, "offset_steps", DEPTH)
        values = tl.fma(values, scales, offsets)  # Such a coding's products are exact anyway.
    elif PACKING.offset_steps is not None:
        values = (values - _numbers(starts, step, PACKING, "offset_steps", DEPTH)) * scales
    else:
        values *= scales
    return values


@triton.jit
def _fields(
    starts: tl.tensor,
    step: tl.tensor,
    PACKING: tl.constexpr,
    NAME: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Each input's field of a plane."""
    PLANE: tl.constexpr = getattr(PACKING, NAME)
    SPAN: tl.constexpr = PLANE.cover * 32 // PLANE.bits  # The inputs that a word serves.
    if SPAN <= DEPTH:
        places = step * (DEPTH // SPAN) + tl.arange(0, DEPTH // SPAN)[None, :]
        within = tl.arange(0, SPAN)
    else:
        places = step // (SPAN // DEPTH) + tl.arange(0, 1)[None, :]
        within = step % (SPAN // DEPTH) * DEPTH + tl.arange(0, DEPTH)
    words = tl.load(starts + PLANE.start + places, places < PLANE.words, 0)
    # A reshape passes the load's layout on, so a thread decodes neighbours. Other planes follow it.
    words = words.reshape(words.shape[0], words.shape[1], 1) if NAME == "low" else words[:, :, None]
    fields = words >> (within // PLANE.cover * PLANE.bits)[None, None, :]
    if PLANE.bits < 32:
        fields &= 2**PLANE.bits - 1
    return fields.reshape(starts.shape[0], DEPTH)


@triton.jit
def _numbers(
    starts: tl.tensor,
    step: tl.tensor,
    PACKING: tl.constexpr,
    NAME: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """What each input's field stands for."""
    PLANE: tl.constexpr = getattr(PACKING, NAME)
    fields = _fields(starts, step, PACKING, NAME, DEPTH)
    if PLANE.form == "integer":
        values = _integer(fields, 0)
    elif PLANE.form == "e4m3":
        values = _e4m3(fields)
    elif PLANE.form == "F16":
        values = _float16(fields)
    else:  # The other forms are a float32's top bits, and e8m0 has no sign.
        SHIFT: tl.constexpr = 23 if PLANE.form == "e8m0" else 32 - PLANE.bits
        values = (fields << SHIFT).to(tl.float32, bitcast=True)
    if PLANE.times != 1:
        values *= PLANE.times
    if PLANE.plus != 0:
        values += PLANE.plus
    return values


@triton.jit
def _integer(fields: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    """A field goes into the mantissa of 2**23, which is quicker than a conversion."""
    return (fields | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + ZERO)


@triton.jit
def _e4m3(fields: tl.tensor) -> tl.tensor:
    """Its bits, moved into a float16, give a 256th of it. The addition carries the sign up."""
    return _float16((fields + (fields & 128)) << 7) * 256


@triton.jit
def _float16(fields: tl.tensor) -> tl.tensor:
    return fields.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
