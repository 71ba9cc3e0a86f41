"""Putting new layers in the place of old ones, so that hooks and optimizers follow."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fsconv.surgery.layers import sets_weight, weight_parameters
from fsconv.surgery.optimizers import Successor, replace_parameters

_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
)


class Replacement(NamedTuple):
    old: Any
    new: nn.Module  # a convolution, or an nn.Sequential that starts with one
    resize: (
        Callable[[Tensor], Tensor] | None
    )  # from the old weight's size to the new one's; None if unrelated


def replace_layers(model: nn.Module, replacements: Sequence[Replacement]) -> nn.Module:
    """Registers each new layer wherever the old one is. Returns `model`, or its replacement if it has one."""
    new_layers = {replacement.old: replacement.new for replacement in replacements}
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child in new_layers:
                setattr(parent, name, new_layers[child])
    for replacement in replacements:
        _move_hooks(replacement.old, replacement.new)
    return new_layers.get(model, model)


def update_optimizers(replacements: Sequence[Replacement]) -> None:
    """Makes the optimizers of the old layers train the new ones."""
    successors: dict[Tensor, Successor] = {}
    for old, new, resize in replacements:
        conv: Any = new[0] if isinstance(new, nn.Sequential) else new
        (new_weight,) = weight_parameters(conv)
        old_weights = weight_parameters(old)
        for weight in old_weights:
            successors[weight] = Successor(new_weight, resize if len(old_weights) == 1 else None)
        if old.bias is not conv.bias:
            successors[old.bias] = Successor(conv.bias, None)
    replace_parameters(successors)


def _move_hooks(old: nn.Module, new: nn.Module) -> None:
    """The new layer takes over the tables themselves, so that the user's handles still remove the hooks."""
    for name in _HOOK_TABLES:
        table = getattr(old, name)
        user_hooks = {key: hook for key, hook in table.items() if not sets_weight(hook)}
        setattr(old, name, OrderedDict(table))
        table.clear()
        table.update(getattr(new, name))
        table.update(user_hooks)
        setattr(new, name, table)
    new._is_full_backward_hook = old._is_full_backward_hook
