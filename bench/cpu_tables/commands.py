"""Whole commands, each in a process of its own, on synthetic data."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import memory
import torch
from report import Row, megabytes, number
from synthetic import write_fasta, write_images, write_noise
from timing import time_call, time_in_turns
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

import fsconv
from cpu_tables import Run
from fsconv import training
from fsconv.data.audio.synthetic import write_calls, write_survey

SMALL_IMAGES = {
    "resize": 64,
    "kernels": 128,
    "kernel_size": 12,
    "pool_size": 4,
    "init": "random",
    "patience": 0,
}
ONE_EPOCH = {"epochs": 1, "holdout": 0, "device": "cpu"}


class Finished(NamedTuple):
    seconds: float
    peak_bytes: float
    output: str

    def cells(self) -> Row:
        return {"Seconds": number(self.seconds), "MB": megabytes(self.peak_bytes)}

    def windows_a_second(self) -> str:
        """As `predict` reports it, which leaves start-up out."""
        return number(float(re.search(r"(\d+) windows a second", self.output)[1]))


def fsconv_command(run: Run, *arguments: object) -> Finished:
    """Runs in the table's folder, with the same fsconv as this process."""
    command = [sys.executable, memory.__file__, "fsconv", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(Path(fsconv.__file__).parents[1])}
    start = partial(subprocess.run, command, cwd=run.folder, env=environment, capture_output=True, text=True)
    processes = []
    seconds = time_call(lambda: processes.append(start()))
    (process,) = processes
    if process.returncode:
        raise RuntimeError(f"fsconv {arguments[0]} failed: {process.stderr}")
    output, _, peak = process.stdout.rpartition("peak bytes:")
    return Finished(seconds, float(peak), output)


def flags(options: dict[str, object]) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def start_up(run: Run) -> Iterator[Row]:
    lines = ["--help", "train --help", "train --preset birdsong --help", "info"]
    for name, line in run.cases({f"`fsconv {line}`": line for line in lines}):
        call = partial(fsconv_command, run, *line.split())
        seconds = time_in_turns({name: call}, 0)[name]
        yield {"Command": name, **call()._replace(seconds=seconds).cells()}


def network_share(data: Path, preset: str, model: Path, options: dict[str, object]) -> float:
    """The share of an epoch that lies between the start of a forward pass and the end of its update."""
    starts: list[float] = []
    ends: list[float] = []

    def note_start(module: torch.nn.Module, inputs: object) -> None:
        if module.training and torch.is_grad_enabled() and len(starts) == len(ends):
            starts.append(time.perf_counter())

    with (
        register_module_forward_pre_hook(note_start),
        register_optimizer_step_post_hook(lambda *_: ends.append(time.perf_counter())),
    ):
        training.train(data, preset, model, quiet=True, **ONE_EPOCH, **options)
    return (sum(ends) - sum(starts[: len(ends)])) / (ends[-1] - starts[0])


def train(run: Run) -> Iterator[Row]:
    presets = {  # how to write so many items, what they are, how many are usual, and options
        "gene": (write_fasta, "sequences of 2,001 bases", 500, {}),
        "birdsong": (
            lambda folder, count: write_calls(folder, recordings=count),
            "recordings a class",
            6,
            {},
        ),
        "image": (write_images, "images", 300, SMALL_IMAGES),
    }
    for preset, (write, items, usual, options) in run.cases(presets):
        for count in run.size((usual, 10 * usual), smoke=(6,)):
            data = write(run.folder / f"{preset}-{count}", count)
            arguments = ["train", data, f"--preset={preset}", *flags(ONE_EPOCH | options)]
            finished = fsconv_command(run, *arguments, f"--out={data}.model")
            row = {"Preset": preset, "Data": f"{count:,} {items}", **finished.cells()}
            if count <= usual:
                share = network_share(data, preset, run.folder / f"{preset}.model", options)
                row["Network's share of the epoch"] = f"{share:.0%}"
            yield row


def trained(data: Path, preset: str, **options: object) -> Path:
    model = data.with_name(f"{data.name}.model")
    training.train(data, preset, model, quiet=True, **ONE_EPOCH, **options)
    return model


def score(run: Run, model: Path, inputs: Path) -> Finished:
    return fsconv_command(run, "predict", model, inputs, "--device=cpu", f"--out={inputs}.csv")


def predict(run: Run) -> Iterator[Row]:
    presets = {  # as in `train`
        "gene": (write_fasta, "sequences of 2,001 bases", 1000, {}),
        "image": (write_images, "images", 300, SMALL_IMAGES),
    }
    for preset, (write, items, usual, options) in run.cases(presets):
        model = trained(write(run.folder / preset, run.size(40, smoke=6)), preset, **options)
        for count in run.size((usual, 10 * usual), smoke=(6,)):
            finished = score(run, model, write(run.folder / f"{preset}-{count}", count))
            row = {"Preset": preset, "Input": f"{count:,} {items}", **finished.cells()}
            yield row | {"Windows a second": finished.windows_a_second()}


def scan(run: Run) -> Iterator[Row]:
    detectors = {  # width, top of the band in Hz, and the recordings' lengths in seconds
        "`--width 0.25`, 0 to 16 kHz": (0.25, 16_000, (600, 3600)),
        "Full width, 0 to 16 kHz": (1.0, 16_000, (600,)),
        "Full width, 0 to 5.4 kHz": (1.0, 5400, (60, 600)),
    }
    for index, (name, (width, top, lengths)) in enumerate(run.cases(detectors)):
        survey = write_survey(run.folder / f"survey-{index}", recordings=2, seconds=6)
        model = trained(survey, "birdsong", annotated=True, width=width, band=(0, top))
        for length in run.size(lengths, smoke=(3,)):
            finished = score(run, model, write_noise(run.folder / f"noise-{index}-{length}.wav", length))
            row = {"Detector": name, "Minutes of sound": f"{length / 60:g}", **finished.cells()}
            yield row | {"Rate": number(length / finished.seconds)}


def predict_dna(run: Run) -> Iterator[Row]:
    networks = {  # width, bases, and the numbers of sequences
        "`--width 0.125`, 64 bases": (0.125, 64, (10_000, 1_000_000)),
        "Full width, 251 bases": (1.0, 251, (2000, 20_000)),
    }
    for name, (width, length, counts) in run.cases(networks):
        data = write_fasta(run.folder / f"train-{length}", 40, length)
        model = trained(data, "gene", filters="9", width=width, strand="given")
        for count in run.size(counts, smoke=(6,)):
            finished = score(run, model, write_fasta(run.folder / f"input-{length}-{count}", count, length))
            row = {"Network": name, "Sequences": f"{count:,}", **finished.cells()}
            yield row | {"Sequences a second": finished.windows_a_second()}
