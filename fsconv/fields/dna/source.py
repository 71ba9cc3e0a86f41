"""Records from a DNA file of any format."""

from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from fsconv.data.errors import InputError
from fsconv.data.files import open_text, suffix
from fsconv.data.progress import progress
from fsconv.fields.dna.agreement import check_agreement
from fsconv.fields.dna.bases import encode, reverse_complement
from fsconv.fields.dna.bed import read_bed
from fsconv.fields.dna.faidx import compression
from fsconv.fields.dna.genome import Genome
from fsconv.fields.dna.record import OK, Record, content_status
from fsconv.fields.dna.sequences import read_fasta, read_sequence_table
from fsconv.fields.dna.vcf import read_vcf

FASTA = (".fasta", ".fa", ".fna", ".fas", ".fsa", ".ffn")
TABLES = (".csv", ".tsv")
VCF = (".vcf", ".bcf")
BED = (".bed", ".narrowpeak", ".broadpeak")
SITES = VCF + BED  # these need a genome
SUFFIXES = FASTA + TABLES + SITES
UNREAD = (".fastq", ".fq", ".gb", ".gbk", ".bigbed")  # DNA too, so they are named and not passed over


def check_sites(path: Path, genome: Genome | None) -> None:
    """Stop if a VCF or BED file belongs to another genome."""
    if suffix(path) in SITES:
        sites = read_records(path, genome, None)
        assert genome is not None
        check_agreement(progress(sites, "checking", unit="record"), path, genome)


def read_records(
    path: Path,
    genome: Genome | None,
    size: int | None,
    label: str | None = None,
    kept: Collection[str] | None = None,
) -> Iterator[Record]:
    """Stream a file's records in order. Sequences come whole, and sites with any windows of `size` bases.

    A VCF's labels are read only with `kept`, the further INFO keys that become columns.
    """
    kind = suffix(path)
    compression(path)  # refuses a file that is cut short
    if kind in FASTA:
        return read_fasta(path)
    if kind in (*TABLES, ".txt"):
        return read_sequence_table(path, label)
    if kind not in SITES:
        cause = f"its name must tell the format: {', '.join(SUFFIXES)}, each with or without .gz"
        raise InputError(cause, path)
    if genome is None:
        cause = "it holds places and no sequences, so it needs the reference FASTA as the genome option"
        raise InputError(cause, path)
    sites = read_vcf(path, genome, label, kept) if kind in VCF else read_bed(path, genome, label)
    return sites if size is None else (with_windows(site, genome, size) for site in sites)


def bases_before(size: int, strand: str) -> int:
    """How far a window starts before its site, which along the strand lies at index `size // 2`."""
    return (size - 1) // 2 if strand == "-" else size // 2


def with_windows(site: Record, genome: Genome, size: int) -> Record:
    """Give a site its window, as read along its strand, and a variant the one with ALT too."""
    if site.status == OK and max(len(site.ref), len(site.alt)) > size - size // 2:
        site.status = "allele_too_long"
    if site.status != OK or site.pos is None:
        return site
    before = bases_before(size, site.strand)
    start = site.pos - 1 - before
    # One fetch serves both windows: after a deletion, the alternative one reaches further.
    reach = size + max(len(site.ref) - len(site.alt), 0)
    around = genome.window(genome.contig(site.chrom) or "", start, reach)
    site.codes = reverse_complement(around) if site.strand == "-" else around[:size]
    if site.alt:
        pieces = around[:before], encode(site.alt), around[before + len(site.ref) :]
        site.alt_codes = np.concatenate(pieces)[:size]
    site.span, site.status = (start, start + reach), content_status(site.codes)
    return site


def estimate_windows(path: Path, size: int, per_variant: int = 2) -> int | None:
    """Roughly how many windows a file gives, from one quick pass over its text."""
    kind = suffix(path)
    if kind == ".bcf" or kind not in SUFFIXES:
        return None
    records = characters = 0
    with open_text(path) as file:
        while chunk := file.read(2**20):
            records += chunk.count(">" if kind in FASTA else "\n")
            characters += len(chunk)
    if kind in SITES:
        return records * (per_variant if kind in VCF else 1)
    # Headers and line ends are no bases, so go by the text's length only where sequences are clearly long.
    return characters // size if characters > 2 * size * records else records
