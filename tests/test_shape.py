import copy
import itertools
import json
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from torch._subclasses import FakeTensorMode

from fsconv import Shape
from fsconv.shape import MAX_SPAN, MAX_TAPS

masks = arrays(bool, array_shapes(max_dims=3, max_side=5)).filter(np.any)
offset_lists = st.integers(1, 3).flatmap(
    lambda rank: st.lists(st.tuples(*[st.integers(-6, 6)] * rank), min_size=1, max_size=9, unique=True)
)
shapes = masks.map(Shape.from_mask) | offset_lists.map(Shape)


@pytest.mark.parametrize("form", [list, tuple, iter, np.array, torch.tensor, lambda o: np.array(o, float)])
def test_offsets_keep_their_order_in_any_container(form):
    shape = Shape(form([(0, 1), (-3, 0)]))
    assert shape.offsets == ((0, 1), (-3, 0))
    assert (shape.kernel_size, shape.origin, len(shape)) == ((4, 2), (3, 0), 2)
    assert {type(i) for offset in shape.offsets for i in offset} == {int}


def test_the_frame_takes_in_the_origin():
    assert str(Shape([2, 4])) == "..#.#"
    assert str(Shape([-2])) == "#.."


@pytest.mark.parametrize(
    ("offsets", "cause"),
    [
        ([], "at least one"),
        ([(0, 0), (0, 0)], "repeated"),
        ([(0, 0), (1,)], "ragged"),
        ([0, (1, 1)], "ragged"),
        ([0.5], "whole"),
        ([float("nan")], "whole"),
        ([None], "whole"),
        ([[[0]]], "whole"),
        ([True, False], "from_mask"),
        ([(0, 0, 0, 0)], "1 to 3"),
        ([MAX_SPAN], "limit"),
        ([10**30], "limit"),
        (range(MAX_TAPS + 1), "limit"),
        (itertools.count(), "limit"),
        ("###", "parse"),
        (3, "list"),
    ],
)
def test_bad_offsets_are_named(offsets, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        Shape(offsets)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Shape.from_mask([[0, 2]]), "only 0 and 1"),
        (lambda: Shape.from_mask(np.zeros((3, 3))), "at least one"),
        (lambda: Shape.from_mask(torch.ones(2, 2, 3, 3)), "channel"),
        (lambda: Shape.parse("#x#"), "'x'"),
        (lambda: Shape.parse("##\n#"), "equal length"),
        (lambda: Shape.parse(""), "at least one row"),
        (lambda: Shape.box((10**5, 10**5)), "limit"),
        (lambda: Shape([5], kernel_size=3), "do not fit"),
        (lambda: Shape([(0, 0), (10**5, 10**5)]).mask, "too large"),
        (lambda: Shape.from_dict({**Shape([0]).to_dict(), "version": 2}), "version 2"),
    ],
)
def test_other_bad_shapes_are_named(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


@given(masks)
def test_a_mask_keeps_its_frame_and_its_picture(mask):
    shape = Shape.from_mask(torch.from_numpy(mask))
    assert np.array_equal(shape.mask, mask)
    assert list(shape.offsets) == sorted(shape.offsets)
    assert Shape.parse(str(shape), mask.ndim) == shape


def test_pictures_may_be_indented_and_saved_on_windows():
    assert Shape.parse("\r\n  .#.\r\n  # # #  \r\n  .#.\r\n") == Shape.parse(".#.\n###\n.#.")


@given(shapes)
def test_every_saved_form_gives_an_equal_shape(shape):
    stored = Shape.from_dict(json.loads(json.dumps(shape.to_dict())))
    for again in (stored, pickle.loads(pickle.dumps(shape)), copy.deepcopy(shape), eval(repr(shape))):
        assert again == shape
        assert hash(again) == hash(shape)


def test_format_version_1_opens():
    stored = {"version": 1, "offsets": [[0, 1], [-1, 0]], "kernel_size": [2, 2], "origin": [1, 0]}
    assert Shape.from_dict(stored) == Shape([(0, 1), (-1, 0)])


def test_order_and_frame_are_part_of_the_value():
    assert len({Shape([0, 1]), Shape([1, 0]), Shape([0, 1], 5), Shape.parse("##")}) == 4
    assert Shape([-1, 0, 1]) == Shape.box(3)
    with pytest.raises(AttributeError):
        Shape([0]).offsets = ()


@given(shapes)
def test_dense_weights_hold_each_tap_at_its_offset(shape):
    weight = torch.rand(2, 3, len(shape)) + 1
    dense = shape.to_dense(weight)
    assert dense.count_nonzero() == weight.numel()
    for tap, offset in enumerate(shape.offsets):
        assert torch.equal(dense[(..., *np.add(offset, shape.origin))], weight[..., tap])
    assert torch.equal(shape.from_dense(dense), weight)


@given(shapes, shapes, st.integers(1, 3))
def test_union_and_dilation_act_on_the_offsets(a, b, factor):
    assert a.dilate(factor).offsets == tuple(tuple(i * factor for i in offset) for offset in a.offsets)
    assert a | a == a
    if a.ndim == b.ndim:
        assert set((a | b).offsets) == {*a.offsets, *b.offsets}


@pytest.mark.parametrize("picture", ["#.#", ".#.\n#.#", "#.\n..\n\n.#\n##"])
def test_a_plot_has_a_square_per_tap(picture):
    from matplotlib.figure import Figure

    ax = Shape.parse(picture).plot(Figure().subplots())
    assert len(ax.collections[0].get_paths()) == picture.count("#")


def test_fake_tensors_and_inference_mode_leave_nothing_behind_for_later_calls():
    shape, weight = Shape([0, 2, 5], 13), torch.ones(1, 1, 3, requires_grad=True)
    with FakeTensorMode(allow_non_fake_inputs=True):
        shape.to_dense(weight)
    with torch.inference_mode():
        shape.to_dense(weight)
    (shape.to_dense(weight) * torch.arange(13)).sum().backward()
    assert weight.grad.tolist() == [[[6, 8, 11]]]
