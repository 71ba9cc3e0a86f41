"""The regions of a BED file."""

import re
from collections.abc import Iterator
from pathlib import Path

from fsconv.data.errors import InputError
from fsconv.data.files import open_text, suffix
from fsconv.data.table import column_key
from fsconv.fields.dna.genome import Genome
from fsconv.fields.dna.record import LABEL_NAMES, Record, parse_position

BED_COLUMNS = ("chrom", "start", "end", "name", "score", "strand")
PEAK_COLUMNS = (*BED_COLUMNS, "signalvalue", "pvalue", "qvalue", "peak")  # broadPeak lacks the last
# Under a heading, strands may also be written as Ensembl and Bioconductor do.
_STRANDS = {"+": "+", "-": "-", "1": "+", "+1": "+", "-1": "-", ".": "", "*": "", "": ""}


def read_bed(path: Path, genome: Genome, label: str | None) -> Iterator[Record]:
    """Stream the regions, each with its summit or middle as its position, and as yet with no window.

    `label` is a column's name, or its number from 1.
    """
    keys = [column_key(label)] if label else LABEL_NAMES
    for record in _regions(path):
        cells, contig = record.columns, genome.contig(record.chrom)
        record.label = next((cells[key] for key in keys if cells.get(key, ".") != "."), "")
        start, end = record.region or (0, 0)
        if contig is None:
            record.status = "unknown_contig"
        elif end > genome.lengths[contig]:
            record.status = "outside_contig"
            record.fault = f"{record.chrom}:{start}-{end} lies outside its contig"
        yield record


def _regions(path: Path) -> Iterator[Record]:
    headings: list[str] = []
    kind, started = suffix(path), False
    with open_text(path) as file:
        for line, text in enumerate(map(str.strip, file), 1):
            cells = text.lstrip("# ").split("\t" if "\t" in text else None)
            row = [cell.strip().strip('"') for cell in cells]
            if re.match(r"(track|browser)\s", text):
                if declared := re.search("type=(narrowpeak|broadpeak)", text.lower()):
                    kind = f".{declared[1]}"
            elif len(row) >= 3 and "start" in row[1].lower() and re.search("end|stop", row[2].lower()):
                if not started:
                    headings = [column_key(name) for name in row]
            elif row and not text.startswith("#"):
                started = True
                try:
                    yield _parse(line, row, headings, kind)
                except ValueError as error:
                    raise InputError(str(error), path, line) from None


def _parse(line: int, row: list[str], headings: list[str], kind: str) -> Record:
    """`kind` is the format, as a file's ending."""
    if len(row) < 3:
        raise ValueError("a BED line starts with chrom, start and end, between tabs or spaces")
    start, end = parse_position(row[1]), parse_position(row[2])
    if start is None or end is None or start > end:
        raise ValueError(
            f"start {row[1][:40]!r} and end {row[2][:40]!r} must be whole numbers from 0, the smaller first"
        )
    cells = {str(number): cell for number, cell in enumerate(row, 1)}
    cells |= zip(BED_COLUMNS if kind == ".bed" else PEAK_COLUMNS, row, strict=False)
    cells |= zip(headings, row, strict=False)

    strand = cells.get("strand", "")
    if "strand" not in headings and strand not in ("+", "-"):  # the sixth column may be the user's own
        strand = ""
    if strand not in _STRANDS:
        raise ValueError(f"the strand {strand[:40]!r} must be +, - or .")
    strand = _STRANDS[strand]

    has_summits = kind == ".narrowpeak"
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
    name, region = cells.get("name", ""), (start, end)
    return Record(name, columns=cells, chrom=row[0], region=region, pos=centre + 1, strand=strand, line=line)


def _looks_like_peak(row: list[str], start: int, end: int) -> bool:
    """ENCODE names its narrowPeak files .bed: ten columns, of which the last four are numbers."""
    if len(row) != 10 or not all(re.fullmatch(r"-?[\d.]+(e[+-]?\d+)?", cell) for cell in row[6:]):
        return False
    offset = parse_position(row[9])
    return offset is not None and start + offset <= end
