"""In a folder of data, our own output is no data, and no other file is passed over in silence."""

import csv
from pathlib import Path

import numpy as np
import pytest
import soundfile
from matplotlib.figure import Figure
from PIL import Image

from fsconv import training

SETTINGS = {
    "birdsong": {"width": 0.05, "filters": "3x3"},
    "gene": {"width": 0.05, "filters": "3"},
    "image": {"resize": 8, "kernels": 2, "kernel_size": 2, "pool_size": 2, "hidden": 2}
    | {"init": "random", "patience": 0},
}


@pytest.fixture(params=SETTINGS)
def preset(request, tmp_path, monkeypatch):
    """The working folder gets the classes a and b, of four samples each."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Figure, "savefig", lambda _, path, **__: Image.new("L", (9, 9)).save(path))
    rng = np.random.default_rng(0)
    for label in "ab":
        Path(label).mkdir()
        for n in range(4):
            if request.param == "birdsong":
                soundfile.write(f"{label}/{n}.wav", rng.normal(0, 0.1, 3000), 8000)
            elif request.param == "image":
                Image.fromarray(rng.integers(256, size=(8, 8), dtype=np.uint8)).save(f"{label}/{n}.png")
            else:
                bases = "".join(rng.choice(list("ACGT"), 64))
                Path(f"{label}/{n}.csv").write_text(f"id,sequence,label\n{label}{n},{bases},{label}\n")
    return request.param


def train(preset):
    return training.train(".", preset, "m.safetensors", epochs=1, quiet=True, **SETTINGS[preset])


def test_output_inside_the_data_is_not_learnt_from_or_scored(preset):
    Path("a/old.zip").write_text("makes each command write a list of what it left out")
    training.evaluate(".", preset, "report", folds=2, epochs=1, quiet=True, **SETTINGS[preset])
    for table in ("first.csv", "second.csv"):
        classes = train(preset).training["data"]["classes"]
        assert {name: counts["count"] for name, counts in classes.items()} == {"a": 4, "b": 4}
        assert training.predict("m.safetensors", ".", table, quiet=True).rows == 8


def test_files_with_unknown_endings_are_listed(preset):
    for name in ("a/x.sph", "b/y.SPH", "a/REC001", "README.txt", "a/0.json"):
        Path(name).write_text("text")
    train(preset)
    training.predict("m.safetensors", ".", "scores.csv", quiet=True)
    for table in ("m.safetensors.skipped.csv", "scores.csv.skipped.csv"):
        rows = csv.DictReader(Path(table).read_text().splitlines())
        assert {row["cause"] for row in rows if row["path"] == "."} == {
            "files ending in .sph are not read: a/x.sph, b/y.SPH",
            "files with no ending are not read: a/REC001",
        }
