"""Checks on the arrays and counts that users pass in."""

from typing import Any

import numpy as np

from fsconv.shape import per_axis


def real_array(value: Any, name: str) -> np.ndarray:
    """An array, nested list or tensor of real numbers as an array, without a copy where possible."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:  # numpy has no bfloat16
            value = value.float()
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} is ragged: its parts differ in size") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers; got {type(value).__name__} of dtype {array.dtype}")
    return array


def check_count(value: Any, name: str, minimum: int, limit: int) -> int:
    """`value` as an int from `minimum` to `limit`."""
    (number,) = per_axis(value, 1, name, minimum)
    if number > limit:
        raise ValueError(f"{name} is {number:,}; the limit is {limit:,}")
    return number
