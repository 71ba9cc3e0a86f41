"""One thing to train, with every setting settled; and the lists of them that an evaluation compares."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fsconv.data.errors import InputError
from fsconv.training.options import Recipe, Shaping, checked, flag, listed, options
from fsconv.training.preset import Preset
from fsconv.training.presets import preset_class

MAX_BOX = 101  # along one axis of a baseline filter
Grid = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Plan:
    name: str
    kind: type[Preset]
    settings: dict[str, Any]  # the preset's, as far as the user gave them
    recipe: Recipe  # its l1 is 0 unless the filter asks for the penalty
    filter: str  # "shaped", "default", a box such as "3x5", or one of the preset's rivals
    dfmax: tuple[int, ...]  # empty unless the filter is shaped

    def preset(self) -> Preset:
        preset = self.kind(**self.settings)
        preset.check()
        return preset

    def settings_of(self, *stages: str) -> dict[str, Any]:
        """The settings that the given stages depend on."""
        fields = options(self.kind).values()
        return {f.name: self.settings.get(f.name, f.default) for f in fields if f.metadata["stage"] in stages}

    @property
    def box(self) -> tuple[int, ...] | None:
        return tuple(map(int, self.filter.split("x"))) if re.fullmatch(r"\d+(x\d+)*", self.filter) else None


def make_plan(preset: str, filters: str | None, values: Mapping[str, Any], name: str | None = None) -> Plan:
    """Settle one entry of --filters, such as `5x5+l1` or `shaped+lr=3e-4`, over the options in `values`."""
    kind = preset_class(preset)
    entry = (filters or kind.filters[0]).strip()
    base, *extras = re.split(r"\+(?=[A-Za-z])", entry)
    own = {_name(key): value for key, is_set, value in (e.partition("=") for e in extras) if is_set}
    flags = {extra.lower() for extra in extras if "=" not in extra}
    if flags - {"l1"}:
        raise InputError(f"--filters {entry}: after a + comes l1 or NAME=VALUE")
    given = {**values, **own}
    known = [name for owner in (kind, Recipe, Shaping) for name in options(owner)]
    if unknown := [key for key in given if key not in known]:
        choices = ", ".join(map(flag, known))
        raise InputError(f"{flag(unknown[0])} is no setting of the {preset} preset, which has {choices}")
    settings, training, shaping = (
        checked(owner, {key: value for key, value in given.items() if key in options(owner)})
        for owner in (kind, Recipe, Shaping)
    )
    recipe = replace(kind.recipe, **training)
    if not flags and "l1" not in own:
        recipe = replace(recipe, l1=0.0)
    base = base.lower()
    dfmax = (shaping.get("dfmax") or kind.dfmax) if base == "shaped" else ()
    plan = Plan(name or entry, kind, settings, recipe, base, dfmax)
    names = dict.fromkeys(["shaped", *(f for f in kind.filters if f.isalpha()), *kind.rivals])
    box = plan.box
    if base not in names and not (box and len(box) == kind.ndim and min(box) > 0 and max(box) <= MAX_BOX):
        example = "x".join("3" * kind.ndim)
        raise InputError(f"--filters {entry}: expected {', '.join(names)}, or a box such as {example}")
    plan.preset()
    return plan


def make_arms(
    preset: str, filters: str | Sequence[str] | None, values: Mapping[str, Any], sweep: Grid, tune: Grid
) -> dict[str, list[Plan]]:
    """Each filter at each point of `sweep`, by name, with its candidates: one for each point of `tune`.

    A setting that makes no difference to a filter, as DFMax to a box, doesn't multiply it.
    """
    if isinstance(filters, str):
        filters = listed(filters)
    if both := {*map(_name, sweep)} & {*map(_name, tune)}:
        raise InputError(f"{flag(min(both))} cannot be both swept and tuned")
    arms = {}
    for entry in filters or preset_class(preset).filters:
        for point in _points(preset, entry, values, sweep):
            name, given = _label(entry.strip(), point), {**values, **point}
            candidates = _points(preset, entry, given, tune)
            arms[name] = [make_plan(preset, entry, {**given, **c}, _label(name, c)) for c in candidates]
    return arms


def _points(preset: str, entry: str, values: Mapping[str, Any], grid: Grid) -> list[dict[str, Any]]:
    def matters(key: str, choices: Collection[Any]) -> bool:
        first, *others = (make_plan(preset, entry, {**values, key: choice}) for choice in choices)
        if first.filter in first.kind.rivals and key in options(Recipe):
            return False
        return not others or any(plan != first for plan in others)

    if empty := [key for key, choices in grid.items() if not len(choices)]:
        raise InputError(f"no values are given for {empty[0]}")
    axes = {_name(key): choices for key, choices in grid.items() if matters(_name(key), choices)}
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]


def _name(key: str) -> str:
    return key.strip().lstrip("-").replace("-", "_")


def _label(name: str, point: Mapping[str, Any]) -> str:
    return "+".join([name, *(f"{key}={value}" for key, value in point.items())])
