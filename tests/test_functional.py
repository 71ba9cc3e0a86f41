import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from layers import Layer, assert_matches, laid_out, layers, with_gradients

import fsconv
from fsconv import Shape

CROSS = Shape.parse(".#.\n###\n.#.")
X, W = torch.ones(2, 4, 6, 6), torch.ones(6, 4, 5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
@settings(max_examples=8)
@given(layers(small=True))
def test_dtypes_without_a_kernel(dtype, layer):
    x, weight, bias = layer.operands(dtype)
    x = x * (1 + 2j if dtype.is_complex else 1)
    torch.testing.assert_close(layer.ours(x, weight, bias), layer.stock(x, weight, bias), rtol=0, atol=0)


@pytest.mark.parametrize("picture", ["##", "#.##", "##\n.#", "#..#\n.##.\n#..."])
@pytest.mark.parametrize("dilation", [1, 2, 3])
def test_a_mask_pads_as_torch_does_even_sizes_included(picture, dilation):
    shape = Shape.parse(picture, 2)
    x, weight = torch.randn(1, 2, 9, 9), torch.randn(3, 2, len(shape))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's, about even sizes
        expected = F.conv2d(x, shape.to_dense(weight), padding="same", dilation=dilation)
    torch.testing.assert_close(fsconv.conv2d(x, weight, shape, padding="same", dilation=dilation), expected)


@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize("lag", [-3, -1, 1, 2])
def test_same_padding_lines_the_origin_up_with_the_output(lag, dilation):
    x = torch.arange(1.0, 11.0).view(1, 1, 10)
    out = fsconv.conv1d(x, torch.ones(1, 1, 1), Shape([lag]), padding="same", dilation=dilation)
    assert out.flatten().tolist() == [i + 1 if 0 <= i < 10 else 0 for i in torch.arange(10) + lag * dilation]


def test_a_huge_frame_is_never_written_out():
    shape = Shape([(0, 0), (500_000, -500_000), (1, 0)])
    x = torch.randn(1, 16, 5, 5, requires_grad=True)
    out = fsconv.conv_relu_pool(x, torch.ones(1, 16, 3), shape, padding="same", pool=1)
    expected = (x + F.pad(x[:, :, 1:], (0, 0, 0, 1))).sum(1, keepdim=True).relu()
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x), torch.autograd.grad(expected.sum(), x))


@settings(max_examples=150)
@given(layers(small=True))
def test_output_strides_equal_the_stock_layers(layer):
    x, weight, bias = layer.operands()
    got, expected = layer.ours(x, weight, bias), layer.stock(x, weight, bias)
    if (
        x.ndim == 5 and expected.is_contiguous()
    ):  # torch's own answer for small 3D inputs varies with their size
        return
    assert [s for s, n in zip(got.stride(), got.shape, strict=True) if n > 1] == [
        s for s, n in zip(expected.stride(), got.shape, strict=True) if n > 1
    ]


def test_channels_last_is_opt_in_for_1d():
    x, weight = laid_out(torch.randn(2, 4, 9), "channels_last"), torch.randn(6, 4, 3)
    assert fsconv.conv1d(x, weight, Shape.box(3)).stride() == (42, 7, 1)
    assert fsconv.conv1d(x, weight, Shape.box(3), channels_last=True).stride() == (42, 1, 6)


@pytest.mark.parametrize("function", [fsconv.conv2d, fsconv.conv_relu_pool])
def test_unbatched_and_empty_inputs(function):
    x, weight = torch.randn(4, 6, 6), torch.randn(6, 4, 5, requires_grad=True)
    assert torch.equal(function(x, weight, CROSS), function(x[None], weight, CROSS)[0])
    empty = torch.empty(0, 4, 6, 6, requires_grad=True)
    out = function(empty, weight, CROSS)
    assert out.shape == (0, *function(x, weight, CROSS).shape)
    out.sum().backward()
    assert empty.grad.shape == empty.shape
    assert torch.equal(weight.grad, torch.zeros_like(weight))


@pytest.mark.parametrize("threads", [1, 3, 16])
@settings(max_examples=15)
@given(layers())
def test_any_thread_count(threads, layer):
    before = torch.get_num_threads()

    def ours(*operands):
        torch.set_num_threads(threads)
        return layer.ours(*operands)

    def stock(*operands):
        torch.set_num_threads(before)
        return layer.stock(*operands)

    try:
        assert_matches(layer, ours, stock, torch.float32, "cpu")
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_value_passes_through_and_sums_round_as_torch_rounds(dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(1, 1, -1)
    for factor in (1, 3, 0.3):
        weight = torch.full((1, 1, 1), factor, dtype=dtype)
        expected = (x.float() * weight.float()).to(dtype)
        torch.testing.assert_close(
            fsconv.conv1d(x, weight, Shape([0])), expected, rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("length", [2**28 - 1, 2**28 + 1])
def test_offsets_just_under_and_over_2_to_the_31(length):
    """The storage is that large, but only the pages that are read get touched."""
    x = torch.empty(8 * length + 8, dtype=torch.bfloat16).as_strided((2, 2, 4), (8 * length, 4, 1))
    x.copy_(torch.randint(-2, 3, x.shape))
    weight = torch.ones(3, 2, 2, dtype=torch.bfloat16)
    assert torch.equal(fsconv.conv1d(x, weight, Shape.box(2)), F.conv1d(x.contiguous(), weight))


def freed():
    x = X.clone()
    x.untyped_storage().resize_(8)
    return x


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"input": X[0, 0]}, "4D .batched. or 3D"),
        ({"input": X[:, :3]}, "has 3 channels"),
        ({"input": X.double()}, "dtype torch.float64"),
        ({"input": X.to("meta")}, "device meta"),
        ({"input": X.numpy()}, "must be tensors"),
        ({"input": X[..., :2]}, "smaller than"),
        ({"input": X.to_sparse()}, "dense|[Ss]parse|strides"),
        ({"weight": W[..., :4]}, "live taps"),
        ({"weight": torch.ones(6, 4, 3, 3)}, "from_dense"),
        ({"bias": torch.ones(5)}, "bias for 6"),
        ({"bias": torch.ones(6).half()}, "bias has dtype"),
        ({"shape": Shape([0, 1])}, "1D (shape|convolution)"),
        ({"shape": [(0, 0)]}, "must be an fsconv.Shape"),
        ({"stride": 0}, "stride"),
        ({"stride": (1, 1, 1)}, "stride"),
        ({"stride": 1.0}, "stride"),
        ({"stride": 2, "padding": "same"}, "strided"),
        ({"padding": -1}, "padding"),
        ({"padding": "full"}, "padding"),
        ({"dilation": 2**40}, "dilation"),
        ({"groups": 0}, "groups"),
        ({"groups": 4}, "groups"),
    ],
)
@pytest.mark.parametrize("function", [fsconv.conv2d, fsconv.conv_relu_pool])
def test_bad_arguments_are_named(function, arguments, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        function(**{"input": X, "weight": W, "shape": CROSS} | arguments)


def test_a_tensor_whose_storage_was_freed_is_refused():
    with pytest.raises(ValueError, match="storage"):
        fsconv.conv2d(freed(), W, CROSS)


@pytest.mark.parametrize(("pool", "cause"), [(0, "pool"), (5, "smaller than the pool"), (16, "255")])
def test_bad_pools_are_named(pool, cause):
    with pytest.raises(ValueError, match=cause):
        fsconv.conv_relu_pool(X, W, CROSS, pool=pool)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("groups", "far"), [(1, 2), (1, 70), (24, 3)])
def test_inputs_large_enough_to_be_converted_in_chunks(transposed, groups, far):
    options = {"stride": [2, 1], "padding": [far, 1], "groups": groups} | (
        {"output_padding": 0} if transposed else {}
    )
    shape = Shape([(-far, 0), (0, 1), (1, -1), (far, 0)])
    layer = Layer(shape, 2, (301, 200), 24, 24, options, True, ("contiguous",) * 3, seed=0)

    def plain(*operands):
        with fsconv.backends.use("reference"):
            return layer.ours(*operands)

    got, expected = (with_gradients(f, layer.operands(), torch.sign) for f in (layer.ours, plain))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("size", [(9001,), (91, 70), (3, 4500), (20, 19, 18)])
@pytest.mark.parametrize(("channels", "outputs", "groups"), [(1, 7, 1), (3, 2, 1), (5, 5, 5), (4, 6, 2)])
def test_thin_layers_on_maps_of_many_slabs(channels, outputs, groups, size):
    taps = ((0, 0, 0), (1, -1, 3), (-2, 0, -4), (0, 1, 1))
    shape = Shape([tap[-len(size) :] for tap in taps])
    for padding, stride, layout in ((2, 1, "contiguous"), (0, 2, "sliced"), (3, 3, "channels_last")):
        options = {"padding": padding, "stride": stride, "groups": groups}
        layer = Layer(shape, 2, size, channels, outputs, options, True, (layout,) * 3, 0)
        assert_matches(layer, layer.ours, layer.stock, torch.float32, "cpu")


def test_an_upsampler_with_many_phases():
    options = {"stride": 16, "padding": 8, "groups": 1, "output_padding": 3}
    layer = Layer(Shape.box((32, 32)), 1, (3, 4), 5, 5, options, True, ("contiguous",) * 3, seed=0)
    assert_matches(layer, layer.ours, layer.stock, torch.float32, "cpu")
