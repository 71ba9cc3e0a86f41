"""CSV and TSV tables: one streaming reader, one writer."""

from __future__ import annotations

import csv
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np

from fsconv.data.errors import InputError
from fsconv.data.files import atomic, open_text, suffix

SEPARATORS = "\t,;|"
HEADER_WITHIN = 50  # lines of titles and comments that may stand above the header
MAX_CELL = 2**28  # characters; a cell may hold a whole sequence
Columns = Mapping[str, Sequence[str]]


def column_key(name: str) -> str:
    """A column's name without what people vary: `File Offset (s)` and `file_offset_s` are one."""
    return re.sub(r"[\W_]+", " ", name).strip().casefold()


@dataclass(frozen=True)
class Row:
    """One row. `cells` has the columns asked for under their given names, and all by `column_key`."""

    cells: dict[str, str]
    path: Path
    line: int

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
        """The cell as a finite number. A decimal comma is read, unless it could mark thousands."""
        text = self[name]
        if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
            raise self.error(f"the {name} {text!r} is ambiguous; write it with a decimal point and no comma")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.error(f"the {name} {text!r} is not a number")
        return value

    def error(self, cause: str) -> InputError:
        return InputError(cause, self.path, self.line)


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
        reader = _reader(file, separator)
        line = above + 1
        try:
            for cells in reader:
                cells = [cell.strip() for cell in cells]
                if any(cells[len(keys) :]):
                    cause = f"{len(cells)} cells under {len(keys)} columns; quote any cell with {separator!r}"
                    raise InputError(cause, path, line)
                if any(cells) and not all(
                    column_key(c[:200]) == k for c, k in zip(cells, keys, strict=False)
                ):
                    cells += [""] * (len(keys) - len(cells))
                    yield Row({name: cells[at] for name, at in index.items()}, path, line)
                line = above + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"a quote is misplaced or not closed ({error})", path, line) from None


def _reader(lines: Iterable[str], separator: str) -> csv._reader:  # type: ignore[name-defined]
    # Strict, or an unclosed quote would swallow the rows after it.
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _match(keys: Sequence[str], name: str, spellings: Sequence[str]) -> str | None:
    return next((key for key in map(column_key, (name, *spellings)) if key in keys), None)


def _find_header(file: TextIO, path: Path, required: Columns) -> tuple[int, str, list[str]]:
    """Consume the lines up to the header; return its line number, separator and column keys."""
    best: tuple[tuple[int, int], int, list[str], list[str]] | None = None
    for line, text in enumerate(itertools.islice(file, HEADER_WITHIN), 1):
        for separator in sorted(SEPARATORS, key=text.count, reverse=True):
            try:
                names: list[str] = next(_reader([text], separator), [])
            except csv.Error:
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
        # A spreadsheet would run these as formulas. A lone sign (a strand) and plain numbers are harmless.
        risky = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
        return f"'{value}" if risky and not re.fullmatch(r"[+-]\d*\.?\d*", value) else value
    if value is None or value != value:
        return ""
    if isinstance(value, (float, np.floating)):
        number = float(value)
        return repr(round(number, 6)) if abs(number) >= 0.1 else f"{number:.6g}"
    return _cell(str(value))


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
