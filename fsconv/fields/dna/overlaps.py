"""Finding sequences that were cut from one stretch of DNA, where no coordinates tell."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from fsconv.fields.dna.bases import reverse_complement

SEED = 32  # bases that must match exactly; they fill 64 bits
MIN_OVERLAP = 0.25  # of the shorter sequence
MIN_IDENTITY = 0.95  # over the whole overlap
_FILTER_BITS = 24


def overlapping(sequences: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """Enough pairs of indices to connect the sequences that overlap, on either strand.

    Where two windows overlap, an end of one lies in the other. So only ends are looked up, and each hit is
    checked over the whole overlap. A shared repeat or adapter fails that check, and joins nothing.
    """
    ends: dict[int, tuple[int, bool, int]] = {}  # seed: its sequence, whether mirrored, and its start there
    for index, codes in enumerate(sequences):
        if len(codes) >= SEED:
            for mirrored, strand in ((False, codes), (True, reverse_complement(codes))):
                for start in (0, len(codes) - SEED):
                    seed = int(_seeds(strand[start : start + SEED])[0])
                    ends.setdefault(seed, (index, mirrored, start))
    may_be_end = np.zeros(2**_FILTER_BITS, bool)  # spares nearly all look-ups
    may_be_end[_slots(np.fromiter(ends, np.uint64))] = True

    joined = DisjointSet(range(len(sequences)))
    for index, codes in enumerate(sequences):
        seeds = _seeds(codes)
        hits = np.flatnonzero(may_be_end[_slots(seeds)])
        for seed, position in dict(zip(seeds[hits].tolist(), hits.tolist(), strict=True)).items():
            other, mirrored, start = ends.get(seed, (index, False, 0))
            if other == index or joined.connected(index, other):
                continue
            strand = reverse_complement(sequences[other]) if mirrored else sequences[other]
            if _agree(codes, strand, position - start):
                joined.merge(index, other)
                yield index, other


def _seeds(codes: np.ndarray) -> np.ndarray:
    """The SEED bases from each position on, as one number. An unknown base counts as T."""
    words, length = (codes & 3).astype(np.uint64), 1
    while length < SEED:
        words = (words[:-length] << np.uint64(2 * length)) | words[length:]
        length *= 2
    return words


def _slots(seeds: np.ndarray) -> np.ndarray:
    return seeds >> np.uint64(64 - _FILTER_BITS)


def _agree(codes: np.ndarray, other: np.ndarray, shift: int) -> bool:
    """Whether `other`, laid `shift` bases into `codes`, matches it wherever both have bases."""
    start, end = max(shift, 0), min(len(codes), shift + len(other))
    ours, theirs = codes[start:end], other[start - shift : end - shift]
    known = (ours >= 0) & (theirs >= 0)
    overlap = np.count_nonzero(known)
    shorter = min(np.count_nonzero(codes >= 0), np.count_nonzero(other >= 0))
    matches = np.count_nonzero(known & (ours == theirs))
    return bool(overlap >= max(MIN_OVERLAP * shorter, SEED) and matches >= MIN_IDENTITY * overlap)
