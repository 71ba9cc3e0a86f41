"""The records of a VCF or BCF file, and their INFO values.

Text is split here, and htslib only turns BCF into text. On text it takes quadratic time in the contigs
that the header doesn't declare, fails on INFO keys that nobody asked for, and tells no line numbers.
"""

import gzip
import re
import zlib
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

import pysam

from fsconv.data.errors import InputError
from fsconv.data.files import open_text, suffix
from fsconv.data.table import column_key, unquoted
from fsconv.fields.dna.faidx import compression, quiet_htslib
from fsconv.fields.dna.record import parse_position

_COLUMNS = ["#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO"]
_DECLARATION = re.compile(r'"?##INFO=<ID=([^,]+),.*?\bNumber=([^,>]+)')
_ESCAPE = re.compile(r"%(3A|3B|3D|25|2C|0D|0A|09|20)", re.IGNORECASE)
_FLAG = "0"  # the Number of a key that has no value

info_key = lru_cache(2**14)(column_key)  # the same keys recur in every record


@dataclass(slots=True)
class Variant:
    line: int | None  # BCF has no lines
    chrom: str
    pos: int  # from 1
    name: str
    ref: str
    alts: list[str]
    info: str
    numbers: dict[str, str]  # the header's Number for each INFO key
    cells: list[str]  # the eight columns, and if the samples are read, the rest of the line

    def values(self, allele: int, wanted: Container[str] | None) -> dict[str, str | None]:
        """One ALT allele's INFO values: all, or those whose `info_key` is wanted. A lone key has None."""
        values: dict[str, str | None] = {}
        for entry in self.info.split(";"):
            key, equals, text = entry.strip().partition("=")
            if key not in ("", ".") and (wanted is None or info_key(key) in wanted):
                values[key] = self._value(key, text, allele) if equals else None
        return values

    def _value(self, key: str, text: str, allele: int) -> str:
        parts, number = text.split(","), self.numbers.get(key)
        if number == "R":
            parts, number = parts[1:], "A"
        if number in ("A", None) and len(parts) == len(self.alts):
            text = parts[allele]
        elif number == "A":  # nothing tells which allele has which value
            return ""
        return "" if text == "." else _ESCAPE.sub(lambda escape: unquote(escape[0]), text)

    def label(self, key: str, values: dict[str, str | None]) -> str:
        """The label under `key` among `values`. A flag has two classes, since its absence says something."""
        if key not in values and key not in self.numbers:
            wanted = info_key(key)
            key = next((other for other in (*values, *self.numbers) if info_key(other) == wanted), key)
        value, number = values.get(key, ""), self.numbers.get(key)
        if number == _FLAG:
            if value:
                raise ValueError(f"the header declares {key} as a flag, yet it has the value {value!r}")
            return key if key in values else f"not_{key}"
        if value is None and number is None:
            raise ValueError(f"{key} has no value; if it is a flag, declare it with Number=0 in the header")
        return value or ""


def read_variants(path: Path, samples: bool = False) -> Iterator[Variant]:
    is_bcf = suffix(path) == ".bcf"
    numbers: dict[str, str] = {}
    has_header = False
    for count, text in enumerate(_lines(path, samples), 1):
        line = None if is_bcf else count
        columns = text.split("\t", 8)
        cells = [unquoted(cell) for cell in columns[:8]]  # spreadsheets quote cells with commas
        if declared := _DECLARATION.match(text):
            numbers[declared[1]] = declared[2]
        elif cells[0].upper().startswith("#CHROM"):
            if [cell.upper() for cell in cells] != _COLUMNS:
                raise InputError(f"a VCF's columns are {' '.join(_COLUMNS)}, between tabs", path, line)
            has_header = True
        elif any(cells) and not cells[0].startswith(("#", '"#')):
            if not has_header:
                raise InputError("this comes before the #CHROM line of a VCF header", path, line)
            if len(cells) < 8:
                cause = f"a VCF record has at least 8 columns, between tabs, and this has {len(cells)}"
                raise InputError(cause, path, line)
            chrom, pos, name, ref, alts, _, _, info = cells
            position = parse_position(pos)
            if position is None:
                raise InputError(f"the POS {pos[:40]!r} is not a whole number", path, line)
            name = "" if name == "." else name
            if samples and len(columns) > 8 and (rest := columns[8].rstrip()):
                cells += map(unquoted, rest.split("\t"))
            yield Variant(line, chrom, position, name, ref, alts.split(","), info, numbers, cells)
    if not has_header:
        raise InputError("there is no #CHROM line, so this is no VCF file", path)


def header_lines(path: Path) -> list[str]:
    """The `##` lines of a valid file, and last its `#CHROM` line."""
    lines = []
    for text in _lines(path, samples=True):
        cells = [unquoted(cell) for cell in text.strip().split("\t")]
        if cells[0].upper().startswith("#CHROM"):
            lines.append("\t".join([*_COLUMNS, *cells[8:]]))
            break
        if cells[0].startswith("##"):
            lines.append("\t".join(cells))
    return lines


def _lines(path: Path, samples: bool) -> Iterator[str]:
    if suffix(path) == ".bcf":
        yield from _bcf_lines(path, samples)
    else:
        with open_text(path) as file:
            yield from file


def _bcf_lines(path: Path, samples: bool) -> Iterator[str]:
    opener = gzip.open if compression(path) else open
    try:
        # htslib goes by a file's content and name, and some of either make it fetch URLs.
        # So it gets only what starts as BCF, and no name.
        with opener(path, "rb") as content:
            if content.read(4) != b"BCF\x02":
                raise InputError("this is no BCF file; the name of a text VCF ends in .vcf", path)
        with open(path, "rb") as raw, quiet_htslib():
            file = pysam.VariantFile(raw.fileno(), drop_samples=not samples)  # type: ignore[arg-type]
            try:
                yield from str(file.header).splitlines()
                yield from map(str, file)
            finally:
                with suppress(OSError, TypeError):  # closing a damaged file fails again, and hides the cause
                    file.close()
    except InputError:
        raise
    except (ValueError, OSError, EOFError, zlib.error) as error:
        raise InputError(f"this BCF file is damaged: {error}", path) from None
