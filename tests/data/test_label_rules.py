"""The same labels give the same classes, whichever reader they pass through."""

import csv
from collections import Counter

import numpy as np
import pytest
import soundfile
from PIL import Image

from fsconv.data.dataset import Dataset
from fsconv.data.errors import InputError
from fsconv.data.labels import check_classes
from fsconv.fields.registry import parts_of, preset_class

PRESETS = {"wav": "birdsong", "png": "image"}
FOLDERS = ["wav", "png", "fa"]
TABLES = ["wav", "png", "raven", "csv", "bed", "vcf"]


def bases(length, seed):
    return "".join(np.random.default_rng(seed).choice(list("ACGT"), length))


def write_sample(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    if path.suffix == ".wav":
        tone = np.sin(np.arange(4000) * rng.uniform(1, 2)) * (np.arange(4000) > 3000)
        soundfile.write(path, 0.3 * tone + rng.normal(0, 0.01, 4000), 8000)
    elif path.suffix == ".png":
        Image.fromarray(rng.integers(256, size=(8, 8), dtype=np.uint8)).save(path)
    else:
        path.write_text(f">{seed}\n{bases(64, seed)}\n")


def write_table(folder, kind, labels):
    """One sample for each label. Returns what to read, and the preset's settings."""
    numbered, settings = list(enumerate(labels)), {}
    path = folder / f"labels.{kind if kind in ('bed', 'vcf') else 'tsv'}"
    if kind in ("wav", "png", "raven"):
        ending = "png" if kind == "png" else "wav"
        for n, _ in numbered:
            write_sample(folder / f"{n}.{ending}", n)
        rows = [["path", "label"], *([f"{n}.{ending}", label] for n, label in numbered)]
    if kind == "raven":
        path = folder / "all.selections.txt"
        rows = [["Begin Time (s)", "End Time (s)", "Begin Path", "File Offset (s)", "Species"]]
        rows += [[0.1, 0.5, f"{n}.wav", 0.1, label] for n, label in numbered]
    if kind == "csv":
        rows = [["sequence", "label"], *([bases(64, n), label] for n, label in numbered)]
    if kind in ("bed", "vcf"):
        (folder / "genome.fa").write_text(f">1\n{bases(100 * len(labels), 0)}\n")
        settings = {"genome": str(folder / "genome.fa"), "size": 64}
    if kind == "bed":
        rows = [["chrom", "start", "end", "label"], *([1, 100 * n, 100 * n + 99, x] for n, x in numbered)]
    if kind == "vcf":
        rows = [["#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO"]]
        rows += [[1, 100 * n + 50, ".", "N", "A", ".", ".", f"LABEL={label}"] for n, label in numbered]
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter="\t").writerows(rows)
    return path, settings


def read(kind, paths, **settings):
    """Each class's count, and what was left out."""
    data = Dataset()
    preset = preset_class(PRESETS.get("wav" if kind == "raven" else kind, "gene"))(**settings)
    parts_of(preset).reader(data).read(preset, paths)
    counts = Counter(label for segment in data.segments for label in segment.labels)
    check_classes(counts)
    return counts, data.omissions


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["Owl", "owl", "OWL ", "wren"], {"Owl": 3, "wren": 1}),
        (["me\u0301sange", "m\xe9sange", "owl\u200b", "owl"], {"m\xe9sange": 2, "owl": 2}),
        (["0", "1.0", "1", "0.0"], {"0": 2, "1": 2}),
        (["a", "A", "none"], {"a": 1, "A": 1, "none": 1}),
        (["0", "NA", "1", "", "NaN"], {"0": 1, "1": 1}),
        (["Na", "#REF!", "K", "NAN", "#DIV/0!", "Null"], {"Na": 1, "K": 1}),
    ],
)
def test_labels_in_tables(tmp_path, kind, labels, expected):
    path, settings = write_table(tmp_path, kind, labels)
    counts, omissions = read(kind, [path], **settings)
    assert counts == expected
    assert bool(omissions) == (counts.total() < len(labels))


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (["0.1", "0.2", "1.5"], "measurements"),
        (["Aa", "aa"], "differ only in case"),
        (["owl", "wren", "owl|wren"], "several classes"),
    ],
)
def test_tables_without_classes_are_refused(tmp_path, kind, labels, cause):
    path, settings = write_table(tmp_path, kind, labels)
    with pytest.raises(InputError, match=cause):
        read(kind, [path], **settings)


def read_folders(root, kind, folders, given):
    for n, folder in enumerate(folders.split()):
        write_sample(root / folder / f"{n}.{kind}", n)
    return read(kind, [root / name for name in given.split()])[0]


@pytest.mark.parametrize("kind", FOLDERS)
@pytest.mark.parametrize(
    ("folders", "given"),
    [
        ("pos/siteA pos/siteB/2024 neg/siteA", "."),
        ("pos pos/siteA neg", "pos neg"),
        ("train/pos test/POS/siteA test/neg", "train test"),
    ],
)
def test_labels_from_folders(tmp_path, kind, folders, given):
    assert read_folders(tmp_path, kind, folders, given) == {"pos": 2, "neg": 1}


@pytest.mark.parametrize("kind", FOLDERS)
@pytest.mark.parametrize(
    ("folders", "given", "cause"),
    [
        ("train/pos test/neg", ".", "splits, not classes"),
        ("seg_train/pos seg_test/neg", ".", "splits, not classes"),
        ("pos-train2 pos-val2 neg", ".", "splits, not classes"),
        ("pos neg NA", ".", "missing label"),
        ("pos neg/siteA", "pos neg", "either this folder"),
    ],
)
def test_unclear_folders_are_refused(tmp_path, kind, folders, given, cause):
    with pytest.raises(InputError, match=cause):
        read_folders(tmp_path, kind, folders, given)


def test_classes_may_have_the_word_of_a_split_in_their_names(tmp_path):
    assert len(read_folders(tmp_path, "png", "train_horn test_tone oval arrival", ".")) == 4


@pytest.mark.parametrize("kind", FOLDERS)
def test_a_sample_that_was_copied_into_two_classes_is_not_learnt(tmp_path, kind):
    for name, seed in (("pos/a", 0), ("pos/b", 1), ("neg/a", 2), ("neg/b", 1)):
        write_sample(tmp_path / f"{name}.{kind}", seed)
    with pytest.raises(InputError, match="2 of 4 samples have two labels"):
        read(kind, [tmp_path])
