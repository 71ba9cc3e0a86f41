"""Learning a number: its scale in training, and the correlations that judge held-out predictions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from fsconv.data.dataset import Segment
from fsconv.data.errors import InputError
from fsconv.data.progress import counted
from fsconv.training.metrics import Scored

MIN_GROUP = 10  # segments; a correlation among fewer is mostly noise


class Scale(NamedTuple):
    """The network learns `(value - centre) / spread`, so that one learning rate serves any unit."""

    centre: float = 0.0
    spread: float = 1.0

    @staticmethod
    def of(segments: Sequence[Segment]) -> Scale:
        """The median, and the spread around it, which a few large values do not move."""
        values = np.array([segment.value for segment in segments], float)
        if values.min() == values.max():
            raise InputError(f"there is nothing to learn: every training value is {values[0]:g}")
        # The median deviation is 0 if most of the values are equal.
        spread = stats.median_abs_deviation(values, scale="normal") or values.std()
        return Scale(float(np.median(values)), float(spread))


class Correlations(NamedTuple):
    """Of the predictions with the true values, among some segments."""

    segments: int
    spearman: float
    pearson: float


def _correlations(scored: Scored) -> Correlations:
    """NaN if the true values are all equal. A constant prediction counts as 0."""
    predicted, true = scored.scores[:, 0].astype(float), scored.truth[:, 0].astype(float)
    if np.ptp(true) == 0:
        return Correlations(len(true), np.nan, np.nan)
    if np.ptp(predicted) == 0:
        return Correlations(len(true), 0.0, 0.0)
    spearman, pearson = stats.spearmanr(predicted, true), stats.pearsonr(predicted, true)
    return Correlations(len(true), float(spearman.statistic), float(pearson.statistic))


def correlations(runs: Sequence[Scored]) -> Correlations:
    """The mean over runs that have scored the same segments."""
    _, spearman, pearson = np.mean([_correlations(run) for run in runs], 0).tolist()
    return Correlations(len(runs[0].owner), spearman, pearson)


def within_groups(runs: Sequence[Scored], groups: np.ndarray) -> dict[int, Correlations]:
    """By the number of each group that has enough segments, and values that differ.

    Each run has a row for each segment, and `groups[run.owner]` gives the rows' groups.
    """
    numbers = groups[runs[0].owner]
    order = np.argsort(numbers, kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)
    found = {
        int(numbers[rows[0]]): correlations([run.where(rows) for run in runs])
        for rows in members
        if len(rows) >= MIN_GROUP
    }
    return {group: each for group, each in found.items() if not np.isnan(each.spearman)}


def mean_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean of one value for each group, and Student's 95% interval. NaN where there are too few."""
    if len(values) < 2:
        return values[0] if values else np.nan, np.nan, np.nan
    mean, half = np.mean(values), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return float(mean), float(mean - half), float(mean + half)


def figures(runs: Sequence[Scored], groups: np.ndarray) -> dict[str, Any]:
    """The mean correlations within groups, and those over all segments, averaged over the runs."""
    by_group, overall = within_groups(runs, groups).values(), correlations(runs)
    spearman, low, high = mean_interval([each.spearman for each in by_group])
    errors = [np.abs(run.scores - run.truth).mean() for run in runs]
    return {
        "count": overall.segments,
        "groups": len(by_group),
        "spearman": spearman,
        "low": low,
        "high": high,
        "pearson": mean_interval([each.pearson for each in by_group])[0],
        "overall_spearman": overall.spearman,
        "overall_pearson": overall.pearson,
        "mean_absolute_error": float(np.mean(errors)),
    }


def merit(found: Mapping[str, Any]) -> float:
    """One of `figures` to compare by: Spearman's correlation within groups, or else over all segments."""
    return found["spearman"] if found["groups"] else found["overall_spearman"]


def describe_figures(found: Mapping[str, Any], unit: str) -> str:
    """The result of `figures` in one line. `unit` names a segment."""
    text = f"Spearman correlation {found['overall_spearman']:.3f} over all {counted(found['count'], unit)}"
    if found["groups"]:
        text += f"; {found['spearman']:.3f} on average within {counted(found['groups'], 'group')}"
    if found["groups"] > 1:
        text += f" (95% interval {found['low']:.3f} to {found['high']:.3f})"
    return text
