"""What a layer costs apart from its arithmetic: the call, the span of its shape, and memory."""

import itertools
from collections.abc import Iterator

import torch
from memory import added_bytes
from peers import layer_call, stock_layers, tiny_calls
from report import Row, megabytes, microseconds, milliseconds, speed_up
from timing import time_in_turns
from workloads import LAYOUTS, WORKLOADS

import fsconv
from cpu_tables import Run

TINY_CALLS = {
    "forward": "forward",
    "forward, recorded by autograd": "recorded",
    "forward and backward": "all",
}


def tiny(run: Run) -> Iterator[Row]:
    for (name, passes), batch in itertools.product(run.cases(TINY_CALLS), (1, 2)):
        seconds = time_in_turns(tiny_calls(batch, passes), run.seconds)
        yield {
            "Call": name,
            "Batch": str(batch),
            "µs": microseconds(seconds["ours"]),
            "x masked": speed_up(seconds["masked"] / seconds["ours"]),
            "x bare `F.conv2d`": speed_up(seconds["bare"] / seconds["ours"]),
        }


def span(run: Run) -> Iterator[Row]:
    x = torch.randn(run.size(8, smoke=1), 32, 8192)
    calls = {}
    for reach in (1, 16, 256):
        layer = fsconv.Conv1d(32, 32, fsconv.Shape([-reach, 0, reach]), padding="same")
        calls[f"-{reach}, 0, {reach}"] = layer_call(layer, x)
    for offsets, seconds in time_in_turns(calls, 3 * run.seconds).items():
        yield {"Offsets": offsets, "ms": milliseconds(seconds)}


def layer_memory(run: Run) -> Iterator[Row]:
    workloads = {workload.name: workload for workload in WORKLOADS["other"]}
    for name, workload in run.cases(workloads):
        row = {"Layer": name}
        for layout in LAYOUTS:
            layer = workload.module(layout)
            peers = stock_layers(workload, layer, layout)
            x = workload.input(run.size(8, smoke=1), layout)
            sizes = []
            for module in (layer, peers["masked"], peers["shifted"]):
                call = layer_call(module, x)
                call()  # loads the code, and makes the output's gradient
                sizes.append(megabytes(added_bytes(call)))
            row[f"{layout.capitalize()}, MB"] = " / ".join(sizes)
        yield row
