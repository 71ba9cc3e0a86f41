"""Random layers, and their stock twins in float64. Small integers make every sum exact."""

import math
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import fsconv
from fsconv import backends
from fsconv.backends import cpu

LAYOUTS = ["contiguous", "channels_last", "permuted", "sliced", "expanded", "misaligned"]
BACKENDS = [
    "reference",
    *cpu.instruction_sets(),
    pytest.param("triton", marks=pytest.mark.skipif(not find_spec("triton"), reason="no triton")),
]
ON_GPU = torch.cuda.is_available()
HAS_HALO = find_spec("triton") and (not ON_GPU or torch.cuda.get_device_capability() == (9, 0))
needs_halo = pytest.mark.skipif(not HAS_HALO, reason="needs Triton, and Hopper or no GPU")


@contextmanager
def gpu_kernels(halo):
    """Either the Triton kernels alone, or the halo kernels wherever they can serve, however small the maps.

    Without a GPU, the former run in Triton's interpreter and the latter in the emulator.
    """
    import fake_gpu

    from fsconv.backends import gpu
    from fsconv.kernels import halo_layout

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(halo_layout, "MIN_FILL", 0))
        if ON_GPU:
            machine = gpu._machine(0)._replace(halo_dtypes=fake_gpu.HALO_DTYPES if halo else ())
            stack.enter_context(mock.patch.object(gpu, "_machine", lambda device: machine))
        elif halo:
            stack.enter_context(fake_gpu.emulating())
        gpu._loaded_plan.cache_clear()
        stack.callback(gpu._loaded_plan.cache_clear)
        yield "cuda" if ON_GPU else "cpu"


@contextmanager
def running_on(backend):
    """Forces a back end or an instruction set, and gives the device to use."""
    if backend in ("triton", "halo"):
        with backends.use("triton"), gpu_kernels(halo=backend == "halo") as device:
            yield device
        return
    before = cpu.instruction_set()
    native = backend in cpu.instruction_sets()
    cpu.set_instruction_set(backend if native else before)
    try:
        with backends.use("cpu" if native else backend):
            yield "cpu"
    finally:
        cpu.set_instruction_set(before)


@contextmanager
def num_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def laid_out(tensor, layout):
    """A tensor of the same size with other strides; only "expanded" changes the values."""
    if layout == "channels_last" and tensor.ndim > 2:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "permuted":
        backwards = tuple(reversed(range(tensor.ndim)))
        return tensor.permute(backwards).contiguous().permute(backwards)
    if layout == "sliced":
        roomy = tensor.new_full((*tensor.shape[:-1], 2 * tensor.shape[-1] + 1), math.nan)
        return roomy[..., 1::2].copy_(tensor)
    if layout == "expanded":
        return tensor[..., :1].expand(tensor.shape)
    if layout == "misaligned":
        return tensor.new_full((tensor.numel() + 1,), math.nan)[1:].view(tensor.shape).copy_(tensor)
    return tensor


@dataclass
class Layer:
    shape: fsconv.Shape
    batch: int
    size: tuple
    in_channels: int
    out_channels: int
    options: dict  # stride, padding, dilation, groups, and output_padding if transposed
    bias: bool
    layouts: tuple  # of the input, the weight and the gradient
    seed: int

    @property
    def name(self):
        return f"conv{'_transpose' * ('output_padding' in self.options)}{self.shape.ndim}d"

    def ours(self, x, weight, bias):
        return getattr(fsconv, self.name)(x, weight, self.shape, bias, **self.options)

    def stock(self, x, weight, bias):
        return getattr(F, self.name)(x, self.shape.to_dense(weight), bias, **self.options)

    def integers(self, size, layout, dtype, device):
        generator = torch.Generator().manual_seed(self.seed + math.prod(size))
        return laid_out(torch.randint(-2, 3, size, generator=generator).to(device, dtype), layout)

    def operands(self, dtype=torch.float32, device="cpu"):
        whole, split = self.out_channels, self.in_channels
        if "transpose" in self.name:
            whole, split = split, whole
        weight_size = (whole, split // self.options["groups"], len(self.shape))
        return (
            self.integers((self.batch, self.in_channels, *self.size), self.layouts[0], dtype, device),
            self.integers(weight_size, self.layouts[1], dtype, device),
            self.integers((self.out_channels,), self.layouts[1], dtype, device) if self.bias else None,
        )


def with_gradients(function, operands, make_grad):
    """The output, and then the gradient of each operand."""
    leaves = [None if t is None else t.detach().requires_grad_() for t in operands]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, [t for t in leaves if t is not None], make_grad(out))


def assert_matches(layer, ours, stock, dtype, device):
    """Outputs and gradients equal those of `stock` in float64, once rounded to `dtype`."""

    def grad(out):
        return layer.integers(out.shape, layer.layouts[2], out.dtype, out.device)

    got = with_gradients(ours, layer.operands(dtype, device), grad)
    expected = with_gradients(stock, layer.operands(torch.float64), grad)
    for name, a, b in zip(("output", "input", "weight", "bias"), got, expected, strict=False):
        torch.testing.assert_close(a.cpu(), b.to(dtype), rtol=0, atol=0, msg=lambda m, n=name: f"{n}: {m}")


@st.composite
def layers(draw, **kinds):
    """Sizes come from one drawn seed, since hypothesis alone favours the smallest."""
    return random_layer(draw(st.integers(0, 2**31)), **kinds)


def random_layer(seed, transposed=False, small=False, halo=False):
    """With `halo`, a layer that the halo kernels take: 1D or 2D, wide, ungrouped and unstrided."""
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    rank = pick(1, 2, 2, 2 if halo else 3)
    frame = rng.integers(1, (10, 6, 4)[rank - 1], rank)
    mask = rng.random(frame) < pick(0.2, 0.5, 1)
    mask.flat[rng.integers(mask.size)] = True
    ordered = fsconv.Shape.from_mask(mask)
    shape = fsconv.Shape(rng.permutation(ordered.offsets), ordered.kernel_size)
    stride = [pick(1, 1, 1, 2, 3) for _ in frame]
    dilation = [pick(1, 1, 2) for _ in frame]
    padding = [int(rng.integers(k + 1)) for k in frame]
    span = (frame - 1) * dilation + 1
    least = np.maximum(1, 2 * np.array(padding) - span + 2 if transposed else span - 2 * np.array(padding))
    size = least + rng.integers(0, ((20, 6, 3) if small else (200, 18, 7))[rank - 1], rank)
    groups = pick(1, 1, 1, 2, 3, 8, 19)
    widths = (
        (1, 2, 3, 4, 8) if groups > 3 else (1, 2, 3, 4, 8, 16, 17, 32) if small else (1, 3, 4, 8, 17, 32, 70)
    )
    if halo:
        stride, groups = [1] * rank, 1
        widths = (5, 8, 17, 32, 64) if small else (8, 19, 32, 64, 128, 136, 256)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        options["output_padding"] = [int(rng.integers(s)) for s in stride]
    layouts = tuple(pick(*LAYOUTS, "contiguous", "channels_last") for _ in range(3))
    in_channels, out_channels = groups * pick(*widths), groups * pick(*widths)
    batch, bias = pick(1, 2, 3), pick(True, False)
    return Layer(shape, batch, tuple(size.tolist()), in_channels, out_channels, options, bias, layouts, seed)
