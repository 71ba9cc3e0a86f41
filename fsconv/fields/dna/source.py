"""Records from a DNA file of any format."""

from collections.abc import Iterator
from pathlib import Path

from fsconv.data.errors import InputError
from fsconv.data.files import open_text, suffix
from fsconv.data.progress import progress
from fsconv.fields.dna.agreement import check_agreement
from fsconv.fields.dna.bed import place_regions, read_bed
from fsconv.fields.dna.faidx import compression
from fsconv.fields.dna.genome import Genome
from fsconv.fields.dna.record import Record
from fsconv.fields.dna.sequences import read_fasta, read_sequence_table
from fsconv.fields.dna.vcf import place_variants, read_vcf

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
        genome = _needed(genome, path)
        place = place_variants if suffix(path) in VCF else place_regions
        check_agreement(progress(place(path, genome), "checking", unit="record"), path, genome)


def read_records(
    path: Path, genome: Genome | None, size: int, label: str | None = None, labelled: bool = False
) -> Iterator[Record]:
    """Stream a file's records in order. `size` is the window around a site; sequences come whole."""
    kind = suffix(path)
    compression(path)  # refuses a file that is cut short
    if kind in FASTA:
        return read_fasta(path)
    if kind in (*TABLES, ".txt"):
        return read_sequence_table(path, label)
    if kind in VCF:
        return read_vcf(path, _needed(genome, path), size, label, labelled)
    if kind in BED:
        return read_bed(path, _needed(genome, path), size, label)
    raise InputError(f"its name must tell the format: {', '.join(SUFFIXES)}, each with or without .gz", path)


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


def _needed(genome: Genome | None, path: Path) -> Genome:
    if genome is None:
        raise InputError(
            "it holds places and no sequences, so it needs the reference FASTA as the genome option", path
        )
    return genome
