"""The networks that the presets train by default, and their training step."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from timing import Call
from torch import Tensor, nn
from workloads import WORKLOADS

import fsconv

NETWORKS = ("birdsong", "wingbeat", "gene")
SPECIES = 14


def preset_network(name: str, shapes: Sequence | None = None) -> nn.Module:
    """With the shapes of workloads.json, unless others are given."""
    shapes = shapes or [workload.shape for workload in WORKLOADS[name]]
    if name == "birdsong":
        return fsconv.models.birdsong_net(shapes, SPECIES, dropout=0.2, bands=8, norm=True)
    if name == "wingbeat":
        return fsconv.models.wingbeat_net(shapes, SPECIES, dropout=0.2)
    return fsconv.models.gene_net(shapes, bins=3, norm=True)


def training_step(net: nn.Module, x: Tensor, dtype: torch.dtype = torch.float32) -> Call:
    """Forward, loss, backward and a fused AdamW update. A 16-bit `dtype` means autocast."""
    # The rate is tiny so that the share of active units, on which our speed depends, stays as initialised.
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-9, fused=True, capturable=x.is_cuda)
    for parameter in net.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()  # makes its state now, since a slow network's first step is also its timed one
    targets = torch.rand(len(x), net.head[-1].out_features, device=x.device)

    def step() -> None:
        optimizer.zero_grad()
        # A CUDA graph can't hold autocast's cache of weights.
        with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
            loss = F.binary_cross_entropy_with_logits(net(x), targets)
        loss.backward()
        optimizer.step()

    return step
