"""Plans for the Triton kernels of `conv`: the forward pass, the fused block and the input gradient."""

from math import prod

import torch
import triton

from fsconv.backends.base import KernelChoice

from . import tiles
from .conv import Conv, Phases, direct_kernel, gemm_kernel
from .gather import as_source, reach
from .indexing import as_matrix
from .pack import channels_last, pack_weight
from .plan import Plan, View, needs_int64_index
from .pool import pooling
from .tables import make_tables
from .walk import Output, Walk, forward_walk

_KERNEL_NAMES = {
    "gemm": "implicit GEMM",
    "thin": "implicit GEMM, unpacked",
    "direct": "direct",
    "sum": "pointwise GEMM, then shifted sum",
}


def plan_conv(plan: Plan, x: View, weight: View, walk: Walk, output: Output) -> None:
    """Convolve `x` (N, C, *spatial) with a weight from `by_groups`."""
    outputs, inputs, taps, groups = weight.sizes
    if tiles.is_direct(groups, inputs, outputs):
        _launch(plan, "direct", x, pack_weight(plan, weight, inputs, False), walk, output)
    elif inputs <= tiles.THIN:
        _launch(plan, "thin", x, weight, walk, output)
    elif tiles.multiplies_first(groups, inputs, outputs, taps) and prod(walk.stride) == 1:
        _multiply_then_shift(plan, x, weight, walk, output)
    else:
        x = channels_last(plan, x, groups, plan.tf32)
        weight = pack_weight(plan, weight, x.sizes[1] // groups, plan.tf32)
        _launch(plan, "gemm", x, weight, walk, output)


def _multiply_then_shift(plan: Plan, x: View, weight: View, walk: Walk, output: Output) -> None:
    """For 1 to 4 output channels: read `x` once instead of once per tap, and shift the few products."""
    outputs, inputs, taps, _ = weight.sizes
    batch, _, *sizes = x.sizes
    packed = pack_weight(plan, weight, inputs, False)
    filters = packed._replace(sizes=(outputs * taps, inputs, 1, 1), strides=(inputs, 1, 0, 0))
    products = plan.scratch((batch, outputs * taps, *sizes), torch.float32)
    pointwise = forward_walk(((0,) * len(sizes),), walk.stride)
    _launch(plan, "thin", x, filters, pointwise, Output(products))
    channels = packed._replace(sizes=(outputs, 1, taps, 1), strides=(taps, 0, 1, 0))
    _launch(plan, "sum", products, channels, walk, output)


def _launch(plan: Plan, kind: str, x: View, weight: View, walk: Walk, output: Output) -> None:
    """One kernel: "gemm", "thin" (the same on unpacked operands), "direct", or "sum" (without weights)."""
    outputs, inputs, tap_count, groups = weight.sizes
    out, bias = output.out, output.bias
    rank, direct = len(walk.step), kind in ("direct", "sum")
    pool = output.pool or (1,) * rank
    cells = pooling(pool)
    grid = tuple(triton.cdiv(size, step) for size, step in zip(out.sizes[2:], walk.step, strict=True))
    steps = tuple(stride * step for stride, step in zip(out.strides[2:], walk.step, strict=True))
    one_phase = out._replace(sizes=(*out.sizes[:2], *grid), strides=(*out.strides[:2], *steps))
    rows = out.sizes[0] * prod(grid) * cells.slots
    farthest = max(rows, reach(x, grid, walk.offsets, walk.stride, pool), out.extent + sum(steps))
    int64_index = needs_int64_index(x, weight, bias, reach=farthest)

    phased = prod(walk.step) > 1
    lists = [*zip(*walk.offsets, strict=True)]
    if phased:
        lists += [*zip(*walk.origins, strict=True), walk.bounds, walk.order]
    tables, memory = make_tables(plan, lists)
    phases = Phases(len(walk.origins), walk.step, tables[rank:-2], *tables[-2:]) if phased else None

    if direct:
        channels = groups * outputs
        tile = tiles.direct_tile(channels, x.planar, cells.slots)
        blocks = triton.cdiv(channels, tile.block_n)
        x_group, out_group = channels if kind == "direct" and inputs == outputs == 1 else 1, channels
    else:
        work = tiles.Product(rows * groups * len(walk.origins), outputs, tap_count * inputs)
        precision = tiles.Precision(x.dtype.itemsize, plan.tf32)
        tile = tiles.conv_tile(plan.machine, work, precision, kind == "thin", cells.slots)
        blocks = groups * triton.cdiv(outputs, tile.block_n)
        x_group, out_group = inputs, outputs
    source, taps = as_source(x, x_group, grid, tables[:rank], walk.stride, pool, int64_index, tile.cached)
    if phased:  # a phase starts a whole number of the output's own strides in
        out_group = as_matrix(out, out_group, int64_index)[1].column_run
    # Triton would spread the direct kernel's loads as it does its stores, and runs would scatter them.
    layout, access = as_matrix(one_phase, out_group, int64_index, by_rows=not phased and not direct)
    target = (
        layout,
        bias.strides[0] if bias else 0,
        out.sizes[2:],
        tuple(stride // access.column_run for stride in out.strides[2:]),
    )
    config = Conv(
        groups=groups,
        inputs=inputs,
        outputs=outputs,
        tap_count=tap_count,
        weight_strides=weight.strides,
        taps=taps,
        phases=phases,
        relu=output.pool is not None,
        pooling=cells,
        out=access,
        tile=tile,
        tf32=plan.tf32,
        strict=plan.is_strict(x.dtype),
        thin=kind == "thin",
    )
    programs = triton.cdiv(rows, tile.block_m) * len(walk.origins) * blocks
    views = x, None if kind == "sum" else weight, bias, out, output.positions, memory
    kernel = direct_kernel if direct else gemm_kernel
    plan.add(kernel, programs, (*views, source, target), config)
    plan.choice = KernelChoice(_KERNEL_NAMES[kind], tile.describe())
