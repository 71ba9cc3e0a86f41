"""The wide layer beside a stock convolution, bias, ReLU and pool, and its memory at the paper's size."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from memory import added_bytes
from report import Row, megabytes, milliseconds, speed_up
from synthetic import write_images
from timing import time_in_turns
from torch import Tensor

from cpu_tables import Run
from cpu_tables.commands import SMALL_IMAGES, flags, fsconv_command
from fsconv.models.wide import WideConv2d, pretrain

LAYERS = {  # image side, kernels, kernel side, pool, batch
    "32 of 8x8 on 48 x 48, pool 2, batch 25": (48, 32, 8, 2, 25),
    "128 of 5x5 on 192 x 192, pool 8, batch 4": (192, 128, 5, 8, 4),
    "128 of 16x16 on 192 x 192, pool 8, batch 4": (192, 128, 16, 8, 4),
    "512 of 32x32 on 192 x 192, pool 8, batch 1": (192, 512, 32, 8, 1),
    "512 of 32x32 on 192 x 192, pool 8, batch 4 (the paper's layer)": (192, 512, 32, 8, 4),
}


def stock(layer: WideConv2d, layout: torch.memory_format, x: Tensor) -> Tensor:
    response = F.conv2d(x.contiguous(memory_format=layout), layer.weight.unflatten(2, layer.kernel_size))
    return F.max_pool2d(response.add_(layer.bias).relu_(), layer.pool)


def forward(layer: WideConv2d, function: Callable[[Tensor], Tensor], x: Tensor) -> None:
    with torch.no_grad():
        function(x)


def step(layer: WideConv2d, function: Callable[[Tensor], Tensor], x: Tensor) -> None:
    layer.zero_grad()
    function(x).square().sum().backward()


def wide_layer(run: Run) -> Iterator[Row]:
    for name, (side, kernels, kernel_side, pool, batch) in run.cases(LAYERS):
        layer = WideConv2d(3, kernels, kernel_side, side, pool)
        x = torch.randn(batch, 3, side, side)
        functions = {
            "ours": layer,
            "contiguous": partial(stock, layer, torch.contiguous_format),
            "channels-last": partial(stock, layer, torch.channels_last),
        }
        row = {"Kernels and input": name}
        for title, work in {"Forward": forward, "Step": step}.items():
            calls = {form: partial(work, layer, function, x) for form, function in functions.items()}
            seconds = time_in_turns(calls, run.seconds)
            ours = seconds.pop("ours")
            row[f"{title}, ms an image"] = milliseconds(ours / batch)
            row[f"{title}, x stock"] = speed_up(min(seconds.values()) / ours)
        yield row


def wide_memory(run: Run) -> Iterator[Row]:
    count = run.size(100, smoke=4)
    data = write_images(run.folder / "images", count)
    options = {"init": "random", "batch": 1000, "epochs": 2, "holdout": 0, "patience": 0}
    options |= run.size({}, smoke=SMALL_IMAGES)
    arguments = ["train", data, "--preset=image", "--no-freeze", *flags(options), "--out=model"]
    job = f"`fsconv train --preset image --init random --no-freeze --batch 1000` on {count} images"
    yield {"Job": job, "MB": megabytes(fsconv_command(run, *arguments).peak_bytes)}

    count, patches, dimensions, units = run.size((2000, 10_000, 2000, 4096), smoke=(4, 100, 8, 8))
    side = run.size(32, smoke=4)
    images = list(np.random.default_rng(0).integers(256, size=(count, 3, 200, 260), dtype=np.uint8))
    call = partial(pretrain, images, side, units, patches=patches, dimensions=dimensions, epochs=1)
    job = f"`pretrain`, beyond its images: {patches:,} patches, {dimensions:,} components, {units:,} units"
    yield {"Job": job, "MB": megabytes(added_bytes(call))}
