"""From a launch to a binary and the flat list of parameters that the driver passes to it.

None of this needs a GPU or a C compiler. Binaries of both kinds are kept in Triton's cache on disk.
"""

import hashlib
import re
import struct
from collections.abc import Iterator
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import torch
import triton
from cuda.bindings import nvrtc
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.cache import get_cache_manager

from .numerics import constant
from .plan import VECTOR_BYTES, CudaKernel, Launch, TensorMap, TritonKernel, View

Parameter = View | TensorMap | bytes  # a view stands for its address

TENSOR_MAP_BYTES = 128
CUDA_HEADERS = ("hopper.h", "halo.h")
NVRTC_OPTIONS = (b"-arch=sm_90a", b"-std=c++17", b"-default-device", b"--ptxas-options=-v")
_TRITON_TYPES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int32: "i32",
    torch.uint8: "u8",
}


class Binary(NamedTuple):
    name: str
    cubin: bytes
    threads: int
    shared_bytes: int


def build(launch: Launch, capability: int) -> tuple[Binary, list[Parameter]]:
    """The launch's binary for GPUs of this compute capability, and its parameters."""
    kernel = launch.kernel
    if isinstance(kernel, CudaKernel):
        binary = Binary(kernel.name, cached_cubin(kernel), kernel.threads, kernel.shared_bytes)
        return binary, list(launch.arguments)
    compiled = compile_triton(kernel, triton_signature(launch), capability)
    metadata = compiled.metadata
    binary = Binary(metadata.name, compiled.asm["cubin"], 32 * metadata.num_warps, metadata.shared)
    return binary, _triton_parameters(launch, compiled)


class Signature(NamedTuple):
    """All that a Triton binary assumes of its run-time arguments. Their values are no part of it."""

    types: tuple[Any, ...]
    aligned: tuple[int, ...]  # the arguments that are addresses of whole vectors


def triton_signature(launch: Launch) -> Signature:
    views = [(index, view) for index, view in enumerate(launch.arguments) if isinstance(view, View)]
    aligned = tuple(index for index, view in views if view.aligned)
    return Signature(tuple(map(_triton_type, launch.arguments)), aligned)


def _triton_type(argument: Any) -> Any:
    if argument is None:
        return "constexpr"
    if isinstance(argument, View):
        return f"*{_TRITON_TYPES[argument.dtype]}"
    if isinstance(argument, TensorMap):
        return f"tensordesc<{_TRITON_TYPES[argument.view.dtype]}{list(argument.box[::-1])}>"
    if isinstance(argument, tuple):
        members = map(_triton_type, argument)
        return argument._make(members) if hasattr(argument, "_make") else tuple(members)
    return "i64"


def triton_options(kernel: TritonKernel) -> dict[str, Any]:
    tile = kernel.config.tile
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}
    if tile.stages > 1:
        # Left to itself, ptxas spills to make room for blocks that shared memory would not admit.
        options["maxnreg"] = 255
    return options


@cache
def compile_triton(kernel: TritonKernel, signature: Signature, capability: int) -> Any:
    """Triton's `CompiledKernel`. Its own front end would compile anew for each pattern of 1s and 16s."""
    types = (*signature.types, "constexpr")
    constants: dict[Any, Any] = {(index,): None for index, kind in enumerate(types) if kind == "constexpr"}
    constants[len(types) - 1,] = constant(kernel.config)
    hints = {(index,): [["tt.divisibility", VECTOR_BYTES]] for index in signature.aligned}
    names = kernel.function.arg_names
    source = ASTSource(kernel.function, dict(zip(names, types, strict=True)), constants, hints)
    return triton.compile(source, GPUTarget("cuda", capability, 32), triton_options(kernel))


def _triton_parameters(launch: Launch, compiled: Any) -> list[Parameter]:
    """The arguments as Triton lays them out, checked against what the compiled code declares."""
    metadata = compiled.metadata
    descriptors = iter(getattr(metadata, "tensordesc_meta", None) or ())
    parameters = list(_flatten(launch.arguments, descriptors))
    declared = _declared_sizes(compiled)
    # Triton appends the addresses of scratch buffers, which these kernels do not use.
    parameters += [bytes(8)] * (len(declared) - len(parameters))
    uses_scratch = metadata.global_scratch_size or metadata.profile_scratch_size
    if uses_scratch or declared != [parameter_size(parameter) for parameter in parameters]:
        raise RuntimeError(f"Triton {triton.__version__} passes kernel arguments in a way unknown to fsconv")
    return parameters


def _flatten(argument: Any, descriptors: Iterator[dict[str, Any]]) -> Iterator[Parameter]:
    if isinstance(argument, View):
        yield argument
    elif isinstance(argument, TensorMap):
        # Triton copies a wide box in narrower pieces. The sizes and strides follow, outermost first.
        yield argument._replace(box=tuple(next(descriptors)["block_size"][::-1]))
        yield from (struct.pack("i", size) for size in argument.view.sizes[::-1])
        yield from (struct.pack("q", stride) for stride in argument.view.strides[::-1])
    elif isinstance(argument, tuple):
        for member in argument:
            yield from _flatten(member, descriptors)
    elif argument is not None:
        yield struct.pack("q", argument)


@cache
def _declared_sizes(compiled: Any) -> list[int]:
    """Each parameter's bytes, from PTX such as `.param .u64 name` or `.param .align 64 .b8 name[128]`."""
    entry = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
    parameters = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+)[^,\[]*(?:\[(\d+)\])?", entry)
    return [int(bits) // 8 * int(count or 1) for bits, count in parameters]


def parameter_size(parameter: Parameter) -> int:
    if isinstance(parameter, bytes):
        return len(parameter)
    return TENSOR_MAP_BYTES if isinstance(parameter, TensorMap) else 8


@cache
def _read(name: str) -> bytes:
    return resources.files(__package__).joinpath(name).read_bytes()


@cache
def cached_cubin(kernel: CudaKernel) -> bytes:
    sources = [_read(name) for name in (f"{kernel.name}.cu", *CUDA_HEADERS)]
    identity = repr((nvrtc.nvrtcVersion(), NVRTC_OPTIONS, kernel.constants, sources))
    store = get_cache_manager(hashlib.sha256(identity.encode()).hexdigest())
    filename = f"{kernel.name}.cubin"
    path = store.get_file(filename) or store.put(compile_cuda(kernel)[0], filename)
    with open(path, "rb") as file:
        return file.read()


def compile_cuda(kernel: CudaKernel) -> tuple[bytes, str]:
    """A CUDA kernel's binary for Hopper, and the assembler's report."""
    headers = {name.encode(): _read(name) for name in CUDA_HEADERS}
    headers[b"constants.h"] = kernel.constants.encode()
    return run_nvrtc(_read(f"{kernel.name}.cu"), kernel.name, headers)


def run_nvrtc(source: bytes, name: str, headers: dict[bytes, bytes]) -> tuple[bytes, str]:
    status, program = nvrtc.nvrtcCreateProgram(
        source, f"{name}.cu".encode(), len(headers), list(headers.values()), list(headers)
    )
    if status:
        raise RuntimeError(f"NVRTC could not start: {status!r}")
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(NVRTC_OPTIONS), list(NVRTC_OPTIONS))
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.decode(errors="replace").rstrip("\0")
        if status:
            raise RuntimeError(f"NVRTC could not compile {name}: {status!r}\n{report}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)
