"""Eager calls that have been checked before, so that a repeat of one goes straight to its kernel.

Resolving and checking the arguments takes longer than a small layer does. But its outcome depends only on the
arguments that are no tensors, and on what `torch_internals.likeness_check` compares of the tensors. A history
holds that outcome, and no tensor.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from fsconv import torch_internals
from fsconv.conv_params import check_cache_key
from fsconv.ops.arguments import ConvArgs
from fsconv.ops.registry import Op

MAX_CALLS_IN_HISTORY = 8  # they differ in little more than the weight's size, the layout and the dtype


class CheckedCall(NamedTuple):
    is_alike: Callable[..., bool]
    op: Op
    args: ConvArgs


class History:
    """The latest calls that had the same settings and the same size of input."""

    def __init__(self) -> None:
        # A tuple is replaced and never changed, so that another thread can be reading it.
        self._calls: tuple[CheckedCall, ...] = ()

    def repeat(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        """The op's result, if a call on such tensors is known; otherwise None."""
        for is_alike, op, args in self._calls:
            if is_alike(x, weight) if bias is None else is_alike(x, weight, bias):
                return op.call_directly(x, weight, bias, args)
        return None

    def add(self, op: Op, x: Tensor, weight: Tensor, bias: Tensor | None, args: ConvArgs) -> None:
        """Remember a call of the op, unless the tensors need the dispatcher."""
        tensors = (x, weight) if bias is None else (x, weight, bias)
        if not torch_internals.can_bypass_dispatcher(tensors):
            return
        if is_alike := torch_internals.likeness_check(tensors):
            call = CheckedCall(is_alike, op, args._replace(prepared=op.prepare(x, weight, bias, args)))
            self._calls = (call, *self._calls[: MAX_CALLS_IN_HISTORY - 1])


def history_of(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> History | None:
    """The history of calls like this one, or None if something watches it or may change how it runs.

    Args:
        x, weight, bias: The call's tensors, as the user gave them.
        settings: All that decides the call apart from them: which function it is, and its other arguments.
    """
    if torch_internals.is_watched((x, weight, bias)):
        return None
    if torch_internals.is_any_autocast_enabled() or torch_internals.forward_mode_active():
        return None
    try:
        return _history(x.shape, bias is None, *settings)
    except (AttributeError, TypeError, RuntimeError):  # no dense tensor, or a list or tensor as a setting
        return None


@lru_cache(maxsize=1024, typed=True)
def _history(*key: Hashable) -> History:
    check_cache_key(key)
    return History()
