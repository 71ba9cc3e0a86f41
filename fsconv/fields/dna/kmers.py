"""Counts of short words, and what they tell about strands."""

from collections.abc import Iterable
from functools import cache

import numpy as np

# By Hoeffding's inequality, unstranded sequences pass this for some word less than once in 800 times.
_STRAND_SCORE = 5.5


def kmer_counts(codes: np.ndarray, k: int) -> np.ndarray:
    """How often each word occurs (4**k,), in alphabetical order. Words with an unknown base don't count."""
    if len(codes) < k:
        return np.zeros(4**k, np.int64)
    # An unknown base outweighs all the others, so that its words come out negative.
    digits = np.where(codes < 0, -(4**k), codes.astype(np.int64))
    words = np.convolve(digits, 4 ** np.arange(k), "valid")
    return np.bincount(words[words >= 0], minlength=4**k)


@cache
def mirror_words(k: int) -> np.ndarray:
    """The index of each word's reverse complement (4**k,)."""
    return np.arange(4**k)[::-1].reshape((4,) * k).T.ravel()


def looks_stranded(sequences: Iterable[np.ndarray]) -> bool:
    """Whether some word of 1, 3 or 6 bases is clearly more common than its reverse complement.

    If each sequence could as well have been read from the other strand, its excess d of a word has a random
    sign, and sum(d) / sqrt(sum(d^2)) stays small however repetitive the sequences are.
    """
    total, squares = np.zeros((2, 4 + 4**3 + 4**6))
    for codes in sequences:
        counts = {k: kmer_counts(codes, k) for k in (1, 3, 6)}
        excess = np.concatenate([count - count[mirror_words(k)] for k, count in counts.items()])
        total += excess
        squares += excess * excess
    return bool((total > _STRAND_SCORE * np.sqrt(squares)).any())
