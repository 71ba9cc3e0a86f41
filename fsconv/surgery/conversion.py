"""`convert` and `plan_conversion`."""

import time
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fsconv.modules import ShapedLayer
from fsconv.shape import MAX_TAPS, Shape
from fsconv.surgery import layers, optimizers
from fsconv.surgery.masks import lookup, used_taps
from fsconv.surgery.packing import Surroundings, pack, replacement_obstacle
from fsconv.surgery.plan import LayerPlan, Plan
from fsconv.surgery.probe import Findings, Unconvertible, examine
from fsconv.surgery.replacing import Replacement, replace_layers, update_optimizers
from fsconv.surgery.route import Route, route_of

_TIMED_ROUNDS = 5


class _Decision(NamedTuple):
    plan: LayerPlan
    route: Route | None = None  # if the layer is converted in place
    replacement: Replacement | None = None  # if it is packed


def convert(
    model: nn.Module, shapes: Mapping[str, Any] | None = None, zeros: bool = False, compact: bool = False
) -> nn.Module:
    """Makes the model's masked convolutions skip their holes, in place.

    Masks are found in pruned and parametrized layers, and in subclasses that mask their own weight. Modules,
    Parameters, attributes and `state_dict` keys stay as they are. After an error the model is as it was.

    Args:
        model: Any module that is not scripted.
        shapes: For some layers, by name, a `Shape` or a 0/1 mask of (*kernel_size). The weights in its holes
            must be zero already, and stop learning.
        zeros: Takes taps that are zero in every channel for holes too. They stop learning.
        compact: Replaces the layers that do nothing but mask their weight by `fsconv.ConvNd` layers, whose
            weight is (out, in / groups, taps). Existing optimizers go on with the new weights.

    Returns:
        The model, or its replacement if the model is itself a layer that was packed.
    """
    # Every layer is decided before any is changed, so that an error leaves the model as it was.
    decisions = _decide(model, shapes, zeros, compact)
    if all(decision.plan.action == "leave" for decision in decisions):
        warnings.warn(f"fsconv.convert converted nothing: {_main_reasons(decisions)}", stacklevel=2)
    _update_optimizers(decisions)
    return _carry_out(model, decisions)


def plan_conversion(
    model: nn.Module,
    example_input: Any = None,
    *,
    shapes: Mapping[str, Any] | None = None,
    zeros: bool = False,
    compact: bool = False,
    backward: bool = False,
) -> Plan:
    """Says what `convert` would do to each convolution, and why. The model is not changed.

    Args:
        model: Any module that is not scripted.
        example_input: A tensor, a tuple of arguments or a dict of keywords. If given, two copies of the
            whole model are timed on it, one as it is and one converted.
        shapes: As for `convert`.
        zeros: As for `convert`.
        compact: As for `convert`.
        backward: Times the backward pass as well as the forward pass.
    """
    entries = tuple(decision.plan for decision in _decide(model, shapes, zeros, compact))
    if example_input is None:
        return Plan(entries)
    original = layers.clone(model)
    converted = layers.clone(model)
    converted = _carry_out(converted, _decide(converted, shapes, zeros, compact))
    before, after = [], []
    with layers.private_randomness(model):
        for _ in range(_TIMED_ROUNDS):
            before.append(_time_call(original, example_input, backward))
            after.append(_time_call(converted, example_input, backward))
    return Plan(entries, min(before), min(after))


def _main_reasons(decisions: list[_Decision]) -> str:
    if not decisions:
        return "the model has no convolution"
    reasons = Counter(decision.plan.reason for decision in decisions).most_common(3)
    return "; ".join(f"{reason} ({count} of {len(decisions)})" for reason, count in reasons)


def _carry_out(model: nn.Module, decisions: list[_Decision]) -> nn.Module:
    for decision in decisions:
        if decision.route is not None:
            decision.route.install()
    return replace_layers(model, [decision.replacement for decision in decisions if decision.replacement])


def _update_optimizers(decisions: list[_Decision]) -> None:
    declared_holes: dict[Tensor, np.ndarray] = {}
    for _, route, _ in decisions:
        if route is not None and route.declared:
            for weight in layers.weight_parameters(route.layer):
                if weight.shape[2:] == route.within.shape:
                    declared_holes[weight] = ~route.within
    optimizers.clear_holes(declared_holes)
    update_optimizers([decision.replacement for decision in decisions if decision.replacement])


def _decide(model: nn.Module, shapes: Any, zeros: bool, compact: bool) -> list[_Decision]:
    layers.check_model(model)
    named_masks = _read_shapes(model, {} if shapes is None else shapes)
    surroundings = Surroundings(model) if compact else None
    decisions = []
    for name, layer in model.named_modules():
        if isinstance(layer, ShapedLayer):
            decisions.append(_Decision(LayerPlan(name, "leave", "already an fsconv layer", layer.shape)))
        elif layers.is_stock_conv(layer):
            try:
                decisions.append(_decide_layer(name, layer, named_masks.get(layer), zeros, surroundings))
            except Unconvertible as error:
                if layer in named_masks and not named_masks[layer].all():
                    raise ValueError(f"layer {name!r} cannot take a shape: {error}") from error
                decisions.append(_Decision(LayerPlan(name, "leave", str(error))))
    return decisions


def _decide_layer(
    name: str, layer: Any, named_mask: np.ndarray | None, zeros: bool, surroundings: Surroundings | None
) -> _Decision:
    """Decides for one stock layer. It is packed only if `surroundings` are given."""
    _check_convertible(layer)
    found = examine(layer)

    # The live taps: those that the layer's masks and the user both leave.
    nonzero = used_taps(found.weight, layer.kernel_size)
    allowed = _taps_allowed_by_user(name, layer, nonzero, named_mask, zeros)
    live = found.live & allowed
    declared = not np.array_equal(live, found.live)
    reason = "zeros taken as holes" if declared else found.source
    if live.all():
        if nonzero.any() and not nonzero.all():
            reason += "; its zeros become holes with zeros=True"
        raise Unconvertible(reason)
    if not 0 < live.sum() <= MAX_TAPS:
        raise Unconvertible(f"it has {live.sum():,} live taps, and a shape has 1 to {MAX_TAPS:,}")
    shape = Shape.from_mask(live)

    if surroundings is not None:
        obstacle = replacement_obstacle(layer, found, surroundings)
        if not obstacle and layers.has_user_hooks(layer):
            obstacle = "it has hooks"
        if not obstacle:
            return _Decision(LayerPlan(name, "pack", reason, shape), replacement=pack(layer, found, shape))
        reason += f"; not packed, since {obstacle}"
    return _Decision(LayerPlan(name, "convert", reason, shape), route=_route(layer, found, allowed, declared))


def _check_convertible(layer: nn.Module) -> None:
    if any(nn.parameter.is_lazy(parameter) or parameter.is_meta for parameter in layer.parameters()):
        raise Unconvertible("its weights hold no values yet")
    if any(parameter.numel() == 0 for parameter in layer.parameters()):
        raise Unconvertible("it has no channels")
    if route_of(layer) is None and {"forward", "_conv_forward"} & vars(layer).keys():
        raise Unconvertible("another tool has replaced its forward")


def _taps_allowed_by_user(
    name: str, layer: nn.Module, nonzero: np.ndarray, named_mask: np.ndarray | None, zeros: bool
) -> np.ndarray:
    """(*kernel_size): False at the holes that this call of `convert`, or an earlier one, declares."""
    if named_mask is not None:
        if nonzero[~named_mask].any():
            raise ValueError(
                f"layer {name!r} has weights that are not zero in the holes of its shape; converting would "
                "change its output, so zero them first"
            )
        return named_mask
    earlier = route_of(layer)
    if earlier is not None and earlier.declared and not nonzero[~earlier.within].any():
        return earlier.within
    if zeros and nonzero.any():
        return nonzero
    return np.ones_like(nonzero)


def _route(layer: nn.Module, found: Findings, allowed: np.ndarray, declared: bool) -> Route:
    # A mask tensor may open its holes again later. Holes with no tensor behind them are fixed.
    if not any(isinstance(lookup(layer, mask), Tensor) for mask in found.masks):
        within = found.live & allowed
    elif declared:
        within = allowed
    else:
        within = np.ones_like(allowed)
    return Route(
        layer,
        within,
        found.masks,
        declared=declared,
        direct=found.direct,
        computes_weight=found.computes_weight,
        holes_get_gradients=found.holes_get_gradients,
    )


def _read_shapes(model: nn.Module, shapes: Any) -> dict[nn.Module, np.ndarray]:
    """The user's `shapes`, as a boolean mask of (*kernel_size) for each layer."""
    if not isinstance(shapes, Mapping):
        raise TypeError(f"shapes must map the names of layers to shapes; got {type(shapes).__name__}")
    modules = model.named_modules(remove_duplicate=False)
    convs: dict[str, Any] = {name: module for name, module in modules if layers.is_stock_conv(module)}
    masks = {}
    for name, given in shapes.items():
        if name not in convs:
            raise ValueError(f"shapes names {name!r}, but the stock convolutions are {list(convs)}")
        shape = given if isinstance(given, Shape) else Shape.from_mask(given)
        frame = convs[name].kernel_size
        try:
            framed = shape if shape.kernel_size == frame else Shape(shape.offsets, frame)
        except ValueError:
            raise ValueError(f"layer {name!r} has a kernel of {frame}, which cannot hold {shape!r}") from None
        masks[convs[name]] = framed.mask
    return masks


def _time_call(model: nn.Module, example: Any, backward: bool) -> float:
    """The seconds of one call of the model."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    start = time.perf_counter()
    with torch.set_grad_enabled(backward):
        if isinstance(example, Mapping):
            result = model(**example)
        elif isinstance(example, tuple):
            result = model(*example)
        else:
            result = model(example)
        if backward:
            outputs = [
                leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.requires_grad
            ]
            if not outputs:
                raise ValueError("backward=True needs a model whose output has a gradient")
            torch.autograd.grad(outputs, trainable, list(map(torch.ones_like, outputs)), allow_unused=True)
    for device in {parameter.device for parameter in model.parameters() if not parameter.is_cpu}:
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start
