"""The correlation of a data set with its own shifts, for continuous and for categorical values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fsconv.shape import Ints, per_axis
from fsconv.shaping.arrays import check_count, real_array
from fsconv.shaping.lags import LagSums, tiles

MAX_VALUES = 2**22  # lags times categories squared
MAX_CATEGORIES = 64


@dataclass(frozen=True, eq=False)
class Correlation:
    """A correlation over the lags within a radius, with lag 0 at the centre.

    Below, *lags stands for 2 * radius + 1 entries along each axis.

    Attributes:
        values: (*lags), or (*lags, K, K) for K categories. It is 0 where `known` is False.
        pairs: (*lags), the number of pairs of points behind each lag.
        known: (*lags), False at the lags that have too few pairs.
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

    Args:
        samples: Arrays or tensors of (*size), with equally many axes and any sizes. They are read once, one
            at a time.
        radius: The largest lag, for all axes or for each.
        masks: For each sample None, or a boolean array of (*size) that is True where a point is to be used.
        multichannel: Samples are (channels, *size). The result is the mean of the correlations of the
            channels that vary.
    """
    sums = None
    for tile in _read_tiles(samples, masks, radius, channel_axes=int(multichannel), values_per_lag=1):
        values = tile.values if multichannel else tile.values[None]
        channels = len(values)
        used = values.reshape(channels, -1) if tile.mask is None else values[:, tile.mask]
        tile_low, tile_high = used.min(1), used.max(1)
        if not (np.isfinite(tile_low).all() and np.isfinite(tile_high).all()):
            raise ValueError(f"{tile.name} holds NaN or infinity; leave such points out with `masks`")
        if sums is None:
            # The mean is known only at the end. Subtracting a guess now keeps a large one from cancelling.
            guess = used.mean(1, dtype=float).reshape(-1, *(1,) * len(tile.radius))
            low, high = tile_low, tile_high
            # The mask is a last plane. Each channel is paired with itself, and each plane with the mask.
            pairs = [(channel, channel) for channel in range(channels)]
            pairs += [(plane, channels) for plane in range(channels + 1)]
            sums = LagSums(tile.radius, pairs)
        if channels != len(guess):
            raise ValueError(f"{tile.name} has {channels} channels, and earlier samples have {len(guess)}")
        low, high = np.minimum(low, tile_low), np.maximum(high, tile_high)
        mask = True if tile.mask is None else tile.mask
        planes = np.zeros((channels + 1, *values.shape[1:]))
        planes[-1] = mask
        np.subtract(values, guess, out=planes[:-1], where=mask)
        sums.add(planes, tile.sign)
    assert sums is not None  # _read_tiles raises when it finds nothing

    varies = high > low
    if not varies.any():
        raise ValueError("the samples are constant, so they have no correlation")
    total = sums.total()
    return _from_sums(total[:channels][varies], total[channels:-1][varies], np.rint(total[-1]))


def _from_sums(products: np.ndarray, singles: np.ndarray, counts: np.ndarray) -> Correlation:
    """The correlation from sums over the pairs of points at each lag.

    Args:
        products: (channels, *lags), of the products of the two values.
        singles: (channels, *lags), of the first value.
        counts: (*lags), the number of pairs.
    """
    lag_zero = (slice(None), *(slice(size // 2, size // 2 + 1) for size in counts.shape))
    mean = singles[lag_zero] / counts.max()
    both_ends = singles + np.flip(singles, tuple(range(1, singles.ndim)))
    covariance = (products - mean * both_ends) / np.maximum(counts, 1) + mean**2
    if not (np.isfinite(covariance).all() and (covariance[lag_zero] > 0).all()):
        raise ValueError("the squares of the samples do not fit float64; rescale them")
    values = (covariance / covariance[lag_zero]).mean(0)
    return _with_evidence((values + np.flip(values)) / 2, counts)


def categorical_correlation(
    samples: Iterable[Any],
    radius: int | Sequence[int],
    categories: int = 4,
    masks: Iterable[Any] | None = None,
) -> Correlation:
    """For each lag k the matrix (P(a at x + k, b at x) - P(a) P(b)) / sqrt(P(a) (1 - P(a)) P(b) (1 - P(b))).

    A category that never occurs has zero rows and columns.

    Args:
        samples: Arrays or tensors of integer codes, (*size). A negative code is unknown, and enters no pair.
        radius: The largest lag, for all axes or for each.
        categories: K. The codes run from 0 to K - 1.
        masks: As for `correlation`.
    """
    categories = check_count(categories, "categories", 2, MAX_CATEGORIES)
    # The pair (b, a) is the mirror image of (a, b), so only one of them is counted.
    pairs = list(itertools.combinations_with_replacement(range(categories), 2))
    sums = None
    for tile in _read_tiles(samples, masks, radius, channel_axes=0, values_per_lag=categories**2):
        if tile.values.dtype.kind == "f":
            raise TypeError(f"{tile.name} must hold integer codes; got {tile.values.dtype}")
        used = tile.values if tile.mask is None else tile.values[tile.mask]
        if used.max() >= categories:
            raise ValueError(f"{tile.name} holds the code {used.max()}, but codes end at {categories - 1}")
        if sums is None:
            sums = LagSums(tile.radius, pairs)
        one_hot = np.equal.outer(np.arange(categories), tile.values)
        sums.add(one_hot if tile.mask is None else one_hot & tile.mask, tile.sign)
    assert sums is not None  # _read_tiles raises when it finds nothing

    total = np.rint(sums.total())
    joint = np.zeros((*total.shape[1:], categories, categories))
    for (a, b), together in zip(pairs, total, strict=True):
        joint[..., a, b] = together
        joint[..., b, a] = np.flip(together)
    counts = joint.sum((-2, -1))
    joint /= np.maximum(counts, 1)[..., None, None]
    share = joint[tile.radius].diagonal()
    if np.count_nonzero(share) < 2:
        raise ValueError("the samples hold fewer than two known symbols, so they have no correlation")
    spread = np.where(share > 0, np.sqrt(share * (1 - share)), 1)
    values = (joint - np.outer(share, share)) / np.outer(spread, spread)
    return _with_evidence(values, counts)


def _with_evidence(values: np.ndarray, pairs: np.ndarray) -> Correlation:
    """Drops the lags with too few pairs.

    Far lags rest on a few corners of the samples, and in smooth data can outrank the neighbours by chance.
    """
    neighbours = np.delete(pairs, pairs.size // 2).max(initial=0)
    covered = pairs >= min(max(neighbours / 5, 10), pairs.max())
    # By Bartlett's formula a lag's variance is about the sum of squares over the pairs; 400 times that many
    # pairs leave a standard error of 0.05.
    squares = np.square(values).reshape(*pairs.shape, -1).sum(-1)
    area = squares[covered].sum() / squares.flat[pairs.size // 2]
    known = covered | (pairs >= max(400 * area, 10_000))
    values[~known] = 0
    return Correlation(values, pairs.astype(np.int64), known)


class _Tile(NamedTuple):
    """A piece of a sample; see `lags.tiles`."""

    sign: int
    values: np.ndarray
    mask: np.ndarray | None
    radius: Ints  # the user's, with one entry for each axis
    name: str  # of the sample, for errors


def _read_tiles(
    samples: Iterable[Any], masks: Iterable[Any] | None, radius: Any, channel_axes: int, values_per_lag: int
) -> Iterator[_Tile]:
    """Checks the samples, and cuts them into tiles. Those with no point in use are left out."""
    if isinstance(samples, (str, bytes)) or not isinstance(samples, Iterable):
        raise TypeError(f"samples must be an iterable of arrays; got {type(samples).__name__}")
    reach: Ints = ()
    all_channels = (slice(None),) * channel_axes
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
        if sample.size == 0:
            continue
        for sign, where in tiles(size, reach, sums):
            tile_mask = None if mask is None else mask[where]
            if tile_mask is None or tile_mask.any():
                found = True
                yield _Tile(sign, sample[all_channels + where], tile_mask, reach, name)
    if not found:
        raise ValueError("there is nothing to correlate: no samples, or all of them empty or masked out")


def _with_masks(
    samples: Iterable[Any], masks: Iterable[Any] | None
) -> Iterator[tuple[str, np.ndarray, np.ndarray | None]]:
    remaining = iter(() if masks is None else masks)
    end = object()  # None cannot mark the end, since it is a valid mask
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
