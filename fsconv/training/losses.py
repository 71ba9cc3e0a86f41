"""What a network's logits stand for under each kind of output, and how they are judged."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # which loads the slow `stats` only when that is used
import torch
import torch.nn.functional as F
from torch import Tensor

from fsconv.data.dataset import Segment
from fsconv.data.errors import InputError
from fsconv.data.scores import Output


class Scale(NamedTuple):
    """The network learns `(value - centre) / spread`, so that one learning rate serves any unit."""

    centre: float = 0.0
    spread: float = 1.0

    @staticmethod
    def of(segments: Sequence[Segment]) -> "Scale":
        """The median, and the spread around it, which a few large values do not move."""
        values = np.array([segment.value for segment in segments], float)
        if values.min() == values.max():
            raise InputError(f"there is nothing to learn: every training value is {values[0]:g}")
        # The median deviation is 0 if most of the values are equal.
        spread = scipy.stats.median_abs_deviation(values, scale="normal") or values.std()
        return Scale(float(np.median(values)), float(spread))


def probabilities(logits: Tensor, output: Output) -> Tensor:
    """(..., outputs) -> (..., classes). A logit that has overflowed gives NaN, and not a certainty."""
    logits = logits.where(logits.isfinite(), torch.nan)
    if output == "value":  # which is no probability, and stays as it is
        return logits
    if output == "softmax":
        return logits.softmax(-1)
    if output == "logit":
        logits = torch.cat([-logits, logits], -1)
    return logits.sigmoid()


def loss_sum(logits: Tensor, targets: Tensor, output: Output, smoothing: float = 0.0) -> Tensor:
    """Cross-entropy, summed over the batch, of logits (N, outputs) against targets (N, classes).

    A value gets Huber's loss, so that the few large values of a measurement do not drown the rest.
    """
    if output == "value":
        return F.huber_loss(logits, targets, reduction="sum")
    if output == "softmax":
        return F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    targets = targets[:, -logits.shape[1] :] * (1 - smoothing) + smoothing / 2
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
