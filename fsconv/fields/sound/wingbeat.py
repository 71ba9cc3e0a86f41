"""Wingbeats: windows of 307 x 49 (0 to 2.4 kHz, 1.6 s) of tones alone, taken where those are clearest."""

from collections.abc import Sequence

from torch import nn

from fsconv.fields.interfaces import Parts
from fsconv.fields.sound.pipeline import SoundFit, SoundPipeline
from fsconv.fields.sound.preset import Wingbeat
from fsconv.fields.sound.reader import SoundReader
from fsconv.fields.sound.scanner import SoundScanner
from fsconv.fields.sound.spectrogram import WINGBEAT
from fsconv.models import wingbeat_net
from fsconv.shape import Shape


class WingbeatReader(SoundReader):
    default_spectrogram = WINGBEAT


class WingbeatPipeline(SoundPipeline[Wingbeat]):
    def build(self, shapes: Sequence[Shape], outputs: int) -> nn.Module:
        return wingbeat_net(shapes, outputs, self.size, self.preset.width, self.preset.dropout)


PARTS = Parts(WingbeatReader, SoundFit, WingbeatPipeline, SoundScanner)
