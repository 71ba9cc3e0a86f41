"""The wingbeat preset on the paper's input: 0 to 300 Hz in 307 rows, with harmonics about 25 Hz apart."""

import csv

import numpy as np
import pytest
import soundfile

from fsconv import training
from fsconv.data.errors import InputError
from fsconv.fields.sound.sound import Sound
from fsconv.fields.sound.spectrogram import HUMMINGBIRD, Image

BIN_HZ = 1000 / 1024


def write_comb(path, beat, seed, rate=2000, seconds=20):
    """Synthetic: the harmonics to 300 Hz of a wingbeat that wavers by 1%, in noise."""
    rng = np.random.default_rng(seed)
    time = np.arange(seconds * rate) / rate
    wavering = 1 + 0.01 * np.sin(2 * np.pi * (rng.uniform(0.2, 0.5) * time + rng.random()))
    phase = 2 * np.pi * beat * np.cumsum(wavering) / rate
    comb = sum(np.sin(number * phase + rng.uniform(0, 7)) for number in range(1, int(300 / beat) + 1))
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, 0.01 * comb + 0.01 * rng.standard_normal(len(time)), rate)
    return path


@pytest.mark.parametrize("rate", [2000, 44100])
def test_every_harmonic_outlasts_the_noise_removal(tmp_path, rate):
    image = Image(Sound.open(write_comb(tmp_path / "a.wav", 25, 0, rate, seconds=8)), HUMMINGBIRD)
    decibels = image.cut(0, image.frames).mean(1) / 2
    assert len(decibels) == 307
    assert HUMMINGBIRD.band == pytest.approx((0, 300), abs=0.5)
    harmonics = np.arange(25, 300, 25)
    assert decibels[np.rint(harmonics / BIN_HZ).astype(int)].min() > 6
    assert decibels[np.rint((harmonics + 12.5) / BIN_HZ).astype(int)].max() < 1


@pytest.mark.parametrize("beat", [25, 40])
def test_the_design_finds_the_spacing_of_the_harmonics(tmp_path, beat):
    for seed in range(4):
        write_comb(tmp_path / "data" / "bird" / f"{seed}.wav", beat + 0.1 * (seed - 1.5), seed)
    design = training.design(
        tmp_path / "data", "wingbeat", tmp_path / "out", animal="hummingbird", quiet=True
    )
    first = np.array(design.layers[0].offsets)
    harmonics = first[:, 0] * BIN_HZ / beat
    assert 1 in harmonics.round()
    assert np.abs(harmonics - harmonics.round()).max() * beat < 1.5  # Hz: no tap lies between two harmonics


def test_a_model_tells_two_beats_apart_and_keeps_its_input(tmp_path):
    for seed in range(4):
        for label, beat in {"slow": 25, "fast": 33}.items():
            write_comb(tmp_path / "data" / label / f"{seed}.wav", beat + 0.2 * seed, beat + seed, seconds=10)
    options = {"animal": "hummingbird", "width": 0.03, "epochs": 12, "lr": 3e-3, "dropout": 0, "quiet": True}
    out = tmp_path / "model.safetensors"
    training.train(tmp_path / "data", "wingbeat", out, holdout=0, **options)
    model = training.load_model(out)
    assert model.pipeline.size == (307, 49)
    assert model.pipeline.fit.spectrogram.band == pytest.approx((0, 300), abs=0.5)
    for label, beat in {"slow": 25.3, "fast": 33.3}.items():
        write_comb(tmp_path / "new" / f"{label}.wav", beat, 99, seconds=10)
    training.predict(out, tmp_path / "new", tmp_path / "labels.csv", quiet=True)
    with open(tmp_path / "labels.csv", newline="") as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["fast", "slow"]
    with pytest.raises(InputError, match="--animal"):
        training.train(tmp_path / "data", "wingbeat", tmp_path / "b", init=out, animal="insect", quiet=True)
