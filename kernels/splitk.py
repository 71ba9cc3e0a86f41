"""Split-K for the weight and bias gradients, whose sums over pixels are far longer than they are many.

Each sum is cut into splits. A block writes its split's sums to a workspace (splits, taps x inputs + 1,
C_out), whose last row is the bias gradient, and a second kernel adds the splits in a fixed order. With no
atomics, the result repeats bit for bit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fsconv.shape import Ints

from . import tiles
from .indexing import span
from .numerics import as_index, narrow
from .plan import Plan, View, needs_int64_index


class Reduce(NamedTuple):
    channels: int
    inputs: int
    padded_channels: int  # as the workspace has them
    padded_inputs: int
    tap_count: int
    weight_strides: Ints
    bias_stride: int
    tile: tiles.Tile  # its block_k counts splits
    int64_index: bool


@triton.jit
def splitk_reduce_kernel(
    workspace: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    most_splits: tl.tensor,
    splits: tl.tuple,
    C: tl.constexpr,
) -> None:
    """Rows go in the weight's order, (inputs, taps) and then the bias, so reads and writes both coalesce."""
    BLOCKS: tl.constexpr = (C.channels + C.tile.block_n - 1) // C.tile.block_n
    WEIGHTS: tl.constexpr = C.inputs * C.tap_count
    BIAS_ROW: tl.constexpr = C.padded_inputs * C.tap_count
    channels = span(tl.program_id(0) % BLOCKS, C.tile.block_n, C.int64_index)
    rows = span(tl.program_id(0) // BLOCKS, C.tile.block_m, C.int64_index)
    inputs, taps = rows // C.tap_count, rows % C.tap_count
    workspace_rows = tl.where(rows < WEIGHTS, taps * C.padded_inputs + inputs, BIAS_ROW)
    offsets = workspace_rows[:, None] * C.padded_channels + channels[None, :]
    live = channels < C.channels
    counts = tl.full(rows.shape, 0, tl.int32) + as_index(splits[len(splits) - 1], False)
    for tap in tl.static_range(len(splits) - 1):
        counts = tl.where((rows < WEIGHTS) & (taps == tap), as_index(splits[tap], False), counts)

    sums = tl.full((C.tile.block_k, C.tile.block_m, C.tile.block_n), 0, workspace.dtype.element_ty)
    for step in range((as_index(most_splits, False) + C.tile.block_k - 1) // C.tile.block_k):
        split = span(step, C.tile.block_k, C.int64_index)[:, None, None]
        pointers = workspace + split * ((BIAS_ROW + 1) * C.padded_channels) + offsets[None, :, :]
        sums += tl.load(pointers, (split < counts[None, :, None]) & live[None, None, :], other=0)
    total = tl.trans(narrow(tl.sum(sums, 0), weight.dtype.element_ty))

    within = inputs * C.weight_strides[1] + taps * C.weight_strides[2]
    pointers = weight + channels[:, None] * C.weight_strides[0] + within[None, :]
    tl.store(pointers, total, live[:, None] & (rows < WEIGHTS)[None, :])
    pointers = bias + channels[:, None] * C.bias_stride + 0 * rows[None, :]
    tl.store(pointers, total, live[:, None] & (rows == WEIGHTS)[None, :])


def workspace(plan: Plan, splits: int, taps: int, inputs: int, channels: int, dtype: torch.dtype) -> View:
    """For gradients of `dtype`. Strict float32 adds its splits in float64, and so rounds them only once."""
    sum_dtype = torch.float64 if plan.is_strict(dtype) else torch.float32
    return plan.scratch((splits, taps * inputs + 1, channels), sum_dtype)


def plan_reduce(plan: Plan, sums: View, splits: Ints, weight: View, bias: View) -> None:
    """Add up the workspace `sums`. `splits` has one count for all, or one for each tap and then the bias."""
    channels, inputs, tap_count = weight.sizes
    most_splits, workspace_rows, padded_channels = sums.sizes
    rows = inputs * tap_count + 1
    tile = tiles.reduce_tile(rows, channels, most_splits)
    config = Reduce(
        channels=channels,
        inputs=inputs,
        padded_channels=padded_channels,
        padded_inputs=(workspace_rows - 1) // tap_count,
        tap_count=tap_count,
        weight_strides=weight.strides,
        bias_stride=bias.strides[0],
        tile=tile,
        int64_index=needs_int64_index(sums, weight, bias),
    )
    programs = triton.cdiv(rows, tile.block_m) * triton.cdiv(channels, tile.block_n)
    plan.add(splitk_reduce_kernel, programs, (sums, weight, bias, most_splits, splits), config)


def share_out(steps: Sequence[int], blocks: Sequence[int], slots: int) -> list[int]:
    """How many splits each of several sums gets, so that they fill whole waves of `slots` blocks evenly.

    Sum i has `steps[i]` steps, and each of its splits takes `blocks[i]` blocks.
    """
    splits = [1] * len(steps)
    free = -sum(blocks) % slots
    while True:
        longest = max(range(len(steps)), key=lambda i: steps[i] / splits[i])
        if blocks[longest] > free or splits[longest] >= steps[longest]:
            return splits
        splits[longest] += 1
        free -= blocks[longest]
