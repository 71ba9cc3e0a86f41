"""Negatives for a lone peak file, and marks that overlap. All data is synthetic."""

import csv
import itertools

import numpy as np
import pytest

from fsconv.data.dataset import Dataset
from fsconv.data.errors import InputError
from fsconv.fields.dna import peaks
from fsconv.fields.dna.preset import Gene
from fsconv.fields.dna.reader import GeneReader
from fsconv.training import predict, train


def write_genome(path, contigs):
    path.write_text("".join(f">{name}\n{''.join(bases)}\n" for name, bases in contigs.items()))
    return str(path)


def read(paths, **settings):
    reader = GeneReader(Dataset())
    reader.read(Gene(**settings), paths)
    return reader.data


@pytest.mark.parametrize("size, strand", [(64, "."), (101, "-")])
def test_a_lone_peak_file_gets_negatives_with_its_share_of_g_and_c(tmp_path, monkeypatch, size, strand):
    monkeypatch.setattr(peaks, "_CHUNK", 5000)
    rng = np.random.default_rng(0)
    contigs = {
        name: rng.choice(list("ACGT"), 24_000, p=[0.35, 0.15, 0.15, 0.35]) for name in ("chr1", "chr2")
    }
    for bases, start in itertools.product(contigs.values(), range(1000, 23_500, 600)):
        bases[start : start + 300] = rng.choice(list("ACGT"), 300, p=[0.2, 0.3, 0.3, 0.2])
        bases[start + 300 : start + 330] = "N"
    regions = list(itertools.product(contigs, range(1050, 23_500, 1200)))
    lines = [f"{chrom}\t{at}\t{at + 200}\tp{chrom}{at}\t0\t{strand}\t1\t1\t1\t90\n" for chrom, at in regions]
    (tmp_path / "a.narrowPeak").write_text("".join(lines))
    data = read([tmp_path / "a.narrowPeak"], genome=write_genome(tmp_path / "g.fa", contigs), size=size)

    assert (data.classes, data.output) == (["background", "peak"], "logit")
    covered = {name: np.zeros(24_000, int) for name in contigs}
    for chrom, at in regions:
        covered[chrom][at : at + 200] = 1
    shares = {"peak": [], "background": []}
    for segment in data.segments:
        chrom, start, end = segment.span
        bases = contigs[f"chr{chrom}"][start:end]
        shares[segment.labels[0]].append(np.isin(bases, ["C", "G"]).sum() / (bases != "N").sum())
        if segment.labels == ("background",):
            covered[f"chr{chrom}"][start:end] += 1
            assert np.mean(bases == "N") <= 0.1 and segment.info.strand == strand.strip(".")
    assert max(counts.max() for counts in covered.values()) == 1
    assert np.mean(shares["background"]) == pytest.approx(np.mean(shares["peak"]), abs=0.01)
    assert sorted(shares["background"]) == pytest.approx(sorted(shares["peak"]), abs=0.05)


def test_a_genome_without_room_for_negatives_is_refused(tmp_path):
    genome = write_genome(tmp_path / "g.fa", {"1": np.random.default_rng(0).choice(list("ACGT"), 500)})
    (tmp_path / "a.bed").write_text("".join(f"1\t{at}\t{at + 50}\n" for at in range(0, 500, 100)))
    with pytest.raises(InputError, match="room for only 0 negatives"):
        read([tmp_path / "a.bed"], genome=genome, size=64)


def test_overlapping_marks_are_learnt_as_several_labels(tmp_path):
    rng = np.random.default_rng(0)
    contigs = {f"chr{n}": rng.choice(list("ACGT"), 15_000) for n in range(1, 5)}
    motifs = {"one": (-20, "GGAGGAGGAGGAGGA"), "two": (5, "ACACACACACACACA")}
    lines, expected = {"one": [], "two": [], "sites": []}, []
    for n, (chrom, at) in enumerate(itertools.product(contigs, range(100, 15_000, 250))):
        marks = [("one",), ("two",), ("one", "two"), ()][n % 4]
        for shift, mark in enumerate(marks):
            offset, motif = motifs[mark]
            contigs[chrom][at + offset : at + offset + len(motif)] = list(motif)
            lines[mark].append(f"{chrom}\t{at - 30}\t{at + 30 + shift * (n % 8 // 4) * 4}\n")
        if chrom == "chr4":
            lines["sites"].append(f"{chrom}\t{at - 30}\t{at + 30}\n")
            expected.append(";".join(marks))
    for name, text in lines.items():
        (tmp_path / f"{name}.bed").write_text("".join(text))
    options = {"genome": write_genome(tmp_path / "g.fa", contigs), "size": 64, "width": 0.5, "quiet": True}
    files = [tmp_path / "one.bed", tmp_path / "two.bed"]
    model = train(files, "gene", tmp_path / "m", "9", test_groups="chr4", **options)
    assert (model.classes, model.output) == (["one", "two"], "multilabel")
    predict(tmp_path / "m", tmp_path / "sites.bed", tmp_path / "s.csv", quiet=True)
    with open(tmp_path / "s.csv", newline="") as file:
        assert np.mean(np.array([row["label"] for row in csv.DictReader(file)]) == expected) > 0.9
