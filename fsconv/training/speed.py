"""How much faster a network runs than the same network on masked dense layers."""

from __future__ import annotations

import statistics
import time

import torch
from torch import Tensor, nn

from fsconv.models import masked_twin


def time_against_masked(net: nn.Module, inputs: Tensor, rounds: int = 3) -> tuple[float, float]:
    """Median seconds of a forward and backward pass over `inputs` (N, C, H, W): (ours, masked).

    They take turns, so that a busy machine slows both. The masked network gets its faster memory layout.
    """
    layouts = (torch.contiguous_format, torch.channels_last)
    rivals = [(masked_twin(net).to(memory_format=f), inputs.clone(memory_format=f)) for f in layouts]  # type: ignore[call-overload]
    rival = min(rivals, key=lambda run: _pass(*run))  # which also warms it up
    _pass(net, inputs)
    ours, masked = zip(*[(_pass(net, inputs), _pass(*rival)) for _ in range(rounds)], strict=True)
    return statistics.median(ours), statistics.median(masked)


def _pass(net: nn.Module, inputs: Tensor) -> float:
    start = time.perf_counter()
    net(inputs).square().mean().backward()
    if inputs.is_cuda:
        torch.cuda.synchronize(inputs.device)
    net.zero_grad()
    return time.perf_counter() - start
