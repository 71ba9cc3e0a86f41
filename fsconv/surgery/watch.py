"""Watches a model's convolutions while it runs on an example, and finds their holes.

`probe` runs one layer alone. This runs the whole model, so it also sees masks that another module applies,
and convolutions in modules that are not torch's layers. Zeros count as holes only if they come back after the
parameters behind them were drawn afresh.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fsconv import torch_internals
from fsconv.state import ShapeMixin
from fsconv.surgery import layers, probe
from fsconv.surgery.calls import Call, Interception, read_options
from fsconv.surgery.masks import is_plain, used_taps
from fsconv.surgery.route import uninstall
from fsconv.surgery.sandbox import call_with_example, python_modules, sandbox
from fsconv.surgery.saved import SavedTensors
from fsconv.torch_internals import saved_tensor_hooks


class SiteKey(NamedTuple):
    module: nn.Module  # the innermost one that was running
    weight_size: tuple[int, ...] | None  # None in a stock layer, where it is any weight of its kernel size


@dataclass
class Site:
    """The convolutions that one module runs with weights of one size. `Route` explains the flags."""

    live: np.ndarray  # (*kernel_size): False at the holes
    calls: list[Call] = field(default_factory=list)
    source: str = "no mask"  # what makes the holes, or why there are none
    masks: tuple[str, ...] = ()
    mask_owner: nn.Module | None = None
    direct: bool = True
    computes_weight: bool = True
    holes_get_gradients: bool = False
    is_checkpointed: bool = False  # a checkpoint repeats a call outside the module, where no route sees it
    other_operations: int = 0  # the calls of torch's functions in one call of the module


class _Running(NamedTuple):
    module: nn.Module
    method: str
    hooks: object  # those that packed autograd's saved tensors when the method was called


class _Sighting(NamedTuple):
    key: SiteKey
    call: Call
    weight: Tensor
    used: np.ndarray  # the taps that were not zero at the time of the call
    is_finite: bool
    direct: bool
    is_checkpointed: bool
    enclosing: tuple[nn.Module, ...]  # the running modules, outermost first


def watch(model: nn.Module, example: Any) -> dict[SiteKey, Site]:
    """The convolutions that the model runs on the example. The model is not changed."""
    with sandbox(model), torch.enable_grad():
        watcher = _Watcher(model, example)
        sightings = watcher.run()
        sites: dict[SiteKey, Site] = {}
        for seen in sightings:
            site = sites.setdefault(seen.key, Site(seen.used))
            site.live = site.live | seen.used
            site.calls.append(seen.call)
            site.direct &= seen.direct
            site.computes_weight &= not isinstance(seen.weight, nn.Parameter)
            site.is_checkpointed |= seen.is_checkpointed
            if not seen.used.all():
                site.source = "no tap is zero in all of its calls"  # unless `_find_holes` says otherwise
            site.other_operations = watcher.operations.get(seen.key.module, 0)
        with_zeros = {key: site for key, site in sites.items() if not site.live.all()}
        if with_zeros:
            _find_holes(watcher, with_zeros, sightings)
    return sites


class _Watcher(Interception):
    """Runs a model that is in a sandbox, and notes each convolution with the module that calls it."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        super().__init__(self._record)
        self.model = model
        self.example = example
        self.operations: dict[nn.Module, int] = {}
        self.saved = SavedTensors(limit=0)
        self.sees_saved = True
        self.operands: set[int] = set()  # the ids of all that torch's functions were given
        self._operation_count = 0
        self._running: list[_Running] = []
        self._sightings: list[_Sighting] = []
        self._returns_noise = False
        for module in python_modules(model):
            uninstall(module)
            self._track(module, "forward")
            if layers.is_stock_conv(module) and layers.has_stock_conv_forward(module):
                self._track(module, "_conv_forward")
            for name, parameter in module.named_parameters(recurse=False):
                # A frozen weight may thaw. A frozen mask is known by its name.
                if probe.can_learn(parameter) and "mask" not in name.lower():
                    parameter.requires_grad = True

    def run(self, returns_noise: bool = False) -> list[_Sighting]:
        """With `returns_noise` no convolution is computed, so that random weights cannot overflow."""
        self._returns_noise = returns_noise
        if self.sees_saved:
            with suppress(RuntimeError):
                return self._run_once()
            # A model that takes a gradient in its forward needs what it saves, or refuses our hooks.
            self.sees_saved = False
        return self._run_once()

    def _run_once(self) -> list[_Sighting]:
        self._sightings = []
        with self.saved if self.sees_saved else nullcontext(), self:
            call_with_example(self.model, self.example)
        return self._sightings

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._operation_count += 1
        self.operands.update(map(id, (*args, *(kwargs or {}).values())))
        return super().__torch_function__(func, types, args, kwargs)

    def _track(self, module: nn.Module, name: str) -> None:
        """Wraps a method. Hooks would miss a parent that calls `layer.forward` itself."""
        method = getattr(module, name)

        def tracked(*args: Any, **kwargs: Any) -> Any:
            self._running.append(_Running(module, name, saved_tensor_hooks()))
            count_before = self._operation_count
            try:
                return method(*args, **kwargs)
            finally:
                self._running.pop()
                self.operations[module] = self._operation_count - count_before

        vars(module)[name] = tracked

    def _record(
        self, function: Any, input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if self._returns_noise and input.ndim == weight.ndim:
            empty = function(input[:0], weight, None, *args, **kwargs)
            output = empty.sum() + torch.randn(len(input), *empty.shape[1:]).to(empty)
        else:
            output = function(input, weight, bias, *args, **kwargs)
        key = self._key_of(input, weight)
        if key is None:
            return output
        options = read_options(weight.ndim - 2, "transpose" in function.__name__, args, kwargs)
        innermost = self._running[-1]
        self._sightings.append(
            _Sighting(
                key,
                Call.of(function, input, weight, bias, options),
                weight,
                used=used_taps(weight, weight.shape[2:]),
                is_finite=bool(weight.isfinite().all()),
                direct=innermost.method == "_conv_forward",
                is_checkpointed=torch_internals.TESTED and innermost.hooks != saved_tensor_hooks(),
                enclosing=tuple(running.module for running in self._running),
            )
        )
        return output

    def _key_of(self, input: Tensor, weight: Tensor) -> SiteKey | None:
        """None for the calls that conversion cannot take."""
        if not self._running or not all(_is_ordinary(tensor) for tensor in (input, weight)):
            return None
        module: Any = self._running[-1].module
        if isinstance(module, ShapeMixin):
            return None
        if layers.is_stock_conv(module):
            return SiteKey(module, None) if weight.shape[2:] == module.kernel_size else None
        return SiteKey(module, tuple(weight.shape))


def _is_ordinary(tensor: Tensor) -> bool:
    is_wrapped = torch.func.debug_unwrap(tensor) is not tensor
    return is_plain(tensor) and not (is_wrapped or tensor.is_meta) and tensor.numel() > 0


def _find_holes(watcher: _Watcher, sites: dict[SiteKey, Site], sightings: list[_Sighting]) -> None:
    """Keeps as holes only the zeros that survive random parameters, and finds what makes them."""
    by_site = _group(sightings, sites)
    candidates = {key: _candidates(by_site[key][0], watcher.operands) for key in sites}
    parameters = _parameters_behind(watcher.model, by_site)
    weights = [seen.weight for group in by_site.values() for seen in group]
    watcher.saved.limit = max(watcher.saved.limit, *(tensor.numel() for tensor in (*weights, *parameters)))
    starts_at_zero = {
        key: probe.is_zero_under_holes(_leaves(by_site[key][0].weight), ~site.live)
        for key, site in sites.items()
    }
    tried: set[SiteKey] = set()
    paths: dict[SiteKey, _Path] = {}
    failure = ""
    for trial in probe.TRIALS:
        probe.randomise(parameters, trial.scale)
        try:
            seen_now = _group(_run_in_mode(watcher, trial.training), sites)
        except Exception as error:  # a model can fail in any way
            failure = f"; with random weights the model raised {type(error).__name__}"
            tried.clear()
            break
        for key, seen in seen_now.items():
            if all(sighting.is_finite for sighting in seen):
                sites[key].live = np.logical_or.reduce([sites[key].live, *(one.used for one in seen)])
                tried.add(key)
        if trial is probe.TRIALS[0]:
            paths = {key: _trace_holes(watcher, seen, sites[key].live) for key, seen in seen_now.items()}
        if all(site.live.all() for site in sites.values()):
            break

    for key, site in sites.items():
        if key not in tried or key not in paths:
            _drop_holes(site, f"its zeros could not be checked{failure}")
        elif site.live.all():
            site.source = "its zeros do not last"
        elif _is_ambiguous(key, site, sightings):
            _drop_holes(site, "its mask is not used, since a module inside it has a weight of the same size")
        else:
            _explain(key, site, candidates[key], paths[key], starts_at_zero[key])


def _group(sightings: list[_Sighting], sites: dict[SiteKey, Site]) -> dict[SiteKey, list[_Sighting]]:
    groups: dict[SiteKey, list[_Sighting]] = {}
    for seen in sightings:
        if seen.key in sites:
            groups.setdefault(seen.key, []).append(seen)
    return groups


def _leaves(weight: Tensor) -> list[Tensor]:
    """The tensors that receive the weight's gradient."""
    if weight.grad_fn is None:
        return [weight] if weight.requires_grad else []
    nodes = {weight.grad_fn}
    pending = [weight.grad_fn]
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in nodes:
                nodes.add(node)
                pending.append(node)
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _parameters_behind(model: nn.Module, by_site: dict[SiteKey, list[_Sighting]]) -> list[nn.Parameter]:
    """Those that the weights may come from. The rest of the model keeps its values, and so keeps working."""
    behind: set[Tensor] = set()
    for key, sightings in by_site.items():
        behind.update(key.module.parameters(recurse=key.weight_size is None))
        for seen in sightings:
            behind.update(_leaves(seen.weight))
    return [parameter for parameter in model.parameters() if parameter in behind and parameter.requires_grad]


def _run_in_mode(watcher: _Watcher, training: bool) -> list[_Sighting]:
    """Runs in train or eval mode. A model that needs other arguments there runs in the mode that it has."""
    try:
        with _mode(watcher.model, training):
            return watcher.run(returns_noise=True)
    except Exception:
        return watcher.run(returns_noise=True)


@contextmanager
def _mode(model: nn.Module, training: bool) -> Iterator[None]:
    # A batch norm cannot train on a single value, and has no say in any mask.
    modules = [module for module in python_modules(model) if not hasattr(module, "running_mean")]
    before = [module.training for module in modules]
    for module in modules:
        module.training = training
    try:
        yield
    finally:
        for module, was_training in zip(modules, before, strict=True):
            module.training = was_training


class _Path(NamedTuple):
    """What lies between the parameters and a weight."""

    has_parameters: bool
    holes_get_gradients: bool
    has_mask: bool  # a constant tensor with zeros takes part, or may


def _trace_holes(watcher: _Watcher, sightings: list[_Sighting], live: np.ndarray) -> _Path:
    """Sends a gradient into the holes alone, and sees where it arrives and what it meets."""
    weights = [seen.weight for seen in sightings]
    leaves = list({leaf for weight in weights for leaf in _leaves(weight)})
    if live.all() or not all(weight.requires_grad for weight in weights):
        return _Path(bool(leaves), holes_get_gradients=True, has_mask=False)
    at_holes = [(1 + torch.rand_like(weight)) * weight.new_tensor(~live) for weight in weights]
    watcher.saved.read.clear()
    try:
        gradients = torch.autograd.grad(weights, leaves, at_holes, retain_graph=True, materialize_grads=True)
    except RuntimeError:  # part of the path has no derivative, or a reentrant checkpoint
        return _Path(True, holes_get_gradients=True, has_mask=False)
    has_mask = watcher.saved.has_read_a_mask() or not watcher.sees_saved
    return _Path(True, any(bool(gradient.any()) for gradient in gradients), has_mask)


def _candidates(seen: _Sighting, operands: set[int]) -> list[tuple[nn.Module, dict[str, Tensor]]]:
    """The tensors that may be the weight's mask, by the module that holds them, innermost first."""
    found = []
    for module in dict.fromkeys(reversed(seen.enclosing)):
        masks = probe.mask_candidates(module, seen.used.shape, recurse=module is seen.key.module)
        used_masks = {name: mask.clone() for name, mask in masks.items() if id(mask) in operands}
        found.append((module, used_masks))
    return found


def _is_ambiguous(key: SiteKey, site: Site, sightings: list[_Sighting]) -> bool:
    """Whether the module's route would take a call of a module inside it for its own."""
    if site.direct:
        return False
    for seen in sightings:
        if seen.key.module is key.module or key.module not in seen.enclosing:
            continue
        fits = seen.used.shape == site.live.shape and key.weight_size in (None, seen.call.weight.size)
        if fits and not (site.computes_weight and isinstance(seen.weight, nn.Parameter)):
            return True
    return False


def _explain(
    key: SiteKey,
    site: Site,
    candidates: list[tuple[nn.Module, dict[str, Tensor]]],
    path: _Path,
    starts_at_zero: bool,
) -> None:
    """Notes on the site what makes its holes, and whether they can learn."""
    site.holes_get_gradients = path.holes_get_gradients
    for owner, masks in candidates:
        applied = probe.applied_masks(owner, masks, site.live)
        if applied:
            site.live = np.logical_and.reduce(list(applied.values()))
            site.masks = tuple(applied)
            site.mask_owner = owner
            site.source = f"masked by {', '.join(applied)}"
            if owner is not key.module:
                site.source += f" of {type(owner).__name__}"
            return
    if not path.has_parameters:
        _drop_holes(site, "its zeros may depend on the input")
        return
    site.source = "zeroed in each call"
    # Holes that no named mask makes cannot be followed. If they open over zeros, the weight doesn't show it.
    site.holes_get_gradients |= path.has_mask or starts_at_zero


def _drop_holes(site: Site, reason: str) -> None:
    site.live = np.ones_like(site.live)
    site.source = reason
