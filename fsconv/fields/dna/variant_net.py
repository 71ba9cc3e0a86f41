"""The networks for variants, from one-hot variants (N, 4, L) as in `alleles` to logits (N, outputs).

A network that pools a whole window hardly notices one base in it. So these score the change apart from the
place, by what the stretch around ALT has and that around REF has not, and add the scores up.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsconv.fields.dna.alleles import STRETCH, split_variant
from fsconv.fields.dna.known_motifs import KnownMotifs
from fsconv.modules import Conv1d
from fsconv.shape import Shape

CHANNELS, HIDDEN = 256, 32  # at width 1
THRESHOLD = 1.1  # about one word in thirty passes it at first, so that each channel stands for a motif
WORD = 8  # bases; an even number
SHARING = 0.1  # of a word's weight, with each word that differs from it in one base
# Adam moves every weight at about one rate, so a factor on a term sets how fast it learns.
WORD_GAIN, MOTIF_GAIN, KNOWN_GAIN, LENGTH_GAIN = 0.2, 0.3, 0.1, 4.0


class Change(nn.Module):
    """From the two stretches (N, 4, STRETCH), what both networks use."""

    def __init__(self, shape: Shape, outputs: int, channels: int) -> None:
        super().__init__()
        self.motifs = Conv1d(4, channels, shape, padding="same")
        self.motifs.channels_last = True
        self.substitution = nn.Linear(4 * 4, outputs, bias=False)
        self.linear = nn.Linear(channels, outputs, bias=False)
        nn.init.zeros_(self.substitution.weight)
        nn.init.zeros_(self.linear.weight)

    def forward(self, ref: Tensor, alt: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (N, outputs), and how much of each motif is gained (N, channels).

        The logits weigh those gains, and the pair of REF's and ALT's middle bases.
        """
        pairs = ref[:, :, None, STRETCH // 2] * alt[:, None, :, STRETCH // 2]
        matches = (self.motifs(torch.cat([ref, alt])) - THRESHOLD).relu()
        in_ref, in_alt = matches.float().sum(2).chunk(2)
        gained = in_alt - in_ref
        return self.substitution(pairs.flatten(1)) + self.linear(gained), gained


class PlaceAndChange(nn.Module):
    """The larger network: `place` scores the reference window, and a hidden layer lets motifs interact."""

    def __init__(self, place: nn.Module, shape: Shape, outputs: int, width: float) -> None:
        super().__init__()
        channels, units = _scaled(CHANNELS, width), _scaled(HIDDEN, width)
        self.place = place
        self.change = Change(shape, outputs, channels)
        self.hidden = nn.Sequential(nn.Linear(channels, units), nn.ReLU(), nn.Linear(units, outputs))

    def forward(self, variants: Tensor) -> Tensor:
        window, ref, alt = split_variant(variants)
        logits, gained = self.change(ref, alt)
        return self.place(window) + logits + self.hidden(gained)


class ChangeAlone(nn.Module):
    """The network for few places and noisy effects. Of the window it sees only the share of each base."""

    def __init__(self, shape: Shape, outputs: int, width: float) -> None:
        super().__init__()
        self.composition = nn.Linear(4, outputs)
        nn.init.zeros_(self.composition.weight)
        self.change = Change(shape, outputs, _scaled(CHANNELS, width))
        self.words = WordWeights(outputs)

    def forward(self, variants: Tensor) -> Tensor:
        window, ref, alt = split_variant(variants)
        logits, _ = self.change(ref, alt)
        in_ref, in_alt = self.words(torch.cat([ref, alt])).chunk(2)
        return self.composition(window.mean(2)) + MOTIF_GAIN * logits + WORD_GAIN * (in_alt - in_ref)


class WithFurtherTerms(nn.Module):
    """Adds to `net` a weight for each change of length, and if asked for each known motif that is gained."""

    def __init__(self, net: nn.Module, outputs: int, known_motifs: bool) -> None:
        super().__init__()
        self.net = net
        self.lengths = nn.Embedding.from_pretrained(torch.zeros(2 * STRETCH + 1, outputs), freeze=False)
        self.known = KnownMotifs() if known_motifs else None
        if self.known is not None:
            self.binding = nn.Linear(len(self.known.filters), outputs, bias=False)
            nn.init.zeros_(self.binding.weight)

    def forward(self, variants: Tensor) -> Tensor:
        _, ref, alt = split_variant(variants)
        inserted = (alt > 0).sum((1, 2)) - (ref > 0).sum((1, 2))  # a known base has one positive channel
        logits = self.net(variants) + LENGTH_GAIN * self.lengths(inserted + STRETCH)
        if self.known is None:
            return logits
        return logits + KNOWN_GAIN * self.binding(self.known(alt) - self.known(ref))


class WordWeights(nn.Module):
    """A weight for every word of WORD bases, summed over a sequence: (N, 4, L) to (N, outputs).

    Few of the words occur in training, so each one shares its weight with those that are like it. The share
    falls by the factor SHARING with each base that differs. A word with an unknown base counts as 0.
    """

    sharing: Tensor
    place_values: Tensor

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4**WORD, outputs))
        of_one_base = F.normalize(torch.eye(4) + SHARING)
        self.register_buffer("sharing", torch.kron(of_one_base, of_one_base))  # (16, 16), for two bases
        self.register_buffer("place_values", 4 ** torch.arange(WORD), persistent=False)

    def forward(self, sequences: Tensor) -> Tensor:
        table: Tensor = self.weight
        for _ in range(WORD // 2):  # shares along the first two bases, and moves them to the end
            table = table.reshape(16, -1).T @ self.sharing
        table = table.reshape(-1, 4**WORD).T.float()
        peaks, codes = sequences.max(1)
        words = (codes.unfold(1, WORD, 1) * self.place_values).sum(2)
        known = (peaks > 0).unfold(1, WORD, 1).all(2, keepdim=True)
        return (F.embedding(words, table) * known).sum(1)


def _scaled(count: int, width: float) -> int:
    return max(8, round(count * width))
