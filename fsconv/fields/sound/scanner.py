"""`predict` for sound: a row for each file, or for each event."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np

from fsconv.data.errors import InputError
from fsconv.data.files import suffix
from fsconv.data.omissions import Omission
from fsconv.data.progress import listing
from fsconv.data.scores import predicted_label
from fsconv.fields.interfaces import Findings, Row, Scanner, Tagged, Tally
from fsconv.fields.sound.detection import Event, ScoredWindow, merge_windows, smoothed
from fsconv.fields.sound.pipeline import SoundFit
from fsconv.fields.sound.preset import AVERAGED_THRESHOLD, THRESHOLD, SoundPreset, Windowing
from fsconv.fields.sound.review import write_review
from fsconv.fields.sound.sound import SUFFIXES, Sound
from fsconv.fields.sound.spectrogram import DAMAGED, Image
from fsconv.fields.sound.windows import picked, pieces, sliding

LONG_SILENCE = 5.0  # seconds of digital silence in a file that are worth reporting
SILENT = "silent in the model's band"
RAVEN = (
    *("Selection", "View", "Channel", "Begin Time (s)", "End Time (s)", "Low Freq (Hz)", "High Freq (Hz)"),
    *("Begin File", "Begin Path", "File Offset (s)", "label", "score"),
)


class SoundScanner(Scanner[SoundPreset, SoundFit]):
    suffixes = SUFFIXES
    summarises = True

    @property
    def windowing(self) -> Windowing:
        return self.preset.windowing_at(self.fit.spectrogram.frame_seconds)

    @cached_property
    def thresholds(self) -> np.ndarray:
        """(classes,): what the options say, or else what `train` chose."""
        preset = self.preset
        if "threshold" in self.given and "class_threshold" not in self.given:
            preset = replace(preset, class_threshold=())  # the one that `train` was given
        by_class = self.default_thresholds | self.fit.thresholds | preset.given_thresholds(self.classes)
        return np.array([by_class[name] for name in self.classes])

    @property
    def default_thresholds(self) -> dict[str, float]:
        """For the classes that no held-out file can choose for."""
        neighbours = self.fit.neighbours
        return {name: AVERAGED_THRESHOLD if neighbours.get(name) else THRESHOLD for name in self.classes}

    @property
    def format(self) -> str:
        if self.preset.format or not self.fit.detector:
            return self.preset.format or "files"
        return "raven" if suffix(self.out) == ".txt" else "events"

    def header(self) -> Sequence[str]:
        if self.format == "raven" and suffix(self.out) != ".txt":
            raise InputError("Raven opens selection tables that end in .txt; name --out so", self.out)
        if not self.fit.detector:
            self.preset.refuse_detections()
        if self.clips and self.format == "files":
            raise InputError("--clips needs events: a detector, and a --format other than files")
        self.preset.given_thresholds(self.classes)  # refuses bad ones before the scan
        if self.format == "files":
            return ("path", "label", "score", "status", *(f"score_{name}" for name in self.classes))
        return RAVEN if self.format == "raven" else ("path", *Event._fields)

    def scan(self, path: Path) -> Iterator[Tagged]:
        """Windows tagged (start, end) in seconds: all for a detector, else those that hold the animal."""
        image = Image(Sound.open(path), self.fit.spectrogram)
        step = image.spectrogram.frame_seconds
        for start, window in self._windows(image):
            end = min((start + window.shape[1]) * step, image.sound.seconds)
            yield (start * step, end), window if window.any() else None
        for omission in image.omissions():
            yield omission, None

    def _windows(self, image: Image) -> Iterator[tuple[int, np.ndarray]]:
        frames = self.windowing.frames
        if self.fit.detector:
            for start in sliding(image.frames, frames):
                yield start, image.cut(start, start + frames)
            return
        for first, array in pieces(image, 0, image.frames, frames):
            for start in picked(array, self.windowing):
                yield first + start, array[:, start : start + frames]

    def count(self, path: Path) -> int | None:
        sound = Sound.open(path)
        frames = self.fit.spectrogram.for_sound(sound).frames(sound)
        return len(sliding(frames, self.windowing.frames))

    def rows(self, path: Path, scored: Iterator[Tagged], tally: Tally) -> Iterator[Row | Omission]:
        scanned = ScannedFile(self, path, scored)
        if self.format == "files":
            yield scanned.file_row()
        else:
            events = scanned.events()
            if self.format == "raven":
                yield from scanned.raven_rows(events, tally)
            else:
                yield from ((str(path), *event) for event in events)
            tally.findings = {
                "about": [scanned.status, scanned.sound.seconds, scanned.searched_seconds],
                "counts": dict(Counter(event.label for event in events)),
                "inaudible": list(compress(self.classes, scanned.inaudible)),
                "events": events if self.clips else [],
            }
        yield from scanned.omissions

    def summary(self, findings: Findings) -> Iterator[Row]:
        """Every file's time searched and events by class. A class that was not searched for has no count."""
        if self.format == "files":
            return
        yield "path", "status", "seconds", "searched_seconds", *(f"count_{name}" for name in self.classes)
        for path, found in findings:
            status, seconds, searched = found["about"] if found else ("skipped", None, 0.0)
            counts = (
                found["counts"].get(name, 0) if searched and name not in found["inaudible"] else None
                for name in self.classes
            )
            yield str(path), status, seconds, searched, *counts

    def write_clips(self, folder: Path, findings: Findings) -> None:
        found = [(path, [Event(*event) for event in own["events"]]) for path, own in findings if own]
        write_review(folder, [(path, events) for path, events in found if events], self.fit.spectrogram)


class ScannedFile:
    """One file's scores as rows. Once those are taken, `omissions` has all that the scan could not hear."""

    def __init__(self, scanner: SoundScanner, path: Path, scored: Iterable[Tagged]) -> None:
        self.sound, self.classes, self.output = Sound.open(path), scanner.classes, scanner.output
        self.thresholds, self._fit = scanner.thresholds, scanner.fit
        self.omissions: list[Omission] = []
        self.searched_seconds = 0.0  # under a window that was scored, and not damaged
        self._scored = scored
        of_model = scanner.fit.spectrogram
        of_file = of_model.for_sound(self.sound)
        scale = of_file.rate / of_model.rate  # from the model's Hz to the file's
        self._bounds = {
            name: [scale * hz for hz in scanner.fit.bounds.get(name, of_model.band)] for name in self.classes
        }
        nyquist = self.sound.rate / 2
        self.inaudible = np.array([low >= nyquist for low, _ in self._bounds.values()])
        reach = nyquist + of_file.rate / of_file.size  # a band is rounded up to a whole bin
        beyond = [name for name, (_, high) in self._bounds.items() if min(high, of_file.band[1]) > reach]
        if beyond:
            self._omit(
                f"its rate is too low for {listing(beyond, 10)}: it holds nothing above {nyquist:g} Hz"
            )
        if of_model.expansion is None and self.sound.expansion > 1:
            self._omit(
                "it is time-expanded, and this older model hears it slowed down; train the model again"
            )

    @property
    def status(self) -> str:
        if not self.searched_seconds:
            return "silent"
        return "partial" if self.omissions else "ok"

    def windows(self) -> Iterator[ScoredWindow]:
        """The windows with their final scores, which are -inf for a class above the file's frequencies."""
        neighbours = [self._fit.neighbours.get(name, 0) for name in self.classes]
        for span, scores in smoothed(self._accounted(), neighbours):
            yield span, None if scores is None else np.where(self.inaudible, -np.inf, scores)

    def _accounted(self) -> Iterator[ScoredWindow]:
        """The network's windows. At their end, the omissions and the time searched are known."""
        heard: list[list[float]] = []  # the start and end of each run of scored windows
        silences: list[list[float]] = []
        for tag, scores in self._scored:
            if isinstance(tag, Omission):
                self.omissions.append(tag)
                continue
            start, end = tag
            runs = silences if scores is None else heard
            if not runs or start > runs[-1][1]:
                runs.append([start, end])
            runs[-1][1] = end
            yield tag, scores
        self.searched_seconds = sum(end - start - self._damaged_within(start, end) for start, end in heard)
        # A dead recorder must not pass for a night without birds.
        if not heard:
            self._omit(SILENT)
        else:
            self._omit_silences(silences)

    def _omit_silences(self, silences: Sequence[Sequence[float]]) -> None:
        """List each long silence with its times, and the short ones together."""
        scattered = 0.0
        for start, end in silences:
            if end - start >= LONG_SILENCE:
                self.omissions.append(Omission(self.sound.path, SILENT, start, end))
            else:
                scattered += end - start
        if scattered >= LONG_SILENCE:
            self._omit(f"{scattered:.0f} s of it, in short stretches, are {SILENT}")

    def _damaged_within(self, start: float, end: float) -> float:
        damage = (each for each in self.omissions if each.cause == DAMAGED)
        return sum(max(0, min(end, each.end or 0) - max(start, each.start or 0)) for each in damage)

    def _omit(self, cause: str) -> None:
        self.omissions.append(Omission(self.sound.path, cause, 0.0, self.sound.seconds))

    def events(self) -> list[Event]:
        return merge_windows(self.windows(), self.classes, self.thresholds, self._fit.sustain)

    def file_row(self) -> list[object]:
        """The mean score over the windows, or for a detector the highest, in constant memory."""
        total, highest, count = np.zeros(len(self.classes)), np.full(len(self.classes), -np.inf), 0
        for _, scores in self.windows():
            if scores is not None:
                total += scores
                highest = np.maximum(highest, scores)
                count += 1
        path = str(self.sound.path)
        if not count or self.inaudible.all():
            return [path, None, None, self.status, *[None] * len(self.classes)]
        pooled = highest if self.output == "multilabel" else total / count
        label = predicted_label(pooled, self.classes, self.output, self.thresholds)
        return [path, label, pooled.max(), self.status, *np.where(self.inaudible, np.nan, pooled)]

    def raven_rows(self, events: Sequence[Event], tally: Tally) -> Iterator[Row]:
        """Selections whose times run on from the files before, as Raven's do over a sequence of files."""
        path = self.sound.path
        for number, (start, end, label, score) in enumerate(events, tally.rows + 1):
            low, high = self._bounds[label]
            box = (tally.seconds + start, tally.seconds + end, low, min(high, self.sound.rate / 2))
            yield (number, "Spectrogram 1", 1, *box, path.name, str(path.absolute()), start, label, score)
        tally.seconds += self.sound.seconds
