"""The one description of a convolution that every back end works from."""

from dataclasses import dataclass, field

from fsconv.shape import Ints


@dataclass(frozen=True)
class Geometry:
    """Tap `t` joins output position `p` to input position `p * stride + offsets[t]`, where that exists.

    Padding and dilation are already folded into the offsets, and the tensors give the sizes. All tuples
    have one entry per spatial axis.
    """

    offsets: tuple[Ints, ...]
    stride: Ints
    groups: int
    _hash: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Back ends look a geometry up on every call, and a large shape has a thousand offsets to hash.
        object.__setattr__(self, "_hash", hash((self.offsets, self.stride, self.groups)))

    def __hash__(self) -> int:
        return self._hash

    def in_3d(self) -> "Geometry":
        """The same convolution with leading unit axes."""
        missing = 3 - len(self.stride)
        offsets = tuple((0,) * missing + offset for offset in self.offsets)
        return Geometry(offsets, (1,) * missing + self.stride, self.groups)
