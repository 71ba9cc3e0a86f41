"""Logistic regression on k-mer counts: the simple method that a DNA network has to beat."""

from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler

from fsconv.data.dataset import Segment
from fsconv.data.errors import InputError
from fsconv.fields.dna.kmers import kmer_counts, mirror_words

WORD_LENGTHS = (2, 3, 4, 5, 6)
STRENGTHS = np.logspace(-4, 0, 9)  # scikit-learn's C
INNER_FOLDS = 3


def kmer_regression(
    train: Sequence[Segment], test: Sequence[Segment], classes: Sequence[str], both_strands: bool
) -> np.ndarray:
    """Probabilities (len(test), classes), from the frequencies of all words up to some length.

    That length and the L2 penalty are chosen by log loss, in a grouped cross-validation within `train`.
    """
    labels = np.array([classes.index(segment.labels[0]) for segment in train])
    groups = [segment.group for segment in train]
    present = np.unique(labels)
    if min(len({g for g, y in zip(groups, labels, strict=True) if y == c}) for c in present) < INNER_FOLDS:
        raise InputError(f"the k-mer regression needs each class in {INNER_FOLDS} groups of a training set")
    splits = list(StratifiedGroupKFold(INNER_FOLDS).split(labels, labels, groups))
    features = np.empty((len(train) + len(test), 0), np.float32)
    best, scores = -np.inf, np.zeros((len(test), len(classes)))
    for k in WORD_LENGTHS:
        words = _frequencies([*train, *test], k, both_strands)
        features = np.hstack([features, StandardScaler().fit(words[: len(train)]).transform(words)])
        model = GridSearchCV(
            LogisticRegression(max_iter=1000), {"C": STRENGTHS}, scoring="neg_log_loss", cv=splits
        )
        model.fit(features[: len(train)], labels)
        if model.best_score_ > best:
            best, scores[:, present] = model.best_score_, model.predict_proba(features[len(train) :])
    return scores


def _frequencies(segments: Sequence[Segment], k: int, both_strands: bool) -> np.ndarray:
    """(segments, words). The square root evens out the variance of common and rare words."""
    counts = np.array([kmer_counts(segment.data, k).astype(np.float32) for segment in segments])
    if both_strands:
        kept = np.flatnonzero(np.arange(4**k) <= mirror_words(k))
        counts = counts[:, kept] + counts[:, mirror_words(k)[kept]]
    return np.sqrt(counts / np.maximum(counts.sum(1, keepdims=True), 1))
