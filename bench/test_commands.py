"""Start-up, an epoch of `train`, and `predict`, on synthetic data of a usual size and of ten times that.

Run `pytest bench/test_commands.py -s`. Each command runs as a process, for its peak memory.
"""

import subprocess
import sys
import time

import numpy as np
import pytest
import soundfile
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook

from fsconv import training
from fsconv.data.audio.synthetic import RATE, write_calls, write_survey

# The kernel starts a child's peak memory at its parent's, so a small process starts the command.
LAUNCH = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "fsconv", *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""
IMAGE = {"resize": 64, "kernels": 128, "kernel_size": 12, "pool_size": 4, "init": "random", "patience": 0}


def command(*arguments):
    """The command's last line, and its peak resident memory in MB."""
    lines = subprocess.check_output(
        [sys.executable, "-c", LAUNCH, *map(str, arguments)], text=True
    ).splitlines()
    return lines[-2], int(lines[-1]) / 1e6


def write_fasta(folder, count, length=2001):
    folder.mkdir()
    rng = np.random.default_rng(0)
    for name in ("one", "other"):
        with open(folder / f"{name}.fasta", "wb") as file:
            for number in range(count // 2):
                bases = np.frombuffer(b"ACGT", np.uint8)[rng.integers(4, size=length)]
                file.write(b">%d\n%s\n" % (number, bases.tobytes()))
    return folder


def write_images(folder, count):
    rng = np.random.default_rng(0)
    for number in range(count):
        path = folder / "ab"[number % 2] / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize((160, 120)).save(path)
    return folder


def write_noise(path, seconds):
    rng = np.random.default_rng(0)
    with soundfile.SoundFile(path, "w", RATE, 1) as file:
        for _ in range(seconds):
            file.write(0.01 * rng.standard_normal(RATE))
    return path


@pytest.mark.parametrize("line", ["--help", "train --help", "train --preset birdsong --help", "info"])
def test_start_up(benchmark, line):
    arguments = [sys.executable, "-m", "fsconv", *line.split()]
    benchmark.pedantic(subprocess.run, (arguments,), {"stdout": subprocess.DEVNULL, "check": True}, rounds=3)
    benchmark.extra_info["peak_mb"] = peak = command(*line.split())[1]
    print(f"\nfsconv {line}: {benchmark.stats['median']:.2f} s, {peak:.0f} MB")


TRAINING = {
    "birdsong": (lambda folder, scale: write_calls(folder, recordings=6 * scale), {}),
    "gene": (lambda folder, scale: write_fasta(folder, 500 * scale), {}),
    "image": (lambda folder, scale: write_images(folder, 300 * scale), IMAGE),
}


@pytest.mark.parametrize("preset", TRAINING)
def test_epoch(benchmark, monkeypatch, tmp_path, preset):
    """The network's share of an epoch: from each forward pass to the end of its update."""
    write, options = TRAINING[preset]
    data, starts, ends = write(tmp_path / "data", 1), [], []
    build = training.Model.build

    def watched(model, member):
        net = build(model, member)
        net.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter()))
        return net

    monkeypatch.setattr(training.Model, "build", watched)
    options = options | {"epochs": 1, "holdout": 0, "device": "cpu", "quiet": True}
    with register_optimizer_step_post_hook(lambda *_: ends.append(time.perf_counter())):
        model = benchmark.pedantic(training.train, (data, preset, tmp_path / "model"), options)
    epoch = model.training["history"][0][0]["seconds"]
    share = sum(end - start for start, end in zip(starts, ends, strict=True)) / epoch
    benchmark.extra_info.update(epoch=epoch, network_share=share)
    whole = benchmark.stats["median"]
    print(f"\n{preset}: {len(ends)} steps in {epoch:.2f} s, {share:.1%} in the network; in all {whole:.1f} s")


@pytest.mark.parametrize("scale", [1, 10], ids=["usual", "tenfold"])
@pytest.mark.parametrize("preset", TRAINING)
def test_train_command(benchmark, tmp_path, preset, scale):
    write, options = TRAINING[preset]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    line = ["train", write(tmp_path / "data", scale), "--preset", preset, "--epochs=1", "--quiet", *flags]
    benchmark.extra_info["peak_mb"] = peak = benchmark.pedantic(
        command, (*line, "--out", tmp_path / "model")
    )[1]
    print(f"\n{preset}: {benchmark.stats['median']:.1f} s, {peak:.0f} MB")


@pytest.mark.parametrize("scale", [1, 10], ids=["usual", "tenfold"])
@pytest.mark.parametrize("preset", TRAINING)
def test_predict(benchmark, tmp_path, preset, scale):
    if preset == "birdsong":
        data, options = write_survey(tmp_path / "data", recordings=2, seconds=6), {"annotated": True}
        inputs = write_noise(tmp_path / "long.wav", 60 * scale)
    elif preset == "gene":
        data, options, inputs = (
            write_fasta(tmp_path / "data", 40),
            {},
            write_fasta(tmp_path / "in", 1500 * scale),
        )
    else:
        data, options, inputs = (
            write_images(tmp_path / "data", 40),
            IMAGE,
            write_images(tmp_path / "in", 300 * scale),
        )
    training.train(data, preset, tmp_path / "model", epochs=1, holdout=0, quiet=True, **options)
    line = ["predict", tmp_path / "model", inputs, "--out", tmp_path / "scores.csv", "--quiet"]
    last, peak = benchmark.pedantic(command, line)
    benchmark.extra_info["peak_mb"] = peak
    print(f"\n{preset}: {benchmark.stats['median']:.1f} s, {last.split('; ')[-1]}, {peak:.0f} MB")
