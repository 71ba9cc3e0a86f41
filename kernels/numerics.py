"""How numbers reach the kernels and are rounded there, on a GPU and in Triton's interpreter."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
INFINITY = tl.constexpr(float("inf"))


def device_function(function: Callable[..., Any]) -> Any:
    """`triton.jit` for a function that kernels call.

    The interpreter can call it as plain Python, and would spend milliseconds on every entry otherwise.
    """
    return function if INTERPRETED else triton.jit(function)


def constant(value: Any) -> Any:
    """A tuple of settings for a `tl.constexpr` argument.

    Triton 3.6 can pass a tuple's members on to other functions only if they are marked as constants too.
    """
    if INTERPRETED or not isinstance(value, tuple):
        return value
    members = [None if member is None else tl.constexpr(constant(member)) for member in value]
    return value._make(members) if hasattr(value, "_make") else tuple(members)


@device_function
def as_index(value: tl.tensor, INT64: tl.constexpr) -> tl.tensor:
    """In the kernel's index type. Run-time numbers arrive in 64 bits, so that none selects a binary."""
    return tl.cast(value, tl.int64 if INT64 else tl.int32)


@device_function
def truncate_tf32(value: tl.tensor) -> tl.tensor:
    """What tensor cores do to their float32 operands. It shrinks every product."""
    return (value.to(tl.int32, bitcast=True) & -(1 << 13)).to(tl.float32, bitcast=True)


@device_function
def round_tf32(value: tl.tensor) -> tl.tensor:
    """Truncation without its bias. The factor adds 0.34 to 0.69 of a last place, and keeps NaN and Inf."""
    return truncate_tf32(value * (1 + 11 / 32768))


@device_function
def widen(value: tl.tensor) -> tl.tensor:
    """To float32. The interpreter has no sound bfloat16 arithmetic, so there it works on the bits."""
    if INTERPRETED and value.dtype == tl.bfloat16:
        value = (value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return value.to(tl.float32)


@device_function
def narrow(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From float32 to the nearest value of DTYPE."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        value = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return value.to(DTYPE)


@device_function
def multiply_add(a: tl.tensor, b: tl.tensor, total: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, summed in float32."""
    if INTERPRETED:
        a = widen(a)
        b = widen(b)
        if TF32:  # so that tests without a GPU see TF32's real error
            a, b = truncate_tf32(a), truncate_tf32(b)
    return tl.dot(a, b, total, input_precision="tf32" if TF32 else "ieee")


@device_function
def accumulate(
    a: tl.tensor, b: tl.tensor, total: tl.tensor, lost: tl.tensor, TF32: tl.constexpr, STRICT: tl.constexpr
) -> tl.tuple:
    """One step of a long matrix product: the new total, and what rounding has lost of it so far.

    Strict float32 runs as a chain of multiply-adds, whose error grows with its length. So each step is a
    short chain of its own, and the steps are added by Kahan's method.
    """
    if STRICT:
        step = multiply_add(a, b, lost, False)
        updated = total + step
        lost = tl.where(tl.abs(updated) < INFINITY, step - (updated - total), 0.0)
    else:
        updated = multiply_add(a, b, total, TF32)
    return updated, lost
