"""Each C++ kernel, forced, on each instruction set; the choice among them; and their threads."""

import math
import platform
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import Layer, assert_matches, layers, num_threads, running_on

import fsconv
from fsconv.backends import cpu, explain

CROSS = fsconv.Shape.parse("..#..\n..#..\n#####\n..#..\n..#..")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
PASSES = ["forward", "input_grad", "weight_grad"]
FLOAT32_GEMMS = ["gemm", "gemm_grouped", "gemm_dot"]


@pytest.fixture(params=cpu.instruction_sets())
def instruction_set(request):
    with running_on(request.param):
        yield request.param


def cross_layer(in_channels, out_channels, groups=1, size=(9, 11)):
    options = {"stride": 1, "padding": 2, "dilation": 1, "groups": groups}
    return Layer(CROSS, 2, size, in_channels, out_channels, options, True, ("contiguous",) * 3, 0)


def kernels_of(log):
    return {name: choice.kernel for name, choice in log}


def check_forced(kernel, layer, dtype):
    """Checks a layer against float64, and returns the kernel that ran each pass."""
    with cpu.force_kernel(kernel), cpu.record_kernels() as log:
        assert_matches(layer, layer.ours, layer.stock, dtype, "cpu")
    return kernels_of(log)


def check_forced_block(kernel, layer, dtype, pool):
    """The same for a fused block."""
    max_pool = getattr(torch.nn.functional, f"max_pool{layer.shape.ndim}d")

    def fused(x, weight, bias):
        return fsconv.conv_relu_pool(x, weight, layer.shape, bias, **layer.options, pool=pool)

    def separate(*operands):
        maps = layer.stock(*operands)
        rounding = (maps.to(dtype).double() - maps).detach()  # which decides the ties of the pool
        return max_pool((maps + rounding).relu(), pool)

    with cpu.force_kernel(kernel), cpu.record_kernels() as log:
        assert_matches(layer, fused, separate, dtype, "cpu")
    return kernels_of(log)


def pool_for(layer):
    """A window of one to three cells along each axis, which fits the layer's output."""
    output_size = layer.stock(*layer.operands()).shape[2:]
    generator = torch.Generator().manual_seed(layer.seed)
    return [int(torch.randint(1, min(size, 3) + 1, (), generator=generator)) for size in output_size]


@pytest.mark.parametrize("kernel", FLOAT32_GEMMS)
def test_each_gemm_computes_any_layer_exactly(instruction_set, kernel):
    @settings(max_examples=40)
    @given(layers() | layers(transposed=True), st.sampled_from(DTYPES))
    def check(layer, dtype):
        assert check_forced(kernel, layer, dtype) == dict.fromkeys(PASSES, kernel)

    check()


@pytest.mark.parametrize("kernel", FLOAT32_GEMMS)
def test_each_gemm_pools_exactly(instruction_set, kernel):
    @settings(max_examples=20)
    @given(layers(), st.sampled_from(DTYPES))
    def check(layer, dtype):
        ran = check_forced_block(kernel, layer, dtype, pool_for(layer))
        assert ran == dict.fromkeys(["forward_pool", "input_grad", "weight_grad"], kernel)

    check()


def test_the_bfloat16_gemm_is_exact(instruction_set):
    if not cpu.has_bf16_dot():
        pytest.skip("no bfloat16 dot product")

    @settings(max_examples=40)
    @given(layers() | layers(transposed=True))
    def check(layer):
        even = replace(layer, in_channels=2 * layer.in_channels, out_channels=2 * layer.out_channels)
        ran = check_forced("gemm_bf16", even, torch.bfloat16)
        assert ran["forward"] == ran["input_grad"] == "gemm_bf16"
        assert (ran["weight_grad"] == "gemm_bf16") == (len(layer.operands()[0]) > 1)

    check()


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(("batch", "channels", "side"), [(2, 3, 9), (7, 33, 20), (5, 512, 40), (3, 96, 150)])
def test_the_bfloat16_weight_gradient_pairs_the_images_of_any_batch(batch, channels, side, layout):
    """The larger inputs are staged in several chunks, and an odd batch leaves one image with no partner."""
    if not cpu.has_bf16_dot():
        pytest.skip("no bfloat16 dot product")
    generator = torch.Generator().manual_seed(batch)
    x = torch.randint(-1, 2, (batch, channels, side, side), generator=generator).float()
    grad = torch.randint(-1, 2, (batch, 20, side, side), generator=generator).float()
    if layout == "channels_last":
        x = x.to(memory_format=torch.channels_last)
        grad = grad.to(memory_format=torch.channels_last)
    layer = fsconv.Conv2d(channels, 20, CROSS, padding=2).bfloat16()

    with cpu.force_kernel("gemm_bf16"), cpu.record_kernels() as log:
        layer(x.bfloat16()).backward(grad.bfloat16())

    assert kernels_of(log)["weight_grad"] == "gemm_bf16"
    dense = torch.nn.grad.conv2d_weight(x, (20, channels, 5, 5), grad, padding=2)  # exact, in small integers
    assert torch.equal(layer.weight.grad, CROSS.from_dense(dense).bfloat16())
    assert torch.equal(layer.bias.grad, grad.sum((0, 2, 3)).bfloat16())


@pytest.mark.skipif(platform.machine() != "x86_64" or sys.platform != "linux", reason="reads x86 flags")
def test_the_bfloat16_gemm_is_found_where_linux_lists_its_instruction(instruction_set):
    words = Path("/proc/cpuinfo").read_text().split()
    is_listed = "AuthenticAMD" in words and "avx512_bf16" in words
    assert cpu.has_bf16_dot() == (is_listed and instruction_set == "avx512")


def test_the_planar_kernel_is_exact(instruction_set):
    """It leaves out a layer whose taps reach far beyond its maps, and few random ones do."""
    runs = Counter()

    @settings(max_examples=60)
    @given(layers() | layers(transposed=True), st.sampled_from(DTYPES))
    def check(layer, dtype):
        runs.update(check_forced("planar", layer, dtype).items())

    check()
    assert all(runs[name, "planar"] >= 50 for name in PASSES), runs


def test_the_sparse_kernel_is_exact(instruction_set):
    """It leaves out a layer whose padded plane is mostly padding, and few random ones are."""
    runs = Counter()

    @settings(max_examples=60)
    @given(layers(), st.sampled_from(DTYPES))
    def check(layer, dtype):
        ungrouped = replace(layer, options={**layer.options, "groups": 1})
        runs.update(check_forced_block("sparse", ungrouped, dtype, pool_for(ungrouped)).items())

    check()
    assert runs["backward_pool", "sparse"] >= 40, runs


@pytest.mark.parametrize("kernel", [*FLOAT32_GEMMS, "planar"])
def test_sums_of_several_k_blocks_and_slabs_are_exact(instruction_set, kernel):
    layer = cross_layer(300, 70, size=(24, 24))
    assert check_forced(kernel, layer, torch.float32) == dict.fromkeys(PASSES, kernel)


@pytest.mark.parametrize("kernel", ["gemm", "winograd"])
@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize(
    ("batch", "size", "channels"),
    [(6, (24, 25), 70), (1, (120, 97), 20), (19, (12, 14), 130), (1, (7, 40), 33)],
    ids=["an image each", "bands of one image", "more chunks than parts", "shared"],
)
def test_staged_chunks_are_exact_however_threads_divide_them(kernel, threads, batch, size, channels):
    layer = replace(cross_layer(channels, 18, size=size), batch=batch)
    with num_threads(threads):
        assert check_forced(kernel, layer, torch.float32) == dict.fromkeys(PASSES, kernel)
        assert check_forced_block(kernel, layer, torch.float32, [2, 3])["forward_pool"] == kernel


@pytest.mark.parametrize(
    ("layer", "kernel"),
    [
        (cross_layer(64, 64), "gemm"),
        (cross_layer(128, 128, groups=64, size=(4, 4)), "gemm_grouped"),
        (cross_layer(256, 1, size=(4, 4)), "gemm_dot"),
        (cross_layer(1, 1, size=(64, 64)), "planar"),
    ],
)
def test_the_cost_models_give_each_kernel_the_layers_it_is_for(instruction_set, layer, kernel):
    with cpu.record_kernels() as log:
        layer.ours(*layer.operands())
    assert kernels_of(log) == {"forward": kernel}


@pytest.mark.parametrize(("bias", "pool", "is_sparse"), [(0, 2, True), (-100, 1, True), (100, 1, False)])
def test_the_sparse_kernel_is_chosen_where_few_values_pass(instruction_set, bias, pool, is_sparse):
    x = torch.randn(4, 64, 12, 12, requires_grad=True)
    weight = torch.randn(64, 64, len(CROSS)) / 10
    with cpu.record_kernels() as log:
        fsconv.conv_relu_pool(x, weight, CROSS, torch.full((64,), float(bias)), pool=pool).sum().backward()
    assert ("backward_pool" in kernels_of(log)) == is_sparse


class Apply(torch.nn.Module):
    """A function of (x, weight, bias) as a module."""

    def __init__(self, function, weight):
        super().__init__()
        self.function = function
        self.weight = torch.nn.Parameter(weight)

    def forward(self, x):
        return self.function(x, self.weight, None)


def test_what_explain_prints_is_what_ran(instruction_set):
    @settings(max_examples=40)
    @given(layers(), st.sampled_from(DTYPES), st.booleans())
    def check(layer, dtype, is_fused):
        def fused(x, weight, bias):
            return fsconv.conv_relu_pool(x, weight, layer.shape, bias, **layer.options, pool=pool_for(layer))

        x, weight, _ = layer.operands(dtype)
        with cpu.record_kernels() as log:
            explanation = explain(Apply(fused if is_fused else layer.ours, weight), x)
        printed = [(row.name, (row.kernel, row.tile)) for row in explanation.passes if row.name != "unpool"]
        assert len(log) >= 2 and printed == log

    check()


def test_a_tile_is_given_in_pixels_and_channels(instruction_set):
    expected = {
        "avx512": "6 pixels x 64 channels",
        "avx2": "6 pixels x 16 channels",
        "neon": "6 pixels x 16 channels",
    }
    layer = cross_layer(64, 64)
    with cpu.record_kernels() as log:
        layer.ours(*layer.operands())
    assert log == [("forward", ("gemm", expected.get(instruction_set, "6 pixels x 8 channels")))]


def test_the_planar_kernel_hands_an_infinity_to_a_gemm(instruction_set):
    layer = cross_layer(1, 1, size=(64, 64))
    x, weight, bias = layer.operands()
    weight[0, 0, 0] = math.inf
    with cpu.force_kernel("planar"), cpu.record_kernels() as log:
        layer.ours(x, weight, bias)
    assert kernels_of(log)["forward"] in FLOAT32_GEMMS


def test_forcing_ends_with_its_block_and_refuses_other_names():
    layer = cross_layer(64, 64)
    with cpu.record_kernels() as log:
        with cpu.force_kernel("planar"):
            with cpu.force_kernel("gemm_dot"):
                layer.ours(*layer.operands())
            layer.ours(*layer.operands())
        layer.ours(*layer.operands())
    assert [choice.kernel for _, choice in log] == ["gemm_dot", "planar", "gemm"]
    with pytest.raises(ValueError, match="choose from gemm, "), cpu.force_kernel("fft"):
        pass


THREADS_SCRIPT = """
import os, re, torch, fsconv

def threads():
    return set(os.listdir("/proc/self/task"))

def runtimes():
    return set(re.findall(r"/\\S*lib[gi]?omp\\S*", open("/proc/self/maps").read()))

torch.set_num_threads(1)
torchs_runtimes = runtimes()
x = torch.ones(8, 64, 32, 32)
layer = fsconv.Conv2d(64, 64, 3)
for count in (1, 3, 5):
    torch.set_num_threads(count)  # which may start threads that are not OpenMP's
    before = threads()
    layer(x)
    ours = threads()
    assert len(ours - before) == (0 if count == 1 else 2), f"{count}: started {len(ours - before)} threads"
    x.exp()
    assert threads() == ours, "torch's own operator runs on other threads"
assert len(torchs_runtimes) == 1 and runtimes() == torchs_runtimes, runtimes()
"""


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads as Linux lists them")
def test_the_kernels_run_on_torchs_own_threads_and_follow_their_number():
    """In a new process, whose pool of threads has not grown yet."""
    subprocess.run([sys.executable, "-c", THREADS_SCRIPT], check=True)
