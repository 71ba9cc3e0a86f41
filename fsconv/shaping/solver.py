"""The group lasso by coordinate descent, followed along its path until a budget of groups is spent.

    minimise  tr(F' G F) / 2 - tr(B' F) + penalty * sum_g |F_g|

F and B are (rows, targets), a group g is a run of rows, and |.| is the Frobenius norm. With one target and
one row to a group this is the plain lasso. The rows of the Gram matrix G are computed only for groups that
move.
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
    slack: np.ndarray  # (rows, targets): B - G F, each column's correlation with the residual
    penalty: float
    errors: np.ndarray  # (groups,): the distance of the slack from penalty * the subgradients
    violation: float  # the largest error


class _Groups:
    """Arithmetic by group on arrays of (rows, targets)."""

    def __init__(self, sizes: np.ndarray, scalar: bool) -> None:
        self.sizes = sizes
        self.starts = sizes.cumsum() - sizes
        self.scalar = scalar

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

    def __init__(self, every: _Groups, coef: np.ndarray) -> None:
        norms = every.norms(coef)
        self.groups = norms.nonzero()[0]
        super().__init__(every.sizes[self.groups], every.scalar)
        self.rows = every.spread(norms > 0).ravel().nonzero()[0]
        self.lengths = norms[self.groups]
        self.units = coef[self.rows] / self.spread(self.lengths)

    def room(self, step: np.ndarray) -> np.ndarray:
        """For each group, the multiple of `step` at which it has shrunk to zero."""
        return _ratio(self.lengths, -self.dots(self.units, step))

    def advance(self, coef: np.ndarray, step: np.ndarray) -> tuple[np.ndarray, bool]:
        """`coef + step`, or as far as the first group that reaches zero; and whether one did."""
        room = self.room(step)
        share = room.min(initial=1)
        moved = coef.copy()
        moved[self.rows] = (coef[self.rows] + share * step) * self.spread(room > share)
        return moved, share < 1


class GroupLasso:
    """`target` is B, `sizes` the rows in each group, and `gram_rows(g)` the rows of G for a group."""

    def __init__(self, target: np.ndarray, sizes: np.ndarray, gram_rows: Callable[[int], np.ndarray]) -> None:
        self._target = target
        self._every = _Groups(sizes, target.size == len(sizes))
        self._gram_rows = gram_rows
        self._first = float(self._every.norms(target).max())
        # The working set: every group that has moved, with its rows of G in a buffer that grows.
        self._curvature: dict[int, float] = {}
        self._rows = np.zeros(0, int)
        self._slot = np.full(len(target), -1)
        self._gram = np.zeros((0, len(target)))
        self._factored = (b"", np.zeros((0, 0)))

    def last_within(self, costs: np.ndarray, budget: int) -> Solution:
        """The last solution, as the penalty falls, before the support's `costs` first exceed `budget`."""
        kept = self._assess(np.zeros_like(self._target), self._first)
        end = _END * self._first
        too_low = -np.inf  # the highest penalty known to overspend
        forecast = None
        while kept.penalty > end and kept.penalty - too_low > 2 * self._tie(kept.penalty):
            support, tangent, knot = forecast = forecast or self._next_knot(kept)
            tie = self._tie(knot)
            # Step just past the knot to see who enters. If they overspend, come back to the knot itself.
            # A group lasso's path is curved, so the forecast can also lie beyond a known overspend.
            if max(knot - tie, end) > too_low + tie / 2:
                penalty = max(knot - tie, end)
            elif knot > too_low + tie / 2:
                penalty = min(knot, kept.penalty - tie / 2)
            else:
                penalty = too_low + max((kept.penalty - too_low) / 8, tie)
            trial = self._solve(support.advance(kept.coef, (kept.penalty - penalty) * tangent)[0], penalty)
            if costs[trial.support].sum() > budget:
                too_low = penalty
            else:
                kept, forecast = trial, None
        return kept

    def _tie(self, penalty: float) -> float:
        return max(_TIE * penalty, 1e-2 * _END * self._first)

    def _tolerance(self, penalty: float) -> float:
        return max(1e-3 * _TIE * penalty, 1e-4 * _END * self._first)

    def _solve(self, coef: np.ndarray, penalty: float) -> Solution:
        """Sweeps decide which groups are in. They crawl along collinear columns, so Newton finishes each."""
        now = best = self._assess(coef, penalty)
        stalled = 0
        for _ in range(_MAX_ROUNDS):
            if best.violation <= self._tolerance(penalty) or stalled > 4:
                break
            now = self._assess(self._newton(*self._sweep(now), penalty), penalty)
            stalled += 1
            if now.violation < best.violation or not np.array_equal(now.support, best.support):
                best, stalled = now, 0
        return best

    def _sweep(self, now: Solution) -> tuple[np.ndarray, np.ndarray]:
        """A pass of coordinate descent over the groups that are not optimal, worst first: F and the slack."""
        noise = self._tolerance(now.penalty) / 100
        groups = (now.errors > noise).nonzero()[0]
        coef, slack = now.coef.copy(), now.slack.copy()
        for group in groups[np.argsort(-now.errors[groups])].tolist():
            rows = slice(start := self._every.starts[group], start + self._every.sizes[group])
            if not coef[rows].any() and np.linalg.norm(slack[rows]) <= now.penalty + noise:
                continue
            curvature = self._enlist(group, rows)
            pull = curvature * coef[rows] + slack[rows]
            strength = float(np.linalg.norm(pull))
            moved = pull * (max(strength - now.penalty, 0) / (curvature * strength or 1))
            slack -= np.dot(self._gram[self._slot[rows]].T, moved - coef[rows])
            coef[rows] = moved
        return coef, slack

    def _enlist(self, group: int, rows: slice) -> float:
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

    def _newton(self, coef: np.ndarray, slack: np.ndarray, penalty: float) -> np.ndarray:
        """A Newton step on the support, exact for the plain lasso. A group that reaches zero leaves."""
        while True:
            support = _Support(self._every, coef)
            gradient = slack[support.rows] - penalty * support.units
            step = self._inverse_hessian(support, penalty, gradient)
            coef, stopped = support.advance(
                coef, step if support.scalar else self._damp(support, coef, slack, step, penalty)
            )
            if not stopped:
                return coef
            slack = self._target - self._apply_gram(coef)

    def _damp(
        self, support: _Support, coef: np.ndarray, slack: np.ndarray, step: np.ndarray, penalty: float
    ) -> np.ndarray:
        """Halves a step until it lowers the objective: a group's norm is far from quadratic near zero."""
        start, gram = coef[support.rows], self._block(support.rows)
        for _ in range(_MAX_HALVINGS):
            move = support.advance(coef, step)[0][support.rows] - start
            # |a| - |b| as (|a|^2 - |b|^2) / (|a| + |b|), which does not cancel.
            growth = support.dots(2 * start + move, move) / (support.norms(start + move) + support.lengths)
            if np.vdot(move, gram @ move / 2 - slack[support.rows]) + penalty * growth.sum() <= 0:
                return step
            step = step * (support.room(step).min(initial=1) / 2)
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
        gram, units, c = self._block(support.rows), support.units, support.spread(penalty / support.lengths)
        # One call to numpy, as scipy's threads for many right-hand sides would contend with numpy's.
        damped, plain = np.hsplit(np.linalg.solve(gram + np.diagflat(c), np.hstack([gram, vector])), [len(c)])
        coupling = c * damped * (units @ units.T)
        coupling = np.add.reduceat(np.add.reduceat(coupling, support.starts), support.starts, axis=1)
        radial = support.spread(np.linalg.solve(coupling, support.dots(c * units, plain))) * units
        return plain + radial - damped @ radial

    def _next_knot(self, now: Solution) -> tuple[_Support, np.ndarray, float]:
        """The path's tangent as the penalty falls, and the penalty at which it changes the support."""
        support, every = _Support(self._every, now.coef), self._every
        tangent = self._inverse_hessian(support, now.penalty, support.units)
        direction = np.zeros_like(now.coef)
        direction[support.rows] = tangent
        drift = self._apply_gram(direction)
        # A group enters at the first t with |slack - t drift| = penalty - t, or a t^2 + 2 b t = gap.
        a = every.dots(drift, drift) - 1
        b = now.penalty - every.dots(now.slack, drift)
        gap = now.penalty**2 - every.dots(now.slack, now.slack)
        # A copy of an active column stays on the boundary for ever; it must not read as a knot at every step.
        gap = np.maximum(gap, now.penalty * self._tolerance(now.penalty) / 100)
        root = np.sqrt(np.maximum(b * b + a * gap, 0))
        enters = _ratio(np.where(b > 0, gap, root - b), np.where(b > 0, b + root, a))
        enters[support.groups] = np.inf
        trusted = now.penalty * (1 if every.scalar else 3 / 4)  # only the plain lasso's path is straight
        return support, tangent, now.penalty - min(enters.min(), support.room(tangent).min(initial=trusted))

    def _assess(self, coef: np.ndarray, penalty: float) -> Solution:
        slack, support = self._target - self._apply_gram(coef), _Support(self._every, coef)
        errors = self._every.norms(slack) - penalty
        errors[support.groups] = support.norms(slack[support.rows] - penalty * support.units)
        return Solution(coef, support.groups, slack, float(penalty), errors, float(errors.max(initial=0)))

    def _apply_gram(self, coef: np.ndarray) -> np.ndarray:
        return np.dot(self._gram[: len(self._rows)].T, coef[self._rows])

    def _block(self, rows: np.ndarray) -> np.ndarray:
        block = self._gram[: len(self._rows)].take(rows, 1)[self._slot[rows]]
        block.flat[:: len(rows) + 1] *= 1 + _RIDGE
        return block


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Infinite where `bottom` is not positive."""
    return np.divide(top, bottom, out=np.full(len(top), np.inf), where=bottom > 0)
