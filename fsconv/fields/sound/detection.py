"""From the scores of sliding windows to events, and from events to precision and recall."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fsconv.data.scores import predicted
from fsconv.fields.sound.survey import Recording, spans_of, touching

Counts = dict[str, dict[str, float]]  # class -> what was counted
ScoredWindow = tuple[tuple[float, float], np.ndarray | None]  # its times, and its scores unless it is silent


class Event(NamedTuple):
    start: float
    end: float
    label: str
    score: float  # of its best window


def merge_windows(
    scored: Iterable[ScoredWindow], classes: Sequence[str], threshold: float | np.ndarray
) -> list[Event]:
    """Join each run of windows that reach the threshold into one event, class by class.

    `scored` is in order of time. `threshold` is one for all classes, or one for each.
    """
    events: list[Event] = []
    running: dict[int, Event] = {}
    for (start, end), scores in scored:
        heard = {}
        if scores is not None:
            for at in np.flatnonzero(predicted(scores, "multilabel", threshold)).tolist():
                so_far = running.pop(at, Event(start, end, classes[at], 0.0))
                heard[at] = so_far._replace(end=end, score=max(so_far.score, float(scores[at])))
        events += running.values()
        running = heard
    return sorted([*events, *running.values()])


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
        detected = np.array([event[:2] for event in events if event.label == name]).reshape(-1, 2)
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
