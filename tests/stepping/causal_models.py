"""Causal models in the ways that people write them, and a walk through one that hides its future."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fsconv
from fsconv import shapes


class Masked(nn.Conv2d):
    def __init__(self, narrow, wide, size=3, centre=True, **options):
        super().__init__(narrow, wide, size, padding="same", **options)
        mask = torch.tensor(shapes.causal(size, centre=centre).mask)
        self.register_buffer("mask", mask.float().expand_as(self.weight).clone())

    def forward(self, x):
        self.weight.data *= self.mask
        return super().forward(x)


class Function(nn.Module):
    """`function(x, *parts)` as a model."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def pixelcnn():
    norm = nn.BatchNorm2d(6)
    for tensor in norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data:
        tensor.uniform_(0.5, 2)
    layers = Masked(2, 6, 5, centre=False), norm, nn.ReLU(True), Masked(6, 6), nn.ReLU(), nn.Conv2d(6, 3, 1)
    return nn.Sequential(*layers).eval()


def gate(x):
    value, opening = x.chunk(2, dim=1)
    return value.tanh() * opening.sigmoid()


class GatedPixelCNN(nn.Module):
    """The vertical stack reads its whole row, ahead too, and is shifted down for the horizontal one."""

    def __init__(self):
        super().__init__()
        self.vertical = nn.ModuleList(nn.Conv2d(2, 4, (2, 3), padding=1) for _ in range(2))
        self.horizontal = nn.ModuleList(nn.Conv2d(2, 4, (1, 2)) for _ in range(2))

    def forward(self, x):
        above, left = x, F.pad(x, (1, -1))
        for vertical, horizontal in zip(self.vertical, self.horizontal, strict=True):
            features = vertical(above)[:, :, :-1]
            above = gate(features)
            left = left + gate(horizontal(F.pad(left, (1, 0))) + F.pad(features, (0, 0, 1, 0))[:, :, :-1])
        return left


class WaveNet(nn.Module):
    def __init__(self, dilations=(1, 2, 4, 8)):
        super().__init__()
        self.embedding = nn.Embedding(7, 4)
        self.convs = nn.ModuleList(nn.Conv1d(4, 8, 2, dilation=each, padding=each) for each in dilations)
        self.head = nn.Linear(4, 7)

    def forward(self, tokens, speaker=0):
        x = self.embedding(F.pad(tokens, (1, -1))).transpose(1, 2)
        skips = torch.zeros_like(x)
        for conv in self.convs:
            gated = gate(conv(x)[..., : x.shape[-1]] + speaker)
            skips += gated
            x = x + gated
        return self.head(skips.transpose(1, 2)).transpose(1, 2)


def raster(x):
    return itertools.product(*map(range, x.shape[-max(1, x.ndim - 2) :]))


def assert_steps_like_the_whole_pass(model, x, *conditions, reads_own_position=False, **tolerances):
    """The stepper never sees a value before its turn: the rest of its input is NaN, or no valid token."""
    step = fsconv.Stepper(model, (torch.zeros_like(x), *conditions))
    expected = model(x, *conditions).detach()
    so_far = torch.full_like(x, torch.nan if x.is_floating_point() else -1)
    stepped = torch.empty_like(expected)
    for position in raster(x):
        here = (..., *position)
        if reads_own_position:
            so_far[here] = x[here]
        stepped[here] = step(so_far, position)
        so_far[here] = x[here]
    assert_close(stepped, expected, **tolerances)
