"""Whether training has left a network that is of no use.

The training loss alone cannot tell: it is measured before each step, and it is small again once a huge step
has silenced every unit.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from fsconv.data.dataset import Segment
from fsconv.training.batches import Windows
from fsconv.training.loop import loss_sum
from fsconv.training.model import Model

SAMPLE = 64  # training windows on which the network is tried
BATCH = 16
BLOWN_UP = 10  # times the loss of guessing


def has_diverged(model: Model, segments: Sequence[Segment], epoch_losses: Sequence[float]) -> bool:
    """Whether the loss of `model`'s one network has blown up, and has not come back below a constant's."""
    (net,), preset = model.nets, model.preset
    if not all(parameter.isfinite().all() for parameter in net.parameters()):
        return True
    windows = Windows(preset, segments, training=False)
    sample = windows.pick(np.random.default_rng(0).permutation(len(windows))[:SAMPLE])
    examples = [preset.example(segment, at, None) for segment, at in sample]
    batches = (model.inputs(examples[at : at + BATCH]) for at in range(0, len(examples), BATCH))
    with torch.no_grad():
        logits = torch.cat([preset.logits(net.eval(), batch).float().cpu() for batch in batches])
    targets = torch.from_numpy(preset.targets(sample, model.classes, model.output))

    def loss(answers: torch.Tensor) -> float:
        return loss_sum(answers, targets, model.output, 0.0).item() / len(sample)

    limit = BLOWN_UP * loss(torch.zeros_like(logits))
    if not loss(logits) <= limit:  # true of NaN too
        return True
    blew_up = not all(epoch_loss <= limit for epoch_loss in epoch_losses)
    constant_answer = logits.mean(0).expand_as(logits)
    return blew_up and loss(logits) > 0.99 * loss(constant_answer)
