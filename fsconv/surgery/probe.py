"""Finds a stock layer's holes: the taps that stay zero whatever its parameters hold.

A subclass can mask its weight in any way. So a copy of it is probed: it is called with random parameters,
and the weight that reaches the convolution is recorded.
"""

import inspect
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from fsconv.surgery import layers
from fsconv.surgery.calls import CallOptions, Interception, read_options
from fsconv.surgery.masks import lookup, used_taps
from fsconv.surgery.route import routes_of, uninstall
from fsconv.surgery.saved import SavedTensors


class _Trial(NamedTuple):
    training: bool
    scale: float  # a positive one draws new parameters; -1 negates those of the trial before


# The same values with both signs expose a ReLU on the weight, and the two scales expose a threshold.
TRIALS = (_Trial(True, 1.0), _Trial(False, -1.0), _Trial(True, 2.0**-8), _Trial(False, 2.0**6))


class Unconvertible(Exception):
    """The layer stays as it is; the message says why."""


@dataclass(frozen=True)
class Findings:
    """What `examine` learnt about a layer. `Route` explains the three flags."""

    live: np.ndarray  # (*kernel_size): False at the holes
    weight: Tensor  # what the convolution is given today
    source: str  # what makes the holes, or why there are none
    masks: tuple[str, ...] = ()  # the attributes that the holes depend on
    # Set only if the layer computed exactly a stock convolution with its weight times this boolean mask.
    pattern: Tensor | None = None
    direct: bool = False
    computes_weight: bool = False
    holes_get_gradients: bool = False


@dataclass(frozen=True)
class _Call:
    """One convolution with the layer's kernel size."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    options: CallOptions
    output: Tensor


@dataclass(frozen=True)
class _Run:
    """One call of the layer."""

    calls: list[_Call]
    direct: bool  # all calls came through the stock `_conv_forward`
    output: Any

    def used_taps(self) -> np.ndarray:
        return np.logical_or.reduce([used_taps(call.weight, call.weight.shape[2:]) for call in self.calls])


def examine(layer: Any) -> Findings:
    """Finds the holes of a stock convolution, or of a subclass of one. The layer is not changed."""
    hooks = [hook for hook in layer._forward_pre_hooks.values() if layers.sets_weight(hook)]
    if type(layer) in layers.STOCK and not hooks:
        return _examine_plain(layer)
    only_pruned = (
        len(hooks) == 1 and isinstance(hooks[0], prune.BasePruningMethod) and layers.is_pruned(layer)
    )
    if type(layer) in layers.STOCK and only_pruned:
        return _examine_pruned(layer)
    with layers.private_randomness(layer), torch.inference_mode(False), torch.enable_grad():
        try:
            return _probe(disposable_copy(layer))
        except Unconvertible:
            raise
        except Exception as error:  # a subclass can fail in any way
            raise Unconvertible(f"probing a copy raised {type(error).__name__}: {error}") from error


def disposable_copy(layer: nn.Module) -> Any:
    """A copy without a route, and without the user's hooks, which a probe must not fire."""
    memo: dict[int, Any] = {}
    for module in layer.modules():
        for hooks in (module._forward_hooks, module._backward_hooks, module._backward_pre_hooks):
            memo[id(hooks)] = OrderedDict()
        hooks = module._forward_pre_hooks
        memo[id(hooks)] = OrderedDict((key, hook) for key, hook in hooks.items() if layers.sets_weight(hook))
    for route in routes_of(layer):
        memo[id(route.mask_owner)] = route.mask_owner  # it may be the whole model
    memo.pop(id(layer), None)
    copy = layers.clone(layer, memo)
    uninstall(copy)
    return copy


def _examine_plain(layer: Any) -> Findings:
    weight = layer.weight.detach()
    return Findings(
        live=np.ones(layer.kernel_size, bool),
        weight=weight,
        source="no mask",
        pattern=weight.new_ones((), dtype=torch.bool).expand_as(weight),
        direct=not layer.transposed,
    )


def _examine_pruned(layer: Any) -> Findings:
    mask = layer.weight_mask
    live = used_taps(mask, layer.kernel_size)
    pattern = mask.bool()
    return Findings(
        live=live,
        weight=layer.weight_orig.detach() * mask,  # `layer.weight` is stale after an optimizer's step
        source="pruned, but some channel uses every tap" if live.all() else "pruned",
        masks=("weight_mask",),
        pattern=pattern if pattern.eq(mask).all() else None,
        direct=not layer.transposed,
        computes_weight=True,
    )


def _probe(layer: Any) -> Findings:
    """Calls a disposable layer with its own and with random parameters, and watches the weight it uses."""
    masks = {name: mask.clone() for name, mask in mask_candidates(layer, layer.kernel_size).items()}
    parameters = [
        p.requires_grad_() for name, p in layer.named_parameters() if name not in masks and can_learn(p)
    ]
    input = _example_input(layer, parameters[0])

    # With its own parameters.
    run = _run(layer, input)
    weight = run.calls[0].weight.detach().clone()
    computes_weight = not any(isinstance(call.weight, nn.Parameter) for call in run.calls)
    ever_used = run.used_taps()
    direct = run.direct
    starts_at_zero = is_zero_under_holes(parameters, ~ever_used)

    # With random ones.
    patterns: list[Tensor] = []
    acts_as_stock = True
    holes_get_gradients = False
    saved = SavedTensors()
    for trial in TRIALS:
        if ever_used.all() and not acts_as_stock:
            break
        randomise(parameters, trial.scale)
        with saved:
            run = _run(layer.train(trial.training), input)
        if trial is TRIALS[-1] and not all(_is_in_range(call.weight) for call in run.calls):
            acts_as_stock = False
            continue
        patterns += [call.weight.detach().bool() for call in run.calls]
        ever_used = ever_used | run.used_taps()
        if trial is TRIALS[0] and not ever_used.all():
            holes_get_gradients = _check_hole_gradients(run, ~ever_used, parameters)
        direct = direct and run.direct
        acts_as_stock = acts_as_stock and _acts_as_stock(layer, input, run)

    zeros_stay = all(torch.equal(pattern, patterns[0]) for pattern in patterns[1:])
    live, source, mask_names = _explain(layer, masks, ever_used, zeros_stay)
    if not any(name in masks for name in mask_names):
        # Such holes cannot be followed, and if they open over zeros the weight does not show it.
        holes_get_gradients |= saved.has_read_a_mask() or starts_at_zero
    pattern = patterns[0] if acts_as_stock and zeros_stay else None
    return Findings(live, weight, source, mask_names, pattern, direct, computes_weight, holes_get_gradients)


def is_zero_under_holes(parameters: Sequence[Tensor], holes: np.ndarray) -> bool:
    """Whether a parameter of the holes' kernel size is itself zero in all of them."""
    kernels = [parameter for parameter in parameters if parameter.shape[2:] == holes.shape]
    return any(not used_taps(kernel, holes.shape)[holes].any() for kernel in kernels)


def _is_in_range(weight: Tensor) -> bool:
    """False if large parameters made the weight overflow or vanish, as they do behind an `exp`."""
    return bool(weight.isfinite().all() and weight.any())


def _example_input(layer: Any, parameter: Tensor) -> Tensor:
    """A small batch that the kernel and any padding mode fit. Its large values expose a clamp."""
    margin = 2 + max(layer._reversed_padding_repeated_twice)
    size = [
        dilation * (side - 1) + margin
        for side, dilation in zip(layer.kernel_size, layer.dilation, strict=True)
    ]
    return 64 * torch.randn(2, layer.in_channels, *size, device=parameter.device, dtype=parameter.dtype)


@torch.no_grad()
def randomise(parameters: list[nn.Parameter], scale: float) -> None:
    for parameter in parameters:
        if scale > 0:
            parameter.uniform_(-1, 1)
            parameter.add_(parameter.sgn())  # away from 0, which would pass for a hole
        parameter.mul_(scale)


def _explain(
    layer: Any, masks: dict[str, Tensor], ever_used: np.ndarray, zeros_stay: bool
) -> tuple[np.ndarray, str, tuple[str, ...]]:
    """Returns the live taps, what makes the holes, and the names of the attributes that do.

    Args:
        masks: The candidates, as they were before the trials.
        ever_used: The taps that were not zero in some trial.
        zeros_stay: The zeros were the same in all trials. Without a mask tensor, only that makes them holes.
    """
    applied = applied_masks(layer, masks, ever_used)
    if applied:
        return (
            np.logical_and.reduce(list(applied.values())),
            f"masked by {', '.join(applied)}",
            tuple(applied),
        )
    if ever_used.all() or not zeros_stay:
        reason = "no tap is masked out in every channel and mode" if masks else "no mask"
        return np.ones_like(ever_used), reason, ()
    if parametrize.is_parametrized(layer):
        names = tuple(f"parametrizations.{name}" for name in layer.parametrizations)
        return ever_used, "masked by a parametrization", names
    return ever_used, "masked by its own forward", ()


def applied_masks(owner: nn.Module, masks: dict[str, Tensor], ever_used: np.ndarray) -> dict[str, np.ndarray]:
    """The open taps of those candidates that have not changed, and whose closed taps were never used."""
    applied = {}
    for name, mask in masks.items():
        open_taps = used_taps(mask, ever_used.shape)
        current = lookup(owner, name)
        is_constant = isinstance(current, Tensor) and torch.equal(mask, current)
        if is_constant and not open_taps.all() and not ever_used[~open_taps].any():
            applied[name] = open_taps
    return applied


def can_learn(parameter: Tensor) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()


def mask_candidates(owner: nn.Module, frame: tuple[int, ...], recurse: bool = True) -> dict[str, Tensor]:
    """The tensors that don't learn, hold a zero and broadcast to the kernel size `frame`."""
    found = dict(owner.named_buffers(recurse=recurse))
    for prefix, module in owner.named_modules() if recurse else [("", owner)]:
        # A frozen weight may thaw, and a pruned layer's `weight` is a result, so these go by their names.
        for name, value in [*vars(module).items(), *module.named_parameters(recurse=False)]:
            if "mask" in name.lower() and isinstance(value, Tensor):
                found[f"{prefix}.{name}".lstrip(".")] = value

    def broadcasts(value: Tensor) -> bool:
        trailing_axes = zip(value.shape[::-1], frame[::-1], strict=False)
        return all(size in (1, side) for size, side in trailing_axes)

    return {
        name: value
        for name, value in found.items()
        if not value.requires_grad and broadcasts(value) and not value.all()
    }


def _run(layer: Any, input: Tensor, forward: Any = None) -> _Run:
    """Calls the layer, or `forward(layer, input)`. Its convolutions are recorded, and return noise."""
    calls: list[_Call] = []
    direct_calls = 0
    stock = layers.stock_class(layer)

    def record(
        function: Any, input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        # An empty batch gives the output's size at no cost.
        size = function(input[:0], weight.detach(), None, *args, **kwargs).shape[1:]
        output = torch.randn(len(input), *size, device=input.device, dtype=input.dtype)
        if weight.shape[2:] == layer.kernel_size:
            options = read_options(weight.ndim - 2, "transpose" in function.__name__, args, kwargs)
            calls.append(_Call(input, weight, bias, options, output))
        return output

    def conv_forward(*args: Any, **kwargs: Any) -> Tensor:
        nonlocal direct_calls
        direct_calls += 1
        return stock._conv_forward(layer, *args, **kwargs)

    if layers.has_stock_conv_forward(layer):
        layer._conv_forward = conv_forward
    try:
        with Interception(record):
            output = layer(input.clone()) if forward is None else forward(layer, input)
    finally:
        vars(layer).pop("_conv_forward", None)
    if not calls:
        raise Unconvertible("its forward calls none of torch's convolution functions with its kernel")
    return _Run(calls, direct_calls == len(calls), output)


def _check_hole_gradients(run: _Run, holes: np.ndarray, parameters: list[nn.Parameter]) -> bool:
    """Whether gradients at the holes reach the parameters.

    That is harmless where the layer has just zeroed those entries, as it will again. If it has kept their
    values, the mask is straight-through and they learn, so the layer cannot be converted.
    """
    weights = [call.weight for call in run.calls if call.weight.requires_grad]
    if not weights:
        return False
    at_holes = [weight.new_tensor(holes).expand_as(weight) for weight in weights]
    gradients = torch.autograd.grad(weights, parameters, at_holes, materialize_grads=True)
    if any((gradient * parameter).any() for gradient, parameter in zip(gradients, parameters, strict=True)):
        raise Unconvertible("gradients reach the weights under its mask")
    return any(gradient.any() for gradient in gradients)


def _acts_as_stock(layer: Any, input: Tensor, run: _Run) -> bool:
    """Whether the run was the stock layer's, but for zeros in the weight."""
    stock = layers.stock_class(layer)
    weights = layers.weight_parameters(layer)
    if len(run.calls) != 1 or len(weights) != 1 or _count_arguments(type(layer)) > _count_arguments(stock):
        return False
    (call,) = run.calls
    (stock_call,) = _run(layer, input, stock.forward).calls
    return (
        run.output is call.output
        and run.output._version == 0
        and call.options == stock_call.options
        and call.bias is layer.bias
        and torch.equal(call.input, stock_call.input)
        and weights[0].shape == call.weight.shape
        and torch.equal(call.weight, weights[0].detach() * call.weight.detach().bool())
    )


def _count_arguments(kind: Any) -> int:
    return len(inspect.signature(kind.forward).parameters)
