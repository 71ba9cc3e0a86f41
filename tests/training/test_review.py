"""The review loop: `predict --clips`, the marked table as data, and `train --init`."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

from fsconv import training
from fsconv.cli import main
from fsconv.data.audio import synthetic
from fsconv.data.errors import InputError
from fsconv.data.table import write_table
from fsconv.fields.sound.detection import Event
from fsconv.fields.sound.layouts import read_survey
from fsconv.fields.sound.preset import Birdsong
from fsconv.fields.sound.review import write_review
from fsconv.fields.sound.spectrogram import BIRDSONG
from fsconv.training.options import Run
from fsconv.training.reading import read

RELEASED = Path(__file__).parent / "released"
TRAINING = {"annotated": True, "lr": 5e-3, "quiet": True}


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def write_sound(path, kinds, seed):
    """A call in the middle of each second."""
    samples = 0.005 * np.random.default_rng(seed).standard_normal((len(kinds), synthetic.RATE))
    for second, kind in zip(samples, kinds, strict=True):
        if kind:
            second[12800:19200] += 0.05 * synthetic.syllable(kind, 3200)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples.ravel(), synthetic.RATE)
    return path


def mark(table, verdict_of):
    rows = [row | {"verdict": verdict_of(row)} for row in rows_of(table)]
    write_table(table, list(rows[0]), (row.values() for row in rows))


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """Rising calls in plain noise: a detector of them has never heard another animal."""
    folder = tmp_path_factory.mktemp("marked")
    for number in range(5):
        write_sound(folder / f"site{number}.wav", ["rising", None, "rising"], number)
        (folder / f"site{number}.txt").write_text("0.4\t0.6\trising\n2.4\t2.6\trising\n")
    return folder


@pytest.fixture(scope="module")
def first(marked, tmp_path_factory):
    model = tmp_path_factory.mktemp("models") / "first"
    training.train(marked, "birdsong", model, "3x3", width=0.125, band=(2000, 4400), epochs=15, **TRAINING)
    return model


def test_one_round_of_review_cuts_the_false_events(marked, first, tmp_path):
    write_sound(tmp_path / "field/night.wav", ["falling", "rising", "falling", "falling"], 10)
    test = write_sound(tmp_path / "test.wav", ["falling", "falling", "rising", "falling"], 11)

    def seconds_found(model):
        training.predict(model, test, tmp_path / "test.csv", threshold=0.5, quiet=True)
        return [int(float(row["start"]) + 0.2) for row in rows_of(tmp_path / "test.csv")]

    assert seconds_found(first) == [0, 1, 2, 3]
    clips, second = tmp_path / "field/clips", tmp_path / "second"
    search = (
        f"predict {first} {tmp_path / 'field'} --out {tmp_path / 'found.csv'} --clips {clips} --threshold 0.5"
    )
    assert main(search.split()) == main(search.split()) == 0  # the second run does not search the clips
    rows = rows_of(clips / "review.csv")
    assert len(rows) == 4 and all(
        (clips / row[key]).stat().st_size for row in rows for key in ("clip", "picture")
    )

    mark(
        clips / "review.csv",
        lambda row: "Right" if float(row["start"]) < 1.5 < float(row["end"]) else "wrong",
    )
    before = {path: path.read_bytes() for path in clips.iterdir()}
    assert main(search.split()) == 2 and before == {path: path.read_bytes() for path in clips.iterdir()}

    learn = f"train {marked} {clips} --preset birdsong --annotated --epochs 15 --lr 5e-3"
    assert main(f"{learn} --init {first} --out {second}".split()) == 0
    assert seconds_found(second) == [2]


@pytest.mark.parametrize(("out", "clips"), [("c/review.csv", "c"), ("c", "c"), ("c", "c/d")])
def test_clips_in_the_place_of_the_table_are_refused_before_the_work(marked, first, tmp_path, out, clips):
    with pytest.raises(InputError, match="--clips writes its own files here"):
        training.predict(first, marked, tmp_path / out, clips=tmp_path / clips)
    assert not list(tmp_path.iterdir())


def test_a_clip_is_the_events_sound_and_its_label_comes_back_as_text(tmp_path):
    sound = write_sound(tmp_path / "a.wav", ["rising"] * 13, 0)
    (clips := tmp_path / "clips").mkdir()
    write_review(clips, [(sound, [Event(0.8, 1.6, "=../owl", 0.9), Event(2, 13, "wren", 0.8)])], BIRDSONG)
    rows = rows_of(clips / "review.csv")
    assert [(row["label"], row["end"]) for row in rows] == [
        ("'=../owl", "1.6"),
        ("wren", "7.5"),
        ("wren", "13.0"),
    ]
    clip, rate = soundfile.read(clips / rows[0]["clip"])
    original = soundfile.read(sound)[0][round((0.8 - 0.512) * rate) :][: len(clip)]
    assert len(clip) == round(1.824 * rate) and np.corrcoef(clip, original)[0, 1] > 0.9999
    mark(clips / "review.csv", lambda row: "yes")
    (clips / "review.csv").write_text((clips / "review.csv").read_text().replace("''", "'"))
    (recording,) = read_survey([clips / "review.csv"]).recordings.values()
    assert recording.calls[0].label == "=../owl"


def reviewed(folder, *rows):
    write_sound(folder / "night.wav", ["falling"] * 6, 20)
    header = ("verdict", "label", "path", "start", "end")
    write_table(folder / "review.csv", header, ((v, label, "night.wav", *times) for v, label, *times in rows))
    return folder / "review.csv"


def test_only_the_judged_stretches_of_a_reviewed_file_are_learnt(marked, tmp_path):
    rows = ("right", "rising", 0.2, 0.8), ("wrong", "rising", 2.2, 2.8), ("wrong", "rising", 4.2, 4.8)
    table = reviewed(tmp_path, *rows, ("", "rising", 4.2, 4.8))
    data = read([marked, table], Birdsong(annotated=True), Run(), tmp_path).data
    own = [(each.labels, each.data.shape[1]) for each in data.segments if each.path.name == "night.wav"]
    assert own == [(("rising",), 76), ((), 76)]  # 0.6 s each
    assert [omission.records for omission in data.omissions] == [1, 1]


def test_wrong_rows_never_become_calls_however_the_table_is_saved(marked, tmp_path):
    table = reviewed(tmp_path, ("wrong", "rising", 2.2, 2.8))
    text = table.read_text()
    table.write_text("Checked in May\n\n" + text.replace(",", ";").replace("2.", "2,"))
    night = read_survey([marked, table]).recordings[tmp_path / "night.wav"]
    assert not night.calls and [(call.start, call.end) for call in night.rejected] == [(2.2, 2.8)]
    table.write_text(text.replace("path", "file"))
    with pytest.raises(InputError, match="denies the label"):
        read_survey([marked, table])


def test_a_review_of_a_moved_file_never_lands_on_another_of_its_name(marked, tmp_path):
    sound = write_sound(tmp_path / "field/site0.wav", ["falling"] * 3, 30)
    write_review(tmp_path, [(sound, [Event(1.2, 1.8, "rising", 0.9)])], BIRDSONG)
    mark(table := tmp_path / "review.csv", lambda row: "0.0")  # as pandas saves a column with gaps
    moved = sound.parent.rename(tmp_path / "moved")
    assert read_survey([marked, moved, table]).recordings[moved / "site0.wav"].rejected
    with pytest.raises(InputError, match="is another recording"):
        read_survey([marked, table])


def test_the_pauses_of_a_right_event_are_not_learnt_as_calls(marked, tmp_path):
    table = reviewed(tmp_path, ("right", "rising", 0, 3))
    segments = read([marked, table], Birdsong(annotated=True), Run(), tmp_path).data.segments
    (starts,) = (each.info.starts for each in segments if each.path.name == "night.wav")
    assert len(starts) >= 6 and all(0.03 < start * 0.008 % 1 < 0.6 for start in starts)


def test_a_review_adds_to_class_folders(tmp_path):
    write_sound(tmp_path / "data/owl/a.wav", ["rising"], 0)
    table = reviewed(tmp_path, ("wrong", "owl", 2.2, 2.8))
    data = read([tmp_path / "data", table], Birdsong(), Run(), tmp_path).data
    assert (data.output, [each.labels for each in data.segments]) == ("multilabel", [("owl",), ()])


@pytest.mark.parametrize(("verdict", "cause"), [("", "no row is marked"), ("x", "line 2: the verdict 'x'")])
def test_unclear_verdicts_are_refused(marked, tmp_path, verdict, cause):
    with pytest.raises(InputError, match=cause):
        read_survey([marked, reviewed(tmp_path, (verdict, "rising", 1, 2))])


def test_init_starts_from_the_weights_and_never_tests_on_what_they_learnt(marked, first, tmp_path):
    moved, earlier = shutil.copytree(marked, tmp_path / "moved"), training.load_model(first)
    for seed in 1, 2:
        options = {**TRAINING, "lr": 1e-12, "epochs": 1, "seed": seed}
        model = training.train(moved, "birdsong", tmp_path / "model", init=first, **options)
        assert model.training["groups"] == earlier.training["groups"] and model.training["held_out"]
    assert (model.shapes, model.pipeline.fit.spectrogram) == (
        earlier.shapes,
        earlier.pipeline.fit.spectrogram,
    )
    torch.testing.assert_close(list(model.nets[0].parameters()), list(earlier.nets[0].parameters()))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"width": 1}, "--width differs"),
        ({"window": 1}, "--window differs"),
        ({"filters": "5x5"}, "keeps the earlier model's filters"),
        ({"classes": "owl=rising"}, "would forget"),
        ({"init": RELEASED / "gene-2.safetensors"}, "is a gene model"),
        ({"init": ""}, "--init is empty"),
    ],
)
def test_init_refuses_what_the_earlier_model_cannot_take(marked, first, tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        training.train(marked, "birdsong", tmp_path / "model", **{"init": first, **TRAINING, **options})
    with pytest.raises(InputError, match="also an input"):
        training.train(marked, "birdsong", first, init=first, **TRAINING)


@pytest.mark.parametrize("preset", ["image", "gene"])
def test_released_models_go_on_and_hold_nothing_out(tmp_path, preset):
    earlier, rng = training.load_model(init := RELEASED / f"{preset}-2.safetensors"), np.random.default_rng(0)
    for name in earlier.classes:
        (folder := tmp_path / "data" / name).mkdir(parents=True)
        for number in range(5):
            if preset == "image":
                Image.fromarray(rng.integers(256, size=(40, 40, 3), dtype=np.uint8)).save(
                    folder / f"{number}.png"
                )
            else:
                (folder / f"{number}.fa").write_text(
                    f">{name}{number}\n{''.join(rng.choice(list('ACGT'), 99))}\n"
                )
    line = f"train {tmp_path / 'data'} --preset {preset} --init {init} --epochs 1 --patience 0 --lr 1e-12"
    assert main([*line.split(), "--out", str(tmp_path / "model")]) == 0
    model = training.load_model(tmp_path / "model")
    assert model.training["held_out"] is None and model.classes == earlier.classes
    torch.testing.assert_close(list(model.nets[-1].parameters()), list(earlier.nets[-1].parameters()))


def test_a_review_can_name_a_new_class(marked, first, tmp_path):
    table = reviewed(tmp_path, ("right", "falling", 0.2, 0.8), ("right", "Rising", 2.2, 2.8))
    model = training.train([table, marked], "birdsong", tmp_path / "model", init=first, epochs=1, **TRAINING)
    assert model.classes == list(model.pipeline.fit.thresholds) == ["rising", "falling"]
    training.predict(
        tmp_path / "model", tmp_path / "night.wav", tmp_path / "s.txt", format="raven", threshold=0
    )
    assert "\tfalling\t" in (tmp_path / "s.txt").read_text()
