import signal

import pytest
import torch
from toy_preset import after, labels, shown  # noqa: F401

from fsconv import Shape
from fsconv.data.errors import InputError
from fsconv.training import load_model, loop, train
from fsconv.training.config import make_config

pytestmark = pytest.mark.usefixtures("labels")


def fit(folder, name="model"):
    return train(folder / "labels.csv", "toy", folder / name, "refined", epochs=12, quiet=True)


def test_refined_shapes_come_from_the_training_part_and_are_stored(tmp_path):
    model = fit(tmp_path)
    (training_part,) = shown("fit")
    assert set().union(*shown("trained")) == training_part and len(training_part) < 30
    (shape,) = model.shapes
    assert len(shape) == 5 and set(shape) != set(Shape.box(5))
    loaded = load_model(tmp_path / "model")
    assert loaded.shapes == [loaded.nets[0][0].shape] == [shape]


def test_a_resumed_run_does_not_refine_again(tmp_path, monkeypatch):
    whole = fit(tmp_path, "whole")
    after(len(shown("trained")) - 100, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path)
    monkeypatch.delattr(loop, "refine_shapes")
    resumed = fit(tmp_path)
    assert resumed.shapes == whole.shapes
    assert torch.equal(resumed.nets[0][0].weight, whole.nets[0][0].weight)
    assert not list(tmp_path.glob("*checkpoint*"))


def test_refining_starts_from_the_presets_box():
    boxes = [make_config(preset, "refined", {}).box for preset in ("birdsong", "wingbeat", "gene")]
    assert boxes == [(3, 3), (3, 3), (9,)]
    with pytest.raises(InputError, match="expected shaped, default, or a box"):
        make_config("image", "refined", {})
