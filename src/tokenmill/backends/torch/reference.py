"""The kernels in plain torch: slow, and what the Triton ones are tested against.

Sums and transcendental functions go through `reference_math`, so that a result does not depend on
the rows, columns or heads beside it. Torch's softmax along the last axis already takes a line at a
time.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch.nn.functional import gelu, pad, silu, softplus

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.backends.layers import Experts, Recurrence
from tokenmill.backends.nodes import Instruction
from tokenmill.backends.torch.caches import recurrence_views
from tokenmill.backends.torch.packing import unpack
from tokenmill.backends.torch.reference_entries import attend_entries as attend_entries
from tokenmill.backends.torch.reference_entries import choose as choose
from tokenmill.backends.torch.reference_entries import pool as pool
from tokenmill.backends.torch.reference_entries import store as store
from tokenmill.backends.torch.reference_math import dots, each, mean, normalised, product, total
from tokenmill.backends.torch.reference_sampler import sample as sample
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.tasks import horizon, mask_runs, oldest_seen, source_of
from tokenmill.backends.torch.weights import (
    AttentionWeights,
    ConvolutionWeights,
    ExpertsWeights,
    Merge,
    NormWeight,
    Part,
    RecurrenceWeights,
    RowAdapters,
    RowWeights,
    Weight,
)

_UNARY: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "sigmoid": torch.sigmoid,
    "silu": silu,
    "softplus": softplus,
    "exp": torch.exp,
    "log": torch.log,
    "sqrt": torch.sqrt,
    "floor": torch.floor,
    "cos": torch.cos,
    "sin": torch.sin,
}
_gelu_tanh = functools.partial(gelu, approximate="tanh")


def add_norm(
    x: torch.Tensor, residual: torch.Tensor | None, norm: NormWeight, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The residual sum in float32, and its norm."""
    added = x.float() + (0 if residual is None else residual)
    return added, _normalise(added, norm).to(dtype)


def _normalise(x: torch.Tensor, norm: NormWeight) -> torch.Tensor:
    weight, epsilon, bias = norm
    if bias is None:
        return normalised(x, epsilon) * weight
    return normalised(x - mean(x), epsilon) * weight + bias


def matmul(
    x: torch.Tensor, weight: Weight, dtype: torch.dtype, change: torch.Tensor | None = None
) -> torch.Tensor:
    """x times the weight, plus its bias and the change, times its scale. Then its function."""
    sums = [_sums(x, part, weight.groups) for part in weight.parts]
    y = torch.stack(sums, 2).flatten(1) if weight.gated else torch.cat(sums, 1)
    y += 0 if weight.bias is None else weight.bias
    y += 0 if change is None else change
    return _activate(y * weight.scale, weight).to(dtype)


def _sums(x: torch.Tensor, part: Part, groups: int) -> torch.Tensor:
    runs = x if part.order is None else x[:, part.order[0]]
    shares = decoded(part).to(x.dtype).unflatten(0, (groups, -1))
    return (
        product(runs.unflatten(1, (groups, -1)).transpose(0, 1), shares).transpose(0, 1).flatten(1)
    )


def _activate(y: torch.Tensor, weight: Weight) -> torch.Tensor:
    gate, up = y[:, ::2], y[:, 1::2]
    match weight.function:
        case "gelu":
            return each(gelu, y)
        case "gelu_tanh":
            return each(_gelu_tanh, y)
        case "relu2":
            return y.relu().square()
        case "limited_swiglu" if limit := weight.cap:
            return each(silu, gate.clamp(max=limit)) * up.clamp(-limit, limit)
        case "swiglu":
            return each(silu, gate) * up
        case "geglu":
            return each(_gelu_tanh, gate) * up
        case "exact_geglu":
            return each(gelu, gate) * up
        case "clamped_swiglu":
            gate = gate.clamp(max=7)
            return gate * each(torch.sigmoid, 1.702 * gate) * (up.clamp(-7, 7) + 1)
    return weight.cap * each(torch.tanh, y / weight.cap) if weight.cap else y


def matmul_by_adapter(
    x: torch.Tensor, adapters: RowAdapters, number: int, width: int, dtype: torch.dtype
) -> torch.Tensor:
    """Each row times its adapter's matrix of that number, if it has one, and then zeros."""
    out = x.new_zeros(len(x), width, dtype=dtype)
    for row, address in enumerate(adapters.addresses.tolist()):
        if address and (matrix := adapters.by_address[address].matrices[number]) is not None:
            terms = matrix[:, : x.shape[1]].double() * x[row, : matrix.shape[1]]
            out[row, : len(matrix)] = total(terms)
    return out


def decoded(part: Part) -> torch.Tensor:
    return unpack(part.values, part.packing) if part.packing else part.values


def look_up(table: Part, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """These rows of a table, decoded."""
    return decoded(table._replace(values=table.values.index_select(0, ids))).to(dtype)


def experts(
    x: torch.Tensor,
    scores: torch.Tensor,
    layer: ExpertsWeights,
    step: Step,
    routes: torch.Tensor | None,
    given: torch.Tensor | None = None,
    merge: Merge | None = None,
) -> torch.Tensor:
    """The weighted sum of each row's experts, from the best down. `routes` gets their numbers."""
    op = layer.op
    best = scores.sort(dim=1, descending=True, stable=True).indices[:, : op.chosen]
    shares = _shares(scores, best, op) if given is None else given.gather(1, best)
    results = x.new_zeros(*best.shape, x.shape[1])
    used = set((best[step.owners >= 0] - op.first).flatten().tolist())
    for expert in used.intersection(range(len(op.each))):
        rows, ranks = (best == op.first + expert).nonzero(as_tuple=True)
        up, down = (_expert(weight, expert, len(op.each)) for weight in (layer.up, layer.down))
        results[rows, ranks] = matmul(matmul(x[rows], up, x.dtype), down, x.dtype)
    if routes is not None:
        routes[: len(x)] = best
    if merge:
        results = merge(results.flatten(0, 1)).reshape(results.shape)
    return total(results * shares[..., None], 1).to(x.dtype)


def _shares(scores: torch.Tensor, best: torch.Tensor, op: Experts) -> torch.Tensor:
    if op.weighting == "all":
        return scores.softmax(1).gather(1, best)
    chosen = scores.gather(1, best)
    return chosen.softmax(1) if op.weighting == "chosen" else each(torch.sigmoid, chosen)


def _expert(weight: Weight, index: int, count: int) -> Weight:
    def own(every: torch.Tensor | None) -> torch.Tensor | None:
        return None if every is None else every.chunk(count)[index]

    parts = (Part(p.values.chunk(count)[index], p.packing, own(p.order)) for p in weight.parts)
    return replace(weight, parts=tuple(parts), bias=own(weight.bias))


def row_pass(
    layer: RowWeights, step: Step, inputs: list[torch.Tensor], dtype: torch.dtype
) -> torch.Tensor:
    """Fused row ops. `row_ops.py` describes each."""
    size, results = (len(step.owners), layer.node.width), list[torch.Tensor]()
    for line, instruction in enumerate(layer.node.instructions):
        function, operands, number, source, columns = instruction
        if function == "load":
            x = inputs[source] if isinstance(source, int) else layer.parameters[line][None]
            x = pad(x.float(), (0, 1))[:, layer.indices.get(line, columns)]  # ZERO is the last.
        elif function == "constant":
            x = torch.tensor([[number]], device=step.owners.device)
        else:
            runs = (
                results[one].unflatten(1, (-1, layer.node.group or size[1])) for one in operands
            )
            x = _row_op(instruction, *runs).flatten(1)
        results.append(x.expand(size))
    return results[-1].to(dtype).contiguous()


def _row_op(instruction: Instruction, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
    """On [rows, groups, a group's columns]."""
    function, number = instruction.function, instruction.number
    match function:
        case "add":
            return x + others[0]
        case "multiply":
            return x * others[0]
        case "divide":
            return x / others[0]
        case "maximum":
            return torch.where(others[0] > x, others[0], x)
        case "largest":
            return x.amax(2, keepdim=True).expand(x.shape)
        case "top":
            best = x.sort(dim=2, descending=True, stable=True).indices[..., : int(number)]
            return x.new_zeros(x.shape).scatter(2, best, 1)
        case "balance":
            columns = x.reshape(*x.shape[:2], math.isqrt(x.shape[2]), -1).mT
            return (columns / (total(columns)[..., None] + number)).flatten(2)
        case "mean":
            return mean(x).expand(x.shape)
        case "normalise":
            return normalised(x, number)
    return each(_UNARY[function], x)


def rotate_and_store(
    layer: AttentionWeights,
    cache: torch.Tensor,
    step: Step,
    query: torch.Tensor | None = None,
    key: torch.Tensor | None = None,
    value: torch.Tensor | None = None,
) -> torch.Tensor:
    """Gives any queries, normalised and rotated. Any keys and values go into the cache."""
    heads = -1, layer.op.head_dim

    def rotated(x: torch.Tensor, norm: NormWeight | None) -> torch.Tensor:
        x = x.unflatten(1, heads).float()
        x = _normalise(x, norm) if norm else x
        if layer.turns is not None:
            lines = step.turn_lines(layer.op)
            if layer.axes is None:
                turns = layer.turns[lines]
            else:
                turns = layer.turns.gather(0, lines[:, layer.axes.repeat(2)].long())
            cos, sin = turns[:, None].chunk(2, 2)
            low, high, rest = x.tensor_split([cos.shape[2], 2 * cos.shape[2]], 2)
            x = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], 2)
        return x.to(cache.dtype)

    if key is not None and value is not None:
        both = rotated(key, layer.key_norm), value.unflatten(1, heads).to(cache.dtype)
        slots = step.work(layer.op).slots[real := step.owners >= 0]
        cache[slots // BLOCK_SIZE, :, :, slots % BLOCK_SIZE] = torch.stack(both, 2)[real]
    if query is None:
        return cache.new_empty(len(step.owners), 0)
    return rotated(query, layer.query_norm).flatten(1)


def attend(
    layer: AttentionWeights,
    cache: torch.Tensor,
    step: Step,
    query: torch.Tensor,
    gate: torch.Tensor | None = None,
) -> torch.Tensor:
    """Paged attention. `cache` is [blocks, KV heads, K and V, positions, head_dim]."""
    op, results = layer.op, torch.zeros_like(query)
    for row, span, table in step.tables(op.cache):
        required = op.cache.group.required(source_of(span) if op.cross else span)
        kv = cache[[table[index] for index in required]].permute(2, 1, 0, 3, 4).flatten(2, 3)
        shift = required.start * BLOCK_SIZE
        runs = mask_runs(op, span)
        open_ends = [open_end for first, last, open_end in runs for _ in range(first, last)]
        for index, open_end in enumerate(open_ends):
            own, at = row + index, span.position + index
            start, end = oldest_seen(op, at), horizon(op, at, open_end)
            result = _attend(query[own], kv[:, :, start - shift : end - shift], layer, start - at)
            if gate is not None:
                result *= each(torch.sigmoid, gate[own].view(result.shape).float())
            results[own] = result.flatten()
    return results


def _attend(
    query: torch.Tensor, kv: torch.Tensor, layer: AttentionWeights, distance: int
) -> torch.Tensor:
    """For one row. `distance` is the first key's position less the row's."""
    op, (k, v) = layer.op, kv.to(torch.float32, memory_format=torch.contiguous_format)
    scores = dots(query.float().view(op.kv_heads, -1, op.head_dim), k)
    scores *= op.scale or op.head_dim**-0.5
    if layer.bias is not None:
        reach, distances = layer.bias.shape[1] // 2, torch.arange(distance, distance + k.shape[1])
        scores += layer.bias[:, distances.clamp(-reach, reach) + reach].view(scores.shape)
    if op.cap:
        scores = op.cap * each(torch.tanh, scores / op.cap)
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks.view(op.kv_heads, -1, 1)], 2)
    return dots(scores.softmax(2)[..., : k.shape[1]], v.mT).flatten(0, 1)


def convolution(
    layer: ConvolutionWeights, cache: torch.Tensor, step: Step, x: torch.Tensor
) -> torch.Tensor:
    """A causal convolution, in float32. `cache` is its inputs: [blocks, positions, channels].

    Each span goes on from its blocks, and writes those that it has.
    """
    results, taps, op = cache.new_zeros(x.shape), layer.taps, layer.op
    for row, span, table in step.tables(layer.op.cache):
        history = list(taps.new_zeros(op.reach, op.channels))
        for at in range(max(0, span.position + 1 - op.reach), span.position):
            history.append(cache[table[at // BLOCK_SIZE], at % BLOCK_SIZE])
        for own, at in enumerate(range(span.position, span.position + span.length), row):
            history.append(x[own].float())
            y = total(torch.stack(history[-op.reach :: op.dilation]) * taps, 0)
            y += 0 if layer.bias is None else layer.bias
            results[own] = each(silu, y) if op.silu else y
            if (block := table.get(at // BLOCK_SIZE, -1)) >= 0:
                cache[block, at % BLOCK_SIZE] = history[-1]
    return results


def recurrence(
    layer: RecurrenceWeights, cache: torch.Tensor, step: Step, **parts: torch.Tensor
) -> torch.Tensor:
    """A `Recurrence`, in float32. Spans use their blocks as in `convolution`."""
    op, (states, updates) = layer.op, recurrence_views(layer.op, cache)
    results, corrects = cache.new_zeros(parts["value"].shape), "beta" in parts
    for row, span, table in step.tables(op.cache):
        index, replayed = divmod(span.position, BLOCK_SIZE)
        state = states[table[index - 1]] if index else states.new_zeros(states.shape[1:])
        for update in updates[table[index], :replayed] if replayed else ():
            state, _ = _advance(state, update, op, corrects)
        for own, at in enumerate(range(span.position, span.position + span.length), row):
            inputs = {name: part[own].float() for name, part in parts.items()}
            update = _update(layer, **inputs)
            state, results[own] = _advance(state, update, op, corrects)
            index, place = divmod(at, BLOCK_SIZE)
            if (block := table.get(index, -1)) >= 0:
                updates[block, place] = update
                if place == BLOCK_SIZE - 1:
                    states[block] = state
    return results


def _update(
    layer: RecurrenceWeights,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    decay: torch.Tensor,
    beta: torch.Tensor | None = None,
) -> torch.Tensor:
    both = torch.stack([query, key]).unflatten(1, (layer.op.key_heads, -1))
    if beta is None:
        beta = value.new_ones(layer.op.value_heads)
    if layer.rates is not None and layer.biases is not None:
        both *= (total(both * both)[..., None] + 1e-6).rsqrt()
        both[0] *= layer.op.key_dim**-0.5
        beta = each(torch.sigmoid, beta)
        decay = each(torch.exp, -layer.rates * each(softplus, decay + layer.biases))
    return torch.cat([both.flatten(), value, beta, decay])


def _advance(
    state: torch.Tensor, update: torch.Tensor, op: Recurrence, corrects: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The next state, and what it answers to the token's query. One with a beta `corrects`."""
    heads, width = op.value_heads, sum(op.widths)
    both, value, beta, decay = update.tensor_split([2 * op.widths[0], width, width + heads])
    both = both.view(2, op.key_heads, 1, op.key_dim)
    query, key = both.repeat_interleave(heads // op.key_heads, 1)
    state, change = state * decay.view(heads, 1, -1), value.view(heads, -1, 1)
    if corrects:
        change = beta.view(heads, 1, 1) * (change - total(key * state)[..., None])
    state += key * change
    return state, total(query * state).flatten()
