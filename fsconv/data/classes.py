"""Checks on class names, whichever kind of data they label."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from fsconv.data.errors import InputError
from fsconv.data.table import column_key

LABEL_FILES = ("labels.csv", "labels.tsv", "labels.csv.gz", "labels.tsv.gz")  # a folder's own table
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}


def refuse_splits(names: Iterable[str], path: Path) -> None:
    """Stop before files or folders called `train` and `test` are taken for classes."""
    splits = sorted(name for name in set(names) if column_key(name).removesuffix(" set") in _SPLITS)
    if len(splits) > 1:
        cause = f"{', '.join(splits)} are splits, not classes"
        raise InputError(f"{cause}; name the folders that hold the classes, or the labelled tables", path)


def refuse_lookalikes(classes: Iterable[str]) -> None:
    """`Owl` beside `owl` is a slip that would halve a class. Single letters name syllables, in both cases."""
    spellings: dict[str, str] = {}
    for name in classes:
        seen = "".join(filter(str.isprintable, name))
        if (other := spellings.setdefault(seen.casefold() if len(seen) > 1 else seen, name)) != name:
            cause = f"the labels {other!r} and {name!r} differ only in case or in hidden characters"
            raise InputError(f"{cause}; spell them alike")
