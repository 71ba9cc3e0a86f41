"""The unfinished output of `predict`, kept so that an interrupted run can go on."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from fsconv.data.errors import InputError
from fsconv.data.files import write_json

VERSION = 1
SAVE_SECONDS = 2.0
SPENT_BYTES = 2**24  # scores of finished files that may pile up; dropping them costs a sync


@dataclass(frozen=True)
class Mark:
    """The state of the output after a whole number of files."""

    files: int = 0
    rows: int = 0
    table_bytes: int = 0
    score_bytes: int = 0  # where the next file's scores start
    skipped: Sequence[Sequence[str]] = ()  # (path, cause)
    carry: dict[str, Any] = field(default_factory=dict)


def stamp(path: Path) -> tuple[str, int, int]:
    """(name, size, time): a file that has changed is scored again."""
    try:
        status = path.stat()
    except OSError:
        return str(path), 0, 0
    return str(path), status.st_size, status.st_mtime_ns


def size(file: IO[Any]) -> int:
    file.flush()
    return os.fstat(file.fileno()).st_size


class Journal:
    """Three hidden files beside the output: the rows so far, the current file's scores, and a `Mark`.

    Only a preset knows how windows become rows. So a run resumes inside a long file by reading it again from
    its start, with the first `known` windows' scores taken from here and not from the network.
    """

    def __init__(self, out: Path, settings: Any, stamps: Sequence[Any], classes: int):
        self.out, self.width = out.resolve(), 4 * classes
        self.paths = [
            self.out.with_name(f".{self.out.name}.{end}") for end in ("partial", "scores", "journal")
        ]
        # keys[n] names the settings and the first n files, so the files after those may come and go.
        self.keys = [""]
        for item in (settings, *stamps, None):
            self.keys.append(hashlib.sha256(ascii((self.keys[-1], item)).encode()).hexdigest())
        del self.keys[0]

    def __enter__(self) -> Journal:
        self.out.parent.mkdir(parents=True, exist_ok=True)
        self.table = open(self.paths[0], "a", encoding="utf-8", errors="backslashreplace", newline="")
        try:
            fcntl.flock(self.table, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.table.close()
            raise InputError("another run is writing this file", self.out) from None
        except OSError:
            pass  # some cluster file systems have no locks
        self.scores, self.replay = open(self.paths[1], "ab"), open(self.paths[1], "rb")
        self.mark, end = self._read()
        self.known = (end - self.mark.score_bytes) // self.width
        self.table.truncate(self.mark.table_bytes)
        self.scores.truncate(end)
        self.replay.seek(self.mark.score_bytes)
        self.closed = False
        self._save()  # what was just cut off must not be looked for again
        return self

    def _read(self) -> tuple[Mark, int]:
        """The mark to go on from, and the end of the usable scores."""
        try:
            saved = json.loads(self.paths[2].read_text(encoding="utf-8"))
            mark, (finished, current), end = Mark(**saved["mark"]), saved["keys"], saved["score_bytes"]
            intact = size(self.table) >= mark.table_bytes
            if saved["version"] == VERSION and finished == self.keys[mark.files] and intact:
                if current == self.keys[mark.files + 1] and mark.score_bytes <= end <= size(self.scores):
                    return mark, end
                return replace(mark, score_bytes=0), 0
        except (OSError, ValueError, LookupError, TypeError):
            pass  # there is none, or none of use
        return Mark(), 0

    def recall(self) -> np.ndarray:
        """The next known window's scores (classes,)."""
        return np.frombuffer(self.replay.read(self.width), np.float32).copy()

    def remember(self, scores: np.ndarray) -> None:
        self.scores.write(scores.astype(np.float32, copy=False).tobytes())
        if time.monotonic() - self.saved > SAVE_SECONDS:
            self._save()

    def advance(self, rows: int, carry: dict[str, Any], skipped: Sequence[Sequence[str]]) -> None:
        """One more file is dealt with. Its scores are no longer needed."""
        self.mark = Mark(self.mark.files + 1, rows, size(self.table), size(self.scores), skipped, carry)
        if self.mark.score_bytes > SPENT_BYTES:
            self.scores.truncate(0)
            self.mark = replace(self.mark, score_bytes=0)
            self._save()

    def _save(self) -> None:
        for file in (self.table, self.scores):
            file.flush()
            os.fsync(file.fileno())
        keys = self.keys[self.mark.files : self.mark.files + 2]
        write_json(
            self.paths[2],
            {"version": VERSION, "keys": keys, "mark": asdict(self.mark), "score_bytes": size(self.scores)},
        )
        self.saved = time.monotonic()

    def finish(self, keep: bool) -> None:
        """Put the table in the output's place, or drop it."""
        if keep:
            self._save()
            os.replace(self.paths[0], self.out)
        for path in self.paths:
            path.unlink(missing_ok=True)
        self.closed = True

    def __exit__(self, *_: object) -> None:
        with self.table, self.scores, self.replay:
            if not self.closed and (self.mark.files or size(self.scores)):
                self._save()
            elif not self.closed:
                self.finish(keep=False)
