import json
import signal

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from toy_preset import PERIODS, Toy, after, labels, shown, write_labels  # noqa: F401

from fsconv.data.errors import InputError
from fsconv.training import design, load_model, loop, train

pytestmark = pytest.mark.usefixtures("labels")


@pytest.fixture
def fit(tmp_path):
    def fit(name="model", **options):
        return train(tmp_path / "labels.csv", "toy", tmp_path / name, quiet=True, **options)

    return fit


def weights(model):
    return torch.cat([p.detach().flatten() for net in model.nets for p in net.parameters()])


@pytest.mark.parametrize(
    ("output", "classes"),
    [
        ("softmax", ("slow", "middle", "fast")),
        ("logit", ("slow", "fast")),
        ("multilabel", ("slow", "fast", "slow fast", "")),
    ],
)
def test_each_kind_of_output_learns(fit, tmp_path, output, classes):
    write_labels(tmp_path / "labels.csv", classes)
    held = fit(output=output, epochs=25, lr=0.05, filters="7").training["held_out"]
    assert held["groups"] == 2 and held["majority"] == pytest.approx(1 / len(classes))
    assert held["accuracy"] == 1


def test_nothing_is_learnt_from_the_held_out_groups(fit):
    held = fit().training["held_out"]
    (fitted,), (correlated,) = shown("fit"), shown("correlation")
    assert fitted == correlated == set().union(*shown("trained"))
    assert len(fitted) == 30 - held["segments"] == 24
    assert len({int(name) // 3 for name in fitted}) == 8  # whole groups


def test_the_file_alone_gives_the_same_scores(fit, tmp_path):
    model = fit(ensemble=2, dropout=0.5)
    loaded = load_model(tmp_path / "model")
    examples = list(np.random.default_rng(0).normal(5, 1, (4, 16)).astype(np.float32))
    np.testing.assert_array_equal(loaded.member_scores(examples), model.member_scores(examples))
    assert (loaded.shapes, loaded.classes) == (model.shapes, ["fast", "middle", "slow"])
    assert (loaded.preset, loaded.pipeline.fit) == (model.preset, model.pipeline.fit)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".model.receipt", "labels.csv", "model"]
    assert (tmp_path / "model").stat().st_mode == (tmp_path / "labels.csv").stat().st_mode


def test_seeds_repeat_and_leave_the_callers_generator_alone(fit):
    state = torch.get_rng_state()
    first = weights(fit(dropout=0.3))
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(99)
    assert torch.equal(first, weights(fit(dropout=0.3)))
    assert not torch.equal(first, weights(fit(dropout=0.3, seed=1)))


@pytest.mark.parametrize(
    ("examples", "options"),
    [
        (100, {}),
        (72, {"optimizer": "sgd"}),  # the last step of an epoch
        (216, {}),  # the very last step
        (300, {"ensemble": 2}),
        (200, {"frozen": True, "finetune": 2, "patience": 3}),
    ],
)
def test_an_interrupted_run_resumes_to_the_same_weights(fit, tmp_path, examples, options):
    whole = fit("whole", dropout=0.3, **options)
    total = len(shown("trained"))
    Toy.seen.clear()
    after(examples, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fit(dropout=0.3, **options)
    assert not (tmp_path / "model").exists()
    resumed = fit(dropout=0.3, **options)
    assert torch.equal(weights(resumed), weights(whole))
    assert len(shown("trained")) == total  # no step was done twice
    losses = [[row["loss"] for row in m.training["history"][-1]] for m in (resumed, whole)]
    assert losses[0] == losses[1]
    assert not list(tmp_path.glob("*checkpoint*"))


def test_a_crash_resumes_from_the_last_checkpoint_but_never_under_other_settings(fit, monkeypatch):
    whole, other = weights(fit()), weights(fit(lr=0.01))
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    after(100, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit()
    assert torch.equal(weights(fit(lr=0.01)), other)
    Toy.seen.clear()
    assert torch.equal(weights(fit()), whole)
    assert len(shown("trained")) == 216 - 96


def test_accumulated_batches_equal_whole_ones(fit):
    options = {"optimizer": "sgd", "batch": 50}
    torch.testing.assert_close(weights(fit(micro_batch=7, **options)), weights(fit(**options)))


def test_penalties_follow_their_formulas(fit):
    one_step = {"optimizer": "sgd", "epochs": 1, "batch": 72, "schedule": "constant"}
    start = fit(filters="5", lr=1e-12, **one_step).nets[0]
    plain = fit(filters="5", lr=0.1, l1=0.5, **one_step).nets[0]  # without +l1, the weight is not used
    lasso = fit(filters="5+l1", lr=0.1, l1=0.5, **one_step).nets[0]
    ridge = fit(filters="5", lr=0.1, l2=0.5, **one_step).nets[0]
    torch.testing.assert_close(lasso[0].weight, plain[0].weight - 0.05 * start[0].weight.sign())
    torch.testing.assert_close(lasso[-1].weight, plain[-1].weight)
    torch.testing.assert_close(ridge[-1].weight, plain[-1].weight - 0.05 * start[-1].weight)
    torch.testing.assert_close(ridge[-1].bias, plain[-1].bias)


def test_frozen_weights_move_only_in_fine_tuning(fit):
    short, long, tuned = (
        fit(frozen=True, l2=0.1, **more).nets[0] for more in ({"epochs": 1}, {}, {"finetune": 1})
    )
    assert torch.equal(short[0].weight, long[0].weight) and not torch.equal(short[-1].weight, long[-1].weight)
    assert not torch.equal(long[0].weight, tuned[0].weight)


def test_early_stopping_keeps_the_best_epoch(fit):
    options = {"noise": 30, "patience": 2, "schedule": "constant"}
    stopped = fit(epochs=50, **options)
    losses = [row["validation_loss"] for row in stopped.training["history"][0]]
    best = int(np.argmin(losses)) + 1
    assert len(losses) == best + 2 < 50
    assert len(set().union(*shown("trained"))) == 21  # neither the held-out nor the watched group
    assert torch.equal(weights(stopped), weights(fit(epochs=best, **options)))


def test_a_failed_run_loses_no_earlier_file(fit, tmp_path):
    fit()
    before = (tmp_path / "model").read_bytes()
    with pytest.raises(InputError, match="diverged"):
        fit(optimizer="sgd", lr=1e30)
    assert (tmp_path / "model").read_bytes() == before
    with pytest.raises(InputError, match="would be lost"):
        fit("labels.csv")
    with pytest.raises(InputError, match="must be a file"):
        fit(".")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".model.receipt", "labels.csv", "model"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "--epochs 0: expected a whole number, at least 1"),
        ({"epochs": 1.5}, "whole number"),
        ({"lr": "nan"}, "--lr nan"),
        ({"optimizer": "lion"}, "adam or sgd"),
        ({"epoch": 3}, "--epoch is no setting"),
        ({"filters": "3x3"}, "a box such as 3"),
        ({"filters": "5+l2"}, "l1 or NAME=VALUE"),
        ({"filters": "oracle"}, "makes no model"),
        ({"group": "country"}, "no such column; choose from"),
        ({"device": "abacus"}, "--device abacus"),
    ],
)
def test_bad_options_are_named_before_training(fit, options, message):
    with pytest.raises(InputError, match=message):
        fit(**options)
    assert not shown("trained")


def test_one_class_is_refused(fit, tmp_path):
    write_labels(tmp_path / "labels.csv", ["slow"])
    with pytest.raises(InputError, match=r"more classes.*slow"):
        fit()


@pytest.mark.parametrize("twin", ["Slow", "slow\u200b"])
def test_labels_that_only_look_alike_are_refused(fit, tmp_path, monkeypatch, twin):
    for name in (twin, "a", "A"):
        monkeypatch.setitem(PERIODS, name, 4)
    write_labels(tmp_path / "labels.csv", ["slow", "fast", twin])
    with pytest.raises(InputError, match="differ only in case or in hidden characters"):
        fit()
    write_labels(tmp_path / "labels.csv", ["a", "A"])
    assert fit(epochs=1).classes == ["A", "a"]


def test_foreign_damaged_and_later_model_files_are_named(fit, tmp_path):
    fit()
    good, bad = tmp_path / "model", tmp_path / "bad"
    with safe_open(good, "pt") as file:
        record = json.loads(file.metadata()["fsconv"])
    tensors = load_file(good)
    for write, message in [
        (lambda: torch.save({}, bad), "not an fsconv model"),
        (lambda: bad.write_bytes(good.read_bytes()[:-9]), "damaged"),
        (lambda: save_file(tensors, bad), "not an fsconv model"),
        (lambda: save_file({}, bad, {"fsconv": json.dumps(record)}), "damaged"),
        (lambda: save_file(tensors, bad, {"fsconv": json.dumps(record | {"version": 99})}), "upgrade"),
    ]:
        write()
        with pytest.raises(InputError, match=message):
            load_model(bad)


def test_design_writes_its_shapes(tmp_path):
    result = design(tmp_path / "labels.csv", "toy", tmp_path / "out", dfmax=3, quiet=True)
    assert type(result).load(tmp_path / "out" / "shapes.json").shapes == result.shapes
    assert len(result.shapes[0]) == 3
    assert (tmp_path / "out" / "shapes.png").read_bytes().startswith(b"\x89PNG")
