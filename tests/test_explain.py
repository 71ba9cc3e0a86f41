"""`fsconv.backends.explain`. Each back end's tests check that the kernel it names is the one that runs."""

import copy

import pytest
import torch
from layers import running_on
from torch import nn

import fsconv
from fsconv.backends import explain

CROSS = fsconv.shapes.cross(3)


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_each_pass_is_listed_in_order(backend):
    with running_on(backend) as device:
        layer = fsconv.ConvReluPool2d(8, 8, CROSS, device=device)
        passes = explain(layer, torch.randn(2, 8, 6, 6, device=device)).passes
    assert [each.name for each in passes] == ["forward_pool", "unpool", "input_grad", "weight_grad"]
    assert {each.backend for each in passes} == {backend}


def test_the_table_has_a_line_for_each_pass():
    explanation = explain(fsconv.Conv2d(32, 32, CROSS).requires_grad_(False), torch.randn(2, 32, 9, 9))
    header, *lines = str(explanation).splitlines()
    assert [line.split()[:2] for line in lines] == [["forward", "cpu"], ["input_grad", "cpu"]]
    for line, each in zip(lines, explanation.passes, strict=True):
        assert line[header.index("kernel") :].startswith(each.kernel)
        assert line[header.index("tile") :] == each.tile


def test_a_stock_layer_has_no_passes():
    assert str(explain(nn.Conv2d(2, 2, 3), torch.randn(1, 2, 5, 5))) == "no kernel of fsconv runs"


def test_the_model_and_the_generator_stay_as_they_were():
    model = nn.Sequential(fsconv.Conv2d(3, 4, CROSS), nn.BatchNorm2d(4), nn.Dropout(0.5))
    x, before = torch.randn(2, 3, 6, 6), copy.deepcopy(model.state_dict())
    generator = torch.get_rng_state()
    assert len(explain(model, x).passes) == 3
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(parameter.grad is None for parameter in model.parameters()) and not x.requires_grad


def test_a_model_that_changes_its_input_in_place_leaves_the_callers_alone():
    x = -torch.ones(1, 3, 5, 5)
    assert len(explain(nn.Sequential(nn.ReLU(inplace=True), fsconv.Conv2d(3, 4, CROSS)), x).passes) == 3
    assert (x == -1).all()
