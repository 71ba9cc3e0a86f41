"""`predict`: from a model and any amount of files to a table, in constant memory."""

from __future__ import annotations

import copy
import io
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from fsconv.data.errors import InputError
from fsconv.data.files import find_files, suffix
from fsconv.data.omissions import Omission
from fsconv.data.progress import counted, progress, quietly, say
from fsconv.data.table import TableWriter, write_table
from fsconv.training.corpus import Paths, as_paths, writable
from fsconv.training.journal import Journal, size, stamp
from fsconv.training.model import Model, load_model
from fsconv.training.options import Prediction, take
from fsconv.training.preset import Tally

_END = object()  # the tag that closes a file
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


class _Known(NamedTuple):
    """The tag of a window that an earlier run scored."""

    tag: Any


@dataclass
class Predicted:
    """What `predict` did."""

    files: int  # the skipped ones included
    rows: int
    skipped: list[tuple[str, str]]  # (path, cause)
    omissions: list[Omission]  # those files, and the parts of others that were left out
    windows: int  # scored by this call
    seconds: float  # of reading, scoring and writing


def predict(model: str | Path, inputs: Paths, out: str | Path, **options: Any) -> Predicted:
    """Score files and folders with a model file, into the table `out`. `options` are `fsconv predict`'s.

    `out` is replaced only at the end. An interrupted call, made again, goes on where it stopped.
    """
    run, out, given = take(Prediction, options), Path(out), as_paths(inputs)
    writable(out, folder=False)
    if suffix(out) != out.suffix.lower():
        raise InputError(f"the table is written as plain text; leave out the {out.suffix}", out)
    loaded = load_model(model, run.device, **options)
    loaded.combine = run.combine
    loaded.preset.check_output(out)
    header = io.StringIO()
    TableWriter(header, out).write(loaded.preset.header(loaded))
    # A setting may name a file, such as the genome.
    named = [Path(model), *(Path(v) for v in vars(loaded.preset).values() if isinstance(v, str))]
    files = _inputs(given, loaded.preset.suffixes, out, header.getvalue(), named)
    settings = [stamp(path) for path in named if path.is_file()], run.combine, sorted(options.items())
    stamps = [stamp(path) for path in files]

    start = time.perf_counter()
    with quietly(run.quiet), Journal(out, settings, stamps, len(loaded.classes)) as journal:
        if journal.mark.files or journal.known:
            say(
                f"resuming after {counted(journal.mark.files, 'file')} and {counted(journal.known, 'window')}"
            )
        if not journal.mark.table_bytes:
            journal.table.write(header.getvalue())
            journal.mark = replace(journal.mark, table_bytes=size(journal.table))
        job = _Job(loaded, files, [max(length, 1) for _, length, _ in stamps], journal)
        job.run(TableWriter(journal.table, out))
        skipped = [(path, cause) for path, cause in journal.mark.skipped]
        journal.finish(keep=len(skipped) < len(files))
    if len(skipped) == len(files):
        path, cause = skipped[0]
        raise InputError(cause + " (and no other file could be read)" * (len(files) > 1), path)
    omissions = [Omission(path, cause) for path, cause in skipped] + job.omissions
    if omissions:
        write_table(_skipped_list(out), ["path", "cause", "start", "end", "records"], map(astuple, omissions))
    else:
        _skipped_list(out).unlink(missing_ok=True)
    return Predicted(
        len(files), journal.mark.rows, skipped, omissions, job.windows, time.perf_counter() - start
    )


def _skipped_list(out: Path) -> Path:
    return out.with_name(f"{out.name}.skipped.csv")


def _inputs(
    given: Sequence[Path], suffixes: Sequence[str], out: Path, header: str, named: list[Path]
) -> list[Path]:
    """The files to score. An earlier output in one of the folders is none of them."""
    found = find_files(given, suffixes)
    ours = {out.resolve(), _skipped_list(out).resolve()}
    files = [path for path in found if path.resolve() not in ours]
    if out.exists():
        written = header.encode(errors="backslashreplace")
        with open(out, "rb") as file:
            earlier = file.read(len(written)) == written
        if any(p.is_file() and out.samefile(p) for p in [*named, *(given if earlier else found)]):
            raise InputError("--out is also an input, and would be lost", out)
    if not files:
        raise InputError(f"no files ending in {', '.join(suffixes)}", given[0] if given else None)
    return files


class _Job:
    """One stream of windows runs through all the files, so that batches are full even if files are small."""

    def __init__(self, model: Model, files: Sequence[Path], sizes: Sequence[int], journal: Journal):
        self.model, self.files, self.sizes, self.journal = model, files, sizes, journal
        self.windows = 0
        self.omissions: list[Omission] = []

    def run(self, writer: TableWriter) -> None:
        preset, journal, first = self.model.preset, self.journal, self.journal.mark.files
        done = sum(self.sizes[:first])
        with progress(
            None, "scoring", total=sum(self.sizes), initial=done, bar_format=_BAR, miniters=0
        ) as bar:
            scored = self.model.stream(self._examples(first, bar))
            for path in self.files[first:]:
                before, own = journal.mark, self._until_end(scored)
                tally = Tally(before.rows, copy.deepcopy(before.carry))
                try:
                    for row in preset.rows(self.model, path, own, tally):
                        if isinstance(row, Omission):
                            self.omissions.append(row)
                            continue
                        writer.write(row)
                        tally.rows += 1
                    _drain(own)
                except InputError as error:
                    if not preset.skips_bad_files:
                        raise
                    with suppress(InputError):
                        _drain(own)
                    journal.table.truncate(before.table_bytes)  # a file that breaks off leaves no rows
                    cause = str(error).removeprefix(str(path)).lstrip(":, ")
                    journal.advance(before.rows, before.carry, [*before.skipped, (str(path), cause)])
                else:
                    journal.advance(tally.rows, tally.carry, before.skipped)

    def _examples(self, first: int, bar: Any) -> Iterator[tuple[Any, Any]]:
        """Every remaining file's (tag, example), each file closed by `_END` or by its error."""
        preset = self.model.preset
        for number in range(first, len(self.files)):
            path, left, end = self.files[number], float(self.sizes[number]), _END
            known = self.journal.known if number == first else 0
            try:
                expected = preset.count(path)
                for n, (tag, example) in enumerate(preset.scan(path), 1):
                    if example is not None and known:
                        tag, example, known = _Known(tag), None, known - 1
                    self.windows += example is not None
                    yield tag, example
                    if n % 32 == 0:
                        step = min(left, 32 * self.sizes[number] / expected) if expected else 0
                        left -= step
                        bar.set_postfix_str(
                            f"file {number + 1}/{len(self.files)}, {self.windows} windows", False
                        )
                        bar.update(step)
            except InputError as error:
                end = error
            yield end, None
            bar.update(left)

    def _until_end(self, scored: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        """One file's (tag, scores)."""
        for tag, scores in scored:
            if tag is _END:
                return
            if isinstance(tag, InputError):
                raise tag
            if isinstance(tag, Omission):
                self.omissions.append(tag)
                continue
            if isinstance(tag, _Known):
                tag, scores = tag.tag, self.journal.recall()
            elif scores is not None:
                self.journal.remember(scores)
            yield tag, scores


def _drain(items: Iterator[Any]) -> None:
    """Pass over what the preset left of a file, so that the next one starts at its own windows."""
    for _ in items:
        pass
