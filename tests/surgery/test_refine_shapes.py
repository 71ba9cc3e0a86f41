import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fsconv
from fsconv import Shape, refine_shapes
from fsconv.shaping import Design
from fsconv.surgery.tap_scores import TapScores

X = torch.arange(60.0).sin().view(2, 1, 30)


def squared_error(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def lessons(teacher, size):
    """Endless batches of white noise and what the teacher makes of it."""
    while True:
        x = torch.randn(size)
        yield x, teacher(x).detach()


@pytest.mark.parametrize(
    ("kernel", "size", "taps"),
    [
        ((3,), (200,), [(-17,), (5,), (11,)]),
        ((3, 3), (16, 16), [(-4, 1), (0, -5), (0, 0), (3, 3)]),
        ((3, 3, 3), (8, 8, 8), [(-3, 0, 2), (0, 0, 0), (2, -2, 1)]),
    ],
)
def test_a_teachers_taps_are_found(kernel, size, taps):
    rank = len(kernel)
    teacher = getattr(fsconv, f"Conv{rank}d")(2, 4, Shape(taps), padding="same")
    model = nn.Sequential(getattr(nn, f"Conv{rank}d")(2, 4, kernel, padding=1))
    design = refine_shapes(model, lessons(teacher, (4, 2, *size)), squared_error, steps=200, lr=0.02)
    assert design.shapes == [model[0].shape] and design.names == ["0"]
    assert set(taps) <= set(model[0].shape) and len(model[0].shape) == 3**rank
    assert Design.from_dict(design.to_dict()) == design and f"{3**rank} taps" in str(design)


def test_a_box_that_is_right_stays():
    teacher = nn.Conv1d(4, 4, 5, padding=2)
    model = nn.Sequential(copy.deepcopy(teacher))
    noisy = ((x, y + torch.randn_like(y)) for x, y in lessons(teacher, (4, 4, 200)))
    assert refine_shapes(model, noisy, squared_error, steps=200).shapes == [Shape.box(5)]


def test_a_fused_layer_and_a_wide_radius():
    teacher = fsconv.ConvReluPool1d(1, 8, Shape([-60, 0, 1]), padding="same")
    model = nn.Sequential(fsconv.ConvReluPool1d(1, 8, 3, padding="same"))
    refine_shapes(model, lessons(teacher, (4, 1, 300)), squared_error, radius=64, lr=0.02)
    assert type(model[0]) is fsconv.ConvReluPool1d and (-60,) in model[0].shape


@pytest.mark.parametrize("kind", [fsconv.Conv2d, fsconv.ConvReluPool2d])
def test_scores_are_the_gradients_of_a_dense_kernel(kind):
    layer = kind(4, 6, 3, stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2).double()
    x = torch.randn(3, 4, 12, 14).double()
    x -= x.mean((0, 2, 3), keepdim=True)
    probe = TapScores(layer, torch.tensor(Shape.box((9, 9)).offsets).numpy())
    with probe.watch():
        layer(x).square().sum().backward()

    dense = F.pad(layer.shape.to_dense(layer.weight), [3] * 4).detach().requires_grad_()
    out = F.conv2d(x, dense, layer.bias, (2, 1), (4, 8), (1, 2), 2)
    out = F.max_pool2d(out.relu(), 2) if kind is fsconv.ConvReluPool2d else out
    out.square().sum().backward()
    assert probe.scores == pytest.approx(dense.grad.square().sum((0, 1)).flatten().numpy(), rel=1e-5)


class Crop(nn.Module):
    def __init__(self, axis, cells):
        super().__init__()
        self.axis, self.cells = axis, cells

    def forward(self, x):
        return x.narrow(self.axis, 0, x.shape[self.axis] - self.cells)


def causal_stack(style, rank, axis, size, dilation, mode):
    """Two layers that keep the input's size and are causal along `axis`, in one of the usual ways."""
    span = (size - 1) * dilation

    def along(value, elsewhere):
        return tuple(value if i == axis else elsewhere for i in range(rank))

    def conv(padding, kind=nn, kernel=None):
        make = getattr(kind, f"Conv{rank}d")
        return make(2, 2, kernel or along(size, 3), 1, padding, along(dilation, 1), padding_mode=mode)

    def pad(cells):
        sides = [side for pair in along((cells, 0), (0, 0))[::-1] for side in pair]
        return getattr(nn, f"ConstantPad{rank}d")(sides, 0)

    if style == "pad once":
        return nn.Sequential(pad(2 * span), conv(along(0, 1)), conv(along(0, 1)))
    if style == "pad":
        return nn.Sequential(pad(span), conv(along(0, 1)), pad(span), conv(along(0, 1)))
    if style == "crop":
        crop = Crop(axis + 2, span)
        return nn.Sequential(conv(along(span, 1)), crop, conv(along(span, 1)), crop)
    shape = Shape(itertools.product(*along(range(1 - size, 1), range(-1, 2))))
    return nn.Sequential(conv("same", fsconv, shape), conv("same", fsconv, shape))


def inputs_seen(model, x, position):
    """(*size): whether the output at `position` depends on each input."""
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x)[(..., *position)].sum(), x)
    return slope.ne(0).any(0).any(0)


@settings(max_examples=25)
@given(st.data())
def test_causal_layers_stay_causal_though_the_future_would_pay(data):
    rank = data.draw(st.integers(1, 3))
    axis = data.draw(st.integers(0, rank - 1))
    style = data.draw(st.sampled_from(["pad", "pad once", "crop", "shape"]))
    modes = ["zeros", "replicate"] + ["reflect", "circular"] * style.startswith("pad")
    size, dilation = data.draw(st.integers(2, 3)), data.draw(st.integers(1, 2))
    model = causal_stack(style, rank, axis, size, dilation, data.draw(st.sampled_from(modes)))
    counts = [layer.weight.numel() for layer in model if hasattr(layer, "weight")]
    x = torch.randn(2, 2, *(12 if i == axis else 4 for i in range(rank))).cumsum(axis + 2)
    steps = data.draw(st.sampled_from(["refine", "design", "design, refine", "refine, refine"]))
    for step in steps.split(", "):
        if step == "design":
            fsconv.shape_filters(model, x)
        else:
            refine_shapes(model, [(x, x.roll(-1, axis + 2))], squared_error, steps=20)

    assert model(x).shape == x.shape
    assert [layer.weight.numel() for layer in model if hasattr(layer, "weight")] == counts
    for now in (0, 3, 8):
        seen = inputs_seen(model, x, [now if i == axis else 1 for i in range(rank)])
        assert not seen.movedim(axis, 0)[now + 1 :].any()


def test_pixelcnn_masks_keep_their_order():
    masks = fsconv.shapes.causal(3, centre=False), fsconv.shapes.causal(3)
    model = nn.Sequential(*(fsconv.Conv2d(2, 2, mask, padding=1) for mask in masks))

    def teacher(x):
        return x + x.roll(-1, 3) + x.roll((2, -3), (2, 3))

    refine_shapes(model, lessons(teacher, (4, 2, 12, 12)), squared_error, steps=100, lr=0.02)
    seen = inputs_seen(model, torch.randn(1, 2, 12, 12), (6, 6))
    assert seen[4, 9] and not seen.flatten()[6 * 12 + 6 :].any()


@pytest.mark.parametrize(
    ("padding", "stride", "forbidden"),
    [((0, 0), 1, slice(23, None)), ((0, 2), 1, slice(20)), ((1, 0), 2, slice(42, None))],
    ids=["unpadded", "reversed", "strided"],
)
def test_other_one_sided_layers_keep_their_side(padding, stride, forbidden):
    model = nn.Sequential(nn.ConstantPad1d(padding, 0), nn.Conv1d(1, 1, 3, stride))
    length = model(torch.ones(1, 1, 80)).shape[-1]

    def teacher(x):
        return (x.roll(7, 2) + x.roll(-7, 2))[..., ::stride][..., :length]

    refine_shapes(model, lessons(teacher, (8, 1, 80)), squared_error, steps=100, lr=0.02)
    assert not model[1].shape.is_box
    assert not inputs_seen(model, torch.randn(1, 1, 80), [20])[forbidden].any()


def small_model():
    return nn.Sequential(
        nn.Conv1d(1, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU(), nn.Conv1d(4, 1, 3, 1, 1)
    )


def shifted_batches():
    return lessons(lambda x: x.roll(9, 2), (4, 1, 60))


def test_optimizers_checkpoints_and_modes_follow():
    model = small_model().eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = shifted_batches()
    refine_shapes(model, batches, squared_error, steps=80)
    assert set(optimizer.param_groups[0]["params"]) == set(model.parameters())
    assert not any(module.training or module._forward_hooks for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    x, _ = next(batches)
    assert not (model[0].shape.is_box and model[3].shape.is_box)
    assert torch.equal(fsconv.load(small_model().eval(), model.state_dict())(x), model(x))


def test_blind_spots_and_frozen_layers_are_left_and_named():
    blind = fsconv.Conv1d(1, 1, Shape([-1, 1]), padding="same")
    frozen = nn.Conv1d(1, 1, 3, padding=1).requires_grad_(False)
    model = nn.Sequential(blind, frozen, nn.Conv1d(1, 1, 3, padding=1))
    with pytest.warns(UserWarning, match="'0' has a blind spot.*'1' is frozen"):
        assert refine_shapes(model, shifted_batches(), squared_error, steps=20).names == ["2"]
    assert list(model)[:2] == [blind, frozen]


def test_an_iterator_that_ends_early_is_named_and_the_count_of_taps_holds():
    with pytest.warns(UserWarning, match="ran out of batches after 15 of 150"):
        design = refine_shapes(small_model(), itertools.islice(shifted_batches(), 15), squared_error)
    assert [len(shape) for shape in design.shapes] == [3, 3]


def test_a_gradient_penalty_does_not_mislead_the_choice_of_taps():
    def penalised(model, batch):
        x = batch[0].clone().requires_grad_()
        y = model(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return F.mse_loss(y, batch[1]) + 1e-3 * slope.square().mean()

    model = nn.Sequential(nn.Conv1d(2, 2, 3, padding=1))
    refine_shapes(model, lessons(lambda x: x.roll(7, 2), (8, 2, 64)), penalised, steps=72)
    assert (-7,) in model[0].shape


def test_layers_that_the_loss_calls_behind_the_models_back_are_named():
    model = nn.Sequential(nn.Conv1d(1, 1, 3, padding=1), nn.Conv1d(1, 1, 3, padding=1))
    first, second = model
    with pytest.raises(ValueError, match="no gradient reached '0', '1'"):
        refine_shapes(model, [X], lambda _, x: second(first(x)).square().mean(), steps=20)
    assert list(model) == [first, second]
    with pytest.warns(UserWarning, match="no gradient reached '0';"):
        refine_shapes(model, [X], lambda given, x: given[1](first(x)).square().mean(), steps=20)


def test_float16_weights_are_refused_by_name():
    with pytest.raises(ValueError, match="float16"):
        refine_shapes(small_model().half(), [(X.half(), X.half())], squared_error)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batches": []}, "no batches"),
        ({"batches": X}, "got Tensor"),
        ({"batches": [(X, X)] * 20 + [(X, X * torch.nan)]}, "the loss is nan"),
        ({"loss": "mse"}, "got str"),
        ({"loss": lambda model, batch: model(batch[0])}, r"one value; got size \(2, 1, 30\)"),
        ({"loss": lambda model, batch: squared_error(model, batch).detach()}, "no gradient"),
        ({"steps": 3}, "steps"),
        ({"radius": -1}, "radius"),
        ({"lr": 0}, "lr"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(changes, message):
    model = small_model()
    layers, state = list(model), copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        refine_shapes(model, **{"batches": [(X, X)], "loss": squared_error} | changes)
    assert list(model) == layers
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
