"""The alleles of a VCF or BCF file, checked against a genome."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from fsconv.data.errors import InputError
from fsconv.fields.dna.bases import UNKNOWN, encode
from fsconv.fields.dna.genome import Genome
from fsconv.fields.dna.record import OK, Record
from fsconv.fields.dna.variants import Variant, info_key, read_variants

_BASES = re.compile(r"[ACGTNRYSWKMBDHV]+", re.IGNORECASE)
_WHOLE_RECORDS = 100  # the first ones keep every INFO key, so that a message can list the keys


def read_vcf(path: Path, genome: Genome, label: str | None, kept: Collection[str] | None) -> Iterator[Record]:
    """Stream a record for each ALT allele, as yet with no window.

    With `kept`, the INFO value under `label` becomes the label, and those under `kept` become columns.
    A population's VCF has hundreds of keys, which would not fit in memory.
    """
    label = label or "LABEL"
    wanted = {info_key(key) for key in (label, *(kept or ()))}
    for count, variant in enumerate(read_variants(path)):
        status, fault = _place(variant, genome)
        for allele, alt in enumerate(variant.alts):
            record = Record(variant.name, status, chrom=variant.chrom, pos=variant.pos, line=variant.line)
            record.ref, record.alt, record.fault = variant.ref, alt, fault
            if status == OK and not _BASES.fullmatch(alt):  # <DEL>, a breakend, or the * of a deletion
                record.status = "no_alt" if alt == "." else "unsupported_allele"
            if kept is not None:
                values = variant.values(allele, wanted if count >= _WHOLE_RECORDS else None)
                record.columns = {info_key(key): value or "" for key, value in values.items()}
                try:
                    record.label = variant.label(label, values)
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
