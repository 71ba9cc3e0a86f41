"""A layer's weights, carried over to its counterpart under another shape."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsconv.surgery.placement import cells_read, params_of

_MAX_ROWS = 2**13  # output positions in a fit
_LEAST_RIDGE = 1e-4  # as a share of the inputs' variance
_RIDGE_PER_UNKNOWN = 0.3  # the share that is added when there are as many unknowns as rows


def packed_weight(layer: Any) -> Tensor:
    """(C_out, C_in / groups, taps), also of a stock layer."""
    return layer.weight.detach().flatten(2)


@torch.no_grad()
def keep_shared_taps(old: Any, new: Any) -> Tensor:
    """Gives `new` the weights of the taps that `old` has too, and zeros elsewhere.

    Returns:
        (taps,): whether each tap of `new` is shared.
    """
    old_index = {tuple(cell): index for index, cell in enumerate(cells_read(old).tolist())}
    sources = [old_index.get(tuple(cell), -1) for cell in cells_read(new).tolist()]
    source = torch.tensor(sources, device=new.weight.device)
    shared = source >= 0
    new.weight.copy_(packed_weight(old)[..., source] * shared)
    return shared


@torch.no_grad()
def carry_initial_weights(old: Any, new: Any) -> None:
    """Keeps the shared taps, and draws the others from the old weights, whatever initialised those.

    If the number of taps changes, the scale follows the fan-in.
    """
    shared = keep_shared_taps(old, new)
    values = packed_weight(old).flatten()
    drawn = values[torch.randint(len(values), new.weight.shape, device=values.device)]
    scale = math.sqrt(packed_weight(old).shape[2] / len(shared))
    new.weight.copy_(scale * torch.where(shared, new.weight, drawn))


@torch.no_grad()
def carry_trained_weights(old: Any, new: Any, inputs: Iterable[Tensor], shares: list[float]) -> float:
    """Keeps the shared taps, and fits the others by ridge regression to what the lost taps computed.

    If the layer has fewer taps than before, the shared ones are corrected too.

    Args:
        inputs: Batches of the layer's input. They are not read if no tap is lost.
        shares: The share of the fit's rows that each batch gives.

    Returns:
        The share of the variance of the old output that the new one misses.
    """
    shared = keep_shared_taps(old, new).cpu()
    old_taps = packed_weight(old).shape[2]
    if shared.sum() == old_taps:
        return 0.0
    fitted = ~shared if len(shared) >= old_taps else torch.ones_like(shared)

    rng = np.random.default_rng(0)
    outputs, patches = [], []
    for x, share in zip(inputs, shares, strict=True):
        positions = random_positions(old, x, math.ceil(share * _MAX_ROWS), rng)
        outputs.append(_output(old, tap_inputs(old, x, positions)))
        patches.append(tap_inputs(new, x, positions))
    output, patch = torch.cat(outputs, 1), torch.cat(patches, 1)

    missing = output - _output(new, patch)
    features = patch[..., fitted].flatten(2)
    has_bias = new.bias is not None
    correction = _ridge(features - features.mean(1, keepdim=True) if has_bias else features, missing)
    missing -= features @ correction
    new.weight[..., fitted] += correction.mT.reshape(*new.weight.shape[:2], -1).to(new.weight)
    if has_bias:
        mean = missing.mean(1, keepdim=True)
        new.bias += mean.flatten().to(new.bias)
        missing -= mean
    variance = output.var(1, correction=0).mean()
    return float(missing.square().mean() / variance) if variance > 0 else 0.0


def random_positions(layer: Any, x: Tensor, count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """The indices (sample, *position) of up to `count` different outputs of the layer on a batch."""
    size = (len(x), *params_of(layer).output_size(x.shape[2:]))
    chosen = rng.choice(math.prod(size), min(count, math.prod(size)), replace=False)
    return np.unravel_index(chosen, size)


def tap_inputs(layer: Any, x: Tensor, positions: tuple[np.ndarray, ...]) -> Tensor:
    """(groups, rows, C_in / groups, taps): what the taps read for outputs at (sample, *position)."""
    params = params_of(layer)
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    padded = F.pad(x, params.pad_argument(), mode).movedim(1, -1)
    samples, *coordinates = (index[:, None] for index in positions)
    cells = cells_read(layer) + np.array(params.padding)[:, 0]
    index = [at * stride + cell for at, stride, cell in zip(coordinates, params.stride, cells.T, strict=True)]
    patches = padded[(samples, *index)].cpu().float()  # (rows, taps, C_in)
    return patches.unflatten(2, (layer.groups, -1)).permute(2, 0, 3, 1)


def _output(layer: Any, patches: Tensor) -> Tensor:
    """(groups, rows, C_out / groups), without the bias."""
    weight = packed_weight(layer).cpu().float().unflatten(0, (layer.groups, -1))
    return patches.flatten(2) @ weight.flatten(2).mT


def _ridge(features: Tensor, targets: Tensor) -> Tensor:
    """(groups, unknowns, targets) from (groups, rows, unknowns) and (groups, rows, targets)."""
    rows, unknowns = features.shape[1:]
    share = _LEAST_RIDGE + _RIDGE_PER_UNKNOWN * unknowns / rows
    penalty = share * features.square().sum(1).mean(1, keepdim=True)
    # The two forms have one solution. The smaller matrix bounds the time and the memory.
    is_tall = rows >= unknowns
    gram = features.mT @ features if is_tall else features @ features.mT
    gram.diagonal(dim1=1, dim2=2).add_(torch.where(penalty > 0, penalty, 1))
    if is_tall:
        return torch.linalg.solve(gram, features.mT @ targets)
    return features.mT @ torch.linalg.solve(gram, targets)
