"""The options of the `gene` preset."""

from dataclasses import dataclass
from typing import Literal

from fsconv.data.errors import InputError
from fsconv.fields.options import option
from fsconv.fields.preset import Preset, Recipe

POOL = 4
MIN_SIZE, MAX_SIZE = POOL**3, 100_000
SITE_SIZE = 2001  # the default window around a region or a variant


@dataclass(frozen=True)
class Gene(Preset):
    """DNA from a FASTA file per class, a table of sequences, or a BED or VCF file with a genome."""

    name = "gene"
    module = "fsconv.fields.dna.parts"
    extra = "dna"
    recipe = Recipe(epochs=10, lr=3e-3, l2=0.3)
    unit = "sequence"
    layers = 3
    axes = ("bases",)
    filters = ("shaped", "9")
    baselines = ("kmer",)

    genome: str | None = option(None, "the reference FASTA, for BED and VCF files", "predict")
    label: str | None = option(None, "the INFO key or column that holds the classes")
    target: str | None = option(None, "the INFO key or column that holds a number to learn, and no classes")
    positive: str | None = option(None, "which of two classes the score is for")
    size: int | None = option(
        None, "bases a window; by default 2001 at sites, else the median length", low=MIN_SIZE, high=MAX_SIZE
    )
    strand: Literal["auto", "both", "given"] = option(
        "auto", "train on both strands and average them, or keep the given one", "fit"
    )
    bins: int = option(3, "stretches of the window that the output layer tells apart; 0 for all", "net", 0)
    jitter: float = option(0.02, "largest shift of a training window, as a share of its size", "net", 0, 0.5)
    norm: bool = option(True, "batch normalisation after each pool", "net")
    width: float = option(1.0, "scales the number of channels", "net", 0.01, 16)
    dropout: float = option(0.0, "dropout before the output layer", "net", 0, 0.95)
    place: bool | None = option(
        None,
        "the larger network for variants, which reads the whole window; by default not for --target",
        "fit",
    )

    def __post_init__(self) -> None:
        if self.target and (self.label or self.positive):
            raise InputError("--target learns a number, and --label and --positive are for classes")
