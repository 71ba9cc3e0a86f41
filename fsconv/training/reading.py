"""From a user's paths to a data set that is checked and grouped."""

from collections import Counter
from pathlib import Path

from fsconv.data.dataset import Dataset
from fsconv.data.errors import InputError
from fsconv.data.files import Paths, as_paths
from fsconv.data.groups import regroup
from fsconv.data.labels import check_classes
from fsconv.data.omissions import files_of_other_kinds
from fsconv.data.progress import counted, say, shortened
from fsconv.data.selection import Selection
from fsconv.fields.interfaces import Reader
from fsconv.fields.preset import Preset
from fsconv.fields.registry import parts_of
from fsconv.training.model import Model
from fsconv.training.options import Run


def read(
    paths: Paths,
    preset: Preset,
    run: Run,
    cache: Path,
    for_training: bool = True,
    earlier: Model | None = None,
) -> Reader:
    """The preset's reader, with all the segments in its `data`. `cache` is the default for --cache.

    `earlier` is a model that training will go on from.
    """
    paths = as_paths(paths)
    for path in paths:
        if not path.exists():
            raise InputError("no such file or folder", path)
    if run.cache is not None:
        cache = Path(run.cache)
        cache.mkdir(parents=True, exist_ok=True)
    data = Dataset(cache, run.group)
    reader = parts_of(preset).reader(data)
    reader.earlier = earlier.pipeline.fit if earlier else None
    data.class_names = Selection(run.classes, earlier.classes if earlier else ())
    reader.read(preset, paths)
    data.class_names.check()
    data.notes += data.class_names.notes()
    used = {*data.tables, *(segment.path for segment in data.segments if segment.path)}
    data.omissions += files_of_other_kinds(paths, parts_of(preset).scanner.suffixes, used)
    if not data.segments:
        left_out = f"; left out {data.omissions[0]}" if data.omissions else ""
        raise InputError(f"no labelled data was found{left_out}", paths[0] if paths else None)

    counts = Counter(label for segment in data.segments for label in segment.labels)
    data.classes = data.classes or sorted(counts)
    if for_training:
        check_classes(counts)
        if len(counts) < (1 if data.output in ("multilabel", "value") else 2):
            raise InputError(f"training needs more classes than this data has: {', '.join(counts) or 'none'}")
    data.merges = regroup(data.segments, run.group)
    for reason, merges in data.merges.items():
        data.notes.append(f"Joined {counted(merges, 'group')} to others, for {reason}.")
    if for_training and (lone := classes_in_one_group(data)):
        data.notes.append(f"In one group only, so never both learnt and tested: {', '.join(lone)}.")

    segments, classes = counted(len(data.segments), preset.unit), counted(len(data.classes), "class")
    groups = counted(len({segment.group for segment in data.segments}), "group")
    learnt = f"with a value of {data.classes[0]}" if data.output == "value" else f"of {classes}"
    say(f"read {segments} {learnt}, in {groups}")
    for note in data.notes:
        say(f"note: {note}")
    for omission in shortened(data.omissions):
        say(f"left out {omission}")
    return reader


def classes_in_one_group(data: Dataset) -> list[str]:
    """The classes that no split can put on both of its sides."""
    pairs = {(label, segment.group) for segment in data.segments for label in segment.labels}
    groups_of_class = Counter(label for label, _ in pairs)
    return sorted(label for label, groups in groups_of_class.items() if groups == 1)
