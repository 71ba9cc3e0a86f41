"""`compact=True`: which layers can be replaced by one that holds only the live taps, and their replacements.

Running a layer shows what it does now, but not a constraint that does not bind yet or a switch that is off.
So this module also reads the names that the code uses, and packs a layer only if they leave no room for more.
"""

import inspect
from collections.abc import Iterable, Iterator
from functools import cached_property
from types import CodeType
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from fsconv.shape import Shape
from fsconv.surgery import layers
from fsconv.surgery.optimizers import parameters_with_fixed_state
from fsconv.surgery.origin import remember_origin
from fsconv.surgery.probe import Findings
from fsconv.surgery.replacing import Replacement

# All that a forward may name, besides its masks and its own classes, if it only masks its weight.
_MASKING_NAMES = frozenset().union(
    ("torch", "nn", "F", "functional", "super", "forward", "_conv_forward", "no_grad", "pad"),
    ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    ("weight", "bias", "kernel_size", "stride", "padding", "output_padding", "dilation", "groups"),
    ("padding_mode", "_reversed_padding_repeated_twice"),
    ("data", "mul", "mul_", "masked_fill", "masked_fill_", "where", "triu", "tril"),
    ("to", "type_as", "device", "dtype", "float", "bool"),
)
_FORWARDS = ("forward", "_conv_forward")
_HARMLESS_METHODS = ("__init__", "__repr__", "extra_repr", "right_inverse")
# Code that names one of these may expect a layer's dense weight.
_DENSE_NAMES = frozenset(
    ("weight", "weight_orig", "weight_mask", "mask", "_conv_forward", "parametrizations")
)


class Surroundings:
    """What the rest of a model does with its layers."""

    def __init__(self, model: nn.Module) -> None:
        self.weight_sharers = layers.weight_sharers(model)
        self._parents: dict[nn.Module, list[nn.Module]] = {}
        for parent in model.modules():
            for child in parent.children():
                self._parents.setdefault(child, []).append(parent)
        self._names: dict[nn.Module, set[str]] = {}

    @cached_property
    def fixed_by_optimizers(self) -> set[Tensor]:
        return parameters_with_fixed_state()

    def ancestor_that_names(self, layer: nn.Module, names: frozenset[str]) -> nn.Module | None:
        """A module around `layer` whose methods or hooks use one of these names."""
        for parent in self._parents.get(layer, []):
            if parent not in self._names:
                self._names[parent] = _names_used_by(parent)
            if self._names[parent] & names:
                return parent
            ancestor = self.ancestor_that_names(parent, names)
            if ancestor is not None:
                return ancestor
        return None


def replacement_obstacle(layer: Any, found: Findings, surroundings: Surroundings) -> str:
    """Why a plain layer with the masked weight could not stand in for this one; empty if it could."""
    mask_names = frozenset(name.rpartition(".")[2] for name in found.masks)
    if found.pattern is None or not layers.has_plain_bias(layer):
        return "it does more than mask its weight"
    if not _only_masks(layer, mask_names):
        return "its class may do more than mask its weight"
    if layer in surroundings.weight_sharers:
        return "another layer shares its weight"
    ancestor = surroundings.ancestor_that_names(layer, _DENSE_NAMES | mask_names)
    if ancestor is not None:
        return f"{type(ancestor).__name__} may use its dense weight or mask"
    return ""


def packing_obstacle(layer: Any, found: Findings, surroundings: Surroundings) -> str:
    """Why `compact=True` would lose something of this layer or of its training; empty if it would not."""
    if obstacle := replacement_obstacle(layer, found, surroundings):
        return obstacle
    if layers.has_user_hooks(layer):
        return "it has hooks"
    if surroundings.fixed_by_optimizers.intersection(layers.weight_parameters(layer)):
        return "the state of its optimizer cannot be resized"
    return ""


def pack(layer: Any, found: Findings, shape: Shape) -> Replacement:
    """A shaped layer that computes what `layer` does, and has its plain attributes."""
    assert found.pattern is not None
    channel_mask = shape.from_dense(found.pattern)
    stock = layers.stock_class(layer)
    weight = shape.from_dense(found.weight)
    if channel_mask.all():
        packed = layers.rebuilt(layer, layers.SHAPED[stock], shape, weight)
    else:
        packed = layers.rebuilt(layer, layers.MASKED[stock], shape, weight)
        packed.register_buffer("mask", channel_mask)
    for name, value in vars(layer).items():
        if not (
            name.startswith("_") or isinstance(value, Tensor) or hasattr(packed, name) or name == "forward"
        ):
            setattr(packed, name, value)
    remember_origin(packed, layer)
    return Replacement(layer, packed, shape.from_dense)


def _only_masks(layer: nn.Module, mask_names: frozenset[str]) -> bool:
    """Whether the layer and its parametrizations hold nothing but masks, and code that applies them."""
    if any(name.rpartition(".")[2] not in mask_names for name, _ in layer.named_buffers()):
        return False
    for module in layer.modules():
        kind = parametrize.type_before_parametrizations(module)
        allowed = _MASKING_NAMES | mask_names | {base.__name__ for base in kind.__mro__}
        for name, member in _user_members(kind):
            if name in _FORWARDS:
                if not inspect.isfunction(member) or not _names_in(member) <= allowed:
                    return False
            elif name not in _HARMLESS_METHODS and name not in mask_names:
                return False
    return True


def _names_used_by(module: nn.Module) -> set[str]:
    """The names in a module's methods and hooks. Initialisers are left out: they suit weights of any size."""
    members = [member for name, member in _user_members(type(module)) if not _is_initialiser(name)]
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    pending = list(_functions([*members, *hooks, vars(module).get("forward")]))
    seen = set(pending)
    names: set[str] = set()
    while pending:
        function = pending.pop()
        used = _names_in(function)
        names |= used
        for helper in _functions(function.__globals__.get(name) for name in used):
            if helper not in seen and not _is_torch(helper):
                seen.add(helper)
                pending.append(helper)
    return names


def _is_initialiser(name: str) -> bool:
    return name.strip("_").startswith(("init", "reset"))


def _is_torch(item: Any) -> bool:
    return str(item.__module__).partition(".")[0] in ("torch", "builtins")


def _user_members(kind: type) -> Iterator[tuple[str, Any]]:
    """The methods and class attributes that `kind` has from outside torch."""
    for base in kind.__mro__:
        if not _is_torch(base):
            for name, member in vars(base).items():
                if inspect.isfunction(member) or not name.startswith("__"):
                    yield name, member


def _functions(members: Iterable[Any]) -> Iterator[Any]:
    """The Python functions behind methods, properties and decorators."""
    for member in members:
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, (staticmethod, classmethod)) or inspect.ismethod(member):
            member = member.__func__
        if inspect.isfunction(member) and inspect.isfunction(inspect.unwrap(member)):
            yield inspect.unwrap(member)


def _names_in(function: Any) -> set[str]:
    """The attributes, globals and enclosing variables that a function names, its inner functions included."""
    names = set(function.__code__.co_freevars) - {"__class__"}
    pending = [function.__code__]
    while pending:
        code = pending.pop()
        names.update(code.co_names)
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return names
