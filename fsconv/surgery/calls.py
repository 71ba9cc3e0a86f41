"""Calls of torch's convolution functions: catching them, and reading their arguments."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fsconv.functional import CONV, CONV_TRANSPOSE, STOCK_CONV, STOCK_TRANSPOSE
from fsconv.shape import Ints, per_axis
from fsconv.surgery.masks import used_taps
from fsconv.torch_internals import saved_tensor_hooks

SHAPED_FUNCTION: dict[Callable[..., Tensor], Callable[..., Tensor]] = {
    **{STOCK_CONV[rank]: CONV[rank] for rank in CONV},
    **{STOCK_TRANSPOSE[rank]: CONV_TRANSPOSE[rank] for rank in CONV},
}

_OPTION_NAMES = ("stride", "padding", "dilation", "groups")
_TRANSPOSED_OPTION_NAMES = ("stride", "padding", "output_padding", "groups", "dilation")


class Interception(TorchFunctionMode):
    """Hands each call of torch's convolution functions to `handler(function, *args, **kwargs)`."""

    def __init__(self, handler: Callable[..., Tensor]) -> None:
        super().__init__()
        self.handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in SHAPED_FUNCTION:
            return self.handler(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def interception_in_forward(handler: Callable[..., Tensor]) -> Interception:
    """An interception for one call of a module. It leaves the convolutions of a checkpoint inside to torch.

    The backward pass runs those again, outside the module's call, and they must save the same tensors then.
    """
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return Interception(handler)
    hooks_outside = saved_tensor_hooks()

    def unless_checkpointed(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if saved_tensor_hooks() != hooks_outside:
            return function(*args, **kwargs)
        return handler(function, *args, **kwargs)

    return Interception(unless_checkpointed)


class PatchedForward(partial[Any]):
    """`partial(function, module)` as a module's `forward`. Exporters and trainers read its argument names."""

    @property
    def __signature__(self) -> inspect.Signature:
        (module,) = self.args
        return inspect.signature(MethodType(type(module).forward, module))


class CallOptions(NamedTuple):
    """The arguments of a convolution that follow its bias, with one entry for each axis."""

    stride: Ints
    padding: Ints | str
    dilation: Ints
    output_padding: Ints
    groups: int
    transposed: bool

    def keywords(self) -> dict[str, Any]:
        """These options as torch's function takes them."""
        names = _TRANSPOSED_OPTION_NAMES if self.transposed else _OPTION_NAMES
        return {name: getattr(self, name) for name in names}


class Operand(NamedTuple):
    """A tensor without its values."""

    size: Ints
    strides: Ints
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Operand":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad)

    def random(
        self, generator: torch.Generator, mask: np.ndarray | None = None, zero_share: float = 0
    ) -> Tensor:
        """A tensor like it, with random values.

        They are 0 where `mask`, over the last axes, is False. So is about `zero_share` of the others.
        """
        span = 1 + sum((side - 1) * stride for side, stride in zip(self.size, self.strides, strict=True))
        values = torch.rand(span, generator=generator, device=self.device).sub_(0.5).to(self.dtype)
        if zero_share:
            values.mul_(torch.rand(span, generator=generator, device=self.device) >= zero_share)
        if mask is not None:
            # An expanded axis repeats its first entry, and torch refuses to write to the repeats.
            distinct = [side if stride else 1 for side, stride in zip(self.size, self.strides, strict=True)]
            first_entries = mask[tuple(slice(side) for side in distinct[-mask.ndim :])]
            values.as_strided(distinct, self.strides).mul_(values.new_tensor(first_entries))
        return values.as_strided(self.size, self.strides).detach()


class Call(NamedTuple):
    """One convolution, without its values: all that its time depends on."""

    function: Callable[..., Tensor]
    input: Operand
    weight: Operand
    bias: Operand | None
    options: CallOptions
    autocast: torch.dtype | None
    zero_share: float  # of the weights outside the holes. The Winograd kernel declines a weight with zeros

    @classmethod
    def of(
        cls, function: Any, input: Tensor, weight: Tensor, bias: Tensor | None, options: CallOptions
    ) -> "Call":
        device = input.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        operands = Operand.of(input), Operand.of(weight), None if bias is None else Operand.of(bias)
        return cls(function, *operands, options, autocast, _zero_share(weight))


def _zero_share(weight: Tensor) -> float:
    """Rounded down to a power of two, so that layers that are pruned alike are timed once."""
    in_used_taps = math.prod(weight.shape[:2]) * int(used_taps(weight, weight.shape[2:]).sum())
    zeros = in_used_taps - int(weight.count_nonzero())
    return 2.0 ** math.floor(math.log2(zeros / in_used_taps)) if zeros else 0.0


def read_options(rank: int, transposed: bool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallOptions:
    """Names the arguments that followed the bias in a call, and fills in torch's defaults."""
    names = _TRANSPOSED_OPTION_NAMES if transposed else _OPTION_NAMES
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    padding = given.get("padding", 0)
    return CallOptions(
        stride=per_axis(given.get("stride", 1), rank, "stride", minimum=1),
        padding=padding if isinstance(padding, str) else per_axis(padding, rank, "padding", minimum=0),
        dilation=per_axis(given.get("dilation", 1), rank, "dilation", minimum=1),
        output_padding=per_axis(given.get("output_padding", 0), rank, "output_padding", minimum=0),
        groups=given.get("groups", 1),
        transposed=transposed,
    )
