"""A dense 3x3 box in inference, beside ncnn: an engine that runs it with Winograd's algorithm.

ncnn is no dependency of fsconv. Without it, the table has our times alone and says so.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from peers import check_same
from report import Row, milliseconds, speed_up
from timing import Call, time_in_turns
from torch import Tensor, nn
from workloads import Workload

import fsconv
from cpu_tables import Run

LAYOUT = "channels-last"
SIZES = ((64, 56), (128, 28), (256, 14), (512, 7), (32, 224), (128, 56), (256, 56))  # channels, side
TURNS = 3


def ncnn_call(layer: nn.Module, x: Tensor, use_winograd: bool, folder: Path) -> tuple[Call, Tensor]:
    """A call of the layer in ncnn on one image, and its output.

    As inside a network, its weights are transformed beforehand, and its maps stay in its own packed layout.
    """
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = torch.get_num_threads()
    net.opt.use_winograd_convolution = use_winograd
    net.opt.use_fp16_storage = net.opt.use_bf16_storage = False
    weight = layer.shape.to_dense(layer.weight.detach())
    # The keys are the output channels, the kernel's side, the padding, a bias, and the number of weights.
    settings = f"0={layer.out_channels} 1=3 4=1 5=1 6={weight.numel()}"
    (folder / "net.param").write_text(f"7767517\n2 2\nInput x 0 1 x\nConvolution conv 1 1 x y {settings}\n")
    float32_tag = torch.zeros(1)
    torch.cat([float32_tag, weight.flatten(), layer.bias.detach()]).numpy().tofile(folder / "net.bin")
    if net.load_param(str(folder / "net.param")) or net.load_model(str(folder / "net.bin")):
        raise RuntimeError("ncnn did not load the layer")

    def extract(image: object, keep_packed: bool) -> object:
        with net.create_extractor() as extractor:
            extractor.input("x", image)
            return extractor.extract("y", int(keep_packed))[1]

    planes = x[0].contiguous().numpy()
    image = ncnn.Mat(planes).clone()
    packed = ncnn.convert_packing(image, extract(image, keep_packed=True).elempack)
    output = torch.from_numpy(np.array(extract(packed, keep_packed=False)))
    return partial(extract, packed, keep_packed=True), output.unsqueeze(0)


def time_in_long_turns(calls: Mapping[str, Call], seconds: float) -> dict[str, float]:
    """ncnn has its own threads. Idle ones spin for some milliseconds, which would slow a short turn."""
    samples = defaultdict(list)
    for _ in range(TURNS):
        for name, call in calls.items():
            samples[name].append(time_in_turns({name: call}, seconds / TURNS)[name])
    return {name: statistics.median(times) for name, times in samples.items()}


def box_beside_ncnn(run: Run) -> Iterator[Row]:
    engines = {"ncnn": True, "ncnn without Winograd": False}
    has_ncnn = find_spec("ncnn") is not None
    if has_ncnn:
        import ncnn

        run.notes.append(f"ncnn is version {ncnn.__version__}.")
    else:
        run.notes.append("ncnn is not installed, so it was not timed: run `pip install ncnn`.")

    cases = {f"{channels} channels of {side} x {side}": (channels, side) for channels, side in SIZES}
    for name, (channels, side) in run.cases(cases):
        workload = Workload(name, fsconv.shapes.box(3), channels, channels, (side, side))
        layer = workload.module(LAYOUT).requires_grad_(False)
        x = workload.input(1, LAYOUT)
        stock = nn.Conv2d(channels, channels, 3, padding=1).to(memory_format=torch.channels_last)
        calls = {"`nn.Conv2d`": partial(stock.requires_grad_(False), x)}
        if has_ncnn:
            for engine, use_winograd in engines.items():
                calls[engine], output = ncnn_call(layer, x, use_winograd, run.folder)
                check_same(f"{name}, {engine}", layer(x), output)
        calls["ours"] = partial(fsconv.freeze(layer), x)

        seconds = time_in_long_turns(calls, run.seconds)
        row = {"Layer": name, "ms": milliseconds(seconds["ours"])}
        for peer in (*engines, "`nn.Conv2d`"):
            row[f"x {peer}"] = (
                speed_up(seconds[peer] / seconds["ours"]) if peer in seconds else "not installed"
            )
        yield row
