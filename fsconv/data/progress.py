"""Progress bars and status lines, on standard error."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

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


def progress(items: Iterable[Any] | None, title: str, **style: Any) -> tqdm:
    """A tqdm bar. Into a log file it writes seldom, and only for work that takes a while."""
    pace = {"delay": 0.2} if sys.stderr.isatty() else {"delay": 30, "mininterval": 30, "maxinterval": 60}
    return tqdm(items, title, leave=False, disable=_silent(), dynamic_ncols=True, **pace, **style)


def say(line: str) -> None:
    if not _silent():
        tqdm.write(line, file=sys.stderr)
