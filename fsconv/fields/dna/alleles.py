"""A variant as one array of codes: its reference window, and then a short stretch around each allele."""

from typing import TypeVar

import numpy as np
from torch import Tensor

from fsconv.fields.dna.bases import cut, reverse_complement
from fsconv.fields.dna.record import Record

FLANK = 8  # bases on each side of an allele
STRETCH = 33  # bases for an allele with its flanks, among unknown ones; odd, so that it has a middle
Bases = TypeVar("Bases", np.ndarray, Tensor)


def variant_codes(record: Record, trim: bool) -> np.ndarray:
    """Codes (window + 2 * STRETCH,) of a record that has both of its windows.

    Both stretches have the same flanks. So they differ only by the change, even after an insertion or a
    deletion, which shifts all the rest of a window. With `trim`, bases that pad both alleles count as flanks.
    """
    assert record.codes is not None and record.alt_codes is not None
    left, right = _padding(record.ref.upper(), record.alt.upper()) if trim else (0, 0)
    start = len(record.codes) // 2
    ref = _stretch(record.codes, start + left, start + len(record.ref) - right)
    alt = _stretch(record.alt_codes, start + left, start + len(record.alt) - right)
    return np.concatenate([record.codes, ref, alt])


def _padding(ref: str, alt: str) -> tuple[int, int]:
    """The bases that both alleles start and end with, as far as each keeps one base.

    Beside a deletion in one record, A>G is written as ATT>GTT.
    """
    spare = min(len(ref), len(alt)) - 1
    right = next((n for n in range(spare) if ref[-1 - n] != alt[-1 - n]), spare)
    left = next((n for n in range(spare - right) if ref[n] != alt[n]), spare - right)
    return left, right


def _stretch(window: np.ndarray, start: int, end: int) -> np.ndarray:
    codes = window[start - FLANK : end + FLANK]
    if len(codes) > STRETCH:  # a long allele loses its middle
        codes = np.concatenate([codes[: STRETCH // 2], codes[-STRETCH // 2 :]])
    return cut(codes, (len(codes) - STRETCH) // 2, STRETCH)


def split_variant(variant: Bases) -> tuple[Bases, Bases, Bases]:
    """(the window, REF's stretch, ALT's stretch), from the last axis."""
    return variant[..., : -2 * STRETCH], variant[..., -2 * STRETCH : -STRETCH], variant[..., -STRETCH:]


def unchanged(window: np.ndarray, ref: np.ndarray | None = None) -> np.ndarray:
    """A window as a variant whose ALT is its REF, which is the stretch `ref` or else the middle base."""
    if ref is None:
        ref = _stretch(window, len(window) // 2, len(window) // 2 + 1)
    return np.concatenate([window, ref, ref])


def on_other_strand(variant: np.ndarray) -> np.ndarray:
    return np.concatenate([reverse_complement(part) for part in split_variant(variant)])
