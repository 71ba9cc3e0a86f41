"""Taps for a causal layer, which sees one side of the correlation only.

The paper's lasso picks the most correlated lags. On one side those repeat each other, and a forecast gains
little from them. So taps are chosen one at a time, for what each adds to a linear forecast of the signal.
"""

import math

import numpy as np
from scipy import linalg

_MAX_LAGS = 1024  # in the covariance matrix of the past and the future
_FUTURE_SHARE = 0.25  # of the radius; the rest is the past
_NOISE = 0.01  # variance added to each lag, since an estimated covariance may not be positive definite
_LEAST_GAIN = 1e-4  # of the signal's variance


def forecasting_taps(
    correlation: np.ndarray, seen: np.ndarray, candidates: np.ndarray, causal: np.ndarray, count: int
) -> np.ndarray:
    """(taps, axes): the origin, and up to `count - 1` candidates that improve the forecast, best first.

    Args:
        correlation: (*lags), with 1 at its centre.
        seen: (*lags): the lags that one position of the layer's input has seen through earlier layers.
            A tap brings in all of them, moved by its offset.
        candidates: (candidates, axes): the offsets to choose from.
        causal: (axes,): whether the future lies along each axis.
        count: The most taps.
    """
    radius = np.array(correlation.shape) // 2
    low, high, future = _windows(radius, causal)
    size = tuple(high - low + 1)
    past = np.argwhere(np.ones(size, bool)) + low
    lags = np.concatenate([past, future])
    covariance = correlation[tuple(np.moveaxis(lags[:, None] - lags + radius, -1, 0))]
    covariance = _positive_definite(covariance)
    # Every octave of horizons counts alike, since the model's own horizon is unknown.
    weights = 1 / future.sum(1)
    weights /= weights.sum()

    taps = [np.zeros(len(radius), int)]
    candidates = candidates[((candidates >= low) & (candidates <= high)).all(1)]
    is_seen = np.pad(seen, [(r, r) for r in radius])
    # (candidates, past): the lags that each candidate would bring in.
    brought = is_seen[tuple(np.moveaxis(past - candidates[:, None] + 2 * radius, -1, 0))]
    new_lags = seen[tuple((past + radius).T)]
    unknown = np.ones(len(past), bool)
    while len(taps) < count and len(candidates):
        covariance = _given(covariance, np.flatnonzero(new_lags & unknown))
        unknown &= ~new_lags
        explained = covariance[: len(past), len(past) :] ** 2 @ weights
        gain_of_lag = unknown * explained / np.maximum(covariance.diagonal()[: len(past)], _NOISE)
        gains = brought @ gain_of_lag
        best = gains.argmax()
        if gains[best] < _LEAST_GAIN:
            break
        taps.append(candidates[best])
        new_lags = brought[best]
    return np.array(taps)


def _windows(radius: np.ndarray, causal: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The lowest and highest corner of the past, and the future's lags. No two are over `radius` apart."""
    span = radius.copy()
    while math.prod(span + 1) > _MAX_LAGS:
        span[np.argmax(span * np.where(causal, 1, 2))] -= 1
    horizon = np.ceil(span * _FUTURE_SHARE).astype(int) * causal
    low = np.where(causal, horizon - span, -(span // 2))
    high = np.where(causal, 0, span // 2)
    directions = np.eye(len(radius), dtype=int)
    future = [step * directions[axis] for axis, last in enumerate(horizon) for step in range(1, last + 1)]
    return low, high, np.array(future, int).reshape(-1, len(radius))


def _positive_definite(covariance: np.ndarray) -> np.ndarray:
    (lowest,) = linalg.eigvalsh(covariance, subset_by_index=(0, 0))
    return covariance + (_NOISE + max(-lowest, 0)) * np.eye(len(covariance))


def _given(covariance: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The covariance that is left once the lags at the indices `known` are known."""
    rows = covariance[known]
    return covariance - rows.T @ linalg.solve(rows[:, known], rows, assume_a="pos")
