"""The wide layer and the network around it."""

from __future__ import annotations

import math
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsconv.models.wide.fft import fft_conv_relu_pool
from fsconv.models.wide.pretrain import Kernels
from fsconv.modules import as_shape
from fsconv.shape import Shape, per_axis
from fsconv.state import ShapeMixin

# SGD's step on a dense layer grows with its number of inputs, and at the paper's 204,800 it diverges.
# Features are scaled down so that the head sees the energy of at most this many.
_HEAD_INPUTS = 2048
_SECOND_KERNEL, _SECOND_POOL = 4, 2
# Up to this many cells in a kernel a direct convolution beats the FFT, while its response stays this small.
_DIRECT_FRAME, _DIRECT_RESPONSE = 128, 1 << 23


class WideConv2d(ShapeMixin):
    """A valid convolution, an untied bias, ReLU and a max-pool: (N, C, H, W) to (N, K, *output_size).

    Args:
        in_channels: C.
        out_channels: K, the number of kernels.
        kernel_size: A 2D `Shape`, or an int or tuple for the full box.
        input_size: (H, W). The bias has a value for each position, which fixes the input's size.
        pool: The side of the max-pool.

    Attributes:
        weight: (K, C, taps).
        bias: (K, H - frame height + 1, W - frame width + 1).
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int] | Shape,
        input_size: int | tuple[int, int],
        pool: int,
    ) -> None:
        if min(in_channels, out_channels, pool) < 1:
            raise ValueError("the numbers of channels and kernels, and the pool, must be at least 1")
        super().__init__()
        self.shape = as_shape(kernel_size, 2)
        if self.shape.ndim != 2:
            raise ValueError(f"a wide layer needs a 2D shape; got a {self.shape.ndim}D shape")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.pool = pool
        self.input_size = per_axis(input_size, 2, "input_size", minimum=1)
        response = [side - frame + 1 for side, frame in zip(self.input_size, self.kernel_size, strict=True)]
        if min(response) < pool:
            raise ValueError(
                f"an input of {self.input_size} is too small for kernels of {self.kernel_size} "
                f"and a pool of {pool}"
            )
        self.output_size = tuple(side // pool for side in response)
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, len(self.shape)))
        self.bias = nn.Parameter(torch.empty(out_channels, *response))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_normal_(self.weight, nonlinearity="relu")
        nn.init.zeros_(self.bias)

    @torch.no_grad()
    def load_kernels(self, kernels: Kernels) -> None:
        """Start from pre-trained kernels, with each one's bias at every position."""
        if kernels.shape != self.shape or kernels.weight.shape != self.weight.shape:
            raise ValueError(
                f"the layer takes {tuple(self.weight.shape)} weights (kernels, channels, taps) on "
                f"{self.shape!r}, not {tuple(kernels.weight.shape)} on {kernels.shape!r}"
            )
        self.weight.copy_(kernels.weight)
        self.bias.copy_(kernels.bias[:, None, None])

    def kernels(self) -> Kernels:
        """A copy of the layer's kernels, with each bias averaged over the positions."""
        return Kernels(self.weight.detach().clone(), self.bias.detach().mean((1, 2)), self.shape)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.shape.to_dense(self.weight)
        is_small = (
            math.prod(self.kernel_size) <= _DIRECT_FRAME
            and len(input) * self.bias.numel() <= _DIRECT_RESPONSE
        )
        # An input of the wrong size goes to the FFT function too, which says what is wrong with it.
        if not is_small or input.shape[1:] != (self.in_channels, *self.input_size):
            return fft_conv_relu_pool(input, weight, self.bias, self.pool)
        input = input.contiguous(memory_format=torch.channels_last)
        bias = self.bias[None].contiguous(memory_format=torch.channels_last)
        response = F.conv2d(input, weight).add_(bias)
        return F.max_pool2d(response, self.pool).relu().contiguous()

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"taps={len(self.shape)}, input_size={self.input_size}, pool={self.pool}"
        )


class _Features(nn.Module):
    """Flatten (N, K, h, w) and scale it for the head."""

    def forward(self, maps: Tensor) -> Tensor:
        features = maps.flatten(1)
        return features * math.sqrt(min(1.0, _HEAD_INPUTS / features.shape[1]))


class WideNet(nn.Sequential):
    """What `wide_net` returns; `conv` is its wide layer."""

    conv: WideConv2d


def wide_net(
    kernels: int | Kernels = 512,
    kernel_size: int | tuple[int, int] | Shape | None = None,
    input_size: int | tuple[int, int] = 192,
    pool: int = 8,
    classes: int = 2,
    *,
    channels: int = 3,
    hidden: int = 1024,
    second_conv: int = 0,
    dropout: float = 0.0,
    frozen: bool = False,
) -> WideNet:
    """A wide single-layer network, from images (N, channels, *input_size) to logits (N, classes).

    Args:
        kernels: A number of random kernels, or pre-trained ones.
        kernel_size: A box or any 2D `Shape`; by default that of the pre-trained kernels, or else 32.
        input_size: The height and width of an image.
        pool: The side of the max-pool.
        classes: The number of logits.
        channels: The channels of an image.
        hidden: The units of the dense layer.
        second_conv: The number of 4x4 kernels in a second convolution with a 2x2 pool (the paper: 256), or 0.
        dropout: The rate of the dropout on the hidden units.
        frozen: Trains everything but the wide kernels; `net.requires_grad_()` releases them for fine-tuning.
    """
    pretrained = kernels if isinstance(kernels, Kernels) else None
    width = len(kernels) if isinstance(kernels, Kernels) else kernels
    if kernel_size is None:
        kernel_size = pretrained.shape if pretrained else 32
    conv = WideConv2d(channels, width, kernel_size, input_size, pool)
    if pretrained:
        conv.load_kernels(pretrained)
    conv.weight.requires_grad_(not frozen)

    layers: OrderedDict[str, nn.Module] = OrderedDict(conv=conv)
    size = conv.output_size
    if second_conv:
        if min(size) < _SECOND_KERNEL + _SECOND_POOL - 1:
            raise ValueError(f"a pool of {pool} leaves maps of {size}: the second convolution needs 5x5")
        layers["second"] = nn.Sequential(
            _before_relu(nn.Conv2d(width, second_conv, _SECOND_KERNEL)), nn.MaxPool2d(_SECOND_POOL), nn.ReLU()
        )
        width, size = second_conv, tuple((side - _SECOND_KERNEL + 1) // _SECOND_POOL for side in size)
    layers["features"] = _Features()
    layers["head"] = nn.Sequential(
        _before_relu(nn.Linear(width * math.prod(size), hidden)),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(hidden, classes),
    )
    return WideNet(layers)


def _before_relu(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return layer
