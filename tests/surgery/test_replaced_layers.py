"""Nothing is lost when a layer is replaced: by packing, `to_dense`, `masked_twin` or `shape_filters`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from masked_layers import (
    SHAPE,
    Buffered,
    Functional,
    Gated,
    Multiplying,
    mask_for,
    network,
    parametrized,
    pruned,
    skips_holes,
    train,
)
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

import fsconv
from fsconv import convert, plan_conversion, to_dense
from fsconv.models import masked_twin

X = torch.randn(2, 3, 8, 7, generator=torch.Generator().manual_seed(0))
SETTINGS = {"gain": 1}


class MaxNorm(Multiplying):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 1e6)
        return super().forward(x)


class SwitchedOff(Multiplying):
    def forward(self, x):
        output = super().forward(x)
        return output * self.scale if hasattr(self, "scale") else output


class GlobalGain(Buffered):
    def forward(self, x):
        return self._conv_forward(x, self.weight * self.mask * SETTINGS["gain"], self.bias)


class WithMethod(Multiplying):
    def density(self):
        return self.mask.mean()


class WithBuffer(Multiplying):
    def __init__(self, *args):
        super().__init__(*args)
        self.register_buffer("steps", torch.ones(()))


class Clamp(nn.Module):
    def forward(self, weight):
        return weight.clamp(-1e6, 1e6)


def clamped(*args):
    return parametrize.register_parametrization(parametrized(*args), "weight", Clamp())


@pytest.mark.parametrize("make", [MaxNorm, SwitchedOff, GlobalGain, WithMethod, WithBuffer, clamped])
def test_a_layer_that_could_do_more_later_is_converted_in_place(make):
    layer = make(3, 2, 5)
    assert "not packed, since its class may do more" in plan_conversion(layer, compact=True).layers[0].reason
    assert convert(layer, compact=True) is layer and skips_holes(layer)


def masked_weight(conv):
    return conv.weight * conv.mask


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(Multiplying(3, 2, 5))
        self.block[0].mask_type = "B"

    def forward(self, x):
        return self.block(x)


class Compressing(Parent):
    @torch.no_grad()
    def compress(self, x):
        return F.conv2d(x, self.block[0].weight * self.block[0].mask)


class CallingAHelper(Parent):
    def compress(self, x):
        return F.conv2d(x, masked_weight(self.block[0]))


@pytest.mark.parametrize("kind", [Compressing, CallingAHelper])
def test_a_layer_whose_dense_weight_the_model_reads_is_converted_in_place(kind):
    model = kind()
    expected = model.compress(X)
    convert(model, compact=True)
    assert_close(model.compress(X), expected)
    assert skips_holes(model.block[0])


def test_a_layer_that_its_parent_masks_still_runs():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 2, 5)
            self.register_buffer("keep", mask_for(self.conv))

        def forward(self, x):
            self.conv.weight.data *= self.keep
            return self.conv(x)

    stock = Wrapper()
    stock(X)
    assert_close(train(convert(copy.deepcopy(stock), zeros=True, compact=True)), train(stock))


def test_a_packed_layer_keeps_its_plain_attributes():
    packed = convert(Parent(), compact=True).block[0]
    assert isinstance(packed, fsconv.Conv2d) and packed.mask_type == "B"


OPTIMIZERS = [
    lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9),
    lambda model: torch.optim.AdamW(model.named_parameters(), 0.01, amsgrad=True),
    lambda model: torch.optim.Adam(model.parameters(), 0.01, fused=True),
]


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
@pytest.mark.parametrize("style", [pruned, parametrized, Functional])
def test_an_optimizer_goes_on_through_packing_and_back(style, make_optimizer):
    model = network(style)
    stock = copy.deepcopy(model)
    optimizer, stock_optimizer = make_optimizer(model), make_optimizer(stock)
    for change in (lambda net: None, lambda net: convert(net, compact=True), to_dense):
        change(model)
        assert_close(train(model, optimizer), train(stock, stock_optimizer))
    assert set(optimizer.param_groups[0]["params"]) == set(optimizer.state) == set(model.parameters())


def step_with_closure(model, optimizer):
    x = torch.randn(2, 3, 8, 7, generator=torch.Generator().manual_seed(1))

    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    return optimizer.step(closure).detach()


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, lambda p: torch.optim.LBFGS(p, 0.1, max_iter=2)])
def test_a_layer_is_not_packed_under_an_optimizer_whose_state_would_be_lost(kind):
    stock = network(Multiplying)
    model = copy.deepcopy(stock)
    runs = [(net, kind(net.parameters())) for net in (model, stock)]
    for run in runs:
        step_with_closure(*run)
    assert "its optimizer cannot be resized" in plan_conversion(model, compact=True).layers[0].reason
    convert(model, compact=True)
    for run in runs:
        step_with_closure(*run)
    assert_close(model.state_dict(), stock.state_dict())


def test_lbfgs_starts_afresh_on_dense_weights():
    model = convert(network(Multiplying), compact=True)
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)
    step_with_closure(model, optimizer)
    fresh = copy.deepcopy(to_dense(model))
    step_with_closure(model, optimizer)
    step_with_closure(fresh, torch.optim.LBFGS(fresh.parameters(), 0.1, max_iter=2))
    assert_close(model.state_dict(), fresh.state_dict())


def halve_gradient(weight):
    weight.grad /= 2


@pytest.mark.parametrize(
    "register",
    [
        lambda weight: weight.register_hook(lambda grad: grad / 2),
        lambda weight: weight.register_post_accumulate_grad_hook(halve_gradient),
    ],
)
def test_a_hook_on_a_weight_is_never_dropped(register):
    stock = network(Multiplying)
    model = copy.deepcopy(stock)
    for net in (model, stock):
        register(net[0].weight)
    assert_close(train(convert(model, compact=True)), train(stock))

    handle = register(model[2].weight)
    with pytest.raises(ValueError, match="layer '2' has gradient hooks"):
        to_dense(model)
    assert list(fsconv.converted_layers(model)) == ["0", "2"]
    handle.remove()
    assert type(to_dense(model)[2]) is Multiplying


def test_planning_leaves_optimizers_alone():
    model = network(pruned)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    plan_conversion(model, X, compact=True)
    assert set(optimizer.param_groups[0]["params"]) == set(model.parameters())


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: nn.Conv2d(3, 2, 3), lambda model: fsconv.shape_filters(model, X, trained=False)),
        (lambda: parametrizations.weight_norm(fsconv.Conv2d(3, 2, SHAPE)), to_dense),
    ],
)
def test_an_optimizer_starts_afresh_on_an_unrelated_weight(make, change):
    model = nn.Sequential(make())
    optimizer = torch.optim.Adam(model.named_parameters())
    train(model, optimizer)
    change(model)
    before = copy.deepcopy(list(model.parameters()))
    train(model, optimizer)
    assert not any(map(torch.equal, before, model.parameters()))
    group = optimizer.param_groups[0]
    assert len(group["params"]) == len(group["param_names"]) == 2


@pytest.mark.parametrize("change", [to_dense, masked_twin])
@pytest.mark.parametrize("kind", [fsconv.Conv2d, fsconv.ConvReluPool2d])
def test_hooks_stay_in_force(kind, change):
    model = nn.Sequential(kind(3, 2, SHAPE))
    model[0].register_forward_pre_hook(lambda _, args, kwargs: ((args[0] + 1,), kwargs), with_kwargs=True)
    model[0].register_forward_hook(lambda _, args, output: 2 * output)
    model[0].register_full_backward_hook(lambda _, grad_input, grad_output: (3 * grad_input[0],))

    def outcome(net):
        x = X.clone().requires_grad_()
        output = net(x)
        return output, torch.autograd.grad(output.sum(), x)

    expected = outcome(model)
    assert_close(outcome(change(model)), expected)


def test_a_handle_still_removes_its_hook():
    layer = fsconv.Conv2d(3, 2, SHAPE)
    expected = layer(X)
    handle = layer.register_forward_pre_hook(lambda _, args: 2 * args[0])
    dense = to_dense(layer)
    handle.remove()
    assert_close(dense(X), expected)


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
@pytest.mark.parametrize("change", [to_dense, masked_twin])
@pytest.mark.parametrize(
    "normalise", [nn.utils.weight_norm, nn.utils.spectral_norm, parametrizations.spectral_norm]
)
def test_a_normalised_weight_is_taken_as_the_next_call_would_compute_it(normalise, change):
    def stepped():
        torch.manual_seed(0)
        layer = normalise(fsconv.Conv2d(3, 2, SHAPE))
        layer(X).sum().backward()
        torch.optim.SGD(layer.parameters(), 0.01).step()
        return layer

    assert_close(change(stepped())(X), stepped()(X))


def test_a_masked_twin_keeps_weights_shared_and_frozen_and_leaves_the_original_alone():
    model = nn.Sequential(*(fsconv.Conv2d(3, 3, SHAPE, padding=2) for _ in range(3)), pruned(3, 3, 5))
    model[1].weight = model[0].weight
    model[2].requires_grad_(False)
    twin = masked_twin(convert(model))
    assert skips_holes(model[3]) and not skips_holes(twin[3])
    assert_close(train(twin), train(model))


def test_the_holes_of_a_layer_that_keeps_its_class_can_be_freed():
    layer = convert(Gated(3, 2, 5))
    expected = layer(X)
    assert to_dense(layer, masked=False) is layer
    assert_close(layer(X), expected)
    train(layer)
    assert layer.weight.all()


class TriangularGate(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight.tril(), self.bias).tanh()


def test_holes_that_cannot_be_freed_or_kept_are_refused_before_any_change():
    model = convert(nn.Sequential(pruned(3, 3, 5), TriangularGate(3, 3, 5)))
    with pytest.raises(ValueError, match="'1' are part of its code"):
        to_dense(model, masked=False)
    assert skips_holes(model[0])

    normed = nn.Conv2d(3, 2, 5)
    normed.weight.data *= mask_for(normed)
    convert(parametrizations.weight_norm(normed), zeros=True)
    with pytest.raises(ValueError, match="masked=False"):
        to_dense(normed)
    assert skips_holes(normed)
