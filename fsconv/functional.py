"""Shaped convolutions as functions. On finite inputs,

    conv2d(x, w, shape, **kw) == F.conv2d(x, shape.to_dense(w), **kw)

Inputs are (N, C_in, *spatial) or (C_in, *spatial). Weights are (C_out, C_in / groups, taps), and
(C_in, C_out / groups, taps) when transposed. `channels_last` sets the output's layout; by default it follows
the input's as torch does, which in 1D means contiguous.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsconv import ops
from fsconv.ops.registry import forward_mode_active, transforms_active
from fsconv.shape import Shape, per_axis
from fsconv.window import IntOrInts, Padding, Window, window

STOCK_CONV = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
STOCK_TRANSPOSE = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}
STOCK_POOL = {1: F.max_pool1d, 2: F.max_pool2d, 3: F.max_pool3d}


def _conv(rank: int) -> Callable[..., Tensor]:
    def conv(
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
        """`F.convNd` over the taps of `shape` alone; `weight` is (C_out, C_in / groups, taps)."""
        taps = window(rank, shape, stride, padding, dilation)
        if _needs_stock_ops():
            return _dense_conv(input, shape.to_dense(weight), bias, taps, groups)
        x, weight, bias, channels_last = _operands(rank, input, weight, bias, channels_last)
        size = taps.output_size(x.shape[2:])
        out = ops.conv(x, weight, bias, taps.offsets, taps.stride, groups, size, channels_last)
        return out if input.ndim > rank + 1 else out.squeeze(0)

    conv.__name__ = conv.__qualname__ = f"conv{rank}d"
    return conv


def _conv_transpose(rank: int) -> Callable[..., Tensor]:
    def conv_transpose(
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
        """`F.conv_transposeNd` over the taps of `shape` alone; `weight` is (C_in, C_out / groups, taps)."""
        padding = per_axis(padding, rank, "padding", minimum=0)
        extra = per_axis(output_padding, rank, "output_padding", minimum=0)
        taps = window(rank, shape, stride, padding, dilation)
        if any(e >= max(s, d) for e, s, d in zip(extra, taps.stride, taps.dilation, strict=True)):
            raise ValueError(f"output_padding must be smaller than the stride or the dilation; got {extra}")
        if _needs_stock_ops():
            dense = shape.to_dense(weight)
            return STOCK_TRANSPOSE[rank](
                input, dense, bias, taps.stride, padding, extra, groups, taps.dilation
            )
        x, weight, bias, channels_last = _operands(rank, input, weight, bias, channels_last)
        size = [n + e for n, e in zip(taps.input_size(x.shape[2:]), extra, strict=True)]
        if any(n < 1 for n in size):
            raise ValueError(f"padding {padding} leaves no output: its size would be {tuple(size)}")
        out = ops.conv_input_grad(x, weight, bias, taps.offsets, taps.stride, groups, size, channels_last)
        return out if input.ndim > rank + 1 else out.squeeze(0)

    conv_transpose.__name__ = conv_transpose.__qualname__ = f"conv_transpose{rank}d"
    return conv_transpose


conv1d, conv2d, conv3d = _conv(1), _conv(2), _conv(3)
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_conv_transpose, (1, 2, 3))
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

    With `pool=1` it is convolution and ReLU.
    """
    rank = getattr(shape, "ndim", 0)
    taps = window(rank, shape, stride, padding, dilation)
    pool = per_axis(pool, rank, "pool", minimum=1)
    if transforms_active() or forward_mode_active() or _needs_stock_ops():
        out = CONV[rank](
            input, weight, shape, bias, stride, padding, dilation, groups, channels_last=channels_last
        ).relu()
        return STOCK_POOL[rank](out, pool) if max(pool) > 1 else out
    x, weight, bias, channels_last = _operands(rank, input, weight, bias, channels_last)
    size = taps.output_size(x.shape[2:])
    out, _ = ops.conv_relu_pool(x, weight, bias, taps.offsets, taps.stride, groups, size, channels_last, pool)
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


def _needs_stock_ops() -> bool:
    """ONNX and TorchScript run where our ops do not exist, so they get the standard dense convolution."""
    return torch.jit.is_tracing() or (torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export())


def _dense_conv(x: Tensor, dense: Tensor, bias: Tensor | None, taps: Window, groups: int) -> Tensor:
    padding = tuple(before for before, _ in taps.padding)
    if any(before != after for before, after in taps.padding):
        x, padding = F.pad(x, taps.pad_argument()), (0,) * len(padding)
    return STOCK_CONV[len(padding)](x, dense, bias, taps.stride, padding, taps.dilation, groups)
