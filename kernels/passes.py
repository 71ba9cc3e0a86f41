"""The planner of each pass. It takes the arguments that `base.Backend` names, with views for tensors."""

from math import prod

from fsconv.backends.geometry import Geometry
from fsconv.shape import Ints

from . import halo_conv, halo_weight_grad
from .forward import plan_conv
from .plan import Plan, View
from .pool import plan_unpool
from .walk import Output, Walk, backward_walk, by_groups, forward_walk
from .weight_grad import plan_weight_grad


def forward(plan: Plan, x: View, weight: View, bias: View | None, out: View, geometry: Geometry) -> None:
    walk = forward_walk(geometry.offsets, geometry.stride)
    _convolve(plan, x, by_groups(weight, geometry.groups), walk, Output(out, bias))


def input_grad(
    plan: Plan, grad: View, weight: View, bias: View | None, out: View, geometry: Geometry
) -> None:
    walk = backward_walk(geometry.offsets, geometry.stride)
    _convolve(plan, grad, by_groups(weight, geometry.groups, transposed=True), walk, Output(out, bias))


def weight_grad(plan: Plan, x: View, grad: View, weight: View, bias: View, geometry: Geometry) -> None:
    if not halo_weight_grad.try_plan(plan, x, grad, weight, bias, geometry):
        plan_weight_grad(plan, x, grad, weight, bias, geometry.offsets, geometry.stride)


def forward_pool(
    plan: Plan,
    x: View,
    weight: View,
    bias: View | None,
    out: View,
    positions: View,
    geometry: Geometry,
    pool: Ints,
) -> None:
    walk = forward_walk(geometry.offsets, geometry.stride)
    output = Output(out, bias, pool, positions if prod(pool) > 1 else None)
    _convolve(plan, x, by_groups(weight, geometry.groups), walk, output)


def unpool(plan: Plan, grad: View, out: View, positions: View, full: View, pool: Ints) -> None:
    plan_unpool(plan, grad, positions if prod(pool) > 1 else out, full, pool)


def _convolve(plan: Plan, x: View, weight: View, walk: Walk, output: Output) -> None:
    if not halo_conv.try_plan(plan, x, weight, walk, output):
        plan_conv(plan, x, weight, walk, output)
