"""Readers of label tables, Raven selection tables and Audacity label tracks."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

from fsconv.data.audio.survey import Call, Recording, Survey
from fsconv.data.errors import InputError
from fsconv.data.files import open_text
from fsconv.data.table import Row, read_table

LABELS = ("species", "annotation", "common name", "species code", "class", "call type", "tags", "tag")
BOUNDS = {"low": ("low freq (hz)", "low freq", "low hz"), "high": ("high freq (hz)", "high freq", "high hz")}
CSV_PATH = {"path": ("file", "filename", "file name", "filepath", "file path", "sound files", "audio")}
CSV_OPTIONAL = {
    "recording": (),
    "start": (
        "start (s)",
        "start time",
        "start time (s)",
        "start sec",
        "begin",
        "begin time",
        "onset",
        "onset s",
    ),
    "end": ("end (s)", "end time", "end time (s)", "end sec", "stop", "stop time", "offset", "offset s"),
    **BOUNDS,
}
RAVEN_TIMES = {"Begin Time (s)": ("begin time",), "End Time (s)": ("end time",)}
RAVEN_OPTIONAL = {
    "Begin Path": ("begin file",),
    "End Path": ("end file",),
    "File Offset (s)": ("file offset",),
    **BOUNDS,
}

Reader = Callable[[Path, Survey, str | None], None]


def reader_for(path: Path) -> Reader | None:
    """`read_raven` or `read_audacity` if the file looks like theirs."""
    head = _head(path)
    if re.search(r"begin\W?time\W+s\b", head.replace("_", " "), re.IGNORECASE) or ".selections." in path.name:
        return read_raven
    if re.match(r"\s*-?\d[\d.,eE+-]* *\t *-?\d", head):
        return read_audacity
    return None


def has_times(path: Path) -> bool:
    """Whether some line starts with two decimals, as in Audacity labels that another program has saved."""
    return bool(re.search(r"^(\d+[.,]\d+[\t ,;]+){2}", _head(path), re.MULTILINE))


def _head(path: Path) -> str:
    with open_text(path, errors="replace") as file:  # it may be anything, such as a recorder's log
        return file.read(8192).replace('"', "")


def read_labels(path: Path, survey: Survey, label_column: str | None = None) -> None:
    """A table of `path` and `label`, and optionally `recording`, `start`, `end`, `low` and `high`."""
    label = _label_column(label_column)
    groups: dict[Path, str] = {}
    for row in read_table(path, {**CSV_PATH, **label}, CSV_OPTIONAL):
        with _blame(path, row.line):
            recording = survey.recording(survey.named(row["path"], path))
            if group := row.get("recording"):
                if groups.setdefault(recording.sound.path, group) != group:
                    raise row.error(
                        f"{row['path']} is already in the recording {groups[recording.sound.path]}"
                    )
                recording.group = group
            timed = bool(row.get("start") or row.get("end"))
            start, end = (row.number("start"), row.number("end")) if timed else (0, recording.sound.seconds)
            survey.mark(recording, Call(row[next(iter(label))], start, end, *_bounds(row), timed, row.cells))
    if not survey.recordings:
        raise InputError("the table has no rows", path)


def read_raven(path: Path, survey: Survey, label_column: str | None = None) -> None:
    """A selection table, of one recording or of several.

    Over several files its times are cumulative, and `File Offset (s)` says where a selection begins.
    """
    if next(read_table(path, RAVEN_TIMES), None) is None:  # such a table often has no label column either
        _named_after(path, survey)
        return
    label = _label_column(label_column)

    @cache
    def recording_of(text: str) -> Recording:
        return survey.recording(survey.named(text, path)) if text else _named_after(path, survey)

    files = set()
    for row in read_table(path, {**RAVEN_TIMES, **label}, RAVEN_OPTIONAL):
        with _blame(path, row.line):
            named = "Begin Path" in row
            recording = recording_of(row["Begin Path"] if named else "")
            files.add(recording.sound.path)
            start = begin = row.number("Begin Time (s)")
            if "File Offset (s)" in row:
                start = row.number("File Offset (s)")
                if not named and abs(start - begin) > 0.01:
                    raise row.error("the table spans several files; add Raven's Begin Path measurement")
            elif len(files) > 1:
                raise row.error("the table spans several files; add Raven's File Offset (s) measurement")
            end = start + (row.number("End Time (s)") - begin)
            call = Call(row[next(iter(label))], start, end, *_bounds(row), columns=row.cells)
            if named and "File Offset (s)" in row and start < (length := recording.sound.seconds) < end:
                # It runs on into the next file of the sequence.
                if row.get("End Path") and (last := recording_of(row["End Path"])) is not recording:
                    survey.mark(last, replace(call, start=0.0, end=min(end - length, last.sound.seconds)))
                call = replace(call, end=length)
            survey.mark(recording, call)


def read_audacity(path: Path, survey: Survey, label_column: str | None = None) -> None:
    """Lines of start, end and label. One that begins with a backslash has the last label's frequencies."""
    recording = _named_after(path, survey)
    calls: list[tuple[int, Call]] = []
    with open_text(path) as file:
        for line, text in enumerate(file, 1):
            cells = [cell.strip() for cell in [*next(csv.reader([text], delimiter="\t")), "", "", ""]]
            if not any(cells):
                continue
            if cells[0] == "\\" and calls:
                low, high = _bounds(Row({"low": cells[1], "high": cells[2]}, path, line))
                calls[-1] = calls[-1][0], replace(calls[-1][1], low=low, high=high)
            else:
                row = Row(dict(zip(("start", "end", "label"), cells, strict=False)), path, line)
                start, end = row.number("start"), row.number("end")
                calls.append((line, Call(row["label"], start, end)))
    for line, call in calls:
        with _blame(path, line):
            survey.mark(recording, call)


def _label_column(name: str | None) -> dict[str, tuple[str, ...]]:
    return {name: ()} if name else {"label": LABELS}


def _bounds(row: Row) -> tuple[float | None, float | None]:
    """A row's frequencies. Audacity writes -1 for one that is unknown, and some exporters 0 for both."""
    if "," in row.get("start") + row.get("Begin Time (s)"):
        for name in BOUNDS:
            if "." in row.get(name):
                raise row.error(f"the frequency {row[name]!r} is ambiguous beside times with decimal commas")
    low, high = (row.number(name) if row.get(name) else -1 for name in BOUNDS)
    if 0 < high < low:
        raise row.error(f"the low frequency, {low:g} Hz, is above the high one, {high:g} Hz")
    return (low if low >= 0 else None), (high if high > 0 else None)


def _named_after(table: Path, survey: Survey) -> Recording:
    with _blame(table, None):
        if (sound := survey.beside(table)) is None:
            raise InputError(
                "no sound file has the name that this table's name begins with, "
                "under the nearest folder that holds any of the inputs' sound"
            )
        return survey.recording(sound)


@contextmanager
def _blame(table: Path, line: int | None) -> Iterator[None]:
    """Put the table and line in front of an error that doesn't have them."""
    try:
        yield
    except InputError as error:
        if error.path == table:
            raise
        raise InputError(str(error), table, line) from error
