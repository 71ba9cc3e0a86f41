"""`evaluate`: cross-validation of several plans on the same folds and seeds."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fsconv.data.dataset import Segment
from fsconv.data.errors import InputError
from fsconv.data.progress import quietly, say
from fsconv.training import store
from fsconv.training.batches import Windows
from fsconv.training.corpus import Corpus, Paths, TrainingSet, as_paths, drop_checkpoints, train_members
from fsconv.training.model import Model
from fsconv.training.options import Evaluation, take
from fsconv.training.outputs import Outputs, nearest_folder
from fsconv.training.plan import Grid, Plan, make_arms
from fsconv.training.processes import choose_device, from_first, join, world
from fsconv.training.recognition import earlier_report, is_of_report
from fsconv.training.report import FILES, Arm, Outcome, Report
from fsconv.training.splits import assign, divide, hold_out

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
    run, out = take(Evaluation, options), Path(out)
    plans = make_arms(preset, filters, options, sweep or {}, tune or {})
    if max(run.only_folds, default=1) > run.folds:
        raise InputError(f"--only-folds goes past the {run.folds} folds")
    only_folds = sorted(set(run.only_folds))
    if len(only_folds) == run.folds:
        only_folds = []
    cache = nearest_folder(out)
    nearest_folder(out / "folds")
    _outputs(out, only_folds, data).check()
    join(choose_device(run.device))
    with quietly(run.quiet):
        corpora: dict[str, Corpus] = {}
        for plan in (plan for candidates in plans.values() for plan in candidates):
            if _reading(plan) not in corpora:
                corpora[_reading(plan)] = Corpus(data, plan, run, cache)
        parts = _folds(list(corpora.values()), run)
        arms = [Arm(name, corpora[_reading(each[0])].preset_for(each[0]), []) for name, each in plans.items()]
        for seed in range(run.seed, run.seed + run.seeds):
            for number in only_folds or range(1, run.folds + 1):
                fold = Fold(corpora, parts, number, seed, run, out / "folds")
                for arm in arms:
                    arm.outcomes.append(fold.outcome(plans[arm.name]))
        outputs = _outputs(out, only_folds, data)  # another run may have written a report meanwhile
        report = Report(next(iter(corpora.values())).data, arms, only_folds, outputs.folder)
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
    return Outputs(out, FILES, is_of_report, out / ".evaluate.receipt", as_paths(data))


def _reading(plan: Plan) -> str:
    return store.fingerprint(plan.settings_of("read"))


def _folds(corpora: Sequence[Corpus], run: Evaluation) -> np.ndarray:
    """Each segment's fold, counted from 1."""
    segments = corpora[0].segments
    listing = [(segment.name, segment.labels, segment.group) for segment in segments]
    if any([(s.name, s.labels, s.group) for s in other.segments] != listing for other in corpora[1:]):
        raise InputError("the compared settings give different segments, so they cannot share folds")
    parts = assign(segments, [1] * run.folds, run.seed) + 1
    if len(np.unique(parts)) < run.folds:
        cause = f"{len({segment.group for segment in segments})} groups are too few for {run.folds} folds"
        if reasons := corpora[0].merges:
            cause += f" (groups were joined for {', '.join(reasons)})"
        raise InputError(f"{cause}; see --folds and --group")
    if len({(label, s.group) for s in segments for label in s.labels}) == len(corpora[0].data.classes):
        raise InputError("every class lies in a single group, so none could be both learnt and tested")
    return parts


class Fold:
    """One held-out fold under one seed."""

    def __init__(
        self,
        corpora: dict[str, Corpus],
        parts: np.ndarray,
        number: int,
        seed: int,
        run: Evaluation,
        folder: Path,
    ):
        self.corpora, self.parts, self.number, self.seed = corpora, parts, number, seed
        self.run, self.folder = run, folder
        self._splits: dict[tuple[str, bool], tuple[TrainingSet, list[Segment]]] = {}

    def outcome(self, candidates: Sequence[Plan]) -> Outcome:
        title = f"fold {self.number}/{self.run.folds}" + (f", seed {self.seed}" if self.run.seeds > 1 else "")
        plan = candidates[0]
        if len(candidates) > 1:
            plan = max(candidates, key=lambda plan: self._merit(plan, f"{title}, trying {plan.name}"))
        outcome = self._result(plan, False, f"{title}, {plan.name}")
        outcome.owner = np.flatnonzero(self.parts == self.number)[outcome.owner]
        preset = self.corpora[_reading(plan)].preset_for(plan)
        right = outcome.scored().by_segment(preset).accuracy()
        say(f"{title}, {plan.name}: {right:.1%} of {preset.unit}s right")
        return outcome

    def _merit(self, plan: Plan, title: str) -> tuple[float, float]:
        """Window accuracy on a part of the training folds; then the score of the true classes."""
        scored = self._result(plan, True, title).scored()
        return scored.accuracy(), -float(np.abs(scored.scores - scored.truth).mean())

    def _split(self, plan: Plan, tuning: bool) -> tuple[TrainingSet, list[Segment]]:
        key = _reading(plan), tuning
        if key not in self._splits:
            corpus = self.corpora[key[0]]
            train, test = divide(corpus.segments, self.parts, self.number)
            if tuning:
                train, test = hold_out(train, TUNING_SHARE, self.seed)
                if not test:
                    raise InputError("there are too few groups to set any aside for --tune")
            self._splits[key] = TrainingSet(corpus, train, self.seed), test
        return self._splits[key]

    def _result(self, plan: Plan, tuning: bool, title: str) -> Outcome:
        source, test = self._split(plan, tuning)
        every = 0 if tuning else self.run.score_every
        preset = source.fitted(plan)
        tested = source.digest(preset, test), _whole_files(source.corpus, test)
        key = source.key(plan, tested, plan.settings_of("predict"), every)
        path, checkpoint = self.folder / f"{key}.safetensors", self.folder / f"checkpoint-{key}"
        found = from_first(lambda: store.load(path, "fold") if path.exists() else None)
        if found:
            record, arrays = found[0], {name: tensor.numpy() for name, tensor in found[1].items()}
        else:
            if plan.filter in plan.kind.rivals:
                record, arrays = _rival(plan, source, test)
            else:
                record, arrays = self._train(plan, source, test, every, not tuning, checkpoint, title)
            if world()[0] == 0:
                store.save(path, "fold", record, arrays)
            drop_checkpoints(checkpoint)
        # Tuning must come out the same in every process.
        arrays = from_first(lambda: arrays)
        return Outcome(self.number, self.seed, plan.name, source.corpus.data.output, record, **arrays)

    def _train(
        self,
        plan: Plan,
        source: TrainingSet,
        test: list[Segment],
        every: int,
        assess: bool,
        checkpoint: Path,
        title: str,
    ) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        model = source.untrained(plan)
        windows = Windows(model.preset, test, training=False)
        arrays = {"truth": source.corpus.targets(model.preset, windows), "owner": windows.owner}
        latest: dict[int, np.ndarray] = {}

        def watch(member: Model, epoch: int) -> dict[str, float]:
            # For the curve alone: nothing in training reads these figures.
            if not every or epoch % every:
                return {}
            latest.clear()
            latest[epoch] = member.score_windows(windows)
            scored = Outcome(0, 0, "", model.output, {}, latest[epoch], **arrays).scored()
            return {
                "window_accuracy": scored.accuracy(),
                "accuracy": scored.by_segment(model.preset).accuracy(),
            }

        train_members(model, source, plan, checkpoint, title, watch)
        last = len(model.training["history"][0])
        final = last in latest and len(model.nets) == 1 and not plan.recipe.patience
        scores = latest[last] if final else model.score_windows(windows)
        record = model.training | {"shapes": [shape.to_dict() for shape in model.shapes]}
        record["parameters"] = sum(p.numel() for p in model.nets[0].parameters())
        if assess and not record["diverged"]:
            record["assessed"] = model.preset.assess(model, source.corpus.data, test)
        guess = 1 / len(model.classes)
        scores = np.full_like(scores, guess) if record["diverged"] else np.nan_to_num(scores, nan=guess)
        return record, arrays | {"scores": scores}


def _whole_files(corpus: Corpus, test: Sequence[Segment]) -> list[tuple[list[str], str]]:
    """A detector is also judged on whole files, which may change where no segment lies."""
    if corpus.data.output != "multilabel":
        return []
    names: dict[Path, list[str]] = {}
    for segment in test:
        if segment.path is not None:
            names.setdefault(segment.path, []).append(segment.name.removeprefix(str(segment.path)))
    return [(marks, store.file_digest(path)) for path, marks in names.items()]


def _rival(
    plan: Plan, source: TrainingSet, test: list[Segment]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A method that scores whole segments: each window gets its segment's scores."""
    preset = source.fitted(plan)
    windows = Windows(preset, test, training=False)
    scores = preset.rival(plan.filter, source.segments, test, source.corpus.data).astype(np.float32)
    truth = source.corpus.targets(preset, windows)
    return {}, {"scores": scores[None, windows.owner], "truth": truth, "owner": windows.owner}
