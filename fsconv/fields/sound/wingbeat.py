"""Wingbeats: windows of 307 x 49 of tones alone, taken where those are clearest.

They cover 0 to 2.4 kHz and 1.6 s for insects, and 0 to 300 Hz and 6.3 s for hummingbirds.
"""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from fsconv.fields.interfaces import Parts
from fsconv.fields.sound.pipeline import SoundFit, SoundPipeline
from fsconv.fields.sound.preset import SoundPreset, Wingbeat
from fsconv.fields.sound.reader import SoundReader
from fsconv.fields.sound.scanner import SoundScanner
from fsconv.fields.sound.spectrogram import HUMMINGBIRD, WINGBEAT
from fsconv.models import wingbeat_net
from fsconv.shape import Shape


class WingbeatReader(SoundReader):
    def read(self, preset: SoundPreset, paths: Sequence[Path]) -> None:
        assert isinstance(preset, Wingbeat)
        self.default_spectrogram = HUMMINGBIRD if preset.animal == "hummingbird" else WINGBEAT
        super().read(preset, paths)


class WingbeatPipeline(SoundPipeline[Wingbeat]):
    def build(self, shapes: Sequence[Shape], outputs: int) -> nn.Module:
        return wingbeat_net(shapes, outputs, self.size, self.preset.width, self.preset.dropout)


PARTS = Parts(WingbeatReader, SoundFit, WingbeatPipeline, SoundScanner)
