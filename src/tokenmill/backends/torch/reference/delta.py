"""A gated delta net. `ops.DeltaNet` gives the recurrence."""

import torch
from torch.nn.functional import silu, softplus

from tokenmill.backends.interface import BLOCK_SIZE, Span
from tokenmill.backends.ops import DeltaNet
from tokenmill.backends.torch.caches import DeltaEntries
from tokenmill.backends.torch.reference.norm import normalise
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import DeltaWeights


def delta(
    inputs: torch.Tensor, layer: DeltaWeights, entries: DeltaEntries, step: Step
) -> torch.Tensor:
    """Each span goes on from its entries, and writes those that it has for its own blocks."""
    lengths = [span.length for span in step.spans]
    parts = inputs[: sum(lengths), layer.order].float().split(lengths)
    results = [_run(*one, layer, entries) for one in zip(parts, step.spans, strict=True)]
    return torch.cat(results).to(inputs.dtype)


def _run(
    rows: torch.Tensor, span: Span, layer: DeltaWeights, entries: DeltaEntries
) -> torch.Tensor:
    net, results = layer.shape, []
    block, replayed = divmod(span.position, BLOCK_SIZE)
    state, history = rows.new_zeros(entries.states.shape[1:]), torch.zeros_like(layer.taps)
    if block:
        before = span.recent[block - 1]
        state, history = entries.states[before], entries.inputs[before]
    if replayed:
        history = torch.cat([history, entries.inputs[span.recent[block], :replayed]])
        for token in entries.tokens[span.recent[block], :replayed]:
            state, _ = _advance(state, token, net)

    for at, row in enumerate(rows, span.position):
        x, gates, scalars = row.tensor_split([net.channels, -2 * net.value_heads])
        history = torch.cat([history, x[None]])[-net.taps :]
        token = _token(history, scalars, layer)
        state, result = _advance(state, token, net)
        results.append(normalise(result[None], layer.norm).flatten() * silu(gates))
        block, place = divmod(at, BLOCK_SIZE)
        if (entry := span.recent.get(block, -1)) >= 0:
            entries.inputs[entry, place], entries.tokens[entry, place] = x, token
            if place == BLOCK_SIZE - 1:
                entries.states[entry] = state
    return torch.stack(results)


def _token(history: torch.Tensor, scalars: torch.Tensor, layer: DeltaWeights) -> torch.Tensor:
    """As an entry keeps it."""
    net, (beta, decay) = layer.shape, scalars.chunk(2)
    x = silu((history * layer.taps).sum(0))
    both = x[: 2 * net.key_heads * net.key_dim].view(2, net.key_heads, net.key_dim)
    both *= (both.square().sum(2, keepdim=True) + 1e-6).rsqrt()
    both[0] *= net.key_dim**-0.5
    return torch.cat([x, beta.sigmoid(), (-layer.rates * softplus(decay + layer.biases)).exp()])


def _advance(
    state: torch.Tensor, token: torch.Tensor, net: DeltaNet
) -> tuple[torch.Tensor, torch.Tensor]:
    """The next state, and what it answers to the token's query."""
    both, value, scalars = token.tensor_split([2 * net.key_heads * net.key_dim, net.channels])
    both = both.view(2, net.key_heads, 1, net.key_dim)
    query, key = both.repeat_interleave(net.value_heads // net.key_heads, 1)
    beta, decay = scalars.view(2, -1, 1, 1)
    state = state * decay
    change = beta * (value.view(-1, net.value_dim, 1) - (key * state).sum(2, keepdim=True))
    state += key * change
    return state, (query * state).sum(2)
