"""Regression on k-mer counts: the simple method that a DNA network has to beat."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold, StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler

from fsconv.data.dataset import Segment
from fsconv.data.errors import InputError
from fsconv.fields.dna.alleles import split_variant
from fsconv.fields.dna.kmers import kmer_counts, mirror_words

WORD_LENGTHS = (2, 3, 4, 5, 6)
STRENGTHS = np.logspace(-4, 0, 9)  # scikit-learn's C
RIDGE_PENALTIES = np.logspace(1, 5, 5)
INNER_FOLDS = 3


def kmer_regression(
    train: Sequence[Segment],
    test: Sequence[Segment],
    classes: Sequence[str],
    both_strands: bool,
    variants: bool = False,
) -> np.ndarray:
    """Probabilities or values (len(test), classes), from the words of up to six bases.

    The features of a sequence are the frequencies of its words. A variant has the words that it gains and
    loses and, if classes are learnt, the frequencies in its window too.
    """
    segments, groups = [*train, *test], [segment.group for segment in train]
    learns_value = train[0].value is not None

    def frequencies(k: int) -> np.ndarray:
        windows = [split_variant(each.data)[0] if variants else each.data for each in segments]
        counts = np.array([_counts(window, k, both_strands) for window in windows])
        # The square root evens out the variance of common and rare words.
        words = np.sqrt(counts / np.maximum(counts.sum(1, keepdims=True), 1))
        return StandardScaler().fit(words[: len(train)]).transform(words)

    def changes(k: int) -> np.ndarray:
        alleles = (split_variant(segment.data)[1:] for segment in segments)
        return np.array(
            [_counts(alt, k, both_strands) - _counts(ref, k, both_strands) for ref, alt in alleles]
        )

    if learns_value:
        values = np.array([segment.value for segment in train])
        if variants:
            features = sparse.hstack([sparse.csr_array(changes(k)) for k in (1, *WORD_LENGTHS)], "csr")
        else:
            features = np.hstack([frequencies(k) for k in WORD_LENGTHS])
        return _ridge(features, values, groups)[:, None]

    blocks = [np.hstack([frequencies(k), changes(k)]) if variants else frequencies(k) for k in WORD_LENGTHS]
    widths = np.cumsum([block.shape[1] for block in blocks])
    features = np.hstack(blocks)
    del blocks
    if all(len(segment.labels) == 1 for segment in train):
        labels = np.array([classes.index(segment.labels[0]) for segment in train])
        return _logistic(features, widths, labels, groups, len(classes))
    has_class = [np.array([name in segment.labels for segment in train], int) for name in classes]
    return np.stack([_logistic(features, widths, labels, groups, 2)[:, 1] for labels in has_class], 1)


def _logistic(
    features: np.ndarray, widths: np.ndarray, labels: np.ndarray, groups: Sequence[str], classes: int
) -> np.ndarray:
    """Learn from the rows that `labels` covers, and return the probabilities (rows, classes) of the rest.

    How many columns to use, of `widths`, and the L2 penalty are chosen by log loss, in a grouped
    cross-validation within the training rows.
    """
    present = np.unique(labels)
    if min(len({g for g, y in zip(groups, labels, strict=True) if y == c}) for c in present) < INNER_FOLDS:
        raise InputError(f"the k-mer regression needs each class in {INNER_FOLDS} groups of a training set")
    splits = list(StratifiedGroupKFold(INNER_FOLDS).split(labels, labels, groups))
    train, test = features[: len(labels)], features[len(labels) :]
    best, scores = -np.inf, np.zeros((len(test), classes))
    for width in widths:
        model = GridSearchCV(
            LogisticRegression(max_iter=1000), {"C": STRENGTHS}, scoring="neg_log_loss", cv=splits
        )
        model.fit(train[:, :width], labels)
        if model.best_score_ > best:
            best, scores[:, present] = model.best_score_, model.predict_proba(test[:, :width])
    return scores


def _ridge(features: np.ndarray | sparse.csr_array, values: np.ndarray, groups: Sequence[str]) -> np.ndarray:
    """The same for values, by squared error. All the columns are used."""
    if len(set(groups)) < INNER_FOLDS:
        raise InputError(f"the k-mer regression needs {INNER_FOLDS} groups in a training set")
    model = GridSearchCV(
        Ridge(solver="lsqr"),
        {"alpha": RIDGE_PENALTIES},
        scoring="neg_mean_squared_error",
        cv=GroupKFold(INNER_FOLDS),
    )
    return model.fit(features[: len(values)], values, groups=groups).predict(features[len(values) :])


def _counts(codes: np.ndarray, k: int, both_strands: bool) -> np.ndarray:
    """(words,). With both strands, a word and its reverse complement share a column."""
    counts = kmer_counts(codes, k).astype(np.float32)
    if not both_strands:
        return counts
    kept = np.flatnonzero(np.arange(4**k) <= mirror_words(k))
    return counts[kept] + counts[mirror_words(k)[kept]]
