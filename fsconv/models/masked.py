"""The same network as stock PyTorch runs it: dense kernels with a mask. The peer in comparisons."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsconv.conv_params import conv_params
from fsconv.functional import STOCK_CONV
from fsconv.models.dense import LargeLinear
from fsconv.modules import ShapedLayer
from fsconv.shape import Shape


class MaskedConv(nn.Module):
    """A zero-padded shaped layer as a dense convolution over its taps' bounding box.

    `fsconv.to_dense` keeps the whole frame, whose empty rows would make the peer slower than it need be.
    """

    mask: Tensor | None

    def __init__(self, layer: ShapedLayer, weight: Tensor, mask: Tensor) -> None:
        super().__init__()
        if layer.transposed or layer.padding_mode != "zeros":
            raise ValueError("only zero-padded, untransposed layers have a masked twin; use fsconv.to_dense")
        taps = conv_params(layer.rank, layer.shape, layer.stride, layer.padding, layer.dilation)
        offsets = torch.tensor(layer.shape.offsets) + torch.tensor(layer.shape.origin)
        first, last = offsets.amin(0), offsets.amax(0)
        box = Shape(offsets - first)
        holes = zip(first.tolist(), (torch.tensor(layer.kernel_size) - 1 - last).tolist(), strict=True)
        pads = [
            (before - front * d, after - back * d)
            for (before, after), (front, back), d in zip(taps.padding, holes, taps.dilation, strict=True)
        ]
        even = all(0 <= before == after for before, after in pads)
        self.pad = None if even else taps._replace(padding=tuple(pads)).pad_argument()
        self.options = taps.stride, [before * even for before, _ in pads], taps.dilation, layer.groups
        self.weight = nn.Parameter(box.to_dense(weight))
        self.bias = copy.deepcopy(layer.bias)
        full = box.is_box and (mask.is_meta or mask.all())
        self.register_buffer("mask", None if full else box.to_dense(mask.to(weight.dtype)))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight if self.mask is None else self.weight * self.mask
        x = x if self.pad is None else F.pad(x, self.pad)
        return STOCK_CONV[weight.ndim - 2](x, weight, self.bias, *self.options)


def masked_twin(net: nn.Module) -> nn.Module:
    """A copy of a layer or network in which stock modules take the place of every shaped one."""
    from fsconv.surgery.layers import live_weight, unfused  # which loads scipy, and the networks need none

    twins: dict[int, nn.Module] = {}
    for name, layer in net.named_modules():
        if isinstance(layer, ShapedLayer):
            twins[id(layer)] = unfused(layer, MaskedConv(layer, *live_weight(name, layer)), inplace=True)
        elif isinstance(layer, LargeLinear):
            stock = twins[id(layer)] = nn.Linear(layer.in_features, layer.out_features, device="meta")
            stock.weight, stock.bias = copy.deepcopy((layer.weight, layer.bias))
    return copy.deepcopy(net, twins)
