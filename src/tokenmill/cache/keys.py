"""A block's key is a hash of its tokens and of all that came before them."""

import hashlib
from array import array
from collections.abc import Sequence


def root_key(model: str, salt: str | None, adapter: str | None = None) -> bytes:
    """What the first block of a sequence follows."""
    fields = {"model": model, "salt": salt, "adapter": adapter}
    return hashlib.sha256(ascii(fields).encode()).digest()


def block_key(parent: bytes, tokens: Sequence[int], media: Sequence[tuple[int, str]] = ()) -> bytes:
    """`media` has the position and hash of each image that starts in the block."""
    tail = b"media" + ascii(media).encode() if media else b""
    return hashlib.sha256(b"block" + parent + array("I", tokens).tobytes() + tail).digest()
