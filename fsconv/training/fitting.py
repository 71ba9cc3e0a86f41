"""`train`: from labelled files to a model file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fsconv.data.dataset import Segment
from fsconv.data.errors import InputError
from fsconv.data.files import Paths, as_paths
from fsconv.data.omissions import write_omissions
from fsconv.data.progress import quietly
from fsconv.fields.interfaces import Reader
from fsconv.training import continuing
from fsconv.training.batches import Windows
from fsconv.training.config import make_config
from fsconv.training.metrics import Scored, held_out_figures
from fsconv.training.model import Model, load_model
from fsconv.training.options import Training, take
from fsconv.training.outputs import followed, nearest_folder, one_file
from fsconv.training.processes import join, world
from fsconv.training.reading import read
from fsconv.training.recognition import is_model
from fsconv.training.splits import divide, group_numbers, hold_out, in_test_groups
from fsconv.training.store import file_digest
from fsconv.training.summary import summarise
from fsconv.training.training_set import TrainingSet, drop_checkpoints


def train(data: Paths, preset: str, out: str | Path, filters: str | None = None, **options: Any) -> Model:
    """Train on `data`, write the model to `out` and return it. `options` are those of `fsconv train`.

    `model.training["held_out"]` has its accuracy on groups that it never saw, and `model.training["data"]`
    what it learnt from. An interrupted call, made again, goes on where it stopped.
    """
    if options.get("test_groups") and "holdout" in options:
        raise InputError("--test-groups and --holdout both say what is held out; give one of them")
    run, out = take(Training, options), followed(out)
    init = continuing.take_init(preset, options)
    earlier = load_model(init, run.device) if init else None
    if earlier:
        config = continuing.config_after(earlier, preset, filters, options)
    else:
        config = make_config(preset, filters, options)
    if config.is_baseline:
        raise InputError(f"--filters {config.filter} is a baseline for evaluate, and makes no model")
    outputs = one_file(out, is_model, as_paths(data) + as_paths(init or []))
    outputs.check()
    device = join(run.device)
    with quietly(run.quiet):
        reader = read(data, config.preset, run, nearest_folder(out.parent), earlier=earlier)
        if earlier:
            continuing.adopt_classes(earlier, reader.data, run.classes)
        segments, held = _split(reader, run, earlier)
        if run.holdout and not held:
            reader.data.notes.append("There are too few groups to hold any out, so no accuracy is measured.")
        source = TrainingSet(reader, segments, run.seed, device, earlier)
        start = [file_digest(Path(init))] if init else []
        checkpoint = out.with_name(f"{out.name}.checkpoint-{source.key(config, *start)}")
        model = source.train(config, checkpoint, "training")
        if model.training["diverged"]:
            drop_checkpoints(checkpoint)
            raise InputError(f"training diverged at --lr {config.recipe.lr:g}; try a lower one")
        model.pipeline = replace(model.pipeline, fit=reader.calibrate(model.scanner(), model.stream, held))
        model.training["data"] = summarise(reader.data, model.preset.unit, held)
        model.training["groups"] = continuing.record_groups(earlier, segments, held)
        model.training["selection"] = list(run.classes)
        model.training["notes"] = reader.data.notes
        model.training["held_out"] = _measure(model, held) if held else None
        if world()[0] == 0:
            model_name, omissions_name = outputs.names
            with outputs.writing() as folder:
                model.save(folder / model_name)
                write_omissions(folder / omissions_name, reader.data.omissions)
        drop_checkpoints(checkpoint)
    return model


def _split(reader: Reader, run: Training, earlier: Model | None) -> tuple[list[Segment], list[Segment]]:
    """(the segments to train on, those held out)."""
    if run.test_groups:
        segments, held = divide(reader.data.segments, in_test_groups(reader, run.test_groups))
        if earlier:
            continuing.refuse_learnt(earlier, held)
        return segments, held
    if earlier:
        return continuing.split_after(earlier, reader.data, run.holdout, run.seed)
    return hold_out(reader.data.segments, run.holdout, run.seed)


def _measure(model: Model, held: list[Segment]) -> dict[str, Any]:
    windows = Windows(model.pipeline, held)
    scores = model.score_windows(windows).mean(0)
    scored = Scored(scores, windows.truth(model.classes), windows.owner, model.output)
    return held_out_figures(scored, group_numbers(held))
