"""The way back from a packed layer to the class that it was packed from."""

from typing import Any

import torch
from torch import Tensor, nn

from fsconv.surgery import layers
from fsconv.surgery.probe import Findings, Unconvertible, disposable_copy, examine
from fsconv.surgery.replacing import Replacement


class _Origin:
    """A copy of a layer without its parameters' values.

    Copies of the model share it. A pickle drops it, so that a packed model opens without the class.
    """

    def __init__(self, layer: Any) -> None:
        self.layer = disposable_copy(layer)
        for module in self.layer.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(parameter.to("meta")))
            for name, mask in list(module.named_buffers(recurse=False)):
                setattr(module, name, _without_repeats(mask.cpu()))

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Origin":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def remember_origin(packed: nn.Module, layer: nn.Module) -> None:
    """Notes on `packed` that it stands for `layer`. Stock classes need no note: pruning restores them."""
    if type(layer) not in layers.STOCK:
        vars(packed)["_origin"] = _Origin(layer)


def in_original_class(replacement: Replacement) -> Replacement:
    """Turns the replacement of a packed layer by a pruned one into one by the layer's original class.

    It stays as it is if the layer has no origin, or if that class would now compute something else.
    """
    packed, pruned, resize = replacement
    origin = vars(packed).get("_origin")
    if not isinstance(origin, _Origin):
        return replacement
    (weight,) = layers.weight_parameters(pruned)
    layer = layers.clone(origin.layer).train(packed.training)
    if len(layers.weight_parameters(layer)) != 1:
        return replacement
    for module in layer.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, pruned.bias if parameter is layer.bias else weight)
        for name, mask in list(module.named_buffers(recurse=False)):
            dtype = weight.dtype if mask.is_floating_point() else mask.dtype
            setattr(module, name, mask.to(weight.device, dtype).contiguous())
    for option in ("stride", "padding", "dilation", "padding_mode"):
        if getattr(layer, option) != getattr(pruned, option):
            return replacement
    wanted = getattr(pruned, "weight_mask", torch.ones_like(weight))
    if fit_masks(layer, wanted.bool()) is None:
        return replacement
    return Replacement(packed, layer, resize)


def fit_masks(layer: Any, pattern: Tensor) -> Findings | None:
    """Makes a layer use exactly the weights where `pattern` is True, rewriting its buffer if need be.

    Returns what `examine` then finds, or None if the layer cannot be brought to that.
    """
    found = _examine_for(layer, pattern)
    buffers = list(layer.buffers())
    if found is not None or len(buffers) != 1:
        return found
    (mask,) = buffers
    try:
        mask.copy_(pattern.sum_to_size(mask.shape) > 0)
    except RuntimeError:  # the buffer is no mask for this weight
        return None
    return _examine_for(layer, pattern)


def _examine_for(layer: Any, pattern: Tensor) -> Findings | None:
    try:
        found = examine(layer)
    except Unconvertible:
        return None
    return found if found.pattern is not None and torch.equal(found.pattern, pattern) else None


def _without_repeats(mask: Tensor) -> Tensor:
    """The same values in less memory: most masks are alike for all channels."""
    small = mask
    for axis in range(mask.ndim):
        first = small.narrow(axis, 0, 1)
        if (small == first).all():
            small = first
    return small.clone().expand_as(mask)
