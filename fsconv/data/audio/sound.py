"""Reads any stretch of a sound file at any rate, without decoding the rest of it."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import soundfile
import soxr

from fsconv.data.errors import InputError

SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".w64", ".rf64")

# Decoded on each side of a stretch and thrown away. It covers the resampler's filter, and the
# frames that an MP3 decoder needs after a seek to refill its bit reservoir.
MARGIN_SECONDS = 0.25
MARGIN_SAMPLES = 256
MP3_TRAILER_BYTES = 8192  # room for the encoder's padding and for tags


@dataclass(frozen=True)
class Sound:
    """A sound file's header."""

    path: Path
    rate: int
    length: int  # samples per channel

    @classmethod
    def open(cls, path: Path) -> Sound:
        if not path.is_file():
            raise InputError("no such sound file", path)
        if path.stat().st_size == 0:
            raise InputError("the file is empty", path)
        try:
            with _open(path) as file:
                sound, mp3 = cls(path, file.samplerate, file.frames), file.format == "MP3"
            if mp3 and sound.length and _bytes_past_the_end(path) > MP3_TRAILER_BYTES:
                raise InputError(
                    f"this MP3 goes on past the {sound.seconds:.1f} s that can be read, as when a variable "
                    "bitrate comes with no length header; convert it to FLAC",
                    path,
                )
        except soundfile.LibsndfileError as error:
            raise InputError(f"not readable as sound: {error.error_string}", path) from error
        if sound.length == 0:
            raise InputError("the file is empty: it has a header and no samples", path)
        if sound.length == np.iinfo(np.int64).max:  # libsndfile's word for "unknown"
            raise InputError("the file states no length; it was cut short or never closed", path)
        return sound

    @property
    def seconds(self) -> float:
        return self.length / self.rate


def _open(path: Path) -> soundfile.SoundFile:
    return soundfile.SoundFile(os.fsencode(path))  # given text, it fails on a name that is not UTF-8


def _bytes_past_the_end(path: Path) -> int:
    """Without a length header libsndfile guesses from the first frame, and silently stops at its guess."""
    with open(path, "rb", buffering=0) as raw, soundfile.SoundFile(raw.fileno(), closefd=False) as file:
        file.seek(file.frames - 1)
        file.read()
        return path.stat().st_size - raw.tell()


class Decoder:
    """Keeps a sound file open: a freshly opened MP3 must be parsed from its beginning to find a place."""

    def __init__(self, sound: Sound) -> None:
        self.sound = sound

    @cached_property
    def _file(self) -> soundfile.SoundFile:
        return _open(self.sound.path)  # closes itself with the decoder

    def read(self, start: int, stop: int, rate: int) -> np.ndarray:
        """Samples start..stop of the recording resampled to `rate`: (channels, stop - start) float32.

        What lies before the recording's beginning or after its end is zero.
        """
        # Decoding begins at an instant that is a whole sample at both rates, so times never drift.
        own = self.sound.rate
        ticks = math.gcd(own, rate)
        margin = MARGIN_SECONDS + MARGIN_SAMPLES / min(own, rate)
        tick = max(0, math.floor((start / rate - margin) * ticks))
        samples = self._decode(tick * (own // ticks), math.ceil((stop / rate + margin) * own))
        if rate != own:
            samples = soxr.resample(samples, own, rate)
        skip = start - tick * (rate // ticks)
        lead = max(0, -skip)
        kept = samples[skip + lead : max(0, skip + stop - start)]
        out = np.zeros((samples.shape[1], stop - start), np.float32)
        out[:, lead : lead + len(kept)] = kept.T
        return out

    def _decode(self, start: int, stop: int) -> np.ndarray:
        """(samples, channels) at the file's own rate; shorter than asked for at the file's end."""
        start, stop = min(start, self.sound.length), min(stop, self.sound.length)
        try:
            self._file.seek(start)
            samples = self._file.read(stop - start, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            where = f"between {start / self.sound.rate:.1f} s and {stop / self.sound.rate:.1f} s"
            raise InputError(f"damaged {where}: {error.error_string}", self.sound.path) from error
        if not np.isfinite(samples).all():
            raise InputError("holds samples that are NaN or infinite", self.sound.path)
        return samples
