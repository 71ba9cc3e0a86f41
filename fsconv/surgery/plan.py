"""The report of a conversion."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fsconv.shape import Shape

Action = Literal["convert", "pack", "leave"]


class Times(NamedTuple):
    """The seconds that a layer's convolutions take on the example, on torch's kernels and on ours."""

    stock: float
    shaped: float

    def __str__(self) -> str:
        return f"{self.stock * 1e3:.3f} / {self.shaped * 1e3:.3f}"


@dataclass(frozen=True)
class LayerPlan:
    """What `convert` does to one convolution.

    Attributes:
        name: The name of the layer, or of the module that calls the convolution.
        action: "convert" changes the layer in place, "pack" replaces it, and "leave" keeps torch's kernels.
        reason: What makes the holes, or why the layer is left.
        shape: The taps that it runs on, or that it was timed on.
        inference: The times of the forward pass without gradients, if there is an example.
        training: The times of the forward and backward passes together, if there is an example.
    """

    name: str
    action: Action
    reason: str
    shape: Shape | None = None
    inference: Times | None = None
    training: Times | None = None


@dataclass(frozen=True, repr=False)
class Plan:
    """One `LayerPlan` per conv and, given an example, the whole model's seconds before and after."""

    layers: tuple[LayerPlan, ...]
    before: float | None = None
    after: float | None = None

    def __iter__(self) -> Iterator[LayerPlan]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __repr__(self) -> str:
        is_timed = any(layer.inference for layer in self)
        time_headings = ["inference", "training"] if is_timed else []
        rows = [["layer", "action", *time_headings, "taps", "why"]]
        for layer in self:
            taps = ""
            if layer.shape is not None:
                taps = f"{len(layer.shape)} of {math.prod(layer.shape.kernel_size)}"
            time_cells = [str(layer.inference or ""), str(layer.training or "")] if is_timed else []
            rows.append([layer.name or "(model)", layer.action, *time_cells, taps, layer.reason])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if self.layers else []
        if is_timed:
            lines.append("times are milliseconds on torch's kernels / on fsconv's")
        changed = sum(layer.action != "leave" for layer in self)
        lines.append(f"{changed} of {len(self)} convolutions convert")
        if self.before and self.after:
            times = f"{self.before * 1e3:.2f} ms before, {self.after * 1e3:.2f} ms after"
            lines.append(f"whole model: {times} ({self.before / self.after:.2f}x)")
        return "\n".join(lines)
