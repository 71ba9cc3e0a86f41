"""Runs plans through the CUDA driver.

A small layer takes the GPU less time than the host needs to launch it. So a plan's parameters are packed
once, and a call only writes its tensors' addresses, makes one allocation, and calls `cuLaunchKernel`.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from . import compiler
from .compiler import TENSOR_MAP_BYTES, Binary
from .plan import Launch, Plan, TensorMap, View, round_up

SCRATCH_ALIGNMENT = 512  # as torch aligns its own allocations
_TENSOR_MAP_ALIGNMENT = 64
_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)
_DATA_TYPES = {torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16", torch.float32: "FLOAT32"}


def _checked(result: tuple[Any, ...]) -> Any:
    """What a driver call returned after its status."""
    if result[0]:
        raise RuntimeError(f"the CUDA driver returned {result[0].name}")
    return result[-1]


@cache
def _context(device: int) -> Any:
    """The device's primary context, which is torch's too."""
    _checked(driver.cuInit(0))
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device))))


@contextmanager
def inside_context(device: int) -> Iterator[None]:
    """Make the device current in this thread for a while."""
    _checked(driver.cuCtxPushCurrent(_context(device)))
    try:
        yield
    finally:
        _checked(driver.cuCtxPopCurrent())


@cache
def load_function(binary: Binary, device: int) -> Any:
    with inside_context(device):
        module = _checked(driver.cuModuleLoadData(binary.cubin))
        function = _checked(driver.cuModuleGetFunction(module, binary.name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, limit, binary.shared_bytes))
    return function


def _tensor_map_encoder(tensor_map: TensorMap) -> Callable[[int], bytes]:
    """A function from the tensor's address to its descriptor. Torch's allocator repeats a few addresses."""
    view, box = tensor_map.view, tensor_map.box
    itemsize = view.dtype.itemsize
    data_type = "TFLOAT32" if tensor_map.round_to_tf32 else _DATA_TYPES[view.dtype]
    before = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{data_type}"), len(box)
    after = (
        [driver.cuuint64_t(size) for size in view.sizes],
        [driver.cuuint64_t(stride * itemsize) for stride in view.strides[1:]],
        [driver.cuuint32_t(size) for size in box],
        [driver.cuuint32_t(1) for _ in box],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box[0] * itemsize}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    # Drivers up to 13.1 set a bit that is wrong for tensors under 128 KiB. Triton's launcher clears it too.
    needs_mending = view.extent * itemsize < 128 * 1024 and _checked(driver.cuDriverGetVersion()) <= 13010

    @lru_cache(maxsize=32)
    def encode(address: int) -> bytes:
        encoded = _checked(driver.cuTensorMapEncodeTiled(*before, address, *after))
        words = (ctypes.c_uint64 * (TENSOR_MAP_BYTES // 8)).from_address(encoded.getPtr())
        if needs_mending:
            words[1] &= ~(1 << 21)
        return bytes(words)

    return encode


def _aligned_buffer(size: int) -> Any:
    room = ctypes.create_string_buffer(size + _TENSOR_MAP_ALIGNMENT)
    return (ctypes.c_char * size).from_buffer(room, -ctypes.addressof(room) % _TENSOR_MAP_ALIGNMENT)


class LoadedLaunch:
    """A launch with its parameters packed. The driver reads tensors' addresses straight from `addresses`."""

    def __init__(self, launch: Launch, addresses: Any, capability: int, device: int) -> None:
        binary, parameters = compiler.build(launch, capability)
        self.addresses = addresses
        self.buffers: list[Any] = []  # keeps alive what `pointers` points to
        self.tensor_maps: list[tuple[Any, Callable[[int], bytes], int]] = []  # (buffer, encoder, slot)
        self.pointers = (ctypes.c_void_p * len(parameters))(*map(self._place, parameters))
        self.pointers_address = ctypes.addressof(self.pointers)
        function = load_function(binary, device)
        grid, block = (launch.blocks, 1, 1), (binary.threads, 1, 1)
        self.launch = partial(driver.cuLaunchKernel, function, *grid, *block, binary.shared_bytes)

    def _place(self, parameter: compiler.Parameter) -> int:
        """Where the driver will find a parameter."""
        if isinstance(parameter, View):
            return ctypes.addressof(self.addresses) + _POINTER_BYTES * parameter.slot
        buffer = _aligned_buffer(compiler.parameter_size(parameter))
        if isinstance(parameter, TensorMap):
            self.tensor_maps.append((buffer, _tensor_map_encoder(parameter), parameter.view.slot))
        else:
            buffer.raw = parameter
        self.buffers.append(buffer)
        return ctypes.addressof(buffer)

    def run(self, stream: Any) -> None:
        for buffer, encode, slot in self.tensor_maps:
            buffer.raw = encode(self.addresses[slot])
        _checked(self.launch(stream, self.pointers_address, 0))


_stream_handle = lru_cache(maxsize=256)(driver.CUstream)


class LoadedPlan:
    """A plan that is compiled, and ready to run on one device."""

    def __init__(self, plan: Plan, device: int) -> None:
        self.device = device
        self.context_handle = int(_context(device))
        self.scratch_offsets: list[int] = []
        self.scratch_bytes = 0
        for buffer in plan.buffers:
            self.scratch_offsets.append(self.scratch_bytes)
            self.scratch_bytes += round_up(buffer.extent * buffer.dtype.itemsize, SCRATCH_ALIGNMENT)
        self.addresses: Any = (ctypes.c_uint64 * (plan.tensor_count + len(plan.buffers)))()
        capability = plan.machine.capability
        self.launches = [LoadedLaunch(launch, self.addresses, capability, device) for launch in plan.launches]
        self.lock = threading.Lock()  # the packed parameters serve one call at a time

    def run(self, like: Tensor, addresses: list[int], stream: int) -> None:
        """Launch on tensors like those planned for, at these addresses. `like` is one of them."""
        if self.scratch_bytes:
            scratch = like.new_empty(self.scratch_bytes, dtype=torch.uint8)
            start = scratch.data_ptr()
            addresses = addresses + [start + offset for offset in self.scratch_offsets]
        if int(driver.cuCtxGetCurrent()[1]) == self.context_handle:
            self._launch(addresses, stream)
        else:  # another device is current, or this thread has not used CUDA yet
            with inside_context(self.device):
                self._launch(addresses, stream)

    def _launch(self, addresses: list[int], stream: int) -> None:
        handle = _stream_handle(stream)
        with self.lock:
            self.addresses[:] = addresses
            for launch in self.launches:
                launch.run(handle)
