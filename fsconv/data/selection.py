"""`--classes`: which labels are kept, merged into one class, or ignored."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from fsconv.data.errors import InputError
from fsconv.data.labels import ClassNames, is_missing, same_class
from fsconv.data.progress import listing
from fsconv.data.table import Columns, Row, read_table

IGNORE = "ignore"
NOT_SELECTED = "--classes leaves out the label"


class Selection(ClassNames):
    """Turns labels into classes by the entries of `--classes`. With none, every label is a class.

    An entry is `LABEL`, `CLASS=LABEL+LABEL`, `CLASS=` for tables with no labels, or `ignore=LABEL+LABEL`.
    A label may hold the wildcards `*` and `?`. The first entry that matches a label decides.
    A class is spelt as in `known`, or else as an entry names it before `=`, or else as it is first read.
    """

    def __init__(self, entries: Sequence[str] = (), known: Sequence[str] = ()) -> None:
        super().__init__()
        self.unlabelled: str | None = None  # the class of a table that has no labels
        self.named_tables: list[Path] = []  # those that were given that class
        self._rules: list[tuple[str, str | None]] = []  # a pattern, and its class unless it keeps its name
        self._targets: dict[str, str | None] = {}  # of each label that was read; None if no entry matches
        for entry in entries:
            self._add_entry(entry)
        self._required = [pattern for pattern, _ in self._rules]
        targets = dict.fromkeys([self.unlabelled, *(target for _, target in self._rules)])
        merged = [target for target in targets if target and target != IGNORE]
        for name in *known, *merged:
            super().of(name)  # which keeps the first spelling
        # A class stands for itself too, as in a table that `predict` wrote, unless an entry renames it.
        renamed = [pattern for pattern, target in self._rules if target and not same_class(pattern, target)]
        self._rules[:0] = [(name, name) for name in merged if not any(same_class(name, x) for x in renamed)]
        kept = [rule for rule in self._rules if rule[1] != IGNORE]
        if not kept:
            self._rules.append(("*", None))
        elif len(kept) == 1 and not _has_wildcard(kept[0][0]):
            self.unlabelled = kept[0][0]

    def _add_entry(self, entry: str) -> None:
        name, equals, labels = (part.strip() for part in entry.partition("="))
        if is_missing(name):
            raise InputError(f"--classes: expected LABEL or CLASS=LABEL+LABEL, and got {entry!r}")
        if not equals:
            self._rules.append((name, None))
        elif labels:
            self._rules += [(label.strip(), name) for label in labels.split("+")]
        elif self.unlabelled or name == IGNORE:
            raise InputError(f"--classes {entry}: only one class can be that of the tables with no labels")
        else:
            self.unlabelled = name

    def of(self, label: str) -> str | None:
        """The class that `label` stands for, or None if it is a missing value or is left out."""
        target = self._target(label)
        return None if target is None or self.ignores(label) else super().of(target)

    def leaves_out(self, label: str) -> bool:
        """Whether `label` is a real label, and yet stands for no class."""
        return self.of(label) is None and super().of(label) is not None

    def ignores(self, label: str) -> bool:
        """Whether an `ignore` entry matches: such a sample may be of any class, so it is no background."""
        return self._target(label) == ""

    def _target(self, label: str) -> str | None:
        """The label's class as the entries spell it; "" if it is ignored, and None if no entry matches."""
        name = super().of(label)
        if name is not None and name not in self._targets:
            targets = (
                "" if target == IGNORE else target or name
                for pattern, target in self._rules
                if _matches(name, pattern)
            )
            self._targets[name] = next(targets, None)
        return None if name is None else self._targets[name]

    def read_table(
        self, path: Path, required: Columns, label: Columns, optional: Columns | None = None
    ) -> list[Row]:
        """A table's rows. It may lack the one column `label` if there is a class for such tables."""
        if self.unlabelled is None or "label" not in label:  # a column that the user named must be there
            rows = read_table(path, {**required, **label}, optional)
        else:
            rows = read_table(path, required, {**(optional or {}), **label})
        return self.named(list(rows), *label)

    def named(self, rows: list[Row], column: str) -> list[Row]:
        """The rows, each with the class of tables that have no labels if none has a label in `column`."""
        if self.unlabelled is None or not rows or any(row.get(column) for row in rows):
            return rows
        for key in rows[0].cells:
            if len({same_class(row.get(key), self.unlabelled) for row in rows}) > 1:
                raise rows[0].error(f"the column {key!r} seems to hold the labels; rename it to label")
        self.named_tables.append(rows[0].path)
        return [replace(row, cells={**row.cells, column: self.unlabelled}) for row in rows]

    def check(self) -> None:
        """Once all is read: refuse an entry that matched nothing, since a slip would lose a class."""
        for pattern in self._required:
            if not any(_matches(name, pattern) for name in self._targets):
                found = listing(sorted(self._targets), 50) or "none"
                raise InputError(f"--classes names {pattern!r}, which no label matches; found: {found}")

    def notes(self) -> Iterator[str]:
        """Once all is read: the labels that stand for no class, and the tables that had no labels."""
        if left_out := sorted(name for name, target in self._targets.items() if not target):
            yield f"Not among --classes: {listing(left_out, 50)}."
        if self.named_tables:
            yield f"With no labels, and so taken as {self.unlabelled}: {listing(self.named_tables, 10)}."


def _has_wildcard(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern


def _matches(name: str, pattern: str) -> bool:
    if _has_wildcard(pattern):
        return fnmatchcase(name.casefold(), pattern.casefold().replace("[", "[[]"))
    return same_class(name, pattern)
