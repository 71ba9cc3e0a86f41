"""The kernels of the forward pass. With other taps they also give the input gradient.

Both kernels compute a tile of output pixels by output channels. `gemm_kernel` is an implicit GEMM: a
matrix product whose summed axis is taps x channels, flattened, so that layers of 1 to 4 channels fill it too.
`direct_kernel` multiplies element by element, for groups too small for a matrix instruction.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fsconv.shape import Ints

from .gather import Taps, anchors, gather_tile
from .indexing import Access, down, locate, span, transpose_if, unravel
from .numerics import accumulate, as_index, device_function, narrow, round_tf32, widen
from .pool import Pooling, assign_rows, max_pool
from .tables import Table, look_up
from .tiles import Tile


class Phases(NamedTuple):
    """The input gradient of a strided layer: position q of phase p goes to `q * step + origins[p]`.

    Phase p sums over taps `bounds[p]` to `bounds[p + 1]`, whose weights are at `order[tap]`.
    """

    total: int
    step: Ints
    origins: tuple[Table, ...]  # one table per axis
    bounds: Table
    order: Table


class Conv(NamedTuple):
    groups: int
    inputs: int  # channels of one group
    outputs: int
    tap_count: int
    weight_strides: Ints  # of (outputs, inputs, taps, groups)
    taps: Taps
    phases: Phases | None
    relu: bool
    pooling: Pooling
    out: Access
    tile: Tile
    tf32: bool
    strict: bool
    thin: bool  # whether the operands come unpacked, and so pass through registers


@device_function
def prologue(program: tl.tensor, memory: tl.tensor, source: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """A program's block of rows, its phase, the range of its taps, and its rows' anchors."""
    TRANSPOSED: tl.constexpr = C.taps.access.transposed
    if C.phases is None:
        block, phase, first, last = program, 0, 0, C.tap_count
    else:
        block, phase = program // C.phases.total, program % C.phases.total
        first = look_up(phase, memory, C.phases.bounds, False)
        last = look_up(phase + 1, memory, C.phases.bounds, False)
    rows, cells = assign_rows(block, C.tile.block_m, C.pooling, C.out.int64_index)
    return block, phase, first, last, anchors(down(rows, TRANSPOSED), down(cells, TRANSPOSED), source, C.taps)


@device_function
def weight_offsets(taps: tl.tensor, inputs: tl.tensor, memory: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.phases is not None:
        taps = look_up(taps, memory, C.phases.order, C.out.int64_index)
    return taps * C.weight_strides[2] + inputs * C.weight_strides[1]


@device_function
def epilogue(
    total: tl.tensor,
    place: tl.tuple,
    tensors: tl.tuple,
    memory: tl.tensor,
    source: tl.tuple,
    target: tl.tuple,
    C: tl.constexpr,
) -> None:
    """Add the bias, apply ReLU and the pool if asked, and store."""
    INT64: tl.constexpr = C.out.int64_index
    block, phase, channels, live = place
    bias, out, positions = tensors
    layout, bias_stride, sizes, strides = target
    if bias is not None:
        total += widen(tl.load(bias + channels * as_index(bias_stride, INT64), live, other=0))[None, :]
    if C.relu:
        total = tl.where(total <= 0, 0.0, total)  # unlike a maximum, this keeps NaN
    rows = span(block, C.tile.block_m // C.pooling.slots, INT64)
    offsets, mask = locate(rows, channels, live, layout, C.out)
    if C.phases is not None:
        grid = unravel(rows, source.axes, INT64)
        for axis in tl.static_range(len(C.phases.step)):
            origin = look_up(phase, memory, C.phases.origins[axis], INT64)
            offsets += origin * as_index(strides[axis], INT64) * C.out.column_run
            inside = grid[axis + 1] * C.phases.step[axis] + origin < as_index(sizes[axis], INT64)
            mask &= down(inside, C.out.transposed)
    if C.pooling.cells > 1:
        result, cells = max_pool(total, C.pooling, out.dtype.element_ty)
        tl.store(positions + offsets, transpose_if(cells, C.out.transposed), mask)
    else:
        result = narrow(total, out.dtype.element_ty)
    tl.store(out + offsets, transpose_if(result, C.out.transposed), mask)


@triton.jit
def gemm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    memory: tl.tensor,
    source: tl.tuple,
    target: tl.tuple,
    C: tl.constexpr,
) -> None:
    INT64: tl.constexpr = C.out.int64_index
    BLOCKS: tl.constexpr = (C.outputs + C.tile.block_n - 1) // C.tile.block_n
    # Programs that read the same pixels are neighbours, so they find them in the cache.
    program = tl.program_id(0)
    outputs = span(program % BLOCKS, C.tile.block_n, INT64)
    live = outputs < C.outputs
    group = (program // BLOCKS % C.groups).to(outputs.dtype)
    block, phase, first, last, anchor = prologue(program // (BLOCKS * C.groups), memory, source, C)
    filters = outputs * C.weight_strides[0] + group * C.weight_strides[3]

    total = tl.full((C.tile.block_m, C.tile.block_n), 0, tl.float32)
    lost = total
    for step in range(((last - first) * C.inputs + C.tile.block_k - 1) // C.tile.block_k):
        inner = span(step, C.tile.block_k, INT64)
        taps, inputs = first + inner // C.inputs, inner % C.inputs
        a = gather_tile(x, anchor, taps, group * C.inputs + inputs, taps < last, memory, source, C.taps)
        offsets = weight_offsets(taps, inputs, memory, C)[:, None] + filters[None, :]
        b = tl.load(weight + offsets, (taps < last)[:, None] & live[None, :], other=0)
        if C.tf32 and C.thin:
            a, b = round_tf32(a), round_tf32(b)
        total, lost = accumulate(a, b, total, lost, C.tf32, C.strict)
    place = block, phase, group * C.outputs + outputs, live
    epilogue(total, place, (bias, out, positions), memory, source, target, C)


@triton.jit
def direct_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    memory: tl.tensor,
    source: tl.tuple,
    target: tl.tuple,
    C: tl.constexpr,
) -> None:
    """Without a weight, `x` holds the products already: a channel for each output channel and tap."""
    INT64: tl.constexpr = C.out.int64_index
    BLOCKS: tl.constexpr = (C.groups * C.outputs + C.tile.block_n - 1) // C.tile.block_n
    channels = span(tl.program_id(0) % BLOCKS, C.tile.block_n, INT64)
    live = channels < C.groups * C.outputs
    group = channels // C.outputs
    block, phase, first, last, anchor = prologue(tl.program_id(0) // BLOCKS, memory, source, C)
    filters = channels % C.outputs * C.weight_strides[0] + group * C.weight_strides[3]

    total = tl.full((C.tile.block_m, C.tile.block_n), 0, tl.float32)
    for step in range(first, last):
        tap = tl.full((1,), step, channels.dtype)
        for channel in tl.static_range(C.inputs):
            offsets = filters + weight_offsets(tap, channel, memory, C)
            if weight is None:
                total += gather_tile(x, anchor, tap, offsets, live, memory, source, C.taps)
            else:
                a = gather_tile(x, anchor, tap, group * C.inputs + channel, live, memory, source, C.taps)
                total += widen(a) * widen(tl.load(weight + offsets, live, other=0))[None, :]
    epilogue(total, (block, phase, channels, live), (bias, out, positions), memory, source, target, C)
