import csv
import json
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics
from toy_preset import Toy, ToyPipeline, ToyReader, after, labels, shown  # noqa: F401

from fsconv.data.errors import InputError
from fsconv.training import evaluate, plots
from fsconv.training.config import make_candidates
from fsconv.training.model import Model

pytestmark = pytest.mark.usefixtures("labels")


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(draw=False, **options):
        with monkeypatch.context() as patch:
            for name in () if draw else ("draw_epochs", "draw_confusion"):  # they take most of the time
                patch.setattr(plots, name, lambda *_: None)
            return evaluate(tmp_path / "labels.csv", "toy", tmp_path / "out", quiet=True, **options)

    return run


def table(tmp_path, name):
    with open(tmp_path / "out" / f"{name}.csv") as file:
        return list(csv.DictReader(file))


def test_the_files_agree_with_scikit_learn(run, tmp_path):
    report = run(draw=True, noise=2, filters="shaped,5+l1,oracle")
    classes, accuracy = ["fast", "middle", "slow"], {}
    for summary in table(tmp_path, "summary"):
        name = summary["filter"]
        rows = [row for row in table(tmp_path, "scores") if row["filter"] == name]
        assert sorted(int(row["name"]) for row in rows) == list(range(30))
        truth, called = [row["label"] for row in rows], [row["called"] for row in rows]
        scores = np.array([[float(row[f"score_{c}"]) for c in classes] for row in rows])
        one_hot = np.array(truth)[:, None] == classes
        accuracy[name] = metrics.accuracy_score(truth, called)
        expected = {
            "accuracy": accuracy[name],
            "auroc": metrics.roc_auc_score(one_hot, scores),
            "average_precision": metrics.average_precision_score(one_hot, scores),
            "majority": 1 / 3,
            "window_count": 90,
        }
        assert {key: float(summary[key]) for key in expected} == pytest.approx(expected, abs=1e-5)
        confusion = np.zeros((3, 3))
        for row in (row for row in table(tmp_path, "confusion") if row["filter"] == name):
            confusion[classes.index(row["label"]), classes.index(row["called"])] = row["count"]
        np.testing.assert_array_equal(confusion, metrics.confusion_matrix(truth, called))
        right = [float(row["right"]) for row in table(tmp_path, "classes") if row["filter"] == name]
        assert right == list(confusion.diagonal())
    assert accuracy["shaped"] < accuracy["oracle"] == 1
    for row in report.tables["differences"]:
        if row["measure"] == "accuracy":
            assert row["difference"] == pytest.approx(accuracy["shaped"] - accuracy[row["minus"]])
    curve = [row for row in report.tables["epochs"] if row["filter"] == "shaped"]
    assert [row["epoch"] for row in curve] == [1, 2, 3]
    assert curve[-1]["accuracy"] == pytest.approx(accuracy["shaped"])
    assert json.loads((tmp_path / "out/report.json").read_text(), parse_constant=pytest.fail)["version"] == 1
    assert all((tmp_path / "out" / name).stat().st_size for name in ("epochs.png", "confusion.png"))
    assert "shaped - oracle" in str(report)


@pytest.mark.parametrize(("group", "groups"), [(None, 10), ("site", 5)])
def test_folds_keep_groups_whole_and_learn_from_the_rest_alone(run, tmp_path, group, groups):
    run(group=group, epochs=1)
    folds, tested = defaultdict(set), defaultdict(set)
    for row in table(tmp_path, "scores"):
        folds[row["group"]].add(row["fold"])
        tested[row["fold"]].add(row["name"])
    assert len(folds) == groups and all(len(each) == 1 for each in folds.values())
    rest = [set(map(str, range(30))) - tested[fold] for fold in sorted(tested)]
    assert shown("fit") == shown("correlation") == rest  # once a fold, for both filters


def test_equal_filters_differ_by_nothing(run):
    report = run(filters="5,5+l2=0", dropout=0.5, noise=2, folds=2, seeds=2)
    assert {(row["difference"], row["low"], row["high"]) for row in report.tables["differences"]} == {
        (0, 0, 0)
    }
    assert len({row["window_accuracy"] for row in report.tables["folds"]}) > 2  # the seeds do differ


def test_scoring_by_epoch_changes_no_weight(run):
    scores = [
        run(filters="5", dropout=0.5, folds=2, score_every=n).methods[0].results[0].scores for n in (0, 1)
    ]
    np.testing.assert_array_equal(*scores)


def test_finished_folds_are_not_trained_again(run, tmp_path):
    after(216 + 100, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(filters="5")
    for options, folds in [
        ({"filters": "5"}, 4),
        ({"filters": "3,5"}, 5),
        ({"filters": "5,3", "dfmax": 3}, 0),
    ]:
        Toy.seen.clear()
        run(**options)
        assert len(shown("trained")) == 216 * folds
    (tmp_path / "labels.csv").write_text((tmp_path / "labels.csv").read_text().replace("\n0,", "\n99,"))
    run(filters="5", only_folds=1)
    assert len(shown("trained")) == 216  # changed data is never served from the store


def test_sweeps_multiply_only_the_filters_that_they_change():
    candidates = make_candidates(
        "toy", "shaped,5+l1,3+lr=0.5", {}, {"dfmax": [3, 5], "l1": [1e-3, 1e-6]}, {"lr": [1, 2]}
    )
    assert list(candidates) == [
        "shaped+dfmax=3",
        "shaped+dfmax=5",
        "5+l1+l1=0.001",
        "5+l1+l1=1e-06",
        "3+lr=0.5",
    ]
    assert [[config.recipe.lr for config in configs] for configs in candidates.values()] == [[1, 2]] * 4 + [
        [0.5]
    ]
    assert [configs[0].recipe.l1 for configs in candidates.values()] == [0, 0, 1e-3, 1e-6, 0]


def test_half_the_data_is_half_the_training_windows_and_all_the_test_windows(run):
    report = run(filters="5", sweep={"fraction": [1, 0.5]}, only_folds=1, epochs=1)
    assert len(shown("trained")) == 72 + 36
    assert [row["window_count"] for row in report.tables["summary"]] == [18, 18]


def test_tuning_never_sees_the_test_fold(run, tmp_path, monkeypatch):
    scored = []
    score_windows = Model.score_windows

    def recording(model, windows):
        scored.extend(segment.name for segment, _ in windows)
        return score_windows(model, windows)

    monkeypatch.setattr(Model, "score_windows", recording)
    report = run(filters="5", tune={"lr": [1e-9, 0.05]}, only_folds=2, epochs=10, score_every=0)
    assert report.tables["folds"][0]["chosen"] == "5+lr=0.05"
    tested = {row["name"] for row in table(tmp_path, "scores")}
    assert set(scored[-18:]) == tested and not tested & set(scored[:-18])
    assert not tested & set().union(*shown("trained"), *shown("fit"))


def test_an_ensemble_is_reported_three_ways(run):
    report = run(filters="5", ensemble=3, noise=2, folds=2)
    members = np.concatenate([o.scores for o in report.methods[0].results], 1)
    truth = np.concatenate([o.truth for o in report.methods[0].results]).argmax(1)
    found = {row["filter"]: row["window_accuracy"] for row in report.tables["summary"]}
    assert list(found) == ["5", "5 (vote)", "5 (one member)"]
    assert found["5"] == pytest.approx((members.mean(0).argmax(1) == truth).mean())
    assert found["5 (one member)"] == pytest.approx((members.argmax(2) == truth).mean())


def test_divergence_in_a_sweep_is_a_finding(run):
    report = run(filters="5", optimizer="sgd", sweep={"lr": [1e30, 0.1]}, folds=2)
    assert "5+lr=1e+30 diverged on 2 folds" in str(report)
    assert report.tables["summary"][0]["auroc"] == 0.5
    finite = run(filters="5", lr=1e8, epochs=1, batch=100, folds=2)  # one step, so that no loss shows it
    assert "diverged on 2 folds" in str(finite) and finite.tables["summary"][0]["auroc"] == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 11}, "10 groups are too few for 11 folds"),
        ({"group": "site", "folds": 6}, "5 groups are too few for 6 folds .*joined for --group site"),
        ({"only_folds": "6"}, "past the 5 folds"),
        ({"sweep": {"lr": [0.1, "fast"]}}, "--lr fast"),
    ],
)
def test_impossible_runs_are_refused_at_once(run, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        run(**options)
    assert not shown("trained") and not (tmp_path / "out").exists()


def test_classes_that_each_lie_in_one_group_are_refused(run, tmp_path):
    (tmp_path / "labels.csv").write_text("seed,label,group\n1,slow,a\n2,slow,a\n3,fast,b\n4,fast,b")
    with pytest.raises(InputError, match="every class lies in a single group"):
        run(folds=2)


def test_a_report_on_some_folds_replaces_no_other(run, tmp_path):
    options = {"filters": "5", "folds": 3, "epochs": 1}
    out = tmp_path / "out"
    assert run(only_folds=1, **options).folder == run(only_folds=1, **options).folder == out
    assert run(only_folds=2, **options).folder == out / "only-folds-2"
    assert run(**options).folder == out
    whole = (out / "summary.csv").read_text()
    part = run(only_folds="3,1", **options)
    assert (out / "summary.csv").read_text() == whole
    assert part.folder == out / "only-folds-1-3" and "only some folds: 1, 3" in str(part)


@pytest.mark.parametrize("change", ["state", "windows"])
def test_folds_are_trained_again_when_the_same_arrays_are_used_otherwise(run, monkeypatch, change):
    run(filters="5", only_folds=1, epochs=1)
    fit = ToyReader.fit
    if change == "state":  # as when a file's strands change
        monkeypatch.setattr(ToyReader, "fit", lambda *arguments: replace(fit(*arguments), flip=True))
    else:
        monkeypatch.setattr(ToyPipeline, "positions", lambda *_, **__: (0, 8, 16))
    Toy.seen.clear()
    run(filters="5", only_folds=1, epochs=1)
    assert len(shown("trained")) == 72


def test_a_detector_is_judged_again_when_a_file_changes_outside_its_segments(run, tmp_path, monkeypatch):
    recording, read = tmp_path / "recording", ToyReader.read

    def read_from_recording(reader, preset, paths):
        read(reader, preset, paths)
        for segment in reader.data.segments:
            segment.path = recording

    monkeypatch.setattr(ToyReader, "read", read_from_recording)
    for content, windows in [("calls", 72), ("calls", 0), ("calls, and an hour more", 72)]:
        recording.write_text(content)
        Toy.seen.clear()
        run(filters="5", output="multilabel", only_folds=1, epochs=1)
        assert len(shown("trained")) == windows


def test_any_class_name_can_be_drawn(tmp_path):
    plots.draw_confusion(tmp_path / "a.png", {"5": np.eye(2)}, ["m\udce9sange", r"$\nosuch$"])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
