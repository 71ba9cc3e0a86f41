"""Dense 3x3 layers in inference, beside ncnn, an engine that has Winograd kernels too.

ncnn is no dependency of fsconv. Without it, the table has our own figures alone, and says so.
"""

import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
import torch.nn.functional as F
from report import Row, milliseconds, speed_up
from timing import Call, time_in_turns
from torch import Tensor, nn
from workloads import Workload

import fsconv
from cpu_tables import Run

# The channels, and the side of the maps.
SIZES = ((64, 56), (128, 56), (256, 56), (32, 224), (128, 28), (256, 14), (512, 7))
SETTLE = 0.1  # seconds for one library's idle threads to stop spinning
TURNS = 3
PEERS = {"ncnn": True, "ncnn, F(2,3)": False}  # whether each may use larger tiles


def ncnn_call(run: Run, layer: nn.Module, x: Tensor, larger_tiles: bool) -> Call:
    """ncnn's layer in float32, with the input and the output in its own packed layout."""
    import ncnn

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


def relative_error(output: Tensor, exact: Tensor) -> float:
    return float((output - exact).norm() / exact.norm())


def boxes(run: Run) -> Iterator[Row]:
    has_ncnn = find_spec("ncnn") is not None
    if not has_ncnn:
        run.notes.append("ncnn is not installed, so it was not timed: run `pip install ncnn`.")
    box = fsconv.shapes.box(3)
    names = {f"{channels} channels of {side} x {side}": (channels, side) for channels, side in SIZES}
    for name, (channels, side) in run.cases(names):
        workload = Workload(name, box, channels, channels, (side, side))
        layer = fsconv.freeze(workload.module("channels-last")).requires_grad_(False)
        x = workload.input(1, "channels-last")
        exact = F.conv2d(x.double(), box.to_dense(layer.weight).double(), layer.bias.double(), padding=1)[0]
        errors = {"Our error": relative_error(layer(x)[0], exact)}
        peers = {}
        if has_ncnn:
            peers = {peer: ncnn_call(run, layer, x, larger_tiles) for peer, larger_tiles in PEERS.items()}
            error = relative_error(torch.from_numpy(np.array(peers["ncnn"](False))), exact)
            if not error < 1e-4:
                raise AssertionError(f"{name}: ncnn's output differs by {error:.1e} of its norm")
            errors["ncnn's error"] = error

        seconds = time_apart({"ours": partial(layer, x), **peers}, run.seconds)
        row = {"Layer": name, "ms": milliseconds(seconds["ours"])}
        for peer in PEERS:
            row[f"x {peer}"] = speed_up(seconds[peer] / seconds["ours"]) if has_ncnn else "not installed"
        yield row | {heading: f"{error:.1e}" for heading, error in errors.items()}
