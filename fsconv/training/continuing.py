"""`train --init MODEL`: going on from an earlier model, without testing on what that one has learnt."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from pathlib import PurePath
from typing import Any

from fsconv.data.dataset import UNNAMED_GROUP, Dataset, Segment
from fsconv.data.errors import InputError
from fsconv.data.progress import listing
from fsconv.fields.options import checked, flag, options_of
from fsconv.fields.registry import preset_class
from fsconv.training import store
from fsconv.training.config import Config, make_config
from fsconv.training.model import Model
from fsconv.training.splits import hold_out

KEY_LENGTH = 12  # hexadecimal digits


def take_init(preset: str, options: dict[str, Any]) -> str | None:
    """Remove --init from `options` and return it, unless it is one of the preset's own choices."""
    own = options_of(preset_class(preset)).get("init")
    if own and str(options.get("init")).lower() in own.choices:
        return None
    path = options.pop("init", None)
    return None if path is None else str(path)


def config_after(earlier: Model, preset: str, filters: str | None, given: dict[str, Any]) -> Config:
    """The given options, with those of the earlier model that decide its network and that one's input."""
    kind = type(earlier.preset)
    if kind.name != preset:
        raise InputError(f"--init is a {kind.name} model, and --preset is {preset}")
    if filters is not None or "dfmax" in given:
        raise InputError("--init keeps the earlier model's filters; leave out --filters and --dfmax")
    fixed = {*options_of(kind, "fit", "net"), *kind.input_options}
    fixed |= {field.name for field in fields(earlier.pipeline.fit)}
    inherited = {name: value for name, value in earlier.preset.settings().items() if name in fixed}
    for name, value in checked(kind, given).items():
        if inherited.get(name, value) != value:
            raise InputError(f"{flag(name)} differs from that of the model in --init; leave it out")
    config = make_config(preset, None, given | inherited, earlier.training.get("filter"))
    return replace(config, filter="earlier", dfmax=())  # so that no shapes are designed


def adopt_classes(earlier: Model, data: Dataset) -> None:
    """Put the data's classes in the earlier model's order. A class with no examples would be unlearnt."""
    if missing := [name for name in earlier.classes if name not in data.classes]:
        cause = f"the data has no {listing(missing, 10)}, which the model in --init would forget"
        raise InputError(f"{cause}; give its training data too")
    if new := [name for name in data.classes if name not in earlier.classes]:
        cause = f"the model in --init has no class {listing(new, 10)}"
        raise InputError(f"{cause}; choose its classes with --classes, or train without --init")
    if data.output != earlier.output:
        cause = f"the model in --init has the output {earlier.output}, and this data gives {data.output}"
        raise InputError(f"{cause}; read the data with the options that the model was trained with")
    data.classes = list(earlier.classes)


def split_after(
    earlier: Model, data: Dataset, share: float, seed: int
) -> tuple[list[Segment], list[Segment]]:
    """(kept, held out): the groups that the earlier model held out, and `share` of those that are new."""
    record = earlier.training.get("groups")
    if share and record is None:
        data.notes.append("The model in --init does not record what it learnt from, so no data can test it.")
    if not share or record is None:
        return list(data.segments), []
    learnt = _groups_among(data.segments, record["learnt"])
    held = _groups_among(data.segments, record["held_out"]) - learnt
    if new := [each for each in data.segments if each.group not in learnt and each.group not in held]:
        held |= {segment.group for segment in hold_out(new, share, seed)[1]}
    kept = [segment for segment in data.segments if segment.group not in held]
    return kept, [segment for segment in data.segments if segment.group in held]


def refuse_learnt(earlier: Model, held: Sequence[Segment]) -> None:
    """Raise InputError if the earlier model has, or may have, learnt from a group of `held`."""
    record = earlier.training.get("groups")
    if seen := _groups_among(held, record["learnt"]) if record else {segment.group for segment in held}:
        raise InputError(f"the model in --init may have learnt from {listing(sorted(seen))}; test on others")


def record_groups(
    earlier: Model | None, learnt: Sequence[Segment], held: Sequence[Segment]
) -> dict[str, list[str]] | None:
    """Keys by which a later run knows the groups of both sides. None if an earlier model's are not known."""
    before = earlier.training.get("groups") if earlier else {"learnt": [], "held_out": []}
    if before is None:
        return None
    sides = {"learnt": learnt, "held_out": held}
    return {side: sorted({*before[side], *_keys(segments)}) for side, segments in sides.items()}


def _keys(segments: Sequence[Segment]) -> set[str]:
    """Two for each group, so that it is known after it was renamed or changed: its name, and one segment."""
    identities = defaultdict(list)
    for segment in segments:
        identities[segment.group].append(segment.identity)
    named = (group for group in identities if not group.startswith(UNNAMED_GROUP))
    return {*map(_name_key, named), *(min(each).hex()[:KEY_LENGTH] for each in identities.values())}


def _name_key(group: str) -> str:
    """A group is often a file, whose folder may have moved."""
    return store.fingerprint(PurePath(group).name)[:KEY_LENGTH]


def _groups_among(segments: Sequence[Segment], keys: Iterable[str]) -> set[str]:
    known = set(keys)
    by_name = {group for group in {segment.group for segment in segments} if _name_key(group) in known}
    return by_name | {each.group for each in segments if each.identity.hex()[:KEY_LENGTH] in known}
