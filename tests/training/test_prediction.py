import csv
import tracemalloc

import numpy as np
import pytest
from toy_preset import Toy, ToyScanner, after, labels, shown  # noqa: F401

from fsconv.data.errors import InputError
from fsconv.data.omissions import Omission
from fsconv.data.scores import combine
from fsconv.training import model as model_module
from fsconv.training import predict, train

KINDS = ("slow", "middle", "fast")


@pytest.fixture
def score(tmp_path, labels, monkeypatch):  # noqa: F811
    train(labels, "toy", tmp_path / "model", "7", epochs=15, lr=0.05, quiet=True)
    monkeypatch.setattr(model_module, "CPU_BATCH_BYTES", 0)  # batches of 32, which straddle the files
    (tmp_path / "in/deeper").mkdir(parents=True)
    for number in range(6):
        name = f"in/{number}.txt" if number < 5 else "in/deeper/5.TXT"
        (tmp_path / name).write_text("\n".join(f"{KINDS[number % 3]} {seed}" for seed in range(20)))

    def score(inputs=tmp_path / "in", out="out.csv", **options):
        done = predict(tmp_path / "model", inputs, tmp_path / out, quiet=True, **options)
        with open(tmp_path / out) as file:
            return done, list(csv.DictReader(file))

    return score


def stop():
    raise KeyboardInterrupt


def test_rows_come_in_order_with_the_right_labels(score, tmp_path):
    (tmp_path / "in/1.txt").write_text("none\nmiddle 3\nnone")
    (tmp_path / "in/notes.md").write_text("corrupt")
    done, rows = score(digits=1)
    assert (done.files, done.rows, done.windows, done.skipped) == (6, 103, 101, [])
    assert [row["row"] for row in rows] == [str(n) for n in range(103)]
    expected = ["slow"] * 20 + ["", "middle", ""] + [kind for kind in ("fast", *KINDS) for _ in range(20)]
    assert np.mean([row["label"] == kind for row, kind in zip(rows, expected, strict=True)]) > 0.95
    assert [row["score"] for row in rows[20:23:2]] == ["", ""] and len(rows[0]["score"]) <= 3


def test_a_file_that_breaks_off_is_listed_and_leaves_no_rows(score, tmp_path):
    (tmp_path / "in/2.txt").write_text("fast 1\n" * 50 + "corrupt")
    done, rows = score()
    assert [row["row"] for row in rows] == [str(n) for n in range(100)]
    assert "2.txt" not in {row["file"] for row in rows}
    assert [path for path, _ in done.skipped] == [str(tmp_path / "in/2.txt")]
    assert "line 51: corrupt" in (tmp_path / "out.csv.skipped.csv").read_text()
    (tmp_path / "in/2.txt").unlink()
    score()
    assert not (tmp_path / "out.csv.skipped.csv").exists()


@pytest.mark.parametrize("killed", [False, True])
def test_an_interrupted_run_keeps_the_old_output_and_resumes(score, tmp_path, monkeypatch, killed):
    _, whole = score()
    score(tmp_path / "in/0.txt")
    earlier = (tmp_path / "out.csv").read_text()
    after(75, stop)
    with pytest.raises(KeyboardInterrupt):
        score()
    assert (tmp_path / "out.csv").read_text() == earlier
    if killed:  # in mid-row
        with open(tmp_path / ".out.csv.partial", "a") as file:
            file.write("61,3.t")
        with open(tmp_path / ".out.csv.journal", "a") as file:
            file.write('{"key": "')
    Toy.seen.clear()
    _, resumed = score()
    assert shown("scan") == [{"3.txt"}, {"4.txt"}, {"5.TXT"}]
    assert [row | {"score": 0} for row in resumed] == [row | {"score": 0} for row in whole]
    assert [path.name for path in tmp_path.glob(".out*")] == [".out.csv.receipt"]


def test_omissions_reach_the_files_and_keep_the_rows_even_after_an_interruption(score, tmp_path):
    (tmp_path / "in/0.txt").write_text("slow 1\ngap\nslow 2")
    after(75, stop)
    with pytest.raises(KeyboardInterrupt):
        score()
    Toy.seen.clear()
    done, rows = score()
    assert {"0.txt"} not in shown("scan")
    assert [row["file"] for row in rows].count("0.txt") == 2
    assert (done.skipped, done.omissions) == ([], [Omission(tmp_path / "in/0.txt", "a gap", 1.0, 2.0)])
    listed = (tmp_path / "out.csv.skipped.csv").read_text().splitlines()
    assert listed == ["path,cause,start,end,records", f"{tmp_path / 'in/0.txt'},a gap,1.0,2.0,"]


def test_the_header_outlives_a_first_file_that_breaks_off(score, tmp_path):
    (tmp_path / "in/0.txt").write_text("fast 1\n" * 50 + "corrupt")
    assert [row["row"] for row in score()[1]] == [str(n) for n in range(100)]


def test_two_runs_cannot_write_one_output(score):
    def second_run():
        with pytest.raises(InputError, match="another run"):
            score()

    after(50, second_run)
    assert len(score()[1]) == 120


def test_an_earlier_output_among_the_inputs_is_replaced_and_a_users_file_is_not(score, tmp_path):
    assert score(out="in/found.txt")[0].files == score(out="in/found.txt")[0].files == 6
    with pytest.raises(InputError, match="would be lost"):
        score(out="in/0.txt")


@pytest.mark.parametrize("change", ["input", "current input", "option"])
def test_stale_work_is_not_resumed(score, tmp_path, change):
    after(75, stop)
    with pytest.raises(KeyboardInterrupt):
        score()
    if change != "option":
        (tmp_path / ("in/0.txt" if change == "input" else "in/3.txt")).write_text("fast 1")
    done, rows = score(**{"digits": 2} if change == "option" else {})
    assert len(rows) == done.rows == (120 if change == "option" else 101)
    assert done.windows == {"input": 101, "current input": 41, "option": 120}[change]


def test_bad_jobs_lose_nothing(score, tmp_path, monkeypatch):
    score()
    earlier = (tmp_path / "out.csv").read_text()
    (tmp_path / "bad.txt").write_text("corrupt")
    (tmp_path / "empty").mkdir()
    for arguments, message in [
        ({"inputs": tmp_path / "bad.txt"}, "line 1: corrupt"),
        ({"inputs": tmp_path / "missing"}, "no such file"),
        ({"inputs": tmp_path / "empty"}, "no files ending in .txt"),
        ({"inputs": tmp_path / "bad.txt", "out": "bad.txt"}, "also an input"),
        ({"out": "out.csv.gz"}, "plain text"),
        ({"out": "model"}, "also an input"),
        ({"noise": 1}, "--noise is no option for predicting"),
    ]:
        with pytest.raises(InputError, match=message):
            score(**arguments)
    monkeypatch.setattr(ToyScanner, "skips_bad_files", False)
    with pytest.raises(InputError, match="corrupt"):
        score([tmp_path / "in", tmp_path / "bad.txt"])
    assert (tmp_path / "out.csv").read_text() == earlier and (tmp_path / "bad.txt").read_text() == "corrupt"


def test_memory_does_not_grow_with_a_file(score, tmp_path, monkeypatch):
    peaks = []
    for count in (500, 500, 5000):
        examples = ((None, np.full(16, 5, np.float32)) for _ in range(count))
        monkeypatch.setattr(ToyScanner, "scan", lambda *_, examples=examples: examples)
        tracemalloc.start()
        assert predict(tmp_path / "model", tmp_path / "in/0.txt", tmp_path / "o.csv").rows == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 100_000  # keeping the examples would take 800 kB


def test_a_vote_follows_the_majority_and_the_average_breaks_ties():
    scores = np.array([[[0.51, 0.49]], [[0.51, 0.49]], [[0.0, 1.0]]])
    assert combine(scores, "average", "softmax").argmax() == 1
    assert combine(scores, "vote", "softmax").argmax() == 0
    assert combine(scores[1:], "vote", "softmax").argmax() == 1
    assert (combine(scores, "vote", "multilabel") >= 0.5).tolist() == [[True, False]]
