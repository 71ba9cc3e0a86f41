"""The group lasso by coordinate descent, followed along its path until a budget of groups is spent.

    minimise  tr(F' G F) / 2 - tr(B' F) + penalty * sum_g |F_g|

F and B are (rows, targets), a group g is a run of rows, and |.| is the Frobenius norm. With one target and
one row to a group this is the plain lasso. The rows of the Gram matrix G are computed only for groups
that move.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve

# Groups that enter within this share of the penalty are tied.
_TIE = 1e-8
# The path ends at this share of its first penalty; below it, rounding would pick the groups.
_END = 1e-10
# Lets Cholesky through collinear columns. It bends only the steps, not the point that they converge to.
_RIDGE = 1e-13
_MAX_ROUNDS = 200


@dataclass(frozen=True)
class Solution:
    coef: np.ndarray  # (rows, targets)
    support: np.ndarray  # (groups,), True where not zero
    slack: np.ndarray  # (rows, targets): B - G F, each column's correlation with the residual
    penalty: float
    violation: float  # the largest distance of a group's slack from penalty * its subgradient


class GroupLasso:
    """`target` is B, `sizes` the rows in each group, and `gram_rows(g)` the rows of G for a group."""

    def __init__(self, target: np.ndarray, sizes: np.ndarray, gram_rows: Callable[[int], np.ndarray]) -> None:
        self._target = target
        self._sizes = sizes
        self._starts = np.cumsum(sizes) - sizes
        self._gram_rows = gram_rows
        self._scalar = target.size == len(sizes)
        self._first = float(self._norms(target).max())
        # The working set: every group that has moved, with its rows of G in a buffer that grows.
        self._curvature: dict[int, float] = {}
        self._rows = np.zeros(0, int)
        self._slot = np.full(len(target), -1)
        self._gram = np.zeros((0, len(target)))

    def last_within(self, costs: np.ndarray, budget: int) -> Solution:
        """The last solution, as the penalty falls, before the support's `costs` first exceed `budget`."""
        kept = self._assess(np.zeros_like(self._target), self._first)
        end = _END * self._first
        too_low = -1.0  # the highest penalty known to overspend
        while kept.penalty > end and kept.penalty - too_low > 2 * self._tie(kept.penalty):
            direction, knot = self._next_knot(kept)
            tie = self._tie(knot)
            # Step just past the knot to see who enters. If they overspend, come back to the knot itself.
            # A group lasso's path is curved, so the forecast can also lie beyond a known overspend.
            if knot - 1.5 * tie > too_low:
                penalty = max(knot - tie, end)
            elif knot > too_low + tie / 2:
                penalty = min(knot, kept.penalty - tie / 2)
            else:
                penalty = too_low + max((kept.penalty - too_low) / 8, tie)
            trial = self._solve(self._advance(kept.coef, (kept.penalty - penalty) * direction)[0], penalty)
            if costs[trial.support].sum() > budget:
                too_low = penalty
            else:
                kept = trial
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
            now = self._assess(self._newton(self._sweep(now), penalty), penalty)
            stalled += 1
            if now.violation < best.violation or (now.support != best.support).any():
                best, stalled = now, 0
        return best

    def _sweep(self, now: Solution) -> np.ndarray:
        """One pass of coordinate descent over the groups that are not optimal, the worst first."""
        errors = self._violations(now.coef, now.slack, now.penalty)
        noise = self._tolerance(now.penalty) / 100
        groups = np.flatnonzero(errors > noise)
        coef, slack = now.coef.copy(), now.slack.copy()
        for group in groups[np.argsort(-errors[groups])].tolist():
            rows = slice(self._starts[group], self._starts[group] + self._sizes[group])
            if not coef[rows].any() and np.linalg.norm(slack[rows]) <= now.penalty + noise:
                continue
            curvature = self._enlist(group, rows)
            pull = curvature * coef[rows] + slack[rows]
            strength = float(np.linalg.norm(pull))
            moved = pull * (max(strength - now.penalty, 0) / (curvature * strength or 1))
            slack -= self._gram[self._slot[rows]].T @ (moved - coef[rows])
            coef[rows] = moved
        return coef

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
            self._rows = np.r_[self._rows, rows]
            self._curvature[group] = float(np.linalg.eigvalsh(block[:, rows])[-1])
        return self._curvature[group]

    def _newton(self, coef: np.ndarray, penalty: float) -> np.ndarray:
        """A Newton step on the support, exact for the plain lasso. A group that reaches zero leaves."""
        while True:
            gradient = self._target - self._apply_gram(coef) - penalty * self._units(coef)
            coef, stopped = self._advance(coef, self._inverse_hessian(coef, penalty, gradient))
            if not stopped:
                return coef

    def _advance(self, coef: np.ndarray, step: np.ndarray) -> tuple[np.ndarray, bool]:
        """`coef + step`, or as far as the first group that reaches zero; and whether one did."""
        room = self._room(coef, step)
        if (share := room.min()) > 1:
            return coef + step, False
        return (coef + share * step) * self._spread(room > share), True

    def _room(self, coef: np.ndarray, step: np.ndarray) -> np.ndarray:
        """For each group, the multiple of `step` at which it has shrunk to zero."""
        inward = -self._dots(coef, step)
        return np.divide(self._dots(coef, coef), inward, out=np.full(len(inward), np.inf), where=inward > 0)

    def _inverse_hessian(self, coef: np.ndarray, penalty: float, vector: np.ndarray) -> np.ndarray:
        """Solves H x = vector on the support. H = G + sum_g c_g (1 - u_g u_g'), with u_g = F_g / |F_g|."""
        norms = self._norms(coef)
        groups = np.flatnonzero(norms)
        result = np.zeros_like(coef)
        if not len(groups):
            return result
        rows = np.flatnonzero(self._spread(norms > 0))
        gram = self._gram.take(rows, 1)[self._slot[rows]]
        gram[np.diag_indices_from(gram)] *= 1 + _RIDGE
        if self._scalar:
            result[rows] = cho_solve(cho_factor(gram, check_finite=False), vector[rows], check_finite=False)
            return result
        # G + diag(c) is the same for all targets; Woodbury's identity then takes out the terms in u_g.
        # Written with diag(c) / (G + diag(c)), nothing cancels when a new group's c_g is huge.
        member = np.repeat(np.eye(len(groups)), self._sizes[groups], axis=0)
        c = member @ (penalty / norms[groups])
        units = self._units(coef)[rows]
        factor = cho_factor(gram + np.diag(c), check_finite=False)
        coupling = member.T @ (c[:, None] * cho_solve(factor, gram) * (units @ units.T)) @ member
        plain = cho_solve(factor, vector[rows])
        radial = np.linalg.solve(coupling, member.T @ (c * (units * plain).sum(1)))
        result[rows] = plain + cho_solve(factor, (c * (member @ radial))[:, None] * units)
        return result

    def _next_knot(self, now: Solution) -> tuple[np.ndarray, float]:
        """The path's tangent as the penalty falls, and the penalty at which it changes the support."""
        direction = self._inverse_hessian(now.coef, now.penalty, self._units(now.coef))
        drift = self._apply_gram(direction)
        # A group enters at the first t with |slack - t drift| = penalty - t, or a t^2 + 2 b t = gap.
        a = self._dots(drift, drift) - 1
        b = now.penalty - self._dots(now.slack, drift)
        gap = now.penalty**2 - self._dots(now.slack, now.slack)
        # A copy of an active column stays on the boundary for ever; it must not read as a knot at every step.
        gap = np.maximum(gap, now.penalty * self._tolerance(now.penalty) / 100)
        root = np.sqrt(np.maximum(b**2 + a * gap, 0))
        top, bottom = np.where(b > 0, gap, root - b), np.where(b > 0, b + root, a)
        enters = np.divide(top, bottom, out=np.full(len(gap), np.inf), where=(bottom > 0) & ~now.support)
        fall = min(enters.min(), self._room(now.coef, direction).min(), now.penalty)
        return direction, now.penalty - float(fall)

    def _assess(self, coef: np.ndarray, penalty: float) -> Solution:
        slack = self._target - self._apply_gram(coef)
        violation = float(self._violations(coef, slack, penalty).max())
        return Solution(coef, self._norms(coef) > 0, slack, penalty, violation)

    def _violations(self, coef: np.ndarray, slack: np.ndarray, penalty: float) -> np.ndarray:
        distance = self._norms(slack - penalty * self._units(coef))
        return np.where(self._norms(coef) > 0, distance, np.maximum(distance - penalty, 0))

    def _apply_gram(self, coef: np.ndarray) -> np.ndarray:
        return self._gram[: len(self._rows)].T @ coef[self._rows]

    def _dots(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        by_row = np.einsum("rt,rt->r", left, right)
        return by_row if self._scalar else np.add.reduceat(by_row, self._starts)

    def _norms(self, values: np.ndarray) -> np.ndarray:
        return np.sqrt(self._dots(values, values))

    def _units(self, coef: np.ndarray) -> np.ndarray:
        norms = self._norms(coef)
        return coef / self._spread(np.where(norms > 0, norms, 1))

    def _spread(self, by_group: np.ndarray) -> np.ndarray:
        """(groups,) -> (rows, 1)."""
        return (by_group if self._scalar else np.repeat(by_group, self._sizes))[:, None]
