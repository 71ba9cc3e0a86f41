"""Learning from both alleles, learning a number, and the annotated VCF. All data is synthetic."""

import csv
from importlib.resources import files
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pysam
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fsconv.cli import main
from fsconv.data.errors import InputError
from fsconv.fields.dna.alleles import split_variant, variant_codes
from fsconv.fields.dna.bases import encode, one_hot
from fsconv.fields.dna.known_motifs import KnownMotifs
from fsconv.fields.dna.record import Record
from fsconv.fields.dna.variant_net import SHARING, WordWeights
from fsconv.training import evaluate, predict, train

COLUMNS = "#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO"
HEADER = f"##fileformat=VCFv4.2\n{COLUMNS}\n"
CONTIGS = {f"chr{n}": "".join(np.random.default_rng(n).choice(list("ACGT"), 400)) for n in range(1, 6)}
TRANSITION = dict(zip("ACGT", "GTAC", strict=True))
SMALL = {"size": 65, "width": 0.25, "quiet": True}
TINY = {**SMALL, "epochs": 1}


def mirrored(text):
    return text[::-1].translate(str.maketrans("ACGT", "TGCA"))


def substitutions(step):
    rng = np.random.default_rng(0)
    for chrom, bases in CONTIGS.items():
        for pos in range(5, 395, step):
            ref = bases[pos - 1]
            yield chrom, pos, ref, rng.choice([base for base in "ACGT" if base != ref])


def gained_cpg(chrom, pos, ref, alt):
    before, after = CONTIGS[chrom][pos - 2], CONTIGS[chrom][pos]
    return (before + alt + after).count("CG") - (before + ref + after).count("CG")


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("variants")
    (folder / "genome.fa").write_text("".join(f">{name}\n{bases}\n" for name, bases in CONTIGS.items()))
    lines = []
    for chrom, pos, ref, alt in substitutions(2):
        kind = "transition%3B 1" if alt == TRANSITION[ref] else "other"
        value = 5000 + 300 * gained_cpg(chrom, pos, ref, alt) + 20 * (pos % 7 - 3)
        lines.append(f"{chrom}\t{pos}\t.\t{ref}\t{alt}\t.\t.\tLABEL={kind};Y={value}\n")
    (folder / "known.vcf").write_text(HEADER + "".join(lines))
    return folder


def trained(folder, name, **options):
    options = {"genome": folder / "genome.fa", "test_groups": "chr4,5", **SMALL, **options}
    return train(folder / "known.vcf", "gene", folder / name, **options)


@pytest.fixture(scope="module")
def classifier(folder):
    return trained(folder, "classes")


@pytest.fixture(scope="module")
def regressor(folder):
    return trained(folder, "number", target="Y")


def test_a_class_that_depends_on_both_alleles_is_learnt(folder, classifier, tmp_path):
    held_out = classifier.training["held_out"]
    assert (held_out["groups"], held_out["segments"]) == (2, 390) and held_out["accuracy"] > 0.95
    predict(folder / "classes", folder / "known.vcf", tmp_path / "s.csv", quiet=True)
    rows = rows_of(tmp_path / "s.csv")
    assert (
        np.mean([(row["label"] != "other") == (row["alt"] == TRANSITION[row["ref"]]) for row in rows]) > 0.95
    )
    ref, alt, effect = np.array([list(row.values())[-3:] for row in rows], float).T
    assert list(rows[0])[-1] == "effect" and effect == pytest.approx(alt - ref, abs=1e-5)


def test_a_number_is_predicted_in_its_own_unit_and_alike_on_both_strands(folder, regressor, tmp_path):
    predict(folder / "number", folder / "known.vcf", tmp_path / "s.csv", quiet=True)
    effects = np.array([float(row["effect"]) for row in rows_of(tmp_path / "s.csv")])
    expected = [5000 + 300 * gained_cpg(*variant) for variant in substitutions(2)]
    assert np.abs(effects - expected)[-390:].mean() < 40

    (tmp_path / "minus.fa").write_text("".join(f">{n}\n{mirrored(bases)}\n" for n, bases in CONTIGS.items()))
    lines = (f"{c}\t{401 - p}\t.\t{mirrored(r)}\t{mirrored(a)}\t.\t.\t.\n" for c, p, r, a in substitutions(2))
    (tmp_path / "minus.vcf").write_text(HEADER + "".join(lines))
    predict(folder / "number", tmp_path / "minus.vcf", tmp_path / "s.csv", genome=tmp_path / "minus.fa")
    assert [float(row["effect"]) for row in rows_of(tmp_path / "s.csv")] == pytest.approx(effects, abs=0.01)

    with pytest.raises(InputError, match="needs a VCF"):
        predict(folder / "number", tmp_path / "minus.fa", tmp_path / "s.csv")


def test_info_describes_a_number(folder, regressor, capsys):
    assert not main(["info", str(folder / "number")])
    assert "on average within 2 groups" in capsys.readouterr().out


def test_evaluate_reports_the_correlations_within_groups(folder, tmp_path):
    options = {"genome": folder / "genome.fa", "target": "Y", "test_groups": "chr1,chr2", **TINY}
    report = evaluate(folder / "known.vcf", "gene", tmp_path, "shaped,kmer", **options)
    scores, expected = rows_of(tmp_path / "scores.csv"), []
    for row in report.tables["groups"]:
        own = [each for each in scores if (each["filter"], each["group"]) == (row["filter"], row["group"])]
        pairs = np.array([(each["value"], each["predicted"]) for each in own], float).T
        expected.append(stats.spearmanr(*pairs).statistic)
        assert row["pearson"] == pytest.approx(np.corrcoef(pairs)[0, 1], abs=1e-5)
    assert [row["group"] for row in report.tables["groups"]] == ["1", "2", "1", "2"]
    network, ridge = np.reshape(expected, (2, 2)).mean(1)
    assert [row["spearman"] for row in report.tables["summary"]] == pytest.approx([network, ridge], abs=1e-3)
    assert report.tables["differences"][0]["difference"] == pytest.approx(network - ridge, abs=1e-3)
    assert report.tables["summary"][1]["pearson"] > 0.8 and "Spearman within groups" in str(report)


def test_a_column_of_numbers_is_learnt_from_sequences(tmp_path):
    rng = np.random.default_rng(0)
    shares = rng.uniform(0.1, 0.9, 200)
    texts = ["".join(rng.choice(list("ACGT"), 64, p=np.array([1 - p, p, p, 1 - p]) / 2)) for p in shares]
    cells = [f"{10 * share:.2f}".replace(".", ",") for share in shares]
    rows = [f"{text}\t{cell}\n" for text, cell in zip(texts, ["NA", *cells[1:]], strict=True)]
    (tmp_path / "a.tsv").write_text("sequence\tGC level\n" + "".join(rows))
    model = train(tmp_path / "a.tsv", "gene", tmp_path / "m", target="gc_level", width=0.25, quiet=True)
    assert model.training["held_out"]["overall_spearman"] > 0.8
    assert [omission["records"] for omission in model.training["data"]["omissions"]] == [1]
    predict(tmp_path / "m", tmp_path / "a.tsv", tmp_path / "s.csv", quiet=True)
    found = [float(row["score_gc_level"]) for row in rows_of(tmp_path / "s.csv")]
    assert np.abs(found - 10 * shares).mean() < 1


@pytest.mark.parametrize(
    "value, options, message",
    [
        ("high", {}, "line 4.*'high' is not a number"),
        ("inf", {}, "not a number"),
        ("1e300", {}, "logarithm"),
        ("1,5", {}, "is a list"),
        ("2", {}, "every training value is 2"),
        ("1", {"label": "Y"}, "are for classes"),
        ("1", {"target": "Z"}, "target option .found: y"),
        ("1", {"test_groups": "chr9"}, "no group 'chr9'"),
        ("1", {"test_groups": "chr1,chr2"}, "nothing of Y to train on"),
        ("1", {"test_groups": "chr1", "holdout": 0.5}, "give one of them"),
    ],
)
def test_bad_targets_and_hold_outs_are_refused(folder, tmp_path, value, options, message):
    (tmp_path / "a.vcf").write_text(f"{HEADER}1\t50\t.\tN\tA\t.\t.\tY=2\n2\t50\t.\tN\tA\t.\t.\tY={value}\n")
    options = {"genome": folder / "genome.fa", "target": "Y", **TINY, **options}
    with pytest.raises(InputError, match=message):
        train(tmp_path / "a.vcf", "gene", tmp_path / "m", "3", **options)


@given(st.text("ACGT", min_size=1, max_size=16), st.text("ACGT", min_size=1, max_size=16))
def test_both_alleles_get_the_same_flanks(ref, alt):
    left, right = CONTIGS["chr1"][:32], CONTIGS["chr2"]
    windows = [encode((left + allele + right)[:65]) for allele in (ref, alt)]
    window, *stretches = split_variant(variant_codes(Record("", "ok", *windows, ref=ref, alt=alt), False))
    assert np.array_equal(window, windows[0])
    for allele, stretch in zip((ref, alt), stretches, strict=True):
        assert np.array_equal(stretch[stretch >= 0], encode(left[-8:] + allele + right[:8]))


@given(st.sampled_from(["A>G", "A>AGG", "ACC>A", "AC>GT"]), st.integers(0, 4), st.integers(0, 9))
def test_bases_that_pad_both_alleles_change_nothing(change, before, after):
    def stretches(before, after):
        left, right = CONTIGS["chr1"][:40], "T" * 9 + CONTIGS["chr2"]
        ref, alt = (left[40 - before :] + allele + right[:after] for allele in change.split(">"))
        windows = [encode((left + allele + right)[8 - before :][:65]) for allele in change.split(">")]
        return split_variant(variant_codes(Record("", "ok", *windows, ref=ref, alt=alt.lower()), True))[1:]

    assert np.array_equal(stretches(before, after), stretches(0, 0))


def test_a_class_that_depends_on_the_length_of_an_indel_is_learnt(folder, tmp_path):
    lines = []
    for n, (chrom, pos, base, _) in enumerate(substitutions(2)):
        length = n % 7
        longer = CONTIGS[chrom][pos - 1 : pos + length]
        ref, alt = (base, longer) if n % 2 else (longer, base)
        lines.append(f"{chrom}\t{pos}\t.\t{ref}\t{alt}\t.\t.\tLABEL={'shift' if length % 3 else 'no'}\n")
    (tmp_path / "a.vcf").write_text(HEADER + "".join(lines))
    model = train(tmp_path / "a.vcf", "gene", tmp_path / "m", genome=folder / "genome.fa", **SMALL)
    assert model.training["held_out"]["accuracy"] > 0.97


def test_a_known_motif_scores_the_log_odds_of_its_best_match():
    lines = files("fsconv.fields.dna").joinpath("jaspar.tsv").read_text().splitlines()
    rows = [line.split("\t") for line in lines if not line.startswith("#")]
    index = [row[0] for row in rows].index("MA0004.1")
    counts = np.array(rows[index][2].split(), float).reshape(6, 4)
    texts = ["TTCACGTGTTTTT", "TTCACATGTTTTT"]
    found = KnownMotifs()(torch.from_numpy(one_hot(np.stack([encode(text) for text in texts]))))
    log_odds = [np.log(4 * (counts[range(6), encode(text[2:8])] / 20 * 0.96 + 0.01)).sum() for text in texts]
    assert found[:, index].tolist() == pytest.approx(np.log1p(np.exp(np.array(log_odds) - 5)), abs=1e-4)


def test_the_first_models_of_variants_score_as_they_did(folder, tmp_path):
    stored = Path(__file__).parents[1] / "released" / "gene-3.safetensors"
    bases = CONTIGS["chr1"][100:104]
    (tmp_path / "a.vcf").write_text(
        f"{HEADER}1\t101\t.\t{bases}\t{bases[0]},{bases}A,N{bases[1:]}\t.\t.\t.\n"
    )
    predict(stored, tmp_path / "a.vcf", tmp_path / "s.csv", genome=folder / "genome.fa")
    expected = [0.0041647, 0.0134259, 0]
    assert [float(row["effect"]) for row in rows_of(tmp_path / "s.csv")] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", ["vcf", "bcf"])
def test_an_annotated_vcf_keeps_its_records_and_has_the_tables_scores(folder, classifier, tmp_path, kind):
    ref = CONTIGS["chr1"][99]
    header = [
        "##fileformat=VCFv4.2",
        "##contig=<ID=chr1>",
        "##contig=<ID=other>",
        '##INFO=<ID=DP,Number=1,Type=Integer,Description="depth">',
        '##INFO=<ID=END,Number=1,Type=Integer,Description="which pysam adds to a symbolic allele">',
        '##INFO=<ID=NOTE,Number=1,Type=String,Description="ends in a quote">',
        '##FORMAT=<ID=GT,Number=1,Type=String,Description="genotype">',
        f"{COLUMNS}\tFORMAT\tone\ttwo",
    ]
    records = [
        f"chr1\t100\trs1\t{ref}\t{TRANSITION[ref]},<DEL>,{ref}TT\t50\tPASS\tDP=7\tGT\t0/1\t2|3",
        f'chr1\t100\t.\t{ref}\t.\t.\t.\tNOTE="a"\tGT\t0/0\t0/0',
        "other\t5\t.\tA\tC\t.\t.\t.\tGT\t1/1\t./.",
    ]
    (tmp_path / "in.vcf").write_text("\n".join([*header, *records, ""]))
    with pysam.VariantFile(tmp_path / "in.vcf") as text:  # noqa: SIM117
        with pysam.VariantFile(tmp_path / "in.bcf", "wb", header=text.header) as binary:
            for record in text:
                binary.write(record)
    for out in ("s.csv", "s.vcf"):
        done = predict(folder / "classes", tmp_path / f"in.{kind}", tmp_path / out, quiet=True)
    assert done.rows == 3

    lines = (tmp_path / "s.vcf").read_text().splitlines()
    assert set(header) <= set(lines)
    for line, record in zip(lines[-3:], records, strict=True):
        assert np.delete(line.split("\t"), 7).tolist() == np.delete(record.split("\t"), 7).tolist()
    with pysam.VariantFile(tmp_path / "s.vcf") as file:
        first, second, third = (dict(record.info) for record in file)
    effects = [float(row["effect"]) if row["effect"] else None for row in rows_of(tmp_path / "s.csv")[:3]]
    assert first["DP"] == 7 and list(first["FSCONV_EFFECT"]) == pytest.approx(effects, abs=1e-5)
    assert first["FSCONV_STATUS"] == ("ok", "unsupported_allele", "ok")
    assert unquote(first["FSCONV_LABEL"][0]) == "transition; 1"
    assert second == {"NOTE": '"a"'} and third["FSCONV_STATUS"] == ("unknown_contig",)

    predict(folder / "classes", tmp_path / "s.vcf", tmp_path / "again.vcf", quiet=True)
    assert (tmp_path / "again.vcf").read_text().splitlines() == lines
    for inputs, out in ((["in.vcf", "in.bcf"], "both.vcf"), (["in.vcf"], "in.vcf")):
        with pytest.raises(InputError):
            predict(folder / "classes", [tmp_path / name for name in inputs], tmp_path / out)
    assert (tmp_path / "in.vcf").read_text().splitlines() == [*header, *records]


def test_going_on_from_a_model_keeps_its_scale_and_its_kind_of_input(folder, regressor, tmp_path):
    options = {"genome": folder / "genome.fa", "init": folder / "number", "epochs": 1, "quiet": True}
    lines = (folder / "known.vcf").read_text().splitlines(keepends=True)
    (tmp_path / "few.vcf").write_text("".join(lines[:20]))
    later = train(tmp_path / "few.vcf", "gene", tmp_path / "m", target="Y", **options)
    assert later.scale == regressor.scale
    (tmp_path / "a.csv").write_text("sequence,Y\nACGT,1\nGGGG,2\n")
    with pytest.raises(InputError, match="VCF files alone"):
        train(tmp_path / "a.csv", "gene", tmp_path / "m", target="Y", **options)


def test_a_word_shares_its_weight_by_the_number_of_bases_that_differ():
    words = WordWeights(2)
    words.weight.data[int("01233210", 4), 1] = 1  # ACGTTGCA
    texts = ["ACGTTGCA", "ACGTAGCA", "CCGTTGCC", "ACGTTGCN"]
    sums = words(torch.from_numpy(one_hot(np.stack([encode(text) for text in texts])))).detach().numpy()
    ratio = SHARING / (1 + SHARING)
    assert sums[:, 1] / sums[0, 1] == pytest.approx([1, ratio, ratio**2, 0], rel=1e-5)
    assert not sums[:, 0].any()


def test_a_model_of_format_2_scores_the_two_windows_of_a_variant_and_no_effect(folder, tmp_path):
    model, bases = Path(__file__).parents[1] / "released" / "gene-2.safetensors", CONTIGS["chr1"]
    (tmp_path / "a.vcf").write_text(f"{HEADER}1\t101\t.\t{bases[100]}\t{bases[100]}AA\t.\t.\t.\n")
    (tmp_path / "a.fa").write_text(f">ref\n{bases[68:132]}\n>alt\n{bases[68:101]}AA{bases[101:130]}\n")
    predict(model, [tmp_path / "a.vcf", tmp_path / "a.fa"], tmp_path / "s.csv", genome=folder / "genome.fa")
    variant, *windows = (list(row.items())[-2:] for row in rows_of(tmp_path / "s.csv"))
    assert [column.partition("_")[0] for column, _ in variant] == ["ref", "alt"]
    assert [float(cell) for _, cell in variant] == pytest.approx([float(w[0][1]) for w in windows], abs=1e-6)


def test_a_single_test_group_has_no_interval(folder, tmp_path):
    options = {"genome": folder / "genome.fa", "test_groups": "chr1", **TINY}
    printed = str(evaluate(folder / "known.vcf", "gene", tmp_path, "5,3", **options))
    assert "(no interval)" in printed and "nan" not in printed
