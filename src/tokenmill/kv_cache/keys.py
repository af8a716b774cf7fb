"""A block's key is a hash of its tokens and of all that came before them."""

import hashlib
import struct
from array import array
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tokenmill.backends.interface import BLOCK_SIZE

Media = Sequence[tuple[range, str]]  # Each item's place in the prompt, and its hash.


class ExtraKeys(NamedTuple):
    """What tells equal tokens apart, in the terms of the client's request."""

    adapter: str | None = None
    salt: str | None = None
    media: Media = ()


def root_key(model: str, salt: str | None, adapter: str | None = None) -> bytes:
    """What the first block of a sequence follows."""
    fields = {"model": model, "salt": salt, "adapter": adapter}
    return hashlib.sha256(ascii(fields).encode()).digest()


def source_root(root: bytes, source: bytes) -> bytes:
    """The root of a decoder's sequence, whose KV depends on the source with this digest."""
    return hashlib.sha256(b"source" + root + source).digest()


def long_root(root: bytes) -> bytes:
    """The root of a sequence that has outgrown LongRoPE's short context, and so has other KV."""
    return hashlib.sha256(b"long" + root).digest()


def extend_keys(
    keys: list[bytes], root: bytes, tokens: list[int], known: int, media: Media
) -> list[bytes]:
    """Adds those of the full blocks among the first `known` tokens."""
    key, first, size = keys[-1] if keys else root, len(keys), 4 * BLOCK_SIZE
    words = array("I", tokens[first * BLOCK_SIZE : known - known % BLOCK_SIZE]).tobytes()
    blocks = [words[start : start + size] for start in range(0, len(words), size)]
    for place, hash in media:  # An item counts in the block where it starts.
        if 0 <= (index := place.start // BLOCK_SIZE - first) < len(blocks):
            blocks[index] += ascii(("media", place.start, hash)).encode()
    keys += [key := hashlib.sha256(b"block" + key + block).digest() for block in blocks]
    return keys


def shorts(keys: Collection[bytes]) -> Sequence[int]:
    """As routers know blocks, by the last 8 bytes. Two that collide can only misroute a request."""
    return struct.unpack(">" + "24xQ" * len(keys), b"".join(keys))


def short(key: bytes) -> int:
    return shorts([key])[0]
