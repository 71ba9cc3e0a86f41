"""What only a GPU can show. The other tests in this folder also run on one where there is one."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from layers import HAS_HALO, assert_matches, gpu_kernels, laid_out, random_layer, with_gradients
from routes import CROSS, PASSES, ROUTES, Case, fp32_precision, maker

import fsconv

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytest.importorskip("triton")

from fsconv.backends import gpu, reference  # noqa: E402

SHAPE = fsconv.Shape(CROSS)
LAYOUTS = ["contiguous", "channels_last"]


def block(x, weight, bias):
    return fsconv.conv_relu_pool(x, weight, SHAPE, bias, padding=2, pool=2)


def operands(channels=32, outputs=32, size=24, device="cuda"):
    sizes = (4, channels, size, size), (outputs, channels, len(SHAPE)), (outputs,)
    return [torch.randint(-2, 3, size, device=device).float() for size in sizes]


def step(tensors):
    return with_gradients(block, tensors, torch.ones_like)


def assert_step(got, tensors):
    expected = step([t.cpu().double() for t in tensors])
    torch.testing.assert_close([t.cpu().double() for t in got], list(expected), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("case", "layout"),
    [
        (Case(1, 32, (64, 46), batch=16), "contiguous"),
        (Case(32, 64, (64, 23), batch=16), "channels_last"),
        (Case(128, 128, (33, 11), batch=64), "contiguous"),
        (Case(256, 256, (32, 5), batch=128), "channels_last"),
        (Case(64, 64, (28, 28), groups=64, batch=16), "channels_last"),
    ],
)
def test_full_size_tiles_are_exact_on_every_call(case, layout, dtype):
    """The first call compiles and packs its parameters, and later ones replay them."""
    for name in PASSES:
        expected = case.arguments(name, maker(layout, dtype if "pool" in name else torch.float64, "cuda"))
        getattr(reference, name)(*expected)
        for _ in range(2):
            got = case.arguments(name, maker(layout, dtype, "cuda"))
            getattr(gpu, name)(*got)
            assert all(
                torch.equal(a, b.to(a.dtype))
                for a, b in zip(got, expected, strict=True)
                if torch.is_tensor(a)
            )


@pytest.mark.parametrize("halo", [False, True])
@pytest.mark.parametrize("seed", range(32))
def test_random_layers_are_exact_in_every_gradient(seed, halo):
    if halo and not HAS_HALO:
        pytest.skip("needs Hopper")
    layer = random_layer(seed, transposed=seed % 4 == 3, halo=halo)
    layer.batch += seed % 5 * 4
    dtype = (torch.bfloat16, torch.float16, torch.float32)[seed % 3]
    with gpu_kernels(halo), fp32_precision("tf32" if seed % 2 else "ieee"):
        assert_matches(layer, layer.ours, layer.stock, dtype, "cuda")


@pytest.mark.parametrize("precision", ["tf32", "ieee", "bf16"])
@pytest.mark.parametrize("channels", [1, 64])
def test_error_is_near_cudnns_and_bits_repeat(precision, channels):
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    tensors = [torch.randn_like(t, dtype=dtype) for t in operands(channels, 64, 48)]
    grad = torch.randn(4, 64, 48, 48, device="cuda", dtype=dtype)

    def ours(x, weight, bias):
        return fsconv.conv2d(x, weight, SHAPE, bias, padding=2)

    def stock(x, weight, bias):
        return F.conv2d(x, SHAPE.to_dense(weight), bias, padding=2)

    with fp32_precision("ieee" if precision == "ieee" else "tf32"):
        got, again, peer = (with_gradients(f, tensors, lambda _: grad) for f in (ours, ours, stock))
    exact = with_gradients(stock, [t.double() for t in tensors], lambda _: grad.double())
    torch.testing.assert_close(got, again, rtol=0, atol=0)
    for a, b, truth in zip(got, peer, exact, strict=True):
        # Where TF32 is allowed cuDNN may still not use it; rounding both operands costs 2**-11.8.
        floor = 2**-11.8 * truth.norm() if precision == "tf32" and truth.ndim > 1 else 0
        assert (a - truth).norm() <= 2 * max((b - truth).norm(), floor)


@pytest.mark.parametrize("route", ["matrix", "strided", "many taps"])
def test_a_graph_captures_a_first_call(route):
    case = replace(ROUTES[route], batch=8, offsets=ROUTES[route].offsets[1:])
    for name in PASSES[:3]:
        got, expected = (case.arguments(name, maker("contiguous", torch.float16, "cuda")) for _ in range(2))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            getattr(gpu, name)(*got)
        got[0].neg_(), expected[0].neg_()
        graph.replay()
        getattr(reference, name)(*expected)
        torch.testing.assert_close(got[:4], expected[:4], rtol=0, atol=0)


def test_reduce_overhead_mode():
    compiled = torch.compile(block, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # a warm-up, a recording, and replays
        tensors = operands()
        torch.compiler.cudagraph_mark_step_begin()
        assert_step(with_gradients(compiled, tensors, torch.ones_like), tensors)


def test_no_call_waits_for_the_device():
    tensors = operands(size=26)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = step(tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_step(got, tensors)


def test_a_side_stream_is_followed():
    tensors, late = operands(), operands()
    step(tensors)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would run before the copy
        tensors[0].copy_(late[0])
        got = step(tensors)
    torch.cuda.synchronize()
    assert_step(got, tensors)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu():
    for device in "cuda:1", "cuda:0", "cuda:1":
        tensors = operands(device=device)
        assert_step(step(tensors), tensors)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(("layout", "extra"), list(itertools.product(LAYOUTS, (-3 * 2**24, -1, 1))))
def test_just_under_and_over_2_to_the_31_elements(layout, extra):
    """The smallest is about the most that 32-bit indices serve, since they must reach into the padding."""
    if torch.cuda.get_device_properties(0).total_memory < 30 * 2**30:
        pytest.skip("needs 30 GiB")
    lags, length = fsconv.Shape([-3, 0]), 2**27 + extra
    x = laid_out(torch.zeros(2, 8, length, device="cuda", dtype=torch.float16), layout)
    weight = torch.randint(-2, 3, (8, 8, 2), device="cuda").half()
    x[..., -64:] = torch.randint(-1, 2, (2, 8, 64), device="cuda")

    def layer(x, weight):
        return fsconv.conv1d(x, weight, lags, padding="same", channels_last=layout == "channels_last")

    out, x_grad, weight_grad = with_gradients(layer, [x, weight], lambda _: x)
    tail = x[..., -80:].cpu().double()
    expected = with_gradients(layer, [tail, weight.cpu().double()], lambda _: tail)
    for a, b in zip((out[..., -80:], x_grad[..., -80:], weight_grad), expected, strict=True):
        assert torch.equal(a.cpu().double(), b)
    assert not out[..., :-80].any() and not x_grad[..., :-80].any()
