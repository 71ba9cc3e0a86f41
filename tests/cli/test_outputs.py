"""Every command replaces what it wrote and nothing else, and hides nothing that it left out."""

import functools
import json
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from fsconv.cli import demo, main
from fsconv.data.dataset import ArrayCache
from fsconv.data.omissions import Omission
from fsconv.fields.dna.reader import GeneReader
from fsconv.training import load_model

RELEASED = Path(__file__).parents[1] / "training/released"
DATA = "data --preset gene --quiet"
TINY = "--width 0.05 --epochs 1 --filters 5"
# Each command, and files that it writes into the folder `out`.
COMMANDS = {
    "predict": ("predict gene.safetensors data --out out/s.csv --quiet", ["s.csv", "s.csv.skipped.csv"]),
    "train": (f"train {DATA} {TINY} --out out/m", ["m", "m.skipped.csv"]),
    "shapes": (f"shapes {DATA} --dfmax 3 --out out", ["shapes.json", "shapes.png", "skipped.csv"]),
    "evaluate": (
        f"evaluate {DATA} {TINY} --folds 2 --out out",
        ["summary.csv", "scores.csv", "extra.csv", "report.json", "epochs.png", "skipped.csv"],
    ),
    "demo": ("demo --out out", ["synthetic-calls/labels.csv", "shapes/shapes.json", "model.safetensors"]),
}
USERS_TEXTS = ["filter,mine\n1,2\n", "{}", "path,start,end,label,score\na.wav,1,2,owl,sure\n"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    rng = np.random.default_rng(0)
    for name in "AC":
        sequences = ("".join(rng.choice(list(name + "ACGT"), 64)) for _ in range(10))
        Path(f"data/{name}.fa").write_text("".join(f">{name}{i}\n{s}\n" for i, s in enumerate(sequences)))
    shutil.copy(RELEASED / "gene-2.safetensors", "gene.safetensors")
    # Drawing, and the demo at its full size, would take most of the time.
    monkeypatch.setattr(Figure, "savefig", lambda _, path, **__: Path(path).write_bytes(b"picture"))
    monkeypatch.setattr(demo, "write_calls", functools.partial(demo.write_calls, recordings=1))
    monkeypatch.setattr(demo.training, "train", functools.partial(demo.training.train, width=0.05))
    monkeypatch.setattr(demo, "EPOCHS", 1)
    monkeypatch.setattr(demo, "_time", lambda *_: None)


def run(command):
    return main(COMMANDS[command][0].split())


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(command, name, capsys):
    before = contents()
    capsys.readouterr()
    assert run(command) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert name in error and "would be lost" in error
    assert contents() == before


@pytest.mark.parametrize(("command", "name"), [(c, name) for c in COMMANDS for name in COMMANDS[c][1]])
def test_a_users_file_is_never_replaced(command, name, capsys):
    path = Path("out", name)
    path.parent.mkdir(parents=True)
    for text in USERS_TEXTS:
        path.write_text(text)
        assert_refused(command, name, capsys)


@pytest.mark.parametrize("command", ["predict", "demo"])
def test_another_model_is_never_replaced(command, capsys):
    name = "s.csv" if command == "predict" else "model.safetensors"
    Path("out").mkdir()
    shutil.copy(RELEASED / "birdsong-2.safetensors", f"out/{name}")
    assert_refused(command, name, capsys)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_rerun_replaces_its_own_output_until_that_is_edited(command, capsys):
    assert run(command) == 0
    assert run(command) == 0
    for receipt in Path("out").glob(".*"):  # version 0.2 wrote none
        receipt.unlink()
    assert run(command) == 0
    name = COMMANDS[command][1][0]
    path = Path("out", name)
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]) or b"mine")
    assert_refused(command, name, capsys)


@pytest.mark.parametrize(
    "text",
    [
        "path,label,score,status,score_owl,score_wren\na.wav,owl,0.9,ok,0.9,1e-05\nb.wav,,,silent,,\n",
        "path,start,end,label,score\na.wav,0.0,0.37,owl,1.0\n",
        "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq (Hz)\tBegin File"
        "\tBegin Path\tFile Offset (s)\tlabel\tscore\n",
        "file,id,chrom,pos,strand,ref,alt,status,label,ref_score_1,alt_score_1\na.vcf,.,1,5,,A,C,ok,1,0.2,0.7\n",
        "file,label,score_green,score_red\nimage.png,red,0.47164,0.52836\n",
    ],
)
def test_the_tables_of_version_0_2_are_replaced(text):
    Path("out").mkdir()
    Path("out/s.csv").write_text(text)
    Path("out/s.csv.skipped.csv").write_text("path,cause\nb.wav,empty\n")
    assert run("predict") == 0
    assert Path("out/s.csv").read_text() != text and not Path("out/s.csv.skipped.csv").exists()


def test_a_users_file_beside_a_report_is_not_removed(capsys):
    assert run("evaluate") == 0
    Path("out/extra.csv").write_text(USERS_TEXTS[0])
    assert_refused("evaluate", "extra.csv", capsys)


def test_a_link_is_written_through():
    Path("out").mkdir()
    Path("out/s.csv").symlink_to("../real.csv")
    assert run("predict") == 0
    assert Path("out/s.csv").is_symlink() and len(Path("real.csv").read_text().splitlines()) == 21


def test_a_full_cache_disk_names_the_option():
    cache, limits = ArrayCache("."), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="--cache"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            cache.add(np.zeros(200))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def omitting(monkeypatch):
    """The gene reader, which now also reports a table and an omission."""
    read = GeneReader.read

    def read_and_omit(reader, preset, paths):
        read(reader, preset, paths)
        reader.data.tables.append(Path("marks.bed"))
        reader.data.omissions.append(Omission("marks.bed", "not in the genome", records=7))

    monkeypatch.setattr(GeneReader, "read", read_and_omit)


@pytest.mark.parametrize("command", ["train", "evaluate", "shapes"])
def test_quiet_hides_no_omission(omitting, command, capsys):
    assert run(command) == 0
    table = Path("out", COMMANDS[command][1][-1])
    assert "marks.bed,not in the genome,,,7" in table.read_text()
    assert str(table) in capsys.readouterr().out


def test_train_and_info_say_what_the_model_learnt_from(omitting, capsys):
    for line in (COMMANDS["train"][0], "info out/m"):
        assert main(line.split()) == 0
        text = " ".join(capsys.readouterr().out.split())
        assert "classes A: 10 sequences, 2 of them held out C: 10 sequences, 2 of them held out" in text
        assert "marks.bed classes" in text and "groups 20" in text
        assert "left out 7 records of marks.bed: not in the genome" in text
    assert run("evaluate") == 0
    stored = load_model("out/m").training["data"]
    assert json.loads(Path("out/report.json").read_text())["data"]["omissions"] == stored["omissions"]


def test_a_users_picture_is_not_replaced_beside_a_receipt():
    assert run("shapes") == 0
    receipt = Path("out/.shapes.receipt")
    content = json.loads(receipt.read_text())
    del content["files"]["shapes.png"]  # as with kernels.png, which only some runs write
    receipt.write_text(json.dumps(content))
    assert run("shapes") == 2


@pytest.mark.parametrize("command", ["train", "predict", "shapes", "evaluate"])
def test_a_list_of_omissions_with_a_users_notes_is_kept(command, capsys):
    Path("data/A.fa").write_text(Path("data/A.fa").read_text() + ">unknown\n" + "N" * 64 + "\n")
    Path("data/notes.docx").write_text("not DNA")
    assert run(command) == 0
    name = COMMANDS[command][1][-1]
    with open(Path("out", name), "a") as file:
        file.write("data/A.fa,asked the lab about this,,,\n")
    assert_refused(command, name, capsys)
