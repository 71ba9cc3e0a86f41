"""A layer's shape in its `state_dict`, and weights that come from stock checkpoints."""

from typing import Any

import torch
from torch import Tensor

from fsconv.shape import Shape

FORMAT_VERSION = 1
KEY = "shape_code"  # not "shape": torch.func.functional_call would take that for the attribute


def encode(shape: Shape) -> Tensor:
    """int64: version, axes, frame, origin (-1 for an even frame centred as torch does), then the offsets."""
    stored = shape.to_dict()
    header = [FORMAT_VERSION, shape.ndim, *shape.kernel_size, *(stored["origin"] or [-1] * shape.ndim)]
    return torch.tensor(header + [i for offset in shape.offsets for i in offset], device="cpu")


def adopt(state: dict[str, Any], prefix: str, shape: Shape) -> bool:
    """Takes the shape's entry out of `state` and leaves a weight of live taps, or raises ValueError.

    Returns False if nothing in `state` vouches for the shape: neither that entry nor a dense weight.
    """
    stored = state.pop(prefix + KEY, None)
    if stored is not None:
        _compare(stored, shape)
        return True
    dense = state.get(prefix + "weight")
    if dense is None and {prefix + "weight_orig", prefix + "weight_mask"} <= state.keys():
        dense = state.pop(prefix + "weight_orig") * state.pop(prefix + "weight_mask")
    if dense is None or dense.shape[2:] != shape.kernel_size:
        return False
    if shape.kernel_size == (len(shape),) and list(shape.offsets) != sorted(shape.offsets):
        raise ValueError(f"without a {KEY} entry, the weight could be in the taps' order or in the frame's")
    live = shape.from_dense(dense)
    if not dense.is_meta and live.count_nonzero() != dense.count_nonzero():
        raise ValueError("the dense weight is not zero in the shape's holes; apply its mask first")
    state[prefix + "weight"] = live
    return True


def _compare(stored: Tensor, shape: Shape) -> None:
    if stored.is_meta:
        return
    # Averaging checkpoints turns the entry into floats that are only nearly whole.
    entries = stored.double().round().flatten().tolist()
    if entries[:1] != [FORMAT_VERSION]:
        raise ValueError(
            f"the shape entry is not of format version {FORMAT_VERSION}, which this fsconv reads"
        )
    if entries != encode(shape).to(stored.dtype).tolist():
        raise ValueError(f"the weights were saved under another shape than this layer's {shape!r}")
