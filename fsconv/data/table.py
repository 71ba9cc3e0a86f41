"""CSV and TSV tables: one streaming reader, one writer."""

import csv
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TextIO

import numpy as np

from fsconv.atomic import atomic
from fsconv.data.errors import InputError
from fsconv.data.files import open_text, suffix

SEPARATORS = "\t,;|"
HEADER_WITHIN = 50  # lines of titles and comments that may stand above the header
MAX_CELL = 2**28  # characters; a cell may hold a whole sequence
Columns = Mapping[str, Sequence[str]]

_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")  # the mark is decimal, or sets off thousands
# Where a spreadsheet would see a formula begin; in some countries it splits any CSV file at semicolons.
# A lone sign (a strand) and a plain number are harmless.
_FORMULA_START = re.compile(r"^(?=[\t\r])|(?:^|(?<=[;\n\r]))(?=[ \t\"]*[=+@-])(?![+-]\d*\.?\d*(;|\Z))")
_DECIMAL = re.compile(r"[+-]?\d*([.,])\d+")


def column_key(name: str) -> str:
    """A column's name without what people vary: `File Offset (s)` and `file_offset_s` are one."""
    return re.sub(r"[\W_]+", " ", name).strip().casefold()


@dataclass(frozen=True)
class Row:
    """One row. `cells` has the columns asked for under their given names, and all by `column_key`."""

    cells: dict[str, str]
    path: Path
    line: int | None
    separator: str = "\t"
    decimal_marks: frozenset[str] = frozenset()  # those that the table's numbers are seen to use

    def __getitem__(self, name: str) -> str:
        """The cell's text; an empty cell is an error."""
        if text := self.get(name):
            return text
        raise self.error(f"the {name} is empty")

    def __contains__(self, name: str) -> bool:
        return name in self.cells

    def get(self, name: str) -> str:
        """The cell's text, or "" if it is empty or the table has no such column."""
        return self.cells.get(name, "")

    def number(self, name: str) -> float:
        """The cell as a finite number, with a decimal point or a decimal comma."""
        text = self[name]
        grouped = _GROUPED.fullmatch(text)
        if grouped and not self._is_decimal_mark(grouped[1]):
            cause = f"the {name} {text!r} is ambiguous"
            raise self.error(f"{cause}; write all numbers with a decimal point and no thousands mark")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.error(f"the {name} {text!r} is not a number")
        return value

    def _is_decimal_mark(self, mark: str) -> bool:
        if mark == ".":
            return self.decimal_marks != {","}
        if self.decimal_marks:
            return self.decimal_marks == {","}
        return self.separator == ";"  # which spreadsheets choose where the comma is decimal

    def error(self, cause: str) -> InputError:
        return InputError(cause, self.path, self.line)


def with_decimal_marks(rows: Iterable[Row], numbers: Iterable[str]) -> list[Row]:
    """The rows, told which decimal mark the columns `numbers` use: `0,5` shows what `3,125` means."""
    rows = list(rows)
    cells = {row.get(name) for name in numbers for row in rows}
    decimals = (_DECIMAL.fullmatch(cell) for cell in cells if not _GROUPED.fullmatch(cell))
    marks = frozenset(decimal[1] for decimal in decimals if decimal)
    return [replace(row, decimal_marks=marks) for row in rows]


def read_table(path: str | Path, required: Columns, optional: Columns | None = None) -> Iterator[Row]:
    """Stream the rows of a table, gzipped or not.

    `required` and `optional` map our name for a column to its other spellings, best first:
    `{"label": ["species", "annotation"]}`. The header is the first line that has every required column,
    which also settles the separator. Empty rows and repeats of the header are passed over.
    """
    path = Path(path)
    csv.field_size_limit(max(MAX_CELL, csv.field_size_limit()))
    with open_text(path) as file:
        above, separator, keys = _find_header(file, path, required)
        index = {key: at for at, key in enumerate(keys) if key}
        for name, spellings in {**(optional or {}), **required}.items():
            if (key := _match(keys, name, spellings)) is not None:
                if keys.count(key) > 1:
                    raise InputError(f"two columns are named {key!r}", path, above)
                index[name] = keys.index(key)
        for line, cells in split_rows(file, separator, path, first_line=above + 1):
            if any(cells[len(keys) :]):
                cause = f"{len(cells)} cells under {len(keys)} columns"
                raise InputError(f"{cause}; a cell holds a {separator!r}, or a quote is missing", path, line)
            repeats_header = all(
                column_key(cell[:200]) == key for cell, key in zip(cells, keys, strict=False)
            )
            if not repeats_header:
                cells += [""] * (len(keys) - len(cells))
                yield Row({name: cells[at] for name, at in index.items()}, path, line, separator)


def split_rows(
    lines: Iterable[str], separator: str, path: Path, first_line: int = 1
) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row that is not empty.

    Between tabs, a row is one line and a quote is an ordinary character, as Raven and Audacity write it.
    Only a pair around a whole cell, which R and spreadsheets add, is removed.
    """
    quoting: Literal[0, 3] = csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL
    # Strict, or an unclosed quote would swallow the rows after it.
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for cells in reader:
            if any(_holds_rows(cell, separator, len(cells)) for cell in cells):
                raise csv.Error("its cell runs over the rows below")
            cells = [unquoted(cell) if separator == "\t" else cell.strip() for cell in cells]
            if any(cells):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"a quote is misplaced or not closed ({error})", path, line) from None


def unquoted(cell: str) -> str:
    """A cell between tabs, without a pair of quotes around all of it."""
    cell = cell.strip()
    inside = cell[1:-1]
    if len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in inside.replace('""', ""):
        return inside.replace('""', '"').strip()
    return cell


def _holds_rows(cell: str, separator: str, columns: int) -> bool:
    """Whether a cell has a whole row after a line break, as when two ditto marks pair up as quotes."""
    return "\n" in cell and cell.partition("\n")[2].count(separator) >= columns - 1 > 0


def _match(keys: Sequence[str], name: str, spellings: Sequence[str]) -> str | None:
    return next((key for key in map(column_key, (name, *spellings)) if key in keys), None)


def _find_header(file: TextIO, path: Path, required: Columns) -> tuple[int, str, list[str]]:
    """Consume the lines up to the header; return its line number, separator and column keys."""
    best: tuple[tuple[int, int], int, list[str], list[str]] | None = None
    for line, text in enumerate(itertools.islice(file, HEADER_WITHIN), 1):
        for separator in sorted(SEPARATORS, key=text.count, reverse=True):
            try:
                _, names = next(split_rows([text], separator, path))
            except (InputError, StopIteration):
                continue
            keys = [column_key(name[:200]) for name in names]
            missing = [name for name, other in required.items() if _match(keys, name, other) is None]
            if not missing and any(keys):
                return line, separator, keys
            score = (-len(missing), sum(map(bool, keys)))
            if any(keys) and (best is None or score > best[0]):
                best = (score, line, names, missing)
    if best is None:
        raise InputError("the table is empty", path)
    _, line, names, missing = best
    wanted = " and no ".join(" or ".join(map(repr, (name, *required[name]))) for name in missing)
    found = ", ".join(name.strip()[:40] for name in names[:30])
    raise InputError(f"no column {wanted}; the columns found are: {found}", path, line)


def _cell(value: object) -> str:
    if isinstance(value, str):
        return _FORMULA_START.sub("'", value)
    if value is None or value != value:
        return ""
    if isinstance(value, (float, np.floating)):
        number = float(value)
        return repr(round(number, 6)) if abs(number) >= 0.1 else f"{number:.6g}"
    return _cell(str(value))


def unguarded(cell: str) -> str:
    """Text from a table of ours, without the apostrophes that keep a spreadsheet from running it."""
    return re.sub(r"(?:^|(?<=[;\n\r]))'(?=[ \t\"]*[=+@-])", "", cell)


class TableWriter:
    """Writes rows to a file opened with `newline=""`: tabs if `name` ends in .tsv or .txt, else commas.

    Text that a spreadsheet would run gets a leading apostrophe. None and NaN become empty cells.
    """

    def __init__(self, file: TextIO, name: Path):
        separator = "\t" if suffix(name) in (".tsv", ".txt") else ","
        self._writer = csv.writer(file, delimiter=separator, lineterminator="\n")
        # Before Python 3.13, csv leaves a lone carriage return unquoted, and it would start a new row.
        self._quoting = csv.writer(file, delimiter=separator, lineterminator="\n", quoting=csv.QUOTE_ALL)

    def write(self, row: Iterable[object]) -> None:
        cells = [_cell(value) for value in row]
        (self._quoting if "\r" in "".join(cells) else self._writer).writerow(cells)


def write_table(path: str | Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a whole table atomically."""
    with (
        atomic(path) as scratch,
        open(scratch, "w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = TableWriter(file, Path(path))
        for row in itertools.chain([header], rows):
            writer.write(row)
