"""The shifted operand of every pass: for each row of a tile, the input pixel that a tap reaches."""

from math import prod
from typing import NamedTuple

import triton.language as tl

from .indexing import Access, across, column_offsets, column_run, divisors, down, unravel, upright
from .launch import Ints, View
from .numerics import device_function, hide, reveal
from .tables import Table, look_up


class Taps(NamedTuple):
    """At compile time: cell c of position q reads input `(q * pool + c) * stride + offsets[tap]`."""

    offsets: tuple[Table, ...]  # one table per axis
    stride: Ints
    pool: Ints
    cell_steps: Ints  # row-major strides within the pool's window
    access: Access


class Window(NamedTuple):
    """At run time, all hidden. Each tuple starts with the batch axis, and strides count runs."""

    axes: tuple[Ints, ...]  # the `divisors` of the grid of positions
    sizes: Ints  # of the input
    strides: Ints
    column_stride: int


def reach(x: View, grid: Ints, offsets: tuple[Ints, ...], stride: Ints, pool: Ints) -> int:
    """A bound on the coordinates and offsets that `gather` works out, in the padding too."""
    farthest = [max(map(abs, axis)) for axis in zip(*offsets, strict=True)]
    axes = zip(grid, stride, pool, farthest, x.strides[2:], strict=True)
    inside = sum((size * step * cells + far) * max(gap, 1) for size, step, cells, far, gap in axes)
    return max(x.extent + inside, x.sizes[0] * prod(grid))


def as_window(
    x: View, group: int, grid: Ints, offsets: tuple[Table, ...], stride: Ints, pool: Ints, wide: bool
) -> tuple[Window, Taps]:
    """`x` (N, C, *spatial) as `gather` wants it, for tiles that start at multiples of `group` channels."""
    run = column_run(x, group)
    batch, _, *sizes = x.sizes
    strides = (x.strides[0], *x.strides[2:])
    window = Window(
        divisors((batch, *grid)),
        tuple(map(hide, (batch, *sizes))),
        tuple(hide(step // run) for step in strides),
        hide(x.strides[1]),
    )
    cell_steps = tuple(prod(pool[axis + 1 :]) for axis in range(len(pool)))
    return window, Taps(offsets, stride, pool, cell_steps, Access(1, run, x.planar, wide))


@device_function
def anchors(positions: tl.tensor, cells: tl.tensor, window: tl.tuple, T: tl.constexpr) -> tl.tuple:
    """What a tap at offset zero would read: its offset, whether its sample exists, and its coordinates."""
    WIDE: tl.constexpr = T.access.wide
    grid = unravel(positions, window.axes, WIDE)
    offsets = grid[0] * reveal(window.strides[0], WIDE)
    coordinates: tl.tuple = ()
    for axis in tl.static_range(len(T.stride)):
        coordinate = grid[axis + 1]
        if T.pool[axis] > 1:
            coordinate = coordinate * T.pool[axis] + cells // T.cell_steps[axis] % T.pool[axis]
        coordinate *= T.stride[axis]
        offsets += coordinate * reveal(window.strides[axis + 1], WIDE)
        coordinates += (coordinate,)
    return offsets, grid[0] < reveal(window.sizes[0], WIDE), coordinates


@device_function
def gather(
    x: tl.tensor,
    anchor: tl.tuple,
    taps: tl.tensor,
    channels: tl.tensor,
    live: tl.tensor,
    memory: tl.tensor,
    window: tl.tuple,
    T: tl.constexpr,
) -> tl.tensor:
    """A (rows, columns) tile whose columns have these taps and channels; zero in the padding.

    `taps` may be one for all columns. `live` marks the columns that exist.
    """
    WIDE: tl.constexpr = T.access.wide
    PLANAR: tl.constexpr = T.access.planar
    UNSIGNED: tl.constexpr = tl.uint64 if WIDE else tl.uint32
    rows, sampled, coordinates = anchor
    columns = column_offsets(channels, window.column_stride, T.access)
    mask = down(sampled, PLANAR) & across(live, PLANAR)
    for axis in tl.static_range(len(T.stride)):
        shift = look_up(taps, memory, T.offsets[axis], WIDE)
        columns += shift * reveal(window.strides[axis + 1], WIDE) * T.access.column_run
        # Negative coordinates wrap to large ones, so one comparison checks both ends.
        coordinate = (down(coordinates[axis], PLANAR) + across(shift, PLANAR)).to(UNSIGNED)
        mask &= coordinate < reveal(window.sizes[axis + 1], WIDE).to(UNSIGNED)
    offsets = down(rows * T.access.column_run, PLANAR) + across(columns, PLANAR)
    return upright(tl.load(x + offsets, mask, other=0), PLANAR)
