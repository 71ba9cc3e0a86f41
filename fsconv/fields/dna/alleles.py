"""A variant as one array of codes: its reference window, and then a short stretch around each allele."""

from typing import TypeVar

import numpy as np
from torch import Tensor

from fsconv.fields.dna.bases import cut, reverse_complement
from fsconv.fields.dna.record import Record

FLANK = 8  # bases on each side of an allele
STRETCH = 33  # bases for an allele with its flanks, among unknown ones; odd, so that it has a middle
Bases = TypeVar("Bases", np.ndarray, Tensor)


def variant_codes(record: Record) -> np.ndarray:
    """Codes (window + 2 * STRETCH,) of a record that has both of its windows.

    Both stretches have the same flanks. So they differ only by the change, even after an insertion or a
    deletion, which shifts all the rest of a window.
    """
    assert record.codes is not None and record.alt_codes is not None
    stretches = _stretch(record.codes, len(record.ref)), _stretch(record.alt_codes, len(record.alt))
    return np.concatenate([record.codes, *stretches])


def _stretch(window: np.ndarray, allele_length: int) -> np.ndarray:
    start = len(window) // 2
    codes = window[start - FLANK : start + allele_length + FLANK]
    if len(codes) > STRETCH:  # a long allele loses its middle
        codes = np.concatenate([codes[: STRETCH // 2], codes[-STRETCH // 2 :]])
    return cut(codes, (len(codes) - STRETCH) // 2, STRETCH)


def split_variant(variant: Bases) -> tuple[Bases, Bases, Bases]:
    """(the window, REF's stretch, ALT's stretch), from the last axis."""
    return variant[..., : -2 * STRETCH], variant[..., -2 * STRETCH : -STRETCH], variant[..., -STRETCH:]


def unchanged(window: np.ndarray, ref_length: int) -> np.ndarray:
    """A window as a variant whose ALT is its REF."""
    stretch = _stretch(window, ref_length)
    return np.concatenate([window, stretch, stretch])


def on_other_strand(variant: np.ndarray) -> np.ndarray:
    return np.concatenate([reverse_complement(part) for part in split_variant(variant)])
