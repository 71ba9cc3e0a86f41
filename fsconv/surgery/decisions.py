"""What `convert` does to each convolution. Nothing here changes the model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from fsconv.modules import ShapedLayer
from fsconv.shape import MAX_TAPS, Shape
from fsconv.surgery import layers
from fsconv.surgery.masks import lookup, used_taps
from fsconv.surgery.packing import Surroundings, pack, packing_obstacle
from fsconv.surgery.plan import LayerPlan
from fsconv.surgery.probe import Findings, Unconvertible, examine
from fsconv.surgery.replacing import Replacement
from fsconv.surgery.route import KernelUse, Route, route_of, routes_of
from fsconv.surgery.timing import MIN_GAIN, LayerTimer
from fsconv.surgery.watch import Site, SiteKey, watch

_NOT_CALLED = "it is not called on the example"
_ZEROS_ADVICE = "; its zeros become holes with zeros=True"


class Decision(NamedTuple):
    module: nn.Module
    plan: LayerPlan
    route: Route | None = None  # if the layer is converted in place
    replacement: Replacement | None = None  # if it is packed


def decide(model: nn.Module, shapes: Any, zeros: bool, compact: bool, example: Any) -> list[Decision]:
    """One decision for each convolution, in the order of the model's modules."""
    layers.check_model(model)
    named_masks = _read_shapes(model, {} if shapes is None else shapes)
    surroundings = Surroundings(model) if compact else None
    sites: dict[nn.Module, dict[SiteKey, Site]] = {}
    if example is not None:
        for key, watched in watch(model, example).items():
            sites.setdefault(key.module, {})[key] = watched
    timer = LayerTimer()

    decisions = []
    for name, module in model.named_modules():
        own_sites = sites.get(module, {})
        if isinstance(module, ShapedLayer):
            plan = LayerPlan(name, "leave", "already an fsconv layer", module.shape)
            decisions.append(Decision(module, plan))
        elif layers.is_stock_conv(module):
            decision = _decide_alone(name, module, named_masks.get(module), zeros, surroundings)
            if example is not None:
                site = own_sites.get(SiteKey(module, None))
                decision = _reconsider(decision, site, module in named_masks, timer)
            elif decision.plan.action == "leave" and any(route.is_watched for route in routes_of(module)):
                decision = Decision(module, LayerPlan(name, "leave", "already converted, with an example"))
            decisions.append(decision)
        else:
            for key, site in own_sites.items():
                decisions.append(_decide_watched(layers.site_name(name, key.weight_size), key, site, timer))
    return decisions


# From a stock layer alone


def _decide_alone(
    name: str, layer: nn.Module, named_mask: np.ndarray | None, zeros: bool, surroundings: Surroundings | None
) -> Decision:
    try:
        return _decide_layer(name, layer, named_mask, zeros, surroundings)
    except Unconvertible as error:
        if named_mask is not None:
            raise ValueError(f"layer {name!r} cannot take a shape: {error}") from error
        return Decision(layer, LayerPlan(name, "leave", str(error)))


def _decide_layer(
    name: str, layer: Any, named_mask: np.ndarray | None, zeros: bool, surroundings: Surroundings | None
) -> Decision:
    """Decides for one stock layer. It is packed only if `surroundings` are given."""
    _check_convertible(layer)
    found = examine(layer)

    # The live taps: those that the layer's masks and the user both leave.
    nonzero = used_taps(found.weight, layer.kernel_size)
    allowed = _taps_allowed_by_user(name, layer, nonzero, named_mask, zeros)
    live = found.live & allowed
    declared = not np.array_equal(live, found.live)
    reason = "zeros taken as holes" if declared else found.source
    if live.all() and named_mask is not None:
        reason = "named in shapes"
    elif live.all():
        if nonzero.any() and not nonzero.all():
            reason += _ZEROS_ADVICE
        raise Unconvertible(reason)
    shape = _shape_of(live)

    if surroundings is not None:
        obstacle = packing_obstacle(layer, found, surroundings)
        if not obstacle:
            return Decision(
                layer, LayerPlan(name, "pack", reason, shape), replacement=pack(layer, found, shape)
            )
        reason += f"; not packed, since {obstacle}"
    return Decision(
        layer, LayerPlan(name, "convert", reason, shape), route=_route(layer, found, allowed, declared)
    )


def _shape_of(live: np.ndarray) -> Shape:
    if not 0 < live.sum() <= MAX_TAPS:
        raise Unconvertible(f"it has {live.sum():,} live taps, and a shape has 1 to {MAX_TAPS:,}")
    return Shape.from_mask(live)


def _check_convertible(layer: nn.Module) -> None:
    parameters = list(layer.parameters(recurse=layers.is_stock_conv(layer)))
    if any(nn.parameter.is_lazy(parameter) or parameter.is_meta for parameter in parameters):
        raise Unconvertible("its weights hold no values yet")
    if any(parameter.numel() == 0 for parameter in parameters):
        raise Unconvertible("it has no channels")
    if route_of(layer) is None and {"forward", "_conv_forward"} & vars(layer).keys():
        raise Unconvertible("another tool has replaced its forward")


def _taps_allowed_by_user(
    name: str, layer: nn.Module, nonzero: np.ndarray, named_mask: np.ndarray | None, zeros: bool
) -> np.ndarray:
    """(*kernel_size): False at the holes that this call of `convert`, or an earlier one, declares."""
    if named_mask is not None:
        if nonzero[~named_mask].any():
            raise ValueError(
                f"layer {name!r} has weights that are not zero in the holes of its shape; converting would "
                "change its output, so zero them first"
            )
        return named_mask
    earlier = route_of(layer)
    if earlier is not None and earlier.declared and not nonzero[~earlier.within].any():
        return earlier.within
    if zeros and nonzero.any():
        return nonzero
    return np.ones_like(nonzero)


def _route(layer: nn.Module, found: Findings, allowed: np.ndarray, declared: bool) -> Route:
    # A mask tensor may open its holes again later. Holes with no tensor behind them are fixed.
    if not any(isinstance(lookup(layer, mask), Tensor) for mask in found.masks):
        within = found.live & allowed
    elif declared:
        within = allowed
    else:
        within = np.ones_like(allowed)
    is_plain = bool((found.live & allowed).all())
    return Route(
        layer,
        within,
        () if is_plain else found.masks,
        declared=declared,
        direct=found.direct,
        computes_weight=found.computes_weight,
        holes_get_gradients=found.holes_get_gradients,
        is_plain=is_plain,
    )


# From the example


def _reconsider(alone: Decision, site: Site | None, is_named: bool, timer: LayerTimer) -> Decision:
    """The decision for a stock layer, given what the example showed of it."""
    module, plan, route, replacement = alone
    # What the user asked for changes what the layer learns or stores, so no timing may decide it.
    is_required = is_named or replacement is not None or (route is not None and route.declared)
    if site is None:
        if is_required:
            return alone
        if route is not None:
            route.use = KernelUse(inference=False, training=False)
        return Decision(module, replace(plan, action="leave", reason=_NOT_CALLED), route)
    if route is None and replacement is None:
        if site.live.all() and _ZEROS_ADVICE in plan.reason:
            site = replace(site, source=site.source + _ZEROS_ADVICE)
        return _decide_watched(plan.name, SiteKey(module, None), site, timer)
    if route is None:
        return alone
    return _timed(alone, route, site, timer, is_required)


def _decide_watched(name: str, key: SiteKey, site: Site, timer: LayerTimer) -> Decision:
    module = key.module
    try:
        _check_convertible(module)
        if not all(
            call.weight.dtype.is_floating_point or call.weight.dtype.is_complex for call in site.calls
        ):
            raise Unconvertible("it convolves integers")
        shape = _shape_of(site.live)
    except Unconvertible as error:
        return Decision(module, LayerPlan(name, "leave", str(error)))
    route = Route(
        module,
        np.ones_like(site.live) if site.masks else site.live,
        site.masks,
        declared=False,
        direct=site.direct,
        computes_weight=site.computes_weight,
        holes_get_gradients=site.holes_get_gradients,
        is_plain=shape.is_box,
        is_watched=True,
        mask_owner=site.mask_owner,
        weight_size=key.weight_size,
    )
    decision = Decision(module, LayerPlan(name, "convert", site.source, shape), route)
    if route.shape is None:  # the model writes its mask in the call, and has not been called yet
        return Decision(
            module, LayerPlan(name, "leave", "its mask is not set yet; call the model once first")
        )
    return _timed(decision, route, site, timer, is_required=False)


def _timed(decision: Decision, route: Route, site: Site, timer: LayerTimer, is_required: bool) -> Decision:
    verdict = timer.judge(route, site)
    plan = replace(decision.plan, inference=verdict.inference, training=verdict.training)
    if is_required:
        route.use = KernelUse(weight_gradient=verdict.use.weight_gradient)
        return decision._replace(plan=plan)

    route.use = verdict.use
    if site.is_checkpointed:
        route.use = route.use._replace(training=False)
        plan = replace(plan, reason=f"{plan.reason}; a checkpoint inside it trains on torch's kernels")
    reason = plan.reason
    if route.use.training and route.holes_get_gradients and not route.is_plain:
        reason += "; its holes keep their gradients"
    if route.use.inference and route.use.training:
        return decision._replace(plan=replace(plan, reason=f"{reason}; faster"))
    if route.use.inference or route.use.training:
        mode = "inference" if route.use.inference else "training"
        return decision._replace(plan=replace(plan, reason=f"{reason}; faster in {mode} only"))
    plan = replace(plan, action="leave", reason=f"{plan.reason}; not {MIN_GAIN}x faster")
    # A masked layer keeps an idle route, so that `to_dense` treats it alike whatever the timing said.
    return Decision(decision.module, plan, None if route.is_plain else route)


def _read_shapes(model: nn.Module, shapes: Any) -> dict[nn.Module, np.ndarray]:
    """The user's `shapes`, as a boolean mask of (*kernel_size) for each layer."""
    if not isinstance(shapes, Mapping):
        raise TypeError(f"shapes must map the names of layers to shapes; got {type(shapes).__name__}")
    modules = model.named_modules(remove_duplicate=False)
    convs: dict[str, Any] = {name: module for name, module in modules if layers.is_stock_conv(module)}
    masks = {}
    for name, given in shapes.items():
        if name not in convs:
            raise ValueError(f"shapes names {name!r}, but the stock convolutions are {list(convs)}")
        shape = given if isinstance(given, Shape) else Shape.from_mask(given)
        frame = convs[name].kernel_size
        try:
            framed = shape if shape.kernel_size == frame else Shape(shape.offsets, frame)
        except ValueError:
            raise ValueError(f"layer {name!r} has a kernel of {frame}, which cannot hold {shape!r}") from None
        masks[convs[name]] = framed.mask
    return masks
