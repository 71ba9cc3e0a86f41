"""One thing to train, with every option settled; and the lists of them that an evaluation compares."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fsconv.data.errors import InputError
from fsconv.fields.options import checked, flag, options_of
from fsconv.fields.preset import Preset, Recipe
from fsconv.fields.registry import preset_class
from fsconv.training.options import Shaping, listed

MAX_BOX = 101  # along one axis of a baseline filter
Grid = Mapping[str, Sequence[Any]]  # the values to try, by the name of an option


@dataclass(frozen=True)
class Config:
    """A preset's options, a training recipe and a filter."""

    name: str
    preset: Preset
    recipe: Recipe  # its l1 is 0 unless the filter asks for the penalty
    filter: str  # "shaped", "refined", "default", a box such as "3x5", or one of the preset's baselines
    dfmax: tuple[int, ...]  # empty unless the filter is shaped

    @property
    def box(self) -> tuple[int, ...]:
        """The sides of the filter, or of the box that refining starts from, or else ()."""
        return _usual_box(type(self.preset)) if self.filter == "refined" else _sides(self.filter)

    @property
    def is_baseline(self) -> bool:
        """Whether the filter names a method without a network."""
        return self.filter in self.preset.baselines


def make_config(preset: str, entry: str | None, values: Mapping[str, Any], name: str | None = None) -> Config:
    """Settle one entry of --filters, such as `5x5+l1` or `shaped+lr=3e-4`, over the options in `values`."""
    kind = preset_class(preset)
    entry = (entry or kind.filters[0]).strip()
    base, own, penalised = _parse_entry(entry)
    given = {**values, **own}
    known = [key for owner in (kind, Recipe, Shaping) for key in options_of(owner)]
    if unknown := [key for key in given if key not in known]:
        choices = ", ".join(map(flag, known))
        raise InputError(f"{flag(unknown[0])} is no setting of the {preset} preset, which has {choices}")
    recipe = replace(kind.recipe, **checked(Recipe, given))
    if not penalised:
        recipe = replace(recipe, l1=0.0)
    dfmax = checked(Shaping, given).get("dfmax") or kind.dfmax
    config = Config(
        name or entry, kind(**checked(kind, given)), recipe, base, dfmax if base == "shaped" else ()
    )

    refined = ["refined"] if _usual_box(kind) else []
    names = dict.fromkeys(["shaped", *refined, *filter(str.isalpha, kind.filters), *kind.baselines])
    is_box = len(config.box) == len(kind.axes) and all(0 < side <= MAX_BOX for side in config.box)
    if base not in names and not is_box:
        example = "x".join("3" for _ in kind.axes)
        raise InputError(f"--filters {entry}: expected {', '.join(names)}, or a box such as {example}")
    return config


def _sides(name: str) -> tuple[int, ...]:
    """ "3x5" -> (3, 5), and () for a name that is no box."""
    return tuple(map(int, name.split("x"))) if re.fullmatch(r"\d+(x\d+)*", name) else ()


def _usual_box(kind: type[Preset]) -> tuple[int, ...]:
    """The first box among the filters that the preset compares by default, or ()."""
    return next(filter(None, map(_sides, kind.filters)), ())


def _parse_entry(entry: str) -> tuple[str, dict[str, str], bool]:
    """(the filter, the entry's own options, whether it asks for the L1 penalty)."""
    base, *additions = re.split(r"\+(?=[A-Za-z])", entry)
    own, penalised = {}, False
    for addition in additions:
        key, equals, value = addition.partition("=")
        if equals:
            own[_option_name(key)] = value
        elif key.lower() == "l1":
            penalised = True
        else:
            raise InputError(f"--filters {entry}: after a + comes l1 or NAME=VALUE")
    return base.lower(), own, penalised or "l1" in own


def make_candidates(
    preset: str, filters: str | Sequence[str] | None, values: Mapping[str, Any], sweep: Grid, tune: Grid
) -> dict[str, list[Config]]:
    """Each filter at each point of `sweep`, by name, with its candidates: one for each point of `tune`."""
    if isinstance(filters, str):
        filters = listed(filters)
    if both := {*map(_option_name, sweep)} & {*map(_option_name, tune)}:
        raise InputError(f"{flag(min(both))} cannot be both swept and tuned")
    candidates = {}
    for entry in filters or preset_class(preset).filters:
        for swept in _points(preset, entry, values, sweep):
            name, given = _name_at(entry.strip(), swept), {**values, **swept}
            points = _points(preset, entry, given, tune)
            candidates[name] = [make_config(preset, entry, given | at, _name_at(name, at)) for at in points]
    return candidates


def _points(preset: str, entry: str, values: Mapping[str, Any], grid: Grid) -> list[dict[str, Any]]:
    """Every combination of the options in `grid` that matter to the filter: DFMax does not to a box."""

    def matters(key: str, choices: Collection[Any]) -> bool:
        if not len(choices):
            raise InputError(f"no values are given for {key}")
        first, *others = (make_config(preset, entry, {**values, key: choice}) for choice in choices)
        if first.is_baseline and key in options_of(Recipe):
            return False
        return not others or any(config != first for config in others)

    axes = {
        _option_name(key): choices for key, choices in grid.items() if matters(_option_name(key), choices)
    }
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]


def _option_name(key: str) -> str:
    return key.strip().lstrip("-").replace("-", "_")


def _name_at(name: str, point: Mapping[str, Any]) -> str:
    return "+".join([name, *(f"{key}={value}" for key, value in point.items())])
