import csv
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch

from fsconv import training
from fsconv.data.audio import synthetic
from fsconv.data.dataset import Dataset
from fsconv.data.errors import InputError
from fsconv.data.groups import regroup
from fsconv.fields.registry import parts_of
from fsconv.fields.sound.layouts import read_survey
from fsconv.fields.sound.pipeline import SoundFit
from fsconv.fields.sound.preset import Birdsong, Wingbeat
from fsconv.fields.sound.scanner import ScannedFile, SoundScanner
from fsconv.fields.sound.spectrogram import BIRDSONG, WINGBEAT
from fsconv.fields.sound.windows import Cut
from fsconv.fields.sound.wingbeat import WingbeatPipeline

SMALL = {"width": 0.125, "band": (1800, 5000), "lr": 3e-3, "dropout": 0, "quiet": True}


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".txt" else ","))


def skipped(out):
    rows = rows_of(out.with_name(f"{out.name}.skipped.csv"))
    return {Path(row["path"]).name: (row["cause"], row["start"], row["end"]) for row in rows}


def reader_of(preset, *paths, group_by=None):
    reader = parts_of(preset).reader(Dataset(group_by=group_by))
    reader.read(preset, [Path(path) for path in paths])
    return reader


def read(preset, *paths, group_by=None):
    return reader_of(preset, *paths, group_by=group_by).data


def fitted(preset, path):
    """The pipeline, and the data that it was fitted to."""
    reader = reader_of(preset, path)
    return parts_of(preset).pipeline(preset, reader.fit(preset, reader.data.segments, None)), reader.data


def wingbeat_pipeline(detector):
    return WingbeatPipeline(Wingbeat(), SoundFit(WINGBEAT, detector, {}))


def write_sound(path, calls, seconds, rate=synthetic.RATE):
    """(kind, start) calls in noise."""
    samples = 0.005 * np.random.default_rng(len(path.name)).standard_normal(round(seconds * synthetic.RATE))
    for kind, start in calls:
        sound = 0.05 * synthetic.syllable(kind, 3200)
        samples[round(start * synthetic.RATE) :][: len(sound)] += sound
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, soxr.resample(samples, synthetic.RATE, rate), rate)
    return path


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = synthetic.write_calls(tmp_path_factory.mktemp("calls"), recordings=8)
    training.train(folder, "birdsong", folder / "model", epochs=20, **SMALL)
    return folder / "model"


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    return synthetic.write_survey(tmp_path_factory.mktemp("survey"), recordings=8, seconds=16)


@pytest.fixture(scope="module")
def detector(survey):
    training.train(survey, "birdsong", survey / "model", annotated=True, holdout=0, epochs=16, **SMALL)
    return survey / "model"


def test_a_classifier_labels_files_of_any_format_and_names_bad_ones(classifier, tmp_path):
    sounds = {"a.wav": 48000, "b.flac": 16000, "c.ogg": 44100, "d.mp3": 32000}
    for (name, rate), kind in zip(sounds.items(), synthetic.KINDS, strict=True):
        write_sound(tmp_path / "in" / name, [(kind, 4 + 0.27 * n) for n in range(4)], 10, rate)
    soundfile.write(tmp_path / "in/silent.wav", np.zeros(9000), 8000)
    soundfile.write(tmp_path / "in/tiny.wav", np.ones(9) / 2, 8000)
    (tmp_path / "in/empty.wav").touch()
    done = training.predict(classifier, tmp_path / "in", tmp_path / "out.csv", quiet=True)
    expected = [*((kind, "ok") for kind in synthetic.KINDS), ("", "silent")]
    assert [(row["label"], row["status"]) for row in rows_of(tmp_path / "out.csv")] == expected
    assert [Path(path).name for path, _ in done.skipped] == ["empty.wav", "tiny.wav"]


@pytest.mark.parametrize("options", [{"format": "events"}, {"format": "raven"}, {"threshold": 0.9}])
def test_a_classifier_refuses_to_report_detections(classifier, tmp_path, options):
    with pytest.raises(InputError, match="without background"):
        training.predict(classifier, classifier.parent, tmp_path / "out.txt", **options)
    assert not list(tmp_path.iterdir())


def test_detections_go_out_to_raven_and_come_back_in(detector, tmp_path):
    write_sound(tmp_path / "a.wav", [("rising", 2)], 5)
    write_sound(tmp_path / "b.wav", [], 3)
    write_sound(tmp_path / "c.wav", [("warble", 1), ("falling", 13)], 15, rate=8000)
    training.predict(detector, tmp_path, tmp_path / "found.txt", quiet=True)
    rows = rows_of(tmp_path / "found.txt")
    assert [(row["Selection"], row["Begin File"], row["label"]) for row in rows] == [
        ("1", "a.wav", "rising"),
        ("2", "c.wav", "warble"),
        ("3", "c.wav", "falling"),
    ]
    before = [float(row["Begin Time (s)"]) - float(row["File Offset (s)"]) for row in rows]
    assert before == pytest.approx([0, 8, 8], abs=1e-5)
    assert float(rows[0]["High Freq (Hz)"]) > 4000 == float(rows[2]["High Freq (Hz)"])
    recordings = read_survey([tmp_path / "found.txt"]).recordings.values()
    calls = [call for recording in recordings for call in recording.calls]
    for call, middle in zip(calls, (2.1, 1.1, 13.1), strict=True):
        assert middle - 0.7 < call.start < middle < call.end < middle + 0.7


def test_a_detector_writes_events_or_files_as_csv(detector, tmp_path):
    write_sound(tmp_path / "a.wav", [("rising", 1), ("warble", 3)], 5)
    soundfile.write(tmp_path / "dead.wav", np.zeros(9000), 8000)
    training.predict(detector, tmp_path, tmp_path / "out.csv")
    assert [row["label"] for row in rows_of(tmp_path / "out.csv")] == ["rising", "warble"]
    assert skipped(tmp_path / "out.csv") == {"dead.wav": ("silent in the model's band", "0", "1.125")}
    training.predict(detector, tmp_path, tmp_path / "out.csv", format="files")
    assert [row["label"] for row in rows_of(tmp_path / "out.csv")] == ["rising;warble", ""]
    with pytest.raises(InputError, match=r"\.txt"):
        training.predict(detector, tmp_path, tmp_path / "out.csv", format="raven")


def test_damaged_recordings_give_their_detections_and_say_what_was_not_scanned(detector, tmp_path):
    calls, out = [("rising", 1), ("warble", 7)], tmp_path / "out.csv"
    flac = write_sound(tmp_path / "in/bad.flac", calls, 8).read_bytes()
    wav = write_sound(tmp_path / "in/whole.wav", calls, 8).read_bytes()
    (tmp_path / "in/bad.flac").write_bytes(flac[: len(flac) // 2] + bytes(99) + flac[len(flac) // 2 + 99 :])
    (tmp_path / "in/cut.wav").write_bytes(wav[: 44 + 4 * 64000])
    (tmp_path / "in/stale.wav").write_bytes(wav[:40] + bytes(4) + wav[44:])
    (tmp_path / "in/died.wav").write_bytes(wav[:40] + bytes(4) + wav[44:] + bytes(10 * 64000))
    (tmp_path / "in/phone.m4a").write_text("x")
    write_sound(tmp_path / "in/low.wav", calls, 8, rate=3000)
    training.predict(detector, tmp_path / "in", out, format="files", quiet=True)
    assert {Path(row["path"]).name: (row["label"], row["status"]) for row in rows_of(out)} == {
        "bad.flac": ("rising;warble", "partial"),
        "cut.wav": ("rising", "partial"),
        "died.wav": ("rising;warble", "partial"),
        "low.wav": ("", "silent"),
        "stale.wav": ("rising;warble", "ok"),
        "whole.wav": ("rising;warble", "ok"),
    }
    causes = skipped(out)
    assert set(causes) == {"bad.flac", "cut.wav", "died.wav", "low.wav", "phone.m4a"}
    cause, start, end = causes["died.wav"]
    assert cause.startswith("silent") and float(end) - float(start) == pytest.approx(10, abs=0.5)
    assert causes["cut.wav"][1:] == ("4.0", "8.0")
    assert 3.5 <= float(causes["bad.flac"][1]) < float(causes["bad.flac"][2]) <= 4.5


def test_a_class_above_a_files_frequencies_gets_no_score(detector, tmp_path):
    model = training.load_model(detector)
    model.pipeline.fit.bounds["trill"] = (4200, 4900)
    model.save(tmp_path / "model")
    write_sound(tmp_path / "a.wav", [("trill", 1)], 2, rate=8000)
    training.predict(tmp_path / "model", tmp_path / "a.wav", tmp_path / "out.csv", format="files", quiet=True)
    (row,) = rows_of(tmp_path / "out.csv")
    assert (row["status"], row["score_trill"]) == ("partial", "") and row["score_rising"]
    assert "trill" in skipped(tmp_path / "out.csv")["a.wav"][0]


def slow_down(path, factor):
    """Make a WAV file time-expanded, as a bat recorder stores it."""
    samples, rate = soundfile.read(path)
    soundfile.write(path, samples, rate // factor)
    guano = f"GUANO|Version: 1.0\nTE: {factor}\n".encode()
    path.write_bytes(path.read_bytes() + b"guan" + struct.pack("<I", len(guano)) + guano)


def test_a_time_expanded_file_is_heard_at_the_models_speed_and_marked_in_its_own_time(detector, tmp_path):
    write_sound(tmp_path / "a.wav", [("rising", 2)], 4)
    slow_down(write_sound(tmp_path / "b.wav", [("rising", 2)], 4), 10)
    training.predict(detector, tmp_path, tmp_path / "out.txt", quiet=True)
    direct, slowed = rows_of(tmp_path / "out.txt")
    assert slowed["label"] == "rising" and float(slowed["score"]) == pytest.approx(float(direct["score"]))
    assert float(slowed["File Offset (s)"]) == pytest.approx(10 * float(direct["File Offset (s)"]))
    assert float(slowed["High Freq (Hz)"]) == pytest.approx(float(direct["High Freq (Hz)"]) / 10)


def test_a_released_model_says_that_it_hears_a_time_expanded_file_slowed(tmp_path):
    slow_down(write_sound(tmp_path / "a.wav", [], 1), 2)
    model = Path(__file__).with_name("released") / "birdsong-1.safetensors"
    done = training.predict(model, tmp_path, tmp_path / "out.csv", quiet=True)
    assert "time-expanded" in done.omissions[-1].cause


def test_direct_and_time_expanded_files_are_learnt_alike(tmp_path):
    for name, factor in (("a", 1), ("b", 10)):
        slow_down(write_sound(tmp_path / f"{name}.wav", [("rising", 1)], 2), factor)
        (tmp_path / f"{name}.txt").write_text(
            f"{factor}\t{1.2 * factor}\towl\n\\\t{2000 / factor}\t{5000 / factor}\n"
        )
    pipeline, data = fitted(Birdsong(), tmp_path)
    direct, slowed = data.segments
    assert pipeline.fit.bounds == {"owl": (2000, 5000)}
    assert np.abs(direct.data.astype(int) - slowed.data).max() <= 1


@pytest.mark.parametrize(
    "name, format", [("found.txt", "raven"), ("labels.csv", "events"), ("labels.csv", "files")]
)
def test_our_output_in_the_training_folder_is_not_learnt_from(detector, survey, tmp_path, name, format):
    for path in survey.glob("site01*"):
        shutil.copy(path, tmp_path)
    write_sound(tmp_path / "new.wav", [("rising", 1)], 2)
    training.predict(detector, tmp_path, tmp_path / name, format=format, quiet=True)
    data = read(Birdsong(annotated=True), tmp_path)
    assert data.tables == [tmp_path / "site01.Table.1.selections.txt"]
    assert any(omission.cause.startswith("predict wrote it") for omission in data.omissions)


def test_a_mark_with_no_label_is_not_background(tmp_path):
    write_sound(tmp_path / "a.wav", [("rising", 1), ("trill", 3)], 5)
    (tmp_path / "a.txt").write_text("1\t1.2\towl\n3\t3.2\t\n")
    segments = read(Birdsong(annotated=True), tmp_path).segments
    assert max(s.data.max() for s in segments if not s.labels) < segments[0].data.max() / 2


def test_a_call_that_cannot_be_heard_is_left_out(tmp_path):
    samples = 0.01 * np.random.default_rng(0).standard_normal(40000)
    samples[17000] = np.nan
    soundfile.write(tmp_path / "a.wav", samples, 8000, subtype="FLOAT")
    (tmp_path / "a.txt").write_text("1\t1.2\towl\n2\t2.2\twren\n4\t4.2\tbat\n\\\t20000\t40000\n")
    data = read(Birdsong(), tmp_path)
    assert [segment.labels for segment in data.segments] == [("owl",)]
    assert [(each.start, each.records) for each in data.omissions] == [(2, None), (None, 1), (None, 1)]


def test_a_classifier_refuses_one_sound_with_two_labels(tmp_path):
    write_sound(tmp_path / "owl,wren/a.wav", [], 1)
    with pytest.raises(InputError, match=r"marked owl and wren .* one class"):
        read(Birdsong(), tmp_path)
    write_sound(tmp_path / "noise/b.wav", [], 1)
    assert [segment.labels for segment in read(Birdsong(), tmp_path).segments] == [("owl", "wren"), ()]


def groups_of(folder, group_by=None):
    segments = read(Birdsong(), folder, group_by=group_by).segments
    regroup(segments, group_by)
    return sorted({tuple(s.path.stem for s in segments if s.group == one.group) for one in segments})


def test_copies_and_overlapping_clips_stay_together_and_like_calls_do_not(tmp_path):
    (tmp_path / "owl").mkdir()
    rng = np.random.default_rng(0)
    calls = np.tile(np.pad(0.05 * synthetic.syllable("trill", 3000), 8000), 5)
    for name in "abcde":
        samples = calls + 0.005 * rng.standard_normal(len(calls))
        soundfile.write(tmp_path / f"owl/{name}.wav", samples[:80000], 32000)
        if name == "a":
            soundfile.write(tmp_path / "owl/a_later.flac", samples[41003:], 32000)
        elif name == "b":
            soundfile.write(tmp_path / "owl/b_louder.wav", 3 * soxr.resample(samples, 32000, 44100), 44100)
        elif name == "c":
            soundfile.write(tmp_path / "owl/c_lossy.mp3", samples, 32000)
    assert groups_of(tmp_path) == [("a", "a_later"), ("b", "b_louder"), ("c", "c_lossy"), ("d",), ("e",)]


def test_a_recorders_opening_click_does_not_join_its_files(tmp_path):
    (tmp_path / "owl").mkdir()
    rng = np.random.default_rng(0)
    opening = 0.01 * rng.standard_normal(2400)
    opening[1200] = 0.9
    for name in "ab":
        soundfile.write(tmp_path / f"owl/{name}.wav", np.r_[opening, 0.01 * rng.standard_normal(40000)], 8000)
    assert groups_of(tmp_path) == [("a",), ("b",)]


def test_clips_stay_together_by_their_folder_or_their_name(tmp_path):
    rng = np.random.default_rng(0)
    clips = ["0.9_1_x_0.0s_3.0s", "0.8_2_x_6.0s_9.0s"]
    for name in [
        "owl/1/a",
        "owl/1/b",
        "owl/2/c",
        "wren/all/d",
        "wren/all/e",
        *(f"tit/{clip}" for clip in clips),
    ]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(tmp_path / f"{name}.wav", 0.1 * rng.standard_normal(4000), 8000)
    assert groups_of(tmp_path) == [tuple(sorted(clips)), ("a", "b"), ("c",), ("d",), ("e",)]
    assert groups_of(tmp_path, "file") == [tuple(sorted(clips)), *zip("abcde")]


def test_held_out_files_are_scanned_whole(detector, tmp_path):
    preset, model = Birdsong(annotated=True), training.load_model(detector)
    reader = reader_of(preset, synthetic.write_survey(tmp_path, seed=1, recordings=3))
    (figures,) = reader.summarise([reader.assess(model.scanner(), model.stream, reader.data.segments)])[
        "extra"
    ]
    assert figures["calls"] == 30 and figures["recall"] > 0.8 and figures["precision"] > 0.8
    assert figures["false_per_hour"] == pytest.approx(60 * figures["false_events"])


def test_evaluate_reports_detection_figures(survey, tmp_path):
    options = {**SMALL, "annotated": True, "folds": 2, "epochs": 1, "fraction": 0.05, "score_every": 0}
    (row,) = training.evaluate(survey, "birdsong", tmp_path, "3x3", **options).tables["extra"]
    assert row["calls"] == 64 and {"recall", "false_per_hour"} <= set(row)
    assert {row["class"] for row in rows_of(tmp_path / "detections.csv")} == set(synthetic.KINDS)
    recalls = [
        float(row["recall"]) for row in rows_of(tmp_path / "thresholds.csv") if row["class"] == "trill"
    ]
    assert len(recalls) == 20 and recalls == sorted(recalls, reverse=True) and recalls[0] > recalls[-1]
    assert (tmp_path / "thresholds.png").stat().st_size


def test_stored_thresholds_decide_unless_options_replace_them(detector, tmp_path):
    model = training.load_model(detector)
    model.pipeline.fit.thresholds["rising"] = 1.0
    model.save(tmp_path / "model")
    sound = write_sound(tmp_path / "a.wav", [("rising", 1), ("warble", 3)], 5)

    def found(**options):
        training.predict(tmp_path / "model", sound, tmp_path / "out.csv", quiet=True, **options)
        return [row["label"] for row in rows_of(tmp_path / "out.csv")]

    assert found() == found(format="files") == ["warble"]
    assert found(threshold=0.5) == ["rising", "warble"]
    assert found(threshold=1, class_threshold="Rising=0.5") == ["rising"]
    with pytest.raises(InputError, match="expected CLASS=X"):
        found(class_threshold="owl=0.5")


def test_a_song_is_averaged_at_a_lower_threshold_and_a_lone_call_is_not(tmp_path):
    sound = write_sound(tmp_path / "a.wav", [], 8)
    song = "".join(f"{0.3 * n}\t{0.3 * n + 0.2}\tlark\n" for n in range(8))
    (tmp_path / "a.txt").write_text(song + "4\t4.2\towl\n7\t7.2\towl\n")
    pipeline, _ = fitted(Birdsong(annotated=True), tmp_path)
    scanner = SoundScanner(pipeline.preset, pipeline.fit, ["lark", "owl"], "multilabel")
    assert scanner.thresholds.tolist() == [0.35, 0.5]
    scores = [0.1] * 10 + [0.9, 0.4] + [0.1] * 10  # stray for a lark, and a call for an owl
    scored = [((at, at + 2), np.full(2, score)) for at, score in enumerate(scores)]
    assert ScannedFile(scanner, sound, scored).events() == [(10, 13, "owl", 0.9)]


def test_the_summary_has_every_file_and_only_the_time_that_was_searched(detector, tmp_path):
    wav = write_sound(tmp_path / "a.wav", [("rising", 1), ("rising", 3)], 5).read_bytes()
    write_sound(tmp_path / "b.wav", [], 3)
    (tmp_path / "c.wav").write_bytes(wav[:40] + bytes(4) + wav[44:] + bytes(10 * 64000))
    soundfile.write(tmp_path / "d.wav", np.zeros(8000), 8000)
    (tmp_path / "e.m4a").write_text("x")
    training.predict(detector, tmp_path, tmp_path / "out.txt", quiet=True)
    rows = rows_of(summary := tmp_path / "out.txt.summary.csv")
    assert [row["status"] for row in rows] == ["ok", "ok", "partial", "silent", "skipped"]
    assert [row["count_rising"] for row in rows] == ["2", "0", "2", "", ""]
    searched = [float(row["searched_seconds"]) for row in rows]
    assert searched[:2] + searched[3:] == [5, 3, 0, 0] and 5 <= searched[2] < 5.4
    summary.write_text("my notes")
    with pytest.raises(InputError, match="has changed since"):
        training.predict(detector, tmp_path, tmp_path / "out.txt", quiet=True)


def test_the_window_is_set_in_seconds_and_kept_by_the_model(survey, tmp_path):
    options = {**SMALL, "annotated": True, "epochs": 1, "fraction": 0.1}
    training.train(survey, "birdsong", tmp_path / "model", "3x3", window=1, **options)
    model = training.load_model(tmp_path / "model")
    assert model.pipeline.fit.thresholds.keys() == set(synthetic.KINDS)
    (start, end), _ = next(model.scanner().scan(survey / "site01.wav"))
    assert end - start == pytest.approx(1, abs=0.005)
    for window in 0.01, 60:
        with pytest.raises(InputError, match="a window lasts from"):
            training.train(survey, "birdsong", tmp_path / "model", window=window, **options)


def test_files_with_no_table_are_never_background(survey, tmp_path):
    for path in survey.glob("site0[12]*"):
        shutil.copy(path, tmp_path)
    next(tmp_path.glob("site02*.txt")).unlink()
    data = read(Birdsong(annotated=True), tmp_path)
    assert {segment.path.name for segment in data.segments} == {"site01.wav"}
    assert data.output == "multilabel" and any(not segment.labels for segment in data.segments)
    assert "site02.wav" in data.omissions[0].path and "unmarked time of 1 file" in data.notes[-1]


def test_unmarked_time_is_background_only_on_request(survey, tmp_path):
    assert read(Birdsong(), survey).output == "softmax"
    quiet = write_sound(tmp_path / "wind.wav", [], 3)
    data = read(Birdsong(background=(str(tmp_path),)), survey)
    assert {segment.path for segment in data.segments if not segment.labels} == {quiet}


@pytest.mark.parametrize("high", [300, 7000, 40000])
def test_the_default_band_covers_the_marked_frequencies(tmp_path, high):
    write_sound(tmp_path / "a.wav", [], 1, rate=96000)
    (tmp_path / "a.txt").write_text(f"0.2\t0.3\tcall\n\\\t100\t{high}\n")
    band = fitted(Birdsong(), tmp_path)[0].fit.spectrogram.band
    assert band[0] <= 100 and high <= band[1] <= 1.2 * high


def test_a_short_recording_is_kept_and_a_silent_one_is_left_out(tmp_path):
    write_sound(tmp_path / "owl/short.wav", [], 0.1)
    soundfile.write(tmp_path / "owl/silent.wav", np.zeros(44100), 44100)
    pipeline, data = fitted(Birdsong(), tmp_path)
    assert "silent.wav" in data.omissions[0].path and "short.wav" in data.notes[-1]
    batch = pipeline.collate([pipeline.example(segment, 0, None) for segment in data.segments])
    assert batch.shape == (1, 1, 256, 46) and np.isfinite(batch).all()


@pytest.mark.parametrize("detector", [False, True])
def test_augmentation_keeps_windows_and_targets_together(detector):
    pipeline, inputs = wingbeat_pipeline(detector), torch.zeros(10, 1, 120, 4)
    for at in range(10):
        inputs[at, 0, 10 * at + 15] = 1
    changed, targets = pipeline.augment(inputs, torch.eye(10), np.random.default_rng(0))
    assert torch.equal(changed[:, 0, 10:110].unflatten(1, (10, 10)).amax((2, 3)) > 0, targets == 1)
    assert targets.sum() == 10 + detector and not torch.equal(changed, inputs)


@pytest.mark.parametrize("batch", [2, 3, 6])
def test_a_small_batch_is_mixed_as_often_as_a_large_one(batch):
    pipeline, rng = wingbeat_pipeline(detector=True), np.random.default_rng(0)
    targets = [pipeline.augment(torch.zeros(batch, 1, 9, 1), torch.eye(batch), rng)[1] for _ in range(400)]
    assert (torch.cat(targets).sum(1) == 2).float().mean() == pytest.approx(0.1, abs=0.025)


def test_a_bird_that_moves_away_sinks_into_noise_like_a_recordings(tmp_path):
    write_sound(tmp_path / "owl/a.wav", [], 8)
    pipeline, data = fitted(Birdsong(band=(0, 10000)), tmp_path)
    (segment,) = data.segments
    recorded, inputs = pipeline.collate([segment.data]), torch.zeros(40, 1, 100, 46)
    inputs[:, :, 50] = 4
    changed, _ = pipeline.augment(inputs, torch.eye(40), np.random.default_rng(0))
    peaks = changed.amax((1, 2, 3))
    assert peaks[1::2].mean() < 0.85 * peaks[::2].mean() and peaks.min() > 2 * np.exp(-0.4)
    assert not changed[::2, :, 10:40].any()
    assert changed[1::2, :, 10:40].mean() == pytest.approx(recorded.mean(), rel=0.15)
    faint = torch.zeros(40, 1, 100, 46).index_fill(2, torch.tensor(50), 1)
    assert not pipeline.augment(faint, torch.eye(40), np.random.default_rng(0))[0][:, :, 10:40].any()


def test_training_changes_a_songs_tempo_within_its_segment():
    pipeline = parts_of(Birdsong()).pipeline(Birdsong(), SoundFit(BIRDSONG, False, {}))
    rng = np.random.default_rng(0)
    for frames, longest in (200, 59), (46, 46):
        segment = Dataset().add(np.arange(frames)[None], "owl", name="", info=Cut([frames - 46], jitter=5))
        windows = np.concatenate([pipeline.example(segment, 0, rng) for _ in range(300)])
        lengths = np.ptp(windows, axis=1) + 1
        assert (lengths.min(), lengths.max()) == (36, longest) and np.isin(np.diff(windows), (0, 1, 2)).all()


def test_a_model_of_format_1_scores_as_it_did_when_it_was_written():
    model = training.load_model(Path(__file__).with_name("released") / "birdsong-1.safetensors")
    window = (np.arange(model.pipeline.fit.spectrogram.bins * 46).reshape(-1, 46) % 23 * 3).astype(np.uint8)
    then = [[0.0318810, 0.0294204, 0.9004765, 0.0382222], [0.3375729, 0.2812113, 0.0376676, 0.3435482]]
    np.testing.assert_allclose(model.scores([window, window[::-1] // 4]), then, atol=1e-5)


def test_a_narrow_band_is_refused_before_any_file_is_read(tmp_path):
    with pytest.raises(InputError, match="too narrow"):
        training.train(tmp_path, "birdsong", tmp_path / "model", band=(4000, 4100))


def test_wingbeats_are_picked_out_from_louder_knocks(tmp_path):
    rng, time = np.random.default_rng(0), np.arange(16 * 8000) / 8000
    samples = rng.standard_normal(len(time)) * np.where((time < 8) & (time % 1 < 0.3), 0.2, 0.003)
    samples += sum(0.005 * np.sin(2 * np.pi * 500 * n * time) for n in (1, 2, 3)) * (time > 8)
    (tmp_path / "gnat").mkdir()
    soundfile.write(tmp_path / "gnat/a.wav", samples, 8000)
    pipeline, data = fitted(Wingbeat(), tmp_path)
    (segment,) = data.segments
    scanned = list(SoundScanner(pipeline.preset, pipeline.fit, ["gnat"], "softmax").scan(segment.path))
    assert len(scanned) == 10 and all(end > 8 for (_, end), _ in scanned)
    for at, (_, window) in enumerate(scanned):  # predict sees what training saw
        assert window.shape == (307, 49)
        np.testing.assert_array_equal(window, pipeline.example(segment, at, None))


def designed(preset, path):
    pipeline, data = fitted(preset, path)
    return pipeline.design(pipeline.correlation(data.segments), preset.dfmax).shapes


def test_bird_song_gives_tall_shapes_early_and_wide_ones_late(data_dir):
    frames = [shape.kernel_size for shape in designed(Birdsong(), data_dir / "birdsong-nips4b")]
    assert all(height > width > 1 for height, width in frames[:3])
    assert all(height < width for height, width in frames[-2:])


def test_wingbeats_give_flat_shapes_early_and_reach_the_next_harmonic_late(data_dir):
    shapes = designed(Wingbeat(), data_dir / "wingbeats-abuzz")
    assert all(height <= min(5, width) for height, width in (shape.kernel_size for shape in shapes[:5]))
    for shape in shapes[6:]:
        reach = (shape.kernel_size[0] // 2) * 8 * 8000 / 1024  # behind three pools
        assert 250 <= reach <= 1000  # Hz: the range of the fundamentals


def test_no_marked_event_is_dropped(data_dir):
    table = data_dir / "birdsong-nips4b/events.csv"
    distinct = {(row["path"], row["label"], row["start"], row["end"]) for row in rows_of(table)}
    assert len(read(Birdsong(), table).segments) == len(distinct) > 2000
