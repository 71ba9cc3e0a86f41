"""Windows from a reference genome."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pysam

from fsconv.data.dna.bases import cut, encode
from fsconv.data.dna.record import contig_key
from fsconv.data.errors import InputError
from fsconv.data.files import open_text
from fsconv.data.progress import say


@contextmanager
def quiet_htslib() -> Iterator[None]:
    """Keep htslib from printing: its errors are raised anyway, and it warns of each undeclared contig."""
    level = pysam.set_verbosity(0)
    try:
        yield
    finally:
        pysam.set_verbosity(level)


class Genome:
    """A FASTA file with random access: plain, gzipped or bgzipped. Nothing is written beside it."""

    def __init__(self, path: str | Path):
        self.path = Path(path)
        if not self.path.is_file():
            raise InputError("no such genome file; give it with --genome", path)
        scratch = Path(tempfile.mkdtemp(prefix="fsconv-genome-"))
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        try:
            with quiet_htslib():
                self._file = self._open(scratch)
        except (OSError, pysam.SamtoolsError):
            cause = "cannot be indexed: a genome is a FASTA file whose lines are equally long in each contig"
            raise InputError(cause, path) from None
        self.lengths: dict[str, int] = dict(zip(self._file.references, self._file.lengths, strict=True))
        self._by_key = {contig_key(name): name for name in self.lengths}

    def _open(self, scratch: Path) -> pysam.FastaFile:
        fasta = self.path
        with open(fasta, "rb") as file:
            start = file.read(14)
        zipped = start.startswith(b"\x1f\x8b")
        needed = [Path(f"{fasta}{ending}") for ending in ((".fai", ".gzi") if zipped else (".fai",))]
        # An index older than its genome may point at the wrong bases.
        if all(index.exists() and index.stat().st_mtime >= fasta.stat().st_mtime for index in needed):
            return pysam.FastaFile(str(fasta))
        if fasta.stat().st_size > 10**8:
            say(f"Indexing {fasta}; `samtools faidx` on a plain or bgzipped copy would save this wait.")
        copy = scratch / "genome"
        if zipped and not start.endswith(b"BC"):  # only bgzip's blocks allow random access
            with open_text(fasta) as source, open(copy, "w", encoding="utf-8") as target:
                shutil.copyfileobj(source, target)
        else:
            copy.symlink_to(fasta.resolve())
        pysam.faidx(str(copy))
        return pysam.FastaFile(str(copy))

    def is_file(self, path: Path) -> bool:
        return path.samefile(self.path)

    def contig(self, name: str) -> str | None:
        """The genome's own name for a contig, if it has it."""
        return name if name in self.lengths else self._by_key.get(contig_key(name))

    def window(self, contig: str, start: int, size: int) -> np.ndarray:
        """Codes (size,) from `start`, counted from 0, with unknown bases beyond the contig's ends."""
        first = max(start, 0)
        try:
            codes = encode(self._file.fetch(contig, first, max(start + size, first)))
        except (ValueError, OSError) as error:
            raise InputError(f"near {contig}:{first + 1}: {error}", self.path) from None
        return cut(codes, start - first, size)
