"""`predict` for sound: a row for each file, or for each event."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fsconv.data.errors import InputError
from fsconv.data.files import suffix
from fsconv.data.omissions import Omission
from fsconv.data.progress import listing
from fsconv.data.scores import predicted_label
from fsconv.fields.interfaces import Row, Scanner, Tagged, Tally
from fsconv.fields.sound.detection import Event, merge_windows
from fsconv.fields.sound.pipeline import SoundFit
from fsconv.fields.sound.preset import THRESHOLD, SoundPreset
from fsconv.fields.sound.sound import SUFFIXES, Sound
from fsconv.fields.sound.spectrogram import Image
from fsconv.fields.sound.windows import picked, pieces, sliding

LONG_SILENCE = 5.0  # seconds of digital silence in a file that are worth reporting
SILENT = "silent in the model's band"
RAVEN = (
    *("Selection", "View", "Channel", "Begin Time (s)", "End Time (s)", "Low Freq (Hz)", "High Freq (Hz)"),
    *("Begin File", "Begin Path", "File Offset (s)", "label", "score"),
)


class SoundScanner(Scanner[SoundPreset, SoundFit]):
    suffixes = SUFFIXES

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
        frames = self.preset.windowing.frames
        if self.fit.detector:
            for start in sliding(image.frames, frames):
                yield start, image.cut(start, start + frames)
            return
        for first, array in pieces(image, 0, image.frames, frames):
            for start in picked(array, self.preset.windowing):
                yield first + start, array[:, start : start + frames]

    def count(self, path: Path) -> int | None:
        sound = Sound.open(path)
        frames = self.fit.spectrogram.for_sound(sound).frames(sound)
        return len(sliding(frames, self.preset.windowing.frames))

    def rows(self, path: Path, scored: Iterator[Tagged], tally: Tally) -> Iterator[Row | Omission]:
        scanned = ScannedFile(self, path, scored)
        if self.format == "files":
            yield scanned.file_row()
        elif self.format == "raven":
            yield from scanned.raven_rows(tally)
        else:
            yield from ((str(path), *event) for event in scanned.events())
        yield from scanned.omissions


class ScannedFile:
    """One file's scores as rows. Once those are taken, `omissions` has all that the scan could not hear."""

    def __init__(self, scanner: SoundScanner, path: Path, scored: Iterable[Tagged]) -> None:
        self.sound, self.classes, self.output = Sound.open(path), scanner.classes, scanner.output
        self.threshold = THRESHOLD if scanner.preset.threshold is None else scanner.preset.threshold
        self.omissions: list[Omission] = []
        self._scored = scored
        of_model = scanner.fit.spectrogram
        of_file = of_model.for_sound(self.sound)
        scale = of_file.rate / of_model.rate  # from the model's Hz to the file's
        self._bounds = {
            name: [scale * hz for hz in scanner.fit.bounds.get(name, of_model.band)] for name in self.classes
        }
        nyquist = self.sound.rate / 2
        self._inaudible = np.array([low >= nyquist for low, _ in self._bounds.values()])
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

    def _windows(self) -> Iterator[Tagged]:
        """The scored windows. A class that lies wholly above the file's frequencies scores -inf."""
        heard = False
        silences: list[tuple[float, float]] = []
        for tag, scores in self._scored:
            if isinstance(tag, Omission):
                self.omissions.append(tag)
                continue
            start, end = tag
            if scores is not None:
                heard = True
                scores = np.where(self._inaudible, -np.inf, scores)
            elif silences and start <= silences[-1][1]:
                silences[-1] = silences[-1][0], end
            else:
                silences.append((start, end))
            yield tag, scores
        # A dead recorder must not pass for a night without birds.
        if not heard:
            self._omit(SILENT)
        else:
            self._omit_silences(silences)

    def _omit_silences(self, silences: Sequence[tuple[float, float]]) -> None:
        """List each long silence with its times, and the short ones together."""
        scattered = 0.0
        for start, end in silences:
            if end - start >= LONG_SILENCE:
                self.omissions.append(Omission(self.sound.path, SILENT, start, end))
            else:
                scattered += end - start
        if scattered >= LONG_SILENCE:
            self._omit(f"{scattered:.0f} s of it, in short stretches, are {SILENT}")

    def _omit(self, cause: str) -> None:
        self.omissions.append(Omission(self.sound.path, cause, 0.0, self.sound.seconds))

    def events(self) -> list[Event]:
        return merge_windows(self._windows(), self.classes, self.threshold)

    def file_row(self) -> list[object]:
        """The mean score over the windows, or for a detector the highest, in constant memory."""
        total, highest, count = np.zeros(len(self.classes)), np.full(len(self.classes), -np.inf), 0
        for _, scores in self._windows():
            if scores is not None:
                total += scores
                highest = np.maximum(highest, scores)
                count += 1
        path, status = str(self.sound.path), "partial" if self.omissions else "ok"
        if not count or self._inaudible.all():
            return [path, None, None, status if count else "silent", *[None] * len(self.classes)]
        pooled = highest if self.output == "multilabel" else total / count
        label = predicted_label(pooled, self.classes, self.output, self.threshold)
        return [path, label, pooled.max(), status, *np.where(self._inaudible, np.nan, pooled)]

    def raven_rows(self, tally: Tally) -> Iterator[Row]:
        """Selections whose times run on from the files before, as Raven's do over a sequence of files."""
        path = self.sound.path
        for number, (start, end, label, score) in enumerate(self.events(), tally.rows + 1):
            low, high = self._bounds[label]
            box = (tally.seconds + start, tally.seconds + end, low, min(high, self.sound.rate / 2))
            yield (number, "Spectrogram 1", 1, *box, path.name, str(path.absolute()), start, label, score)
        tally.seconds += self.sound.seconds
