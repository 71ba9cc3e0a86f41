"""What `convert` and `shape_filters` cost, and what a converted model gains.

Run `pytest bench/test_surgery.py -s`. Peak memory counts the tensors that a call allocates.
"""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import fsconv
from fsconv import shapes


class Masked(nn.Conv2d):
    def __init__(self, channels, shape):
        super().__init__(channels, channels, shape.kernel_size, padding=shape.origin)
        self.register_buffer("mask", torch.tensor(shape.mask).float().expand_as(self.weight).clone())

    def forward(self, x):
        return F.conv2d(x, self.weight * self.mask, self.bias, padding=self.padding)


def pruned(channels, shape):
    layer = nn.Conv2d(channels, channels, shape.kernel_size, padding=shape.origin)
    with torch.no_grad():
        return prune.custom_from_mask(layer, "weight", torch.tensor(shape.mask).expand_as(layer.weight))


def stack(style, depth, channels, shape):
    return nn.Sequential(*(nn.Sequential(style(channels, shape), nn.ReLU()) for _ in range(depth)))


def peak_mb(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes, initial=0)) / 1e6


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("style", [pruned, Masked])
@pytest.mark.parametrize(("depth", "channels"), [(2, 16), (40, 256)])
def test_convert(benchmark, depth, channels, style, compact):
    model = stack(style, depth, channels, shapes.cross(5))
    weights = sum(p.numel() for p in model.parameters())
    fsconv.convert(stack(style, 1, 1, shapes.cross(5)))
    peak = peak_mb(lambda: fsconv.plan_conversion(model, compact=compact))
    benchmark.pedantic(fsconv.convert, (model,), {"compact": compact})
    benchmark.extra_info["peak_mb"] = peak
    seconds = benchmark.stats["median"]
    print(
        f"\nconvert, {style.__name__}, {weights:,} weights, {compact=}: {seconds * 1e3:.1f} ms, {peak:.0f} MB"
    )


CASES = {
    "cross of 5": (shapes.cross(5), 64, (20, 32, 32)),
    "causal of 7": (shapes.causal(7), 64, (20, 28, 28)),
    "blind spot of 3": (shapes.blind_spot(3), 64, (20, 32, 32)),
    "cross of 5, wide": (shapes.cross(5), 256, (1, 7, 7)),
    "cross of 5, tiny": (shapes.cross(5), 8, (1, 8, 8)),
}


@pytest.mark.parametrize("style", [pruned, Masked])
@pytest.mark.parametrize("name", CASES)
def test_converted_model(race, name, style):
    shape, channels, (batch, *size) = CASES[name]
    stock = stack(style, 3, channels, shape)
    converted, packed = (fsconv.convert(copy.deepcopy(stock), compact=compact) for compact in (False, True))
    x = torch.randn(batch, channels, *size)

    def step(model):
        return lambda: torch.autograd.grad(model(x).sum(), list(model.parameters()))

    seconds = race(step(converted), {"masked": step(stock), "packed": step(packed)})
    in_place, compact = (seconds["masked"] / seconds[key] for key in ("ours", "packed"))
    print(f"\n{name}, {style.__name__}, {tuple(x.shape)}: {in_place:.2f}x in place, {compact:.2f}x packed")


@pytest.mark.parametrize("count", [8, 2000])
def test_shape_filters(benchmark, count):
    widths = [1, 32, 64, 128, 256]
    blocks = [
        (nn.Conv2d(a, b, 3, padding=1), nn.Conv2d(b, b, 3, padding=1), nn.MaxPool2d(2))
        for a, b in itertools.pairwise(widths)
    ]
    samples = F.avg_pool2d(torch.randn(count, 1, 264, 48), (9, 3), 1)
    benchmark.pedantic(fsconv.shape_filters, (nn.Sequential(*itertools.chain(*blocks)), samples))
    print(f"\nshape_filters, {count} samples: {benchmark.stats['median']:.2f} s")
