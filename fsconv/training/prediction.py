"""`predict`: from a model and any amount of files to a table, in constant memory."""

import copy
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from fsconv import __version__
from fsconv.data.errors import InputError
from fsconv.data.files import Paths, as_paths, find_files, suffix
from fsconv.data.omissions import Omission, files_of_other_kinds, write_omissions
from fsconv.data.progress import counted, progress, quietly, say
from fsconv.data.receipts import CLIPS_RECEIPT, REVIEW_TABLE, SUMMARY_ENDING, read_receipt, receipt_of
from fsconv.data.table import write_table
from fsconv.fields.interfaces import Scanner, Tagged, Tally
from fsconv.training.journal import Journal, stamp
from fsconv.training.model import Model, load_model
from fsconv.training.options import Prediction, take
from fsconv.training.outputs import Outputs, followed, one_file
from fsconv.training.recognition import is_scores

_END = object()  # the tag that closes a file
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
_BAR_EVERY = 32  # examples


@dataclass
class Predicted:
    """What `predict` did."""

    files: int  # the skipped ones included
    rows: int
    skipped: list[tuple[str, str]]  # (path, cause) of each file that was given up as a whole
    omissions: list[Omission]  # those files, and the parts of others that were left out
    windows: int  # scored by this call
    seconds: float  # of reading, scoring and writing


def predict(model: str | Path, inputs: Paths, out: str | Path, **options: Any) -> Predicted:
    """Score files and folders with a model file, into the table `out`. `options` are `fsconv predict`'s.

    `out` is replaced only at the end. An interrupted call, made again, goes on after its last whole file.
    """
    run, out, given = take(Prediction, options), Path(out), as_paths(inputs)
    if suffix(out) != out.suffix.lower():
        raise InputError(f"the table is written as plain text; leave out the {out.suffix}", out)
    loaded = load_model(model, run.device, **options)
    loaded.combine, loaded.precision = run.combine, run.precision
    scanner = loaded.scanner(out, options)
    scanner.clips = run.clips is not None
    if scanner.clips and not scanner.summarises:
        raise InputError(f"--clips is no option for predicting with the {loaded.preset.name} preset")
    header = scanner.header()

    # A setting may name a file, such as the genome.
    named = [Path(model), *(Path(value) for value in vars(loaded.preset).values() if isinstance(value, str))]
    table = followed(out)
    outputs = one_file(table, is_scores, [*named, *given])
    table_name, omissions_name = outputs.names
    if scanner.summarises:
        outputs = replace(outputs, names=[*outputs.names, table_name + SUMMARY_ENDING])
    outputs.check()
    if run.clips is not None:
        _clips(Path(run.clips), table).check()
    files = _inputs(given, scanner.suffixes, outputs)
    scanner.check_inputs(files)
    stamps = [stamp(path) for path in named if path.is_file()]
    settings = __version__, stamps, run.combine, run.precision, scanner.clips, repr(sorted(options.items()))

    start = time.perf_counter()
    with quietly(run.quiet), Journal(table, settings, files) as journal:
        job = _Job(loaded, scanner, files, journal, header)
        job.run()
        entries = journal.entries
        omissions = [omission for entry in entries for omission in entry.omissions]
        skipped = [(str(each.path), each.cause) for e in entries if e.skipped for each in e.omissions]
        if len(skipped) == len(files):
            path, cause = skipped[0]
            raise InputError(cause if len(files) == 1 else f"{cause} (and no other file could be read)", path)
        omissions += files_of_other_kinds(given, scanner.suffixes, [*named, table])
        journal.save()
        findings = [
            (path, None if e.skipped else e.tally.findings) for path, e in zip(files, entries, strict=True)
        ]
        if run.clips is not None:
            with _clips(Path(run.clips), table).writing() as folder:
                scanner.write_clips(folder, findings)
        with outputs.writing() as folder:
            if summary := list(scanner.summary(findings)):
                write_table(folder / (table_name + SUMMARY_ENDING), list(map(str, summary[0])), summary[1:])
            write_omissions(folder / omissions_name, omissions)
            os.replace(journal.table_path, folder / table_name)
    seconds = time.perf_counter() - start
    return Predicted(len(files), entries[-1].tally.rows, skipped, omissions, job.windows, seconds)


def _clips(folder: Path, table: Path) -> Outputs:
    """The review table and an earlier run's clips. Once that table is marked, none of them is replaced."""
    if (folder / REVIEW_TABLE).resolve().is_relative_to(table.resolve()):
        raise InputError("--clips writes its own files here; choose another --out", table)
    receipt = folder / CLIPS_RECEIPT
    names = dict.fromkeys([REVIEW_TABLE, *read_receipt(receipt)])
    return Outputs(folder, list(names), lambda path: False, receipt, flag="--clips")


def _inputs(given: Sequence[Path], suffixes: Sequence[str], outputs: Outputs) -> list[Path]:
    """The files to score. An earlier output in one of the folders is none of them."""
    named = set(given)
    ours = {(outputs.folder / name).resolve() for name in outputs.names}
    files = [path for path in find_files(given, suffixes) if path.resolve() not in ours]
    files = [path for path in files if path in named or not receipt_of(path).exists()]
    if not files:
        raise InputError(f"no files ending in {', '.join(suffixes)}", given[0] if given else None)
    return files


class _Job:
    """One stream of windows runs through all the files, so that batches are full even if files are small."""

    def __init__(
        self, model: Model, scanner: Scanner, files: Sequence[Path], journal: Journal, header: Sequence[str]
    ):
        self.model, self.scanner, self.files, self.journal = model, scanner, files, journal
        self.write_row, self.header = scanner.writer(journal.table), header
        self.sizes = [max(stamp(path)[1], 1) for path in files]  # the progress bar counts bytes
        self.windows = 0

    def run(self) -> None:
        first = len(self.journal.entries)
        if first:
            say(f"resuming after {counted(first, 'file')}")
        total, done = sum(self.sizes), sum(self.sizes[:first])
        with progress(None, "scoring", total=total, initial=done, bar_format=_BAR, miniters=0) as bar:
            scored = self.model.stream(self._examples(first, bar))
            for path in self.files[first:]:
                of_file = takewhile(lambda item: item[0] is not _END, scored)
                self._write_file(path, _checked(path, of_file))
                _drain(of_file)

    def _write_file(self, path: Path, scored: Iterator[Tagged]) -> None:
        scanner, journal = self.scanner, self.journal
        before = journal.entries[-1].tally if journal.entries else Tally()
        tally = copy.deepcopy(before)
        omissions: list[Omission] = []
        self._start_file()
        try:
            for row in scanner.rows(path, scored, tally):
                if isinstance(row, Omission):
                    omissions.append(row)
                else:
                    self.write_row(row)
                    tally.rows += 1
            _drain(scored)
        except InputError as error:
            if not scanner.skips_bad_files:
                raise
            self._start_file()
            journal.finish_file(before, [Omission.from_error(path, error)], skipped=True)
        else:
            journal.finish_file(tally, omissions, skipped=False)

    def _start_file(self) -> None:
        """Leave in the table only its header and the rows of finished files."""
        self.journal.drop_unfinished_rows()
        if not self.journal.entries:
            self.write_row(self.header)

    def _examples(self, first: int, bar: Any) -> Iterator[Tagged]:
        """Every remaining file's (tag, example), each file closed by any error as a tag, and `_END`."""
        for number in range(first, len(self.files)):
            path, size = self.files[number], self.sizes[number]
            left = float(size)
            try:
                expected = self.scanner.count(path)
                for count, (tag, example) in enumerate(self.scanner.scan(path), 1):
                    self.windows += example is not None
                    yield tag, example
                    if count % _BAR_EVERY == 0:
                        step = min(left, _BAR_EVERY * size / expected) if expected else 0
                        left -= step
                        place = f"file {number + 1}/{len(self.files)}, {self.windows} windows"
                        bar.set_postfix_str(place, refresh=False)
                        bar.update(step)
            except InputError as error:
                yield error, None
            yield _END, None
            bar.update(left)


def _checked(path: Path, scored: Iterator[Tagged]) -> Iterator[Tagged]:
    """One file's (tag, scores), up to the place where it could not be read or scored."""
    for tag, scores in scored:
        if isinstance(tag, InputError):
            raise tag
        if scores is not None and np.isnan(scores).any():
            raise InputError("the model's scores for this file are not numbers; train the model again", path)
        yield tag, scores


def _drain(items: Iterator[Any]) -> None:
    """Pass over what the scanner left of a file, so that the next one starts at its own windows."""
    for _ in items:
        pass
