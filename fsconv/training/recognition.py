"""The forms of fsconv's own files, by which `outputs` knows those that have no receipt."""

import csv
import json
import re
from pathlib import Path
from typing import Any

from fsconv.data.errors import InputError
from fsconv.shaping.design import Design
from fsconv.training import store

# The headers that `predict` wrote in version 0.2, with their cells joined by tabs.
_SCORES_HEADER = re.compile(
    r"(path\tlabel\tscore\tstatus|file\tid\tstatus\tlabel|file\tlabel)(\tscore_[^\t]*)+"
    r"|file\tid\tchrom\tpos\tstrand\tref\talt\tstatus\tlabel(\t(ref|alt)_score_[^\t]*)+"
    r"|path\tstart\tend\tlabel\tscore"
    r"|Selection\tView\tChannel\tBegin Time \(s\)\tEnd Time \(s\)\tLow Freq \(Hz\)\tHigh Freq \(Hz\)"
    r"\tBegin File\tBegin Path\tFile Offset \(s\)\tlabel\tscore"
)
_SCORE = re.compile(r"0|1\.0|0\.\d+|\d(\.\d+)?e-\d+")


def is_model(path: Path) -> bool:
    try:
        store.load(path, "model", tensors=False)
    except InputError:
        return False
    return True


def is_omissions(path: Path) -> bool:
    return _first_line(path) in ("path,cause\n", "path,cause,start,end,records\n")


def is_scores(path: Path) -> bool:
    """A table of `predict`'s has one of its headers, and a score at the end of each row."""
    first_line = _first_line(path)
    separator = "\t" if "\t" in first_line else ","
    if not first_line.endswith("\n") or first_line.endswith("\r\n"):
        return False
    with open(path, encoding="utf-8", errors="replace", newline="") as file:
        rows = csv.reader(file, delimiter=separator)
        try:
            header = next(rows)
            may_lack_scores = "status" in header
            return bool(_SCORES_HEADER.fullmatch("\t".join(header))) and all(
                len(row) == len(header) and (_SCORE.fullmatch(row[-1]) or (may_lack_scores and not row[-1]))
                for row in rows
            )
        except csv.Error:
            return False


def is_of_design(path: Path) -> bool:
    """Whether `fsconv shapes` wrote the file. A picture counts only beside its shapes.json."""
    if path.name == "skipped.csv":
        return is_omissions(path)
    try:
        Design.load(path.with_name("shapes.json"))
    except (OSError, ValueError):
        return False
    return True


def earlier_report(folder: Path) -> dict[str, Any]:
    """The content of the report.json that an evaluation wrote into `folder`; empty if there is none."""
    try:
        report = json.loads((folder / "report.json").read_bytes())
        is_ours = {"version", "notes", "shapes"} <= report.keys() and report["tables"]["folds"]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}
    return report if is_ours else {}


def is_of_report(path: Path) -> bool:
    """Whether `fsconv evaluate` wrote the file: the report.json beside it must account for it."""
    tables = earlier_report(path.parent).get("tables", {})
    if path.name == "skipped.csv":
        return is_omissions(path)
    if path.name == "scores.csv":
        return _first_line(path).startswith("filter,fold,seed,name,group,label,called,score_")
    if path.suffix == ".csv" and path.stem in tables:
        columns = dict.fromkeys(column for row in tables[path.stem] for column in row)
        return _first_line(path) == ",".join(columns or ["filter"]) + "\n"
    if path.name in ("confusion.png", "thresholds.png"):
        return bool(tables.get(path.stem))
    return bool(tables) and path.name in ("report.json", "epochs.png")


def _first_line(path: Path) -> str:
    with open(path, "rb") as file:
        return file.readline(2**20).decode(errors="replace")
