"""The stock ways to run a shaped layer, and the passes that are timed.

Only public names of fsconv are used here, so that an older checkout can be timed too.
"""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from timing import Call
from torch import Tensor, nn
from workloads import Workload

import fsconv

PASSES = ("forward", "input gradient", "weight gradient")
CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}  # torch has none in 1D


class Dense(nn.Module):
    """A dense convolution, or its transpose, with a masked weight. `dilation` must fit the taps."""

    def __init__(self, workload: Workload, layer: nn.Module, dilation: np.ndarray) -> None:
        super().__init__()
        frame = (np.array(workload.shape.kernel_size) - 1) // dilation + 1
        shape = fsconv.Shape(workload.cells // dilation, frame, origin=0)
        self.weight = nn.Parameter(shape.to_dense(layer.weight.detach()))
        self.bias = nn.Parameter(layer.bias.detach().clone())
        self.register_buffer("mask", shape.to_dense(torch.ones_like(layer.weight)))
        kind = "conv_transpose" if workload.transposed else "conv"
        self.conv = getattr(F, f"{kind}{len(workload.size)}d")
        self.options = {
            "stride": workload.stride,
            "padding": workload.padding,
            "dilation": dilation.tolist(),
            "groups": workload.groups,
        }

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x, self.weight * self.mask, self.bias, **self.options)


class Shifted(nn.Module):
    """A sum of matrix products, one for each tap, on shifted views of the padded input."""

    def __init__(self, workload: Workload, layer: nn.Module, layout: str) -> None:
        super().__init__()
        self.weight = nn.Parameter(layer.weight.detach().permute(2, 0, 1).contiguous())  # (taps, out, in)
        self.bias = nn.Parameter(layer.bias.detach().clone())
        self.groups = workload.groups
        self.channels_last = layout == "channels-last"
        self.size = workload.output_size
        self.per_channel = (-1, *[1] * len(self.size))
        self.pad = [pad for pad in reversed(workload.padding) for _ in ("before", "after")]
        self.views = [self._view(cell, workload.stride) for cell in workload.cells.tolist()]

    def _view(self, cell: list[int], stride: int) -> tuple:
        axes = zip(cell, self.size, strict=True)
        return (..., *(slice(start, start + (length - 1) * stride + 1, stride) for start, length in axes))

    def _product(self, x: Tensor, weight: Tensor) -> Tensor:
        if weight.shape == (self.groups, 1):  # depthwise
            return x * weight.view(self.per_channel)
        if self.channels_last and self.groups == 1:
            return (x.movedim(1, -1) @ weight.T).movedim(-1, 1)
        grouped = x.flatten(2).unflatten(1, (self.groups, -1))
        return (weight.unflatten(0, (self.groups, -1)) @ grouped).flatten(1, 2).unflatten(2, self.size)

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(x, self.pad)
        taps = zip(self.views, self.weight.unbind(), strict=True)
        products = (self._product(x[view], weight) for view, weight in taps)
        first = next(products)
        total = first + self.bias.view(self.per_channel).to(first.dtype)
        for product in products:
            total.add_(product)
        return total


def stock_layers(workload: Workload, layer: nn.Module, layout: str) -> dict[str, nn.Module]:
    """Stock modules that compute what `layer` does: "masked" and, where they apply, "dilated", "shifted"."""
    frame = np.array(workload.shape.kernel_size)
    if workload.transposed:
        peers = {"masked": Dense(workload, layer, np.ones_like(frame))}
    else:
        peers = {"masked": fsconv.models.masked_twin(layer)}
    dilation = np.maximum(1, np.gcd.reduce([*workload.cells, frame - 1]))
    if dilation.max() > 1:
        peers["dilated"] = Dense(workload, layer, dilation)
    if layout == "channels-last" and len(frame) in CHANNELS_LAST:
        for peer in peers.values():
            peer.to(memory_format=CHANNELS_LAST[len(frame)])
    if not workload.transposed:
        peers["shifted"] = Shifted(workload, layer, layout)
    return peers


def layer_call(module: nn.Module, x: Tensor, passes: str = "all", autocast: bool = False) -> Call:
    """A call that runs one of PASSES, or "all" three. The weight gradient includes the bias gradient.

    It changes which of the module's parameters need gradients, so each call needs a module of its own.
    """
    module.requires_grad_(passes in ("weight gradient", "all"))
    x = x.detach().requires_grad_(passes in ("input gradient", "all"))
    leaves = [leaf for leaf in itertools.chain([x], module.parameters()) if leaf.requires_grad]

    def forward() -> Tensor:
        return module(x)

    if autocast:
        forward = torch.autocast(x.device.type, torch.bfloat16)(forward)
    if passes == "forward":
        return forward
    if passes != "all":
        out = forward()
        grad = torch.randn_like(out)
        return lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True)

    grads: list[Tensor] = []  # made in the first call, which spares a slow peer one more forward pass

    def all_passes() -> object:
        out = forward()
        if not grads:
            grads.append(torch.randn_like(out))
        return torch.autograd.grad(out, leaves, grads)

    return all_passes


def check_same(name: str, ours: Tensor, theirs: Tensor) -> None:
    """Refuse to time a peer that computes something else. This is no test of accuracy."""
    exact = ours.is_cpu and ours.dtype == theirs.dtype == torch.float32  # a GPU may use TF32
    error = (ours - theirs).norm(dtype=torch.float32) / ours.norm(dtype=torch.float32)
    if not error < (1e-5 if exact else 0.1):
        raise AssertionError(f"{name}: the outputs differ by {error:.1e} of their norm")


def tiny_calls(batch: int, passes: str, device: str = "cpu") -> dict[str, Call]:
    """Calls on (batch, 4, 8, 8) with almost no arithmetic. `passes` is "forward", "recorded" or "all"."""
    shape = fsconv.shapes.cross(3)
    x = torch.randn(batch, 4, 8, 8, device=device, requires_grad=passes == "all")
    bias = torch.randn(4, device=device)
    weight = torch.randn(4, 4, len(shape), device=device, requires_grad=passes != "forward")
    dense = shape.to_dense(weight).detach().requires_grad_(passes != "forward")
    mask = shape.to_dense(torch.ones_like(weight))
    forwards = {
        "ours": lambda: fsconv.conv2d(x, weight, shape, bias, padding=1),
        "masked": lambda: F.conv2d(x, dense * mask, bias, padding=1),
        "bare": lambda: F.conv2d(x, dense, bias, padding=1),
    }
    if passes != "all":
        return forwards
    grad = torch.randn_like(x)

    def with_backward(name: str) -> Call:
        leaves = [x, weight if name == "ours" else dense]
        return lambda: torch.autograd.grad(forwards[name](), leaves, grad)

    return {name: with_backward(name) for name in forwards}
