"""Reads any stretch of a sound file at any rate, and keeps account of the parts that cannot be read."""

from __future__ import annotations

import bisect
import math
import mmap
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import soundfile
import soxr

from fsconv.data.errors import InputError
from fsconv.data.omissions import Omission
from fsconv.fields.sound import mp3
from fsconv.fields.sound.wav import SAMPLE_BYTES, TRAILER_BYTES, WRAP, Wav

READABLE = (
    *(".wav", ".wave", ".bwf", ".w64", ".rf64", ".aif", ".aiff", ".aifc", ".au", ".caf"),
    *(".flac", ".ogg", ".oga", ".opus", ".mp3"),
)
# These are looked for too, so that they are named and do not vanish from a folder.
UNREADABLE = (
    *(".w4v", ".wac", ".zc", ".sud", ".dtg", ".wv", ".ape", ".tta", ".shn", ".alac", ".raw", ".pcm"),
    *(".m4a", ".m4b", ".aac", ".ac3", ".wma", ".amr", ".3gp", ".3ga", ".mp2", ".mka", ".spx", ".dsf"),
    *(".mp4", ".mov", ".webm", ".mkv", ".avi"),
)
SUFFIXES = READABLE + UNREADABLE

# Decoded on each side of a stretch and thrown away, to cover the resampler's filter.
MARGIN_SECONDS = 0.25
MARGIN_SAMPLES = 256
MP3_RESERVOIR_BYTES = 4096  # an MP3 frame may draw on frames this far before it
MP3_SLACK_SECONDS = 0.2  # the length of an MP3 with no length header is an estimate
PIECE_SECONDS = 0.25  # around damage, sound is kept or given up in pieces of this length
LOUDEST = 2.0**32  # some float files are scaled as integers; a larger sample is damage
UNKNOWN_LENGTH = 2**48  # libsndfile states more than this where the header states nothing
STREAM_STARTS = {"FLAC": rb"fLaC[\0\x80]\0\0\x22", "OGG": rb"OggS\0\x02\0{8}"}
LARGE_TAG = re.compile(rb"APETAGEX|^\0?(ID3|id3|LIST|iXML|axml|MARK|APPL|levl)")

UNREADABLE_CAUSE = "this format cannot be read; convert it to WAV or FLAC"
CUT_SHORT = "the file is cut short or damaged"
GOES_ON = "the file goes on past the length that it states; convert it to FLAC with ffmpeg"
LOST_FRAMES = "frames are lost here, so later times are not known; convert it with ffmpeg to scan the rest"
JOINED = "a second file is joined to the end of this one; split them"


@dataclass(frozen=True)
class Sound:
    """A sound file. Its rate and times are those that an editor shows, even if it is time-expanded."""

    path: Path
    rate: int
    length: int  # samples per channel that can be read
    expansion: int = 1  # how many times slower than life it plays
    lost_end: Omission | None = None  # what the file has, or should have, after those samples
    wrong_header: Wav | None = None  # set if libsndfile would stop before the samples do
    repair: mp3.Repair | None = None  # set if a copy is read, with silence for the lost frames

    @classmethod
    def open(cls, path: Path) -> Sound:
        if not path.is_file():
            raise InputError("no such sound file", path)
        if path.suffix.lower() in UNREADABLE:
            raise InputError(UNREADABLE_CAUSE, path)
        if path.stat().st_size == 0:
            raise InputError("the file is empty", path)
        try:
            with _open(path) as file:
                if not file.seekable():
                    raise InputError(f"{file.subtype_info} cannot be read; convert it to FLAC", path)
                if wav := Wav.inspect(path):
                    sound = _measure_wav(path, file, wav)
                elif file.format == "MP3" and (repair := mp3.repair(path)):
                    sound = _measure_repaired(path, file, repair)
                else:
                    sound = _measure(path, file)
        except soundfile.LibsndfileError as error:
            raise InputError(f"not readable as sound: {error.error_string}", path) from error
        if sound.length == 0:
            raise InputError("the file has a header and no samples that can be read", path)
        return sound

    @property
    def seconds(self) -> float:
        return self.length / self.rate

    @property
    def source(self) -> Path:
        """The file to decode."""
        return Path(self.repair.copy.name) if self.repair and self.repair.copy else self.path

    def _ending(self, cause: str, stated_length: int | None = None) -> Sound:
        end = None if stated_length is None else stated_length / self.rate
        return replace(self, lost_end=Omission(self.path, cause, self.seconds, end))


def _open(path: Path) -> soundfile.SoundFile:
    return soundfile.SoundFile(os.fsencode(path))  # given text, it fails on a name that is not UTF-8


def _measure_wav(path: Path, file: soundfile.SoundFile, wav: Wav) -> Sound:
    sound = Sound(path, file.samplerate, file.frames, wav.expansion)
    is_plain = file.subtype in SAMPLE_BYTES
    frame_bytes = file.channels * SAMPLE_BYTES.get(file.subtype, 1)
    if wav.found_bytes < wav.stated_bytes < WRAP - 1:  # the largest size stands for "unknown"
        return sound._ending(CUT_SHORT, wav.stated_bytes // frame_bytes if is_plain else None)
    if wav.found_bytes <= wav.stated_bytes + 1:  # one byte pads an odd size
        return sound
    if is_plain:
        return replace(sound, length=wav.found_bytes // frame_bytes, wrong_header=wav)
    return sound._ending(GOES_ON)


def _measure_repaired(path: Path, file: soundfile.SoundFile, repair: mp3.Repair) -> Sound:
    if repair.copy is None:
        first_loss, _ = repair.lost[0]
        length = min(int(first_loss * file.samplerate), file.frames)
        return Sound(path, file.samplerate, length)._ending(LOST_FRAMES)
    source = Path(repair.copy.name)
    with _open(source) as repaired:
        sound = _measure(source, repaired)
    lost_end = sound.lost_end and replace(sound.lost_end, path=path)
    return replace(sound, path=path, lost_end=lost_end, repair=repair)


def _measure(path: Path, file: soundfile.SoundFile) -> Sound:
    """Check the stated length by reading there."""
    stated = file.frames
    unread = _bytes_after(path, stated - 1)
    sound = Sound(path, file.samplerate, _readable_length(path, file) if unread is None else stated)
    if _has_second_stream(path, file.format):
        return sound._ending(JOINED)
    if stated > UNKNOWN_LENGTH:
        return sound._ending("the file states no length, so it may be cut short")
    if unread is None:
        is_estimate = file.format == "MP3" and stated - sound.length < MP3_SLACK_SECONDS * sound.rate
        return sound if is_estimate else sound._ending(CUT_SHORT, stated)
    if _was_shortened(file.extra_info):
        return sound._ending(CUT_SHORT)
    if unread > TRAILER_BYTES:
        following = np.fromfile(path, np.uint8, TRAILER_BYTES, offset=path.stat().st_size - unread)
        if not LARGE_TAG.search(following.tobytes()):
            return sound._ending(GOES_ON)
    return sound


def _was_shortened(log: str) -> bool:
    """libsndfile fits some formats' length to a file that is cut short, and says so only in its log."""
    sizes = re.findall(r"(?i)(?:form|riff|size) *: (\d+) \(should be (\d+)\)", log)
    return any(int(stated) > int(found) + 8 for stated, found in sizes) or "lacks an end-of-stream" in log


def _has_second_stream(path: Path, format: str) -> bool:
    if format not in STREAM_STARTS:
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return len(re.findall(STREAM_STARTS[format], content)) > 1


def _bytes_after(path: Path, place: int) -> int | None:
    """How much of the file is unread once the sample at `place` is decoded. None if it cannot be."""
    with open(path, "rb", buffering=0) as stored:
        try:
            with soundfile.SoundFile(stored.fileno(), closefd=False) as file:
                file.seek(place)
                return path.stat().st_size - stored.tell() if len(file.read(1)) else None
        except soundfile.LibsndfileError:
            return None


def _readable_length(path: Path, file: soundfile.SoundFile) -> int:
    """The first place that cannot be read, by bisection."""

    def fails(place: int) -> bool:
        nonlocal file
        try:
            file.seek(place)
            return not len(file.read(1))
        except soundfile.LibsndfileError:
            file = _open(path)  # a decoder stays broken after an error
            return True

    return bisect.bisect(range(min(file.frames, UNKNOWN_LENGTH)), False, key=fails)


class Decoder:
    """Keeps a sound file open: a freshly opened MP3 must be parsed from its beginning to find a place."""

    def __init__(self, sound: Sound) -> None:
        self.sound = sound
        self._file = _open(sound.source)  # closes itself with the decoder
        self._piece = math.ceil(PIECE_SECONDS * sound.rate)
        self._damaged: set[int] = set()  # numbers of pieces
        self._lead = 0  # samples to decode before a place that was sought
        if self._file.format == "MP3":
            self._lead = MP3_RESERVOIR_BYTES * sound.length // sound.path.stat().st_size

    def damage(self) -> list[tuple[float, float]]:
        """The damaged stretches that reading has met so far: (start, end) in seconds."""
        starts = sorted(piece for piece in self._damaged if piece - 1 not in self._damaged)
        stops = sorted(piece + 1 for piece in self._damaged if piece + 1 not in self._damaged)
        step, length = self._piece / self.sound.rate, self.sound.seconds
        return [(start * step, min(stop * step, length)) for start, stop in zip(starts, stops, strict=True)]

    def read(self, start: int, stop: int, rate: int) -> np.ndarray:
        """Samples start..stop of the recording resampled to `rate`: (channels, stop - start) float32.

        What is damaged, and what lies before the recording's beginning or after its end, is zero.
        """
        # Decoding begins at an instant that is a whole sample at both rates, so times never drift.
        own = self.sound.rate
        ticks = math.gcd(own, rate)
        margin = MARGIN_SECONDS + MARGIN_SAMPLES / min(own, rate)
        tick = max(0, math.floor((start / rate - margin) * ticks))
        samples = self._salvage(tick * (own // ticks), math.ceil((stop / rate + margin) * own))
        if rate != own:
            samples = soxr.resample(samples, own, rate)
        skip = start - tick * (rate // ticks)
        lead = max(0, -skip)
        kept = samples[skip + lead : max(0, skip + stop - start)]
        out = np.zeros((samples.shape[1], stop - start), np.float32)
        out[:, lead : lead + len(kept)] = kept.T
        return out

    def _salvage(self, start: int, stop: int) -> np.ndarray:
        """(samples, channels) at the file's own rate; shorter than asked for at the file's end."""
        start, stop = min(start, self.sound.length), min(stop, self.sound.length)
        if start < stop and (samples := self._decode(start, stop)) is not None:
            return samples
        samples = np.zeros((stop - start, self._file.channels), np.float32)
        for piece in range(start // self._piece, math.ceil(stop / self._piece)):
            left, right = max(start, piece * self._piece), min(stop, (piece + 1) * self._piece)
            if left == right:
                continue
            if (decoded := self._decode(left, right)) is None:
                self._damaged.add(piece)
            else:
                samples[left - start : right - start] = decoded
        return samples

    def _decode(self, start: int, stop: int) -> np.ndarray | None:
        """(stop - start, channels), or None if any of it is damaged."""
        file, sound = self._file, self.sound
        lost = sound.repair.lost if sound.repair else []
        if any(start / sound.rate < end and begin < stop / sound.rate for begin, end in lost):
            return None
        if sound.wrong_header:
            samples = sound.wrong_header.read(sound.path, file.subtype, file.channels, start, stop)
        else:
            first = max(0, start - self._lead)
            try:
                file.seek(first)
                samples = file.read(stop - first, dtype="float32", always_2d=True)[start - first :]
            except soundfile.LibsndfileError:
                samples = np.empty(0)
        # libsndfile closes up a hole in an Ogg stream, which would shift the times after it.
        is_whole = len(samples) == stop - start and "reports a hole" not in file.extra_info
        if is_whole and np.abs(samples).max() <= LOUDEST:  # not so for NaN
            return samples
        self._file = _open(sound.source)  # a decoder stays broken after an error
        return None
