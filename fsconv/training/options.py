"""The options of the commands themselves, whatever the preset."""

from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from fsconv.fields.options import checked, option
from fsconv.fields.preset import Precision

T = TypeVar("T")


@dataclass(frozen=True)
class Shaping:
    dfmax: tuple[int, ...] = option((), "most taps in a shape; of several, the least that is enough", low=1)


@dataclass(frozen=True)
class Command:
    device: str | None = option(None, "cpu, cuda or cuda:N; by default a GPU where there is one")
    quiet: bool = option(False, "no progress bars or status lines")


@dataclass(frozen=True)
class Run(Command):
    """Options of every command that reads labelled data."""

    group: str | None = option(None, "what a split keeps together: a column's name, folder or file")
    classes: tuple[str, ...] = option((), "labels to keep or merge, such as owl,tit=great+blue,ignore=unsure")
    seed: int = option(0, "seed of the splits, the weights and the batches", low=0, high=2**31)
    cache: str | None = option(None, "folder for the temporary on-disk cache; by default beside --out")


@dataclass(frozen=True)
class Tested(Run):
    """Options of the commands that hold data out."""

    test_groups: tuple[str, ...] = option((), "hold out just these groups, such as chr8,chr9")


@dataclass(frozen=True)
class Training(Tested):
    holdout: float = option(
        0.2, "share of the data held out to measure accuracy; 0 for none", low=0, high=0.9
    )


@dataclass(frozen=True)
class Evaluation(Tested):
    folds: int = option(5, "number of folds", low=2, high=1000)
    only_folds: tuple[int, ...] = option((), "run just these folds, counted from 1", low=1)
    seeds: int = option(1, "times to train on each fold, with seeds counted up from --seed", low=1)
    score_every: int = option(1, "epochs between the points of the accuracy curve; 0 for no curve", low=0)


@dataclass(frozen=True)
class Prediction(Command):
    clips: str | None = option(
        None, "for a sound detector: a folder for each event's sound, picture and review"
    )
    combine: Literal["average", "vote"] = option("average", "how an ensemble decides: average or vote")
    precision: Precision = option("auto", "float32, bfloat16, or auto: bfloat16 on a GPU that has it")


def take(owner: type[T], values: dict[str, Any]) -> T:
    """Build `owner` from its own options, and remove those from `values`."""
    own = checked(owner, values)
    for name in own:
        del values[name]
    return owner(**own)


def listed(text: str) -> list[str]:
    """The items of `A,B`, or of `A/B` where the items hold commas themselves."""
    separator = "/" if "/" in text else ","
    return [item.strip() for item in text.split(separator) if item.strip()]
