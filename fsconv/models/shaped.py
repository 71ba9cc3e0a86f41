"""The birdsong, wingbeat and gene networks of Li, Li, Fern and Raich (ICLR 2017).

Every convolution keeps its input's size and is followed by ReLU. In all three builders:

- `shapes` has one entry per convolution: a `Shape`, or an int or tuple for the full box;
- `width` scales every hidden channel and unit count, and `dropout` comes before each dense layer;
- `fused=False` builds the network from separate convolution, ReLU and pool modules, which attribution tools
  can hook. The two forms load each other's weights.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

from fsconv import modules
from fsconv.conv_params import IntOrInts
from fsconv.models.dense import LargeLinear
from fsconv.shape import Ints, Shape, per_axis

Shapes = Sequence[Shape | IntOrInts]

_LAYERS = {
    1: (modules.ConvReluPool1d, modules.Conv1d, nn.MaxPool1d),
    2: (modules.ConvReluPool2d, modules.Conv2d, nn.MaxPool2d),
}
_BIRD_POOLS = (1, 2, 1, 2, 1, 2, 1, 1)


class ShapedNet(nn.Module):
    """(N, C, *size) -> logits (N, outputs): `features`, flattened with channels innermost, then `head`."""

    def __init__(self, features: nn.Sequential, head: nn.Sequential, input_size: Ints) -> None:
        super().__init__()
        self.features, self.head, self.input_size = features, head, input_size

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.input_size:
            raise ValueError(f"the network takes a batch of {self.input_size} inputs; got {tuple(x.shape)}")
        return self.head(self.features(x).movedim(1, -1).flatten(1))


def birdsong_net(
    shapes: Shapes,
    classes: int,
    size: IntOrInts = (256, 46),
    width: float = 1.0,
    dropout: float = 0.0,
    fused: bool = True,
    bands: int | None = None,
) -> ShapedNet:
    """Eight convolutions of 32 to 256 channels over (N, 1, *size), and two dense layers of 512.

    Those weigh each cell of the last map, and take much data to learn that a call may come at any time.
    `bands` replaces them by that map's mean over time, and its maximum in each of at most so many bands.
    """
    convs = list(zip((32, 32, 64, 64, 128, 128, 256, 256), _BIRD_POOLS, strict=True))
    hidden = (512, 512) if bands is None else ()
    return _build(
        shapes, (1, *per_axis(size, 2, "size", 1)), convs, hidden, classes, width, dropout, fused, bands
    )


def wingbeat_net(
    shapes: Shapes,
    classes: int,
    size: IntOrInts = (307, 49),
    width: float = 1.0,
    dropout: float = 0.0,
    fused: bool = True,
) -> ShapedNet:
    """Eight convolutions of 64 to 512 channels over (N, 1, *size), and two dense layers of 1024."""
    convs = list(zip((64, 64, 128, 128, 256, 256, 512, 512), _BIRD_POOLS, strict=True))
    return _build(
        shapes, (1, *per_axis(size, 2, "size", 1)), convs, (1024, 1024), classes, width, dropout, fused
    )


def gene_net(
    shapes: Shapes,
    outputs: int = 1,
    size: int = 2001,
    width: float = 1.0,
    dropout: float = 0.0,
    fused: bool = True,
    bins: int | None = None,
) -> ShapedNet:
    """Three convolutions of 64 to 256 channels over one-hot (N, 4, size), each pooled by 4.

    The paper's head weighs each position of the last map. `bins` first averages that map into at most so many
    stretches, for motifs that have no fixed place.
    """
    convs = [(64, 4), (128, 4), (256, 4)]
    return _build(shapes, (4, *per_axis(size, 1, "size", 1)), convs, (), outputs, width, dropout, fused, bins)


def _build(
    shapes: Shapes,
    input_size: Ints,
    convs: Sequence[tuple[int, int]],  # (channels, the pool that follows)
    hidden: Ints,
    outputs: int,
    width: float,
    dropout: float,
    fused: bool,
    parts: int | None = None,  # of the last map's first axis, to pool it into
) -> ShapedNet:
    channels, *size = input_size
    shrink = math.prod(pool for _, pool in convs)
    if len(shapes) != len(convs):
        raise ValueError(f"the network has {len(convs)} convolutions, but got {len(shapes)} shapes")
    if min(size) < shrink:
        raise ValueError(f"the pools need an input of at least {shrink} along each axis; got {tuple(size)}")
    if width <= 0 or outputs < 1:
        raise ValueError(f"width and the number of outputs must be positive; got {width} and {outputs}")

    fused_block, plain_conv, max_pool = _LAYERS[len(size)]
    features: OrderedDict[str, nn.Module] = OrderedDict()
    for number, (shape, (wide, pool)) in enumerate(zip(shapes, convs, strict=True), 1):
        arguments = channels, (channels := max(1, round(wide * width))), shape
        conv = (
            fused_block(*arguments, padding="same", pool=pool)
            if fused
            else plain_conv(*arguments, padding="same")
        )
        conv.channels_last = True
        features[f"conv{number}"] = _before_relu(conv)
        if not fused:
            features[f"relu{number}"] = nn.ReLU()
            if pool > 1:
                features[f"pool{number}"] = max_pool(pool)

    cells = math.prod(n // shrink for n in size)
    if parts is not None and len(size) == 1:
        cells = min(cells, *per_axis(parts, 1, "bins", minimum=1))
        features["average"] = nn.AdaptiveAvgPool1d(cells)
    elif parts is not None:
        cells = min(size[0] // shrink, *per_axis(parts, 1, "bands", minimum=1))
        features["average"] = nn.AvgPool2d((1, size[1] // shrink))
        features["bands"] = nn.AdaptiveMaxPool2d((cells, 1))

    units = channels * cells
    head: list[nn.Module] = []
    for wide in hidden:
        dense = (LargeLinear if fused else nn.Linear)(units, units := max(1, round(wide * width)))
        head += [nn.Dropout(dropout), _before_relu(dense), nn.ReLU()]
    head += [nn.Dropout(dropout), nn.Linear(units, outputs)]
    return ShapedNet(nn.Sequential(features), nn.Sequential(*head), input_size)


def _before_relu(layer: modules.ShapedLayer | nn.Linear) -> nn.Module:
    """He's initialisation: torch's default lets the signal die out over ten layers with no normalisation."""
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
