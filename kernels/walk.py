"""The forward pass and the input gradient as one problem: a walk over positions, a weight and an output."""

from functools import lru_cache
from itertools import accumulate, product
from math import prod
from typing import NamedTuple

from fsconv.shape import Ints

from .plan import View

LISTED_PHASES = 64  # up to here a phase without taps gets programs too, which store just the bias


class Walk(NamedTuple):
    """Position q of a phase reads `q * stride + offset` for its taps and goes to `q * step + origin`."""

    offsets: tuple[Ints, ...]  # sorted by phase
    stride: Ints
    step: Ints
    origins: tuple[Ints, ...]  # one per phase
    bounds: Ints  # where each phase's taps start, and the last one's end
    order: Ints  # each tap's place in the weight


def forward_walk(offsets: tuple[Ints, ...], stride: Ints) -> Walk:
    rank, count = len(stride), len(offsets)
    return Walk(offsets, stride, (1,) * rank, ((0,) * rank,), (0, count), tuple(range(count)))


@lru_cache(maxsize=1024)
def backward_walk(offsets: tuple[Ints, ...], stride: Ints) -> Walk:
    """Input `q * stride + r` hears only from taps with `offset % stride == r`, at `q - offset // stride`."""
    phases: dict[Ints, list[int]] = {}
    if prod(stride) <= LISTED_PHASES:
        phases = {origin: [] for origin in product(*map(range, stride))}
    for tap, offset in enumerate(offsets):
        phases.setdefault(tuple(o % s for o, s in zip(offset, stride, strict=True)), []).append(tap)
    order = tuple(tap for taps in phases.values() for tap in taps)
    shifts = tuple(tuple(-(o // s) for o, s in zip(offsets[tap], stride, strict=True)) for tap in order)
    bounds = (0, *accumulate(map(len, phases.values())))
    return Walk(shifts, (1,) * len(stride), stride, tuple(phases), bounds, order)


class Output(NamedTuple):
    """Where a convolution's sums go, and what is done to them first."""

    out: View
    bias: View | None = None
    pool: Ints | None = None  # with a pool, even of one cell, comes a ReLU
    positions: View | None = None


def by_groups(weight: View, groups: int, transposed: bool = False) -> View:
    """A weight (C_out, C_in / groups, taps) as (outputs, inputs, taps, groups), for one direction."""
    sizes = [weight.sizes[0] // groups, *weight.sizes[1:], groups]
    strides = [*weight.strides, sizes[0] * weight.strides[0]]
    if transposed:
        sizes[:2], strides[:2] = sizes[1::-1], strides[1::-1]
    # The strides become constants of the kernel, and those of unit axes mean nothing.
    steps = tuple(stride * (size > 1) for size, stride in zip(sizes, strides, strict=True))
    return weight._replace(sizes=tuple(sizes), strides=steps)
