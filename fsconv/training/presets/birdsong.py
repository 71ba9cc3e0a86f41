"""Bird song: windows of 256 x 46 (0 to 16 kHz, 0.37 s) with each frequency's noise removed."""

from __future__ import annotations

from dataclasses import dataclass

from fsconv.data.audio.spectrogram import BIRDSONG
from fsconv.data.audio.windows import pick_loud
from fsconv.training.options import Recipe
from fsconv.training.presets.sound import SoundPreset


@dataclass
class Birdsong(SoundPreset):
    name = "birdsong"
    unit = "phrase"
    recipe = Recipe(epochs=20, lr=1e-3, l2=0.05, smoothing=0.1)
    default = BIRDSONG
    window = 46
    radius = (48, 32)
    pick = pick_loud


PRESET = Birdsong
