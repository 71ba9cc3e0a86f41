"""The tables that `predict` writes for sound: a row for each file, or for each event."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fsconv.data.audio.sound import Sound
from fsconv.data.audio.survey import Call
from fsconv.data.progress import say
from fsconv.training.detection import Event
from fsconv.training.preset import Tally

Scored = Iterable[tuple[Any, Any]]  # each window's tag, and its scores (classes,) unless it is silent
RAVEN = (
    *("Selection", "View", "Channel", "Begin Time (s)", "End Time (s)", "Low Freq (Hz)", "High Freq (Hz)"),
    *("Begin File", "Begin Path", "File Offset (s)", "label", "score"),
)


def header(format: str, classes: Sequence[str]) -> Sequence[str]:
    if format == "files":
        return ("path", "label", "score", "status", *(f"score_{name}" for name in classes))
    return RAVEN if format == "raven" else ("path", *Event._fields)


def file_row(path: Path, scored: Scored, classes: Sequence[str], threshold: float | None) -> list[object]:
    """The mean score over the windows; for a detector, which has a `threshold`, the highest."""
    pooled, count = np.zeros(len(classes)), 0
    for _, scores in scored:
        if scores is not None:
            pooled, count = pooled + scores if threshold is None else np.maximum(pooled, scores), count + 1
    if not count:
        return [str(path), None, None, "silent", *[None] * len(classes)]
    if threshold is None:
        pooled /= count
    heard = [int(pooled.argmax())] if threshold is None else np.flatnonzero(pooled >= threshold).tolist()
    return [str(path), ";".join(classes[at] for at in heard), pooled.max(), "ok", *pooled]


def naming_silence(path: Path, scored: Scored) -> Iterator[tuple[Any, Any]]:
    """Pass the windows on. A dead recorder must not pass for a night without birds."""
    silent = True
    for tag, scores in scored:
        silent = silent and scores is None
        yield tag, scores
    if silent:
        say(f"{path}: silent in the model's band")


def class_bounds(calls: Iterable[Call]) -> dict[str, tuple[float, float]]:
    """The range in Hz of each class whose calls were marked with frequencies."""
    bounds: dict[str, tuple[float, float]] = {}
    for call in calls:
        if call.low is not None and call.high is not None:
            low, high = bounds.get(call.label, (call.low, call.high))
            bounds[call.label] = min(low, call.low), max(high, call.high)
    return bounds


def raven_rows(
    path: Path,
    events: Sequence[Event],
    bounds: Mapping[str, Sequence[float]],
    band: Sequence[float],
    tally: Tally,
) -> Iterator[Sequence[object]]:
    """Selections whose times run on from the files before, as Raven's do over a sequence of files."""
    sound, before = Sound.open(path), tally.carry.get("seconds", 0.0)
    for number, (start, end, label, score) in enumerate(events, tally.rows + 1):
        low, high = bounds.get(label, band)
        high = min(high, sound.rate / 2)
        place = (before + start, before + end, low if low < high else 0.0, high)
        yield (number, "Spectrogram 1", 1, *place, path.name, str(path.absolute()), start, label, score)
    tally.carry["seconds"] = before + sound.seconds
