"""Writes a file's own codes into panels, as csrc/coding.h lays them out."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.native._kernels import MAX_GROUP, PANEL, UNIT
from tokenmill.backends.native.machine import Words
from tokenmill.host import ceil_div
from tokenmill.weights.coding import Bytes, Codes, Coding
from tokenmill.weights.tensor import to_bf16

_Part = NDArray[Any]


def write_codes(codes: Codes, coding: Coding, columns: NDArray[np.int64], panels: Words) -> None:
    """Row `i` goes to `columns[i]`. Rows that are narrower than the panels are padded."""
    rows, start = len(codes.low), 0
    panel, column = np.divmod(columns[:rows], PANEL)
    memory = panels.reshape(len(panels), -1).view(np.uint8)
    for blocks, some in _runs_of_blocks(codes, coding):
        parts = [part.reshape(rows, blocks, -1) for part in _parts(some, coding)]
        sizes = [part[0, 0].nbytes * PANEL for part in parts]
        end = start + blocks * sum(sizes)
        places = np.split(
            memory[:, start:end].reshape(len(panels), blocks, -1), np.cumsum(sizes), 2
        )
        for part, place in zip(parts, places, strict=False):
            place.view(part.dtype).reshape(*place.shape[:2], -1, PANEL)[panel, :, :, column] = part
        start = end


def _runs_of_blocks(codes: Codes, coding: Coding) -> Iterator[tuple[int, Codes]]:
    """The whole blocks of each row, and then a short last one: their count, and one to a row."""
    entry = 16 // coding.bits if coding.grid else 1
    run, block = max(coding.group, UNIT), MAX_GROUP // coding.span * coding.span
    whole, rest = divmod(ceil_div(codes.low.shape[1] * entry, run) * run, block)
    # The inputs that an item of each part covers.
    covers = (
        entry,
        coding.span,
        entry if coding.shares_high else 1,
        coding.span,
        *[coding.group] * 2,
    )

    def cut(part: _Part, cover: int, first: int, blocks: int, inputs: int) -> _Part:
        items = ceil_div(inputs, cover)
        some = part[:, first // cover :][:, : blocks * items]
        if missing := blocks * items - some.shape[1]:
            some = np.pad(some, ((0, 0), (0, missing)))
        return some.reshape(-1, items)

    for first, blocks, inputs in (0, whole, block), (whole * block, 1, rest):
        if blocks and inputs:
            parts = zip(codes, covers, strict=False)
            some: list[Any] = [
                p if p is None else cut(p, n, first, blocks, inputs) for p, n in parts
            ]
            yield blocks, Codes(*some)


def _parts(blocks: Codes, coding: Coding) -> Iterator[_Part]:
    for numbers in blocks.scales, blocks.offsets:
        if numbers is not None and coding.dtype == "BF16":
            yield to_bf16(numbers)
        elif numbers is not None:
            yield numbers.astype(np.float16 if coding.dtype == "F16" else np.float32)
    steps = (blocks.scale_steps, coding.scale_steps), (blocks.offset_steps, coding.offset_steps)
    if fields := [(one, kind.bits) for part, kind in steps if part is not None for one in part.T]:
        yield _bit_fields(fields, np.uint32)
    if coding.grid:
        streams = (blocks.low[:, half::2].T for half in (0, 1))
        halves = [_bit_fields([(one, coding.index_bits) for one in s], np.uint16) for s in streams]
        yield np.stack(halves, 2).view(np.uint32)
    else:
        yield blocks.low if coding.e4m3 else _plane(blocks.low, coding.bits)
    if blocks.high is not None and coding.shares_high:
        yield _bit_fields([(one, 1) for one in blocks.high.T], np.uint32)
    elif blocks.high is not None:
        yield _plane(blocks.high, coding.high_bits)


def _plane(values: Bytes | NDArray[np.uint16], bits: int) -> Words:
    quads = np.ascontiguousarray(values, np.uint8).view(np.uint32).reshape(-1, 8 // bits)
    words: _Part = quads[:, 0]
    for index in range(1, 8 // bits):
        words = words | quads[:, index] << index * bits
    return words


def _bit_fields(fields: list[tuple[_Part, int]], word: type[np.unsignedinteger]) -> _Part:
    """[blocks, words] from each field's value in each block, and its width."""
    width, at = 8 * word().itemsize, 0
    count = ceil_div(sum(bits for _, bits in fields), width)
    words = np.zeros((count, len(fields[0][0])), word)
    for values, bits in fields:
        index, shift = divmod(at, width)
        words[index] |= (wide := values.astype(word)) << shift
        if shift + bits > width:
            words[index + 1] |= wide >> width - shift
        at += bits
    return words.T
