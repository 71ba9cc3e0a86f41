"""The device, and the group of processes that torchrun starts."""

import atexit
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fsconv.data.errors import InputError
from fsconv.training import store

T = TypeVar("T")
Stored = tuple[dict[str, Any], dict[str, Any]]  # a record, and its tensors or arrays


def choose_device(name: str | None) -> torch.device:
    """The named device, or else this process's GPU, or else the CPU."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and device.index is None and "LOCAL_RANK" in os.environ:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--device {name} cannot be used: {str(error).splitlines()[0]}") from None
    return device


def join(device_name: str | None) -> torch.device:
    """Choose this process's device and, under torchrun, join the other processes."""
    device = choose_device(device_name)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    return device


def world() -> tuple[int, int]:
    """(this process's rank, the number of processes)."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def broadcast_from_rank0(compute: Callable[[], T]) -> T:
    """The first process's answer, everywhere: only that one need see the output folder."""
    rank, size = world()
    box: list[Any] = [compute() if rank == 0 else None]
    if size > 1:
        dist.broadcast_object_list(box)
    return box[0]


def load_on_rank0(path: Path, kind: str) -> Stored | None:
    """`store.load` in the first process, for all of them. None if there is no such file."""
    return broadcast_from_rank0(lambda: store.load(path, kind) if path.exists() else None)


def load_or_make(path: Path, kind: str, make: Callable[[], Stored]) -> Stored:
    """What an earlier run stored in `path`, or else the first process's result of `make`, stored there.

    Every process calls `make`, so that none waits long enough to time out.
    """
    if found := load_on_rank0(path, kind):
        return found
    made = make()
    if world()[0] == 0:
        store.save(path, kind, *made)
    return broadcast_from_rank0(lambda: made)


def copy_from_rank0(tensors: Sequence[torch.Tensor]) -> None:
    """Give every process the first one's values."""
    if world()[1] > 1:
        for tensor in tensors:
            dist.broadcast(tensor.detach(), 0)


def sum_over_processes(tensors: Sequence[torch.Tensor]) -> None:
    """In place. This stands in for DistributedDataParallel, whose hooks a CUDA graph would have to record."""
    if world()[1] > 1:
        for pending in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            pending.wait()
