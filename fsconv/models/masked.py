"""The same network as stock PyTorch runs it: dense kernels with a mask. It is the baseline in comparisons."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from fsconv.conv_params import ConvParams, conv_params
from fsconv.functional import STOCK_CONV
from fsconv.modules import ShapedLayer
from fsconv.shape import Shape
from fsconv.surgery.dense import dense_replacements
from fsconv.surgery.layers import clone
from fsconv.surgery.replacing import replace_layers
from fsconv.surgery.route import uninstall


class MaskedConv(nn.Module):
    """A dense convolution over the bounding box of a shape's taps, with zero padding and a masked weight.

    `fsconv.to_dense` keeps the whole frame, whose empty rows would make the baseline slower than it need be.
    Pickles name this class and its attributes.
    """

    weight: nn.Parameter  # (out, in / groups, *box)
    mask: Tensor | None  # as large as the weight, or None if the box has no holes

    def __init__(self, shape: Shape, params: ConvParams, groups: int) -> None:
        super().__init__()
        # The empty rows that the box leaves out of the frame come off the padding.
        cells = np.add(shape.offsets, shape.origin)
        empty = np.stack([cells.min(0), np.subtract(shape.kernel_size, 1) - cells.max(0)], axis=1)
        padding = np.array(params.padding) - empty * np.array(params.dilation)[:, None]
        before, after = padding.T
        if (before == after).all() and (before >= 0).all():
            self.pad = None
            conv_padding = before.tolist()
        else:
            self.pad = padding[::-1].ravel().tolist()
            conv_padding = [0] * shape.ndim
        self.options = params.stride, conv_padding, params.dilation, groups
        self.register_parameter("weight", None)
        self.register_parameter("bias", None)
        self.register_buffer("mask", None)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight if self.mask is None else self.weight * self.mask
        if self.pad is not None:
            input = F.pad(input, self.pad)
        convolve: Any = STOCK_CONV[weight.ndim - 2]
        bias: Any = self.bias
        if bias is not None and bias.ndim > 1:  # a wide layer has a bias for each position
            return convolve(input, weight, None, *self.options) + bias
        return convolve(input, weight, bias, *self.options)


def masked_twin(net: nn.Module) -> nn.Module:
    """Returns a copy of a layer or network that computes the same with torch's dense convolutions.

    The copy has the original's hooks, and its own weights.

    Raises:
        ValueError: A shaped layer is transposed, or pads with something other than zeros.
    """
    twin = clone(net)
    for module in twin.modules():
        uninstall(module)
    replacements = dense_replacements(twin, _masked_conv, _set_mask, relu_inplace=True)
    return replace_layers(twin, replacements)


def _masked_conv(layer: Any) -> tuple[MaskedConv, Callable[[Tensor], Tensor]]:
    shape = layer.shape
    if not isinstance(layer, ShapedLayer):  # a wide layer
        conv = MaskedConv(shape, conv_params(shape.ndim, shape, stride=1, padding=0, dilation=1), groups=1)
    elif layer.transposed or layer.padding_mode != "zeros":
        raise ValueError("only zero-padded, untransposed layers have a masked twin; use fsconv.to_dense")
    else:
        params = conv_params(shape.ndim, shape, layer.stride, layer.padding, layer.dilation)
        conv = MaskedConv(shape, params, layer.groups)
    conv.bias = layer.bias
    box = Shape(np.subtract(shape.offsets, np.min(shape.offsets, axis=0)))
    return conv.train(layer.training), box.to_dense


def _set_mask(conv: MaskedConv, mask: Tensor) -> None:
    conv.mask = mask.to(conv.weight.dtype)
