"""Latent attention's `kv_b_proj`, as the two matrices that are multiplied head by head."""

import re
from collections.abc import Iterator

import numpy as np

from tokenmill.weights.coding import Bytes
from tokenmill.weights.tensor import ITEM_BYTES, Shapes, Tensor

_KEYS, _VALUES, _BOTH = (f"{x}_b_proj.weight" for x in ("k", "v", "kv"))


class HeadsPart(Tensor):
    """The rows of each head's keys, transposed, or those of its values."""

    def __init__(self, whole: Tensor, heads: int, key_dim: int, is_keys: bool) -> None:
        self._whole, self._heads, self._key_dim, self._is_keys = whole, heads, key_dim, is_keys
        rows, latent = whole.shape
        self.shape = (heads * latent, key_dim) if is_keys else (rows - heads * key_dim, latent)
        self.dtype, self.files = whole.dtype, whole.files

    def slices(self) -> Iterator[tuple[int, Bytes]]:
        stored = np.concatenate([rows for _, rows in self._whole.slices()])
        items = stored.view(f"u{ITEM_BYTES[self.dtype]}")
        by_head = items.reshape(self._heads, -1, items.shape[1])
        keys, values = np.split(by_head, [self._key_dim], 1)
        part = keys.swapaxes(1, 2) if self._is_keys else values
        yield 0, np.ascontiguousarray(part).reshape(self.shape).view(np.uint8)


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
