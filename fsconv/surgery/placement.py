"""Where a layer's taps may go, so that it keeps its output size and never sees more of the future."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from fsconv.conv_params import ConvParams, conv_params
from fsconv.modules import Ints, ShapedLayer
from fsconv.shape import Shape
from fsconv.shaping import LayerDesign
from fsconv.surgery import layers
from fsconv.surgery.reshaping import with_shape
from fsconv.surgery.trace import Visit, convs


def shape_of(layer: Any) -> Shape:
    """The shape of a shaped layer, or the box of a stock one."""
    return layer.shape if isinstance(layer, ShapedLayer) else Shape.box(layer.kernel_size)


def given_origin(shape: Shape) -> Ints | None:
    """The `origin` that builds the shape again: None for an even frame that is centred as torch does it."""
    return None if shape.to_dict()["origin"] is None else shape.origin


def params_of(layer: Any) -> ConvParams:
    """How the layer's taps slide over its input."""
    return conv_params(len(layer.kernel_size), shape_of(layer), layer.stride, layer.padding, layer.dilation)


def cells_read(layer: Any) -> np.ndarray:
    """(taps, axes): the cell of the layer's input that each tap reads for the first output."""
    return np.reshape(params_of(layer).offsets, (-1, len(layer.kernel_size)))


@dataclass(frozen=True, eq=False)
class Placement:
    """A layer's taps in relation to its input. Offsets count taps, which the dilation then spreads.

    All arrays but `taps` have one entry for each axis.
    """

    visit: Visit
    origin: np.ndarray  # the index of offset 0 in the layer's frame
    taps: np.ndarray  # (taps, axes), in the order of the weight
    causal: np.ndarray  # the padding shows that no output sees its future
    reversed_causal: np.ndarray  # nor, likewise, its past
    unpadded: np.ndarray  # no tap reads past the input's end, so the layer may be causal without showing it

    @classmethod
    def of(cls, visit: Visit) -> "Placement":
        """The placement of a traced layer."""
        layer = visit.layer
        shape = shape_of(layer)
        front, back = np.add(params_of(layer).padding, visit.padded).T
        indices = np.add(shape.offsets, shape.origin)
        last = np.subtract(shape.kernel_size, 1)
        # How far the outermost taps read ahead of the output's position, and into the padding at the end.
        first_ahead = indices.min(0) * layer.dilation - front
        last_ahead = indices.max(0) * layer.dilation - front
        past_end = back - (last - indices.max(0)) * layer.dilation

        spatial = last > 0
        unpadded = spatial & (past_end <= 0)
        # A strided output stands for as many inputs as its stride, and may see them all.
        within_stride = (last_ahead < layer.stride) & (front > back)
        causal = spatial & ((last_ahead <= 0) | within_stride)
        if unpadded.any() and visit.parent is not None:
            causal |= unpadded & cls.of(visit.parent).causal  # one padding can serve a whole stack
        reversed_causal = spatial & (first_ahead >= 0) & (past_end >= last_ahead) & ~causal

        origin = np.array(shape.origin)
        if shape.is_box and layer.padding != "same":
            origin = np.where(causal, last, origin)
        return cls(visit, origin, indices - origin, causal, reversed_causal, unpadded)

    def limits(self, size: Any) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest offsets for a map of `size`. Axes of kernel size 1 stay flat."""
        layer = self.visit.layer
        high = (np.subtract(size, 1) // layer.dilation) * np.greater(layer.kernel_size, 1)
        low = -high
        if layer.padding_mode in ("reflect", "circular"):
            # These cannot pad by more than the map, and what they put in front of it is its future.
            spare = np.subtract(self.visit.size, 1) - np.transpose(params_of(layer).padding)
            growth = np.maximum(spare // layer.dilation, 0) * ~(self.causal | self.reversed_causal)
            low = np.maximum(low, -self.origin - growth[0])
            high = np.minimum(high, np.subtract(layer.kernel_size, 1) - self.origin + growth[1])
        return low, high

    def framed(self, offsets: np.ndarray, delay: Any = 0) -> Shape:
        """These taps, `delay` earlier, in a frame that keeps the layer's output size.

        The frame differs from the old one by as much on both sides, so that padding can make up for it.
        "same" can pad each side by its own reach instead, unless it has put the output between two taps, as
        it does for an even, dilated kernel.
        """
        layer = self.visit.layer
        front = np.array(params_of(layer).padding)[:, 0]
        if layer.padding == "same" and not (front % layer.dilation).any():
            return Shape(offsets)
        origin = self.origin - delay
        last = np.subtract(layer.kernel_size, 1)
        first_index = origin + offsets.min(0, initial=0)
        last_index = origin + offsets.max(0, initial=0)
        # The frame may also shrink, but only until the padding is used up.
        least_growth = -(front // layer.dilation)
        growth = np.maximum.reduce([-first_index, last_index - last, least_growth])
        return Shape(offsets, last + 1 + 2 * growth, None if layer.padding == "same" else origin + growth)

    def design(self, shape: Shape, name: str, degenerate: bool) -> LayerDesign:
        """The report on a shape that does not come from a correlation."""
        origin = given_origin(shape)
        return LayerDesign(shape.offsets, shape.kernel_size, origin, self.visit.stride, degenerate, name=name)

    def new_layer(self, shape: Shape) -> Any:
        """The layer's counterpart under a shape from `framed`, with a copy of its bias."""
        layer = self.visit.layer
        new = with_shape(layer, layers.SHAPED.get(type(layer), type(layer)), shape)
        if layer.bias is not None:
            new.bias = nn.Parameter(layer.bias.detach().clone(), layer.bias.requires_grad)
        return new


def spatial_convs(model: nn.Module) -> dict[Any, str]:
    """The convolutions whose taps could move, and their names."""
    layers.check_model(model)
    names = {layer: name for layer, name in convs(model).items() if max(layer.kernel_size) > 1}
    if model in names:
        raise ValueError("a layer cannot be replaced in place; wrap it in nn.Sequential")
    if not names:
        raise ValueError("the model has no convolution with a spatial kernel")
    return names


def choose_layers(
    model: nn.Module, visits: list[Visit], names: dict[Any, str], obstacle: Callable[[Placement], str]
) -> tuple[list[Placement], str]:
    """The layers to shape, in the order of their calls, and a sentence on why the others are left.

    Args:
        obstacle: Gives the caller's own reason to leave a layer, or "".
    """
    reasons = dict.fromkeys(names, "is not called, or has other axes than the first conv")
    sharers = layers.weight_sharers(model)
    chosen = []
    for visit in visits:
        if visit.layer in names:
            placement = Placement.of(visit)
            reasons[visit.layer] = _obstacle(visit, sharers) or obstacle(placement)
            if not reasons[visit.layer]:
                chosen.append(placement)
    left_out = "; ".join(f"{names[layer]!r} {why}" for layer, why in reasons.items() if why)
    if not chosen:
        raise ValueError(f"no convolution can be shaped: {left_out}")
    return chosen, left_out


def warn_of_left_layers(function: str, left_out: str) -> None:
    """Passes the sentence from `choose_layers` on to the caller of a public function."""
    if left_out:
        warnings.warn(f"fsconv.{function} left some layers as they were: {left_out}", stacklevel=3)


def _obstacle(visit: Visit, sharers: set[nn.Module]) -> str:
    layer = visit.layer
    if type(layer) not in (*layers.STOCK, *layers.SHAPED.values(), *layers.FUSED):
        return f"is a {type(layer).__name__}, whose own behaviour would be lost"
    if layer._forward_pre_hooks or layers.has_user_hooks(layer):
        return "has hooks, pruning or a weight norm"
    if not layer.weight.requires_grad:
        return "is frozen, as a fixed filter would be"
    if layer in sharers:
        return "shares its weight with another layer"
    if all(np.less_equal(layer.kernel_size, layer.stride)):
        return "cuts its input into patches, which a shape would not cover"
    padding = np.array(params_of(layer).padding)
    frame = np.array(layer.kernel_size)
    if ((frame > 1) & (frame >= visit.size + (padding + visit.padded).sum(1))).any():
        return "spans a whole axis of its input, as a dense layer does"
    return ""
