"""A layer's shape in its `state_dict`, and weights that come from stock checkpoints.

The entry `shape_code` is an int64 vector that starts with its format version:

1. The number of axes, the frame, the origin (-1 for an even frame centred as torch does), then the offsets.
2. The same numbers, each raised by 2**20 and written as four digits of base 64, lowest first.

People cast whole `state_dict`s to bfloat16, which rounds integers from 256 up. So a shape with such numbers
is written in version 2, and any other in version 1.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fsconv.shape import Ints, Shape

KEY = "shape_code"  # not "shape": torch.func.functional_call would take that for the attribute

_EXACT_IN_BFLOAT16 = 256
_DIGIT_BASE = 64
_DIGITS = 4
_SHIFT = 2**20


class ShapeMixin(nn.Module):
    """A module whose `weight`, of (out, in / groups, taps), holds only the taps of its `shape`.

    Its `state_dict` carries the shape. Loading only compares it, so weights cannot load under another shape.
    """

    shape: Shape

    @property
    def kernel_size(self) -> Ints:
        """The size of the shape's frame."""
        return self.shape.kernel_size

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
            elif not _pack_dense_weight(state_dict, prefix, self.shape):
                missing_keys.append(prefix + KEY)
        except ValueError as error:
            error_msgs.append(f"{prefix}weight: {error}")
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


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


def _compare(stored: Tensor, shape: Shape) -> None:
    """Raises ValueError unless `stored` is the code of this shape."""
    if stored.is_meta:
        return
    # Averaging checkpoints turns the entry into floats that are only nearly whole.
    entries = stored.double().round().flatten().tolist()
    if entries[:1] not in ([1], [2]):
        raise ValueError("the shape entry is not of format version 1 or 2, which this fsconv reads")
    if stored.is_floating_point() and max(map(abs, entries)) >= 2 / torch.finfo(stored.dtype).eps:
        raise ValueError(
            f"{KEY} was rounded by a cast to {stored.dtype}, so the shape cannot be checked; load the "
            f"checkpoint from before the cast, or delete the {KEY} entries and pass strict=False"
        )
    if entries != _code(shape, version=int(entries[0])):
        raise ValueError(f"the weights were saved under another shape than this layer's {shape!r}")


def _pack_dense_weight(state_dict: dict[str, Any], prefix: str, shape: Shape) -> bool:
    """Replaces a stock layer's weight in `state_dict` by its live taps. Returns False if there is none."""
    dense = state_dict.get(prefix + "weight")
    if dense is None and {prefix + "weight_orig", prefix + "weight_mask"} <= state_dict.keys():
        dense = state_dict.pop(prefix + "weight_orig") * state_dict.pop(prefix + "weight_mask")
    if dense is None or dense.shape[2:] != shape.kernel_size:
        return False
    if shape.kernel_size == (len(shape),) and list(shape.offsets) != sorted(shape.offsets):
        raise ValueError(f"without a {KEY} entry, the weight could be in the taps' order or in the frame's")
    live = shape.from_dense(dense)
    if not dense.is_meta and live.count_nonzero() != dense.count_nonzero():
        raise ValueError("the dense weight is not zero in the shape's holes; apply its mask first")
    state_dict[prefix + "weight"] = live
    return True
