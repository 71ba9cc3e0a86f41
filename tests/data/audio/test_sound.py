import os
import struct
import sys

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from fsconv.data.errors import InputError
from fsconv.fields.sound.sound import Decoder, Sound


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
    soundfile.write(tmp_path / "gsm.wav", np.zeros(8000), 8000, subtype="GSM610")
    (tmp_path / "joined.wav").write_bytes(2 * saved(tmp_path / "joined.wav", 1)[0])
    (tmp_path / "phone.m4a").write_text("x")
    causes = {
        "zero.wav": "empty",
        "text.wav": "not readable",
        "header.wav": "no samples",
        "joined.wav": "not readable",
        "gsm.wav": "convert it",
        "phone.m4a": "convert it",
        "gone.wav": "no such",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            Sound.open(tmp_path / name)


@pytest.mark.parametrize("mode", ["VARIABLE", "CONSTANT"])
def test_an_mp3_without_a_length_header_is_read_whole_or_reported(tmp_path, mode):
    path, samples = tmp_path / "a.mp3", noise(30, 32000)
    samples[32000:] = 0
    soundfile.write(path, samples, 32000, bitrate_mode=mode, compression_level=0.5)
    assert Sound.open(path).seconds == 30
    path.write_bytes(path.read_bytes().replace(b"Xing", bytes(4), 1).replace(b"Info", bytes(4), 1))
    if mode == "CONSTANT":
        assert 30 <= Sound.open(path).seconds < 30.2 and Sound.open(path).lost_end is None
    else:
        assert "goes on past" in Sound.open(path).lost_end.cause


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8(tmp_path):
    soundfile.write(tmp_path / "a.wav", noise(1, 8000), 8000, subtype="FLOAT")
    path = (tmp_path / "a.wav").rename(tmp_path / os.fsdecode(b"m\xe9sange.wav"))
    np.testing.assert_array_equal(Decoder(Sound.open(path)).read(0, 8000, 8000), noise(1, 8000).T)


def saved(path, seconds=10, **options):
    """Write noise at 8 kHz. Returns the file's bytes, and its samples as libsndfile decodes them."""
    soundfile.write(path, noise(seconds, 8000, options.pop("channels", 1)), 8000, **options)
    return path.read_bytes(), soundfile.read(path, dtype="float32", always_2d=True)[0].T


def chunk(name, content):
    return name + struct.pack("<I", len(content)) + content + bytes(len(content) % 2)


def with_data_size(content, size):
    at = content.index(b"data") + 4
    return (
        content[:4]
        + struct.pack("<I", at + size - 4)
        + content[8:at]
        + struct.pack("<I", size)
        + content[at + 4 :]
    )


@pytest.mark.parametrize("stated", [0, 9600])
@pytest.mark.parametrize("format", ["WAV", "WAVEX"])
@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_a_wav_with_a_stale_header_is_read_whole(tmp_path, subtype, format, stated):
    path = tmp_path / "a.wav"
    content, whole = saved(path, 3, channels=2, subtype=subtype, format=format)
    path.write_bytes(with_data_size(content, stated))
    sound = Sound.open(path)
    assert (sound.seconds, sound.lost_end) == (3, None)
    np.testing.assert_array_equal(Decoder(sound).read(5001, 24000, 8000), whole[:, 5001:])


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_wav_over_4_gib(tmp_path, wrapped):
    path, size = tmp_path / "a.wav", 2**32 + 16000
    content, whole = saved(path, 1)
    with open(path, "wb") as file:  # all but its ends is a hole, which takes no room on the disk
        file.write(content[:40] + struct.pack("<I", 16000 if wrapped else 2**32 - 1))
        file.seek(44 + 2**32)
        file.write(content[44:] + chunk(b"guan", b"TE: 10\n") * wrapped)
    sound = Sound.open(path)
    assert (sound.length, sound.expansion) == (size // 2, 10 if wrapped else 1)
    np.testing.assert_array_equal(Decoder(sound).read(sound.length - 8000, sound.length, 8000), whole)


@pytest.mark.parametrize(
    "ending, trailer",
    [
        ("wav", chunk(b"LIST", bytes(11)) + chunk(b"iXML", bytes(50000))),
        ("wav", b"ID3" + bytes(50000)),
        ("mp3", b"APETAGEX" + bytes(50000)),
        ("flac", b"TAG" + bytes(125)),
        *((ending, b"") for ending in ("ogg", "aiff", "w64", "rf64", "au", "caf")),
    ],
    ids=lambda value: str(value[:4]),
)
def test_a_whole_file_with_or_without_tags_has_no_lost_end(tmp_path, ending, trailer):
    path = tmp_path / f"a.{ending}"
    path.write_bytes(saved(path)[0] + trailer)
    sound = Sound.open(path)
    assert (sound.seconds, sound.lost_end) == (10, None)


@pytest.mark.parametrize("ending", ["wav", "flac", "ogg", "mp3", "aiff", "w64", "rf64", "au"])
def test_a_cut_file_gives_its_sound_and_says_where_it_ends(tmp_path, ending):
    path = tmp_path / f"a.{ending}"
    content, whole = saved(path)
    path.write_bytes(content[: len(content) * 3 // 4])
    sound = Sound.open(path)
    assert 5 < sound.lost_end.start == sound.seconds < 7.6 and sound.lost_end.end in (10, None)
    decoder = Decoder(sound)
    np.testing.assert_allclose(decoder.read(0, sound.length, 8000), whole[:, : sound.length], atol=1e-6)
    assert decoder.damage() == []


@pytest.mark.parametrize("ending", ["flac", "ogg", "mp3", "rf64"])
def test_a_second_file_joined_to_the_first_is_reported(tmp_path, ending):
    path = tmp_path / f"a.{ending}"
    path.write_bytes(2 * saved(path)[0])
    lost = Sound.open(path).lost_end
    assert (lost.start, lost.end) == (10, None)


@pytest.mark.parametrize("stated", [0, 5, 20])
def test_a_flac_that_states_a_wrong_length(tmp_path, stated):
    path = tmp_path / "a.flac"
    content, _ = saved(path)
    path.write_bytes(content[:22] + struct.pack(">I", 8000 * stated) + content[26:])
    assert Sound.open(path).lost_end.start == pytest.approx(5 if stated == 5 else 10, abs=1e-3)


@pytest.mark.parametrize("ending, options", [("flac", {}), ("ogg", {}), ("wav", {"subtype": "FLOAT"})])
def test_damage_costs_only_the_sound_around_it(tmp_path, ending, options):
    path = tmp_path / f"a.{ending}"
    content, whole = saved(path, 30, **options)
    middle = len(content) // 2
    path.write_bytes(content[:middle] + b"\xff" * 64 + content[middle + 64 :])  # NaN, as floats
    decoder = Decoder(Sound.open(path))
    samples = np.hstack([decoder.read(start, start + 80000, 8000) for start in (0, 80000, 160000)])
    ((start, end),) = decoder.damage()
    assert 11 < start < end < 19
    whole[:, round(8000 * start) : round(8000 * end)] = 0
    np.testing.assert_allclose(samples, whole, atol=1e-6)


def test_seeking_in_an_mp3_of_the_lowest_bitrate(tmp_path):
    path = tmp_path / "a.mp3"
    soundfile.write(path, noise(12, 16000), 16000, bitrate_mode="CONSTANT", compression_level=0.99)
    whole, decoder = soundfile.read(path, dtype="float32")[0], Decoder(Sound.open(path))
    for start in range(0, 180000, 17011):
        np.testing.assert_allclose(
            decoder.read(start, start + 4000, 16000)[0], whole[start:][:4000], atol=1e-5
        )
