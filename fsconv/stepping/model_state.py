"""Notices when a model is no longer the one that a Stepper has copied its weights from."""

import operator
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn


def named_tensors(model: nn.Module, conditions: Sequence[Any]) -> dict[str, Tensor]:
    """All tensors besides the input that a call reads, by the names that messages give them."""
    arguments = {f"example_input[{index}]": value for index, value in enumerate(conditions, start=1)}
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    return tensors | dict(model.named_parameters()) | dict(model.named_buffers())


class ModelState:
    """The weights, buffers, conditions and modes of a model at one time.

    Args:
        model, conditions: What to watch.
        after_call: `named_tensors` of a copy that has been called. A masked layer may zero its holes in each
            call, which is no change.
    """

    def __init__(self, model: nn.Module, conditions: Sequence[Any], after_call: dict[str, Tensor]) -> None:
        self._model = model
        self._conditions = conditions
        self._modules = list(model.modules())
        self._modes = [module.training for module in self._modules]
        self._accepted: dict[str, list[Tensor]] = {}
        for name, tensor in named_tensors(model, conditions).items():
            called = after_call[name] if name in after_call else tensor.detach().clone()
            self._accepted[name] = [called] if _equal(tensor, called) else [called, tensor.detach().clone()]
        tables = (table for module in self._modules for table in (module._parameters, module._buffers))
        self._entries = [table.values() for table in tables if table]  # these views follow their tables
        self._held: list[Any] = []  # the entries when the values were last compared
        self._counted: list[Tensor] = []  # those tensors whose writes torch counts
        self._versions: list[int] | None = None  # their counts then. The first check compares the values

    def check(self) -> None:
        """Raises RuntimeError if something has changed. It reads values only after torch has seen a write."""
        if [module.training for module in self._modules] != self._modes:
            raise RuntimeError("train() or eval() was called after this Stepper was built; build a new one")
        held = list(chain(self._conditions, *self._entries))
        if self._read_versions() == self._versions and all(map(operator.is_, held, self._held)):
            return
        for name, tensor in named_tensors(self._model, self._conditions).items():
            if not any(_equal(tensor, accepted) for accepted in self._accepted.get(name, [])):
                raise RuntimeError(f"{name} has changed since this Stepper was built; build a new one")
        self._held = held
        self._counted = [value for value in held if isinstance(value, Tensor) and not value.is_inference()]
        self._versions = self._read_versions()

    def _read_versions(self) -> list[int]:
        return [tensor._version for tensor in self._counted]


def _equal(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return torch.equal(first, second) or torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
