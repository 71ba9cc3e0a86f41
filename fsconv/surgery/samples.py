"""Users' samples as batches for their model, and the correlation of what reaches its first convolution."""

import itertools
import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset

from fsconv.shape import Ints, per_axis
from fsconv.shaping import Correlation, categorical_correlation, correlation
from fsconv.shaping.correlations import MAX_CATEGORIES
from fsconv.surgery.trace import Visit, input_of, trace

_BATCH = 16
_MAX_SUMS = 2**21  # lags times channels, up to which the radius is chosen freely
# The axes that an item may lack: none, the batch's, the channels', or both.
_FORMS = ((...,), (None,), (slice(None), None), (None, None))


def follow(model: nn.Module, samples: Any) -> tuple[list[Visit], Iterator[Tensor]]:
    """The model's convs as the first samples pass through them, and all samples as batches."""
    batched = isinstance(samples, (Tensor, np.ndarray)) or getattr(samples, "batch_sampler", None) is not None
    items = _tensors(samples, next(model.parameters()))
    if (first := next(items, None)) is None:
        raise ValueError("there are no samples")
    failures = []
    for form in _FORMS[::2] if batched else _FORMS:
        try:
            return trace(model, first[form][:2]), (item[form] for item in itertools.chain([first], items))
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            failures.append(error)
    raise ValueError(
        f"the model does not run on samples of size {tuple(first.shape)}, with or without batch and channel "
        f"axes: {failures[0]}"
    ) from failures[0]


def correlate(
    model: nn.Module, visits: Sequence[Visit], batches: Iterable[Tensor], radius: Any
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
        known = (_codes(x) >= 0).sum()
        categorical = 2 <= channels <= MAX_CATEGORIES and known > 0.5 * x.ne(0).any(1).sum()
        wanted = _radius_for(steps, channels**2 if categorical else channels) if radius is None else radius
        wanted = per_axis(wanted, len(largest), "radius", minimum=0)
        every = itertools.chain([x], stream)
        if categorical:
            corr = categorical_correlation((codes for x in every for codes in _codes(x)), wanted, channels)
        else:
            corr = correlation((sample for x in every for sample in x), wanted, multichannel=True)
    finally:
        stream.close()
    reach = np.minimum(wanted, largest - 1)
    if radius is None:
        # Past half a sample a lag rests on the samples' ends, where a few loud ones outrank the neighbours.
        trusted = np.minimum(reach, largest // 2)
        # The window ends where a pooled lag does: a tone would not cancel over only part of its cells.
        reach = np.minimum(reach, np.maximum((trusted + 1) // steps * steps - 1, steps))
    window = tuple(slice(r - k, r + k + 1) for r, k in zip(wanted, reach, strict=True))
    return Correlation(corr.values[window], corr.pairs[window], corr.known[window]), tuple(largest.tolist())


def _codes(x: Tensor) -> Tensor:
    """(N, K, *size) -> (N, *size): which channel is hot, or -1 where not exactly one is 1 and the rest 0."""
    hot = x == 1
    index = torch.arange(x.shape[1]).view(-1, *[1] * (x.ndim - 2))
    return torch.where(hot.any(1) & (x.count_nonzero(1) == 1), (hot * index).sum(1), -1)


def _radius_for(steps: np.ndarray, planes: int) -> list[int]:
    """Eight taps to either side in the layer whose taps are `steps` apart, and at least 32 cells."""
    radius = np.maximum(9 * steps - 1, 32).tolist()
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
