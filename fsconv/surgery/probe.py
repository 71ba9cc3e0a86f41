"""Finds a stock layer's holes: the taps that stay zero whatever its parameters hold."""

import inspect
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from fsconv.surgery.layers import STOCK, clone, private_randomness, stock_class
from fsconv.surgery.route import Interception, lookup, uninstall, union

# (training, factor): the same values with both signs expose a ReLU, and the scales a threshold. A positive
# factor draws new values.
_TRIALS = ((True, 1.0), (False, -1.0), (True, 2.0**-8), (False, 2.0**6))


class Unconvertible(Exception):
    """The layer stays as it is; the message says why."""


@dataclass(frozen=True)
class Findings:
    live: np.ndarray  # (*kernel_size): False at the holes
    weight: Tensor  # what the convolution is given today
    source: str  # what makes the holes, or why there are none
    masks: tuple[str, ...] = ()  # the attributes that the holes depend on
    direct: bool = False  # the layer convolves only through the stock `_conv_forward`
    # Set only if the layer is exactly a stock layer with its weight times this boolean mask.
    pattern: Tensor | None = None


@dataclass(frozen=True)
class _Call:
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    options: dict[str, Any]
    output: Tensor


def examine(layer: Any) -> Findings:
    hooks = [hook for hook in layer._forward_pre_hooks.values() if _sets_weight(hook)]
    pruned = (
        len(hooks) == 1 and isinstance(hooks[0], prune.BasePruningMethod) and hasattr(layer, "weight_mask")
    )
    if type(layer) not in STOCK or (hooks and not pruned):
        with private_randomness(layer), torch.inference_mode(False), torch.enable_grad():
            try:
                return _probe(_disposable(layer))
            except Unconvertible:
                raise
            except Exception as error:  # a subclass can fail in any way
                raise Unconvertible(f"probing a copy raised {type(error).__name__}: {error}") from error
    direct = not layer.transposed
    if not pruned:
        weight = layer.weight.detach()
        everywhere = weight.new_ones((), dtype=torch.bool).expand_as(weight)
        return Findings(np.ones(layer.kernel_size, bool), weight, "no mask", (), direct, everywhere)
    mask = layer.weight_mask
    live, pattern = union(mask, layer.kernel_size), mask.bool()
    source = "pruned, but some channel uses every tap" if live.all() else "pruned"
    weight = layer.weight_orig.detach() * mask  # `layer.weight` is stale after an optimizer's step
    return Findings(
        live, weight, source, ("weight_mask",), direct, pattern if pattern.eq(mask).all() else None
    )


def has_own_hooks(layer: nn.Module) -> bool:
    others = layer._forward_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return bool(others) or not all(map(_sets_weight, layer._forward_pre_hooks.values()))


def _sets_weight(hook: Any) -> bool:
    return isinstance(hook, prune.BasePruningMethod) or type(hook).__module__.startswith("torch.nn.utils.")


def _disposable(layer: nn.Module) -> Any:
    """A copy without the user's hooks, which a probe must not fire."""
    memo: dict[int, Any] = {}
    for module in layer.modules():
        for hooks in (module._forward_hooks, module._backward_hooks, module._backward_pre_hooks):
            memo[id(hooks)] = OrderedDict()
        hooks = module._forward_pre_hooks
        memo[id(hooks)] = OrderedDict((key, hook) for key, hook in hooks.items() if _sets_weight(hook))
    copy = clone(layer, memo)
    uninstall(copy)
    return copy


def _probe(layer: Any) -> Findings:
    """Calls a disposable layer with its own and with random parameters, and watches the weight it uses."""
    frame = layer.kernel_size
    masks = {name: value.clone() for name, value in _mask_candidates(layer).items()}
    learnt = [
        p.requires_grad_() for name, p in layer.named_parameters() if name not in masks and _can_learn(p)
    ]
    margin = 2 + max(layer._reversed_padding_repeated_twice)
    size = [d * (k - 1) + margin for k, d in zip(frame, layer.dilation, strict=True)]
    x = 64 * torch.randn(2, layer.in_channels, *size, device=learnt[0].device, dtype=learnt[0].dtype)

    calls, direct, _ = _run(layer, x)
    weight = calls[0].weight.detach().clone()
    live = np.logical_or.reduce([union(call.weight, frame) for call in calls])
    patterns: list[Tensor] = []
    plain = True
    for trial, (training, factor) in enumerate(_TRIALS):
        if live.all() and not plain:
            break
        _randomise(learnt, factor)
        calls, through, output = _run(layer.train(training), x)
        patterns += [call.weight.detach().bool() for call in calls]
        live = np.logical_or.reduce([live, *(union(pattern, frame) for pattern in patterns[-len(calls) :])])
        if trial == 0 and not live.all() and _holes_learn(calls, live, learnt):
            raise Unconvertible("gradients reach the weights under its mask")
        direct, plain = direct and through, plain and _is_plain(layer, x, calls, output)

    steady = all(torch.equal(pattern, patterns[0]) for pattern in patterns[1:])
    live, source, causes = _explain(layer, masks, live, steady)
    return Findings(live, weight, source, causes, direct, patterns[0] if plain and steady else None)


@torch.no_grad()
def _randomise(parameters: list[Tensor], factor: float) -> None:
    for p in parameters:
        if factor > 0:
            p.uniform_(-1, 1)
            p.add_(p.sgn())  # away from 0, which would pass for a hole
        p.mul_(factor)


def _explain(
    layer: Any, masks: dict[str, Tensor], seen: np.ndarray, steady: bool
) -> tuple[np.ndarray, str, tuple[str, ...]]:
    """The live taps, what makes the holes, and its attributes. `seen` are the taps that were ever non-zero,
    and `steady` says that the zeros never moved; without a mask to show for them, only that makes holes."""
    constant = {name: mask for name, mask in masks.items() if torch.equal(mask, lookup(layer, name))}
    unions = {name: union(mask, seen.shape) for name, mask in constant.items()}
    if applied := {name: taps for name, taps in unions.items() if not taps.all() and not seen[~taps].any()}:
        return np.logical_and.reduce([*applied.values()]), f"masked by {', '.join(applied)}", tuple(applied)
    if seen.all() or not steady:
        return (
            np.ones_like(seen),
            "no tap is masked out in every channel and mode" if masks else "no mask",
            (),
        )
    if parametrize.is_parametrized(layer):
        names = tuple(f"parametrizations.{name}" for name in layer.parametrizations)
        return seen, "masked by a parametrization", names
    return seen, "masked by its own forward", ()


def _can_learn(parameter: Tensor) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()


def _mask_candidates(layer: Any) -> dict[str, Tensor]:
    """The tensors that don't learn, hold a zero and broadcast to a weight's frame."""
    found = dict(layer.named_buffers())
    for prefix, module in layer.named_modules():
        # A frozen weight may thaw, and a pruned layer's `weight` is a result, so these go by their names.
        attributes = [*vars(module).items(), *module.named_parameters(recurse=False)]
        found |= {
            f"{prefix}.{name}".lstrip("."): value for name, value in attributes if "mask" in name.lower()
        }
    return {
        name: value
        for name, value in found.items()
        if isinstance(value, Tensor)
        and not value.requires_grad
        and all(n in (1, k) for n, k in zip(value.shape[::-1], layer.kernel_size[::-1], strict=False))
        and not value.all()
    }


def _run(layer: Any, x: Tensor, forward: Any = None) -> tuple[list[_Call], bool, Any]:
    """The convolutions of the layer's frame in one call, whether they were all direct, and the output."""
    calls: list[_Call] = []
    direct = []
    stock = stock_class(layer)
    order = ["groups", "dilation"] if layer.transposed else ["dilation", "groups"]
    names = ["stride", "padding", *["output_padding"] * layer.transposed, *order]

    def record(
        function: Any, input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        # An empty batch gives the output's size at no cost.
        size = function(input[:0], weight.detach(), None, *args, **kwargs).shape[1:]
        output = torch.randn(len(input), *size, device=input.device, dtype=input.dtype)
        given = {"padding": 0, "output_padding": 0} | dict(zip(names, args, strict=False)) | kwargs
        options = {name: np.broadcast_to(given.get(name, 1), len(size) - 1).tolist() for name in names}
        if weight.shape[2:] == layer.kernel_size:
            calls.append(_Call(input, weight, bias, options, output))
        return output

    def conv_forward(*args: Any, **kwargs: Any) -> Tensor:
        direct.append(True)
        return stock._conv_forward(layer, *args, **kwargs)

    if type(layer)._conv_forward is stock._conv_forward:
        layer._conv_forward = conv_forward
    try:
        with Interception(record):
            output = layer(x.clone()) if forward is None else forward(layer, x)
    finally:
        vars(layer).pop("_conv_forward", None)
    if not calls:
        raise Unconvertible("its forward calls none of torch's convolution functions with its kernel")
    return calls, len(direct) == len(calls), output


def _holes_learn(calls: list[_Call], live: np.ndarray, learnt: list[Tensor]) -> bool:
    """Whether the mask is straight-through. A layer that wipes its holes at each call keeps nothing there."""
    holes = torch.as_tensor(~live, device=learnt[0].device)
    weights = [call.weight for call in calls if call.weight.requires_grad]
    slopes = [holes.to(weight.dtype).expand_as(weight) for weight in weights]
    grads = (
        torch.autograd.grad(weights, learnt, slopes, allow_unused=True) if weights else [None] * len(learnt)
    )
    return any(grad is not None and bool((grad * p).any()) for grad, p in zip(grads, learnt, strict=True))


def _is_plain(layer: Any, x: Tensor, calls: list[_Call], output: Any) -> bool:
    """Whether the call was the stock layer's, but for zeros in the weight."""
    stock = stock_class(layer)
    call, (usual,) = calls[0], _run(layer, x, stock.forward)[0]
    raw = [p for p in layer.parameters() if p is not layer.bias]
    arguments = [len(inspect.signature(kind.forward).parameters) for kind in (type(layer), stock)]
    return (
        len(calls) == len(raw) == 1
        and arguments[0] <= arguments[1]
        and output is call.output
        and output._version == 0
        and call.options == usual.options
        and call.bias is layer.bias
        and torch.equal(call.input, usual.input)
        and raw[0].shape == call.weight.shape
        and torch.equal(call.weight, raw[0].detach() * call.weight.detach().bool())
    )
