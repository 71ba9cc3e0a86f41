"""The lasso and the group lasso on an explicit design matrix."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fsconv.shaping.arrays import check_count, real_array
from fsconv.shaping.solver import GroupLasso

MAX_SUPPORT = 2048  # columns that may be non-zero at once
_LEAST_ENERGY = 1e-250  # the solver squares its tolerances, which must not underflow


@dataclass(frozen=True, eq=False)
class LassoFit:
    """`coef` (features,) is optimal at `penalty`; `violation` is its largest error in the KKT conditions."""

    coef: np.ndarray
    penalty: float
    violation: float


def lasso(X: Any, y: Any, dfmax: int = 9, groups: Any = None) -> LassoFit:
    """Minimises |y - X w|^2 / 2n + penalty |w|_1, with no intercept and no scaling of the columns.

    The penalty falls from the value at which w is zero, and the fit is the last one before more than `dfmax`
    coefficients are first non-zero.

    Args:
        X: (n, features), an array or tensor.
        y: (n,).
        dfmax: The most coefficients, or groups, that are not zero.
        groups: (features,), an integer label for each column. If given, the penalty is on the sum of the
            groups' Euclidean norms.
    """
    X = real_array(X, "X").astype(float, copy=False)
    y = real_array(y, "y").astype(float, copy=False)
    if X.ndim != 2 or y.shape != X.shape[:1] or not X.size:
        raise ValueError(f"X must be (n, features) and y (n,), and not empty; got {X.shape} and {y.shape}")
    n, features = X.shape
    labels = np.arange(features) if groups is None else real_array(groups, "groups")
    if labels.shape != (features,) or labels.dtype.kind == "f":
        raise ValueError(f"groups needs an integer label for each of the {features} columns")
    order = np.argsort(labels, kind="stable")
    _, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
    dfmax = check_count(dfmax, "dfmax", 0, 2**31)
    support = np.sort(sizes)[::-1][:dfmax].sum()  # at most the columns of the largest groups
    if support > MAX_SUPPORT:
        raise ValueError(f"dfmax={dfmax} allows {support:,} non-zero columns; the limit is {MAX_SUPPORT:,}")

    def products_with_columns(vectors: np.ndarray) -> np.ndarray:
        """(k, n) -> (k, features). NaN and infinity in X show here, which saves a pass over it."""
        with np.errstate(all="ignore"):
            products = (vectors @ X)[:, order] / n
            energy = np.vdot(products, products)
        if not np.isfinite(energy) or (energy < _LEAST_ENERGY and _underflowed(products, vectors, X)):
            raise ValueError(
                "X and y must be finite, and neither so large nor so small that squares leave float64"
            )
        return products

    def gram_rows(group: int) -> np.ndarray:
        columns = order[starts[group] : starts[group] + sizes[group]]
        return products_with_columns(X[:, columns].T)

    problem = GroupLasso(products_with_columns(y[None]).T, sizes, gram_rows)
    solution = problem.last_within(costs=np.ones_like(sizes), budget=dfmax)
    coef = np.empty(features)
    coef[order] = solution.coef[:, 0]
    return LassoFit(coef, solution.penalty, solution.violation)


def _underflowed(products: np.ndarray, vectors: np.ndarray, X: np.ndarray) -> bool:
    """Whether tiny `products` of `vectors` and `X` come from tiny factors, and are not true zeros."""
    if products.any():
        return True
    largest_product = float(abs(vectors).max()) * float(abs(X).max())
    return bool(vectors.any() and X.any()) and largest_product < _LEAST_ENERGY
