"""Bird song: windows of 256 x 46 (0 to 16 kHz, 0.37 s) with each frequency's noise removed."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from fsconv.fields.interfaces import Parts
from fsconv.fields.sound.pipeline import UNIT_DB, SoundFit, SoundPipeline
from fsconv.fields.sound.preset import Birdsong
from fsconv.fields.sound.reader import SoundReader
from fsconv.fields.sound.scanner import SoundScanner
from fsconv.fields.sound.spectrogram import BIRDSONG
from fsconv.models import birdsong_net
from fsconv.shape import Shape

BANDS = 8  # of frequency, that the pooled head tells apart
FADE = 0.5  # most of a window's peak, in decibels, that training takes away
LOUD_DB = 20  # a window whose peak is lower is not faded: its bird would vanish under its label


class BirdsongReader(SoundReader):
    default_spectrogram = BIRDSONG


class BirdsongPipeline(SoundPipeline[Birdsong]):
    def build(self, shapes: Sequence[Shape], outputs: int) -> nn.Module:
        preset, pooled = self.preset, self.preset.head == "pooled"
        bands = BANDS if pooled else None
        return birdsong_net(
            shapes, outputs, self.size, preset.width, preset.dropout, bands=bands, norm=pooled
        )

    def augment(self, inputs: Tensor, targets: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Half of the loud birds also move further away: their song sinks into fresh noise."""
        far = inputs[1::2]
        peaks = far.amax((1, 2, 3), keepdim=True)
        fading = far.new_tensor(rng.uniform(0, FADE, peaks.shape)) * peaks
        power = rng.standard_exponential(far.shape, np.float32) / np.log(2)  # of noise, over its median
        noise = (10 * far.new_tensor(power).log10() - self.fit.spectrogram.threshold_db).relu() / UNIT_DB
        far.copy_((far - fading).maximum(noise).where(peaks > LOUD_DB / UNIT_DB, far))
        return super().augment(inputs, targets, rng)


PARTS = Parts(BirdsongReader, SoundFit, BirdsongPipeline, SoundScanner)
