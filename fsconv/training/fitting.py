"""`train`: from labelled files to a model file."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

from fsconv.data.dataset import Segment
from fsconv.data.errors import InputError
from fsconv.data.progress import quietly, say
from fsconv.training import store
from fsconv.training.batches import Windows
from fsconv.training.corpus import Corpus, Paths, TrainingSet, drop_checkpoints, train_members, writable
from fsconv.training.metrics import Scored, accuracy_interval
from fsconv.training.model import Model, combine
from fsconv.training.options import Training, take
from fsconv.training.plan import make_plan
from fsconv.training.processes import choose_device, join, world
from fsconv.training.splits import group_numbers, hold_out


def train(data: Paths, preset: str, out: str | Path, filters: str | None = None, **options: Any) -> Model:
    """Train on `data`, write the model to `out` and return it. `options` are those of `fsconv train`.

    `model.training["held_out"]` has its accuracy on groups that it never saw. An interrupted call, made
    again, goes on where it stopped.
    """
    run, out = take(Training, options), Path(out)
    plan = make_plan(preset, filters, options)
    if plan.filter in plan.kind.rivals:
        raise InputError(f"--filters {plan.filter} is a baseline for evaluate, and makes no model")
    folder = writable(out, folder=False)
    _protect(out)
    join(choose_device(run.device))
    with quietly(run.quiet):
        corpus = Corpus(data, plan, run, folder)
        segments, held = hold_out(corpus.segments, run.holdout, run.seed)
        if run.holdout and not held:
            say("note: there are too few groups to hold any out, so no accuracy is measured")
        source = TrainingSet(corpus, segments, run.seed)
        model = source.untrained(plan)
        checkpoint = out.with_name(f"{out.name}.checkpoint-{source.key(plan)}")
        train_members(model, source, plan, checkpoint, "training")
        if model.training["diverged"]:
            drop_checkpoints(checkpoint)
            raise InputError(f"training diverged at --lr {plan.recipe.lr:g}; try a lower one")
        model.training["notes"] = corpus.data.notes
        model.training["omissions"] = [asdict(omission) for omission in corpus.data.omissions]
        model.training["held_out"] = _measure(model, corpus, held) if held else None
        if world()[0] == 0:
            model.save(out)
        drop_checkpoints(checkpoint)
    return model


def _protect(out: Path) -> None:
    """A slip of the tab key must not replace a label table with a model."""
    if out.exists() and out.stat().st_size:
        try:
            store.load(out, "model", tensors=False)
        except InputError:
            raise InputError("this exists and is not a model file, so it will not be replaced", out) from None


def _measure(model: Model, corpus: Corpus, held: list[Segment]) -> dict[str, Any]:
    windows, groups = Windows(model.preset, held, training=False), group_numbers(held)
    scores = combine(model.score_windows(windows), "average", model.output)
    by_window = Scored(scores, corpus.targets(model.preset, windows), windows.owner, model.output)
    by_segment = by_window.by_segment(model.preset)
    return {
        "segments": len(held),
        "windows": len(windows),
        "groups": int(groups.max()) + 1,
        "accuracy": by_segment.accuracy(),
        "interval": accuracy_interval(by_segment.right, groups[by_segment.owner]),
        "window_accuracy": by_window.accuracy(),
        "majority": by_segment.majority(),
    }
