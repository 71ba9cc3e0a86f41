"""What an evaluation found: its tables, as data, as text and as files."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fsconv.data.files import write_json
from fsconv.data.omissions import write_omissions
from fsconv.data.progress import aligned
from fsconv.data.scores import Output, combine, predicted_label
from fsconv.data.table import write_table
from fsconv.fields.interfaces import Reader, Table
from fsconv.training import metrics
from fsconv.training.metrics import Scored
from fsconv.training.splits import group_numbers
from fsconv.training.summary import describe, summarise

VERSION = 1
_TABLES = ("summary", "differences", "classes", "confusion", "folds", "epochs", "extra", "detections")
FILES = (
    *(f"{name}.csv" for name in _TABLES),
    *("groups.csv", "thresholds.csv", "thresholds.png"),
    *("scores.csv", "skipped.csv", "report.json", "epochs.png", "confusion.png"),
)


@dataclass
class FoldResult:
    """One config on one fold under one seed."""

    fold: int
    seed: int
    chosen: str  # the config's name
    output: Output
    record: dict[str, Any]
    scores: np.ndarray  # (members, windows, classes)
    truth: np.ndarray  # (windows, classes)
    owner: np.ndarray  # (windows,)

    def scored(self, how: str | int = "average") -> Scored:
        """By `average`, by `vote`, or of one member."""
        scores = self.scores[how] if isinstance(how, int) else combine(self.scores, how, self.output)
        return Scored(scores, self.truth, self.owner, self.output)


Results = Mapping[str, Sequence[FoldResult]]  # of each entry of --filters at each point of --sweep


class Entry:
    """A line of the summary: runs, one for each seed and way of scoring, that cover all the tested folds."""

    def __init__(self, name: str, results: Sequence[FoldResult], ways: Sequence[str | int] = ("average",)):
        self.name, self.results = name, results
        self.windows = [
            Scored.join([result.scored(way) for result in results if result.seed == seed])
            for seed in sorted({result.seed for result in results})
            for way in ways
        ]
        self.segments = [run.by_segment() for run in self.windows]

    def figure(self, measure: str, chosen: np.ndarray) -> float:
        """`accuracy`, `window_accuracy` or `auroc`, among the segments of the data that `chosen` marks."""
        if measure == "auroc":
            return float(np.mean([run.where(chosen[run.owner]).ranking(measure) for run in self.segments]))
        runs = self.segments if measure == "accuracy" else self.windows
        return float(np.mean([run.correct[chosen[run.owner]].mean() for run in runs]))


class Report:
    """`tables` maps a name to its rows, and each is written as NAME.csv. `str` gives the main figures."""

    # The held-out figures of each epoch, with the titles of their plots.
    curves: ClassVar = {"accuracy": "held-out {unit}s right", "window_accuracy": "held-out windows right"}

    def __init__(self, reader: Reader, unit: str, results: Results, only_folds: Sequence[int], folder: Path):
        self.data, self.unit = reader.data, unit
        self.groups, self.notes = group_numbers(self.data.segments), list(self.data.notes)
        self.only_folds = list(only_folds)  # empty if all the folds were run
        if only_folds:
            self.notes.append(f"The figures cover only some folds: {', '.join(map(str, only_folds))}.")
        self.folder = folder  # where the files belong
        self.methods = methods = [Entry(name, each) for name, each in results.items()]
        self.entries: list[Entry] = []  # the methods, and an ensemble's two further lines
        pairs: list[tuple[Entry, Entry]] = []
        for method in methods:
            self.entries.append(method)
            if method is not methods[0]:
                pairs.append((methods[0], method))
            members = min(len(result.scores) for result in method.results)
            if members > 1:
                vote = Entry(f"{method.name} (vote)", method.results, ["vote"])
                single = Entry(f"{method.name} (one member)", method.results, range(members))
                self.entries += [vote, single]
                pairs += [(method, single), (vote, single)]
            if failed := sum(bool(result.record.get("diverged")) for result in method.results):
                self.notes.append(f"{method.name} diverged on {failed} folds, which count as guesses")
        self.tables: dict[str, Table] = {
            "summary": [self._summary(entry) for entry in self.entries],
            "differences": [row for pair in pairs for row in self._differences(*pair)],
            **self._details(),
            "folds": [self._fold(method, result) for method in methods for result in method.results],
            "epochs": [row for method in methods for row in self._epochs(method)],
        }
        for method in methods:  # the field's own tables
            assessed = [
                result.record["assessed"] for result in method.results if result.record.get("assessed")
            ]
            for name, rows in reader.summarise(assessed).items():
                self.tables.setdefault(name, []).extend({"filter": method.name} | row for row in rows)

    def _details(self) -> dict[str, Table]:
        return {
            "classes": [row for entry in self.entries for row in self._classes(entry)],
            "confusion": [row for entry in self.entries for row in self._confusion(entry)],
        }

    def _summary(self, entry: Entry) -> dict[str, Any]:
        row: dict[str, Any] = {"filter": entry.name}
        for prefix, runs in (("", entry.segments), ("window_", entry.windows)):
            right = np.mean([run.correct for run in runs], 0)  # the share of the runs, for each item
            low, high = metrics.accuracy_interval(right, self.groups[runs[0].owner])
            figures = {"count": len(right), "accuracy": float(right.mean()), "low": low, "high": high}
            figures["majority"] = runs[0].majority()
            for measure in "auroc", "average_precision":
                figures[measure] = float(np.mean([run.ranking(measure) for run in runs]))
            row |= {prefix + name: value for name, value in figures.items()}
        return row

    def _differences(self, first: Entry, second: Entry) -> Iterator[dict[str, Any]]:
        """Paired: both sides lose the same groups in the jackknife."""
        tested = np.unique(self.groups[first.segments[0].owner])

        def gap(measure: str, used: np.ndarray) -> float:
            chosen = np.isin(self.groups, tested[used])
            return first.figure(measure, chosen) - second.figure(measure, chosen)

        measures = ["accuracy", "window_accuracy"]
        if first.segments[0].binary:
            measures.append("auroc")
        for measure in measures:
            difference = gap(measure, np.ones(len(tested), bool))
            error, z = metrics.jackknife(partial(gap, measure), tested)
            row = {"filter": first.name, "minus": second.name, "measure": measure, "difference": difference}
            yield row | {"low": difference - z * error, "high": difference + z * error}

    def _classes(self, entry: Entry) -> Iterator[dict[str, Any]]:
        runs = entry.segments
        columns = {
            "count": runs[0].truth.sum(0),
            "called": np.mean([run.predicted.sum(0) for run in runs], 0),
            "right": np.mean([(run.predicted & run.truth).sum(0) for run in runs], 0),
            "windows": entry.windows[0].truth.sum(0),
            "windows_right": np.mean([(run.predicted & run.truth).sum(0) for run in entry.windows], 0),
        }
        for measure in ("auroc", "average_precision"):
            columns[measure] = np.mean([run.per_class(measure) for run in runs], 0)
        for i, label in enumerate(self.data.classes):
            yield {"filter": entry.name, "label": label} | {name: v[i].item() for name, v in columns.items()}

    def confusion(self, entry: Entry) -> np.ndarray:
        return np.mean([run.confusion() for run in entry.segments], 0)

    def _confusion(self, entry: Entry) -> Iterator[dict[str, Any]]:
        if self.data.output != "multilabel":
            counts, names = self.confusion(entry), self.data.classes
            for i, j in np.argwhere(counts):
                yield {
                    "filter": entry.name,
                    "label": names[i],
                    "called": names[j],
                    "count": counts[i, j].item(),
                }

    def _fold(self, method: Entry, result: FoldResult) -> dict[str, Any]:
        histories = result.record.get("history", [])
        return {
            "filter": method.name,
            "fold": result.fold,
            "seed": result.seed,
            "chosen": result.chosen,
            **self._fold_figures(result.scored()),
            "parameters": result.record.get("parameters"),
            "epochs": sum(map(len, histories)),
            "seconds": sum(row["seconds"] for history in histories for row in history),
        }

    def _fold_figures(self, windows: Scored) -> dict[str, float]:
        segments = windows.by_segment()
        accuracies = {"accuracy": segments.accuracy(), "window_accuracy": windows.accuracy()}
        return accuracies | {"auroc": segments.ranking("auroc")}

    def _epochs(self, method: Entry) -> Iterator[dict[str, Any]]:
        """Means over the folds, seeds and members that reached each epoch."""
        rows = defaultdict(list)
        for history in (each for result in method.results for each in result.record.get("history", [])):
            for row in history:
                rows[row["epoch"]].append(row)
        for epoch, alike in rows.items():
            names = ("loss", "validation_loss", *self.curves)
            means = {name: float(np.mean([row.get(name, np.nan) for row in alike])) for name in names}
            yield {"filter": method.name, "epoch": epoch, "runs": len(alike)} | means

    def _scores(self) -> Iterator[list[Any]]:
        for method in self.methods:
            for result in method.results:
                scored = result.scored().by_segment()
                for owner, scores in zip(scored.owner, scored.scores, strict=True):
                    segment = self.data.segments[owner]
                    about = [method.name, result.fold, result.seed, segment.name, segment.group]
                    yield about + self._score_cells(owner, scores)

    def _score_columns(self) -> list[str]:
        return ["label", "called", *(f"score_{name}" for name in self.data.classes)]

    def _score_cells(self, owner: int, scores: np.ndarray) -> list[Any]:
        answer = predicted_label(scores, self.data.classes, self.data.output)
        return [";".join(self.data.segments[owner].labels), answer, *scores.tolist()]

    def write(self, folder: Path) -> None:
        for name, rows in self.tables.items():
            header = list(dict.fromkeys(key for row in rows for key in row)) or ["filter"]
            write_table(folder / f"{name}.csv", header, ([row.get(key) for key in header] for row in rows))
        header = ["filter", "fold", "seed", "name", "group", *self._score_columns()]
        write_table(folder / "scores.csv", header, self._scores())
        shapes = {
            method.name: [{"fold": each.fold, "shapes": each.record.get("shapes")} for each in method.results]
            for method in self.methods
        }
        whole = {"version": VERSION, "notes": self.notes, "tables": self.tables, "shapes": shapes}
        whole |= {"data": summarise(self.data, self.unit), "only_folds": self.only_folds}
        write_json(folder / "report.json", whole)
        write_omissions(folder / "skipped.csv", self.data.omissions)
        self._draw(folder)

    def _draw(self, folder: Path) -> None:
        from fsconv.training import plots

        if curves := self.tables.get("thresholds"):
            plots.draw_thresholds(folder / "thresholds.png", curves)
        titles = {name: title.format(unit=self.unit) for name, title in reversed(self.curves.items())}
        plots.draw_epochs(folder / "epochs.png", self.tables["epochs"], titles)
        if self.tables.get("confusion"):
            matrices = {entry.name: self.confusion(entry) for entry in self.entries}
            plots.draw_confusion(folder / "confusion.png", matrices, self.data.classes)

    def __str__(self) -> str:
        blocks = [aligned(lines) for lines in self._blocks() if len(lines) > 1]
        return "\n\n".join([*blocks, describe(summarise(self.data, self.unit), self.notes)])

    def _blocks(self) -> list[list[list[str]]]:
        """The printed tables, each as its lines of cells."""
        units = {"": self.unit}  # by the prefix of their columns
        if any(row["window_count"] != row["count"] for row in self.tables["summary"]):
            units["window_"] = "window"
        return [self._accuracy_lines(units), self._difference_lines(units), self._extra_lines()]

    def _accuracy_lines(self, units: dict[str, str]) -> list[list[str]]:
        headings = [f"{unit}s right (95% interval)" for unit in units.values()]
        lines = [["filter", *headings, "AUROC", "avg precision"]]
        for row in self.tables["summary"]:
            figures = ([row[prefix + name] for name in ("accuracy", "low", "high")] for prefix in units)
            shares = [f"{share:.1%} ({_interval(low, high, '.1%')})" for share, low, high in figures]
            lines.append([row["filter"], *shares, f"{row['auroc']:.3f}", f"{row['average_precision']:.3f}"])
        first = self.tables["summary"][0]
        majorities = [f"{first[prefix + 'majority']:.1%} of {first[prefix + 'count']}" for prefix in units]
        return [*lines, ["majority", *majorities, "", ""]]

    def _difference_lines(self, units: dict[str, str]) -> list[list[str]]:
        measures = {f"{prefix}accuracy": f"{unit}s right, points" for prefix, unit in units.items()}
        measures["auroc"] = "AUROC x 100"
        lines = [["paired difference", "in", "(95% interval)"]]
        for row in self.tables["differences"]:
            if row["measure"] in measures:
                difference, low, high = (100 * row[name] for name in ("difference", "low", "high"))
                size = f"{difference:+.1f} ({_interval(low, high, '+.1f')})"
                lines.append([f"{row['filter']} - {row['minus']}", measures[row["measure"]], size])
        return lines

    def _extra_lines(self) -> list[list[str]]:
        rows = self.tables.get("extra", [])
        columns = list(rows[0]) if rows else []
        lines = [[name.replace("_", " ") for name in columns]]
        for row in rows:
            values = map(row.get, columns)
            lines.append([f"{value:.4g}" if isinstance(value, float) else str(value) for value in values])
        return lines


def _interval(low: float, high: float, style: str) -> str:
    """An interval comes from the spread between groups, so a single test group has none."""
    return "no interval" if np.isnan(low) else f"{low:{style}} to {high:{style}}"


class ValueReport(Report):
    """For a number. The table `groups` has each tested group's correlations, and `summary` their means."""

    curves: ClassVar = {"spearman": "held-out Spearman correlation"}

    def _details(self) -> dict[str, Table]:
        names = dict(zip(self.groups.tolist(), (each.group for each in self.data.segments), strict=True))
        rows = [
            {"filter": entry.name, "group": names[group], "count": count, "spearman": rho, "pearson": r}
            for entry in self.entries
            for group, (count, rho, r) in metrics.within_groups(entry.segments, self.groups).items()
        ]
        return {"groups": rows}

    def _summary(self, entry: Entry) -> dict[str, Any]:
        return {"filter": entry.name} | metrics.value_figures(entry.segments, self.groups)

    def _differences(self, first: Entry, second: Entry) -> Iterator[dict[str, Any]]:
        """Paired: the mean over the groups of the difference in each."""
        one, other = (metrics.within_groups(entry.segments, self.groups) for entry in (first, second))
        if one:
            difference, low, high = metrics.mean_interval([one[g].spearman - other[g].spearman for g in one])
            row = {"filter": first.name, "minus": second.name, "measure": "spearman"}
            yield row | {"difference": difference, "low": low, "high": high}

    def _fold_figures(self, windows: Scored) -> dict[str, float]:
        found = metrics.value_figures([windows.by_segment()], self.groups)
        return {name: found[name] for name in ("spearman", "pearson", "overall_spearman")}

    def _score_columns(self) -> list[str]:
        return ["value", "predicted"]

    def _score_cells(self, owner: int, scores: np.ndarray) -> list[Any]:
        return [self.data.segments[owner].value, scores[0]]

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
