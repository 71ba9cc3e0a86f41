"""What every DNA reader yields."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fsconv.data.files import open_text

OK = "ok"
LABEL_NAMES = ("label", "class")


@dataclass(slots=True)
class Record:
    """A sequence, a region, or one allele of a variant. It can be scored if its `status` is `OK`."""

    name: str
    status: str = OK
    codes: np.ndarray | None = None  # the sequence, or the reference window
    alt_codes: np.ndarray | None = None  # the window with the ALT allele put in
    label: str = ""
    columns: Mapping[str, str] = field(default_factory=dict)  # by `column_key`, for grouping
    chrom: str = ""
    span: tuple[int, int] | None = None  # first and last base on the chromosome
    pos: int | None = None  # of the window's centre, from 1
    strand: str = ""
    ref: str = ""
    alt: str = ""


def content_status(codes: np.ndarray) -> str:
    """`OK`, unless there is nothing in `codes` to score."""
    # The first base nearly always settles it, and is far quicker to look at.
    return OK if len(codes) and (codes[0] >= 0 or codes.max() >= 0) else "no_known_bases"


def text_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        yield from file


def contig_key(name: str) -> str:
    """One name for a contig's spellings: `chr1` and `1`, `chrM` and `MT`."""
    key = name.casefold().removeprefix("chr")
    return "mt" if key == "m" else key
