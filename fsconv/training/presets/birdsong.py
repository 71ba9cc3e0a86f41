"""Bird song: windows of 256 x 46 (0 to 16 kHz, 0.37 s) with each frequency's noise removed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from fsconv.data.audio.spectrogram import BIRDSONG
from fsconv.data.audio.windows import pick_loud
from fsconv.training.options import Recipe, option
from fsconv.training.presets.sound import UNIT_DB, SoundPreset

if TYPE_CHECKING:
    from torch import Tensor, nn

    from fsconv.shape import Shape

BANDS = 8  # of frequency, that the pooled head tells apart
FADE = 0.5  # most of a window's peak, in decibels, that training takes away


@dataclass
class Birdsong(SoundPreset):
    name = "birdsong"
    unit = "phrase"
    recipe = Recipe(epochs=20, lr=2e-3, l2=0.05, smoothing=0.1)
    default = BIRDSONG
    window = 46
    radius = (48, 32)
    pick = pick_loud
    shift = 6

    head: Literal["pooled", "dense"] = option(
        "pooled", "pooled over time, with batch normalisation; or dense, as in the paper", "net"
    )

    def build(self, shapes: Sequence[Shape], outputs: int, member: int) -> nn.Module:
        from fsconv.models import birdsong_net

        arguments = shapes, outputs, self.size, self.width, self.dropout
        if self.head == "dense":
            return birdsong_net(*arguments)
        return birdsong_net(*arguments, bands=BANDS, norm=True)

    def augment(self, inputs: Tensor, targets: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Half of the birds also move further away: their song sinks into fresh noise."""
        far = inputs[1::2]
        loss = far.new_tensor(rng.uniform(0, FADE, (len(far), 1, 1, 1))) * far.amax((1, 2, 3), keepdim=True)
        power = rng.standard_exponential(far.shape, np.float32) / np.log(2)  # of noise, over its median
        noise = (10 * far.new_tensor(power).log10() - self.spectrogram.threshold_db).relu() / UNIT_DB
        far.copy_((far - loss).maximum(noise))
        return super().augment(inputs, targets, rng)


PRESET = Birdsong
