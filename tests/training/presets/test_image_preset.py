import csv
import shutil

import numpy as np
import pytest
from PIL import Image

from fsconv import Shape
from fsconv.data.errors import InputError
from fsconv.training import design, evaluate, load_model, predict, train

TINY = {"resize": 16, "kernels": 8, "sets": 3, "kernel_size": 5, "pool_size": 4, "hidden": 16}
TINY |= {
    "patches": 1000,
    "pretrain_epochs": 2,
    "epochs": 10,
    "batch": 8,
    "lr": 0.01,
    "quiet": True,
}


@pytest.fixture(scope="module")
def textures(tmp_path_factory):
    """Synthetic photographs of any size, rough or smooth."""
    folder, rng = tmp_path_factory.mktemp("textures"), np.random.default_rng(0)
    for label, grain in (("rough", 80), ("smooth", 10)):
        (folder / label).mkdir()
        for number in range(24):
            size = rng.integers(16, 24, 2)
            pixels = rng.uniform(90, 160) + rng.uniform(-grain, grain, (*size, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / label / f"{number}.png")
    return folder


@pytest.mark.parametrize("combine", ["average", "vote"])
def test_an_ensemble_trains_saves_and_predicts(textures, tmp_path, combine):
    trained = train(textures, "image", tmp_path / "model", ensemble=3, **TINY)
    kernels = [net.conv.weight for net in load_model(tmp_path / "model").nets]
    assert all(saved.equal(net.conv.weight) for saved, net in zip(kernels, trained.nets, strict=True))
    assert not kernels[0].equal(kernels[1])
    predict(tmp_path / "model", [textures], tmp_path / "scores.csv", combine=combine, quiet=True)
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert [row["label"] for row in rows] == ["rough"] * 24 + ["smooth"] * 24


def test_only_frozen_kernels_stay_as_pre_trained(textures, tmp_path):
    def kernels(**options):
        return train(textures, "image", tmp_path / "model", **TINY | options).nets[0].conv.weight

    frozen = kernels(epochs=1, patience=0)
    assert frozen.equal(kernels(epochs=2, patience=0))
    for change in ({"freeze": False}, {"finetune": 1}):
        assert 0 < (kernels(epochs=1, patience=0, **change) - frozen).norm() < 0.1 * frozen.norm()
    assert (kernels(epochs=1, init="random") - frozen).norm() > 0.5 * frozen.norm()


def test_evaluate_reports_average_vote_and_other_kernels(textures, tmp_path):
    filters = ["default+ensemble=2", "3x5+init=random+freeze=false", "shaped+radius=2+blocks=1+epochs=40"]
    summary = evaluate(textures, "image", tmp_path, filters, folds=2, **TINY).tables["summary"]
    assert [row["filter"].removeprefix(filters[0]) for row in summary[:3]] == ["", " (vote)", " (one member)"]
    assert [row["accuracy"] > 0.9 for row in summary] == [True] * 5


def test_shapes_can_draw_the_kernels(textures, tmp_path):
    settings = {name: TINY[name] for name in ("resize", "kernels", "sets", "kernel_size", "patches", "quiet")}
    result = design(textures, "image", tmp_path, radius=8, blocks=2, draw_kernels=True, **settings)
    assert [shape.ndim for shape in result.shapes] == [2, 2]
    with Image.open(tmp_path / "kernels.png") as picture:
        assert picture.width == picture.height == 27 * (5 * 6 - 1)


def test_damaged_images_are_named(textures, tmp_path):
    folder = shutil.copytree(textures, tmp_path / "data")
    (folder / "smooth" / "cut.png").write_bytes((folder / "smooth" / "0.png").read_bytes()[:200])
    train(folder, "image", tmp_path / "model", **TINY | {"epochs": 1})
    assert "cut.png,the image is truncated" in (tmp_path / "model.skipped.csv").read_text().replace('"', "")
    (folder / "third").mkdir()
    (folder / "third" / "empty.jpg").touch()
    with pytest.raises(InputError, match=r"class 'third'.*empty\.jpg"):
        train(folder, "image", tmp_path / "model", **TINY)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": 17}, "does not fit"),
        ({"ensemble": 4}, "as many --sets"),
        ({"kernel_size": 14}, "too small"),
        ({"second_conv": 4}, "second convolution"),
    ],
)
def test_impossible_settings_are_refused(textures, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train(textures, "image", tmp_path / "model", **TINY | options)


def test_photographs_give_square_shapes(data_dir, tmp_path):
    for label in ("cat", "dog"):
        (tmp_path / "data" / label).mkdir(parents=True)
        for path in sorted((data_dir / "cats-dogs" / label).iterdir())[:150]:
            shutil.copy(path, tmp_path / "data" / label)
    shapes = design(tmp_path / "data", "image", tmp_path / "out", quiet=True).shapes
    assert [set(shape) for shape in shapes] == [set(Shape.box((3, 3)))] * 8
