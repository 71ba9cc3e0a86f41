"""`shape_filters`: filter shapes designed from data, for any network."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from fsconv.shape import Ints
from fsconv.shaping import Correlation, Design, LayerDesign
from fsconv.shaping.layers import MAX_DFMAX, DesignState, choose_dfmax, read_dfmax
from fsconv.surgery import layers
from fsconv.surgery.carrying import carry_initial_weights, carry_trained_weights, keep_shared_taps
from fsconv.surgery.placement import (
    Placement,
    choose_layers,
    given_origin,
    shape_of,
    spatial_convs,
    warn_of_left_layers,
)
from fsconv.surgery.replacing import Replacement, replace_layers, update_optimizers
from fsconv.surgery.samples import correlate_inputs, keeping_some, trace_samples
from fsconv.surgery.trace import Visit, input_of, observing
from fsconv.surgery.trained import looks_trained


def shape_filters(
    model: nn.Module,
    samples: Any,
    dfmax: int | Iterable[int] | None = None,
    radius: int | Sequence[int] | None = None,
    *,
    trained: bool | None = None,
    tolerance: float = 0.02,
) -> Design:
    """Replaces each spatial conv by one whose shape is designed from `samples`.

    The model is changed in place, and its output sizes stay as they were. Existing optimizers go on with
    the new weights. The correlation is that of the first convolution's input.

    Args:
        model: A network, trained or not.
        samples: Inputs of the model: a tensor of (N, C, *size), an iterable of samples or batches, a Dataset
            or a DataLoader. Of an (input, label) pair the first is taken. They are read once.
        dfmax: The most taps of a shape, or several values to choose from as `design_shapes` does. By default
            each layer keeps its number of taps.
        radius: The largest lag of the correlation, for all axes or for each. By default it follows the
            model's pooling.
        trained: If True, new taps are fitted on the samples to stand in for the lost ones. If False, they
            are drawn at the scale of the old weights. By default the weights show which is the case.
        tolerance: A trained layer keeps its box, if `dfmax` allows, where the fitted shape would miss more
            than this share of the variance of its output.

    Returns:
        The design, in which each layer carries its module's name.
    """
    names = spatial_convs(model)
    budgets = None if dfmax is None else read_dfmax(dfmax)
    if not tolerance >= 0:
        raise ValueError(f"tolerance is a share of the variance, so at least 0; got {tolerance}")
    trained = looks_trained(model) if trained is None else trained
    kept: list[Tensor] = []
    with layers.private_randomness(model), observing(model):
        visits, batches = trace_samples(model, samples)
        chosen, left_out = choose_layers(model, visits, names, partial(_obstacle, budgets))
        if trained:
            batches = keeping_some(batches, kept)
        is_causal = any(placement.causal.any() for placement in chosen)
        corr, largest = correlate_inputs(model, visits, batches, radius, is_causal)

    design_layers = partial(_design_layers, chosen, names, corr, largest, visits[0].size)
    if budgets is None:
        design = Design(tuple(design_layers(None)), max(len(placement.taps) for placement in chosen), corr)
    else:
        design = choose_dfmax(design_layers, budgets, corr)
    old_layers = [placement.visit.layer for placement in chosen]
    if trained:
        with layers.private_randomness(model):
            design, new_layers = _carry_trained_model(model, chosen, design, kept, tolerance)
    else:
        new_layers = list(map(Placement.new_layer, chosen, design.shapes))
        for old, new in zip(old_layers, new_layers, strict=True):
            carry_initial_weights(old, new)
    replacements = [Replacement(old, new, None) for old, new in zip(old_layers, new_layers, strict=True)]
    update_optimizers(replacements)
    replace_layers(model, replacements)
    warn_of_left_layers("shape_filters", left_out)
    return design


def _obstacle(budgets: list[int] | None, placement: Placement) -> str:
    layer = placement.visit.layer
    if not shape_of(layer).is_box:
        return "has a shape already"
    if math.prod(layer.stride) > (budgets[-1] if budgets else len(placement.taps)):
        return "cuts its input into patches, which a shape would not cover"
    return ""


def _design_layers(
    chosen: list[Placement],
    names: dict[Any, str],
    corr: Correlation,
    largest: Ints,
    traced: Ints,
    dfmax: int | None,
) -> Iterator[LayerDesign]:
    """`largest` and `traced` are sizes of the first conv's input: over all samples, and when traced."""
    states: dict[Visit | None, DesignState] = {None: DesignState.start(corr)}
    deepest = max(placement.visit.depth for placement in chosen)
    for placement in chosen:
        visit = placement.visit
        dilation = visit.layer.dilation
        low, high = placement.limits(visit.size + np.subtract(largest, traced) // visit.stride)
        reach = np.where(placement.causal, -low, np.minimum(-low, high)) * dilation
        needed_radius = np.minimum(visit.step, np.subtract(largest, 1))
        if ((reach >= dilation) & (corr.radius < needed_radius)).any():
            raise ValueError(
                f"the taps of layer {names[visit.layer]!r} are {visit.step} cells apart, which "
                f"radius {corr.radius} does not reach; pass a larger radius"
            )
        state = _state_before(visit, states)
        own_taps = placement.taps * dilation
        count = dfmax or len(own_taps)
        if placement.causal.any():
            # As in a stack of dilations, the reach grows by the same factor with each layer.
            graded = np.maximum(state.radius ** (visit.depth / deepest), abs(own_taps).max(0))
            if dfmax is None and max(dilation) > 1:  # its reach was chosen by hand, to suit the other layers
                graded = abs(own_taps).max(0)
            reach = np.minimum(reach, graded)
            design, states[visit] = state.fit_causal(count, reach, dilation, placement.causal, own_taps)
        else:
            filling = own_taps if dfmax is None else None
            design, states[visit] = state.fit(min(count, MAX_DFMAX), reach, dilation, filling)
        yield _framed(replace(design, name=names[visit.layer]), placement)


def _state_before(visit: Visit, states: dict[Visit | None, DesignState]) -> DesignState:
    """After upsampling, the design resumes from the last layer that was at least as fine."""
    parent = visit.parent
    while parent is not None and (parent not in states or np.mod(visit.stride, parent.stride).any()):
        parent = parent.parent
    state = states[parent]
    return state.pooled(tuple(s // t for s, t in zip(visit.stride, state.stride, strict=True)))


def _framed(design: LayerDesign, placement: Placement) -> LayerDesign:
    """The design with its taps in the layer's own units and frame."""
    layer = placement.visit.layer
    offsets = np.array(design.offsets) // layer.dilation
    delay = 0
    if offsets.shape[1] == 1 and placement.unpadded.all() and layer.padding_mode in ("zeros", "replicate"):
        # An unpadded layer over a series may be causal, so its last tap comes no later than before.
        delay = max(offsets.max() - placement.taps.max(), 0)
    shape = placement.framed(offsets, delay)
    return replace(design, offsets=shape.offsets, kernel_size=shape.kernel_size, origin=given_origin(shape))


def _carry_trained_model(
    model: nn.Module, chosen: list[Placement], design: Design, batches: list[Tensor], tolerance: float
) -> tuple[Design, list[nn.Module]]:
    """The new layers with their fitted weights. A layer keeps its box if the fit misses too much."""
    values = sum(batch.numel() for batch in batches)
    shares = [batch.numel() / values for batch in batches]
    designs, new_layers, boxes, harmed = [], [], [], []
    for placement, layer_design in zip(chosen, design.layers, strict=True):
        old = placement.visit.layer
        new = placement.new_layer(layer_design.shape)
        with observing(model), input_of(model, old) as run:
            miss = carry_trained_weights(old, new, (run(batch.clone()) for batch in batches), shares)
        remark = f"{layer_design.name!r} {miss:.0%}"
        if miss > tolerance and len(placement.taps) > design.dfmax:
            harmed.append(remark)
        elif miss > tolerance:
            boxes.append(remark)
            new = placement.new_layer(placement.framed(placement.taps))
            keep_shared_taps(old, new)
            layer_design = placement.design(new.shape, layer_design.name, degenerate=False)
        designs.append(layer_design)
        new_layers.append(new)

    for remarks, outcome in (
        (boxes, "so these keep their boxes; raise `tolerance` if you will fine-tune"),
        (harmed, "and their boxes exceed dfmax; fine-tune the model"),
    ):
        if remarks:
            warnings.warn(
                "fsconv.shape_filters: the designed taps miss part of the output variance of trained layers "
                f"({', '.join(remarks)}), {outcome}",
                stacklevel=3,
            )
    return replace(design, layers=tuple(designs)), new_layers
