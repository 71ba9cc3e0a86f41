"""A preset: a name, options and training defaults. Nothing here is slow to import, so `--help` reads it."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from fsconv.fields.options import Stage, option, options_of

Precision = Literal["auto", "float32", "bfloat16"]


@dataclass(frozen=True)
class Recipe:
    """How the one training loop runs. Each preset has its own defaults."""

    epochs: int = option(10, "passes over the training windows", low=1)
    batch: int = option(20, "windows a step, over all processes", low=1)
    micro_batch: int = option(64, "most windows in memory at once; larger batches accumulate", low=1)
    optimizer: Literal["adam", "sgd"] = option("adam", "adam or sgd")
    lr: float = option(1e-3, "peak learning rate", low=1e-12)
    schedule: Literal["cosine", "constant"] = option("cosine", "cosine (after a warm-up) or constant")
    momentum: float = option(0.9, "SGD's momentum, or Adam's first beta", low=0, high=0.9999)
    l2: float = option(0.0, "weight decay on trained weights; decoupled under Adam", low=0)
    l1: float = option(1e-5, "L1 penalty on the conv weights of a filter that ends in +l1", low=0)
    smoothing: float = option(0.0, "label smoothing", low=0, high=0.9)
    per_segment: int = option(0, "most windows drawn from one segment in an epoch; 0 for all", low=0)
    balance: bool = option(False, "draw the classes equally often")
    fraction: float = option(1.0, "share of the training windows to use", low=1e-6, high=1)
    patience: int = option(0, "stop after this many epochs with no gain in validation; 0 never", low=0)
    validation: float = option(
        0.15, "share of the training groups that --patience watches", low=0.01, high=0.5
    )
    precision: Precision = option("auto", "float32, bfloat16, or auto: bfloat16 on a GPU that has it")
    finetune: int = option(0, "further epochs with frozen weights released", low=0)
    finetune_lr: float = option(0.1, "their learning rate, as a share of --lr", low=0)


@dataclass(frozen=True)
class Preset:
    """Subclass it as a frozen dataclass, whose fields are made by `option`. Model files keep their values.

    `__post_init__` may raise InputError for options that don't go together.
    """

    name: ClassVar[str]
    module: ClassVar[str]  # defines `PARTS`, the preset's code, and is imported when that is first needed
    extra: ClassVar[str] = "commands"  # the extra in pyproject.toml whose packages the module needs
    recipe: ClassVar[Recipe] = Recipe()
    unit: ClassVar[str] = "segment"  # what reports call a segment
    layers: ClassVar[int]  # convolutions that take a shape
    axes: ClassVar[tuple[str, ...]]  # the name of each axis of a shape, for plots
    dfmax: ClassVar[tuple[int, ...]] = (9,)
    filters: ClassVar[tuple[str, ...]] = ("shaped", "3x3")  # evaluate compares these; train takes the first
    input_options: ClassVar[tuple[str, ...]] = ()  # of the stage "read", which --init must keep too
    baselines: ClassVar[tuple[str, ...]] = ()  # further names for --filters, served by `Pipeline.baseline`

    @property
    def members(self) -> int:
        """Networks in the ensemble, which are trained one after another."""
        return 1

    def settings(self, *stages: Stage) -> dict[str, Any]:
        """The values of the options that belong to these stages."""
        return {name: getattr(self, name) for name in options_of(type(self), *stages)}
