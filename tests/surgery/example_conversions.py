"""What the tests of `convert` with an example share."""

import copy

import torch
import torch.nn.functional as F
from masked_layers import SHAPE, train
from torch import nn
from torch.testing import assert_close

from fsconv import convert
from fsconv.backends import explain

X = torch.randn(2, 3, 8, 7, generator=torch.Generator().manual_seed(0))
MASK = torch.tensor(SHAPE.mask).float()


def timer(inference="fsconv", training="fsconv"):
    """A stand-in for the timer, by which these ways take one second and the others two."""

    def measure(ways, device):
        for function in ways.values():
            function()
        winner = training if torch.is_grad_enabled() else inference
        return {name: 1.0 if name == winner else 2.0 for name in ways}

    return measure


def passes(model):
    return [one.name for one in explain(model, X).passes]


class Builder(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 3, 5, 5) / 9)
        self.gain = nn.Parameter(torch.zeros(4, 1, 1, 1))
        self.register_buffer("mask", MASK.clone())

    def forward(self, x):
        return F.conv2d(x, self.build(), padding=2)

    def build(self):
        return self.gain.exp() * self.weight * self.mask


def twins(make):
    stock = make()
    return convert(copy.deepcopy(stock), example_input=X), stock


def assert_learn_alike(model, stock):
    assert_close(train(model), train(stock))
    assert_close(model.state_dict(), stock.state_dict())
    assert_close(*([parameter.grad for parameter in net.parameters()] for net in (model, stock)))


def starts_with_zeros():
    layer = nn.Conv2d(3, 4, 5, padding=2)
    layer.weight.data *= MASK
    return layer
