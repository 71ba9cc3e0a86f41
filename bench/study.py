"""Boxes, dilations and shapes on five data sets: the runs behind docs/results.md.

    python bench/study.py DATA

Each run adds a row to study.csv, and a run that has a row is not repeated. study_report.py makes the page's
tables from those rows. Every fold has a seed of its own. All methods get the same split, seed and recipe, and
choose their taps on the training part.
"""

import argparse
import csv
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import forecast
import torch
from torch import nn

import fsconv
from fsconv.data.progress import quietly
from fsconv.fields.interfaces import Pipeline, Reader
from fsconv.training.batches import Windows
from fsconv.training.config import Config, make_config
from fsconv.training.metrics import Scored
from fsconv.training.options import Run
from fsconv.training.reading import read
from fsconv.training.splits import assign, divide, hold_out
from fsconv.training.training_set import TrainingSet, drop_checkpoints

RESULTS = Path(__file__).with_suffix(".csv")
VALIDATION_SHARE = 0.15  # of the training folds, on which the report chooses between runs
TAPS = 9


@dataclass(frozen=True, eq=False)
class Task:
    """A data set, and the networks that are trained on it."""

    path: str  # under DATA
    preset: str | None  # None for the forecaster
    options: dict[str, Any]  # where they differ from the preset's
    depths: tuple[int, ...]  # the shallow network first
    folds: int
    dilations: tuple[str, ...]  # to choose from


SOUND = {"precision": "bfloat16"}
TASKS = {
    "bird song": Task(
        "birdsong-nips4b", "birdsong", SOUND | {"width": 0.25, "epochs": 12}, (4, 8), 7, ("2x2", "4x2")
    ),
    "wingbeats": Task("wingbeats-abuzz", "wingbeat", SOUND | {"width": 0.125}, (4, 8), 7, ("2x2", "4x2")),
    "enhancers": Task(
        "dna-vista-enhancers/active_vs_random.csv", "gene", {"width": 0.5}, (3,), 10, ("2", "4")
    ),
    "promoters": Task(
        "dna-arabidopsis-promoters", "gene", {"width": 0.25, "epochs": 4}, (3,), 10, ("2", "4")
    ),
    "load": Task("series-transformer/ETTh1.csv", None, {}, (2, 3), 10, ("3", "4", "6")),
}


class Trial(NamedTuple):
    """What is run."""

    task: str
    layers: int
    method: str  # boxes, dilated, shaped or refined; or `shaped 13`, with that many taps
    dilation: str  # such as 4x2, or empty
    fold: int  # from 0, and also the seed


class Outcome(NamedTuple):
    """What a run gave. Scores are the percentage of windows right, or the forecast's mean squared error."""

    validation: float
    test: float
    test_segments: float | None  # the percentage of whole phrases, recordings or sequences right
    training_s: float  # CPU time, with that of choosing the taps
    scoring_us: float  # CPU time of a window, or of a forecast


def trials() -> Iterator[Trial]:
    """Fold by fold, so that the methods take turns and an unfinished study is balanced."""
    for fold in range(max(task.folds for task in TASKS.values())):
        for name, task in TASKS.items():
            for layers in task.depths if fold < task.folds else ():
                methods = [("boxes", ""), ("shaped", ""), ("refined", "")]
                methods += [("dilated", dilation) for dilation in task.dilations]
                if name == "wingbeats" and layers == task.depths[-1]:
                    methods.append(("shaped 13", ""))  # the paper's number of taps
                yield from (Trial(name, layers, method, dilation, fold) for method, dilation in methods)


def merge_pairs(net: nn.Module, shapes: Sequence[fsconv.Shape]) -> nn.Module:
    """A sound network of half the depth: one convolution for each pair, with the pair's channels and pool."""
    for pair, shape in enumerate(shapes):
        first, second = f"conv{2 * pair + 1}", f"conv{2 * pair + 2}"
        inputs, last = getattr(net.features, first).in_channels, getattr(net.features, second)
        merged = fsconv.ConvReluPool2d(inputs, last.out_channels, shape, padding="same", pool=last.pool)
        merged.channels_last = True
        nn.init.kaiming_uniform_(merged.weight, nonlinearity="relu")
        nn.init.zeros_(merged.bias)
        delattr(net.features, first)
        setattr(net.features, second, merged)
    return net


def varied(pipeline: Pipeline, trial: Trial) -> Pipeline:
    """The preset's pipeline at the trial's depth, and with its dilation in all layers but the first."""
    is_halved = trial.layers < pipeline.preset.layers

    class Varied(type(pipeline)):
        def design(self, correlation: Any, dfmax: tuple[int, ...]) -> Any:
            if is_halved:
                return fsconv.design_shapes(correlation, (1,) * trial.layers, dfmax=dfmax, size=self.size)
            return super().design(correlation, dfmax)

        def build(self, shapes: Sequence[fsconv.Shape], outputs: int) -> nn.Module:
            first, *later = shapes[: trial.layers]
            if trial.dilation:
                factors = [int(factor) for factor in trial.dilation.split("x")]
                later = [shape.dilate(factors) for shape in later]
            if is_halved:
                return merge_pairs(super().build([first] * self.preset.layers, outputs), [first, *later])
            return super().build([first, *later], outputs)

    return Varied(pipeline.preset, pipeline.fit)


class VariedTrainingSet(TrainingSet):
    trial: Trial

    def pipeline(self, config: Config) -> Pipeline:
        return varied(super().pipeline(config), self.trial)


@cache
def read_task(task: Task, data: Path, scratch: Path) -> Reader:
    return read(data / task.path, make_config(task.preset, None, task.options).preset, Run(), scratch)


def classify(trial: Trial, data: Path, scratch: Path) -> Outcome:
    task = TASKS[trial.task]
    reader = read_task(task, data, scratch)
    segments = reader.data.segments
    train, test = divide(segments, assign(segments, [1] * task.folds, seed=0) == trial.fold)
    train, validation = hold_out(train, VALIDATION_SHARE, trial.fold)
    name, _, taps = trial.method.partition(" ")
    box = str(TAPS) if task.preset == "gene" else "3x3"
    entry = box if name in ("boxes", "dilated") else name
    config = make_config(task.preset, entry, task.options | {"dfmax": int(taps or TAPS)})
    source = VariedTrainingSet(reader, train, trial.fold, torch.device("cpu"))
    source.trial = trial

    start = time.process_time()
    model = source.train(config, scratch / "checkpoint", trial.method)
    training_s = time.process_time() - start
    drop_checkpoints(scratch / "checkpoint")

    parts = [Windows(model.pipeline, part) for part in (validation, test)]
    start = time.process_time()
    scores = [model.score_windows(windows)[0] for windows in parts]
    scoring_us = 1e6 * (time.process_time() - start) / sum(map(len, parts))
    on_validation, on_test = (
        Scored(each, windows.truth(model.classes), windows.owner, model.output)
        for each, windows in zip(scores, parts, strict=True)
    )
    percentages = (100 * each.accuracy() for each in (on_validation, on_test, on_test.by_segment()))
    return Outcome(*percentages, training_s, scoring_us)


def predict_load(trial: Trial, data: Path) -> Outcome:
    """Here the dilation grows by its factor from layer to layer."""
    task = TASKS[trial.task]
    series = forecast.read_series(data / task.path)
    dilations = [int(trial.dilation or 1) ** layer for layer in range(trial.layers)]
    start = time.process_time()
    model = forecast.trained_forecaster(
        series[..., : forecast.TRAINING_END], trial.method, dilations, trial.fold
    )
    training_s = time.process_time() - start
    with torch.no_grad():
        parts = forecast.held_out(series, trial.fold, task.folds)
        errors = [forecast.forecast_error(model, part).item() for part in parts]
        start = time.process_time()
        for stretch in series.split(forecast.STRETCH, -1):
            model(stretch)
    return Outcome(*errors, None, training_s, 1e6 * (time.process_time() - start) / series.numel())


def read_results(path: Path) -> dict[Trial, Outcome]:
    if not path.exists():
        return {}
    results = {}
    with path.open(newline="", encoding="utf-8") as file:
        for task, layers, method, dilation, fold, *figures in list(csv.reader(file))[1:]:
            trial = Trial(task, int(layers), method, dilation, int(fold))
            results[trial] = Outcome(*(float(figure) if figure else None for figure in figures))
    return results


def add_result(path: Path, trial: Trial, outcome: Outcome) -> None:
    with path.open("a", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        if not file.tell():
            writer.writerow(Trial._fields + Outcome._fields)
        writer.writerow([*trial, *("" if figure is None else f"{figure:.4g}" for figure in outcome)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the data sets")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--results", type=Path, default=RESULTS, help="name a new file to run all afresh")
    args = parser.parse_args()
    torch.set_num_threads(1)
    done = read_results(args.results)
    with tempfile.TemporaryDirectory() as scratch, quietly(True):
        for trial in trials():
            if trial in done or trial.task not in args.tasks:
                continue
            if TASKS[trial.task].preset:
                outcome = classify(trial, args.data, Path(scratch))
            else:
                outcome = predict_load(trial, args.data)
            add_result(args.results, trial, outcome)
            print(*trial, f"{outcome.test:.4g}", flush=True)


if __name__ == "__main__":
    main()
