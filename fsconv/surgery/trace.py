"""Follows one call of a model: which conv feeds which, and how far each one's input has been pooled."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fsconv.modules import ShapedLayer
from fsconv.shape import Ints, per_axis
from fsconv.surgery.layers import FUSED
from fsconv.torch_internals import tree_leaves

# A map that changes size by less than this was padded or cropped, and not resampled.
_RESAMPLED = 1.75


@dataclass(frozen=True, eq=False)
class Visit:
    """The first call of a conv."""

    layer: Any
    parent: Visit | None  # the last conv with a spatial kernel on the deepest path to here
    depth: int
    stride: Ints  # cells of the first conv's input to one cell of this one's
    size: Ints  # of its input, without padding
    padded: tuple[tuple[int, int], ...]  # what F.pad put around its input just before

    @property
    def step(self) -> Ints:
        """Cells of the first conv's input between two neighbouring taps."""
        return tuple(s * d for s, d in zip(self.stride, self.layer.dilation, strict=True))


@dataclass(frozen=True)
class _Origin:
    """Where a tensor came from. `size` is what it was when `stride` was last known."""

    conv: Visit | None
    stride: Ints
    size: Ints

    def resized(self, size: Ints) -> _Origin:
        """Accounts for whatever else changed the size: adaptive pools, interpolation, slices."""
        stride = list(self.stride)
        for axis, (old, new) in enumerate(zip(self.size, size, strict=True)):
            if old >= _RESAMPLED * new:
                stride[axis] *= round(old / new)
            elif new >= _RESAMPLED * old:
                stride[axis] = max(stride[axis] // round(new / old), 1)
        return _Origin(self.conv, tuple(stride), size)

    def strided(self, stride: Ints, size: Ints) -> _Origin:
        # What a conv pads beyond its input's size is cropped next, which is no resampling.
        size = tuple(min(new, -(-old // s)) for new, old, s in zip(size, self.size, stride, strict=True))
        return _Origin(self.conv, tuple(a * b for a, b in zip(self.stride, stride, strict=True)), size)


class _Tracer(TorchFunctionMode):
    """Passes an `_Origin` from the inputs of every torch function to its outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.visits: dict[nn.Module, Visit] = {}
        self.start: _Origin | None = None
        self.origins = WeakIdKeyDictionary()
        self.pads = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "pad":
            self.pads[result] = args[1] if len(args) > 1 else kwargs["pad"]
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x in self.origins]
        outputs = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        if not inputs or not outputs:
            return result
        # Where branches join, the result continues the deepest one.
        main_input = max(inputs, key=lambda x: (_depth(self.origins[x].conv), x.numel()))
        origin = self.origins[main_input]
        rank = len(origin.size)
        if re.match(f"(max|avg)_pool{rank}d", name):
            given = dict(zip(("input", "kernel_size", "stride"), args, strict=False)) | kwargs
            stride = per_axis(given.get("stride") or given["kernel_size"], rank, "stride", minimum=1)
            origin = origin.resized(tuple(main_input.shape[-rank:]))
            origin = origin.strided(stride, outputs[0].shape[-rank:])
        for output in outputs:
            self.origins[output] = origin
        return result

    def after_conv(self, layer: Any, args: Any, kwargs: Any, output: Any) -> None:
        """A forward hook that records the call, and the origin of its output."""
        input = tree_leaves((args, kwargs))[0]
        rank = len(layer.kernel_size)
        if self.start is None and input.ndim != rank + 2:
            raise ValueError(f"the first convolution was given {tuple(input.shape)}, which has no batch axis")
        padded = self._padding_of(input, rank)
        size = tuple(length - sum(pair) for length, pair in zip(input.shape[-rank:], padded, strict=True))
        if self.start is None:
            self.start = _Origin(None, (1,) * rank, size)
        if rank != len(self.start.size) or not isinstance(output, Tensor):
            return

        origin = self.origins.get(input, self.start).resized(size)
        visit = Visit(layer, origin.conv, _depth(origin.conv) + 1, origin.stride, size, padded)
        visit = self.visits.setdefault(layer, visit)
        output_size = tuple(output.shape[-rank:])
        origin = origin.strided(layer.stride, output_size)
        if isinstance(layer, FUSED):
            origin = replace(origin, size=size).strided(layer.pool, output_size)
        self.origins[output] = replace(origin, conv=visit) if max(layer.kernel_size) > 1 else origin

    def _padding_of(self, tensor: Tensor, rank: int) -> tuple[tuple[int, int], ...]:
        """The cells (before, after) on each axis, if the tensor is a result of `F.pad`."""
        sides = list(self.pads.get(tensor, ()))  # from the last axis backward, and maybe not for all
        sides += [0] * (2 * rank - len(sides))
        return tuple((sides[2 * axis], sides[2 * axis + 1]) for axis in reversed(range(rank)))


def convs(model: nn.Module) -> dict[Any, str]:
    """The model's convolutions, other than the transposed ones, and their names."""
    kinds = (nn.Conv1d, nn.Conv2d, nn.Conv3d, ShapedLayer)
    return {m: name for name, m in model.named_modules() if isinstance(m, kinds) and not m.transposed}


def trace(model: nn.Module, call: Callable[[], Any]) -> list[Visit]:
    """The convs that have as many axes as the first one, in the order in which `call` runs them."""
    tracer = _Tracer()
    with ExitStack() as stack:
        for layer in convs(model):
            stack.callback(layer.register_forward_hook(tracer.after_conv, with_kwargs=True).remove)
        with tracer:
            call()
    return list(tracer.visits.values())


class _Reached(Exception):
    """Ends a call of the model early, and carries a layer's input out of it."""


@contextmanager
def input_of(model: nn.Module, layer: nn.Module) -> Iterator[Callable[[Tensor], Tensor]]:
    """A function that runs the model on a batch only as far as `layer`, and returns that layer's input."""

    def stop(_: nn.Module, args: Any, kwargs: Any) -> None:
        raise _Reached(tree_leaves((args, kwargs))[0])

    def run(batch: Tensor) -> Tensor:
        try:
            model(batch)
        except _Reached as reached:
            return reached.args[0]
        raise ValueError("the model does not run the same convolutions for all samples")

    with layer.register_forward_pre_hook(stop, with_kwargs=True):
        yield run


@contextmanager
def observing(model: nn.Module) -> Iterator[None]:
    """Runs in eval mode without gradients, so that batch norms learn nothing from the samples."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _depth(visit: Visit | None) -> int:
    return 0 if visit is None else visit.depth
