"""`fsconv.load` rebuilds a changed model from its checkpoint."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from masked_layers import STYLES, Multiplying, Wiping, network, train
from torch import nn
from torch.testing import assert_close

import fsconv
from fsconv import Shape, shapes
from fsconv.state import decode, encode


def stock():
    return nn.Sequential(
        nn.Conv1d(1, 8, 5, padding=2),
        nn.BatchNorm1d(8),
        nn.Conv1d(8, 8, 3, dilation=2),
        nn.Conv1d(8, 4, 3, padding="same", padding_mode="reflect"),
        nn.Conv1d(4, 2, 1),
    )


@pytest.fixture
def designed():
    samples = torch.randn(32, 1, 12).repeat(1, 1, 20) + torch.randn(32, 1, 240)
    model = stock()
    fsconv.shape_filters(model, samples, dfmax=5)
    return model.eval(), samples[:2]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_model_with_designed_shapes_is_rebuilt_without_the_data(designed, device):
    model, x = designed
    with torch.device(device):
        fresh = stock().eval()
    checkpoint = model.state_dict()
    assert fsconv.load(fresh, checkpoint) is fresh
    assert torch.equal(fresh(x), model(x))
    assert list(checkpoint) == list(fresh.state_dict())
    assert not any(buffer.is_meta for buffer in fresh.buffers())


def test_hooks_on_a_weight_are_not_dropped(designed):
    fresh = stock()
    fresh[0].weight.register_hook(torch.sign)
    with pytest.raises(ValueError, match=r"layer '0' .* hooks"):
        fsconv.load(fresh, designed[0].state_dict())


def test_an_existing_optimizer_trains_the_new_layers(designed):
    fresh = stock()
    optimizer = torch.optim.SGD(fresh.parameters(), 0.1)
    fsconv.load(fresh, designed[0].state_dict())
    assert set(optimizer.param_groups[0]["params"]) == set(fresh.parameters())


def test_after_an_error_the_model_has_its_old_layers(designed):
    fresh = stock()
    before = list(fresh)
    with pytest.raises(RuntimeError, match="Unexpected key"):
        fsconv.load(fresh, designed[0].state_dict() | {"extra": torch.ones(1)})
    assert list(fresh) == before


@pytest.mark.parametrize("style", STYLES)
def test_a_packed_model_is_rebuilt(style):
    packed = fsconv.convert(network(style), compact=True)
    expected = train(packed)
    rebuilt = fsconv.load(network(style), packed.state_dict())
    assert list(rebuilt.state_dict()) == list(packed.state_dict())
    assert_close(train(rebuilt, steps=0), expected)


@pytest.mark.parametrize("style", [Wiping, Multiplying])
@pytest.mark.parametrize("by_channel", [False, True])
def test_the_original_checkpoint_loads_into_a_packed_model_and_back(style, by_channel):
    def build():
        model = network(style)
        model[0].mask[0, 0, 2, 2] = not by_channel
        return model

    original, packed = build(), fsconv.convert(build(), compact=True)
    packed.load_state_dict(original.state_dict())
    assert_close(train(packed), train(original))
    assert_close(train(fsconv.load(network(style), packed.state_dict())), train(original))


def test_a_layer_whose_class_has_other_methods_keeps_it():
    class Coding(Multiplying):
        def compress(self):
            return self.weight * self.mask

    packed = fsconv.convert(network(Multiplying), compact=True)
    model = fsconv.load(network(Coding), packed.state_dict())
    assert type(model[0]) is Coding
    assert_close(train(model), train(packed))


def test_a_layer_that_would_compute_something_else_is_refused():
    class Cropped(nn.Conv2d):
        def forward(self, x):
            return super().forward(x)[..., 1:]

    checkpoint = nn.Sequential(fsconv.Conv2d(2, 2, shapes.cross(3))).state_dict()
    for layer, reason in [
        (Cropped(2, 2, 3), "does more than mask"),
        (Cropped(2, 2, 5), "own behaviour"),
        (nn.Conv2d(2, 2, 4), "no padding"),
        (nn.Conv1d(2, 2, 3), "1D"),
        (nn.Linear(2, 2), "Linear"),
    ]:
        with pytest.raises(ValueError, match=f"layer '0'.*{reason}"):
            fsconv.load(nn.Sequential(layer), checkpoint)


def test_shaped_layers_take_the_checkpoints_shapes():
    saved = fsconv.models.gene_net([Shape([-7, 0, 7])] * 3, size=330, width=0.03, bins=2)
    model = fsconv.load(fsconv.models.gene_net([3] * 3, size=330, width=0.03, bins=2), saved.state_dict())
    x = torch.randn(2, 4, 330)
    assert torch.equal(model(x), saved(x))


def test_a_single_layer_is_returned_and_shared_layers_stay_shared():
    saved, x = fsconv.Conv2d(2, 2, shapes.cross(5), padding=2), torch.randn(1, 2, 6, 6)
    layer = fsconv.load(nn.Conv2d(2, 2, 3, padding=1), saved.state_dict())
    assert_close(layer(x), F.conv2d(x, saved.shape.to_dense(saved.weight), saved.bias, padding=2))
    twice = nn.Sequential(*[nn.Conv2d(2, 2, 3, padding=1)] * 2)
    fsconv.load(twice, nn.Sequential(saved, saved).state_dict())
    assert twice[0] is twice[1]


@given(
    st.integers(1, 3).flatmap(
        lambda rank: st.lists(st.tuples(*[st.integers(-400, 400)] * rank), min_size=1, unique=True)
    )
)
def test_a_code_gives_its_shape_back(offsets):
    for shape in Shape(offsets), Shape.parse("#.\n.#"):
        assert decode(encode(shape)) == decode(encode(shape).bfloat16()) == shape
