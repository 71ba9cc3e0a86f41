"""Copies into the layouts that tensor cores load quickly: channels innermost, in whole aligned vectors."""

from math import prod
from typing import NamedTuple

import triton
import triton.language as tl

from . import tiles
from .indexing import Access, as_matrix, column_run, load_tile, span, store_tile
from .numerics import round_tf32
from .plan import Plan, View, needs_int64_index, round_up


class Copy(NamedTuple):
    source: Access
    target: Access
    source_columns: int
    target_columns: int  # the extra ones are zero, as are extra rows
    tile: tiles.Tile
    tf32: bool


@triton.jit
def copy_kernel(
    source: tl.tensor, target: tl.tensor, read: tl.tuple, write: tl.tuple, C: tl.constexpr
) -> None:
    BLOCKS: tl.constexpr = (C.target_columns + C.tile.block_n - 1) // C.tile.block_n
    rows = span(tl.program_id(0) // BLOCKS, C.tile.block_m, C.source.int64_index)
    columns = span(tl.program_id(0) % BLOCKS, C.tile.block_n, C.source.int64_index)
    tile = load_tile(source, rows, columns, columns < C.source_columns, read, C.source)
    if C.tf32:
        tile = round_tf32(tile)
    store_tile(target, tile, rows, columns, columns < C.target_columns, write, C.target)


def copy(plan: Plan, source: View, target: View, tf32: bool = False) -> None:
    """Between views (N, C, *spatial), as matrices. The target may have more rows and columns."""
    int64_index = needs_int64_index(source, target)
    columns = target.sizes[1]
    rows = prod(target.sizes) // columns
    read, source_access = as_matrix(source, source.sizes[1], int64_index)
    # A vector of bytes is 16 pixels, which few maps divide into: that is not worth a binary of its own.
    write, target_access = as_matrix(target, columns, int64_index, by_rows=target.dtype.itemsize > 1)
    tile = tiles.copy_tile(columns)
    config = Copy(source_access, target_access, source.sizes[1], columns, tile, tf32)
    programs = triton.cdiv(rows, tile.block_m) * triton.cdiv(columns, tile.block_n)
    plan.add(copy_kernel, programs, (source, target, read, write), config)


def _pack_rows(plan: Plan, source: View, columns: int, tf32: bool) -> View:
    """A contiguous copy (N, *spatial, columns) of a view (N, C, *spatial)."""
    packed = plan.scratch((source.sizes[0], *source.sizes[2:], columns), source.dtype)
    rows = prod(packed.sizes[:-1])
    copy(plan, source, packed._replace(sizes=(rows, columns), strides=(columns, 1)), tf32)
    return packed


def channels_last(plan: Plan, x: View, groups: int, tf32: bool) -> View:
    """`x` (N, C, *spatial) with each group's channels in whole vectors: itself, or a zero-padded copy."""
    if column_run(x, x.sizes[1] // groups) == x.vector:
        return x
    return channels_last_copy(plan, x, groups, tf32)


def channels_last_copy(plan: Plan, x: View, groups: int, tf32: bool) -> View:
    batch, channels, *spatial = x.sizes
    group = channels // groups
    padded = round_up(group, x.vector)
    if padded == group:
        packed = _pack_rows(plan, x, channels, tf32)
    else:
        sizes, strides = (batch, group, *spatial, groups), (*x.strides, group * x.strides[1])
        packed = _pack_rows(plan, x._replace(sizes=sizes, strides=strides), padded, tf32)
    strides = (packed.strides[0], 1, *packed.strides[1 : 1 + len(spatial)])
    return packed._replace(sizes=(batch, padded * groups, *spatial), strides=strides)


def pixels_last(plan: Plan, x: View) -> View:
    """A zero-padded copy of `x` (N, C, *spatial) as a matrix (pixels, C) whose columns are contiguous."""
    channels = x.sizes[1]
    rows = round_up(prod(x.sizes) // channels, 128 // x.dtype.itemsize)
    packed = plan.scratch((channels, rows), x.dtype)._replace(sizes=(rows, channels), strides=(1, rows))
    copy(plan, x, packed, False)
    return packed


def pack_weight(plan: Plan, weight: View, inputs: int, tf32: bool) -> View:
    """A copy of a weight (outputs, inputs, taps, groups) with its inputs innermost, padded with zeros."""
    packed = _pack_rows(plan, weight, inputs, tf32)
    outputs, taps, groups, _ = packed.sizes
    return packed._replace(
        sizes=(outputs, inputs, taps, groups), strides=(packed.strides[0], 1, *packed.strides[1:3])
    )
