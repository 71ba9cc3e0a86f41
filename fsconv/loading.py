"""`load`: gives a model the shaped layers that a checkpoint describes."""

from collections.abc import Mapping
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from fsconv.modules import ShapedLayer
from fsconv.shape import Shape
from fsconv.state import KEY, ShapeMixin, decode
from fsconv.surgery import layers
from fsconv.surgery.origin import fit_masks
from fsconv.surgery.packing import Surroundings, pack, replacement_obstacle
from fsconv.surgery.probe import disposable_copy
from fsconv.surgery.replacing import Replacement, replace_layers, update_optimizers
from fsconv.surgery.reshaping import with_shape

_PLAIN_CLASSES = (*layers.STOCK, *layers.SHAPED.values(), *layers.MASKED.values(), *layers.FUSED)


def load(model: nn.Module, state_dict: Mapping[str, Any], strict: bool = True) -> nn.Module:
    """Installs the shaped layers that a checkpoint describes, in place, and loads the checkpoint.

    This rebuilds a model that `shape_filters` or `convert(compact=True)` has changed, without any data.
    Module hooks and existing optimizers go on with the new layers. After an error the model has its old
    layers.

    Args:
        model: The model as its class builds it. If it is on the meta device, it takes the checkpoint's own
            tensors.
        state_dict: The `state_dict` of the changed model.
        strict: As for `load_state_dict`.

    Returns:
        The model, or its replacement if the model is itself a layer that was replaced.
    """
    layers.check_model(model)
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"load takes a state_dict, as torch.load gives; got {type(state_dict).__name__}")
    entries: Any = copy(state_dict) if isinstance(state_dict, dict) else dict(state_dict)
    is_empty = any(parameter.is_meta for parameter in model.parameters())
    with layers.private_randomness(model):
        replacements = _replacements(model, entries)

    loaded = replace_layers(model, replacements)
    try:
        loaded.load_state_dict(entries, strict=strict, assign=is_empty)
    except BaseException:
        replace_layers(loaded, [Replacement(new, old, None) for old, new, _ in replacements])
        raise
    update_optimizers(replacements)
    return loaded


def _replacements(model: nn.Module, entries: dict[str, Any]) -> list[Replacement]:
    """The layers to replace. For a layer that must keep its class, `entries` gets a dense weight instead."""
    surroundings = Surroundings(model)
    replacements: dict[nn.Module, Replacement] = {}
    new_weights: dict[tuple[Tensor, Shape], nn.Parameter] = {}
    layer: Any
    for name, layer in model.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        if prefix + KEY not in entries or layer in replacements:
            continue
        try:
            shape = decode(entries[prefix + KEY])
            if isinstance(layer, ShapeMixin) and layer.shape == shape:
                continue
            if type(layer) in _PLAIN_CLASSES and _has_plain_weight(layer):
                new = _reshaped(layer, shape, has_channel_mask=prefix + "mask" in entries)
                new.weight = new_weights.setdefault((layers.weight_parameters(layer)[0], shape), new.weight)
                replacements[layer] = Replacement(layer, new, None)
            elif replacement := _replace_masked(layer, shape, entries, prefix, surroundings):
                replacements[layer] = replacement
        except ValueError as error:
            raise ValueError(f"layer {name!r} cannot take the checkpoint's shape: {error}") from None
    return list(replacements.values())


def _has_plain_weight(layer: Any) -> bool:
    """Whether the weight is one Parameter, which may be pruned."""
    is_pruned = layers.is_pruned(layer) and not isinstance(layer, ShapedLayer)
    return layers.has_plain_bias(layer) and ("weight" in layer._parameters or is_pruned)


def _reshaped(layer: Any, shape: Shape, has_channel_mask: bool) -> Any:
    if layers.has_weight_hooks(layer):
        raise ValueError("hooks on its weight's gradient would be lost; register them after loading")
    stock = layers.stock_class(layer)
    if isinstance(layer, layers.FUSED):
        kind: type = type(layer)
    else:
        kind = layers.MASKED[stock] if has_channel_mask else layers.SHAPED[stock]
    new = with_shape(layer, kind, shape)
    new.weight.requires_grad_(layers.is_trainable(layer))
    new.bias = layer.bias
    if isinstance(new, layers.ChannelMasked):
        new.register_buffer("mask", torch.ones_like(new.weight, dtype=torch.bool))
    return new


def _replace_masked(
    layer: Any, shape: Shape, entries: dict[str, Any], prefix: str, surroundings: Surroundings
) -> Replacement | None:
    """Packs a layer that masks its weight in its own way, or else unpacks its entries and returns None."""
    kind = type(layer).__name__
    weights = layers.weight_parameters(layer) if layers.is_stock_conv(layer) else []
    if len(weights) != 1 or layer.kernel_size != shape.kernel_size:
        raise ValueError(f"it is a {kind}, whose own behaviour would be lost; use a stock convolution")
    (weight,) = weights
    if weight.is_meta:
        raise ValueError(f"the mask of a {kind} cannot be examined on the meta device; build it on the CPU")
    packed_size = (*weight.shape[:2], len(shape))
    for key in prefix + "weight", prefix + "mask":
        if key in entries and entries[key].shape != packed_size:
            raise ValueError(f"{key} has the size {tuple(entries[key].shape)}, and not {packed_size}")

    channel_mask = entries.get(prefix + "mask", torch.ones(packed_size))
    pattern = shape.to_dense(channel_mask.to(weight.device).bool())
    fitted = disposable_copy(layer)
    found = fit_masks(fitted, pattern)
    if found is None:
        raise ValueError(f"this {kind} does more than mask its weight, or has other holes")
    if not replacement_obstacle(layer, found, surroundings):
        packed = pack(fitted, found, shape).new
        packed.bias = layer.bias
        return Replacement(layer, packed, shape.from_dense)

    del entries[prefix + KEY]
    entries.pop(prefix + "mask", None)
    stored_weight = entries.pop(prefix + "weight", None)
    for name, value in fitted.state_dict(keep_vars=True).items():
        if not isinstance(value, nn.Parameter):
            entries[prefix + name] = value
        elif value is not fitted.bias and stored_weight is not None:
            entries[prefix + name] = shape.to_dense(stored_weight)
    return None
