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
def softplus(x: tl.tensor) -> tl.tensor:
    """Where 1 + t would round much of t away, the logarithm is its series."""
    t = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(t < 2.0**-8, t - 0.5 * t * t, tl.log(1 + t))


@triton.jit
def activate(x: tl.tensor, FUNCTION: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    """An `Activation`, or a `Gate` of columns that take turns with its `up`, or only any cap."""
    if FUNCTION is None:
        if CAP is not None:
            x = capped(x, CAP)
    elif FUNCTION == "gelu":
        x = _gelu(x)
    elif FUNCTION == "gelu_tanh":
        x = _gelu_tanh(x)
    elif FUNCTION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    else:
        gate, up = tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))
        if FUNCTION == "clamped_swiglu":
            gate, up = _limited(gate, up, 7.0)
            x = gate * tl.sigmoid(1.702 * gate) * (up + 1)
        elif FUNCTION == "exact_geglu":
            x = _gelu(gate) * up
        else:
            if FUNCTION == "limited_swiglu":
                gate, up = _limited(gate, up, CAP * 1.0)
            x = (_gelu_tanh(gate) if FUNCTION == "geglu" else silu(gate)) * up
    return x


@triton.jit
def _limited(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
    return gate, tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    return x * (0.5 + 0.5 * tl.erf(x * 0.7071067812))


@triton.jit
def _gelu_tanh(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))
