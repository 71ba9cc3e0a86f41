from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from fsconv.models.wide import fft, fft_conv_relu_pool


def direct(input, weight, bias, pool):
    return F.max_pool2d(F.relu(F.conv2d(input, weight) + bias), pool)


def problem(images, channels, kernels, frame, response, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    size = [a + b - 1 for a, b in zip(frame, response, strict=True)]
    shapes = (images, channels, *size), (kernels, channels, *frame), (kernels, *response)
    return [torch.randn(shape, dtype=dtype, generator=generator).requires_grad_() for shape in shapes]


def with_gradients(layer, tensors, pool):
    output = layer(*tensors, pool)
    weights = torch.linspace(-1, 2, output.numel(), dtype=output.dtype).view_as(output)
    return output, *torch.autograd.grad(output, tensors, weights)


sides = st.tuples(st.integers(1, 9), st.integers(1, 9))


@settings(max_examples=60, deadline=None)
@given(
    st.integers(1, 5),
    st.integers(1, 4),
    st.integers(1, 7),
    sides,
    sides,
    st.integers(1, 4),
    st.integers(1, 3000),
)
def test_matches_the_direct_layer_for_any_tiling(images, channels, kernels, frame, spare, pool, tile):
    tensors = problem(images, channels, kernels, frame, [pool + side - 1 for side in spare])
    expected = with_gradients(direct, tensors, pool)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fft, "_CPU_TILE", tile)
        torch.testing.assert_close(with_gradients(fft_conv_relu_pool, tensors, pool), expected)
        with torch.no_grad():
            torch.testing.assert_close(fft_conv_relu_pool(*tensors, pool), expected[0])


def test_float32_at_the_papers_image_and_kernel_size():
    tensors = problem(1, 3, 2, (32, 32), (161, 161), torch.float32)
    results = with_gradients(fft_conv_relu_pool, tensors, 8)
    for result, exact in zip(results, with_gradients(direct, [t.double() for t in tensors], 8), strict=True):
        assert (result - exact).abs().max() < 2e-6 * exact.abs().max()


def test_saves_nothing_as_large_as_the_response():
    tensors = problem(4, 1, 16, (5, 5), (32, 32))
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        fft_conv_relu_pool(*tensors, 8)
    assert sum(sizes) < 4 * 16 * 32 * 32 / 4


def test_frozen_kernels_still_give_the_bias_its_gradient():
    input, weight, bias = problem(3, 2, 4, (3, 4), (7, 6))
    results = [
        torch.autograd.grad(layer(input.detach(), weight.detach(), bias, 2).square().sum(), bias)
        for layer in (fft_conv_relu_pool, direct)
    ]
    torch.testing.assert_close(*results)


def test_empty_batch():
    output, *gradients = with_gradients(fft_conv_relu_pool, problem(0, 3, 2, (3, 3), (4, 4)), 2)
    assert output.shape == (0, 2, 2, 2)
    assert not any(gradient.any() for gradient in gradients)


def test_half_precision_autocast_and_channels_last():
    tensors = problem(2, 3, 4, (5, 5), (8, 8), torch.bfloat16)
    input, weight, bias = (tensor.float() for tensor in tensors)
    expected = direct(input, weight, bias, 2)
    torch.testing.assert_close(fft_conv_relu_pool(*tensors, 2), expected.bfloat16())
    with torch.autocast("cpu"):
        result = fft_conv_relu_pool(input.contiguous(memory_format=torch.channels_last), weight, bias, 2)
    torch.testing.assert_close(result, expected)


def test_bad_arguments_are_named():
    input, weight, bias = problem(1, 3, 2, (3, 3), (4, 4))
    with pytest.raises(ValueError, match="fixes the input's size"):
        fft_conv_relu_pool(input[..., 1:], weight, bias, 2)
    with pytest.raises(ValueError, match="expected input"):
        fft_conv_relu_pool(input[:, :1], weight, bias, 2)
    with pytest.raises(ValueError, match="pool of 5"):
        fft_conv_relu_pool(input, weight, bias, 5)
    with pytest.raises(TypeError, match="uint8"):
        fft_conv_relu_pool(input.byte(), weight, bias, 2)


def test_a_call_never_sets_the_number_of_threads(monkeypatch):
    monkeypatch.setattr(fft, "_CPU_TILE", 100)
    monkeypatch.delattr(torch, "set_num_threads")
    tensors = problem(2, 2, 9, (3, 3), (8, 8))
    expected = with_gradients(direct, tensors, 2)
    torch.testing.assert_close(with_gradients(fft_conv_relu_pool, tensors, 2), expected)
    with torch.inference_mode():
        torch.testing.assert_close(fft_conv_relu_pool(*tensors, 2), expected[0])


@pytest.mark.parametrize(("images", "response"), [(2, (7, 6)), (1, (4, 9)), (0, (4, 4))])
def test_a_gradient_penalty_has_the_direct_layers_gradients(images, response):
    tensors = problem(images, 2, 3, (3, 4), response)

    def penalised(layer):
        loss = layer(*tensors, 2).square().sum()
        slopes = torch.autograd.grad(loss, tensors, create_graph=True)
        return slopes, torch.autograd.grad(loss + sum(slope.square().sum() for slope in slopes), tensors)

    torch.testing.assert_close(penalised(fft_conv_relu_pool), penalised(direct))


@pytest.mark.parametrize("saving", ["plain", "checkpoint", "copies"])
def test_the_output_may_be_changed_in_place(saving):
    tensors = problem(2, 2, 3, (2, 2), (6, 7))

    def shifted(layer):
        def call(*arguments):
            return layer(*arguments).sub_(1).square()

        if saving == "checkpoint":
            return with_gradients(partial(checkpoint, call, use_reentrant=False), tensors, 1)
        with torch.autograd.graph.save_on_cpu() if saving == "copies" else nullcontext():
            return with_gradients(call, tensors, 1)

    torch.testing.assert_close(shifted(fft_conv_relu_pool), shifted(direct))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("pixel", [(0, 0), (7, 5), (13, 15)])
def test_a_pixel_that_is_not_finite_reaches_only_the_outputs_that_cover_it(value, pixel):
    input, weight, bias = problem(2, 3, 4, (3, 4), (12, 13))

    def results(layer, value):
        spoilt = input.detach().clone()
        spoilt[1, 2][pixel] = value
        with torch.no_grad():
            inferred = layer(spoilt, weight, bias, 3)
        output = layer(spoilt.requires_grad_(), weight, bias, 3)
        return inferred, output, torch.autograd.grad(output.nan_to_num().sum(), spoilt)

    torch.testing.assert_close(results(fft_conv_relu_pool, value), results(direct, torch.nan), equal_nan=True)
