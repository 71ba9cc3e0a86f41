"""The rules for torch's convolutions and ours."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsconv.stepping.call import Call, fixed
from fsconv.stepping.graph import Convolution, Node
from fsconv.stepping.layout import CannotStep, Layout

Sizes = Sequence[int]


def stock(
    call: Call,
    x: Node,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Node:
    if transposed:
        raise CannotStep("is a transposed convolution")
    weight, bias = fixed(weight, bias)
    offsets = np.array(list(np.ndindex(*weight.shape[2:]))) * dilation - padding
    return _convolution(call, x, weight.flatten(2), bias, offsets, stride, groups)


def shaped(
    call: Call, x: Node, weight: Tensor, bias: Any, offsets: Sizes, stride: Sizes, groups: int, *_: Any
) -> Node:
    weight, bias = fixed(weight, bias)
    return _convolution(call, x, weight, bias, np.reshape(offsets, (-1, len(stride))), stride, groups)


def fused(call: Call, *args: Any) -> Node | None:
    *conv_args, pool = args
    if max(pool) > 1:
        raise CannotStep("pools several positions into one")
    if call.output_index != 0:
        return None
    convolved = shaped(call, *conv_args)
    return call.pointwise(torch.relu, [convolved], convolved.layout)


def _convolution(
    call: Call, x: Node, weight: Tensor, bias: Tensor | None, offsets: np.ndarray, stride: Sizes, groups: int
) -> Node:
    """`weight` is (C_out, C_in / groups, taps), and `offsets` (taps, axes) with the padding folded in."""
    if max(stride) > 1:
        raise CannotStep(f"has the stride {tuple(stride)}")
    if x.layout != Layout.trailing(x.layout.sizes, len(x.layout.grid)) or len(stride) != len(x.layout.grid):
        raise CannotStep("convolves along other dimensions than the input's last ones, its positions")

    layout = x.layout.regridded(call.output.shape)

    # However a mask was applied, its holes are zeros by now.
    live = weight.flatten(0, 1).ne(0).any(0).cpu().numpy()
    live &= ((offsets < x.layout.grid) & (-offsets < layout.grid)).all(1)  # the others see only padding
    if not live.any():
        live[np.lexsort(offsets.T[::-1])[0]] = True  # the earliest tap stands in, and adds nothing
    offsets = offsets[live]
    weight = weight[:, :, np.flatnonzero(live).tolist()]

    product = _Product(weight, bias, groups, layout.row_size)
    if layout.grid == x.layout.grid and not offsets.any():
        return call.pointwise(product, [x], layout)
    dtype = call.output.dtype
    return Convolution(
        layer=call.layer, layout=layout, dtype=dtype, sources=[x], offsets=offsets, function=product
    )


class _Product:
    """Maps the rows under the taps, (positions * taps, N, C_in, ...), to (positions, N, C_out, ...)."""

    def __init__(self, weight: Tensor, bias: Tensor | None, groups: int, row_size: Sizes) -> None:
        _, group_channels, taps = weight.shape
        self.bias = bias
        self.groups = groups
        self.row_size = row_size
        self.window_size = (taps, row_size[0], groups * group_channels)
        if groups == 1:
            self.weight = weight.transpose(1, 2).flatten(1).contiguous()
        else:
            self.weight = weight.unflatten(0, (groups, -1)).contiguous()

    def __call__(self, rows: Tensor) -> Tensor:
        taps, batch, channels = self.window_size
        if self.groups > 1:
            windows = rows.reshape(-1, taps, batch, self.groups, channels // self.groups)
            out = torch.einsum("ptngi,goit->pngo", windows, self.weight).flatten(2)
            if self.bias is not None:
                out = out + self.bias
        else:
            if taps > 1 and batch > 1:
                rows = rows.view(-1, taps, batch, channels).transpose(1, 2)
            out = F.linear(rows.reshape(-1, taps * channels), self.weight, self.bias)
        return out.reshape(-1, *self.row_size)
