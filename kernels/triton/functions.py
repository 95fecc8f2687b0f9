"""Functions of float32 blocks that kernels share. The interpreter has no libdevice, so these don't call it."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def tanh(x):
    """Near 0, where the quotient would lose its leading digits, a series takes over."""
    decay, square = tl.exp(-2 * tl.abs(x)), x * x
    far = (1 - decay) / (1 + decay)
    near = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, near, tl.where(x < 0, -far, far))


@triton.jit
def log1p(x):
    """Kahan's way: the rounding error of `1 + x` cancels in the quotient."""
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / tl.where(rounded == 1, 1.0, rounded - 1)))


@triton.jit
def activation(x, KIND: tl.constexpr):
    if KIND == "silu":
        y = x / (1 + tl.exp(-x))
    elif KIND == "gelu_tanh":
        y = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif KIND == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "relu":
        y = tl.where(x < 0, 0.0, x)  # Unlike `tl.maximum`, this keeps a NaN.
    elif KIND == "relu2":
        y = tl.where(x < 0, 0.0, x * x)
    else:
        tl.static_assert(KIND == "sigmoid")
        y = 1 / (1 + tl.exp(-x))
    return y
