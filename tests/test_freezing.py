"""`freeze`: the weights are packed once, are never stale, and cannot be trained."""

import copy
import ctypes
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import layers, running_on
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune

import fsconv
from fsconv import torch_internals
from fsconv.backends import cpu, explain

CROSS = fsconv.shapes.cross(3)
REFUSAL = "frozen cannot be trained"


def integers(*size):
    return torch.randint(-2, 3, size).float()


def with_integers(model):
    for parameter in model.parameters():
        parameter.data = integers(*parameter.shape)
    return model


def stock(layer, x):
    weight = CROSS.to_dense(layer.weight.detach().double())
    return F.conv2d(x.double(), weight, layer.bias.detach().double(), padding=1).to(x.dtype)


@pytest.fixture
def layer():
    return fsconv.freeze(with_integers(fsconv.Conv2d(8, 8, CROSS, padding=1)))


@pytest.fixture
def x():
    return integers(2, 8, 6, 6)


@pytest.fixture
def weights_used(monkeypatch):
    """The weight of each call of the C++ kernels' forward pass."""
    used = []
    forward = cpu._C.forward
    monkeypatch.setattr(
        cpu._C, "forward", lambda *arguments: used.append(arguments[1]) or forward(*arguments)
    )
    return used


def panels(weight):
    return getattr(weight, cpu._C.CACHE_ATTRIBUTE)


class Masked(nn.Conv2d):
    def __init__(self, in_place):
        super().__init__(8, 8, 3, padding=1)
        self.in_place = in_place
        self.register_buffer("mask", torch.tensor(CROSS.mask).float())

    def forward(self, x):
        if self.in_place:
            self.weight.data *= self.mask
            return super().forward(x)
        return self._conv_forward(x, self.weight * self.mask, self.bias)


def pruned():
    layer = with_integers(nn.Conv2d(8, 8, 3, padding=1))
    return prune.custom_from_mask(layer, "weight", torch.tensor(CROSS.mask).expand(8, 8, 3, 3))


CONVERTIBLE = {
    "masks a copy": lambda: with_integers(Masked(in_place=False)),
    "masks in place": lambda: with_integers(Masked(in_place=True)),
    "pruned": pruned,
}


def test_any_layer_computes_the_same_with_every_kernel_in_turn():
    """All of them share one cache, so each has to find its own panels there."""

    @settings(max_examples=25)
    @given(layers(small=True) | layers(small=True, transposed=True), st.sampled_from(["float", "bfloat16"]))
    def check(drawn, dtype):
        x, weight, bias = drawn.operands(getattr(torch, dtype))
        kind = drawn.name.replace("conv", "Conv").replace("_transpose", "Transpose")
        module = getattr(fsconv, kind)(drawn.in_channels, drawn.out_channels, drawn.shape, **drawn.options)
        module.weight = nn.Parameter(weight)
        module.bias = None if bias is None else nn.Parameter(bias)
        fsconv.freeze(module)
        expected = drawn.stock(*drawn.operands(torch.float64)).to(x.dtype)
        for kernel in cpu.KERNELS:
            for instruction_set in cpu.instruction_sets()[:2] * 2:
                with running_on(instruction_set), cpu.force_kernel(kernel), torch.no_grad():
                    assert torch.equal(module(x), expected)

    check()


def test_a_network_of_fused_blocks_computes_the_same():
    net = fsconv.models.gene_net([5, 9, 9], size=640, norm=True)
    frozen = fsconv.freeze(copy.deepcopy(net))
    assert not any(module.training for module in frozen.modules())
    for batch in (1, 8, 1):
        x = torch.randn(batch, 4, 640)
        torch.testing.assert_close(frozen(x), net.eval()(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_weight_is_packed_once_and_not_read_again(layer, x, weights_used, monkeypatch, mode, autocast):
    monkeypatch.setattr(cpu, "same_bytes", lambda *_: pytest.fail("the weight was read"))
    with mode(), torch.autocast("cpu", enabled=autocast), cpu.force_kernel("gemm"):
        layer(x), layer(x)
    first, second = weights_used
    assert panels(first) is panels(second) and len(panels(first)) == 1


CHANGES = {
    "load_state_dict": lambda layer: layer.load_state_dict(with_integers(copy.deepcopy(layer)).state_dict()),
    "assign": lambda layer: layer.load_state_dict(
        with_integers(copy.deepcopy(layer)).state_dict(), assign=True
    ),
    "in place": lambda layer: layer.weight.detach().add_(1),
    "through data": lambda layer: layer.weight.data[3, 2, 1].add_(1),
    "through the state_dict": lambda layer: layer.state_dict()["weight"].neg_(),
    "through numpy": lambda layer: layer.weight.detach().numpy().fill(1),
    "new data": lambda layer: setattr(layer.weight, "data", integers(8, 8, 5)),
    "transposed data": lambda layer: setattr(layer.weight, "data", layer.weight.data.transpose(0, 1)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(integers(8, 8, 5))),
    "bias": lambda layer: layer.bias.data.add_(1),
    "shared memory": lambda layer: layer.share_memory().weight.data.add_(1),
    "by way of float64": lambda layer: layer.double().weight.data.add_(1).sum() + layer.float().bias,
    "foreach": lambda layer: torch._foreach_add_([layer.weight.data], 1),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_of_the_weight_shows_in_the_next_call(layer, x, change):
    for _ in range(2):
        before = layer(x)
        change(layer)
        assert torch.equal(layer(x), stock(layer, x))
        with_integers(layer)
        assert not torch.equal(layer(x), before)


@pytest.mark.parametrize("view", [torch.Tensor.numpy, torch.from_dlpack])
def test_an_array_that_is_kept_can_change_the_weight(layer, x, view):
    layer.requires_grad_(False)(x)
    array = view(layer.weight)
    for _ in range(3):
        assert torch.equal(layer(x), stock(layer, x))
        array += 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_that_is_under_way_during_a_call_shows_once_it_ends(x, mode):
    """Another thread's `load_state_dict` takes the address, writes, and then raises the version."""
    with mode():
        layer = fsconv.freeze(with_integers(fsconv.Conv2d(8, 8, CROSS, padding=1)))
        address = layer.weight.data_ptr()
        layer(x)
        ctypes.memset(address, 0, layer.weight.nbytes)
        if not layer.weight.is_inference():
            torch.autograd.graph.increment_version(layer.weight)
        assert torch.equal(layer(x), stock(layer, x))


def test_a_write_just_after_the_weight_was_read_shows_in_the_next_call(layer, x, monkeypatch):
    keep_packed = cpu.keep_packed

    def write_meanwhile(values):
        layer.weight.data.add_(1)
        return keep_packed(values)

    with monkeypatch.context() as patch:
        patch.setattr(cpu, "keep_packed", write_meanwhile)
        layer(x)
    assert torch.equal(layer(x), stock(layer, x))


def test_the_storage_of_an_unfrozen_weight_can_be_freed_and_filled_again(layer, x):
    expected = layer(x)
    values = layer.weight.detach().clone()
    storage = fsconv.unfreeze(layer).weight.untyped_storage()
    storage.resize_(0)
    storage.resize_(values.nbytes)
    layer.weight.data.copy_(values)
    assert torch.equal(layer(x), expected)


def test_layers_that_share_a_weight_both_see_it_change(layer, x):
    other = copy.deepcopy(layer)
    other.weight = layer.weight
    for _ in range(3):
        assert torch.equal(layer(x), other(x)) and torch.equal(other(x), stock(layer, x))
        layer.weight.data += 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_it_follows_to_another_dtype(layer, x, dtype):
    layer(x)
    assert torch.equal(layer.to(dtype)(x.to(dtype)), stock(layer, x.to(dtype)))


def test_a_computed_weight_is_packed_once_and_follows_its_parameters(x, weights_used):
    layer = fsconv.freeze(parametrizations.weight_norm(fsconv.Conv2d(8, 8, CROSS, padding=1)))
    with torch.no_grad():
        layer(x), layer(x)
        layer.parametrizations.weight.original0.data *= 2
        torch.testing.assert_close(layer(x), stock(layer, x))
    assert weights_used[0] is weights_used[1] is not weights_used[2]


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded])
def test_a_copy_is_frozen_and_has_its_own_weights(layer, x, clone):
    size = len(pickle.dumps(layer))
    before = layer(x)
    assert len(pickle.dumps(layer)) == pytest.approx(size, abs=64)
    twin = clone(layer)
    assert torch.equal(twin(x), before)
    twin.weight.data += 1
    assert torch.equal(twin(x), stock(twin, x)) and torch.equal(layer(x), before)
    with pytest.raises(RuntimeError, match=REFUSAL):
        twin(x).sum().backward()


def test_its_state_dict_loads_into_an_ordinary_layer(layer, x):
    ordinary = fsconv.Conv2d(8, 8, CROSS, padding=1)
    expected = layer(x)
    ordinary.load_state_dict(layer.state_dict())
    assert torch.equal(ordinary(x), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_training_is_an_error_until_it_is_unfrozen(layer, x, dtype):
    layer, x = layer.to(dtype), x.to(dtype)
    with pytest.raises(RuntimeError, match=REFUSAL):
        layer(x).sum().backward()
    with pytest.raises(RuntimeError, match=REFUSAL):
        layer.train()(x)
    assert layer.weight.grad is None
    fsconv.unfreeze(layer)(x).sum().backward()
    assert layer.weight.grad.any()


def test_the_input_and_the_rest_of_a_model_have_gradients(layer, x):
    with torch.inference_mode():
        layer(x)
    x.requires_grad_()
    assert torch.equal(*(torch.autograd.grad(out.sum(), x)[0] for out in (layer(x), stock(layer, x))))

    model = nn.Sequential(nn.Conv2d(8, 8, 1), layer.requires_grad_(False)).train()
    model(x).sum().backward()
    assert model[0].weight.grad.any()


@pytest.mark.parametrize("make", CONVERTIBLE.values(), ids=CONVERTIBLE)
def test_a_converted_layer_packs_once_and_follows_its_weight(make, x, weights_used):
    original = make()
    converted = make()
    converted.load_state_dict(original.state_dict())
    fsconv.freeze(fsconv.convert(converted))
    weights_used.clear()
    with torch.no_grad():
        for _ in range(2):
            assert torch.equal(converted(x), original(x)) and torch.equal(converted(x), original(x))
            for model in converted, original:
                max(model.parameters(), key=torch.numel).data += 1
    first, second, third, fourth = weights_used
    assert first is second is not third is fourth and len(panels(first)) <= 1
    with pytest.raises(RuntimeError, match=REFUSAL):
        converted(x).sum().backward()
    assert torch.equal(saved_and_loaded(converted)(x), original(x))


def test_a_converted_layer_follows_its_mask(x):
    layer = fsconv.freeze(fsconv.convert(with_integers(Masked(in_place=False))))
    for cell in (0, 0), (0, 2), (2, 0), (2, 2):
        layer(x)
        layer.mask.data[cell] = 1
        assert torch.equal(layer(x), F.conv2d(x, layer.weight * layer.mask, layer.bias, padding=1))


def test_a_compact_layer_follows_its_mask_between_channels(x):
    stock_layer = with_integers(nn.Conv2d(8, 8, 3, padding=1))
    mask = torch.tensor(CROSS.mask) * (torch.rand(8, 8, 3, 3) < 0.7)
    model = nn.Sequential(prune.custom_from_mask(stock_layer, "weight", mask))
    (layer,) = fsconv.freeze(fsconv.convert(model, compact=True))
    for _ in range(2):
        dense = layer.shape.to_dense(layer.weight * layer.mask)
        assert torch.equal(layer(x), F.conv2d(x, dense, layer.bias, padding=1))
        layer.mask.data[:4] = 0


RECORDERS = {
    "compile": lambda layer, x: torch.compile(layer, backend="aot_eager", fullgraph=True),
    "export": lambda layer, x: torch.export.export(layer, (x,)).module(),
    "fx": lambda layer, x: torch.fx.symbolic_trace(layer),
    "make_fx": lambda layer, x: make_fx(layer)(x),
}


@pytest.mark.parametrize("record", RECORDERS.values(), ids=RECORDERS)
def test_a_recorded_graph_reads_the_weight_itself(layer, x, record):
    with torch.no_grad():
        layer(x)
        graph = record(layer, x)
        for _ in range(2):
            assert torch.equal(graph(x), stock(layer, x))
            layer.weight += 1


def test_threads_can_share_it_from_the_first_call(layer):
    inputs = [integers(1, 8, 3 + size % 5, 6) for size in range(40)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(layer, inputs))
    assert all(torch.equal(out, stock(layer, x)) for x, out in zip(inputs, outputs, strict=True))


def test_on_an_untested_torch_it_runs_unpacked(layer, x, monkeypatch, weights_used):
    monkeypatch.setattr(torch_internals, "TESTED", False)
    with torch.no_grad():
        assert torch.equal(layer(x), stock(layer, x))
    assert not hasattr(weights_used[0], cpu._C.CACHE_ATTRIBUTE)


def test_explain_shows_the_forward_pass(layer, x):
    assert [row.name for row in explain(layer, x).passes] == ["forward"]


def test_it_takes_only_modules():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        fsconv.freeze({})
