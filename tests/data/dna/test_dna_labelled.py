from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsconv.data.dataset import Dataset
from fsconv.data.errors import InputError
from fsconv.data.groups import regroup
from fsconv.data.selection import Selection
from fsconv.fields.dna.alleles import split_variant
from fsconv.fields.dna.bases import encode, reverse_complement
from fsconv.fields.dna.kmers import looks_stranded
from fsconv.fields.dna.overlaps import overlapping
from fsconv.fields.dna.preset import Gene
from fsconv.fields.dna.reader import GeneReader
from fsconv.training.splits import assign

GENOME = {
    "genome.fa": "".join(
        f">chr{n}\n{''.join(np.random.default_rng(n).choice(list('ACGT'), 999))}\n" for n in (1, 2)
    )
}
HEADER = "##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n"


def variant(pos, info, alt="AA"):
    return f"1\t{pos}\t.\tN\t{alt}\t.\t.\t{info}\n"


def load(folder, files, label=None, positive=None, by=None, classes=()):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)
    data = Dataset(group_by=by)
    data.class_names = Selection(classes)
    genome = str(folder / "genome.fa") if "genome.fa" in files else None
    GeneReader(data).read(Gene(genome=genome, size=65, label=label, positive=positive), [folder])
    regroup(data.segments, by)
    return data


@pytest.mark.parametrize(
    "files, label",
    [
        ({"no.fa": ">a\nAC\n", "yes.fasta": ">b\nGG\n", "derived.csv": "junk"}, None),
        ({"no/x.fa": ">a\nAC\n", "yes/x.fa": ">b\nGG\n"}, None),
        ({"no.fa": ">a\nAC\n", "yes/x.fa": ">b\nGG\n"}, None),
        ({"test.csv": "label,sequence\nno,AC\n", "train.csv": "label,sequence\nyes,GG\n"}, None),
        ({"all.csv": "Class,sequence\nno,AC\nyes,GG\n"}, None),
        ({"all.csv": "label,On?,sequence\n1,no,AC\n1,yes,GG\n"}, "On?"),
        ({"no.csv": "sequence\nAC\n", "yes.csv": "sequence\nGG\n"}, None),
        ({"all.bed": "1\t5\t6\tno\n2\t5\t6\tyes\n", **GENOME}, None),
        ({"no.bed": "1\t5\t6\tpeak1\n", "yes.bed": "2\t5\t6\tpeak2\n", **GENOME}, None),
        ({"all.vcf": HEADER + variant(5, "Y=no") + variant(9, "Y=yes"), **GENOME}, "Y"),
        (
            {"a.vcf": HEADER + variant(5, "LABEL=no"), "b.vcf": HEADER + variant(9, "label=yes"), **GENOME},
            None,
        ),
        ({"no.vcf": HEADER + variant(5, "CLASS=x"), "yes.vcf": HEADER + variant(9, "."), **GENOME}, None),
    ],
)
def test_every_layout_gives_its_labels(tmp_path, files, label):
    data = load(tmp_path, files, label)
    assert [segment.labels for segment in data.segments] == [("no",), ("yes",)]
    assert (data.classes, data.output) == (["no", "yes"], "logit")


@pytest.mark.parametrize(
    "names",
    [("0", "1"), ("random", "active"), ("inactive", "active"), ("non_promoter", "promoter"), ("neg", "enh")],
)
def test_the_positive_class_comes_second(tmp_path, names):
    files = {f"{names[0]}.fa": ">a\nAC\n", f"{names[1]}.fa": ">a\nGG\n"}
    assert load(tmp_path, files).classes == list(names)
    assert load(tmp_path, files, positive=names[0]).classes == list(names[::-1])


def test_what_is_left_out_is_counted(tmp_path):
    rows = variant(5, "Y=a", "AA,<DEL>") + variant(7, ".") + variant(9, "Y=b")
    data = load(tmp_path, {"a.vcf": HEADER + rows, **GENOME}, "Y")
    assert [segment.name for segment in data.segments] == ["1:5:N>AA", "1:9:N>AA"]
    assert split_variant(data.segments[0].data)[2][16:18].tolist() == [0, 0]
    assert [(omission.records, omission.cause.split()[-1]) for omission in data.omissions] == [
        (1, "(unsupported_allele)"),
        (1, "(no_label)"),
    ]
    assert data.tables == [tmp_path / "a.vcf"]


@pytest.mark.parametrize(
    "files, label, message",
    [
        ({"a.fa": ">a\nAC\n"}, None, "one file is one class"),
        ({"a.fa": ">a\nAC\n", "b.fa": ">b\nNN\n"}, None, r"b.fa: .*no record to train on \(1 no_known_bases"),
        ({"a.pdf": ""}, None, "no file here ends in"),
        ({"a.csv": "y,sequence\n1,AC\n"}, None, "label option .found: y"),
        ({"a.vcf": HEADER + variant(5, "."), **GENOME}, None, "such as negatives"),
        ({"a.bed": "1\t5\t9\tno\n1\t5\t9\ty\n", **GENOME}, None, "both 'no' and 'y'"),
        ({"no.bed": "1\t100\t200\n", "y.bed": "chr1\t120\t230\n", **GENOME}, None, "both 'no' and 'y'"),
        ({f"{s}/{c}.fa": ">a\nAC\n" for s in ("train", "test") for c in "ab"}, None, "are splits"),
        ({"train.csv": "label,sequence\n0,AC\n1,GG\n", "test.csv": "sequence\nTA\n"}, None, "every file"),
        ({"a.vcf": HEADER + variant(5, "CLNSIG=x"), **GENOME}, "SIG", "'SIG'.*found: clnsig"),
        ({"a.vcf": HEADER + variant(5, "LABEL=x")}, None, "genome option"),
    ],
)
def test_bad_training_sets_are_refused(tmp_path, files, label, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, files, label)


def test_a_chromosome_is_one_group_however_it_is_spelt(tmp_path):
    data = load(tmp_path, {"a.bed": "chr1\t5\t6\n2\t5\t6\n", "b.bed": "1\t500\t501\n", **GENOME})
    assert [segment.group for segment in data.segments] == ["1", "2", "1"]


def test_a_repeat_does_not_tie_two_chromosomes_together(tmp_path):
    data = load(tmp_path, {"a.csv": "chrom,label,sequence\n1,a,AAC\n1,a,AAC\n2,a,GTT\n2,b,GG\n"})
    assert not regroup(data.segments, None)
    assert [segment.group for segment in data.segments] == ["1", "1", "2"]
    assert [omission.records for omission in data.omissions] == [1]


def test_on_one_chromosome_overlapping_windows_are_one_group(tmp_path):
    rows = "".join(f"1\t{at}\t{at + 1}\t{'ab'[at % 2]}\n" for at in (228, 100, 293, 164))
    groups = [segment.group for segment in load(tmp_path, {"a.bed": rows, **GENOME}).segments]
    assert groups[0] == groups[1] == groups[3] != groups[2]


def test_copies_and_fragments_of_one_gene_never_straddle_folds(tmp_path):
    texts = ["".join(np.random.default_rng(n).choice(list("ACGT"), 30)) for n in range(60)]
    mirror = str.maketrans("ACGT", "tgca")
    files = {
        "a.fa": "".join(f">gene{n // 2}\n{text}\n" for n, text in enumerate(texts)),
        "b.fa": "".join(f">same\n{text[::-1].translate(mirror)}\n" for text in texts),
    }
    segments = load(tmp_path, files).segments
    regroup(segments, None)
    folds = assign(segments, [1] * 5, 0)
    assert np.array_equal(folds[:60], folds[60:]) and np.array_equal(folds[::2], folds[1::2])
    assert len(set(folds)) == 5


def dna(length, seed):
    return "".join(np.random.default_rng(seed).choice(list("ACGT"), length))


def partition(data):
    numbers = {}
    return [numbers.setdefault(segment.group, len(numbers)) for segment in data.segments]


def test_a_rare_conflict_is_left_out(tmp_path):
    rows = "".join(f"{dna(20, n % 29)},{n % 2}\n" for n in range(30))
    data = load(tmp_path, {"a.csv": "sequence,label\n" + rows})
    assert len(data.segments) == 28 and [omission.records for omission in data.omissions] == [2]


def test_the_genome_in_a_folder_is_no_class(tmp_path):
    assert load(tmp_path, {"no.fa": ">a\nAC\n", "yes.fa": ">b\nGG\n", **GENOME}).classes == ["no", "yes"]


def test_fragments_of_a_few_genes_stay_together_by_their_headers(tmp_path):
    files = {
        "a.fa": "".join(f">gene{n // 5}\n{dna(50, n)}\n" for n in range(10)),
        "b.fa": "".join(f">negative\n{dna(50, n)}\n" for n in range(10, 13)),
    }
    assert partition(load(tmp_path, files)) == [0] * 5 + [1] * 5 + [2, 3, 4]


@given(st.integers(0, 150), st.booleans(), st.integers(40, 160))
def test_overlapping_fragments_are_found_without_names(shift, mirrored, mutation):
    gene = encode(dna(400, 0))
    first, second = gene[:200].copy(), gene[shift : shift + 200]
    first[mutation] = 3 - first[mutation]
    pairs = overlapping([first, encode(dna(200, 1)), reverse_complement(second) if mirrored else second])
    assert [set(pair) for pair in pairs] == [{0, 2}]


def test_shared_adapters_and_unknown_bases_join_nothing():
    for flank in (dna(40, 99), "N" * 100, "A" * 40):
        assert not list(overlapping([encode(flank + dna(120, n) + flank) for n in range(20)]))


def test_fragments_with_names_of_their_own_stay_together(tmp_path):
    rows = [f"{dna(300, n)[at : at + 100]},{n % 2}\n" for n in range(4) for at in (0, 50, 100)]
    data = load(tmp_path, {"a.csv": "sequence,label\n" + "".join(rows)})
    assert partition(data) == [n // 3 for n in range(12)]


@pytest.mark.parametrize("by, groups", [("RS", [0, 0, 1, 1, 2]), ("region", [0, 0, 1, 2, 3])])
def test_no_choice_of_groups_separates_overlapping_windows(tmp_path, by, groups):
    places = [(100, "a"), (150, "b"), (400, "c"), (600, "c"), (800, "d")]
    rows = "".join(variant(pos, f"LABEL={n % 2};RS={name}") for n, (pos, name) in enumerate(places))
    assert partition(load(tmp_path, {"a.vcf": HEADER + rows, **GENOME}, by=by)) == groups


@pytest.mark.parametrize(
    "path, counts, groups, stranded",
    [
        ("dna-vista-enhancers", {"active": 882, "inactive": 817, "random": 636}, 23, False),
        ("dna-vista-enhancers/active_vs_random.csv", {"0": 636, "1": 881}, 23, False),
        ("dna-arabidopsis-promoters", {"non_promoter": 11459, "promoter": 5905}, 13821, True),
    ],
)
def test_real_data(data_dir, path, counts, groups, stranded):
    data = Dataset()
    GeneReader(data).read(Gene(), [data_dir / path])
    assert Counter(segment.labels[0] for segment in data.segments) == counts
    regroup(data.segments, None)
    assert len({segment.group for segment in data.segments}) == groups
    for name in counts:
        assert looks_stranded([s.data for s in data.segments if s.labels == (name,)][:1000]) == stranded


@pytest.mark.parametrize(
    "name, classes, expected",
    [
        ("CTCF", [], "CTCF"),
        (".", [], "peak"),
        ("CTCF", ["site="], "site"),
        ("CTCF", ["site=CTCF"], "site"),
        (".", ["Non-CpG="], "Non-CpG"),
    ],
)
def test_the_peaks_of_a_lone_file_are_the_positive_class(tmp_path, name, classes, expected):
    files = {"a.bed": f"1\t100\t150\t{name}\n2\t100\t150\t{name}\n", **GENOME}
    assert load(tmp_path, files, classes=classes).classes == ["background", expected]


def test_classes_that_leave_out_everything_are_refused(tmp_path):
    files = {"rep1.bed": "1\t100\t150\n", "rep2.bed": "2\t100\t150\n", **GENOME}
    with pytest.raises(InputError, match="leaves out every record"):
        load(tmp_path, files, classes=["CTCF="])
    assert load(tmp_path, files, classes=["CTCF=rep*"]).classes == ["background", "CTCF"]


def test_only_the_info_keys_in_use_are_kept(tmp_path):
    rows = "".join(variant(pos, f"Y={pos % 2};AC=1;Gene=g{pos};group=all") for pos in range(100, 250))
    segment = load(tmp_path, {"a.vcf": HEADER + rows, **GENOME}, "Y", by="GENE").segments[-1]
    assert set(segment.columns) == {"y", "gene", "group", "region", "chrom"}
    with pytest.raises(InputError, match="choose from region, y, ac, gene"):
        load(tmp_path, GENOME, "Y", by="GEN")
