"""Functions of single values, for other kernels. Each keeps a NaN."""

import triton
import triton.language as tl


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def capped(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """cap * tanh(x / cap)"""
    return 2 * cap * tl.sigmoid(x * (2 / cap)) - cap


@triton.jit
def activate(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    """An `Activation`, or a `Gate` of columns that take turns with its `up`, or None."""
    if FUNCTION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067812)
    elif FUNCTION == "gelu_tanh":
        x = _gelu_tanh(x)
    elif FUNCTION is not None:
        gate, up = tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))
        if FUNCTION == "clamped_swiglu":
            gate = tl.minimum(gate, 7.0, tl.PropagateNan.ALL)
            x = gate * tl.sigmoid(1.702 * gate) * (tl.clamp(up, -7.0, 7.0, tl.PropagateNan.ALL) + 1)
        else:
            x = (silu(gate) if FUNCTION == "swiglu" else _gelu_tanh(gate)) * up
    return x


@triton.jit
def _gelu_tanh(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))
