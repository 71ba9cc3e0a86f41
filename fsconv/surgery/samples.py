"""Users' samples as batches for their model, and the correlation of what reaches its first convolution."""

import itertools
import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fsconv.shape import Ints, per_axis
from fsconv.shaping import Correlation, categorical_correlation, correlation
from fsconv.shaping.correlations import MAX_CATEGORIES
from fsconv.surgery.trace import Visit, input_of, trace
from fsconv.torch_internals import tree_leaves

_BATCH = 16
_MAX_KEPT = 2**24  # values of the samples that are kept for a second look
_CAUSAL_RADIUS = 256  # the least by default for a series: the reach of three or four dilated layers
_MAX_SUMS = 2**21  # lags times channels, up to which the radius is chosen freely
# Indices that add the axes which an item of the samples may lack.
_ADD_NOTHING = (...,)
_ADD_BATCH_AXIS = (None,)
_ADD_CHANNEL_AXIS = (slice(None), None)
_ADD_BOTH_AXES = (None, None)
_ITEM_FORMS = (_ADD_NOTHING, _ADD_BATCH_AXIS, _ADD_CHANNEL_AXIS, _ADD_BOTH_AXES)
_BATCH_FORMS = (_ADD_NOTHING, _ADD_CHANNEL_AXIS)


def trace_samples(model: nn.Module, samples: Any) -> tuple[list[Visit], Iterator[Tensor]]:
    """The model's convs as the first samples pass through them, and all samples as batches."""
    batched = isinstance(samples, (Tensor, np.ndarray)) or getattr(samples, "batch_sampler", None) is not None
    items = _tensors(samples, next(model.parameters()))
    if (first := next(items, None)) is None:
        raise ValueError("there are no samples")
    failures = []
    for form in _BATCH_FORMS if batched else _ITEM_FORMS:
        try:
            visits = trace(model, partial(model, first[form][:2]))
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            failures.append(error)
        else:
            return visits, (item[form] for item in itertools.chain([first], items))
    raise ValueError(
        f"the model does not run on samples of size {tuple(first.shape)}, with or without batch and channel "
        f"axes: {failures[0]}"
    ) from failures[0]


def keeping_some(batches: Iterable[Tensor], kept: list[Tensor]) -> Iterator[Tensor]:
    """Passes the batches on, and fills `kept` with evenly spaced ones, in bounded memory."""
    spacing = 1
    values = 0
    for index, batch in enumerate(batches):
        if index % spacing == 0 and batch.numel():
            kept.append(batch.clone())
            values += batch.numel()
        while values > _MAX_KEPT and len(kept) > 1:
            del kept[1::2]
            spacing *= 2
            values = sum(batch.numel() for batch in kept)
        yield batch


def correlate_inputs(
    model: nn.Module, visits: Sequence[Visit], batches: Iterable[Tensor], radius: Any, is_causal: bool
) -> tuple[Correlation, Ints]:
    """The correlation of the first conv's inputs, and their largest size. One-hot channels are categories."""
    first = visits[0]
    steps = np.max([visit.step for visit in visits if max(visit.layer.kernel_size) > 1], axis=0)
    largest = np.array(first.size)
    unpadded = [slice(max(before, 0), -after if after > 0 else None) for before, after in first.padded]

    def inputs() -> Generator[Tensor, None, None]:
        with input_of(model, first.layer) as run:
            for batch in batches:
                x = run(batch)[(..., *unpadded)].cpu()
                np.maximum(largest, x.shape[2:], out=largest)
                yield x

    stream = inputs()
    try:
        x = next(stream)
        channels = x.shape[1]
        categorical = _is_one_hot(x)
        wanted = radius
        if wanted is None:
            least = _CAUSAL_RADIUS if is_causal and len(steps) == 1 else 32
            wanted = _default_radius(steps, channels**2 if categorical else channels, least)
        wanted = per_axis(wanted, len(largest), "radius", minimum=0)
        all_inputs = itertools.chain([x], stream)
        if categorical:
            corr = categorical_correlation(
                (codes for x in all_inputs for codes in _codes(x)), wanted, channels
            )
        else:
            corr = correlation((sample for x in all_inputs for sample in x), wanted, multichannel=True)
    finally:
        stream.close()
    reach = np.minimum(wanted, largest - 1)
    if radius is None:
        # Past half a sample a lag rests on the samples' ends, where a few loud ones outrank the neighbours.
        trusted = np.minimum(reach, largest // 2)
        # The lags end where a pooled lag does: a tone would not cancel over only part of its cells.
        reach = np.minimum(reach, np.maximum((trusted + 1) // steps * steps - 1, steps))
    kept = tuple(slice(centre - lags, centre + lags + 1) for centre, lags in zip(wanted, reach, strict=True))
    return Correlation(corr.values[kept], corr.pairs[kept], corr.known[kept]), tuple(largest.tolist())


def _is_one_hot(x: Tensor) -> bool:
    """Whether most positions of (N, K, *size) that are not all zero hold a single 1."""
    one_hot_positions = (_codes(x) >= 0).sum()
    filled_positions = x.ne(0).any(1).sum()
    return 2 <= x.shape[1] <= MAX_CATEGORIES and bool(one_hot_positions > 0.5 * filled_positions)


def _codes(x: Tensor) -> Tensor:
    """(N, K, *size) -> (N, *size): which channel is hot, or -1 where not exactly one is 1 and the rest 0."""
    hot = x == 1
    index = torch.arange(x.shape[1]).view(-1, *[1] * (x.ndim - 2))
    return torch.where(hot.any(1) & (x.count_nonzero(1) == 1), (hot * index).sum(1), -1)


def _default_radius(steps: np.ndarray, planes: int, least: int) -> list[int]:
    """Eight taps to either side in the layer whose taps are `steps` apart, and at least `least` cells."""
    radius = np.maximum(9 * steps - 1, least).tolist()
    while math.prod(2 * r + 1 for r in radius) * planes > _MAX_SUMS and any(radius):
        axis = int(np.argmax(radius / steps))
        radius[axis] = radius[axis] * 3 // 4
    return radius


def _tensors(samples: Any, parameter: Tensor) -> Iterator[Tensor]:
    """Each item's first array, on the model's device and, if it holds floats, in the model's dtype."""
    if isinstance(samples, (Tensor, np.ndarray)):
        whole = samples
        samples = (whole[i : i + _BATCH] for i in range(0, len(whole), _BATCH))
    elif isinstance(samples, Dataset):
        samples = DataLoader(samples, batch_size=None)
    elif isinstance(samples, (str, bytes)) or not isinstance(samples, Iterable):
        raise TypeError(
            f"samples must be a tensor, an iterable or a DataLoader; got {type(samples).__name__}"
        )
    for i, item in enumerate(samples):
        arrays = [leaf for leaf in tree_leaves(item) if isinstance(leaf, (Tensor, np.ndarray))]
        if not arrays:
            raise TypeError(f"item {i} of the samples holds no tensor or array; got {type(item).__name__}")
        x = arrays[0] if isinstance(arrays[0], Tensor) else torch.from_numpy(arrays[0].copy())
        yield x.to(parameter.device, parameter.dtype if x.is_floating_point() else x.dtype)
