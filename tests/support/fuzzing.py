"""Seeded ways to spoil bytes and JSON."""

import copy

import pytest

EDGES = [0, 1, -1, 2, 255, 2**16, 2**31 - 1, 2**31, 2**32, 2**63 - 1, 2**63, 2**64, 10**30]


def quick_and_long(quick, long):
    """Gives the test `rounds`."""
    return pytest.mark.parametrize("rounds", [quick, pytest.param(long, marks=pytest.mark.slow)])


def spoiled_bytes(data, rng, within=None):
    """With a few changes that start in its first `within` bytes."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, size = rng.randrange(min(within or len(data), len(data)) or 1), rng.choice([1, 4, 8])
        other = rng.randrange(len(data) or 1)
        edge = (rng.choice(EDGES) % 256**size).to_bytes(size, "little")
        changes = [
            (size, rng.randbytes(size)),
            (size, edge),
            (size, edge),
            (size, data[other : other + size]),
            (0, data[other : other + size]),
            (size, b""),
            (len(data), b""),
        ]
        removed, added = rng.choice(changes)
        data[at : at + removed] = added
    return bytes(data)


def junk(rng, words, depth=2):
    """Any JSON. Its keys and strings are mostly from `words`, so that it gets past a first look."""
    kind = rng.randrange(6 if depth else 4)
    if kind < 4:
        floats = [0.5, -0.0, 1e-320, 1e308, float("nan"), float("inf")]
        texts = ["", "\0", "\ud800", "é" * 300, "9" * 5000, "{", "{}"]
        return rng.choice([[None, True, False, *floats], EDGES, texts, words][kind])
    inner = [junk(rng, words, depth - 1) for _ in range(rng.randrange(4))]
    return inner if kind == 4 else {rng.choice(words): value for value in inner}


def places(value):
    """Each container within it, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def spoiled_json(value, rng, words):
    """With one value dropped, replaced by junk or by another of its own, or given a neighbour."""
    if not (every := list(places(value := copy.deepcopy(value)))):
        return junk(rng, words)
    (holder, key), (source, name) = rng.choices(every, k=2)
    new = copy.deepcopy(source[name]) if rng.random() < 0.25 else junk(rng, words)
    match rng.randrange(6):
        case 0:
            del holder[key]
        case 1 if isinstance(holder, dict):
            holder[rng.choice(words)] = new
        case _:
            holder[key] = new
    return value
