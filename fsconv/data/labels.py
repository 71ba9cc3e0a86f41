"""What a label is, for sound, DNA and images alike.

A label is the text of a cell, or the name of a folder. The class is what it stands for. Readers find
folders' labels with `folder_labels` and turn labels into classes with `ClassNames`; `check_classes` then
judges the classes of the whole data set.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from os.path import abspath
from pathlib import Path

from fsconv.data.errors import InputError
from fsconv.data.files import suffix
from fsconv.data.progress import listing

LABEL_FILES = ("labels.csv", "labels.tsv", "labels.csv.gz", "labels.tsv.gz")  # a folder's own table
MAX_CLASSES = 5000
FEW_CLASSES = 10  # up to this many, rare classes are no sign of measurements or identifiers
NO_CALL = "nocall"  # BirdNET's label for a stretch in which it found nothing

# As R, pandas, Excel, SQL, Weka and VCF write a missing value. `none` and `unknown` are classes.
_MISSING = re.compile(r"|[.?]|NA|\\N|(?i:<NA>|#?N/A|N\.A\.|NaN|NULL|#(REF|VALUE|DIV/0|NUM|NULL)!|#NAME\?)")
_BACKGROUND_FOLDERS = {"noise", "other", "background", "silence", NO_CALL}
_SPLIT = re.compile(
    r"(?<![a-z])(train(ing)?|test(ing)?|e?val|valid|validation|dev|holdout)([\W_]?set)?(?![a-z])",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[+-]?(\d{1,30}([.,]\d*)?|\.\d+)([eE][+-]\d\d?)?", re.ASCII)


class ClassNames:
    """Gives all the spellings of one class the same name: the first that was seen."""

    def __init__(self) -> None:
        self._by_label: dict[str, str | None] = {}
        self._by_key: dict[str | Decimal, str] = {}

    def of(self, label: str) -> str | None:
        """The class that `label` stands for, or None if it is a missing value."""
        if label not in self._by_label:
            name = _tidy(label)
            self._by_label[label] = None if is_missing(name) else self._by_key.setdefault(_key(name), name)
        return self._by_label[label]


def is_missing(text: str) -> bool:
    return bool(_MISSING.fullmatch(_tidy(text)))


def same_class(label: str, other: str) -> bool:
    return _key(_tidy(label)) == _key(_tidy(other))


def _tidy(label: str) -> str:
    """Compose accents, drop invisible characters and extra spaces, and write `1.0` as `1`."""
    visible = "".join(letter for letter in label if letter != "\0" and unicodedata.category(letter) != "Cf")
    name = " ".join(unicodedata.normalize("NFC", visible).split())
    number = _number(name)
    if number is not None and number == int(number) and re.search("[.,eE]", name):
        return str(int(number))
    return name


def _key(name: str) -> str | Decimal:
    """Equal for the spellings of one class. Case counts in the shortest names: syllables, genotypes."""
    number = _number(name)
    if number is not None:
        return number
    return name if len(name) <= 2 else unicodedata.normalize("NFKC", name).casefold()


def _number(name: str) -> Decimal | None:
    return Decimal(name.replace(",", ".")) if _NUMBER.fullmatch(name) else None


def folder_labels(files: Mapping[Path, Sequence[Path]], named_files: bool = False) -> dict[Path, str]:
    """The label of each file. `files` maps each path that the user gave to the files found under it.

    The label is the first folder below the given one, however deep the file lies. Several given folders
    that hold files themselves are a class each. With `named_files`, a file outside any class folder is a
    class by its own name, as a FASTA file is.
    """
    class_folders = _given_class_folders(files, named_files)
    labels: dict[Path, str] = {}
    for root, found in files.items():
        if root in class_folders:
            labels |= dict.fromkeys(found, _name(root))
            continue
        for file in found:
            folders = file.relative_to(root).parts[:-1]
            if not folders and not named_files:
                cause = "this file has no label; move it into a folder for its class, or give a label table"
                raise InputError(cause, file)
            labels[file] = folders[0] if folders else _stem(file)
    if len(labels) > 1 and len(set(labels.values())) == 1 and labels.keys() == files.keys():
        labels = {file: _name(file.parent) for file in labels}  # yes/seqs.fa and no/seqs.fa
    _check_folder_labels(labels)
    return labels


def _name(folder: Path) -> str:
    return Path(abspath(folder)).name


def _stem(file: Path) -> str:
    return file.name[: file.name.lower().rindex(suffix(file))]


def _given_class_folders(files: Mapping[Path, Sequence[Path]], named_files: bool) -> list[Path]:
    """The given folders, if they are the classes themselves. Refuses those that could be read either way."""
    folders = [root for root in files if root.is_dir() and files[root] and not _SPLIT.fullmatch(_name(root))]
    own_files = {folder: sum(file.parent == folder for file in files[folder]) for folder in folders}
    if len(files) == 1 or not any(own_files.values()):
        return []
    for folder, count in own_files.items():
        if count == 0 or (named_files and count > 1):
            raise InputError(
                "either this folder is a class or its contents are; give the one folder above the classes, "
                f"or name each class, as in {folder / '*'}",
                folder,
            )
    return folders


def _check_folder_labels(labels: Mapping[Path, str]) -> None:
    examples = {label: file for file, label in labels.items()}
    _refuse_splits(examples, next(iter(labels), None))
    for label, file in examples.items():
        if is_missing(label):
            raise InputError(f"{label!r} stands for a missing label; rename it, or move it away", file)


def _refuse_splits(names: Iterable[str], path: Path | None) -> None:
    """Stop before files or folders called `train` and `test`, or `a_train` and `a_test`, are classes."""
    by_rest = defaultdict(list)
    for name in sorted(filter(_SPLIT.search, set(names))):
        by_rest[_SPLIT.sub("", name).casefold()].append(name)
    for splits in by_rest.values():
        if len(splits) > 1:
            raise InputError(
                f"{', '.join(splits)} are splits, not classes; name the folders that hold the classes or "
                "the labelled tables, or move each class's files into a folder of its own",
                path,
            )


def sound_folder_labels(folder: str) -> list[str]:
    """The labels in a sound folder's name, by BirdNET's conventions. None at all means background.

    `owl,wren` holds both. `noise` and its like hold no class, and neither does `-owl`, which has
    sounds that were mistaken for an owl. A comma before a space is part of a name: `Owl, Tawny`.
    """
    if _number(folder) is not None:
        return [folder]
    labels = [label for label in re.split(r",(?! )", folder) if not is_missing(label)]
    return [x for x in labels if not x.startswith("-") and _tidy(x).casefold() not in _BACKGROUND_FOLDERS]


def check_classes(counts: Mapping[str, int]) -> None:
    """Refuse labels that are not classes. `counts` has the number of samples of each."""
    _refuse_measurements(counts)
    samples = sum(counts.values())
    if len(counts) > MAX_CLASSES:
        raise InputError(f"{len(counts):,} classes ({_some(counts)}) are over the limit of {MAX_CLASSES:,}")
    if len(counts) > max(FEW_CLASSES, samples // 2):
        cause = f"{len(counts):,} labels ({_some(counts)}) among {samples:,} samples are not classes"
        raise InputError(f"{cause}; choose the column or the folders that hold the classes")
    _refuse_lookalikes(counts)
    _refuse_combinations(counts)


def _some(names: Iterable[str]) -> str:
    return listing([name[:40] for name in sorted(names)], 6)


def _refuse_measurements(counts: Mapping[str, int]) -> None:
    """Fractions are measurements. So are many whole numbers, if a tenth of them occur only once."""
    numbers = {name: number for name in counts if (number := _number(name)) is not None}
    has_fractions = any(number != int(number) for number in numbers.values())
    seen_once = sum(counts[name] == 1 for name in numbers)
    is_scattered = len(numbers) > FEW_CLASSES and 10 * seen_once >= len(numbers)
    if is_scattered or (has_fractions and len(numbers) > 2):
        raise InputError(
            f"the labels ({_some(numbers)}) look like measurements, and not like classes; "
            "sort the values into classes with names, such as low and high, or for DNA give --target"
        )


def _refuse_lookalikes(classes: Iterable[str]) -> None:
    """`No` beside `no` is a slip, and `Aa` beside `aa` is not: only the user can tell."""
    spellings: dict[str, str] = {}
    for name in classes:
        other = spellings.setdefault(_tidy(name).casefold(), name)
        if other != name and len(name) > 1:
            cause = f"the labels {other!r} and {name!r} differ only in case or in hidden characters"
            raise InputError(f"{cause}; spell them alike, or give them different names")


def _refuse_combinations(classes: Collection[str]) -> None:
    """Beside `owl` and `wren`, neither `owl;wren` nor `-owl` is a third class."""
    known = {_key(name) for name in classes}
    for name in classes:
        if _number(name) is not None:
            continue
        parts = re.split(r" ?[,;|] ?", name)
        if len(parts) > 1 and all(_key(part) in known for part in parts):
            raise InputError(f"the label {name!r} lists several classes; give each sample one class")
        if name.startswith("-") and _key(name[1:]) in known:
            raise InputError(f"the label {name!r} says only what a sample is not; give it a class's name")
