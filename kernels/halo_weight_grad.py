"""Plans for the weight and bias gradients on Hopper: halo_weight_grad.cu, or `box_sums` for wide layers."""

import itertools
from math import prod
from typing import NamedTuple

import torch
from triton import cdiv

from fsconv.backends.base import KernelChoice
from fsconv.backends.geometry import Geometry
from fsconv.shape import Ints

from . import box_sums, halo_layout, splitk
from .halo_layout import COLUMNS, IMAGES, ROWS, TILE_I, Layout, Taps, in_3d, pack_ints, pixel_size
from .plan import INDEX_LIMIT, CudaKernel, Launch, Plan, View, round_up

# The tiles to choose from, as (the axes I, J and K; the most pixels along J). They are few, so that new input
# sizes seldom need a new binary.
TILINGS_2D = (
    ((COLUMNS, ROWS, IMAGES), 32),
    ((IMAGES, ROWS, COLUMNS), 32),
    ((ROWS, IMAGES, COLUMNS), 4),
    ((ROWS, IMAGES, COLUMNS), 2),
    ((COLUMNS, IMAGES, ROWS), 32),
)


class Pipeline(NamedTuple):
    """A block's work and buffers."""

    row_bytes: int
    pixels: int
    block_n: int
    warpgroups: int
    blocks_per_sm: int
    stages: int
    units: int  # of one warpgroup

    @property
    def max_taps(self) -> int:
        return self.warpgroups * self.units * 128 // self.row_bytes

    @property
    def grad_bytes(self) -> int:
        return self.pixels * self.block_n * 2

    @property
    def max_box_rows(self) -> int:
        budget = (
            halo_layout.SHARED_BYTES_PER_SM // self.blocks_per_sm - 2 * halo_layout.RESERVED_BYTES_PER_BLOCK
        )
        return (budget // self.stages - self.grad_bytes) // 1024 * 1024 // self.row_bytes

    @property
    def product_rows(self) -> int:
        """A tile's products, as the number of rows whose copy takes as long."""
        clocks = self.warpgroups * self.units * self.pixels * max(self.block_n, 48) // 32
        return clocks * 128 // self.row_bytes


def choose_pipeline(row_bytes: int, outputs: int, taps: int) -> Pipeline:
    """The fastest of a sweep on an H100."""
    block_n = 32 if outputs <= 32 else 64
    if row_bytes == 64:
        return Pipeline(64, 256, block_n, 1, 2, 2, 5)
    if outputs > 64:
        return Pipeline(128, 128, 128, 3, 1, 3, 1)
    options = Pipeline(128, 128, block_n, 3, 1, 4, 3), Pipeline(128, 128, block_n, 2, 1, 4, 7)
    return min(options, key=lambda pipeline: round_up(taps, pipeline.max_taps))


def reads_every_input(offsets: Taps, x_size: Ints, out_size: Ints) -> bool:
    """Whether each input pixel is read by some tap.

    A tile may overhang the gradient. It multiplies input pixels by zeros there, so a NaN in one that no tap
    reads would get into the sums.
    """
    readers_by_axis = []  # for each stretch between two taps' edges, the taps that read it
    for coordinates, inputs, outputs in zip(zip(*offsets, strict=True), x_size, out_size, strict=True):
        edges = {0, *coordinates, *(offset + outputs for offset in coordinates)}
        starts = [edge for edge in edges if 0 <= edge < inputs]
        readers_by_axis.append(
            [{tap for tap, offset in enumerate(coordinates) if 0 <= at - offset < outputs} for at in starts]
        )
    return all(set.intersection(*readers) for readers in itertools.product(*readers_by_axis))


def _regions(layout: Layout, x_size: Ints, out_size: Ints) -> list[tuple[Ints, Ints]]:
    """For each cluster, the first pixel of the gradient that it sums and its counts of tiles from there."""
    regions = []
    for cluster in layout.clusters:
        offsets = [layout.taps[tap] for tap in cluster.taps]
        start, size = halo_layout.reached_outputs(offsets, layout.arrange(x_size), layout.arrange(out_size))
        regions.append((start, layout.tile_counts(size)))
    return regions


def estimate_cost(layout: Layout, pipeline: Pipeline, x_size: Ints, out_size: Ints) -> int:
    tile_count = sum(prod(counts) for _, counts in _regions(layout, x_size, out_size))
    return tile_count * (pipeline.product_rows + prod(layout.box))


def choose_layout(offsets: Taps, pipeline: Pipeline, x_size: Ints, out_size: Ints) -> Layout:
    layouts = []
    for order, most_j in TILINGS_2D if out_size[ROWS] > 1 else halo_layout.TILINGS_1D:
        tile_j = min(most_j, pipeline.pixels // TILE_I)
        tile = TILE_I, tile_j, pipeline.pixels // TILE_I // tile_j
        limits = pipeline.max_box_rows, pipeline.max_taps, pipeline.product_rows
        layouts.append(halo_layout.cluster_taps(offsets, order, tile, *limits))
    return min(layouts, key=lambda layout: estimate_cost(layout, pipeline, x_size, out_size))


def try_plan(plan: Plan, x: View, grad: View, weight: View, bias: View, geometry: Geometry) -> bool:
    """Plan the gradients of `weight` and `bias`, or return False if the other Triton kernels should."""
    if not halo_layout.serves(plan, (x, grad), geometry.groups, geometry.offsets, geometry.stride):
        return False
    if x.dtype == torch.float32:  # wgmma transposes only 16-bit operands
        return False
    offsets = tuple(in_3d(offset, 0) for offset in geometry.offsets)
    x_size, out_size = pixel_size(x), pixel_size(grad)
    if not reads_every_input(offsets, x_size, out_size):
        return False
    inputs, outputs = halo_layout.padded_channels(x), halo_layout.padded_channels(grad)
    if len(offsets) * inputs * outputs >= INDEX_LIMIT:
        return False
    if inputs > 64 and outputs > 128:
        x, grad = halo_layout.copyable(plan, x), halo_layout.copyable(plan, grad)
        box_sums.plan_box_sums(plan, x, grad, weight, bias, offsets)
        return True

    pipeline = choose_pipeline(halo_layout.row_bytes(inputs, x.dtype), outputs, len(offsets))
    layout = choose_layout(offsets, pipeline, x_size, out_size)
    if layout.fill(layout.arrange(out_size)) < halo_layout.MIN_FILL:
        return False
    x, grad = halo_layout.copyable(plan, x), halo_layout.copyable(plan, grad)
    workspace, splits = _launch(plan, x, grad, pipeline, layout)
    splitk.plan_reduce(plan, workspace, splits, weight, bias)
    plan.choice = KernelChoice("halo, split-K", f"{pipeline.block_n} channels x {layout.describe()}")
    return True


def _launch(plan: Plan, x: View, grad: View, pipeline: Pipeline, layout: Layout) -> tuple[View, Ints]:
    """Returns the workspace, and the count of splits for each tap and then the bias."""
    inputs, outputs, block_m = x.sizes[1], grad.sizes[1], pipeline.row_bytes // 2
    regions = _regions(layout, pixel_size(x), pixel_size(grad))
    bias_cluster = max(range(len(regions)), key=lambda cluster: prod(regions[cluster][1]))
    regions[bias_cluster] = (0, 0, 0), layout.tile_counts(layout.arrange(pixel_size(grad)))
    tile_counts = [prod(counts) for _, counts in regions]
    blocks_per_split = cdiv(inputs, block_m) * cdiv(outputs, pipeline.block_n)
    slots = plan.machine.num_sms * pipeline.blocks_per_sm
    splits = splitk.share_out(tile_counts, [blocks_per_split] * len(regions), slots)

    work, blocks = [bias_cluster], 0
    splits_by_tap = [0] * len(layout.taps)
    for cluster, (start, counts), count in zip(layout.clusters, regions, splits, strict=True):
        work += [blocks, count, prod(counts), *start, *layout.tile_grid(counts)]
        blocks += count * blocks_per_split
        for tap in cluster.taps:
            splits_by_tap[tap] = count
    workspace = splitk.workspace(plan, max(splits), len(layout.taps), inputs, outputs, x.dtype)
    arguments = (
        halo_layout.tensor_map(x, layout.order, block_m, layout.box),
        halo_layout.tensor_map(grad, layout.order, min(pipeline.block_n, 64), layout.tile),
        workspace,
        pack_ints(work),
    )
    stage_bytes = round_up(prod(layout.box) * pipeline.row_bytes, 1024) + pipeline.grad_bytes
    kernel = CudaKernel(
        name="halo_weight_grad",
        constants=_constants(x, grad, pipeline, layout),
        threads=128 * pipeline.warpgroups,
        shared_bytes=pipeline.stages * stage_bytes + halo_layout.BARRIER_BYTES,
    )
    plan.launches.append(Launch(kernel, blocks, arguments))
    return workspace, (*splits_by_tap, splits[bias_cluster])


def _constants(x: View, grad: View, pipeline: Pipeline, layout: Layout) -> str:
    tap_offsets, tap_numbers = [], []
    for cluster in layout.clusters:
        spare = pipeline.max_taps - len(cluster.taps)
        offsets = [layout.first_row(tap, cluster) * pipeline.row_bytes for tap in cluster.taps]
        tap_offsets.append(offsets + offsets[-1:] * spare)
        tap_numbers.append([*cluster.taps, *[-1] * spare])
    tables = {
        "int4 CORNERS[]": [(*cluster.corner, 0) for cluster in layout.clusters],
        f"int TAP_OFFSETS[][{pipeline.max_taps}]": tap_offsets,
        f"int TAP_NUMBERS[][{pipeline.max_taps}]": tap_numbers,
    }
    numbers = {
        "INPUTS": x.sizes[1],
        "OUTPUTS": grad.sizes[1],
        "TAP_COUNT": len(layout.taps),
        "CLUSTER_COUNT": len(layout.clusters),
        "ROW_BYTES": pipeline.row_bytes,
        "BLOCK_N": pipeline.block_n,
        "WARPGROUPS": pipeline.warpgroups,
        "BLOCKS_PER_SM": pipeline.blocks_per_sm,
        "X_STAGES": pipeline.stages,
        "UNITS": pipeline.units,
    }
    return halo_layout.constants_header(layout, x.dtype, numbers, tables, ["TRANSPOSED_OPERANDS"])
