"""The correlation of a data set with its own shifts, for continuous and for categorical values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fsconv.shape import Ints, per_axis
from fsconv.shaping.arrays import count, real_array
from fsconv.shaping.lags import LagSums, tiles

MAX_VALUES = 2**22  # lags in the window, times categories squared
MAX_CATEGORIES = 64


@dataclass(frozen=True, eq=False)
class Correlation:
    """A correlation over the lags within a radius, with lag 0 at the centre.

    `values` is (*window), or (*window, K, K) for K categories, where the window has 2 * radius + 1 lags along
    each axis. `pairs` (*window) counts the pairs of points behind each lag. Lags with too few pairs are False
    in `known` and 0 in `values`.
    """

    values: np.ndarray = field(repr=False)
    pairs: np.ndarray = field(repr=False)
    known: np.ndarray = field(repr=False)

    @property
    def radius(self) -> Ints:
        return tuple(n // 2 for n in self.pairs.shape)

    @property
    def categorical(self) -> bool:
        return self.values.ndim > self.pairs.ndim

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype)

    def __repr__(self) -> str:
        return f"Correlation(radius={self.radius}, categorical={self.categorical})"


def correlation(
    samples: Iterable[Any],
    radius: int | Sequence[int],
    masks: Iterable[Any] | None = None,
    *,
    multichannel: bool = False,
) -> Correlation:
    """The mean product of the centred data at each lag, over the mean product at lag 0.

    `samples` are arrays or tensors with equally many axes and any sizes. They are read once, one at a time.
    `masks` has a boolean array for each sample (or None), True where a point is to be used. With
    `multichannel` a sample is (channels, *size) and its mask (*size), and the result is the mean of the
    correlations of the channels that vary.
    """
    sums = None
    for sign, tile, use, reach, name in _read(samples, masks, radius, int(multichannel), 1):
        tile = tile if multichannel else tile[None]
        channels = len(tile)
        used = tile.reshape(channels, -1) if use is None else tile[:, use]
        least, most = used.min(1), used.max(1)
        if not (np.isfinite(least).all() and np.isfinite(most).all()):
            raise ValueError(f"{name} holds NaN or infinity; leave such points out with `masks`")
        if sums is None:
            # The mean is known only at the end. Subtracting a guess now keeps a large one from cancelling.
            guess = used.mean(1, dtype=float).reshape(-1, *(1,) * len(reach))
            low, high = least, most
            pairs = [(c, c) for c in range(channels)] + [(c, channels) for c in range(channels + 1)]
            sums = LagSums(reach, pairs)
        if channels != len(guess):
            raise ValueError(f"{name} has {channels} channels, and earlier samples have {len(guess)}")
        low, high = np.minimum(low, least), np.maximum(high, most)
        planes = np.zeros((channels + 1, *tile.shape[1:]))
        planes[-1] = True if use is None else use
        np.subtract(tile, guess, out=planes[:-1], where=True if use is None else use)
        sums.add(planes, sign)
    assert sums is not None  # _read raises when it finds nothing
    if not (varies := high > low).any():
        raise ValueError("the samples are constant, so they have no correlation")

    total = sums.total()
    products, singles, counts = total[:channels][varies], total[channels:-1][varies], np.rint(total[-1])
    centre = (slice(None), *(slice(r, r + 1) for r in reach))
    mean = singles[centre] / counts.max()
    both_ends = singles + np.flip(singles, tuple(range(1, singles.ndim)))
    covariance = (products - mean * both_ends) / np.maximum(counts, 1) + mean**2
    if not (np.isfinite(covariance).all() and (covariance[centre] > 0).all()):
        raise ValueError("the squares of the samples do not fit float64; rescale them")
    values = (covariance / covariance[centre]).mean(0)
    return _with_evidence((values + np.flip(values)) / 2, counts)


def categorical_correlation(
    samples: Iterable[Any],
    radius: int | Sequence[int],
    categories: int = 4,
    masks: Iterable[Any] | None = None,
) -> Correlation:
    """For each lag k the matrix (P(a at x + k, b at x) - P(a) P(b)) / sqrt(P(a) (1 - P(a)) P(b) (1 - P(b))).

    `samples` hold integer codes below `categories`; a negative code is unknown and enters no pair. Samples
    and masks are otherwise as for `correlation`. A category that never occurs has zero rows and columns.
    """
    categories = count(categories, "categories", 2, MAX_CATEGORIES)
    upper = list(itertools.combinations_with_replacement(range(categories), 2))
    sums = None
    for sign, tile, use, reach, name in _read(samples, masks, radius, 0, categories**2):
        if tile.dtype.kind == "f":
            raise TypeError(f"{name} must hold integer codes; got {tile.dtype}")
        if (top := (tile if use is None else tile[use]).max()) >= categories:
            raise ValueError(f"{name} holds the code {top}, but codes end at {categories - 1}")
        sums = sums or LagSums(reach, upper)
        planes = np.equal.outer(np.arange(categories), tile)
        sums.add(planes if use is None else planes & use, sign)
    assert sums is not None  # _read raises when it finds nothing

    joint = np.zeros((*(2 * r + 1 for r in reach), categories, categories))
    for (a, b), together in zip(upper, np.rint(sums.total()), strict=True):
        joint[..., a, b], joint[..., b, a] = together, np.flip(together)
    counts = joint.sum((-2, -1))
    joint /= np.maximum(counts, 1)[..., None, None]
    share = joint[reach].diagonal()
    if np.count_nonzero(share) < 2:
        raise ValueError("the samples hold fewer than two known symbols, so they have no correlation")
    spread = np.where(share > 0, np.sqrt(share * (1 - share)), 1)
    values = (joint - np.outer(share, share)) / np.outer(spread, spread)
    return _with_evidence(values, counts)


def _with_evidence(values: np.ndarray, pairs: np.ndarray) -> Correlation:
    """Drops the lags with too few pairs. Far lags rest on a few corners of the samples, and in smooth data
    can outrank the neighbours by chance."""
    neighbours = np.delete(pairs, pairs.size // 2).max(initial=0)
    covered = pairs >= min(max(neighbours / 5, 10), pairs.max())
    # By Bartlett's formula a lag's variance is about the sum of squares over the pairs; 400 times that many
    # pairs leave a standard error of 0.05.
    squares = np.square(values).reshape(*pairs.shape, -1).sum(-1)
    area = squares[covered].sum() / squares.flat[pairs.size // 2]
    known = covered | (pairs >= max(400 * area, 10_000))
    values[~known] = 0
    return Correlation(values, pairs.astype(np.int64), known)


def _read(
    samples: Iterable[Any], masks: Iterable[Any] | None, radius: Any, channel_axes: int, values_per_lag: int
) -> Iterator[tuple[int, np.ndarray, np.ndarray | None, Ints, str]]:
    """For each tile that has points in use: its sign, values and mask, the radius, and its sample's name."""
    if isinstance(samples, (str, bytes)) or not isinstance(samples, Iterable):
        raise TypeError(f"samples must be an iterable of arrays; got {type(samples).__name__}")
    reach: Ints = ()
    found = False
    for name, sample, mask in _with_masks(samples, masks):
        rank = sample.ndim - channel_axes
        if rank < 1:
            raise ValueError(f"{name} has no spatial axis; put a single sample in a list")
        reach = reach or _check_radius(radius, rank, values_per_lag)
        if rank != len(reach):
            raise ValueError(f"{name} has {rank} axes, and earlier samples have {len(reach)}")
        size = sample.shape[channel_axes:]
        if mask is not None and mask.shape != size:
            raise ValueError(f"{name} has size {size}, and its mask {mask.shape}")
        sums = values_per_lag * math.prod(sample.shape[:channel_axes])
        for sign, where in tiles(size, reach, sums) if sample.size else ():
            use = None if mask is None else mask[where]
            if use is None or use.any():
                found = True
                yield sign, sample[(slice(None),) * channel_axes + where], use, reach, name
    if not found:
        raise ValueError("there is nothing to correlate: no samples, or all of them empty or masked out")


def _with_masks(
    samples: Iterable[Any], masks: Iterable[Any] | None
) -> Iterator[tuple[str, np.ndarray, np.ndarray | None]]:
    remaining, end = iter(() if masks is None else masks), object()
    for i, sample in enumerate(samples):
        name = f"sample {i}"
        mask: Any = None if masks is None else next(remaining, end)
        if mask is end:
            raise ValueError(f"{name} has no mask: there are fewer masks than samples")
        if mask is not None:
            mask = real_array(mask, f"the mask of {name}")
            if mask.dtype != bool and not ((mask == 0) | (mask == 1)).all():
                raise ValueError(f"the mask of {name} holds values other than True and False")
            mask = mask.astype(bool, copy=False)
        if np.ma.is_masked(sample):
            raise TypeError(
                f"{name} is a masked array; pass its data, and the inverse of its mask in `masks`"
            )
        yield name, real_array(sample, name), mask
    if next(remaining, end) is not end:
        raise ValueError("there are more masks than samples")


def _check_radius(radius: Any, rank: int, values_per_lag: int) -> Ints:
    if np.ndim(radius) and len(radius) != rank:
        raise ValueError(
            f"the radius has {len(radius)} entries, but sample 0 has {rank} axes; "
            "samples have no channel axis, and a single sample goes in a list"
        )
    reach = per_axis(radius, rank, "radius", minimum=0)
    if (values := math.prod(2 * r + 1 for r in reach) * values_per_lag) > MAX_VALUES:
        raise ValueError(
            f"radius {reach} makes a correlation of {values:,} values; the limit is {MAX_VALUES:,}"
        )
    return reach
