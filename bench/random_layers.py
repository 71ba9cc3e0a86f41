"""Layers that nobody tuned for."""

import math

import numpy as np
from workloads import LAYOUTS, Workload

import fsconv

MOST_DENSE_FLOPS = 4e9  # keeps the masked peer's time within reason


def draw(seed, number):
    """A workload, its batch, its layout and whether it runs under bfloat16 autocast."""
    rng = np.random.default_rng([seed, number])

    def pick(*values):
        return values[rng.integers(len(values))]

    while True:
        rank = pick(1, 2, 2, 2, 3)
        frame = [
            pick(*((3, 5, 9, 15, 31, 63), (1, 3, 3, 5, 7, 9, 13), (3, 3, 5))[rank - 1]) for _ in range(rank)
        ]
        mask = rng.random(frame) < pick(0.15, 0.3, 0.5, 0.8)
        size = tuple(
            int(math.exp(rng.uniform(*np.log(((32, 8000), (6, 200), (6, 40))[rank - 1])))) for _ in frame
        )
        widths = (1, 2, 3, 4, 8, 13, 16, 24, 32, 48, 64, 96, 100, 128, 256, 384, 512)
        channels, outputs, kind = pick(*widths), pick(*widths), pick(*["full"] * 4, "grouped", "depthwise")
        groups = {"full": 1, "grouped": pick(2, 4, 8, 32), "depthwise": channels}[kind]
        outputs = channels * pick(1, 1, 2) if kind == "depthwise" else outputs
        batch, stride, transposed = pick(1, 1, 2, 8, 20, 64), pick(1, 1, 1, 2), rng.random() < 0.15
        pixels = batch * math.prod(size)
        dense_flops = 2 * pixels * channels * outputs / groups * mask.size
        too_large = dense_flops > MOST_DENSE_FLOPS or pixels * max(channels, outputs) > 1e7
        if mask.sum() > 1 and not (channels % groups or outputs % groups or too_large):
            break
    layout, bfloat16 = pick(*LAYOUTS), pick(False, False, False, True)
    maps, cells = ("x".join(map(str, sizes)) for sizes in ((batch, channels, *size), frame))
    name = (
        f"{maps} -> {outputs}, {mask.sum()} of {cells}"
        + f", stride {stride}" * (stride > 1)
        + f", {groups} groups" * (groups > 1)
        + ", transposed" * transposed
        + ", last" * (layout == "channels-last")
        + ", bf16" * bfloat16
    )
    shape = fsconv.Shape.from_mask(mask)
    return Workload(name, shape, channels, outputs, size, stride, groups, transposed), batch, layout, bfloat16
