"""Times a convolution on torch's kernels and on ours, and chooses between them.

Both are timed as the converted layer would run them, so its checks and copies count.
"""

import copy
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fsconv.surgery.calls import Call, Interception
from fsconv.surgery.plan import Times
from fsconv.surgery.route import KernelUse, Route
from fsconv.surgery.sandbox import call_with_example
from fsconv.surgery.watch import Site
from fsconv.torch_internals import tree_leaves

MIN_GAIN = 1.05  # a smaller one may be noise

_MIN_ROUNDS = 3
_MAX_ROUNDS = 20
_SECONDS_FOR_ROUNDS = 0.03
_HOPELESS = 2.0  # a way that is this much slower than the fastest in two rounds is not timed further

# The ways to run a convolution. None is torch's own call.
_WAYS = {
    "torch": None,
    "fsconv": KernelUse(weight_gradient=True),
    "fsconv with torch's weight gradient": KernelUse(weight_gradient=False),
}

clock = time.perf_counter


class Verdict(NamedTuple):
    use: KernelUse
    inference: Times
    training: Times


def measure(ways: Mapping[str, Callable[[], object]], device: torch.device) -> dict[str, float]:
    """The least seconds that each function took. They take turns, so that all of them meet the same noise."""
    best = dict.fromkeys(ways, math.inf)
    deadline = clock() + _SECONDS_FOR_ROUNDS
    for finished in range(_MAX_ROUNDS):
        if finished > _MIN_ROUNDS and clock() > deadline:  # the first round only warms up
            break
        for name, function in ways.items():
            if finished <= 2 or best[name] < _HOPELESS * min(best.values()):
                best[name] = min(best[name], _seconds(function, device))
    return best


def _seconds(function: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = clock()
    function()
    synchronize(device)
    return clock() - start


class LayerTimer:
    """Times the layers of one model. Layers that are alike are timed once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, dict[str, float]] = {}

    def judge(self, route: Route, site: Site) -> Verdict:
        """Where the route pays, over all of the site's calls."""
        inference = self._total(route, site, training=False)
        training = self._total(route, site, training=True)
        our_way = min(list(_WAYS)[1:], key=training.__getitem__)
        first = site.calls[0]
        use = KernelUse(
            inference=inference["torch"] > MIN_GAIN * inference["fsconv"],
            training=training["torch"] > MIN_GAIN * training[our_way],
            weight_gradient=our_way == "fsconv",
            timed_on=(first.input.device.type, first.autocast or first.input.dtype),
        )
        return Verdict(
            use, Times(inference["torch"], inference["fsconv"]), Times(training["torch"], training[our_way])
        )

    def _total(self, route: Route, site: Site, training: bool) -> dict[str, float]:
        intercepted = 0 if route.direct else max(1, site.other_operations // len(site.calls))
        settings = (route.shape, route.declared, route.holes_get_gradients, len(route.masks), intercepted)
        total: dict[str, float] = {}
        for call, count in Counter(site.calls).items():
            key = (call, training, settings)
            if key not in self._known:
                with torch.inference_mode(False), torch.set_grad_enabled(training):
                    self._known[key] = measure(_ways(route, call, training, intercepted), call.input.device)
            for way, seconds in self._known[key].items():
                total[way] = total.get(way, 0.0) + count * seconds
        return total


def _ways(route: Route, call: Call, training: bool, intercepted: int) -> dict[str, Callable[[], object]]:
    """Functions that run the call on random operands.

    Args:
        intercepted: The number of torch's functions that a route would have to look at to catch this call.
    """
    assert route.shape is not None
    generator = torch.Generator(call.input.device).manual_seed(0)
    input = call.input.random(generator).requires_grad_(call.input.requires_grad)
    weight = call.weight.random(generator, route.shape.mask, call.zero_share).requires_grad_()
    bias = None if call.bias is None else call.bias.random(generator).requires_grad_()
    leaves = [tensor for tensor in (input, weight, bias) if tensor is not None and tensor.requires_grad]
    keywords = call.options.keywords()
    grad: Tensor | None = None

    def run(trial: Route | None) -> None:
        nonlocal grad
        autocast = torch.autocast(input.device.type, call.autocast) if call.autocast else nullcontext()
        interception = Interception(trial.convolve) if trial and intercepted else nullcontext()
        with autocast, interception:
            for _ in range(intercepted):
                weight.dim()
            if trial and not intercepted:
                output = trial.convolve(call.function, input, weight, bias, **keywords)
            else:
                output = call.function(input, weight, bias, **keywords)
        if training:
            if grad is None:
                grad = output.detach()
            torch.autograd.grad(output, leaves, grad)

    ways: dict[str, Callable[[], object]] = {}
    for name, use in _WAYS.items():
        if use is None:
            ways[name] = partial(run, None)
        elif training or use.weight_gradient:
            trial = copy.copy(route)
            trial.use = use
            ways[name] = partial(run, trial)
    return ways


def time_model(model: nn.Module, example: Any, backward: bool) -> float:
    """The seconds of one call of a model that is in a sandbox, after a call to warm up."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def run() -> None:
        with torch.set_grad_enabled(backward):
            result = call_with_example(model, example)
        if backward:
            outputs = [leaf for leaf in tree_leaves(result) if getattr(leaf, "requires_grad", False)]
            if not outputs:
                raise ValueError("backward=True needs a model whose output has a gradient")
            torch.autograd.grad(outputs, trainable, list(map(torch.ones_like, outputs)), allow_unused=True)

    devices = [parameter.device for parameter in model.parameters() if not parameter.is_cpu]
    run()
    return _seconds(run, devices[0] if devices else torch.device("cpu"))
