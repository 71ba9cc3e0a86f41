"""What a release stored opens whole, and computes what it did then."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from stored_examples import MODELS, SHAPES, output_and_gradient
from torch.testing import assert_close

import fsconv
from fsconv.shaping import Design

FOLDER = Path(__file__).parent / "0.2.0"


def unpickle(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


def assert_computes_as_stored(name, model):
    results = safetensors.torch.load_file(FOLDER / "results.safetensors")
    expected = results[f"{name}.output"], results[f"{name}.gradient"]
    assert_close(output_and_gradient(model, results[f"{name}.input"]), expected)


def test_shapes_open_from_a_pickle_and_from_their_dictionaries():
    dictionaries = json.loads((FOLDER / "Shape.json").read_text())
    assert unpickle("Shape") == SHAPES
    assert {name: fsconv.Shape.from_dict(stored) for name, stored in dictionaries.items()} == SHAPES


def test_a_design_opens_whole():
    design = Design.load(FOLDER / "shapes.json")
    assert f"{design}\n" == (FOLDER / "shapes.txt").read_text()
    assert json.loads(design.to_json()) == json.loads((FOLDER / "shapes.json").read_text()) | {"version": 2}


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model_computes_the_same(name):
    assert_computes_as_stored(name, unpickle(name))


@pytest.mark.parametrize("name", MODELS)
def test_a_state_dict_loads_into_a_new_model(name):
    model = MODELS[name][0]()
    model.load_state_dict(torch.load(FOLDER / "state_dicts.pt", weights_only=True)[name])
    assert_computes_as_stored(name, model)


def test_a_pickled_converted_model_still_skips_its_holes_and_goes_back():
    model = unpickle("converted")
    x = torch.zeros(1, 2, 7, 7)
    x[..., 3, 3] = torch.nan
    assert [int(layer(x)[0, 0].isnan().sum()) for layer in model] == [8, 8, 5, 5, 6, 5, 9]
    fsconv.to_dense(model)
    assert [int(layer(x)[0, 0].isnan().sum()) for layer in model] == [9] * 7
    assert_computes_as_stored("converted", model)
