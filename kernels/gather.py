"""The shifted operand of every pass: for each row of a tile, the input pixel that a tap reaches."""

from math import prod
from typing import NamedTuple

import triton.language as tl

from fsconv.shape import Ints

from .indexing import (
    Access,
    across,
    column_offsets,
    column_run,
    divisors,
    is_transposed,
    transpose_if,
    unravel,
)
from .numerics import as_index, device_function
from .plan import View
from .tables import Table, look_up


class Taps(NamedTuple):
    """At compile time: cell c of position q reads input `(q * pool + c) * stride + offsets[tap]`."""

    offsets: tuple[Table, ...]  # one table per axis
    stride: Ints
    pool: Ints
    cell_steps: Ints  # row-major strides within the pool's window
    access: Access
    cached: bool  # whether to load through the L1 cache


class Source(NamedTuple):
    """The input at run time. Each tuple starts with the batch axis, and strides count runs."""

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


def as_source(
    x: View,
    group: int,
    grid: Ints,
    offsets: tuple[Table, ...],
    stride: Ints,
    pool: Ints,
    int64_index: bool,
    cached: bool,
) -> tuple[Source, Taps]:
    """`x` (N, C, *spatial) as `gather` wants it, for tiles that start at multiples of `group` channels."""
    run = column_run(x, group)
    batch, _, *sizes = x.sizes
    strides = (x.strides[0], *x.strides[2:])
    source = Source(
        divisors((batch, *grid)),
        (batch, *sizes),
        tuple(step // run for step in strides),
        x.strides[1],
    )
    cell_steps = tuple(prod(pool[axis + 1 :]) for axis in range(len(pool)))
    return source, Taps(
        offsets, stride, pool, cell_steps, Access(1, run, is_transposed(x, run), int64_index), cached
    )


@device_function
def anchors(positions: tl.tensor, cells: tl.tensor, source: tl.tuple, T: tl.constexpr) -> tl.tuple:
    """What a tap at offset zero would read: its offset, whether its sample exists, and its coordinates."""
    INT64: tl.constexpr = T.access.int64_index
    grid = unravel(positions, source.axes, INT64)
    offsets = grid[0] * as_index(source.strides[0], INT64)
    coordinates: tl.tuple = ()
    for axis in tl.static_range(len(T.stride)):
        coordinate = grid[axis + 1]
        if T.pool[axis] > 1:
            coordinate = coordinate * T.pool[axis] + cells // T.cell_steps[axis] % T.pool[axis]
        coordinate *= T.stride[axis]
        offsets += coordinate * as_index(source.strides[axis + 1], INT64)
        coordinates += (coordinate,)
    return offsets, grid[0] < as_index(source.sizes[0], INT64), coordinates


@device_function
def gather(
    x: tl.tensor,
    anchor: tl.tuple,
    taps: tl.tensor,
    channels: tl.tensor,
    live: tl.tensor,
    memory: tl.tensor,
    source: tl.tuple,
    T: tl.constexpr,
) -> tl.tensor:
    """What these taps and channels read for these anchors; zero in the padding and where not `live`.

    The anchors broadcast against the other three, and so give the tile its shape.
    """
    INT64: tl.constexpr = T.access.int64_index
    UNSIGNED: tl.constexpr = tl.uint64 if INT64 else tl.uint32
    rows, sampled, coordinates = anchor
    shifts = tl.full(taps.shape, 0, rows.dtype)
    mask = sampled & live
    for axis in tl.static_range(len(T.stride)):
        shift = look_up(taps, memory, T.offsets[axis], INT64)
        shifts += shift * as_index(source.strides[axis + 1], INT64)
        # Negative coordinates wrap to large ones, so one comparison checks both ends.
        mask &= (coordinates[axis] + shift).to(UNSIGNED) < as_index(source.sizes[axis + 1], INT64).to(
            UNSIGNED
        )
    # The channels' pointers often outlast a loop, which leaves one instruction for each address.
    pointers = x + column_offsets(channels, source.column_stride, T.access)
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
    source: tl.tuple,
    T: tl.constexpr,
) -> tl.tensor:
    """`gather` as a (rows, columns) tile, for anchors that run `down` and a tap and channel per column."""
    TRANSPOSED: tl.constexpr = T.access.transposed
    taps, channels, live = across(taps, TRANSPOSED), across(channels, TRANSPOSED), across(live, TRANSPOSED)
    return transpose_if(gather(x, anchor, taps, channels, live, memory, source, T), TRANSPOSED)
