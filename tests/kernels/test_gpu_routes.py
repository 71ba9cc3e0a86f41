"""Every route against the reference back end in float64: on a GPU, or else in Triton's interpreter."""

import math

import numpy as np
import pytest
import torch
from layers import LAYOUTS, gpu_kernels, laid_out
from routes import CROSS, PASSES, ROUTES, Case, assert_exact, fp32_precision, maker

pytest.importorskip("triton")

from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpreterBuilder

from fsconv.backends import gpu, reference
from fsconv.backends.base import BLOCKED
from fsconv.kernels import indexing, interpreter, plan

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.bfloat16, torch.float32, torch.float16]


@pytest.fixture(autouse=True)
def triton_alone():
    with gpu_kernels(halo=False):
        yield


@pytest.fixture(autouse=True)
def sanitized(monkeypatch):
    """In the interpreter, fails on an access outside a kernel's tensors."""
    if DEVICE == "cuda":
        return
    bounds = []

    def remember(tensor):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        bounds.append((tensor.data_ptr(), tensor.data_ptr() + last * tensor.itemsize))
        return tensor

    def checked(access, mask_at):
        def wrapper(self, *arguments, **options):
            used = arguments[0].data[np.broadcast_to(arguments[mask_at].data, arguments[0].data.shape) != 0]
            assert not used.size or any(low <= used.min() and used.max() <= high for low, high in bounds)
            return access(self, *arguments, **options)

        return wrapper

    def run_launch(launch, slots, run=interpreter.run_launch):
        bounds.clear()
        run(launch, [None if tensor is None else remember(tensor) for tensor in slots])

    monkeypatch.setattr(interpreter, "run_launch", run_launch)
    # Half of the interpreter's time goes to overflow checks whose outcome it then ignores.
    monkeypatch.setattr(TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *_: None, raising=False)
    for name, mask_at in ("create_masked_load", 1), ("create_masked_store", 2):
        monkeypatch.setattr(InterpreterBuilder, name, checked(getattr(InterpreterBuilder, name), mask_at))


@pytest.fixture
def tf32(monkeypatch):
    """The interpreter truncates operands as the tensor cores do."""
    monkeypatch.setattr(gpu, "_allows_tf32", lambda device: True)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("route", ROUTES)
def test_small_integers_are_exact(route, layout):
    turn = list(ROUTES).index(route) + (layout == "contiguous")
    assert_exact(ROUTES[route], layout, DTYPES[turn % 3])


@pytest.mark.parametrize("layout", LAYOUTS[2:])
@pytest.mark.parametrize("route", ["matrix", "one input", "groups of three"])
def test_any_strides(route, layout):
    assert_exact(ROUTES[route], layout, torch.float16)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("route", ["strided", "one input", "groups of three"])
def test_64_bit_indices(monkeypatch, route, layout):
    monkeypatch.setattr(plan, "INDEX_LIMIT", 0)
    assert_exact(ROUTES[route], layout, torch.float16)


@pytest.mark.parametrize("route", ["matrix", "one input", "depthwise"])
def test_offsets_past_2_to_the_31(route):
    """The second sample lies 2**31 elements after the first, in memory that is otherwise never touched."""
    case = ROUTES[route]
    for name in PASSES[:3]:
        near, far = (case.arguments(name, maker("channels_last", torch.float16, DEVICE)) for _ in range(2))
        strides = (2**31, *far[0].stride()[1:])
        far[0] = torch.empty_strided(far[0].shape, strides, dtype=torch.float16, device=DEVICE).copy_(far[0])
        getattr(gpu, name)(*near)
        getattr(gpu, name)(*far)
        torch.testing.assert_close(far[:4], near[:4], rtol=0, atol=0)


@pytest.mark.parametrize("far", [2**31 - 3, 2**32, -(2**32), 2**40])
def test_distant_taps_do_not_wrap_into_the_input(far):
    assert_exact(Case(8, 8, (12,), ((far,), (far + 1,))), "channels_last", torch.float16, PASSES[:3])


@pytest.mark.parametrize("machine", [plan.Machine(86, 84, 101376), plan.Machine(90, 132, 232448)])
@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU has only its own shared memory")
def test_other_gpus_tiles(monkeypatch, tf32, machine):
    monkeypatch.setattr(gpu, "_machine", lambda device: machine)
    assert_exact(Case(16, 24, (12, 11), CROSS[:5]), "channels_last", torch.float32)


@pytest.mark.parametrize("name", PASSES[:3])
@pytest.mark.parametrize("case", [Case(320, 16, (6, 6)), Case(8, 8, (40, 40), batch=3), Case(2, 3, (50, 50))])
def test_strict_float32_loses_no_more_on_a_long_sum_than_on_a_short_one(case, name):
    """One chain of 16 multiply-adds and the final rounding cost about 2**-23.5, and one of 2,880 2**-20."""
    *tensors, geometry = case.arguments(name, lambda size, role: torch.randn(size, device=DEVICE))
    exact = [tensor.double() for tensor in tensors]
    with fp32_precision("ieee"):
        getattr(gpu, name)(*tensors, geometry)
    getattr(reference, name)(*exact, geometry)
    result = 2 if name == "weight_grad" else 3
    assert (tensors[result] - exact[result]).norm() <= 2**-23 * exact[result].norm()
    if name == "weight_grad":
        assert torch.equal(tensors[3], exact[3].float())


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("route", ["matrix", "one input"])
@pytest.mark.parametrize("name", PASSES[:3])
def test_tf32_error_is_at_most_twice_that_of_rounded_operands(tf32, name, route, layout):
    def make(size, role):
        return laid_out(torch.randn(size, device=DEVICE), layout if role in ("input", "out") else None)

    def rounded(tensor):
        mantissa, exponent = tensor.double().frexp()
        return (mantissa * 2**11).round().ldexp(exponent - 11)

    *tensors, geometry = ROUTES[route].arguments(name, make)
    exact, best = [t.double() for t in tensors], [rounded(t) for t in tensors[:2]]
    best += [t.double() for t in tensors[2:]]
    getattr(gpu, name)(*tensors, geometry)
    getattr(reference, name)(*exact, geometry)
    getattr(reference, name)(*best, geometry)
    result = 2 if name == "weight_grad" else 3
    assert (tensors[result] - exact[result]).norm() <= 2 * (best[result] - exact[result]).norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pool", [2, 3, 4])
def test_pool_picks_torchs_cell_among_ties_nan_and_infinities(dtype, pool):
    values = torch.tensor([-math.inf, -1, -0.0, 0, 1, 1, 1.001, 2, math.inf, math.nan])
    x = values[torch.randint(len(values), (1, 8, 12, 13))].to(DEVICE, dtype)
    case = Case(8, 8, (12, 13), ((0, 0),), groups=8, pool=pool, batch=1)
    _, weight, _, out, positions, *settings = case.arguments("forward_pool", maker(None, dtype, DEVICE))
    gpu.forward_pool(x, weight.fill_(1), None, out, positions, *settings)
    expected, indices = torch.nn.functional.max_pool2d(x.cpu().relu(), pool, return_indices=True)
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    cells = indices // 13 % pool * pool + indices % 13 % pool
    assert torch.equal(positions.cpu().long(), cells.masked_fill(expected == 0, BLOCKED))


@pytest.mark.parametrize("flag", ["tf32", "ieee"])
def test_tf32_follows_torchs_flag(flag):
    with fp32_precision(flag):
        assert gpu._allows_tf32(0) == (flag == "tf32")


def test_magic_numbers_divide_exactly():
    rng = np.random.default_rng(0)
    for size in [*range(1, 300), 2**30, 2**30 + 1, 2**31 - 1, *rng.integers(1, 2**31, 300).tolist()]:
        ((_, magic, shift),) = indexing.divisors((size,))
        top = (2**31 - 1) // size * size
        assert magic < 2**32
        for n in 0, size - 1, size, top - 1, top, 2**31 - 1:
            total = (n * magic >> 32) + n
            assert total < 2**32 and total >> shift == n // size


def test_unpool_reads_positions_in_their_own_layout():
    case = Case(8, 16, (6, 4))
    grad, out, positions, full, pool = case.arguments("unpool", maker("contiguous", torch.float32, DEVICE))
    expected = torch.empty_like(full)
    reference.unpool(grad, out, positions, expected, pool)
    gpu.unpool(grad, out, laid_out(positions, "channels_last"), full, pool)
    assert torch.equal(full, expected)


@pytest.mark.parametrize(
    ("route", "name", "chosen", "launched"),
    [
        ("matrix", "forward", "implicit GEMM", ["copy_kernel", "gemm_kernel"]),
        ("one input", "forward", "implicit GEMM, unpacked", ["gemm_kernel"]),
        ("depthwise", "input_grad", "direct", ["copy_kernel", "direct_kernel"]),
        (
            "two outputs",
            "forward",
            "pointwise GEMM, then shifted sum",
            ["copy_kernel", "gemm_kernel", "direct_kernel"],
        ),
        (
            "matrix",
            "weight_grad",
            "implicit GEMM, split-K",
            ["gemm_weight_grad_kernel", "splitk_reduce_kernel"],
        ),
        (
            "depthwise",
            "weight_grad",
            "direct, split-K",
            ["direct_weight_grad_kernel", "splitk_reduce_kernel"],
        ),
    ],
)
@pytest.mark.skipif(DEVICE == "cuda", reason="it watches the interpreter")
def test_the_kernel_that_is_named_is_the_one_that_runs(monkeypatch, route, name, chosen, launched):
    ran = []
    monkeypatch.setattr(
        interpreter, "run_launch", lambda launch, _: ran.append(launch.kernel.function.__name__)
    )
    arguments = ROUTES[route].arguments(name, maker("channels_last", torch.float16, DEVICE))
    getattr(gpu, name)(*arguments)
    assert (gpu.choose(name, *arguments).kernel, ran) == (chosen, launched)
