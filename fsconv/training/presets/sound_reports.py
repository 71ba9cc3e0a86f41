"""The tables that `predict` writes for sound: a row for each file, or for each event."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fsconv.data.audio.layouts import listing
from fsconv.data.audio.sound import Sound
from fsconv.data.audio.spectrogram import Spectrogram
from fsconv.data.audio.windows import Cut
from fsconv.data.omissions import Omission
from fsconv.training.detection import Event, merge_windows
from fsconv.training.preset import Tally

Scored = Iterable[tuple[Any, Any]]  # each window's tag, and its scores (classes,) unless it is silent
LONG_SILENCE = 5.0  # seconds of digital silence in a file that are worth reporting
RAVEN = (
    *("Selection", "View", "Channel", "Begin Time (s)", "End Time (s)", "Low Freq (Hz)", "High Freq (Hz)"),
    *("Begin File", "Begin Path", "File Offset (s)", "label", "score"),
)


def header(format: str, classes: Sequence[str]) -> Sequence[str]:
    if format == "files":
        return ("path", "label", "score", "status", *(f"score_{name}" for name in classes))
    return RAVEN if format == "raven" else ("path", *Event._fields)


class Unread(NamedTuple):
    """The last tag of a scan that could not read all of its file."""

    omissions: list[Omission]


def class_bounds(cuts: Iterable[Cut], expansion: int) -> dict[str, tuple[float, float]]:
    """The range in Hz, at that time expansion, of each class whose calls were marked with frequencies."""
    bounds: dict[str, tuple[float, float]] = {}
    for cut in cuts:
        call, scale = cut.call, cut.expansion / expansion
        if call and call.low is not None and call.high is not None:
            low, high = bounds.get(call.label, (np.inf, 0.0))
            bounds[call.label] = min(low, scale * call.low), max(high, scale * call.high)
    return bounds


class ScannedFile:
    """One file's scores as rows. Once those are taken, `omissions` has all that the scan could not hear."""

    def __init__(
        self,
        path: Path,
        scored: Scored,
        classes: Sequence[str],
        spectrogram: Spectrogram,
        bounds: Mapping[str, Sequence[float]],
    ) -> None:
        self.sound, self.classes, self._scored = Sound.open(path), classes, scored
        self.omissions: list[Omission] = []
        own = spectrogram.for_sound(self.sound)
        scale = own.rate / spectrogram.rate  # from the model's Hz to the file's
        self._bounds = {name: [scale * hz for hz in bounds.get(name, spectrogram.band)] for name in classes}
        nyquist = self.sound.rate / 2
        self._inaudible = np.array([self._bounds[name][0] >= nyquist for name in classes])
        reach = nyquist + own.rate / own.size  # a band is rounded up to a whole bin
        if beyond := [name for name in classes if min(self._bounds[name][1], own.band[1]) > reach]:
            self._omit(
                f"its rate is too low for {listing(beyond, 10)}: it holds nothing above {nyquist:g} Hz"
            )
        if spectrogram.expansion is None and self.sound.expansion > 1:
            self._omit(
                "it is time-expanded, and this older model hears it slowed down; train the model again"
            )

    def _windows(self) -> Iterator[tuple[Any, Any]]:
        """The scored windows. A class that lies wholly above the file's frequencies scores NaN."""
        heard, silent_seconds, previous_end = False, 0.0, 0.0
        for tag, scores in self._scored:
            if isinstance(tag, Unread):
                self.omissions += tag.omissions
                continue
            start, end = tag
            if scores is None:
                silent_seconds += end - max(start, previous_end)
            else:
                heard, scores = True, np.where(self._inaudible, np.nan, scores)
            previous_end = end
            yield tag, scores
        # A dead recorder must not pass for a night without birds.
        if not heard:
            self._omit("silent in the model's band")
        elif silent_seconds >= LONG_SILENCE:
            self._omit(f"{silent_seconds:.0f} s of it are silent in the model's band")

    def _omit(self, cause: str) -> None:
        self.omissions.append(Omission(self.sound.path, cause, 0.0, self.sound.seconds))

    def events(self, threshold: float) -> list[Event]:
        return merge_windows(self._windows(), self.classes, threshold)

    def file_row(self, threshold: float | None) -> list[object]:
        """The mean score over the windows; for a detector, which has a `threshold`, the highest."""
        pooled, count = np.zeros(len(self.classes)), 0
        for _, scores in self._windows():
            if scores is not None:
                pooled = pooled + scores if threshold is None else np.maximum(pooled, scores)
                count += 1
        status = "partial" if self.omissions else "ok"
        if not count or self._inaudible.all():
            return [str(self.sound.path), None, None, status if count else "silent", *[None] * len(pooled)]
        if threshold is None:
            pooled /= count
            heard = [int(np.nanargmax(pooled))]
        else:
            heard = np.flatnonzero(pooled >= threshold).tolist()
        label = ";".join(self.classes[at] for at in heard)
        return [str(self.sound.path), label, np.nanmax(pooled), status, *pooled]

    def raven_rows(self, threshold: float, tally: Tally) -> Iterator[Sequence[object]]:
        """Selections whose times run on from the files before, as Raven's do over a sequence of files."""
        path, before = self.sound.path, tally.carry.get("seconds", 0.0)
        for number, (start, end, label, score) in enumerate(self.events(threshold), tally.rows + 1):
            low, high = self._bounds[label]
            place = (before + start, before + end, low, min(high, self.sound.rate / 2))
            yield (number, "Spectrogram 1", 1, *place, path.name, str(path.absolute()), start, label, score)
        tally.carry["seconds"] = before + self.sound.seconds
