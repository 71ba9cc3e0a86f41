"""Correlations, lassos and the design, beside scipy and scikit-learn."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from memory import added_bytes
from report import Row, megabytes, milliseconds, speed_up
from scipy import ndimage, signal
from sklearn.linear_model import lars_path
from timing import Call, time_in_turns

import fsconv
from cpu_tables import Run
from fsconv.shaping.layers import DesignState

Calls = dict[str, Call]  # "ours", and the peers by name


def photographs(radius: int) -> object:
    """A correlation that falls off slowly, and nearly alike in all directions."""
    rng = np.random.default_rng(0)
    images = sum(
        scale * ndimage.gaussian_filter(rng.normal(size=(8, 300, 300)), (0, scale, scale), mode="wrap")
        for scale in (1, 4, 16)
    )
    return fsconv.correlation(images, radius)


def explicit_design(correlation: object, dfmax: int = 9) -> tuple[list[set], list[Call]]:
    """The eight shapes by scikit-learn's exact path, and its calls of `lars_path`.

    It gets the easier problem: one column for each pair of mirrored lags, and no more steps than it needs.
    """
    state = DesignState.start(correlation)
    shapes, solves = [], []
    for layer in range(8):
        if layer in (2, 4, 6):
            state = state.pooled((2, 2))
        target, response, radius = state.target[0, 0], state.response[0, 0], state.radius[0]
        shifted = np.lib.stride_tricks.sliding_window_view(np.pad(response, radius), response.shape)
        lags = np.argwhere(state.known)[target.size // 2 :] - radius  # the origin, and one of each pair
        columns = shifted[radius - lags[:, 0], radius - lags[:, 1]].reshape(len(lags), -1)
        columns += columns[:, ::-1]
        columns *= 1e3  # lars_path has absolute thresholds
        solves.append(partial(lars_path, columns.T, target.ravel(), method="lasso", max_iter=dfmax // 2 + 2))
        path = solves[-1]()[2]

        live = abs(path[1:]) > 1e-14
        too_many = np.flatnonzero((live[:, :-1] | live[:, 1:]).sum(0) > dfmax // 2)
        knot = too_many[0] if len(too_many) else -1
        chosen = lags[1:][live[:, knot]]
        shapes.append({(0, 0), *map(tuple, chosen), *map(tuple, -chosen)})
        state = replace(state, response=(path[:, knot] @ columns).reshape(state.response.shape))
    return shapes, solves


def eight_layers(radius: int, dfmax: int = 9, with_peers: bool = False) -> Calls:
    correlation = photographs(radius)
    calls = {"ours": partial(fsconv.design_shapes, correlation, dfmax=dfmax)}
    if with_peers:
        shapes, solves = explicit_design(correlation, dfmax)
        if shapes != [set(shape) for shape in calls["ours"]().shapes]:
            raise AssertionError("scikit-learn finds other shapes")
        calls["the explicit problem"] = partial(explicit_design, correlation, dfmax)
        calls["its `lars_path` calls"] = lambda: [solve() for solve in solves]
    return calls


def scipy_sums(planes: np.ndarray, radius: int) -> np.ndarray:
    """(K, *size) to (K, K, *lags): the lagged products alone, with no mean, mask or count."""
    padded = np.pad(planes, [(0, 0)] + [(radius, radius)] * (planes.ndim - 1))
    axes = tuple(range(2, planes.ndim + 1))
    return signal.fftconvolve(padded[:, None], np.flip(planes[None], axes), "valid", axes)


def correlation(count: int, rows: int, columns: int, radius: int) -> Calls:
    rng = np.random.default_rng(0)
    lengths = [columns + number % 7 * columns // 20 for number in range(count)]
    samples = [rng.random((rows, length), np.float32) for length in lengths]
    return {
        "ours": partial(fsconv.correlation, samples, radius),
        "`fftconvolve`": lambda: sum(scipy_sums(x[None].astype(float), radius) for x in samples),
    }


def categorical_correlation(count: int, length: int, with_peer: bool = False) -> Calls:
    samples = np.random.default_rng(0).integers(-1, 4, (count, length), np.int8)
    calls = {"ours": partial(fsconv.categorical_correlation, samples, 208)}
    if with_peer:
        calls["`fftconvolve`"] = lambda: sum(scipy_sums(np.eye(5)[:4, codes], 208) for codes in samples)
    return calls


def lasso(rows: int, columns: int, dfmax: int, group: int = 1) -> Calls:
    rng = np.random.default_rng(0)
    X = signal.lfilter([0.3], [1, -0.95], rng.normal(size=(rows, columns)))
    y = X @ rng.laplace(size=columns) ** 3 + rng.normal(size=rows)
    if group > 1:
        return {"ours": partial(fsconv.lasso, X, y, dfmax, np.arange(columns) // group)}
    penalty = fsconv.lasso(X, y, dfmax).penalty  # scikit-learn is told where to stop
    return {
        "ours": partial(fsconv.lasso, X, y, dfmax),
        "`lars_path`": partial(lars_path, X, y, method="lasso", alpha_min=penalty),
    }


CASES = {
    "`design_shapes`, 8 layers, radius 8": partial(eight_layers, 8),
    "`design_shapes`, 8 layers, radius 50": partial(eight_layers, 50, with_peers=True),
    "`design_shapes`, 8 layers, radius 160": partial(eight_layers, 160),
    "`correlation`, 5 of about 60 x 70, radius 8": partial(correlation, 5, 60, 70, 8),
    "`correlation`, 8,000 of about 28 x 30, radius 6": partial(correlation, 8000, 28, 28, 6),
    "`correlation`, 1,000 of about 120 x 170, radius 32": partial(correlation, 1000, 120, 150, 32),
    "`correlation`, one of 257 x 40,000, radius 32": partial(correlation, 1, 257, 40_000, 32),
    "`categorical_correlation`, 20 of 300": partial(categorical_correlation, 20, 300, with_peer=True),
    "`categorical_correlation`, 10,000 of 1,500": partial(categorical_correlation, 10_000, 1500),
    "`categorical_correlation`, one of 15 million": partial(categorical_correlation, 1, 15_000_000),
    "`lasso`, 100 x 50, `dfmax=9`": partial(lasso, 100, 50, 9),
    "`lasso`, 5,000 x 5,000, `dfmax=9`": partial(lasso, 5000, 5000, 9),
    "`lasso`, 2,000 x 2,000, `dfmax=200`": partial(lasso, 2000, 2000, 200),
    "`lasso`, groups of 5, 100 x 50, `dfmax=5`": partial(lasso, 100, 50, 5, group=5),
    "`lasso`, groups of 5, 5,000 x 5,000, `dfmax=9`": partial(lasso, 5000, 5000, 9, group=5),
    "`lasso`, groups of 5, 2,000 x 2,000, `dfmax=50`": partial(lasso, 2000, 2000, 50, group=5),
}


def design(run: Run) -> Iterator[Row]:
    for name, make_calls in run.cases(CASES):
        calls = make_calls()
        seconds = time_in_turns(calls, run.seconds)
        ours = seconds.pop("ours")
        yield {
            "Call": name,
            "ms": milliseconds(ours),
            "MB": megabytes(added_bytes(calls["ours"])),
            "Speed-up": "; ".join(f"{speed_up(theirs / ours)} {peer}" for peer, theirs in seconds.items()),
        }
