"""The layers that are timed: those of workloads.json, and what describes any other."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import fsconv

LAYOUTS = ("channels-last", "contiguous")


@dataclass(frozen=True)
class Workload:
    """A layer padded by half its frame, so that stride 1 keeps the size."""

    name: str
    shape: fsconv.Shape
    in_channels: int
    out_channels: int
    size: tuple[int, ...]
    stride: int = 1
    groups: int = 1
    transposed: bool = False

    @property
    def padding(self) -> tuple[int, ...]:
        return tuple(side // 2 for side in self.shape.kernel_size)

    @property
    def cells(self) -> np.ndarray:
        """(taps, axes): the place of each tap in the frame."""
        return np.add(self.shape.offsets, self.shape.origin)

    @property
    def output_size(self) -> tuple[int, ...]:
        axes = zip(self.size, self.padding, self.shape.kernel_size, strict=True)
        if self.transposed:
            return tuple((length - 1) * self.stride - 2 * pad + side for length, pad, side in axes)
        return tuple((length + 2 * pad - side) // self.stride + 1 for length, pad, side in axes)

    def module(self, layout: str) -> nn.Module:
        kind = "ConvTranspose" if self.transposed else "Conv"
        layer = getattr(fsconv, f"{kind}{len(self.size)}d")(
            self.in_channels, self.out_channels, self.shape, self.stride, self.padding, groups=self.groups
        )
        layer.channels_last = layout == "channels-last"
        return layer

    def input(
        self, batch: int, layout: str, device: str = "cpu", dtype: torch.dtype = torch.float32
    ) -> Tensor:
        if layout == "channels-last":
            return torch.randn(batch, *self.size, self.in_channels, device=device, dtype=dtype).movedim(-1, 1)
        return torch.randn(batch, self.in_channels, *self.size, device=device, dtype=dtype)

    def flops(self, batch: int, inside: bool = False) -> int:
        """Of one pass over the taps. With `inside`, the products that fall in the padding don't count."""
        read_size, write_size = self.size, self.output_size
        if self.transposed:  # it is the input gradient of a convolution from its output to its input
            read_size, write_size = write_size, read_size
        per_position = 2 * batch * self.in_channels * self.out_channels // self.groups
        if not inside:
            return per_position * len(self.shape) * math.prod(write_size)
        positions = np.ones(len(self.shape), np.int64)  # for each tap
        for axis, offsets in enumerate((self.cells - self.padding).T):
            reads = offsets[:, None] + self.stride * np.arange(write_size[axis])
            positions *= ((reads >= 0) & (reads < read_size[axis])).sum(1)
        return per_position * int(positions.sum())


def _load() -> dict[str, list[Workload]]:
    families = json.loads(Path(__file__).with_name("workloads.json").read_text())
    return {
        family: [_workload(f"{family} {number}", entry) for number, entry in enumerate(entries, 1)]
        for family, entries in families.items()
    }


def _workload(default_name: str, entry: dict) -> Workload:
    size = tuple(entry.pop("size"))
    if "shape" in entry:
        shape = fsconv.Shape.parse("\n".join(entry.pop("shape")), len(size))
    else:
        shape = fsconv.Shape(entry.pop("offsets"))
    return Workload(entry.pop("name", default_name), shape, size=size, **entry)


WORKLOADS = _load()  # by family: the three networks, and "other"
BY_NAME = {workload.name: workload for family in WORKLOADS.values() for workload in family}
