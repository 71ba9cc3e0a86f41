"""The three bilinear ops: their checks, their outputs, and the call to a back end.

Each takes its tensors, then `offsets` (flat, with padding and dilation folded in), `stride` and `groups`.
The two that give feature maps also take those maps' spatial `size` and layout.
"""

from collections.abc import Sequence
from functools import lru_cache
from operator import index
from typing import Any

import torch
from torch import Tensor

from fsconv import backends
from fsconv.backends.geometry import Geometry, unflatten
from fsconv.backends.reference import sum_per_channel
from fsconv.ops.registry import Op

Ints = Sequence[int]

GEOMETRY = "int[] offsets, int[] stride, int groups"
MAP_ARGUMENTS = f"Tensor input, Tensor weight, Tensor? bias, {GEOMETRY}, SymInt[] size, bool channels_last"


def geometry(offsets: Ints, stride: Ints, groups: int) -> Geometry:
    return unflatten(tuple(offsets), tuple(stride), groups)


def empty_maps(like: Tensor, sizes: Ints, channels_last: bool) -> Tensor:
    """An uninitialised (N, C, *spatial) tensor."""
    if not channels_last:
        return like.new_empty(*sizes)
    strides = [1] * len(sizes)
    step = sizes[1]
    for axis in (*range(len(sizes) - 1, 1, -1), 0):
        strides[axis], step = step, step * sizes[axis]
    return like.new_empty_strided(sizes, strides)


Kind = tuple[torch.Size, torch.dtype, torch.device, torch.layout]  # all that the checks ask of a tensor


def kind(tensor: Tensor | None) -> Any:
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.device, tensor.layout)


def _check_alike(x: Kind, other: Kind, name: str) -> None:
    (_, dtype, device, layout), (_, other_dtype, other_device, other_layout) = x, other
    if other_dtype != dtype:
        raise TypeError(f"the input has dtype {dtype} but the {name} has dtype {other_dtype}")
    if other_device != device:
        raise ValueError(f"the input is on device {device} but the {name} is on device {other_device}")
    if layout != torch.strided or other_layout != torch.strided:
        raise TypeError(f"the input and the {name} must be dense; got {layout} and {other_layout}")


def _count_taps(sizes: Ints, offsets: Ints, stride: Ints, groups: int) -> int:
    rank = len(stride)
    if not 1 <= rank <= 3 or len(sizes) != rank + 2:
        raise ValueError(f"expected (batch, channels) and {rank} spatial axes; got {tuple(sizes)}")
    if not offsets or len(offsets) % rank:
        raise ValueError(f"{len(offsets)} coordinates do not make a list of {rank}D offsets")
    if index(groups) < 1 or min(stride) < 1:
        raise ValueError(f"groups and stride must be positive; got {groups} and {tuple(stride)}")
    return len(offsets) // rank


def map_sizes(
    transposed: bool,
    x: Kind,
    weight: Kind,
    bias: Kind | None,
    offsets: Ints,
    stride: Ints,
    groups: int,
    size: Ints,
) -> tuple[int, ...]:
    """Checks the arguments of an op that gives feature maps, and returns their (N, C, *size)."""
    sizes, weights = x[0], tuple(weight[0])
    taps = _count_taps(sizes, offsets, stride, groups)
    _check_alike(x, weight, "weight")
    if len(weights) != 3 or weights[2] != taps:
        raise ValueError(
            f"the weight holds live taps only, so its size must be (channels, channels / groups, {taps}); "
            f"got {weights} (shape.from_dense packs a dense weight)"
        )
    whole, per_group, _ = weights
    takes, gives = (whole, per_group * groups) if transposed else (per_group * groups, whole)
    if whole % groups:
        raise ValueError(f"the weight's {whole} channels do not divide into {groups} groups")
    if sizes[1] != takes:
        raise ValueError(
            f"a weight of size {weights} with groups={groups} takes {takes} channels, "
            f"but the input has {sizes[1]} channels"
        )
    if bias is not None:
        _check_alike(x, bias, "bias")
        if bias[0] != (gives,):
            raise ValueError(f"expected a bias for {gives} channels; got one of size {tuple(bias[0])}")
    if len(size) != len(stride):
        raise ValueError(f"expected an output size with {len(stride)} axes; got {tuple(size)}")
    return (sizes[0], gives, *size)


def _define_map_op(name: str, transposed: bool) -> Op:
    def allocate(x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any) -> Tensor:
        *options, channels_last = args
        return empty_maps(
            x, map_sizes(transposed, kind(x), kind(weight), kind(bias), *options), channels_last
        )

    @lru_cache(maxsize=1024, typed=True)  # the checks take longer than a small layer does
    def prepare(x: Kind, weight: Kind, bias: Kind | None, *args: Any) -> tuple[Ints, Geometry | None]:
        sizes = map_sizes(transposed, x, weight, bias, *args)
        return sizes, geometry(*args[:3]) if all(x[0]) and all(sizes) else None

    def kernel(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        offsets: Ints,
        stride: Ints,
        groups: int,
        size: Ints,
        channels_last: bool,
    ) -> Tensor:
        sizes, taps = prepare(
            kind(x), kind(weight), kind(bias), tuple(offsets), tuple(stride), groups, tuple(size)
        )
        out = empty_maps(x, sizes, channels_last)
        if taps is not None:
            backend = backends.select(x)
            (backend.input_grad if transposed else backend.forward)(x, weight, bias, out, taps)
        elif bias is None:
            out.zero_()
        else:
            out.movedim(1, -1).copy_(bias)
        return out

    return Op(f"{name}({MAP_ARGUMENTS}) -> Tensor", allocate, kernel)


def _weight_sizes(x: Kind, grad: Kind, offsets: Ints, stride: Ints, groups: int) -> tuple[int, int, int]:
    """Checks the arguments of the weight gradient, and returns its sizes."""
    ins, outs = tuple(x[0]), tuple(grad[0])
    taps = _count_taps(ins, offsets, stride, groups)
    _check_alike(x, grad, "gradient")
    if len(outs) != len(ins) or outs[0] != ins[0] or ins[1] % groups or outs[1] % groups:
        raise ValueError(
            f"a gradient of size {outs} does not fit an input of size {ins} with groups={groups}"
        )
    return outs[1], ins[1] // groups, taps


_known_weight_sizes = lru_cache(maxsize=1024, typed=True)(_weight_sizes)


def _allocate_weight_grad(x: Tensor, grad: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    sizes = _weight_sizes(kind(x), kind(grad), *args)
    return x.new_empty(sizes), x.new_empty(sizes[0])


def _weight_grad(x: Tensor, grad: Tensor, offsets: Ints, stride: Ints, groups: int) -> tuple[Tensor, Tensor]:
    sizes = _known_weight_sizes(kind(x), kind(grad), tuple(offsets), tuple(stride), groups)
    weight_out, bias_out = x.new_empty(*sizes), x.new_empty(sizes[0])
    if x.numel() and grad.numel():
        backends.select(x).weight_grad(x, grad, weight_out, bias_out, geometry(offsets, stride, groups))
    else:
        weight_out.zero_()
        bias_out.copy_(sum_per_channel(grad))
    return weight_out, bias_out


CONV = _define_map_op("conv", transposed=False)
INPUT_GRAD = _define_map_op("conv_input_grad", transposed=True)
WEIGHT_GRAD = Op(
    f"conv_weight_grad(Tensor input, Tensor grad, {GEOMETRY}) -> (Tensor, Tensor)",
    _allocate_weight_grad,
    _weight_grad,
)
