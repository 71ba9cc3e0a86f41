"""Layers that nobody tuned for."""

import math
from typing import NamedTuple

import numpy as np
from workloads import Workload

import fsconv

RANKS = (1, 2, 2, 2, 3)
FRAME_SIDES = {1: (3, 5, 9, 15, 31, 63), 2: (1, 3, 3, 5, 7, 9, 13), 3: (3, 3, 5)}
SIZE_RANGES = {1: (32, 8000), 2: (6, 200), 3: (6, 40)}
WIDTHS = (1, 2, 3, 4, 8, 13, 16, 24, 32, 48, 64, 96, 100, 128, 256, 384, 512)
MAX_DENSE_FLOPS = 4e9  # keeps the masked peer's time within reason
MAX_ELEMENTS = 1e7


class RandomLayer(NamedTuple):
    workload: Workload
    batch: int
    layout: str
    autocast: bool


def draw(seed: int, number: int) -> RandomLayer:
    rng = np.random.default_rng([seed, number])

    def pick(*values):
        return values[rng.integers(len(values))]

    while True:
        rank = pick(*RANKS)
        frame = [pick(*FRAME_SIDES[rank]) for _ in range(rank)]
        mask = rng.random(frame) < pick(0.15, 0.3, 0.5, 0.8)
        size = tuple(int(math.exp(rng.uniform(*np.log(SIZE_RANGES[rank])))) for _ in frame)
        channels = pick(*WIDTHS)
        outputs = pick(*WIDTHS)
        kind = pick("full", "full", "full", "full", "grouped", "depthwise")
        groups = {"full": 1, "grouped": pick(2, 4, 8, 32), "depthwise": channels}[kind]
        if kind == "depthwise":
            outputs = channels * pick(1, 1, 2)
        batch = pick(1, 1, 2, 8, 20, 64)
        stride = pick(1, 1, 1, 2)
        transposed = rng.random() < 0.15

        pixels = batch * math.prod(size)
        dense_flops = 2 * pixels * channels * outputs / groups * mask.size
        fits = dense_flops <= MAX_DENSE_FLOPS and pixels * max(channels, outputs) <= MAX_ELEMENTS
        if fits and mask.sum() > 1 and channels % groups == 0 and outputs % groups == 0:
            break
    layout = pick("contiguous", "channels-last")
    autocast = pick(False, False, False, True)

    words = [f"{_by(batch, channels, *size)} to {outputs}", f"{mask.sum()} taps of {_by(*frame)}", layout]
    traits = {
        f"stride {stride}": stride > 1,
        f"{groups} groups": groups > 1,
        "transposed": transposed,
        "bfloat16": autocast,
    }
    name = ", ".join(words + [trait for trait, holds in traits.items() if holds])
    shape = fsconv.Shape.from_mask(mask)
    workload = Workload(name, shape, channels, outputs, size, stride, groups, transposed)
    return RandomLayer(workload, batch, layout, autocast)


def _by(*sizes: int) -> str:
    return "x".join(map(str, sizes))
