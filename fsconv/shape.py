"""`Shape`: which taps a filter has, and the frame that they sit in."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fsconv.extras import require

if TYPE_CHECKING:
    import torch
    from matplotlib.axes import Axes
    from torch import Tensor

Ints = tuple[int, ...]

MAX_TAPS = 2**14
MAX_SPAN = 2**20  # of the frame, along any axis
MAX_DENSE_CELLS = 2**26  # of a frame that is written out as a mask or a dense weight
FORMAT_VERSION = 1


class Shape:
    """An immutable list of taps, in the order given, and their frame.

    A tap is a position at which a filter has a weight. The frame is the box that a dense kernel would need
    to hold the taps, and its other cells are holes.

    Args:
        offsets: For each tap, its distance from the origin along each of 1 to 3 axes: a list, array or
            tensor of (taps, axes), or plain ints in 1D.
        kernel_size: The size of the frame. By default it is the bounding box of the taps and the origin.
        origin: The index of offset 0 in a frame that is given. By default it is centred as torch centres a
            kernel.
    """

    offsets: tuple[Ints, ...]
    kernel_size: Ints
    origin: Ints
    # An even frame has no middle cell. From a mask it pads as torch does, which under dilation differs from
    # padding each side by its reach.
    _pads_as_torch: bool
    _hash: int

    def __init__(
        self,
        offsets: Iterable[Any],
        kernel_size: int | Sequence[int] | None = None,
        origin: int | Sequence[int] | None = None,
    ) -> None:
        taps = _read_offsets(offsets)
        rank = len(taps[0])
        # The bounding box of the taps and the origin.
        lowest = [min(0, *coordinates) for coordinates in zip(*taps, strict=True)]
        highest = [max(0, *coordinates) for coordinates in zip(*taps, strict=True)]
        if kernel_size is None:
            if origin is not None:
                raise ValueError("origin is an index into the frame, so it needs kernel_size")
            frame = tuple(high - low + 1 for low, high in zip(lowest, highest, strict=True))
            origin_index = tuple(-low for low in lowest)
        else:
            frame = per_axis(kernel_size, rank, "kernel_size", minimum=1)
            origin_index = _centre(frame) if origin is None else per_axis(origin, rank, "origin", minimum=0)
        if max(frame) > MAX_SPAN:
            raise ValueError(f"the shape spans {max(frame):,} cells along an axis; the limit is {MAX_SPAN:,}")
        for low, high, index, side in zip(lowest, highest, origin_index, frame, strict=True):
            if index + low < 0 or index + high >= side:
                raise ValueError(
                    f"the offsets do not fit a frame of {frame} with its origin at {origin_index}"
                )
        pads_as_torch = kernel_size is not None and origin is None and any(side % 2 == 0 for side in frame)
        # Through `vars`, since `__setattr__` refuses.
        vars(self).update(offsets=taps, kernel_size=frame, origin=origin_index, _pads_as_torch=pads_as_torch)
        vars(self)["_hash"] = hash((taps, frame, origin_index, pads_as_torch))

    @classmethod
    def from_mask(cls, mask: Any) -> Shape:
        """The ones of a 0/1 array or tensor, in row-major order, with the mask as their frame."""
        if hasattr(mask, "detach"):
            mask = mask.detach().cpu().double()
        cells = np.asarray(mask)
        if not 1 <= cells.ndim <= 3:
            raise ValueError(f"a mask has 1 to 3 axes and no channel axes; got one of size {cells.shape}")
        if not ((cells == 0) | (cells == 1)).all():
            raise ValueError("a mask holds only 0 and 1")
        _check_count(int(np.count_nonzero(cells)))
        return cls(np.argwhere(cells) - _centre(cells.shape), cells.shape)

    @classmethod
    def box(cls, kernel_size: int | Sequence[int]) -> Shape:
        """Every tap of the frame; an int gives a 1D box."""
        rank = np.size(kernel_size)
        frame = per_axis(kernel_size, rank, "kernel_size", minimum=1)
        _check_count(math.prod(frame))
        return cls.from_mask(np.ones(frame, dtype=bool))

    @classmethod
    def parse(cls, picture: str, ndim: int | None = None) -> Shape:
        """A mask drawn with `#` for taps and `.` for holes; blank lines part the planes of a 3D one.

        One row is a 1D shape and one plane a 2D shape, unless `ndim` asks for more axes.
        """
        if strange := set("".join(picture.split())) - set("#."):
            raise ValueError(f"a picture holds only '#' and '.'; got {min(strange)!r}")
        lines = ("".join(line.split()) for line in picture.splitlines())
        planes = [list(rows) for filled, rows in itertools.groupby(lines, bool) if filled]
        if len({(len(rows), len(row)) for rows in planes for row in rows}) != 1:
            raise ValueError("a picture needs at least one row, and rows and planes of equal length")
        cells = np.array([[[cell == "#" for cell in row] for row in rows] for rows in planes])
        if len(planes) > 1:
            needed = 3
        elif len(planes[0]) > 1:
            needed = 2
        else:
            needed = 1
        if ndim is not None and not needed <= ndim <= 3:
            raise ValueError(f"the picture has {needed} axes, so ndim cannot be {ndim}")
        return cls.from_mask(cells.reshape(cells.shape[-(ndim or needed) :]))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Shape:
        """The shape that `to_dict` stored."""
        if not isinstance(stored, Mapping) or not {"version", "offsets", "kernel_size"} <= stored.keys():
            raise ValueError("a stored shape has the keys version, offsets and kernel_size")
        if stored["version"] != FORMAT_VERSION:
            raise ValueError(
                f"the shape has format version {stored['version']!r}, and this fsconv reads {FORMAT_VERSION}"
            )
        return cls(stored["offsets"], stored["kernel_size"], stored.get("origin"))

    def to_dict(self) -> dict[str, Any]:
        """The versioned form, ready for JSON."""
        return {
            "version": FORMAT_VERSION,
            "offsets": [list(offset) for offset in self.offsets],
            "kernel_size": list(self.kernel_size),
            "origin": None if self._pads_as_torch else list(self.origin),
        }

    @property
    def ndim(self) -> int:
        """The number of spatial axes."""
        return len(self.kernel_size)

    @property
    def is_box(self) -> bool:
        """Whether the frame has no holes."""
        return len(self.offsets) == math.prod(self.kernel_size)

    @property
    def mask(self) -> np.ndarray:
        """A new boolean array of the frame's size, True at the taps."""
        indices = self._flat_indices()
        mask = np.zeros(self.kernel_size, dtype=bool)
        mask.flat[indices] = True
        return mask

    def same_padding(self, dilation: Ints) -> tuple[tuple[int, int], ...]:
        """The cells (before, after) along each axis that keep the input's size at stride 1."""
        pads = []
        for side, origin, factor in zip(self.kernel_size, self.origin, dilation, strict=True):
            total = factor * (side - 1)
            before = total // 2 if self._pads_as_torch else factor * origin
            pads.append((before, total - before))
        return tuple(pads)

    def to_dense(self, weight: Tensor) -> Tensor:
        """(out, in / groups, taps) -> (out, in / groups, *kernel_size), with zeros in the holes."""
        if weight.ndim != 3 or weight.shape[2] != len(self):
            raise ValueError(f"expected a weight of (out, in, {len(self)} taps); got {tuple(weight.shape)}")
        index = _index_tensor(self, like=weight)
        dense = weight.new_zeros((*weight.shape[:2], math.prod(self.kernel_size)))
        return dense.index_copy(2, index, weight).unflatten(2, self.kernel_size)

    def from_dense(self, dense: Tensor) -> Tensor:
        """(out, in / groups, *kernel_size) -> (out, in / groups, taps); what the holes hold is dropped."""
        if dense.shape[2:] != self.kernel_size:
            raise ValueError(f"expected a weight of (out, in, *{self.kernel_size}); got {tuple(dense.shape)}")
        index = _index_tensor(self, like=dense)
        # index_select is several times faster on two axes than on three.
        return dense.flatten(2).flatten(0, 1).index_select(1, index).unflatten(0, dense.shape[:2])

    def dilate(self, factor: int | Sequence[int]) -> Shape:
        """The shape with its offsets and frame stretched by `factor`."""
        factors = np.array(per_axis(factor, self.ndim, "factor", minimum=1))
        frame = (np.array(self.kernel_size) - 1) * factors + 1
        return Shape(self.offsets * factors, frame, self.origin * factors)

    def __or__(self, other: Shape) -> Shape:
        """The taps of both, this shape's first, with the origins lined up and a frame that holds both."""
        if not isinstance(other, Shape):
            return NotImplemented
        if other.ndim != self.ndim:
            raise ValueError(f"cannot join a {self.ndim}D shape and a {other.ndim}D shape")
        before = np.maximum(self.origin, other.origin)
        after = np.maximum(*(np.subtract(s.kernel_size, s.origin) for s in (self, other)))
        origin = None if self._pads_as_torch and other._pads_as_torch else before.tolist()
        return Shape(dict.fromkeys(self.offsets + other.offsets), (before + after).tolist(), origin)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws the taps on matplotlib axes, which it returns; a dot marks the origin."""
        require("plots")
        from fsconv.shape_plot import draw

        return draw(self.offsets, self.kernel_size, self.origin, ax)

    def _flat_indices(self) -> list[int]:
        if math.prod(self.kernel_size) > MAX_DENSE_CELLS:
            raise ValueError(
                f"a frame of {self.kernel_size} is too large to write out; "
                f"the limit is {MAX_DENSE_CELLS:,} cells"
            )
        indices = []
        for offset in self.offsets:
            index = 0
            for coordinate, origin, side in zip(offset, self.origin, self.kernel_size, strict=True):
                index = index * side + origin + coordinate
            indices.append(index)
        return indices

    def _arguments(self) -> tuple[Any, ...]:
        return self.offsets, self.kernel_size, None if self._pads_as_torch else self.origin

    def __len__(self) -> int:
        return len(self.offsets)

    def __iter__(self) -> Iterator[Ints]:
        return iter(self.offsets)

    def __eq__(self, other: object) -> bool:
        return self._arguments() == other._arguments() if isinstance(other, Shape) else NotImplemented

    def __hash__(self) -> int:
        return self._hash

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Shape is immutable")

    def __delattr__(self, name: str) -> None:
        raise AttributeError("a Shape is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.to_dict(),)

    def __repr__(self) -> str:
        offsets = [offset[0] if self.ndim == 1 else offset for offset in self.offsets]
        origin = "" if self._pads_as_torch else f", origin={self.origin}"
        return f"Shape({offsets}, kernel_size={self.kernel_size}{origin})"

    def __str__(self) -> str:
        if math.prod(self.kernel_size) > MAX_SPAN:
            return repr(self)
        planes = np.where(self.mask, "#", ".").reshape((1, 1, *self.kernel_size)[-3:])
        return "\n\n".join("\n".join("".join(row) for row in plane) for plane in planes)


def per_axis(value: Any, rank: int, name: str, minimum: int) -> Ints:
    """An int, or a sequence of 1 or `rank` ints, as a tuple of `rank` ints."""
    entries = value if isinstance(value, (tuple, list)) or getattr(value, "ndim", 0) > 0 else (value,)
    try:
        ints = tuple(operator.index(entry) for entry in entries)
    except TypeError:
        raise TypeError(f"{name} is an int or a tuple of ints; got {value!r}") from None
    if len(ints) not in (1, rank):
        raise ValueError(f"{name} needs one value or one for each of {rank} axes; got {value!r}")
    if not all(minimum <= entry < 2**31 for entry in ints):
        raise ValueError(f"{name} must be at least {minimum} and under 2**31; got {value!r}")
    return ints if len(ints) == rank else ints * rank


def _index_tensor(shape: Shape, like: Tensor) -> Tensor:
    """(taps,): the position of each tap in the flattened frame, on the device of `like`."""
    import torch

    # Where new tensors are fake, or of another subclass, a cached index would be of the wrong kind.
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(like.new_empty(0)) is not torch.Tensor:
        return torch.tensor(shape._flat_indices(), device=like.device)
    return _cpu_indices(shape, like.device) if like.is_cpu else _device_indices(shape, like.device)


def _lasting_index_tensor(shape: Shape, device: torch.device) -> Tensor:
    """An index that may outlive the inference mode or `torch.func` transform that is running now."""
    import torch

    with torch.inference_mode(False):
        index = torch.tensor(shape._flat_indices(), device=device)
    return torch.func.debug_unwrap(index)


_cpu_indices = functools.lru_cache(maxsize=256)(_lasting_index_tensor)
# A copy from the host waits for the device and cannot be part of a CUDA graph, so it is made only once. It is
# never freed, since a recorded graph may still hold its address.
_device_indices = functools.cache(_lasting_index_tensor)


def _restore(stored: Mapping[str, Any]) -> Shape:
    """Pickles name this function, so it keeps its name and place."""
    return Shape.from_dict(stored)


def _centre(frame: Ints) -> Ints:
    return tuple((k - 1) // 2 for k in frame)


def _check_count(taps: int) -> None:
    if taps == 0:
        raise ValueError("a shape needs at least one tap")
    if taps > MAX_TAPS:
        raise ValueError(f"too many taps: the limit is {MAX_TAPS:,}")


def _read_offsets(offsets: Any) -> tuple[Ints, ...]:
    if isinstance(offsets, (str, bytes)) or not isinstance(offsets, Iterable):
        raise TypeError(
            f"offsets are a list, array or tensor (Shape.parse reads a picture); got {type(offsets).__name__}"
        )
    entries = list(itertools.islice(offsets, MAX_TAPS + 1))
    _check_count(len(entries))
    taps = tuple(_read_offset(entry) for entry in entries)
    if len({len(tap) for tap in taps}) > 1:
        raise ValueError("the offsets are ragged: each needs the same number of coordinates")
    if not 1 <= len(taps[0]) <= 3:
        raise ValueError(
            f"an offset has 1 to 3 coordinates; got {len(taps[0])} (Shape.from_mask reads a mask)"
        )
    tap, count = Counter(taps).most_common(1)[0]
    if count > 1:
        raise ValueError(f"offset {tap} is repeated")
    return taps


def _read_offset(entry: Any) -> Ints:
    entry = entry.tolist() if hasattr(entry, "tolist") else entry
    coordinates = []
    for value in entry if isinstance(entry, (tuple, list)) else (entry,):
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, bool):
            raise ValueError("offsets are whole numbers, not booleans (Shape.from_mask reads a mask)")
        if not (isinstance(value, int) or (isinstance(value, float) and value.is_integer())):
            raise ValueError(f"offsets are whole numbers; got {entry!r}")
        coordinates.append(int(value))
    return tuple(coordinates)
