import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fsconv
from fsconv import Shape, shapes

odd = st.integers(1, 7).map(lambda r: 2 * r + 1)


@pytest.mark.parametrize(
    ("shape", "picture"),
    [
        (shapes.box((2, 3)), "### ###"),
        (shapes.cross(5), "..#.. ..#.. ##### ..#.. ..#.."),
        (shapes.cross((3, 5)), "..#.. ##### ..#.."),
        (shapes.diamond(5), "..#.. .###. ##### .###. ..#.."),
        (shapes.diamond((1, 3)), "###"),
        (shapes.disc(5), ".###. ##### ##### ##### .###."),
        (shapes.ring(5), ".###. #...# #...# #...# .###."),
        (shapes.ring(5, width=2), ".###. ##### ##.## ##### .###."),
        (shapes.line(3), "... ### ..."),
        (shapes.line(3, 45), "..# .#. #.."),
        (shapes.line(3, 90), ".#. .#. .#."),
        (shapes.line(5, -20), "..... #.... .###. ....# ....."),
        (shapes.hexagon(5), "..### .#### ##### ####. ###.."),
        (shapes.causal(3), "### ##. ..."),
        (shapes.causal(3, centre=False), "### #.. ..."),
        (shapes.blind_spot(3), "### #.# ###"),
        (shapes.dilate(shapes.cross(3), (1, 2)), "..#.. #.#.# ..#.."),
    ],
)
def test_a_preset_is_its_picture(shape, picture):
    assert str(shape).split() == picture.split()
    assert shape == Shape.parse(picture.replace(" ", "\n"), ndim=2)


def test_union_lines_up_the_origins():
    star = shapes.union(shapes.line(3, 45), shapes.line(3, 135), shapes.cross((1, 5)))
    assert str(star).split() == [".#.#.", "#####", ".#.#."]


def test_other_ranks():
    assert len(shapes.cross(3, ndim=3)) == 7
    assert len(shapes.diamond(5, ndim=3)) == 25
    assert shapes.causal(5, ndim=1).offsets == ((-2,), (-1,), (0,))
    assert len(shapes.cross(1001, ndim=3)) == 3001


@given(odd, st.floats(-720, 720))
def test_a_line_has_size_taps_near_the_true_line(size, angle):
    line = shapes.line(size, angle)
    y, x = np.array(line.offsets).T
    assert len(line) == size
    assert np.array_equal(line.mask, np.flip(line.mask))
    assert abs(x * np.sin(np.radians(angle)) + y * np.cos(np.radians(angle))).max() <= 0.5 + 1e-9


@given(odd, st.integers(1, 3))
def test_round_presets_nest(size, ndim):
    cross, diamond, disc = (set(f(size, ndim)) for f in (shapes.cross, shapes.diamond, shapes.disc))
    assert cross <= diamond <= disc
    assert set(shapes.ring(size, ndim=ndim)) == disc - set(shapes.disc(size - 2, ndim))


@pytest.mark.parametrize("name", ["box", "cross", "diamond", "disc", "ring", "line", "hexagon", "causal"])
def test_half_the_size_is_the_padding_that_keeps_the_size(name):
    shape = getattr(shapes, name)(5)
    x, weight = torch.randint(-3, 4, (1, 2, 7, 6)).float(), torch.randint(-3, 4, (3, 2, len(shape))).float()
    expected = F.conv2d(x, shape.to_dense(weight), padding="same")
    assert torch.equal(fsconv.conv2d(x, weight, shape, padding=2), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: shapes.cross(4), "odd"),
        (lambda: shapes.disc(0), "at least 1"),
        (lambda: shapes.disc(2.5), "int"),
        (lambda: shapes.diamond(3, ndim=4), "1 to 3 axes"),
        (lambda: shapes.ring(3, width=2), "at least 5"),
        (lambda: shapes.line(3, float("nan")), "finite"),
        (lambda: shapes.hexagon((3, 5)), "one size"),
        (lambda: shapes.blind_spot(1), "at least one tap"),
        (lambda: shapes.cross(10**9 + 1), "limit"),
        (lambda: shapes.disc(9999, ndim=3), "limit"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
