"""The three bilinear ops: the convolution, its input gradient and its weight gradient.

A kernel here allocates the outputs and calls a back end. The checks take longer than a small layer does, so
their outcome is cached.
"""

from functools import lru_cache, partial

from torch import Tensor

from fsconv import backends
from fsconv.backends.geometry import Geometry, Ints
from fsconv.backends.reference import fill_with_bias, sum_per_channel
from fsconv.ops.arguments import (
    CONV_SCHEMA,
    GEOMETRY_SCHEMA,
    ConvArgs,
    Prepared,
    TensorMeta,
    conv_output_sizes,
    dense_strides,
    empty_maps,
    geometry_of,
    meta,
    weight_grad_sizes,
)
from fsconv.ops.registry import Op


def _allocate_maps(
    transposed: bool, x: Tensor, weight: Tensor, bias: Tensor | None, args: ConvArgs
) -> Tensor:
    sizes = conv_output_sizes(meta(x), meta(weight), None if bias is None else meta(bias), args, transposed)
    return empty_maps(x, sizes, args.channels_last)


@lru_cache(maxsize=1024)
def _check_maps(
    transposed: bool, x: TensorMeta, weight: TensorMeta, bias: TensorMeta | None, args: ConvArgs
) -> Prepared:
    sizes = conv_output_sizes(x, weight, bias, args, transposed)
    return Prepared(sizes, dense_strides(sizes, args.channels_last), geometry_of(args))


def _prepare_maps(
    transposed: bool, x: Tensor, weight: Tensor, bias: Tensor | None, args: ConvArgs
) -> Prepared:
    return _check_maps(transposed, meta(x), meta(weight), None if bias is None else meta(bias), args)


def _compute_maps(transposed: bool, x: Tensor, weight: Tensor, bias: Tensor | None, args: ConvArgs) -> Tensor:
    sizes, strides, geometry = args.prepared or _prepare_maps(transposed, x, weight, bias, args)
    out = x.new_empty_strided(sizes, strides)
    if 0 in sizes or not x.numel():
        fill_with_bias(out, bias)
    elif transposed:
        backends.select(x).input_grad(x, weight, bias, out, geometry)
    else:
        backends.select(x).forward(x, weight, bias, out, geometry)
    return out


def _allocate_weight_grad(x: Tensor, grad: Tensor, args: ConvArgs) -> tuple[Tensor, Tensor]:
    sizes = weight_grad_sizes(meta(x), meta(grad), args)
    return x.new_empty(sizes), x.new_empty(sizes[0])


@lru_cache(maxsize=1024)
def _prepare_weight_grad(x: TensorMeta, grad: TensorMeta, args: ConvArgs) -> tuple[Ints, Geometry]:
    return weight_grad_sizes(x, grad, args), geometry_of(args)


def _compute_weight_grad(x: Tensor, grad: Tensor, args: ConvArgs) -> tuple[Tensor, Tensor]:
    sizes, geometry = _prepare_weight_grad(meta(x), meta(grad), args)
    weight_out, bias_out = x.new_empty(*sizes), x.new_empty(sizes[0])
    if x.numel() and grad.numel():
        backends.select(x).weight_grad(x, grad, weight_out, bias_out, geometry)
    else:
        weight_out.zero_()
        bias_out.copy_(sum_per_channel(grad))
    return weight_out, bias_out


def _maps_op(name: str, transposed: bool) -> Op:
    functions = (partial(function, transposed) for function in (_allocate_maps, _compute_maps, _prepare_maps))
    return Op(f"{name}({CONV_SCHEMA}) -> Tensor", *functions)


CONV = _maps_op("conv", transposed=False)
INPUT_GRAD = _maps_op("conv_input_grad", transposed=True)
WEIGHT_GRAD = Op(
    f"conv_weight_grad(Tensor input, Tensor grad, {GEOMETRY_SCHEMA}) -> (Tensor, Tensor)",
    _allocate_weight_grad,
    _compute_weight_grad,
)
