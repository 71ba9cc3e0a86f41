"""Adaptive pooling that also trains on a GPU in deterministic mode, where torch's raises an error."""

from typing import Literal

import torch
from torch import Tensor, nn


class BinPool(nn.Module):
    """Pools the first spatial axis into bins: (N, C, L, ...) to (N, C, bins, ...).

    The bins are those of `nn.AdaptiveAvgPool1d`, so neighbours overlap if `bins` does not divide L.
    """

    def __init__(self, bins: int, reduction: Literal["mean", "max"]) -> None:
        super().__init__()
        self.bins = bins
        self.reduction = reduction

    def forward(self, input: Tensor) -> Tensor:
        length = input.shape[2]
        if length % self.bins == 0:
            return self._reduce(input.unflatten(2, (self.bins, length // self.bins)), dim=3)
        pooled = []
        for index in range(self.bins):
            start = index * length // self.bins
            stop = ((index + 1) * length + self.bins - 1) // self.bins
            pooled.append(self._reduce(input[:, :, start:stop], dim=2))
        return torch.stack(pooled, dim=2)

    def extra_repr(self) -> str:
        return f"bins={self.bins}, reduction={self.reduction!r}"

    def _reduce(self, input: Tensor, dim: int) -> Tensor:
        # `max` sends the gradient of a tie to one element, as a max-pool does; `amax` would share it out.
        return input.mean(dim) if self.reduction == "mean" else input.max(dim).values
