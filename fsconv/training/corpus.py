"""Labelled data as read, and what is learnt from one training part of it."""

from __future__ import annotations

import copy
import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fsconv import __version__
from fsconv.data.dataset import Dataset, Segment
from fsconv.data.errors import InputError
from fsconv.data.groups import regroup
from fsconv.data.labels import check_classes
from fsconv.data.progress import counted, say, shortened
from fsconv.shape import Shape
from fsconv.training import store
from fsconv.training.batches import Windows
from fsconv.training.divergence import has_diverged
from fsconv.training.loop import Trainer
from fsconv.training.model import Model
from fsconv.training.options import Run
from fsconv.training.plan import Plan
from fsconv.training.preset import Preset
from fsconv.training.processes import choose_device, from_first, world
from fsconv.training.splits import group_numbers

Paths = str | Path | Sequence[str | Path]


def as_paths(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, (str, Path)) else [Path(path) for path in paths]


def _carry_over(preset: Preset, made_for: Plan, plan: Plan, *stages: str) -> Preset:
    """A copy of `preset` with `plan`'s settings for the stages still to come."""
    preset, before = copy.copy(preset), made_for.settings_of(*stages)
    preset.state = dict(preset.state)
    for name, value in plan.settings_of(*stages).items():
        if value != before[name]:
            setattr(preset, name, value)
    return preset


class Corpus:
    """The data as `plan`'s preset reads it, checked and grouped. It serves every plan that reads alike."""

    def __init__(self, paths: Paths, plan: Plan, run: Run, cache: Path | None, labelled: bool = True):
        paths = as_paths(paths)
        for path in paths:
            if not path.exists():
                raise InputError("no such file or folder", path)
        if run.cache is not None:
            cache = Path(run.cache)
            cache.mkdir(parents=True, exist_ok=True)
        self.plan, self.preset, data = plan, plan.preset(), Dataset(cache, run.group)
        self.device = self.preset.state["_device"] = choose_device(run.device)
        self.preset.read(paths, data)
        self.data, self.segments, unit = data, data.segments, self.preset.unit
        if not data.segments:
            left_out = f"; left out {data.omissions[0]}" if data.omissions else ""
            raise InputError(f"no labelled data was found{left_out}", paths[0] if paths else None)
        counts = Counter(label for segment in data.segments for label in segment.labels)
        data.classes = data.classes or sorted(counts)
        if labelled:
            check_classes(counts)
        if labelled and len(counts) < (1 if data.output == "multilabel" else 2):
            raise InputError(f"training needs more classes than this data has: {', '.join(counts) or 'none'}")
        self.merges = regroup(data.segments, run.group)
        for reason, merges in self.merges.items():
            data.notes.append(f"Joined {counted(merges, 'group')} to others, for {reason}.")
        groups = len({segment.group for segment in data.segments})
        spread = Counter(label for label, _ in {(x, s.group) for s in data.segments for x in s.labels})
        if labelled and (lone := sorted(label for label, n in spread.items() if n == 1)):
            data.notes.append(f"In one group only, so never both learnt and tested: {', '.join(lone)}.")
        sizes = (
            counted(len(data.segments), unit),
            counted(len(data.classes), "class"),
            counted(groups, "group"),
        )
        say("read {} of {}, in {}".format(*sizes))
        for note in data.notes:
            say(f"note: {note}")
        for omission in shortened(data.omissions):
            say(f"left out {omission}")

    def preset_for(self, plan: Plan) -> Preset:
        return _carry_over(self.preset, self.plan, plan, "fit", "net", "predict")

    def targets(self, preset: Preset, windows: Windows) -> np.ndarray:
        """Boolean (windows, classes)."""
        return preset.targets(windows, self.data.classes, self.data.output) >= 0.5


class TrainingSet:
    """The segments that a model may learn from. Plans that fit alike share the fit and the correlation."""

    def __init__(self, corpus: Corpus, segments: Sequence[Segment], seed: int):
        self.corpus, self.segments, self.seed = corpus, segments, seed
        self._fitted: dict[str, tuple[Plan, Preset]] = {}
        self._correlations: dict[str, Any] = {}

    def fitted(self, plan: Plan) -> Preset:
        key = store.fingerprint(plan.settings_of("fit"))
        if key not in self._fitted:
            preset = self.corpus.preset_for(plan)
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(self.seed)
                preset.fit(self.segments, np.random.default_rng(self.seed))
            self._fitted[key] = plan, preset
        made_for, preset = self._fitted[key]
        return _carry_over(preset, made_for, plan, "net", "predict")

    def design(self, plan: Plan) -> Any:
        key, preset = store.fingerprint(plan.settings_of("fit")), self.fitted(plan)
        try:
            if key not in self._correlations:
                self._correlations[key] = preset.correlation(self.segments)
            return preset.design(self._correlations[key], plan.dfmax)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"no shapes can be designed from this data: {error}") from error

    def untrained(self, plan: Plan) -> Model:
        preset, data = self.fitted(plan), self.corpus.data
        shapes = [Shape.box(plan.box)] * preset.layers if plan.box else []
        if plan.filter == "shaped":
            shapes = list(self.design(plan).shapes)
        return Model(
            preset, data.classes, data.output, shapes, [], self.corpus.device, precision=plan.recipe.precision
        )

    def key(self, plan: Plan, *more: Any) -> str:
        """A name for all that decides what `plan` learns here, so that stale work is never taken up."""
        preset = self.fitted(plan)
        settings = plan.settings_of("read", "fit", "net")
        what = plan.kind.name, settings, asdict(plan.recipe), plan.filter, plan.dfmax, self.seed
        # The state holds what the preset concluded from the files beside their arrays, such as the strand.
        learnt = preset.saved_state(), self.corpus.data.classes, self.corpus.data.output
        return store.fingerprint(__version__, what, learnt, self.digest(preset, self.segments), more)

    def digest(self, preset: Preset, segments: Sequence[Segment]) -> str:
        """Of the segments, their groups, and each window and target that a fitted `preset` makes of them."""
        digest = hashlib.sha256(group_numbers(segments).tobytes())
        for segment in segments:
            digest.update(segment.digest + repr(segment.labels).encode())
            for position in preset.windows(segment, False):
                digest.update(preset.example(segment, position, None).tobytes())
        if self.corpus.data.output == "multilabel":  # where labels depend on the window, too
            digest.update(self.corpus.targets(preset, Windows(preset, segments, training=False)).tobytes())
        return digest.hexdigest()


def train_members(
    model: Model,
    source: TrainingSet,
    plan: Plan,
    checkpoint: Path,
    title: str,
    watcher: Callable[[Model, int], dict[str, float]] | None = None,
) -> None:
    """Train `model`'s networks in turn, from the checkpoints `checkpoint`.N where there are any."""
    members, histories, diverged = model.preset.members, [], False
    for member in range(members):
        single = copy.copy(model)
        trainer = Trainer(
            single, source.segments, plan.recipe, source.seed, member, Path(f"{checkpoint}.{member}")
        )
        name = title if members == 1 else f"{title}, member {member + 1}/{members}"
        end = trainer.run(name, watcher and (lambda epoch, single=single: watcher(single, epoch)))
        if member < members - 1:
            trainer.save()
        model.nets += single.nets
        histories.append(end.history)
        losses = [row["loss"] for row in end.history]
        diverged |= from_first(partial(has_diverged, single, source.segments, losses))
    model.training = {"filter": plan.name, "recipe": asdict(plan.recipe), "seed": source.seed}
    model.training |= {"history": histories, "diverged": bool(diverged)}


def drop_checkpoints(checkpoint: Path) -> None:
    if world()[0] == 0:
        for path in checkpoint.parent.iterdir() if checkpoint.parent.is_dir() else ():
            if path.stem == checkpoint.name and path.suffix[1:].isdigit():
                path.unlink()
