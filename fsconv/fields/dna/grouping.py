"""What ties DNA samples together: chromosomes, shared headers and shared sequence."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fsconv.data.conflicts import leave_out
from fsconv.data.dataset import Dataset, Segment
from fsconv.data.groups import link
from fsconv.fields.dna.overlaps import overlapping

# As `contig_key` spells them: 7, X, yeast's IV, the fly's 2L, and RefSeq's accessions.
_CHROMOSOME = re.compile(r"\d+[a-z]?|[ivx]+|[yzw]|mt|nc_[\d.]+")


class Origin(NamedTuple):
    """A segment's `info`."""

    chrom: str  # as `contig_key` gives it; "" if unknown
    region: tuple[int, int] | None  # of a BED line
    strand: str
    stranded: bool | None  # None if the file cannot tell
    written: str = ""  # the chromosome, as the file names it
    centre: int | None = None  # of a site's window, counted from 0


def group_sequences(data: Dataset) -> None:
    """State what `fsconv.data.groups` needs to know, beyond the segments' spans.

    The group is the chromosome, unless there is only one or the user groups by something else.
    """
    _leave_out_repeats(data)
    chromosomes = {segment.info.chrom for segment in data.segments} - {""}
    by_chromosome = len(chromosomes) > 1 and data.group_by is None
    unplaced = []
    for segment in data.segments:
        chrom = segment.info.chrom
        # Each segment is a region of its own, until overlaps join it to others.
        segment.columns = {"region": segment.group, **segment.columns}
        if chrom:
            segment.columns = {**segment.columns, "chrom": chrom}
        if chrom and by_chromosome:
            segment.group = chrom
        elif segment.span is not None:
            segment.group = f"{chrom}:{max(segment.span.start, 0)}"
        else:
            unplaced.append(segment)
    _group_by_header(unplaced)
    compared = list(dict.fromkeys([*unplaced, *filter(_may_overlap_others, data.segments)]))
    for one, other in overlapping([segment.data for segment in compared]):
        link([compared[one], compared[other]], "shared sequence")


def _may_overlap_others(segment: Segment) -> bool:
    """Whether a sequence's place is on something like a transcript, whose isoforms have other names."""
    is_site = segment.info.stranded is not None
    return not is_site and not _CHROMOSOME.fullmatch(segment.info.chrom)


def _leave_out_repeats(data: Dataset) -> None:
    """Keep a sequence on one chromosome only. Copies share a fold, so repeats would tie all together."""
    home: dict[bytes, str] = {}
    repeats = {s for s in data.segments if home.setdefault(s.identity, s.info.chrom) != s.info.chrom}
    leave_out(data, repeats, "the sequence repeats one from another chromosome")


def _group_by_header(segments: Sequence[Segment]) -> None:
    """Fragments of one gene share its header. A header that a whole class has, as `>positive`, is no gene."""
    headers = defaultdict(set)
    for segment in segments:
        headers[segment.labels].add(segment.name)
    for segment in segments:
        if segment.name and len(headers[segment.labels]) > 1:
            segment.group = f">{segment.name}"
