"""The wide layer beside conv2d + bias + ReLU + pool, in the faster of torch's two layouts."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fsconv.models.wide import WideConv2d

# image side, kernels, kernel side, pool, batch
LAYERS = {
    "paper": (192, 512, 32, 8, 4),
    "single": (192, 512, 32, 8, 1),
    "kernel16": (192, 128, 16, 8, 4),
    "kernel5": (192, 128, 5, 8, 4),
    "quarter": (48, 32, 8, 2, 25),
}


def stock(layer, layout, input):
    response = F.conv2d(input.contiguous(memory_format=layout), layer.weight.unflatten(2, layer.kernel_size))
    return F.max_pool2d(response.add_(layer.bias).relu_(), layer.pool)


@pytest.mark.parametrize("mode", ["forward", "step"])
@pytest.mark.parametrize("name", LAYERS)
def test_wide_layer(race, capsys, name, mode):
    side, kernels, kernel_size, pool, batch = LAYERS[name]
    layer, input = WideConv2d(3, kernels, kernel_size, side, pool), torch.randn(batch, 3, side, side)

    def run(function):
        with torch.set_grad_enabled(mode == "step"):
            output = function(input)
        if mode == "step":
            layer.zero_grad()
            output.square().sum().backward()

    layouts = torch.contiguous_format, torch.channels_last
    seconds = race(
        partial(run, layer), {str(way): partial(run, partial(stock, layer, way)) for way in layouts}
    )
    ours, best = 1000 * seconds.pop("ours") / batch, 1000 * min(seconds.values()) / batch
    with capsys.disabled():
        print(f"\n{name} {mode}: {ours:.2f} ms an image, stock {best:.2f} ms, {best / ours:.1f}x")
