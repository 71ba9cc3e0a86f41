"""Reading a layer's masks, and noticing that they have changed without reading them.

Reading a tensor on a GPU makes the host wait until the device has finished all queued work. A converted
layer therefore reads such a mask only after something has written to it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fsconv import torch_internals


def lookup(layer: Any, name: str) -> Any:
    """The attribute with this dotted name, or None."""
    for part in name.split("."):
        layer = getattr(layer, part, None)
    return layer


def used_taps_on_device(values: Tensor, frame: Sequence[int]) -> Tensor:
    """(*frame): True where a weight, or a mask that broadcasts to one, is not zero in some channel."""
    used = values.detach().bool()
    while used.ndim > len(frame):
        used = used.any(0)
    return used.expand(frame)


def used_taps(values: Tensor, frame: Sequence[int]) -> np.ndarray:
    """`used_taps_on_device` as an array."""
    used = values.detach().bool().view(torch.uint8)  # on a CPU, `amax` is several times faster than `any`
    while used.ndim > len(frame):
        used = used.amax(0)
    array = used.cpu().numpy() > 0
    return array if array.shape == frame else np.broadcast_to(array, frame)


def is_plain(tensor: Tensor) -> bool:
    """False for tensor subclasses, such as fake and distributed tensors, whose values may not be at hand."""
    return type(tensor) in (Tensor, nn.Parameter)


def reading_waits(tensor: Tensor) -> bool:
    """Whether the tensor is on a device that we don't wait for, and that can check assertions by itself."""
    return tensor.is_cuda


def is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is being recorded, during which reading a tensor is an error."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class MaskSnapshot:
    """What the host knows about some masks. A mask is a tensor, a parametrization, or None once removed."""

    def __init__(self, masks: Sequence[Any]) -> None:
        self._masks = masks
        self._tensors = [mask for mask in masks if isinstance(mask, Tensor) and is_plain(mask)]
        self._aliases = [mask.detach() for mask in self._tensors]  # these stay behind after `mask.data = ...`
        self._stamps = [_stamp(mask) for mask in self._tensors]

    def is_current(self, masks: Sequence[Any]) -> bool:
        """Whether these are the same masks, and no write to them was noticed."""
        if any(new is not old for new, old in zip(masks, self._masks, strict=True)):
            return False
        return all(
            _stamp(mask) == stamp and (mask.is_meta or mask.is_set_to(alias))
            for mask, alias, stamp in zip(self._tensors, self._aliases, self._stamps, strict=True)
        )


def _stamp(mask: Tensor) -> tuple[Any, ...]:
    version = None if mask.is_inference() else mask._version
    return mask.device, mask.requires_grad, version, _storage_mark(mask)


def _storage_mark(mask: Tensor) -> object:
    """Changes after any write to a mask on a GPU, also one through `.data`, which its version misses."""
    if not reading_waits(mask) or not torch_internals.TESTED:
        return None
    # DistributedDataParallel rewrites every buffer before each step, which would cost a wait each time.
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return None
    return torch_internals.renewed_mark(mask)
