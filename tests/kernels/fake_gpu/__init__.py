"""A stand-in for the CUDA driver, with an emulator of Hopper behind it. It needs g++, and no GPU.

The product's launcher talks to it as it would to the real driver, so the packing of parameters and tensor
maps is tested along with the kernels.
"""

import atexit
import ctypes
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from fsconv.backends import gpu
from fsconv.kernels import compiler, interpreter, launcher
from fsconv.kernels.plan import CudaKernel, Machine

HERE = Path(__file__).parent
KERNELS = Path(compiler.__file__).parent
GXX = ["g++", "-std=c++20", "-shared", "-fPIC", "-fno-strict-aliasing", "-Wall", "-Wno-unknown-pragmas"]
HALO_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
H100 = Machine(90, 132, 232448, HALO_DTYPES[:2])


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_uint64),
    )


class Received(NamedTuple):
    """A launch as it reached the driver."""

    name: str
    grid: tuple
    block: tuple
    shared_bytes: int
    stream: int
    parameters: list  # of bytes


@cache
def folder():
    """Builds the driver in a temporary folder, and loads it under the real one's name."""
    path = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, path)
    sources = HERE / "driver.cpp", HERE / "device.cpp"
    library = path / "libcuda.so.1"
    subprocess.run([*GXX, "-O2", "-Wl,-soname,libcuda.so.1", *sources, "-o", library], check=True)
    ctypes.CDLL(str(library))
    return path


@contextmanager
def receiving(parameter_sizes):
    """Lists the launches that reach the driver. `parameter_sizes(name)` says how to read one's parameters."""
    launches = []

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(LaunchConfig), ctypes.POINTER(ctypes.c_void_p))
    def receive(name, pointer, parameters):
        config, name = pointer.contents, name.decode()
        values = [ctypes.string_at(parameters[n], size) for n, size in enumerate(parameter_sizes(name))]
        grid, block = tuple(config.grid), tuple(config.block)
        launches.append(Received(name, grid, block, config.shared_bytes, config.stream, values))

    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(str(folder() / "libcuda.so.1")), "on_launch")
    hook.value = ctypes.cast(receive, ctypes.c_void_p).value
    try:
        yield launches
    finally:
        hook.value = None


@cache
def emulated_image(kernel):
    """Compiles the product's own source for the CPU."""
    path = Path(tempfile.mkdtemp(dir=folder()))
    for source in KERNELS / "halo.h", KERNELS / f"{kernel.name}.cu", HERE / "hopper.h", HERE / "device.h":
        shutil.copy(source, path)
    (path / "constants.h").write_text(kernel.constants)
    (path / "main.cpp").write_text(
        f'#include "hopper.h"\n#include "{kernel.name}.cu"\n'
        f'extern "C" void emulated_kernel(void** parameters) {{ call_kernel({kernel.name}, parameters); }}\n'
    )
    command = [*GXX, "-O0", "main.cpp", folder() / "libcuda.so.1", "-o", "kernel.so"]
    subprocess.run(command, cwd=path, check=True)
    return f"emulate {path / 'kernel.so'}\0".encode()


@contextmanager
def emulating():
    """Gives Triton's interpreter the halo kernels too, by way of the launcher and this driver."""
    interpret = interpreter.run_launch

    def run_launch(launch, slots):
        if not isinstance(launch.kernel, CudaKernel):
            return interpret(launch, slots)
        addresses = (ctypes.c_uint64 * len(slots))(*(0 if t is None else t.data_ptr() for t in slots))
        with launcher.inside_context(0):
            launcher.LoadedLaunch(launch, addresses, capability=90, device=0).run(0)

    folder()
    machine = interpreter.MACHINE._replace(halo_dtypes=HALO_DTYPES)
    with (
        mock.patch.object(gpu, "_machine", lambda device: machine),
        mock.patch.object(compiler, "cached_cubin", emulated_image),
        mock.patch.object(interpreter, "run_launch", run_launch),
    ):
        yield


@contextmanager
def launching(device=0, stream=0):
    """Sends CPU tensors down the path of an H100's. Kernels are really compiled and launched, and do nothing.

    That needs a process without TRITON_INTERPRET.
    """
    identify = gpu._identify
    folder()
    with mock.patch.multiple(
        gpu,
        _identify=lambda tensors: (device, *identify(tensors)[1:]),
        _machine=lambda device: H100,
        current_stream=lambda device: stream,
    ):
        yield
