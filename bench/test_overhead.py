"""What a layer costs apart from its arithmetic: the call, the span of its shape, and memory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from workloads import LAYOUTS, WORKLOADS

import fsconv

CALLS = 1000  # so that a row's milliseconds are microseconds a call

PEAK_MEMORY = """
import sys, torch
from workloads import WORKLOADS, contenders, laid_out

def kilobytes(name):
    return int(open("/proc/self/status").read().split(name + ":")[1].split()[0])

workload, layout, batch = WORKLOADS["other"][int(sys.argv[1])], sys.argv[2], int(sys.argv[3])
layer, peers = contenders(workload, layout)
x = laid_out(torch.randn(batch, workload.in_channels, *workload.size), layout).requires_grad_()
grad = torch.randn_like(layer(x))
for module in (layer, peers["masked"]):
    for _ in range(2):
        open("/proc/self/clear_refs", "w").write("5")  # resets the peak
        before = kilobytes("VmRSS")
        torch.autograd.grad(module(x), [x, *module.parameters()], grad)
    print(kilobytes("VmHWM") - before)
"""


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("recorded", [False, True])
def test_tiny_call(race, batch, recorded):
    shape, x = fsconv.shapes.cross(3), torch.randn(batch, 4, 8, 8)
    weight, bias = torch.randn(4, 4, len(shape), requires_grad=recorded), torch.randn(4)
    dense = shape.to_dense(weight).detach().requires_grad_(recorded)

    def ours():
        for _ in range(CALLS):
            fsconv.conv2d(x, weight, shape, bias, padding=1)

    def stock():
        for _ in range(CALLS):
            F.conv2d(x, dense, bias, padding=1)

    race(ours, {"F.conv2d": stock}, f"{CALLS} tiny calls", name=f"batch {batch}", step="autograd" * recorded)


@pytest.mark.parametrize("reach", [1, 16, 256])
def test_span(race, reach):
    near, far = (fsconv.Conv1d(32, 32, fsconv.Shape([-r, 0, r]), padding="same") for r in (1, reach))
    x = torch.randn(8, 32, 8192)
    race(
        lambda: far(x).sum().backward(),
        {"reach 1": lambda: near(x).sum().backward()},
        "3 taps",
        name=f"reach {reach}",
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("index", range(len(WORKLOADS["other"])))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_peak_memory(race, index, layout):
    command = [sys.executable, "-c", PEAK_MEMORY, str(index), layout, "8"]
    freed_at_once = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    output = subprocess.check_output(command, cwd=Path(__file__).parent, env=freed_at_once)
    ours, masked = (int(kilobytes) / 1000 for kilobytes in output.split())
    name = WORKLOADS["other"][index].name
    race.remark(f"peak memory, batch 8, {layout}, {name}: {ours:.1f} MB, masked {masked:.1f} MB")
