"""Dense 3x3 layers in inference, beside ncnn, an engine that has Winograd kernels too."""

import time
from collections.abc import Iterator
from functools import partial

import ncnn
import numpy as np
import torch
import torch.nn.functional as F
from report import Row, milliseconds, speed_up
from timing import Call, time_in_turns
from torch import Tensor, nn
from workloads import Workload

import fsconv
from cpu_tables import Run

SIZES = ((64, 56), (128, 56), (128, 28), (256, 14), (512, 7))  # channels, and the side of the maps
SETTLE = 0.1  # seconds for one library's idle threads to stop spinning
TURNS = 3


def ncnn_call(run: Run, layer: nn.Module, x: Tensor, larger_tiles: bool) -> Call:
    """ncnn's layer in float32, with the input and the output in its own packed layout."""
    weight = layer.shape.to_dense(layer.weight.detach()).numpy()
    options = f"0={len(weight)} 1=3 4=1 5=1 6={weight.size}"  # outputs, side, padding, bias, weights
    structure, values = run.folder / "box.param", run.folder / "box.bin"
    structure.write_text(f"7767517\n2 2\nInput x 0 1 x\nConvolution conv 1 1 x y {options}\n")
    float32_tag = bytes(4)
    values.write_bytes(float32_tag + weight.tobytes() + layer.bias.detach().numpy().tobytes())

    net = ncnn.Net()
    net.opt.num_threads = torch.get_num_threads()
    net.opt.use_bf16_storage = net.opt.use_fp16_storage = net.opt.use_fp16_packed = False
    net.opt.use_winograd43_convolution = net.opt.use_winograd63_convolution = larger_tiles
    net.load_param(str(structure))
    net.load_model(str(values))
    array = x[0].contiguous().numpy()
    maps = ncnn.Mat(array).clone()

    def call(keep_packed: bool = True) -> object:
        with net.create_extractor() as extractor:
            extractor.input("x", maps)
            return extractor.extract("y", int(keep_packed))[1]

    maps = ncnn.convert_packing(maps, call().elempack, net.opt)  # as a layer before this one would leave it
    return call


def time_apart(calls: dict[str, Call], seconds: float) -> dict[str, float]:
    """ncnn has its own pool of threads, so each call gets longer turns, with a pause before each."""
    turns: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(TURNS):
        for name, call in calls.items():
            time.sleep(min(SETTLE, seconds))
            turns[name].append(time_in_turns({name: call}, seconds / TURNS / len(calls))[name])
    return {name: float(np.median(times)) for name, times in turns.items()}


def boxes(run: Run) -> Iterator[Row]:
    box = fsconv.shapes.box(3)
    names = {f"{channels} channels of {side} x {side}": (channels, side) for channels, side in SIZES}
    for name, (channels, side) in run.cases(names):
        workload = Workload(name, box, channels, channels, (side, side))
        layer = fsconv.freeze(workload.module("channels-last")).requires_grad_(False)
        x = workload.input(1, "channels-last")
        peers = {"ncnn": ncnn_call(run, layer, x, True), "ncnn, F(2,3)": ncnn_call(run, layer, x, False)}

        exact = F.conv2d(x.double(), box.to_dense(layer.weight).double(), layer.bias.double(), padding=1)[0]
        outputs = {"ours": layer(x)[0], "ncnn": torch.from_numpy(np.array(peers["ncnn"](False)))}
        errors = {who: (output - exact).norm() / exact.norm() for who, output in outputs.items()}
        if not errors["ncnn"] < 1e-4:
            raise AssertionError(f"{name}: ncnn's output differs by {errors['ncnn']:.1e} of its norm")

        seconds = time_apart({"ours": partial(layer, x), **peers}, run.seconds)
        yield {
            "Layer": name,
            "ms": milliseconds(seconds["ours"]),
            **{f"x {peer}": speed_up(seconds[peer] / seconds["ours"]) for peer in peers},
            "Our error": f"{errors['ours']:.1e}",
            "ncnn's error": f"{errors['ncnn']:.1e}",
        }
