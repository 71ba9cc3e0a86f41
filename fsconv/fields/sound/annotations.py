"""Readers of label tables, Raven selection tables and Audacity label tracks."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

from fsconv.data.errors import InputError
from fsconv.data.files import open_text
from fsconv.data.labels import NO_CALL, is_missing, same_class
from fsconv.data.table import Row, column_key, read_table, split_rows, unquoted, with_decimal_marks
from fsconv.fields.sound.survey import Call, Recording, Survey


def _in_seconds(*words: str) -> tuple[str, ...]:
    """`start`, `start time`, `start (sec)`, `start_time_seconds` and so on."""
    units = ("", " s", " sec", " secs", " seconds")
    return tuple(word + time + unit for word in words for time in ("", " time") for unit in units)


def _frequency(unit: str, *words: str) -> tuple[str, ...]:
    """`Low Freq (Hz)`, `low_hz`, `min frequency (Hz)` and so on."""
    return tuple(f"{word}{noun} {unit}" for word in words for noun in (" freq", "", " frequency"))


LABELS = ("species", "annotation", "common name", "species code", "class", "tags", "tag")
BOUNDS = {
    "low": (*_frequency("hz", "low", "min", "bottom"), "low freq"),
    "high": (*_frequency("hz", "high", "max", "top"), "high freq"),
}
KHZ_BOUNDS = {  # with no unit, these are warbleR's names
    "low khz": (*_frequency("khz", "low", "min", "bottom"), "bottom freq"),
    "high khz": (*_frequency("khz", "high", "max", "top"), "top freq"),
}
CSV_PATH = {"path": ("file", "filename", "file name", "filepath", "file path", "sound files", "audio")}
CSV_NUMBERS = {
    "start": (*_in_seconds("start", "begin", "onset"), "t min", "tmin"),
    "end": (*_in_seconds("end", "stop", "offset"), "t max", "tmax"),
    **BOUNDS,
    **KHZ_BOUNDS,
}
RAVEN_TIMES = {"Begin Time (s)": ("begin time",), "End Time (s)": ("end time",)}
RAVEN_FILES = {"Begin Path": ("begin file",), "End Path": ("end file",)}
RAVEN_NUMBERS = {"File Offset (s)": ("file offset",), **BOUNDS, **KHZ_BOUNDS}

# These match a `column_key`, or a cell.
_PLACE_COLUMN = re.compile(r"start|begin|onset|offset|stop|\bend|^(from|to|t ?\d|t|time( m?s.*)?|seconds?)$")
_NUMERIC = re.compile(r"\d[\d.,:]*")
_VERDICT_COLUMN = re.compile(r"(is )?(present|presence|detected|correct|valid|verified|confirmed|verdict)")
_DENIAL = re.compile(r"0([.,]0+)?|-1|no?|f(alse)?|absent|wrong|incorrect", re.IGNORECASE)
_ABSENCE_COLUMN = re.compile(r"(is )?(absent|absence|rejected|false positive)")
_ASSENT = re.compile(r"1([.,]0+)?|y(es)?|t(rue)?|x", re.IGNORECASE)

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


def is_prediction(path: Path) -> bool:
    """Whether `predict` wrote this table. Raven may since have saved it with other columns too."""
    header = _head(path).lstrip().partition("\n")[0]
    columns = [column_key(name) for name in re.split("[\t,;]", header)]
    return (
        {"begin path", "file offset s", "label", "score"} <= set(columns)
        or columns[:5] == ["path", "start", "end", "label", "score"]
        or columns[:4] == ["path", "label", "score", "status"]
    )


def _head(path: Path) -> str:
    with open_text(path, errors="replace") as file:  # it may be anything, such as a recorder's log
        return file.read(8192).replace('"', "")


def labels_in(path: Path, label_column: str | None) -> set[str]:
    """The labels of a table of `path` and `label`; none if the file is anything else."""
    label = _label_column(label_column)
    try:
        return {row.get(next(iter(label))) for row in read_table(path, {**CSV_PATH, **label})}
    except InputError:
        return set()


def read_labels(path: Path, survey: Survey, label_column: str | None = None) -> None:
    """A table of `path` and `label`, and optionally `recording`, `start`, `end`, `low` and `high`."""
    label = _label_column(label_column)
    rows = survey.classes.read_table(path, CSV_PATH, label, {"recording": (), **CSV_NUMBERS})
    table = with_decimal_marks(rows, CSV_NUMBERS)
    if not table:
        raise InputError("the table has no rows", path)
    _refuse_unknown_times(table)
    locate = cache(survey.locator.named)
    groups: dict[Path, str] = {}
    for row in table:
        with blame(path, row.line):
            recording = survey.recording(locate(row["path"], path))
            if not is_missing(group := row.get("recording")):
                recording.group = groups.setdefault(recording.sound.path, group)
                if recording.group != group:
                    raise row.error(f"{row['path']} is already in the recording {recording.group}")
            timed = bool(row.get("start") or row.get("end"))
            start, end = (row.number("start"), row.number("end")) if timed else (0, recording.sound.seconds)
            call = Call(_label(row, *label), start, end, *_bounds(row), timed, row.cells)
            survey.mark(recording, call)


def _refuse_unknown_times(table: Sequence[Row]) -> None:
    """A label with no times covers its whole file, so a column that seems to hold times must be understood.

    Its name may give it away. So do two numbers that differ between the rows of one file.
    """
    if "start" in table[0] and "end" in table[0]:
        return
    others = {column_key(name) for name in table[0].cells} - {"label", *LABELS, *BOUNDS}
    others = {name for name in others if "date" not in name}
    first_row_of: dict[str, Row] = {}
    for row in table:
        first = first_row_of.setdefault(row.get("path"), row)
        numbers = sorted(name for name in others if _NUMERIC.fullmatch(row.get(name)))
        # A bare `time` of 06:30 is the time of day.
        named = [x for x in numbers if _PLACE_COLUMN.search(x) and not (x == "time" and ":" in row[x])]
        differing = [name for name in numbers if row[name] != first.get(name)]
        if named or len(differing) > 1:
            raise row.error(
                f"the columns {', '.join(named or differing)} seem to say where in its file a call lies; "
                "give that in seconds, in two columns named start and end, or remove them"
            )


def read_raven(path: Path, survey: Survey, label_column: str | None = None) -> None:
    """A selection table, of one recording or of several.

    Over several files its times are cumulative, and `File Offset (s)` says where a selection begins.
    """
    if next(read_table(path, RAVEN_TIMES), None) is None:  # such a table often has no label column either
        survey.mark_file(_named_after(path, survey), NO_CALL)
        return
    label = _label_column(label_column)

    @cache
    def recording_of(text: str) -> Recording:
        return survey.recording(survey.locator.named(text, path)) if text else _named_after(path, survey)

    files = set()
    rows = survey.classes.read_table(path, RAVEN_TIMES, label, {**RAVEN_FILES, **RAVEN_NUMBERS})
    for row in with_decimal_marks(rows, [*RAVEN_TIMES, *RAVEN_NUMBERS]):
        with blame(path, row.line):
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
            call = Call(_label(row, *label), start, end, *_bounds(row), columns=row.cells)
            if same_class(call.label, NO_CALL) and "confidence" in row:  # BirdNET's row for an empty file
                survey.mark_file(recording, NO_CALL)
                continue
            if named and "File Offset (s)" in row and start < (length := recording.sound.seconds) < end:
                # It runs on into the next file of the sequence.
                if row.get("End Path") and (last := recording_of(row["End Path"])) is not recording:
                    survey.mark(last, replace(call, start=0.0, end=min(end - length, last.sound.seconds)))
                call = replace(call, end=length)
            survey.mark(recording, call)


def read_audacity(path: Path, survey: Survey, label_column: str | None = None) -> None:
    """Lines of start, end and label. One that begins with a backslash has the last label's frequencies."""
    recording = _named_after(path, survey)
    rows: list[Row] = []
    with open_text(path) as file:
        for line, cells in split_rows(file, "\t", path):
            if cells[0] == "\\" and rows:
                rows[-1].cells.update(zip(BOUNDS, cells[1:], strict=False))
            else:
                rest = " ".join(cells[2:])
                if len(cells) > 3 and unquoted(rest) != rest:  # a spreadsheet quotes a label that holds a tab
                    cells[2] = unquoted(rest)
                rows.append(Row(dict(zip(("start", "end", "label"), cells, strict=False)), path, line))
    for row in with_decimal_marks(survey.classes.named(rows, "label"), CSV_NUMBERS):
        with blame(path, row.line):
            survey.mark(
                recording, Call(row.get("label"), row.number("start"), row.number("end"), *_bounds(row))
            )


def _label_column(name: str | None) -> dict[str, tuple[str, ...]]:
    return {name: ()} if name else {"label": LABELS}


def _label(row: Row, column: str) -> str:
    """The row's label, unless another column denies it."""
    for name, cell in row.cells.items():
        denies = _VERDICT_COLUMN.fullmatch(name) and _DENIAL.fullmatch(cell)
        denies = denies or (_ABSENCE_COLUMN.fullmatch(name) and _ASSENT.fullmatch(cell))
        if denies and name != column_key(column) and not same_class(row.get(column), NO_CALL):
            raise row.error(
                f"{cell!r} under {name!r} denies the label; remove the row, or label it {NO_CALL}"
            )
    return row.get(column)


def _bounds(row: Row) -> tuple[float | None, float | None]:
    """A row's frequencies. Audacity writes -1 for one that is unknown, and some exporters 0 for both."""
    in_khz = not any(name in row for name in BOUNDS)
    names, unit = (KHZ_BOUNDS, 1000) if in_khz else (BOUNDS, 1)
    low, high = (-1 if is_missing(row.get(name)) else unit * row.number(name) for name in names)
    if 0 < high < low:
        raise row.error(f"the low frequency, {low:g} Hz, is above the high one, {high:g} Hz")
    return (low if low >= 0 else None), (high if high > 0 else None)


def _named_after(table: Path, survey: Survey) -> Recording:
    with blame(table, None):
        if (sound := survey.locator.beside(table)) is None:
            raise InputError(
                "no sound file has the name that this table's name begins with, "
                "under the nearest folder that holds any of the inputs' sound"
            )
        return survey.recording(sound)


@contextmanager
def blame(table: Path, line: int | None) -> Iterator[None]:
    """Put the table and line in front of an error that doesn't have them."""
    try:
        yield
    except InputError as error:
        if error.path == table:
            raise
        raise InputError(str(error), table, line) from error
