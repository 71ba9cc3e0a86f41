import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from fsconv import categorical_correlation, correlation
from fsconv.shaping import lags


def pairs_at(lag, samples, masks):
    """The values at x + lag and at x, wherever both are in use."""
    ahead, here = [], []
    for sample, mask in zip(samples, masks, strict=True):
        points = np.argwhere(mask)
        points = points[((points + lag >= 0) & (points + lag < sample.shape)).all(1)]
        points = points[mask[tuple((points + lag).T)]]
        ahead.append(sample[tuple((points + lag).T)])
        here.append(sample[tuple(points.T)])
    return np.concatenate(ahead), np.concatenate(here)


@st.composite
def layouts(draw):
    rank = draw(st.integers(1, 4))
    side, reach = {1: (60, 9), 2: (14, 4), 3: (6, 2), 4: (4, 1)}[rank]
    sizes = draw(st.lists(st.tuples(*[st.integers(0, side)] * rank), max_size=3))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    share = draw(st.sampled_from([0.7, 1]))
    masks = [rng.random(size) < share for size in [*sizes, (side,) * rank]]
    return rng, masks, draw(st.tuples(*[st.integers(0, reach)] * rank)), draw(st.booleans())


def small_tiles(patch):
    for name, value in (("_TILE_SIDE", 3), ("_BATCH_CELLS", 200), ("_SPECTRUM_CELLS", 300)):
        patch.setattr(lags, name, value)


@settings(max_examples=40)
@given(layouts())
def test_correlation_equals_direct_averages(layout):
    rng, masks, radius, tiled = layout
    samples = [np.where(mask, rng.normal(i, 1, mask.shape), np.nan) for i, mask in enumerate(masks)]
    with pytest.MonkeyPatch.context() as patch:
        if tiled:
            small_tiles(patch)
        corr = correlation(iter(samples), radius, iter(masks))
    used = pairs_at(0, samples, masks)[0]
    for index in np.ndindex(corr.values.shape):
        ahead, here = pairs_at(np.subtract(index, radius), samples, masks)
        assert corr.pairs[index] == len(here)
        mean = np.mean((ahead - used.mean()) * (here - used.mean())) if corr.known[index] else 0
        assert corr.values[index] == pytest.approx(mean / used.var(), abs=1e-12)
    assert np.array_equal(corr.values, np.flip(corr.values))


@settings(max_examples=30)
@given(layouts())
def test_categorical_correlation_equals_direct_counts(layout):
    rng, masks, radius, tiled = layout
    samples = [np.where(mask, rng.choice(3, mask.shape, p=[0.5, 0.3, 0.2]), -1) for mask in masks]
    with pytest.MonkeyPatch.context() as patch:
        if tiled:
            small_tiles(patch)
        corr = categorical_correlation(samples, radius, categories=3)
    share = np.eye(3)[pairs_at(0, samples, masks)[0]].mean(0)
    spread = np.sqrt(share * (1 - share))
    for index in map(tuple, np.argwhere(corr.known)):
        ahead, here = pairs_at(np.subtract(index, radius), samples, masks)
        joint = np.eye(3)[ahead].T @ np.eye(3)[here] / len(here)
        expected = (joint - np.outer(share, share)) / np.outer(spread, spread)
        np.testing.assert_allclose(corr.values[index], expected, atol=1e-12)
    masked = categorical_correlation([np.where(s < 0, 99, s) for s in samples], radius, 3, masks)
    assert np.array_equal(masked.values, corr.values)


def test_a_category_that_never_occurs_gives_zeros():
    values = categorical_correlation([np.tile([0, 1, 3], 50)], 4).values
    assert not values[:, 2].any() and not values[:, :, 2].any()
    assert values[4 + 3, 0, 0] == pytest.approx(1)


@pytest.mark.parametrize(
    "change", [lambda x: x + 1e9, lambda x: x * 1e-30, np.uint8, np.float16, torch.tensor]
)
def test_offset_scale_and_type_do_not_matter(change):
    samples = np.random.default_rng(0).integers(0, 256, (3, 20, 30)).astype(float)
    np.testing.assert_allclose(correlation(change(samples), 3), correlation(samples, 3), atol=1e-12)


def test_a_generator_may_reuse_its_buffer():
    samples = np.random.default_rng(0).integers(0, 4, (5, 40))

    def reused():
        buffer = np.empty(40, int)
        for sample in samples:
            buffer[:] = sample
            yield buffer

    for function in (correlation, categorical_correlation):
        assert np.array_equal(function(reused(), 3), function(samples, 3))


def test_lags_with_few_pairs_are_no_evidence():
    corr = correlation([np.random.default_rng(0).normal(size=(20, 20))], 25)
    assert corr.pairs[25 + 19, 25 + 19] == 1
    assert corr.known[25 + 10, 25 + 10] and not corr.known[25 + 19, 25 + 19]
    assert not corr.values[~corr.known].any()


@pytest.mark.parametrize("seed", range(5))
def test_far_lags_of_a_few_smooth_samples_do_not_outrank_the_neighbours(seed):
    noise = np.random.default_rng(seed).normal(size=(4, 200, 200))
    corr = correlation(ndimage.gaussian_filter(noise, (0, 12, 12)), 199)
    assert (abs(np.argwhere(abs(corr.values) > 0.9) - 199) < 20).all()


def test_a_sparse_mask_keeps_its_lags():
    rng = np.random.default_rng(0)
    assert correlation([rng.normal(size=(100, 100))], 5, [rng.random((100, 100)) < 0.1]).known.all()


def test_channels_are_centred_and_scaled_apart():
    x = np.random.default_rng(0).normal(size=(4, 3, 50)).cumsum(2) * [[1], [100], [0]] + [[5], [-80], [1]]
    expected = (correlation(x[:, 0], 6).values + correlation(x[:, 1], 6).values) / 2
    np.testing.assert_allclose(correlation(x, 6, multichannel=True), expected, atol=1e-12)


def peak(samples, radius=50, categories=4):
    tracemalloc.start()
    try:
        categorical_correlation(samples, radius, categories)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_grows_with_neither_the_number_nor_the_length_of_samples():
    codes = np.random.default_rng(0).integers(0, 4, 1_000_000, dtype=np.int8)
    assert peak([codes]) < 1.2 * peak([codes[:50_000]])
    assert peak(codes.reshape(-1, 1000)) < 1.2 * peak(codes.reshape(-1, 1000)[:50])


def test_memory_does_not_grow_with_the_pairs_of_categories():
    labels = np.random.default_rng(0).integers(0, 32, (200, 200))
    assert peak([labels], 2, 32) < 1.5 * peak([labels // 2], 2, 16)


NOISE = np.random.default_rng(0).normal(size=(6, 6))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: correlation([], 2), "no samples"),
        (lambda: correlation([NOISE], 2, [NOISE > 9]), "masked out"),
        (lambda: correlation([np.full((5, 5), 0.1)], 2), "constant"),
        (lambda: correlation([NOISE, NOISE * np.inf], 2), "sample 1 holds NaN or infinity"),
        (lambda: correlation([NOISE, NOISE[0]], 2), "sample 1 has 1 axes"),
        (lambda: correlation(NOISE, (2, 2)), "single sample goes in a list"),
        (lambda: correlation(NOISE[0], 2), "single sample in a list"),
        (lambda: correlation([NOISE], -1), "at least 0"),
        (lambda: correlation([NOISE], 1.5), "radius is an int"),
        (lambda: correlation([NOISE], 10**6), "limit"),
        (lambda: correlation([NOISE], 2, []), "fewer masks"),
        (lambda: correlation([NOISE], 2, [None, None]), "more masks"),
        (lambda: correlation([NOISE], 2, [NOISE[:3] > 0]), "its mask"),
        (lambda: correlation([NOISE], 2, [NOISE]), "True and False"),
        (lambda: correlation([NOISE * 1j], 2), "real numbers"),
        (lambda: correlation([np.ma.masked_less(NOISE, 0)], 2), "masked array"),
        (lambda: correlation([[[1, 2], [3]]], 2), "ragged"),
        (lambda: categorical_correlation(["ACGT"], 2), "got str"),
        (lambda: categorical_correlation([NOISE], 2), "integer codes"),
        (lambda: categorical_correlation([[0, 1, 4]], 2), "code 4"),
        (lambda: categorical_correlation([[-1, 2, 2]], 2), "fewer than two"),
        (lambda: categorical_correlation([[0, 1]], 2, categories=10**4), "limit"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
