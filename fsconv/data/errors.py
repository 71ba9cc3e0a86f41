"""The error for anything that the user can mend."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A bad file or option. It reads `FILE, line N: cause`, and the command line shows no traceback.

    The cause names an option by its flag, such as `--test-groups`, for callers from Python too.
    """

    def __init__(self, cause: str, path: str | os.PathLike[str] | None = None, line: int | None = None):
        super().__init__(cause, path, line)
        self.cause, self.path, self.line = cause, path, line

    def __str__(self) -> str:
        # A file's name, a cell or a library's message may hold line breaks.
        cause = " ".join(line.strip() for line in self.cause.splitlines())
        if self.path is None:
            return cause
        path = " ".join(os.fspath(self.path).splitlines())
        where = "" if self.line is None else f", line {self.line}"
        return f"{path}{where}: {cause}"


@contextmanager
def as_input_error(
    lead: str = "", path: os.PathLike[str] | None = None, line: int | None = None
) -> Iterator[None]:
    """Pass a ValueError of the block on as an InputError, whose cause begins with `lead`."""
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{lead}{error}", path, line) from error
