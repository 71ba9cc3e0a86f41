"""The review loop: a clip and a picture of each detection, and the table in which a person judges them."""

import math
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import soundfile

from fsconv.data.errors import InputError
from fsconv.data.labels import is_missing
from fsconv.data.omissions import Omission
from fsconv.data.progress import progress
from fsconv.data.receipts import REVIEW_TABLE
from fsconv.data.table import Row, read_table, unguarded, with_decimal_marks, write_table
from fsconv.fields.sound.annotations import blame
from fsconv.fields.sound.detection import Event
from fsconv.fields.sound.sound import Sound
from fsconv.fields.sound.spectrogram import STEPS_PER_DB, Image, Spectrogram
from fsconv.fields.sound.survey import Call, Recording, Survey

COLUMNS = ("verdict", "label", "path", "start", "end")  # those that `train` reads
VERDICTS = {
    **dict.fromkeys(("right", "correct", "yes", "y", "true", "1", "1.0"), True),
    **dict.fromkeys(("wrong", "incorrect", "no", "n", "false", "0", "0.0"), False),
    "unsure": None,
}
LONGEST_CLIP = 1280  # frames, 10 s of bird song; a longer event is judged in parts
CONTEXT = 64  # frames on each side of an event
PEAK = 0.9  # of a clip's samples: most birds are too faint to judge as they were recorded
DARKEST_DB = 30  # above the noise, in a picture
CHECKED_BYTES = 2**16


def write_review(folder: Path, found: Sequence[tuple[Path, Sequence[Event]]], heard_as: Spectrogram) -> None:
    """Write a clip and a picture of each file's events, and their table with an empty `verdict`."""
    rows: list[Sequence[object]] = []
    for path, events in progress(found, "clips", unit="file"):
        image, checksum = Image(Sound.open(path), heard_as), _checksum(path)
        step = image.spectrogram.frame_seconds
        for event in _in_parts(events, LONGEST_CLIP * step):
            label = re.sub(r"\W+", "_", event.label)[:40]
            clip, picture = (f"{len(rows) + 1:05}_{label}{ending}" for ending in (".wav", ".png"))
            first = max(0, round(event.start / step) - CONTEXT)
            stop = min(image.frames, round(event.end / step) + CONTEXT)
            _write_sound(folder / clip, image, first * step, stop * step)
            _draw(folder / picture, image, first, stop, event)
            verdict_columns = "", event.label, path.absolute(), event.start, event.end
            rows.append((clip, picture, event.score, *verdict_columns, checksum))
    write_table(folder / REVIEW_TABLE, ("clip", "picture", "score", *COLUMNS, "checksum"), rows)


def _checksum(path: Path) -> str:
    """Of the middle of a file. The letters in front keep a spreadsheet from taking it for a number."""
    middle = np.fromfile(path, np.uint8, CHECKED_BYTES, offset=path.stat().st_size // 2)
    return f"crc{zlib.crc32(middle.tobytes()):08x}"


def _in_parts(events: Sequence[Event], longest: float) -> Iterator[Event]:
    for event in events:
        borders = np.linspace(event.start, event.end, math.ceil((event.end - event.start) / longest) + 1)
        yield from (event._replace(start=start, end=end) for start, end in pairwise(borders.tolist()))


def _write_sound(path: Path, image: Image, start: float, end: float) -> None:
    rate = image.sound.rate
    samples = image.decoder.read(round(start * rate), round(end * rate), rate)
    soundfile.write(os.fsencode(path), samples.T * (PEAK / (np.abs(samples).max() or 1)), rate)


def _draw(path: Path, image: Image, first: int, stop: int, event: Event) -> None:
    """The frames first..stop as the network sees them, with a line at each end of the event."""
    from fsconv.data.figures import caption, saved_figure  # matplotlib is slow to import

    step, (low, high) = image.spectrogram.frame_seconds, image.spectrogram.band
    extent = first * step, stop * step, low / 1000, high / 1000
    with saved_figure(path, 7, 3.5) as figure:
        figure.set_layout_engine("none")  # which would take longer than the drawing
        ax = figure.add_axes((0.09, 0.14, 0.88, 0.76))
        levels = image.cut(first, stop) / STEPS_PER_DB
        ax.imshow(levels, "Greys", aspect="auto", origin="lower", extent=extent, vmin=0, vmax=DARKEST_DB)
        ax.vlines([event.start, event.end], *extent[2:], color="tab:red", linewidth=1)
        title = f"{caption(event.label)} ({event.score:.2f}) in {caption(image.sound.path.name)}"
        ax.set(title=title, xlabel="seconds into the file", ylabel="kHz")


def is_review(path: Path) -> bool:
    """Whether the file is a table with the columns of a review."""
    try:
        next(read_table(path, dict.fromkeys(COLUMNS, ())), None)
    except InputError:
        return False
    return True


def read_review(path: Path, survey: Survey) -> None:
    """Add the right detections as calls, and the wrong ones as `rejected`. The files stay partly marked."""
    rows = with_decimal_marks(read_table(path, dict.fromkeys(COLUMNS, ())), ("start", "end"))
    verdicts = list(map(_verdict, rows))
    if verdicts.count(None) == len(rows):
        raise InputError("no row is marked; write right or wrong in the column verdict", path)

    @cache
    def recording_of(written: str, checksum: str) -> Recording:
        """Recorders at all sites write the same names, so a file that has moved must prove to be the one."""
        found = survey.locator.named(written, path)
        if checksum and found != Path(written) and checksum != _checksum(found):
            raise InputError(f"{written} is gone, and {found} is another recording; correct the column path")
        return survey.recording(found)

    for row, verdict in zip(rows, verdicts, strict=True):
        with blame(path, row.line):
            recording = recording_of(unguarded(row["path"]), row.get("checksum"))
            label = unguarded(row["label"] if verdict else row.get("label"))
            call = Call(label, row.number("start"), row.number("end"), columns=row.cells, detected=True)
            recording.check_times(call)
            if verdict:
                survey.mark(recording, call)
            elif verdict is not None:
                recording.rejected.append(replace(call, label=survey.classes.of(label) or ""))
            elif not recording.complete:  # it may be a call, so it must not become another row's background
                recording.unusable.append(call)
    if unmarked := verdicts.count(None):
        survey.omissions.append(Omission(path, "marked neither right nor wrong", records=unmarked))


def _verdict(row: Row) -> bool | None:
    text = row.get("verdict")
    if not is_missing(text) and text.casefold() not in VERDICTS:
        raise row.error(f"the verdict {text!r} is none of right, wrong and unsure")
    return VERDICTS.get(text.casefold())
