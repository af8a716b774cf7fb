"""Mamba-2's mixer, which Nemotron-H and Granite 4 put between their few layers of attention."""

from dataclasses import dataclass

from tokenmill.backends.layers import Convolution, Matrix, Norm, Recurrence
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value, parameter
from tokenmill.host import ceil_div
from tokenmill.models.config import unsupported
from tokenmill.models.parts import FULL, LINEAR, Parts
from tokenmill.models.rows import normed

IS_MAMBA = {LINEAR: True, "mamba": True, FULL: False, "attention": False}  # By a layer's type.
_MOST_TILES = 96  # Of 16 by 16 numbers. The kernels have room for no more in a head's state.


@dataclass(frozen=True)
class Mamba2:
    """A state space layer, as linear attention: C is its query, B its key, and x dt its value."""

    name: str
    inputs: Matrix
    convolution: Convolution
    op: Recurrence
    norm: Norm
    output: Matrix

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        heads, dim, (keys, _, values) = self.op.value_heads, self.op.value_dim, self.op.widths
        step_bias, log_rates, skip = (
            parameter(f"{self.name}.{part}", heads) for part in ("dt_bias", "A_log", "D")
        )
        gate, x, step = ops.linear(x, self.inputs).split(values, self.convolution.channels, heads)
        x, key, query = ops.convolution(self.convolution, x).split(values, keys, keys)
        step = ops.computed((step + step_bias).apply("softplus"))
        decay = (step * log_rates.apply("exp") * -1).apply("exp")
        scanned = ops.recurrence(self.op, query, key, x * step.spread(dim), decay)
        gated = (scanned + x * skip.spread(dim)) * gate.silu()
        x = normed(gated, self.norm, values // self.op.key_heads)
        return ops.linear(x, self.output, residual=residual)


def mamba2(parts: Parts, name: str) -> Mamba2:
    """From settings under Granite's names."""
    config, bias = parts.config, bool(parts.config.get("mamba_proj_bias"))
    heads, groups = config.size("mamba_n_heads"), config.size("mamba_n_groups")
    state, dim = config.size("mamba_d_state", most=256), config.size("mamba_d_head", most=256)
    if heads % groups or ceil_div(state, 16) * ceil_div(dim, 16) > _MOST_TILES:
        raise unsupported(f"{heads} Mamba heads of {state} by {dim}, in {groups} groups")
    match config.get("time_step_limit"):
        case None | [0, {"__float__": "Infinity"}]:  # As transformers writes an infinity.
            pass
        case [0, float(most)] if most > 1e30:
            pass
        case limits:
            raise unsupported(f"time_step_limit={limits}")
    op = Recurrence(groups, heads, state, dim)
    channels, values = sum(op.widths), heads * dim
    taps, has_bias = config.size("mamba_d_conv", 4, most=16), config.get("mamba_conv_bias", True)
    return Mamba2(
        name,
        Matrix(f"{name}.in_proj", values + channels + heads, parts.hidden, bias),
        Convolution(f"{name}.conv1d", channels, taps, silu=True, bias=bool(has_bias)),
        op,
        parts.norm(f"{name}.norm", values),
        Matrix(f"{name}.out_proj", parts.hidden, values, bias),
    )
