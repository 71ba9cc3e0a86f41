"""The one description of a convolution that every back end works from."""

from functools import lru_cache
from typing import NamedTuple

Ints = tuple[int, ...]


class Geometry(NamedTuple):
    """Tap `t` joins output position `p` to input position `p * stride + offsets[t]`, where that exists.

    Padding and dilation are already folded into the offsets, and the tensors give the sizes. All tuples
    have one entry per spatial axis.
    """

    offsets: tuple[Ints, ...]
    stride: Ints
    groups: int

    def in_3d(self) -> "Geometry":
        """The same convolution with leading unit axes."""
        missing = 3 - len(self.stride)
        offsets = tuple((0,) * missing + offset for offset in self.offsets)
        return Geometry(offsets, (1,) * missing + self.stride, self.groups)


@lru_cache(maxsize=1024)
def unflatten(offsets: Ints, stride: Ints, groups: int) -> Geometry:
    """The geometry of an op's arguments, whose offsets come as one flat list."""
    rank = len(stride)
    return Geometry(tuple(offsets[i : i + rank] for i in range(0, len(offsets), rank)), stride, groups)
