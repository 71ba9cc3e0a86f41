"""The network for variants, which scores the place and the change."""

import torch
from torch import Tensor, nn

from fsconv.fields.dna.alleles import STRETCH, split_variant
from fsconv.modules import Conv1d
from fsconv.shape import Shape

CHANNELS, HIDDEN = 256, 32  # at width 1
THRESHOLD = 1.1  # about one word in thirty passes it at first, so that each channel stands for a motif


class VariantNet(nn.Module):
    """One-hot variants (N, 4, L), laid out as in `alleles`, to logits (N, outputs).

    A network that pools a whole window hardly notices one base in it. So the logits are a sum of terms:

    - `place` scores the reference window.
    - `substitution` has a weight for each pair of a REF and an ALT base; of longer alleles, the middle ones.
    - `linear` weighs the motifs that are gained and lost. One convolution finds them around each allele.
    - `hidden`, if there is one, lets those motifs interact.
    """

    def __init__(self, place: nn.Module, shape: Shape, outputs: int, width: float, hidden: bool) -> None:
        super().__init__()
        channels, units = (max(8, round(count * width)) for count in (CHANNELS, HIDDEN))
        self.place = place
        self.motifs = Conv1d(4, channels, shape, padding="same")
        self.motifs.channels_last = True
        self.substitution = nn.Linear(4 * 4, outputs, bias=False)
        self.linear = nn.Linear(channels, outputs, bias=False)
        nn.init.zeros_(self.substitution.weight)
        nn.init.zeros_(self.linear.weight)
        self.hidden = None
        if hidden:
            self.hidden = nn.Sequential(nn.Linear(channels, units), nn.ReLU(), nn.Linear(units, outputs))

    def forward(self, variants: Tensor) -> Tensor:
        window, ref, alt = split_variant(variants)
        pairs = ref[:, :, None, STRETCH // 2] * alt[:, None, :, STRETCH // 2]
        matches = (self.motifs(torch.cat([ref, alt])) - THRESHOLD).relu()
        in_ref, in_alt = matches.float().sum(2).chunk(2)
        gained = in_alt - in_ref
        logits = self.place(window) + self.substitution(pairs.flatten(1)) + self.linear(gained)
        return logits if self.hidden is None else logits + self.hidden(gained)


class Composition(nn.Linear):
    """The least that can score a place: weights for the share of each base in a window (N, 4, L)."""

    def __init__(self, outputs: int) -> None:
        super().__init__(4, outputs)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.mean(2))
