"""Sums of lagged products over a stream of samples, by FFT, in bounded memory."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import fft

from fsconv.shape import Ints

_TILE_CELLS = 2**18
_TILE_SIDE = 2**13
_TILE_VALUES = 2**22  # cells times the sums kept for each, so that many channels get smaller tiles
_BATCH_CELLS = 2**16  # small tiles wait until they fill a batch, which still fits the L2 cache
_SPECTRUM_CELLS = 2**21  # kept before the spectra are transformed back


def tiles(size: Ints, radius: Ints, sums: int) -> Iterator[tuple[int, tuple[slice, ...]]]:
    """Signed pieces of an array that together count each pair of points within `radius` once.

    Neighbouring tiles overlap by the radius, and each overlap is counted again with a minus sign.
    """
    cells = min(_TILE_CELLS, max(_TILE_VALUES // sums, 1))
    side = min(_TILE_SIDE, round(cells ** (1 / len(size))))
    axes = []
    for n, r in zip(size, radius, strict=True):
        step = max(side, 4 * r)
        starts = range(0, max(n - r, 1), step)
        whole = [(1, slice(start, start + step + r)) for start in starts]
        axes.append(whole + [(-1, slice(start, start + r)) for start in starts[1:] if r])
    for pieces in itertools.product(*axes):
        signs, where = zip(*pieces, strict=True)
        yield math.prod(signs), where


class LagSums:
    """For each pair (a, b) of planes and each lag k, the sum over tiles and x of a[x + k] * b[x]."""

    def __init__(self, radius: Ints, pairs: Sequence[tuple[int, int]]) -> None:
        self._radius = radius
        self._pairs = pairs
        self._sums = np.zeros((len(pairs), *(2 * r + 1 for r in radius)))
        self._waiting: dict[tuple[Ints, int], list[np.ndarray]] = defaultdict(list)
        self._waiting_cells = 0
        # Spectra add up, so tiles of one FFT length share a single inverse transform.
        self._spectra: dict[Ints, np.ndarray] = {}

    def add(self, planes: np.ndarray, sign: int) -> None:
        """Takes over a tile of (planes, *size)."""
        sizes = zip(planes.shape[1:], self._radius, strict=True)
        length = tuple(fft.next_fast_len(n + min(r, n - 1), real=True) for n, r in sizes)
        self._waiting[length, sign].append(planes)
        self._waiting_cells += len(planes) * math.prod(length)
        if self._waiting_cells >= _BATCH_CELLS:
            self._transform_waiting()
            if sum(spectrum.size for spectrum in self._spectra.values()) > _SPECTRUM_CELLS:
                self._invert_spectra()

    def total(self) -> np.ndarray:
        """(pairs, *lags), with lag 0 at the centre."""
        self._transform_waiting()
        self._invert_spectra()
        return self._sums

    def _transform_waiting(self) -> None:
        for (length, sign), batch in self._waiting.items():
            padded = np.zeros((len(batch[0]), len(batch), *length))
            for i, planes in enumerate(batch):
                padded[:, i][tuple(map(slice, planes.shape))] = planes
            spectra = fft.rfftn(padded, axes=range(-len(length), 0))
            conjugates = spectra.conj()
            if length not in self._spectra:
                self._spectra[length] = np.zeros((len(self._pairs), *spectra.shape[2:]), complex)
            accumulate = np.add if sign > 0 else np.subtract
            for total, (a, b) in zip(self._spectra[length], self._pairs, strict=True):
                products = spectra[a] * conjugates[b]
                accumulate(total, products.sum(0) if len(batch) > 1 else products[0], out=total)
        self._waiting.clear()
        self._waiting_cells = 0

    def _invert_spectra(self) -> None:
        for length, spectra in self._spectra.items():
            circular = fft.irfftn(spectra, length)
            # A tile shorter than the radius has no pairs at lags past half its FFT length.
            reach = [min(r, (n - 1) // 2) for r, n in zip(self._radius, length, strict=True)]
            central = [slice(r - k, r + k + 1) for r, k in zip(self._radius, reach, strict=True)]
            lags = np.ix_(range(len(spectra)), *(range(-k, k + 1) for k in reach))
            self._sums[(slice(None), *central)] += circular[lags]
        self._spectra.clear()
