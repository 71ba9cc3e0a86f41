"""Which models can be stepped, and that their steps equal the whole pass."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from causal_models import (
    Function,
    GatedPixelCNN,
    Masked,
    WaveNet,
    assert_steps_like_the_whole_pass,
    gate,
    pixelcnn,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import fsconv
from fsconv import Shape, shapes

FORMS = {
    "stock": lambda model: model,
    "converted": fsconv.convert,
    "packed": lambda model: fsconv.convert(model, compact=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_pixelcnn(form):
    assert_steps_like_the_whole_pass(FORMS[form](pixelcnn()), torch.randn(3, 2, 6, 7))


@pytest.mark.parametrize("size", [(1, 1), (1, 5), (5, 1), (5, 6)])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_gated_pixelcnn(size, batch):
    assert_steps_like_the_whole_pass(GatedPixelCNN(), torch.randn(batch, 2, *size))


def test_a_wavenet_of_tokens_with_a_condition():
    assert_steps_like_the_whole_pass(WaveNet(), torch.randint(7, (2, 24)), torch.randn(2, 8, 1))


def test_a_condition_that_differs_between_positions():
    assert_steps_like_the_whole_pass(WaveNet(), torch.randint(7, (2, 12)), torch.randn(2, 8, 12))


def test_a_fused_layer_without_a_pool():
    model = fsconv.ConvReluPool2d(2, 3, shapes.causal(3, centre=False), padding=1, pool=1)
    assert_steps_like_the_whole_pass(model, torch.randn(2, 2, 4, 4))


def test_a_layer_of_zeros():
    model = pixelcnn()
    nn.init.zeros_(model[3].weight)
    assert_steps_like_the_whole_pass(model, torch.randn(1, 2, 3, 3))


def test_taps_beyond_the_input_take_no_memory():
    model = fsconv.Conv2d(2, 3, Shape([(0, -1), (-500_000, 500_000)]), padding="same")
    assert_steps_like_the_whole_pass(model, torch.randn(2, 2, 3, 3))


def test_a_model_that_was_converted_with_an_example():
    model = Function(
        lambda x, conv: F.conv2d(x, conv.weight * conv.mask, padding=1), Masked(2, 2, centre=False)
    )
    x = torch.randn(2, 2, 4, 4, requires_grad=True)
    assert_steps_like_the_whole_pass(fsconv.convert(model, example_input=x), x)


def test_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert_steps_like_the_whole_pass(pixelcnn(), torch.randn(2, 2, 4, 4), atol=0.02, rtol=0.02)


def test_in_inference_mode():
    with torch.inference_mode():
        assert_steps_like_the_whole_pass(pixelcnn(), torch.randn(2, 2, 4, 4))


@st.composite
def causal_stacks(draw):
    rank = draw(st.integers(1, 3))
    past = [offset for offset in itertools.product(range(-2, 3), repeat=rank) if offset <= (0,) * rank]
    layers = []
    for _ in range(draw(st.integers(1, 3))):
        shape = Shape(draw(st.lists(st.sampled_from(past), min_size=1, max_size=5, unique=True)))
        options = {"dilation": draw(st.integers(1, 2)), "groups": draw(st.sampled_from([1, 2, 4]))}
        layers.append(getattr(fsconv, f"Conv{rank}d")(4, 4, shape, padding="same", **options))
    size = draw(st.lists(st.integers(1, (12, 5, 3)[rank - 1]), min_size=rank, max_size=rank))
    return layers, (draw(st.integers(1, 3)), 4, *size)


@settings(max_examples=30)
@given(causal_stacks())
def test_any_residual_stack_of_causal_shapes(case):
    def residual(x, *layers):
        for layer in layers:
            x = x + layer(x).tanh()
        return x

    layers, size = case
    model = Function(residual, *layers).double()
    assert_steps_like_the_whole_pass(model, torch.randn(size).double(), reads_own_position=True)


def channels_last(x, layer):
    return layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def merged(x, layer):
    rows = x.permute(0, 2, 3, 1).reshape(-1, 4)
    return layer(rows).view(2, 4, 5, -1).permute(0, 3, 1, 2)


def in_place(x):
    total = torch.ones(x.shape)
    total += x
    return total.mul_(x.double()).clamp_(min=0.1).unsqueeze_(1).squeeze(1)


def through_data(x):
    x.data *= 100
    x.data = x.data.clamp(-1000, 20)
    return x / 100


BETWEEN_LAYERS = {
    "through .data": Function(through_data),
    "index": Function(lambda x: x[:, [1, -1]].repeat(1, 2, 1, 1).index_select(1, torch.tensor([3, 0, 0, 1]))),
    "activations": Function(lambda x, *parts: sum(part(x) for part in parts), nn.PReLU(4), nn.LogSigmoid()),
    "more activations": nn.Sequential(nn.GELU(), nn.Hardswish(), nn.Softplus(), nn.ELU(inplace=True)),
    "glu": Function(lambda x: F.glu(torch.cat([x, -x], 1), 1)),
    "gate": Function(lambda x: gate(F.pad(x, (0, 0, 0, 0, 1, 3), value=2))),
    "softmax": Function(lambda x: x.softmax(1) + x.log_softmax(-3)),
    "statistics": Function(lambda x: (x - x.mean(1, keepdim=True)) / (1 + x.var(1)[:, None])),
    "extremes": Function(lambda x: torch.max(x, x.min(1, keepdim=True).values + 0.1)),
    "normalize": Function(F.normalize),
    "stack": Function(lambda x: torch.stack([x, x.flip(1)]).sum(0)),
    "unbind": Function(lambda x: torch.stack(x.unbind(1)[::-1], 1)),
    "split": Function(lambda x: torch.cat(x.split([1, 3], 1)[::-1], 1)),
    "shuffle": Function(lambda x: x.unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2)),
    "layer norm": Function(channels_last, nn.LayerNorm(4)),
    "linear": Function(channels_last, nn.Linear(4, 4)),
    "frozen linear": Function(channels_last, nn.Linear(4, 4).requires_grad_(False)),
    "merged linear": Function(merged, nn.Linear(4, 4)),
    "one-hot": Function(lambda x: F.one_hot(x.argmax(1), 4).movedim(-1, 1).float()),
    "position embedding": Function(lambda x: x + torch.arange(5.0) * torch.arange(4.0)[:, None]),
    "constant channel": Function(lambda x: torch.cat([x[:, 1:], x.new_ones(2, 1, 4, 5)], 1)),
    "shift by cat": Function(lambda x: torch.cat([torch.full((2, 4, 1, 5), 3.0), x[:, :, :-1]], 2)),
    "shift with a fill": Function(lambda x: F.pad(x, (2, -2), value=0.5)),
    "crop and pad": Function(lambda x: F.pad(x[..., 1:-1], (1, 1))),
    "in place": Function(in_place),
    "memory format": Function(lambda x: x.to(memory_format=torch.channels_last).double().float()),
    "dropout": nn.Dropout().eval(),
    "weight norm": nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1)),
}


@pytest.mark.parametrize("name", BETWEEN_LAYERS)
def test_operations_on_single_positions(name):
    model = nn.Sequential(Masked(2, 4, centre=False), BETWEEN_LAYERS[name], Masked(4, 2))
    assert_steps_like_the_whole_pass(model, torch.randn(2, 2, 4, 5))


def test_several_outputs_with_their_positions_anywhere():
    model = Function(lambda x, conv: (conv(x).permute(0, 2, 3, 1), x), Masked(2, 3))
    x = torch.randn(2, 2, 3, 3)
    features, same = fsconv.Stepper(model, x)(x, (0, 0))
    assert_close(features, model(x)[0][:, 0, 0])
    assert_close(same, x[:, :, 0, 0])


def through_a_view(x):
    x[:, :2].relu_()
    return x


def into_a_buffer(x):
    shifted = torch.zeros_like(x)
    shifted[..., 1:] = x[..., :-1]
    return shifted


REFUSED = {
    "not causal": nn.Conv2d(4, 4, 3, padding=1),
    r"not causal.* \(0, 1\)": Function(lambda x: F.pad(x, (-2, 2))),
    "stride": nn.Conv2d(4, 4, 1, stride=2),
    "transposed": nn.ConvTranspose2d(4, 4, 1),
    r"gives \(3, 4\) positions": nn.Conv2d(4, 4, 2),
    "pools": fsconv.ConvReluPool2d(4, 4, 1),
    "reflection_pad2d": Masked(4, 4, padding_mode="reflect"),
    "batch norm needs": nn.BatchNorm2d(4),
    "dropout needs": nn.Dropout(),
    "group_norm": nn.GroupNorm(2, 4),
    "across positions": Function(lambda x: x - x.mean((2, 3), keepdim=True)),
    "works across": Function(lambda x: x.cumsum(-1)),
    "it works across": nn.Linear(5, 5),
    "line up": Function(lambda x: x + x[..., :1]),
    "splits an axis": Function(lambda x: x.reshape(2, 4, 5, 4)),
    "into Python": Function(lambda x: torch.from_numpy(x.numpy() * 2)),
    "another view": Function(through_a_view),
    "written through": Function(lambda x: into_a_buffer(x) + 1),
    "weights that depend": Function(lambda x: F.conv2d(x, x)),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_names_the_layer_and_leaves_the_model_alone(reason):
    layer = REFUSED[reason]
    model = nn.Sequential(Masked(2, 4, centre=False), layer, Masked(4, 2))
    before = copy.deepcopy(model.state_dict())
    culprit = "2" if reason == "another view" else "1"  # the layer that reads the tensor
    with pytest.raises(ValueError, match=f"layer '{culprit}' .* cannot be stepped: .*{reason}"):
        fsconv.Stepper(model, torch.zeros(2, 2, 4, 5))
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not layer._forward_hooks and not layer._forward_pre_hooks


def test_the_check_against_the_whole_pass_finds_a_hidden_state():
    calls = itertools.count(1)
    model = Function(lambda x, conv: conv(x) * next(calls), Masked(2, 2))
    with pytest.raises(ValueError, match="differs from its steps"):
        fsconv.Stepper(model, torch.zeros(1, 2, 4, 4))
