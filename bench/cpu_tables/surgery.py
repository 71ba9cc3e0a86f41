"""What `convert` and `shape_filters` cost."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from memory import added_bytes
from report import Row, megabytes, milliseconds
from timing import time_call
from torch import Tensor, nn
from torch.nn.utils import prune

import fsconv
from cpu_tables import Run
from fsconv import Shape, shapes


class Masked(nn.Conv2d):
    """A masked layer as people write it."""

    def __init__(self, channels: int, shape: Shape) -> None:
        super().__init__(channels, channels, shape.kernel_size, padding=shape.origin)
        self.register_buffer("mask", torch.tensor(shape.mask).float().expand_as(self.weight).clone())

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight * self.mask, self.bias, padding=self.padding)


def pruned(channels: int, shape: Shape) -> nn.Module:
    layer = nn.Conv2d(channels, channels, shape.kernel_size, padding=shape.origin)
    with torch.no_grad():
        return prune.custom_from_mask(layer, "weight", torch.tensor(shape.mask).expand_as(layer.weight))


def stack(make_layer: Callable[[], nn.Module], depth: int) -> nn.Module:
    return nn.Sequential(*(nn.Sequential(make_layer(), nn.ReLU()) for _ in range(depth)))


def conversion_cost(run: Run) -> Iterator[Row]:
    """These calls change their model, so each is timed once."""
    cross = shapes.cross(5)
    sizes = run.size([(2, 16), (40, 256)], smoke=[(2, 16)])
    for (kind, make), (depth, channels) in itertools.product(
        {"pruned": pruned, "subclassed": Masked}.items(), sizes
    ):
        fsconv.convert(stack(partial(make, 1, cross), 1))  # loads the code
        model = stack(partial(make, channels, cross), depth)
        weights = sum(parameter.numel() for parameter in model.parameters())
        memory = added_bytes(partial(fsconv.plan_conversion, model))
        yield {
            "Call": f"`convert`, {depth} {kind} layers with {weights:,} weights",
            "ms": milliseconds(time_call(partial(fsconv.convert, model))),
            "MB to examine it": megabytes(memory),
        }

    fsconv.shape_filters(eight_convolutions(), smooth_samples(2))  # loads the code
    for count in run.size((8, 2000), smoke=(8,)):
        seconds = time_call(partial(fsconv.shape_filters, eight_convolutions(), smooth_samples(count)))
        yield {
            "Call": f"`shape_filters`, 8 layers, {count:,} samples of 256 x 46",
            "ms": milliseconds(seconds),
        }


def eight_convolutions() -> nn.Module:
    model = nn.Sequential()
    for narrow, wide in itertools.pairwise([1, 32, 64, 128, 256]):
        model.append(nn.Conv2d(narrow, wide, 3, padding=1))
        model.append(nn.Conv2d(wide, wide, 3, padding=1))
        model.append(nn.MaxPool2d(2))
    return model


def smooth_samples(count: int) -> Tensor:
    return F.avg_pool2d(torch.randn(count, 1, 264, 48), (9, 3), stride=1)
