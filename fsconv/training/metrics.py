"""Held-out scores, and the figures and intervals made from them.

`groups` has the number of each segment's group, so `groups[scored.owner]` gives the groups of the rows.
`runs` have scored the same segments, under other seeds or with other networks.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy  # which loads the slow `stats` only when that is used

from fsconv.data.progress import counted
from fsconv.data.scores import Output, pool, predicted

JACKKNIFE_BLOCKS = 100
MIN_GROUP = 10  # segments; a correlation among fewer is mostly noise


@dataclass
class Scored:
    """Held-out windows or segments."""

    scores: np.ndarray  # (N, classes) probabilities, or (N, 1) values
    truth: np.ndarray  # (N, classes) bool, or (N, 1) values
    owner: np.ndarray  # (N,) the number of each one's segment, ascending within a fold
    output: Output

    @staticmethod
    def join(parts: Sequence[Scored]) -> Scored:
        scores, truth, owner = zip(*((part.scores, part.truth, part.owner) for part in parts), strict=True)
        return Scored(np.concatenate(scores), np.concatenate(truth), np.concatenate(owner), parts[0].output)

    def where(self, chosen: np.ndarray) -> Scored:
        return Scored(self.scores[chosen], self.truth[chosen], self.owner[chosen], self.output)

    def by_segment(self) -> Scored:
        """The windows of each segment, pooled."""
        starts = np.flatnonzero(np.diff(self.owner, prepend=-1))
        if len(starts) == len(self.owner):  # a window each: nothing to pool
            return self
        scores = np.array([pool(part, self.output) for part in np.split(self.scores, starts[1:])])
        return Scored(scores, np.maximum.reduceat(self.truth, starts), self.owner[starts], self.output)

    @property
    def predicted(self) -> np.ndarray:
        """Boolean (N, classes)."""
        return predicted(self.scores, self.output)

    @cached_property
    def correct(self) -> np.ndarray:
        """Boolean (N,): whether the prediction is right about every class."""
        return (self.predicted == self.truth).all(1)

    def accuracy(self) -> float:
        return float(self.correct.mean())

    def majority(self) -> float:
        """The accuracy of the best constant answer."""
        _, counts = np.unique(np.packbits(self.truth, 1), axis=0, return_counts=True)
        return float(counts.max() / len(self.truth))

    def confusion(self) -> np.ndarray:
        """Counts (true class, predicted class)."""
        n = self.truth.shape[1]
        return np.bincount(self.truth.argmax(1) * n + self.scores.argmax(1), minlength=n * n).reshape(n, n)

    def per_class(self, measure: str) -> np.ndarray:
        """`auroc` or `average_precision` of each class against the rest; NaN where it is undefined."""
        from sklearn.metrics import average_precision_score, roc_auc_score

        function = roc_auc_score if measure == "auroc" else average_precision_score
        columns = zip(self.truth.T, self.scores.T, strict=True)
        return np.array([function(t, s) if 0 < t.sum() < len(t) else np.nan for t, s in columns])

    def ranking(self, measure: str) -> float:
        """The same for the second of two classes, or else its mean over the classes."""
        judged = replace(self, scores=self.scores[:, 1:], truth=self.truth[:, 1:]) if self.binary else self
        values = judged.per_class(measure)
        return float(np.nanmean(values)) if np.isfinite(values).any() else np.nan

    @property
    def binary(self) -> bool:
        return self.output != "multilabel" and self.scores.shape[1] == 2


def jackknife(statistic: Callable[[np.ndarray], float], groups: np.ndarray) -> tuple[float, float]:
    """(standard error, its multiplier for 95%) of `statistic(mask of the items to use)`.

    Windows of one recording are not independent, so whole groups (N,) are left out in turn.
    """
    blocks = np.unique(groups, return_inverse=True)[1] % JACKKNIFE_BLOCKS
    n = int(blocks.max()) + 1
    if n < 2:
        return np.nan, np.nan
    values = [statistic(blocks != block) for block in range(n)]
    return float(np.sqrt((n - 1) * np.var(values))), float(scipy.stats.t.ppf(0.975, n - 1))


def accuracy_interval(correct: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """Wilson's 95% interval for the mean of `correct` (N,), at the sample size that the groups amount to."""
    error, z = jackknife(lambda used: correct[used].mean(), groups)
    p = correct.mean()
    n = min(p * (1 - p) / error**2, len(correct)) if error > 1e-12 else len(np.unique(groups))
    centre, half = p + z * z / (2 * n), z * np.sqrt(p * (1 - p) / n + z * z / (4 * n * n))
    low, high = np.clip(np.array([centre - half, centre + half]) / (1 + z * z / n), 0, 1)
    return float(low), float(high)


class Correlations(NamedTuple):
    """Of the predictions with the true values, among some segments."""

    segments: int
    spearman: float
    pearson: float


def correlations(runs: Sequence[Scored]) -> Correlations:
    """The means over the runs. NaN if the true values are all equal; a constant prediction counts as 0."""
    true = runs[0].truth[:, 0].astype(float)
    if np.ptp(true) == 0:
        return Correlations(len(true), np.nan, np.nan)
    predictions = [run.scores[:, 0].astype(float) for run in runs]
    spearman, pearson = (
        float(np.mean([function(each, true).statistic if np.ptp(each) else 0 for each in predictions]))
        for function in (scipy.stats.spearmanr, scipy.stats.pearsonr)
    )
    return Correlations(len(true), spearman, pearson)


def within_groups(runs: Sequence[Scored], groups: np.ndarray) -> dict[int, Correlations]:
    """By the number of each group that has enough segments, and values that differ."""
    members = scipy.ndimage.value_indices(groups[runs[0].owner])
    found = {
        int(group): correlations([run.where(rows) for run in runs])
        for group, (rows,) in members.items()
        if len(rows) >= MIN_GROUP
    }
    return {group: each for group, each in found.items() if not np.isnan(each.spearman)}


def mean_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean of one value for each group, and Student's 95% interval. NaN where there are too few."""
    if len(values) < 2:
        return values[0] if values else np.nan, np.nan, np.nan
    mean, half = np.mean(values), scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values)
    return float(mean), float(mean - half), float(mean + half)


def value_figures(runs: Sequence[Scored], groups: np.ndarray) -> dict[str, Any]:
    """The mean correlations within groups, and those over all segments, averaged over the runs."""
    by_group, overall = within_groups(runs, groups).values(), correlations(runs)
    spearman, low, high = mean_interval([each.spearman for each in by_group])
    errors = [np.abs(run.scores - run.truth).mean() for run in runs]
    return {
        "count": overall.segments,
        "groups": len(by_group),
        "spearman": spearman,
        "low": max(low, -1.0),  # NaN stays NaN
        "high": min(high, 1.0),
        "pearson": mean_interval([each.pearson for each in by_group])[0],
        "overall_spearman": overall.spearman,
        "overall_pearson": overall.pearson,
        "mean_absolute_error": float(np.mean(errors)),
    }


def progress_figures(windows: Scored, groups: np.ndarray) -> dict[str, float]:
    """The figures that are followed by epoch. Tuning goes by the first."""
    if windows.output != "value":
        return {"window_accuracy": windows.accuracy(), "accuracy": windows.by_segment().accuracy()}
    found = held_out_figures(windows, groups)
    return {"spearman": found["spearman" if found["groups"] else "overall_spearman"]}


def held_out_figures(windows: Scored, groups: np.ndarray) -> dict[str, Any]:
    """How one model did, as its file keeps it."""
    segments = windows.by_segment()
    if windows.output == "value":
        return value_figures([segments], groups)
    return {
        "segments": len(segments.owner),
        "windows": len(windows.owner),
        "groups": len(np.unique(groups[segments.owner])),
        "accuracy": segments.accuracy(),
        "interval": accuracy_interval(segments.correct, groups[segments.owner]),
        "window_accuracy": windows.accuracy(),
        "majority": segments.majority(),
    }


def describe_figures(found: Mapping[str, Any] | None, unit: str) -> str:
    """The result of `held_out_figures` in one line. `unit` names a segment."""
    if not found:
        return "nothing"
    groups = counted(found["groups"], "group")
    if "spearman" in found:
        text = (
            f"Spearman correlation {found['overall_spearman']:.3f} over all {counted(found['count'], unit)}"
        )
        if found["groups"]:
            text += f"; {found['spearman']:.3f} on average within {groups}"
        if found["groups"] > 1:
            text += f" (95% interval {found['low']:.3f} to {found['high']:.3f})"
        return text
    text = f"{found['accuracy']:.1%} of {found['segments']} {unit}s right"
    if found["groups"] > 1:
        text += " (95% interval {:.1%} to {:.1%})".format(*found["interval"])
    if found["windows"] != found["segments"]:
        text += f", {found['window_accuracy']:.1%} of {found['windows']} windows"
    return f"{text}; {groups}; majority baseline {found['majority']:.1%}"
