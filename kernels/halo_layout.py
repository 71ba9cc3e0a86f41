"""What the planners of the halo kernels share: which layers they take, and how tiles and taps are laid out.

halo.h explains tiles, boxes and clusters. Here a pixel's coordinates are (image, row, column), and a 1D layer
has one row. A layout's `order` says which of the three are the kernels' axes I, J and K.
"""

import itertools
import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from triton import cdiv

from fsconv.shape import Ints

from . import tiles
from .indexing import column_run
from .pack import channels_last_copy
from .plan import INDEX_LIMIT, Plan, TensorMap, View, round_up

TILE_I = 8
MAX_TAPS = 32  # a tile's live taps are the bits of one word
MAX_OFFSET = 2**19  # so that no coordinate overflows 32 bits
MAX_BOX_SIDE = 256  # the copy engine's limit
# Tiles have at least 8 pixels along two axes. Where less than this share of them lies inside the maps, as
# for a few 1D samples, the Triton kernels are left to do it.
MIN_FILL = 0.5
SHARED_BYTES_PER_SM = 228 * 1024
RESERVED_BYTES_PER_BLOCK = 1024  # by the driver
BARRIER_BYTES = 512

IMAGES, ROWS, COLUMNS = range(3)
# The tiles for maps of one row, as (the axes I, J and K; the most pixels along J).
TILINGS_1D = ((IMAGES, COLUMNS, ROWS), 32), ((COLUMNS, IMAGES, ROWS), 32)
Taps = tuple[Ints, ...]


class Cluster(NamedTuple):
    """Taps that share one box."""

    corner: Ints  # the least offset along each axis
    taps: Ints  # their numbers, in the order of their first rows in the box


class Layout(NamedTuple):
    """All but `order` are along I, J and K."""

    order: Ints
    tile: Ints
    box: Ints
    taps: Taps
    clusters: tuple[Cluster, ...]

    def arrange(self, values: Sequence[int]) -> Ints:
        """From (image, row, column) to (I, J, K)."""
        return tuple(values[axis] for axis in self.order)

    def first_row(self, tap: int, cluster: Cluster) -> int:
        """The row of the cluster's box that the tap reads for the tile's first pixel."""
        i, j, k = (offset - corner for offset, corner in zip(self.taps[tap], cluster.corner, strict=True))
        return (k * self.box[1] + j) * self.box[0] + i

    def tile_counts(self, size: Ints) -> Ints:
        return tuple(cdiv(length, side) for length, side in zip(size, self.tile, strict=True))

    def tile_grid(self, counts: Ints) -> Ints:
        """The numbers of a `TileGrid` of halo.h."""
        pairs = list(zip(self.order, counts, strict=True))
        steps = [prod(count for other, count in pairs if other > axis) for axis in self.order]
        return *counts, *steps

    def fill(self, size: Ints) -> float:
        """The share of the tiles' pixels that lie inside maps of this size."""
        return prod(size) / (prod(self.tile_counts(size)) * prod(self.tile))

    def describe(self) -> str:
        names = self.arrange(("images", "rows", "columns"))  # type: ignore[arg-type]
        sides = " x ".join(f"{side} {name}" for side, name in zip(self.tile, names, strict=True) if side > 1)
        return f"{sides}, {len(self.clusters)} of box {' x '.join(map(str, self.box))}"


def serves(plan: Plan, maps: Sequence[View], groups: int, offsets: Taps, stride: Ints) -> bool:
    """Whether the halo kernels can take a layer with this input and output."""
    dtype = maps[0].dtype
    return (
        dtype in plan.machine.halo_dtypes
        and not plan.is_strict(dtype)
        and len(stride) <= 2
        and max(stride) == 1
        and groups == 1
        and len(offsets) <= MAX_TAPS
        and max(abs(offset) for tap in offsets for offset in tap) < MAX_OFFSET
        and all(view.sizes[1] > tiles.THIN and prod(pixel_size(view)) < INDEX_LIMIT for view in maps)
    )


def in_3d(values: Ints, fill: int) -> Ints:
    """Per-axis values of a 1D or 2D layer for (image, row, column)."""
    return (fill,) * (3 - len(values)) + values


def pixel_size(view: View) -> Ints:
    """(images, rows, columns) of maps (N, C, *spatial)."""
    return view.sizes[0], *in_3d(view.sizes[2:], 1)[1:]


def row_bytes(channels: int, dtype: torch.dtype) -> int:
    """How much of a pixel's channels one box takes: the wider swizzle only where it wastes nothing."""
    return 128 if channels * dtype.itemsize % 128 == 0 else 64


def padded_channels(view: View) -> int:
    return round_up(view.sizes[1], view.vector)


def is_copyable(view: View) -> bool:
    """Whether the copy engine can move these maps as they are."""
    steps = [step for size, step in zip(view.sizes, view.strides, strict=True) if size > 1]
    return column_run(view, view.sizes[1]) == view.vector and min(steps) > 0 and max(steps) < 2**37


def copyable(plan: Plan, view: View) -> View:
    """The maps themselves, or a copy with their channels innermost and padded to whole vectors."""
    return view if is_copyable(view) else channels_last_copy(plan, view, groups=1, tf32=False)


def along(view: View, order: Ints) -> View:
    """Maps (N, C, *spatial) as (C, I, J, K)."""
    strides = (view.strides[0], *in_3d(view.strides[2:], 0)[1:])
    sizes = pixel_size(view)
    # The stride of a unit axis means nothing, but the copy engine wants a multiple of 16 bytes.
    strides = tuple(step if size > 1 else view.sizes[1] for size, step in zip(sizes, strides, strict=True))
    by_pixel = view._replace(sizes=(view.sizes[1], *sizes), strides=(1, *strides))
    return by_pixel.permute(0, *(1 + axis for axis in order))


def tensor_map(view: View, order: Ints, channels: int, pixels: Ints, load: bool = True) -> TensorMap:
    """For boxes of `channels` x `pixels`. Loads round float32 to TF32, which the tensor cores would cut."""
    return TensorMap(along(view, order), (channels, *pixels), load and view.dtype == torch.float32)


@lru_cache(maxsize=4096)
def cluster_taps(
    offsets: Taps, order: Ints, tile: Ints, max_rows: int, max_taps: int, overhead_rows: int
) -> Layout:
    """The halo and clusters with which a tile costs least, whatever the size of the input.

    A box holds at most `max_rows` pixels and serves at most `max_taps` taps. A cluster costs as much as
    copying its box and `overhead_rows` more rows.
    """
    taps = tuple(tuple(in_3d(offset, 0)[axis] for axis in order) for offset in offsets)
    halos_by_axis = []
    for side, coordinates in zip(tile, zip(*taps, strict=True), strict=True):
        distances = {a - b for a in coordinates for b in coordinates}
        halos_by_axis.append(sorted(d for d in distances if 0 <= d <= MAX_BOX_SIDE - side))
    layouts = []
    for halo in itertools.product(*halos_by_axis):
        box = tuple(side + extra for side, extra in zip(tile, halo, strict=True))
        if prod(box) <= max_rows:
            layouts.append(Layout(order, tile, box, taps, _greedy_clusters(taps, halo, max_taps)))
    return min(layouts, key=lambda layout: len(layout.clusters) * (prod(layout.box) + overhead_rows))


def _greedy_clusters(taps: Taps, halo: Ints, max_taps: int) -> tuple[Cluster, ...]:
    """Takes the first tap that is left, with as many others as a box round it can hold."""
    left = sorted(range(len(taps)), key=lambda tap: taps[tap][::-1])
    clusters = []
    while left:
        first = taps[left[0]]
        reachable_by_axis = []  # for each place of the box along an axis, the taps that it spans there
        for axis, extra in enumerate(halo):
            starts = sorted({taps[tap][axis] for tap in left if 0 <= first[axis] - taps[tap][axis] <= extra})
            spans = [{tap for tap in left if 0 <= taps[tap][axis] - start <= extra} for start in starts]
            reachable_by_axis.append(spans)
        inside = max((i & j & k for i, j, k in itertools.product(*reachable_by_axis)), key=len)
        members = [tap for tap in left if tap in inside][:max_taps]
        corner = tuple(min(taps[tap][axis] for tap in members) for axis in range(3))
        clusters.append(Cluster(corner, tuple(members)))
        left = [tap for tap in left if tap not in members]
    return tuple(clusters)


def reached_outputs(offsets: Iterable[Ints], x_size: Ints, out_size: Ints) -> tuple[Ints, Ints]:
    """(start, size) of the box of output pixels from which any of these taps reaches the input."""
    starts, sizes = [], []
    for coordinates, inputs, outputs in zip(zip(*offsets, strict=True), x_size, out_size, strict=True):
        start = max(0, -max(coordinates))
        end = min(outputs, inputs - min(coordinates))
        starts.append(start)
        sizes.append(max(end - start, 1))  # a sum of zeros still has to be written
    return tuple(starts), tuple(sizes)


def pack_ints(values: Iterable[int]) -> bytes:
    return b"".join(struct.pack("i", value) for value in values)


def constants_header(
    layout: Layout,
    dtype: torch.dtype,
    numbers: dict[str, int],
    tables: dict[str, Any],
    flags: Sequence[str] = (),
) -> str:
    """The text of "constants.h". `tables` maps the declaration of an array to its rows."""
    numbers = numbers | dict(zip(("BOX_I", "BOX_J", "BOX_K"), layout.box, strict=True))
    numbers |= {"TILE_J": layout.tile[1], "TILE_K": layout.tile[2], "ITEM_BYTES": dtype.itemsize}
    dtype_flag = "DTYPE_" + str(dtype).removeprefix("torch.").upper()
    lines = ["#pragma once"]
    lines += [f"#define {flag}" for flag in (dtype_flag, *flags)]
    lines += [f"constexpr int {name} = {int(value)};" for name, value in numbers.items()]
    for declaration, rows in tables.items():
        entries = ", ".join("{" + ", ".join(map(str, row)) + "}" for row in rows)
        lines.append(f"__constant__ {declaration} = {{{entries}}};")
    return "\n".join(lines) + "\n"
