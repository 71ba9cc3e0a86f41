"""What every DNA reader yields."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fsconv.data.selection import NOT_SELECTED

OK = "ok"
NO_LABEL = "no_label"
OTHER_LABEL = "other_label"
LABEL_NAMES = ("label", "class")
CAUSES = {
    "ref_mismatch": "REF is not what the genome has there",
    "outside_contig": "the position is beyond the contig's end",
    "unknown_contig": "the genome has no such contig",
    "unsupported_allele": "the allele is symbolic, a breakend or *",
    "allele_too_long": "REF or ALT is longer than half the window",
    "no_alt": "there is no ALT allele",
    "no_known_bases": "the sequence is empty, or all N",
    NO_LABEL: "the label is missing",
    OTHER_LABEL: NOT_SELECTED,
}
NEGATIVE = re.compile(
    r"(^|[\W_])(0|-1|false|no|not|non\w*|neg|negs|negatives?|random|background|bg|controls?|shuffled|decoys?"
    r"|inactive|benign|neutral|other)($|[\W_\d])",
    re.IGNORECASE,
)


@dataclass(slots=True)
class Record:
    """A sequence, a region, or one allele of a variant. It can be scored if its `status` is `OK`."""

    name: str
    status: str = OK  # or a key of CAUSES
    codes: np.ndarray | None = None  # the sequence, or the reference window
    alt_codes: np.ndarray | None = None  # the window with the ALT allele put in
    label: str = ""  # as written
    columns: Mapping[str, str] = field(default_factory=dict)  # by `column_key`, for grouping
    chrom: str = ""  # as written
    span: tuple[int, int] | None = None  # the half-open stretch of the chromosome that the codes show
    region: tuple[int, int] | None = None  # a BED line's own start and end
    pos: int | None = None  # of the window's centre, from 1
    strand: str = ""
    ref: str = ""
    alt: str = ""
    line: int | None = None  # in its file, if that has lines
    fault: str = ""  # what in a site speaks against the genome's assembly, if anything


def content_status(codes: np.ndarray) -> str:
    """`OK`, unless there is nothing in `codes` to score."""
    # The first base nearly always settles it, and is far quicker to look at.
    return OK if len(codes) and (codes[0] >= 0 or codes.max() >= 0) else "no_known_bases"


def describe(status: str) -> str:
    return f"{CAUSES[status]} ({status})"


def parse_position(text: str) -> int | None:
    """A position, also as R (`1e+05`) and pandas (`100.0`) write it. Excel's `1.23E+08` has lost digits."""
    if re.fullmatch(r"\d{1,15}(\.0+)?|\d(\.\d+)?e\+(0\d|1[0-4])", text) and float(text).is_integer():
        return int(float(text))
    return None


def contig_key(name: str) -> str:
    """One name for a contig's spellings: `chr1` and `1`, `chrM` and `MT`."""
    key = name.casefold().removeprefix("chr")
    return "mt" if key == "m" else key
