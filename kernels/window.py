"""The shifted operand of every pass: for each row of a tile, the input pixel that a tap reaches."""

from math import prod
from typing import NamedTuple

import triton.language as tl

from .indexing import Access, across, column_offsets, column_run, divisors, is_turned, unravel, upright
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
    cached: bool  # whether to load through the L1 cache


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
    x: View,
    group: int,
    grid: Ints,
    offsets: tuple[Table, ...],
    stride: Ints,
    pool: Ints,
    wide: bool,
    cached: bool,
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
    return window, Taps(offsets, stride, pool, cell_steps, Access(1, run, is_turned(x, run), wide), cached)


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
    """What these taps and channels read for these anchors; zero in the padding and where not `live`.

    The anchors broadcast against the other three, and so give the tile its shape.
    """
    WIDE: tl.constexpr = T.access.wide
    UNSIGNED: tl.constexpr = tl.uint64 if WIDE else tl.uint32
    rows, sampled, coordinates = anchor
    shifts = tl.full(taps.shape, 0, rows.dtype)
    mask = sampled & live
    for axis in tl.static_range(len(T.stride)):
        shift = look_up(taps, memory, T.offsets[axis], WIDE)
        shifts += shift * reveal(window.strides[axis + 1], WIDE)
        # Negative coordinates wrap to large ones, so one comparison checks both ends.
        mask &= (coordinates[axis] + shift).to(UNSIGNED) < reveal(window.sizes[axis + 1], WIDE).to(UNSIGNED)
    # The channels' pointers often outlast a loop, which leaves one instruction for each address.
    pointers = x + column_offsets(channels, window.column_stride, T.access)
    return tl.load(
        pointers + (rows + shifts) * T.access.column_run,
        mask,
        other=0,
        cache_modifier=".ca" if T.cached else "",
    )


@device_function
def gather_tile(
    x: tl.tensor,
    anchor: tl.tuple,
    taps: tl.tensor,
    channels: tl.tensor,
    live: tl.tensor,
    memory: tl.tensor,
    window: tl.tuple,
    T: tl.constexpr,
) -> tl.tensor:
    """`gather` as a (rows, columns) tile, for anchors that run `down` and a tap and channel per column."""
    TURNED: tl.constexpr = T.access.turned
    taps, channels, live = across(taps, TURNED), across(channels, TURNED), across(live, TURNED)
    return upright(gather(x, anchor, taps, channels, live, memory, window, T), TURNED)
