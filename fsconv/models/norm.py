"""Batch normalisation for the gene and birdsong networks."""

from __future__ import annotations

from collections import OrderedDict

import torch.nn.functional as F
from torch import Tensor, nn

from fsconv.models.shaped import ShapedNet
from fsconv.modules import ShapedLayer


class ChannelsLastNorm1d(nn.BatchNorm1d):
    """`nn.BatchNorm1d` for (N, C, L) that keeps the channels innermost, and accepts a single position."""

    def forward(self, input: Tensor) -> Tensor:
        rows = input.transpose(1, 2).flatten(0, 1)
        if len(rows) > 1:
            rows = super().forward(rows)
        else:
            rows = F.batch_norm(
                rows, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        return rows.unflatten(0, (len(input), -1)).transpose(1, 2)


def normalise_blocks(net: ShapedNet, every: int = 1) -> ShapedNet:
    """Put batch normalisation after each `every` fused blocks, in place.

    A max-pooled ReLU has a large mean, beside which two inputs hardly differ once the map is
    averaged. Left in, that mean takes up nearly all of each training step.
    """
    features: OrderedDict[str, nn.Module] = OrderedDict()
    for number, (name, layer) in enumerate(net.features.named_children(), 1):
        features[name] = layer
        if isinstance(layer, ShapedLayer) and number % every == 0:
            norm = ChannelsLastNorm1d if layer.rank == 1 else nn.BatchNorm2d
            features[f"{name}_norm"] = norm(layer.out_channels)
    net.features = nn.Sequential(features)
    return net
