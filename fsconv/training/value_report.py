"""The report of an evaluation that learnt a number: correlations take the place of accuracy."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fsconv.fields.interfaces import Table
from fsconv.training.metrics import Scored
from fsconv.training.regression import figures, mean_interval, within_groups
from fsconv.training.report import Entry, Report


class ValueReport(Report):
    """Its table `groups` has each tested group's correlations, and `summary` their means."""

    curves = ("spearman",)

    def _details(self) -> dict[str, Table]:
        names = dict(zip(self.groups.tolist(), (each.group for each in self.data.segments), strict=True))
        rows = [
            {"filter": entry.name, "group": names[group], "count": count, "spearman": rho, "pearson": r}
            for entry in self.entries
            for group, (count, rho, r) in within_groups(entry.segments, self.groups).items()
        ]
        return {"groups": rows}

    def _summary(self, entry: Entry) -> dict[str, Any]:
        return {"filter": entry.name} | figures(entry.segments, self.groups)

    def _differences(self, first: Entry, second: Entry) -> Iterator[dict[str, Any]]:
        """Paired: the mean over the groups of the difference in each."""
        one, other = (within_groups(entry.segments, self.groups) for entry in (first, second))
        if one:
            difference, low, high = mean_interval([one[g].spearman - other[g].spearman for g in one])
            row = {"filter": first.name, "minus": second.name, "measure": "spearman"}
            yield row | {"difference": difference, "low": low, "high": high}

    def _fold_figures(self, windows: Scored) -> dict[str, float]:
        found = figures([windows.by_segment()], self.groups)
        return {name: found[name] for name in ("spearman", "pearson", "overall_spearman")}

    def _score_columns(self) -> list[str]:
        return ["value", "predicted"]

    def _score_cells(self, owner: int, scores: np.ndarray) -> list[Any]:
        return [self.data.segments[owner].value, scores[0]]

    def _draw(self, folder: Path) -> None:
        from fsconv.training import plots

        titles = {"spearman": "held-out Spearman correlation"}
        plots.draw_epochs(folder / "epochs.png", self.tables["epochs"], titles)

    def _blocks(self) -> list[list[list[str]]]:
        lines = [["filter", "Spearman within groups (95% interval)", "Pearson", "groups", "Spearman overall"]]
        for row in self.tables["summary"]:
            within = [_shown(row, "spearman"), _shown(row, "pearson", interval=False), str(row["groups"])]
            lines.append([row["filter"], *within, _shown(row, "overall_spearman", interval=False)])
        differences = [["paired difference", "in Spearman within groups (95% interval)"]]
        for row in self.tables["differences"]:
            differences.append([f"{row['filter']} - {row['minus']}", _shown(row, "difference")])
        return [lines, differences]


def _shown(row: dict[str, Any], column: str, interval: bool = True) -> str:
    text = "-" if np.isnan(row[column]) else f"{row[column]:.3f}"
    if interval and not np.isnan(row["low"]):
        text += f" ({row['low']:.3f} to {row['high']:.3f})"
    return text
