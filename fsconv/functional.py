"""Shaped convolutions as functions. On finite inputs,

conv2d(x, w, shape, **kw) == F.conv2d(x, shape.to_dense(w), **kw)
"""

from operator import index
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsconv import ops
from fsconv.conv_params import ConvParams, IntOrInts, Padding, conv_params
from fsconv.shape import Shape, per_axis
from fsconv.torch_internals import is_transformed, needs_stock_ops

STOCK_CONV = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
STOCK_TRANSPOSE = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}
STOCK_POOL = {1: F.max_pool1d, 2: F.max_pool2d, 3: F.max_pool3d}


def conv1d(
    input: Tensor,
    weight: Tensor,
    shape: Shape,
    bias: Tensor | None = None,
    stride: IntOrInts = 1,
    padding: Padding = 0,
    dilation: IntOrInts = 1,
    groups: int = 1,
    *,
    channels_last: bool | None = None,
) -> Tensor:
    """`F.conv1d` over the taps of `shape` alone.

    Args:
        input: (N, C_in, L), or the same without N.
        weight: (C_out, C_in / groups, taps). `shape.from_dense` packs a dense weight into this form.
        shape: The 1D offsets of the taps.
        bias: (C_out,).
        stride, dilation, groups: As in torch.
        padding: Zeros on each side, "valid" for none, or "same" for an output of the input's size.
        channels_last: Whether the output has its channels innermost. By default it is contiguous.

    Returns:
        (N, C_out, L_out), as large as the dense convolution over the shape's frame gives.
    """
    return _conv(1, input, weight, shape, bias, stride, padding, dilation, groups, channels_last)


def conv2d(
    input: Tensor,
    weight: Tensor,
    shape: Shape,
    bias: Tensor | None = None,
    stride: IntOrInts = 1,
    padding: Padding = 0,
    dilation: IntOrInts = 1,
    groups: int = 1,
    *,
    channels_last: bool | None = None,
) -> Tensor:
    """`F.conv2d` over the taps of `shape` alone.

    Args:
        input: (N, C_in, H, W), or the same without N.
        weight: (C_out, C_in / groups, taps). `shape.from_dense` packs a dense weight into this form.
        shape: The 2D offsets of the taps.
        bias: (C_out,).
        stride, dilation, groups: As in torch.
        padding: Zeros on each side, "valid" for none, or "same" for an output of the input's size.
        channels_last: Whether the output has its channels innermost. By default it follows the input.

    Returns:
        (N, C_out, H_out, W_out), as large as the dense convolution over the shape's frame gives.
    """
    return _conv(2, input, weight, shape, bias, stride, padding, dilation, groups, channels_last)


def conv3d(
    input: Tensor,
    weight: Tensor,
    shape: Shape,
    bias: Tensor | None = None,
    stride: IntOrInts = 1,
    padding: Padding = 0,
    dilation: IntOrInts = 1,
    groups: int = 1,
    *,
    channels_last: bool | None = None,
) -> Tensor:
    """`F.conv3d` over the taps of `shape` alone.

    Args:
        input: (N, C_in, D, H, W), or the same without N.
        weight: (C_out, C_in / groups, taps). `shape.from_dense` packs a dense weight into this form.
        shape: The 3D offsets of the taps.
        bias: (C_out,).
        stride, dilation, groups: As in torch.
        padding: Zeros on each side, "valid" for none, or "same" for an output of the input's size.
        channels_last: Whether the output has its channels innermost. By default it follows the input.

    Returns:
        (N, C_out, D_out, H_out, W_out), as large as the dense convolution over the shape's frame gives.
    """
    return _conv(3, input, weight, shape, bias, stride, padding, dilation, groups, channels_last)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    shape: Shape,
    bias: Tensor | None = None,
    stride: IntOrInts = 1,
    padding: IntOrInts = 0,
    output_padding: IntOrInts = 0,
    groups: int = 1,
    dilation: IntOrInts = 1,
    *,
    channels_last: bool | None = None,
) -> Tensor:
    """`F.conv_transpose1d` over the taps of `shape` alone.

    Args:
        input: (N, C_in, L), or the same without N.
        weight: (C_in, C_out / groups, taps).
        shape: The 1D offsets of the taps.
        bias: (C_out,).
        stride, padding, output_padding, groups, dilation: As in torch.
        channels_last: Whether the output has its channels innermost. By default it is contiguous.

    Returns:
        (N, C_out, L_out).
    """
    return _conv_transpose(
        1, input, weight, shape, bias, stride, padding, output_padding, groups, dilation, channels_last
    )


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    shape: Shape,
    bias: Tensor | None = None,
    stride: IntOrInts = 1,
    padding: IntOrInts = 0,
    output_padding: IntOrInts = 0,
    groups: int = 1,
    dilation: IntOrInts = 1,
    *,
    channels_last: bool | None = None,
) -> Tensor:
    """`F.conv_transpose2d` over the taps of `shape` alone.

    Args:
        input: (N, C_in, H, W), or the same without N.
        weight: (C_in, C_out / groups, taps).
        shape: The 2D offsets of the taps.
        bias: (C_out,).
        stride, padding, output_padding, groups, dilation: As in torch.
        channels_last: Whether the output has its channels innermost. By default it follows the input.

    Returns:
        (N, C_out, H_out, W_out).
    """
    return _conv_transpose(
        2, input, weight, shape, bias, stride, padding, output_padding, groups, dilation, channels_last
    )


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    shape: Shape,
    bias: Tensor | None = None,
    stride: IntOrInts = 1,
    padding: IntOrInts = 0,
    output_padding: IntOrInts = 0,
    groups: int = 1,
    dilation: IntOrInts = 1,
    *,
    channels_last: bool | None = None,
) -> Tensor:
    """`F.conv_transpose3d` over the taps of `shape` alone.

    Args:
        input: (N, C_in, D, H, W), or the same without N.
        weight: (C_in, C_out / groups, taps).
        shape: The 3D offsets of the taps.
        bias: (C_out,).
        stride, padding, output_padding, groups, dilation: As in torch.
        channels_last: Whether the output has its channels innermost. By default it follows the input.

    Returns:
        (N, C_out, D_out, H_out, W_out).
    """
    return _conv_transpose(
        3, input, weight, shape, bias, stride, padding, output_padding, groups, dilation, channels_last
    )


CONV = {1: conv1d, 2: conv2d, 3: conv3d}
CONV_TRANSPOSE = {1: conv_transpose1d, 2: conv_transpose2d, 3: conv_transpose3d}


def conv_relu_pool(
    input: Tensor,
    weight: Tensor,
    shape: Shape,
    bias: Tensor | None = None,
    stride: IntOrInts = 1,
    padding: Padding = 0,
    dilation: IntOrInts = 1,
    groups: int = 1,
    pool: IntOrInts = 2,
    *,
    channels_last: bool | None = None,
) -> Tensor:
    """`max_poolNd(relu(convNd(...)), pool)` in as many axes as `shape` has, without the full-size maps.

    Args:
        input: (N, C_in, *size), or the same without N.
        weight: (C_out, C_in / groups, taps).
        shape, bias, stride, padding, dilation, groups, channels_last: As in `conv2d`.
        pool: The size and the stride of the pool window, of at most 255 cells. 1 gives convolution and ReLU.

    Returns:
        (N, C_out, *pooled size). Positions past the last whole window are dropped.
    """
    history = ops.history_of(
        input, weight, bias, "conv_relu_pool", shape, stride, padding, dilation, groups, pool, channels_last
    )
    if history and (repeated := history.repeat(input, weight, bias)):
        return repeated[0]
    rank = getattr(shape, "ndim", 0)
    params = conv_params(rank, shape, stride, padding, dilation)
    pool = per_axis(pool, rank, "pool", minimum=1)
    if is_transformed(input, weight, bias) or needs_stock_ops():
        out = _conv(rank, input, weight, shape, bias, stride, padding, dilation, groups, channels_last).relu()
        return STOCK_POOL[rank](out, pool) if max(pool) > 1 else out
    x, weight, bias, channels_last = _operands(rank, input, weight, bias, channels_last)
    size = params.output_size(x.shape[2:])
    args = ops.ConvArgs(params.offsets, params.stride, index(groups), size, channels_last, pool)
    out, _ = ops.conv_relu_pool(x, weight, bias, args)
    if history and x is input:
        history.add(ops.CONV_RELU_POOL, x, weight, bias, args)
    return out if input.ndim > rank + 1 else out.squeeze(0)


def _conv(
    rank: int,
    input: Tensor,
    weight: Tensor,
    shape: Shape,
    bias: Tensor | None,
    stride: IntOrInts,
    padding: Padding,
    dilation: IntOrInts,
    groups: int,
    channels_last: bool | None,
) -> Tensor:
    history = ops.history_of(
        input, weight, bias, "conv", rank, shape, stride, padding, dilation, groups, channels_last
    )
    if history and (repeated := history.repeat(input, weight, bias)) is not None:
        return repeated
    params = conv_params(rank, shape, stride, padding, dilation)
    if needs_stock_ops(input, weight, bias):
        return _stock_conv(input, shape.to_dense(weight), bias, params, groups)
    x, weight, bias, channels_last = _operands(rank, input, weight, bias, channels_last)
    size = params.output_size(x.shape[2:])
    args = ops.ConvArgs(params.offsets, params.stride, index(groups), size, channels_last)
    out = ops.conv(x, weight, bias, args)
    if history and x is input:
        history.add(ops.CONV, x, weight, bias, args)
    return out if input.ndim > rank + 1 else out.squeeze(0)


def _conv_transpose(
    rank: int,
    input: Tensor,
    weight: Tensor,
    shape: Shape,
    bias: Tensor | None,
    stride: IntOrInts,
    padding: IntOrInts,
    output_padding: IntOrInts,
    groups: int,
    dilation: IntOrInts,
    channels_last: bool | None,
) -> Tensor:
    settings = (rank, shape, stride, padding, output_padding, groups, dilation, channels_last)
    history = ops.history_of(input, weight, bias, "conv_transpose", *settings)
    if history and (repeated := history.repeat(input, weight, bias)) is not None:
        return repeated
    padding = per_axis(padding, rank, "padding", minimum=0)
    params = conv_params(rank, shape, stride, padding, dilation)
    extra = per_axis(output_padding, rank, "output_padding", minimum=0)
    if any(e >= max(s, d) for e, s, d in zip(extra, params.stride, params.dilation, strict=True)):
        raise ValueError(f"output_padding must be smaller than the stride or the dilation; got {extra}")
    if needs_stock_ops(input, weight, bias):
        dense = shape.to_dense(weight)
        return STOCK_TRANSPOSE[rank](
            input, dense, bias, params.stride, padding, extra, groups, params.dilation
        )
    x, weight, bias, channels_last = _operands(rank, input, weight, bias, channels_last)
    size = tuple(n + e for n, e in zip(params.input_size(x.shape[2:]), extra, strict=True))
    if any(n < 1 for n in size):
        raise ValueError(f"padding {padding} leaves no output: its size would be {size}")
    args = ops.ConvArgs(params.offsets, params.stride, index(groups), size, channels_last)
    out = ops.conv_input_grad(x, weight, bias, args)
    if history and x is input:
        history.add(ops.INPUT_GRAD, x, weight, bias, args)
    return out if input.ndim > rank + 1 else out.squeeze(0)


def is_channels_last(x: Tensor) -> bool:
    """Torch's own reading of a 4D or 5D tensor's strides, which also covers slices and unit axes."""
    if x.ndim < 4:
        return False
    strides = x.stride()
    if strides[1] == 0 or strides[1] > strides[-1]:
        return False
    sizes, least = x.shape, 0
    for axis in (1, *range(x.ndim - 1, 1, -1), 0):
        if sizes[axis] == 0 or strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * sizes[axis]
    return True


def _operands(
    rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, channels_last: bool | None
) -> tuple[Tensor, Tensor, Tensor | None, bool]:
    """The batched input, the weight and the bias, cast as autocast asks, and the output's layout."""
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor) and isinstance(bias, (Tensor, type(None)))):
        kinds = ", ".join(type(operand).__name__ for operand in (x, weight, bias))
        raise TypeError(f"the input, weight and bias must be tensors; got {kinds}")
    if x.ndim == rank + 1:
        x = x.unsqueeze(0)
    elif x.ndim != rank + 2:
        raise ValueError(
            f"a {rank}D convolution takes a {rank + 2}D (batched) or {rank + 1}D (unbatched) input; "
            f"got a {x.ndim}D input of size {tuple(x.shape)}"
        )
    # By hand, since torch.library.register_autocast fixes one dtype.
    device = "cpu" if x.is_cpu else x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        x, weight, bias = _autocast(x, dtype), _autocast(weight, dtype), _autocast(bias, dtype)
    return x, weight, bias, is_channels_last(x) if channels_last is None else channels_last


def _autocast(tensor: Any, dtype: torch.dtype) -> Any:
    eligible = tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if eligible else tensor


def _stock_conv(x: Tensor, dense: Tensor, bias: Tensor | None, params: ConvParams, groups: int) -> Tensor:
    padding = tuple(before for before, _ in params.padding)
    if any(before != after for before, after in params.padding):
        x = F.pad(x, params.pad_argument())
        padding = (0,) * len(padding)
    return STOCK_CONV[len(padding)](x, dense, bias, params.stride, padding, params.dilation, groups)
