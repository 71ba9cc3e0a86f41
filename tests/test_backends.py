"""The same cases on every back end and instruction set."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import BACKENDS, assert_matches, laid_out, layers, needs_halo, running_on, with_gradients

import fsconv
from fsconv.functional import STOCK_POOL

DTYPES = st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16])
CROSS = fsconv.Shape.parse("..#..\n..#..\n#####\n..#..\n..#..")

pytestmark = pytest.mark.parametrize("backend", [*BACKENDS, pytest.param("halo", marks=needs_halo)])


@pytest.fixture(autouse=True)
def without_tf32():
    """On a GPU, cuDNN is free to ignore TF32, so only full precision compares like with like."""
    conv = torch.backends.cudnn.conv
    before, conv.fp32_precision = conv.fp32_precision, "ieee"
    yield
    conv.fp32_precision = before


def dtype_for(backend, dtype=torch.float32):
    """The halo kernels leave strict float32 to the Triton kernels."""
    return torch.float16 if backend == "halo" and dtype == torch.float32 else dtype


def check_layers(backend, check, **kinds):
    slow = backend in ("triton", "halo")  # to compile, or to interpret

    @settings(max_examples=8 if slow else 30 if backend == "reference" else 120)
    @given(layers(small=slow, halo=backend == "halo", **kinds), DTYPES)
    def run(layer, dtype):
        with running_on(backend) as device:
            check(layer, dtype_for(backend, dtype), device)

    run()


@pytest.mark.parametrize("transposed", [False, True])
def test_small_integers_are_exact(backend, transposed):
    def check(layer, dtype, device):
        assert_matches(layer, layer.ours, layer.stock, dtype, device)

    check_layers(backend, check, transposed=transposed)


def test_fused_block_equals_the_separate_layers_ties_included(backend):
    def check(layer, dtype, device):
        rank = layer.shape.ndim
        if layer.seed % 2:  # what the sparse backward pass takes
            layer.options.update(stride=1, groups=1)
        size = layer.stock(*(t if t is None else t.to("meta") for t in layer.operands())).shape[2:]
        pool = [min(n, 1 + layer.seed // 3**i % 3) for i, n in enumerate(size, 1)]

        def fused(x, weight, bias):
            return fsconv.conv_relu_pool(x, weight, layer.shape, bias, **layer.options, pool=pool)

        def separate(*operands):
            maps = layer.stock(*operands)
            maps = maps + (maps.to(dtype).double() - maps).detach()  # halves are rounded before pooling
            return STOCK_POOL[rank](maps.relu(), pool)

        assert_matches(layer, fused, separate, dtype, device)

    check_layers(backend, check)


@pytest.mark.parametrize("poisoned", ["input", "weight", "bias", "grad"])
@pytest.mark.parametrize("pool", [1, 2])
def test_fused_block_spreads_nan_as_the_separate_layers_do(backend, pool, poisoned):
    sizes = {
        "input": (2, 32, 8, 6),
        "weight": (32, 32, 9),
        "bias": (32,),
        "grad": (2, 32, 8 // pool, 6 // pool),
    }
    with running_on(backend) as device:
        tensors = {
            name: torch.randint(-2, 3, size).to(device, dtype_for(backend)) for name, size in sizes.items()
        }
        tensors[poisoned].view(-1)[[7, 8, 20]] = math.nan
        *operands, grad = tensors.values()

        def fused(x, weight, bias):
            return fsconv.conv_relu_pool(x, weight, CROSS, bias, padding=2, pool=pool)

        def separate(x, weight, bias):
            return F.max_pool2d(fsconv.conv2d(x, weight, CROSS, bias, padding=2).relu(), pool)

        got, expected = (with_gradients(f, operands, lambda _: grad) for f in (fused, separate))
    assert any(t.isnan().any() for t in expected)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (16, 1), (16, 16), (12, 3)])
def test_a_value_reaches_only_the_live_taps_footprint(backend, poison, channels, groups):
    with running_on(backend) as device:
        x = torch.randn(2, channels, 9, 9, device=device, dtype=dtype_for(backend))
        weight = torch.rand(channels, channels // groups, 9).to(x) + 1
        clean = fsconv.conv2d(x, weight, CROSS, padding=2, groups=groups)
        x[0, 0, 4, 4] = poison
        dirty = fsconv.conv2d(x, weight, CROSS, padding=2, groups=groups)
    reached = torch.zeros_like(clean, dtype=torch.bool)
    reached[0, : channels // groups, 2:7, 2:7] = torch.from_numpy(CROSS.mask)
    assert torch.equal(~dirty.isfinite(), reached)
    assert torch.equal(dirty[~reached], clean[~reached])


@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (16, 1), (16, 16)])
def test_cells_that_no_tap_reads_stay_out_of_the_gradients(backend, channels, groups):
    with running_on(backend) as device:
        x = torch.randint(-2, 3, (1, channels, 12, 30), device=device).to(dtype_for(backend))
        weight = x.new_ones(channels, channels // groups, 9)

        def gradients():
            layer = partial(fsconv.conv2d, shape=CROSS, groups=groups)
            return with_gradients(layer, (x, weight), torch.ones_like)

        clean = gradients()
        x[..., :2, :2] = x[..., :2, -2:] = x[..., -2:, :2] = x[..., -2:, -2:] = math.nan
        torch.testing.assert_close(gradients(), clean, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    ("batch", "channels", "outputs", "size", "groups"),
    [
        (1, 4, 8, 10, 1),
        (1, 320, 24, 6, 1),
        (6, 1, 32, 40, 1),
        (6, 32, 64, 40, 1),
        (4, 32, 32, 30, 32),
        (6, 2, 3, 90, 1),
    ],
)
def test_error_is_at_most_twice_torchs_and_bits_repeat(
    backend, layout, batch, channels, outputs, size, groups
):
    if backend in ("triton", "halo") and not torch.cuda.is_available():
        batch, size = min(batch, 2), min(size, 10)

    def ours(x, weight, bias):
        return fsconv.conv2d(x, weight, CROSS, bias, padding=2, groups=groups)

    def stock(x, weight, bias):
        return F.conv2d(x, CROSS.to_dense(weight), bias, padding=2, groups=groups)

    with running_on(backend) as device:
        sizes = (batch, channels, size, size), (outputs, channels // groups, 9), (outputs,)
        operands = [torch.randn(size, device=device, dtype=dtype_for(backend)) for size in sizes]
        operands[0] = laid_out(operands[0], layout)
        grad = torch.randn(batch, outputs, size, size, device=device, dtype=dtype_for(backend))
        got, again, peer = (with_gradients(f, operands, lambda _: grad) for f in (ours, ours, stock))
    exact = with_gradients(stock, [t.double() for t in operands], lambda _: grad.double())
    torch.testing.assert_close(got, again, rtol=0, atol=0)
    for a, b, truth in zip(got, peer, exact, strict=True):
        assert (a - truth).norm() <= 2 * (b - truth).norm()
