import os
import sys

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from fsconv.data.audio.sound import Decoder, Sound
from fsconv.data.errors import InputError


def noise(seconds, rate, channels=1):
    return np.random.default_rng(0).uniform(-0.3, 0.3, (round(seconds * rate), channels)).astype(np.float32)


@pytest.fixture(scope="module")
def sounds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sounds")
    for rate in (8000, 22050, 44100, 47999):
        soundfile.write(folder / f"{rate}.wav", noise(3, rate, 2), rate, subtype="FLOAT")
    return [Sound.open(path) for path in sorted(folder.iterdir())]


@settings(max_examples=25)
@given(st.integers(0, 3), st.integers(-3000, 70000), st.integers(1, 9000))
def test_any_stretch_equals_that_of_the_whole_file_resampled(sounds, which, start, length):
    sound = sounds[which]
    whole = noise(3, sound.rate, 2)
    whole = whole if sound.rate == 22050 else soxr.resample(whole, sound.rate, 22050)
    expected = np.pad(whole, ((3000, 20000), (0, 0)))[start + 3000 :][:length].T
    np.testing.assert_allclose(Decoder(sound).read(start, start + length, 22050), expected, atol=2e-5)


@pytest.mark.parametrize("ending", ["wav", "flac", "ogg", "mp3", "aiff"])
def test_seeking_gives_the_samples_that_decoding_from_the_start_gives(tmp_path, ending):
    path = tmp_path / f"a.{ending}"
    soundfile.write(path, noise(4, 32000), 32000)
    whole, sound = soundfile.read(path, dtype="float32")[0], Decoder(Sound.open(path))
    for start in (0, 20011, 28000, 120000, 64000):
        np.testing.assert_allclose(sound.read(start, start + 8000, 32000)[0], whole[start:][:8000], atol=1e-5)


def test_unusable_files_are_named_with_the_cause(tmp_path):
    (tmp_path / "zero.wav").touch()
    (tmp_path / "text.wav").write_text("not sound")
    soundfile.write(tmp_path / "header.wav", np.zeros(0), 8000)
    soundfile.write(tmp_path / "nan.wav", np.full(100, np.nan), 8000, subtype="FLOAT")
    soundfile.write(tmp_path / "cut.flac", noise(4, 8000), 8000)
    (tmp_path / "cut.flac").write_bytes((tmp_path / "cut.flac").read_bytes()[:20000])
    causes = {
        "zero.wav": "empty",
        "text.wav": "not readable",
        "header.wav": "no samples",
        "nan.wav": "NaN",
        "cut.flac": "damaged",
        "gone.wav": "no such",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            Decoder(Sound.open(tmp_path / name)).read(0, 32000, 8000)


@pytest.mark.parametrize("mode", ["VARIABLE", "CONSTANT"])
def test_an_mp3_without_a_length_header_is_read_whole_or_refused(tmp_path, mode):
    path, samples = tmp_path / "a.mp3", noise(30, 32000)
    samples[32000:] = 0
    soundfile.write(path, samples, 32000, bitrate_mode=mode, compression_level=0.5)
    assert Sound.open(path).seconds == 30
    path.write_bytes(path.read_bytes().replace(b"Xing", bytes(4), 1).replace(b"Info", bytes(4), 1))
    if mode == "CONSTANT":
        assert 30 <= Sound.open(path).seconds < 30.2
    else:
        with pytest.raises(InputError, match="goes on past"):
            Sound.open(path)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8(tmp_path):
    soundfile.write(tmp_path / "a.wav", noise(1, 8000), 8000, subtype="FLOAT")
    path = (tmp_path / "a.wav").rename(tmp_path / os.fsdecode(b"m\xe9sange.wav"))
    np.testing.assert_array_equal(Decoder(Sound.open(path)).read(0, 8000, 8000), noise(1, 8000).T)
