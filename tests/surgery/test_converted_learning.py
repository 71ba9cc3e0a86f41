"""A converted model learns what the stock one would, also where the masks cannot be read at each call."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from masked_layers import (
    SHAPE,
    STYLES,
    Buffered,
    HostTraffic,
    Multiplying,
    Wiping,
    mask_for,
    network,
    pruned,
    skips_holes,
    train,
)
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fsconv import convert, shapes, torch_internals
from fsconv.surgery import masks

X = torch.randn(2, 3, 8, 7, generator=torch.Generator().manual_seed(0))
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Converted layers take CPU tensors for ones that they must not wait for."""
    monkeypatch.setattr(masks, "reading_waits", lambda tensor: True)


@pytest.fixture(params=["as on a CPU", "as on a GPU"])
def either_device(request):
    if request.param == "as on a GPU":
        request.getfixturevalue("as_on_a_gpu")


def twins_with_zero_holes(style):
    stock = network(style)
    for weight in stock.parameters():
        if weight.ndim == 4:
            weight.data *= torch.tensor(SHAPE.mask)
    return convert(copy.deepcopy(stock)), stock


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "regrow",
    [
        lambda mask: mask.data.fill_(1),
        lambda mask: mask.data[..., 0, 1].fill_(1),
        lambda mask: mask.fill_(1),
        lambda mask: setattr(mask, "data", torch.ones_like(mask)),
    ],
)
def test_regrown_taps_learn_from_zero(style, regrow, either_device):
    model, stock = twins_with_zero_holes(style)
    for net in (model, stock):
        net(X)
        regrow(next(net[0].buffers()))
        train(net)
    assert_close(model.state_dict(), stock.state_dict())


def test_layers_that_share_a_mask_all_see_a_write(either_device):
    stock = nn.Sequential(Multiplying(3, 3, 5, padding=2), Multiplying(3, 3, 5, padding=2))
    stock[1].mask = stock[0].mask
    model = convert(copy.deepcopy(stock))
    for net in (model, stock):
        net[0].mask.data.fill_(1)
    assert_close(train(model), train(stock))


class Switched(Buffered):
    masking = True

    def forward(self, x):
        return self._conv_forward(x, self.weight * self.mask if self.masking else self.weight, self.bias)


class SwitchedWiping(Switched):
    def forward(self, x):
        if self.masking:
            self.weight.data *= self.mask
        return self._conv_forward(x, self.weight, self.bias)


def assert_holes_learn_once_masking_is_off(style):
    model, stock = twins_with_zero_holes(style)
    for net in (model, stock):
        net[0].masking = False
        train(net)
    assert_close(model.state_dict(), stock.state_dict())


def test_holes_learn_once_a_switch_turns_masking_off(either_device):
    assert_holes_learn_once_masking_is_off(Switched)


def test_holes_learn_once_a_switch_turns_wiping_off():
    assert_holes_learn_once_masking_is_off(SwitchedWiping)


@st.composite
def wiping_layers(draw):
    rank, transposed = draw(st.integers(1, 3)), draw(st.booleans())
    torch.manual_seed(draw(st.integers(0, 999)))
    options = {"stride": draw(st.integers(1, 2)), "padding": draw(st.integers(0, 2))}
    if transposed:
        options["output_padding"] = options["stride"] - 1
    elif draw(st.booleans()):
        options = {"padding": draw(st.sampled_from(["same", "valid"]))}
        options["padding_mode"] = draw(st.sampled_from(["zeros", "circular"]))
    kind = getattr(nn, f"ConvTranspose{rank}d" if transposed else f"Conv{rank}d")

    class Layer(kind):
        def forward(self, x):
            self.weight.data *= self.mask
            return super().forward(x)

    size, dilation, groups = draw(st.integers(2, 3)), draw(st.integers(1, 2)), draw(st.integers(1, 2))
    layer = Layer(2, 4, size, dilation=dilation, groups=groups, **options).double()
    mask = torch.rand(layer.kernel_size) < 0.5
    mask.view(-1)[0], mask.view(-1)[-1] = False, True
    layer.register_buffer("mask", mask)
    batch = [2] if draw(st.booleans()) else []
    return layer, torch.randn(*batch, 2, *[6] * rank, dtype=torch.float64, requires_grad=True)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=40)
@given(wiping_layers())
def test_a_layer_that_wipes_its_holes_has_the_stock_gradients_in_them(case):
    def derivatives(layer):
        loss = layer(x).sin().sum()
        first = torch.autograd.grad(loss, [x, *layer.parameters()], retain_graph=True)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return first, torch.autograd.grad(slope.square().sum(), [x, layer.weight])

    stock, x = case
    assert_close(derivatives(convert(copy.deepcopy(stock))), derivatives(stock))


@pytest.mark.parametrize("autocast", [False, True])
def test_clipping_by_norm_sees_the_same_gradients(autocast):
    norms = []
    for net in twins_with_zero_holes(Wiping):
        with torch.autocast("cpu", enabled=autocast):
            net(X).float().square().sum().backward()
        norms.append(nn.utils.clip_grad_norm_(net.parameters(), 1.0))
    assert_close(*norms, rtol=0.016 if autocast else 1e-5, atol=0)


def test_a_compiled_layer_that_wipes_its_holes_has_those_gradients_too():
    class WipingInPlace(Buffered):  # torch cannot compile an assignment to `.data`
        def forward(self, x):
            self.weight.data.mul_(self.mask)
            return super().forward(x)

    torch.compiler.reset()
    model, stock = twins_with_zero_holes(WipingInPlace)
    for net in (torch.compile(model, fullgraph=True, backend="aot_eager"), stock):
        net(X).square().mean().backward()
    assert_close(model[0].weight.grad, stock[0].weight.grad)


def test_a_compiled_model_refuses_taps_regrown_behind_its_back():
    torch.compiler.reset()
    model, _ = twins_with_zero_holes(Multiplying)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    compiled(X)
    model[0].mask.data.fill_(1)
    with pytest.raises(RuntimeError, match="convert again"):
        compiled(X)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{"zeros": True}, {"shapes": {"0": SHAPE}}])
@pytest.mark.parametrize(
    "make_optimizer",
    [torch.optim.Adam, torch.optim.AdamW, lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9)],
)
def test_an_optimizers_momentum_does_not_refill_declared_holes(options, make_optimizer, either_device):
    model = nn.Sequential(nn.Conv2d(3, 2, 5, padding=2))
    optimizer = make_optimizer(model.parameters())
    train(model, optimizer)
    model[0].weight.data *= mask_for(model[0])
    convert(model, **options)
    optimizer.step()  # with the gradient from before the conversion
    train(model, optimizer)
    assert torch.equal(model[0].weight != 0, mask_for(model[0]).bool())
    assert skips_holes(model[0])


def declared(*args, **kwargs):
    layer = nn.Conv2d(*args, **kwargs)
    layer.weight.data *= mask_for(layer)
    return layer


def test_a_dense_checkpoint_fills_declared_holes(either_device):
    layer, dense = convert(declared(3, 2, 5), zeros=True), nn.Conv2d(3, 2, 5)
    layer.load_state_dict(dense.state_dict())
    with pytest.warns(UserWarning, match="runs as a dense layer"):
        assert_close(train(layer), train(dense))


def test_a_gpu_refuses_weights_written_into_declared_holes(as_on_a_gpu):
    layer = convert(declared(3, 2, 5), zeros=True)
    layer.weight.data.fill_(1)
    with pytest.raises(RuntimeError, match="convert again"):
        layer(X)


@pytest.mark.parametrize("style", [*STYLES, declared])
def test_a_training_step_reads_nothing_from_the_device(style, as_on_a_gpu):
    model = convert(network(style), zeros=True)
    model(X)
    with HostTraffic() as traffic:
        model(X).sum().backward()
    assert traffic.calls == []


@pytest.mark.parametrize("style", [Multiplying, Wiping])
def test_a_training_step_copies_nothing_to_the_device(style):
    model, x = convert(network(style)).to("meta"), X.to("meta")
    with torch.inference_mode():
        model(x)
    with HostTraffic() as traffic:
        model(x).sum().backward()
    assert traffic.calls == []


def test_a_mask_that_changed_is_not_read_while_a_graph_is_recorded(as_on_a_gpu, monkeypatch):
    model, stock = twins_with_zero_holes(pruned)
    monkeypatch.setattr(masks, "is_capturing", lambda tensor: True)
    for net in (model, stock):
        net[0].weight_mask.copy_(mask_for(net[0], shapes.disc(5)))
    with HostTraffic() as traffic:
        output = model(X)
    assert set(traffic.calls) <= {"tensor"}  # a first call copies the indices of the taps
    assert_close(output, stock(X))


@needs_gpu
@pytest.mark.parametrize("style", STYLES)
def test_on_a_gpu_a_step_does_not_wait_and_can_be_recorded(style):
    model, stock = (net.cuda() for net in twins_with_zero_holes(style))
    x = X.cuda()
    model(x).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        output = model(x)
    graph.replay()
    assert F.mse_loss(output, stock(x)) < 1e-6  # either side may use TF32

    next(model[0].buffers()).data.fill_(1)
    model(x).sum().backward()
    assert all(weight.grad.all() for weight in model[0].parameters())


@pytest.mark.parametrize("tested_torch", [True, False])
@pytest.mark.parametrize("style", [pruned, Multiplying, Wiping])
def test_checkpointing_and_forward_mode_on_any_torch(style, tested_torch, either_device, monkeypatch):
    def derivatives(net):
        checkpoint(net, X, use_reentrant=False).square().mean().backward()
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(net(forward_ad.make_dual(X, X))).tangent
        return [weight.grad for weight in net.parameters()], tangent

    monkeypatch.setattr(torch_internals, "TESTED", tested_torch)
    model, stock = twins_with_zero_holes(style)
    assert_close(derivatives(model), derivatives(stock))
    assert skips_holes(model[0])


@pytest.mark.parametrize("tested_torch", [True, False])
def test_taps_regrown_under_torch_func_get_gradients(tested_torch, either_device, monkeypatch):
    def gradients(net):
        def loss(parameters):
            return torch.func.functional_call(net, parameters, X).square().mean()

        before = torch.func.grad(loss)(dict(net.named_parameters()))
        net[0].mask.data.fill_(1)
        return before, torch.func.grad(loss)(dict(net.named_parameters()))

    monkeypatch.setattr(torch_internals, "TESTED", tested_torch)
    assert_close(*map(gradients, twins_with_zero_holes(Multiplying)))


def test_a_watched_mask_keeps_its_address_and_can_be_copied_and_saved(as_on_a_gpu):
    stock = network(Multiplying)
    model = copy.deepcopy(stock)
    address = model[0].mask.data_ptr()
    convert(model)(X)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert model[0].mask.data_ptr() == address
    model[0].mask.data.fill_(1)
    for net in copies:
        assert skips_holes(net[0])
        assert_close(net(X), stock(X))
