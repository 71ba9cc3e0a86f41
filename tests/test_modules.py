import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel

import fsconv
from fsconv import Shape

CROSS = Shape.parse(".#.\n###\n.#.")
CORNERS = Shape.parse("#.#\n.#.\n#.#")
SHAPES = {
    "causal": Shape.parse("##.#.."),
    "hexagon": Shape.parse(".##\n###\n##."),
    "ring": Shape.parse("###\n#.#\n###"),
    "3D cross": Shape.parse("...\n.#.\n...\n\n.#.\n###\n.#.\n\n...\n.#.\n..."),
}
ATTRIBUTES = "in_channels out_channels kernel_size stride padding dilation groups padding_mode output_padding"


def twins(kind, shape, **options):
    name = f"{kind}{shape.ndim}d"
    ours, stock = (
        getattr(fsconv, name)(4, 6, shape, **options),
        getattr(nn, name)(4, 6, shape.kernel_size, **options),
    )
    stock.load_state_dict({"weight": shape.to_dense(ours.weight), "bias": ours.bias})
    assert {a: getattr(ours, a) for a in ATTRIBUTES.split()} == {
        a: getattr(stock, a) for a in ATTRIBUTES.split()
    }
    return ours, stock


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    "options",
    [
        {"padding": "same"},
        {"padding": "same", "dilation": 2},
        {"padding": "valid"},
        {"padding": 2, "stride": 2},
    ],
)
def test_every_padding_form_and_mode(shape, mode, options):
    ours, stock = twins("Conv", shape, padding_mode=mode, groups=2, **options)
    x = torch.randn(2, 4, *[8] * shape.ndim)
    torch.testing.assert_close(ours(x), stock(x))
    torch.testing.assert_close(ours(x[0]), stock(x[0]))


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_transposed_with_and_without_an_output_size(shape):
    ours, stock = twins("ConvTranspose", shape, stride=3, padding=1, output_padding=1, groups=2, dilation=2)
    x = torch.randn(2, 4, *[4] * shape.ndim)
    torch.testing.assert_close(ours(x), stock(x))
    size = [n + 1 for n in stock(x).shape[2:]]
    torch.testing.assert_close(ours(x, size), stock(x, size))
    with pytest.raises(ValueError, match="between"):
        ours(x, [n + 1 for n in size])


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_the_initial_weights_are_torchs_for_the_live_fan_in(name):
    torch.manual_seed(1)
    ours = getattr(fsconv, name)(4, 6, CROSS, groups=2)
    torch.manual_seed(1)
    stock = getattr(nn, name)(4, 6, (1, 5), groups=2)
    assert torch.equal(ours.weight, stock.weight.flatten(2))
    assert torch.equal(ours.bias, stock.bias)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"groups": 3}, "in_channels"),
        ({"groups": 0}, "groups"),
        ({"padding_mode": "mirror"}, "padding_mode"),
        ({"kernel_size": [(0, 0), (0, 1)]}, "fsconv.Shape"),
        ({"kernel_size": Shape([0])}, "2D shape"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        fsconv.Conv2d(4, 6, **{"kernel_size": 3} | options)


def test_meta_layers_become_real_ones():
    with torch.device("meta"):
        layer = fsconv.Conv2d(4, 6, CROSS, dtype=torch.float64)
        assert layer(torch.empty(2, 4, 8, 8, dtype=torch.float64)).shape == (2, 6, 6, 6)
    real, x = fsconv.Conv2d(4, 6, CROSS).double(), torch.randn(4, 8, 8).double()
    layer.to_empty(device="cpu").load_state_dict(real.state_dict())
    assert torch.equal(layer(x), real(x))


def test_the_memory_format_of_a_model_is_honoured():
    ours, stock = twins("Conv", CROSS)
    x = torch.randn(2, 4, 8, 8)
    for change in (
        lambda m: m.to(memory_format=torch.channels_last),
        lambda m: copy.deepcopy(m).double().float(),
        lambda m: m.to(memory_format=torch.contiguous_format),
    ):
        ours, stock = change(nn.Sequential(ours)), change(nn.Sequential(stock))
        assert ours(x).stride() == stock(x).stride()


def through_torch_save(state):
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "carry",
    [
        through_torch_save,
        lambda state: safetensors.torch.load(safetensors.torch.save(state)),
        lambda state: {key: 0.999 * value + 0.001 * value for key, value in state.items()},
    ],
)
def test_a_state_dict_loads_under_its_own_shape_only(carry):
    saved = fsconv.Conv2d(4, 6, CROSS)
    state = carry(saved.state_dict())
    same, other = fsconv.Conv2d(4, 6, CROSS), fsconv.Conv2d(4, 6, CORNERS)
    same.load_state_dict(state)
    torch.testing.assert_close(same.weight, saved.weight)
    before = other.weight.clone()
    with pytest.raises(RuntimeError, match="another shape"):
        other.load_state_dict(state, strict=False)
    assert torch.equal(other.weight, before)


def test_state_format_version_1_opens_and_a_later_one_is_named():
    layer = fsconv.Conv1d(1, 1, Shape([0, -2]), bias=False)
    layer.load_state_dict(
        {"weight": torch.tensor([[[5.0, 7.0]]]), "shape_code": torch.tensor([1, 1, 3, 2, 0, -2])}
    )
    assert layer(torch.tensor([[1.0, 10.0, 100.0]])).item() == 507
    with pytest.raises(RuntimeError, match="format version"):
        layer.load_state_dict({"weight": layer.weight, "shape_code": torch.tensor([3, 1, 3, 2, 0, -2])})


@pytest.mark.parametrize("pruned", [False, True])
def test_a_stock_checkpoint_loads_if_its_holes_are_zero_or_pruned(pruned):
    stock, ours, x = nn.Conv2d(4, 6, 3), fsconv.Conv2d(4, 6, CROSS), torch.randn(2, 4, 8, 8)
    with pytest.raises(RuntimeError, match="holes"):
        ours.load_state_dict(stock.state_dict())
    prune.custom_from_mask(stock, "weight", torch.from_numpy(CROSS.mask).expand(6, 4, 3, 3))
    if not pruned:
        prune.remove(stock, "weight")
    ours.load_state_dict(stock.state_dict())
    torch.testing.assert_close(ours(x), stock(x))


def test_copies_and_averages_keep_the_shape():
    layer, x = fsconv.Conv2d(4, 6, CROSS), torch.randn(2, 4, 8, 8)
    averaged = AveragedModel(layer, use_buffers=True)
    for _ in range(3):
        averaged.update_parameters(layer)
    for again in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), averaged.module):
        assert again.shape == CROSS
        torch.testing.assert_close(again(x), layer(x))


def test_weight_norm_applies():
    layer, x = fsconv.Conv2d(4, 6, CROSS), torch.randn(2, 4, 8, 8)
    expected = layer(x)
    torch.testing.assert_close(parametrizations.weight_norm(layer).double().float()(x), expected)


@pytest.mark.filterwarnings("error:Grad strides")
def test_two_forwards_before_one_backward_under_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    layer = fsconv.Conv2d(4, 6, CROSS).to(memory_format=torch.channels_last)
    a, b = torch.randn(2, 2, 4, 8, 8)
    (expected,) = torch.autograd.grad((layer(a) * layer(b)).sum(), layer.weight)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        spread = nn.parallel.DistributedDataParallel(layer)
        (spread(a) * spread(b)).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert torch.equal(layer.weight.grad, expected)
    assert expected.stride() == layer.weight.stride()


def test_a_forked_loader_worker_can_run_a_layer():
    layer, x = fsconv.Conv2d(32, 32, CROSS).requires_grad_(False), torch.randn(4, 32, 40, 40)
    expected = layer(x)  # starts the parent's threads
    loader = torch.utils.data.DataLoader([x], None, collate_fn=layer, num_workers=1, timeout=120)
    assert torch.equal(next(iter(loader)), expected)


def test_parameters_alone_load_only_loosely_and_never_reordered():
    saved, layer = fsconv.Conv2d(4, 6, CROSS), fsconv.Conv2d(4, 6, CROSS)
    assert layer.load_state_dict(dict(saved.named_parameters()), strict=False).missing_keys == ["shape_code"]
    assert torch.equal(layer.weight, saved.weight)
    backwards = fsconv.Conv1d(1, 1, Shape([0, -1, -2]))
    with pytest.raises(RuntimeError, match="order"):
        backwards.load_state_dict(dict(backwards.named_parameters()))


def test_functional_call_fx_and_skip_init():
    layer, x = nn.utils.skip_init(fsconv.ConvReluPool2d, 4, 6, CROSS, padding="same"), torch.randn(2, 4, 8, 8)
    layer.reset_parameters()
    assert torch.equal(torch.func.functional_call(layer, layer.state_dict(), x), layer(x))
    assert torch.equal(torch.fx.symbolic_trace(nn.Sequential(layer))(x), layer(x))


def test_moving_a_layer_does_not_run_its_parametrization():
    layer = parametrizations.spectral_norm(fsconv.Conv2d(4, 6, CROSS))
    before = copy.deepcopy(layer.state_dict())
    torch.testing.assert_close(layer.to("cpu").state_dict(), before, rtol=0, atol=0)


@settings(max_examples=60)
@given(st.integers(2, 300) | st.integers(2, 2**20 - 3), st.sampled_from([torch.bfloat16, torch.float16]))
def test_a_cast_state_dict_loads_under_its_own_shape_only(lag, dtype):
    saved, other = (fsconv.Conv1d(1, 1, Shape([0, -tap, -lag - 2])) for tap in (lag, lag + 1))
    state = {key: value.to(dtype) for key, value in saved.state_dict().items()}
    saved.load_state_dict(state)
    assert torch.equal(saved.weight, state["weight"].float())
    with pytest.raises(RuntimeError, match="another shape"):
        other.load_state_dict(state)


def test_large_numbers_of_version_1_load_unless_a_cast_has_rounded_them():
    layer = fsconv.Conv1d(1, 1, Shape([0, -1001]), bias=False)
    code = torch.tensor([1, 1, 1002, 1001, 0, -1001])
    layer.load_state_dict({"weight": torch.ones(1, 1, 2), "shape_code": code})
    assert layer.weight.eq(1).all()
    with pytest.raises(RuntimeError, match="rounded by a cast"):
        layer.load_state_dict({"weight": layer.weight, "shape_code": code.bfloat16()})


@pytest.mark.parametrize("spectral_norm", [parametrizations.spectral_norm, nn.utils.spectral_norm])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_spectral_norm_is_that_of_the_stock_layer(spectral_norm, kind, shape):
    ours, stock = (spectral_norm(layer, n_power_iterations=400) for layer in twins(kind, shape))
    x = torch.randn(2, 4, *[7] * shape.ndim)
    torch.testing.assert_close(ours(x), stock(x))


def test_state_format_version_2_is_as_documented():
    digits = [
        [1, 0, 0, 4],
        [45, 4, 0, 4],
        [44, 4, 0, 4],
        [0, 0, 0, 4],
        [20, 59, 63, 3],
    ]  # 1, 301, 300, 0, -300
    code = fsconv.Conv1d(1, 1, Shape([0, -300])).state_dict()["shape_code"]
    assert code.tolist() == [2, *(digit for number in digits for digit in number)]
