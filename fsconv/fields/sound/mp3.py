"""Where an MP3 file has lost frames.

An MP3 has no time stamps, and a decoder passes over whatever is no frame. So all sound after a loss would be
heard too early. Where the file shows how many frames were lost, a copy with that many silent frames in their
place has the right times.
"""

import itertools
import mmap
import re
import tempfile
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

from fsconv.fields.sound.wav import TAGS

_KILOBITS_MPEG1 = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_KILOBITS_MPEG2 = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_RATES_MPEG1 = (44100, 48000, 32000)
_RATE_DIVISORS = {0b11: 1, 0b10: 2, 0b00: 4}  # by the header's version: MPEG 1, 2 and 2.5
_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")  # how a frame of layer III begins
_ID3 = re.compile(rb"ID3[\2-\4]\0.([\0-\x7f]{4})", re.DOTALL)
# An encoder's first frame holds no sound, and may state the number of frames after it.
_FRAME_COUNT = re.compile(rb"(?:Xing|Info)\0\0\0[\1\3\5\7\x09\x0b\x0d\x0f](....)", re.DOTALL)
_CONVINCING_RUN = 4  # frames in a row; fewer may be chance
_MOST_LOST = 10  # frames for each one that is left; a higher count is itself damage
_MARGIN_SECONDS = 0.1  # around a loss: the encoder's delay, and frames that draw on the lost ones


class _Frame(NamedTuple):
    size: int  # bytes
    mean_size: float  # at its bitrate; some frames have a byte of padding
    seconds: float


class _Run(NamedTuple):
    """Frames that follow each other without a break. Positions count bytes."""

    start: int
    last_start: int  # of its last frame, in which any damage after the run begins
    end: int
    frames: int
    mean_sizes: set[float]  # one, if the bitrate is constant


class Repair(NamedTuple):
    """What can be made of a file that has lost frames."""

    copy: IO[bytes] | None  # a temporary file; None if the losses' lengths are not known
    lost: list[tuple[float, float]]  # (start, end) in seconds; without a copy, only the first start holds


def repair(path: Path) -> Repair | None:
    """None if the file has lost no frames in its middle."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        runs = list(_runs(content))
        if len(runs) < 2:
            return None
        count = _FRAME_COUNT.search(content[runs[0].start : runs[0].start + 64])
        stated = int.from_bytes(count[1], "big") + 1 if count else None
        if stated is not None and runs[0].frames >= stated:  # what follows is another file
            return None
        end = runs[-1].end
        ends_whole = end == len(content) or content[end : end + 16].startswith(TAGS)
        header = content[runs[0].last_start : runs[0].last_start + 4]
        frame = _frame(header[:3])
        assert frame is not None
        lost_frames = _lost_frames(runs, stated if ends_whole else None)
        lost = _stretches(runs, lost_frames or [0], frame.seconds)
        if lost_frames is None:
            return Repair(None, lost)

        without_checksum = bytes([header[0], header[1] | 1, *header[2:]])
        silent_frame = without_checksum.ljust(frame.size, b"\0")
        copy = tempfile.NamedTemporaryFile(suffix=".mp3")  # noqa: SIM115
        with memoryview(content) as view:
            for run, frames in zip(runs, lost_frames, strict=False):
                copy.write(view[run.start : run.last_start])
                copy.writelines(itertools.repeat(silent_frame, frames))
            copy.write(view[runs[-1].start :])
        copy.flush()
        return Repair(copy, lost)


def _lost_frames(runs: Sequence[_Run], stated: int | None) -> list[int] | None:
    """How many frames belong between each two runs, counting the last of the earlier run."""
    kept = sum(run.frames - 1 for run in runs) + 1
    missing = None if stated is None else stated - kept
    if len(runs) == 2 and missing is not None:
        return [missing] if 0 < missing <= _MOST_LOST * kept else None
    # At a constant bitrate, bytes that were overwritten in place still show how many frames they were.
    size, *other_sizes = set().union(*(run.mean_sizes for run in runs))
    gaps = [later.start - run.last_start for run, later in itertools.pairwise(runs)]
    counts = [round(gap / size) for gap in gaps]
    are_whole = all(abs(gap - count * size) < 2 for gap, count in zip(gaps, counts, strict=True))
    return counts if are_whole and not other_sizes and missing in (None, sum(counts)) else None


def _stretches(runs: Sequence[_Run], lost_frames: Sequence[int], seconds: float) -> list[tuple[float, float]]:
    stretches, frames = [], 0
    for run, lost in zip(runs, lost_frames, strict=False):
        frames += run.frames - 1
        start = max(0.0, (frames - 1) * seconds - _MARGIN_SECONDS)
        frames += lost
        stretches.append((start, frames * seconds + _MARGIN_SECONDS))
    return stretches


def _runs(content: mmap.mmap) -> Iterator[_Run]:
    position = _after_tags(content, 0)
    while found := _SYNC.search(content, position):
        run = _run_from(content, found.start())
        if run.frames >= _CONVINCING_RUN:
            yield run
            position = run.end
        else:
            position = found.start() + 1


def _run_from(content: mmap.mmap, start: int) -> _Run:
    last_start = end = position = start
    frames, mean_sizes = 0, set()
    while frame := _frame(content[position : position + 3]):
        last_start, end = position, position + frame.size
        frames += 1
        mean_sizes.add(frame.mean_size)
        position = _after_tags(content, end)
    return _Run(start, last_start, end, frames, mean_sizes)


def _after_tags(content: mmap.mmap, position: int) -> int:
    """Tags lie between the frames of files that were joined, and take no time."""
    while content[position : position + 1] in (b"T", b"I"):
        if content[position : position + 3] == b"TAG":
            position += 128
        elif tag := _ID3.match(content[position : position + 10]):
            position += 10 + sum(digit << 7 * place for place, digit in enumerate(reversed(tag[1])))
        else:
            break
    return position


@lru_cache(maxsize=1024)
def _frame(header: bytes) -> _Frame | None:
    """The frame that begins with these three bytes, if any does."""
    if len(header) < 3 or not _SYNC.match(header):
        return None
    divisor = _RATE_DIVISORS[header[1] >> 3 & 0b11]
    bitrate_code, rate_code, padding = header[2] >> 4, header[2] >> 2 & 0b11, header[2] >> 1 & 1
    if bitrate_code in (0, 15) or rate_code == 3:
        return None
    kilobits = (_KILOBITS_MPEG1 if divisor == 1 else _KILOBITS_MPEG2)[bitrate_code - 1]
    samples, rate = 1152 if divisor == 1 else 576, _RATES_MPEG1[rate_code] // divisor
    mean_size = 125 * kilobits * samples / rate
    return _Frame(int(mean_size) + padding, mean_size, samples / rate)
