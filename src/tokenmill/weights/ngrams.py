"""The numbers of Qwen4's n-gram hash. `index` counts the layers that have a table."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

DEFAULTS = {
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "seed": 1234,
}


def multipliers(vocabulary: int, count: int, seed: int, index: int) -> tuple[int, ...]:
    """Odd numbers from SplitMix64, whose products with any token fit in 63 bits."""
    found, bound = [], max(1, (2**63 - 1) // vocabulary // 2)
    for step in range(2, count + 2):
        bits = (seed + 10_007 * index + step * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            bits = (bits ^ bits >> shift) * factor % 2**64
        found.append(2 * (bits % bound) + 1)
    return tuple(found)


def head_sizes(least: int, heads: int, index: int) -> tuple[int, ...]:
    """Each head of each table has the next prime."""
    numbers = itertools.count(max(least, 2))
    primes = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return tuple(itertools.islice(primes, index * heads, (index + 1) * heads))


def hash_buffers(config: Mapping[str, Any], index: int) -> dict[str, list[int]]:
    """What transformers saves beside a table, for a config that the model has accepted."""
    length, heads, least, seed = (
        default if config.get(name) is None else config[name] for name, default in DEFAULTS.items()
    )
    sizes = head_sizes(least, (length - 1) * heads, index)
    return {
        "layer_multipliers": [*multipliers(config["vocab_size"], length, seed, index)],
        "ngram_heads_vocab_sizes": [*sizes],
        "ngram_heads_offsets": [*itertools.accumulate(sizes[:-1], initial=0)],
    }
