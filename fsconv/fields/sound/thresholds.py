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
from fsconv.fields.sound.survey import Recording, spans_of

THRESHOLDS = (*(step / 20 for step in range(1, 20)), 0.99)
Sweep = dict[str, Counts]  # by the threshold as text, since it is stored as JSON


def sweep(
    scored: Iterable[ScoredWindow],
    recording: Recording,
    classes: Sequence[str],
    thresholds: Iterable[float],
    sustain: float = 1,
) -> Sweep:
    """Count one scan's events at each threshold.

    Two counts are of the windows that make up those events: `windows_on_calls` touch a call of their class,
    and `stray_windows` lie where the class is known to be absent.
    """
    windows = list(scored)
    spans = np.array([span for span, _ in windows]).reshape(-1, 2)
    places = [recording.judge(spans, name) for name in classes]
    result = {}
    for threshold in thresholds:
        events = merge_windows(windows, classes, threshold, sustain)
        counts = count_events(events, recording, classes)
        for name, (on_call, absent) in zip(classes, places, strict=True):
            flagged = _within(spans, spans_of(events, name))
            counts[name]["windows_on_calls"] = int(np.count_nonzero(flagged & on_call))
            counts[name]["stray_windows"] = int(np.count_nonzero(flagged & absent))
            counts[name]["absent_windows"] = int(np.count_nonzero(absent))
        result[str(threshold)] = counts
    return result


def _within(spans: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Boolean (N,): which of `spans` (N, 2) lie inside one of a class's `events` (M, 2), in order of time."""
    begun = np.searchsorted(events[:, 0], spans[:, 0], "right")
    return spans[:, 1] <= np.r_[-np.inf, events[:, 1]][begun]


def add_sweeps(sweeps: Sequence[Sweep]) -> Sweep:
    """The sums, at those thresholds that all the sweeps have."""
    shared = [key for key in sweeps[0] if all(key in each for each in sweeps)] if sweeps else []
    return {key: add_counts(each[key] for each in sweeps) for key in shared}


def choose(counts: Sweep, classes: Sequence[str]) -> dict[str, float]:
    """Each class's threshold: that with the best sum of its own F1 and the classes' mean F1.

    A few held-out files give one class a ragged curve, whose peak is partly chance. Of several best
    thresholds the middle one wins. A class is left out unless the counts cover both calls of it and
    sound without it.
    """
    chosen = {}
    merits = {
        name: np.array([_merit(counts[str(threshold)][name]) for threshold in THRESHOLDS])
        for name in classes
        if counts and counts[str(THRESHOLDS[0])][name]["absent_windows"]
    }
    merits = {name: own for name, own in merits.items() if own.any()}
    for name, own in merits.items():
        total = own + np.mean(list(merits.values()), axis=0)
        best = np.flatnonzero(total == total.max())
        chosen[name] = THRESHOLDS[best[len(best) // 2]]
    return chosen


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
