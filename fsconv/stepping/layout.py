"""Where the positions lie in a tensor, however the model permutes and reshapes it.

A *map* is a tensor that has values at each position of a grid. A step holds a map as *rows*: a tensor of
(positions, *row_size). `row_size` has all of the map's dimensions, with the grid's sizes divided out. So a
map of (N, C, H, W) has rows of (positions, N, C, 1, 1), and one of (N * H * W, C) has (positions, N, C).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fsconv.shape import Ints


class CannotStep(Exception):
    """An op has no form that computes single positions. The text goes on from "it ..."."""


class Layout(NamedTuple):
    """The last three fields have an entry for each axis of the grid."""

    sizes: Ints  # of the whole tensor
    grid: Ints  # the number of positions
    dims: Ints  # the tensor's dimension that holds the axis
    strides: Ints  # how far the index in that dimension moves from one position to the next

    @classmethod
    def trailing(cls, sizes: Sequence[int], rank: int) -> "Layout":
        """The layout of a tensor whose last `rank` dimensions are the grid."""
        first = len(sizes) - rank
        return cls(tuple(sizes), tuple(sizes[first:]), tuple(range(first, len(sizes))), (1,) * rank)

    @property
    def row_size(self) -> Ints:
        sizes = list(self.sizes)
        for dim, length in zip(self.dims, self.grid, strict=True):
            sizes[dim] //= length
        return tuple(sizes)

    @property
    def is_separate(self) -> bool:
        """Whether each axis of the grid has a dimension to itself."""
        lengths = tuple(self.sizes[dim] for dim in self.dims)
        return lengths == self.grid and len(set(self.dims)) == len(self.dims)

    def check_separate(self) -> None:
        if not self.is_separate:
            raise CannotStep("works on positions that were merged with another dimension")

    def other_dim(self, dim: int) -> int:
        """`dim` counted from the front. It must hold no axis of the grid."""
        dim %= len(self.sizes)
        if dim in self.dims:
            raise CannotStep("works across positions")
        return dim

    def resized(self, sizes: Sequence[int]) -> "Layout":
        """The layout after a change to the sizes of dimensions that hold no axis of the grid."""
        return self.rearranged(range(len(self.sizes)), sizes)

    def regridded(self, sizes: Sequence[int]) -> "Layout":
        """The layout after padding, cropping or convolving."""
        self.check_separate()
        return self._replace(sizes=tuple(sizes), grid=tuple(sizes[dim] for dim in self.dims))

    def rearranged(self, origins: Sequence[int | None], sizes: Sequence[int]) -> "Layout":
        """The layout of a tensor whose dimension d was `origins[d]`, or is new where that is None."""
        dims = tuple(origins.index(dim) for dim in self.dims)
        if any(sizes[new] != self.sizes[old] for new, old in zip(dims, self.dims, strict=True)):
            raise CannotStep("spreads one position over others")
        return self._replace(sizes=tuple(sizes), dims=dims)

    def reshaped(self, sizes: Sequence[int]) -> "Layout":
        """The layout after `reshape(sizes)`, which must leave each axis of the grid within one dimension."""
        dims: list[int] = []
        strides: list[int] = []
        for length, dim, stride in reversed(list(zip(self.grid, self.dims, self.strides, strict=True))):
            flat_stride = stride * math.prod(self.sizes[dim + 1 :])
            holders = [
                new
                for new in range(len(sizes))
                if flat_stride % math.prod(sizes[new + 1 :]) == 0
                and math.prod(sizes[new:]) % (flat_stride * length) == 0
            ]
            if not holders:
                raise CannotStep("splits an axis of positions")
            # Only an axis of one position has a choice. It takes a dimension of its own if there is one.
            holder = max(holders, key=lambda new: (sizes[new] == length and new not in dims, new))
            dims.insert(0, holder)
            strides.insert(0, flat_stride // math.prod(sizes[holder + 1 :]))
        return Layout(tuple(sizes), self.grid, tuple(dims), tuple(strides))

    def to_rows(self, tensor: Tensor) -> Tensor:
        """The rows of all positions, in row-major order. It is a view where the strides allow that."""
        self.check_separate()
        grid_first = tensor.movedim(self.dims, tuple(range(len(self.dims))))
        return grid_first.reshape(math.prod(self.grid), *self.row_size)
