"""Latent attention's `kv_b_proj`, as the two matrices that are multiplied head by head."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokenmill.weights.coding import Bytes, Codes, Floats
from tokenmill.weights.tensor import ITEM_BYTES, Shapes, Tensor, files_of

_KEYS, _VALUES, _BOTH = (f"{x}_b_proj.weight" for x in ("k", "v", "kv"))


@dataclass(frozen=True)
class HeadsPart:
    """The rows of each head's keys, transposed, or those of its values."""

    whole: Tensor
    heads: int
    key_dim: int
    is_keys: bool
    coding = None

    @property
    def shape(self) -> tuple[int, ...]:
        rows, latent = self.whole.shape
        if self.is_keys:
            return self.heads * latent, self.key_dim
        return rows - self.heads * self.key_dim, latent

    @property
    def dtype(self) -> str:
        return self.whole.dtype

    @property
    def file(self) -> Path | None:
        return self.whole.file

    @property
    def files(self) -> frozenset[Path]:
        return files_of(self.whole)

    def slices(self) -> Iterator[tuple[int, Bytes]]:
        items = np.concatenate([rows for _, rows in self.whole.slices()])
        items = items.view(f"u{ITEM_BYTES[self.dtype]}").reshape(
            self.heads, -1, self.whole.shape[1]
        )
        keys, values = np.split(items, [self.key_dim], 1)
        part = keys.swapaxes(1, 2) if self.is_keys else values
        yield 0, np.ascontiguousarray(part).reshape(self.shape).view(np.uint8)

    def floats(self) -> Floats:
        raise TypeError("only a vector has these")

    def codes(self) -> Iterator[tuple[int, Codes]]:
        raise TypeError("only a quantised tensor has codes")


def as_stored(shapes: Shapes) -> Shapes:
    """With `kv_b_proj` in place of each pair."""
    stored = dict(shapes)
    for name, heads, key_dim in _layers(shapes):
        del stored[name + _KEYS]
        rows, latent = stored.pop(name + _VALUES)
        stored[name + _BOTH] = heads * key_dim + rows, latent
    return stored


def stored_name(name: str) -> str:
    return re.sub(r"(?<=\.)[kv]_b_proj\.weight$", _BOTH, name)


def split_latents(tensors: dict[str, Tensor], shapes: Shapes) -> None:
    for name, heads, key_dim in _layers(shapes):
        whole = tensors.pop(name + _BOTH)
        for part in _KEYS, _VALUES:
            tensors[name + part] = HeadsPart(whole, heads, key_dim, part == _KEYS)


def _layers(shapes: Shapes) -> Iterator[tuple[str, int, int]]:
    """The start of each one's names, its heads, and the size of a key."""
    for name in (name.removesuffix(_KEYS) for name in shapes if name.endswith(f".{_KEYS}")):
        rows, key_dim = shapes[name + _KEYS]
        yield name, rows // shapes[name + _VALUES][1], key_dim
