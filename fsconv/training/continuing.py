"""`train --init MODEL`: going on from an earlier model, without testing on what that one has learnt."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import nn

from fsconv.data.dataset import UNNAMED_GROUP, Dataset, Segment
from fsconv.data.errors import InputError
from fsconv.data.progress import listing
from fsconv.fields.options import checked, flag, options_of
from fsconv.fields.registry import preset_class
from fsconv.training import store
from fsconv.training.config import Config, make_config
from fsconv.training.model import Model
from fsconv.training.splits import divide, hold_out, keep_learnable

KEY_LENGTH = 12  # hexadecimal digits
MAX_KEYS = 4_000_000  # more would not fit the 100 MB that safetensors allows a model's record


def take_init(preset: str, options: dict[str, Any]) -> str | None:
    """Remove --init from `options` and return it, unless it is one of the preset's own choices."""
    own = options_of(preset_class(preset)).get("init")
    if own and str(options.get("init")).lower() in own.choices:
        return None
    path = options.pop("init", None)
    if path == "":  # as an unset shell variable leaves it
        raise InputError("--init is empty; name a model, or leave it out")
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
    entry = kind.filters[0] + ("+l1" if earlier.training.get("recipe", {}).get("l1") else "")
    config = make_config(preset, entry, given | inherited, earlier.training.get("filter"))
    return replace(config, filter="earlier", dfmax=())  # so that no shapes are designed


def adopt_classes(earlier: Model, data: Dataset, selection: Sequence[str]) -> None:
    """Put the earlier model's classes first, in its order. A class with no examples would be unlearnt.

    `selection` is this run's `--classes`.
    """
    if missing := [name for name in earlier.classes if name not in data.classes]:
        cause = f"the data has no {listing(missing, 10)}, which the model in --init would forget"
        raise InputError(f"{cause}; give its training data too")
    new = [name for name in data.classes if name not in earlier.classes]
    earlier_selection = earlier.training.get("selection")
    if new and earlier_selection and not selection:
        cause = f"the model in --init was trained with --classes {','.join(earlier_selection)}"
        raise InputError(f"{cause}; give that again, or name {listing(new, 10)} there too")
    if data.output != earlier.output and (earlier.output, data.output) != ("logit", "softmax"):
        cause = f"the model in --init has the output {earlier.output}, and this data gives {data.output}"
        raise InputError(f"{cause}; read the data with the options that the model was trained with")
    data.classes = [*earlier.classes, *new]


def take_weights(earlier: Model, member: int, net: nn.Module) -> None:
    """Give `net` the weights of one of the earlier networks. Those of a new class start at zero."""
    weights = earlier.nets[member].state_dict()
    first = 1 if earlier.output == "logit" else 0  # a single logit is the second class's, beside a zero
    for name, tensor in net.state_dict().items():
        if tensor.shape != weights[name].shape:  # along the axis of the outputs
            sizes = zip(weights[name].shape, tensor.shape, strict=True)
            place = tuple(slice(None) if old == new else slice(first, first + old) for old, new in sizes)
            tensor.zero_()[place] = weights[name]
            weights[name] = tensor
    net.load_state_dict(weights)


def split_after(
    earlier: Model, data: Dataset, share: float, seed: int
) -> tuple[list[Segment], list[Segment]]:
    """(kept, held out): the groups that the earlier model held out, and `share` of those that are new."""
    record, segments = earlier.training.get("groups"), data.segments
    if share and record is None:
        data.notes.append("The model in --init does not record what it learnt from, so no data can test it.")
    if not share or record is None:
        return list(segments), []
    learnt, held = _known_groups(segments, record)
    if new := [each for each in segments if each.group not in learnt and each.group not in held]:
        held |= {segment.group for segment in hold_out(new, share, seed)[1]}
    return divide(segments, keep_learnable(segments, np.array([each.group in held for each in segments])))


def refuse_learnt(earlier: Model, held: Sequence[Segment]) -> None:
    """Raise InputError if the earlier model has, or may have, learnt from a group of `held`."""
    record = earlier.training.get("groups")
    if seen := _known_groups(held, record)[0] if record else {segment.group for segment in held}:
        raise InputError(f"the model in --init may have learnt from {listing(sorted(seen))}; test on others")


def record_groups(
    earlier: Model | None, learnt: Sequence[Segment], held: Sequence[Segment]
) -> dict[str, list[str]] | None:
    """Keys by which a later run knows both sides. None if they are too many, or an earlier model has none.

    Each group's name has a key, and so has each segment, since a later run may group them otherwise.
    """
    before = earlier.training.get("groups") if earlier else {"learnt": [], "held_out": []}
    if before is None:
        return None
    record = {}
    for side, segments in ("learnt", learnt), ("held_out", held):
        names = {segment.group for segment in segments if not segment.group.startswith(UNNAMED_GROUP)}
        record[side] = sorted({*before[side], *map(_name_key, names), *map(_content_key, segments)})
    return record if sum(map(len, record.values())) <= MAX_KEYS else None


def _name_key(group: str) -> str:
    """A group is often a file, whose folder may have moved."""
    return store.fingerprint(PurePath(group).name)[:KEY_LENGTH]


def _content_key(segment: Segment) -> str:
    return segment.identity.hex()[:KEY_LENGTH]


def _known_groups(segments: Sequence[Segment], record: Mapping[str, list[str]]) -> tuple[set[str], set[str]]:
    """Of these segments' groups: (those that were or may have been learnt from, those that were held out)."""
    name_keys = {group: _name_key(group) for group in {segment.group for segment in segments}}
    by_name, by_content = {}, {}
    for side, keys in record.items():
        known = set(keys)
        by_name[side] = {group for group, key in name_keys.items() if key in known}
        by_content[side] = {segment.group for segment in segments if _content_key(segment) in known}
    # Files of one name, in two folders, may have lain on both sides. Then their content decides.
    surely_held = by_name["held_out"] & by_content["held_out"]
    learnt = by_content["learnt"] | (by_name["learnt"] - surely_held)
    return learnt, (by_name["held_out"] | by_content["held_out"]) - learnt
