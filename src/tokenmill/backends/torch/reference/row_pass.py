"""Fused row ops. `row_ops.py` describes each."""

import torch
from torch.nn.functional import pad, silu

from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import RowWeights


def row_pass(
    layer: RowWeights, step: Step, inputs: list[torch.Tensor], dtype: torch.dtype
) -> torch.Tensor:
    rows = [_row(layer, [x[row] for x in inputs], step) for row in range(len(step.owners))]
    return torch.stack(rows).to(dtype)


def _row(layer: RowWeights, inputs: list[torch.Tensor], step: Step) -> torch.Tensor:
    group, results = layer.node.group or layer.node.width, list[torch.Tensor]()
    for line, (function, operands, number, source, columns) in enumerate(layer.node.instructions):
        read = [results[operand] for operand in operands]
        match function:
            case "load":
                x = inputs[source] if isinstance(source, int) else layer.parameters[line]
                x = pad(x.float(), (0, 1))[layer.indices.get(line, columns)]  # ZERO is the last.
            case "constant":
                x = torch.full([layer.node.width], number, device=step.owners.device)
            case "add":
                x = read[0] + read[1]
            case "multiply":
                x = read[0] * read[1]
            case "sigmoid":
                x = read[0].sigmoid()
            case "silu":
                x = silu(read[0])
            case "mean":
                x = read[0].view(-1, group).mean(1).repeat_interleave(group)
            case "normalise":
                x = torch.rms_norm(read[0].view(-1, group), [group], None, number).flatten()
        results.append(x)
    return results[-1]
