import io
import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, signal
from sklearn.linear_model import lars_path

from fsconv import categorical_correlation, correlation, design_shapes, lasso, shapes
from fsconv.shaping import Design
from fsconv.shaping.layers import DesignState


def decay(radius, lengths):
    """exp(-distance), with the given correlation length along each axis."""
    lags = np.indices([2 * radius + 1] * len(lengths)) - radius
    return np.exp(-np.sqrt(sum((lag / length) ** 2 for lag, length in zip(lags, lengths, strict=True))))


def textured(seed, size=(40, 40), radius=6):
    rng = np.random.default_rng(seed)
    blur = rng.random([4] * len(size)) ** 3
    return correlation([signal.convolve(rng.normal(size=size), blur, "same") for _ in range(3)], radius)


def markov(seed):
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 3, 6000)
    for i in np.flatnonzero(rng.random(6000) < 0.7):
        back = rng.choice([1, 3, 4])
        codes[i] = (codes[i - back] + (back == 3)) % 3
    return categorical_correlation([codes], 12, categories=3)


@pytest.mark.parametrize("seed", range(4))
def test_layers_equal_scikit_learn_on_the_explicit_problem(seed):
    corr = textured(seed)
    target = corr.values
    lags = np.argwhere(corr.known)[target.size // 2 :] - 6
    reached = signal.unit_impulse(target.shape, "mid")
    for layer in design_shapes(corr, blocks=(3,), dfmax=11).layers:
        X = np.array(
            [sum(ndimage.shift(reached, s * lag, order=0) for s in (1, -1)).ravel() / 2 for lag in lags]
        ).T
        penalties, _, path = lars_path(X * 1e3, target.ravel(), method="lasso", max_iter=40)
        live = abs(path[1:]) > 1e-14
        knot = np.flatnonzero((live[:, :-1] | live[:, 1:]).sum(0) > 5)[0]
        expected = {(0, 0)} | {tuple(s * lag) for lag in lags[1:][live[:, knot]] for s in (1, -1)}
        assert set(layer.offsets) == expected
        assert layer.penalty == pytest.approx(penalties[knot] / 1e3 * 2 * target.size, rel=1e-6)
        assert layer.violation < 1e-9 * layer.penalty
        reached = (X * 1e3 @ path[:, knot]).reshape(target.shape)


def test_categorical_layers_equal_the_group_lasso_on_the_explicit_problem():
    corr = markov(0)
    reached = np.zeros_like(corr.values)
    reached[12] = np.eye(3)
    lags = [s * k for k in range(13) for s in (1, -1)]
    entries = np.eye(9).reshape(9, 3, 3)
    for layer in design_shapes(corr, blocks=(3,), dfmax=7).layers:
        X = np.array(
            [(f @ ndimage.shift(reached, (k, 0, 0), order=0)).ravel() for k in lags for f in entries]
        ).T
        labels = np.repeat(np.abs(lags), 9)
        fits = [lasso(X, corr.values.ravel(), dfmax, labels) for dfmax in (3, 4)]
        fit = [fit for fit in fits if len({0, *labels[fit.coef != 0]}) == 4][-1]
        assert {k for (k,) in layer.offsets} == {s * k for k in (0, *labels[fit.coef != 0]) for s in (1, -1)}
        assert layer.penalty == pytest.approx(fit.penalty * len(X) * np.sqrt(2), rel=1e-6)
        reached = (X @ fit.coef).reshape(reached.shape)


@settings(max_examples=25)
@given(
    st.integers(0, 999), st.sampled_from([(300,), (30, 30), (12, 12, 12), (7, 7, 7, 7)]), st.integers(1, 16)
)
def test_shapes_are_symmetric_keep_the_origin_and_start_with_the_largest_lags(seed, size, dfmax):
    radius = {1: 16, 2: 6, 3: 3, 4: 2}[len(size)]
    corr = textured(seed, size, radius)
    design = design_shapes(corr, blocks=(2, 1), dfmax=dfmax)
    for layer in design.layers:
        taps = set(layer.offsets)
        assert len(taps) <= dfmax and (0,) * len(size) in taps
        assert taps == {tuple(-i for i in tap) for tap in taps}
    largest = np.sort(abs(corr.values), None)[-(dfmax - 1 + dfmax % 2)]
    assert np.array_equal(design.layers[0].offsets, np.argwhere(abs(corr.values) >= largest) - radius)


@pytest.mark.parametrize(
    ("dfmax", "taps"), [(1, 1), (3, 1), (5, 5), (7, 5), (9, 9), (11, 9), (13, 13), (19, 13)]
)
def test_tied_offsets_enter_together_in_every_layer(dfmax, taps):
    design = design_shapes(decay(24, (8, 8)), dfmax=dfmax)
    assert len(design.shapes[0]) == taps
    for shape in design.shapes:
        assert np.array_equal(shape.mask, shape.mask.T) and np.array_equal(shape.mask, shape.mask[::-1])


@pytest.mark.parametrize("pool", [2, 3, 4])
def test_pooling_gives_the_correlation_of_the_average_pooled_signal(pool):
    x = ndimage.gaussian_filter1d(np.random.default_rng(0).normal(size=240_000), 3)
    pooled = DesignState.start(correlation([x], 25)).pooled((pool,)).target[0, 0]
    direct = correlation([x.reshape(-1, pool).mean(1)], 25 // pool).values
    np.testing.assert_allclose(pooled / pooled[25 // pool], direct, atol=5e-3)


def test_the_smallest_dfmax_without_a_degenerate_layer_wins():
    corr = decay(16, (1, 4.5))
    assert design_shapes(corr, (1,), dfmax=9).layers[0].degenerate
    assert design_shapes(corr, (1,), dfmax=(13, 9, 11)) == design_shapes(corr, (1,), dfmax=11)
    assert design_shapes(corr, (1,), dfmax=(3, 5)).dfmax == 5
    assert design_shapes(corr, (1,), dfmax=(3, 5), size=(1, 40)).dfmax == 3


def test_taps_that_cannot_touch_the_feature_map_are_no_candidates():
    corr = decay(32, (2, 40))
    assert design_shapes(corr).shapes[-1].kernel_size[1] == 9
    design = design_shapes(corr, size=(64, 23))
    assert design.shapes[-1].kernel_size[1] == 3
    assert [layer.stride for layer in design.layers[::2]] == [(1, 1), (2, 2), (4, 4), (8, 8)]


def test_lags_without_evidence_act_like_lags_outside_the_window():
    samples = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(50, 60, 6)), (0, 1, 4))
    wide, fitted = (design_shapes(correlation(samples, (8, r)), (2, 2)) for r in (20, 5))
    assert wide.shapes == fitted.shapes


@pytest.mark.parametrize("seed", range(3))
def test_the_group_lasso_converges_when_the_window_has_fewer_lags_than_dfmax(seed):
    """The path then runs to its end, where the Gram matrix of one-hot data is singular."""
    design = design_shapes(markov(seed), (2, 2), dfmax=25)
    assert max(layer.violation for layer in design.layers) < 1e-9


def test_uncorrelated_data_gives_the_origin_alone():
    assert {len(shape) for shape in design_shapes(signal.unit_impulse((17, 17), "mid")).shapes} == {1}


def test_the_data_term_is_the_largest_distance_between_two_taps_inputs():
    x = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(500, 500)), (0.7, 4), mode="wrap")
    (layer,) = design_shapes(correlation([x], 10), (1,)).layers

    def direct(shape):
        inputs = [np.roll(x, offset, (0, 1)) for offset in shape]
        return np.sqrt(max(np.mean((a - b) ** 2) for a in inputs for b in inputs)) / x.std()

    assert layer.box == (3, 3)
    assert layer.data_term == pytest.approx(direct(layer.shape), rel=0.01)
    assert layer.box_data_term == pytest.approx(direct(shapes.box(3)), rel=0.01)


def test_a_design_is_saved_and_loaded(tmp_path):
    design = design_shapes(textured(0), (1, 1))
    design.save(tmp_path / "shapes.json")
    assert Design.load(tmp_path / "shapes.json") == design
    assert str(design.shapes[1]) in str(design)


VERSION_1 = """{"format": "fsconv-design", "version": 1, "dfmax": 3, "layers": [
  {"offsets": [[-2], [0], [2]], "kernel_size": [5], "origin": [2], "stride": [1], "degenerate": false,
   "data_term": 0.5, "box": [3], "box_data_term": 0.7, "penalty": 0.1, "violation": 0.0, "name": "$x^$"}]}"""


def test_version_1_opens_and_names_are_plotted_as_text():
    design = Design.from_dict(json.loads(VERSION_1))
    assert str(design.shapes[0]) == "#.#.#"
    figure = design.plot()
    figure.savefig(io.BytesIO(), dpi=30)
    assert figure.axes[0].get_title().startswith("$x^$")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "version 3"),
        ("fsconv-design", "other", "not a design"),
        ('"stride": [1],', "", "lacks the key 'stride'"),
        ("[[-2], [0], [2]]", "3", "malformed"),
        ("[-2]", "[2]", "repeated"),
        ("}]}", "", "line 3"),
    ],
)
def test_a_bad_file_is_named(tmp_path, old, new, message):
    (tmp_path / "bad.json").write_text(VERSION_1.replace(old, new))
    with pytest.raises(ValueError, match=f"bad.json.*{message}"):
        Design.load(tmp_path / "bad.json")


@pytest.mark.parametrize("make", [lambda: markov(0), lambda: textured(0), lambda: decay(3, (1, 2, 3))])
def test_the_plot_shows_the_correlation_and_every_tap(make):
    design = design_shapes(make(), (1, 1))
    image, *layers = design.plot().axes
    assert image.images or image.lines
    assert [len(ax.collections[0].get_paths()) for ax in layers] == [len(shape) for shape in design.shapes]


def test_shaping_loads_neither_torch_nor_matplotlib():
    code = "import sys, fsconv.shaping, fsconv.shapes; assert not {'torch', 'matplotlib'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dfmax": 0}, "at least 1"),
        ({"dfmax": []}, "at least one"),
        ({"dfmax": 10**6}, "limit"),
        ({"blocks": 2}, "convs between pools"),
        ({"blocks": (0,)}, "number of convs"),
        ({"blocks": (10**8,)}, "limit"),
        ({"pool": 0}, "pool"),
        ({"pool": 3}, "radius several times"),
        ({"size": (4, 40)}, "leaves nothing"),
        ({"corr": np.ones((4, 5))}, "odd sizes"),
        ({"corr": np.arange(5.0)}, "symmetric"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        design_shapes(**{"corr": decay(8, (2, 2)), **options})


def small_design(dfmax=3):
    return design_shapes([0.2, 0.5, 1, 0.5, 0.2], blocks=(1,), dfmax=dfmax)


def test_a_failed_save_keeps_the_earlier_design(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    path = tmp_path / "shapes.json"
    path.touch()
    small_design(1).save(path)
    small_design(3).save(path)
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        small_design(5).save(path)
    assert Design.load(path) == small_design(3)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("content", [b"{}", b"my notes", b"\xff\x00\x80", b'{"format": "fsconv-design"}'])
def test_saving_replaces_nothing_but_a_design(tmp_path, content):
    path = tmp_path / "shapes.json"
    path.write_bytes(content)
    with pytest.raises(FileExistsError, match="choose another name"):
        small_design().save(path)
    assert path.read_bytes() == content
