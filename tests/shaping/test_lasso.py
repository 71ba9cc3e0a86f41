import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import lars_path

from fsconv import lasso


def problem(seed, n, features, collinearity):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, features))
    for j in range(1, features):
        X[:, j] = collinearity * X[:, j - 1] + np.sqrt(1 - collinearity**2) * X[:, j]
    X *= rng.uniform(0.5, 2, features)
    return X, X @ (rng.normal(size=features) * (rng.random(features) < 0.4)) + rng.normal(size=n)


def kkt_violation(X, y, fit, groups):
    slack = X.T @ (y - X @ fit.coef) / len(y)
    errors = []
    for label in np.unique(groups):
        w, s = fit.coef[groups == label], slack[groups == label]
        norm = np.linalg.norm(w)
        errors.append(np.linalg.norm(s - fit.penalty * w / norm) if norm else np.linalg.norm(s) - fit.penalty)
    return max(0, *errors)


problems = st.builds(
    problem, st.integers(0, 10**6), st.integers(25, 80), st.integers(2, 60), st.sampled_from([0, 0.9, 0.999])
)


@settings(max_examples=120)
@given(problems, st.integers(0, 15))
def test_the_fit_is_the_knot_of_scikit_learns_exact_path(data, dfmax):
    X, y = data
    penalties, _, path = lars_path(X, y, method="lasso")
    # Between two knots the support is the union of theirs.
    live = abs(path) > 1e-12
    over = np.flatnonzero((live[:, :-1] | live[:, 1:]).sum(0) > dfmax)
    knot = over[0] if len(over) else -1
    fit = lasso(X, y, dfmax)
    assert fit.penalty == pytest.approx(penalties[knot], rel=1e-7, abs=2e-10 * penalties[0])
    np.testing.assert_allclose(fit.coef, path[:, knot], atol=1e-5 * abs(path[:, knot]).max())
    assert np.array_equal(fit.coef != 0, live[:, knot])
    assert fit.violation == pytest.approx(kkt_violation(X, y, fit, np.arange(X.shape[1])), abs=1e-12)
    assert fit.violation <= 1e-10 * penalties[0]


@settings(max_examples=60)
@given(problems, st.integers(1, 6), st.integers(0, 99))
def test_the_group_lasso_is_optimal_and_stops_where_the_next_group_enters(data, dfmax, seed):
    X, y = data
    groups = np.random.default_rng(seed).integers(0, max(X.shape[1] // 3, 2), X.shape[1])
    fit = lasso(X, y, dfmax, groups)
    live = np.unique(groups[fit.coef != 0])
    assert kkt_violation(X, y, fit, groups) <= 1e-10 * np.linalg.norm(X.T @ y / len(y))
    assert len(live) == min(dfmax, len(np.unique(groups)))
    slack = X.T @ (y - X @ fit.coef) / len(y)
    if waiting := [np.linalg.norm(slack[groups == label]) for label in np.setdiff1d(groups, live)]:
        assert max(waiting) == pytest.approx(fit.penalty, rel=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_the_group_lasso_converges_on_columns_of_very_different_scales(seed):
    X, y = problem(seed, 13, 37, 0)
    X *= 10 ** np.random.default_rng(seed).uniform(-5, 5, 37)
    groups = np.arange(37) % 18
    assert kkt_violation(X, y, lasso(X, y, 15, groups), groups) < 1e-9 * abs(X.T @ y / 13).max()


def test_orthogonal_groups_are_soft_thresholded():
    y = np.array([3.0, 1, 4, 0, 0, 2])
    fit = lasso(np.eye(6), y, dfmax=2, groups=[7, 1, 7, 1, 5, 5])
    assert fit.penalty == pytest.approx(1 / 6)
    np.testing.assert_allclose(fit.coef, y * [4 / 5, 0, 4 / 5, 0, 1 / 2, 1 / 2], atol=1e-7)


@pytest.mark.parametrize(("dfmax", "live"), [(1, 1), (2, 1), (3, 1), (4, 4), (5, 5)])
def test_ties_enter_together_or_not_at_all(dfmax, live):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6)))[0]
    assert np.count_nonzero(lasso(rotation, rotation @ [5, 3, -3, 3, 2, 1], dfmax).coef) == live


def test_repeated_and_zero_columns_change_nothing():
    X, y = problem(0, 50, 12, 0.9)
    wide = np.c_[X, -X, np.zeros(50)]
    fit, plain = lasso(wide, y, 25), lasso(X, y, 12)
    np.testing.assert_allclose(wide @ fit.coef, X @ plain.coef, atol=1e-7)


def test_a_path_that_ends_early_fits_exactly():
    X, _ = problem(0, 40, 20, 0)
    truth = np.eye(20)[3] - 2 * np.eye(20)[8]
    np.testing.assert_allclose(lasso(X, X @ truth).coef, truth, atol=1e-8)
    assert not lasso(X, np.zeros(40)).coef.any()
    X, y = problem(0, 8, 30, 0.9)
    fit = lasso(X, y, 20)
    assert np.count_nonzero(fit.coef) == 8
    np.testing.assert_allclose(X @ fit.coef, y, atol=1e-6)


@pytest.mark.parametrize(("x_scale", "y_scale"), [(1e-20, 1), (1e20, 1e-9), (1, 1e30)])
def test_scale_does_not_matter(x_scale, y_scale):
    X, y = problem(1, 50, 30, 0.9)
    np.testing.assert_allclose(lasso(X * x_scale, y * y_scale).coef * x_scale / y_scale, lasso(X, y).coef)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.eye(3), np.ones(4)), r"got \(3, 3\) and \(4,\)"),
        ((np.ones((0, 3)), np.ones(0)), "not empty"),
        ((np.eye(3), [1, np.nan, 0]), "finite"),
        (([[1, np.inf], [0, 1]], [0, 1]), "finite"),
        ((np.eye(3), [1e-170, 2e-170, 0]), "so small"),
        ((np.eye(3), np.ones(3), -1), "at least 0"),
        ((np.eye(3), np.ones(3), 2.5), "dfmax is an int"),
        ((np.eye(3), np.ones(3), 2, [0, 1]), "label for each"),
        ((np.ones((2, 5000)), np.ones(2), 5000), "limit"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lasso(*arguments)


@pytest.mark.parametrize("x_power", [-300, -170, -40, 90, 220])
@pytest.mark.parametrize("y_power", [-300, -75, 0, 150])
def test_any_scale_gives_the_scaled_fit_or_a_refusal(x_power, y_power):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 8)), rng.normal(size=30)
    try:
        fit = lasso(X * 10.0**x_power, y * 10.0**y_power, 3)
    except ValueError as error:
        assert "leave float64" in str(error)
    else:
        rescaled = fit.coef * 10.0**x_power / 10.0**y_power
        np.testing.assert_allclose(rescaled, lasso(X, y, 3).coef, atol=1e-6)
