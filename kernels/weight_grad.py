"""The weight and bias gradients in Triton, for any layer. `splitk` says how their sums are split."""

from math import prod
from typing import NamedTuple

import triton
import triton.language as tl

from fsconv.backends.base import KernelChoice
from fsconv.shape import Ints

from . import splitk, tiles
from .gather import Taps, anchors, as_source, gather, gather_tile, reach
from .indexing import Access, across, as_matrix, down, load_tile, row_run, span, transpose_if
from .numerics import accumulate, as_index, device_function, round_tf32, widen
from .pack import channels_last, pixels_last
from .plan import Plan, View, needs_int64_index
from .tables import make_tables


class WeightGrad(NamedTuple):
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
    strict: bool
    thin: bool  # whether the operands come unpacked, and so pass through registers


@device_function
def prologue(workspace: tl.tensor, steps: tl.tuple, C: tl.constexpr, GROUPS: tl.constexpr) -> tl.tuple:
    """A program's blocks of rows and columns, its group, its blocks of pixels, and its split's workspace."""
    # Programs that read the same pixels are neighbours, so they find them in the cache.
    program = tl.program_id(0)
    row_block = program % C.row_blocks
    column_block = program // C.row_blocks % C.column_blocks
    group = as_index(program // (C.row_blocks * C.column_blocks) % GROUPS, C.grad.int64_index)
    split = program // (C.row_blocks * C.column_blocks * GROUPS)
    first = split * as_index(steps[0], False)
    last = tl.minimum(first + as_index(steps[0], False), as_index(steps[1], False))
    workspace += split.to(tl.int64) * ((C.tap_count * C.inputs + 1) * C.groups * C.outputs)
    return row_block, span(column_block, C.tile.block_n, C.grad.int64_index), group, first, last, workspace


@triton.jit
def gemm_weight_grad_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    workspace: tl.tensor,
    memory: tl.tensor,
    source: tl.tuple,
    layout: tl.tuple,
    steps: tl.tuple,
    C: tl.constexpr,
) -> None:
    """A tile is (taps x inputs, outputs), summed over pixels."""
    INT64: tl.constexpr = C.grad.int64_index
    BIAS_ROW: tl.constexpr = C.tap_count * C.inputs
    CHANNELS: tl.constexpr = C.groups * C.outputs
    SUM: tl.constexpr = workspace.dtype.element_ty
    row_block, outputs, group, first, last, workspace = prologue(workspace, steps, C, C.groups)
    live = outputs < C.outputs
    channels = group * C.outputs + outputs
    rows = span(row_block, C.tile.block_m, INT64)
    # Adding up `grad` drags it through registers. A thin layer does that in passing, since it is bound by
    # memory; in any other, an extra block of rows does nothing else, and so holds up no matrix product.
    if not C.thin and row_block == C.row_blocks - 1:
        bias = tl.full((C.tile.block_k, C.tile.block_n), 0, SUM)
        for step in tl.range(first, last, num_stages=C.tile.stages):
            bias += widen(load_tile(grad, span(step, C.tile.block_k, INT64), channels, live, layout, C.grad))
        tl.store(workspace + BIAS_ROW * CHANNELS + channels, tl.sum(bias, 0), live)
    else:
        # Packed, `x` is loaded as the product wants it: Triton doesn't pipeline a load behind a transpose.
        TRANSPOSED: tl.constexpr = C.thin and not C.taps.access.transposed
        taps, inputs = (
            down(rows // C.inputs, TRANSPOSED),
            down(group * C.inputs + rows % C.inputs, TRANSPOSED),
        )
        total = tl.full((C.tile.block_m, C.tile.block_n), 0, tl.float32)
        lost = total
        bias = tl.full((C.tile.block_k, C.tile.block_n), 0, SUM)
        for step in tl.range(first, last, num_stages=C.tile.stages):
            pixels = span(step, C.tile.block_k, INT64)
            anchor = anchors(across(pixels, TRANSPOSED), 0, source, C.taps)
            a = transpose_if(
                gather(x, anchor, taps, inputs, taps < C.tap_count, memory, source, C.taps), TRANSPOSED
            )
            b = load_tile(grad, pixels, channels, live, layout, C.grad)
            if C.thin:
                bias += widen(b)
            if C.tf32:  # `b` has to stay in shared memory
                a = round_tf32(a)
            total, lost = accumulate(a, b, total, lost, C.tf32, C.strict)
        if C.strict:
            total = total.to(SUM) + lost.to(SUM)
        mask = (rows < BIAS_ROW)[:, None] & live[None, :]
        tl.store(workspace + rows[:, None] * CHANNELS + channels[None, :], total, mask)
        if C.thin and row_block == 0:
            tl.store(workspace + BIAS_ROW * CHANNELS + channels, tl.sum(bias, 0), live)


@triton.jit
def direct_weight_grad_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    workspace: tl.tensor,
    memory: tl.tensor,
    source: tl.tuple,
    layout: tl.tuple,
    steps: tl.tuple,
    C: tl.constexpr,
) -> None:
    """A tile is (pixels, channels of all groups), with a running sum for each of `tile.block_m` rows."""
    INT64: tl.constexpr = C.grad.int64_index
    BIAS_ROW: tl.constexpr = C.tap_count * C.inputs
    CHANNELS: tl.constexpr = C.groups * C.outputs
    SUM: tl.constexpr = workspace.dtype.element_ty
    row_block, channels, _, first, last, workspace = prologue(workspace, steps, C, 1)
    live = channels < CHANNELS
    top = row_block.to(channels.dtype) * C.tile.block_m
    bias = tl.full((C.tile.block_k, C.tile.block_n), 0, SUM)
    totals = (tl.full(bias.shape, 0, tl.float32),) * C.tile.block_m
    for step in range(first, last):
        pixels = span(step, C.tile.block_k, INT64)
        anchor = anchors(down(pixels, C.taps.access.transposed), 0, source, C.taps)
        b = widen(load_tile(grad, pixels, channels, live, layout, C.grad))
        bias += b
        updated: tl.tuple = ()
        for index in tl.static_range(C.tile.block_m):
            row = tl.minimum(top + index, BIAS_ROW - 1)
            tap = tl.full((1,), row // C.inputs, row.dtype)
            inputs = channels // C.outputs * C.inputs + row % C.inputs
            a = gather_tile(x, anchor, tap, inputs, live, memory, source, C.taps)
            updated += (totals[index] + widen(a) * b,)
        totals = updated
    for index in tl.static_range(C.tile.block_m):
        if top + index < BIAS_ROW:
            tl.store(workspace + (top + index) * CHANNELS + channels, tl.sum(totals[index].to(SUM), 0), live)
    if row_block == 0:
        tl.store(workspace + BIAS_ROW * CHANNELS + channels, tl.sum(bias, 0), live)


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
        tile = tiles.direct_weight_grad_tile(rows, channels, x.planar)
        blocks = triton.cdiv(rows, tile.block_m), triton.cdiv(channels, tile.block_n), 1
        x_group, grad_group = channels if inputs == outputs == 1 else 1, channels
    else:
        precision = tiles.Precision(x.dtype.itemsize, plan.tf32)
        tile = tiles.weight_grad_tile(plan.machine, rows, outputs, precision, thin)
        blocks = triton.cdiv(rows, tile.block_m) + (not thin), triton.cdiv(outputs, tile.block_n), groups
        x_group, grad_group = inputs, outputs
    steps = triton.cdiv(pixels, tile.block_k)
    split_steps = tiles.steps_per_split(plan.machine, tile, prod(blocks), steps)
    splits = triton.cdiv(steps, split_steps)
    workspace = splitk.workspace(plan, splits, tap_count, inputs, channels, x.dtype)

    ones = (1,) * len(stride)
    int64_index = needs_int64_index(
        x, grad, workspace, weight, bias, reach=reach(x, grid, offsets, stride, ones)
    )
    tables, memory = make_tables(plan, [*zip(*offsets, strict=True)])
    source, taps = as_source(x, x_group, grid, tables, stride, ones, int64_index, tile.cached)
    layout, access = as_matrix(grad, grad_group, int64_index, by_rows=not direct)
    config = WeightGrad(
        groups=groups,
        inputs=inputs,
        outputs=outputs,
        tap_count=tap_count,
        taps=taps,
        grad=access,
        tile=tile,
        row_blocks=blocks[0],
        column_blocks=blocks[1],
        tf32=plan.tf32,
        strict=plan.is_strict(x.dtype),
        thin=thin,
    )
    kernel = direct_weight_grad_kernel if direct else gemm_weight_grad_kernel
    arguments = x, grad, workspace, memory, source, layout, (split_steps, steps)
    plan.add(kernel, splits * prod(blocks), arguments, config)
    plan.choice = KernelChoice("direct, split-K" if direct else "implicit GEMM, split-K", tile.describe())
    splitk.plan_reduce(plan, workspace, (splits,), weight, bias)
