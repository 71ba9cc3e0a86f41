"""The halo kernels against the reference back end: on a Hopper GPU, or else in the emulator."""

import math

import pytest
import torch
import torch.nn.functional as F
from layers import LAYOUTS, gpu_kernels, laid_out, needs_halo
from routes import CROSS, DEVICE, HEXAGON, LAGS, PASSES, Case, assert_exact, maker

pytest.importorskip("triton")

from fsconv.backends import gpu, reference
from fsconv.backends.base import BLOCKED
from fsconv.kernels import box_sums, halo_conv, halo_weight_grad

pytestmark = needs_halo

FAR = ((-9, 0), (0, -1), (0, 0), (0, 1), (9, 0), (40, 0))  # the last misses every map here
SCATTERED = ((-30,), (0,), (31,), (65,))
BOX_32 = tuple((row, column) for row in range(-2, 2) for column in range(-4, 4))
CASES = {
    "32 to 32": Case(32, 32, (37, 10), batch=3),
    "32 to 64, 19 taps": Case(32, 64, (11, 9), HEXAGON),
    "64 to 64": Case(64, 64, (18, 9)),
    "64 to 64, 13 taps": Case(64, 64, (9, 8), HEXAGON[3:16], batch=1),
    "128 to 64": Case(128, 64, (8, 9), CROSS[3:6]),
    "64 to 128, narrow maps": Case(64, 128, (17, 3), CROSS[1:6], batch=9),
    "wide": Case(136, 264, (9, 5), CROSS[3:5], batch=7),
    "odd channels": Case(11, 21, (7, 13)),
    "far taps": Case(16, 24, (21, 6), FAR),
    "taps that share no box": Case(8, 8, (100,), SCATTERED, batch=9),
    "32 taps": Case(8, 8, (9, 10), BOX_32, batch=1),
    "one tap": Case(16, 16, (8, 8), ((0, 0),), pool=1),
    "1D": Case(24, 40, (75,), LAGS, pool=4, batch=5),
    "no padding": Case(8, 16, (12, 11), ((0, 0), (0, 2), (2, 0), (2, 2), (1, 1)), growth=-2),
    "more padding than needed": Case(8, 16, (6, 7), ((-4, -4), (-2, -2), (0, 0)), growth=4),
}


@pytest.fixture(autouse=True)
def halo():
    with gpu_kernels(halo=True):
        yield


def kernel_of(case, name, layout="channels_last", dtype=torch.bfloat16):
    return gpu.choose(name, *case.arguments(name, maker(layout, dtype, DEVICE))).kernel


def assert_halo_is_exact(case, layout, dtype, passes=PASSES[:4]):
    for name in passes:
        assert kernel_of(case, name, layout, dtype).startswith(("halo", "TMA boxes")), name
    assert_exact(case, layout, dtype, passes)


@pytest.mark.parametrize("name", CASES)
def test_small_integers_are_exact(name):
    # Triton's interpreter has no sound bfloat16, which the wide weight gradient would need.
    dtype = torch.float16 if list(CASES).index(name) % 2 == 0 else torch.bfloat16
    assert_halo_is_exact(CASES[name], "channels_last", dtype)


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "channels_last"])
def test_any_strides(layout):
    assert_halo_is_exact(Case(16, 24, (9, 10), CROSS[2:7]), layout, torch.float16)


@pytest.mark.parametrize("tiling", halo_conv.TILINGS_2D)
@pytest.mark.parametrize("warpgroups", [1, 2])
def test_each_tiling_of_the_forward_pass(monkeypatch, tiling, warpgroups):
    monkeypatch.setattr(halo_conv, "TILINGS_2D", [tiling])
    pipeline = halo_conv.Pipeline(256, 32, warpgroups, 1, 3, 4)
    monkeypatch.setattr(halo_conv, "choose_pipeline", lambda *_: pipeline)
    case = Case(8, 8, (11, 9), CROSS[1:6], batch=9)
    assert_halo_is_exact(case, "channels_last", torch.bfloat16, ["forward", "forward_pool"])


@pytest.mark.parametrize("tiling", halo_weight_grad.TILINGS_2D)
@pytest.mark.parametrize("inputs", [8, 64])
def test_each_tiling_of_the_weight_gradient(monkeypatch, tiling, inputs):
    monkeypatch.setattr(halo_weight_grad, "TILINGS_2D", [tiling])
    case = Case(inputs, 8, (11, 9), CROSS[1:6], batch=5)
    assert_halo_is_exact(case, "channels_last", torch.bfloat16, ["weight_grad"])


@pytest.mark.parametrize("box", box_sums.BOXES)
def test_each_box_of_the_wide_weight_gradient(monkeypatch, box):
    monkeypatch.setattr(box_sums, "BOXES", [box])
    case = Case(72, 136, (9, 3), ((-7, 1), (0, 0), (40, 0)), batch=5)
    assert_halo_is_exact(case, "channels_last", torch.float16, ["weight_grad"])


@pytest.mark.parametrize(
    "case", [Case(8, 8, (30, 9), FAR, batch=9), Case(72, 136, (20, 6), FAR[:3], batch=6)]
)
def test_taps_with_unequal_numbers_of_splits(monkeypatch, case):
    machine = gpu._machine(0)._replace(num_sms=13)
    monkeypatch.setattr(gpu, "_machine", lambda device: machine)
    assert_halo_is_exact(case, "channels_last", torch.float16, ["weight_grad"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("pool", [(2, 2), (1, 2), (4, 2), (2, 8)])
def test_pool_picks_torchs_cell_among_ties_nan_and_infinities(dtype, pool):
    """A NaN or an infinity would spread over a pixel's channels, so the first channel feeds them all."""
    values = torch.tensor([-math.inf, -1, -0.0, 0, 0, 1, 1, 1.001, 2, math.inf, math.nan])
    case = Case(8, 8, (18, 17), ((0, 0),), pool=pool, batch=3)
    assert kernel_of(case, "forward_pool") == "halo"
    x, weight, _, out, positions, *settings = case.arguments(
        "forward_pool", maker("channels_last", dtype, DEVICE)
    )
    x.zero_()[:, 0] = values[torch.randint(len(values), (3, 18, 17))].to(DEVICE)
    signs = torch.tensor([1, -1] * 4).view(8, 1, 1)
    gpu.forward_pool(x, weight.fill_(1).mul_(signs.to(DEVICE)), None, out, positions, *settings)
    expected, indices = F.max_pool2d((x[:, :1].cpu() * signs).relu().contiguous(), pool, return_indices=True)
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    cells = indices // 17 % pool[0] * pool[1] + indices % 17 % pool[1]
    assert torch.equal(positions.cpu().long(), cells.masked_fill(expected == 0, BLOCKED))


@pytest.mark.parametrize("name", ["32 to 32", "128 to 64", "odd channels", "one tap"])
def test_tf32_is_exact_on_small_integers(monkeypatch, name):
    monkeypatch.setattr(gpu, "_allows_tf32", lambda device: True)
    passes = ["forward", "input_grad"] + ["forward_pool"] * (CASES[name].pool == 1)
    assert_halo_is_exact(CASES[name], "channels_last", torch.float32, passes)


def test_tf32_rounds_its_operands_without_bias(monkeypatch):
    monkeypatch.setattr(gpu, "_allows_tf32", lambda device: True)

    def make(size, role):
        return laid_out(torch.rand(size, device=DEVICE) + 1, "channels_last")

    *tensors, geometry = Case(32, 32, (9, 8)).arguments("forward", make)
    exact = [tensor.double() for tensor in tensors]
    gpu.forward(*tensors, geometry)
    reference.forward(*exact, geometry)
    # Cutting the operands instead would shrink every product by about 2**-10.5.
    assert (tensors[3] / exact[3] - 1).mean().abs() < 2**-14


@pytest.mark.parametrize(
    ("case", "name", "layout", "dtype"),
    [
        (Case(32, 32, (9, 8)), "forward", "channels_last", torch.float32),  # strict, in these tests
        (Case(32, 32, (9, 8), stride=2), "input_grad", "channels_last", torch.float16),
        (Case(32, 32, (9, 8), groups=2), "forward", "channels_last", torch.float16),
        (Case(4, 32, (9, 8)), "weight_grad", "channels_last", torch.float16),
        (Case(32, 32, (9, 9), pool=3), "forward_pool", "channels_last", torch.float16),
        (Case(32, 128, (9, 8)), "forward", "contiguous", torch.float16),
        (
            Case(8, 8, (20,), ((-2,), (-1,))),
            "weight_grad",
            "channels_last",
            torch.float16,
        ),  # one input is unread
    ],
)
def test_other_layers_go_to_the_triton_kernels(monkeypatch, case, name, layout, dtype):
    monkeypatch.setattr(gpu, "_allows_tf32", lambda device: False)
    assert kernel_of(case, name, layout, dtype).startswith("implicit GEMM")


def test_a_nan_that_no_tap_reads_stays_out_of_every_pass():
    case = Case(16, 16, (12, 13), tuple((i + 2, j + 2) for i, j in CROSS), growth=-4)
    for name in "forward", "forward_pool", "weight_grad":
        clean, dirty = (
            case.arguments(name, maker("channels_last", torch.bfloat16, DEVICE)) for _ in range(2)
        )
        for rows in slice(2), slice(-2, None):
            dirty[0][..., rows, :2] = dirty[0][..., rows, -2:] = math.nan
        getattr(gpu, name)(*clean)
        getattr(gpu, name)(*dirty)
        torch.testing.assert_close(dirty[1:4], clean[1:4], rtol=0, atol=0)
