"""Large-kernel convolution by FFT, with untied bias, ReLU and max-pool applied tile by tile.

A tile is the response of a few images to a few kernels. Only the pooled maps and the positions of their
maxima outlive it, and the backward pass rebuilds each tile's gradient from those.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor

from fsconv.torch_internals import has_dispatch_mode, is_traced, is_transformed, needs_stock_ops

# Pixels in a tile. Each CPU thread wants its share in its own cache, and an accelerator wants few launches.
_CPU_TILE = 1 << 18  # for each thread
_ACCELERATOR_TILE = 1 << 25


class _Tiling(NamedTuple):
    fft_size: tuple[int, int]
    rows: int  # of the response, as far as the pool covers it
    columns: int
    images: list[slice]
    kernels: list[slice]


def _choose_tiling(input: Tensor, weight: Tensor, pool: int) -> _Tiling:
    images, channels, height, width = input.shape
    kernels, _, kernel_height, kernel_width = weight.shape
    # A valid convolution never reads the wrapped part of a circular one, so the input needs no margin.
    fft_size = next_fast_len(height, real=True), next_fast_len(width, real=True)
    pixels = _CPU_TILE * torch.get_num_threads() if input.is_cpu else _ACCELERATOR_TILE
    maps = max(1, pixels // (fft_size[0] * fft_size[1]))
    # A square tile reads the fewest spectra per map.
    image_step = max(1, min(images, int(maps**0.5)))
    # With few images, the kernels' own spectra would outgrow the tile.
    kernels_that_fit = max(1, 2 * maps // (image_step + channels))
    kernel_step = min(kernels, maps // image_step, kernels_that_fit)
    image_step = max(1, min(images, maps // kernel_step))
    return _Tiling(
        fft_size=fft_size,
        rows=(height - kernel_height + 1) // pool * pool,
        columns=(width - kernel_width + 1) // pool * pool,
        images=[slice(start, start + image_step) for start in range(0, images, image_step)],
        kernels=[slice(start, start + kernel_step) for start in range(0, kernels, kernel_step)],
    )


def _conjugate_spectra(kernels: Tensor, size: tuple[int, int]) -> Tensor:
    """`rfft2(kernels, s=size).conj()` without transforming the rows that are all padding."""
    rows = torch.fft.ihfft(kernels, n=size[1], norm="forward")
    return torch.fft.ifft(rows, n=size[0], dim=-2, norm="forward").contiguous()


def _mix(images: Tensor, kernels: Tensor) -> Tensor:
    """Multiply spectra (n, C, ...) and (k, C, ...) and sum over C, to (n, k, ...)."""
    mixed = images[:, None, 0] * kernels[:, 0]
    for channel in range(1, images.shape[1]):
        mixed.addcmul_(images[:, None, channel], kernels[:, channel])
    return mixed


def _forward(
    input: Tensor, weight: Tensor, bias: Tensor, pool: int, keep_positions: bool
) -> tuple[Tensor, Tensor | None]:
    """The output, and if `keep_positions` the flat position of each maximum in the covered response."""
    tiling = _choose_tiling(input, weight, pool)
    output = input.new_empty(len(input), len(weight), tiling.rows // pool, tiling.columns // pool)
    positions = torch.empty_like(output, dtype=torch.int32) if keep_positions else None
    spectra = [torch.fft.rfft2(input[images], s=tiling.fft_size) for images in tiling.images]
    for kernels in tiling.kernels:
        # The conjugate makes it a cross-correlation, like torch's. Scaling here saves a pass over each tile.
        filters = _conjugate_spectra(
            weight[kernels] / (tiling.fft_size[0] * tiling.fft_size[1]), tiling.fft_size
        )
        for images, spectrum in zip(tiling.images, spectra, strict=True):
            response = torch.fft.irfft2(_mix(spectrum, filters), s=tiling.fft_size, norm="forward")
            response = (
                response[..., : tiling.rows, : tiling.columns]
                + bias[kernels, : tiling.rows, : tiling.columns]
            )
            if positions is None:
                by_rows = response.unflatten(2, (-1, pool)).amax(3)
                output[images, kernels] = by_rows.unflatten(3, (-1, pool)).amax(4)
            else:
                pooled = F.max_pool2d(response, pool, return_indices=True)
                output[images, kernels], positions[images, kernels] = pooled
    return output.relu_(), positions


def _flat_indices(tiling: _Tiling, positions: Tensor, width: int) -> Tensor:
    """Positions (..., h, w) in the covered response as flat indices (..., h * w) into maps `width` wide."""
    flat = positions.flatten(-2).long()
    return flat + flat // tiling.columns * (width - tiling.columns)


def _bias_gradient(tiling: _Tiling, gradient: Tensor, positions: Tensor, size: torch.Size) -> Tensor:
    result = gradient.new_zeros(size)
    # One image's positions are distinct, so the sum has one order on every device.
    for values, where in zip(gradient, positions, strict=True):
        result.flatten(1).scatter_add_(1, _flat_indices(tiling, where, size[2]), values.flatten(1))
    return result


def _unpool(tiling: _Tiling, gradient: Tensor, positions: Tensor) -> Tensor:
    """The gradient of the response, (n, k, *tiling.fft_size), from that of its pooled maxima."""
    maps = gradient.new_zeros(*gradient.shape[:2], *tiling.fft_size)
    maps.flatten(2).scatter_(2, _flat_indices(tiling, positions, tiling.fft_size[1]), gradient.flatten(2))
    return maps


def _weight_gradient(
    tiling: _Tiling, gradient: Tensor, positions: Tensor, input: Tensor, like: Tensor
) -> Tensor:
    result = torch.zeros_like(like)
    spectra = [torch.fft.rfft2(input[images], s=tiling.fft_size).conj_physical_() for images in tiling.images]
    if not spectra:  # an empty batch
        return result
    for kernels in tiling.kernels:
        # Each image of a tile has its own accumulator, which leaves one reduction for the very end.
        sums = spectra[0].new_zeros(len(spectra[0]), len(like[kernels]), *spectra[0].shape[1:])
        for images, spectrum in zip(tiling.images, spectra, strict=True):
            response = torch.fft.rfft2(_unpool(tiling, gradient[images, kernels], positions[images, kernels]))
            sums[: len(spectrum)].addcmul_(response[:, :, None], spectrum[:, None])
        # `irfft2(total.conj())`, for only the rows that the kernels have.
        rows = torch.fft.fft(sums.sum(0), dim=-2)[..., : like.shape[2], :] / tiling.fft_size[0]
        result[kernels] = torch.fft.hfft(rows, n=tiling.fft_size[1], norm="forward")[..., : like.shape[3]]
    return result


def _input_gradient(
    tiling: _Tiling, gradient: Tensor, positions: Tensor, weight: Tensor, like: Tensor
) -> Tensor:
    if not tiling.images:
        return torch.zeros_like(like)
    sums = torch.fft.rfft2(torch.zeros_like(like), s=tiling.fft_size)
    for kernels in tiling.kernels:
        filters = _conjugate_spectra(weight[kernels], tiling.fft_size).conj_physical_().transpose(0, 1)
        for images in tiling.images:
            response = torch.fft.rfft2(_unpool(tiling, gradient[images, kernels], positions[images, kernels]))
            sums[images] += _mix(response, filters)
    return torch.fft.irfft2(sums, s=tiling.fft_size)[..., : like.shape[2], : like.shape[3]]


def _differentiable_gradients(
    tiling: _Tiling, gradient: Tensor, positions: Tensor, input: Tensor, weight: Tensor, bias_size: torch.Size
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of input, weight and bias by ops that autograd can follow. This holds whole responses."""
    if len(input) == 0:
        return torch.zeros_like(input), torch.zeros_like(weight), input.new_zeros(bias_size)
    response = _unpool(tiling, gradient, positions)
    spectra = torch.fft.rfft2(response)
    input_spectra = torch.einsum("nkyx,kcyx->ncyx", spectra, torch.fft.rfft2(weight, s=tiling.fft_size))
    weight_spectra = torch.einsum(
        "nkyx,ncyx->kcyx", spectra.conj(), torch.fft.rfft2(input, s=tiling.fft_size)
    )
    return (
        torch.fft.irfft2(input_spectra, s=tiling.fft_size)[..., : input.shape[2], : input.shape[3]],
        torch.fft.irfft2(weight_spectra, s=tiling.fft_size)[..., : weight.shape[2], : weight.shape[3]],
        response.sum(0)[:, : bias_size[1], : bias_size[2]],
    )


def _nan_where_covered(marked: Tensor, kernel_size: torch.Size, pool: int) -> Tensor:
    """(N, 1, *output size): NaN for each output that depends on a pixel in `marked` (N, C, H, W), else 0."""
    height, width = (side + pool - 1 for side in kernel_size)
    covered = marked.any(1, keepdim=True).unfold(2, height, pool).any(-1).unfold(3, width, pool).any(-1)
    return torch.where(covered, torch.nan, 0.0)


class _FftConvReluPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, pool: int) -> Tensor:
        output, positions = _forward(input, weight, bias, pool, keep_positions=True)
        assert positions is not None
        # The output is not saved, since the caller may change it in place. A negative position, which is
        # the complement of the true one, records that ReLU blocked the window.
        ctx.save_for_backward(input, weight, torch.where(output == 0, ~positions, positions))
        ctx.pool, ctx.bias_size = pool, bias.shape
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, positions = ctx.saved_tensors
        tiling = _choose_tiling(input, weight, ctx.pool)
        is_blocked = positions < 0
        gradient = gradient.masked_fill(is_blocked, 0)
        positions = torch.where(is_blocked, ~positions, positions)
        needs_input, needs_weight, needs_bias, _ = ctx.needs_input_grad
        if torch.is_grad_enabled():  # create_graph=True
            return *_differentiable_gradients(tiling, gradient, positions, input, weight, ctx.bias_size), None
        return (
            _input_gradient(tiling, gradient, positions, weight, input) if needs_input else None,
            _weight_gradient(tiling, gradient, positions, input, weight) if needs_weight else None,
            _bias_gradient(tiling, gradient, positions, ctx.bias_size) if needs_bias else None,
            None,
        )


@torch.compiler.disable  # tracing would unroll the loop over tiles
def fft_conv_relu_pool(input: Tensor, weight: Tensor, bias: Tensor, pool: int) -> Tensor:
    """`F.max_pool2d(F.relu(F.conv2d(input, weight) + bias), pool)`, without the full response maps.

    Half-precision tensors are computed in float32. A NaN or an infinity in the input gives NaN in the
    outputs whose kernels cover it, and in no others.

    Args:
        input: (N, C, H, W).
        weight: (K, C, h, w).
        bias: (K, H - h + 1, W - w + 1), a value for each kernel and position.
        pool: The side of the max-pool.

    Returns:
        (N, K, (H - h + 1) // pool, (W - w + 1) // pool).
    """
    if input.ndim != 4 or weight.ndim != 4 or input.shape[1] != weight.shape[1]:
        raise ValueError(
            f"expected input (N, C, H, W) and weight (K, C, h, w), not {tuple(input.shape)} and "
            f"{tuple(weight.shape)}"
        )
    if not input.is_floating_point():
        raise TypeError(f"the input must be floating point, not {input.dtype}")
    response = (len(weight), input.shape[2] - weight.shape[2] + 1, input.shape[3] - weight.shape[3] + 1)
    if bias.shape != response:
        raise ValueError(
            f"an input of {tuple(input.shape[2:])} gives responses of {response}, but the untied bias "
            f"is {tuple(bias.shape)}: it fixes the input's size"
        )
    if not 1 <= pool <= min(response[1:]):
        raise ValueError(f"a pool of {pool} does not fit responses of {response[1:]}")
    result_type = torch.promote_types(input.dtype, weight.dtype)
    working_type = torch.promote_types(result_type, torch.float32)
    input, weight, bias = (tensor.to(working_type).contiguous() for tensor in (input, weight, bias))
    if needs_stock_ops(input, weight, bias) or is_transformed(input, weight, bias):
        # A trace would fix the number of tiles, and with it the batch size.
        return F.max_pool2d(F.relu(F.conv2d(input, weight) + bias), pool).to(result_type)
    is_finite = input.detach().isfinite()
    # A graph cannot depend on the values, and asking an accelerator for them would make the host wait.
    can_look = input.is_cpu and not is_traced() and not has_dispatch_mode()
    needs_mask = not (can_look and is_finite.all())
    if needs_mask:
        input = input.where(is_finite, 0)  # the transform would spread one NaN over its whole image
    if torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad or bias.requires_grad):
        output = _FftConvReluPool.apply(input, weight, bias, pool)
    else:
        output, _ = _forward(input, weight, bias, pool, keep_positions=False)
    if needs_mask:
        output.add_(_nan_where_covered(~is_finite, weight.shape[2:], pool))
    return output.to(result_type)
