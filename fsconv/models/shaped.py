"""The birdsong, wingbeat and gene networks of Li, Li, Fern and Raich (ICLR 2017).

Every convolution keeps its input's size and is followed by ReLU.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from fsconv import modules
from fsconv.conv_params import IntOrInts
from fsconv.models.norm import ChannelsLastNorm1d
from fsconv.models.pooling import BinPool
from fsconv.shape import Ints, Shape, per_axis

Shapes = Sequence[Shape | IntOrInts]


class ShapedNet(nn.Module):
    """(N, C, *size) to logits (N, outputs): `features`, flattened with channels innermost, then `head`."""

    def __init__(self, features: nn.Sequential, head: nn.Sequential, input_size: Ints) -> None:
        super().__init__()
        self.features = features
        self.head = head
        self.input_size = input_size

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.input_size:
            raise ValueError(f"the network takes a batch of {self.input_size} inputs; got {tuple(x.shape)}")
        return self.head(self.features(x).movedim(1, -1).flatten(1))


class _Block(NamedTuple):
    """A convolution with its ReLU and max-pool."""

    channels: int  # at width 1
    pool: int  # 1 for none
    norm: bool = False  # whether batch normalisation follows


class _Features(NamedTuple):
    layers: OrderedDict[str, nn.Module]
    channels: int  # of the last feature map
    size: Ints  # of the last feature map


def birdsong_net(
    shapes: Shapes,
    classes: int,
    size: IntOrInts = (256, 46),
    width: float = 1.0,
    dropout: float = 0.0,
    fused: bool = True,
    bands: int | None = None,
    norm: bool = False,
) -> ShapedNet:
    """Eight convolutions of 32 to 256 channels and two dense layers of 512: (N, 1, *size) to (N, classes).

    The defaults give the paper's network. The birdsong preset trains it with `bands=8, norm=True`.

    Args:
        shapes: For each convolution a `Shape`, or an int or tuple for the full box.
        classes: The number of logits.
        size: The frequencies and time steps of a spectrogram.
        width: A factor on the number of channels and hidden units.
        dropout: The rate of the dropout before each dense layer.
        fused: If False, convolution, ReLU and pool are separate modules, which attribution tools can hook.
            The two forms load each other's weights.
        bands: Replaces the two hidden dense layers by the last feature map's mean over time, and its
            maximum in each of at most so many frequency bands. Dense layers weigh each cell of the map, and
            take much data to learn that a call may come at any time.
        norm: Puts batch normalisation after each pair of convolutions. A max-pooled ReLU has a large mean,
            beside which two inputs hardly differ once the map is averaged.
    """
    input_size = (1, *per_axis(size, 2, "size", minimum=1))
    features = _features(shapes, input_size, _bird_blocks(32, norm), width, fused)
    frequencies, times = features.size
    if bands is None:
        head = _head(features.channels * frequencies * times, (512, 512), classes, width, dropout)
    else:
        bands = min(frequencies, *per_axis(bands, 1, "bands", minimum=1))
        features.layers["average"] = nn.AvgPool2d((1, times))
        features.layers["bands"] = BinPool(bands, "max")
        head = _head(features.channels * bands, (), classes, width, dropout)
    return ShapedNet(nn.Sequential(features.layers), head, input_size)


def wingbeat_net(
    shapes: Shapes,
    classes: int,
    size: IntOrInts = (307, 49),
    width: float = 1.0,
    dropout: float = 0.0,
    fused: bool = True,
) -> ShapedNet:
    """Eight convolutions of 64 to 512 channels and two dense layers of 1024: (N, 1, *size) to (N, classes).

    Args:
        shapes: For each convolution a `Shape`, or an int or tuple for the full box.
        classes: The number of logits.
        size: The frequencies and time steps of a spectrogram.
        width, dropout, fused: As for `birdsong_net`.
    """
    input_size = (1, *per_axis(size, 2, "size", minimum=1))
    features = _features(shapes, input_size, _bird_blocks(64, norm=False), width, fused)
    head = _head(features.channels * math.prod(features.size), (1024, 1024), classes, width, dropout)
    return ShapedNet(nn.Sequential(features.layers), head, input_size)


def gene_net(
    shapes: Shapes,
    outputs: int = 1,
    size: int = 2001,
    width: float = 1.0,
    dropout: float = 0.0,
    fused: bool = True,
    bins: int | None = None,
    norm: bool = False,
) -> ShapedNet:
    """Three convolutions of 64 to 256 channels, each pooled by 4: one-hot (N, 4, size) to (N, outputs).

    Args:
        shapes: For each convolution a 1D `Shape`, or an int for the full box.
        outputs: The number of logits.
        size: The bases in a sequence.
        width, dropout, fused: As for `birdsong_net`.
        bins: Averages the last feature map into at most so many stretches, for motifs that have no fixed
            place. The paper's head weighs each position.
        norm: Puts batch normalisation after each pool.
    """
    input_size = (4, *per_axis(size, 1, "size", minimum=1))
    blocks = [_Block(channels, pool=4, norm=norm) for channels in (64, 128, 256)]
    features = _features(shapes, input_size, blocks, width, fused)
    (length,) = features.size
    if bins is not None:
        length = min(length, *per_axis(bins, 1, "bins", minimum=1))
        features.layers["average"] = BinPool(length, "mean")
    head = _head(features.channels * length, (), outputs, width, dropout)
    return ShapedNet(nn.Sequential(features.layers), head, input_size)


def _bird_blocks(channels: int, norm: bool) -> list[_Block]:
    """Four pairs of convolutions. The channels double from pair to pair; the last pair has no pool."""
    blocks = []
    for pool in (2, 2, 2, 1):
        blocks += [_Block(channels, pool=1), _Block(channels, pool, norm)]
        channels *= 2
    return blocks


def _features(
    shapes: Shapes, input_size: Ints, blocks: Sequence[_Block], width: float, fused: bool
) -> _Features:
    in_channels, *size = input_size
    total_pool = math.prod(block.pool for block in blocks)
    if len(shapes) != len(blocks):
        raise ValueError(f"the network has {len(blocks)} convolutions, but got {len(shapes)} shapes")
    if min(size) < total_pool:
        raise ValueError(
            f"the pools need an input of at least {total_pool} along each axis; got {tuple(size)}"
        )
    if width <= 0:
        raise ValueError(f"width must be positive; got {width}")

    is_1d = len(size) == 1
    fused_class = modules.ConvReluPool1d if is_1d else modules.ConvReluPool2d
    conv_class = modules.Conv1d if is_1d else modules.Conv2d
    pool_class = nn.MaxPool1d if is_1d else nn.MaxPool2d
    norm_class = ChannelsLastNorm1d if is_1d else nn.BatchNorm2d

    layers: OrderedDict[str, nn.Module] = OrderedDict()
    conv: modules.ShapedLayer
    for number, (shape, block) in enumerate(zip(shapes, blocks, strict=True), 1):
        out_channels = _scaled(block.channels, width)
        if fused:
            conv = fused_class(in_channels, out_channels, shape, padding="same", pool=block.pool)
        else:
            conv = conv_class(in_channels, out_channels, shape, padding="same")
        conv.channels_last = True
        _initialise_for_relu(conv)
        layers[f"conv{number}"] = conv
        if not fused:
            layers[f"relu{number}"] = nn.ReLU()
            if block.pool > 1:
                layers[f"pool{number}"] = pool_class(block.pool)
        if block.norm:
            layers[f"conv{number}_norm"] = norm_class(out_channels)
        in_channels = out_channels
    return _Features(layers, in_channels, tuple(length // total_pool for length in size))


def _head(in_features: int, hidden: Ints, outputs: int, width: float, dropout: float) -> nn.Sequential:
    if outputs < 1:
        raise ValueError(f"the number of outputs must be positive; got {outputs}")
    head = nn.Sequential()
    for units in hidden:
        dense = nn.Linear(in_features, _scaled(units, width))
        _initialise_for_relu(dense)
        head.extend([nn.Dropout(dropout), dense, nn.ReLU()])
        in_features = dense.out_features
    head.extend([nn.Dropout(dropout), nn.Linear(in_features, outputs)])
    return head


def _scaled(count: int, width: float) -> int:
    return max(1, round(count * width))


def _initialise_for_relu(layer: modules.ShapedLayer | nn.Linear) -> None:
    """He's initialisation: torch's default lets the signal die out over ten layers with no normalisation."""
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
