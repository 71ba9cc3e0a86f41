"""Decoding, spectrograms, and the scan of a long recording, on synthetic sound.

Run `pytest bench/test_audio.py -s`. Rates are seconds of sound a second.
"""

import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr
import torch
from test_commands import command

from fsconv import training
from fsconv.data.audio.sound import Decoder, Sound
from fsconv.data.audio.spectrogram import BIRDSONG, BLOCK, WINGBEAT
from fsconv.data.audio.synthetic import write_survey


def write_noise(path, seconds, rate=48000):
    second = (300 * np.random.default_rng(0).standard_normal(rate)).astype(np.int16)
    with soundfile.SoundFile(path, "w", rate, 1) as file:
        for _ in range(seconds):
            file.write(second)
    return path


def blocks(path, spectrogram):
    decoder = Decoder(Sound.open(path))
    for index in range(-(-spectrogram.frames(decoder.sound) // BLOCK)):
        spectrogram.block(decoder, index)


def whole_file(path, spectrogram):
    """The usual way: decode it all, resample, transform, and subtract a median."""
    samples, rate = soundfile.read(path, dtype="float32")
    samples = torch.from_numpy(soxr.resample(samples, rate, spectrogram.rate))
    taper = torch.hann_window(spectrogram.size)
    stft = torch.stft(samples, spectrogram.size, spectrogram.hop, window=taper, return_complex=True)
    level = stft[: spectrogram.bins].abs().log10()
    if spectrogram.noise == "time":
        return (level - level.median(1, keepdim=True).values).relu()
    padded = torch.nn.functional.pad(level.T, (15, 15), "reflect")
    return (level.T - padded.unfold(1, 31, 1).median(2).values).relu()


@pytest.mark.parametrize("seconds", [30, 300])
@pytest.mark.parametrize(
    "preset, ending",
    [("birdsong", ending) for ending in ("wav", "flac", "ogg", "mp3")] + [("wingbeat", "wav")],
)
def test_spectrogram(benchmark, race, tmp_path, preset, ending, seconds):
    path = write_noise(tmp_path / f"noise.{ending}", seconds)
    spectrogram = {"birdsong": BIRDSONG, "wingbeat": WINGBEAT}[preset]
    peers = {
        "decoding": lambda: soundfile.read(path, dtype="float32"),
        "whole file": lambda: whole_file(path, spectrogram),
    }
    times = race(lambda: blocks(path, spectrogram), peers)
    tracemalloc.start()
    blocks(path, spectrogram)
    benchmark.extra_info["peak_mb"] = peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    rates = ", ".join(f"{name} {seconds / time:.0f}" for name, time in times.items())
    print(f"\n{preset}, {seconds} s of {ending}: {rates}; {peak:.0f} MB")


@pytest.mark.parametrize("width, minutes", [(1, 10), (0.25, 10), (0.25, 60)])
def test_scan(benchmark, tmp_path, width, minutes):
    """`fsconv predict` with a detector over the default band, start-up included."""
    survey, model = write_survey(tmp_path / "survey", recordings=1, seconds=4), tmp_path / "model"
    options = {"annotated": True, "band": BIRDSONG.band, "width": width, "epochs": 1, "holdout": 0}
    training.train(survey, "birdsong", model, quiet=True, **options)
    path = write_noise(tmp_path / "long.wav", 60 * minutes)
    line = ["predict", model, path, "--out", tmp_path / "events.csv", "--quiet"]
    benchmark.extra_info["peak_mb"] = peak = benchmark.pedantic(command, line)[1]
    print(f"\nwidth {width}, {minutes} min: {60 * minutes / benchmark.stats['median']:.0f}; {peak:.0f} MB")
