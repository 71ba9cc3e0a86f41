"""What a network's logits stand for under each kind of output, and how they are judged."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fsconv.data.scores import Output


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
