"""From shaped layers back to stock ones: `to_dense`, and the conversion that `masked_twin` shares with it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from fsconv.modules import CHANNELS_LAST, ShapedLayer
from fsconv.shape import Shape, per_axis
from fsconv.state import ShapeMixin
from fsconv.surgery import layers
from fsconv.surgery.masks import lookup, used_taps
from fsconv.surgery.origin import in_original_class
from fsconv.surgery.packing import Surroundings, replacement_obstacle
from fsconv.surgery.probe import Findings, disposable_copy, examine
from fsconv.surgery.replacing import Replacement, replace_layers, update_optimizers
from fsconv.surgery.route import Route, route_of, routes_of, uninstall

# Takes a shaped layer. Returns a dense convolution that computes the same once it has a weight, and the
# function that turns a weight of (out, in / groups, taps) into one for it.
DenseBuilder = Callable[[Any], tuple[Any, Callable[[Tensor], Tensor]]]


def to_dense(model: nn.Module, masked: bool = True) -> nn.Module:
    """Returns a model to stock layers that compute the same, in place.

    Converted and packed layers become what they were. Other `fsconv.ConvNd` layers become `nn.ConvNd` layers,
    whose weight is (out, in / groups, *kernel_size). Hooks and existing optimizers go on with the new layers.
    After an error the model is as it was.

    Args:
        model: Any module that is not scripted.
        masked: Keeps the holes empty, by pruning with `torch.nn.utils.prune`. If False, they become zeros
            that can learn.

    Returns:
        The model, or its replacement if the model is itself a layer that was replaced.
    """
    layers.check_model(model)
    # First everything that can fail, and only then the changes.
    replacements = dense_replacements(model, _stock_conv, _prune if masked else lambda conv, mask: None)
    if masked:
        replacements = [in_original_class(replacement) for replacement in replacements]
    surroundings = Surroundings(model)
    converted = []
    changes: list[Callable[[], object]] = []
    for name, layer in model.named_modules():
        route = route_of(layer)
        if route is None:
            continue
        converted.append(layer)
        if masked:
            changes += _keep_declared_holes(name, layer, route)
            continue
        if all(one.is_plain for one in routes_of(layer)):
            continue
        if route.is_watched:
            raise ValueError(
                f"the holes of layer {name!r} are made by the model's code, so they cannot learn; "
                "pass masked=True"
            )
        found = examine(layer)
        if type(layer) in layers.STOCK and layers.is_pruned(layer):
            _check_not_shared(name, layer, found, surroundings)
            changes.append(partial(prune.remove, layer, "weight"))
        elif found.live.all():
            continue
        elif not replacement_obstacle(layer, found, surroundings):
            stock = layers.rebuilt(layer, layers.stock_class(layer), layer.kernel_size, found.weight)
            replacements.append(Replacement(layer, stock, lambda values: values))
        else:
            _check_not_shared(name, layer, found, surroundings)
            _check_masks_open(name, layer, found)
            changes.append(partial(_open_masks, layer, found))

    _check_no_hooks_are_lost(model, replacements)
    for layer in converted:
        uninstall(layer)
    for change in changes:
        change()
    update_optimizers(replacements)
    return replace_layers(model, replacements)


def _check_no_hooks_are_lost(model: nn.Module, replacements: list[Replacement]) -> None:
    replaced = {replacement.old for replacement in replacements}
    for name, layer in model.named_modules():
        if layer in replaced and layers.has_weight_hooks(layer):
            raise ValueError(
                f"the weight of layer {name!r} has gradient hooks, which would be lost with it; "
                "remove them, and register them on the dense weight afterwards"
            )


# Shaped layers


def dense_replacements(
    model: nn.Module,
    build: DenseBuilder,
    apply_mask: Callable[[Any, Tensor], None],
    relu_inplace: bool = False,
) -> list[Replacement]:
    """A dense replacement for each shaped layer. Weights that were shared stay shared.

    `apply_mask(conv, mask)` is called for the new convolutions that have holes, with a boolean mask as large
    as their weight.
    """
    replacements = []
    dense_weights: dict[Tensor, nn.Parameter] = {}
    for name, layer in model.named_modules():
        if not isinstance(layer, ShapeMixin):
            continue
        weight, mask = _weight_and_mask(name, layer)
        conv, resize = build(layer)
        conv.weight = _dense_parameter(name, layer, resize(weight), dense_weights)
        dense_mask = resize(mask)
        if dense_mask.is_meta or not dense_mask.all():
            apply_mask(conv, dense_mask)
        block = _with_relu_and_pool(layer, conv, relu_inplace)
        replacements.append(Replacement(layer, block, resize))
    return replacements


@torch.no_grad()
def _weight_and_mask(name: str, layer: Any) -> tuple[Tensor, Tensor]:
    """What a shaped layer convolves with, (out, in / groups, taps), and a boolean mask of where it learns."""
    if type(layer).forward.__module__.partition(".")[0] != "fsconv":
        raise TypeError(
            f"layer {name!r} is a {type(layer).__name__} with its own forward, which would be lost"
        )
    if not layers.has_plain_bias(layer):
        raise TypeError(f"the bias of layer {name!r} is pruned or parametrized; remove that first")
    # These hooks compute the weight before each call, so it is stale after an optimizer's step.
    hooks = [hook for hook in layer._forward_pre_hooks.values() if layers.sets_weight(hook)]
    if hooks or parametrize.is_parametrized(layer):
        layer = disposable_copy(layer)
        for hook in hooks:
            hook(layer, ())
    weight = layer.weight.detach()
    mask = torch.ones_like(weight, dtype=torch.bool)
    if layers.is_pruned(layer):
        mask = mask & layer.weight_mask.bool()
    if isinstance(layer, layers.ChannelMasked):
        weight = weight * layer.mask
        mask = mask & layer.mask.bool()
    return weight, mask


def _dense_parameter(
    name: str, layer: Any, weight: Tensor, known: dict[Tensor, nn.Parameter]
) -> nn.Parameter:
    """`known` maps the shaped weights met so far to their dense Parameters."""
    parameter = nn.Parameter(weight, requires_grad=layers.is_trainable(layer))
    shared = known.setdefault(layers.weight_parameters(layer)[0], parameter)
    if shared is parameter or (
        shared.shape == weight.shape and (weight.is_meta or torch.equal(shared, weight))
    ):
        return shared
    if parameter.requires_grad:
        raise ValueError(
            f"layer {name!r} shares its weight with a layer that has other holes, which dense layers "
            "cannot do; first give it its own weight, or freeze the weight"
        )
    return parameter


def _stock_conv(layer: Any) -> tuple[nn.Module, Callable[[Tensor], Tensor]]:
    if not isinstance(layer, ShapedLayer):
        raise TypeError(f"torch has no layer like {type(layer).__name__}; see fsconv.models.masked_twin")
    shape = layer.shape
    centred = Shape([(0,) * shape.ndim], shape.kernel_size)
    if layer.padding == "same" and shape.same_padding(layer.dilation) != centred.same_padding(layer.dilation):
        # Torch pads evenly, so the frame grows on its short side until the origin is its centre.
        reaches = [
            max(origin, side - 1 - origin)
            for origin, side in zip(shape.origin, shape.kernel_size, strict=True)
        ]
        shape = Shape(shape.offsets, [2 * reach + 1 for reach in reaches])
    conv = layers.like(layer, layers.stock_class(layer), shape.kernel_size, device="meta")
    conv.bias = layer.bias

    def resize(weight: Tensor) -> Tensor:
        dense = shape.to_dense(weight)
        if layer.channels_last and shape.ndim in CHANNELS_LAST:
            return dense.to(memory_format=CHANNELS_LAST[shape.ndim])
        return dense

    return conv, resize


def _with_relu_and_pool(layer: Any, conv: nn.Module, inplace: bool) -> nn.Module:
    """`conv`, followed by the stock ReLU and pool if `layer` has them built in."""
    if isinstance(layer, ShapedLayer) and not isinstance(layer, layers.FUSED):
        return conv
    rank = layer.shape.ndim
    block = nn.Sequential(conv, nn.ReLU(inplace))
    if max(per_axis(layer.pool, rank, "pool", minimum=1)) > 1:
        block.append(getattr(nn, f"MaxPool{rank}d")(layer.pool))
    return block.train(layer.training)


def _prune(layer: nn.Module, mask: Tensor) -> None:
    with torch.no_grad():  # a weight with a history would keep the model from being deep-copied
        prune.custom_from_mask(layer, "weight", mask)


# Layers that were converted in place


def _keep_declared_holes(name: str, layer: Any, route: Route) -> list[Callable[[], object]]:
    """Holes that only the route kept empty need a mask from now on. Returns the changes to make."""
    if not route.declared:
        return []
    weight = examine(layer).weight
    if used_taps(weight, layer.kernel_size)[~route.within].any():
        return []  # they have been filled, and the layer is dense already
    if "weight" not in layer._parameters and not layers.is_pruned(layer):
        raise ValueError(
            f"the weight of layer {name!r} is computed, so pruning cannot keep its holes; pass masked=False"
        )
    mask = torch.tensor(route.within, device=weight.device).expand_as(weight)
    return [partial(_prune, layer, mask)]


def _check_not_shared(name: str, layer: nn.Module, found: Findings, surroundings: Surroundings) -> None:
    weights = layers.weight_parameters(layer)
    if layer in surroundings.weight_sharers and not any(
        torch.equal(found.weight, weight) for weight in weights
    ):
        raise ValueError(f"zeroing the holes of layer {name!r} would change a layer that shares its weight")


def _check_masks_open(name: str, layer: nn.Module, found: Findings) -> None:
    """Tries `_open_masks` on a copy."""
    copy = disposable_copy(layer)
    _open_masks(copy, found)
    opened = examine(copy)
    if not opened.live.all() or not torch.allclose(opened.weight, found.weight):
        raise ValueError(
            f"the holes of layer {name!r} are part of its code, so they cannot learn; pass masked=True"
        )


@torch.no_grad()
def _open_masks(layer: nn.Module, found: Findings) -> None:
    """Lets the holes of a layer that keeps its class learn: their weights become 0, and their masks 1."""
    for weight in layers.weight_parameters(layer):
        if weight.shape == found.weight.shape:
            weight.masked_fill_(found.weight == 0, 0)
    for name in found.masks:
        mask = lookup(layer, name)
        if isinstance(mask, Tensor):
            mask.data = torch.ones_like(mask)
