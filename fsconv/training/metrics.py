"""Held-out scores, and the figures and intervals made from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from fsconv.data.scores import Output, pool, predicted

JACKKNIFE_BLOCKS = 100


@dataclass
class Scored:
    """Held-out windows or segments."""

    scores: np.ndarray  # (N, classes) probabilities, or (N, 1) values
    truth: np.ndarray  # (N, classes) bool, or (N, 1) values
    owner: np.ndarray  # (N,) the number of each one's segment, ascending within a fold
    output: Output

    @staticmethod
    def join(parts: Sequence[Scored]) -> Scored:
        scores, truth, owner = zip(*((part.scores, part.truth, part.owner) for part in parts), strict=True)
        return Scored(np.concatenate(scores), np.concatenate(truth), np.concatenate(owner), parts[0].output)

    def where(self, chosen: np.ndarray) -> Scored:
        return Scored(self.scores[chosen], self.truth[chosen], self.owner[chosen], self.output)

    def by_segment(self) -> Scored:
        """The windows of each segment, pooled."""
        starts = np.flatnonzero(np.diff(self.owner, prepend=-1))
        if len(starts) == len(self.owner):  # a window each: nothing to pool
            return self
        scores = np.array([pool(part, self.output) for part in np.split(self.scores, starts[1:])])
        return Scored(scores, np.maximum.reduceat(self.truth, starts), self.owner[starts], self.output)

    @property
    def predicted(self) -> np.ndarray:
        """Boolean (N, classes)."""
        return predicted(self.scores, self.output)

    @property
    def correct(self) -> np.ndarray:
        """Boolean (N,): whether the prediction is right about every class."""
        return (self.predicted == self.truth).all(1)

    def accuracy(self) -> float:
        return float(self.correct.mean())

    def majority(self) -> float:
        """The accuracy of the best constant answer."""
        _, counts = np.unique(np.packbits(self.truth, 1), axis=0, return_counts=True)
        return float(counts.max() / len(self.truth))

    def confusion(self) -> np.ndarray:
        """Counts (true class, predicted class)."""
        n = self.truth.shape[1]
        return np.bincount(self.truth.argmax(1) * n + self.scores.argmax(1), minlength=n * n).reshape(n, n)

    def per_class(self, measure: str) -> np.ndarray:
        """`auroc` or `average_precision` of each class against the rest; NaN where it is undefined."""
        from sklearn.metrics import average_precision_score, roc_auc_score

        function = roc_auc_score if measure == "auroc" else average_precision_score
        columns = zip(self.truth.T, self.scores.T, strict=True)
        return np.array([function(t, s) if 0 < t.sum() < len(t) else np.nan for t, s in columns])

    def ranking(self, measure: str) -> float:
        """The same for the second of two classes, or else its mean over the classes."""
        judged = replace(self, scores=self.scores[:, 1:], truth=self.truth[:, 1:]) if self.binary else self
        values = judged.per_class(measure)
        return float(np.nanmean(values)) if np.isfinite(values).any() else np.nan

    @property
    def binary(self) -> bool:
        return self.output != "multilabel" and self.scores.shape[1] == 2


def jackknife(statistic: Callable[[np.ndarray], float], groups: np.ndarray) -> tuple[float, float]:
    """(standard error, its multiplier for 95%) of `statistic(mask of the items to use)`.

    Windows of one recording are not independent, so whole groups (N,) are left out in turn.
    """
    blocks = np.unique(groups, return_inverse=True)[1] % JACKKNIFE_BLOCKS
    n = int(blocks.max()) + 1
    if n < 2:
        return np.nan, np.nan
    values = [statistic(blocks != block) for block in range(n)]
    return float(np.sqrt((n - 1) * np.var(values))), float(stdtrit(n - 1, 0.975))


def accuracy_interval(correct: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """Wilson's 95% interval for the mean of `correct` (N,), at the sample size that the groups amount to."""
    error, z = jackknife(lambda used: correct[used].mean(), groups)
    p = correct.mean()
    n = min(p * (1 - p) / error**2, len(correct)) if error > 1e-12 else len(np.unique(groups))
    centre, half = p + z * z / (2 * n), z * np.sqrt(p * (1 - p) / n + z * z / (4 * n * n))
    low, high = np.clip(np.array([centre - half, centre + half]) / (1 + z * z / n), 0, 1)
    return float(low), float(high)
