"""Small layers that between them take every route through the GPU back end, and their five passes."""

import itertools
import math
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from layers import laid_out

from fsconv.backends import reference
from fsconv.backends.geometry import Geometry

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CROSS = ((-2, 0), (-1, 0), (0, -2), (0, -1), (0, 0), (0, 1), (0, 2), (1, 0), (2, 0))
STENCIL = ((-1, 0, 0), (0, -1, 0), (0, 0, -1), (0, 0, 0), (0, 0, 1), (0, 1, 0), (1, 0, 0))
LAGS = ((-24,), (-7,), (-1,), (0,))
HEXAGON = tuple(o for o in itertools.product(range(-2, 3), repeat=2) if abs(sum(o)) <= 2)
SCATTERED = tuple((tap * tap % 331 - 160,) for tap in range(150))  # too many to compile in
PASSES = ("forward", "input_grad", "weight_grad", "forward_pool", "unpool")


@dataclass(frozen=True)
class Case:
    in_channels: int
    out_channels: int
    size: tuple
    offsets: tuple = CROSS
    stride: int = 1
    groups: int = 1
    pool: int | tuple = 2
    batch: int = 2
    growth: int = 0  # of the output over the input, along each axis

    @property
    def pools(self):
        return self.pool if isinstance(self.pool, tuple) else (self.pool,) * len(self.size)

    def arguments(self, name, make):
        """Arguments of a pass; `make(size, role)` gives each tensor."""
        rank = len(self.size)
        geometry = Geometry(self.offsets, (self.stride,) * rank, self.groups)
        pool = self.pools
        x = (self.batch, self.in_channels, *self.size)
        y = (self.batch, self.out_channels, *(-(-n // self.stride) + self.growth for n in self.size))
        pooled = (*y[:2], *(n // cells for n, cells in zip(y[2:], pool, strict=True)))
        positions = pooled if max(pool) > 1 else (0,)
        weight = (self.out_channels, self.in_channels // self.groups, len(self.offsets))
        tensors = {
            "forward": [(x, "input"), (weight, "weight"), (y[1:2], "weight"), (y, "out")],
            "input_grad": [(y, "input"), (weight, "weight"), (x[1:2], "weight"), (x, "out")],
            "weight_grad": [(x, "input"), (y, "input"), (weight, "weight_out"), (y[1:2], "weight_out")],
            "forward_pool": [
                *[(x, "input"), (weight, "weight"), (y[1:2], "weight")],
                *[(pooled, "out"), (positions, "positions_out")],
            ],
            "unpool": [(pooled, "input"), (pooled, "pooled"), (positions, "positions"), (y, "out")],
        }[name]
        settings = {"forward_pool": [geometry, pool], "unpool": [pool]}.get(name, [geometry])
        return [make(size, role) for size, role in tensors] + settings


def maker(layout, dtype, device, cells=4):
    """For `Case.arguments`: the same small integers on every call, and outputs full of NaN."""
    generator = torch.Generator().manual_seed(0)
    dense = "channels_last" if layout in ("channels_last", "permuted") else "contiguous"

    def make(size, role):
        kind = torch.uint8 if role.startswith("positions") else dtype
        if device == "meta":
            tensor = torch.empty(size, dtype=kind, device=device)
        elif role.endswith("out"):
            tensor = torch.full(size, 255 if kind == torch.uint8 else math.nan, dtype=kind, device=device)
        else:
            bounds = (0, cells) if role == "positions" else (-2, 3)
            tensor = torch.randint(*bounds, size, generator=generator).to(device, kind)
        if role.startswith("weight"):
            return tensor if role == "weight_out" or layout == "channels_last" else laid_out(tensor, layout)
        return laid_out(tensor, layout if role == "input" else dense)

    return make


def assert_exact(case, layout, dtype, passes=PASSES):
    """The GPU back end gives the bits of the reference."""
    from fsconv.backends import gpu

    cells = math.prod(case.pools)
    for name in passes:
        got = case.arguments(name, maker(layout, dtype, DEVICE, cells))
        # Halves are rounded before they are pooled, and small integers are exact in float32 too.
        exact = dtype if name == "forward_pool" else torch.float64
        expected = case.arguments(name, maker(layout, exact, "cpu", cells))
        getattr(gpu, name)(*got)
        getattr(reference, name)(*expected)
        for a, b in zip(got, expected, strict=True):
            if isinstance(a, torch.Tensor):
                assert torch.equal(a.cpu(), b.to(a.dtype)), name


@contextmanager
def fp32_precision(flag):
    """Sets torch's flag for convolutions to "tf32" or "ieee"."""
    conv = torch.backends.cudnn.conv
    before, conv.fp32_precision = conv.fp32_precision, flag
    try:
        yield
    finally:
        conv.fp32_precision = before


ROUTES = {
    "matrix": Case(32, 32, (8, 6)),
    "matrix, several column blocks": Case(16, 320, (5, 3), CROSS[3:6]),
    "matrix, several parts": Case(8, 16, (700,), LAGS, pool=4),
    "odd channels": Case(11, 21, (7, 5), pool=3),
    "3D": Case(8, 16, (4, 3, 5), STENCIL),
    "strided": Case(16, 24, (9, 8), stride=2),
    "huge stride": Case(8, 8, (150,), LAGS, stride=70),
    "grouped": Case(32, 48, (6, 4), groups=2),
    "odd groups": Case(15, 18, (5, 4), groups=3, pool=1),
    "one input": Case(1, 32, (9, 8)),
    "four inputs": Case(4, 24, (40,), LAGS, pool=4),
    "three inputs, strided": Case(3, 32, (9, 7), stride=2),
    "two outputs": Case(24, 2, (8, 6)),
    "thin groups": Case(6, 30, (5, 6), groups=3),
    "depthwise": Case(40, 40, (8, 6), HEXAGON, groups=40),
    "depthwise, strided, doubling": Case(6, 12, (9, 7), stride=2, groups=6),
    "groups of three": Case(9, 6, (30,), LAGS, groups=3, pool=1),
    "one channel": Case(1, 1, (12, 11), pool=5),
    "many taps": Case(8, 8, (40,), SCATTERED, stride=2, batch=1),
    "one tap": Case(16, 16, (4, 4), ((1, -1),)),
    "largest pool": Case(8, 8, (255,), LAGS, pool=255, batch=1),
}
