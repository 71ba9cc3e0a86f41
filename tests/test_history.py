"""A repeated call skips the checks, and nothing that differs from a checked call passes for a repeat."""

import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import fsconv
from fsconv import backends, functional, torch_internals
from fsconv.backends import cpu

SHAPE = fsconv.shapes.cross(3)
pytestmark = pytest.mark.skipif(not torch_internals.TESTED, reason="every call goes through the dispatcher")


def stock_block(x, dense, bias, **options):
    return F.max_pool2d(F.conv2d(x, dense, bias, **options).relu(), 2)


@pytest.fixture(
    params=[
        (fsconv.conv2d, F.conv2d),
        (fsconv.conv_transpose2d, F.conv_transpose2d),
        (fsconv.conv_relu_pool, stock_block),
    ],
    ids=["conv", "transposed", "fused"],
)
def pair(request):
    """Our function, which has seen `operands()` with and without gradients, and its stock twin."""
    function, stock_function = request.param

    def ours(x, weight, bias, **options):
        return function(x, weight, SHAPE, bias, **options)

    def stock(x, weight, bias, **options):
        return stock_function(x, SHAPE.to_dense(weight), bias, **options)

    ours(*operands())
    ours(*operands(requires_grad=True))
    return ours, stock


def operands(requires_grad=False):
    sizes = ((2, 4, 8, 8), (4, 4, len(SHAPE)), (4,))
    return [torch.randint(-2, 3, size, dtype=torch.float32, requires_grad=requires_grad) for size in sizes]


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_stride=True)


def test_a_repeat_resolves_nothing_and_has_the_right_gradients(pair, monkeypatch):
    ours, stock = pair
    monkeypatch.setattr(functional, "conv_params", None)
    leaves = operands(requires_grad=True)
    got, expected = ours(*leaves), stock(*leaves)
    assert_same(got, expected)
    assert_same(torch.autograd.grad(got.sum(), leaves), torch.autograd.grad(expected.sum(), leaves))
    with torch.no_grad():
        assert not ours(*leaves).requires_grad


CHANGES = {
    "layout": lambda x, weight, bias: (x.contiguous(memory_format=torch.channels_last), weight, bias),
    "dtype": lambda *tensors: [tensor.double() for tensor in tensors],
    "no bias": lambda x, weight, bias: (x, weight, None),
    "lazy negation": lambda x, weight, bias: (x, torch._neg_view(weight), bias),
    "unbatched": lambda x, weight, bias: (x[0], weight, bias),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_tensors_are_no_repeat(pair, change):
    ours, stock = pair
    for _ in range(2):
        tensors = CHANGES[change](*operands())
        assert_same(ours(*tensors), stock(*tensors))


@pytest.mark.parametrize("options", [{"stride": 2}, {"padding": 1}, {"dilation": 2}, {"padding": [2, 1]}])
def test_other_settings_are_no_repeat(pair, options):
    ours, stock = pair
    tensors = operands()
    assert_same(ours(*tensors, **options), stock(*tensors, **options))


@pytest.mark.parametrize(
    "as_setting", [lambda step: step, lambda step: (step, step)], ids=["alone", "in a tuple"]
)
def test_a_setting_that_is_a_tensor_may_change_in_place(pair, as_setting):
    ours, stock = pair
    tensors = operands()
    dilation = torch.tensor(1)
    for _ in range(2):
        assert_same(ours(*tensors, dilation=as_setting(dilation)), stock(*tensors, dilation=int(dilation)))
        dilation *= 2


def test_bad_arguments_are_still_refused(pair):
    ours, _ = pair
    x, weight, bias = operands()
    with pytest.raises(ValueError, match="expected a bias for 4 channels"):
        ours(x, weight, bias[:3])
    with pytest.raises(TypeError, match="dtype"):
        ours(x, weight.double(), bias)
    with pytest.raises(TypeError, match="must be tensors"):
        ours(x.numpy(), weight, bias)
    with pytest.raises(TypeError):
        ours(x, weight, bias, groups=1.0)


def test_autocast_modes_and_back_ends_still_apply(pair):
    ours, _ = pair
    with torch.autocast("cpu", torch.bfloat16):
        assert ours(*operands()).dtype == torch.bfloat16
    with FlopCounterMode(display=False) as counter:
        ours(*operands())
    assert counter.get_total_flops() > 0
    with backends.use("reference"), cpu.record_kernels() as log:
        ours(*operands())
    assert log == []


def test_forward_mode_and_vmap_still_apply(pair):
    x, weight, bias = operands()
    tangent = operands()[0]
    with forward_ad.dual_level():
        got, expected = (
            forward_ad.unpack_dual(f(forward_ad.make_dual(x, tangent), weight, bias)) for f in pair
        )
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    got, expected = (
        torch.vmap(partial(f, weight=weight, bias=bias))(torch.stack([x, tangent])) for f in pair
    )
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_a_history_keeps_no_tensor_alive(pair):
    ours, _ = pair
    tensors = operands()
    references = [weakref.ref(tensor) for tensor in tensors]
    ours(*tensors, padding=3)
    del tensors
    assert [reference() for reference in references] == [None] * 3
