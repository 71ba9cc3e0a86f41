"""`convert` and `plan_conversion`."""

import time
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fsconv.modules import ShapedLayer
from fsconv.shape import MAX_TAPS, Shape
from fsconv.surgery import layers
from fsconv.surgery.plan import LayerPlan, Plan
from fsconv.surgery.probe import Findings, Unconvertible, examine, has_own_hooks
from fsconv.surgery.route import Route, lookup, route_of, union

_TIMED_ROUNDS = 5


def convert(
    model: nn.Module, shapes: Mapping[str, Any] | None = None, zeros: bool = False, compact: bool = False
) -> nn.Module:
    """Makes the model's masked convolutions skip their holes, in place, and returns the model.

    Modules, Parameters, attributes and `state_dict` keys stay as they are. Masks are found in pruned and
    parametrized layers and in subclasses that mask their own weight. Plain zeros count as holes only with
    `zeros=True`, or in the layers that `shapes` maps by name to a `Shape` or a mask; they then stop learning.

    `compact=True` replaces the layers by `fsconv.ConvNd` layers that hold only the live taps, which needs a
    new optimizer. If the model is itself such a layer, the result is the new one.
    """
    # Every layer is decided before any is changed, so that an error leaves the model as it was.
    decisions = list(_decide(model, shapes, zeros, compact))
    plan = Plan(tuple(entry for entry, _, _ in decisions))
    if all(entry.action == "leave" for entry in plan):
        reasons = Counter(entry.reason for entry in plan).most_common(3)
        why = "; ".join(f"{reason} ({n} of {len(plan)})" for reason, n in reasons)
        warnings.warn(
            f"fsconv.convert converted nothing: {why or 'the model has no convolution'}", stacklevel=2
        )
    return _carry_out(model, decisions)


def plan_conversion(
    model: nn.Module,
    example_input: Any = None,
    *,
    shapes: Mapping[str, Any] | None = None,
    zeros: bool = False,
    compact: bool = False,
    backward: bool = False,
) -> Plan:
    """What `convert` would do to each convolution, and why. The model is not changed.

    With `example_input` (a tensor, a tuple of arguments or a dict of keywords) it also times copies of the
    whole model, as it is and converted: the forward pass, or with `backward` forward plus backward.
    """
    entries = tuple(entry for entry, _, _ in _decide(model, shapes, zeros, compact))
    if example_input is None:
        return Plan(entries)
    before, after = layers.clone(model), layers.clone(model)
    after = _carry_out(after, list(_decide(after, shapes, zeros, compact)))
    with layers.private_randomness(model):
        rounds = [
            [_seconds(m, example_input, backward) for m in (before, after)] for _ in range(_TIMED_ROUNDS)
        ]
    return Plan(entries, *np.min(rounds, axis=0).tolist())


# A layer's plan, the layer, and its new route or its replacement.
_Decision = tuple[LayerPlan, nn.Module, Route | nn.Module | None]


def _carry_out(model: nn.Module, decisions: list[_Decision]) -> nn.Module:
    for _, _, change in decisions:
        if isinstance(change, Route):
            change.install()
    return layers.swap(model, {layer: new for _, layer, new in decisions if isinstance(new, nn.Module)})


def _decide(model: nn.Module, shapes: Any, zeros: bool, compact: bool) -> Iterator[_Decision]:
    layers.check_model(model)
    named = _named_masks(model, {} if shapes is None else shapes)
    sharers = layers.weight_sharers(model)
    for name, layer in model.named_modules():
        if isinstance(layer, ShapedLayer):
            yield LayerPlan(name, "leave", "already an fsconv layer", layer.shape), layer, None
        elif isinstance(layer, layers.STOCK):
            try:
                yield _decide_layer(name, layer, named.get(layer), zeros, compact, layer in sharers)
            except Unconvertible as error:
                if layer in named and not named[layer].all():
                    raise ValueError(f"layer {name!r} cannot take a shape: {error}") from error
                yield LayerPlan(name, "leave", str(error)), layer, None


def _decide_layer(
    name: str, layer: Any, wanted: np.ndarray | None, zeros: bool, compact: bool, shared: bool
) -> _Decision:
    earlier = route_of(layer)
    if any(nn.parameter.is_lazy(p) or p.is_meta for p in layer.parameters()):
        raise Unconvertible("its weights hold no values yet")
    if not all(p.numel() for p in layer.parameters()):
        raise Unconvertible("it has no channels")
    if earlier is None and {"forward", "_conv_forward"} & vars(layer).keys():
        raise Unconvertible("another tool has replaced its forward")
    found = examine(layer)
    used = union(found.weight, found.live.shape)
    if wanted is not None and (used & ~wanted).any():
        raise ValueError(
            f"layer {name!r} has weights that are not zero in the holes of its shape; converting would "
            "change its output, so zero them first"
        )
    if wanted is None and earlier is not None and earlier.declared and not (used & ~earlier.within).any():
        wanted = earlier.within
    if wanted is None and zeros and used.any():
        wanted = used
    live = found.live if wanted is None else found.live & wanted
    declared = not np.array_equal(live, found.live)
    reason = "zeros taken as holes" if declared else found.source
    if live.all():
        hint = "; its zeros become holes with zeros=True" if used.any() and not used.all() else ""
        raise Unconvertible(reason + hint)
    if not 0 < live.sum() <= MAX_TAPS:
        raise Unconvertible(f"it has {live.sum():,} live taps, and a shape has 1 to {MAX_TAPS:,}")
    shape = Shape.from_mask(live)
    if compact:
        if not (obstacle := _packing_obstacle(layer, found, shared)):
            return LayerPlan(name, "pack", reason, shape), layer, _packed(layer, found, shape)
        reason += f"; not packed, since {obstacle}"
    # A mask tensor may open its holes again later; holes with no tensor behind them are fixed.
    follows = any(isinstance(lookup(layer, mask), Tensor) for mask in found.masks)
    within = live if not follows else wanted if wanted is not None and declared else np.ones_like(live)
    route = Route(layer, within, found.masks, declared, found.direct)
    return LayerPlan(name, "convert", reason, shape), layer, route


def _packing_obstacle(layer: Any, found: Findings, shared: bool) -> str:
    if found.pattern is None or not isinstance(layer.bias, (nn.Parameter, type(None))):
        return "it does more than mask its weight"
    if has_own_hooks(layer):
        return "it has hooks"
    if shared:
        return "another layer shares its weight"
    return ""


def _packed(layer: Any, found: Findings, shape: Shape) -> nn.Module:
    assert found.pattern is not None
    mask, stock = shape.from_dense(found.pattern), layers.stock_class(layer)
    kinds = layers.SHAPED if mask.all() else layers.MASKED
    packed = layers.rebuilt(layer, kinds[stock], shape, shape.from_dense(found.weight))
    if kinds is layers.MASKED:
        packed.register_buffer("mask", mask)
    return packed


def _named_masks(model: nn.Module, shapes: Any) -> dict[nn.Module, np.ndarray]:
    if not isinstance(shapes, Mapping):
        raise TypeError(f"shapes must map the names of layers to shapes; got {type(shapes).__name__}")
    modules = model.named_modules(remove_duplicate=False)
    convs: dict[str, Any] = {name: module for name, module in modules if isinstance(module, layers.STOCK)}
    masks = {}
    for name, shape in shapes.items():
        if name not in convs:
            raise ValueError(f"shapes names {name!r}, but the stock convolutions are {list(convs)}")
        shape, frame = shape if isinstance(shape, Shape) else Shape.from_mask(shape), convs[name].kernel_size
        try:
            masks[convs[name]] = (shape if shape.kernel_size == frame else Shape(shape.offsets, frame)).mask
        except ValueError:
            raise ValueError(f"layer {name!r} has a kernel of {frame}, which cannot hold {shape!r}") from None
    return masks


def _seconds(model: nn.Module, example: Any, backward: bool) -> float:
    args = example if isinstance(example, tuple) else () if isinstance(example, Mapping) else (example,)
    kwargs = example if isinstance(example, Mapping) else {}
    trainable = [p for p in model.parameters() if p.requires_grad]
    start = time.perf_counter()
    with torch.set_grad_enabled(backward):
        outputs = [leaf for leaf in tree_leaves(model(*args, **kwargs)) if isinstance(leaf, Tensor)]
        if backward:
            if not (outputs := [output for output in outputs if output.requires_grad]):
                raise ValueError("backward=True needs a model whose output has a gradient")
            torch.autograd.grad(outputs, trainable, list(map(torch.ones_like, outputs)), allow_unused=True)
    for device in {p.device for p in model.parameters() if p.device.type != "cpu"}:
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start
