"""The unfinished output of `predict`, kept so that an interrupted run goes on after its last whole file."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from fsconv.data.errors import InputError
from fsconv.data.omissions import Omission
from fsconv.fields.interfaces import Tally
from fsconv.training.store import fingerprint

SAVE_SECONDS = 2.0


@dataclass(frozen=True)
class Entry:
    """One finished input file, and the state of the output after it."""

    key: str  # of the settings and the file
    table_bytes: int
    tally: Tally
    omissions: list[Omission]
    skipped: bool  # given up as a whole, for the cause in its one omission


def stamp(path: Path) -> tuple[str, int, int]:
    """(name, size, time): a file that has changed is scored again."""
    try:
        status = path.stat()
    except OSError:
        return str(path), 0, 0
    return str(path), status.st_size, status.st_mtime_ns


class Journal:
    """Hidden files beside the output: the rows so far, a log with a line for each `Entry`, and a lock."""

    def __init__(self, out: Path, settings: Any, files: Sequence[Path]):
        self.out = out
        self.table_path = out.with_name(f".{out.name}.partial")
        self._log_path = out.with_name(f".{out.name}.journal")
        self._lock = FileLock(out.with_name(f".{out.name}.lock"), timeout=0)
        settings_key = fingerprint(settings)
        self._keys = [fingerprint(settings_key, stamp(path)) for path in files]
        self.entries: list[Entry] = []

    def __enter__(self) -> Journal:
        self.out.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError("another run is writing this file", self.out) from None
        self.table = open(self.table_path, "a", encoding="utf-8", errors="backslashreplace", newline="")
        self._log = open(self._log_path, "a+b")
        self._resume()
        self.drop_unfinished_rows()
        self._saved_entries, self._saved_at = len(self.entries), time.monotonic()
        return self

    def _resume(self) -> None:
        """Take up the log's entries as far as they match the files, and cut off the rest."""
        usable_bytes, table_bytes = 0, self._table_bytes()
        entries = TypeAdapter(Entry)
        self._log.seek(0)
        for key, line in zip(self._keys, self._log, strict=False):
            try:
                entry = entries.validate_python(json.loads(line))
            except ValueError:  # cut short by a crash
                break
            if entry.key != key or entry.table_bytes > table_bytes or not line.endswith(b"\n"):
                break
            self.entries.append(entry)
            usable_bytes += len(line)
        self._log.seek(usable_bytes)
        self._log.truncate()

    def _table_bytes(self) -> int:
        self.table.flush()
        return os.fstat(self.table.fileno()).st_size

    def drop_unfinished_rows(self) -> None:
        self.table.truncate(self.entries[-1].table_bytes if self.entries else 0)

    def finish_file(self, tally: Tally, omissions: list[Omission], skipped: bool) -> None:
        key = self._keys[len(self.entries)]
        self.entries.append(Entry(key, self._table_bytes(), tally, omissions, skipped))
        if time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        """The rows reach the disk before the entries that vouch for them."""
        self.table.flush()
        os.fsync(self.table.fileno())
        for entry in self.entries[self._saved_entries :]:
            self._log.write(json.dumps(asdict(entry)).encode() + b"\n")
        self._log.flush()
        self._saved_entries, self._saved_at = len(self.entries), time.monotonic()

    def __exit__(self, *_: object) -> None:
        """Keep the files only if there is something to resume."""
        try:
            with self.table, self._log:
                if self.table_path.exists() and not all(entry.skipped for entry in self.entries):
                    self.save()
                else:
                    self.table_path.unlink(missing_ok=True)
                    self._log_path.unlink()
        finally:
            Path(self._lock.lock_file).unlink(missing_ok=True)
            self._lock.release()
