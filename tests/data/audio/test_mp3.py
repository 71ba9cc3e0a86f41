"""After lost frames, an MP3's sound is at its true time or is not used."""

import numpy as np
import pytest
import soundfile

from fsconv.fields.sound.sound import Decoder, Sound

CLICKS = [0.5, 3.0, 5.5]  # seconds
DAMAGE = {
    "zeroed": lambda size: bytes(size),
    "garbled": lambda size: np.random.default_rng(0).bytes(size),
    "cut out": lambda size: b"",
}


def write(path, rate, mode):
    samples = np.random.default_rng(0).normal(0, 0.01, 6 * rate)
    for time in CLICKS:
        samples[int(time * rate) :][: rate // 20] += 0.5 * np.sin(np.arange(rate // 20) * 0.5)
    soundfile.write(path, samples, rate, bitrate_mode=mode, compression_level=0.5)
    return path.read_bytes()


def damaged(content, how, *shares):
    size = len(content) // 25 + 7
    for share in reversed(shares):
        start = int(share * len(content))
        content = content[:start] + DAMAGE[how](size) + content[start + size :]
    return content


def heard(path):
    """The sound, the times of its clicks, and its damaged stretches."""
    sound = Sound.open(path)
    decoder = Decoder(sound)
    loud = np.flatnonzero(np.abs(decoder.read(0, sound.length, sound.rate)[0]) > 0.3) / sound.rate
    return sound, loud[np.diff(loud, prepend=-1) > 0.2].tolist(), decoder.damage()


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize(("rate", "mode"), [(44100, "CONSTANT"), (32000, "VARIABLE"), (11025, "VARIABLE")])
def test_one_loss(tmp_path, rate, mode, how):
    path = tmp_path / "a.mp3"
    path.write_bytes(damaged(write(path, rate, mode), how, 0.3))
    sound, clicks, [(start, end)] = heard(path)
    assert clicks == pytest.approx(CLICKS, abs=0.002)
    assert (sound.path, sound.seconds, sound.lost_end) == (path, 6, None)
    assert 1 <= start < 1.9 < end < 2.6


@pytest.mark.parametrize("has_count", [True, False])
def test_two_losses_at_a_constant_bitrate(tmp_path, has_count):
    path = tmp_path / "a.mp3"
    content = write(path, 44100, "CONSTANT")
    content = content if has_count else content.replace(b"Info", bytes(4), 1)
    path.write_bytes(content)
    _, whole, _ = heard(path)
    path.write_bytes(damaged(content, "garbled", 0.3, 0.7))
    _, clicks, damage = heard(path)
    assert clicks == pytest.approx(whole, abs=0.002) and len(damage) == 2


@pytest.mark.parametrize("shares, kept", [((0.3, 0.7), 1.0), ((0.3,), 0.8)])
def test_the_scan_ends_at_a_loss_of_unknown_length(tmp_path, shares, kept):
    path = tmp_path / "a.mp3"
    content = damaged(write(path, 32000, "VARIABLE"), "zeroed", *shares)
    path.write_bytes(content[: int(kept * len(content))])
    sound, clicks, _ = heard(path)
    assert clicks == pytest.approx(CLICKS[:1], abs=0.002)
    assert 1.4 < sound.lost_end.start < 1.9 and "frames are lost" in sound.lost_end.cause


def test_tags_between_frames_are_no_loss(tmp_path):
    path = tmp_path / "a.mp3"
    content = write(path, 32000, "CONSTANT").replace(b"Info", bytes(4), 1)
    tagged = b"ID3\3\0\0\0\0\1\0" + bytes(128) + content + b"TAG" + bytes(125)
    path.write_bytes(2 * tagged)
    sound, clicks, damage = heard(path)
    assert (len(clicks), damage, sound.lost_end) == (6, [], None)
