import numpy as np
import pytest
import soundfile
from scipy import ndimage, signal

from fsconv.data.errors import InputError
from fsconv.fields.sound.sound import Sound
from fsconv.fields.sound.spectrogram import BIRDSONG, BLOCK, WINGBEAT, Image

RATE = BIRDSONG.rate


def image_of(tmp_path, samples, rate, spectrogram=BIRDSONG):
    soundfile.write(tmp_path / "a.wav", samples, rate, subtype="FLOAT")
    image = Image(Sound.open(tmp_path / "a.wav"), spectrogram)
    return image.cut(0, image.frames)


def chirp_in_noise(rate, seconds=2.0):
    time = np.arange(round(seconds * rate)) / rate
    noise = 0.003 * np.random.default_rng(0).standard_normal(len(time))
    return noise + 0.1 * signal.chirp(time, 500, seconds, 2200)


@pytest.mark.parametrize("spectrogram", [BIRDSONG, WINGBEAT])
def test_pixels_match_scipy(tmp_path, spectrogram):
    samples, size = chirp_in_noise(spectrogram.rate, 8), spectrogram.size
    pixels = image_of(tmp_path, samples, spectrogram.rate, spectrogram)
    stft = signal.stft(samples, nperseg=size, noverlap=size - spectrogram.hop)[2]
    level = 20 * np.log10(np.abs(stft[: spectrogram.bins, : pixels.shape[1]]))
    if spectrogram.noise == "time":
        noise = np.quantile(level, 0.5, axis=1, keepdims=True, method="higher")
    else:
        noise = ndimage.median_filter(level, (31, 1))
    expected = 2 * np.maximum(level - noise - spectrogram.threshold_db, 0)
    assert expected.max() > 60
    assert np.abs(pixels - expected).max() < 0.51  # rounding to a byte


@pytest.mark.parametrize("rate", [8000, RATE, 44100, 96000])
def test_a_tone_lands_in_its_bin_at_any_rate(tmp_path, rate):
    time = np.arange(2 * rate) / rate
    samples = 1e-3 * np.random.default_rng(0).standard_normal(len(time))
    samples += 0.2 * np.sin(2 * np.pi * 3015 * time) * (abs(time - 1) < 0.1)
    pixels = image_of(tmp_path, samples, rate)
    assert pixels[:, round(1 / BIRDSONG.frame_seconds)].argmax() == round(3015 * 512 / RATE)
    assert not pixels[int(rate / 2 * 512 / RATE) + 1 :].any()


def test_gain_and_channels_out_of_phase_change_nothing(tmp_path):
    samples = chirp_in_noise(RATE)
    mono = image_of(tmp_path, samples, RATE).astype(int)
    assert np.abs(image_of(tmp_path, np.stack([samples, -samples], 1) / 8, RATE) - mono).max() <= 1


def test_a_whistle_that_fills_the_clip_is_not_taken_for_noise(tmp_path):
    samples = 0.2 * np.sin(2 * np.pi * 100 / 512 * np.arange(RATE))
    samples += 0.003 * np.random.default_rng(0).standard_normal(RATE)
    assert (image_of(tmp_path, samples, RATE).argmax(0) == 100).all()


def test_a_click_after_one_hour_lands_within_one_hop(tmp_path):
    rate, click = 4410, 3600.7
    with soundfile.SoundFile(tmp_path / "long.wav", "w", rate, 1) as file:
        file.write(np.zeros(round(click * rate), np.int16))
        file.write(np.r_[30000, np.zeros(rate)].astype(np.int16))
    spectrogram = BIRDSONG.with_band(0, 1900)
    image = Image(Sound.open(tmp_path / "long.wav"), spectrogram)
    first = image.frames - 2 * BLOCK
    loudest = first + image.cut(first, image.frames).sum(0).argmax()
    assert abs(loudest * spectrogram.frame_seconds - click) <= spectrogram.frame_seconds


def test_cuts_agree_across_blocks_and_are_zero_outside(tmp_path):
    whole = image_of(tmp_path, chirp_in_noise(RATE, 9), RATE)
    image = Image(Sound.open(tmp_path / "a.wav"), BIRDSONG)
    padded = np.pad(whole, ((0, 0), (50, 50)))
    for start in (image.frames - 10, BLOCK - 20, -30):
        np.testing.assert_array_equal(image.cut(start, start + 46), padded[:, start + 50 :][:, :46])


@pytest.mark.parametrize("spectrogram", [BIRDSONG, WINGBEAT])
def test_silence_is_zero_and_a_few_samples_are_refused(tmp_path, spectrogram):
    assert not image_of(tmp_path, np.zeros(8000), 8000, spectrogram).any()
    with pytest.raises(InputError, match=r"a\.wav: too short"):
        image_of(tmp_path, np.ones(20), 8000, spectrogram)


@pytest.mark.parametrize("spectrogram", [BIRDSONG, WINGBEAT])
@pytest.mark.parametrize("band", [(0, 60), (20, 300), (1000, 8000), (20000, 120000)])
def test_a_band_is_covered_to_within_a_bin(spectrogram, band):
    result = spectrogram.with_band(*band)
    width = result.rate / result.size
    assert band[0] - width < result.band[0] <= band[0]
    assert band[1] <= result.band[1] < band[1] + width
    assert spectrogram.with_band(*spectrogram.band) == spectrogram


@pytest.mark.parametrize("band, cause", [((4000, 4100), "too narrow.*three pools"), ((900, 300), "upward")])
def test_a_bad_band_is_refused(band, cause):
    with pytest.raises(InputError, match=cause):
        BIRDSONG.with_band(*band)
