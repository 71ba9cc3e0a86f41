"""The table of public models compares rightly. Small models of our own stand in for them."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fsconv

sys.path.append(str(Path(__file__).parents[1] / "bench"))

from code_bases import Subject
from cpu_tables import Run, public_models


def subject(folder):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Dropout(), nn.Conv2d(4, 2, 1))
    return Subject(model, (torch.randn(2, 2, 6, 6),), lambda output: output.square().mean())


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(public_models, "GROUPS", {"plain": {"first": subject, "second": subject}})
    monkeypatch.setenv(public_models.FOLDER_VARIABLE, str(tmp_path))
    return Run(tmp_path, seconds=0, seed=0)


def test_a_group_ends_with_its_geometric_mean(run, monkeypatch):
    stock_seconds = iter([2, 1, 8, 9])
    monkeypatch.setattr(
        public_models, "time_in_turns", lambda *_: {"stock": next(stock_seconds), "converted": 1}
    )
    rows = list(public_models.converted_models(run))
    assert [row["Training"] for row in rows] == ["2.00x", "8.00x", "4.00x"]
    assert rows[-1] == {"Model": "Geometric mean, plain", "Training": "4.00x", "Inference": "3.00x"}


def test_a_model_that_conversion_changed_fails_the_table(run, monkeypatch):
    monkeypatch.setattr(fsconv, "convert", lambda model, example_input: model[0].weight.data.mul_(1.1))
    with pytest.raises(AssertionError, match="first: the outputs differ"):
        list(public_models.converted_models(run))


def test_it_names_the_variable_that_it_needs(run, monkeypatch):
    monkeypatch.delenv(public_models.FOLDER_VARIABLE)
    with pytest.raises(ValueError, match="set FSCONV_CODE_BASES"):
        list(public_models.converted_models(run))
