import pytest

from fsconv.data.errors import InputError
from fsconv.data.files import find_files
from fsconv.data.labels import ClassNames, check_classes, folder_labels, sound_folder_labels


def classes(*labels):
    names = ClassNames()
    return [names.of(label) for label in labels]


@pytest.mark.parametrize(
    ("spellings", "name"),
    [
        (["Tawny owl", "tawny  OWL ", "Tawny\xa0owl", "\u200bTawny owl\0", "\uff34awny owl"], "Tawny owl"),
        (["Me\u0301sange", "M\xe9sange", "M\xc9SANGE"], "M\xe9sange"),
        (["1.0", "1", "+1", "1,0", "01", "1.000000000000000000e+00"], "1"),
        (["007", "7"], "007"),
        (["", " ", "NA", "NaN", "nan", "#N/A", "<NA>", "NULL", "."], None),
    ],
)
def test_spellings_of_one_class_get_one_name(spellings, name):
    assert set(classes(*spellings)) == {name}


def test_different_classes_keep_their_names():
    labels = ["a", "A", "none", "unknown", "-", "+", "-1", "1", "2E1", "inf", "Owl, Tawny"]
    assert classes(*labels) == labels
    check_classes(dict.fromkeys(labels, 5))


@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        ({"0.1": 50, "0.2": 50, "1": 50, "ND": 3}, "measurements"),
        ({str(n): 1 + 9 * (n < 15) for n in range(20)}, "measurements"),
        ({f"peak{n}": 1 for n in range(30)}, "are not classes"),
        ({f"c{n}": 9 for n in range(5001)}, "over the limit"),
        ({"AA": 5, "Aa": 5}, "differ only in case"),
        ({"owl": 5, "wren": 5, "owl; wren": 5}, "several classes"),
        ({"owl": 5, "-owl": 5}, "what a sample is not"),
    ],
)
def test_what_is_no_class_is_refused(counts, cause):
    with pytest.raises(InputError, match=cause):
        check_classes(counts)


def test_numbered_classes_are_classes():
    check_classes({str(n): 20 for n in range(100)})


@pytest.mark.parametrize(
    ("folder", "labels"),
    [("owl,wren", ["owl", "wren"]), ("Noise", []), ("-owl", []), ("wren,-owl", ["wren"]), ("-1", ["-1"])],
)
def test_birdnet_folders(folder, labels):
    assert sound_folder_labels(folder) == labels


def labels_of(tmp_path, files, given):
    for name in files.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    found = {tmp_path / root: find_files([tmp_path / root], [".fa", ".png"]) for root in given.split()}
    labels = folder_labels(found, named_files=".fa" in files)
    return " ".join(labels[tmp_path / name] for name in files.split())


@pytest.mark.parametrize(
    ("files", "given", "labels"),
    [
        ("a/x/1.png a/2.png b/x/y/1.png", ".", "a a b"),
        ("a/1.png a/x/2.png b/1.png", "a b", "a a b"),
        ("train/a/1.png test/b/1.png", "train test", "a b"),
        ("2023/a/1.png 2024/b/1.png", "2023 2024", "a b"),
        ("a.fa.gz b/x/1.fa", ".", "a b"),
        ("a/s.fa b/s.fa", "a/s.fa b/s.fa", "a b"),
        ("train/a.fa train/b.fa test/a.fa", "train test", "a b a"),
    ],
)
def test_folder_level(tmp_path, files, given, labels):
    assert labels_of(tmp_path, files, given) == labels


@pytest.mark.parametrize(
    ("files", "given", "cause"),
    [
        ("1.png a/1.png", ".", "has no label"),
        ("a/1.png b/x/1.png", "a b", "either this folder"),
        ("a/x.fa a/y.fa b/x.fa b/y.fa", "a b", "either this folder"),
        ("train/a/1.png test/a/1.png", ".", "splits, not classes"),
        ("a/1.png NA/1.png", ".", "missing label"),
    ],
)
def test_unclear_folders_are_refused(tmp_path, files, given, cause):
    with pytest.raises(InputError, match=cause):
        labels_of(tmp_path, files, given)
