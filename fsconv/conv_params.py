"""Torch's stride, padding and dilation, checked and folded into a shape's offsets."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from fsconv.shape import Ints, Shape, per_axis

IntOrInts = int | Sequence[int]
Padding = IntOrInts | str


class ConvParams(NamedTuple):
    """How a shape slides over its input. All but `offsets` have one entry for each spatial axis."""

    offsets: Ints  # flat; a tap reads the input at output position * stride + its offset
    stride: Ints
    dilation: Ints
    padding: tuple[tuple[int, int], ...]  # (before, after)
    growth: Ints  # by how much the output is longer than the input at stride 1

    def output_size(self, size: Sequence[int]) -> Ints:
        output = []
        for axis, growth in enumerate(self.growth):
            if size[axis] + growth < 1:
                raise ValueError(
                    f"an input of size {tuple(size)} with padding {self.padding} is smaller than the "
                    "shape's frame"
                )
            output.append((size[axis] + growth - 1) // self.stride[axis] + 1)
        return tuple(output)

    def input_size(self, size: Sequence[int]) -> list[int]:
        """The smallest input that gives this output: the size of a transposed convolution's output."""
        axes = zip(size, self.growth, self.stride, strict=True)
        return [(length - 1) * stride + 1 - growth for length, growth, stride in axes]

    def pad_argument(self) -> list[int]:
        """The padding as `F.pad` takes it."""
        return [side for pair in self.padding[::-1] for side in pair]


def conv_params(
    rank: int, shape: Shape, stride: IntOrInts, padding: Padding, dilation: IntOrInts
) -> ConvParams:
    """Check the arguments of a convolution with `rank` spatial axes, and resolve them."""
    if not torch.compiler.is_compiling():
        try:
            return _resolve_cached(rank, shape, stride, padding, dilation)
        except TypeError:  # lists have no hash, and a true fault is raised again below
            pass
    return _resolve(rank, shape, stride, padding, dilation)


def _resolve(rank: int, shape: Any, stride: Any, padding: Any, dilation: Any) -> ConvParams:
    if not isinstance(shape, Shape):
        raise TypeError(f"shape must be an fsconv.Shape, such as Shape(offsets); got {type(shape).__name__}")
    if shape.ndim != rank:
        raise ValueError(f"a {rank}D convolution needs a {rank}D shape; got a {shape.ndim}D shape")
    stride = per_axis(stride, rank, "stride", minimum=1)
    dilation = per_axis(dilation, rank, "dilation", minimum=1)
    if not isinstance(padding, str):
        pads = tuple((p, p) for p in per_axis(padding, rank, "padding", minimum=0))
    elif padding == "valid":
        pads = ((0, 0),) * rank
    elif padding != "same":
        raise ValueError(f"padding is 'same', 'valid' or a number of cells; got {padding!r}")
    elif max(stride) > 1:
        raise ValueError("padding='same' is not supported for strided convolutions")
    else:
        pads = shape.same_padding(dilation)
    axes = range(rank)
    offsets = [(tap[i] + shape.origin[i]) * dilation[i] - pads[i][0] for tap in shape.offsets for i in axes]
    growth = [pads[i][0] + pads[i][1] - dilation[i] * (shape.kernel_size[i] - 1) for i in axes]
    return ConvParams(tuple(offsets), stride, dilation, pads, tuple(growth))


@lru_cache(maxsize=1024, typed=True)
def _resolve_cached(*arguments: Any) -> ConvParams:
    check_cache_key(arguments)
    return _resolve(*arguments)


def check_cache_key(key: object) -> None:
    """Raise TypeError if the key holds a tensor, whose hash stays the same when its value changes."""
    if isinstance(key, torch.Tensor):
        raise TypeError("a tensor cannot be the key of a cache")
    if isinstance(key, tuple):
        for part in key:
            check_cache_key(part)
