"""The peaks of assays as a training set: marks that overlap, and negatives drawn from the genome."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from fsconv.data.dataset import Segment
from fsconv.fields.dna.bases import UNKNOWN
from fsconv.fields.dna.genome import Genome

MAX_UNKNOWN = 0.1  # share of a negative's bases
MAX_CANDIDATES = 2**20  # windows of one contig
_CHUNK = 2**22  # bases that are read at once
_GC_LEVELS = 100
_C, _G = 1, 2


def labels_at_centres(regions: Sequence[Segment]) -> dict[Segment, tuple[str, ...]]:
    """For each region, the labels of all regions on its strand that hold the centre of its window."""
    by_strand = defaultdict(list)
    for region in regions:
        by_strand[region.info.chrom, region.info.strand].append(region)
    found = {region: set(region.labels) for region in regions}
    for members in by_strand.values():
        centres = np.array([region.info.centre for region in members])
        for label in {region.labels[0] for region in members}:
            stretches = np.array([region.info.region for region in members if region.labels == (label,)])
            for index in np.flatnonzero(_overlap(centres, centres + 1, stretches)):
                found[members[index]].add(label)
    return {region: tuple(sorted(labels)) for region, labels in found.items()}


def _overlap(starts: np.ndarray, ends: np.ndarray, stretches: np.ndarray) -> np.ndarray:
    """Boolean (N,): whether each half-open interval meets any of `stretches` (M, 2)."""
    begun = np.searchsorted(np.sort(stretches[:, 0]), ends, "left")
    ended = np.searchsorted(np.sort(stretches[:, 1]), starts, "right")
    return begun > ended


def gc_share(codes: np.ndarray) -> float:
    """The share of G and C among the known bases."""
    known = codes[codes != UNKNOWN]
    return float(np.mean((known == _C) | (known == _G)))


def draw_negatives(
    peaks: Sequence[Segment], avoided: np.ndarray, genome: Genome, contig: str, rng: np.random.Generator
) -> Iterator[tuple[Segment, int]]:
    """(a peak of `contig`, the start of its negative), for as many of the peaks as the contig has room.

    A negative is a window that meets none of the regions `avoided` (M, 2), and no other negative. It is
    drawn at random among those whose share of G and C is nearest to that of the peak's window.
    """
    size = len(peaks[0].data)
    starts, shares = _candidates(genome, contig, size)
    free = rng.permutation(np.flatnonzero(~_overlap(starts, starts + size, avoided)))
    levels = np.rint(shares[free] * _GC_LEVELS)
    by_level = [free[levels == level].tolist() for level in range(_GC_LEVELS + 1)]
    taken = np.zeros(len(starts), bool)

    def nearest_free(wanted: float) -> int | None:
        for level in np.argsort(np.abs(np.arange(_GC_LEVELS + 1) - wanted * _GC_LEVELS)):
            while by_level[level]:
                if not taken[candidate := by_level[level].pop()]:
                    return candidate
        return None

    for index in rng.permutation(len(peaks)):
        candidate = nearest_free(gc_share(peaks[index].data))
        if candidate is None:
            return
        start = int(starts[candidate])
        first, last = np.searchsorted(starts, (start - size + 1, start + size))
        taken[first:last] = True
        yield peaks[index], start


def _candidates(genome: Genome, contig: str, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The ascending starts of evenly spaced windows with few unknown bases, and their shares of G and C."""
    length = genome.lengths[contig]
    starts = np.arange(0, length - size + 1, max(size // 8, length // MAX_CANDIDATES))
    known, gc = np.zeros((2, len(starts)))
    for first in range(0, length, _CHUNK):
        chunk = slice(*np.searchsorted(starts, (first, first + _CHUNK)))
        offsets = starts[chunk] - first
        codes = genome.window(contig, first, min(_CHUNK + size, length - first))
        for counts, bases in ((known, codes != UNKNOWN), (gc, (codes == _C) | (codes == _G))):
            before = np.concatenate([[0], np.cumsum(bases)])
            counts[chunk] = before[offsets + size] - before[offsets]
    usable = known >= (1 - MAX_UNKNOWN) * size
    return starts[usable], gc[usable] / known[usable]
