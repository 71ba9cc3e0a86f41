"""`shape_filters`: filter shapes designed from data, for any untrained network."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from fsconv.conv_params import conv_params
from fsconv.modules import ShapedLayer
from fsconv.shape import Ints, Shape
from fsconv.shaping import Correlation, Design, LayerDesign
from fsconv.shaping.layers import DesignState, choose_dfmax, read_dfmax
from fsconv.surgery import layers
from fsconv.surgery.replacing import Replacement, replace_layers, update_optimizers
from fsconv.surgery.reshaping import with_shape
from fsconv.surgery.samples import correlate_inputs, trace_samples
from fsconv.surgery.trace import Visit, convs, observing


def shape_filters(
    model: nn.Module,
    samples: Any,
    dfmax: int | Iterable[int] = 9,
    radius: int | Sequence[int] | None = None,
) -> Design:
    """Replaces each spatial conv by a freshly initialised one whose shape is designed from `samples`.

    The model is changed in place, and its output sizes stay as they were. Existing optimizers go on with
    the new weights. The correlation is that of the first convolution's input.

    Args:
        model: An untrained network.
        samples: Inputs of the model: a tensor of (N, C, *size), an iterable of samples or batches, a Dataset
            or a DataLoader. Of an (input, label) pair the first is taken. They are read once.
        dfmax: The most taps of a shape, or several values to choose from as `design_shapes` does.
        radius: The largest lag of the correlation, for all axes or for each. By default it follows the
            model's pooling.

    Returns:
        The design, in which each layer carries its module's name.
    """
    layers.check_model(model)
    budgets = read_dfmax(dfmax)
    names = {layer: name for layer, name in convs(model).items() if max(layer.kernel_size) > 1}
    if model in names:
        raise ValueError("a layer cannot be replaced in place; wrap it in nn.Sequential")
    if not names:
        raise ValueError("the model has no convolution with a spatial kernel")
    with layers.private_randomness(model), observing(model):
        visits, batches = trace_samples(model, samples)
        chosen, left_out = _choose_layers(model, visits, names, budgets[-1])
        if not chosen:
            raise ValueError(f"no convolution can be shaped: {left_out}")
        corr, largest = correlate_inputs(model, visits, batches, radius)

    design = choose_dfmax(
        partial(_design_layers, chosen, names, corr, largest, visits[0].size), budgets, corr
    )
    pairs = zip(chosen, design.shapes, strict=True)
    replacements = [Replacement(visit.layer, _new_layer(visit.layer, shape), None) for visit, shape in pairs]
    update_optimizers(replacements)
    replace_layers(model, replacements)
    if left_out:
        warnings.warn(f"fsconv.shape_filters left some layers as they were: {left_out}", stacklevel=2)
    return design


def _choose_layers(
    model: nn.Module, visits: list[Visit], names: dict[Any, str], dfmax: int
) -> tuple[list[Visit], str]:
    """The layers to shape, in the order of their calls, and a sentence on why the others are left."""
    obstacles = dict.fromkeys(names, "is not called, or has other axes than the first conv")
    sharers = layers.weight_sharers(model)
    chosen = []
    for visit in visits:
        if visit.layer in names:
            obstacles[visit.layer] = _obstacle(visit, dfmax, sharers)
            if not obstacles[visit.layer]:
                chosen.append(visit)
    return chosen, "; ".join(f"{names[layer]!r} {why}" for layer, why in obstacles.items() if why)


def _design_layers(
    chosen: list[Visit], names: dict[Any, str], corr: Correlation, largest: Ints, traced: Ints, dfmax: int
) -> Iterator[LayerDesign]:
    """`largest` and `traced` are sizes of the first conv's input: over all samples, and when traced."""
    states: dict[Visit | None, DesignState] = {None: DesignState.start(corr)}
    for visit in chosen:
        reach = _reach(visit, np.subtract(largest, traced))
        needed_radius = np.minimum(visit.step, np.subtract(largest, 1))
        if ((reach >= visit.layer.dilation) & (corr.radius < needed_radius)).any():
            raise ValueError(
                f"the taps of layer {names[visit.layer]!r} are {visit.step} cells apart, which "
                f"radius {corr.radius} does not reach; pass a larger radius"
            )
        state = _state_before(visit, states)
        design, states[visit] = state.fit(dfmax, reach.tolist(), visit.layer.dilation)
        yield _framed(replace(design, name=names[visit.layer]), visit)


def _obstacle(visit: Visit, dfmax: int, sharers: set[nn.Module]) -> str:
    layer = visit.layer
    if type(layer) not in (*layers.STOCK, *layers.SHAPED.values(), *layers.FUSED):
        return f"is a {type(layer).__name__}, whose own behaviour would be lost"
    if layer._forward_pre_hooks or layers.has_user_hooks(layer):
        return "has hooks, pruning or a weight norm"
    if not layer.weight.requires_grad:
        return "is frozen, as a fixed filter would be"
    if layer in sharers:
        return "shares its weight with another layer"
    if isinstance(layer, ShapedLayer) and layer.shape != Shape.box(layer.kernel_size):
        return "has a shape already"
    if math.prod(layer.stride) > dfmax or all(np.less_equal(layer.kernel_size, layer.stride)):
        return "cuts its input into patches, which a shape would not cover"
    frame = np.array(layer.kernel_size)
    padded_size = visit.size + _pads(visit).sum(1)
    if ((frame > 1) & (frame >= padded_size)).any():
        return "spans a whole axis of its input, as a dense layer does"
    return ""


def _state_before(visit: Visit, states: dict[Visit | None, DesignState]) -> DesignState:
    """After upsampling, the design resumes from the last layer that was at least as fine."""
    parent = visit.parent
    while parent is not None and (parent not in states or np.mod(visit.stride, parent.stride).any()):
        parent = parent.parent
    state = states[parent]
    return state.pooled(tuple(s // t for s, t in zip(visit.stride, state.stride, strict=True)))


def _reach(visit: Visit, longer: np.ndarray) -> np.ndarray:
    """How far a tap may lie from the centre and still touch the map. Axes of kernel size 1 stay flat.

    The largest sample is `longer` cells longer than the one that was traced.
    """
    largest_map = visit.size + longer // visit.stride
    reach = (largest_map - 1) // np.where(_causal(visit), 2, 1)  # a causal shape lies all on one side
    if visit.layer.padding_mode in ("reflect", "circular"):  # these cannot pad by more than the map
        reach = np.minimum(reach, np.subtract(visit.size, 1))
    return reach * np.greater(visit.layer.kernel_size, 1)


def _pads(visit: Visit) -> np.ndarray:
    """(axes, 2): the cells before and after the input, from the layer and from an F.pad before it."""
    layer = visit.layer
    own = conv_params(
        len(visit.size), Shape.box(layer.kernel_size), layer.stride, layer.padding, layer.dilation
    )
    return np.add(own.padding, visit.padded)


def _causal(visit: Visit) -> np.ndarray:
    """The axes padded in front by the kernel's whole span, so that no output sees its future."""
    span = (np.array(visit.layer.kernel_size) - 1) * visit.layer.dilation
    return (span > 0) & (_pads(visit)[:, 0] >= span)


def _framed(design: LayerDesign, visit: Visit) -> LayerDesign:
    """Puts the taps in a frame that keeps the layer's output size.

    The frame differs from the old kernel by as much on both sides, so that padding can make up for it. The
    taps sit at the old kernel's centre, or end at its last tap where it was causal.
    """
    layer = visit.layer
    offsets = np.array(design.offsets) // layer.dilation
    reach = offsets.max(0)
    if layer.padding == "same":
        frame = 2 * reach + 1
        origin = reach
    else:
        last = np.array(layer.kernel_size) - 1
        centre = np.where(_causal(visit), last - reach, last // 2)
        # The frame may also shrink, but only until the padding is used up.
        least_growth = -(_padding(layer) // layer.dilation)
        growth = np.maximum.reduce([reach - centre, centre + reach - last, least_growth])
        frame = last + 1 + 2 * growth
        origin = centre + growth
    taps = tuple(map(tuple, offsets.tolist()))
    return replace(design, offsets=taps, kernel_size=tuple(frame.tolist()), origin=tuple(origin.tolist()))


def _padding(layer: Any) -> np.ndarray:
    return np.array([0] * len(layer.kernel_size) if layer.padding == "valid" else layer.padding)


def _new_layer(layer: Any, shape: Shape) -> nn.Module:
    return with_shape(layer, layers.SHAPED.get(type(layer), type(layer)), shape)
