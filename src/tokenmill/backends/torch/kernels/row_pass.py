"""Fused row ops. Each pass is written out as a kernel, whose program takes one group of one row."""

import functools
import hashlib
import linecache
import math
from typing import Any

import torch
import triton
import triton.language as tl

from tokenmill.backends.torch.kernels.activations import softplus
from tokenmill.backends.torch.kernels.launch import launch, take_turn
from tokenmill.backends.torch.kernels.norm import row_lanes
from tokenmill.backends.torch.kernels.ranking import top_ranks
from tokenmill.backends.torch.step import Step
from tokenmill.backends.torch.weights import RowWeights, empty_rows

_COLUMNS = 1024  # Of a program, in a pass that has no reduction.
_EXPRESSIONS = {
    "constant": "tl.full((LANES,), float('{number}'), tl.float32)",
    "add": "{0} + {1}",
    "multiply": "{0} * {1}",
    "divide": "tl.div_rn({0}, {1})",  # Rounded correctly, since a floor may follow.
    "maximum": "tl.where({1} > {0}, {1}, {0})",
    "softplus": "softplus({0})",
    "sqrt": "tl.sqrt_rn({0})",
    **{name: f"tl.{name}({{0}})" for name in ("exp", "log", "floor", "cos", "sin")},
    "sigmoid": "tl.sigmoid({0})",
    "silu": "{0} * tl.sigmoid({0})",
    "mean": "tl.zeros_like({0}) + tl.sum(tl.where(inside, {0}, 0.0)) / GROUP",
    "largest": "tl.zeros_like({0}) + tl.max(tl.where(inside, {0}, float('-inf')))",
    "top": "_top({0}, inside, {number:.0f})",
    "balance": "_balance({0}, {side}, {number})",
    "normalise": "{0} * tl.rsqrt(tl.sum(tl.where(inside, {0} * {0}, 0.0)) / GROUP + {number})",
}
_KERNEL = """
def _row_pass({parameters}, out, stride,
              WIDTH: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, EARLY: tl.constexpr):
    row, lanes = tl.program_id(0).to(tl.int64), row_lanes(LANES)
    columns = tl.program_id(1) * GROUP + lanes
    inside = (lanes < GROUP) & (columns < WIDTH)
    take_turn(EARLY)
    {body}
    tl.store(out + row * stride + columns, x{last}, inside)
"""


def row_pass(
    layer: RowWeights, step: Step, inputs: list[torch.Tensor], dtype: torch.dtype
) -> torch.Tensor:
    node, body, arguments = layer.node, [], dict[str, object]()
    for line, (function, operands, number, source, columns) in enumerate(node.instructions):
        if function == "load":
            x = inputs[source] if isinstance(source, int) else layer.parameters[line]
            stride = x.stride(0) if isinstance(source, int) else 0  # All rows read one parameter.
            start = columns.start if isinstance(columns, range) else 0
            names = [f"{name}{line}" for name in ("source", "stride", "indices")]
            arguments |= zip(names, (x[..., start:], stride, layer.indices.get(line)), strict=True)
            text = f"_load({', '.join(names)}, row, columns, inside)"
        else:
            names, side = [f"x{one}" for one in operands], math.isqrt(node.width)
            text = _EXPRESSIONS[function].format(*names, number=number, side=side)
        body.append(f"x{line} = {text}")
    text = _KERNEL.format(parameters=", ".join(arguments), body="\n    ".join(body), last=line)

    out = empty_rows(len(step.owners), node.width, dtype, step.owners.device)
    group = node.group or min(node.width, _COLUMNS)
    lanes, grid = triton.next_power_of_2(group), (len(out), triton.cdiv(node.width, group))
    sizes = {"WIDTH": node.width, "GROUP": group, "LANES": lanes}
    sizes["num_warps"] = min(max(lanes // 512, 1), 16)
    launch(_kernel(text), out.device, grid, *arguments.values(), out, out.stride(0), **sizes)
    return out


@functools.cache
def _kernel(text: str) -> Any:
    """Triton reads a function's source, which `inspect` finds in `linecache`."""
    name = f"<row pass {hashlib.sha256(text.encode()).hexdigest()}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    scope: dict[str, Any] = {
        "__name__": __name__,
        "tl": tl,
        "take_turn": take_turn,
        "softplus": softplus,
    }
    scope |= {"row_lanes": row_lanes, "_load": _load, "_top": _top, "_balance": _balance}
    exec(compile(text, name, "exec"), scope)
    return triton.jit(scope["_row_pass"])


@triton.jit
def _load(
    source: tl.tensor,
    stride: tl.tensor,
    indices: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    if indices is not None:
        columns = tl.load(indices + columns, inside, -1)
        inside = columns >= 0
    return tl.load(source + row * stride + columns, inside, 0.0).to(tl.float32)


@triton.jit
def _top(x: tl.tensor, inside: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return (top_ranks(tl.where(inside, x, float("-inf")), COUNT) < COUNT).to(tl.float32)


@triton.jit
def _balance(x: tl.tensor, SIDE: tl.constexpr, epsilon: tl.tensor) -> tl.tensor:
    lanes = tl.minimum(tl.arange(0, x.shape[0]), SIDE * SIDE - 1)
    column, total = lanes // SIDE, tl.zeros_like(x)
    for line in tl.static_range(SIDE):
        total += tl.gather(x, line * SIDE + column, 0)
    return tl.gather(x, lanes % SIDE * SIDE + column, 0) / (total + epsilon)
