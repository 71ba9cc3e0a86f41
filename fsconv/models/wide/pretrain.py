"""Kernels from unlabelled images: random patches, whitened PCA and a zero-bias autoencoder.

Patches are cut afresh on every pass, so memory does not grow with their number, but for their positions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsconv.extras import require
from fsconv.modules import as_shape
from fsconv.shape import Shape

if TYPE_CHECKING:
    from PIL.Image import Image

THRESHOLD = 1.0
MAX_PATCH = 30_000  # channels x taps; whitening holds several matrices of this side
# The share of a patch's dimensions that whitening keeps. The paper keeps 65% to 72%.
KEPT_SHARE = 0.65
# Components this far below the first are rounding noise, such as the colours of grey photographs.
_RANK_TOLERANCE = 1e-6
_PICTURE_SIDE = 800  # smaller pictures are magnified toward this


@dataclass(frozen=True)
class Kernels:
    """Filters on `shape`: weight (K, C, taps), and the bias (K,) that centres each one's response."""

    weight: Tensor
    bias: Tensor
    shape: Shape

    def __len__(self) -> int:
        return len(self.weight)

    def split(self, size: int) -> list[Kernels]:
        """Consecutive sets of `size` kernels, one for each model of an ensemble."""
        if size < 1 or len(self) % size:
            raise ValueError(f"{len(self)} kernels do not divide into sets of {size}")
        pairs = zip(self.weight.split(size), self.bias.split(size), strict=True)
        return [Kernels(weight, bias, self.shape) for weight, bias in pairs]

    def for_standardized(self, mean: np.ndarray, std: np.ndarray) -> Kernels:
        """The kernels that respond to `(pixels - mean) / std`, each (C,), as these do to the pixels."""
        shift, scale = (self.weight.new_tensor(values)[:, None] for values in (mean, std))
        return Kernels(self.weight * scale, self.bias + (self.weight * shift).sum((1, 2)), self.shape)

    def picture(self) -> Image:
        """A grid of grey or RGB kernels, each at full contrast, with zero as mid-grey."""
        require("plots")
        from PIL.Image import Resampling, fromarray

        if (channels := self.weight.shape[1]) not in (1, 3):
            raise ValueError(f"a picture needs kernels of 1 or 3 channels, not {channels}")
        dense = self.shape.to_dense(self.weight.detach().cpu().float())
        dense = 0.5 + 0.5 * dense / dense.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-30)
        columns = math.ceil(math.sqrt(len(self)))
        cells = F.pad(dense, (0, 1, 0, 1, 0, 0, 0, -len(self) % columns), value=1.0)
        grid = cells.unflatten(0, (-1, columns)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
        picture = fromarray((255 * grid[:-1, :-1]).round().byte().squeeze(2).numpy())
        zoom = max(1, _PICTURE_SIDE // max(picture.size))
        return picture.resize((zoom * picture.width, zoom * picture.height), Resampling.NEAREST)


class Patches:
    """`count` random patches of images (C, H, W). Each pass gives the same ones, as rows of C x taps."""

    def __init__(self, images: Sequence[np.ndarray], shape: Shape, count: int, seed: int = 0) -> None:
        if not len(images):
            raise ValueError("pre-training needs at least one image")
        sizes = [image.shape for image in images]
        for index, size in enumerate(sizes):
            if len(size) != 3 or size[0] != sizes[0][0] or min(np.subtract(size[1:], shape.kernel_size)) < 0:
                raise ValueError(
                    f"image {index} is {size}: each must be (channels, height, width), with the same "
                    f"channels, and no smaller than the kernel, {shape.kernel_size}"
                )
        self.images = images
        self.shape = shape
        self.channels = sizes[0][0]
        self.random = np.random.default_rng(seed)
        chosen = self.random.integers(len(images), size=count)
        room = np.array(sizes, np.int64)[:, 1:] - np.array(shape.kernel_size, np.int64) + 1
        # A row for each patch: its image, top and left.
        self.places = np.column_stack([chosen, self.random.integers(room[chosen])])

    def batches(self, size: int, device: torch.device | str = "cpu") -> Iterator[Tensor]:
        """One pass, in a new order."""
        height, width = self.shape.kernel_size
        self.places = self.random.permutation(self.places)
        for start in range(0, len(self.places), size):
            places = self.places[start : start + size].tolist()
            frames = np.stack([self.images[i][:, y : y + height, x : x + width] for i, y, x in places])
            yield self.shape.from_dense(torch.from_numpy(frames).to(device)).flatten(1).float()


def whitening(batches: Iterator[Tensor], dimensions: int) -> tuple[Tensor, Tensor]:
    """The mean (D,) of rows (n, D), and the (dimensions, D) map to their unit-variance principal components.

    Fewer components come back where the rows span fewer.
    """
    first = next(batches)
    # Products about a rough mean keep float32 accurate; their totals are float64.
    shift = first.mean(0)
    count = len(first)
    total = (first - shift).sum(0).double()
    products = _products(first - shift).double()
    for batch in batches:
        batch = batch - shift
        count += len(batch)
        total += batch.sum(0)
        products += _products(batch)
    mean = total / count
    if not products.isfinite().all():
        raise ValueError("the images hold NaN or infinite values")
    variances, axes = torch.linalg.eigh(products / count - torch.outer(mean, mean))
    kept = min(dimensions, int((variances > _RANK_TOLERANCE * variances[-1]).sum()))
    if not kept:
        raise ValueError("all patches are the same, so there is nothing to learn kernels from")
    components = (axes[:, -kept:] / variances[-kept:].sqrt()).T.flip(0)  # the largest variance first
    return (shift + mean).float(), components.float()


def _products(rows: Tensor) -> Tensor:
    return rows.T @ rows


def reconstruction_loss(units: Tensor, rows: Tensor) -> Tensor:
    """The zero-bias autoencoder's squared error per value, for tied weights (units, D) and rows (n, D)."""
    code = F.threshold(rows @ units.T, THRESHOLD, 0.0)
    return F.mse_loss(code @ units, rows)


def pretrain(
    images: Sequence[np.ndarray],
    kernel_size: int | tuple[int, int] | Shape = 32,
    units: int = 4096,
    *,
    patches: int = 1_000_000,
    dimensions: int | None = None,
    epochs: int = 5,
    batch_size: int = 500,
    seed: int = 0,
    device: torch.device | str = "cpu",
    report: Callable[[float], object] = lambda done: None,
) -> Kernels:
    """Learn `units` kernels from images (C, H, W) of any sizes, which may be memory-mapped.

    The kernels apply to pixels on the scale of `images`. Over the patches, each one's response has
    mean 0 and variance 1.

    Args:
        images: Arrays with equally many channels.
        kernel_size: A 2D `Shape`, or an int or tuple for the full box.
        units: The number of the autoencoder's hidden units, each of which becomes a kernel.
        patches: The number of random patches to learn from.
        dimensions: The number of principal components to keep; by default 65% of a patch's values.
        epochs: The autoencoder's passes over the patches.
        batch_size: The patches in one step.
        seed: Fixes the patches and the initial weights.
        device: Where to compute. The result is on the CPU.
        report: Called after each step with the share of the steps that are done.
    """
    if min(units, epochs, batch_size, patches, 1 if dimensions is None else dimensions) < 1:
        raise ValueError("units, patches, dimensions, epochs and batch_size must be at least 1")
    shape = as_shape(kernel_size, 2)
    if shape.ndim != 2:
        raise ValueError(f"images need a 2D kernel, not a {shape.ndim}D one")
    sample = Patches(images, shape, patches, seed)
    if (values := sample.channels * len(shape)) > MAX_PATCH:
        raise ValueError(f"a patch has {values:,} values, channels x taps; the limit is {MAX_PATCH:,}")
    dimensions = dimensions or math.ceil(KEPT_SHARE * values)
    mean, whiten = whitening(sample.batches(4096, device), dimensions)

    weight = torch.randn(units, len(whiten), generator=torch.Generator().manual_seed(seed))
    # At this length about one unit in twenty passes the threshold, so all get a gradient from the start.
    weight = (0.6 * F.normalize(weight, dim=1)).to(device).requires_grad_()
    optimizer = torch.optim.Adam([weight], lr=0.1 / math.sqrt(len(whiten)))
    steps = epochs * math.ceil(patches / batch_size)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    with torch.enable_grad():
        for _ in range(epochs):
            for batch in sample.batches(batch_size, device):
                optimizer.zero_grad()
                reconstruction_loss(weight, (batch - mean) @ whiten.T).backward()
                optimizer.step()
                schedule.step()
                report(schedule.last_epoch / steps)

    kernels = F.normalize(weight.detach(), dim=1) @ whiten
    return Kernels(kernels.unflatten(1, (sample.channels, -1)).cpu(), -(kernels @ mean).cpu(), shape)
