"""Batch normalisation for the gene network."""

import torch.nn.functional as F
from torch import Tensor, nn


class ChannelsLastNorm1d(nn.BatchNorm1d):
    """`nn.BatchNorm1d` for (N, C, L) that keeps the channels innermost, and accepts a single position."""

    def forward(self, input: Tensor) -> Tensor:
        rows = input.transpose(1, 2).flatten(0, 1)
        if not self.training or rows.shape[0] > 1:
            rows = super().forward(rows)
        else:  # one value has no variance, so it takes the running statistics
            rows = F.batch_norm(
                rows, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        # A trace would take `len(input)` for a constant.
        return rows.view(input.shape[0], input.shape[2], input.shape[1]).transpose(1, 2)
