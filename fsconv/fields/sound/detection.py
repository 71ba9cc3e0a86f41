"""From the scores of sliding windows to events, and from events to precision and recall."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fsconv.fields.sound.survey import Recording, joined, spans_of, touching

SUSTAIN = 0.65  # the share of its threshold down to which an event goes on
MOST_NEIGHBOURS = 4  # windows on each side with which a score is averaged: 1.8 s of bird song in all

Counts = dict[str, dict[str, float]]  # class -> what was counted
ScoredWindow = tuple[tuple[float, float], np.ndarray | None]  # its times, and its scores unless it is silent


class Event(NamedTuple):
    start: float
    end: float
    label: str
    score: float  # of its best window


def neighbours_within_bouts(marks: Iterable[ArrayLike], window_seconds: float) -> int:
    """With how many windows on each side to average a class's scores. `marks` has each file's calls (N, 2).

    Averaging quells stray scores within a song, but would drown a lone call. So the average spans no more
    than the bout of the median call. A bout is a run of calls with pauses of under two windows.
    """
    lengths: list[float] = []  # of each call's bout
    for spans in marks:
        bouts, calls = joined(spans, gap=2 * window_seconds)
        lengths += np.repeat(bouts[:, 1] - bouts[:, 0], calls).tolist()
    windows = np.median(lengths or [0]) / window_seconds
    return min(int(windows), MOST_NEIGHBOURS)  # they overlap by half, so each pair adds one window's time


def smoothed(scored: Iterable[ScoredWindow], neighbours: Sequence[int]) -> Iterator[ScoredWindow]:
    """Average each class's scores over so many `neighbours` on each side. Silent windows do not count."""
    reach = max(neighbours)
    if not reach:
        yield from scored
        return
    is_near = np.abs(np.arange(-reach, reach + 1))[:, None] <= np.array(neighbours)  # (windows, classes)
    beyond_end: ScoredWindow = (0.0, 0.0), None
    recent = deque(repeat(beyond_end, reach), maxlen=len(is_near))
    for window in chain(scored, repeat(beyond_end, reach)):
        recent.append(window)
        if len(recent) < len(is_near):
            continue
        span, scores = recent[reach]
        if scores is not None:
            sounding = {at: row for at, (_, row) in enumerate(recent) if row is not None}
            scores = np.mean(list(sounding.values()), axis=0, where=is_near[list(sounding)])
        yield span, scores


def merge_windows(
    scored: Iterable[ScoredWindow], classes: Sequence[str], threshold: float | np.ndarray, sustain: float = 1
) -> list[Event]:
    """Each run of windows that score `sustain` times the threshold is an event, if one of them reaches it.

    `scored` is in order of time. `threshold` is one for all classes, or one for each.
    """
    thresholds = np.broadcast_to(threshold, len(classes))
    floors = sustain * thresholds
    events: list[Event] = []
    running: dict[int, Event] = {}
    for (start, end), scores in chain(scored, [((0.0, 0.0), None)]):  # silence ends the last runs
        heard = {}
        if scores is not None:
            for at in np.flatnonzero(scores >= floors).tolist():
                so_far = running.pop(at, Event(start, end, classes[at], 0.0))
                heard[at] = so_far._replace(end=end, score=max(so_far.score, float(scores[at])))
        events += [run for at, run in running.items() if run.score >= thresholds[at]]
        running = heard
    return sorted(events)


def count_events(events: Sequence[Event], recording: Recording, classes: Sequence[str]) -> Counts:
    """Compare one recording's events with its marks.

    A call is found if an event of its class overlaps it, and such an event is true. Any other event is
    false, unless it overlaps a mark with no label. A partly marked recording cannot show an event to be
    false, so all its events are unjudged: counting only the true ones would flatter the precision.
    """
    complete = recording.can_judge
    counts = {}
    for name in classes:
        calls = spans_of(recording.calls, name)
        detected = spans_of(events, name)
        true, false = (int(mask.sum()) if complete else 0 for mask in recording.judge(detected, name))
        counts[name] = {
            "calls": len(calls),
            "found": int(touching(calls, detected).sum()),
            "judged_calls": len(calls) if complete else 0,
            "true": true,
            "false": false,
            "unjudged": len(detected) - true - false,
            "flagged_seconds": float(np.diff(detected).sum()),
            "seconds": recording.sound.seconds,
            "judged_seconds": recording.sound.seconds if complete else 0.0,
        }
    return counts


def add_counts(parts: Iterable[Counts]) -> Counts:
    total: dict[str, Any] = {}
    for part in parts:
        for name, counts in part.items():
            total.setdefault(name, Counter()).update(counts)
    return {name: dict(counts) for name, counts in total.items()}


def overall(counts: Counts) -> dict[str, float]:
    """The counts of all classes together. They listened to the same hours."""
    total = add_counts({"": part} for part in counts.values())[""]
    return {**total, "judged_seconds": total["judged_seconds"] / len(counts)}


def figures(counts: Mapping[str, float]) -> dict[str, float | None]:
    """Precision, recall, F1 and false detections per hour. One with nothing to count from is None.

    `flagged_share`, the part of the time inside events, exposes a detector that is simply always on.
    """

    def ratio(part: float, whole: float) -> float | None:
        return part / whole if whole else None

    true, false = counts["true"], counts["false"]
    all_calls_unjudged = counts["calls"] and not counts["judged_calls"]  # only false events could count
    precision = None if all_calls_unjudged else ratio(true, true + false)
    recall = ratio(counts["found"], counts["calls"])
    f1 = 0.0 if recall == 0 else None
    if recall and precision is not None:
        f1 = 2 * precision * recall / (precision + recall)
    return {
        "precision": precision,
        "recall": recall,
        "f1": f1,
        "false_per_hour": ratio(false, counts["judged_seconds"] / 3600),
        "flagged_share": ratio(counts["flagged_seconds"], counts["seconds"]),
        "calls": counts["calls"],
        "true_events": true,
        "false_events": false,
        "unjudged_events": counts["unjudged"],
    }
