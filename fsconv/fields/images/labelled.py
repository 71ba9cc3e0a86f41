"""A training set of photographs, with labels from class folders or a table."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from fsconv.data.conflicts import leave_out_conflicts
from fsconv.data.dataset import Dataset, Segment
from fsconv.data.errors import InputError
from fsconv.data.files import find_files, open_text, suffix
from fsconv.data.groups import link
from fsconv.data.labels import LABEL_FILES, folder_labels
from fsconv.data.omissions import Omission
from fsconv.data.progress import progress
from fsconv.fields.images.pictures import SUFFIXES, near_copies, read_image

FEW_COPIES = 5  # so many images that look alike are always copies
_PATH = {"path": ["file", "filename", "file name", "filepath", "file path", "image", "image path"]}
_LABEL = {"label": ["class", "category", "species"]}
_IMAGE_NAME = re.compile("|".join(map(re.escape, SUFFIXES)), re.IGNORECASE)
_OUR_SCORES = re.compile(r"file\W+label\W+score_")  # the header that `predict` writes


class Labelled(NamedTuple):
    path: Path
    label: str  # as written
    columns: Mapping[str, str]


def read_labelled_images(paths: Sequence[Path], data: Dataset, side: int) -> None:
    """Add the images to `data`, with their shorter side scaled to `side`."""
    failures: dict[str, InputError] = {}
    for path, label, columns in progress(labelled_images(paths, data), "reading", unit="image"):
        name = data.class_of(path, label)
        if name is None:
            continue
        try:
            pixels = read_image(path, side)
        except InputError as error:
            data.omissions.append(Omission.from_error(path, error))
            failures.setdefault(name, error)
            continue
        data.add(pixels, name, name=str(path), path=path, columns=columns)
    if lost := sorted(failures.keys() - {segment.labels[0] for segment in data.segments}):
        raise InputError(f"no image of the class {lost[0]!r} can be read: {failures[lost[0]]}")
    leave_out_conflicts(data)
    _link_copies(data.segments)


def _link_copies(segments: Sequence[Segment]) -> None:
    """Keep copies of a picture together.

    Where most of a class looks alike, as under a fixed camera, the likeness is what there is to learn.
    There only those pairs count as copies that are far closer than the usual pair.
    """
    pairs = [(segments[i], segments[j], gap) for i, j, gap in near_copies([s.data for s in segments])]
    clusters = DisjointSet(segments)
    for one, other, _ in pairs:
        clusters.merge(one, other)
    class_sizes = Counter(segment.labels for segment in segments)
    by_cluster = defaultdict(list)
    for pair in pairs:
        by_cluster[clusters[pair[0]]].append(pair)
    for member, own_pairs in by_cluster.items():
        limit = math.inf
        if clusters.subset_size(member) > max(class_sizes[member.labels] / 2, FEW_COPIES):
            limit = statistics.median(gap for _, _, gap in own_pairs) / 2
        for one, other, gap in own_pairs:
            if gap <= limit:
                link([one, other], "copies of one picture")


def labelled_images(paths: Sequence[Path], data: Dataset) -> list[Labelled]:
    """The images of tables and folders. `data` gets the tables that were read, and what was not."""
    labelled: list[Labelled] = []
    in_class_folders: dict[Path, list[Path]] = {}
    for path in paths:
        if suffix(path) in SUFFIXES and not path.is_dir():
            raise InputError("a single image has no label; give a folder of class folders, or a table", path)
        if not path.is_dir():
            labelled += _from_table(path, data)
            continue
        files = find_files([path], SUFFIXES)
        if not files:
            raise InputError("no images in this folder", path)
        if table := _own_table(path, files, len(paths) > 1, data):
            labelled += _from_table(table, data)
            listed = {item.path.resolve() for item in labelled}
            unlisted = [file for file in files if file.resolve() not in listed]
            data.omissions += [Omission(file, f"{table.name} does not list it") for file in unlisted]
        else:
            in_class_folders[path] = files
    labels = folder_labels({path: in_class_folders.get(path, []) for path in paths})
    return labelled + [Labelled(file, label, {}) for file, label in labels.items()]


def _from_table(table: Path, data: Dataset) -> Iterator[Labelled]:
    data.tables.append(table)
    for row in data.class_names.read_table(table, _PATH, _LABEL):
        path = table.parent / row["path"].replace("\\", "/")
        if not path.is_file():
            raise row.error(f"there is no file {path}; paths count from the table's folder")
        yield Labelled(path, row.get("label"), row.cells)


def _own_table(folder: Path, files: Sequence[Path], may_be_class: bool, data: Dataset) -> Path | None:
    """The folder's labels.csv; or else its only table of images, where no folders give the classes."""
    tables = [path for path in find_files([folder], (".csv", ".tsv")) if path.parent == folder]
    usable = [table for table in tables if _lists_images(table)]
    subfolders = {file.relative_to(folder).parts[0] for file in files if file.parent != folder}
    is_class = may_be_class and any(file.parent == folder for file in files)
    chosen = next((table for table in usable if table.name.lower() in LABEL_FILES), None)
    if chosen is None and len(usable) == 1 and len(subfolders) < 2 and not is_class:
        chosen = usable[0]
    cause = "not taken for labels; give the table itself to use it"
    data.omissions += [Omission(table, cause) for table in tables if table != chosen]
    return chosen


def _lists_images(table: Path) -> bool:
    """A labels.csv may be only a key to the class folders' names, and our own scores are no labels."""
    with open_text(table, errors="replace") as file:
        text = file.read(2**16).replace("\0", "")  # UTF-16 too, so that it is refused and not passed over
    return bool(_IMAGE_NAME.search(text)) and not _OUR_SCORES.search(text)
