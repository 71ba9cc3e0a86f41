"""Tells trained weights from those that an initialiser has drawn."""

import math

import torch
from scipy import stats
from torch import Tensor, nn

from fsconv.modules import ShapedLayer
from fsconv.surgery.layers import STOCK

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.GroupNorm, nn.LayerNorm)
_SIGNIFICANCE = 1e-6  # a model has many layers, and one false alarm decides for them all
_MAX_VALUES = 2**16  # of a layer that are tested


def looks_trained(model: nn.Module) -> bool:
    """Whether a parameter has a gradient, a norm has learnt scales, or weights are unlike a random draw."""
    if any(parameter.grad is not None for parameter in model.parameters()):
        return True
    for module in model.modules():
        weight = module._parameters.get("weight")
        if weight is None or nn.parameter.is_lazy(weight) or not weight.requires_grad or _is_constant(weight):
            continue
        if isinstance(module, _NORMS):
            return True
        if isinstance(module, (*STOCK, ShapedLayer, nn.Linear)):
            rows = weight.detach().flatten(1)[:, :_MAX_VALUES]
            rows = rows[: _MAX_VALUES // rows.shape[1]].cpu().double()
            rows = rows / rows.square().mean().sqrt()
            if _has_a_learnt_distribution(rows) or _has_a_learnt_direction(rows):
                return True
    return False


def _is_constant(weight: Tensor) -> bool:
    return not weight.numel() or bool(weight.min() == weight.max())


def _has_a_learnt_distribution(rows: Tensor) -> bool:
    """Whether values of unit variance are neither uniform, nor normal, nor normal and cut at 2 deviations."""
    values = rows.flatten().numpy()
    largest = abs(values).max()
    # Scaled by the largest value, since a few steps of training already blur the edges of a uniform draw.
    draws = stats.uniform(-largest, 2 * largest), stats.norm(), stats.truncnorm(-2, 2, scale=largest / 2)
    return all(stats.ks_1samp(values, draw.cdf, method="asymp").pvalue < _SIGNIFICANCE for draw in draws)


def _has_a_learnt_direction(rows: Tensor) -> bool:
    """Whether the largest singular value passes the bound for independent entries of unit variance."""
    bound = sum(map(math.sqrt, rows.shape)) + math.sqrt(-2 * math.log(_SIGNIFICANCE)) / 2
    return bool(torch.linalg.matrix_norm(rows, 2) > bound)
