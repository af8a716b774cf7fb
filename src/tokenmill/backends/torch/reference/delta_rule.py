"""The delta rule. `layers.DeltaRule` gives the recurrence."""

import torch
from torch.nn.functional import softplus

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.backends.layers import DeltaRule
from tokenmill.backends.torch.caches import delta_views
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import DeltaWeights


def delta_rule(
    layer: DeltaWeights, cache: torch.Tensor, step: Step, **parts: torch.Tensor
) -> torch.Tensor:
    """Each span goes on from its blocks, and writes those that it has. The result is float32."""
    op, (states, updates) = layer.shape, delta_views(layer.shape, cache)
    results = cache.new_zeros(parts["value"].shape)
    for row, span, table in step.tables(op.cache):
        index, replayed = divmod(span.position, BLOCK_SIZE)
        state = states[table[index - 1]] if index else states.new_zeros(states.shape[1:])
        for update in updates[table[index], :replayed] if replayed else ():
            state, _ = _advance(state, update, op)
        for own, at in enumerate(range(span.position, span.position + span.length), row):
            update = _update(layer, **{name: part[own].float() for name, part in parts.items()})
            state, results[own] = _advance(state, update, op)
            index, place = divmod(at, BLOCK_SIZE)
            if (block := table.get(index, -1)) >= 0:
                updates[block, place] = update
                if place == BLOCK_SIZE - 1:
                    states[block] = state
    return results


def _update(
    layer: DeltaWeights,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    beta: torch.Tensor,
    decay: torch.Tensor,
) -> torch.Tensor:
    both = torch.stack([query, key]).unflatten(1, (layer.shape.key_heads, -1))
    both *= (both.square().sum(2, keepdim=True) + 1e-6).rsqrt()
    both[0] *= layer.shape.key_dim**-0.5
    decay = (-layer.rates * softplus(decay + layer.biases)).exp()
    return torch.cat([both.flatten(), value, beta.sigmoid(), decay])


def _advance(
    state: torch.Tensor, update: torch.Tensor, op: DeltaRule
) -> tuple[torch.Tensor, torch.Tensor]:
    """The next state, and what it answers to the token's query."""
    both, value, scalars = update.tensor_split([2 * op.widths[0], sum(op.widths)])
    both = both.view(2, op.key_heads, 1, op.key_dim)
    query, key = both.repeat_interleave(op.value_heads // op.key_heads, 1)
    beta, decay = scalars.view(2, -1, 1, 1)
    state = state * decay
    change = beta * (value.view(-1, op.value_dim, 1) - (key * state).sum(2, keepdim=True))
    state += key * change
    return state, (query * state).sum(2).flatten()
