"""Progress bars and status lines on standard error, and the wording of counts and lists."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

MAX_LISTED = 20
_quiet = ContextVar("quiet", default=False)


@contextmanager
def quietly(quiet: bool = True) -> Iterator[None]:
    """Silence bars and status lines inside the block."""
    token = _quiet.set(quiet or _quiet.get())
    try:
        yield
    finally:
        _quiet.reset(token)


def _silent() -> bool:
    return _quiet.get() or os.environ.get("RANK", "0") != "0"  # under torchrun, one process speaks


class _LogLines:
    """Gives each redrawing of a bar a line of its own, as a log file needs."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)


def progress(items: Iterable[Any] | None, title: str, **style: Any) -> Any:
    """A tqdm bar. Into a log file it writes seldom, and only for work that takes a while."""
    from tqdm import tqdm  # an extra

    if sys.stderr.isatty():
        # Not tqdm's own measure: it draws nothing where a terminal reports no size, as in many containers.
        style |= {"delay": 0.2, "ncols": (shutil.get_terminal_size().columns or 80) - 1, "nrows": 20}
    else:
        style |= {"delay": 30, "mininterval": 30, "maxinterval": 60, "position": 0, "file": _LogLines()}
    return tqdm(items, title, leave=False, disable=_silent(), **style)


def say(line: str) -> None:
    """A status line, above any bar."""
    from tqdm import tqdm

    if not _silent():
        tqdm.write(line, file=sys.stderr)


def counted(number: int, noun: str) -> str:
    """`1 file`, `2 files`, `3 classes`."""
    return f"{number} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def listing(items: Sequence[object], most: int = 3, between: str = ", ") -> str:
    """The first items on one line, and a count of the rest."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return between.join(map(str, items[:most])) + more


def shortened(items: Sequence[object]) -> list[str]:
    """A line for each of the first items, and one that counts the rest."""
    lines = [str(item) for item in items[:MAX_LISTED]]
    if len(items) > MAX_LISTED:
        lines.append(f"and {len(items) - MAX_LISTED} more")
    return lines


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """The rows as lines, with their cells in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
