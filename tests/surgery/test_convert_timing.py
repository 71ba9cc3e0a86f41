"""`convert` times each layer on the example, and that decides only its speed."""

import copy

import pytest
import torch
from example_conversions import Builder, X, assert_learn_alike, passes, starts_with_zeros, timer, twins
from hypothesis import given, settings
from hypothesis import strategies as st
from masked_layers import SHAPE, Multiplying, Wiping, train
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from fsconv import Shape, convert, converted_layers, plan_conversion, to_dense
from fsconv.backends import cpu
from fsconv.surgery import timing

WAYS = ("torch", "fsconv", "fsconv with torch's weight gradient")


@pytest.fixture(autouse=True)
def our_kernels_win(monkeypatch):
    monkeypatch.setattr(timing, "measure", timer())


@st.composite
def plain_layers(draw):
    rank, transposed = draw(st.integers(1, 3)), draw(st.booleans())
    torch.manual_seed(draw(st.integers(0, 999)))
    options = {"stride": draw(st.integers(1, 2)), "padding": draw(st.integers(0, 2))}
    if not transposed and draw(st.booleans()):
        options = {"padding": "same", "padding_mode": draw(st.sampled_from(["zeros", "reflect"]))}
    options |= {"groups": draw(st.sampled_from([1, 2, 4])), "dilation": draw(st.integers(1, 2))}
    kind = getattr(nn, f"ConvTranspose{rank}d" if transposed else f"Conv{rank}d")
    layer = kind(4, 4, draw(st.integers(1, 3)), bias=draw(st.booleans()), **options)
    for parameter in layer.parameters():
        parameter.data = torch.randint_like(parameter, 1, 4)
    batch = [2] if draw(st.booleans()) else []
    x = torch.randint(-3, 4, (*batch, 4, *[6] * rank)).float()
    if rank == 2 and draw(st.booleans()):
        layer.to(memory_format=torch.channels_last)
    return layer, x.requires_grad_()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=50)
@given(plain_layers(), st.sampled_from(WAYS[1:]))
def test_any_plain_layer_converts_exactly(case, way):
    stock, x = case
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "measure", timer(training=way))
        layer = convert(copy.deepcopy(stock), example_input=x)
    assert converted_layers(layer) == {"": (Shape.box(stock.kernel_size), True, True)}
    results = []
    for net in (layer, stock):
        output = net(x)
        results.append((output, torch.autograd.grad(output.relu_().sum(), [x, *net.parameters()])))
    assert_close(*results, atol=0, rtol=0)
    assert results[0][0].is_contiguous() == results[1][0].is_contiguous()


@pytest.mark.parametrize("inference", WAYS[:2])
@pytest.mark.parametrize("training", WAYS)
def test_timing_chooses_the_kernels_and_nothing_else(inference, training, monkeypatch):
    monkeypatch.setattr(timing, "measure", timer(inference, training))
    stock = nn.Sequential(Multiplying(3, 4, 5, padding=2), Wiping(4, 4, 5, padding=2), nn.Conv2d(4, 2, 3))
    plan = plan_conversion(stock, X)
    model = convert(copy.deepcopy(stock), example_input=X)
    assert_learn_alike(model, stock)

    modes = (inference != "torch", training != "torch")
    assert [entry.action for entry in plan] == ["convert" if any(modes) else "leave"] * 3
    assert all(entry.inference == ((2, 1) if modes[0] else (1, 2)) for entry in plan)
    assert all(entry.training == ((2, 1) if modes[1] else (1, 2)) for entry in plan)
    assert [status[1:] for status in converted_layers(model).values()] == [modes] * 3 * any(modes)
    assert passes(model).count("forward") == 3 * modes[1]
    assert passes(model).count("weight_grad") == 3 * (training == "fsconv")
    with torch.no_grad(), cpu.record_kernels() as kernels:
        model(X)
    assert len(kernels) == 3 * modes[0]
    train(to_dense(model, masked=False))
    assert model[0].weight.all()


@pytest.mark.parametrize(
    "options", [{"zeros": True}, {"zeros": True, "compact": True}, {"shapes": {"0": SHAPE}}]
)
def test_declared_holes_and_packing_do_not_depend_on_timing(options, monkeypatch):
    monkeypatch.setattr(timing, "measure", timer("torch", "torch"))
    stock = nn.Sequential(starts_with_zeros(), nn.Conv2d(4, 2, 3))
    model = convert(copy.deepcopy(stock), example_input=X, **options)
    assert_learn_alike(model, convert(stock, **options))


def test_the_timer_takes_the_least_time_of_turns(monkeypatch):
    monkeypatch.undo()
    now = [0.0]
    monkeypatch.setattr(timing, "clock", lambda: now[0])

    def taking(*seconds):
        durations = iter(seconds)
        return lambda: now.__setitem__(0, now[0] + next(durations))

    ways = {"noisy": taking(9, 2, 5, 3), "steady": taking(3, 3, 3, 3), "hopeless": taking(9, 8, 8)}
    assert timing.measure(ways, torch.device("cpu")) == {"noisy": 2, "steady": 3, "hopeless": 8}


def test_a_plain_layer_uses_our_kernels_only_where_it_was_timed(monkeypatch):
    model, _ = twins(lambda: nn.Conv2d(3, 4, 3))
    assert passes(model)
    with torch.autocast("cpu"):
        assert not passes(model)
    assert "fsconv" not in str(torch.export.export(model, (X,)).graph)
    assert converted_layers(model.double()) == {}
    monkeypatch.setattr(timing, "measure", timer("torch", "torch"))
    assert not passes(convert(model.float(), example_input=X))


@pytest.mark.parametrize("inference", WAYS[:2])
@pytest.mark.parametrize("style", [Builder, lambda: nn.Conv2d(3, 4, 3)])
def test_a_frozen_layer_follows_the_timing_of_inference(style, inference, monkeypatch):
    monkeypatch.setattr(timing, "measure", timer(inference, "fsconv" if inference == "torch" else "torch"))
    model, _ = twins(style)
    with cpu.record_kernels() as kernels:
        model.requires_grad_(False)(X)
    assert len(kernels) == (inference == "fsconv")


@pytest.mark.parametrize("amount", [0.0, 0.3])
def test_a_layer_is_timed_on_the_kernel_that_its_own_weight_gets(amount):
    layer = prune.random_unstructured(nn.Conv2d(64, 64, 3), "weight", amount)
    x = torch.randn(2, 64, 48, 48)
    with cpu.record_kernels() as kernels:
        convert(layer, example_input=x)
        layer(x)
    forward_kernels = {choice.kernel for name, choice in kernels if name == "forward"}
    assert forward_kernels == {"gemm" if amount else "winograd"}
