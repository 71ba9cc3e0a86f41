"""`evaluate`: cross-validation of several methods on the same folds and seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fsconv.data.dataset import Segment
from fsconv.data.errors import InputError
from fsconv.data.files import Paths, as_paths
from fsconv.data.progress import quietly, say
from fsconv.data.receipts import EVALUATE_RECEIPT
from fsconv.fields.interfaces import Reader
from fsconv.training import store
from fsconv.training.batches import Windows
from fsconv.training.config import Config, Grid, make_candidates
from fsconv.training.metrics import Scored, describe_figures, held_out_figures, progress_figures
from fsconv.training.model import Model
from fsconv.training.options import Evaluation, take
from fsconv.training.outputs import Outputs, nearest_folder
from fsconv.training.processes import Stored, join, load_or_make, world
from fsconv.training.reading import classes_in_one_group, read
from fsconv.training.recognition import earlier_report, is_of_report
from fsconv.training.report import FILES, FoldResult, Report, ValueReport
from fsconv.training.splits import assign, divide, group_numbers, hold_out, in_test_groups
from fsconv.training.training_set import TrainingSet, drop_checkpoints

TUNING_SHARE = 0.2  # of the training folds, on which --tune judges its candidates


def evaluate(
    data: Paths,
    preset: str,
    out: str | Path,
    filters: str | Sequence[str] | None = None,
    sweep: Grid | None = None,
    tune: Grid | None = None,
    **options: Any,
) -> Report:
    """Cross-validate each filter, write tables and plots into `out`, and return the figures.

    `sweep` maps settings to values, and every combination is reported. `tune` does the same, but one
    combination is chosen for each fold, inside its training part. `options` are those of `fsconv evaluate`.
    Finished folds stay in `out` and are never trained twice.
    """
    if options.get("test_groups") and options.keys() & {"folds", "only_folds"}:
        raise InputError("--test-groups is the one fold to test on; leave out --folds and --only-folds")
    run, out = take(Evaluation, options), Path(out)
    candidates = make_candidates(preset, filters, options, sweep or {}, tune or {})
    configs = [config for each in candidates.values() for config in each]
    if max(run.only_folds, default=1) > run.folds:
        raise InputError(f"--only-folds goes past the {run.folds} folds")
    only_folds = [1] if run.test_groups else sorted(set(run.only_folds))
    if len(only_folds) == run.folds:
        only_folds = []
    cache = nearest_folder(out)
    nearest_folder(out / "folds")
    _outputs(out, only_folds, data).check()
    device = join(run.device)
    with quietly(run.quiet):
        readers: dict[str, Reader] = {}
        for config in configs:
            if _reading(config) not in readers:
                readers[_reading(config)] = read(data, config.preset, run, cache)
        fold_of = _assign_folds(list(readers.values()), run)
        results: dict[str, list[FoldResult]] = {name: [] for name in candidates}
        for seed in range(run.seed, run.seed + run.seeds):
            for number in only_folds or range(1, run.folds + 1):
                fold = Fold(readers, fold_of, number, seed, run, device, out / "folds")
                for name in candidates:
                    results[name].append(fold.result(candidates[name]))
        outputs = _outputs(out, only_folds, data)  # another run may have written a report meanwhile
        reader = readers[_reading(configs[0])]
        report_class = ValueReport if reader.data.output == "value" else Report
        report = report_class(reader, configs[0].preset.unit, results, only_folds, outputs.folder)
        if world()[0] == 0:
            with outputs.writing() as folder:
                report.write(folder)
    return report


def _outputs(out: Path, only_folds: list[int], data: Paths) -> Outputs:
    """A report on some folds gets a folder of its own, unless `out` holds none or one on the same folds."""
    if only_folds and (earlier := earlier_report(out)):
        reported = sorted({row["fold"] for row in earlier["tables"]["folds"]})
        if earlier.get("only_folds", reported) != only_folds:  # version 0.2 did not write that entry
            out = out / "-".join(["only-folds", *map(str, only_folds)])
    return Outputs(out, FILES, is_of_report, out / EVALUATE_RECEIPT, as_paths(data))


def _reading(config: Config) -> str:
    """Equal for the configs that read the files alike, and so share a reader."""
    return store.fingerprint(config.preset.settings("read"))


def _assign_folds(readers: Sequence[Reader], run: Evaluation) -> np.ndarray:
    """Each segment's fold, counted from 1. `readers` have read the same files under different options."""
    data, *others = (reader.data for reader in readers)
    listing = [(segment.name, segment.labels, segment.group) for segment in data.segments]
    if any([(s.name, s.labels, s.group) for s in other.segments] != listing for other in others):
        raise InputError("the compared settings give different segments, so they cannot share folds")
    if run.test_groups:
        data.notes.append(f"Fold 1 is --test-groups {','.join(run.test_groups)}, and fold 2 the rest.")
        return np.where(in_test_groups(readers[0], run.test_groups), 1, 2)
    fold_of = assign(data.segments, [1] * run.folds, run.seed) + 1
    if len(np.unique(fold_of)) < run.folds:
        cause = (
            f"{len({segment.group for segment in data.segments})} groups are too few for {run.folds} folds"
        )
        if data.merges:
            cause += f" (groups were joined for {', '.join(data.merges)})"
        raise InputError(f"{cause}; see --folds and --group")
    if len(classes_in_one_group(data)) == len(data.classes):
        raise InputError("every class lies in a single group, so none could be both learnt and tested")
    return fold_of


@dataclass
class Fold:
    """One held-out fold under one seed."""

    readers: Mapping[str, Reader]  # by `_reading`
    fold_of: np.ndarray
    number: int
    seed: int
    run: Evaluation
    device: torch.device
    folder: Path  # keeps the finished results, and the checkpoints
    _splits: dict[tuple[str, bool], tuple[TrainingSet, list[Segment]]] = field(default_factory=dict)

    def result(self, candidates: Sequence[Config]) -> FoldResult:
        """Choose among the candidates without looking at this fold, and test the chosen one on it."""
        title = "test groups" if self.run.test_groups else f"fold {self.number}/{self.run.folds}"
        if self.run.seeds > 1:
            title += f", seed {self.seed}"
        config = candidates[0]
        if len(candidates) > 1:
            config = max(candidates, key=lambda each: self._merit(each, f"{title}, trying {each.name}"))
        source, test = self._split(config, tuning=False)
        result = self._test(config, source, test, f"{title}, {config.name}", tuning=False)
        found = held_out_figures(result.scored(), group_numbers(test))
        say(f"{title}, {config.name}: {describe_figures(found, config.preset.unit)}")
        result.owner = np.flatnonzero(self.fold_of == self.number)[result.owner]
        return result

    def _merit(self, config: Config, title: str) -> tuple[bool, float, float]:
        """On a part of the training folds: no divergence; then accuracy or correlation; then the error."""
        source, test = self._split(config, tuning=True)
        result = self._test(config, source, test, title, tuning=True)
        scored = result.scored()
        figure, *_ = progress_figures(scored, group_numbers(test)).values()
        error = float(np.abs(scored.scores - scored.truth).mean())
        return not result.record.get("diverged"), np.nan_to_num(figure), -error

    def _split(self, config: Config, tuning: bool) -> tuple[TrainingSet, list[Segment]]:
        key = _reading(config), tuning
        if key not in self._splits:
            reader = self.readers[_reading(config)]
            train, test = divide(reader.data.segments, self.fold_of == self.number)
            if tuning:
                train, test = hold_out(train, TUNING_SHARE, self.seed)
                if not test:
                    raise InputError("there are too few groups to set any aside for --tune")
            self._splits[key] = TrainingSet(reader, train, self.seed, self.device), test
        return self._splits[key]

    def _test(
        self, config: Config, source: TrainingSet, test: list[Segment], title: str, tuning: bool
    ) -> FoldResult:
        """Train and score, unless an earlier run has left the result in `folder`."""
        data, pipeline = source.reader.data, source.pipeline(config)
        windows, every = Windows(pipeline, test), 0 if tuning else self.run.score_every
        truth = windows.truth(data.classes)
        tested = source.digest(config, test), _whole_files(test) if data.output == "multilabel" else []
        key = source.key(config, tested, config.preset.settings("predict"), every)
        checkpoint = self.folder / f"checkpoint-{key}"

        def watch(member: Model, epoch: int) -> dict[str, float]:
            """A point of the held-out curve. Training does not read it."""
            if not every or epoch % every:
                return {}
            scored = Scored(member.score_windows(windows)[0], truth, windows.owner, data.output)
            return progress_figures(scored, group_numbers(test))

        def train_and_score() -> Stored:
            if config.is_baseline:  # it scores whole segments, and each window gets its segment's scores
                by_segment = pipeline.baseline(config.filter, source.segments, test, data.classes)
                record, scores = {}, by_segment.astype(np.float32)[None, windows.owner]
            else:
                model = source.train(config, checkpoint, title, watch)
                record, scores = _describe(model), _scores_or_guesses(model, windows)
                if not tuning and not record["diverged"]:
                    record["assessed"] = source.reader.assess(model.scanner(), model.stream, test)
            return record, {"scores": scores, "truth": truth, "owner": windows.owner}

        record, stored = load_or_make(self.folder / f"{key}.safetensors", "fold", train_and_score)
        drop_checkpoints(checkpoint)
        arrays = {name: np.asarray(array) for name, array in stored.items()}
        return FoldResult(self.number, self.seed, config.name, data.output, record, **arrays)


def _scores_or_guesses(model: Model, windows: Windows) -> np.ndarray:
    """(members, windows, classes). A diverged model gives every class the same score, or the median."""
    scores = model.score_windows(windows)
    guess = model.scale.centre if model.scale else 1 / len(model.classes)
    return np.full_like(scores, guess) if model.training["diverged"] else np.nan_to_num(scores, nan=guess)


def _describe(model: Model) -> dict[str, Any]:
    parameters = sum(parameter.numel() for parameter in model.nets[0].parameters())
    return model.training | {"shapes": [shape.to_dict() for shape in model.shapes], "parameters": parameters}


def _whole_files(test: Sequence[Segment]) -> list[tuple[list[str], str]]:
    """A detector is also judged on whole files, which may change where no segment lies."""
    names: dict[Path, list[str]] = {}
    for segment in test:
        if segment.path is not None:
            names.setdefault(segment.path, []).append(segment.name.removeprefix(str(segment.path)))
    return [(marks, store.file_digest(path)) for path, marks in names.items()]
