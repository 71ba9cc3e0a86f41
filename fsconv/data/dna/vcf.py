"""Windows around the variants of a VCF or BCF file."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pysam

from fsconv.data.dna.agreement import Agreement
from fsconv.data.dna.bases import encode
from fsconv.data.dna.genome import Genome, quiet_htslib
from fsconv.data.dna.record import OK, Record, content_status, text_lines
from fsconv.data.errors import InputError
from fsconv.data.files import suffix
from fsconv.data.progress import progress
from fsconv.data.table import column_key

_BASES = re.compile(r"[ACGTNRYSWKMBDHV]+", re.IGNORECASE)


def check_vcf(path: Path, genome: Genome) -> list[str]:
    """Compare every REF with the genome, which is far quicker than scoring; see `Agreement.verdict`."""
    agreement = Agreement(path, genome)
    for line, variant in progress(_variants(path), "checking REF", unit="record"):
        status, detail = _place_variant(variant, genome)
        agreement.add(status, line, detail)
    return agreement.verdict("REF alleles")


def read_vcf(path: Path, genome: Genome, size: int, label: str | None, labelled: bool) -> Iterator[Record]:
    """Stream a record for each ALT allele. The first base of REF, and of ALT, is at index `size // 2`.

    If `labelled`, the INFO values become columns, and the one under the key `label` the label.
    """
    for _, variant in _variants(path):
        placed, _ = _place_variant(variant, genome)
        ref = variant.ref or ""
        # One fetch serves both windows: after a deletion, the alternative one reaches further.
        around, half = None, size // 2
        for allele, alt in enumerate(variant.alts or (".",)):
            status = placed if placed != OK else _allele_status(ref, alt, size)
            record = Record(variant.id or "", status, chrom=variant.chrom, pos=variant.pos, ref=ref, alt=alt)
            record.span = (variant.start - half, variant.start + half)
            if status == OK:
                if around is None:
                    contig = genome.contig(variant.chrom) or ""
                    around = genome.window(contig, variant.start - half, size + len(ref))
                record.codes = around[:size]
                pieces = around[:half], encode(alt), around[half + len(ref) :]
                record.alt_codes = np.concatenate(pieces)[:size]
                record.status = content_status(record.codes)
            if labelled:
                record.columns = _info(variant, allele)
                record.label = _info_label(variant, record, label or "LABEL")
            yield record


def _variants(path: Path) -> Iterator[tuple[int | None, pysam.VariantRecord]]:
    """Each record with its line number; BCF has no lines."""
    header = None if suffix(path) == ".bcf" else _header_lines(path)
    # Given a name instead of a file, pysam tries to seek, which fails in a plain gzip file.
    with open(path, "rb") as raw, quiet_htslib():
        try:
            file = pysam.VariantFile(raw, drop_samples=True)  # type: ignore[arg-type]
        except (ValueError, OSError):
            cause = "not a whole VCF file: it must start with ##fileformat=VCF, and have a #CHROM line"
            raise InputError(f"{cause} with tabs and no spaces", path) from None
        lines, passed = text_lines(path), 0  # read only as far as the last failure
        try:
            for line in itertools.count((header or 0) + 1):
                try:
                    yield (line if header else None), next(file)
                except StopIteration:
                    return
                except (ValueError, OSError):
                    if header is None:
                        raise InputError(f"record {line} is damaged", path) from None
                    text, passed = next(itertools.islice(lines, line - passed - 1, None), "?"), line
                    if text.strip():  # htslib fails on an empty line too, and can then go on
                        raise InputError(_vcf_fault(text), path, line) from None
        finally:
            with suppress(OSError, TypeError):  # closing a damaged file fails again, and would hide the cause
                file.close()


def _header_lines(path: Path) -> int:
    for number, line in enumerate(text_lines(path), 1):
        if line.startswith("#CHROM"):
            return number
        if line.strip() and not line.startswith("#"):
            raise InputError("this comes before the #CHROM line of a VCF header", path, number)
    raise InputError("there is no #CHROM line, so this is no VCF file", path)


def _vcf_fault(line: str) -> str:
    cells = line.split("\t")
    if len(cells) < 8:
        return f"a VCF record has at least 8 columns with tabs between them, and this has {len(cells)}"
    if not cells[1].isdigit():
        return f"the POS {cells[1][:40]!r} is not a whole number"
    return "this record does not fit the VCF format or its header, or the file is damaged here"


def _place_variant(variant: pysam.VariantRecord, genome: Genome) -> tuple[str, str]:
    """A status, and what is amiss."""
    contig, ref = genome.contig(variant.chrom), variant.ref or ""
    if contig is None:
        return "unknown_contig", variant.chrom
    if variant.start < 0 or variant.start + len(ref) > genome.lengths[contig]:
        return "outside_contig", f"{variant.chrom}:{variant.pos} lies outside its contig"
    if not _BASES.fullmatch(ref):
        return "unsupported_allele", ""
    found = genome.window(contig, variant.start, len(ref)).tobytes()
    # A REF of N, as structural variants have it, claims nothing.
    if found == encode(ref).tobytes() or ref.upper() == "N":
        return OK, ""
    letters = "".join("ACGTN"[min(code, 4)] for code in found[:20])
    return "ref_mismatch", f"REF is {ref[:20]} where the genome has {letters}"


def _allele_status(ref: str, alt: str, size: int) -> str:
    if alt == ".":
        return "no_alt"
    if not _BASES.fullmatch(alt):  # <DEL>, a breakend, or the * of an overlapping deletion
        return "unsupported_allele"
    return OK if max(len(ref), len(alt)) <= size - size // 2 else "allele_too_long"


def _info(variant: pysam.VariantRecord, allele: int) -> dict[str, str]:
    """The INFO values that belong to one ALT allele, as text."""
    columns, alts = {}, len(variant.alts or ())
    for key, value in variant.info.items():
        values, number = value if isinstance(value, tuple) else (value,), variant.header.info[key].number
        if number == "R":
            values = values[allele + 1 : allele + 2]
        elif number == "A" or (alts > 1 and len(values) == alts and number in (1, ".")):
            values = values[allele : allele + 1]
        given = (v for v in values if v is not None and v != ".")
        columns[column_key(key)] = ",".join(f"{v:g}" if isinstance(v, float) else str(v) for v in given)
    return columns


def _info_label(variant: pysam.VariantRecord, record: Record, key: str) -> str:
    """A flag has two classes, since its absence says something; a missing value is no label."""
    declared = variant.header.info.get(key)
    if declared is not None and declared.type == "Flag":
        return key if key in variant.info else f"not_{key}"
    return record.columns.get(column_key(key), "")
