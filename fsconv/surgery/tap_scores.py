"""How much a loss would gain from taps that a layer does not have."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fsconv import functional, ops
from fsconv.modules import ShapedLayer
from fsconv.surgery.layers import FUSED
from fsconv.surgery.placement import cells_read
from fsconv.torch_internals import tree_leaves

_CHUNK = 64  # candidates in one call, which bounds the memory of their gradients


class TapScores:
    """The squared norm of the weight gradient that each candidate tap would have, at a weight of zero.

    Attributes:
        scores: (candidates,), summed over the backward passes of the calls that `watch` has seen.
        input: The layer's batch in the last of those calls, or None.
    """

    def __init__(self, layer: ShapedLayer, candidates: np.ndarray) -> None:
        """`candidates` is (candidates, axes), in the offsets of the layer's shape."""
        self._layer = layer
        self._cells = cells_read(layer)[0] + (candidates - layer.shape.offsets[0]) * layer.dilation
        self.scores = np.zeros(len(candidates))
        self.input: Tensor | None = None

    def watch(self) -> RemovableHandle:
        """Scores the layer's calls until the handle is removed."""
        return self._layer.register_forward_hook(self._after_call, with_kwargs=True)

    def _after_call(self, layer: ShapedLayer, args: tuple, kwargs: dict, output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        input = tree_leaves((args, kwargs))[0]
        is_fused = isinstance(layer, FUSED)
        # A fused layer hides the gradient before its pool, so its steps are run again, one by one.
        maps = layer._convolve(functional.CONV[layer.rank], input) if is_fused else output
        x = input.detach() if input.ndim == layer.rank + 2 else input.detach()[None]
        self.input = x
        # Any tap can carry the mean of its input, so the mean says nothing about where a tap should be.
        centred = x - x.mean((0, *range(2, x.ndim)), keepdim=True)
        maps.register_hook(lambda grad: self._add(centred, grad))
        if isinstance(layer, FUSED):
            return functional.STOCK_POOL[layer.rank](maps.relu(), layer.pool)
        return output

    @torch.no_grad()
    def _add(self, x: Tensor, grad: Tensor) -> None:
        grad = grad if grad.ndim == x.ndim else grad[None]
        x = x.to(grad.dtype)  # which is lower under autocast
        for start in range(0, len(self._cells), _CHUNK):
            offsets = tuple(self._cells[start : start + _CHUNK].ravel().tolist())
            args = ops.ConvArgs(offsets, self._layer.stride, self._layer.groups)
            weight_grad, _ = ops.conv_weight_grad(x, grad, args)
            self.scores[start : start + _CHUNK] += weight_grad.float().square().sum((0, 1)).cpu().numpy()
