"""Batch normalisation for the gene network."""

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


def normalise_blocks(net: ShapedNet) -> ShapedNet:
    """Put batch normalisation after each fused block of a 1D network, in place.

    A max-pooled ReLU has a large mean, beside which two DNA sequences hardly differ once the map is
    averaged. Left in, that mean takes up nearly all of each training step.
    """
    features: OrderedDict[str, nn.Module] = OrderedDict()
    for name, layer in net.features.named_children():
        features[name] = layer
        if isinstance(layer, ShapedLayer):
            features[f"{name}_norm"] = ChannelsLastNorm1d(layer.out_channels)
    net.features = nn.Sequential(features)
    return net
