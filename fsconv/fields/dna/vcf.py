"""Windows around the variants of a VCF or BCF file."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fsconv.data.errors import InputError
from fsconv.data.table import column_key
from fsconv.fields.dna.agreement import Placement
from fsconv.fields.dna.bases import UNKNOWN, encode
from fsconv.fields.dna.genome import Genome
from fsconv.fields.dna.record import OK, Record, content_status
from fsconv.fields.dna.variants import Variant, read_variants

_BASES = re.compile(r"[ACGTNRYSWKMBDHV]+", re.IGNORECASE)


def place_variants(path: Path, genome: Genome) -> Iterator[Placement]:
    """Compare every REF with the genome, which is far quicker than scoring."""
    for variant in read_variants(path):
        yield Placement(variant.line, variant.chrom, *_place(variant, genome))


def read_vcf(path: Path, genome: Genome, size: int, label: str | None, labelled: bool) -> Iterator[Record]:
    """Stream a record for each ALT allele. The first base of REF, and of ALT, is at index `size // 2`.

    If `labelled`, the INFO values become columns, and the one under the key `label` the label.
    """
    half = size // 2
    for variant in read_variants(path):
        placed, _ = _place(variant, genome)
        ref, start = variant.ref, variant.pos - 1 - half
        for allele, alt in enumerate(variant.alts):
            status = placed if placed != OK else _allele_status(ref, alt, size)
            record = Record(variant.name, status, chrom=variant.chrom, pos=variant.pos, ref=ref, alt=alt)
            if status == OK:
                # One fetch serves both windows: after a deletion, the alternative one reaches further.
                reach = size + max(len(ref) - len(alt), 0)
                around = genome.window(genome.contig(variant.chrom) or "", start, reach)
                pieces = around[:half], encode(alt), around[half + len(ref) :]
                record.codes, record.alt_codes = around[:size], np.concatenate(pieces)[:size]
                record.span = (start, start + reach)
                record.status = content_status(record.codes)
            if labelled:
                record.line = variant.line
                values = variant.values(allele)
                record.columns = {column_key(key): value or "" for key, value in values.items()}
                try:
                    record.label = variant.label(label or "LABEL", values)
                except ValueError as error:
                    raise InputError(str(error), path, variant.line) from None
            yield record


def _place(variant: Variant, genome: Genome) -> tuple[str, str]:
    """A status, and what speaks against the assembly."""
    contig, ref, start = genome.contig(variant.chrom), variant.ref, variant.pos - 1
    if contig is None:
        return "unknown_contig", ""
    length = genome.lengths[contig]
    if start < 0 or start + len(ref) > length:
        if ref.upper() == "N" and variant.pos in (0, length + 1):  # how VCF writes a telomere
            return "outside_contig", ""
        return "outside_contig", f"{variant.chrom}:{variant.pos} lies outside its contig"
    if not _BASES.fullmatch(ref):
        return "unsupported_allele", ""
    found = genome.window(contig, start, len(ref))
    # A REF of N, as structural variants have it, claims nothing.
    if found.tobytes() == encode(ref).tobytes() or ref.upper() == "N":
        return OK, ""
    letters = "".join("ACGTN"[code] for code in found[:20])
    # Swapped alleles are common in files of the right assembly, and a masked base proves nothing.
    if letters in map(str.upper, variant.alts) or (found == UNKNOWN).any():
        return "ref_mismatch", ""
    return "ref_mismatch", f"REF is {ref[:20]} where the genome has {letters}"


def _allele_status(ref: str, alt: str, size: int) -> str:
    if alt == ".":
        return "no_alt"
    if not _BASES.fullmatch(alt):  # <DEL>, a breakend, or the * of an overlapping deletion
        return "unsupported_allele"
    return OK if max(len(ref), len(alt)) <= size - size // 2 else "allele_too_long"
