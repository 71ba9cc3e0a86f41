"""Windows around the regions of a BED file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from fsconv.data.dna.agreement import Agreement
from fsconv.data.dna.bases import reverse_complement
from fsconv.data.dna.genome import Genome
from fsconv.data.dna.record import LABEL_NAMES, OK, Record, content_status, text_lines
from fsconv.data.errors import InputError
from fsconv.data.table import column_key

BED_COLUMNS = ("chrom", "start", "end", "name", "score", "strand")


def check_bed(path: Path, genome: Genome) -> list[str]:
    """Check that every region lies in the genome; see `Agreement.verdict`."""
    agreement = Agreement(path, genome)
    for line, cells, start, end in _regions(path):
        status = _place_region(cells["chrom"], end, genome)
        outside = f"{cells['chrom']}:{start}-{end} lies outside its contig"
        agreement.add(status, line, outside if status == "outside_contig" else cells["chrom"])
    return agreement.verdict("regions")


def read_bed(path: Path, genome: Genome, size: int, label: str | None) -> Iterator[Record]:
    """Stream a window for each region, on its own strand, with its middle at index `size // 2`.

    `label` is a column's name, or its number from 1.
    """
    for _, cells, start, end in _regions(path):
        strand = cells["strand"] if cells.get("strand") in ("+", "-") else ""
        # Of two middle bases, take the later one along the strand, so that the strands mirror each other.
        centre = max((start + end - (strand == "-")) // 2, 0)
        status = _place_region(cells["chrom"], end, genome)
        record = Record(cells.get("name", ""), status, columns=cells, chrom=cells["chrom"], strand=strand)
        record.pos, record.span = centre + 1, (centre - size // 2, centre + size // 2)
        keys = [column_key(label)] if label else LABEL_NAMES
        record.label = next((cells[key] for key in keys if cells.get(key, ".") != "."), "")
        if status == OK:
            before = (size - 1) // 2 if strand == "-" else size // 2
            codes = genome.window(genome.contig(record.chrom) or "", centre - before, size)
            record.codes = reverse_complement(codes) if strand == "-" else codes
            record.status = content_status(codes)
        yield record


def _place_region(chrom: str, end: int, genome: Genome) -> str:
    contig = genome.contig(chrom)
    return "unknown_contig" if contig is None else "outside_contig" if end > genome.lengths[contig] else OK


def _regions(path: Path) -> Iterator[tuple[int, dict[str, str], int, int]]:
    """Line, cells, start and end. Cells go by BED's names, by their numbers, and by the file's own header."""
    names: list[str] = []
    started = False
    for line, text in enumerate(text_lines(path), 1):
        row = [cell.strip() for cell in text.strip().split("\t" if "\t" in text.strip() else None)]
        if not row or re.match(r"(track|browser)\s", text):
            continue
        heading = len(row) >= 3 and "start" in row[1].lower() and "end" in row[2].lower()
        if heading and not started:
            names = [column_key(name) for name in row]
        if heading or row[0].startswith("#"):
            continue
        started = True
        if len(row) < 3:
            raise InputError(
                "a BED line starts with chrom, start and end, between tabs or spaces", path, line
            )
        if not (row[1].isdecimal() and row[2].isdecimal()) or int(row[1]) > int(row[2]):
            cause = f"start {row[1][:40]!r} and end {row[2][:40]!r} must be whole numbers, the smaller first"
            raise InputError(cause, path, line)
        cells = {str(number): cell for number, cell in enumerate(row, 1)}
        cells |= zip(BED_COLUMNS, row, strict=False)
        cells |= zip(names, row, strict=False)
        yield line, cells, int(row[1]), int(row[2])
