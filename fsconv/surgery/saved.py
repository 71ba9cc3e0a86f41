"""What autograd saves while a model is examined. It shows masks that have no name."""

import math

import torch
from torch import Tensor


class SavedTensors(torch.autograd.graph.saved_tensors_hooks):
    """A context in which autograd saves tensors of up to `limit` elements, and notes those that it reads.

    A limit keeps the weights and drops the feature maps, which an inference job may have no memory for.
    """

    def __init__(self, limit: float = math.inf) -> None:
        super().__init__(self._pack, self._unpack)
        self.limit = limit
        self.read: list[Tensor] = []

    def has_read_a_mask(self) -> bool:
        """Whether a backward pass met a constant tensor that is boolean or holds a zero."""
        constants = [tensor for tensor in self.read if not tensor.requires_grad]
        return any(tensor.dtype == torch.bool or not tensor.all() for tensor in constants)

    def _pack(self, tensor: Tensor) -> Tensor | None:
        if tensor.numel() > self.limit:
            return None
        # Detached, since a tensor that its own node holds is never freed.
        return tensor.detach().requires_grad_(tensor.requires_grad)

    def _unpack(self, tensor: Tensor | None) -> Tensor:
        if tensor is None:
            raise RuntimeError("this tensor was not kept for a backward pass")
        self.read.append(tensor)
        return tensor
