"""The group lasso by coordinate descent, followed along its path until a budget of groups is spent.

    minimise  tr(F' G F) / 2 - tr(B' F) + penalty * sum_g |F_g|

F and B are (rows, targets), a group g is a run of rows, and |.| is the Frobenius norm. With one target and
one row to a group this is the plain lasso. A knot of the path is a penalty at which the support changes.
The rows of the Gram matrix G are computed only for groups that move.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import dpotrs

# Groups that enter within this share of the penalty are tied.
_TIE = 1e-8
# The path ends at this share of its first penalty; below it, rounding would pick the groups.
_END = 1e-10
# Lets Cholesky through collinear columns. It bends only the steps, not the point that they converge to.
_RIDGE = 1e-13
_MAX_ROUNDS = 200
_MAX_HALVINGS = 30


@dataclass(frozen=True)
class Solution:
    coef: np.ndarray  # (rows, targets)
    support: np.ndarray  # the groups that are not zero
    residual_corr: np.ndarray  # (rows, targets): B - G F, each column's correlation with the residual
    penalty: float
    errors: np.ndarray  # (groups,): the distance of `residual_corr` from penalty * the subgradients
    violation: float  # the largest error


class _Groups:
    """Arithmetic by group on arrays of (rows, targets)."""

    def __init__(self, sizes: np.ndarray, scalar: bool) -> None:
        self.sizes = sizes
        self.starts = sizes.cumsum() - sizes
        self.scalar = scalar  # each group is one number, as in the plain lasso

    def dots(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        products = (left * right).ravel()
        return products if self.scalar else np.add.reduceat(products, self.starts * left.shape[1])

    def norms(self, values: np.ndarray) -> np.ndarray:
        return abs(values.ravel()) if self.scalar else np.sqrt(self.dots(values, values))

    def spread(self, by_group: np.ndarray) -> np.ndarray:
        """(groups,) -> (rows, 1)."""
        return (by_group if self.scalar else by_group.repeat(self.sizes))[:, None]


class _Support(_Groups):
    """The groups of `coef` that are not zero, on which the objective is smooth."""

    def __init__(self, all_groups: _Groups, coef: np.ndarray) -> None:
        norms = all_groups.norms(coef)
        self.groups = norms.nonzero()[0]
        super().__init__(all_groups.sizes[self.groups], all_groups.scalar)
        self.rows = all_groups.spread(norms > 0).ravel().nonzero()[0]
        self.lengths = norms[self.groups]
        self.units = coef[self.rows] / self.spread(self.lengths)

    def steps_to_zero(self, step: np.ndarray) -> np.ndarray:
        """For each group, the multiple of `step` at which it has shrunk to zero."""
        return _ratio(self.lengths, -self.dots(self.units, step))

    def advance(self, coef: np.ndarray, step: np.ndarray) -> tuple[np.ndarray, bool]:
        """`coef + step`, or as far as the first group that reaches zero; and whether one did."""
        steps_to_zero = self.steps_to_zero(step)
        share = steps_to_zero.min(initial=1)
        moved = coef.copy()
        moved[self.rows] = (coef[self.rows] + share * step) * self.spread(steps_to_zero > share)
        return moved, share < 1


class GroupLasso:
    """`target` is B, `sizes` the rows in each group, and `gram_rows(g)` the rows of G for a group."""

    def __init__(self, target: np.ndarray, sizes: np.ndarray, gram_rows: Callable[[int], np.ndarray]) -> None:
        self._target = target
        self._all_groups = _Groups(sizes, target.size == len(sizes))
        self._gram_rows = gram_rows
        self._max_penalty = float(self._all_groups.norms(target).max())
        # The working set: every group that has moved, with its rows of G in a buffer that grows.
        self._curvature: dict[int, float] = {}
        self._rows = np.zeros(0, int)
        self._slot = np.full(len(target), -1)
        self._gram = np.zeros((0, len(target)))
        self._factored = (b"", np.zeros((0, 0)))

    def last_within(self, costs: np.ndarray, budget: int) -> Solution:
        """The last solution, as the penalty falls, before the support's `costs` first exceed `budget`."""
        kept = self._check_kkt(np.zeros_like(self._target), self._max_penalty)
        end = _END * self._max_penalty
        too_low = -np.inf  # the highest penalty known to overspend
        forecast = None
        while kept.penalty > end and kept.penalty - too_low > 2 * self._tie(kept.penalty):
            if forecast is None:
                forecast = self._next_knot(kept)
            support, tangent, knot = forecast
            tie = self._tie(knot)
            # Step just past the knot to see who enters. If they overspend, come back to the knot itself.
            # A group lasso's path is curved, so the forecast can also lie beyond a known overspend.
            if max(knot - tie, end) > too_low + tie / 2:
                penalty = max(knot - tie, end)
            elif knot > too_low + tie / 2:
                penalty = min(knot, kept.penalty - tie / 2)
            else:
                penalty = too_low + max((kept.penalty - too_low) / 8, tie)
            warm_start, _ = support.advance(kept.coef, (kept.penalty - penalty) * tangent)
            trial = self._solve(warm_start, penalty)
            if costs[trial.support].sum() > budget:
                too_low = penalty
            else:
                kept, forecast = trial, None
        return kept

    def _tie(self, penalty: float) -> float:
        return max(_TIE * penalty, 1e-2 * _END * self._max_penalty)

    def _tolerance(self, penalty: float) -> float:
        return max(1e-3 * _TIE * penalty, 1e-4 * _END * self._max_penalty)

    def _solve(self, coef: np.ndarray, penalty: float) -> Solution:
        """Sweeps decide which groups are in. They crawl along collinear columns, so Newton finishes each."""
        current = best = self._check_kkt(coef, penalty)
        stalled = 0
        for _ in range(_MAX_ROUNDS):
            if best.violation <= self._tolerance(penalty) or stalled > 4:
                break
            coef, residual_corr = self._sweep(current)
            current = self._check_kkt(self._newton(coef, residual_corr, penalty), penalty)
            stalled += 1
            if current.violation < best.violation or not np.array_equal(current.support, best.support):
                best, stalled = current, 0
        return best

    def _sweep(self, current: Solution) -> tuple[np.ndarray, np.ndarray]:
        """Coordinate descent over the groups that are not optimal, worst first. Returns F and B - G F."""
        noise = self._tolerance(current.penalty) / 100
        groups = (current.errors > noise).nonzero()[0]
        coef, residual_corr = current.coef.copy(), current.residual_corr.copy()
        for group in groups[np.argsort(-current.errors[groups])].tolist():
            start = self._all_groups.starts[group]
            rows = slice(start, start + self._all_groups.sizes[group])
            if not coef[rows].any() and np.linalg.norm(residual_corr[rows]) <= current.penalty + noise:
                continue
            curvature = self._add_to_working_set(group, rows)
            # A gradient step on this group, then soft thresholding of its norm.
            stepped = curvature * coef[rows] + residual_corr[rows]
            norm = float(np.linalg.norm(stepped))
            moved = stepped * (max(norm - current.penalty, 0) / (curvature * norm or 1))
            residual_corr -= np.dot(self._gram[self._slot[rows]].T, moved - coef[rows])
            coef[rows] = moved
        return coef, residual_corr

    def _add_to_working_set(self, group: int, rows: slice) -> float:
        """Puts a group in the working set, and returns the largest eigenvalue of its block of G."""
        if group not in self._curvature:
            block = self._gram_rows(group)
            used, needed = len(self._rows), len(self._rows) + len(block)
            if needed > len(self._gram):
                grown = np.empty((2 * needed, len(self._target)))
                grown[:used] = self._gram[:used]
                self._gram = grown
            self._gram[used:needed] = block
            self._slot[rows] = np.arange(used, needed)
            self._rows = np.append(self._rows, np.arange(rows.start, rows.stop))
            self._curvature[group] = float(np.linalg.eigvalsh(block[:, rows])[-1])
        return self._curvature[group]

    def _newton(self, coef: np.ndarray, residual_corr: np.ndarray, penalty: float) -> np.ndarray:
        """A Newton step on the support, exact for the plain lasso. A group that reaches zero leaves."""
        while True:
            support = _Support(self._all_groups, coef)
            gradient = residual_corr[support.rows] - penalty * support.units
            step = self._inverse_hessian(support, penalty, gradient)
            if not support.scalar:
                step = self._backtrack(support, coef, residual_corr, step, penalty)
            coef, stopped = support.advance(coef, step)
            if not stopped:
                return coef
            residual_corr = self._target - self._apply_gram(coef)

    def _backtrack(
        self, support: _Support, coef: np.ndarray, residual_corr: np.ndarray, step: np.ndarray, penalty: float
    ) -> np.ndarray:
        """Halves a step until it lowers the objective: a group's norm is far from quadratic near zero."""
        start, gram = coef[support.rows], self._block(support.rows)
        for _ in range(_MAX_HALVINGS):
            move = support.advance(coef, step)[0][support.rows] - start
            # |a| - |b| as (|a|^2 - |b|^2) / (|a| + |b|), which does not cancel.
            growth = support.dots(2 * start + move, move) / (support.norms(start + move) + support.lengths)
            if np.vdot(move, gram @ move / 2 - residual_corr[support.rows]) + penalty * growth.sum() <= 0:
                return step
            step = step * (support.steps_to_zero(step).min(initial=1) / 2)
        return 0 * step

    def _inverse_hessian(self, support: _Support, penalty: float, vector: np.ndarray) -> np.ndarray:
        """Solves H x = vector on the support. H = G + sum_g c_g (1 - u_g u_g'), with u_g = F_g / |F_g|."""
        if not len(vector):
            return vector
        if support.scalar:  # H = G, which changes only with the support
            if (key := support.rows.tobytes()) != self._factored[0]:
                self._factored = key, np.linalg.cholesky(self._block(support.rows)).T
            return dpotrs(self._factored[1], vector)[0]
        # G + diag(c) is the same for all targets; Woodbury's identity then takes out the terms in u_g.
        # Written with diag(c) / (G + diag(c)), nothing cancels when a new group's c_g is huge.
        gram = self._block(support.rows)
        units = support.units
        c = support.spread(penalty / support.lengths)
        # One call to numpy, as scipy's threads for many right-hand sides would contend with numpy's.
        damped, plain = np.hsplit(np.linalg.solve(gram + np.diagflat(c), np.hstack([gram, vector])), [len(c)])
        coupling = c * damped * (units @ units.T)
        coupling = np.add.reduceat(np.add.reduceat(coupling, support.starts), support.starts, axis=1)
        radial = support.spread(np.linalg.solve(coupling, support.dots(c * units, plain))) * units
        return plain + radial - damped @ radial

    def _next_knot(self, current: Solution) -> tuple[_Support, np.ndarray, float]:
        """The path's tangent as the penalty falls, and the penalty at which it changes the support."""
        support, all_groups = _Support(self._all_groups, current.coef), self._all_groups
        tangent = self._inverse_hessian(support, current.penalty, support.units)
        direction = np.zeros_like(current.coef)
        direction[support.rows] = tangent
        drift = self._apply_gram(direction)
        # A group enters at the first t with |residual_corr - t drift| = penalty - t, or a t^2 + 2 b t = gap.
        a = all_groups.dots(drift, drift) - 1
        b = current.penalty - all_groups.dots(current.residual_corr, drift)
        gap = current.penalty**2 - all_groups.dots(current.residual_corr, current.residual_corr)
        # A copy of an active column stays on the boundary for ever; it must not read as a knot at every step.
        gap = np.maximum(gap, current.penalty * self._tolerance(current.penalty) / 100)
        root = np.sqrt(np.maximum(b * b + a * gap, 0))
        enters = _ratio(np.where(b > 0, gap, root - b), np.where(b > 0, b + root, a))
        enters[support.groups] = np.inf
        # Only the plain lasso's path is straight.
        trusted = current.penalty * (1 if all_groups.scalar else 3 / 4)
        leaves = support.steps_to_zero(tangent).min(initial=trusted)
        return support, tangent, current.penalty - min(enters.min(), leaves)

    def _check_kkt(self, coef: np.ndarray, penalty: float) -> Solution:
        residual_corr, support = self._target - self._apply_gram(coef), _Support(self._all_groups, coef)
        errors = self._all_groups.norms(residual_corr) - penalty
        errors[support.groups] = support.norms(residual_corr[support.rows] - penalty * support.units)
        return Solution(
            coef, support.groups, residual_corr, float(penalty), errors, float(errors.max(initial=0))
        )

    def _apply_gram(self, coef: np.ndarray) -> np.ndarray:
        return np.dot(self._gram[: len(self._rows)].T, coef[self._rows])

    def _block(self, rows: np.ndarray) -> np.ndarray:
        block = self._gram[: len(self._rows)].take(rows, 1)[self._slot[rows]]
        block.flat[:: len(rows) + 1] *= 1 + _RIDGE
        return block


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Infinite where `bottom` is not positive."""
    return np.divide(top, bottom, out=np.full(len(top), np.inf), where=bottom > 0)
