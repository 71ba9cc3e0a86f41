"""Ready-made shapes.

`size` is the side of the frame, or a tuple of sides, so `padding=size // 2` keeps the input's size as it does
for a stock layer. An int gives a shape of `ndim` axes, by default 2. Taps are in row-major order.
"""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from fsconv.shape import MAX_TAPS, Ints, Shape, per_axis

__all__ = [
    "Shape",
    "blind_spot",
    "box",
    "causal",
    "cross",
    "diamond",
    "dilate",
    "disc",
    "hexagon",
    "line",
    "ring",
    "union",
]

Size = int | Sequence[int]

_MAX_CELLS = 2**24


def box(size: Size, ndim: int | None = None) -> Shape:
    """Every tap of the frame. This function alone takes even sizes."""
    return Shape.box(_frame(size, ndim, odd=False))


def cross(size: Size, ndim: int | None = None) -> Shape:
    """The axes through the origin: `cross(3, ndim=3)` is the seven-point stencil."""
    frame = _frame(size, ndim)
    taps = set()
    for axis, side in enumerate(frame):
        for distance in _coordinates(side):
            offset = [0] * len(frame)
            offset[axis] = distance
            taps.add(tuple(offset))
    return Shape(sorted(taps), frame)


def diamond(size: Size, ndim: int | None = None) -> Shape:
    """The taps between the tips of the cross: |y| + |x| <= size // 2."""
    frame = _frame(size, ndim)
    radii = [max(side // 2, 1) for side in frame]
    # The sum of |x| / radius is at most 1. A common denominator keeps that in exact integers.
    denominator = math.prod(radii)
    terms = [abs(x) * (denominator // radius) for x, radius in zip(_grid(frame), radii, strict=True)]
    return Shape.from_mask(sum(terms) <= denominator)


def disc(size: Size, ndim: int | None = None) -> Shape:
    """The taps whose centres lie in the circle, ellipse or ball that fills the frame."""
    frame = _frame(size, ndim)
    return Shape.from_mask(_inside_ellipse(frame, frame))


def ring(size: Size, width: int = 1, ndim: int | None = None) -> Shape:
    """The outer `width` taps of the disc."""
    frame = _frame(size, ndim)
    (width,) = per_axis(width, 1, "width", minimum=1)
    if 2 * width >= min(frame):
        raise ValueError(f"a ring of width {width} needs a size of at least {2 * width + 1}; got {size!r}")
    return Shape.from_mask(
        _inside_ellipse(frame, frame) & ~_inside_ellipse(frame, [side - 2 * width for side in frame])
    )


def line(size: int, angle: float = 0.0) -> Shape:
    """`size` taps through the origin, `angle` degrees anticlockwise from a row, as the shape prints."""
    frame = _frame(size, 2)
    if frame[0] != frame[1] or not math.isfinite(angle):
        raise ValueError(f"a line needs one size and a finite angle; got {size!r} and {angle!r}")
    direction = np.array([-math.sin(math.radians(angle)), math.cos(math.radians(angle))])
    offsets = np.rint(np.outer(_coordinates(frame[0]), direction / abs(direction).max()))
    return Shape(np.unique(offsets, axis=0), frame)


def hexagon(size: int) -> Shape:
    """A hexagon on a grid stored in axial coordinates: |y|, |x| and |y + x| are at most size // 2."""
    frame = _frame(size, 2)
    if frame[0] != frame[1]:
        raise ValueError(f"a hexagon has one size; got {size!r}")
    y, x = _grid(frame)
    return Shape.from_mask(abs(y + x) <= frame[0] // 2)


def causal(size: Size, ndim: int | None = None, *, centre: bool = True) -> Shape:
    """The taps up to the origin in row-major order: PixelCNN's mask B, or mask A with `centre=False`."""
    whole = Shape.box(_frame(size, ndim))
    return Shape(whole.offsets[: len(whole) // 2 + bool(centre)], whole.kernel_size)


def blind_spot(size: Size, ndim: int | None = None) -> Shape:
    """The box without its origin."""
    whole = Shape.box(_frame(size, ndim))
    return Shape([offset for offset in whole if any(offset)], whole.kernel_size)


def union(first: Shape, *others: Shape) -> Shape:
    """The taps of all, with their origins lined up: `first | second | ...`."""
    return functools.reduce(operator.or_, others, first)


def dilate(shape: Shape, factor: Size) -> Shape:
    """`shape.dilate(factor)`."""
    return shape.dilate(factor)


def _frame(size: Size, ndim: int | None, odd: bool = True) -> Ints:
    if ndim is None:
        ndim = np.size(size) if np.ndim(size) else 2
    if ndim not in (1, 2, 3):
        raise ValueError(f"a shape has 1 to 3 axes; got {ndim!r}")
    frame = per_axis(size, ndim, "size", minimum=1)
    if max(frame) > MAX_TAPS:
        raise ValueError(f"size {size!r} is too large: the limit is {MAX_TAPS:,} taps")
    if odd and not all(side % 2 for side in frame):
        raise ValueError(f"size must be odd, so that the origin is the centre; got {size!r}")
    return frame


def _coordinates(side: int) -> range:
    return range(-(side // 2), side // 2 + 1)


def _grid(frame: Ints) -> tuple[np.ndarray, ...]:
    if math.prod(frame) > _MAX_CELLS:
        raise ValueError(f"a frame of {frame} is too large for this shape; the limit is {_MAX_CELLS:,} cells")
    return np.ix_(*map(_coordinates, frame))


def _inside_ellipse(frame: Ints, diameters: Sequence[int]) -> np.ndarray:
    return np.asarray(sum((2 * x / d) ** 2 for x, d in zip(_grid(frame), diameters, strict=True))) <= 1
