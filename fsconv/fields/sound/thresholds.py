"""A detector's counts at every threshold, and the choice of one for each class."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fsconv.fields.sound.detection import (
    Counts,
    ScoredWindow,
    add_counts,
    count_events,
    figures,
    merge_windows,
)
from fsconv.fields.sound.preset import THRESHOLD
from fsconv.fields.sound.survey import Recording

THRESHOLDS = (*(step / 20 for step in range(1, 20)), 0.99)
Sweep = dict[str, Counts]  # by the threshold as text, since it is stored as JSON


def sweep(
    scored: Iterable[ScoredWindow], recording: Recording, classes: Sequence[str], thresholds: Iterable[float]
) -> Sweep:
    """Count one scan's events at each threshold.

    Two counts are of windows: `windows_on_calls` reach the threshold and touch a call of their class.
    `stray_windows` reach it where the class is known to be absent.
    """
    windows = list(scored)
    spans = np.array([span for span, _ in windows]).reshape(-1, 2)
    silent = np.full(len(classes), -np.inf)
    scores = np.array([silent if row is None else row for _, row in windows]).reshape(-1, len(classes))
    places = [recording.judge(spans, name) for name in classes]
    result = {}
    for threshold in thresholds:
        counts = count_events(merge_windows(windows, classes, threshold), recording, classes)
        for name, flagged, (on_call, absent) in zip(classes, threshold <= scores.T, places, strict=True):
            counts[name]["windows_on_calls"] = int(np.count_nonzero(flagged & on_call))
            counts[name]["stray_windows"] = int(np.count_nonzero(flagged & absent))
            counts[name]["absent_windows"] = int(np.count_nonzero(absent))
        result[str(threshold)] = counts
    return result


def add_sweeps(sweeps: Sequence[Sweep]) -> Sweep:
    """The sums, at those thresholds that all the sweeps have."""
    shared = [key for key in sweeps[0] if all(key in each for each in sweeps)] if sweeps else []
    return {key: add_counts(each[key] for each in sweeps) for key in shared}


def choose(counts: Sweep, name: str) -> float:
    """The threshold with the best F1 for the class `name`; of several, the middle one.

    It is `THRESHOLD` unless the counts cover both calls of the class and sound without it.
    """
    if not counts or not counts[str(THRESHOLD)][name]["absent_windows"]:
        return THRESHOLD
    merits = np.array([_merit(counts[str(threshold)][name]) for threshold in THRESHOLDS])
    best = np.flatnonzero(merits == merits.max())
    return THRESHOLDS[best[len(best) // 2]] if merits.max() else THRESHOLD


def _merit(counts: Mapping[str, float]) -> float:
    """F1, with the lower of the events' and the windows' precision.

    By events alone the lowest threshold could win: it makes each file one event, which any call makes true.
    """
    if not counts["windows_on_calls"]:
        return 0.0
    precision = counts["windows_on_calls"] / (counts["windows_on_calls"] + counts["stray_windows"])
    if (of_events := figures(counts)["precision"]) is not None:
        precision = min(precision, of_events)
    recall = counts["found"] / counts["calls"]
    return 2 * precision * recall / (precision + recall)
