from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fsconv.fields.preset import Recipe
from fsconv.training.batches import Sampler, Windows
from fsconv.training.metrics import accuracy_interval, jackknife
from fsconv.training.splits import assign, hold_out


def segments(pairs):
    return [SimpleNamespace(group=str(group), labels=(str(label),)) for group, label in pairs]


@given(st.lists(st.tuples(st.integers(0, 15), st.integers(0, 4)), min_size=1, max_size=80), st.integers(2, 6))
def test_no_group_is_split_and_no_fold_is_needlessly_empty(pairs, folds):
    parts = assign(segments(pairs), [1] * folds, seed=0)
    groups = {group for group, _ in pairs}
    assert len({(group, part) for (group, _), part in zip(pairs, parts, strict=True)}) == len(groups)
    assert len(set(parts)) == min(folds, len(groups))


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(0, 9))
def test_single_segments_are_stratified_exactly(counts, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    parts = assign(segments(enumerate(labels)), [1] * 5, seed)
    for label in range(len(counts)):
        assert np.ptp(np.bincount(parts[labels == label], minlength=5)) <= 1
    assert np.ptp(np.bincount(parts, minlength=5)) <= 1


@given(st.lists(st.tuples(st.integers(0, 15), st.integers(0, 6)), min_size=1, max_size=60))
def test_a_hold_out_leaves_every_class_to_learn_from(pairs):
    kept, _ = hold_out(segments(pairs), 0.2, seed=0)
    assert {s.labels for s in kept} == {(str(label),) for _, label in pairs}


def test_a_hold_out_has_its_share():
    kept, held = hold_out(segments((n, n % 2) for n in range(200)), 0.3, seed=0)
    assert (len(kept), Counter(s.labels[0] for s in held)) == (140, {"0": 30, "1": 30})


def test_the_jackknife_of_a_mean_is_the_t_interval():
    values = np.random.default_rng(0).normal(size=(12, 5))  # 12 groups
    error, z = jackknife(lambda used: values.ravel()[used].mean(), np.repeat(np.arange(12), 5))
    interval = stats.ttest_1samp(values.mean(1), 0).confidence_interval()
    assert (values.mean() - z * error, values.mean() + z * error) == pytest.approx(tuple(interval))


def test_accuracy_intervals_cover_when_groups_go_together():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(20), 30)
    covered = []
    for _ in range(300):
        right = rng.random(600) < rng.beta(1.4, 0.6, 20)[groups]  # a mean of 0.7
        low, high = accuracy_interval(right.astype(float), groups)
        covered.append(low < 0.7 < high)
    assert 0.92 < np.mean(covered) < 0.99  # an interval that took windows as independent covers about half
    assert accuracy_interval(np.ones(600), groups)[0] < 0.9


def test_sampling_caps_segments_and_balances_classes():
    lengths = {"0": 50, "1": 2, "2": 9}
    pipeline = SimpleNamespace(positions=lambda segment: range(lengths[segment.group]))
    windows = Windows(pipeline, segments([(0, "a"), (1, "a"), (2, "b")]))

    def drawn(seed=0, **recipe):
        return Sampler(windows, Recipe(**recipe), 0).order(np.random.default_rng(seed))

    assert sorted(drawn()) == list(range(61))
    assert np.bincount(windows.owner[drawn(per_segment=4)]).tolist() == [4, 2, 4]
    assert set(drawn(0, per_segment=4)) != set(drawn(1, per_segment=4))
    assert set(drawn(0, fraction=0.5)) == set(drawn(1, fraction=0.5)) and len(drawn(fraction=0.5)) == 31
    assert Counter(s.labels[0] for s, _ in windows.pick(drawn(balance=True))) == {"a": 31, "b": 31}
