"""Windows around the regions of a BED file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fsconv.data.errors import InputError
from fsconv.data.files import open_text, suffix
from fsconv.data.table import column_key
from fsconv.fields.dna.agreement import Placement
from fsconv.fields.dna.bases import reverse_complement
from fsconv.fields.dna.genome import Genome
from fsconv.fields.dna.record import LABEL_NAMES, OK, Record, content_status, parse_position

BED_COLUMNS = ("chrom", "start", "end", "name", "score", "strand")
# Under a heading, strands may also be written as Ensembl and Bioconductor do.
_STRANDS = {"+": "+", "-": "-", "1": "+", "+1": "+", "-1": "-", ".": "", "*": "", "": ""}


class _Region(NamedTuple):
    line: int
    cells: dict[str, str]  # by BED's names, by their numbers, and by the file's own headings
    chrom: str
    start: int
    end: int
    strand: str
    centre: int


def place_regions(path: Path, genome: Genome) -> Iterator[Placement]:
    for region in _regions(path):
        status = _place(region, genome)
        fault = f"{region.chrom}:{region.start}-{region.end} lies outside its contig"
        yield Placement(region.line, region.chrom, status, fault if status == "outside_contig" else "")


def read_bed(path: Path, genome: Genome, size: int, label: str | None) -> Iterator[Record]:
    """Stream a window for each region, on its own strand, with its summit or middle at index `size // 2`.

    `label` is a column's name, or its number from 1.
    """
    keys = [column_key(label)] if label else LABEL_NAMES
    for region in _regions(path):
        cells, strand = region.cells, region.strand
        record = Record(cells.get("name", ""), _place(region, genome), chrom=region.chrom, strand=strand)
        record.columns, record.pos, record.region = cells, region.centre + 1, (region.start, region.end)
        record.label = next((cells[key] for key in keys if cells.get(key, ".") != "."), "")
        record.line = region.line
        if record.status == OK:
            first = region.centre - ((size - 1) // 2 if strand == "-" else size // 2)
            fill_window(record, genome, first, size)
        yield record


def fill_window(record: Record, genome: Genome, first: int, size: int) -> None:
    """Give a record the window that starts at `first` on its contig, as read along its strand."""
    codes = genome.window(genome.contig(record.chrom) or "", first, size)
    record.codes = reverse_complement(codes) if record.strand == "-" else codes
    record.span = (first, first + size)
    record.status = content_status(codes)


def _place(region: _Region, genome: Genome) -> str:
    contig = genome.contig(region.chrom)
    if contig is None:
        return "unknown_contig"
    return "outside_contig" if region.end > genome.lengths[contig] else OK


def _regions(path: Path) -> Iterator[_Region]:
    headings: list[str] = []
    has_summits, started = suffix(path) == ".narrowpeak", False
    with open_text(path) as file:
        for line, text in enumerate(map(str.strip, file), 1):
            cells = text.lstrip("# ").split("\t" if "\t" in text else None)
            row = [cell.strip().strip('"') for cell in cells]
            if re.match(r"(track|browser)\s", text):
                has_summits |= "type=narrowpeak" in text.lower()
            elif len(row) >= 3 and "start" in row[1].lower() and re.search("end|stop", row[2].lower()):
                if not started:
                    headings = [column_key(name) for name in row]
            elif row and not text.startswith("#"):
                started = True
                try:
                    yield _parse(line, row, headings, has_summits)
                except ValueError as error:
                    raise InputError(str(error), path, line) from None


def _parse(line: int, row: list[str], headings: list[str], has_summits: bool) -> _Region:
    if len(row) < 3:
        raise ValueError("a BED line starts with chrom, start and end, between tabs or spaces")
    start, end = parse_position(row[1]), parse_position(row[2])
    if start is None or end is None or start > end:
        raise ValueError(
            f"start {row[1][:40]!r} and end {row[2][:40]!r} must be whole numbers from 0, the smaller first"
        )
    cells = {str(number): cell for number, cell in enumerate(row, 1)}
    cells |= zip(BED_COLUMNS, row, strict=False)
    cells |= zip(headings, row, strict=False)

    strand = cells.get("strand", "")
    if "strand" not in headings and strand not in ("+", "-"):  # the sixth column may be the user's own
        strand = ""
    if strand not in _STRANDS:
        raise ValueError(f"the strand {strand[:40]!r} must be +, - or .")
    strand = _STRANDS[strand]

    summit = cells.get("10", "-1") if has_summits else cells.get("summit", "-1")
    if not (has_summits or headings) and _looks_like_peak(row, start, end):
        raise ValueError(
            "the tenth column may be narrowPeak's summit; if so, end the file's name in .narrowPeak, "
            "and if not, give the columns headings"
        )
    if summit in ("-1", "."):
        # Of two middle bases, take the later one along the strand, so that the strands mirror each other.
        centre = max((start + end - (strand == "-")) // 2, 0)
    elif (offset := parse_position(summit)) is not None and start + offset <= end:
        centre = start + offset
    else:
        raise ValueError(f"the summit {summit[:40]!r} must count from the region's start, and lie inside it")
    return _Region(line, cells, row[0], start, end, strand, centre)


def _looks_like_peak(row: list[str], start: int, end: int) -> bool:
    """ENCODE names its narrowPeak files .bed: ten columns, of which the last four are numbers."""
    if len(row) != 10 or not all(re.fullmatch(r"-?[\d.]+(e[+-]?\d+)?", cell) for cell in row[6:]):
        return False
    offset = parse_position(row[9])
    return offset is not None and start + offset <= end
