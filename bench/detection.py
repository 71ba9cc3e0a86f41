"""Detection of three species on NIPS4Bplus: the figures of docs/results-audio.md.

    python bench/detection.py network DATA/birdsong-nips4b
    python bench/detection.py templates DATA/birdsong-nips4b
    python bench/detection.py review DATA/birdsong-nips4b

`network` measures the preset's defaults on the folds of `fsconv evaluate --folds 3`, and adds intervals.
`templates` measures spectrogram cross-correlation on those folds.
`review` runs one round of the review loop, with the annotations in place of a listener.
Models that are in --work already are not trained again.
"""

import argparse
import csv
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage, signal

from fsconv import training
from fsconv.data.table import write_table
from fsconv.fields.sound import detection, thresholds
from fsconv.fields.sound.preset import AVERAGED_THRESHOLD, Birdsong
from fsconv.fields.sound.scanner import ScannedFile
from fsconv.fields.sound.spectrogram import BIRDSONG, Image
from fsconv.fields.sound.survey import Recording
from fsconv.fields.sound.windows import loudness, sliding
from fsconv.training.model import Model
from fsconv.training.options import Run
from fsconv.training.reading import read
from fsconv.training.splits import assign

SPECIES = ("Lullula_arborea", "Sylvia_cantillans", "Sylvia_undata")
FOLDS = 3
DRAWS = 2000  # of the bootstrap
FRAMES = Birdsong.windowing.frames
SMALL: dict[str, Any] = {
    "classes": SPECIES,
    "annotated": True,
    "width": 0.25,
    "band": (0, 10000),
    "holdout": 0,
    "quiet": True,
}
REVIEWS = {"reviewed": AVERAGED_THRESHOLD, "reviewed-widely": 0.2}  # by the threshold of their search
ROUND = ("first", "unreviewed", *REVIEWS)  # all are trained on from the first
Template = tuple[int, np.ndarray]  # its lowest bin, and its pixels (bins, FRAMES)
Folds = dict[str, int]  # by group, which is a recording here
Scans = list[tuple[Recording, list[detection.ScoredWindow]]]


def spectrogram_of(recording: Recording) -> np.ndarray:
    """The network's input (bins, frames), slightly blurred so that a call need not match pixel by pixel."""
    image = Image(recording.sound, BIRDSONG)
    return ndimage.gaussian_filter(image.cut(0, max(image.frames, FRAMES)).astype(np.float32), 1)


def templates_of(recordings: Sequence[Recording], name: str) -> Iterator[Template]:
    """From each recording of the species, its loudest call, in the band that holds 90% of its energy."""
    for recording in recordings:
        middles = [(call.start + call.end) / 2 for call in recording.calls if call.label == name]
        if not middles:
            continue
        pixels = spectrogram_of(recording)
        starts = np.clip(np.array(middles) / BIRDSONG.frame_seconds - FRAMES / 2, 0, pixels.shape[1] - FRAMES)
        window = max((pixels[:, start : start + FRAMES] for start in starts.astype(int)), key=loudness)
        energy = np.cumsum(window.var(axis=1))
        low, high = np.searchsorted(energy, [0.05 * energy[-1], 0.95 * energy[-1]])
        yield int(low), window[low : high + 1]


def correlate(pixels: np.ndarray, template: Template) -> np.ndarray:
    """Pearson's correlation at each first frame; the best over the shifts in pitch that training has."""
    low, pattern = template
    band = pixels[max(0, low - Birdsong.max_shift) : low + len(pattern) + Birdsong.max_shift].astype(float)
    centred, box = pattern - pattern.mean(), np.ones(pattern.shape)
    product = signal.correlate(band, centred, "valid", "fft")
    total, squares = (signal.correlate(each, box, "valid", "fft") for each in (band, band**2))
    spread = np.sqrt(np.maximum(squares - total**2 / box.size, 1))
    return (product / (spread * np.linalg.norm(centred))).max(axis=0)


def scan(recording: Recording, templates: Sequence[Sequence[Template]]) -> Iterator[detection.ScoredWindow]:
    """The network's windows, each with every species' best match within a quarter of a window."""
    pixels, step = spectrogram_of(recording), BIRDSONG.frame_seconds
    best = np.array([np.max([correlate(pixels, each) for each in own], axis=0) for own in templates])
    best = ndimage.maximum_filter1d(best, FRAMES // 2 + 1, axis=1)
    for start in sliding(pixels.shape[1], FRAMES):
        yield (start * step, (start + FRAMES) * step), best[:, start]


def counts_by_recording(scans: Scans, fold_of: Folds, sustain: float) -> list[detection.Counts]:
    """As `fsconv evaluate` counts: each fold at the thresholds that are best on the other folds."""
    sweeps = [
        (fold_of[each.group], thresholds.sweep(scan, each, SPECIES, thresholds.THRESHOLDS, sustain))
        for each, scan in scans
    ]
    counts = []
    for fold in range(FOLDS):
        chosen = thresholds.choose(thresholds.add_sweeps([own for at, own in sweeps if at != fold]), SPECIES)
        print(f"  thresholds of fold {fold + 1}: {list(chosen.values())}")
        for own in (own for at, own in sweeps if at == fold):
            counts.append({name: own[str(chosen[name])][name] for name in SPECIES})
    return counts


def resamples(recordings: int) -> np.ndarray:
    """The bootstrap's indices (DRAWS, recordings)."""
    return np.random.default_rng(0).integers(recordings, size=(DRAWS, recordings))


def report(title: str, counts: Sequence[detection.Counts]) -> None:
    """Print each species' figures and those of all, with a bootstrap interval of F1 over the recordings."""
    print(title)
    for name in (*SPECIES, "all"):
        rows = [each.get(name) or detection.overall(each) for each in counts]
        table = np.array([[row[key] for key in rows[0]] for row in rows])
        found, *redrawn = (
            detection.figures(dict(zip(rows[0], sums, strict=True)))
            for sums in (table.sum(0), *table[resamples(len(counts))].sum(1))
        )
        low, high = np.percentile([each["f1"] or 0 for each in redrawn], [2.5, 97.5])
        figures = ", ".join(f"{key} {value:.3g}" for key, value in found.items() if value is not None)
        print(f"  {name}: {figures}; F1 from {low:.2f} to {high:.2f}")


def folds_of(reader: Any) -> Folds:
    segments = reader.data.segments
    return dict(zip((each.group for each in segments), assign(segments, [1] * FOLDS, 0), strict=True))


def measure_templates(reader: Any) -> None:
    fold_of, plain, averaged = folds_of(reader), [], []
    for fold in range(FOLDS):
        train = [each for each in reader.recordings if fold_of[each.group] != fold]
        templates = [list(templates_of(train, name)) for name in SPECIES]
        segments = [each for each in reader.data.segments if fold_of[each.group] != fold]
        neighbours = reader.fit(Birdsong(), segments, None).neighbours
        for each in (each for each in reader.recordings if fold_of[each.group] == fold):
            windows = list(scan(each, templates))
            plain.append((each, windows))
            averaged.append((each, list(detection.smoothed(windows, [neighbours[name] for name in SPECIES]))))
    report("cross-correlation", counts_by_recording(plain, fold_of, 1))
    report("averaged", counts_by_recording(averaged, fold_of, 1))
    report("averaged and sustained", counts_by_recording(averaged, fold_of, detection.SUSTAIN))


def train_once(data: Path | list[Path], out: Path, **options: Any) -> None:
    if not out.exists():
        training.train(data, "birdsong", out, **options)


def scans_of(model: Model, recordings: Sequence[Recording], **changes: Any) -> Scans:
    """The model's scores, with those `changes` to its fit."""
    scanner = model.scanner()
    scanner.fit = replace(scanner.fit, **changes)
    paths = [each.sound.path for each in recordings]
    windows = (list(ScannedFile(scanner, path, model.stream(scanner.scan(path))).windows()) for path in paths)
    return list(zip(recordings, windows, strict=True))


def measure_network(reader: Any, labels: Path, work: Path) -> None:
    """Train on the folds of `fsconv evaluate`. A fold whose model is in `work` is not trained again."""
    fold_of, default, plain = folds_of(reader), [], []
    for fold in range(FOLDS):
        groups = [group for group in fold_of if fold_of[group] == fold]
        path = work / f"fold{fold + 1}.safetensors"
        train_once(labels, path, classes=SPECIES, annotated=True, test_groups=groups)
        model, test = training.load_model(path), [each for each in reader.recordings if each.group in groups]
        default += scans_of(model, test)
        plain += scans_of(model, test, neighbours={})
    report("network", counts_by_recording(default, fold_of, detection.SUSTAIN))
    report("neither averaged nor sustained", counts_by_recording(plain, fold_of, 1))


def rows_of(table: Path) -> list[dict[str, str]]:
    with open(table, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_verdicts(table: Path, recordings: Sequence[Recording], out: Path) -> None:
    """Mark a review as a listener would, who also corrects the label of another of the species."""
    by_path = {each.sound.path.absolute(): each for each in recordings}
    rows = rows_of(table)
    for row in rows:
        span, recording = np.array([[float(row["start"]), float(row["end"])]]), by_path[Path(row["path"])]
        heard = [name for name in (row["label"], *SPECIES) if recording.judge(span, name)[0][0]]
        row |= {"verdict": "right", "label": heard[0]} if heard else {"verdict": "wrong"}
    write_table(out, list(rows[0]), (row.values() for row in rows))
    print(f"reviewed {len(rows)} events, {sum(row['verdict'] == 'wrong' for row in rows)} of them wrong")


def review_round(marked: Sequence[Recording], field: Sequence[Recording], work: Path) -> None:
    """Write the models of `ROUND` into `work`."""
    marks = ((each.sound.path.absolute(), c) for each in marked for c in [*each.calls, *each.unselected])
    rows = sorted((str(path), call.label, call.start, call.end) for path, call in marks)
    write_table(labels := work / "labels.csv", ("path", "label", "start", "end"), rows)
    first, paths = work / "first", [each.sound.path for each in field]
    train_once(labels, first, **SMALL)
    train_once(labels, work / "unreviewed", init=first, **SMALL)
    for name, threshold in REVIEWS.items():
        clips, verdicts = work / f"{name}-clips", work / f"{name}.csv"
        training.predict(first, paths, work / "field.csv", clips=clips, threshold=threshold, quiet=True)
        write_verdicts(clips / "review.csv", field, verdicts)
        train_once([labels, verdicts], work / name, init=first, **SMALL)


def measure_review(reader: Any, work: Path) -> None:
    """A fold is marked, the next is searched and reviewed, and the third is the test; each in turn."""
    fold_of = folds_of(reader)
    folds = [[each for each in reader.recordings if fold_of[each.group] == at] for at in range(FOLDS)]
    counts: dict[str, list[detection.Counts]] = {name: [] for name in ROUND}
    for turn in range(FOLDS):
        marked, field, test = folds[turn:] + folds[:turn]
        folder = work / f"review{turn + 1}"
        folder.mkdir(exist_ok=True)
        review_round(marked, field, folder)
        for name in ROUND:
            for recording, windows in scans_of(training.load_model(folder / name), test):
                events = detection.merge_windows(windows, SPECIES, AVERAGED_THRESHOLD, detection.SUSTAIN)
                counts[name].append(detection.count_events(events, recording, SPECIES))
    false = {name: np.array([detection.overall(each)["false"] for each in counts[name]]) for name in ROUND}
    for name in ROUND:
        report(name, counts[name])
        for other in ("first", "unreviewed") if name in REVIEWS else ():
            change = false[name] - false[other]
            low, high = np.percentile(change[resamples(len(change))].sum(1), [2.5, 97.5])
            print(f"  false events against {other}: {change.sum():+} ({low:+.0f} to {high:+.0f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("network", "templates", "review"))
    parser.add_argument("data", type=Path, help="the folder that holds events.csv")
    parser.add_argument("--work", type=Path, default=Path("build/detection"), help="keeps the models")
    arguments = parser.parse_args()
    labels, work = arguments.data / "events.csv", arguments.work
    work.mkdir(parents=True, exist_ok=True)
    reader = read(labels, Birdsong(annotated=True), Run(classes=SPECIES), work)
    if arguments.what == "network":
        measure_network(reader, labels, work)
    elif arguments.what == "templates":
        measure_templates(reader)
    else:
        measure_review(reader, work)


if __name__ == "__main__":
    main()
