"""A tensor as a matrix: a row for each pixel of each sample, and a column for each channel.

Strides reach the kernels in units of a compile-time run of adjacent elements. The compiler derives wide
loads from that arithmetic alone, so there is no alignment hint that could be wrong.
"""

from math import gcd, prod
from typing import NamedTuple

import triton
import triton.language as tl

from fsconv.shape import Ints

from .numerics import as_index, device_function
from .plan import View

LANES_FOLLOW_LAST_AXIS = not triton.__version__.startswith("3.6.")


class Access(NamedTuple):
    """The compile-time half of a matrix's layout. At most one of the runs exceeds 1."""

    row_run: int  # this many consecutive rows are adjacent in memory, and aligned
    column_run: int
    transposed: bool  # whether tiles are held as (columns, rows); see `is_transposed`
    int64_index: bool


class Layout(NamedTuple):
    """The run-time half. Rows, columns and strides count runs."""

    rows: int
    axes: tuple[Ints, ...]  # the `divisors` that turn a row into coordinates
    strides: Ints
    column_stride: int


def divisors(sizes: Ints) -> tuple[Ints, ...]:
    """(size, magic, shift) for each size, since GPUs have no integer divider.

    For n below 2**31, `n // size == ((n * magic >> 32) + n) >> shift`, and every step fits 32 bits.
    """
    found = []
    for size in sizes:
        shift = (size - 1).bit_length()
        magic = (((1 << shift) - size) << 32) // size + 1
        found.append((size, magic, shift))
    return tuple(found)


def row_axes(view: View) -> list[tuple[int, int]]:
    """(size, stride) of every axis but the channels, with neighbours merged where their strides allow."""
    merged: list[tuple[int, int]] = []
    for axis, (size, stride) in enumerate(zip(view.sizes, view.strides, strict=True)):
        if axis == 1 or size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    return merged or [(1, 0)]


def column_run(view: View, group: int) -> int:
    """How many channels one load may take, if tiles start at multiples of `group` channels."""
    if not view.aligned or view.strides[1] != 1:
        return 1
    return gcd(view.vector, group, *(stride for _, stride in row_axes(view)))


def row_run(view: View) -> int:
    """How many pixels one load may take: a full vector or one, so that new sizes need few compilations."""
    *outer, (size, stride) = row_axes(view)
    steps = [step for _, step in outer] + [view.strides[1]] * (view.sizes[1] > 1)
    return view.vector if view.aligned and stride == 1 and gcd(size, *steps) % view.vector == 0 else 1


def is_transposed(view: View, run: int) -> bool:
    """Whether to hold tiles transposed, so that a warp's lanes go to neighbours in memory.

    Lanes follow the runs. Where there are none, they follow a fixed axis of the tile.
    """
    return run == 1 and view.planar == LANES_FOLLOW_LAST_AXIS


def as_matrix(view: View, group: int, int64_index: bool, by_rows: bool = True) -> tuple[Layout, Access]:
    """A view (N, C, *spatial) as `load_tile` and `store_tile` want it. `by_rows` allows runs of rows."""
    across = column_run(view, group)
    down = row_run(view) if by_rows and across == 1 else 1
    sizes, strides = (list(values) for values in zip(*row_axes(view), strict=True))
    sizes[-1] //= down
    strides[-1] *= down
    run = across * down
    layout = Layout(
        prod(sizes),
        divisors(tuple(sizes)),
        tuple(stride // run for stride in strides),
        view.strides[1] // down,
    )
    return layout, Access(down, across, is_transposed(view, run), int64_index)


@device_function
def span(block: tl.tensor, SIZE: tl.constexpr, INT64: tl.constexpr) -> tl.tensor:
    """The indices in one block of SIZE."""
    return as_index(block, INT64) * SIZE + tl.arange(0, SIZE)


@device_function
def unravel(index: tl.tensor, axes: tl.tuple, INT64: tl.constexpr) -> tl.tuple:
    """Row-major coordinates of `index`. The first is not reduced, so it shows an index past the end."""
    coordinates: tl.tuple = ()
    for axis in tl.static_range(len(axes) - 1, 0, -1):
        size = as_index(axes[axis][0], INT64)
        if INT64:
            above = index // size
        else:
            unsigned = index.to(tl.uint32)
            magic = tl.cast(axes[axis][1], tl.uint32)
            shift = tl.cast(axes[axis][2], tl.uint32)
            # Not tl.umulhi, behind which Triton forgets that a run of rows shares one quotient.
            high = (unsigned.to(tl.uint64) * magic.to(tl.uint64) >> 32).to(tl.uint32)
            above = ((high + unsigned) >> shift).to(tl.int32)
        coordinates = (index - above * size,) + coordinates
        index = above
    return (index,) + coordinates


@device_function
def down(values: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """One value per row, shaped for a tile as it is held."""
    return tl.expand_dims(values, 0 if TRANSPOSED else 1)


@device_function
def across(values: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """One value per column, to go with `down`."""
    return tl.expand_dims(values, 1 if TRANSPOSED else 0)


@device_function
def transpose_if(tile: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """Between a (rows, columns) tile and the way that it is held, in either direction."""
    if TRANSPOSED:
        tile = tl.trans(tile)
    return tile


@device_function
def column_offsets(columns: tl.tensor, stride: tl.tensor, A: tl.constexpr) -> tl.tensor:
    columns = as_index(columns, A.int64_index)
    if A.column_run == 1:
        columns = columns * as_index(stride, A.int64_index) * A.row_run
    return columns


@device_function
def locate(
    rows: tl.tensor, columns: tl.tensor, live: tl.tensor, layout: tl.tuple, A: tl.constexpr
) -> tl.tuple:
    """Offsets and mask of a tile, as it is held. `live` marks the columns that exist."""
    runs = rows // A.row_run
    coordinates = unravel(runs, layout.axes, A.int64_index)
    offsets = coordinates[0] * as_index(layout.strides[0], A.int64_index)
    for axis in tl.static_range(1, len(layout.axes)):
        offsets += coordinates[axis] * as_index(layout.strides[axis], A.int64_index)
    offsets = offsets * (A.row_run * A.column_run)
    if A.row_run > 1:
        offsets += rows % A.row_run
    offsets = down(offsets, A.transposed) + across(
        column_offsets(columns, layout.column_stride, A), A.transposed
    )
    return offsets, down(runs < as_index(layout.rows, A.int64_index), A.transposed) & across(
        live, A.transposed
    )


@device_function
def load_tile(
    base: tl.tensor, rows: tl.tensor, columns: tl.tensor, live: tl.tensor, layout: tl.tuple, A: tl.constexpr
) -> tl.tensor:
    """A (rows, columns) tile, with zeros outside the matrix."""
    offsets, mask = locate(rows, columns, live, layout, A)
    return transpose_if(tl.load(base + offsets, mask, other=0), A.transposed)


@device_function
def store_tile(
    base: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
    layout: tl.tuple,
    A: tl.constexpr,
) -> None:
    offsets, mask = locate(rows, columns, live, layout, A)
    tl.store(base + offsets, transpose_if(tile, A.transposed), mask)
