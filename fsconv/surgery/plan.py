"""The report of a conversion."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from fsconv.shape import Shape

Action = Literal["convert", "pack", "leave"]


@dataclass(frozen=True)
class LayerPlan:
    """What `convert` does to one convolution.

    Attributes:
        name: The layer's name in the model.
        action: "convert" changes the layer in place, "pack" replaces it, and "leave" does nothing.
        reason: What makes the holes, or why the layer is left.
        shape: The live taps, if it has holes.
    """

    name: str
    action: Action
    reason: str
    shape: Shape | None = None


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
        rows = [("layer", "action", "taps", "why")]
        for layer in self:
            taps = ""
            if layer.shape is not None:
                taps = f"{len(layer.shape)} of {math.prod(layer.shape.kernel_size)}"
            rows.append((layer.name or "(model)", layer.action, taps, layer.reason))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if self.layers else []
        changed = sum(layer.action != "leave" for layer in self)
        lines.append(f"{changed} of {len(self)} convolutions convert")
        if self.before and self.after:
            times = f"{self.before * 1e3:.2f} ms before, {self.after * 1e3:.2f} ms after"
            lines.append(f"whole model: {times} ({self.before / self.after:.2f}x)")
        return "\n".join(lines)
