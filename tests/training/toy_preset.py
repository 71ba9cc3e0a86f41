"""A preset of short 1D signals, small enough to train in milliseconds, that records what it is shown."""

import sys
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from torch import nn

import fsconv
from fsconv.data.errors import InputError
from fsconv.data.omissions import Omission
from fsconv.data.scores import predicted_label
from fsconv.data.table import read_table
from fsconv.fields.interfaces import Parts, Pipeline, Reader, Scanner
from fsconv.fields.options import option
from fsconv.fields.preset import Preset, Recipe
from fsconv.fields.registry import PRESETS

WINDOW = 16
PERIODS = {"slow": 16, "middle": 6, "fast": 2.5}


def signal(labels, seed, noise=0.3):
    rng, t = np.random.default_rng(seed), np.arange(3 * WINDOW)
    tones = sum(np.sin(2 * np.pi * t / PERIODS[label] + rng.uniform(0, 6)) for label in labels)
    return (5 + tones + noise * rng.standard_normal(len(t))).astype(np.float32)


@dataclass(frozen=True)
class Toy(Preset):
    name, module = "toy", __name__
    recipe = Recipe(epochs=3, batch=12, lr=0.03)
    layers, axes, dfmax = 1, ("time",), (5,)
    filters, baselines = ("shaped", "5"), ("oracle",)
    seen: ClassVar[list] = []  # (hook, names of the segments)
    on_example: ClassVar = None

    output: str = option("softmax", "")
    noise: float = option(0.3, "")
    dropout: float = option(0.0, "", "net")
    frozen: bool = option(False, "", "net")
    ensemble: int = option(1, "", "net")
    digits: int = option(5, "", "predict")

    @property
    def members(self):
        return self.ensemble


@dataclass(frozen=True)
class ToyFit:
    mean: np.ndarray
    flip: bool = False


class ToyReader(Reader):
    def read(self, preset, paths):
        self.data.output = preset.output
        for row in read_table(paths[0], {"seed": [], "label": [], "group": []}):
            labels = row.get("label").split()
            array = signal(labels, int(row["seed"]), preset.noise)
            segment = self.data.add(array, labels, name=row["seed"], group=row["group"], columns=row.cells)
            if preset.output == "value":
                segment.value = row.number("value")

    def fit(self, preset, segments, rng):
        Toy.seen.append(("fit", {s.name for s in segments}))
        return ToyFit(np.mean([s.data.mean() for s in segments], keepdims=True))


class ToyPipeline(Pipeline):
    def correlation(self, segments):
        Toy.seen.append(("correlation", {s.name for s in segments}))
        return fsconv.correlation([s.data for s in segments], 6)

    def design(self, correlation, dfmax):
        return fsconv.design_shapes(correlation, (1,), 2, dfmax)

    def build(self, shapes, outputs):
        conv = fsconv.Conv1d(1, 12, shapes[0], padding="same").requires_grad_(not self.preset.frozen)
        pooled = nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Dropout(self.preset.dropout)
        return nn.Sequential(conv, *pooled, nn.Linear(12, outputs))

    def positions(self, segment):
        return range(0, 3 * WINDOW, WINDOW)

    def example(self, segment, position, rng):
        if rng is not None:
            Toy.seen.append(("trained", {segment.name}))
            if Toy.on_example:
                Toy.on_example()
        return segment.data[position : position + WINDOW]

    def collate(self, examples):
        return np.stack(examples)[:, None] - self.fit.mean

    def baseline(self, name, train, test, classes):
        return np.array([[label in s.labels for label in classes] for s in test])


class ToyScanner(Scanner):
    suffixes = (".txt",)

    def header(self):
        return ["row", "file", "label", "score"]

    def scan(self, path):
        """A line is `LABEL SEED`, `none`, `gap` or `corrupt`."""
        Toy.seen.append(("scan", {path.name}))
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if line == "corrupt":
                raise InputError("corrupt", path, number)
            if line == "gap":
                yield Omission(path, "a gap", number - 1.0, float(number)), None
                continue
            if Toy.on_example:
                Toy.on_example()
            yield None, None if line == "none" else signal(line.split()[:1], int(line.split()[1]))[:WINDOW]

    def rows(self, path, scored, tally):
        for omission, scores in scored:
            if omission:
                yield omission
                continue
            answer = ["", None]
            if scores is not None:
                answer = [
                    predicted_label(scores, self.classes, self.output),
                    round(scores[0], self.preset.digits),
                ]
            yield [tally.rows, path.name, *answer]


PARTS = Parts(ToyReader, ToyFit, ToyPipeline, ToyScanner)


def write_labels(path, labels=tuple(PERIODS), groups=10):
    rows = [(label, g) for g in range(groups) for label in labels]
    lines = [f"{seed},{label},g{g},site{g % 5}" for seed, (label, g) in enumerate(rows)]
    path.write_text("\n".join(["seed,label,group,Site", *lines]), encoding="utf-8")
    return path


@pytest.fixture
def labels(tmp_path, monkeypatch):
    """A table of 30 toy segments in 10 groups; the preset `toy` exists for the test's length."""
    monkeypatch.setitem(PRESETS, "toy", Toy)
    monkeypatch.setattr(Toy, "seen", [])
    monkeypatch.setattr(Toy, "on_example", None)
    return write_labels(tmp_path / "labels.csv")


def after(count, action):
    """Call `action` once, at the count-th example from now."""
    calls = iter(range(1, sys.maxsize))
    Toy.on_example = lambda: next(calls) == count and action()


def shown(hook):
    return [names for which, names in Toy.seen if which == hook]
