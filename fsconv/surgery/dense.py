"""`to_dense`: back to stock layers."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from fsconv.modules import ShapedLayer
from fsconv.shape import Shape
from fsconv.surgery import layers
from fsconv.surgery.probe import examine, has_own_hooks
from fsconv.surgery.route import Route, route_of, uninstall, union


def to_dense(model: nn.Module, masked: bool = True) -> nn.Module:
    """Returns the model to stock layers that compute the same, in place, and returns it.

    Converted layers become what they were. `fsconv.ConvNd` layers become `nn.ConvNd` layers, pruned with
    `torch.nn.utils.prune`; if the model is itself such a layer, the result is the new one. With
    `masked=False` the holes become zeros that can learn.
    """
    layers.check_model(model)
    replacements: dict[nn.Module, nn.Module] = {}
    weights: dict[Tensor, nn.Parameter] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, ShapedLayer):
            replacements[layer] = _stock_layer(name, layer, masked, weights)
    for name, layer in list(model.named_modules()):
        if (route := route_of(layer)) is not None:
            uninstall(layer)
            replacements[layer] = _with_holes(name, layer, route) if masked else _without_holes(name, layer)
    return layers.swap(model, replacements)


def _stock_layer(name: str, layer: Any, masked: bool, weights: dict[Tensor, nn.Parameter]) -> nn.Module:
    """`weights` maps the packed weights met so far to their dense ones, so that shared ones stay shared."""
    weight, mask = map(layer.shape.to_dense, layers.live_weight(name, layer))
    if has_own_hooks(layer):
        warnings.warn(f"fsconv.to_dense replaces layer {name!r}, and its hooks stay behind", stacklevel=3)
    centred = Shape([(0,) * layer.rank], layer.kernel_size)
    if layer.padding == "same" and layer.shape.same_padding(layer.dilation) != centred.same_padding(
        layer.dilation
    ):
        # Torch pads evenly, so the frame grows on its short side until the origin is its centre.
        reaches = [(o, k - 1 - o) for o, k in zip(layer.shape.origin, layer.kernel_size, strict=True)]
        extra = [max(pair) - side for pair in reaches[::-1] for side in pair]
        weight, mask = F.pad(weight, extra), F.pad(mask, extra)
    dense = layers.rebuilt(layer, layers.stock_class(layer), tuple(weight.shape[2:]), weight)
    first = weights.setdefault(getattr(layer, "weight_orig", layer.weight), dense.weight)
    if first is not dense.weight:
        if first.shape == weight.shape and (first.is_meta or torch.equal(first, weight)):
            dense.weight = first
        else:
            warnings.warn(f"layer {name!r} no longer shares its weight, since the holes differ", stacklevel=3)
    if layer.channels_last and layer.rank > 1:
        dense.to(memory_format=torch.channels_last if layer.rank == 2 else torch.channels_last_3d)
    if masked and (mask.is_meta or not mask.all()):
        _prune(dense, mask)
    return layers.unfused(layer, dense)


def _with_holes(name: str, layer: Any, route: Route) -> nn.Module:
    """Holes that only the route kept empty need a mask from now on."""
    if route.declared:
        if (
            parametrize.is_parametrized(layer, "weight")
            or not {"weight", "weight_orig"} & layer._parameters.keys()
        ):
            warnings.warn(f"layer {name!r} cannot be pruned, so its zeros can learn again", stacklevel=3)
        elif not union(weight := examine(layer).weight, layer.kernel_size)[~route.within].any():
            _prune(layer, torch.tensor(route.within, device=weight.device).expand_as(weight))
    return layer


def _without_holes(name: str, layer: Any) -> nn.Module:
    if hasattr(layer, "weight_orig") and hasattr(layer, "weight_mask"):
        prune.remove(layer, "weight")
    found = examine(layer)
    if found.live.all():
        return layer
    if found.pattern is None or has_own_hooks(layer):
        warnings.warn(f"layer {name!r} does more than mask its weight, so it keeps its mask", stacklevel=3)
        return layer
    return layers.rebuilt(layer, layers.stock_class(layer), layer.kernel_size, found.weight)


def _prune(layer: nn.Module, mask: Tensor) -> None:
    with torch.no_grad():  # a weight with a history would keep the model from being deep-copied
        prune.custom_from_mask(layer, "weight", mask)
