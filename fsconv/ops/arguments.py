"""The ops' arguments: the record that holds all but the tensors, and their checks."""

from collections.abc import Sequence
from functools import lru_cache
from operator import index
from typing import NamedTuple

import torch
from torch import Tensor

from fsconv.backends.geometry import Geometry, Ints

# Parts of the ops' schemas. An argument that is no tensor has the name of its field in `ConvArgs`.
GEOMETRY_SCHEMA = "int[] offsets, int[] stride, int groups"
OUTPUT_SCHEMA = "SymInt[] size, bool channels_last"
CONV_SCHEMA = f"Tensor input, Tensor weight, Tensor? bias, {GEOMETRY_SCHEMA}, {OUTPUT_SCHEMA}"


class Prepared(NamedTuple):
    """What an op that gives feature maps needs, once its arguments have passed the checks."""

    sizes: Ints  # of the output
    strides: Ints
    geometry: Geometry


class ConvArgs(NamedTuple):
    """An op's arguments after its tensors. Each op reads the fields that its schema names."""

    offsets: Ints  # flat, with padding and dilation folded in
    stride: Ints
    groups: int
    size: Ints = ()  # the spatial size of the feature maps to compute, before any pool
    channels_last: bool = False  # their layout
    pool: Ints = ()
    output_mask: tuple[bool, ...] = ()  # whether a backward op gives the input's gradient, and the weight's
    prepared: Prepared | None = None  # in no schema: set by a `History`, for tensors like those it checked

    def with_output(self, size: Sequence[int], channels_last: bool) -> "ConvArgs":
        """The same taps, for other feature maps."""
        return ConvArgs(self.offsets, self.stride, self.groups, tuple(size), channels_last)


@lru_cache(maxsize=1024)
def geometry_of(args: ConvArgs) -> Geometry:
    rank = len(args.stride)
    offsets = tuple(args.offsets[first : first + rank] for first in range(0, len(args.offsets), rank))
    return Geometry(offsets, args.stride, args.groups)


# All that the checks ask of a tensor. It is a plain tuple because every call builds and hashes several.
TensorMeta = tuple[torch.Size, torch.dtype, torch.device, torch.layout]


def meta(tensor: Tensor) -> TensorMeta:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout


def conv_output_sizes(
    x: TensorMeta, weight: TensorMeta, bias: TensorMeta | None, args: ConvArgs, transposed: bool = False
) -> Ints:
    """Check the arguments of an op that gives feature maps, and return their (N, C, *size)."""
    x_sizes, weight_sizes = x[0], tuple(weight[0])
    taps = _count_taps(x_sizes, args)
    _check_alike(x, weight, "weight")
    if len(weight_sizes) != 3 or weight_sizes[2] != taps:
        raise ValueError(
            f"the weight holds live taps only, so its size must be (channels, channels / groups, {taps}); "
            f"got {weight_sizes} (shape.from_dense packs a dense weight)"
        )
    if weight_sizes[0] % args.groups:
        raise ValueError(f"the weight's {weight_sizes[0]} channels do not divide into {args.groups} groups")
    out_channels, in_channels = weight_sizes[0], weight_sizes[1] * args.groups
    if transposed:
        in_channels, out_channels = out_channels, in_channels
    if x_sizes[1] != in_channels:
        raise ValueError(
            f"a weight of size {weight_sizes} with groups={args.groups} takes {in_channels} channels, "
            f"but the input has {x_sizes[1]} channels"
        )
    if bias is not None:
        _check_alike(x, bias, "bias")
        if bias[0] != (out_channels,):
            raise ValueError(f"expected a bias for {out_channels} channels; got one of size {tuple(bias[0])}")
    if len(args.size) != len(args.stride):
        raise ValueError(f"expected an output size with {len(args.stride)} axes; got {args.size}")
    return (x_sizes[0], out_channels, *args.size)


def weight_grad_sizes(x: TensorMeta, grad: TensorMeta, args: ConvArgs) -> tuple[int, int, int]:
    """Check the arguments of the weight gradient, and return its (C_out, C_in / groups, taps)."""
    x_sizes, grad_sizes = tuple(x[0]), tuple(grad[0])
    taps = _count_taps(x_sizes, args)
    _check_alike(x, grad, "gradient")
    if (
        len(grad_sizes) != len(x_sizes)
        or grad_sizes[0] != x_sizes[0]
        or x_sizes[1] % args.groups
        or grad_sizes[1] % args.groups
    ):
        raise ValueError(
            f"a gradient of size {grad_sizes} does not fit an input of size {x_sizes} "
            f"with groups={args.groups}"
        )
    return grad_sizes[1], x_sizes[1] // args.groups, taps


def _check_alike(x: TensorMeta, other: TensorMeta, name: str) -> None:
    _, dtype, device, layout = x
    _, other_dtype, other_device, other_layout = other
    if other_dtype != dtype:
        raise TypeError(f"the input has dtype {dtype} but the {name} has dtype {other_dtype}")
    if other_device != device:
        raise ValueError(f"the input is on device {device} but the {name} is on device {other_device}")
    if layout != torch.strided or other_layout != torch.strided:
        raise TypeError(f"the input and the {name} must be dense; got {layout} and {other_layout}")


def _count_taps(x_sizes: Sequence[int], args: ConvArgs) -> int:
    rank = len(args.stride)
    if not 1 <= rank <= 3 or len(x_sizes) != rank + 2:
        raise ValueError(f"expected (batch, channels) and {rank} spatial axes; got {tuple(x_sizes)}")
    if not args.offsets or len(args.offsets) % rank:
        raise ValueError(f"{len(args.offsets)} coordinates do not make a list of {rank}D offsets")
    if index(args.groups) < 1 or min(args.stride) < 1:
        raise ValueError(f"groups and stride must be positive; got {args.groups} and {args.stride}")
    return len(args.offsets) // rank


def dense_strides(sizes: Sequence[int], channels_last: bool) -> Ints:
    """The strides of feature maps (N, C, *spatial) without gaps, as torch lays them out."""
    spatial = range(len(sizes) - 1, 1, -1)
    innermost_first = (1, *spatial, 0) if channels_last else (*spatial, 1, 0)
    strides, step = [0] * len(sizes), 1
    for axis in innermost_first:
        strides[axis] = step
        step *= sizes[axis] if channels_last else torch.sym_max(sizes[axis], 1)
    return tuple(strides)


def empty_maps(like: Tensor, sizes: Sequence[int], channels_last: bool) -> Tensor:
    """Uninitialised feature maps (N, C, *spatial)."""
    return like.new_empty_strided(sizes, dense_strides(sizes, channels_last))
