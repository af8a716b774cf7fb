"""Tells checkpoints apart."""

import hashlib

from xxhash import xxh3_128

from tokenmill.weights.tensor import Tensors


def by_vectors(settings: object, tensors: Tensors) -> str:
    """Quick, but blind to a merged adapter."""
    vectors = (one.floats().tobytes() for _, one in sorted(tensors.items()) if len(one.shape) == 1)
    return hashlib.sha256(repr(settings).encode() + b"".join(vectors)).hexdigest()[:16]


def by_matrices(settings: object, tensors: Tensors) -> str:
    """It reads them all. Random weights follow from their shapes."""
    hash = xxh3_128(repr(settings).encode())
    for name, tensor in sorted(tensors.items()):
        hash.update(repr((name, tensor.shape, tensor.dtype)).encode())
        for _, rows in tensor.slices() if tensor.file and len(tensor.shape) == 2 else ():
            hash.update(rows.data)
    return hash.hexdigest()
