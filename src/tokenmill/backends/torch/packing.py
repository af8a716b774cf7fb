"""How a quantised matrix lies on the device: a row of int32 words for each output.

A row holds the parts of its `Codes` one after another, each at its own width, so it decodes to
exactly the file's numbers. `kernels/decoding.py` reads it.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import pad

from tokenmill.host import ceil_div
from tokenmill.weights.coding import E4M3, Codes, Coding, grid

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_GROUP = 64  # Of the inputs that share a scale and an offset, in what we quantise.
_LOAD_WORDS = 4  # Rows and their codes start on a multiple, for the widest loads.


@dataclass(frozen=True)
class Plane:
    """A run of a row's words. Its fields fill a word from the low bits up.

    A field stands for `times` its value, `plus` a constant.
    """

    start: int
    words: int
    bits: int  # Of a field: a power of two.
    cover: int  # The inputs that share a field.
    form: str = "integer"  # Or e4m3, e8m0, or one of `FLOATS`.
    times: float = 1
    plus: float = 0


@dataclass(frozen=True)
class Packing:
    """Where a row's planes are. They have the names and meanings of the parts of `Codes`."""

    inputs: int
    words: int
    zero: int
    high_shift: int  # Where the high bits go in a code.
    book: int  # The coding's, a byte for each entry from the lowest. 0 if it has none.
    low: Plane
    scales: Plane
    high: Plane | None = None
    offsets: Plane | None = None
    scale_steps: Plane | None = None
    offset_steps: Plane | None = None

    @property
    def planes(self) -> dict[str, Plane]:
        return {name: plane for name, plane in vars(self).items() if isinstance(plane, Plane)}


def rounded_coding(bits: int) -> Coding:
    """That of `quantise`."""
    return Coding(bits, _GROUP, _GROUP, "BF16", has_offsets=True)


@functools.cache
def packing_of(coding: Coding, inputs: int) -> Packing:
    planes: dict[str, Plane] = {}

    def add(name: str, bits: int, cover: int, form: str, times: float = 1, plus: float = 0) -> None:
        start, bits = sum(plane.words for plane in planes.values()), 1 << (bits - 1).bit_length()
        words = ceil_div(ceil_div(inputs, cover) * bits, 32)
        words += -words % _LOAD_WORDS if cover == 1 else 0
        planes[name] = Plane(start, words, bits, cover, form, times, plus)

    add("low", coding.bits, 1, "e4m3" if coding.e4m3 else "integer")
    if coding.high_bits and not (coding.book and coding.bits == 4):  # Then `low` has room for it.
        add("high", coding.high_bits, 16 // coding.bits if coding.shares_high else 1, "integer")
    for name in ("scales", "offsets")[: 1 + coding.has_offsets]:
        add(name, 8 * FLOATS[coding.dtype].itemsize, coding.span, coding.dtype)
    for name, steps in ("scale_steps", coding.scale_steps), ("offset_steps", coding.offset_steps):
        if steps.bits:
            add(name, steps.bits, coding.group, steps.form, steps.times, steps.plus)
    words = ceil_div(sum(plane.words for plane in planes.values()), _LOAD_WORDS) * _LOAD_WORDS
    book = int.from_bytes(bytes(coding.book), "little")
    return Packing(inputs, words, coding.zero, 3 if book else coding.bits, book, **planes)


def pack(codes: Codes, coding: Coding, inputs: int, device: torch.device) -> torch.Tensor:
    """A grid's entries take the place of their indices."""
    packing = packing_of(coding, inputs)
    if coding.grid:
        codes = codes._replace(low=grid(coding.grid)[codes.low].reshape(len(codes.low), -1))
    if codes.high is not None and not packing.high:
        codes = codes._replace(low=codes.low | codes.high * np.uint8(2**packing.high_shift))
    parts = {name: torch.tensor(getattr(codes, name), device=device) for name in packing.planes}
    return _rows(parts, packing)


def quantise(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Packs each weight as the nearest of even steps over its group's range."""
    groups = pad(values.float(), (0, -values.shape[1] % _GROUP)).unflatten(1, (-1, _GROUP))
    offset, steps = groups.amin(2, keepdim=True).bfloat16(), 2**bits - 1
    scale = ((groups.amax(2, keepdim=True) - offset) / steps).bfloat16()
    codes = ((groups - offset) / scale).nan_to_num().round().clamp(0, steps).byte().flatten(1)
    parts = {"low": codes[:, : values.shape[1]], "scales": scale[..., 0], "offsets": offset[..., 0]}
    return _rows(parts, packing_of(rounded_coding(bits), values.shape[1]))


def _rows(parts: dict[str, torch.Tensor], packing: Packing) -> torch.Tensor:
    rows = parts["low"].new_zeros(len(parts["low"]), 4 * packing.words)
    for name, plane in packing.planes.items():
        fields = parts[name]
        if plane.form in FLOATS:
            fields = fields.to(FLOATS[plane.form]).flatten().view(torch.uint8).view(len(rows), -1)
        each = max(1, 8 // plane.bits)
        for place in range(each):
            some = fields[:, place::each] << place * plane.bits
            rows[:, 4 * plane.start :][:, : some.shape[1]] |= some
    return rows.view(torch.int32)


def unpack(rows: torch.Tensor, packing: Packing) -> torch.Tensor:
    """The weights in float32, by plain torch."""
    e4m3 = torch.tensor(E4M3, device=rows.device)

    def fields(plane: Plane) -> torch.Tensor:
        words = rows[:, plane.start : plane.start + plane.words]
        if plane.form in FLOATS:
            values = words.view(FLOATS[plane.form])
        else:
            shifts = torch.arange(0, 32, plane.bits, dtype=torch.int32, device=rows.device)
            values = words[..., None] >> shifts & 2**plane.bits - 1
        return values.flatten(1).repeat_interleave(plane.cover, 1)[:, : packing.inputs]

    def numbers(plane: Plane | None) -> torch.Tensor | float:
        if plane is None:
            return 1.0
        values = e4m3[fields(plane)] if plane.form == "e4m3" else fields(plane)
        values = (values << 23).view(torch.float32) if plane.form == "e8m0" else values.float()
        return values * plane.times + plane.plus

    codes = fields(packing.low)
    if packing.high:
        codes = codes | fields(packing.high) << packing.high_shift
    if packing.book:
        codes = codes.new_tensor(list(packing.book.to_bytes(16, "little")))[codes]
    values = (e4m3[codes] if packing.low.form == "e4m3" else codes.float()) - packing.zero
    if packing.offset_steps and not packing.offsets:
        values -= numbers(packing.offset_steps)
    values *= numbers(packing.scales) * numbers(packing.scale_steps)
    if packing.offsets:
        values += numbers(packing.offsets) * numbers(packing.offset_steps)
    return values
