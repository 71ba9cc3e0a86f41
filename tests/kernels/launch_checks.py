"""What reaches the CUDA driver. test_gpu_compile.py runs these in a process without Triton's interpreter."""

import struct
import threading
import warnings
from collections import defaultdict
from unittest import mock

import fake_gpu
import pytest
import torch
import triton
from cuda.bindings import driver
from routes import CROSS, ROUTES, Case, maker
from triton.backends.nvidia.driver import CudaDriver
from triton.tools.tensor_descriptor import TensorDescriptor

import fsconv
from fsconv.backends import gpu, selection
from fsconv.kernels import compiler, interpreter, launcher
from fsconv.kernels.plan import TensorMap, TritonKernel, View

STREAM = 0x5EED
SHAPE = fsconv.Shape(CROSS)


@pytest.fixture
def received():
    """The launches of the test, on a stand-in for an H100."""
    sizes = defaultdict(list)

    def build(launch, capability, build=compiler.build):
        binary, parameters = build(launch, capability)
        sizes[binary.name] = [compiler.parameter_size(parameter) for parameter in parameters]
        return binary, parameters

    gpu._loaded_plan.cache_clear()
    with (
        fake_gpu.launching(stream=STREAM),
        fsconv.backends.use("triton"),
        mock.patch.object(compiler, "build", build),
        fake_gpu.receiving(sizes.__getitem__) as launches,
    ):
        yield launches


@pytest.fixture
def tritons_driver(monkeypatch):
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(fake_gpu.folder()))
    active = CudaDriver()
    active.get_current_device = lambda: 0
    active.get_current_stream = lambda device=0: STREAM
    active.get_device_capability = lambda device=0: (9, 0)
    triton.runtime.driver.set_active(active)


def for_triton(argument, slots):
    if isinstance(argument, TensorMap):
        outermost_first = (list(values[::-1]) for values in (*argument.view[1:3], argument.box))
        return TensorDescriptor(slots[argument.view.slot], *outermost_first)
    return slots[argument.slot] if isinstance(argument, View) else argument


@pytest.mark.parametrize(
    ("case", "name", "layout"),
    [
        (ROUTES["many taps"], "input_grad", "contiguous"),
        (ROUTES["one input"], "forward_pool", "misaligned"),
        (Case(128, 256, (16, 8), batch=8), "weight_grad", "channels_last"),
    ],
)
def test_the_driver_gets_the_same_bytes_as_from_tritons_launcher(
    received, tritons_driver, case, name, layout
):
    arguments = case.arguments(name, maker(layout, torch.float16, "cpu"))
    plan = gpu.plan_of(name, *arguments)
    slots = [*arguments[: plan.tensor_count], *map(interpreter.new_scratch, plan.buffers)]
    addresses = launcher.LoadedPlan(plan, 0).addresses
    addresses[:] = [tensor.data_ptr() for tensor in slots]
    for launch in plan.launches:
        assert isinstance(launch.kernel, TritonKernel)
        compiled = compiler.compile_triton(launch.kernel, compiler.triton_signature(launch), 90)
        with launcher.inside_context(0):
            launcher.LoadedLaunch(launch, addresses, 90, 0).run(STREAM)
            bound = [for_triton(argument, slots) for argument in launch.arguments]
            compiled[launch.blocks, 1, 1](*bound, launch.kernel.config)
        ours, tritons = received[-2:]
        assert ours == tritons
    assert len(received) == 2 * len(plan.launches)


def layer_and_input(kind=fsconv.Conv2d, **options):
    layer = kind(32, 32, SHAPE, padding=2, dtype=torch.bfloat16, **options)
    x = torch.zeros(8, 32, 32, 16, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    return layer, x.requires_grad_()


def test_a_training_step_is_two_launches_a_pass_on_the_current_stream(received):
    layer, x = layer_and_input(fsconv.ConvReluPool2d)
    for _ in range(2):
        received.clear()
        out = layer(x)
        out.backward(torch.zeros_like(out))
        assert [launch.name for launch in received] == [
            *("pack_halo_weight_kernel", "halo_conv", "unpool_kernel"),
            *("pack_halo_weight_kernel", "halo_conv", "halo_weight_grad", "splitk_reduce_kernel"),
        ]
        assert {launch.stream for launch in received} == {STREAM}


def test_a_replay_follows_new_addresses_and_neither_plans_nor_compiles(received):
    layer, first = layer_and_input()
    inputs = [first, first.clone(), first]
    layer(first)
    with mock.patch.multiple(gpu, _plan=None, compiler=None):
        for x in inputs:
            out = layer(x)
            pack, conv = received[-2:]
            x_map, weight_map, out_map = (struct.unpack_from("Q", raw)[0] for raw in conv.parameters[:3])
            assert (x_map, out_map) == (x.data_ptr(), out.data_ptr())
            weight, bias, packed, packed_bias = (struct.unpack("Q", raw)[0] for raw in pack.parameters[:4])
            assert (weight, bias, packed) == (layer.weight.data_ptr(), layer.bias.data_ptr(), weight_map)
            assert packed_bias >= packed + layer.weight.nbytes


def test_a_launch_goes_to_its_tensors_device_from_any_thread(received):
    """The stand-in refuses a launch unless the context of the kernel's device is current."""
    layer, x = layer_and_input()
    with fake_gpu.launching(device=1), launcher.inside_context(0):
        layer(x)
        assert int(driver.cuCtxGetCurrent()[1]) == 1  # that of device 0 again
        thread = threading.Thread(target=layer, args=[x])
        thread.start()
        thread.join()
    assert len(received) == 4


def test_a_cuda_binary_comes_from_the_disk_the_second_time(received, monkeypatch, tmp_path):
    plan = gpu.plan_of(
        "forward", *Case(32, 32, (32, 16)).arguments("forward", maker(None, torch.float16, "cpu"))
    )
    (kernel,) = (launch.kernel for launch in plan.launches if not isinstance(launch.kernel, TritonKernel))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    cubin = compiler.cached_cubin.__wrapped__(kernel)
    monkeypatch.setattr(compiler, "compile_cuda", None)
    assert cubin.startswith(b"\x7fELF") and compiler.cached_cubin.__wrapped__(kernel) == cubin


@pytest.fixture
def h100(monkeypatch):
    """Torch reports an H100, whose kernels the stand-in driver loads."""
    fake_gpu.folder()
    properties = mock.Mock(major=9, minor=0, multi_processor_count=132, shared_memory_per_block_optin=232448)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "H100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    caches = selection._select, selection._gpu_backend, selection._gpu_obstacle, gpu._machine
    for cached in *caches, compiler.compile_triton:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


def chosen_and_said():
    """The back ends for two dtypes on the H100, the warnings on the way, and the line of `fsconv info`."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        tensors = [mock.Mock(device=torch.device("cuda:0"), dtype=d) for d in (torch.float32, torch.float16)]
        chosen = {selection.name_of(selection.select(tensor)) for tensor in tensors}
    return chosen, [str(warning.message) for warning in said], fsconv.backends.describe()[1][1]


def test_the_kernels_need_no_c_compiler(h100, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    assert chosen_and_said() == (
        {"triton"},
        [],
        "Triton kernels, and CUDA halo kernels for bfloat16, float16",
    )


def test_tf32_on_the_halo_kernels_has_to_be_asked_for(h100, monkeypatch):
    monkeypatch.setenv("FSCONV_HALO_TF32", "1")
    assert chosen_and_said()[2].endswith("float16, float32")


def test_where_triton_cannot_start_plain_torch_serves_and_that_is_said_once(h100, monkeypatch):
    monkeypatch.setattr(triton, "compile", mock.Mock(side_effect=PermissionError("no assembler")))
    chosen, (warning,), info = chosen_and_said()
    assert chosen == {"reference"}
    assert "no assembler" in warning and "no assembler" in info and info.startswith("reference")


def test_without_nvrtc_the_triton_kernels_serve(h100, monkeypatch):
    monkeypatch.setattr(compiler, "run_nvrtc", mock.Mock(side_effect=RuntimeError("no libnvrtc")))
    chosen, (warning,), info = chosen_and_said()
    assert (chosen, info) == ({"triton"}, "Triton kernels") and "no libnvrtc" in warning
