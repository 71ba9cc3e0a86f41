"""What a command did not use of the data that it was given."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from fsconv.data.errors import InputError
from fsconv.data.files import find_files, suffix
from fsconv.data.progress import counted, listing
from fsconv.data.table import write_table

# What lies beside data and is none: notes, metadata, indexes, scripts and models.
_NO_DATA = re.compile(
    r"(readme|licen[cs]e|makefile).*|.*\.checkpoint-.*"
    r"|.*\.(md|rst|pdf|html|json|xml|xmp|ya?ml|toml|ini|db|log)"
    r"|.*\.(md5|fai|gzi|tbi|csi|dict|py|ipynb|r|sh|safetensors)",
    re.IGNORECASE,
)
_TABLES = (".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class Omission:
    """A whole file, a stretch of a recording or a number of records that were left out, and why."""

    path: str | Path
    cause: str
    start: float | None = None  # seconds into the recording
    end: float | None = None  # None after a start: up to the recording's end, which is not known
    records: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", str(self.path))  # it is stored as JSON

    @classmethod
    def from_error(cls, path: str | Path, error: InputError) -> Omission:
        """The whole file, for the cause that `error` gives."""
        cause = str(error).removeprefix(str(path)).lstrip(":, ")
        return cls(path, cause)

    def __str__(self) -> str:
        if self.records is not None:
            return f"{counted(self.records, 'record')} of {self.path}: {self.cause}"
        if self.start is not None:
            end = "its end" if self.end is None else f"{self.end:.2f} s"
            return f"{self.path} from {self.start:.2f} s to {end}: {self.cause}"
        return f"{self.path}: {self.cause}"


def files_of_other_kinds(
    inputs: Iterable[Path], suffixes: Collection[str], used: Iterable[Path]
) -> list[Omission]:
    """For each given folder and ending, the files that were passed over since no reader knows that ending.

    No list of other programs' formats is complete, so all is named that is not known to be no data.
    """
    known = set(suffixes)
    if known.isdisjoint(_TABLES):  # beside sound or images, they are labels or notes
        known.update(_TABLES)
    others = defaultdict(list)
    for folder in filter(Path.is_dir, inputs):
        for path in find_files([folder], None):
            if suffix(path) not in known and not _NO_DATA.fullmatch(path.name):
                others[folder, suffix(path)].append(path)
    read_anyway = {path.resolve() for path in used} if others else set()
    omissions = []
    for (folder, ending), paths in others.items():
        if names := [path.relative_to(folder) for path in paths if path.resolve() not in read_anyway]:
            kind = f"ending in {ending}" if ending else "with no ending"
            omissions.append(Omission(folder, f"files {kind} are not read: {listing(names)}"))
    return omissions


def write_omissions(path: Path, omissions: Sequence[Omission]) -> None:
    """Write a table with a row for each omission, if there are any."""
    if omissions:
        write_table(path, [field.name for field in fields(Omission)], map(astuple, omissions))
