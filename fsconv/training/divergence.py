"""Whether training has left a network that is of no use.

The training loss alone cannot tell: it is measured before each step, and it is small again once a huge step
has silenced every unit.
"""

from collections.abc import Sequence

import numpy as np
import torch

from fsconv.data.dataset import Segment
from fsconv.training.batches import Windows
from fsconv.training.model import Model

SAMPLE = 64  # training windows on which the network is tried
BLOWN_UP = 10  # times the loss of guessing
ONE_SPREAD_OFF = 0.5  # the loss of a value that is missed by the spread of the training values


def has_diverged(model: Model, segments: Sequence[Segment], epoch_losses: Sequence[float]) -> bool:
    """Whether the loss of `model`'s one network has blown up, and has not come back below a constant's."""
    if not all(parameter.isfinite().all() for parameter in model.nets[0].parameters()):
        return True
    windows = Windows(model.pipeline, segments)
    sample = windows.pick(np.random.default_rng(0).permutation(len(windows))[:SAMPLE])
    logits = model.window_logits(sample)
    loss = model.loss(logits, sample)
    guessing = model.loss(torch.zeros_like(logits), sample)
    if model.output == "value":  # a few large values may make all of the loss, and the sample may lack them
        guessing = max(guessing, model.loss(torch.zeros(len(windows), 1), windows), ONE_SPREAD_OFF)
    limit = BLOWN_UP * guessing
    if not loss <= limit:  # true of NaN too
        return True
    blew_up = not all(epoch_loss <= limit for epoch_loss in epoch_losses)
    constant_answer = logits.mean(0).expand_as(logits)
    return blew_up and loss > 0.99 * model.loss(constant_answer, sample)
