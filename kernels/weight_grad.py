"""The weight and bias gradients.

The sum over pixels is cut into parts. Each program writes its part's sums to a float32 workspace
(parts, taps x inputs + 1, C_out), whose last row is the bias gradient, and a second kernel adds the parts
in a fixed order. With no atomics, the result repeats bit for bit.
"""

from math import prod
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from . import tiles
from .indexing import Access, across, as_matrix, down, load_tile, row_run, span, upright
from .launch import Ints, Plan, View, needs_wide
from .numerics import (
    as_index,
    device_function,
    hide,
    multiply_add,
    narrow,
    reveal,
    round_tf32,
    sum_rows,
    widen,
)
from .pack import channels_last, pixels_last
from .tables import make_tables
from .window import Taps, anchors, as_window, gather, gather_tile, reach


class Sums(NamedTuple):
    groups: int
    inputs: int  # channels of one group
    outputs: int
    tap_count: int
    taps: Taps
    grad: Access
    tile: tiles.Tile  # its depth is in pixels
    row_blocks: int
    column_blocks: int
    tf32: bool
    thin: bool  # whether the operands come unpacked, and so pass through registers


@device_function
def begin(workspace: tl.tensor, steps: tl.tuple, C: tl.constexpr, GROUPS: tl.constexpr) -> tl.tuple:
    """A program's blocks of rows and columns, its group, its blocks of pixels, and its part's workspace."""
    # Programs that read the same pixels are neighbours, so they find them in the cache.
    program = tl.program_id(0)
    row_block = program % C.row_blocks
    column_block = program // C.row_blocks % C.column_blocks
    group = as_index(program // (C.row_blocks * C.column_blocks) % GROUPS, C.grad.wide)
    part = program // (C.row_blocks * C.column_blocks * GROUPS)
    first = part * reveal(steps[0], False)
    last = tl.minimum(first + reveal(steps[0], False), reveal(steps[1], False))
    workspace += part.to(tl.int64) * ((C.tap_count * C.inputs + 1) * C.groups * C.outputs)
    return row_block, span(column_block, C.tile.columns, C.grad.wide), group, first, last, workspace


@triton.jit
def matrix_sums_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    workspace: tl.tensor,
    memory: tl.tensor,
    window: tl.tuple,
    layout: tl.tuple,
    steps: tl.tuple,
    C: tl.constexpr,
) -> None:
    """A tile is (taps x inputs, outputs), summed over pixels."""
    WIDE: tl.constexpr = C.grad.wide
    BIAS_ROW: tl.constexpr = C.tap_count * C.inputs
    CHANNELS: tl.constexpr = C.groups * C.outputs
    row_block, outputs, group, first, last, workspace = begin(workspace, steps, C, C.groups)
    live = outputs < C.outputs
    channels = group * C.outputs + outputs
    rows = span(row_block, C.tile.rows, WIDE)
    # Adding up `grad` drags it through registers. A thin layer does that in passing, since it is bound by
    # memory; in any other, an extra block of rows does nothing else, and so holds up no matrix product.
    if not C.thin and row_block == C.row_blocks - 1:
        bias = tl.full((C.tile.depth, C.tile.columns), 0, tl.float32)
        for step in tl.range(first, last, num_stages=C.tile.stages):
            bias += widen(load_tile(grad, span(step, C.tile.depth, WIDE), channels, live, layout, C.grad))
        tl.store(workspace + BIAS_ROW * CHANNELS + channels, sum_rows(bias), live)
    else:
        # Packed, `x` is loaded as the product wants it: Triton doesn't pipeline a load behind a transpose.
        TURNED: tl.constexpr = C.thin and not C.taps.access.turned
        taps, inputs = down(rows // C.inputs, TURNED), down(group * C.inputs + rows % C.inputs, TURNED)
        total = tl.full((C.tile.rows, C.tile.columns), 0, tl.float32)
        bias = tl.full((C.tile.depth, C.tile.columns), 0, tl.float32)
        for step in tl.range(first, last, num_stages=C.tile.stages):
            pixels = span(step, C.tile.depth, WIDE)
            anchor = anchors(across(pixels, TURNED), 0, window, C.taps)
            a = upright(gather(x, anchor, taps, inputs, taps < C.tap_count, memory, window, C.taps), TURNED)
            b = load_tile(grad, pixels, channels, live, layout, C.grad)
            if C.thin:
                bias += widen(b)
            if C.tf32:  # `b` has to stay in shared memory
                a = round_tf32(a)
            total = multiply_add(a, b, total, C.tf32)
        mask = (rows < BIAS_ROW)[:, None] & live[None, :]
        tl.store(workspace + rows[:, None] * CHANNELS + channels[None, :], total, mask)
        if C.thin and row_block == 0:
            tl.store(workspace + BIAS_ROW * CHANNELS + channels, sum_rows(bias), live)


@triton.jit
def direct_sums_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    workspace: tl.tensor,
    memory: tl.tensor,
    window: tl.tuple,
    layout: tl.tuple,
    steps: tl.tuple,
    C: tl.constexpr,
) -> None:
    """A tile is (pixels, channels of all groups), with a running sum for each of `tile.rows` rows."""
    WIDE: tl.constexpr = C.grad.wide
    BIAS_ROW: tl.constexpr = C.tap_count * C.inputs
    CHANNELS: tl.constexpr = C.groups * C.outputs
    row_block, channels, _, first, last, workspace = begin(workspace, steps, C, 1)
    live = channels < CHANNELS
    top = row_block.to(channels.dtype) * C.tile.rows
    bias = tl.full((C.tile.depth, C.tile.columns), 0, tl.float32)
    totals = (bias,) * C.tile.rows
    for step in range(first, last):
        pixels = span(step, C.tile.depth, WIDE)
        anchor = anchors(down(pixels, C.taps.access.turned), 0, window, C.taps)
        b = widen(load_tile(grad, pixels, channels, live, layout, C.grad))
        bias += b
        updated: tl.tuple = ()
        for index in tl.static_range(C.tile.rows):
            row = tl.minimum(top + index, BIAS_ROW - 1)
            tap = tl.full((1,), row // C.inputs, row.dtype)
            inputs = channels // C.outputs * C.inputs + row % C.inputs
            a = gather_tile(x, anchor, tap, inputs, live, memory, window, C.taps)
            updated += (totals[index] + widen(a) * b,)
        totals = updated
    for index in tl.static_range(C.tile.rows):
        if top + index < BIAS_ROW:
            tl.store(workspace + (top + index) * CHANNELS + channels, sum_rows(totals[index]), live)
    if row_block == 0:
        tl.store(workspace + BIAS_ROW * CHANNELS + channels, sum_rows(bias), live)


class Total(NamedTuple):
    channels: int
    inputs: int
    padded_inputs: int  # as the workspace has them
    tap_count: int
    weight_strides: Ints
    bias_stride: int
    tile: tiles.Tile  # its depth is in parts
    wide: bool


@triton.jit
def total_kernel(
    workspace: tl.tensor, weight: tl.tensor, bias: tl.tensor, parts: tl.tensor, C: tl.constexpr
) -> None:
    """Rows go in the weight's order, (inputs, taps) and then the bias, so reads and writes both coalesce."""
    BLOCKS: tl.constexpr = (C.channels + C.tile.columns - 1) // C.tile.columns
    WEIGHTS: tl.constexpr = C.inputs * C.tap_count
    BIAS_ROW: tl.constexpr = C.padded_inputs * C.tap_count
    channels = span(tl.program_id(0) % BLOCKS, C.tile.columns, C.wide)
    rows = span(tl.program_id(0) // BLOCKS, C.tile.rows, C.wide)
    inputs, taps = rows // C.tap_count, rows % C.tap_count
    source = tl.where(rows < WEIGHTS, taps * C.padded_inputs + inputs, BIAS_ROW)
    offsets = source[:, None] * C.channels + channels[None, :]
    live = channels < C.channels
    count = reveal(parts, False)
    sums = tl.full((C.tile.depth, C.tile.rows, C.tile.columns), 0, tl.float32)
    for step in range((count + C.tile.depth - 1) // C.tile.depth):
        part = span(step, C.tile.depth, C.wide)[:, None, None]
        pointers = workspace + part * ((BIAS_ROW + 1) * C.channels) + offsets[None, :, :]
        sums += tl.load(pointers, (part < count) & live[None, None, :], other=0)
    total = tl.trans(narrow(tl.sum(sums, 0), weight.dtype.element_ty))
    within = inputs * C.weight_strides[1] + taps * C.weight_strides[2]
    pointers = weight + channels[:, None] * C.weight_strides[0] + within[None, :]
    tl.store(pointers, total, live[:, None] & (rows < WEIGHTS)[None, :])
    pointers = bias + channels[:, None] * C.bias_stride + 0 * rows[None, :]
    tl.store(pointers, total, live[:, None] & (rows == WEIGHTS)[None, :])


def _loadable_grad(plan: Plan, grad: View, groups: int) -> View:
    """`grad` in a layout that asynchronous copies can feed to the tensor cores."""
    if row_run(grad) == grad.vector:
        return grad
    # wgmma can't transpose 32-bit operands, and Triton's way round, a copy per number, suits few channels.
    transposed = plan.tf32 and plan.machine.capability == 90 and grad.sizes[1] // groups > 64
    if transposed or grad.sizes[1] // groups % grad.vector:
        return pixels_last(plan, grad)
    return channels_last(plan, grad, groups, False)


def plan_weight_grad(
    plan: Plan, x: View, grad: View, weight: View, bias: View, offsets: tuple[Ints, ...], stride: Ints
) -> None:
    """Fill `weight` (C_out, C_in / groups, taps) and `bias` (C_out,) from `x` and `grad`."""
    channels, true_inputs, tap_count = weight.sizes
    groups = x.sizes[1] // true_inputs
    outputs, grid = channels // groups, grad.sizes[2:]
    pixels = grad.sizes[0] * prod(grid)
    direct = tiles.is_direct(groups, true_inputs, outputs)
    thin = true_inputs <= tiles.THIN
    if not thin:
        x, grad = channels_last(plan, x, groups, False), _loadable_grad(plan, grad, groups)
    inputs = x.sizes[1] // groups
    rows = tap_count * inputs

    if direct:
        tile = tiles.direct_sums_tile(rows, channels, x.planar)
        blocks = triton.cdiv(rows, tile.rows), triton.cdiv(channels, tile.columns), 1
        x_group, grad_group = channels if inputs == outputs == 1 else 1, channels
    else:
        precision = tiles.Precision(x.dtype.itemsize, plan.tf32)
        tile = tiles.sums_tile(plan.machine, rows, outputs, precision, thin)
        blocks = triton.cdiv(rows, tile.rows) + (not thin), triton.cdiv(outputs, tile.columns), groups
        x_group, grad_group = inputs, outputs
    steps = triton.cdiv(pixels, tile.depth)
    part_steps = tiles.steps_per_part(plan.machine, tile, prod(blocks), steps)
    parts = triton.cdiv(steps, part_steps)
    workspace = plan.scratch((parts, rows + 1, channels), torch.float32)

    ones = (1,) * len(stride)
    wide = needs_wide(x, grad, workspace, weight, bias, reach=reach(x, grid, offsets, stride, ones))
    tables, memory = make_tables(plan, [*zip(*offsets, strict=True)])
    window, taps = as_window(x, x_group, grid, tables, stride, ones, wide, tile.cached)
    layout, access = as_matrix(grad, grad_group, wide, by_rows=not direct)
    config = Sums(groups, inputs, outputs, tap_count, taps, access, tile, *blocks[:2], plan.tf32, thin)
    kernel = direct_sums_kernel if direct else matrix_sums_kernel
    arguments = window, layout, (hide(part_steps), hide(steps))
    views = x, grad, workspace, memory
    plan.add(kernel, parts * prod(blocks), views, arguments, config)

    tile = tiles.total_tile(true_inputs * tap_count + 1, channels, parts)
    total = Total(channels, true_inputs, inputs, tap_count, weight.strides, bias.strides[0], tile, wide)
    programs = triton.cdiv(true_inputs * tap_count + 1, tile.rows) * triton.cdiv(channels, tile.columns)
    plan.add(total_kernel, programs, (workspace, weight, bias), (hide(parts),), total)
