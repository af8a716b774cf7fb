"""A block's key is a hash of its tokens and of all that came before them."""

import hashlib
from array import array
from collections.abc import Sequence


def root_key(model: str, salt: str | None) -> bytes:
    """What the first block of a sequence follows."""
    return hashlib.sha256(ascii({"model": model, "salt": salt}).encode()).digest()


def block_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(b"block" + parent + array("I", tokens).tobytes()).digest()
