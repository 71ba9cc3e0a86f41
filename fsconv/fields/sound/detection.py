"""From the scores of sliding windows to events, and from events to precision and recall."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fsconv.data.scores import predicted
from fsconv.fields.sound.survey import Recording

Counts = dict[str, dict[str, float]]  # class -> what was counted


class Event(NamedTuple):
    start: float
    end: float
    label: str
    score: float  # of its best window


def merge_windows(
    scored: Iterable[tuple[tuple[float, float], np.ndarray | None]], classes: Sequence[str], threshold: float
) -> list[Event]:
    """Join each run of windows that reach the threshold into one event, class by class.

    `scored` gives ((start, end), scores (classes,)) in order of time; a silent window has no scores.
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
    complete = recording.complete or not any(call.timed for call in recording.calls)
    unusable = [(call.start, call.end) for call in recording.unusable]
    counts = {}
    for name in classes:
        calls = [(call.start, call.end) for call in recording.calls if call.label == name]
        detected = [(event.start, event.end) for event in events if event.label == name]
        true = _overlapping(detected, calls) if complete else 0
        false = len(detected) - _overlapping(detected, calls + unusable) if complete else 0
        counts[name] = {
            "calls": len(calls),
            "found": _overlapping(calls, detected),
            "judged_calls": len(calls) if complete else 0,
            "true": true,
            "false": false,
            "unjudged": len(detected) - true - false,
            "flagged_seconds": sum(end - start for start, end in detected),
            "seconds": recording.sound.seconds,
            "judged_seconds": recording.sound.seconds if complete else 0.0,
        }
    return counts


def _overlapping(spans: Sequence[tuple[float, float]], others: Sequence[tuple[float, float]]) -> int:
    """How many of `spans` touch one of `others`."""
    if not spans or not others:
        return 0
    (starts, ends), (other_starts, other_ends) = np.array(spans).T, np.sort(np.array(others).T)
    begun = np.searchsorted(other_starts, ends, "right")
    return int(np.count_nonzero(begun > np.searchsorted(other_ends, starts, "left")))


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
    """Precision, recall and false detections per hour. One with nothing to count from is None.

    `flagged_share`, the part of the time inside events, exposes a detector that is simply always on.
    """

    def ratio(part: float, whole: float) -> float | None:
        return part / whole if whole else None

    true, false = counts["true"], counts["false"]
    all_calls_unjudged = counts["calls"] and not counts["judged_calls"]  # only false events could count
    return {
        "precision": None if all_calls_unjudged else ratio(true, true + false),
        "recall": ratio(counts["found"], counts["calls"]),
        "false_per_hour": ratio(false, counts["judged_seconds"] / 3600),
        "flagged_share": ratio(counts["flagged_seconds"], counts["seconds"]),
        "calls": counts["calls"],
        "true_events": true,
        "false_events": false,
        "unjudged_events": counts["unjudged"],
    }
