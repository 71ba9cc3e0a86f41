"""Plans for halo_conv.cu: the forward pass, the fused block and the input gradient on Hopper."""

import struct
from math import prod
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton import cdiv

from fsconv.backends.base import BLOCKED, KernelChoice
from fsconv.shape import Ints

from . import halo_layout, tiles
from .halo_layout import COLUMNS, IMAGES, ROWS, TILE_I, Layout, Taps, in_3d, pack_ints, pixel_size
from .indexing import span
from .numerics import widen
from .pack import copy
from .plan import CudaKernel, Launch, Plan, TensorMap, View, needs_int64_index, round_up
from .walk import Output, Walk

# The tiles to choose from, as (the axes I, J and K; the most pixels along J). They are few, so that new input
# sizes seldom need a new binary.
TILINGS_2D = (
    ((COLUMNS, ROWS, IMAGES), 32),
    ((ROWS, COLUMNS, IMAGES), 8),
    ((IMAGES, ROWS, COLUMNS), 32),
    ((IMAGES, ROWS, COLUMNS), 8),
    ((ROWS, IMAGES, COLUMNS), 32),
)
# Contiguous output takes one more pass, to transpose it. Past this width that outweighs what the halo gains.
MAX_TRANSPOSED_OUTPUTS = 64


class Pipeline(NamedTuple):
    """A block's work and buffers."""

    pixels: int
    block_n: int
    warpgroups: int
    blocks_per_sm: int
    x_stages: int
    weight_stages: int

    def fixed_bytes(self, row_bytes: int, itemsize: int) -> int:
        """Shared memory apart from the input's boxes."""
        staging = self.warpgroups * 64 * min(self.block_n * itemsize, 128)
        return self.weight_stages * self.block_n * row_bytes + staging + halo_layout.BARRIER_BYTES

    def max_box_rows(self, row_bytes: int, itemsize: int) -> int:
        budget = halo_layout.SHARED_BYTES_PER_SM // self.blocks_per_sm - halo_layout.RESERVED_BYTES_PER_BLOCK
        slot = (budget - self.fixed_bytes(row_bytes, itemsize)) // self.x_stages
        return slot // 1024 * 1024 // row_bytes


def choose_pipeline(inputs: int, outputs: int, pixels: int, num_sms: int) -> Pipeline:
    """The fastest of a sweep on an H100. Narrow layers want more blocks at once, rather than deeper rings."""
    if outputs <= 32:
        return Pipeline(256, 32, 1, 3, 1, 4)
    if outputs <= 64:
        return Pipeline(256, 64, 1, 2, 1, 4) if inputs < 128 else Pipeline(256, 64, 1, 2, 2, 3)
    fills_the_gpu = cdiv(pixels, 256) * cdiv(outputs, 128) >= num_sms
    if (outputs > 128 or inputs >= 256) and fills_the_gpu:
        return _deep_pipeline(128)
    return Pipeline(128, 128, 1, 2, 2, 3)


def _deep_pipeline(block_n: int) -> Pipeline:
    return Pipeline(256, block_n, 2, 1, 3, 4)


class Problem(NamedTuple):
    """All but `offsets` are for (image, row, column)."""

    offsets: Taps
    x_size: Ints
    out_size: Ints  # before the pool, without the pixels that it drops
    pool: Ints
    row_bytes: int
    itemsize: int


def choose_layout(problem: Problem, pipeline: Pipeline) -> Layout | None:
    """The cheapest tiling that holds whole pool windows, if there is one."""
    layouts = []
    for order, most_j in TILINGS_2D if problem.out_size[ROWS] > 1 else halo_layout.TILINGS_1D:
        pool_i, pool_j, pool_k = (problem.pool[axis] for axis in order)
        least_k = pool_k * pipeline.warpgroups if pool_k > 1 else 1  # a window stays in one warpgroup
        tile_j = min(most_j, pipeline.pixels // TILE_I // least_k)
        if TILE_I % pool_i or 2 % pool_j or pool_k not in (1, 2, 4) or tile_j < 8:
            continue
        tile = TILE_I, tile_j, pipeline.pixels // TILE_I // tile_j
        max_rows = pipeline.max_box_rows(problem.row_bytes, problem.itemsize)
        layouts.append(
            halo_layout.cluster_taps(problem.offsets, order, tile, max_rows, halo_layout.MAX_TAPS, 0)
        )
    return min(layouts, key=lambda layout: estimate_clocks(problem, pipeline, layout), default=None)


def estimate_clocks(problem: Problem, pipeline: Pipeline, layout: Layout) -> float:
    """The products, and the share of the copies that they do not hide. Taps that miss a tile are skipped."""
    x_size, out_size = layout.arrange(problem.x_size), layout.arrange(problem.out_size)

    def tiles_reached(taps: Ints) -> int:
        starts, sizes = halo_layout.reached_outputs((layout.taps[tap] for tap in taps), x_size, out_size)
        axes = zip(starts, sizes, layout.tile, strict=True)
        return prod(cdiv(start + size, side) - start // side for start, size, side in axes)

    products = sum(tiles_reached((tap,)) for tap in range(len(layout.taps)))
    copies = sum(tiles_reached(cluster.taps) for cluster in layout.clusters)
    # Under 48 columns, a wgmma waits for its left operand.
    clocks_per_product = pipeline.pixels * max(pipeline.block_n, 48) * problem.row_bytes / 4096
    return products * clocks_per_product + copies * prod(layout.box) * problem.row_bytes / 128


def try_plan(plan: Plan, x: View, weight: View, walk: Walk, output: Output) -> bool:
    """Plan a convolution with a weight from `by_groups`, or return False if the Triton kernels should."""
    outputs, _, _, groups = weight.sizes
    out = output.out
    steps = tuple(map(max, walk.stride, walk.step))
    if not halo_layout.serves(plan, (x, out), groups, walk.offsets, steps):
        return False
    pool = in_3d(output.pool or (), 1)
    pooled = prod(pool) > 1
    if pooled and x.dtype == torch.float32:
        return False
    if not pooled and not halo_layout.is_copyable(out) and outputs > MAX_TRANSPOSED_OUTPUTS:
        return False

    inputs = halo_layout.padded_channels(x)
    out_size = tuple(length * cells for length, cells in zip(pixel_size(out), pool, strict=True))
    row_bytes = halo_layout.row_bytes(inputs, x.dtype)
    problem = Problem(walk.offsets, pixel_size(x), out_size, pool, row_bytes, x.dtype.itemsize)
    pipeline = choose_pipeline(inputs, outputs, prod(out_size), plan.machine.num_sms)
    layout = choose_layout(problem, pipeline)
    if layout and len(layout.clusters) > max(1, 0.75 * len(walk.offsets)):
        # Where few taps share a box, copies follow each other closely and need three stages.
        pipeline = _deep_pipeline(pipeline.block_n)
        layout = choose_layout(problem, pipeline)
    if layout is None or layout.fill(layout.arrange(out_size)) < halo_layout.MIN_FILL:
        return False

    results = [out, output.positions] if output.positions else [out]
    in_place = halo_layout.is_copyable(out) and all(v.strides == out.strides and v.aligned for v in results)
    targets = results if in_place else [_channels_last_buffer(plan, view, out) for view in results]
    packed = _pack_weight(plan, weight, output.bias, inputs, pipeline.block_n)
    _launch(
        plan,
        halo_layout.copyable(plan, x),
        packed,
        targets,
        output.pool is not None,
        problem,
        pipeline,
        layout,
    )
    if not in_place:
        for target, result in zip(targets, results, strict=True):
            copy(plan, target._replace(sizes=result.sizes), result)
    plan.choice = KernelChoice("halo", f"{pipeline.block_n} channels x {layout.describe()}")
    return True


def _channels_last_buffer(plan: Plan, like: View, out: View) -> View:
    """Scratch maps (N, C, *spatial) of the dtype of `like`, with the output's channels in whole vectors."""
    batch, _, *spatial = out.sizes
    buffer = plan.scratch((batch, *spatial, halo_layout.padded_channels(out)), like.dtype)
    return buffer.permute(0, len(spatial) + 1, *range(1, len(spatial) + 1))


class PackedWeight(NamedTuple):
    weight: View  # (taps, outputs, inputs), the outputs in the order that the kernel wants
    bias: View  # float32, for whole blocks of outputs


def _launch(
    plan: Plan,
    x: View,
    packed: PackedWeight,
    targets: list[View],
    relu: bool,
    problem: Problem,
    pipeline: Pipeline,
    layout: Layout,
) -> None:
    """`targets` has the output and, with a pool, the positions."""
    out, row_bytes, itemsize = targets[0], problem.row_bytes, problem.itemsize
    block_k = row_bytes // itemsize
    weight = packed.weight._replace(
        sizes=(1, *packed.weight.sizes), strides=(block_k, *packed.weight.strides)
    )
    counts = layout.tile_counts(layout.arrange(problem.out_size))
    tile_count = prod(counts) * cdiv(out.sizes[1], pipeline.block_n)
    pooled = halo_layout.along(out, layout.order)
    store_channels = min(pipeline.block_n, 128 // itemsize)
    arguments = (
        halo_layout.tensor_map(x, layout.order, block_k, layout.box),
        TensorMap(weight.permute(3, 2, 1, 0), (block_k, pipeline.block_n, 1, 1), x.dtype == torch.float32),
        halo_layout.tensor_map(out, layout.order, store_channels, (TILE_I, 2, 1), load=False),
        packed.bias,
        out,
        targets[-1],
        struct.pack("3q4i", *pooled.strides[1:], *pooled.sizes[1:], 0),
        pack_ints(layout.arrange(problem.x_size)),
        pack_ints(layout.tile_grid(counts)),
        pack_ints([tile_count]),
    )
    slot_bytes = round_up(prod(layout.box) * row_bytes, 1024)
    kernel = CudaKernel(
        name="halo_conv",
        constants=_constants(x, out, relu, problem, pipeline, layout),
        threads=128 * pipeline.warpgroups + 64,
        shared_bytes=pipeline.x_stages * slot_bytes + pipeline.fixed_bytes(row_bytes, itemsize),
    )
    blocks = min(tile_count, plan.machine.num_sms * pipeline.blocks_per_sm)
    plan.launches.append(Launch(kernel, blocks, arguments))


def _constants(x: View, out: View, relu: bool, problem: Problem, pipeline: Pipeline, layout: Layout) -> str:
    taps: list[Ints] = [(0, 0, 0, 0)] * halo_layout.MAX_TAPS
    clusters = []
    for cluster in layout.clusters:
        bits = sum(1 << tap for tap in cluster.taps)
        clusters.append((*cluster.corner, f"int({bits}u)"))
        for tap in cluster.taps:
            taps[tap] = (*layout.taps[tap], layout.first_row(tap, cluster) * problem.row_bytes)
    numbers = {
        "INPUTS": x.sizes[1],
        "OUTPUTS": out.sizes[1],
        "ROW_BYTES": problem.row_bytes,
        "BLOCK_N": pipeline.block_n,
        "WARPGROUPS": pipeline.warpgroups,
        "BLOCKS_PER_SM": pipeline.blocks_per_sm,
        "X_STAGES": pipeline.x_stages,
        "WEIGHT_STAGES": pipeline.weight_stages,
        "RELU": relu,
        "BLOCKED": BLOCKED,
    }
    for name, axis in zip("IJK", layout.order, strict=True):
        numbers[f"POOL_{name}"] = problem.pool[axis]
        numbers[f"CELL_STEP_{name}"] = prod(problem.pool[axis + 1 :])
    return halo_layout.constants_header(
        layout, x.dtype, numbers, {"int4 TAPS[]": taps, "int4 CLUSTERS[]": clusters}
    )


class Pack(NamedTuple):
    outputs: int
    inputs: int
    tap_count: int
    padded_outputs: int
    padded_inputs: int
    weight_strides: Ints
    bias_stride: int
    tile: tiles.Tile
    int64_index: bool


@triton.jit
def pack_halo_weight_kernel(
    weight: tl.tensor, bias: tl.tensor, packed: tl.tensor, packed_bias: tl.tensor, C: tl.constexpr
) -> None:
    """A tile's rows are (output, tap) pairs, and its columns inputs. The padding is zero."""
    BLOCKS: tl.constexpr = (C.padded_inputs + C.tile.block_n - 1) // C.tile.block_n
    rows = span(tl.program_id(0) // BLOCKS, C.tile.block_m, C.int64_index)
    inputs = span(tl.program_id(0) % BLOCKS, C.tile.block_n, C.int64_index)
    outputs, taps = rows // C.tap_count, rows % C.tap_count
    real, stored = outputs < C.outputs, outputs < C.padded_outputs
    sources = outputs * C.weight_strides[0] + taps * C.weight_strides[2]
    pointers = weight + sources[:, None] + inputs[None, :] * C.weight_strides[1]
    values = tl.load(pointers, real[:, None] & (inputs < C.inputs)[None, :], other=0)

    # Of 32 columns, wgmma gives lane L the pairs L, L + 4, L + 8 and L + 12. Swapping the two base-4 digits
    # of a pair's number makes those eight adjacent channels.
    places = outputs // 32 * 32 + outputs // 2 % 4 * 8 + outputs // 8 % 4 * 2 + outputs % 2
    targets = (taps * C.padded_outputs + places) * C.padded_inputs
    mask = stored[:, None] & (inputs < C.padded_inputs)[None, :]
    tl.store(packed + targets[:, None] + inputs[None, :], values, mask)

    shifts = tl.full(rows.shape, 0, tl.float32)
    if bias is not None:
        shifts = widen(tl.load(bias + outputs * C.bias_stride, real, other=0))
    if tl.program_id(0) % BLOCKS == 0:
        tl.store(packed_bias + outputs, shifts, stored & (taps == 0))


def _pack_weight(
    plan: Plan, weight: View, bias: View | None, padded_inputs: int, block_n: int
) -> PackedWeight:
    outputs, inputs, tap_count, _ = weight.sizes
    padded_outputs = round_up(outputs, block_n)
    packed = plan.scratch((tap_count, padded_outputs, padded_inputs), weight.dtype)
    packed_bias = plan.scratch((padded_outputs,), torch.float32)
    tile = tiles.pack_tile(padded_inputs)
    config = Pack(
        outputs=outputs,
        inputs=inputs,
        tap_count=tap_count,
        padded_outputs=padded_outputs,
        padded_inputs=padded_inputs,
        weight_strides=weight.strides[:3],
        bias_stride=bias.strides[0] if bias else 0,
        tile=tile,
        int64_index=needs_int64_index(weight, bias, packed),
    )
    programs = cdiv(padded_outputs * tap_count, tile.block_m) * cdiv(padded_inputs, tile.block_n)
    plan.add(pack_halo_weight_kernel, programs, (weight, bias, packed, packed_bias), config)
    return PackedWeight(packed, packed_bias)
