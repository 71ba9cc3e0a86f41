import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from masked_layers import (
    SHAPE,
    STYLES,
    Buffered,
    Functional,
    Gated,
    Mask,
    Multiplying,
    Wiping,
    mask_for,
    network,
    parametrized,
    pruned,
    skips_holes,
    train,
)
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import fsconv
from fsconv import Shape, convert, plan_conversion, shapes, to_dense


def twins(style):
    model = network(style)
    return model, copy.deepcopy(model)


@pytest.mark.parametrize("style", STYLES)
def test_nothing_changes_but_the_kernel(style):
    model, stock = twins(style)
    optimizer, stock_optimizer = (torch.optim.Adam(m.parameters(), 0.01) for m in (model, stock))
    assert_close(train(model, optimizer), train(stock, stock_optimizer))
    objects = [*model.modules(), *model.parameters(), *model.buffers()]
    values, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    assert convert(model) is model
    assert list(map(id, objects)) == list(map(id, [*model.modules(), *model.parameters(), *model.buffers()]))
    assert_close(model.state_dict(), values, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert skips_holes(model[0]) and skips_holes(model[2]) and not skips_holes(stock[0])
    assert_close(train(model, optimizer), train(stock, stock_optimizer))
    assert model[0].weight.shape == (4, 3, 5, 5)


@pytest.mark.parametrize("style", [pruned, parametrized, Wiping, Multiplying, Functional])
@pytest.mark.parametrize("by_channel", [False, True])
def test_packing_applies_the_mask_to_the_current_weights(style, by_channel):
    model = network(style)
    if by_channel:
        name, mask = next(model[0].named_buffers())
        mask = mask * (torch.rand(4, 3, 5, 5) < 0.6)
        setattr(model[0].get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2], mask)
    stock = copy.deepcopy(model)
    for m in (model, stock):
        train(m)
        with torch.no_grad():  # as after an optimizer's step: a pruned layer's .weight is stale
            for p in m.parameters():
                p += 0.01
    random_state = torch.get_rng_state()
    convert(model, compact=True)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (
        isinstance(model[0], fsconv.Conv2d) and model[0].shape == SHAPE and model[0].weight.shape == (4, 3, 9)
    )
    assert_close(train(model), train(stock))
    assert_close(train(to_dense(copy.deepcopy(model))), train(stock))


@st.composite
def pruned_layers(draw):
    rank, transposed = draw(st.integers(1, 3)), draw(st.booleans())
    torch.manual_seed(draw(st.integers(0, 999)))
    per_axis = lambda low, high: draw(st.tuples(*[st.integers(low, high)] * rank))  # noqa: E731
    options = {"stride": per_axis(1, 2), "padding": per_axis(0, 2), "dilation": per_axis(1, 2)}
    if transposed:
        options["output_padding"] = tuple(s - 1 for s in options["stride"])
    else:
        options["padding_mode"] = draw(st.sampled_from(["zeros", "reflect", "circular", "replicate"]))
        if draw(st.booleans()):
            options |= {"stride": 1, "padding": draw(st.sampled_from(["same", "valid"]))}
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    layer = kind(
        4, 2, per_axis(2, 4), groups=draw(st.sampled_from([1, 2])), bias=draw(st.booleans()), **options
    )
    mask = torch.rand(layer.weight.shape) < 0.5
    mask.flatten(2)[..., 0], mask.flatten(2)[..., -1] = False, True
    with torch.no_grad():
        for p in layer.parameters():
            p.copy_(torch.randint_like(p, -3, 4))
        prune.custom_from_mask(layer, "weight", mask)
    return layer, torch.randint(-3, 4, (*[2] * draw(st.booleans()), 4, *per_axis(7, 8))).float()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=30)
@given(pruned_layers(), st.booleans())
def test_any_pruned_layer_converts_exactly_and_comes_back(case, compact):
    stock, x = case
    layer = convert(copy.deepcopy(stock), compact=compact)
    back = to_dense(copy.deepcopy(layer))
    assert type(back) is type(stock)
    results = []
    for m in (stock, layer, back):
        output = m(x.requires_grad_())
        results.append((output, torch.autograd.grad(output.sum(), x)))
    assert_close(results[1:], results[:1] * 2, atol=0, rtol=0)
    assert torch.equal(back.weight_mask, stock.weight_mask)


class Unused(Buffered):
    pass


class TrainingOnly(Buffered):
    def forward(self, x):
        return self._conv_forward(x, self.weight * self.mask if self.training else self.weight, self.bias)


class StraightThrough(Buffered):
    def forward(self, x):
        return self._conv_forward(
            x, self.weight + (self.weight * self.mask - self.weight).detach(), self.bias
        )


class LearntMask(Multiplying):
    def __init__(self, *args):
        super().__init__(*args)
        self.mask = nn.Parameter(self.mask)


class Conditional(Buffered):
    def forward(self, x, condition):
        return self._conv_forward(x, self.weight * self.mask, self.bias) + condition


def with_parametrization(module):
    return lambda *args: parametrize.register_parametrization(nn.Conv2d(*args), "weight", module)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (nn.Conv2d, "zeros=True"),
        (Unused, "no tap is masked out"),
        (TrainingOnly, "no tap is masked out"),
        (StraightThrough, "gradients reach"),
        (LearntMask, "no mask"),
        (Conditional, "condition"),
        (with_parametrization(nn.ReLU()), "no mask"),
        (with_parametrization(nn.Softshrink(0.1)), "no mask"),
        (lambda *args: prune.ln_structured(nn.Conv2d(2, 2, 5), "weight", 1, 1, 0), "every tap"),
        (lambda *args: nn.LazyConv2d(1, 5), "no values"),
        (lambda *args: pruned(*args).to("meta"), "no values"),
        (lambda *args: fsconv.Conv2d(1, 1, SHAPE), "already"),
    ],
)
def test_it_never_guesses_and_says_so(make, reason):
    layer = make(1, 1, 5)
    if type(layer) in (nn.Conv2d, Unused) and not prune.is_pruned(layer):
        layer.weight.data *= mask_for(layer)
    before = set(vars(layer))
    with pytest.warns(UserWarning, match=f"converted nothing.*{reason}"):
        convert(layer)
    assert set(vars(layer)) == before


class Triangular(nn.Module):
    def forward(self, weight):
        return weight.triu()


def test_masks_among_other_parametrizations_and_without_a_tensor():
    normed = parametrizations.weight_norm(nn.Conv2d(3, 2, 5, padding=2))
    parametrize.register_parametrization(normed, "weight", Mask(torch.tensor(SHAPE.mask)))
    triangular = with_parametrization(Triangular())(3, 2, 5, 1, 2)
    for layer, taps in ((normed, 9), (triangular, 15)):
        stock = copy.deepcopy(layer)
        assert len(plan_conversion(layer).layers[0].shape) == taps
        assert_close(train(convert(layer)), train(stock))
    parametrize.remove_parametrizations(triangular, "weight")
    train(triangular)
    assert triangular.weight.all()


@pytest.mark.parametrize(
    "options", [{"zeros": True}, {"shapes": {"0": SHAPE}}, {"shapes": {"0": SHAPE.mask}}]
)
def test_plain_zeros_are_holes_on_request(options):
    model = nn.Sequential(nn.Conv2d(3, 2, 5, padding=2))
    model[0].weight.data *= mask_for(model[0])
    masked = prune.custom_from_mask(copy.deepcopy(model[0]), "weight", mask_for(model[0]))
    assert_close(train(convert(model, **options)), train(masked))
    assert convert(copy.deepcopy(model), compact=True)[0].shape == SHAPE
    freed = to_dense(copy.deepcopy(model), masked=False)
    assert_close(train(to_dense(model)), train(masked))
    train(freed)
    assert freed[0].weight.all()


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"1": SHAPE}, "not zero in the holes"),
        ({"head": SHAPE}, r"\['0', '1'\]"),
        ({"1": shapes.cross(7)}, "cannot hold"),
        ([SHAPE], "map the names"),
    ],
)
def test_a_refusal_leaves_the_model_alone(named, message):
    model = nn.Sequential(pruned(3, 3, 5, padding=2), nn.Conv2d(3, 3, 5))
    with pytest.raises((ValueError, TypeError), match=message):
        convert(model, named)
    assert not skips_holes(model[0])


def regrow(layer):
    layer.weight_orig.data *= layer.weight_mask
    layer.weight_mask.fill_(1)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.remove(layer, "weight"),
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: layer.weight_mask.data.fill_(1),
        lambda layer: setattr(layer, "weight_mask", mask_for(layer, shapes.ring(5))),
        lambda layer: layer.load_state_dict({"weight_mask": mask_for(layer, shapes.disc(5))}, strict=False),
        lambda layer: vars(layer).update(dilation=(2, 2), padding=(4, 4)),
        regrow,
    ],
)
def test_a_converted_layer_follows_later_changes(change):
    model, stock = twins(pruned)
    convert(model)
    for m in (model, stock):
        train(m)
        change(m[0])
    assert_close(train(model), train(stock))


def test_layers_that_do_more_than_mask_are_converted_but_not_packed():
    hooked, first, second = Multiplying(3, 3, 5), Multiplying(3, 3, 5), Multiplying(3, 3, 5)
    fired = []
    hooked.register_forward_hook(lambda *_: fired.append(1))
    second.weight = first.weight
    twice = pruned(3, 3, 5)
    model = nn.Sequential(Gated(3, 3, 5), hooked, first, second, twice, twice)
    assert [entry.action for entry in plan_conversion(model, compact=True)] == ["convert"] * 4 + ["pack"]
    convert(model, compact=True)
    assert not fired and model[1] is hooked and model[4] is model[5] is not twice


def test_the_plan_explains_and_times_without_changing_the_model():
    model = nn.Sequential(Wiping(3, 4, 5), nn.BatchNorm2d(4), nn.Dropout(), nn.Conv2d(4, 4, 3))
    x = torch.randn(2, 3, 9, 9)
    values, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    plan = plan_conversion(model, x, backward=True)
    assert [(e.name, e.shape) for e in plan] == [("0", SHAPE), ("3", Shape.box((3, 3)))]
    assert all(min(*entry.inference, *entry.training) > 0 for entry in plan)
    assert plan.before > 0 and plan.after > 0
    assert "9 of 25  masked by mask" in str(plan) and "ms after" in str(plan)
    assert_close(model.state_dict(), values, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random_state) and model[0].weight.grad is None
    assert not skips_holes(model[0])


@pytest.mark.parametrize("style", STYLES)
def test_to_dense_undoes_a_conversion(style):
    model, stock = twins(style)
    to_dense(convert(convert(model)))
    assert vars(model[0]).keys() == vars(stock[0]).keys() and not model[0]._load_state_dict_post_hooks
    assert not skips_holes(model[0])
    assert_close(train(model), train(stock), atol=0, rtol=0)


@pytest.mark.parametrize("style", [pruned, parametrized, Wiping, Functional])
def test_to_dense_can_free_the_holes(style):
    model = convert(network(style))
    before = train(model)
    to_dense(model, masked=False)
    assert_close(train(model, steps=0), before)
    train(model)
    assert type(model[0]) is nn.Conv2d and model[0].weight.all()


@pytest.mark.parametrize("mode", ["zeros", "replicate"])
@pytest.mark.parametrize(
    "shape", [Shape([(0, 0), (-3, 0), (0, 1)]), Shape([(0, 0), (1, 1)]), Shape.parse("#.\n.#")]
)
@pytest.mark.parametrize("kind", [fsconv.Conv2d, fsconv.ConvReluPool2d])
def test_to_dense_keeps_the_origin_of_a_lopsided_shape(kind, shape, mode):
    model = nn.Sequential(kind(3, 2, shape, padding="same", dilation=(1, 3), padding_mode=mode))
    dense = to_dense(copy.deepcopy(model))
    assert all(type(module).__module__.startswith("torch.") for module in dense.modules())
    assert_close(train(dense), train(model))


def test_to_dense_refuses_to_drop_a_forward():
    class Doubled(fsconv.Conv2d):
        def forward(self, x):
            return F.relu(super().forward(x))

    with pytest.raises(TypeError, match="own forward"):
        to_dense(nn.Sequential(Doubled(1, 1, SHAPE)))


def test_to_dense_names_a_pruned_bias():
    layer = prune.l1_unstructured(fsconv.Conv2d(3, 2, SHAPE), "bias", 1)
    with pytest.raises(TypeError, match="bias of layer '0' is pruned"):
        to_dense(nn.Sequential(layer))


@pytest.mark.parametrize("masked", [True, False])
def test_to_dense_keeps_a_shared_weight_shared(masked):
    model = nn.Sequential(fsconv.Conv2d(3, 2, SHAPE), fsconv.ConvTranspose2d(2, 3, SHAPE))
    model[1].weight = model[0].weight
    dense = to_dense(copy.deepcopy(model), masked)
    assert len(list(dense.parameters())) == 3
    x = torch.randn(2, 3, 9, 9)
    assert_close(dense(x), model(x))


def test_to_dense_says_when_a_weight_cannot_stay_shared():
    model = nn.Sequential(fsconv.Conv1d(2, 2, Shape([0, 1, 3])), fsconv.Conv1d(2, 2, Shape([0, 2, 3])))
    model[1].weight = model[0].weight
    x = torch.randn(2, 2, 9)
    expected = model(x)
    with pytest.raises(ValueError, match="'1' shares its weight"):
        to_dense(model)
    assert_close(to_dense(model.requires_grad_(False))(x), expected)


def test_a_masked_twin_keeps_a_mask_that_differs_between_channels():
    layer = pruned(3, 3, 5)
    prune.random_unstructured(layer, "weight", 0.3)
    model = convert(nn.Sequential(layer), compact=True)
    assert_close(train(fsconv.models.masked_twin(model)), train(model))


def test_a_wide_network_has_a_masked_twin_but_no_stock_form():
    net, x = fsconv.models.wide_net(2, SHAPE.dilate(3), 16, 2, hidden=8), torch.randn(2, 3, 16, 16)
    nn.init.normal_(net.conv.bias)
    assert_close(fsconv.models.masked_twin(net)(x), net(x))
    with pytest.raises(TypeError, match="no layer like WideConv2d"):
        to_dense(net)
