"""An evaluation's pictures."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fsconv.data.figures import caption, saved_figure

MAX_PANELS = 9
MAX_NAMED_CLASSES = 40


def draw_epochs(path: Path, rows: Sequence[Mapping[str, Any]], held_out: Mapping[str, str]) -> None:
    """The loss, and a panel for each column in `held_out`, which gives its title."""
    titles = {"loss": "training loss", **held_out}
    with saved_figure(path, 11, 3.8) as figure:
        panels = figure.subplots(1, len(titles))
        for ax, (column, title) in zip(panels, titles.items(), strict=True):
            for name in dict.fromkeys(row["filter"] for row in rows):
                known = [row for row in rows if row["filter"] == name and math.isfinite(row[column])]
                ax.plot([row["epoch"] for row in known], [row[column] for row in known], ".-", label=name)
            ax.set(xlabel="epoch", title=title)
            ax.xaxis.set_major_locator(MaxNLocator(integer=True))
            ax.grid(alpha=0.3)
            if column.endswith("accuracy"):
                ax.yaxis.set_major_formatter(PercentFormatter(1))
        if rows:
            panels[0].legend(fontsize="small")


def draw_confusion(path: Path, matrices: Mapping[str, np.ndarray], classes: Sequence[str]) -> None:
    """Counts (true, called), shaded by their share of the true class."""
    shown = list(matrices.items())[:MAX_PANELS]
    named = len(classes) <= MAX_NAMED_CLASSES
    side, columns = 3.5 + 0.22 * min(len(classes), MAX_NAMED_CLASSES), min(3, len(shown))
    rows = math.ceil(len(shown) / columns)
    with saved_figure(path, side * columns, side * rows) as figure:
        for number, (name, counts) in enumerate(shown, 1):
            ax = figure.add_subplot(rows, columns, number)
            shares = counts / np.maximum(counts.sum(1, keepdims=True), 1e-9)
            ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
            ax.set(title=name, xlabel="called", ylabel="true")
            if named:
                labels = list(map(caption, classes))
                ax.set_xticks(range(len(classes)), labels, rotation=90, fontsize="small")
                ax.set_yticks(range(len(classes)), labels, fontsize="small")
                for i, j in np.argwhere(counts):
                    colour = "white" if shares[i, j] > 0.5 else "black"
                    ax.text(
                        j, i, f"{round(counts[i, j], 1):g}", ha="center", va="center", color=colour, size=8
                    )


def draw_thresholds(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """A detector's precision and recall against the threshold, in a panel for each class."""
    classes = list(dict.fromkeys(row["class"] for row in rows))[:MAX_NAMED_CLASSES]
    filters = list(dict.fromkeys(row["filter"] for row in rows))
    columns = min(4, len(classes))
    lines = math.ceil(len(classes) / columns)
    with saved_figure(path, 3.6 * columns, 3 * lines) as figure:
        for number, name in enumerate(classes, 1):
            ax = figure.add_subplot(lines, columns, number)
            for colour, method in enumerate(filters):
                own = [row for row in rows if (row["class"], row["filter"]) == (name, method)]
                for measure, style in ("precision", "-"), ("recall", "--"):
                    points = np.array([(row["threshold"], row[measure]) for row in own], float)
                    ax.plot(*points.T, style, color=f"C{colour}", label=f"{method}: {measure}")
            ax.set(title=caption(name), xlabel="threshold", xlim=(0, 1), ylim=(0, 1.02))
            ax.grid(alpha=0.3)
        figure.axes[0].legend(fontsize="small")
