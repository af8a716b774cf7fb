"""Draws and scores tokens. A program takes one pick, so no other pick can move its bits."""

import struct
from array import array

import torch
import triton
import triton.language as tl

from tokenmill.backends.interface import Draw, SampleRequest
from tokenmill.backends.torch.kernels.launch import launch, take_turn
from tokenmill.backends.torch.staging import upload

# Row, known token or -1, top_k, where its lists start, and the lengths of allowed (or -1), bias and
# seen; repetition penalty, temperature, min_p and top_p; where its mask starts, or -1; the key;
# the first timestamp; and whether it asks for processed scores, and for logits.
_RECORD = struct.Struct("<7i4fiQi2h")
_FIELDS = tl.constexpr(_RECORD.size // 4)
_CHUNK = tl.constexpr(8192)
_NO_DRAW = Draw(None, {}, 1, {}, 0, 0, 0, 1, 0)


def sample(
    logits: torch.Tensor,
    usable: int,
    rows: list[int],
    requests: list[SampleRequest],
    scores: torch.Tensor | None = None,
) -> torch.Tensor:
    results = logits.new_empty(len(requests), 4)
    scratch = logits.new_empty(len(requests), logits.stride(0))
    packed = upload(_pack(rows, requests), logits.device)
    grid, stride = (len(requests),), logits.stride(0)
    shared = logits, packed, scratch, results, stride
    launch(_sample, logits.device, grid, *shared, logits.shape[1], usable, num_warps=32)
    if scores is not None:
        launch(_rescore, logits.device, grid, *shared, scores, usable, num_warps=32)
    return results


def _pack(rows: list[int], requests: list[SampleRequest]) -> "array[int]":
    """The records, and then their masks and lists."""
    records, lists, end = bytearray(), array("i"), len(requests) * _FIELDS.value
    for row, request in zip(rows, requests, strict=True):
        asked, mask = request.token, -1
        token, draw = (-1, asked) if isinstance(asked, Draw) else (asked, _NO_DRAW)
        if draw.mask is not None:
            mask = end + len(lists)
            lists.frombytes(draw.mask)
        records += _RECORD.pack(
            row,
            token,
            draw.top_k,
            end + len(lists),
            -1 if draw.allowed is None else len(draw.allowed),
            len(draw.bias),
            len(draw.seen),
            draw.repetition_penalty,
            draw.temperature,
            draw.min_p,
            draw.top_p,
            mask,
            draw.key,
            draw.timestamps_from,
            request.processed,
            request.logits,
        )
        if draw.allowed or draw.bias or draw.seen:
            lists.extend(draw.allowed or ())
            for values in draw.bias, draw.seen:
                lists.extend(values)
                lists.frombytes(array("f", values.values()).tobytes())
    return array("i", records) + lists


@triton.jit
def _sample(
    logits: tl.tensor,
    requests: tl.tensor,
    scratch: tl.tensor,
    results: tl.tensor,
    stride: tl.tensor,
    size: tl.tensor,
    usable: tl.tensor,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)
    index = tl.program_id(0)
    request = requests + index * _FIELDS
    logits += tl.load(request).to(tl.int64) * stride
    normaliser = _normaliser(logits, size)
    token = tl.load(request + 1)
    if (token < 0) & (tl.abs(normaliser) < float("inf")):
        token = _draw(logits, usable, request, requests, scratch + index.to(tl.int64) * stride)
    logit = tl.load(logits + token, token >= 0, float("nan"))
    results += 4 * index
    tl.store(results, tl.maximum(token, 0))
    tl.store(results + 1, logit - normaliser)
    tl.store(results + 2, 1 + _above(logits, usable, logit, MASS=False))
    tl.store(results + 3, normaliser)


@triton.jit
def _rescore(
    logits: tl.tensor,
    requests: tl.tensor,
    scratch: tl.tensor,
    results: tl.tensor,
    stride: tl.tensor,
    scores: tl.tensor,
    usable: tl.tensor,
    EARLY: tl.constexpr,
) -> None:
    """Scores the tokens of `_sample` again, each in its request's mode, unless it has failed."""
    take_turn(EARLY)
    index = tl.program_id(0).to(tl.int64)
    request = requests + index * _FIELDS
    logits += tl.load(request).to(tl.int64) * stride
    scores += index * usable
    results += 4 * index
    is_processed, as_logits = tl.load(request + 15) & 0xFFFF != 0, tl.load(request + 15) >> 16 != 0
    token, normaliser = tl.load(results).to(tl.int32), tl.load(results + 3)
    is_sound = tl.abs(tl.load(results + 1)) < float("inf")
    if is_sound & is_processed & (tl.load(request + 1) < 0):
        _process(logits, usable, request, requests, scratch + index * stride, as_logits, scores)
    else:
        for first in range(0, usable, _CHUNK):
            at = first + tl.arange(0, _CHUNK)
            value = tl.where(
                is_processed & (at != token), float("-inf"), _chunk(logits, first, usable)
            )
            tl.store(scores + at, value, at < usable)
    tl.debug_barrier()
    if is_sound:
        if as_logits:
            normaliser = tl.zeros((), tl.float32)
        elif is_processed:
            normaliser = _normaliser(scores, usable)
        score = tl.load(scores + token)
        tl.store(results + 1, score - normaliser)
        tl.store(results + 2, 1 + _above(scores, usable, score, MASS=False))
        tl.store(results + 3, normaliser)


@triton.jit
def _draw(
    x: tl.tensor, size: tl.tensor, request: tl.tensor, requests: tl.tensor, scratch: tl.tensor
) -> tl.tensor:
    """The token, or -1 if none can be drawn."""
    x = _ruled(x, size, request, requests, scratch)
    top, token = _largest(x, size)
    if not tl.abs(top) < float("inf"):
        token = -1
    elif _float(tl.load(request + 8)) > 0:
        floor = _weigh(x, size, top, request, scratch)
        key = tl.load((request + 12).to(tl.pointer_type(tl.uint64)))
        token = _race(scratch, size, floor, key)
        top_p = _float(tl.load(request + 10))
        if top_p < 1:
            # A winner that lies in the nucleus is the nucleus's winner too, so nothing is sorted.
            mass = top_p * _above(scratch, size, floor, MASS=True)
            while _above(scratch, size, tl.load(scratch + token), MASS=True) >= mass:
                token = _race(scratch, size, tl.load(scratch + token), key)
    return token


@triton.jit
def _process(
    x: tl.tensor,
    size: tl.tensor,
    request: tl.tensor,
    requests: tl.tensor,
    scratch: tl.tensor,
    as_logits: tl.tensor,
    out: tl.tensor,
) -> None:
    """Writes the logits that `_draw` draws from, with minus infinity for tokens that it cannot."""
    x = _ruled(x, size, request, requests, out)
    top, _ = _largest(x, size)
    temperature, top_p = _float(tl.load(request + 8)), _float(tl.load(request + 10))
    floor = tl.zeros((), tl.float32)
    if temperature > 0:
        floor = _weigh(x, size, top, request, scratch)
        if top_p < 1:
            floor = _top_p_floor(scratch, size, floor, top_p)
    # Taking the largest away first keeps their differences exact at a low temperature.
    shift, divisor = tl.where(as_logits, 0.0, top), tl.where(temperature > 0, temperature, 1.0)
    for first in range(0, size, _CHUNK):
        at = first + tl.arange(0, _CHUNK)
        value = (_chunk(x, first, size) - shift) / divisor
        if floor > 0:
            value = tl.where(_chunk(scratch, first, size) > floor, value, float("-inf"))
        tl.store(out + at, value, at < size)


@triton.jit
def _ruled(
    x: tl.tensor, size: tl.tensor, request: tl.tensor, requests: tl.tensor, out: tl.tensor
) -> tl.tensor:
    """The logits after the draw's rules: `x` if there are none, or else `out`."""
    allowed, biased, seen = tl.load(request + 4), tl.load(request + 5), tl.load(request + 6)
    if (allowed >= 0) | (biased + seen > 0):
        lists = requests + tl.load(request + 3)
        _apply_rules(x, size, lists, allowed, biased, seen, _float(tl.load(request + 7)), out)
        x = out
    if tl.load(request + 11) >= 0:
        for start in range(0, size, _CHUNK):
            at = start + tl.arange(0, _CHUNK)
            kept = tl.load(requests + tl.load(request + 11) + at // 32, at < size) >> at % 32 & 1
            tl.store(
                out + at, tl.where(kept != 0, _chunk(x, start, size), float("-inf")), at < size
            )
        tl.debug_barrier()
        x = out
    if tl.load(request + 14) > 0:
        _prefer_timestamps(x, size, tl.load(request + 14), out)
        x = out
    return x


@triton.jit
def _weigh(
    x: tl.tensor, size: tl.tensor, top: tl.tensor, request: tl.tensor, weights: tl.tensor
) -> tl.tensor:
    """Writes weights, of which the largest is 1. min_p and top_k keep those above the result."""
    temperature = _float(tl.load(request + 8))
    for first in range(0, size, _CHUNK):
        ids = first + tl.arange(0, _CHUNK)
        tl.store(weights + ids, tl.exp((_chunk(x, first, size) - top) / temperature), ids < size)
    tl.debug_barrier()
    floor = _float(tl.maximum(tl.load(request + 9) - 1, 0))
    if tl.load(request + 2) > 0:
        floor = _top_k_floor(weights, size, floor, tl.load(request + 2))
    return floor


@triton.jit
def _apply_rules(
    x: tl.tensor,
    size: tl.tensor,
    lists: tl.tensor,
    allowed: tl.tensor,
    biased: tl.tensor,
    seen: tl.tensor,
    repetition_penalty: tl.tensor,
    out: tl.tensor,
) -> None:
    lanes = tl.arange(0, _CHUNK)
    for first in range(0, size, _CHUNK):
        copy = tl.where(allowed < 0, _chunk(x, first, size), float("-inf"))
        tl.store(out + first + lanes, copy, first + lanes < size)
    tl.debug_barrier()
    for first in range(0, allowed, _CHUNK):
        inside = first + lanes < allowed
        ids = tl.load(lists + first + lanes, inside)
        tl.store(out + ids, tl.load(x + ids, inside), inside)
    tl.debug_barrier()
    lists += tl.maximum(allowed, 0)
    _adjust(out, lists, biased, 1.0, 1.0)
    _adjust(out, lists + 2 * biased, seen, repetition_penalty, -1.0)


@triton.jit
def _prefer_timestamps(x: tl.tensor, size: tl.tensor, first: tl.tensor, out: tl.tensor) -> None:
    """Copies `x`, but not its text if timestamps are together likelier than any token of that."""
    best, _ = _largest(x, first)
    sums = tl.zeros((_CHUNK,), tl.float32)
    for start in range(first, size, _CHUNK):
        value = _chunk(x, start, size)
        sums += tl.where(value > float("-inf"), tl.exp(value - best), 0.0)
    kept_from = tl.where(tl.sum(sums) > 1, first, 0)
    for start in range(0, size, _CHUNK):
        at = start + tl.arange(0, _CHUNK)
        value = tl.where(at >= kept_from, _chunk(x, start, size), float("-inf"))
        tl.store(out + at, value, at < size)
    tl.debug_barrier()


@triton.jit
def _adjust(
    x: tl.tensor, lists: tl.tensor, count: tl.tensor, penalty: tl.tensor, sign: tl.tensor
) -> None:
    """`lists` holds `count` ids, and then what to add to each."""
    for first in range(0, count, _CHUNK):
        at = first + tl.arange(0, _CHUNK)
        ids, change = tl.load(lists + at, at < count), tl.load(lists + count + at, at < count)
        value = tl.load(x + ids, at < count)
        value = tl.where(value > 0, value / penalty, value * penalty)
        tl.store(x + ids, value + sign * _float(change), at < count)
    tl.debug_barrier()


@triton.jit
def _top_k_floor(weights: tl.tensor, size: tl.tensor, floor: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Raises the floor while k weights stay above it. Positive floats sort as their bits do."""
    low, high = floor.to(tl.int32, bitcast=True), tl.full((), 0x3F800000, tl.int32)
    while high - low > 1:
        middle = (low + high) // 2
        count = _above(weights, size, _float(middle), MASS=False)
        low = tl.where(count >= k, middle, low)
        high = tl.where(count <= k, middle, high)
    return _float(low)


@triton.jit
def _top_p_floor(weights: tl.tensor, size: tl.tensor, floor: tl.tensor, p: tl.tensor) -> tl.tensor:
    """Likewise, while that share of the mass stays above it."""
    mass = p * _above(weights, size, floor, MASS=True)
    low, high = floor.to(tl.int32, bitcast=True), tl.full((), 0x3F800000, tl.int32)
    while high - low > 1:
        middle = (low + high) // 2
        is_enough = _above(weights, size, _float(middle), MASS=True) >= mass
        low, high = tl.where(is_enough, middle, low), tl.where(is_enough, high, middle)
    return _float(low)


@triton.jit
def _race(weights: tl.tensor, size: tl.tensor, floor: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Gumbel-max, as a race: the winner has the greatest weight / -log(1 - u)."""
    best, winners = tl.full((_CHUNK,), -1, tl.float32), tl.zeros((_CHUNK,), tl.int32)
    for first in tl.range(0, size, _CHUNK, num_stages=3):
        ids, weight = first + tl.arange(0, _CHUNK), _chunk(weights, first, size)
        # SplitMix64's output at the token's place in the key's stream.
        bits = key + (ids + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
        u = (((bits ^ bits >> 31) >> 12).to(tl.float32) + 0.5) * 2.0**-52
        # Winners have a small u, most of which 1 - u would lose.
        time = tl.where(u < 2.0**-6, u + u * u * (1 / 2 + u * (1 / 3 + u / 4)), -tl.log(1 - u))
        speed = tl.where(weight > floor, weight / time, -1.0)
        winners = tl.where(speed > best, ids, winners)
        best = tl.maximum(best, speed)
    return tl.min(tl.where(best == tl.max(best), winners, size))


@triton.jit
def _normaliser(x: tl.tensor, size: tl.tensor) -> tl.tensor:
    """The log of the sum of their exponentials."""
    top, _ = _largest(x, size)
    sums = tl.zeros((_CHUNK,), tl.float32)
    for first in tl.range(0, size, _CHUNK, num_stages=3):
        sums += tl.exp(_chunk(x, first, size) - top)
    return top + tl.log(tl.sum(sums))


@triton.jit
def _largest(x: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest value, and its first place."""
    best, places = tl.full((_CHUNK,), float("-inf"), tl.float32), tl.zeros((_CHUNK,), tl.int32)
    for first in tl.range(0, size, _CHUNK, num_stages=3):
        value = _chunk(x, first, size)
        places = tl.where(value > best, first + tl.arange(0, _CHUNK), places)
        best = tl.maximum(best, value)
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, places, size))


@triton.jit
def _above(x: tl.tensor, size: tl.tensor, bound: tl.tensor, MASS: tl.constexpr) -> tl.tensor:
    """The sum, or else the number, of the values above a bound."""
    sums = tl.zeros((_CHUNK,), tl.float32)
    for first in tl.range(0, size, _CHUNK, num_stages=3):
        value = _chunk(x, first, size)
        sums += tl.where(value > bound, value if MASS else 1.0, 0.0)
    return tl.sum(sums)


@triton.jit
def _chunk(x: tl.tensor, first: tl.tensor, size: tl.tensor) -> tl.tensor:
    ids = first + tl.arange(0, _CHUNK)
    return tl.load(x + ids, ids < size, float("-inf"))


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)
