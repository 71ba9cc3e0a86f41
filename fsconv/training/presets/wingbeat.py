"""Wingbeats: windows of 307 x 49 (0 to 2.4 kHz, 1.6 s) of tones alone, taken where those are clearest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import fsconv
from fsconv.data.audio.spectrogram import WINGBEAT
from fsconv.data.audio.windows import pick_tonal
from fsconv.training.options import Recipe
from fsconv.training.presets.sound import SoundPreset

if TYPE_CHECKING:
    from torch import nn

    from fsconv.shape import Shape


@dataclass
class Wingbeat(SoundPreset):
    name = "wingbeat"
    unit = "recording"
    recipe = Recipe(epochs=10, lr=1e-3, l2=0.05, smoothing=0.1)
    dfmax = (13,)
    default = WINGBEAT
    window = 49
    radius = (128, 32)
    pick = pick_tonal
    shift = 3

    def build(self, shapes: Sequence[Shape], outputs: int, member: int) -> nn.Module:
        return fsconv.models.wingbeat_net(shapes, outputs, self.size, self.width, self.dropout)


PRESET = Wingbeat
