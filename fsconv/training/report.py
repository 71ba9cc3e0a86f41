"""What an evaluation found: its tables, as data, as text and as files."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fsconv.data.dataset import Dataset, Output
from fsconv.data.files import write_json
from fsconv.data.omissions import write_omissions
from fsconv.data.progress import aligned
from fsconv.data.table import write_table
from fsconv.training.metrics import Scored, accuracy_interval, jackknife
from fsconv.training.model import combine
from fsconv.training.preset import Preset
from fsconv.training.splits import group_numbers
from fsconv.training.summary import describe, summarise

VERSION = 1
_TABLES = ("summary", "differences", "classes", "confusion", "folds", "epochs", "extra", "detections")
FILES = (
    *(f"{name}.csv" for name in _TABLES),
    *("scores.csv", "skipped.csv", "report.json", "epochs.png", "confusion.png"),
)
Table = list[dict[str, Any]]


@dataclass
class Outcome:
    """One plan on one fold under one seed."""

    fold: int
    seed: int
    plan: str
    output: Output
    record: dict[str, Any]
    scores: np.ndarray  # (members, windows, classes)
    truth: np.ndarray  # (windows, classes)
    owner: np.ndarray  # (windows,)

    def scored(self, how: str | int = "average") -> Scored:
        """By `average`, by `vote`, or of one member."""
        scores = self.scores[how] if isinstance(how, int) else combine(self.scores, how, self.output)
        return Scored(scores, self.truth, self.owner, self.output)


@dataclass
class Arm:
    name: str
    preset: Preset
    outcomes: list[Outcome]


class Entry:
    """A line of the summary: runs (one a seed and member) that each cover all the tested folds."""

    def __init__(self, name: str, arm: Arm, ways: Sequence[str | int]):
        self.name = name
        seeds = sorted({outcome.seed for outcome in arm.outcomes})
        self.runs = [(seed, way) for seed in seeds for way in ways]
        self.windows = [
            Scored.join([o.scored(way) for o in arm.outcomes if o.seed == s]) for s, way in self.runs
        ]
        self.segments = [run.by_segment(arm.preset) for run in self.windows]


def _right(runs: Sequence[Scored]) -> np.ndarray:
    """(N,): the share of the runs that get each item right."""
    return np.mean([run.right for run in runs], 0)


def _ranking(runs: Sequence[Scored], measure: str) -> float:
    return float(np.mean([run.ranking(measure) for run in runs]))


class Report:
    """`tables` maps a name to its rows, and each is written as NAME.csv. `str` gives the main figures."""

    def __init__(self, data: Dataset, arms: Sequence[Arm], only_folds: Sequence[int], folder: Path):
        self.data, self.arms, self.groups = data, arms, group_numbers(data.segments)
        self.notes, self.unit = list(data.notes), arms[0].preset.unit
        self.only_folds = list(only_folds)  # empty if all the folds were run
        if only_folds:
            self.notes.append(f"The figures cover only some folds: {', '.join(map(str, only_folds))}.")
        self.folder = folder  # where the files belong
        self.entries: list[Entry] = []
        pairs: list[tuple[Entry, Entry]] = []
        for arm in arms:
            members = min(len(outcome.scores) for outcome in arm.outcomes)
            main = Entry(arm.name, arm, ["average"])
            pairs += [(self.entries[0], main)] if self.entries else []
            self.entries.append(main)
            if members > 1:
                vote = Entry(f"{arm.name} (vote)", arm, ["vote"])
                single = Entry(f"{arm.name} (one member)", arm, range(members))
                self.entries += [vote, single]
                pairs += [(main, single), (vote, single)]
            if failed := sum(bool(outcome.record.get("diverged")) for outcome in arm.outcomes):
                self.notes.append(f"{arm.name} diverged on {failed} folds, which count as guesses")
        self.tables: dict[str, Table] = {
            "summary": [self._summary(entry) for entry in self.entries],
            "differences": [row for pair in pairs for row in self._differences(*pair)],
            "classes": [row for entry in self.entries for row in self._classes(entry)],
            "confusion": [row for entry in self.entries for row in self._confusion(entry)],
            "folds": [self._fold(arm, outcome) for arm in arms for outcome in arm.outcomes],
            "epochs": [row for arm in arms for row in self._epochs(arm)],
        }
        self._assessments()

    def _summary(self, entry: Entry) -> dict[str, Any]:
        row: dict[str, Any] = {"filter": entry.name}
        for prefix, runs in (("", entry.segments), ("window_", entry.windows)):
            right = _right(runs)
            low, high = accuracy_interval(right, self.groups[runs[0].owner])
            figures = {"count": len(right), "accuracy": float(right.mean()), "low": low, "high": high}
            figures["majority"] = runs[0].majority()
            figures |= {measure: _ranking(runs, measure) for measure in ("auroc", "average_precision")}
            row |= {prefix + name: value for name, value in figures.items()}
        return row

    def _differences(self, first: Entry, second: Entry) -> Iterator[dict[str, Any]]:
        """Paired: both sides lose the same groups in the jackknife."""
        groups = np.arange(self.groups.max() + 1)
        tested = np.unique(self.groups[first.segments[0].owner])

        def accuracy(runs: Sequence[Scored]) -> Any:
            right, owners = _right(runs), self.groups[runs[0].owner]
            hits, counts = (np.bincount(owners, weights, len(groups))[tested] for weights in (right, None))
            return lambda used: hits[used].sum() / counts[used].sum()

        def auroc(runs: Sequence[Scored]) -> Any:
            owners = np.searchsorted(tested, self.groups[runs[0].owner])
            return lambda used: _ranking([run.where(used[owners]) for run in runs], "auroc")

        measures = {
            "accuracy": (accuracy(first.segments), accuracy(second.segments)),
            "window_accuracy": (accuracy(first.windows), accuracy(second.windows)),
        }
        if first.segments[0].binary:
            measures["auroc"] = auroc(first.segments), auroc(second.segments)
        for measure, (one, other) in measures.items():

            def gap(used: np.ndarray, one: Any = one, other: Any = other) -> float:
                return float(one(used) - other(used))

            difference, (error, z) = gap(np.ones(len(tested), bool)), jackknife(gap, tested)
            row = {"filter": first.name, "minus": second.name, "measure": measure, "difference": difference}
            yield row | {"low": difference - z * error, "high": difference + z * error}

    def _classes(self, entry: Entry) -> Iterator[dict[str, Any]]:
        runs = entry.segments
        columns = {
            "count": runs[0].truth.sum(0),
            "called": np.mean([run.called.sum(0) for run in runs], 0),
            "right": np.mean([(run.called & run.truth).sum(0) for run in runs], 0),
            "windows": entry.windows[0].truth.sum(0),
            "windows_right": np.mean([(run.called & run.truth).sum(0) for run in entry.windows], 0),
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

    def _fold(self, arm: Arm, outcome: Outcome) -> dict[str, Any]:
        windows = outcome.scored()
        segments, histories = windows.by_segment(arm.preset), outcome.record.get("history", [])
        return {
            "filter": arm.name,
            "fold": outcome.fold,
            "seed": outcome.seed,
            "chosen": outcome.plan,
            "accuracy": segments.accuracy(),
            "window_accuracy": windows.accuracy(),
            "auroc": segments.ranking("auroc"),
            "parameters": outcome.record.get("parameters"),
            "epochs": sum(map(len, histories)),
            "seconds": sum(row["seconds"] for history in histories for row in history),
        }

    def _epochs(self, arm: Arm) -> Iterator[dict[str, Any]]:
        """Means over the folds, seeds and members that reached each epoch."""
        rows = defaultdict(list)
        for history in (each for outcome in arm.outcomes for each in outcome.record.get("history", [])):
            for row in history:
                rows[row["epoch"]].append(row)
        for epoch, alike in rows.items():
            names = ("loss", "validation_loss", "accuracy", "window_accuracy")
            means = {name: float(np.mean([row.get(name, np.nan) for row in alike])) for name in names}
            yield {"filter": arm.name, "epoch": epoch, "runs": len(alike)} | means

    def _assessments(self) -> None:
        """The preset's own figures: numbers go into the table `extra`, and lists become tables."""
        for arm in self.arms:
            assessed = [o.record["assessed"] for o in arm.outcomes if o.record.get("assessed") is not None]
            figures = arm.preset.summarise(assessed) if assessed else {}
            for name in [name for name, value in figures.items() if isinstance(value, list)]:
                self.tables.setdefault(name, []).extend(
                    {"filter": arm.name} | row for row in figures.pop(name)
                )
            if figures:
                self.tables.setdefault("extra", []).append({"filter": arm.name} | figures)

    def _scores(self) -> Iterator[list[Any]]:
        for arm in self.arms:
            for outcome in arm.outcomes:
                scored = outcome.scored().by_segment(arm.preset)
                for owner, called, scores in zip(scored.owner, scored.called, scored.scores, strict=True):
                    segment, names = self.data.segments[owner], itertools.compress(self.data.classes, called)
                    about = [segment.name, segment.group, ";".join(segment.labels), ";".join(names)]
                    yield [arm.name, outcome.fold, outcome.seed, *about, *scores.tolist()]

    def write(self, folder: Path) -> None:
        from fsconv.training import plots

        for name, rows in self.tables.items():
            header = list(dict.fromkeys(key for row in rows for key in row)) or ["filter"]
            write_table(folder / f"{name}.csv", header, ([row.get(key) for key in header] for row in rows))
        header = ["filter", "fold", "seed", "name", "group", "label", "called"]
        write_table(folder / "scores.csv", header + [f"score_{c}" for c in self.data.classes], self._scores())
        shapes = {
            a.name: [{"fold": o.fold, "shapes": o.record.get("shapes")} for o in a.outcomes]
            for a in self.arms
        }
        whole = {"version": VERSION, "notes": self.notes, "tables": self.tables, "shapes": shapes}
        whole |= {"data": summarise(self.data, self.unit), "only_folds": self.only_folds}
        write_json(folder / "report.json", _strict(whole))
        write_omissions(folder / "skipped.csv", self.data.omissions)
        plots.draw_epochs(folder / "epochs.png", self.tables["epochs"], self.unit)
        if self.data.output != "multilabel":
            matrices = {entry.name: self.confusion(entry) for entry in self.entries}
            plots.draw_confusion(folder / "confusion.png", matrices, self.data.classes)

    def __str__(self) -> str:
        summary = self.tables["summary"]
        first = summary[0]
        levels = {"": self.unit}
        if any(row["window_count"] != row["count"] for row in summary):
            levels["window_"] = "window"
        rows = [
            [
                "filter",
                *(f"{unit}s right (95% interval)" for unit in levels.values()),
                "AUROC",
                "avg precision",
            ]
        ]
        for row in summary:
            shares = [
                f"{row[p + 'accuracy']:.1%} ({row[p + 'low']:.1%} to {row[p + 'high']:.1%})" for p in levels
            ]
            rows.append([row["filter"], *shares, f"{row['auroc']:.3f}", f"{row['average_precision']:.3f}"])
        rows.append(
            ["majority", *(f"{first[p + 'majority']:.1%} of {first[p + 'count']}" for p in levels), "", ""]
        )
        blocks = [aligned(rows)]

        names = {f"{p}accuracy": f"{unit}s right, points" for p, unit in levels.items()} | {
            "auroc": "AUROC x 100"
        }
        rows = [["paired difference", "in", "(95% interval)"]]
        for row in self.tables["differences"]:
            if row["measure"] in names:
                size = "{:+.1f} ({:+.1f} to {:+.1f})".format(
                    *(100 * row[k] for k in ("difference", "low", "high"))
                )
                rows.append([f"{row['filter']} - {row['minus']}", names[row["measure"]], size])
        blocks += [aligned(rows)] if len(rows) > 1 else []
        if extra := self.tables.get("extra"):
            cells = [
                [f"{v:.4g}" if isinstance(v, float) else str(v) for v in map(r.get, extra[0])] for r in extra
            ]
            blocks.append(aligned([[name.replace("_", " ") for name in extra[0]], *cells]))
        blocks.append(describe(summarise(self.data, self.unit), self.notes))
        return "\n\n".join(blocks)


def _strict(value: Any) -> Any:
    """JSON has no NaN, and knows no numpy."""
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict(each) for each in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
