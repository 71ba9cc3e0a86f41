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
from torch.optim import Optimizer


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
    arrays = {key: value for key, value in state.items() if isinstance(value, Tensor) and value.ndim > 0}
    if successor.resize is None or any(value.shape != old.shape for value in arrays.values()):
        return {}
    for key, value in arrays.items():
        # Fused optimizers need the state in the Parameter's own layout.
        resized = torch.empty_like(successor.parameter, dtype=value.dtype, device=value.device)
        state[key] = resized.copy_(successor.resize(value))
    return state
