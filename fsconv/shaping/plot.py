"""The figure of a design: its correlation above, its shapes below."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from matplotlib.figure import Figure, SubFigure

from fsconv.shaping.correlations import Correlation
from fsconv.shaping.design import Design

_COLUMNS = 4


def plot_design(design: Design, names: Sequence[str] | None, origin: Literal["upper", "lower"]) -> Figure:
    shapes = design.shapes
    rank = shapes[0].ndim
    names = [f"axis {axis}" for axis in range(rank)] if names is None else names
    if len(names) != rank or origin not in ("upper", "lower"):
        raise ValueError(
            f"axes needs {rank} names and origin is 'upper' or 'lower'; got {names!r}, {origin!r}"
        )
    columns = min(len(shapes), _COLUMNS)
    rows = math.ceil(len(shapes) / columns)
    heights = [rows * (1.3 if rank == 1 else 2.5)]  # in inches
    if design.correlation is not None:
        heights.insert(0, 3.5)
    figure = Figure(figsize=(11, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    if design.correlation is not None:
        _draw_correlation(parts[0], design.correlation, names, origin)
    for i, (name, shape, layer) in enumerate(zip(design.names, shapes, design.layers, strict=True), 1):
        ax = shape.plot(parts[-1].add_subplot(rows, columns, i))
        scale = "x".join(map(str, layer.stride))
        ax.set_title(f"{name}\n{len(shape)} taps, cell = {scale}", fontsize="medium", parse_math=False)
        if rank == 2:
            ax.set_xticks(sorted({-shape.origin[1], 0, shape.kernel_size[1] - 1 - shape.origin[1]}))
        if rank == 1:
            ax.set(yticks=[], aspect="auto", box_aspect=0.15)
        elif origin == "lower":
            ax.invert_yaxis()
    return figure


def _draw_correlation(
    part: SubFigure, corr: Correlation, names: Sequence[str], origin: Literal["upper", "lower"]
) -> None:
    values = np.linalg.norm(corr.values, axis=(-2, -1)) if corr.categorical else corr.values
    values = np.where(corr.known, values, np.nan)
    label = "norm of the correlation matrix" if corr.categorical else "correlation"
    # Lag 0 is 1 by definition, and would flatten the scale of weakly correlated data.
    values[corr.radius] = np.nan
    ax = part.add_subplot()
    ax.set_xlabel(f"lag in {names[-1]}", parse_math=False)
    if values.ndim == 1:
        ax.plot(np.arange(len(values)) - corr.radius[0], values, ".-", markersize=3, linewidth=0.7)
        ax.set_ylabel(label)
        return
    if values.ndim == 3:
        values = values[corr.radius[0]]
        ax.set_title(f"at lag 0 in {names[0]}", parse_math=False)
    height, width = (r + 0.5 for r in corr.radius[-2:])
    bottom = -height if origin == "lower" else height
    extent = (-width, width, bottom, -bottom)
    image = ax.imshow(values, extent=extent, origin=origin, aspect="auto", interpolation="nearest")
    ax.set_box_aspect(np.clip(height / width, 0.3, 1.5))
    ax.set_ylabel(f"lag in {names[-2]}", parse_math=False)
    part.colorbar(image, ax.inset_axes((1.04, 0, 0.05, 1)), label=label)
