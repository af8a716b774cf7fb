"""The tiles that a matmul may use. They differ in speed alone."""

import functools
from typing import NamedTuple

import torch

from tokenmill.backends.torch.kernels.launch import Chip, chip
from tokenmill.backends.torch.kernels.tuning import choose_variant
from tokenmill.backends.torch.packing import Packing
from tokenmill.host import ceil_div

DECODE_ROWS = 64  # A tile of up to so many rows is bound by reading its weights.
# Two such programs then fit on one of Hopper's SMs, so the next kernel's can start early.
DECODE_SHARED_BYTES = 110_000
_PREFETCH_LINES = 512  # Of 128 bytes. For two programs on each SM, a third of an H100's L2 cache.


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int = 5  # The steps whose loads are in flight, if shared memory has room.
    prefetch: int = 0  # The lines of its weights that a program asks for before its turn.


# For up to so many rows, from the largest tile down.
_TILES = {
    16: [Tile(16, 64, 128, 4), Tile(16, 32, 256, 4), Tile(16, 16, 256, 2)],
    64: [Tile(64, 128, 64, 4), Tile(64, 64, 64, 4, 6), Tile(64, 32, 128, 4)],
    128: [
        Tile(128, 256, 64, 8),
        Tile(128, 128, 64, 8),
        Tile(128, 64, 128, 4),
        Tile(64, 64, 128, 4),
    ],
}


def choose_tile(
    kernel: str,
    rows: int,
    shape: tuple[int, int],
    packing: Packing | None,
    device: torch.device,
    *,
    lean: bool,
) -> Tile:
    """`shape` is the weights'. A `lean` kernel has a 16-bit result, and adds nothing to it."""
    case, variants = _variants(kernel, rows, shape, packing, chip(device), lean)
    return choose_variant(case, variants, device)


@functools.lru_cache(4096)
def _variants(
    kernel: str, rows: int, shape: tuple[int, int], packing: Packing | None, gpu: Chip, lean: bool
) -> tuple[str, list[Tile]]:
    """The default is the largest tile that gives most processors one."""
    outputs, inputs = shape
    widest = 256 if lean and not packing else 128  # The others need shared memory for more.
    tiles = next((tiles for most, tiles in _TILES.items() if rows <= most), _TILES[128])
    tiles = [tile for tile in tiles if tile.columns <= widest]
    for default in tiles:
        count = ceil_div(rows, default.rows) * ceil_div(outputs, default.columns)
        if count >= 0.7 * gpu.processors:
            break
    others = [default._replace(depth=default.depth // 2, stages=8), default._replace(stages=3)]
    if 16 < rows <= 32:
        others += [tile._replace(rows=32) for tile in _TILES[16]]
    variants = []
    for tile in default, *tiles, *others:
        room = gpu.shared_bytes
        if rows <= DECODE_ROWS:  # Triton 3.6 keeps a float32 result beside the stages.
            room = min(room, DECODE_SHARED_BYTES - (not lean) * 4 * tile.rows * tile.columns)
            tile = tile._replace(prefetch=_PREFETCH_LINES)
        variants.append(_fitted(tile, packing, room))
    bits = round(32 * packing.words / inputs, 2) if packing else 16
    case = f"{kernel} of {1 << (rows - 1).bit_length()} rows, {outputs} x {inputs} in {bits} bits"
    return case + ", lean" * lean, list(dict.fromkeys(variants))


def _fitted(tile: Tile, packing: Packing | None, shared_bytes: int) -> Tile:
    """With no more stages than fit. Decoded weights may pass through shared memory too."""
    row_bytes, room = 2 * tile.depth, shared_bytes - 1024
    if packing:
        room -= tile.columns * row_bytes
        planes = packing.planes.values()
        row_bytes = sum(4 * ceil_div(tile.depth * one.bits, 32 * one.cover) for one in planes)
    stage = 2 * tile.rows * tile.depth + tile.columns * row_bytes
    return tile._replace(stages=min(room // stage, tile.stages))
