"""The layers of workloads.json, and the stock ways to run them."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import fsconv
from fsconv.conv_params import conv_params
from fsconv.functional import STOCK_CONV, STOCK_TRANSPOSE

LAYOUTS = ("contiguous", "channels-last")


@dataclass(frozen=True)
class Workload:
    """A layer padded by half its frame, so that stride 1 keeps the size."""

    name: str
    shape: fsconv.Shape
    in_channels: int
    out_channels: int
    size: tuple
    stride: int = 1
    groups: int = 1
    transposed: bool = False

    @property
    def padding(self):
        return tuple(k // 2 for k in self.shape.kernel_size)

    def module(self, layout):
        kind = getattr(fsconv, f"Conv{'Transpose' * self.transposed}{len(self.size)}d")
        layer = kind(
            self.in_channels, self.out_channels, self.shape, self.stride, self.padding, groups=self.groups
        )
        layer.channels_last = layout == "channels-last"
        return layer

    def flops(self, batch):
        """Of one pass: on all the live taps, and on those alone that land inside the maps."""
        taps = conv_params(len(self.size), self.shape, self.stride, self.padding, 1)
        sizes = (
            (taps.input_size(self.size), self.size)
            if self.transposed
            else (self.size, taps.output_size(self.size))
        )
        inside = np.ones(len(self.shape))
        for offsets, n_in, n_out in zip(
            np.reshape(taps.offsets, (len(self.shape), -1)).T, *sizes, strict=True
        ):
            reads = offsets[:, None] + np.arange(n_out) * self.stride
            inside *= ((reads >= 0) & (reads < n_in)).sum(1)
        per_pixel_and_tap = 2 * batch * self.in_channels * self.out_channels // self.groups
        return per_pixel_and_tap * len(self.shape) * math.prod(sizes[1]), per_pixel_and_tap * inside.sum()


def _load():
    families = {}
    for family, entries in json.loads(Path(__file__).with_name("workloads.json").read_text()).items():
        families[family] = []
        for number, entry in enumerate(entries, 1):
            size = tuple(entry.pop("size"))
            picture, offsets = entry.pop("shape", None), entry.pop("offsets", None)
            shape = fsconv.Shape.parse("\n".join(picture), len(size)) if picture else fsconv.Shape(offsets)
            families[family].append(
                Workload(entry.pop("name", f"{family} {number}"), shape, size=size, **entry)
            )
    return families


WORKLOADS = _load()


def laid_out(maps, layout):
    return maps.movedim(1, -1).contiguous().movedim(-1, 1) if layout == "channels-last" else maps.contiguous()


class Dense(nn.Module):
    """A masked dense kernel with the largest dilation that fits the taps, or its transpose."""

    def __init__(self, layer, dilate):
        super().__init__()
        cells = np.add(layer.shape.offsets, layer.shape.origin)
        frame = np.array(layer.kernel_size)
        step = np.maximum(1, np.gcd.reduce([*cells, frame - 1])) if dilate else np.ones_like(frame)
        shape = fsconv.Shape(cells // step, (frame - 1) // step + 1, origin=0)
        self.weight = nn.Parameter(shape.to_dense(layer.weight.detach()))
        self.bias = nn.Parameter(layer.bias.detach().clone())
        self.register_buffer("mask", shape.to_dense(torch.ones_like(layer.weight)))
        self.conv = (STOCK_TRANSPOSE if layer.transposed else STOCK_CONV)[layer.rank]
        self.options = {
            "stride": layer.stride,
            "padding": layer.padding,
            "dilation": step.tolist(),
            "groups": layer.groups,
        }

    def forward(self, x):
        return self.conv(x, self.weight * self.mask, self.bias, **self.options)


class Shifted(nn.Module):
    """A sum of one matrix product per tap."""

    def __init__(self, layer):
        super().__init__()
        self.taps = conv_params(layer.rank, layer.shape, layer.stride, layer.padding, 1)
        self.cells = np.add(layer.shape.offsets, layer.shape.origin).tolist()
        self.groups, self.channels_last = layer.groups, layer.channels_last
        self.weight = nn.Parameter(layer.weight.detach().permute(2, 0, 1).contiguous())
        self.bias = nn.Parameter(layer.bias.detach().clone())

    def forward(self, x):
        size = self.taps.output_size(x.shape[2:])
        per_channel = (-1, *[1] * len(size))
        x, total = F.pad(x, self.taps.pad_argument()), None
        for cell, weight in zip(self.cells, self.weight.unbind(), strict=True):
            axes = zip(cell, size, self.taps.stride, strict=True)
            view = x[(..., *(slice(c, c + (n - 1) * s + 1, s) for c, n, s in axes))]
            if weight.shape == (self.groups, 1):
                term = view * weight.view(per_channel)
            elif self.channels_last and self.groups == 1:
                term = (view.movedim(1, -1) @ weight.T).movedim(-1, 1)
            else:
                grouped = view.flatten(2).unflatten(1, (self.groups, -1))
                term = (weight.unflatten(0, (self.groups, -1)) @ grouped).flatten(1, 2).unflatten(2, size)
            total = term + self.bias.view(per_channel).to(term.dtype) if total is None else total.add_(term)
        return total


def contenders(workload, layout):
    """Our layer, and its peers by name."""
    layer = workload.module(layout)
    peers = {"masked": Dense(layer, dilate=False) if layer.transposed else fsconv.models.masked_twin(layer)}
    if max((dilated := Dense(layer, dilate=True)).options["dilation"]) > 1:
        peers["dilated"] = dilated
    if layout == "channels-last" and layer.rank > 1:
        for peer in peers.values():
            peer.to(memory_format=torch.channels_last if layer.rank == 2 else torch.channels_last_3d)
    if not layer.transposed:
        peers["shifted"] = Shifted(layer)
    return layer, peers
