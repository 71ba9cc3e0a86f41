"""What the birdsong and wingbeat presets share: reading, windows, and the network's input."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

import fsconv
from fsconv.data.audio.layouts import listing, read_survey
from fsconv.data.audio.segments import add_background, add_calls, labelled_twice, link_recordings
from fsconv.data.audio.sound import SUFFIXES, Sound
from fsconv.data.audio.spectrogram import BAND_TOPS, STEPS_PER_DB, Image, Spectrogram
from fsconv.data.audio.survey import Recording
from fsconv.data.audio.windows import Cutter, Picker, picked, pieces, sliding
from fsconv.data.dataset import Dataset, Output, Segment
from fsconv.data.errors import InputError
from fsconv.data.files import suffix
from fsconv.data.omissions import Omission
from fsconv.data.progress import progress
from fsconv.training import detection
from fsconv.training.options import option
from fsconv.training.preset import Preset, Tally, Window
from fsconv.training.presets import sound_reports as reports

if TYPE_CHECKING:
    from torch import Tensor

    from fsconv.training.model import Model

UNIT_DB = 10  # the level that the network sees as 1
COMPARISON_RATE = 8000  # least rate at which files are searched for shared sound
MIXED = 0.25  # the share of a detector's training windows that are mixed with another
THRESHOLD = 0.5
GAIN = 0.4  # the logarithm of the most by which training scales a window's levels


def _round_at_random(number: float, rng: np.random.Generator) -> int:
    """Up or down, so that the mean is `number` even where that is under 1."""
    return int(number) if number.is_integer() else math.floor(number + rng.random())


@dataclass
class SoundPreset(Preset):
    layers = 8
    axes = ("frequency", "time")
    suffixes = SUFFIXES
    default: ClassVar[Spectrogram]
    window: ClassVar[int]  # frames
    radius: ClassVar[tuple[int, int]]  # of the correlation
    pick: ClassVar[Picker]
    shift: ClassVar[int]  # most bins by which training moves a window up or down

    band: tuple[float, float] | None = option(
        None, "lowest and highest frequency in Hz; by default it covers those of the marked calls", low=0
    )
    label_column: str | None = option(None, "the tables' label column, if not label, species or annotation")
    annotated: bool = option(False, "every call in the marked files is marked: train a detector")
    background: tuple[str, ...] = option((), "folders of sound with none of the classes: train a detector")
    width: float = option(1.0, "scales the network's channels and units", "net", low=0.01, high=8)
    dropout: float = option(0.2, "dropout before each dense layer", "net", low=0, high=0.9)
    format: Literal["files", "events", "raven"] | None = option(
        None,
        "a row for each file (a classifier's default) or each event (a detector's), or Raven's",
        "predict",
    )
    threshold: float | None = option(
        None, f"least score of a detection (default {THRESHOLD})", "predict", low=0, high=1
    )

    _read: dict[str, Any] = field(default_factory=dict, init=False, repr=False)  # for `fit` to keep

    def check(self) -> None:
        if self.band:
            self.default.with_band(*self.band)

    @property
    def spectrogram(self) -> Spectrogram:
        return Spectrogram(**self.state["spectrogram"])

    @property
    def size(self) -> tuple[int, int]:
        return self.spectrogram.bins, self.window

    @property
    def cutoff(self) -> float:
        return THRESHOLD if self.threshold is None else self.threshold

    # Reading

    def read(self, paths: Sequence[Path], data: Dataset) -> None:
        survey = read_survey(
            paths,
            label_column=self.label_column,
            annotated=self.annotated,
            background=[Path(folder) for folder in self.background],
        )
        data.tables += survey.tables
        data.omissions += survey.omissions
        recordings = data.info["recordings"] = [
            r for r in survey.recordings.values() if r.calls or r.complete
        ]
        detector = any(recording.complete for recording in recordings)
        self._need_background(detector)
        if not detector and (twice := labelled_twice(recordings)):
            cause = f"{twice}, and a classifier names one class"
            raise InputError(f"{cause}; keep one label, or train a detector with --annotated or --background")
        expansion = statistics.mode(recording.sound.expansion for recording in recordings if recording.calls)
        band = self.band or self._covering_band(recordings, expansion)
        spectrogram = replace(self.default.with_band(*band), expansion=expansion)
        self._read = {"spectrogram": asdict(spectrogram), "detector": detector}
        data.output = "multilabel" if detector else "softmax"

        low, high = spectrogram.band
        seconds = self.window * spectrogram.frame_seconds
        slowed = f", in sound that is slowed {expansion} times" if expansion > 1 else ""
        data.notes.append(f"Windows of {seconds:.2f} s, from {low:.0f} to {high:.0f} Hz{slowed}.")
        if short := [r.sound.path for r in recordings if r.sound.seconds < seconds]:
            data.notes.append(f"Shorter than a window, and padded with silence: {listing(short, 10)}.")
        if data.group_by != "file" and any(recording.clip_folder for recording in recordings):
            data.notes.append("Each folder within a class's folder is one group; --group file splits them.")

        def cutter_for(recording: Recording) -> Cutter:
            return Cutter(recording, Image(recording.sound, spectrogram), self.window, type(self).pick)

        add_calls(data, recordings, cutter_for, detector)
        if detector:
            add_background(data, [recording for recording in recordings if recording.complete], cutter_for)
        link_recordings(data, recordings, max(COMPARISON_RATE, spectrogram.rate // 4))

    def _covering_band(self, recordings: Sequence[Recording], expansion: int) -> tuple[float, float]:
        """From 0 Hz to a tenth above the highest call; the preset's own band for calls with no frequency."""
        tops = []
        for recording in recordings:
            scale = recording.sound.expansion / expansion  # from the file's Hz to the model's
            for call in recording.calls:
                top = 1.1 * scale * call.high if call.high else self.default.band[1]
                tops.append(min(top, scale * recording.sound.rate / 2))
        return 0.0, float(np.clip(max(tops), *BAND_TOPS))

    def fit(self, segments: Sequence[Segment], rng: np.random.Generator) -> None:
        if self._read["detector"] and all(segment.labels for segment in segments):
            raise InputError("all the background was held out for testing; give several background files")
        cuts = [segment.info for segment in segments if segment.labels]
        bounds = reports.class_bounds(cuts, self._read["spectrogram"]["expansion"])
        self.state.update(self._read, bounds=bounds)

    def correlation(self, segments: Sequence[Segment]) -> Any:
        parts = (s.data[:, run] for s in segments if s.labels for run in s.info.covered(self.window))
        return fsconv.correlation((self.collate([part])[0, 0] for part in parts), self.radius)

    def design(self, correlation: Any, dfmax: tuple[int, ...]) -> Any:
        return fsconv.design_shapes(correlation, dfmax=dfmax, size=self.size)

    # Windows

    def windows(self, segment: Segment, training: bool) -> Sequence[int]:
        return range(len(segment.info.starts))

    def example(self, segment: Segment, position: int, rng: np.random.Generator | None) -> np.ndarray:
        array, start, jitter = segment.data, segment.info.starts[position], segment.info.jitter
        if rng is not None:
            start = rng.integers(
                max(0, start - jitter), min(array.shape[1] - self.window, start + jitter) + 1
            )
        return array[:, start : start + self.window]

    def collate(self, examples: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack(examples)[:, None] * np.float32(1 / (STEPS_PER_DB * UNIT_DB))

    def targets(self, windows: Sequence[Window], classes: Sequence[str], output: Output) -> np.ndarray:
        labels = (s.info.labels[at] if s.info.labels else s.labels for s, at in windows)
        return np.array([[name in heard for name in classes] for heard in labels], np.float32)

    def augment(self, inputs: Tensor, targets: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Change each window's pitch and level a little. A detector also hears a quarter of them in pairs."""
        bins, changed = inputs.shape[2], inputs.new_zeros(inputs.shape)
        for at, shift in enumerate(rng.integers(-self.shift, self.shift + 1, len(inputs)).tolist()):
            up, down, gain = max(shift, 0), max(-shift, 0), math.exp(rng.uniform(-GAIN, GAIN))
            changed[at, :, up : bins - down] = gain * inputs[at, :, down : bins - up]
        pairs = _round_at_random(MIXED * len(inputs), rng) if self.state["detector"] else 0
        if pairs:
            changed[:pairs] = changed[:pairs].maximum(changed[-pairs:])  # in decibels the louder sound wins
            targets[:pairs] = targets[:pairs].maximum(targets[-pairs:])
        return changed, targets

    # Prediction

    def check_output(self, out: Path) -> None:
        if self.format is None and self.state["detector"] and suffix(out) == ".txt":
            self.format = "raven"
        if self.format == "raven" and suffix(out) != ".txt":
            raise InputError("Raven opens selection tables that end in .txt; name --out so", out)

    def header(self, model: Model) -> Sequence[str]:
        self._need_background(self.state["detector"])
        return reports.header(self._format, model.classes)

    def _need_background(self, detector: bool) -> None:
        if not detector and (self.format in ("events", "raven") or self.threshold is not None):
            raise InputError(
                "a model trained without background calls every window one of its classes, "
                "and cannot report detections; train it with --annotated or --background"
            )

    @property
    def _format(self) -> str:
        return self.format or ("events" if self.state["detector"] else "files")

    def scan(self, path: Path) -> Iterator[tuple[Any, np.ndarray | None]]:
        """Windows tagged (start, end) in seconds: all for a detector, else those that hold the animal."""
        image = Image(Sound.open(path), self.spectrogram)
        step, length = image.spectrogram.frame_seconds, image.sound.seconds
        if self.state["detector"]:
            windows = ((at, image.cut(at, at + self.window)) for at in sliding(image.frames, self.window))
        else:
            windows = (
                (left + at, array[:, at : at + self.window])
                for left, array in pieces(image, 0, image.frames, self.window)
                for at in picked(array, self.window, type(self).pick)
            )
        for at, window in windows:
            yield (at * step, min((at + self.window) * step, length)), window if window.any() else None
        if omissions := image.omissions():
            yield reports.Unread(omissions), None

    def count(self, path: Path) -> int | None:
        sound = Sound.open(path)
        return len(sliding(self.spectrogram.for_sound(sound).frames(sound), self.window))

    def rows(
        self, model: Model, path: Path, scored: Iterator[tuple[Any, Any]], tally: Tally
    ) -> Iterator[Sequence[object] | Omission]:
        scanned = self._scanned(model, path, scored)
        if self._format == "files":
            yield scanned.file_row(self.cutoff if self.state["detector"] else None)
        elif self._format == "raven":
            yield from scanned.raven_rows(self.cutoff, tally)
        else:
            yield from ((str(path), *event) for event in scanned.events(self.cutoff))
        yield from scanned.omissions

    def _scanned(self, model: Model, path: Path, scored: reports.Scored) -> reports.ScannedFile:
        return reports.ScannedFile(path, scored, model.classes, self.spectrogram, self.state["bounds"])

    # Evaluation of a detector, on whole files

    def assess(self, model: Model, data: Dataset, test: Sequence[Segment]) -> Any:
        if not self.state["detector"]:
            return None
        held_out, counts = set(test), []
        paths = {s.path for s in test} - {s.path for s in data.segments if s not in held_out}
        for recording in progress([r for r in data.info["recordings"] if r.sound.path in paths], "scanning"):
            path = recording.sound.path
            events = self._scanned(model, path, model.stream(self.scan(path))).events(self.cutoff)
            counts.append(detection.count_events(events, recording, model.classes))
        return detection.add_counts(counts)

    def summarise(self, assessed: Sequence[Any]) -> dict[str, Any]:
        if not (counts := detection.add_counts(filter(None, assessed))):
            return {}
        overall = detection.figures(detection.overall(counts))
        return {
            **{name: value for name, value in overall.items() if value is not None},
            "detections": [{"class": name, **detection.figures(part)} for name, part in counts.items()],
        }
