"""`convert` and `plan_conversion`."""

import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from fsconv.surgery import layers, optimizers
from fsconv.surgery.decisions import Decision, decide
from fsconv.surgery.plan import Plan
from fsconv.surgery.replacing import replace_layers, update_optimizers
from fsconv.surgery.route import Route, install, route_of, routes_of, uninstall
from fsconv.surgery.sandbox import sandbox
from fsconv.surgery.timing import time_model

_TIMED_ROUNDS = 3


def convert(
    model: nn.Module,
    shapes: Mapping[str, Any] | None = None,
    zeros: bool = False,
    compact: bool = False,
    *,
    example_input: Any = None,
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
        example_input: A tensor, a tuple of arguments or a dict of keywords, of the sizes that you will use.
            The model is watched while it runs on it, which finds masks wherever they are applied. Every
            convolution, with holes or without, is then timed both ways and converted only if it gains.

    Returns:
        The model, or its replacement if the model is itself a layer that was packed.
    """
    # Every layer is decided before any is changed, so that an error leaves the model as it was.
    decisions = decide(model, shapes, zeros, compact, example_input)
    # A layer that lost its timing is no cause for a warning, which a filter could turn into an error.
    if all(decision.plan.action == "leave" and not decision.plan.inference for decision in decisions):
        message = f"fsconv.convert converted nothing: {_main_reasons(decisions)}"
        if example_input is None:
            message += ". With example_input it finds more masks, and takes plain layers too"
        warnings.warn(message, stacklevel=2)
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
        example_input: As for `convert`. The whole model is timed on it too, as it is and converted.
        shapes: As for `convert`.
        zeros: As for `convert`.
        compact: As for `convert`.
        backward: Times the whole model's backward pass as well as its forward pass.
    """
    decisions = decide(model, shapes, zeros, compact, example_input)
    entries = tuple(decision.plan for decision in decisions)
    if example_input is None:
        return Plan(entries)
    before, after = [], []
    for _ in range(_TIMED_ROUNDS):
        with sandbox(model):
            before.append(time_model(model, example_input, backward))
            after.append(time_model(_carry_out(model, decisions), example_input, backward))
    return Plan(entries, min(before), min(after))


def _main_reasons(decisions: list[Decision]) -> str:
    if not decisions:
        return "the model has no convolution"
    reasons = Counter(decision.plan.reason for decision in decisions).most_common(3)
    return "; ".join(f"{reason} ({count} of {len(decisions)})" for reason, count in reasons)


def _carry_out(model: nn.Module, decisions: list[Decision]) -> nn.Module:
    routes: dict[nn.Module, list[Route]] = {}
    for decision in decisions:
        if decision.route is not None:
            routes.setdefault(decision.module, []).append(decision.route)
        elif decision.plan.inference and route_of(decision.module):
            uninstall(decision.module)  # an earlier conversion, which does not pay on this example
    for module in model.modules():
        if module in routes:
            install(routes[module])
        else:
            for route in routes_of(module):  # from an earlier conversion, which had an example
                route.reread()
    return replace_layers(model, [decision.replacement for decision in decisions if decision.replacement])


def _update_optimizers(decisions: list[Decision]) -> None:
    declared_holes: dict[Tensor, np.ndarray] = {}
    for _, _, route, _ in decisions:
        if route is not None and route.declared:
            for weight in layers.weight_parameters(route.layer):
                if weight.shape[2:] == route.within.shape:
                    declared_holes[weight] = ~route.within
    optimizers.clear_holes(declared_holes)
    update_optimizers([decision.replacement for decision in decisions if decision.replacement])
