"""The Winograd kernel: it is exact on small integers, and keeps the promises of a direct sum."""

import math
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import Layer, layers, running_on, with_gradients
from test_cpu_kernels import DTYPES, PASSES, check_forced, check_forced_block, kernels_of, pool_for

import fsconv
from fsconv.backends import cpu, explain

BOX = fsconv.Shape.box((3, 3))
CAUSAL = fsconv.Shape.parse("#######\n#######\n#######\n###....\n.......\n.......\n.......")
CROSS = fsconv.shapes.cross(5)
RUN = fsconv.Shape.box((13,))


@pytest.fixture(params=cpu.instruction_sets())
def instruction_set(request):
    with running_on(request.param):
        yield request.param


@st.composite
def coverable_layers(draw, **options):
    """Random layers with at most four phases, in which some taps have a neighbour."""
    layer = draw(layers(**options).filter(is_coverable))
    old_groups = layer.options["groups"]
    groups = min(old_groups, 3)
    return replace(
        layer,
        in_channels=layer.in_channels // old_groups * groups,
        out_channels=layer.out_channels // old_groups * groups,
        options=layer.options | {"groups": groups},
    )


def is_coverable(layer):
    stride = layer.options["stride"]
    mask = torch.tensor(layer.shape.mask)
    neighbours = mask[..., stride[-1] :] & mask[..., : -stride[-1]]
    return math.prod(stride) <= 4 and neighbours.sum() >= len(layer.shape) / 4


def padded_layer(shape, batch, size, in_channels, out_channels, dilation=1, stride=1):
    padding = [side // 2 * dilation for side in shape.kernel_size]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": 1}
    return Layer(shape, batch, size, in_channels, out_channels, options, True, ("channels_last",) * 3, 0)


def random_operands(layer):
    return [None if tensor is None else torch.randn_like(tensor.contiguous()) for tensor in layer.operands()]


@contextmanager
def winograd_running(*passes):
    with cpu.force_kernel("winograd"), cpu.record_kernels() as log:
        yield
    assert {name for name, choice in log if choice.kernel == "winograd"} >= set(passes), log


def test_small_integers_stay_exact(instruction_set):
    @settings(max_examples=40)
    @given(coverable_layers() | coverable_layers(transposed=True), st.sampled_from(DTYPES))
    def check(layer, dtype):
        assert check_forced("winograd", layer, dtype) == dict.fromkeys(PASSES, "winograd")

    check()


def test_it_pools_exactly(instruction_set):
    @settings(max_examples=25)
    @given(coverable_layers(), st.sampled_from(DTYPES))
    def check(layer, dtype):
        ran = check_forced_block("winograd", layer, dtype, pool_for(layer))
        assert ran == dict.fromkeys(["forward_pool", "input_grad", "weight_grad"], "winograd")

    check()


@pytest.mark.parametrize(
    "layer",
    [
        padded_layer(BOX, 1, (9, 7), 530, 70),
        padded_layer(CAUSAL, 2, (47, 45), 17, 20),
        padded_layer(RUN, 2, (2100,), 20, 17, dilation=3),
        replace(padded_layer(BOX, 1, (400, 350), 3, 2), layouts=("contiguous",) * 3),
        padded_layer(fsconv.Shape.box((5, 5)), 2, (71, 66), 20, 17, stride=2),
    ],
    ids=["K blocks", "three levels", "dilated slabs", "chunks", "four phases"],
)
def test_large_layers_are_exact(instruction_set, layer):
    assert check_forced("winograd", layer, torch.float32) == dict.fromkeys(PASSES, "winograd")


@pytest.mark.parametrize("intruder", [7.0, 3e38, math.inf, math.nan])
def test_each_output_reads_only_its_own_taps(instruction_set, intruder):
    """The others keep their bits. Those that read the pixel are NaN or infinite where the direct sum is."""
    reached = Counter()

    @settings(max_examples=20)
    @given(coverable_layers(small=True) | coverable_layers(small=True, transposed=True))
    def check(layer):
        x, weight, bias = random_operands(layer)
        weight = weight.clamp(-0.5, 0.5)  # so that two large products have a finite sum
        changed = x.clone()
        changed[0, 0].view(-1)[layer.seed % math.prod(layer.size) :][:2] = intruder
        before, after = layer.ours(x, weight, bias), layer.ours(changed, weight, bias)
        with fsconv.backends.use("reference"):
            direct = layer.ours(changed.double(), weight.double(), None if bias is None else bias.double())

        is_reached = layer.stock((changed != x).double(), torch.ones_like(weight).double(), None) > 0
        assert torch.equal(after[~is_reached], before[~is_reached])
        scale = intruder if math.isfinite(intruder) else 1
        torch.testing.assert_close(after.double(), direct, rtol=0, atol=1e-4 * scale, equal_nan=True)
        reached.update(is_reached.unique().tolist())

    with winograd_running("forward", "input_grad"):
        check()
    assert min(reached[True], reached[False]) >= 10


def test_a_causal_layer_is_causal_bit_for_bit(instruction_set):
    layer = padded_layer(CAUSAL, 1, (9, 9), 16, 16)
    x, weight, bias = random_operands(layer)
    with winograd_running("forward", "input_grad"):
        whole = layer.ours(x.requires_grad_(), weight, bias).flatten(2)
        for pixel in range(81):
            unknown_future = x.detach().clone()
            unknown_future.flatten(2)[..., pixel:] = math.nan
            known = layer.ours(unknown_future, weight, bias).flatten(2)[..., : pixel + 1]
            assert torch.equal(known, whole[..., : pixel + 1])
            (influence,) = torch.autograd.grad(whole[..., pixel].sum(), x, retain_graph=True)
            assert not influence.flatten(2)[..., pixel:].any()


def test_an_infinite_weight_keeps_out_of_the_padding(instruction_set):
    layer = padded_layer(BOX, 1, (6, 6), 2, 2)
    x, weight, bias = random_operands(layer)
    weight[0, 0, 0] = math.inf
    with winograd_running("forward"):
        out = layer.ours(x, weight, bias)
    with fsconv.backends.use("reference"):
        torch.testing.assert_close(out, layer.ours(x, weight, bias))
    assert out[0, 0, 0].isfinite().all() and out[0, 0, 1:, 1:].isinf().all()


def test_relu_turns_minus_infinity_into_zero(instruction_set):
    x = torch.randn(1, 4, 8, 8)
    x[0, 0, 3, 3] = -math.inf
    weight = torch.rand(4, 4, 9) + 0.1
    with winograd_running("forward_pool"):
        out = fsconv.conv_relu_pool(x, weight, BOX, pool=2)
    torch.testing.assert_close(out, torch.max_pool2d(torch.conv2d(x, BOX.to_dense(weight)).relu(), 2))


@pytest.mark.parametrize("intruder", [3e38, math.inf, math.nan])
def test_the_weight_gradient_hands_what_is_not_finite_to_a_gemm(instruction_set, intruder):
    layer = padded_layer(BOX, 1, (6, 6), 16, 16)
    x, weight, bias = random_operands(layer)
    x[0, 0, 0, 1:3] = intruder
    grad = torch.rand(1, 16, 6, 6) / 2
    with cpu.force_kernel("winograd"), cpu.record_kernels() as log:
        got = with_gradients(layer.ours, (x, weight, bias), lambda _: grad)[2]
    with cpu.force_kernel("gemm"):
        expected = with_gradients(layer.ours, (x, weight, bias), lambda _: grad)[2]
    assert kernels_of(log)["weight_grad"] == "gemm"
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "layer",
    [
        padded_layer(BOX, 2, (12, 12), 16, 16),
        padded_layer(BOX, 1, (8, 8), 256, 64),
        padded_layer(CROSS, 4, (32, 32), 32, 32),
        padded_layer(CAUSAL, 1, (16, 16), 48, 48),
        padded_layer(RUN, 1, (125,), 128, 64),
        padded_layer(RUN, 8, (520,), 32, 32),
        padded_layer(fsconv.Shape.box((3, 3, 3)), 1, (8, 8, 8), 32, 32),
        padded_layer(fsconv.Shape.box((5, 5)), 2, (32, 32), 32, 64, stride=2),
        padded_layer(RUN, 2, (400,), 64, 32, stride=2),
    ],
)
def test_error_is_at_most_twice_torchs_and_bits_repeat(instruction_set, layer):
    x, weight, bias = random_operands(layer)
    operands = x.relu(), weight, bias  # a mean that is not zero makes the transforms' sums larger
    grad = torch.randn_like(layer.stock(*operands))
    with winograd_running(*PASSES):
        got, again = (with_gradients(layer.ours, operands, lambda _: grad) for _ in range(2))
    peer = with_gradients(layer.stock, operands, lambda _: grad)
    exact = with_gradients(layer.stock, [tensor.double() for tensor in operands], lambda _: grad.double())
    torch.testing.assert_close(got, again, rtol=0, atol=0)
    for ours, torchs, truth in zip(got, peer, exact, strict=True):
        assert (ours - truth).norm() <= 2 * (torchs - truth).norm()


@pytest.mark.parametrize(
    ("shape", "products", "pixels"), [(BOX, 16, 4), (RUN, 44, 8), (CAUSAL, 80, 8), (CROSS, 50, 8)]
)
def test_explain_gives_the_multiplications_of_the_cover(shape, products, pixels):
    layer = getattr(fsconv, f"Conv{shape.ndim}d")(2, 2, shape)
    with cpu.force_kernel("winograd"):
        forward = explain(layer, torch.randn(1, 2, *[16] * shape.ndim)).passes[0]
    assert forward.kernel == "winograd" and forward.tile.endswith(f"{products} products for {pixels} pixels")


@pytest.mark.parametrize(
    ("shape", "channels", "size", "stride", "kernel"),
    [
        (BOX, 64, 48, 1, "winograd"),
        (CAUSAL, 64, 32, 1, "winograd"),
        (fsconv.Shape.box((5, 5)), 64, 96, 2, "winograd"),
        (BOX, 64, 48, 3, "gemm"),
        (BOX, 256, 4, 1, "gemm"),
        (fsconv.Shape([(-1, -1), (0, 0), (1, 1)]), 64, 48, 1, "gemm"),
    ],
)
def test_it_is_chosen_where_it_saves_work(instruction_set, shape, channels, size, stride, kernel):
    layer = fsconv.Conv2d(channels, channels, shape, stride, padding=1)
    explanation = explain(layer, torch.randn(2, channels, size, size))
    assert [row.kernel for row in explanation.passes] == [kernel] * 3


@pytest.mark.parametrize("layout", ["contiguous", "permuted"])
def test_a_weight_that_a_mask_has_zeroed_reads_nothing(instruction_set, layout):
    """As between the colours of one pixel in PixelCNN."""
    x = torch.randn(2, 64, 48, 48, requires_grad=True)
    weight = torch.randn(64, 64, 9) if layout == "contiguous" else torch.randn(9, 64, 64).permute(2, 1, 0)
    weight[40:, 20:, 4] = 0
    changed = x.detach().clone()
    changed[:, 20:, 8, 8] += 1

    with cpu.record_kernels() as log:
        out = fsconv.conv2d(x, weight.requires_grad_(), BOX, padding=1)[:, 40:, 8, 8]
        out.sum().backward()
    assert kernels_of(log) == {"forward": "gemm", "input_grad": "gemm", "weight_grad": "winograd"}
    assert torch.equal(fsconv.conv2d(changed, weight, BOX, padding=1)[:, 40:, 8, 8], out)
    assert not x.grad[:, 20:, 8, 8].any()


@pytest.mark.parametrize(("pool", "backward"), [(1, "winograd"), (2, "sparse")])
def test_it_takes_a_fused_blocks_backward_pass_unless_few_values_pass(instruction_set, pool, backward):
    block = fsconv.ConvReluPool2d(128, 128, BOX, padding=1, pool=pool)
    assert explain(block, torch.randn(2, 128, 32, 32)).passes[-1].kernel == backward
