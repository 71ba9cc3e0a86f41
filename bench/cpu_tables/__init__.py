"""The tables of docs/performance.md. Each is a function that takes a `Run` and yields rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

Case = TypeVar("Case")

# A module is imported only when one of its tables runs, so the layers can be timed without the file readers.
TABLES = {
    "layers": "layers:channels_last",
    "layers-contiguous": "layers:contiguous",
    "passes": "layers:single_passes",
    "training": "whole_networks:training",
    "plain-network": "whole_networks:plain_network",
    "inference": "whole_networks:inference_alone",
    "inference-batch": "whole_networks:inference_in_batches",
    "other-shapes": "layers:other_shapes",
    "bfloat16": "layers:bfloat16",
    "few-holes": "layers:few_holes",
    "dense-engine": "dense_engine:boxes",
    "depthwise": "layers:depthwise",
    "depthwise-training": "layers:depthwise_training",
    "random": "layers:random_layers",
    "tiny-calls": "overhead:tiny",
    "span": "overhead:span",
    "layer-memory": "overhead:layer_memory",
    "converted": "public_models:converted_models",
    "conversion": "surgery:conversion_cost",
    "sampling": "sampling:sampling",
    "recipes": "recipes:recipes",
    "design": "shaping:design",
    "wide": "wide:wide_layer",
    "wide-memory": "wide:wide_memory",
    "start-up": "commands:start_up",
    "train": "commands:train",
    "predict": "commands:predict",
    "scan": "commands:scan",
    "spectrogram": "readers:spectrograms",
    "dna-reading": "readers:dna",
    "dna-predict": "commands:predict_dna",
}
HEADLINE = ("layers", "training", "other-shapes")


@dataclass
class Run:
    """The settings for one table, and what it leaves beside its rows."""

    folder: Path  # empty, for the table's own files
    seconds: float  # to spend on the rounds of one case
    seed: int  # of the random layers
    only: str = ""
    smoke: bool = False
    notes: list[str] = field(default_factory=list)  # sentences for the caption
    picture: Any = None  # a matplotlib figure

    def cases(self, cases: Mapping[str, Case]) -> list[tuple[str, Case]]:
        """The (name, case) pairs to run: those that `only` names, and in a smoke run the first of them."""
        chosen = [(name, case) for name, case in cases.items() if self.only in name]
        return chosen[:1] if self.smoke else chosen

    def size(self, real: Case, smoke: Case) -> Case:
        return smoke if self.smoke else real
