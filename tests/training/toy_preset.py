"""A preset of short 1D signals, small enough to train in milliseconds, that records what it is shown."""

import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
from torch import nn

import fsconv
from fsconv.data.errors import InputError
from fsconv.data.omissions import Omission
from fsconv.data.table import read_table
from fsconv.training import presets
from fsconv.training.options import Recipe, option
from fsconv.training.preset import Preset

WINDOW = 16
PERIODS = {"slow": 16, "middle": 6, "fast": 2.5}


def signal(labels, seed, noise=0.3):
    rng, t = np.random.default_rng(seed), np.arange(3 * WINDOW)
    tones = sum(np.sin(2 * np.pi * t / PERIODS[label] + rng.uniform(0, 6)) for label in labels)
    return (5 + tones + noise * rng.standard_normal(len(t))).astype(np.float32)


@dataclass
class Toy(Preset):
    name = "toy"
    recipe = Recipe(epochs=3, batch=12, lr=0.03)
    layers, ndim, dfmax = 1, 1, (5,)
    filters, rivals, suffixes = ("shaped", "5"), ("oracle",), (".txt",)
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

    def read(self, paths, data):
        data.output = self.output
        for row in read_table(paths[0], {"seed": [], "label": [], "group": []}):
            labels = row.get("label").split()
            array = signal(labels, int(row["seed"]), self.noise)
            data.add(array, labels, name=row["seed"], group=row["group"], columns=row.cells)

    def fit(self, segments, rng):
        self.seen.append(("fit", {s.name for s in segments}))
        self.state["mean"] = np.mean([s.data.mean() for s in segments], keepdims=True)
        self.state["_scratch"] = object()

    def correlation(self, segments):
        self.seen.append(("correlation", {s.name for s in segments}))
        return fsconv.correlation([s.data for s in segments], 6)

    def design(self, correlation, dfmax):
        return fsconv.design_shapes(correlation, (1,), 2, dfmax)

    def build(self, shapes, outputs, member):
        conv = fsconv.Conv1d(1, 12, shapes[0], padding="same").requires_grad_(not self.frozen)
        pooled = nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Dropout(self.dropout)
        return nn.Sequential(conv, *pooled, nn.Linear(12, outputs))

    def windows(self, segment, training):
        return range(0, 3 * WINDOW, WINDOW)

    def example(self, segment, position, rng):
        if rng is not None:
            self.seen.append(("trained", {segment.name}))
            if Toy.on_example:
                Toy.on_example()
        return segment.data[position : position + WINDOW]

    def collate(self, examples):
        return np.stack(examples)[:, None] - self.state["mean"]

    def rival(self, name, train, test, data):
        return np.array([[label in s.labels for label in data.classes] for s in test])

    def header(self, model):
        return ["row", "file", "label", "score"]

    def scan(self, path):
        """A line is `LABEL SEED`, `none`, `gap` or `corrupt`."""
        self.seen.append(("scan", {path.name}))
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if line == "corrupt":
                raise InputError("corrupt", path, number)
            if line == "gap":
                yield Omission(path, "a gap", number - 1.0, float(number)), None
                continue
            if Toy.on_example:
                Toy.on_example()
            yield None, None if line == "none" else signal(line.split()[:1], int(line.split()[1]))[:WINDOW]

    def rows(self, model, path, scored, tally):
        for _, scores in scored:
            answer = ["", None] if scores is None else [model.label(scores), round(scores[0], self.digits)]
            yield [tally.rows, path.name, *answer]


def write_labels(path, labels=tuple(PERIODS), groups=10):
    rows = [(label, g) for g in range(groups) for label in labels]
    lines = [f"{seed},{label},g{g},site{g % 5}" for seed, (label, g) in enumerate(rows)]
    path.write_text("\n".join(["seed,label,group,Site", *lines]), encoding="utf-8")
    return path


@pytest.fixture
def labels(tmp_path, monkeypatch):
    """A table of 30 toy segments in 10 groups; the preset `toy` exists for the test's length."""
    monkeypatch.setattr(presets, "NAMES", (*presets.NAMES, "toy"))
    monkeypatch.setitem(sys.modules, f"{presets.__name__}.toy", SimpleNamespace(PRESET=Toy))
    monkeypatch.setattr(Toy, "seen", [])
    monkeypatch.setattr(Toy, "on_example", None)
    return write_labels(tmp_path / "labels.csv")


def after(count, action):
    """Call `action` once, at the count-th example from now."""
    calls = iter(range(1, sys.maxsize))
    Toy.on_example = lambda: next(calls) == count and action()


def shown(hook):
    return [names for which, names in Toy.seen if which == hook]
