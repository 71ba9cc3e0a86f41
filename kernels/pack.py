"""Copies into the layouts that tensor cores load quickly: channels innermost, in whole aligned vectors."""

from math import prod
from typing import NamedTuple

import triton
import triton.language as tl

from . import tiles
from .indexing import Access, as_matrix, column_run, load_tile, span, store_tile
from .launch import Plan, View, needs_wide
from .numerics import round_tf32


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
    BLOCKS: tl.constexpr = (C.target_columns + C.tile.columns - 1) // C.tile.columns
    rows = span(tl.program_id(0) // BLOCKS, C.tile.rows, C.source.wide)
    columns = span(tl.program_id(0) % BLOCKS, C.tile.columns, C.source.wide)
    tile = load_tile(source, rows, columns, columns < C.source_columns, read, C.source)
    if C.tf32:
        tile = round_tf32(tile)
    store_tile(target, tile, rows, columns, columns < C.target_columns, write, C.target)


def _copy(plan: Plan, source: View, target: View, tf32: bool) -> None:
    """From any view (N, C, *spatial) to a matrix (rows, columns) that is at least as large."""
    wide = needs_wide(source, target)
    rows, columns = target.sizes
    read, source_access = as_matrix(source, source.sizes[1], wide)
    write, target_access = as_matrix(target, columns, wide)
    tile = tiles.copy_tile(columns)
    config = Copy(source_access, target_access, source.sizes[1], columns, tile, tf32)
    programs = triton.cdiv(rows, tile.rows) * triton.cdiv(columns, tile.columns)
    plan.add(copy_kernel, programs, (source, target), (read, write), config)


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit


def _pack_rows(plan: Plan, source: View, columns: int, tf32: bool) -> View:
    """A contiguous copy (N, *spatial, columns) of a view (N, C, *spatial)."""
    packed = plan.scratch((source.sizes[0], *source.sizes[2:], columns), source.dtype)
    rows = prod(packed.sizes[:-1])
    _copy(plan, source, packed._replace(sizes=(rows, columns), strides=(columns, 1)), tf32)
    return packed


def channels_last(plan: Plan, x: View, groups: int, tf32: bool) -> View:
    """`x` (N, C, *spatial) with each group's channels in whole vectors: itself, or a zero-padded copy."""
    batch, channels, *spatial = x.sizes
    group = channels // groups
    if column_run(x, group) == x.vector:
        return x
    padded = _round_up(group, x.vector)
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
    rows = _round_up(prod(x.sizes) // channels, 128 // x.dtype.itemsize)
    packed = plan.scratch((channels, rows), x.dtype)._replace(sizes=(rows, channels), strides=(1, rows))
    _copy(plan, x, packed, False)
    return packed


def pack_weight(plan: Plan, weight: View, inputs: int, tf32: bool) -> View:
    """A copy of a weight (outputs, inputs, taps, groups) with its inputs innermost, padded with zeros."""
    packed = _pack_rows(plan, weight, inputs, tf32)
    outputs, taps, groups, _ = packed.sizes
    return packed._replace(
        sizes=(outputs, inputs, taps, groups), strides=(packed.strides[0], 1, *packed.strides[1:3])
    )
