"""Rounds one matrix to 4 bits, given the rows that it read during calibration."""

from typing import NamedTuple

import numpy as np

from tokenmill import numerics
from tokenmill.backends.native import _kernels
from tokenmill.backends.native._kernels import ROTATION
from tokenmill.backends.native.layout import rotated_coding
from tokenmill.backends.native.machine import Words
from tokenmill.host import ceil_div
from tokenmill.numerics import Doubles
from tokenmill.weights.coding import Floats

_SAMPLED_PANELS = 32
_MOST_ROW_ENERGY = 64  # Times the median. A first token's can be 100,000 times the others'.
_MOST_BLOCK = 8192  # Inputs under one Hessian, which then takes 256 MB. Half of it costs 6% in KL.
# A Hessian from few rows shows chance correlations. So it also gets this many rows for each of its
# inputs, in which those are independent. From 1 to 4, the error on other text is within 2%.
_DAMPING = 2


class Activations(NamedTuple):
    """What a matrix read: each value of `rows`, times the scales of its row and its column."""

    rows: Floats
    row_scales: Floats
    column_scales: Floats
    squares: Doubles  # The mean square of each input.


def observe(
    machine: _kernels.Machine, rows: Floats, norm: tuple[Floats, int, float] | None = None
) -> Activations:
    """`norm` is the RMS norm that comes between the rows and the matrix."""
    energies = np.array(machine.row_squares(rows))
    with np.errstate(invalid="ignore"):
        if norm:
            columns, width, epsilon = norm
            shares = 1 / (energies / width + epsilon)
        else:
            columns = np.ones(rows.shape[1], np.float32)
            most = _MOST_ROW_ENERGY * np.median(energies) if len(rows) else 0
            shares = most / np.maximum(energies, most) if most else np.ones(len(rows))
        scales = np.sqrt(shares).astype(np.float32)
        sums = np.array(machine.column_squares(rows, scales)) * np.square(columns)
    return Activations(rows, scales, columns, sums / max(len(rows), 1))


def round_matrix(
    machine: _kernels.Machine, seen: Activations, source: Words, packed: Words, feedback: bool
) -> Floats:
    """Fills `packed` from the bf16 panels of `source`, and gives the inputs' scales."""
    some = source[:: ceil_div(len(source), _SAMPLED_PANELS)]
    halves = np.stack([some << 16, some & 0xFFFF0000], 2).view(np.float32)
    weights = numerics.mean(numerics.mean(np.square(halves, dtype=np.float64), 0)).ravel()
    if feedback and len(seen.rows) >= ROTATION:
        # Feedback itself spares the large inputs, so their scales do best to go half as far.
        scales = _input_scales(_relative(weights), np.sqrt(_relative(seen.squares)))
        if _round_with_feedback(machine, seen, weights, scales, source, packed):
            return scales
    scales = _input_scales(_relative(weights), _relative(seen.squares))
    machine.quantise(source, scales, rotated_coding(4), packed)
    return scales


def _input_scales(weights: Doubles, activations: Doubles) -> Floats:
    """Inputs are multiplied by these, and weights divided, so that large inputs meet small errors.

    After the rotation a group's weights share one error, and the output's squared error goes as
    sum((w / s)^2) * sum((x * s)^2). That is least where s^2 = |w| / |x|.
    """
    return np.sqrt(np.sqrt(weights / activations)).astype(np.float32)


def _relative(squares: Doubles) -> Doubles:
    """With a floor, since another text may use an input that this one leaves idle."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.nan_to_num(squares / np.median(squares), nan=1).clip(0.05, 1e6))


def _round_with_feedback(
    machine: _kernels.Machine,
    seen: Activations,
    weights: Doubles,
    scales: Floats,
    source: Words,
    packed: Words,
) -> bool:
    """Whether it could. Activations that are all zero, or not finite, give no usable Hessian."""
    if not np.isfinite(seen.squares).all():
        return False

    def by_group(values: Doubles) -> Doubles:
        return numerics.total(np.pad(values, (0, -len(values) % ROTATION)).reshape(-1, ROTATION))

    gains = np.square(scales, dtype=np.float64)
    costs = by_group(seen.squares * gains) * by_group(weights / gains)
    diagonal = (seen.squares + np.median(seen.squares) / 4) * gains
    # Few rows cannot fill a large Hessian. That keeps an expert's cost in step with its rows.
    most = min(_MOST_BLOCK, 2 * len(seen.rows)) // ROTATION
    for block in np.array_split(np.arange(len(costs)), ceil_div(len(costs), most)):
        # The costliest groups are rounded first, when most weights are left to make up for them.
        groups = block[np.argsort(costs[block], kind="stable")].tolist()
        damping = (diagonal * (_DAMPING * ROTATION * len(block))).astype(np.float32)
        rows = seen.rows, seen.row_scales, seen.column_scales * scales
        if not machine.quantise_groups(source, scales, groups, *rows, damping, packed):
            return False
    return True
