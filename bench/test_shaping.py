"""Correlations, lassos and the design, beside scipy and scikit-learn, on synthetic data.

Run `pytest bench/test_shaping.py -s`. Peak memory is what a call allocates beyond its inputs.
"""

import time
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage, signal
from sklearn.linear_model import lars_path

import fsconv
from fsconv.shaping.layers import DesignState


def report(benchmark, race, name, ours, peers):
    seconds = race(ours, peers)
    tracemalloc.start()
    ours()
    benchmark.extra_info["peak_mb"] = peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    ratios = "".join(f", {seconds[peer] / seconds['ours']:.2f}x {peer}" for peer in peers)
    print(f"\n{name}: {seconds['ours'] * 1e3:.1f} ms, {peak:.0f} MB{ratios}")


def photographs(radius):
    """A correlation that falls off slowly, and nearly alike in all directions."""
    noise = np.random.default_rng(0).normal(size=(3, 8, 300, 300))
    layers = [
        s * ndimage.gaussian_filter(x, (0, s, s), mode="wrap") for x, s in zip(noise, (1, 4, 16), strict=True)
    ]
    return fsconv.correlation(sum(layers), radius)


def explicit_design(corr, dfmax=9):
    """The eight shapes by scikit-learn's exact path, and the seconds spent in `lars_path` alone.

    It gets the easier problem: one column for each pair of mirrored lags, and no more steps than it needs.
    """
    stage, shapes, solving = DesignState.start(corr), [], 0
    for layer in range(8):
        stage = stage.pooled((2, 2)) if layer in (2, 4, 6) else stage
        target, reached, r = stage.target[0, 0], stage.response[0, 0], stage.radius[0]
        moved = np.lib.stride_tricks.sliding_window_view(np.pad(reached, r), reached.shape)
        lags = np.argwhere(stage.known)[target.size // 2 :] - r
        X = moved[r - lags[:, 0], r - lags[:, 1]].reshape(len(lags), -1)
        X += X[:, ::-1]
        X *= 1e3  # lars_path has absolute thresholds
        start = time.perf_counter()
        path = lars_path(X.T, target.ravel(), method="lasso", max_iter=dfmax // 2 + 2)[2]
        solving += time.perf_counter() - start
        live = abs(path[1:]) > 1e-14
        knot = np.r_[np.flatnonzero((live[:, :-1] | live[:, 1:]).sum(0) > dfmax // 2), -1][0]
        shapes.append({(0, 0)} | {tuple(sign * lag) for lag in lags[1:][live[:, knot]] for sign in (1, -1)})
        stage = replace(stage, response=(path[:, knot] @ X).reshape(stage.response.shape))
    return shapes, solving


def test_eight_layers_at_radius_50(benchmark, race):
    corr, runs = photographs(50), []
    seconds = race(
        lambda: fsconv.design_shapes(corr), {"explicit": lambda: runs.append(explicit_design(corr))}
    )
    assert [set(shape) for shape in fsconv.design_shapes(corr).shapes] == runs[0][0]
    ours, solving = seconds["ours"], np.median([solving for _, solving in runs])
    print(
        f"\neight layers: {ours * 1e3:.0f} ms; {seconds['explicit'] / ours:.0f}x scikit-learn on the "
        f"explicit problem, {solving / ours:.0f}x its lars_path calls alone"
    )


@pytest.mark.parametrize(("radius", "dfmax"), [(8, 9), (160, 9), (50, 49)])
def test_design(benchmark, race, radius, dfmax):
    corr = photographs(radius)
    name = f"design_shapes, radius {radius}, DFMax {dfmax}"
    report(benchmark, race, name, lambda: fsconv.design_shapes(corr, dfmax=dfmax), {})


@pytest.mark.parametrize(("radius", "categories"), [(32, 4), (2080, 4), (208, 20)])
def test_categorical_design(benchmark, race, radius, categories):
    rng = np.random.default_rng(0)
    runs = np.repeat(rng.integers(0, categories, 20_000), rng.geometric(0.1, 20_000))
    corr = fsconv.categorical_correlation([runs], radius, categories)
    name = f"design_shapes, {categories} categories, radius {radius}"
    report(benchmark, race, name, lambda: fsconv.design_shapes(corr, (1, 1, 1), pool=4), {})


def scipy_sums(planes, radius):
    """(K, *size) -> (K, K, *window): the lagged products alone, with no mean, mask or count."""
    padded = np.pad(planes, [(0, 0)] + [(radius, radius)] * (planes.ndim - 1))
    axes = tuple(range(2, planes.ndim + 1))
    return signal.fftconvolve(padded[:, None], np.flip(planes[None], axes), "valid", axes)


@pytest.mark.parametrize(
    ("count", "size", "radius"),
    [(5, (60, 70), 8), (1000, (120, 150), 32), (8000, (28, 28), 6), (1, (257, 40_000), 32)],
)
def test_correlation(benchmark, race, count, size, radius):
    rng = np.random.default_rng(0)
    samples = [rng.random((size[0], size[1] + i % 7 * size[1] // 20), np.float32) for i in range(count)]
    peers = {"scipy": lambda: sum(scipy_sums(x[None].astype(float), radius) for x in samples)}
    report(
        benchmark, race, f"correlation, {count} of {size}", lambda: fsconv.correlation(samples, radius), peers
    )


@pytest.mark.parametrize(("count", "length"), [(20, 300), (10_000, 1500), (1, 15_000_000)])
def test_categorical_correlation(benchmark, race, count, length):
    samples = np.random.default_rng(0).integers(-1, 4, (count, length), np.int8)
    peers = {"scipy": lambda: sum(scipy_sums(np.eye(5)[:4, x], 208) for x in samples)} if count == 20 else {}
    name = f"categorical_correlation, {count} of {length}"
    report(benchmark, race, name, lambda: fsconv.categorical_correlation(samples, 208), peers)


def regression(n, features):
    rng = np.random.default_rng(0)
    X = signal.lfilter([0.3], [1, -0.95], rng.normal(size=(n, features)))
    return X, X @ rng.laplace(size=features) ** 3 + rng.normal(size=n)


@pytest.mark.parametrize(("n", "features", "dfmax"), [(100, 50, 9), (5000, 5000, 9), (2000, 2000, 200)])
def test_lasso(benchmark, race, n, features, dfmax):
    X, y = regression(n, features)
    penalty = fsconv.lasso(X, y, dfmax).penalty  # scikit-learn is told where to stop
    peers = {"lars_path": lambda: lars_path(X, y, method="lasso", alpha_min=penalty)}
    report(
        benchmark, race, f"lasso, {n} x {features}, DFMax {dfmax}", lambda: fsconv.lasso(X, y, dfmax), peers
    )


@pytest.mark.parametrize(("n", "features", "dfmax"), [(100, 50, 5), (5000, 5000, 9), (2000, 2000, 50)])
def test_group_lasso(benchmark, race, n, features, dfmax):
    X, y = regression(n, features)
    name = f"group lasso, {n} x {features}, DFMax {dfmax}"
    report(benchmark, race, name, lambda: fsconv.lasso(X, y, dfmax, np.arange(features) // 5), {})
