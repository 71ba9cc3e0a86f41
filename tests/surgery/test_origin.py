"""A packed model goes back into the classes that it was packed from."""

import copy
import pickle

import pytest
import torch
from masked_layers import Functional, Multiplying, Wiping, network, parametrized, pruned, train
from torch.testing import assert_close

import fsconv

PACKABLE = [pruned, parametrized, Wiping, Multiplying, Functional]


@pytest.mark.parametrize("style", PACKABLE)
def test_the_checkpoint_of_an_unpacked_model_loads_into_the_original_class(style):
    packed = fsconv.convert(network(style), compact=True)
    expected = train(packed)
    original = network(style)
    original.load_state_dict(fsconv.to_dense(copy.deepcopy(packed)).state_dict())
    assert_close(train(original, steps=0), expected)


@pytest.mark.parametrize("style", PACKABLE)
def test_a_packed_checkpoint_goes_back_without_the_packed_model(style):
    packed = fsconv.convert(network(style), compact=True)
    expected = train(packed)
    original = network(style)
    original.load_state_dict(fsconv.to_dense(fsconv.load(network(style), packed.state_dict())).state_dict())
    assert_close(train(original, steps=0), expected)


def test_an_unpacked_model_trains_on_as_the_original_would():
    original = network(Multiplying)
    model = copy.deepcopy(original)
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (original, model)]
    fsconv.convert(model, compact=True)
    train(model, optimizers[1])
    fsconv.to_dense(model)
    assert type(model[0]) is Multiplying
    assert_close(train(model, optimizers[1]), train(original, optimizers[0], steps=6))


def test_a_pickled_packed_model_does_not_need_the_original_class():
    stored = pickle.dumps(fsconv.convert(network(Multiplying), compact=True))
    assert b"Multiplying" not in stored
    assert type(fsconv.to_dense(pickle.loads(stored))[0]) is torch.nn.Conv2d
