"""`convert` with an example finds masks wherever they are applied."""

import copy
import inspect
import itertools
import pickle
import random
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from example_conversions import MASK, Builder, X, assert_learn_alike, passes, starts_with_zeros, timer, twins
from masked_layers import SHAPE, STYLES, Buffered, HostTraffic, Multiplying, Wiping, network, pruned, train
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fsconv
from fsconv import Shape, convert, converted_layers, plan_conversion, to_dense, torch_internals
from fsconv.backends import cpu
from fsconv.surgery import masks, timing


@pytest.fixture(autouse=True)
def our_kernels_win(monkeypatch):
    monkeypatch.setattr(timing, "measure", timer())


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 5, padding=2)
        self.register_buffer("mask", MASK.clone())


class ParentWipes(Parent):
    def forward(self, x):
        self.conv.weight.data *= self.mask
        return self.conv(x)


class ParentCallsForward(Parent):
    def forward(self, x):
        with torch.no_grad():
            self.conv.weight.mul_(self.mask)
        return self.conv.forward(x).relu_()


class ParentMultiplies(Parent):
    def forward(self, x):
        return F.conv2d(x, self.conv.weight * self.mask, self.conv.bias, padding="same")


class ParentPassesWeight(Parent):
    def forward(self, x):
        return self.conv._conv_forward(x, self.conv.weight.masked_fill(self.mask == 0, 0), self.conv.bias)


class ZeroesSlices(Parent):
    def forward(self, x):
        for rows, columns in itertools.product((slice(2), slice(3, 5)), repeat=2):
            self.conv.weight.data[:, :, rows, columns].zero_()
        return self.conv(x)


class WipesDirection(Parent):
    def __init__(self):
        super().__init__()
        with torch.no_grad(), pytest.warns(FutureWarning):
            nn.utils.weight_norm(self.conv)

    def forward(self, x):
        self.conv.weight_v.data *= self.mask
        return self.conv(x)


class WipesOriginal(Parent):
    def __init__(self):
        super().__init__()
        parametrizations.weight_norm(self.conv)

    def forward(self, x):
        self.conv.parametrizations.weight.original1.data *= self.mask
        return self.conv(x)


class StartsAtZero(Builder):
    def build(self):
        return self.gain * self.weight * self.mask


class StraightThrough(Builder):
    def build(self):
        return self.weight + (self.weight * self.mask - self.weight).detach()


class BuildsFromBars(Builder):
    def build(self):
        return F.pad(self.weight[:, :, :1], (0, 0, 2, 2)) + F.pad(self.weight[..., 1:2], (2, 2))


class MaskInDict(Builder):
    def __init__(self):
        super().__init__()
        self.table = {"conv": self._buffers.pop("mask")}

    def build(self):
        return self.weight * self.table["conv"]


class Checkpointed(Builder):
    def forward(self, x):
        return checkpoint(lambda x: F.conv2d(x, self.build(), padding=2), x, use_reentrant=False)


WITH_MASK = [ParentWipes, ParentCallsForward, ParentMultiplies, ParentPassesWeight, WipesDirection]
WITH_MASK += [WipesOriginal, Builder, StartsAtZero, StraightThrough]
WATCHED = [*WITH_MASK, ZeroesSlices, BuildsFromBars, MaskInDict]


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("style", WATCHED)
def test_a_mask_is_found_wherever_it_is_applied(style, on_gpu, monkeypatch):
    monkeypatch.setattr(masks, "reading_waits", lambda tensor: on_gpu)
    model, stock = twins(style)
    assert_learn_alike(model, stock)
    assert [status.shape for status in converted_layers(model).values()] == [SHAPE]
    if on_gpu:
        with HostTraffic() as traffic:
            model(X).sum().backward()
        assert traffic.calls == []
    assert sorted(passes(model)) == ["forward", "input_grad", "weight_grad"]


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("style", WITH_MASK)
def test_taps_regrown_in_a_watched_mask_learn_from_zero(style, on_gpu, monkeypatch):
    monkeypatch.setattr(masks, "reading_waits", lambda tensor: on_gpu)
    model, stock = twins(style)
    for net in (model, stock):
        for weight in net.parameters():
            if weight.shape[2:] == MASK.shape:
                weight.data *= MASK
        net(X)
        net.mask.data[0, 1] = 1
    assert_learn_alike(model, stock)
    assert [len(status.shape) for status in converted_layers(model).values()] == [len(SHAPE) + 1]


def test_taps_regrown_in_a_mask_that_no_module_holds_learn_from_zero():
    model, stock = twins(MaskInDict)
    for net in (model, stock):
        net.weight.data *= MASK
        net.table["conv"].fill_(1)
    assert_learn_alike(model, stock)
    assert converted_layers(model) == {}


@pytest.mark.parametrize("tested_torch", [True, False])
def test_a_convolution_that_a_checkpoint_repeats_outside_its_module(tested_torch, monkeypatch):
    monkeypatch.setattr(torch_internals, "TESTED", tested_torch)
    assert_learn_alike(*twins(lambda: nn.Sequential(nn.Conv2d(3, 3, 1), Checkpointed())))


def test_a_checkpoint_around_a_module_repeats_it_on_our_kernels():
    model, stock = twins(Builder)
    with cpu.record_kernels() as kernels:
        for net in (model, stock):
            checkpoint(net, X, use_reentrant=False).mean().backward()
    assert [name for name, _ in kernels] == ["forward", "forward", "weight_grad"]
    assert_close(model.weight.grad, stock.weight.grad)


class TrainingOnly(Builder):
    def build(self):
        return self.weight * self.mask if self.training else self.weight


class Thresholded(Builder):
    def __init__(self):
        super().__init__()
        self.scores = nn.Parameter(MASK - 0.5)

    def build(self):
        return self.weight * self.scores.relu()


@pytest.mark.parametrize("style", [starts_with_zeros, TrainingOnly, Thresholded])
def test_zeros_that_do_not_last_are_no_holes(style):
    model, stock = twins(style)
    (entry,) = plan_conversion(stock, X)
    assert entry.shape.is_box and "zeros do not last" in entry.reason
    assert_learn_alike(model.eval(), stock.eval())


class TwoWeights(Builder):
    def __init__(self):
        super().__init__()
        self.second = nn.Parameter(torch.randn(4, 3, 3, 3) / 9)
        self.child = nn.Conv2d(3, 4, 5, padding=2)

    def forward(self, x):
        return super().forward(x) + F.conv_transpose2d(self.child(x), self.second.triu(), padding=1).sum()


@pytest.mark.parametrize("child_is_pruned", [False, True])
def test_a_module_with_several_convolutions(child_is_pruned, monkeypatch):
    monkeypatch.setattr(masks, "reading_waits", lambda tensor: True)
    stock = TwoWeights()
    if child_is_pruned:
        stock.child = pruned(3, 4, 5, padding=2, shape=fsconv.shapes.ring(5))
    model = convert(copy.deepcopy(stock), example_input=X)
    taps = {name: len(status.shape) for name, status in converted_layers(model).items()}
    assert taps.keys() == {"[4x3x5x5]", "[4x3x3x3]", "child"}
    assert taps["[4x3x3x3]"] == 6 and taps["[4x3x5x5]"] == (25 if child_is_pruned else 9)
    assert_close(model(X), stock(X), atol=1e-4, rtol=1e-5)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(ParentWipes(), nn.BatchNorm2d(4), nn.Dropout(), nn.LazyConv2d(2, 1))
        self.body = lambda x: self.layers(x)  # a deep copy would still run the original's layers
        self.state = {"lock": threading.Lock(), "outputs": [torch.ones(1, requires_grad=True) * 2]}
        self.calls = 0
        self.fails = False

    def forward(self, x, scale):
        self.calls += 1
        self.state["outputs"].append(self.body(x.mul_(scale)) + random.random() + np.random.rand())
        if self.fails:
            raise ArithmeticError
        return self.state["outputs"][-1]


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("function", [convert, plan_conversion])
def test_watching_leaves_everything_as_it_was(function, fails):
    def snapshot():
        values = [model.layers[:3].state_dict(), x, torch.get_rng_state(), conv.weight.grad]
        facts = [random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2], model.calls]
        facts += [len(model.state["outputs"]), conv.bias.requires_grad, conv.bias.grad, type(model.layers[3])]
        facts += [
            (id(tensor), tensor._version) for tensor in model.layers[:3].state_dict(keep_vars=True).values()
        ]
        return copy.deepcopy(values), facts + [module.training for module in model.modules()]

    model, x = Stateful(), X.clone()
    model.fails = fails
    conv = model.layers[0].conv
    conv.weight.grad = torch.ones_like(conv.weight)
    conv.bias.requires_grad = False
    values, facts = snapshot()
    if fails:
        with pytest.raises(ArithmeticError):
            function(model, example_input={"x": x, "scale": 2})
    else:
        function(model, example_input=(x, 2))
    assert_close(snapshot()[0], values, atol=0, rtol=0)
    assert snapshot()[1] == facts
    assert list(converted_layers(model)) == (["layers.0.conv"] if function is convert and not fails else [])


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("style", [ParentWipes, Builder])
def test_a_frozen_model_is_watched_without_gradients_and_may_thaw(style, context):
    stock = style().eval()
    model = copy.deepcopy(stock).requires_grad_(False)
    with context():
        convert(model, example_input=X.clone())
    assert_learn_alike(model.requires_grad_(), stock)
    assert [status.shape for status in converted_layers(model).values()] == [SHAPE]


def test_the_plan_gives_true_reasons():
    model = ParentWipes()
    model.unused = Multiplying(3, 3, 5)
    plan = plan_conversion(model, X)
    assert [(entry.name, entry.action, entry.reason) for entry in plan] == [
        ("conv", "convert", "masked by mask of ParentWipes; its holes keep their gradients; faster"),
        ("unused", "leave", "it is not called on the example"),
    ]
    assert "2000.000 / 1000.000  9 of 25" in str(plan)
    assert plan_conversion(BuildsFromBars(), X).layers[0].reason == "zeroed in each call; faster"


@pytest.mark.parametrize(
    "style", [*WATCHED, lambda: nn.Conv2d(3, 4, 3), *(lambda s=s: network(s) for s in STYLES)]
)
def test_copies_checkpoints_a_second_conversion_and_the_way_back(style):
    model, stock = twins(style)
    expected = converted_layers(model)
    stock.load_state_dict(model.state_dict())
    model.load_state_dict(stock.state_dict())
    copies = [copy.deepcopy(model), convert(copy.deepcopy(model), example_input=X)]
    if not any(map(nn.utils.parametrize.is_parametrized, model.modules())):  # which torch cannot pickle
        copies.append(pickle.loads(pickle.dumps(model)))
    for net in copies:
        assert converted_layers(net) == expected and expected
        assert_close(net(X), stock(X))
    to_dense(model)
    assert [vars(module).keys() for module in model.modules()] == [vars(m).keys() for m in stock.modules()]


def test_holes_that_the_models_code_makes_cannot_be_opened():
    model, _ = twins(ParentWipes)
    with pytest.raises(ValueError, match="pass masked=True"):
        to_dense(model, masked=False)


@pytest.mark.parametrize("style", [ParentCallsForward, Builder, TwoWeights])
def test_a_watched_model_compiles(style):
    torch.compiler.reset()
    model, stock = twins(style)
    for net in (torch.compile(model, fullgraph=True, backend="aot_eager"), stock):
        net(X).tanh().mean().backward()
    assert_close(*([parameter.grad for parameter in net.parameters()] for net in (model, stock)))


class WithGain(Buffered):
    def __init__(self, gain_size):
        super().__init__(3, 4, 5)
        self.gain = nn.Parameter(torch.zeros(gain_size))

    def forward(self, x):
        return F.conv2d(x, self.gain.exp() * self.weight * self.mask, self.bias)


@pytest.mark.parametrize("gain_size", [(), (4, 1, 1, 1)])
def test_a_mask_behind_an_exp_needs_no_example(gain_size):
    stock = WithGain(gain_size)
    model = convert(copy.deepcopy(stock), compact=True)
    assert converted_layers(model)[""].shape == SHAPE
    assert_learn_alike(model, stock)


@pytest.mark.parametrize("compact", [False, True])
def test_a_box_named_in_shapes_converts(compact):
    stock = nn.Sequential(nn.Conv2d(3, 3, 5, groups=3))
    model = convert(copy.deepcopy(stock), shapes={"0": Shape.box((5, 5))}, compact=compact)
    assert isinstance(model[0], fsconv.Conv2d) == compact
    assert converted_layers(model) == {"0": (Shape.box((5, 5)), True, True)}
    assert_close(train(model), train(stock))


class BlursAndCounts(Builder):
    """It has an expanded weight, and one of integers."""

    def forward(self, x):
        kernel = self.build()[:1, :1].expand(3, 1, 5, 5)
        neighbours = F.conv2d((x > 0).long(), torch.ones(1, 3, 3, 3, dtype=torch.long), padding=1)
        return F.conv2d(x, kernel, padding=2, groups=3) * neighbours / 9


def test_expanded_weights_convert_and_integers_are_left():
    model, stock = twins(BlursAndCounts)
    assert [(entry.action, entry.reason) for entry in plan_conversion(stock, X)] == [
        ("leave", "it convolves integers"),
        ("convert", "masked by mask; faster"),
    ]
    assert_learn_alike(model, stock)


@pytest.mark.parametrize("has_example", [False, True])
def test_complex_weights_keep_the_gradients_of_their_holes(has_example):
    x = X.cfloat()
    stock = Wiping(3, 4, 5, dtype=torch.cfloat)
    model = convert(copy.deepcopy(stock), example_input=x if has_example else None)
    for net in (model, stock):
        net(x).abs().mean().backward()
    assert_close(model.weight.grad, stock.weight.grad)


def test_a_converted_module_keeps_the_names_of_its_arguments():
    model, stock = twins(Builder)
    assert inspect.signature(pickle.loads(pickle.dumps(model)).forward) == inspect.signature(stock.forward)
    exported = torch.export.export(model, (X,), dynamic_shapes={"x": {0: torch.export.Dim("batch")}})
    assert_close(exported.module()(X.repeat(2, 1, 1, 1)), stock(X.repeat(2, 1, 1, 1)))


def widening(module, weight):
    return weight.tril(module.reach)


def hiding(module, weight):
    return weight.masked_fill(module.hidden, 0)


@pytest.mark.parametrize("is_layer", [False, True])
@pytest.mark.parametrize("masking", [widening, hiding])
def test_holes_that_no_mask_names_open_and_learn_from_zero(masking, is_layer):
    class Opening(nn.Conv2d if is_layer else Builder):
        reach = 0

        def forward(self, x):
            return F.conv2d(x, masking(self, self.weight), padding=2)

    stock = Opening(3, 4, 5, bias=False) if is_layer else Opening()
    stock.register_buffer("hidden", torch.ones(5, 5).triu(1).bool())
    if masking is widening:
        stock.weight.data.tril_()
    model = convert(copy.deepcopy(stock), example_input=X)
    assert [len(status.shape) for status in converted_layers(model).values()] == [15]
    for net in (model, stock):
        net.weight.data.tril_()
        net.reach = 1
        net.hidden.triu_(2)
    assert_learn_alike(model, stock)


class TwoMasks(Builder):
    def forward(self, x):
        return super().forward(x) + F.conv2d(x, self.weight * (1 - self.mask), padding=2)


@pytest.mark.parametrize(
    ("style", "reason"),
    [
        (TwoMasks, "no tap is zero in all of its calls; faster"),
        (starts_with_zeros, "its zeros do not last; its zeros become holes with zeros=True; faster"),
        (
            Checkpointed,
            "masked by mask; a checkpoint inside it trains on torch's kernels; faster in inference only",
        ),
    ],
)
def test_the_plan_says_what_limits_a_layer(style, reason):
    assert [entry.reason for entry in plan_conversion(style(), X)] == [reason]


def test_watching_keeps_no_feature_maps():
    class Deep(Builder):
        def forward(self, x):
            maps = super().forward(x).tanh()
            storage = weakref.ref(maps.untyped_storage())
            maps = maps + 1
            freed.append(storage() is None)
            return maps

    freed = []
    model, _ = twins(Deep)
    assert len(freed) > 1 and all(freed)
    assert [status.shape for status in converted_layers(model).values()] == [SHAPE]


class Force(Builder):
    def forward(self, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(super().forward(x).tanh().mean(), x, create_graph=True)[0]


class FunctionalForce(Builder):
    def forward(self, x):
        return torch.func.grad(lambda maps: maps.tanh().sum())(super().forward(x))


@pytest.mark.parametrize("style", [Force, FunctionalForce])
def test_a_model_that_takes_a_gradient_in_its_forward(style):
    model, stock = twins(style)
    assert [status.shape for status in converted_layers(model).values()] == [SHAPE]
    assert_learn_alike(model, stock)
