"""ReLU and max-pooling of a tile that is still in registers, and the gradient's way back through them."""

from math import prod
from typing import NamedTuple

import triton
import triton.language as tl

from fsconv.backends import base
from fsconv.backends.base import KernelChoice
from fsconv.shape import Ints

from . import tiles
from .indexing import Access, as_matrix, divisors, load_tile, span, store_tile, unravel
from .numerics import as_index, device_function, narrow, widen
from .plan import Plan, View, needs_int64_index

BLOCKED = tl.constexpr(base.BLOCKED)


class Pooling(NamedTuple):
    """How a tile's rows are dealt out: as (blocks, slots, run) for `run` positions of `cells` cells each.

    A thread of a matrix instruction holds rows r and r + 8 of each 16, and a warp holds all 16. With a
    window's cells in the top bits of those 16, its maximum needs the fewest shuffles.
    """

    cells: int
    slots: int  # cells, rounded up to a power of two; the spare ones repeat the last cell
    run: int


def pooling(pool: Ints) -> Pooling:
    slots = triton.next_power_of_2(prod(pool))
    return Pooling(prod(pool), slots, max(16 // slots, 1))


@device_function
def assign_rows(block: tl.tensor, ROWS: tl.constexpr, P: tl.constexpr, INT64: tl.constexpr) -> tl.tuple:
    """The pooled position and the window's cell that each row of a tile computes."""
    rows = span(block, ROWS, INT64)
    cells = tl.minimum(tl.arange(0, ROWS) // P.run % P.slots, P.cells - 1)
    if P.cells > 1:
        rows = rows // (P.slots * P.run) * P.run + rows % P.run
    return rows, cells


@device_function
def max_pool(tile: tl.tensor, P: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """Each window's maximum as DTYPE, and its cell, for a float32 tile without negative numbers.

    As in torch the first maximum wins, or else the last NaN. Values are rounded before they are compared,
    as they would be between separate layers.
    """
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    cells = assign_rows(tl.program_id(0), ROWS, P, False)[1][:, None]
    # Such floats sort as their bits do, so one integer maximum finds the value and breaks the tie. A
    # 16-bit value leaves the low byte of its float32 form free for that.
    SHIFT: tl.constexpr = 8 if tl.float32 == DTYPE else 0
    nan = tile != tile
    bits = tl.where(nan, 0x7FFF0000, widen(narrow(tile, DTYPE)).to(tl.int32, bitcast=True))
    keys = bits.to(tl.int64 if SHIFT else tl.int32) << SHIFT | tl.where(nan, cells, 255 - cells)
    best = tl.max(tl.reshape(keys, (ROWS // (P.slots * P.run), P.slots, P.run, COLUMNS)), 1)
    best = tl.reshape(best, (ROWS // P.slots, COLUMNS))
    value = (best >> 8 << 8 >> SHIFT).to(tl.int32).to(tl.float32, bitcast=True)
    rank = best.to(tl.int32) & 255
    position = tl.where(value != value, rank, 255 - rank)
    return narrow(value, DTYPE), tl.where(value == 0, BLOCKED, position).to(tl.uint8)


class Unpool(NamedTuple):
    pool: Ints
    cells: int
    channels: int
    grad: Access
    gate: Access
    full: Access
    tile: tiles.Tile


@triton.jit
def unpool_kernel(
    grad: tl.tensor,
    gate: tl.tensor,
    full: tl.tensor,
    grad_layout: tl.tuple,
    gate_layout: tl.tuple,
    full_layout: tl.tuple,
    axes: tl.tuple,
    pooled_sizes: tl.tuple,
    C: tl.constexpr,
) -> None:
    INT64: tl.constexpr = C.full.int64_index
    BLOCKS: tl.constexpr = (C.channels + C.tile.block_n - 1) // C.tile.block_n
    rows = span(tl.program_id(0) // BLOCKS, C.tile.block_m, INT64)
    columns = span(tl.program_id(0) % BLOCKS, C.tile.block_n, INT64)
    live = columns < C.channels
    if C.cells == 1:
        pooled = rows
        blocked = widen(load_tile(gate, pooled, columns, live, gate_layout, C.gate)) <= 0
    else:
        coordinates = unravel(rows, axes, INT64)
        pooled = coordinates[0]
        cell = tl.full(rows.shape, 0, rows.dtype)
        covered = rows >= 0
        for axis in tl.static_range(len(C.pool)):
            size = as_index(pooled_sizes[axis], INT64)
            pooled = pooled * size + coordinates[axis + 1] // C.pool[axis]
            cell = cell * C.pool[axis] + coordinates[axis + 1] % C.pool[axis]
            covered &= coordinates[axis + 1] // C.pool[axis] < size
        # The pixels past the last whole window go to a row that doesn't exist, and so get zero.
        pooled = tl.where(covered, pooled, as_index(grad_layout.rows, INT64))
        blocked = load_tile(gate, pooled, columns, live, gate_layout, C.gate) != cell[:, None]
    passed = tl.where(blocked, 0.0, widen(load_tile(grad, pooled, columns, live, grad_layout, C.grad)))
    store_tile(full, narrow(passed, full.dtype.element_ty), rows, columns, live, full_layout, C.full)


def plan_unpool(plan: Plan, grad: View, gate: View, full: View, pool: Ints) -> None:
    """Spread `grad` over `full` (N, C, *spatial). `gate` is the positions or, without a pool, the output."""
    batch, channels, *sizes = full.sizes
    views = grad, gate, full
    int64_index = needs_int64_index(*views)
    matrices = [as_matrix(view, channels, int64_index, by_rows=prod(pool) == 1) for view in views]
    layouts, (grad_access, gate_access, full_access) = zip(*matrices, strict=True)
    tile = tiles.unpool_tile(channels, full.planar)
    programs = triton.cdiv(batch * prod(sizes), tile.block_m) * triton.cdiv(channels, tile.block_n)
    arguments = *layouts, divisors((batch, *sizes)), grad.sizes[2:]
    config = Unpool(pool, prod(pool), channels, grad_access, gate_access, full_access, tile)
    plan.add(unpool_kernel, programs, (*views, *arguments), config)
    plan.choice = KernelChoice("unpool", tile.describe())
