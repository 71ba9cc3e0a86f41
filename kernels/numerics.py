"""How numbers reach the kernels and are rounded there, on a GPU and in Triton's interpreter."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
_MARK = tl.constexpr(1 << 62)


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


def hide(value: int) -> int:
    """A non-negative number as an odd 64-bit one.

    Triton compiles a kernel anew for each pattern of ones, multiples of 16 and integer widths in a tuple
    argument, and `do_not_specialize` doesn't reach into tuples. Hidden sizes all look alike.
    """
    return _MARK.value | value << 1 | 1


@device_function
def reveal(hidden: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    """The number given to `hide`: all of it if WIDE, else its low 32 bits."""
    return as_index((hidden - _MARK) >> 1, WIDE)


@device_function
def as_index(value: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    return tl.cast(value, tl.int64 if WIDE else tl.int32)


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
def sum_rows(tile: tl.tensor) -> tl.tensor:
    """A GPU adds in a tree. The interpreter would add row by row, with several times the error."""
    if INTERPRETED and tile.shape[0] > 16:
        tile = tl.sum(tl.reshape(tile, (8, tile.shape[0] // 8, tile.shape[1])), 0)
    return tl.sum(tile, 0)
