"""A model file gives the scores of the model that was meant, or an error."""

import json
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from toy_preset import labels  # noqa: F401

from fsconv.cli import main
from fsconv.data.errors import InputError
from fsconv.training import load_model, predict, train

RELEASED = sorted(Path(__file__).with_name("released").glob("*.safetensors"))
GENE = Path(__file__).with_name("released") / "gene-2.safetensors"


def rewrite(source, target, change_tensors=None, **entries):
    with safe_open(source, "pt") as file:
        record = json.loads(file.metadata()["fsconv"])
    tensors = load_file(source)
    for name, tensor in tensors.items():
        if change_tensors and name.endswith("weight"):
            change_tensors(tensor)
    save_file(tensors, target, {"fsconv": json.dumps(record | entries)})
    return target


@pytest.mark.parametrize("source", RELEASED, ids=lambda path: path.stem)
def test_a_released_model_survives_saving_and_is_refused_when_half_zeroed(tmp_path, source):
    load_model(source).save(tmp_path / "again")
    assert load_model(tmp_path / "again").classes == load_model(source).classes
    content = source.read_bytes()
    half = (8 + int.from_bytes(content[:8], "little") + len(content)) // 2
    (tmp_path / "zeroed").write_bytes(content[:half].ljust(len(content), b"\0"))
    with pytest.raises(InputError, match="damaged"):
        load_model(tmp_path / "zeroed")


def test_any_flipped_bit_of_the_weights_or_change_of_the_record_is_noticed(tmp_path):
    good, bad = tmp_path / "good", tmp_path / "bad"
    load_model(GENE).save(good)
    content = good.read_bytes()
    for at in range(8 + int.from_bytes(content[:8], "little"), len(content), 97):
        bad.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        with pytest.raises(InputError, match="damaged"):
            load_model(bad)
    with pytest.raises(InputError, match="damaged"):
        load_model(rewrite(good, bad, classes=["rich_in_C", "rich_in_A"]))


@pytest.mark.parametrize(
    "entry", ["preset", "settings", "state", "classes", "output", "shapes", "members", "training"]
)
@pytest.mark.parametrize("value", [None, 0, 7, "text", [], [1, 2], {}, {"held_out": 3}])
def test_a_malformed_record_gets_one_line(tmp_path, capsys, entry, value):
    bad = str(rewrite(GENE, tmp_path / "bad", **{entry: value}))
    (tmp_path / "a.fa").write_text(">a\n" + "ACGT" * 16)
    statuses = main(["info", bad]), main(["predict", bad, f"{tmp_path}/a.fa", "--out", f"{tmp_path}/o.csv"])
    errors = capsys.readouterr().err.splitlines()
    assert len(errors) == statuses.count(2) and all(line.startswith("fsconv: error") for line in errors)
    assert statuses[1] == (0 if entry == "training" and isinstance(value, dict) else 2)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e30])
def test_a_diverged_model_gives_no_labels(tmp_path, value):
    bad = rewrite(GENE, tmp_path / "bad", lambda weight: weight.mul_(value))
    (tmp_path / "a.fa").write_text(">a\n" + "ACGT" * 16)
    with pytest.raises(InputError, match="not numbers"):
        predict(bad, tmp_path / "a.fa", tmp_path / "o.csv", quiet=True)
    assert not (tmp_path / "o.csv").exists()


@pytest.mark.parametrize("lr", [1e3, 1e8, 1e20, 1e38])
@pytest.mark.parametrize("steps", [{"epochs": 1, "batch": 100}, {"epochs": 3, "optimizer": "sgd"}])
def test_a_diverged_model_replaces_no_good_one(tmp_path, labels, lr, steps):  # noqa: F811
    train(labels, "toy", tmp_path / "model", "5", quiet=True)
    good = (tmp_path / "model").read_bytes()
    with pytest.raises(InputError, match="diverged"):
        train(labels, "toy", tmp_path / "model", "5", lr=lr, quiet=True, **steps)
    assert (tmp_path / "model").read_bytes() == good
