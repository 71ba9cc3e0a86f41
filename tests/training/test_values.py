"""Learning a number."""

import numpy as np
import pytest
from toy_preset import labels  # noqa: F401

from fsconv.training import evaluate, plots, train

pytestmark = pytest.mark.usefixtures("labels")


def write_values(path, values):
    rows = (f"{seed},slow,g{seed % 5},{value}\n" for seed, value in enumerate(values))
    path.write_text("seed,label,group,value\n" + "".join(rows))
    return path


@pytest.mark.parametrize("usual", [0, 1e-3])
@pytest.mark.parametrize("seed", range(3))
def test_a_few_large_values_among_equal_or_small_ones_are_no_divergence(tmp_path, usual, seed):
    table = write_values(tmp_path / "values.csv", [50, *usual * np.random.default_rng(0).normal(size=199)])
    options = {"output": "value", "holdout": 0, "epochs": 1, "batch": 60, "lr": 1e-3, "seed": seed}
    assert not train(table, "toy", tmp_path / "model", "5", quiet=True, **options).training["diverged"]


def test_a_diverged_run_guesses_the_median(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "draw_epochs", lambda *_: None)
    table = write_values(tmp_path / "values.csv", range(1000, 1060))
    options = {"output": "value", "optimizer": "sgd", "test_groups": "g0", "epochs": 1, "quiet": True}
    report = evaluate(table, "toy", tmp_path / "out", "5", lr=1e30, **options)
    assert "diverged" in str(report)
    assert report.tables["summary"][0]["mean_absolute_error"] == pytest.approx(15, abs=0.5)


@pytest.mark.parametrize("sign", [1, -1])  # under one of them the sound candidate does worse than a constant
def test_tuning_never_prefers_a_diverged_candidate(tmp_path, monkeypatch, sign):
    monkeypatch.setattr(plots, "draw_epochs", lambda *_: None)
    table = write_values(tmp_path / "values.csv", sign * np.random.default_rng(0).normal(size=60))
    options = {"output": "value", "optimizer": "sgd", "test_groups": "g0,g1", "epochs": 1, "quiet": True}
    report = evaluate(table, "toy", tmp_path / "out", "5", tune={"lr": [1e30, 1e-9]}, **options)
    assert report.tables["folds"][0]["chosen"] == "5+lr=1e-09"
    (summary,) = report.tables["summary"]
    assert -1 <= summary["low"] <= summary["spearman"] <= summary["high"] <= 1
