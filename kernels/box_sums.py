"""The weight and bias gradients of wide layers on Hopper, from boxes of pixels that the copy engine loads.

A block sums one tap's (inputs, outputs) tile over one split of the boxes from which that tap reaches the
input. The splits take turns along the boxes, so all blocks sweep the batch in step and share the L2 cache.
The bias gradient is one more sum of this kind, without the input.
"""

from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

import triton
import triton.language as tl
from triton import cdiv

from fsconv.backends.base import KernelChoice
from fsconv.shape import Ints

from . import halo_layout, splitk
from .halo_layout import COLUMNS, IMAGES, ROWS, Taps, pixel_size
from .numerics import as_index, device_function, multiply_add, widen
from .plan import Plan, View
from .tables import Table, look_up, make_tables
from .tiles import Tile

TILE = Tile(block_m=128, block_n=256, block_k=64, warps=8, stages=4)  # the fastest of a sweep on an H100
# (images, rows, columns) of block_k pixels. They are few, so that new input sizes seldom need a new binary.
BOXES = ((1, 8, 8), (1, 1, 64), (4, 16, 1), (16, 4, 1), (32, 2, 1))


class BoxSums(NamedTuple):
    inputs: int
    outputs: int
    tap_count: int
    row_offsets: Table  # of each tap, and a zero for the bias
    column_offsets: Table
    box: Ints
    tile: Tile


@device_function
def reached(offset: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, SIDE: tl.constexpr) -> tl.tuple:
    """Along one axis: the first output from which a tap reaches the input, and the boxes from there."""
    start = tl.maximum(-offset, 0)
    length = tl.maximum(tl.minimum(outputs, inputs - offset) - start, 1)
    return start, (length + SIDE - 1) // SIDE


@device_function
def box_corner(box: tl.tensor, region: tl.tuple, C: tl.constexpr) -> tl.tuple:
    top, down, left, across = region
    line = (tl.cast(box, tl.uint32) // across.to(tl.uint32)).to(tl.int32)
    slab = (line.to(tl.uint32) // down.to(tl.uint32)).to(tl.int32)
    return slab * C.box[0], top + (line - slab * down) * C.box[1], left + (box - line * across) * C.box[2]


@triton.jit
def box_sums_kernel(
    x: tl.tensor_descriptor,
    grad: tl.tensor_descriptor,
    workspace: tl.tensor,
    memory: tl.tensor,
    x_size: tl.tuple,
    grad_size: tl.tuple,
    first_blocks: tl.tuple,
    C: tl.constexpr,
) -> None:
    """`first_blocks` has the start of each tap's blocks in the grid, that of the bias's, and their end."""
    BLOCKS_M: tl.constexpr = (C.inputs + C.tile.block_m - 1) // C.tile.block_m
    BLOCKS_N: tl.constexpr = (C.outputs + C.tile.block_n - 1) // C.tile.block_n
    BIAS_ROW: tl.constexpr = C.tap_count * C.inputs

    # This block's job.
    program = tl.program_id(0)
    tap, first, last = program * 0, program * 0, as_index(first_blocks[1], False)
    for later in tl.static_range(1, C.tap_count + 1):
        is_later = program >= as_index(first_blocks[later], False)
        tap = tl.where(is_later, later, tap)
        first = tl.where(is_later, as_index(first_blocks[later], False), first)
        last = tl.where(is_later, as_index(first_blocks[later + 1], False), last)
    is_bias = tap == C.tap_count
    blocks_per_split = tl.where(is_bias, BLOCKS_N, BLOCKS_M * BLOCKS_N)
    splits = (last - first) // blocks_per_split
    split = (program - first) // blocks_per_split
    first_input = (program - first) % blocks_per_split // BLOCKS_N * C.tile.block_m
    first_output = (program - first) % BLOCKS_N * C.tile.block_n

    # Its boxes.
    row_offset = look_up(tap, memory, C.row_offsets, False)
    column_offset = look_up(tap, memory, C.column_offsets, False)
    rows, columns = as_index(grad_size[1], False), as_index(grad_size[2], False)
    x_rows = tl.where(is_bias, rows, as_index(x_size[1], False))
    x_columns = tl.where(is_bias, columns, as_index(x_size[2], False))
    top, down = reached(row_offset, x_rows, rows, C.box[1])
    left, across = reached(column_offset, x_columns, columns, C.box[2])
    region = top, down, left, across
    boxes = (as_index(grad_size[0], False) + C.box[0] - 1) // C.box[0] * down * across

    workspace += split.to(tl.int64) * ((BIAS_ROW + 1) * C.outputs)
    outputs = first_output + tl.arange(0, C.tile.block_n)
    if is_bias:
        bias = tl.full((C.tile.block_k, C.tile.block_n), 0, tl.float32)
        for box in tl.range(split, boxes, splits, num_stages=C.tile.stages):
            image, row, column = box_corner(box, region, C)
            bias += widen(grad.load([image, row, column, first_output]).reshape(bias.shape))
        tl.store(workspace + BIAS_ROW * C.outputs + outputs, tl.sum(bias, 0), outputs < C.outputs)
    else:
        total = tl.full((C.tile.block_m, C.tile.block_n), 0, tl.float32)
        for box in range(split, boxes, splits):
            image, row, column = box_corner(box, region, C)
            b = grad.load([image, row, column, first_output]).reshape(C.tile.block_k, C.tile.block_n)
            a = x.load([image, row + row_offset, column + column_offset, first_input])
            total = multiply_add(tl.trans(a.reshape(C.tile.block_k, C.tile.block_m)), b, total, False)
        inputs = first_input + tl.arange(0, C.tile.block_m)
        pointers = workspace + (tap * C.inputs + inputs)[:, None] * C.outputs + outputs[None, :]
        tl.store(pointers, total, (inputs < C.inputs)[:, None] & (outputs < C.outputs)[None, :])


def _count_boxes(offsets: Taps, box: Ints, x_size: Ints, out_size: Ints) -> list[int]:
    """For each tap, and then for the bias."""
    sizes = [halo_layout.reached_outputs([offset], x_size, out_size)[1] for offset in offsets]
    return [prod(map(cdiv, size, box)) for size in (*sizes, out_size)]


def plan_box_sums(plan: Plan, x: View, grad: View, weight: View, bias: View, offsets: Taps) -> None:
    """`x` and `grad` are copyable, and `offsets` are for (image, row, column)."""
    inputs, outputs = x.sizes[1], grad.sizes[1]
    x_size, out_size = pixel_size(x), pixel_size(grad)
    box = min(BOXES, key=lambda box: sum(_count_boxes(offsets, box, x_size, out_size)))
    blocks_n = cdiv(outputs, TILE.block_n)
    blocks_per_split = [cdiv(inputs, TILE.block_m) * blocks_n] * len(offsets) + [blocks_n]
    box_counts = _count_boxes(offsets, box, x_size, out_size)
    splits = splitk.share_out(box_counts, blocks_per_split, plan.machine.num_sms)
    first_blocks = (0, *accumulate(map(mul, splits, blocks_per_split)))

    _, row_offsets, column_offsets = zip(*offsets, (0, 0, 0), strict=True)
    (row_table, column_table), memory = make_tables(plan, [row_offsets, column_offsets])
    workspace = splitk.workspace(plan, max(splits), len(offsets), inputs, outputs, x.dtype)
    innermost_first = COLUMNS, ROWS, IMAGES
    arguments = (
        halo_layout.tensor_map(x, innermost_first, TILE.block_m, box[::-1]),
        halo_layout.tensor_map(grad, innermost_first, TILE.block_n, box[::-1]),
        workspace,
        memory,
        x_size,
        out_size,
        first_blocks,
    )
    config = BoxSums(inputs, outputs, len(offsets), row_table, column_table, box, TILE)
    plan.add(box_sums_kernel, first_blocks[-1], arguments, config)
    splitk.plan_reduce(plan, workspace, tuple(splits), weight, bias)
    plan.choice = KernelChoice("TMA boxes, split-K", TILE.describe())
