"""Settings as dataclass fields, which the command line and the model file are made from."""

from __future__ import annotations

import dataclasses
import math
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from fsconv.data.errors import InputError

Precision = Literal["auto", "float32", "bfloat16"]
Stage = Literal["read", "fit", "net", "predict"]
T = TypeVar("T")


def option(
    default: Any, help: str, stage: Stage = "read", low: float | None = None, high: float | None = None
) -> Any:
    """A setting, `--like-this` on the command line; `low` and `high` are inclusive limits.

    Its type is bool, int, float, str, a Literal, or a tuple of these, each optionally `| None`.
    `stage` is the first step that it changes, so that a sweep repeats no more than it must:
    `read`; `fit` (also the correlation); `net` (design, windows, network); or `predict`, which makes it an
    option of `fsconv predict` too.
    """
    metadata = {"help": help, "stage": stage, "low": low, "high": high}
    return dataclasses.field(default=default, metadata=metadata)


def options(owner: Any) -> dict[str, dataclasses.Field]:
    """The settings of a dataclass or of its instance."""
    return {field.name: field for field in dataclasses.fields(owner) if "help" in field.metadata}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def listed(text: str) -> list[str]:
    """The items of `A,B`, or of `A/B` where the items hold commas themselves."""
    return [item.strip() for item in text.split("/" if "/" in text else ",") if item.strip()]


def checked(owner: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, from the command line, JSON or Python, as the types of `owner`'s settings."""
    fields, hints, result = options(owner), typing.get_type_hints(owner), {}
    for name, value in values.items():
        if name not in fields:
            raise InputError(f"{flag(name)} is no option here; there are {', '.join(map(flag, fields))}")
        try:
            result[name] = _convert(value, hints[name], fields[name].metadata)
        except ValueError as error:
            raise InputError(f"{flag(name)} {value}: expected {error}") from None
    return result


def _convert(value: Any, kind: Any, limits: Mapping[str, Any]) -> Any:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return None if value is None else _convert(value, inner[0], limits)
    if origin is tuple:
        parts = value.split(",") if isinstance(value, str) else value
        parts = parts if isinstance(parts, (list, tuple)) else [parts]
        if ... not in inner and len(parts) != len(inner):
            raise ValueError(f"{len(inner)} values with commas between them")
        return tuple(_convert(part, inner[0], limits) for part in parts)
    if origin is Literal or kind is bool:
        choices = {str(choice).lower(): choice for choice in inner or (True, False)}
        if str(value).lower() not in choices:
            raise ValueError(" or ".join(choices))
        return choices[str(value).lower()]
    if kind is str:
        return str(value)
    low, high = limits["low"], limits["high"]
    try:
        number = kind(str(value))
    except ValueError:
        number = math.nan
    if (
        not math.isfinite(number)
        or (low is not None and number < low)
        or (high is not None and number > high)
    ):
        bounds = [f"{word} {end}" for word, end in (("at least", low), ("at most", high)) if end is not None]
        raise ValueError(", ".join(["a whole number" if kind is int else "a number", *bounds]))
    return number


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
class Shaping:
    dfmax: tuple[int, ...] = option((), "most taps in a shape; of several, the least that is enough", low=1)


@dataclass(frozen=True)
class Run:
    """Options of every command that reads labelled data."""

    group: str | None = option(None, "what a split keeps together: a column's name, folder or file")
    seed: int = option(0, "seed of the splits, the weights and the batches", low=0, high=2**31)
    device: str | None = option(None, "cpu, cuda or cuda:N; by default a GPU where there is one")
    cache: str | None = option(None, "folder for the temporary on-disk cache; by default beside --out")
    quiet: bool = option(False, "no progress bars or status lines")


@dataclass(frozen=True)
class Training(Run):
    holdout: float = option(
        0.2, "share of the data held out to measure accuracy; 0 for none", low=0, high=0.9
    )


@dataclass(frozen=True)
class Evaluation(Run):
    folds: int = option(5, "number of folds", low=2, high=1000)
    only_folds: tuple[int, ...] = option((), "run just these folds, counted from 1", low=1)
    seeds: int = option(1, "times to train on each fold, with seeds counted up from --seed", low=1)
    score_every: int = option(1, "epochs between the points of the accuracy curve; 0 for no curve", low=0)


@dataclass(frozen=True)
class Prediction:
    combine: Literal["average", "vote"] = option("average", "how an ensemble decides: average or vote")
    precision: Precision = option("auto", "float32, bfloat16, or auto: bfloat16 on a GPU that has it")
    device: str | None = option(None, "cpu, cuda or cuda:N; by default a GPU where there is one")
    quiet: bool = option(False, "no progress bars or status lines")


def take(owner: type[T], values: dict[str, Any]) -> T:
    """Build `owner` from its own settings, and remove those from `values`."""
    return owner(**checked(owner, {name: values.pop(name) for name in options(owner) if name in values}))
