"""`predict`: from a model and any amount of files to a table, in constant memory."""

from __future__ import annotations

import copy
import hashlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TextIO

from fsconv.data.errors import InputError
from fsconv.data.files import find_files, write_json
from fsconv.data.progress import progress, quietly, say
from fsconv.data.table import TableWriter, write_table
from fsconv.training.corpus import Paths, as_paths, writable
from fsconv.training.model import Model, load_model
from fsconv.training.options import Prediction, take
from fsconv.training.preset import Tally

JOURNAL_VERSION = 1
JOURNAL_SECONDS = 2.0
_END = object()  # the tag that closes a file


@dataclass
class Predicted:
    """What `predict` did. Saved after a file, it is also the point to resume from."""

    files: int = 0  # dealt with, the skipped ones included
    rows: int = 0
    windows: int = 0  # scored by this call
    seconds: float = 0.0
    skipped: list[tuple[str, str]] = field(default_factory=list)  # (path, cause)
    size: int = 0  # of the output, in bytes
    carry: dict[str, Any] = field(default_factory=dict)


def predict(model: str | Path, inputs: Paths, out: str | Path, **options: Any) -> Predicted:
    """Score files and folders with a model file, into the table `out`. `options` are `fsconv predict`'s.

    `out` is replaced only at the end. An interrupted call, made again, goes on after the last finished file.
    """
    run, out = take(Prediction, options), Path(out)
    writable(out, folder=False)
    loaded = load_model(model, run.device, **options)
    loaded.combine = run.combine
    loaded.preset.check_output(out)
    header = loaded.preset.header(loaded)
    given = as_paths(inputs)
    if out.exists() and any(path.exists() and out.samefile(path) for path in [Path(model), *given]):
        raise InputError("--out is also an input, and would be lost", out)
    ours = {out.resolve(), _skipped_list(out).resolve()}
    files = [path for path in find_files(given, loaded.preset.suffixes) if path.resolve() not in ours]
    if not files:
        raise InputError(
            f"no files ending in {', '.join(loaded.preset.suffixes)}", given[0] if given else None
        )
    with quietly(run.quiet):
        settings = repr([_stamp(Path(model)), run.combine, sorted(options.items())])
        return _Job(loaded, files, out, settings).run(header)


def _skipped_list(out: Path) -> Path:
    return out.with_name(f"{out.name}.skipped.csv")


def _stamp(path: Path) -> tuple[str, int, int]:
    """(name, size, time): a file that changed is scored again."""
    try:
        status = path.stat()
    except OSError:
        return str(path), 0, 0
    return str(path), status.st_size, status.st_mtime_ns


class _Job:
    def __init__(self, model: Model, files: Sequence[Path], out: Path, settings: str):
        self.model, self.files, self.out = model, files, out
        target = out.resolve()
        self.partial, self.journal = (
            target.with_name(f".{target.name}.{end}") for end in ("partial", "journal")
        )
        self.stamps = [_stamp(path) for path in files]
        # keys[n] names the settings and the first n files, so the files after those may come and go.
        self.keys = [hashlib.sha256(settings.encode(errors="replace")).hexdigest()]
        for stamp in self.stamps:
            self.keys.append(hashlib.sha256(ascii((self.keys[-1], stamp)).encode()).hexdigest())
        self.done = self._resume()

    def _resume(self) -> Predicted:
        try:
            saved = json.loads(self.journal.read_text(encoding="utf-8"))
            done = Predicted(**saved["done"])
            same = saved["version"] == JOURNAL_VERSION and saved["key"] == self.keys[done.files]
            if same and self.partial.stat().st_size >= done.size:
                say(f"resuming after {done.files} of {len(self.files)} files")
                done.windows, done.skipped = 0, [(path, cause) for path, cause in done.skipped]
                return done
        except (OSError, ValueError, LookupError, TypeError):
            pass  # no journal, or none of use: start again
        self.journal.unlink(missing_ok=True)
        return Predicted()

    def _save(self, file: TextIO, done: Predicted) -> None:
        file.flush()
        os.fsync(file.fileno())
        write_json(
            self.journal, {"version": JOURNAL_VERSION, "key": self.keys[done.files], "done": asdict(done)}
        )

    def run(self, header: Sequence[str]) -> Predicted:
        start = time.perf_counter()
        self.partial.parent.mkdir(parents=True, exist_ok=True)
        with open(self.partial, "a", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.truncate(self.done.size)
            writer = TableWriter(file, self.out)
            if not self.done.size:
                writer.write(header)
            self.done.size = _size(file)
            try:
                self._score(file, writer)
            finally:
                self._save(file, self.done)
        done = self.done
        if len(done.skipped) == len(self.files):
            self._tidy()
            path, cause = done.skipped[0]
            others = f" (and none of the other {len(self.files) - 1} files could be read)" * (
                len(self.files) > 1
            )
            raise InputError(cause + others, path)
        os.replace(self.partial, self.out.resolve())
        self._tidy()
        if done.skipped:
            write_table(_skipped_list(self.out), ["path", "cause"], done.skipped)
        else:
            _skipped_list(self.out).unlink(missing_ok=True)
        done.seconds = time.perf_counter() - start
        return done

    def _tidy(self) -> None:
        self.partial.unlink(missing_ok=True)
        self.journal.unlink(missing_ok=True)

    def _score(self, file: TextIO, writer: TableWriter) -> None:
        preset, saved = self.model.preset, time.monotonic()
        scored = self.model.stream(self._examples())
        for path in self.files[self.done.files :]:
            before = self.done
            tally, own = Tally(before.rows, copy.deepcopy(before.carry)), _until_end(scored)
            after = copy.copy(before)
            try:
                for row in preset.rows(self.model, path, own, tally):
                    writer.write(row)
                    tally.rows += 1
                for _ in own:
                    pass
                after.rows, after.carry = tally.rows, tally.carry
            except InputError as error:
                if not preset.skips_bad_files:
                    raise
                for _ in own:
                    pass
                file.truncate(before.size)  # a file that breaks off half-way leaves no rows
                after.skipped = [*before.skipped, (str(path), str(error).removeprefix(f"{path}: "))]
            after.files, after.size, after.windows = before.files + 1, _size(file), self.windows
            self.done = after  # one assignment, so that an interruption finds a whole record
            if time.monotonic() - saved > JOURNAL_SECONDS:
                self._save(file, after)
                saved = time.monotonic()

    def _examples(self) -> Iterator[tuple[Any, Any]]:
        """Every remaining file's (tag, example), each file closed by `_END` or by its error."""
        preset, first = self.model.preset, self.done.files
        sizes = [max(size, 1) for _, size, _ in self.stamps]
        self.windows = 0
        style = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        with progress(
            None, "scoring", total=sum(sizes), initial=sum(sizes[:first]), bar_format=style, miniters=0
        ) as bar:
            for number in range(first, len(self.files)):
                path, left, end = self.files[number], float(sizes[number]), _END
                try:
                    expected = preset.count(path)
                    for n, (tag, example) in enumerate(preset.scan(path), 1):
                        self.windows += example is not None
                        yield tag, example
                        if n % 32 == 0:
                            step = min(left, 32 * sizes[number] / expected) if expected else 0
                            left -= step
                            bar.set_postfix_str(
                                f"file {number + 1}/{len(sizes)}, {self.windows} windows", False
                            )
                            bar.update(step)
                except InputError as error:
                    end = error
                yield end, None
                bar.update(left)


def _until_end(scored: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    for tag, scores in scored:
        if tag is _END:
            return
        if isinstance(tag, InputError):
            raise tag
        yield tag, scores


def _size(file: TextIO) -> int:
    file.flush()
    return os.fstat(file.fileno()).st_size
