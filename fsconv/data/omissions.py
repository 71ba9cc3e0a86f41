"""What a command did not use of the data that it was given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from fsconv.data.errors import InputError
from fsconv.data.progress import counted
from fsconv.data.table import write_table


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


def write_omissions(path: Path, omissions: Sequence[Omission]) -> None:
    """Write a table with a row for each omission, if there are any."""
    if omissions:
        write_table(path, [field.name for field in fields(Omission)], map(astuple, omissions))
