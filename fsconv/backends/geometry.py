"""The one description of a convolution that every back end works from."""

from typing import NamedTuple

from fsconv.shape import Ints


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
