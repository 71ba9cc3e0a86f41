"""Sequences from FASTA files and from tables."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pysam

from fsconv.data.errors import InputError
from fsconv.data.files import open_text
from fsconv.data.labels import is_missing
from fsconv.data.table import read_table
from fsconv.fields.dna.bases import encode
from fsconv.fields.dna.record import LABEL_NAMES, Record, content_status

MAX_BASES = 10_000_000  # in one sequence

# `chr1:100-200` anywhere in a header, as bedtools and UCSC write it; NCBI's minus strand has `c200-100`.
_PLACE = re.compile(r"(?:^|[\s|=:;])([\w.-]+):(c?)(\d[\d,]{0,14})-(\d[\d,]{0,14})")
_ENSEMBL_PLACE = re.compile(r":([\w.]+):()(\d{1,12}):(\d{1,12}):-?1\b")  # chromosome:GRCh38:1:100:200:1
_SEQUENCE = {"sequence": ("seq", "sequences", "dna")}
_EXTRAS = {"id": ("name", "seq id", "sequence id"), "chrom": ("chromosome", "chr", "contig")}


def read_fasta(path: Path) -> Iterator[Record]:
    """Stream a FASTA file, gzipped or not. A record's name is its whole header line."""
    _check_start(path)
    try:
        # htslib would take a relative name such as `http:x.fa` for a URL.
        with pysam.FastxFile(str(path.absolute()), persist=False) as file:
            for entry in file:
                if entry.quality is not None:  # htslib takes a line that starts with + for FASTQ
                    raise ValueError("this is not FASTA")
                header = f"{entry.name} {entry.comment or ''}".strip()
                codes = _encode(entry.sequence or "")
                chrom, span = _place(header)
                yield Record(header, content_status(codes), codes, chrom=chrom, span=span)
    except (ValueError, OSError) as error:
        _raise_at_line(path)
        raise InputError(str(error), path) from None


def read_sequence_table(path: Path, label: str | None) -> Iterator[Record]:
    """Stream a table with a `sequence` column. Labels come from the column `label`, or the usual ones."""
    key = label or "label"
    required = _SEQUENCE | ({label: ()} if label else {})
    for row in read_table(path, required, _EXTRAS | ({} if label else {"label": LABEL_NAMES})):
        text, name = row.get("sequence"), row.get("id")
        try:
            codes = _encode("" if text == "NA" else text)  # R's missing value, which also spells two bases
        except ValueError as error:
            raise row.error(str(error)) from None
        chrom, span = _place(name)
        yield Record(
            name or f"line {row.line}",
            content_status(codes),
            codes,
            label=row.get(key),
            columns={column: cell for column, cell in row.cells.items() if cell != text},
            chrom=chrom if is_missing(row.get("chrom")) else row.get("chrom"),
            span=span,
            line=row.line,
        )


def _encode(text: str) -> np.ndarray:
    if len(text) > MAX_BASES:
        raise ValueError(
            f"a sequence has {len(text):,} bases, and the limit is {MAX_BASES:,}; "
            "a genome is given apart, beside a BED or VCF file"
        )
    return encode(text)


def _place(header: str) -> tuple[str, tuple[int, int] | None]:
    place = (_PLACE.search(header) or _ENSEMBL_PLACE.search(header)) if ":" in header else None
    if place is None:
        return "", None
    first, last = (int(end.replace(",", "")) for end in place.group(3, 4))
    if first > last and not (place[2] or "chr" in place[1]):  # such as date:2020-01
        return "", None
    chrom = re.sub(r"^.*[_.-](?=chr)", "", place[1])  # peak7_chr1 lies on chr1
    return chrom, (min(first, last), max(first, last))


def _check_start(path: Path) -> None:
    """Refuse what htslib would misread: it passes over all before the first `>`, and ignores a lone CR."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.startswith(">"):
                if file.newlines == "\r":
                    raise InputError("its lines end in a bare carriage return; save it with LF or CRLF", path)
                return
            if re.fullmatch(r"[ACGTUNacgtun]+\s*", line):
                raise InputError("bases come before any header; a FASTA record starts with '>'", path, number)
    raise InputError("there is no sequence here; a FASTA record starts with '>'", path)


def _raise_at_line(path: Path) -> None:
    """htslib counts no lines, so after a failure the file is read again to find the one at fault."""
    with open_text(path) as file:
        started = False
        for number, line in enumerate(file, 1):
            if line.startswith(">"):
                started = True
            elif started:
                try:
                    _encode(line)
                except ValueError as error:
                    raise InputError(str(error), path, number) from None
