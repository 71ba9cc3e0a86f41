"""A layer's counterpart under a shape whose frame has another size."""

from typing import Any

import numpy as np

from fsconv.shape import Shape
from fsconv.surgery import layers


def with_shape(layer: Any, kind: type, shape: Shape) -> Any:
    """A new layer of class `kind` with `layer`'s arguments, and the padding that keeps its output size."""
    if shape.ndim != len(layer.kernel_size):
        raise ValueError(f"the layer is {len(layer.kernel_size)}D, and the shape {shape.ndim}D")
    changes: dict[str, Any] = {"pool": layer.pool} if isinstance(layer, layers.FUSED) else {}
    if layer.padding != "same" and shape.kernel_size != layer.kernel_size:
        growth = np.subtract(shape.kernel_size, layer.kernel_size) * layer.dilation
        padding = np.add(0 if layer.padding == "valid" else layer.padding, growth // 2)
        if (growth % 2).any() or (padding < 0).any():
            raise ValueError(
                f"no padding gives a frame of {shape.kernel_size} the output size of its {layer.kernel_size}"
            )
        changes["padding"] = tuple(padding.tolist())
    return layers.like(layer, kind, shape, **changes)
