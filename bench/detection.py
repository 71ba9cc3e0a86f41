"""Detection of three species on NIPS4Bplus: the figures of docs/results-audio.md that no command gives.

    python bench/detection.py templates DATA/birdsong-nips4b
    python bench/detection.py review DATA/birdsong-nips4b

`templates` measures spectrogram cross-correlation on the folds of `fsconv evaluate --folds 3`.
`review` runs one round of the review loop, with the annotations in place of a listener.
"""

import argparse
import csv
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage, signal

from fsconv import training
from fsconv.data.table import write_table
from fsconv.fields.sound import detection, thresholds
from fsconv.fields.sound.preset import Birdsong
from fsconv.fields.sound.spectrogram import BIRDSONG, Image
from fsconv.fields.sound.survey import Recording
from fsconv.fields.sound.windows import loudness, sliding
from fsconv.training.options import Run
from fsconv.training.reading import read
from fsconv.training.splits import assign

SPECIES = ("Lullula_arborea", "Sylvia_cantillans", "Sylvia_undata")
FOLDS = 3
FRAMES = Birdsong.windowing.frames
TRAINING: dict[str, Any] = {"classes": SPECIES, "annotated": True, "width": 0.25, "holdout": 0, "quiet": True}
Template = tuple[int, np.ndarray]  # its lowest bin, and its pixels (bins, FRAMES)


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


def measure_templates(reader: Any) -> None:
    segments = reader.data.segments
    fold_of = dict(zip((each.path for each in segments), assign(segments, [1] * FOLDS, 0), strict=True))
    assessed = []
    for fold in range(FOLDS):
        test = [each for each in reader.recordings if fold_of[each.sound.path] == fold]
        train = [each for each in reader.recordings if fold_of[each.sound.path] != fold]
        templates = [list(templates_of(train, name)) for name in SPECIES]
        sweeps = [
            thresholds.sweep(scan(each, templates), each, SPECIES, thresholds.THRESHOLDS) for each in test
        ]
        assessed.append({"fold": fold, "given": {}, "counts": thresholds.add_sweeps(sweeps)})
    tables = reader.summarise(assessed)
    print(*tables["detections"], *tables["extra"], sep="\n")


def rows_of(table: Path) -> list[dict[str, str]]:
    with open(table, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def measure_review(reader: Any, work: Path) -> None:
    """A third of the files is marked, a third is searched and reviewed, and the last third is the test."""
    by_path = {each.sound.path.absolute(): each for each in reader.recordings}
    segments = reader.data.segments
    part_of = dict(
        zip((each.path.absolute() for each in segments), assign(segments, [1] * 3, 0), strict=True)
    )
    marked, field, test = ([path for path in by_path if part_of[path] == part] for part in range(3))
    marks = ((path, c) for path in marked for c in [*by_path[path].calls, *by_path[path].unselected])
    rows = sorted((str(path), call.label, call.start, call.end) for path, call in marks)
    write_table(labels := work / "labels.csv", ("path", "label", "start", "end"), rows)

    training.train(labels, "birdsong", work / "first", **TRAINING)
    training.predict(work / "first", field, work / "field.csv", clips=work / "clips", quiet=True)
    review = rows_of(work / "clips/review.csv")
    for row in review:
        span = np.array([[float(row["start"]), float(row["end"])]])
        on_call, _ = by_path[Path(row["path"])].judge(span, row["label"])
        row["verdict"] = "right" if on_call[0] else "wrong"
    write_table(work / "marked.csv", list(review[0]), (row.values() for row in review))
    print(f"reviewed {len(review)} events, {sum(row['verdict'] == 'wrong' for row in review)} of them wrong")
    further = {**TRAINING, "init": work / "first"}
    training.train([labels, work / "marked.csv"], "birdsong", work / "reviewed", **further)
    training.train(labels, "birdsong", work / "only longer", **further)

    for name in ("first", "reviewed", "only longer"):
        training.predict(work / name, test, work / "test.csv", quiet=True)
        events: dict[Path, list[detection.Event]] = {path: [] for path in test}
        for row in rows_of(work / "test.csv"):
            event = detection.Event(float(row["start"]), float(row["end"]), row["label"], float(row["score"]))
            events[Path(row["path"])].append(event)
        counts = detection.add_counts(detection.count_events(events[p], by_path[p], SPECIES) for p in test)
        print(name, detection.figures(detection.overall(counts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("templates", "review"))
    parser.add_argument("data", type=Path, help="the folder that holds events.csv")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        reader = read(
            arguments.data / "events.csv", Birdsong(annotated=True), Run(classes=SPECIES), Path(work)
        )
        if arguments.what == "templates":
            measure_templates(reader)
        else:
            measure_review(reader, Path(work))


if __name__ == "__main__":
    main()
