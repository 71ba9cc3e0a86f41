"""The depthwise kernel, forced, on each instruction set; and the layers that it is chosen for."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import LAYOUTS, Layer, assert_matches, running_on, with_gradients

import fsconv
from fsconv.backends import cpu

PASSES = ["forward", "input_grad", "weight_grad"]
DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=cpu.instruction_sets())
def instruction_set(request):
    with running_on(request.param):
        yield request.param


def depthwise_layer(shape, channels, size, layout="channels_last", batch=1):
    padding = [side // 2 for side in shape.kernel_size]
    options = {"stride": 1, "padding": padding, "dilation": 1, "groups": channels}
    return Layer(shape, batch, size, channels, channels, options, True, (layout, "contiguous", layout), 0)


def random_depthwise_layer(seed):
    """Boxes, crosses and scattered taps, often with a frame that is larger than the maps."""
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    rank = pick(1, 2, 2, 3)
    frame = rng.integers(1, (100, 18, 8)[rank - 1], rank)
    mask = rng.random(frame) < pick(0, 0.1, 0.7, 1)
    centre = [rng.integers(side) for side in frame]
    for axis in range(rank):
        mask[(*centre[:axis], slice(None), *centre[axis + 1 :])] = True
    shape = fsconv.Shape.from_mask(mask)
    if rng.random() < 0.2:
        shape = fsconv.Shape(rng.permutation(shape.offsets), shape.kernel_size)
    padding = rng.integers(0, frame + 1)
    is_transposed = rng.random() < 0.3
    least = np.maximum(1, 2 * padding - frame + 2 if is_transposed else frame - 2 * padding)
    size = least + rng.integers(0, (400, 24, 6)[rank - 1], rank)
    channels = pick(1, 3, 8, 16, 19, 33)
    options = {"stride": 1, "padding": padding.tolist(), "dilation": 1, "groups": channels}
    if is_transposed:
        options["output_padding"] = 0
    layouts = tuple(pick(*LAYOUTS, "contiguous", "channels_last") for _ in range(3))
    has_bias = pick(True, False)
    return Layer(
        shape, pick(1, 2, 3), tuple(size.tolist()), channels, channels, options, has_bias, layouts, seed
    )


def kernels_of(log):
    return {name: choice.kernel for name, choice in log}


def check_forced(layer, dtype=torch.float32):
    with cpu.force_kernel("depthwise"), cpu.record_kernels() as log:
        assert_matches(layer, layer.ours, layer.stock, dtype, "cpu")
    assert kernels_of(log) == dict.fromkeys(PASSES, "depthwise")


def test_any_depthwise_layer_of_stride_one_is_exact(instruction_set):
    @settings(max_examples=30)
    @given(st.integers(0, 2**31), st.sampled_from(DTYPES))
    def check(seed, dtype):
        check_forced(random_depthwise_layer(seed), dtype)

    check()


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(("size", "batch"), [((70, 90), 1), ((5, 6), 40), ((9000,), 1), ((18, 17, 19), 1)])
def test_maps_of_several_slabs_are_exact(instruction_set, layout, size, batch):
    mask = (np.indices((5,) * len(size)) == 2).sum(0) >= len(size) - 1
    check_forced(depthwise_layer(fsconv.Shape.from_mask(mask), 17, size, layout, batch))


def test_a_block_without_a_pool_gets_its_relu_after_the_last_sweep(instruction_set):
    layer = depthwise_layer(fsconv.shapes.cross(9), 16, (12, 20))
    x, weight, bias = layer.operands()
    with cpu.force_kernel("depthwise"), cpu.record_kernels() as log:
        out = fsconv.conv_relu_pool(x, weight, layer.shape, bias, **layer.options, pool=1)
    assert kernels_of(log) == {"forward_pool": "depthwise"}
    assert torch.equal(out, layer.stock(x, weight, bias).relu())


@pytest.mark.parametrize("poisoned", ["input", "weight", "gradient"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("shape", [fsconv.shapes.cross(7), fsconv.shapes.box((1, 21))])
def test_a_non_finite_value_reaches_only_what_its_taps_reach(instruction_set, poisoned, value, shape):
    layer = depthwise_layer(shape, 16, (9, 10))
    operands = layer.operands()
    grad = torch.ones_like(operands[0])
    tensor = {"input": operands[0], "weight": operands[1], "gradient": grad}[poisoned]
    tensor[(0, 0, len(shape) // 2 - 1) if poisoned == "weight" else (0, 3, 1, 0)] = value
    with cpu.force_kernel("depthwise"):
        got = with_gradients(layer.ours, operands, lambda out: grad)
    with running_on("reference"):
        expected = with_gradients(layer.ours, operands, lambda out: grad)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def test_long_sums_repeat_and_round_no_worse_than_twice_torchs(instruction_set):
    layer = depthwise_layer(fsconv.shapes.box(13), 4, (40, 100))
    torch.manual_seed(0)
    operands = [torch.randn_like(operand) for operand in layer.operands()]
    grad = torch.randn_like(operands[0])
    exact = with_gradients(layer.stock, [operand.double() for operand in operands], lambda out: grad.double())
    stock = with_gradients(layer.stock, operands, lambda out: grad)
    with cpu.force_kernel("depthwise"):
        ours, again = (with_gradients(layer.ours, operands, lambda out: grad) for _ in range(2))
    torch.testing.assert_close(ours, again, rtol=0, atol=0)
    for our, their, right in zip(ours, stock, exact, strict=True):
        assert (our - right).norm() <= 2 * (their - right).norm()


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("shape", [fsconv.shapes.box(7), fsconv.shapes.box(31), fsconv.shapes.cross(51)])
def test_it_is_chosen_for_large_shapes(instruction_set, layout, shape):
    layer = depthwise_layer(shape, 64, (28, 28), layout)
    with cpu.record_kernels() as log:
        with_gradients(layer.ours, layer.operands(), torch.ones_like)
    assert kernels_of(log) == dict.fromkeys(PASSES, "depthwise")
