import csv
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fsconv.cli import main
from fsconv.cli.parser import parse
from fsconv.fields.registry import PRESETS

SMALL = [
    "--preset",
    "gene",
    "--width",
    "0.1",
    "--strand",
    "given",
    "--dropout",
    "0",
    "--jitter",
    "0",
    "--no-norm",
]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Two FASTA files in `data`, one rich in A and one in C, with the working folder above them."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    rng = np.random.default_rng(0)
    for name in "AC":
        sequences = ("".join(rng.choice(list(name * 4 + "ACGT"), 128)) for _ in range(30))
        (tmp_path / f"data/{name}.fasta").write_text(
            "".join(f">{name}{i}\n{s}\n" for i, s in enumerate(sequences))
        )
    return tmp_path


def test_help_waits_for_no_heavy_import():
    code = (
        "import sys; from fsconv.cli import main\n"
        "for argv in ['--help'], ['train', '--help'], ['predict', '--help']:\n"
        "    try: main(argv)\n"
        "    except SystemExit: pass\n"
        "sys.exit(' '.join({'torch', 'numpy', 'scipy', 'matplotlib'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and "evaluate" in done.stdout


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("command", ["shapes", "train", "evaluate"])
def test_each_preset_lists_its_options(capsys, command, preset):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--preset", preset, "--help"])
    assert f"the {preset} preset" in capsys.readouterr().out


def test_from_files_to_answers(folder, capsys):
    assert main(["shapes", "data", "--preset", "gene", "--dfmax", "5", "--out", "shapes"]) == 0
    assert {path.name for path in (folder / "shapes").glob("[!.]*")} == {"shapes.json", "shapes.png"}
    assert (
        main(
            ["train", "data/A.fasta", *SMALL, "data/C.fasta", "--epochs", "12", "--lr", "0.01", "--out", "m"]
        )
        == 0
    )
    assert "held out: 100.0% of 12 sequences right" in capsys.readouterr().out
    assert main(["info", "m"]) == 0
    assert "A, C" in capsys.readouterr().out
    assert main(["predict", "--out", "scores.csv", "--quiet", "m", "data"]) == 0
    with open("scores.csv") as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["A"] * 30 + ["C"] * 30
    sweep = ["--sweep", "lr=0.01,0.001", "--sweep", "dfmax=3/5,7", "--only-folds", "1", "--epochs", "1"]
    assert main(["evaluate", "data", *SMALL, *sweep, "--out", "found"]) == 0
    assert "shaped+lr=0.01+dfmax=3 - 9+lr=0.001" in capsys.readouterr().out


def test_info_says_what_runs_where(capsys):
    assert main(["info"]) == 0
    assert "C++ kernels" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train nowhere --preset gene --out m", "nowhere: no such file or folder"),
        ("train data --preset gene --out m --epochs many", "--epochs many: expected a whole number"),
        ("train data --preset gene --out data/A.fasta/m", "not a folder that can be written to"),
        ("train data --preset gene --out m --cache data/A.fasta", "data/A.fasta: File exists"),
        ("evaluate data --preset gene --out data/A.fasta", "not a folder that can be written to"),
        ("evaluate data --preset gene --out o --sweep lr", "expected NAME=A,B"),
        ("evaluate data --preset gene --out o --filters shaped,3x3", "--filters 3x3: expected"),
        ("predict data/A.fasta data --out s.csv", "data/A.fasta: this is not an fsconv model file"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(folder, capsys, line, message):
    assert main(line.split()) == 2
    error = capsys.readouterr().err
    assert error.startswith("fsconv: error: ") and message in error and error.count("\n") == 1
    assert [path.name for path in folder.iterdir()] == ["data"]


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_under_torchrun_train_the_model_that_one_does(folder):
    # 48 sequences in batches of 47: uneven shares, accumulation, and a last batch too small to go round.
    options = "--optimizer sgd --lr 0.05 --epochs 3 --batch 47 --micro-batch 10 --filters 5 --device cpu"
    job = ["train", "data", *SMALL, *options.split()]
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    done = subprocess.run(
        [sys.executable, *launch, "-m", "fsconv", *job, "--out", "two"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("held out:") == 1
    assert main([*job, "--out", "one"]) == 0
    torch.testing.assert_close(load_file("two"), load_file("one"))


@pytest.mark.parametrize("line", ["train data --preset gene", "train data --preset fish --out m", "fly"])
def test_a_faulty_command_line_gets_one_line(capsys, line):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    (error,) = capsys.readouterr().err.splitlines()
    assert error.startswith("fsconv: error: ") and error.endswith("--help")


def test_folders_of_background_add_up():
    line = "train data --preset birdsong --background wind,rain --out model --background road"
    assert parse(line.split())["background"] == ["wind", "rain", "road"]
