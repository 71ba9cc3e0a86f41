"""A layer's shape in its `state_dict`, and weights that come from stock checkpoints.

The entry `shape_code` is an int64 vector that starts with its format version:

1. The number of axes, the frame, the origin (-1 for an even frame centred as torch does), then the offsets.
2. The same numbers, each raised by 2**20 and written as four digits of base 64, lowest first.

People cast whole `state_dict`s to bfloat16, which rounds integers from 256 up. So a shape with such numbers
is written in version 2, and any other in version 1.

Other libraries expect each entry of a `state_dict` to be a parameter or a buffer, so the code is a buffer
too. But `to_empty` and weight averaging corrupt integer buffers, so nothing reads it: the layer's `shape` is
the truth, and each `state_dict` gets a new code.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fsconv.shape import Ints, Shape
from fsconv.torch_internals import is_traced, is_transformed

KEY = "shape_code"  # not "shape": torch.func.functional_call would take that for the attribute

_EXACT_IN_BFLOAT16 = 256
_DIGIT_BASE = 64
_DIGITS = 4
_SHIFT = 2**20


class _CheckedBuffers(dict[str, Tensor | None]):
    """A layer's table of buffers, which refuses the code of another shape.

    transformers and accelerate do not call `load_state_dict`, but put a checkpoint's tensors into this table.
    """

    shape: Shape | None = None

    def __setitem__(self, name: str, value: Tensor | None) -> None:
        if name == KEY and self.shape is not None and value is not None and _is_readable(value):
            try:
                stored = decode(value)
            except ValueError:  # uninitialised memory, which transformers gives for an entry that is missing
                stored = self.shape
            if stored != self.shape:
                raise ValueError(_another_shape(self.shape))
        super().__setitem__(name, value)


class ShapeMixin(nn.Module):
    """A module whose `weight`, of (out, in / groups, taps), holds only the taps of its `shape`.

    Its `state_dict` carries the shape. Loading only compares it, so weights cannot load under another shape.
    A subclass sets `shape` before `weight`.
    """

    shape: Shape

    @property
    def kernel_size(self) -> Ints:
        """The size of the shape's frame."""
        return self.shape.kernel_size

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name == "weight" and param is not None:
            code = self._buffers.get(KEY)
            if code is None or code.device != param.device:
                self._reset_code(param.device)

    def _reset_code(self, device: torch.device | None = None) -> None:
        """Writes the buffer anew, by default on the device of the parameters."""
        if device is None:
            device = next((parameter.device for parameter in self.parameters()), torch.device("cpu"))
        buffers = _CheckedBuffers(self._buffers)
        with torch.inference_mode(False):  # DistributedDataParallel writes to buffers
            buffers[KEY] = encode(self.shape).to(device)
        buffers.shape = self.shape
        self._buffers = buffers

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._buffers.pop(KEY, None)
        try:
            return super()._apply(fn, recurse)
        finally:
            self._reset_code()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the shape, and so needs no code."""
        buffers = {name: buffer for name, buffer in self._buffers.items() if name != KEY}
        return super().__getstate__() | {"_buffers": buffers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._reset_code()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + KEY] = encode(self.shape)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        try:
            if prefix + KEY in state_dict:
                _compare(state_dict.pop(prefix + KEY), self.shape)
            elif not _pack_dense_weight(state_dict, prefix, self):
                missing_keys.append(prefix + KEY)
        except ValueError as error:
            error_msgs.append(f"{prefix}weight: {error}")
            return
        self._buffers.pop(KEY, None)  # so that torch loads the rest
        try:
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )
        finally:
            self._reset_code()


def encode(shape: Shape) -> Tensor:
    """The `shape_code` of a shape."""
    code = _code(shape, version=1)
    if max(map(abs, code)) >= _EXACT_IN_BFLOAT16:
        code = _code(shape, version=2)
    return torch.tensor(code, device="cpu")


def _code(shape: Shape, version: int) -> list[int]:
    origin = shape.to_dict()["origin"] or [-1] * shape.ndim
    coordinates = [coordinate for offset in shape.offsets for coordinate in offset]
    numbers = [shape.ndim, *shape.kernel_size, *origin, *coordinates]
    if version == 2:
        places = [_DIGIT_BASE**power for power in range(_DIGITS)]
        numbers = [(number + _SHIFT) // place % _DIGIT_BASE for number in numbers for place in places]
    return [version, *numbers]


def decode(code: Tensor) -> Shape:
    """The shape that a `shape_code` describes. Raises ValueError if it describes none."""
    version, *numbers = _entries(code)
    if version == 2:
        places = [_DIGIT_BASE**power for power in range(_DIGITS)]
        digits = [numbers[first : first + _DIGITS] for first in range(0, len(numbers), _DIGITS)]
        numbers = [sum(map(operator.mul, number, places)) - _SHIFT for number in digits]
    rank = numbers[0] if numbers else 0
    if not 1 <= rank <= 3 or len(numbers) <= 1 + 2 * rank:
        raise ValueError(f"{KEY} is damaged: it describes no shape")
    frame = numbers[1 : 1 + rank]
    origin = numbers[1 + rank : 1 + 2 * rank]
    offsets = [numbers[first : first + rank] for first in range(1 + 2 * rank, len(numbers), rank)]
    return Shape(offsets, frame, None if origin == [-1] * rank else origin)


def _entries(code: Tensor) -> list[int]:
    """The numbers in a stored code, which has a known version and has not been rounded."""
    if not code.isfinite().all():
        raise ValueError(f"{KEY} is damaged: it is not finite")
    # Averaging checkpoints turns the entry into floats that are only nearly whole.
    entries = [round(entry) for entry in code.flatten().tolist()]
    if entries[:1] not in ([1], [2]):
        raise ValueError("the shape entry is not of format version 1 or 2, which this fsconv reads")
    if code.is_floating_point() and max(map(abs, entries)) >= 2 / torch.finfo(code.dtype).eps:
        raise ValueError(
            f"{KEY} was rounded by a cast to {code.dtype}, so the shape cannot be checked; load the "
            f"checkpoint from before the cast, or delete the {KEY} entries and pass strict=False"
        )
    return entries


def _compare(stored: Tensor, shape: Shape) -> None:
    """Raises ValueError unless `stored` is the code of this shape."""
    if stored.is_meta:
        return
    entries = _entries(stored)
    if entries != _code(shape, version=entries[0]):
        raise ValueError(_another_shape(shape))


def _another_shape(shape: Shape) -> str:
    return (
        f"the weights were saved under another shape than this layer's {shape!r}; fsconv.load gives a model "
        "the shapes of a checkpoint"
    )


def _is_readable(code: Tensor) -> bool:
    """False for the stand-ins that tracing and `torch.func` put into a module."""
    if is_traced() or code.is_meta or is_transformed(code):
        return False
    return type(code.new_empty(0)) is Tensor  # while new tensors are fake, real ones cannot be read either


def _pack_dense_weight(state_dict: dict[str, Any], prefix: str, layer: ShapeMixin) -> bool:
    """Replaces a stock layer's weight in `state_dict` by its live taps. Returns False if there is none."""
    shape = layer.shape
    dense = state_dict.get(prefix + "weight")
    if dense is None and {prefix + "weight_orig", prefix + "weight_mask"} <= state_dict.keys():
        dense = state_dict.pop(prefix + "weight_orig") * state_dict.pop(prefix + "weight_mask")
    if dense is None or dense.shape[2:] != shape.kernel_size:
        return False
    if shape.kernel_size == (len(shape),) and list(shape.offsets) != sorted(shape.offsets):
        raise ValueError(f"without a {KEY} entry, the weight could be in the taps' order or in the frame's")

    mask = state_dict.get(prefix + "mask")
    if mask is not None and _is_mask_of(mask, dense, shape):
        dense = dense * mask.to(dense.dtype)
        del state_dict[prefix + "mask"]
        if "mask" in layer._buffers:  # the channels use different taps
            state_dict[prefix + "mask"] = shape.from_dense(mask.expand_as(dense))
    live = shape.from_dense(dense)
    if not dense.is_meta and live.count_nonzero() != dense.count_nonzero():
        raise ValueError("the dense weight is not zero in the shape's holes; apply its mask first")
    state_dict[prefix + "weight"] = live
    return True


def _is_mask_of(mask: Tensor, dense: Tensor, shape: Shape) -> bool:
    """Whether `mask` is a 0/1 factor on the dense weight that leaves exactly the shape's taps."""
    sizes = zip(reversed(mask.shape), reversed(dense.shape), strict=False)
    if mask.is_meta or mask.ndim > dense.ndim or any(size not in (1, full) for size, full in sizes):
        return False
    taps = mask.expand_as(dense).flatten(0, 1).any(0)
    return bool(((mask == 0) | (mask == 1)).all()) and taps.tolist() == shape.mask.tolist()
