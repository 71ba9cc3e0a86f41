"""A VCF file again, with a model's answers in each record's INFO field."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from urllib.parse import quote

from fsconv.data.errors import InputError
from fsconv.fields.dna.variants import header_lines, read_variants

PREFIX = "FSCONV_"
_TEXT_COLUMNS = ("status", "label")
_FORMAT = "##fileformat="


def info_keys(columns: Sequence[str]) -> dict[str, str]:
    """A distinct and valid INFO key for each of a table's columns."""
    keys: dict[str, str] = {}
    for column in columns:
        key = PREFIX + re.sub(r"[^A-Za-z0-9]+", "_", column).upper()
        while key in keys.values():
            key += "_"
        keys[column] = key
    return keys


def annotated_header(path: Path, keys: Mapping[str, str]) -> str:
    """The file's header, in which `keys` take the place of any that an earlier run declared."""
    *lines, columns = header_lines(path)
    lines = [line for line in lines if not line.startswith(f"##INFO=<ID={PREFIX}")]
    if not lines or not lines[0].startswith(_FORMAT):
        lines.insert(0, f"{_FORMAT}VCFv4.2")
    for column, key in keys.items():
        kind = "String" if column in _TEXT_COLUMNS else "Float"
        description = f"The column {_escaped(column)} of fsconv predict"
        lines.append(f'##INFO=<ID={key},Number=A,Type={kind},Description="{description}">')
    return "\n".join([*lines, columns])


def annotated_records(path: Path, keys: Sequence[str], answers: Iterator[Sequence[object]]) -> Iterator[str]:
    """Each record's line. `answers` has the values of `keys` for each ALT allele of the file, in order."""
    for variant in read_variants(path, samples=True):
        alleles = list(islice(answers, len(variant.alts)))
        if len(alleles) < len(variant.alts):
            raise InputError("the file has changed while it was scored", path)
        entries = [e for e in variant.info.split(";") if e not in ("", ".") and not e.startswith(PREFIX)]
        if variant.alts != ["."]:  # without an allele, a key can have no value
            for key, values in zip(keys, zip(*alleles, strict=True), strict=True):
                entries.append(f"{key}={','.join(map(_value, values))}")
        cells = list(variant.cells)
        cells[1], cells[7] = str(variant.pos), ";".join(entries) or "."
        yield "\t".join(cells)


def _value(value: object) -> str:
    if value is None or value == "":
        return "."
    return _escaped(value) if isinstance(value, str) else f"{value:.6g}"


def _escaped(text: str) -> str:
    """A user's text, with VCF's escapes for whatever could end a value or a description."""
    return re.sub(r'[\s:;=%,"\\]', lambda match: quote(match[0]), text)
