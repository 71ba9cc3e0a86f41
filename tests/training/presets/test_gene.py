import csv
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from fsconv.cli import main
from fsconv.data.dataset import Dataset
from fsconv.data.errors import InputError
from fsconv.fields.dna.bases import encode, one_hot
from fsconv.fields.dna.kmer_regression import kmer_regression
from fsconv.fields.dna.pipeline import GenePipeline
from fsconv.fields.dna.preset import Gene
from fsconv.fields.dna.reader import GeneReader
from fsconv.training import evaluate, load_model, predict, train

MOTIF = "GGAGGAGGAGGAGGAGGA"
SMALL = {"width": 0.25, "epochs": 6, "quiet": True}


def mirrored(text):
    return text[::-1].translate(str.maketrans("ACGT", "TGCA"))


def sequences(count, motif, seed, size=64):
    """Random bases, with `motif` somewhere in each."""
    rng = np.random.default_rng(seed)
    texts = ["".join(rng.choice(list("ACGT"), size - len(motif))) for _ in range(count)]
    return [text[:at] + motif + text[at:] for text, at in zip(texts, rng.integers(5, 45, count), strict=True)]


def fasta(path, texts):
    path.write_text("".join(f">{path.stem}{n}\n{text}\n" for n, text in enumerate(texts)))
    return path


def scored(model, path, **options):
    out = path.with_name("scores.csv")
    predict(model, path, out, quiet=True, **options)
    with open(out, newline="") as file:
        return list(csv.DictReader(file))


def read(folder, **settings):
    preset, reader = Gene(**settings), GeneReader(Dataset())
    reader.read(preset, [folder])
    return GenePipeline(
        preset, reader.fit(preset, reader.data.segments, np.random.default_rng(0))
    ), reader.data


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Synthetic sequences with a motif on either strand, and without it."""
    folder = tmp_path_factory.mktemp("dna")
    fasta(folder / "bound.fa", sequences(100, MOTIF, 0) + sequences(100, mirrored(MOTIF), 1))
    fasta(folder / "random.fa", sequences(200, "", 2))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    train(folder, "gene", folder / "model.safetensors", **SMALL)
    return folder / "model.safetensors"


def test_the_walk_through_runs_as_written(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "dna.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], {})
    for command in re.findall(r"```sh\n(.*?)```", page, re.DOTALL)[0].splitlines():
        assert not main(shlex.split(command)[1:])
    with open("scores.csv", newline="") as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["neutral", "regulatory"] * 10


def test_a_motif_is_learnt_and_both_strands_score_alike(model, tmp_path):
    texts = sequences(40, MOTIF, 3) + sequences(40, "", 4)
    rows = scored(model, fasta(tmp_path / "new.fa", texts + [mirrored(text).lower() for text in texts]))
    assert np.mean([row["label"] for row in rows[:80]] == np.repeat(["bound", "random"], 40)) > 0.9
    scores = [float(row["score_bound"]) for row in rows]
    assert scores[:80] == pytest.approx(scores[80:], abs=1e-5)


def test_classes_that_differ_only_in_strand_are_told_apart(tmp_path):
    for seed, (name, motif) in enumerate({"plus": MOTIF, "minus": mirrored(MOTIF), "none": ""}.items()):
        fasta(tmp_path / f"{name}.fa", sequences(150, motif, seed))
    trained = train(tmp_path, "gene", tmp_path / "m", **SMALL)
    assert trained.output == "softmax" and trained.training["held_out"]["accuracy"] > 0.9
    (row,) = scored(tmp_path / "m", fasta(tmp_path / "new.fa", sequences(1, mirrored(MOTIF), 9)))
    assert sum(float(row[f"score_{name}"]) for name in trained.classes) == pytest.approx(1, abs=1e-5)
    assert row["label"] == "minus"


@pytest.mark.parametrize("strands, both", [("+-", False), ("..", True), ("+.", True)])
def test_a_bed_file_says_whether_it_is_stranded(tmp_path, strands, both):
    genome = fasta(tmp_path / "chr.fa", sequences(1, "", 0, 300))
    (tmp_path / "a.bed").write_text(f"chr0 5 6 a 0 {strands[0]}\nchr0 9 10 b 0 {strands[1]}\n")
    pipeline, data = read(tmp_path, genome=str(genome), jitter=0)
    assert pipeline.fit.size == 2001 and pipeline.fit.both_strands == both
    rng = np.random.default_rng(0)
    assert len({pipeline.example(data.segments[0], 0, rng).tobytes() for _ in range(20)}) == 1 + both


def test_sequences_of_any_length_keep_their_order(model, tmp_path):
    first, second = sequences(1, MOTIF, 5)[0], sequences(1, "", 6)[0]
    texts = [first, "", second, first + second, MOTIF, "N" * 23 + MOTIF + "N" * 23, "NNN"]
    rows = scored(model, fasta(tmp_path / "s.fa", texts))
    assert [row["id"] for row in rows] == [f"s{n}" for n in range(7)]
    assert [(rows[n]["status"], rows[n]["label"]) for n in (1, 6)] == [("no_known_bases", "")] * 2
    score = [float(row["score_bound"] or "nan") for row in rows]
    assert (score[3], score[4]) == pytest.approx(((score[0] + score[2]) / 2, score[5]), abs=1e-5)


def test_a_variant_gets_the_scores_of_its_two_windows(model, tmp_path):
    (window,) = sequences(1, "", 7)
    genome = fasta(tmp_path / "chr.fa", ["ACGT" + window + "ACGT"])
    ref, edited = window[32:50], window[:32] + MOTIF + window[50:]
    header = "##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n"
    (tmp_path / "a.vcf").write_text(f"{header}0\t37\trs1\t{ref}\t<DEL>,{MOTIF}\t.\t.\t.\n")
    skipped, row = scored(model, tmp_path / "a.vcf", genome=genome)
    assert [skipped[key] for key in ("alt", "status", "alt_score_bound")] == [
        "<DEL>",
        "unsupported_allele",
        "",
    ]
    assert [row[key] for key in ("id", "chrom", "pos", "label")] == ["rs1", "0", "37", "bound"]
    inputs = one_hot(
        np.stack([encode(text) for text in (window, edited, mirrored(window), mirrored(edited))])
    )
    expected = load_model(model).nets[0](torch.from_numpy(inputs)).view(2, 2).mean(0).sigmoid().tolist()
    assert [float(row["ref_score_bound"]), float(row["alt_score_bound"])] == pytest.approx(expected, abs=1e-5)

    before = (tmp_path / "scores.csv").read_bytes()
    with pytest.raises(InputError, match="wrong assembly"):
        scored(model, tmp_path / "a.vcf", genome=fasta(genome, ["A" * 99]))
    with pytest.raises(InputError, match="--genome"):
        scored(model, tmp_path / "a.vcf")
    assert (tmp_path / "scores.csv").read_bytes() == before


def test_unknown_bases_stay_out_of_the_correlation(tmp_path):
    results = []
    for padding in ("", "NRYSWKMBDHVn"):
        for seed, name in enumerate("ab"):
            fasta(tmp_path / f"{name}.fa", [padding + text + padding for text in sequences(9, "", seed)])
        pipeline, data = read(tmp_path, size=64)
        results.append(pipeline.correlation(data.segments).values)
    np.testing.assert_allclose(*results, atol=1e-9)


def test_kmer_regression_finds_the_motif_and_never_reads_test_labels(folder):
    _, data = read(folder)
    test, classes = data.segments[1::2], data.classes
    truth = [classes.index(segment.labels[0]) for segment in test]
    for segment in test:
        segment.labels = ()
    assert np.mean(kmer_regression(data.segments[::2], test, classes, True).argmax(1) == truth) > 0.9


def test_evaluate_compares_the_three_methods(folder, tmp_path):
    evaluate(folder, "gene", tmp_path, "shaped,9,kmer", only_folds=1, **SMALL | {"epochs": 1})
    assert len(list((tmp_path / "folds").glob("*.safetensors"))) == 3


def test_stored_folds_are_not_served_for_the_other_strand(tmp_path):
    options = {"folds": 2, "only_folds": 1, "strand": "given", **SMALL, "epochs": 1}
    for turn in (str, mirrored):
        files = [fasta(tmp_path / f"{n}.fa", map(turn, sequences(10, "", n))) for n in range(2)]
        evaluate(files, "gene", tmp_path / "out", "3", **options)
    assert len(list((tmp_path / "out/folds").iterdir())) == 2


def test_stored_folds_depend_on_the_declared_strands(tmp_path):
    genome = fasta(tmp_path / "chr.fa", sequences(4, "", 0, 300))
    for strand in ".+":
        rows = (f"chr{n // 2} {100 + n % 2 * 99} 210 {n % 2} 0 {strand}\n" for n in range(8))
        (tmp_path / "a.bed").write_text("".join(rows))
        options = {"genome": genome, "size": 64, "folds": 2, "only_folds": 1, **SMALL, "epochs": 1}
        evaluate(tmp_path / "a.bed", "gene", tmp_path / "out", "3", **options)
    assert len(list((tmp_path / "out/folds").glob("*.safetensors"))) == 2


def test_a_remembered_genome_must_be_the_same_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fasta(Path("chr.fa"), sequences(2, "", 0, 300))
    Path("a.bed").write_text("".join(f"chr{n % 2} {50 * n} {50 * n + 9} {n // 2}\n" for n in range(4)))
    train("a.bed", "gene", "m", "3", genome="chr.fa", size=64, holdout=0, **SMALL | {"epochs": 1})
    assert len(scored("m", Path("a.bed"))) == 4
    fasta(Path("chr.fa"), sequences(2, "", 1, 300))
    with pytest.raises(InputError, match="trained on another genome"):
        scored("m", Path("a.bed"))
    assert len(scored("m", Path("a.bed"), genome="chr.fa")) == 4


@pytest.mark.parametrize("name", ["scores.bcf", "scores.vcf", "scores.BED", "scores.fa"])
def test_a_table_is_not_written_under_another_formats_name(model, folder, tmp_path, name):
    with pytest.raises(InputError, match=r"\.csv"):
        predict(model, folder / "random.fa", tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_what_has_no_score_is_listed_beside_the_scores(model, tmp_path):
    fasta(tmp_path / "new.fa", ["ACGT", "NNN", ""])
    (tmp_path / "reads.fastq").write_text("@a\nACGT\n+\nIIII\n")
    omissions = predict(model, tmp_path, tmp_path / "scores.csv", quiet=True).omissions
    assert [(Path(x.path).name, x.records) for x in omissions] == [("new.fa", 2), ("reads.fastq", None)]
