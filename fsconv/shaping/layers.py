"""From a correlation to one shape per layer (Li, Li, Fern and Raich, ICLR 2017).

Each layer fits the correlation C with a sparse filter f applied to P, what the layers before it have made of
a unit impulse:  minimise |C - f * P|^2 + penalty |f|_1.  Its shape is the support of f.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import fft

from fsconv.shape import Ints, per_axis
from fsconv.shaping.arrays import check_count, real_array
from fsconv.shaping.causal import forecasting_taps
from fsconv.shaping.correlations import MAX_VALUES, Correlation
from fsconv.shaping.design import Design, LayerDesign
from fsconv.shaping.solver import GroupLasso

MAX_DFMAX = 256
MAX_LAYERS = 1024


def design_shapes(
    corr: Correlation | Any,
    blocks: Sequence[int] = (2, 2, 2, 2),
    pool: int | Sequence[int] = 2,
    dfmax: int | Iterable[int] = 9,
    size: int | Sequence[int] | None = None,
) -> Design:
    """A shape of at most `dfmax` taps, the origin among them, for each conv of a network.

    Args:
        corr: A `Correlation`, or an array of odd sizes with lag 0 at its centre.
        blocks: The number of convolutions before the first pool, between pools, and after the last.
        pool: The size of each pool, for all axes or for each.
        dfmax: The most taps of a shape. Of several values the smallest wins whose shapes all span every axis,
            or else the largest.
        size: The spatial size of the network's input. If given, taps that could never touch a layer's
            feature map are left out.
    """
    corr = corr if isinstance(corr, Correlation) else _from_array(corr)
    rank = len(corr.radius)
    if not isinstance(blocks, (Sequence, np.ndarray)) or not len(blocks):
        raise TypeError(f"blocks lists the number of convs between pools, such as (2, 2); got {blocks!r}")
    depths = [check_count(depth, "an entry of blocks", 0, MAX_LAYERS) for depth in blocks]
    check_count(sum(depths), "the number of convs", 1, MAX_LAYERS)
    factors = per_axis(pool, rank, "pool", minimum=1)
    sizes = None if size is None else per_axis(size, rank, "size", minimum=1)
    total_pool = tuple(factor ** (len(depths) - 1) for factor in factors)
    _check_room_for_pools(total_pool, corr.radius, sizes)

    def design_layers(budget: int) -> Iterable[LayerDesign]:
        state = DesignState.start(corr)
        for block, depth in enumerate(depths):
            if block > 0:
                state = state.pooled(factors)
            reach = None
            if sizes is not None:
                reach = [length // stride - 1 for length, stride in zip(sizes, state.stride, strict=True)]
            for _ in range(depth):
                layer, state = state.fit(budget, reach)
                yield layer

    return choose_dfmax(design_layers, read_dfmax(dfmax), corr)


def _check_room_for_pools(total_pool: Ints, radius: Ints, size: Ints | None) -> None:
    if size is not None and np.less(size, total_pool).any():
        raise ValueError(f"the pools divide the input by {total_pool}, which leaves nothing of size {size}")
    for axis, factor in enumerate(total_pool):
        last_map_has_neighbours = size is None or size[axis] >= 2 * factor
        if 0 < radius[axis] < factor and last_map_has_neighbours:
            raise ValueError(
                f"the pools divide lags by {total_pool}, so radius {radius} leaves the last layers no "
                "taps to choose from; compute the correlation with a radius several times that"
            )


def read_dfmax(dfmax: int | Iterable[int]) -> list[int]:
    """The values of `dfmax` to try, in rising order."""
    values = dfmax if isinstance(dfmax, Iterable) else [dfmax]
    if not (budgets := sorted({check_count(value, "dfmax", 1, MAX_DFMAX) for value in values})):
        raise ValueError("dfmax needs at least one value")
    return budgets


def choose_dfmax(
    layers: Callable[[int], Iterable[LayerDesign]], budgets: Sequence[int], corr: Correlation
) -> Design:
    """The design for the first of `budgets` that has no degenerate layer, or else for the last."""
    for budget in budgets:
        design = Design(tuple(layers(budget)), budget, corr)
        if not any(layer.degenerate for layer in design.layers):
            break
    return design


@dataclass(frozen=True, eq=False)
class DesignState:
    """How far the design has come between two layers. Continuous data is the case of K = 1 categories."""

    target: np.ndarray  # C: (K, K, *lags)
    response: np.ndarray  # P: (K, K, *lags)
    known: np.ndarray  # (*lags): the lags with evidence; C and P are 0 at the others
    stride: Ints  # input cells to a lag
    seen: np.ndarray  # (*lags): the lags that reach lag 0 through the taps of the layers so far

    @classmethod
    def start(cls, corr: Correlation) -> DesignState:
        target = np.moveaxis(corr.values, (-2, -1), (0, 1)) if corr.categorical else corr.values[None, None]
        centre = np.zeros(corr.known.shape)
        centre[corr.radius] = 1
        impulse = np.multiply.outer(np.eye(len(target)), centre)
        return cls(target, impulse, corr.known, (1,) * len(corr.radius), centre > 0)

    @property
    def radius(self) -> np.ndarray:
        return np.array(self.known.shape) // 2

    def pooled(self, factors: Ints) -> DesignState:
        """The state for the average-pooled signal."""
        kept = tuple(slice(r % p, None, p) for r, p in zip(self.radius, factors, strict=True))
        known = self.known[kept]
        # Dividing by the weight of the known lags keeps the outermost lags from fading.
        weight = np.where(known, _pool_correlation(self.known.astype(float), factors), np.inf)
        target, response = (_pool_correlation(x, factors) / weight for x in (self.target, self.response))
        stride = tuple(s * p for s, p in zip(self.stride, factors, strict=True))
        seen = _pool_correlation(self.seen.astype(float), factors) > 0
        return DesignState(target, response, known, stride, seen)

    def fit(
        self, dfmax: int, reach: Any = None, step: Sequence[int] | None = None, box: np.ndarray | None = None
    ) -> tuple[LayerDesign, DesignState]:
        """The next layer and the state after it. Taps are multiples of `step`, at most `reach` from 0.

        If the taps of a `box` are given, the nearest of them fill the shape up to their number.
        """
        step = step or [1] * len(self.stride)
        candidates = self._candidates(self.radius if reach is None else reach, step)
        # The candidates are sorted and symmetric, so the second half starts at lag 0 and mirrors the first.
        half = candidates[len(candidates) // 2 :]
        chosen, response, penalty, violation = self._lasso(half, dfmax)
        taps = np.unique(np.concatenate([chosen, -chosen, half[:1]]), axis=0)
        # The layer passes its input on if f is zero, as when the first taps to enter are tied and too many;
        # and if it has a tap for every lag, since that exact fit would leave the next layers a single tap.
        passes = not len(chosen) or len(taps) == self.known.sum()
        if box is not None:
            taps = _filled(taps, box, len(box))
        layer, state = self._with_layer(taps, candidates, step)
        layer = replace(layer, penalty=penalty, violation=violation)
        return layer, state if passes else replace(state, response=response * self.known)

    def fit_causal(
        self, count: int, reach: Any, step: Sequence[int], causal: np.ndarray, box: np.ndarray
    ) -> tuple[LayerDesign, DesignState]:
        """`fit` for a layer that sees no lag above 0 along the `causal` axes.

        Where fewer than `count` taps improve the forecast, the nearest taps of `box` fill the shape up.
        """
        candidates = self._candidates(reach, step)
        correlation = np.trace(self.target)
        variance = correlation[tuple(self.radius)]
        taps = np.zeros((1, len(step)), int)
        if variance > 0:
            taps = forecasting_taps(correlation / variance, self.seen, candidates, causal, count)
        return self._with_layer(_filled(taps, box, count), candidates, step)

    def _with_layer(
        self, taps: np.ndarray, candidates: np.ndarray, step: Sequence[int]
    ) -> tuple[LayerDesign, DesignState]:
        """The report on a layer with these taps, and the state that has seen through them."""
        free_axes = np.count_nonzero(candidates, axis=0) > 0
        box = _nearest_box(len(taps), free_axes)
        layer = LayerDesign(
            offsets=tuple(map(tuple, taps.tolist())),
            kernel_size=tuple((np.ptp(taps, axis=0) + 1).tolist()),
            origin=tuple((-taps.min(0)).tolist()),
            stride=self.stride,
            degenerate=bool((free_axes & ~taps.any(0)).any()),
            data_term=self._data_term(taps),
            box=box,
            box_data_term=self._data_term(np.array(list(np.ndindex(*box))) * step),
        )
        seen = np.zeros_like(self.seen)
        for tap in taps:
            seen |= _shifted(self.seen[None, None], tap)[0, 0]
        return layer, replace(self, seen=seen)

    def _candidates(self, reach: Sequence[int] | np.ndarray, step: Sequence[int]) -> np.ndarray:
        """(candidates, axes): the known lags that are multiples of `step` and at most `reach` from 0."""
        lags = np.argwhere(self.known) - self.radius
        return lags[((lags % step == 0) & (abs(lags) <= reach)).all(1)]

    def _lasso(self, lags: np.ndarray, dfmax: int) -> tuple[np.ndarray, np.ndarray, float, float]:
        """Fits f. `lags` start at 0, and each stands for its mirror image too.

        Returns the lags in the support of f, then f * P, the penalty and the KKT violation.
        """
        categories = len(self.target)
        # A lag and its mirror image are one group, with K x K weights on each side. Continuous data is
        # symmetric, so there the sides share one weight and one column, and the lasso is the plain one.
        sides = np.stack([lags, -lags], axis=1)[:, : 1 if categories == 1 else 2]
        products_with_columns = self._correlator(sides.reshape(-1, lags.shape[1]))

        def column(lag: np.ndarray) -> np.ndarray:
            moved = _shifted(self.response, lag)
            return (moved + np.flip(moved)) / 2 if categories == 1 else moved

        def gram_rows(group: int) -> np.ndarray:
            return np.concatenate([products_with_columns(column(lag)) for lag in sides[group]])

        sizes = np.full(len(lags), sides.shape[1] * categories)
        costs = np.where(lags.any(1), 2, 0)  # the origin is always kept, so it is paid for beforehand
        problem = GroupLasso(products_with_columns(self.target).T.copy(), sizes, gram_rows)
        solution = problem.last_within(costs, dfmax - 1)
        weights = solution.coef.reshape(*sides.shape[:2], categories, categories)
        response = np.zeros_like(self.response)
        for group in solution.support:
            for lag, weight in zip(sides[group], weights[group], strict=True):
                response += np.einsum("ba,bc...->ac...", weight, column(lag))
        # The solver halves the squares, and the norm of two equal sides is sqrt(2) less than their sum.
        scale = 2 / math.sqrt(sides.shape[1])
        return lags[solution.support], response, solution.penalty * scale, solution.violation * scale

    def _correlator(self, lags: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Inner products with the lasso's columns, the shifts of P: (K, K, *lags) -> (K, lags * K)."""
        axes = tuple(range(-len(self.stride), 0))
        extent = abs(np.argwhere(self.response.any((0, 1))) - self.radius).max(0, initial=0)
        length = [fft.next_fast_len(int(n), real=True) for n in self.known.shape + extent]
        spectrum = fft.rfftn(self.response, length, axes).conj()
        where = np.ravel_multi_index(tuple(lags.T), length, mode="wrap")

        def products_with_columns(image: np.ndarray) -> np.ndarray:
            cross = np.einsum("ac...,bc...->ab...", fft.rfftn(image * self.known, length, axes), spectrum)
            products = fft.irfftn(cross, length, axes).reshape(*image.shape[:2], -1)[..., where]
            return products.swapaxes(1, 2).reshape(len(image), -1)

        return products_with_columns

    def _data_term(self, taps: np.ndarray) -> float:
        """The largest root-mean-square distance between two taps' inputs, in standard deviations."""
        correlation = np.trace(self.target)
        lags = (taps[:, None] - taps).reshape(-1, taps.shape[1])
        inside = (abs(lags) <= self.radius).all(1)
        least = correlation[tuple((lags[inside] + self.radius).T)].min()
        least = least if inside.all() else min(least, 0)  # no evidence counts as no correlation
        variance = correlation[tuple(self.radius)]
        return math.sqrt(max(2 - 2 * least / variance, 0)) if variance > 0 else 0.0


def _filled(taps: np.ndarray, box: np.ndarray, count: int) -> np.ndarray:
    """(taps, axes), sorted: `taps`, and then the taps of `box` that are nearest to 0, up to `count`."""
    nearest_first = box[np.argsort((box**2).sum(1), kind="stable")]
    distinct = dict.fromkeys(map(tuple, np.concatenate([taps, nearest_first]).tolist()))
    return np.array(sorted(list(distinct)[:count]))


def _shifted(image: np.ndarray, lag: np.ndarray) -> np.ndarray:
    """(K, K, *lags) moved by `lag`, with zeros moving in."""
    destination = [slice(None), slice(None)]
    source = [slice(None), slice(None)]
    for shift, size in zip(lag, image.shape[2:], strict=True):
        overlap = max(size - abs(shift), 0)
        destination.append(slice(max(shift, 0), max(shift, 0) + overlap))
        source.append(slice(max(-shift, 0), max(-shift, 0) + overlap))
    moved = np.zeros_like(image)
    moved[tuple(destination)] = image[tuple(source)]
    return moved


def _pool_correlation(image: np.ndarray, factors: Ints) -> np.ndarray:
    """What average pooling by p does to a correlation.

    It smooths the last axes with the weights (p - |d|) / p^2, and takes every p-th lag from the centre.
    """
    for axis, p in zip(range(-len(factors), 0), factors, strict=True):
        along = np.moveaxis(image, axis, -1)
        size = along.shape[-1]
        near = min(p, size) - 1
        padded = np.pad(along, [(0, 0)] * (along.ndim - 1) + [(near, near)])
        neighbours = np.lib.stride_tricks.sliding_window_view(padded, 2 * near + 1, axis=-1)
        weights = (p - abs(np.arange(-near, near + 1))) / p**2
        image = np.moveaxis(neighbours[..., size // 2 % p :: p, :] @ weights, -1, axis)
    return image


def _nearest_box(taps: int, free: np.ndarray) -> Ints:
    """The squarest box over the free axes whose size is nearest to `taps`."""
    sides = [1] * len(free)
    for axis in itertools.cycle(np.flatnonzero(free)[::-1]):
        cells = math.prod(sides)
        cells_if_grown = cells + cells // sides[axis]
        if cells_if_grown - taps > taps - cells:
            break
        sides[axis] += 1
    return tuple(sides)


def _from_array(values: Any) -> Correlation:
    array = real_array(values, "corr")
    if not array.ndim or not all(n % 2 for n in array.shape):
        raise ValueError(f"a correlation has lag 0 at its centre, so odd sizes; got {array.shape}")
    check_count(array.size, "the number of lags", 1, MAX_VALUES)
    array = array.astype(float)
    centre = array.flat[array.size // 2]
    if not (np.isfinite(array).all() and centre > 0 and np.allclose(array, np.flip(array), 0, 1e-4 * centre)):
        raise ValueError("a correlation is finite, positive at its centre and symmetric about it")
    known = np.ones(array.shape, bool)
    return Correlation((array + np.flip(array)) / (2 * centre), known.astype(np.int64), known)
