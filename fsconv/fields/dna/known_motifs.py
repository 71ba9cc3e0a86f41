"""The motifs that transcription factors are known to bind, as a fixed layer.

Measured effects cover too few binding sites to learn the motifs from. Given the motifs, a network only has
to learn what gaining or losing each one does.
"""

from importlib.resources import files

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsconv.fields.dna.alleles import FLANK
from fsconv.fields.dna.bases import ONE_HOT_SPREAD

LENGTH = FLANK + 1  # so that every match which holds a substituted base lies within its flanks
PSEUDOCOUNT = 0.01  # the least probability of a base
MATCH = 5.0  # the log odds from which a match counts


class KnownMotifs(nn.Module):
    """How well each motif matches at its best place: one-hot (N, 4, L) to (N, motifs), near 0 for no match.

    The motifs are buffers, so a model file keeps those that it was trained with.
    """

    filters: Tensor
    offsets: Tensor

    def __init__(self) -> None:
        super().__init__()
        log_odds = torch.tensor(np.array([_log_odds(counts) for counts in _jaspar()]), dtype=torch.float32)
        # `one_hot` has shifted and scaled the bases, which these two undo.
        self.register_buffer("filters", log_odds.flatten(1) * ONE_HOT_SPREAD)
        self.register_buffer("offsets", log_odds.mean(2).sum(1))

    def forward(self, sequences: Tensor) -> Tensor:
        words = sequences.unfold(2, LENGTH, 1).permute(0, 2, 3, 1).flatten(2)  # (N, places, LENGTH * 4)
        best = F.linear(words, self.filters).amax(1) + self.offsets
        return F.softplus(best - MATCH)


def _jaspar() -> list[np.ndarray]:
    """Each motif's counts (positions, 4)."""
    lines = files(__package__).joinpath("jaspar.tsv").read_text(encoding="utf-8").splitlines()
    rows = [line.split("\t") for line in lines if not line.startswith("#")]
    return [np.array(counts.split(), float).reshape(-1, 4) for _, _, counts in rows]


def _log_odds(counts: np.ndarray) -> np.ndarray:
    """(LENGTH, 4), against even bases. A longer motif keeps its most informative stretch."""
    shares = counts / counts.sum(1, keepdims=True) * (1 - 4 * PSEUDOCOUNT) + PSEUDOCOUNT
    log_odds = np.log(4 * shares)
    if len(counts) <= LENGTH:
        return np.pad(log_odds, ((0, LENGTH - len(counts)), (0, 0)))
    information = (shares * log_odds).sum(1)
    start = np.convolve(information, np.ones(LENGTH), "valid").argmax()
    return log_odds[start : start + LENGTH]
