"""`converted_layers`: which layers of a model run on our kernels now."""

from typing import NamedTuple

from torch import nn

from fsconv.modules import ShapedLayer
from fsconv.shape import Shape
from fsconv.surgery.layers import check_model, site_name
from fsconv.surgery.route import routes_of


class LayerStatus(NamedTuple):
    """The taps that a layer runs on, and whether it uses our kernels in inference and in training."""

    shape: Shape
    inference: bool
    training: bool


def converted_layers(model: nn.Module) -> dict[str, LayerStatus]:
    """The layers that run on fsconv's kernels, by name: converted ones and fsconv's own.

    A converted layer is missing if it has gone back to torch's kernels: because its mask is gone, its holes
    held weights in its last call, or it is a plain layer on another device or dtype than it was timed on.
    """
    check_model(model)
    found = {}
    for name, module in model.named_modules():
        if isinstance(module, ShapedLayer):
            found[name] = LayerStatus(module.shape, inference=True, training=True)
        for route in routes_of(module):
            shape = route.shape_in_use()
            if shape is not None:
                status = LayerStatus(shape, route.use.inference, route.use.training)
                found[site_name(name, route.weight_size)] = status
    return found
