"""Windows from a reference genome."""

import hashlib
import re
import shutil
import tempfile
import weakref
import zlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pysam

from fsconv.data.errors import InputError
from fsconv.fields.dna.bases import cut, encode
from fsconv.fields.dna.faidx import open_indexed, quiet_htslib
from fsconv.fields.dna.record import contig_key

FINGERPRINT_BASES = 2**24  # a larger genome is sampled evenly
_SAMPLE = 4096  # bases in a row
# NCBI's description of a whole chromosome; those of scaffolds and patches go on after the number.
_CHROMOSOME = re.compile(r"\bchromosome:? (\w+)(?: sequence)?(?:,|$)|\b(mitochondrion)\b")
# dbSNP names the human chromosomes by their RefSeq accessions.
_HUMAN = {f"NC_{n:06}": str(n) for n in range(1, 23)}
_HUMAN |= {"NC_000023": "x", "NC_000024": "y", "NC_012920": "mt"}


class Genome:
    """A FASTA file with random access: plain, gzipped or bgzipped. Nothing is written beside it."""

    def __init__(self, path: str | Path):
        self.path = Path(path)
        if not self.path.is_file():
            raise InputError("no such genome file", path)
        scratch = Path(tempfile.mkdtemp(prefix="fsconv-genome-"))
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        try:
            with quiet_htslib():
                self._file, descriptions = open_indexed(self.path, scratch)
        except pysam.SamtoolsError:
            cause = "cannot be indexed: a genome is a FASTA file whose lines are equally long in each contig"
            raise InputError(cause, path) from None
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"cannot be indexed in {scratch.parent}: {error}", path) from None
        self.lengths: dict[str, int] = dict(zip(self._file.references, self._file.lengths, strict=True))
        self._by_key = {contig_key(name): name for name in self.lengths}
        self._by_description = _chromosomes(descriptions)

    def contig(self, name: str) -> str | None:
        """The genome's own name for a contig, if it has it."""
        if name in self.lengths:
            return name
        accession = name.partition(".")[0]
        if accession in _HUMAN:  # never by description: another version of it is another assembly
            return self._by_key.get(_HUMAN[accession])
        key = contig_key(name)
        return self._by_key.get(key) or self._by_description.get(key)

    def window(self, contig: str, start: int, size: int) -> np.ndarray:
        """Codes (size,) from `start`, counted from 0, with unknown bases beyond the contig's ends."""
        first = max(start, 0)
        try:
            codes = encode(self._file.fetch(contig, first, max(start + size, first)))
        except (ValueError, OSError) as error:
            raise InputError(f"near {contig}:{first + 1}: {error}", self.path) from None
        return cut(codes, start - first, size)

    def fingerprint(self) -> str:
        """Tells one assembly from another, whatever the file's compression, letter case and line length.

        Model files store it, so it must stay as it is.
        """
        digest = hashlib.sha256()
        step = _SAMPLE * (1 + sum(self.lengths.values()) // FINGERPRINT_BASES)
        for name in sorted(self.lengths, key=contig_key):
            length = self.lengths[name]
            digest.update(f">{contig_key(name)} {length}".encode())
            for start in range(0, length, step):
                digest.update(self.window(name, start, min(_SAMPLE, length - start)).tobytes())
        return digest.hexdigest()[:32]


def _chromosomes(descriptions: Mapping[str, str]) -> dict[str, str]:
    """The contig that is described as each chromosome, where there is only one."""
    claims = {}
    for name, description in descriptions.items():
        if match := _CHROMOSOME.search(description):
            claims[name] = contig_key(match[1] or "MT")
    counts = Counter(claims.values())
    return {key: name for name, key in claims.items() if counts[key] == 1}
