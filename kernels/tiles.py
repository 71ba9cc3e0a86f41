"""Which kernel serves a layer, and in what tiles: plain functions of the problem, with no tuning runs.

An input's size changes a tile at most once (`conv_tile` and `reduce_tile` have another for small jobs), so
new sizes cause few compilations.
"""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from .plan import Machine

THIN = 4  # up to this many channels, padding them to a whole vector would cost more than it gains


class Tile(NamedTuple):
    block_m: int  # rows
    block_n: int  # columns
    block_k: int = 1  # the length of one step along the summed axis
    warps: int = 4
    stages: int = 1  # steps whose loads are in flight at once

    @property
    def cached(self) -> bool:
        """A narrow tile does too little per pixel to fetch it from L2 for every tap, so it asks for L1."""
        return self.block_n <= 64 and self.stages > 1

    def describe(self) -> str:
        return f"{self.block_m} x {self.block_n} x {self.block_k}, {self.warps} warps, {self.stages} stages"


class Product(NamedTuple):
    """The sizes of a matrix product."""

    rows: int
    columns: int
    depth: int


class Precision(NamedTuple):
    itemsize: int
    tf32: bool

    @property
    def tensor_cores(self) -> bool:
        return self.itemsize == 2 or self.tf32


def is_direct(groups: int, inputs: int, outputs: int) -> bool:
    """Whether a group's channels are too few for a matrix instruction, as in a depthwise layer."""
    return inputs <= THIN and outputs <= THIN and (groups > 1 or inputs * outputs <= THIN)


def multiplies_first(groups: int, inputs: int, outputs: int, taps: int) -> bool:
    """Whether a pixel's products with all taps are fewer than its channels, and so cheaper to shift."""
    return groups == 1 and outputs <= THIN and taps > 2 and outputs * taps <= inputs


def _cover(size: int, least: int, most: int) -> int:
    """The power of two that covers `size`, within bounds."""
    return min(max(next_power_of_2(size), least), most)


def _fit(size: int, least: int, most: int) -> int:
    """Like `_cover`, but half as large if that saves a fifth of the padded work: 192 is three of 64."""
    block = _cover(size, least, most)
    while block > max(least, 64) and cdiv(size, block // 2) * 5 <= cdiv(size, block) * 8:
        block //= 2
    return block


def _pipeline(machine: Machine, rows: int, columns: int, depth: int, itemsize: int) -> Tile:
    """Warps and stages for a tensor-core tile."""
    hopper = machine.capability == 90
    # wgmma reads its operands from shared memory, which leaves a thread room for 128 sums instead of 64.
    warps = 8 if rows * columns > (128 * 128 if hopper else 128 * 64) else 4
    # Two blocks to a processor, where they fit, let one's stores overlap the other's products.
    budget = machine.shared_bytes if warps == 8 else machine.shared_bytes // 2
    return Tile(rows, columns, depth, warps, 4 if 4 * (rows + columns) * depth * itemsize <= budget else 3)


def _depth(machine: Machine, itemsize: int) -> int:
    """A step takes 128 bytes of each row on Hopper, its widest swizzle, and 64 elsewhere."""
    return (128 if machine.capability == 90 else 64) // itemsize


def conv_tile(machine: Machine, work: Product, precision: Precision, thin: bool, slots: int) -> Tile:
    """For (pixels, outputs, taps x inputs). A tile holds whole pool windows of `slots` rows."""
    if not precision.tensor_cores:
        rows = max(64, slots)
        return Tile(rows, _cover(work.columns, 16, 4096 // rows), 16, 4, 2)
    if thin:  # in a single step, the compiler works out every tap's offset
        depth = _cover(work.depth, 16, 64) if work.depth <= 64 and slots <= 128 else 16
        return Tile(max(128, slots), _cover(work.columns, 16, 64 if slots <= 128 else 32), depth)
    rows, most = max(128, slots), 256 if machine.capability == 90 else 128
    columns = _fit(work.columns, 16, most if slots <= 16 else 32)
    if cdiv(work.rows, rows) * cdiv(work.columns, columns) < machine.num_sms:
        rows, columns = max(64, slots), min(columns, 128)
    depth = _cover(work.depth, 16, _depth(machine, precision.itemsize))
    return _pipeline(machine, rows, columns, depth, precision.itemsize)


def weight_grad_tile(machine: Machine, rows: int, columns: int, precision: Precision, thin: bool) -> Tile:
    """For the weight gradient, (taps x inputs, outputs), summed over pixels."""
    if not precision.tensor_cores:
        return Tile(_cover(rows, 16, 64), _cover(columns, 16, 64), 16, 4, 2)
    if thin:
        columns = _cover(columns, 16, 64)
        return Tile(_cover(rows, 16, 64), columns, min(4096 // columns, 128), 4, 3)
    most = 256 if machine.capability == 90 else 128
    depth = _depth(machine, precision.itemsize)
    return _pipeline(machine, _fit(rows, 64, 128), _fit(columns, 16, most), depth, precision.itemsize)


def steps_per_split(machine: Machine, tile: Tile, blocks: int, steps: int) -> int:
    """How to cut a sum of `steps` steps, which each of `blocks` tiles needs, to fill whole waves."""
    resident = machine.num_sms * (1 if tile.warps == 8 else 2 if tile.block_m >= 64 else 8)
    overhead = 16  # a split's start and its trip through the workspace, in steps

    def cost(splits: int) -> int:
        return cdiv(splits * blocks, resident) * (cdiv(steps, splits) + overhead)

    full_waves = [max(resident * waves // blocks, 1) for waves in range(1, 5)]
    return max(cdiv(steps, min(full_waves, key=cost)), min(steps, overhead // 2))


def reduce_tile(rows: int, columns: int, splits: int) -> Tile:
    """A small weight in many splits needs a deep tile, or a few threads would add them all up."""
    depth = _cover(2**17 // (rows * columns), 1, 64) if splits > 8 else 1
    return Tile(64 // depth, _cover(columns, 1, 32), depth)


def direct_tile(channels: int, planar: bool, slots: int) -> Tile:
    """Many pixels of few channels, so that most taps find their pixels in the L1 cache."""
    return Tile(max(256, slots), _cover(channels, 1, 16 if planar else 32), warps=8)


def direct_weight_grad_tile(rows: int, channels: int, planar: bool) -> Tile:
    """Up to 9 running sums of 8 numbers a thread; the gradient is read once for all of them."""
    columns = _cover(channels, 1, 8 if planar else 64)
    return Tile(cdiv(rows, cdiv(rows, 9)), columns, 1024 // columns)


def copy_tile(columns: int) -> Tile:
    columns = _cover(columns, 1, 64)
    return Tile(min(4096 // columns, 256), columns)


def pack_tile(columns: int) -> Tile:
    """A weight is small, so its tiles are too: more blocks share the work."""
    columns = _cover(columns, 1, 32)
    return Tile(1024 // columns, columns)


def unpool_tile(channels: int, planar: bool) -> Tile:
    columns = _cover(channels, 1, 16 if planar else 64)
    return Tile(min(2048 // columns, 512), columns)
