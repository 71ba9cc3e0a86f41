"""Labelled sound as a data set, and a detector's figures on whole held-out files."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fsconv.data.conflicts import leave_out_conflicts
from fsconv.data.dataset import Segment
from fsconv.data.errors import InputError
from fsconv.data.omissions import files_of_other_kinds
from fsconv.data.progress import listing, progress
from fsconv.fields.interfaces import Reader, Stream, Table
from fsconv.fields.sound import detection, thresholds
from fsconv.fields.sound.layouts import read_survey
from fsconv.fields.sound.pipeline import SoundFit
from fsconv.fields.sound.preset import THRESHOLD, SoundPreset
from fsconv.fields.sound.scanner import ScannedFile, SoundScanner
from fsconv.fields.sound.segments import (
    add_background,
    add_calls,
    add_hard_background,
    link_recordings,
    refuse_two_labels,
)
from fsconv.fields.sound.sound import SUFFIXES
from fsconv.fields.sound.spectrogram import BAND_TOPS, Image, Spectrogram
from fsconv.fields.sound.survey import Recording
from fsconv.fields.sound.thresholds import THRESHOLDS, Sweep
from fsconv.fields.sound.windows import Cutter

COMPARISON_RATE = 8000  # least rate at which files are searched for shared sound


class SoundReader(Reader[SoundPreset, SoundFit]):
    default_spectrogram: Spectrogram

    def read(self, preset: SoundPreset, paths: Sequence[Path]) -> None:
        data = self.data
        if preset.band:  # refuses a bad one before any file is read
            self.default_spectrogram.with_band(*preset.band)
        background = [Path(folder) for folder in preset.background]
        survey = read_survey(paths, preset.label_column, preset.annotated, background, data.class_names)
        data.tables += survey.tables
        data.omissions += survey.omissions + files_of_other_kinds(background, SUFFIXES, used=())
        self.recordings = [
            each for each in survey.recordings.values() if each.calls or each.complete or each.rejected
        ]
        complete = [recording for recording in self.recordings if recording.complete]
        reviewed = [recording for recording in self.recordings if recording.rejected]
        self.detector = bool(complete or reviewed)
        data.output = "multilabel" if self.detector else "softmax"
        if not self.detector:
            preset.refuse_detections()
            refuse_two_labels(self.recordings)

        self.expansion = statistics.mode(each.sound.expansion for each in self.recordings if each.calls)
        if self.earlier:
            self.spectrogram = self.earlier.spectrogram
            self.expansion = self.spectrogram.expansion or self.expansion
        else:
            band = preset.band or self._covering_band()
            self.spectrogram = replace(self.default_spectrogram.with_band(*band), expansion=self.expansion)
        self.windowing = preset.windowing_at(self.spectrogram.frame_seconds)
        self._write_notes()
        add_calls(data, self.recordings, self._cutter, self.detector)
        if complete:
            add_background(data, complete, self._cutter)
        if reviewed:
            add_hard_background(data, reviewed, self._cutter)
        if not self.detector:
            leave_out_conflicts(data, within_files=False)  # two short calls may get the same window
        preset.given_thresholds(
            sorted({label for each in data.segments for label in each.labels})
        )  # refuses bad ones
        link_recordings(data, self.recordings, max(COMPARISON_RATE, self.spectrogram.rate // 4))

    def _cutter(self, recording: Recording) -> Cutter:
        return Cutter(recording, Image(recording.sound, self.spectrogram), self.windowing)

    def _covering_band(self) -> tuple[float, float]:
        """From 0 Hz to a tenth above the highest call; the preset's own band for calls with no frequency."""
        tops = []
        only_detected = all(call.detected for recording in self.recordings for call in recording.calls)
        for recording in self.recordings:
            scale = recording.sound.expansion / self.expansion  # from the file's Hz to the model's
            for call in recording.calls:
                if call.detected and not only_detected:
                    continue  # it has no frequencies, and was found in the band of the other calls
                top = 1.1 * scale * call.high if call.high else self.default_spectrogram.band[1]
                tops.append(min(top, scale * recording.sound.rate / 2))
        return 0.0, float(np.clip(max(tops), *BAND_TOPS))

    def _write_notes(self) -> None:
        notes, (low, high) = self.data.notes, self.spectrogram.band
        seconds = self.windowing.frames * self.spectrogram.frame_seconds
        slowed = f", in sound that is slowed {self.expansion} times" if self.expansion > 1 else ""
        notes.append(f"Windows of {seconds:.2f} s, from {low:.0f} to {high:.0f} Hz{slowed}.")
        if short := [each.sound.path for each in self.recordings if each.sound.seconds < seconds]:
            notes.append(f"Shorter than a window, and padded with silence: {listing(short, 10)}.")
        if self.data.group_by != "file" and any(recording.clip_folder for recording in self.recordings):
            notes.append("Each folder within a class's folder is one group; --group file splits them.")

    def fit(self, preset: SoundPreset, segments: Sequence[Segment], rng: np.random.Generator) -> SoundFit:
        if self.detector and all(segment.labels for segment in segments):
            raise InputError("all the background was held out for testing; give several background files")
        bounds: dict[str, tuple[float, float]] = {}
        for segment in segments:
            call, scale = segment.info.call, segment.info.expansion / self.expansion
            if call and call.low is not None and call.high is not None:
                low, high = bounds.get(call.label, (np.inf, 0.0))
                bounds[call.label] = min(low, scale * call.low), max(high, scale * call.high)
        if not self.detector:
            return SoundFit(self.spectrogram, False, bounds)
        neighbours = self._neighbours(segments)
        return SoundFit(self.spectrogram, True, bounds, neighbours=neighbours, sustain=detection.SUSTAIN)

    def _neighbours(self, segments: Sequence[Segment]) -> dict[str, int]:
        """By class, the windows on each side with which its scores are averaged, from its marked times."""
        marks: dict[str, dict[Path | None, list[tuple[float, float]]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for segment in segments:
            if (call := segment.info.call) and call.timed and not call.detected:
                scale = self.expansion / segment.info.expansion  # from the file's seconds to the model's
                marks[call.label][segment.path].append((scale * call.start, scale * call.end))
        seconds = self.windowing.frames * self.spectrogram.frame_seconds
        return {name: detection.neighbours_within_bouts(own.values(), seconds) for name, own in marks.items()}

    def calibrate(self, scanner: SoundScanner, stream: Stream, held: Sequence[Segment]) -> SoundFit:
        """Choose each class's threshold on the held-out files."""
        if not self.detector:
            return scanner.fit
        if self.earlier:  # the marks may now show more than they did, or further classes
            held_groups = {segment.group for segment in held}
            learnt = [segment for segment in self.data.segments if segment.group not in held_groups]
            fit = self.fit(scanner.preset, learnt, np.random.default_rng(0))
            bounds, neighbours = self.earlier.bounds | fit.bounds, self.earlier.neighbours | fit.neighbours
            scanner.fit = replace(fit, bounds=bounds, neighbours=neighbours)
        counts = self._scan(scanner, stream, self._files_within(held))
        chosen = scanner.default_thresholds | thresholds.choose(counts, scanner.classes)
        chosen |= scanner.preset.given_thresholds(scanner.classes)
        self.data.notes.append(f"Thresholds: {', '.join(f'{name} {at:g}' for name, at in chosen.items())}.")
        return replace(scanner.fit, thresholds=chosen)

    def assess(self, scanner: SoundScanner, stream: Stream, test: Sequence[Segment]) -> dict[str, Any] | None:
        """Scan the files that lie wholly in `test`, and compare the events with their marks."""
        if not self.detector or not (recordings := self._files_within(test)):
            return None
        return {
            "fold": self.data.segments.index(test[0]),  # the same under every seed
            "defaults": scanner.default_thresholds,
            "given": scanner.preset.given_thresholds(scanner.classes),
            "counts": self._scan(scanner, stream, recordings),
        }

    def _files_within(self, segments: Sequence[Segment]) -> list[Recording]:
        learnt_from = {segment.path for segment in set(self.data.segments) - set(segments)}
        paths = {segment.path for segment in segments} - learnt_from
        return [recording for recording in self.recordings if recording.sound.path in paths]

    def _scan(self, scanner: SoundScanner, stream: Stream, recordings: Sequence[Recording]) -> Sweep:
        """The counts at every threshold, from one scan of each recording."""
        levels = sorted({*THRESHOLDS, *scanner.thresholds.tolist()})
        sweeps = []
        for recording in progress(recordings, "scanning"):
            path = recording.sound.path
            windows = ScannedFile(scanner, path, stream(scanner.scan(path))).windows()
            sweeps.append(thresholds.sweep(windows, recording, scanner.classes, levels, scanner.fit.sustain))
        return thresholds.add_sweeps(sweeps)

    def summarise(self, assessed: Sequence[dict[str, Any]]) -> dict[str, Table]:
        """Each fold is judged at the thresholds that are best on the other folds, never on itself."""
        if not assessed:
            return {}
        classes, parts = list(assessed[0]["counts"][str(THRESHOLDS[0])]), []
        used: dict[str, list[float]] = {name: [] for name in classes}
        for fold in assessed:
            others = [each["counts"] for each in assessed if each["fold"] != fold["fold"]]
            defaults = fold.get("defaults") or dict.fromkeys(classes, THRESHOLD)  # older folds have none
            chosen = defaults | thresholds.choose(thresholds.add_sweeps(others), classes) | fold["given"]
            for name, threshold in chosen.items():
                used[name].append(threshold)
                parts.append({name: fold["counts"][str(threshold)][name]})
        counts = detection.add_counts(parts)
        overall = detection.figures(detection.overall(counts))
        pooled = thresholds.add_sweeps([fold["counts"] for fold in assessed])
        return {
            "detections": [
                {"class": name, **detection.figures(part), "mean_threshold": statistics.mean(used[name])}
                for name, part in counts.items()
            ],
            "thresholds": [
                {"class": name, "threshold": threshold, **detection.figures(pooled[str(threshold)][name])}
                for name in classes
                for threshold in THRESHOLDS
            ],
            "extra": [{name: value for name, value in overall.items() if value is not None}],
        }
