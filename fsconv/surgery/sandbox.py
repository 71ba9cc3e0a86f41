"""Running a user's model without leaving a trace on it."""

import copy
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fsconv.surgery.layers import private_randomness


@contextmanager
def sandbox(model: nn.Module) -> Iterator[None]:
    """Inside, each module holds copies of its attributes. Afterwards it has its own again.

    The modules themselves stay, because a deep copy of the model would not do: a lambda in the copy still
    calls the original's layers. The random generators are put back too.
    """
    modules = python_modules(model)
    originals = [(module, type(module), dict(vars(module))) for module in modules]
    memo: dict[int, Any] = {id(module): module for module in modules}
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(private_randomness(model))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and importing it takes seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module, kind, attributes in originals:
            stack.callback(_restore, module, kind, attributes)
            vars(module).update({name: copy_of(value, memo) for name, value in attributes.items()})
        yield


def python_modules(model: nn.Module) -> list[nn.Module]:
    """The model's modules, without scripted ones, whose calls cannot be seen."""
    return [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]


def copy_of(value: Any, memo: dict[int, Any]) -> Any:
    """A deep copy, or the value itself if it has none, as a lock or an open file has not."""
    if isinstance(value, (bool, int, float, str, type(None))):
        return value
    known = len(memo)
    try:
        with _CopyingWithoutHistory():
            return copy.deepcopy(value, memo)
    except Exception:  # an object can refuse in any way
        while len(memo) > known:
            memo.popitem()  # half-made copies
    if type(value) in (list, tuple):
        return type(value)(copy_of(item, memo) for item in value)
    if isinstance(value, dict):
        partial_copy = copy.copy(value)
        partial_copy.update({key: copy_of(item, memo) for key, item in value.items()})
        return partial_copy
    return value


def call_with_example(model: nn.Module, example: Any) -> Any:
    """Calls the model on a tensor, a tuple of arguments or a dict of keywords."""
    while isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        model = model.module  # the wrapper would wait for other processes, or run in other threads
    example = copy_of(example, {})  # the model may write to its input
    if isinstance(example, Mapping):
        return model(**example)
    if isinstance(example, tuple):
        return model(*example)
    return model(example)


class _CopyingWithoutHistory(TorchFunctionMode):
    """Lets `deepcopy` take tensors that have a history, such as a pruned layer's weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _restore(module: nn.Module, kind: type, attributes: dict[str, Any]) -> None:
    vars(module).clear()
    vars(module).update(attributes)
    if type(module) is not kind:  # a lazy layer changes its class in its first call
        module.__class__ = kind
