from collections import Counter

import numpy as np
import pytest
import soundfile
from PIL import Image

from fsconv.data.errors import InputError
from fsconv.data.selection import Selection
from fsconv.fields.registry import preset_class
from fsconv.training.options import Run
from fsconv.training.reading import read

CLINVAR = ["Pathogenic", "Pathogenic,_low_penetrance", "Likely_pathogenic", "Benign/Likely_benign", "Unsure"]


@pytest.mark.parametrize(
    ("entries", "labels", "classes"),
    [
        ([], ["owl", "Owl", "NA"], ["owl", "owl", None]),
        (["Owl", "1"], ["owl", "wren", "1.0"], ["owl", None, "1"]),
        (["bad=pathogenic*+Likely_pathogenic", "ok=Benign*"], CLINVAR, ["bad", "bad", "bad", "ok", None]),
        (["ignore=wren"], ["owl", "wren"], ["owl", None]),
        (["owl", "ignore=x", "rest=*"], ["owl", "x", "y", "?"], ["owl", None, "rest", None]),
        (["tit=blue+great"], ["blue", "tit", "coal"], ["tit", "tit", None]),
        (["1=2+3", "0=1"], ["1", "2", "3", "0"], ["0", "1", "1", "0"]),
        (["benign=Benign*"], ["Benign", "Benign/Likely_benign"], ["benign", "benign"]),
        (["a=b", "b=a"], ["a", "b"], ["b", "a"]),
        (["ignore=owl", "owl=Strix"], ["owl", "Strix"], [None, "owl"]),
        (["tit=blue", "rest=*"], ["tit", "coal"], ["tit", "rest"]),
        (["CD4+", "b=[x]*"], ["CD4+", "CD4", "[x]1", "x1"], ["CD4+", None, "b", None]),
    ],
)
def test_entries_keep_merge_and_ignore(entries, labels, classes):
    assert list(map(Selection(entries).of, labels)) == classes


def reading(folder, preset, classes, *names, **options):
    paths = [folder / name for name in names] or [folder]
    return read(paths, preset_class(preset)(**options), Run(classes=classes), folder).data


def counts(data):
    return Counter(label for segment in data.segments for label in segment.labels)


def noise(path, seed):
    soundfile.write(path, np.random.default_rng(seed).normal(0, 0.1, 64000), 32000)


def test_other_species_are_background_and_ignored_marks_are_not(tmp_path):
    for seed, name in enumerate("abc"):
        noise(tmp_path / f"{name}.wav", seed)
    (tmp_path / "labels.csv").write_text(
        "path,label,start,end\na.wav,owl,0,2\nb.wav,jay,0,2\nc.wav,dunno,0,2\n"
    )
    data = reading(tmp_path, "birdsong", ("owl", "ignore=dunno"), annotated=True)
    assert {(each.path.name, each.labels) for each in data.segments} == {("a.wav", ("owl",)), ("b.wav", ())}
    assert "Not among --classes: dunno, jay." in data.notes

    data = reading(tmp_path, "birdsong", ("owl", "jay"))
    assert [(each.cause, each.records) for each in data.omissions] == [("--classes leaves out the label", 1)]
    with pytest.raises(InputError, match=r"'owls', which no label matches; found: dunno, jay, owl"):
        reading(tmp_path, "birdsong", ("owls", "jay"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.csv", "path,start,end\na.wav,0.5,0.8\n"),
        ("a.Table.1.selections.txt", "Selection\tBegin Time (s)\tEnd Time (s)\n1\t0.5\t0.8\n"),
        ("a.Table.1.selections.txt", "Begin Time (s)\tEnd Time (s)\tAnnotation\n0.5\t0.8\t\n"),
        ("a.txt", "0.5\t0.8\t\n"),
    ],
)
def test_a_table_without_labels_gets_the_one_class(tmp_path, name, text):
    noise(tmp_path / "a.wav", 0)
    (tmp_path / name).write_text(text)
    data = reading(tmp_path, "birdsong", ("owl",), annotated=True)
    assert counts(data) == {"owl": 1} and f"taken as owl: {tmp_path / name}." in " ".join(data.notes)


def test_labels_in_an_unknown_column_are_not_overwritten(tmp_path):
    noise(tmp_path / "a.wav", 0)
    (tmp_path / "labels.csv").write_text("path,start,end,bird\na.wav,0,0.5,owl\na.wav,1,1.5,jay\n")
    with pytest.raises(InputError, match="'bird' seems to hold the labels"):
        reading(tmp_path, "birdsong", ("owl",), annotated=True)


def test_dna_labels_are_merged_and_a_file_without_any_is_named(tmp_path):
    rng = np.random.default_rng(0)
    bases = ["".join(rng.choice(list("ACGT"), 80)) for _ in range(6)]
    rows = [f"{sequence},{label}" for sequence, label in zip(bases, "aabcc", strict=False)]
    (tmp_path / "known.csv").write_text("\n".join(["sequence,label", *rows]))
    (tmp_path / "more.fa").write_text(f">one\n{bases[5]}\n")
    data = reading(tmp_path, "gene", ("yes=a+b", "no="), "known.csv", "more.fa")
    assert counts(data) == {"yes": 3, "no": 1}
    assert [omission.records for omission in data.omissions] == [2]


def test_image_folders_are_merged_and_left_out(tmp_path):
    for seed, name in enumerate(["cat", "dog", "wolf", "car"]):
        (tmp_path / name).mkdir()
        pixels = np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / name / "a.png")
    data = reading(tmp_path, "image", ("cat", "canine=dog+wolf"), resize=16)
    assert counts(data) == {"cat": 1, "canine": 2}
    assert [omission.cause for omission in data.omissions] == ["--classes leaves out the label"]
