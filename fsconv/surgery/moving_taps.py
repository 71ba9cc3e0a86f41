"""One layer while its shape is refined: where it may grow taps, and which taps it drops."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsconv.shape import MAX_TAPS, per_axis
from fsconv.surgery.carrying import keep_shared_taps, packed_weight, random_positions, tap_inputs
from fsconv.surgery.placement import Placement, shape_of

CANDIDATES_PER_TAP = 16  # that are scored in one round
_TAPS_PER_TRIAL = 5  # a layer tries one new tap for every so many that it has
_MOMENT_VALUES = 2**14  # of each tap's input, from which the taps' redundancy is estimated
_RIDGE = 0.01  # as a share of the input's mean square
_MAX_WINDOW = 2**20  # offsets within the radius


class MovingTaps:
    """A shaped stand-in for a layer, which is built anew whenever its taps change.

    Attributes:
        layer: The stand-in. The original layer is never changed.
        on_trial: (taps,): whether each of its taps was grown in this round.
    """

    def __init__(self, placement: Placement, radius: Any, rng: np.random.Generator) -> None:
        self.placement = placement
        self.rng = rng
        self.count = len(placement.taps)
        self.window = _window(placement, radius)
        self.layer = placement.visit.layer
        self._rebuild(placement.taps)

    @property
    def taps(self) -> np.ndarray:
        """(taps, axes): the stand-in's offsets."""
        return np.array(self.layer.shape.offsets)

    def candidates(self) -> np.ndarray:
        """(candidates, axes): the offsets to score in this round; of a large window, a random choice."""
        count = min(CANDIDATES_PER_TAP * self.count, len(self.window))
        drawn = self.window[np.sort(self.rng.choice(len(self.window), count, replace=False))]
        taken = set(self.layer.shape.offsets)
        return drawn[[tuple(offset) not in taken for offset in drawn.tolist()]]

    def grow(self, candidates: np.ndarray, scores: np.ndarray, x: Tensor) -> None:
        """Adds the best candidates on trial, with weights of zero. `x` is a batch of the layer's input."""
        taps = list(self.taps)
        scores = scores.copy()
        for _ in range(min(math.ceil(self.count / _TAPS_PER_TRIAL), MAX_TAPS - self.count)):
            if not (scores > 0).any():
                break
            best = candidates[scores.argmax()]
            taps.append(best)
            # On smooth data a tap's neighbours score as well as it does, for the same reason.
            scores[abs(candidates - best).sum(1) <= 1] = 0
        self._rebuild(np.array(taps))
        self._precision = self._inverse_moments(x)

    @torch.no_grad()
    def prune(self) -> None:
        """Drops taps, old or new, down to the layer's own number, as Optimal Brain Surgeon does.

        A tap matters as far as its weights are large and the other taps cannot stand in for its input. The
        least of them goes, and the others take over what they can.
        """
        if len(self.taps) == self.count:
            return
        weight = packed_weight(self.layer).cpu().float().clone()
        precision = self._precision
        kept = torch.ones(len(self.taps), dtype=torch.bool)
        while kept.sum() > self.count:
            saliency = weight.square().sum((0, 1)) / precision.diagonal()
            tap = saliency.masked_fill(~kept, math.inf).argmin()
            stand_ins = precision[tap] / precision[tap, tap]
            weight -= weight[..., tap, None] * stand_ins.float()
            precision = precision - precision[:, tap, None] * stand_ins
            kept[tap] = False
        self.layer.weight.copy_(weight)
        self._rebuild(self.taps[kept.numpy()])

    def _inverse_moments(self, x: Tensor) -> Tensor:
        """(taps, taps): the inverse of the mean products of the taps' inputs, over all channels."""
        positions = random_positions(self.layer, x, max(_MOMENT_VALUES // x.shape[1], 256), self.rng)
        inputs = tap_inputs(self.layer, x, positions).flatten(0, 2).double()
        moments = inputs.T @ inputs
        moments /= moments.diagonal().mean().clamp_min(torch.finfo(moments.dtype).tiny)
        return torch.linalg.inv(moments + _RIDGE * torch.eye(len(moments)))

    def _rebuild(self, taps: np.ndarray) -> None:
        old = self.layer
        new = self.placement.new_layer(self.placement.framed(np.unique(taps, axis=0)))
        self.on_trial = ~keep_shared_taps(old, new)
        if old.bias is not None:
            with torch.no_grad():
                new.bias.copy_(old.bias)
        self.layer = new


def has_blind_spot(placement: Placement) -> bool:
    """Whether the taps surround the origin without it, as in a network that must not see its own pixel."""
    taps = set(shape_of(placement.visit.layer).offsets)
    mirrored = {tuple(-coordinate for coordinate in tap) for tap in taps}
    return taps == mirrored and (0,) * len(placement.origin) not in taps


def _window(placement: Placement, radius: Any) -> np.ndarray:
    """(offsets, axes): the offsets within the radius that keep every kind of causality that the layer has."""
    taps = placement.taps
    low, high = placement.limits(placement.visit.size)
    high = np.where(placement.causal | placement.unpadded, np.minimum(high, taps.max(0)), high)
    low = np.where(placement.reversed_causal, np.maximum(low, taps.min(0)), low)
    if radius is None:
        reach = np.maximum(_default_reach(low, high, CANDIDATES_PER_TAP * len(taps)), abs(taps).max(0))
    else:
        reach = np.array(per_axis(radius, len(low), "radius", minimum=0))
    low, high = np.maximum(low, -reach), np.minimum(high, reach)
    size = np.maximum(high - low + 1, 0).tolist()
    if math.prod(size) > _MAX_WINDOW:
        raise ValueError(f"radius {reach.tolist()} holds over {_MAX_WINDOW:,} offsets; pass a smaller radius")
    window = np.argwhere(np.ones(size, bool)) + low

    # Causal in row-major order, as PixelCNN's masks are, or in the reverse of it.
    for side in (-1, 1):
        tap_sides = _sides(taps)
        if len(taps) > 1 and (tap_sides != -side).all():
            window = window[np.isin(_sides(window), (side, *tap_sides))]
    return window


def _default_reach(low: np.ndarray, high: np.ndarray, offsets: int) -> int:
    """The largest radius at which the window between `low` and `high` holds at most so many offsets."""
    radii = np.arange(offsets)[:, None]
    sizes = np.prod(np.maximum(np.minimum(high, radii) - np.maximum(low, -radii) + 1, 0), axis=1)
    return int(radii[sizes <= offsets].max())


def _sides(offsets: np.ndarray) -> np.ndarray:
    """-1 for each offset that comes before the origin in row-major order, 1 after it, and 0 for itself."""
    first_nonzero = (offsets != 0).argmax(1)
    return np.sign(offsets[np.arange(len(offsets)), first_nonzero])
