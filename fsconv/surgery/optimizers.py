"""Keeps optimizers that exist already in step with a changed model.

Nothing leads from a Parameter to its optimizers, so they are looked up among the objects of the process.
An optimizer that was missed would go on stepping a weight that no layer uses, without any error.
"""

import gc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer


class Successor(NamedTuple):
    """The Parameter that takes another's place."""

    parameter: nn.Parameter
    # Turns a tensor of the old size, such as a momentum, into one of the new size. None starts afresh.
    resize: Callable[[Tensor], Tensor] | None


@torch.no_grad()
def replace_parameters(successors: Mapping[Tensor, Successor]) -> None:
    """Puts each successor in its predecessor's place in every optimizer, with its gradient and state."""
    if not successors:
        return
    for old, (new, resize) in successors.items():
        if old.grad is not None and resize is not None:
            new.grad = torch.empty_like(new).copy_(resize(old.grad))
    for optimizer in _all_optimizers():
        placed: set[Tensor] = set()
        for group in optimizer.param_groups:
            _replace_in_group(group, successors, placed)
        if placed and isinstance(optimizer, LBFGS):  # its history and its count span all of its parameters
            optimizer.state.clear()
            optimizer._numel_cache = None
        for old in successors.keys() & optimizer.state.keys():
            state = _resized_state(optimizer.state.pop(old), old, successors[old])
            if state:
                optimizer.state[successors[old].parameter] = state


@torch.no_grad()
def clear_holes(holes: Mapping[Tensor, np.ndarray]) -> None:
    """Zeroes the gradient and the momentum of each weight in its holes, which they would fill again."""
    if not holes:
        return
    optimizers = _all_optimizers()
    for weight, mask in holes.items():
        states = [value for optimizer in optimizers for value in optimizer.state.get(weight, {}).values()]
        for value in [weight.grad, *states]:
            if isinstance(value, Tensor) and value.shape == weight.shape:
                value.masked_fill_(torch.tensor(mask, device=value.device), 0)


def parameters_with_fixed_state() -> set[Tensor]:
    """Those for which a running optimizer holds a state that cannot be resized element by element."""
    found: set[Tensor] = set()
    for optimizer in _all_optimizers():
        if isinstance(optimizer, LBFGS) and optimizer.state:
            found.update(optimizer.param_groups[0]["params"])
        for parameter, state in optimizer.state.items():
            if isinstance(parameter, Tensor) and not _is_elementwise(state, parameter):
                found.add(parameter)
    return found


def _is_elementwise(state: dict[str, Any], parameter: Tensor) -> bool:
    return all(value.shape == parameter.shape for value in _arrays(state).values())


def _arrays(state: dict[str, Any]) -> dict[str, Tensor]:
    return {key: value for key, value in state.items() if isinstance(value, Tensor) and value.ndim > 0}


def _all_optimizers() -> list[Optimizer]:
    # `isinstance` would ask each object for its class, which wakes lazy proxies.
    found = [item for item in gc.get_objects() if issubclass(type(item), Optimizer)]
    return [optimizer for optimizer in found if {"state", "param_groups"} <= vars(optimizer).keys()]


def _replace_in_group(
    group: dict[str, Any], successors: Mapping[Tensor, Successor], placed: set[Tensor]
) -> None:
    """`placed` holds the successors met so far: one weight can follow several, as after `weight_norm`."""
    for index in reversed(range(len(group["params"]))):
        successor = successors.get(group["params"][index])
        if successor is None:
            continue
        if successor.parameter not in placed:
            group["params"][index] = successor.parameter
            placed.add(successor.parameter)
        else:
            del group["params"][index]
            if "param_names" in group:
                del group["param_names"][index]


def _resized_state(state: dict[str, Any], old: Tensor, successor: Successor) -> dict[str, Any]:
    """Empty if the state is not element by element, as Adafactor's is not; the optimizer then starts anew."""
    if successor.resize is None or not _is_elementwise(state, old):
        return {}
    for key, value in _arrays(state).items():
        # Fused optimizers need the state in the Parameter's own layout.
        resized = torch.empty_like(successor.parameter, dtype=value.dtype, device=value.device)
        state[key] = resized.copy_(successor.resize(value))
    return state
