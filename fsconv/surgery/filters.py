"""`shape_filters`: filter shapes designed from data, for any untrained network."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from fsconv.conv_params import conv_params
from fsconv.modules import ShapedLayer
from fsconv.shape import Shape
from fsconv.shaping import Design, LayerDesign
from fsconv.shaping.layers import Stage, choose_dfmax, read_dfmax
from fsconv.surgery import layers
from fsconv.surgery.replacing import Replacement, replace_layers, update_optimizers
from fsconv.surgery.samples import correlate, follow
from fsconv.surgery.trace import Visit, convs, observing


def shape_filters(
    model: nn.Module,
    samples: Any,
    dfmax: int | Iterable[int] = 9,
    radius: int | Sequence[int] | None = None,
) -> Design:
    """Replaces each spatial conv by a freshly initialised one whose shape is designed from `samples`.

    `samples` are inputs of the model: a tensor, an iterable of samples or batches, or a DataLoader; of an
    (input, label) pair the first is taken. They are read once. The correlation is that of the first conv's
    input, within `radius`, which by default follows the model's pooling. Output sizes stay as they were. The
    model is changed in place, and each layer of the returned design carries its module's name.
    """
    layers.check_model(model)
    budgets = read_dfmax(dfmax)
    names = {layer: name for layer, name in convs(model).items() if max(layer.kernel_size) > 1}
    if model in names:
        raise ValueError("a layer cannot be replaced in place; wrap it in nn.Sequential")
    if not names:
        raise ValueError("the model has no convolution with a spatial kernel")
    with layers.private_randomness(model), observing(model):
        visits, batches = follow(model, samples)
        obstacles = dict.fromkeys(names, "is not called, or has other axes than the first conv")
        sharers = layers.weight_sharers(model)
        obstacles |= {v.layer: _obstacle(v, budgets[-1], sharers) for v in visits if v.layer in names}
        chosen = [visit for visit in visits if obstacles.get(visit.layer) == ""]
        left = "; ".join(f"{names[layer]!r} {obstacle}" for layer, obstacle in obstacles.items() if obstacle)
        if not chosen:
            raise ValueError(f"no convolution can be shaped: {left}")
        corr, largest = correlate(model, visits, batches, radius)
    longer = np.subtract(largest, visits[0].size)

    def designs(budget: int) -> Iterator[LayerDesign]:
        stages: dict[Visit | None, Stage] = {None: Stage.start(corr)}
        for visit in chosen:
            reach = _reach(visit, longer)
            needed = np.minimum(visit.step, np.subtract(largest, 1))
            if ((reach >= visit.layer.dilation) & (corr.radius < needed)).any():
                raise ValueError(
                    f"the taps of layer {names[visit.layer]!r} are {visit.step} cells apart, which "
                    f"radius {corr.radius} does not reach; pass a larger radius"
                )
            design, stages[visit] = _stage_before(visit, stages).fit(
                budget, reach.tolist(), visit.layer.dilation
            )
            yield _framed(replace(design, name=names[visit.layer]), visit)

    design = choose_dfmax(designs, budgets, corr)
    pairs = zip(chosen, design.shapes, strict=True)
    replacements = [Replacement(visit.layer, _fresh(visit.layer, shape), None) for visit, shape in pairs]
    update_optimizers(replacements)
    replace_layers(model, replacements)
    if left:
        warnings.warn(f"fsconv.shape_filters left some layers as they were: {left}", stacklevel=2)
    return design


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
    if any(
        1 < k >= n + sum(pair) for k, n, pair in zip(layer.kernel_size, visit.size, _pads(visit), strict=True)
    ):
        return "spans a whole axis of its input, as a dense layer does"
    return ""


def _stage_before(visit: Visit, stages: dict[Visit | None, Stage]) -> Stage:
    """After upsampling, the design resumes from the last layer that was at least as fine."""
    parent = visit.parent
    while parent is not None and (parent not in stages or np.mod(visit.stride, parent.stride).any()):
        parent = parent.parent
    stage = stages[parent]
    return stage.pooled(tuple(s // t for s, t in zip(visit.stride, stage.stride, strict=True)))


def _reach(visit: Visit, longer: np.ndarray) -> np.ndarray:
    """How far a tap may lie from the centre and still touch the map. Axes of kernel size 1 stay flat."""
    reach = (visit.size + longer // visit.stride - 1) // np.where(_causal(visit), 2, 1)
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
    """Puts the taps in a frame that differs from the old kernel by as much on both sides, so that padding can
    make up for it. They sit at the old kernel's centre, or end at its last tap where it was causal."""
    layer = visit.layer
    offsets = np.array(design.offsets) // layer.dilation
    reach, last = offsets.max(0), np.array(layer.kernel_size) - 1
    frame, origin = 2 * reach + 1, reach
    if layer.padding != "same":
        centre = np.where(_causal(visit), last - reach, last // 2)
        least = -(_padding(layer) // layer.dilation)
        grow = np.maximum.reduce([reach - centre, centre + reach - last, least])
        frame, origin = last + 1 + 2 * grow, centre + grow
    taps = tuple(map(tuple, offsets.tolist()))
    return replace(design, offsets=taps, kernel_size=tuple(frame.tolist()), origin=tuple(origin.tolist()))


def _padding(layer: Any) -> np.ndarray:
    return np.array([0] * len(layer.kernel_size) if layer.padding == "valid" else layer.padding)


def _fresh(layer: Any, shape: Shape) -> nn.Module:
    changes: dict[str, Any] = {"pool": layer.pool} if isinstance(layer, layers.FUSED) else {}
    if layer.padding != "same":
        grown = np.subtract(shape.kernel_size, layer.kernel_size) // 2
        changes["padding"] = tuple((_padding(layer) + grown * layer.dilation).tolist())
    return layers.like(layer, layers.SHAPED.get(type(layer), type(layer)), shape, **changes)
