"""Plans for the forward pass, the fused block and the input gradient."""

from functools import lru_cache
from itertools import accumulate, product
from math import prod
from typing import NamedTuple

import torch
import triton

from . import tiles
from .conv import Conv, Phases, direct_kernel, matrix_kernel
from .indexing import as_matrix
from .launch import Ints, Plan, View, needs_wide
from .numerics import hide
from .pack import channels_last, pack_weight
from .pool import pooling
from .tables import make_tables
from .window import as_window, reach

LISTED_PHASES = 64  # up to here a phase without taps gets programs too, which store just the bias


class Walk(NamedTuple):
    """Position q of a phase reads `q * stride + offset` for its taps and goes to `q * step + origin`."""

    offsets: tuple[Ints, ...]  # sorted by phase
    stride: Ints
    step: Ints
    origins: tuple[Ints, ...]  # one per phase
    bounds: Ints  # where each phase's taps start, and the last one's end
    order: Ints  # each tap's place in the weight


def forward_walk(offsets: tuple[Ints, ...], stride: Ints) -> Walk:
    rank, count = len(stride), len(offsets)
    return Walk(offsets, stride, (1,) * rank, ((0,) * rank,), (0, count), tuple(range(count)))


@lru_cache(maxsize=1024)
def backward_walk(offsets: tuple[Ints, ...], stride: Ints) -> Walk:
    """Input `q * stride + r` hears only from taps with `offset % stride == r`, at `q - offset // stride`."""
    phases: dict[Ints, list[int]] = {}
    if prod(stride) <= LISTED_PHASES:
        phases = {origin: [] for origin in product(*map(range, stride))}
    for tap, offset in enumerate(offsets):
        phases.setdefault(tuple(o % s for o, s in zip(offset, stride, strict=True)), []).append(tap)
    order = tuple(tap for taps in phases.values() for tap in taps)
    shifts = tuple(tuple(-(o // s) for o, s in zip(offsets[tap], stride, strict=True)) for tap in order)
    bounds = (0, *accumulate(map(len, phases.values())))
    return Walk(shifts, (1,) * len(stride), stride, tuple(phases), bounds, order)


class Output(NamedTuple):
    """Where a convolution's sums go, and what is done to them first."""

    out: View
    bias: View | None = None
    pool: Ints | None = None  # with a pool, even of one cell, comes a ReLU
    positions: View | None = None


def by_groups(weight: View, groups: int, transposed: bool = False) -> View:
    """A weight (C_out, C_in / groups, taps) as (outputs, inputs, taps, groups), for one direction."""
    sizes = [weight.sizes[0] // groups, *weight.sizes[1:], groups]
    strides = [*weight.strides, sizes[0] * weight.strides[0]]
    if transposed:
        sizes[:2], strides[:2] = sizes[1::-1], strides[1::-1]
    # The strides become constants of the kernel, and those of unit axes mean nothing.
    steps = tuple(stride * (size > 1) for size, stride in zip(sizes, strides, strict=True))
    return weight._replace(sizes=tuple(sizes), strides=steps)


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
        _launch(plan, "matrix", x, weight, walk, output)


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
    """One kernel: "matrix", "thin" (the same on unpacked operands), "direct", or "sum" (without weights)."""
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
    wide = needs_wide(x, weight, bias, reach=farthest)

    phased = prod(walk.step) > 1
    lists = [*zip(*walk.offsets, strict=True)]
    if phased:
        lists += [*zip(*walk.origins, strict=True), walk.bounds, walk.order]
    tables, memory = make_tables(plan, lists)
    phases = Phases(len(walk.origins), walk.step, tables[rank:-2], *tables[-2:]) if phased else None

    if direct:
        channels = groups * outputs
        tile = tiles.direct_tile(channels, x.planar, cells.slots)
        blocks = triton.cdiv(channels, tile.columns)
        x_group, out_group = channels if kind == "direct" and inputs == outputs == 1 else 1, channels
    else:
        work = tiles.Product(rows * groups * len(walk.origins), outputs, tap_count * inputs)
        precision = tiles.Precision(x.dtype.itemsize, plan.tf32)
        tile = tiles.conv_tile(plan.machine, work, precision, kind == "thin", cells.slots)
        blocks = groups * triton.cdiv(outputs, tile.columns)
        x_group, out_group = inputs, outputs
    window, taps = as_window(x, x_group, grid, tables[:rank], walk.stride, pool, wide, tile.cached)
    if phased:  # a phase starts a whole number of the output's own strides in
        out_group = as_matrix(out, out_group, wide)[1].column_run
    # Triton would spread the direct kernel's loads as it does its stores, and runs would scatter them.
    layout, access = as_matrix(one_phase, out_group, wide, by_rows=not phased and not direct)
    target = (
        layout,
        hide(bias.strides[0] if bias else 0),
        tuple(map(hide, out.sizes[2:])),
        tuple(hide(stride // access.column_run) for stride in out.strides[2:]),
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
        thin=kind == "thin",
    )
    programs = triton.cdiv(rows, tile.rows) * len(walk.origins) * blocks
    views = x, None if kind == "sum" else weight, bias, out, output.positions, memory
    kernel = direct_kernel if direct else matrix_kernel
    plan.add(kernel, programs, views, (window, target), config)
