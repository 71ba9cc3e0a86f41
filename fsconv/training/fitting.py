"""`train`: from labelled files to a model file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from fsconv.data.dataset import Segment
from fsconv.data.errors import InputError
from fsconv.data.omissions import write_omissions
from fsconv.data.progress import quietly
from fsconv.training.batches import Windows
from fsconv.training.corpus import Corpus, Paths, TrainingSet, as_paths, drop_checkpoints, train_members
from fsconv.training.metrics import Scored, accuracy_interval
from fsconv.training.model import Model, combine
from fsconv.training.options import Training, take
from fsconv.training.outputs import Outputs, followed, nearest_folder
from fsconv.training.plan import make_plan
from fsconv.training.processes import choose_device, join, world
from fsconv.training.recognition import is_model, is_omissions
from fsconv.training.splits import group_numbers, hold_out
from fsconv.training.summary import summarise


def train(data: Paths, preset: str, out: str | Path, filters: str | None = None, **options: Any) -> Model:
    """Train on `data`, write the model to `out` and return it. `options` are those of `fsconv train`.

    `model.training["held_out"]` has its accuracy on groups that it never saw, and `model.training["data"]`
    what it learnt from. An interrupted call, made again, goes on where it stopped.
    """
    run, out = take(Training, options), followed(out)
    plan = make_plan(preset, filters, options)
    if plan.filter in plan.kind.rivals:
        raise InputError(f"--filters {plan.filter} is a baseline for evaluate, and makes no model")
    outputs = _outputs(out, as_paths(data))
    outputs.check()
    join(choose_device(run.device))
    with quietly(run.quiet):
        corpus = Corpus(data, plan, run, nearest_folder(out.parent))
        segments, held = hold_out(corpus.segments, run.holdout, run.seed)
        if run.holdout and not held:
            corpus.data.notes.append("There are too few groups to hold any out, so no accuracy is measured.")
        source = TrainingSet(corpus, segments, run.seed)
        model = source.untrained(plan)
        checkpoint = out.with_name(f"{out.name}.checkpoint-{source.key(plan)}")
        train_members(model, source, plan, checkpoint, "training")
        if model.training["diverged"]:
            drop_checkpoints(checkpoint)
            raise InputError(f"training diverged at --lr {plan.recipe.lr:g}; try a lower one")
        model.training["data"] = summarise(corpus.data, model.preset.unit, held)
        model.training["notes"] = corpus.data.notes
        model.training["held_out"] = _measure(model, corpus, held) if held else None
        if world()[0] == 0:
            model_name, omissions_name = outputs.names
            with outputs.writing() as folder:
                model.save(folder / model_name)
                write_omissions(folder / omissions_name, corpus.data.omissions)
        drop_checkpoints(checkpoint)
    return model


def _outputs(out: Path, inputs: list[Path]) -> Outputs:
    def recognise(path: Path) -> bool:
        return is_model(path) if path == out else is_omissions(path)

    return Outputs(out.parent, [out.name, f"{out.name}.skipped.csv"], recognise, None, inputs)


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
