"""The ways in which models mask their convolutions."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.overrides import TorchFunctionMode

from fsconv import shapes

SHAPE = shapes.cross(5)


def mask_for(conv, shape=SHAPE):
    return torch.tensor(shape.mask, dtype=conv.weight.dtype).expand_as(conv.weight).clone()


class Buffered(nn.Conv2d):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.register_buffer("mask", mask_for(self))


class Wiping(Buffered):
    def forward(self, x):
        self.weight.data *= self.mask
        return super().forward(x)


class Multiplying(Buffered):
    def forward(self, x):
        return self._conv_forward(x, self.weight * self.mask, self.bias)


class Functional(Buffered):
    def forward(self, x):
        return F.conv2d(x, self.weight * self.mask, self.bias, self.stride, padding=self.padding)


class Gated(Buffered):
    def forward(self, x):
        return torch.tanh(F.conv2d(x, weight=self.weight * self.mask, bias=self.bias, padding=2))


class Mask(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.register_buffer("mask", mask)

    def forward(self, weight):
        return weight * self.mask


def pruned(*args, kind=nn.Conv2d, shape=SHAPE, **kwargs):
    conv = kind(*args, **kwargs)
    with torch.no_grad():
        return prune.custom_from_mask(conv, "weight", mask_for(conv, shape))


def parametrized(*args, **kwargs):
    conv = nn.Conv2d(*args, **kwargs)
    return parametrize.register_parametrization(conv, "weight", Mask(torch.tensor(SHAPE.mask)))


STYLES = [pruned, parametrized, Wiping, Multiplying, Functional, Gated]


class HostTraffic(TorchFunctionMode):
    """Lists the calls that would move values between a device and the host."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("cpu", "numpy", "item", "tolist", "__bool__", "__int__", "equal", "tensor"):
            self.calls.append(func.__name__)
        return func(*args, **(kwargs or {}))


def network(style):
    return nn.Sequential(style(3, 4, 5, padding=2), nn.ReLU(), style(4, 2, 5, padding=2))


def skips_holes(layer):
    """A dense layer spreads a NaN over its whole frame, since 0 * NaN is NaN."""
    x = torch.zeros(1, layer.in_channels, 21, 21)
    x[..., 10, 10] = torch.nan
    return layer(x)[0, 0].isnan().sum() < math.prod(layer.kernel_size)


def train(model, optimizer=None, steps=3):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    x = torch.randn(2, 3, 8, 7, generator=torch.Generator().manual_seed(1))
    for _ in range(steps):
        optimizer.zero_grad()
        (model(x) - 1).square().mean().backward()
        optimizer.step()
    return model(x)
