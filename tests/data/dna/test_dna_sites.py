import gzip
import json
import os
import time
from collections import Counter

import numpy as np
import pysam
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsconv.data.errors import InputError
from fsconv.fields.dna.genome import Genome
from fsconv.fields.dna.source import check_sites, read_records
from fsconv.fields.dna.variants import read_variants

rng = np.random.default_rng(0)
CONTIGS = {
    name: "".join(rng.choice(list("ACGT"), size))
    for name, size in [("chr1", 5000), ("2", 300), ("KI270728.1", 300), ("chrM", 300)]
}
ONE = CONTIGS["chr1"]
FASTA = "".join(
    f">{name} a note\n"
    + "".join(f"{bases[at : at + 30]}{bases[at + 30 : at + 60].lower()}\n" for at in range(0, len(bases), 60))
    for name, bases in CONTIGS.items()
)
COLUMNS = "#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n"


@pytest.fixture(scope="module")
def genome(tmp_path_factory):
    path = tmp_path_factory.mktemp("genome") / "genome.fa"
    path.write_text(FASTA)
    return Genome(path)


def text(codes):
    return "".join("ACGTN"[code] for code in codes)


def around(bases, index, size):
    return ("N" * size + bases + "N" * size)[size + index - size // 2 :][:size]


def other(base):
    return "C" if base == "A" else "A"


def vcf(*rows, meta=""):
    lines = [
        f"{chrom}\t{pos}\t.\t{ref}\t{alt}\t.\t.\t{info[0] if info else '.'}\n"
        for chrom, pos, ref, alt, *info in rows
    ]
    return f"##fileformat=VCFv4.2\n{meta}{COLUMNS}{''.join(lines)}"


def save(genome, name, content):
    path = genome.path.with_name(name)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(genome, name, content, size=2001, **how):
    path = save(genome, name, content)
    return list(read_records(path, genome, size, **how))


@pytest.mark.parametrize(
    "chrom, contig, pos",
    [
        ("chr1", "chr1", 2500),
        ("1", "chr1", 1),
        ("Chr1", "chr1", 5000),
        ("chr2", "2", 150),
        ("KI270728.1", "KI270728.1", 7),
        ("MT", "chrM", 300),
    ],
)
def test_the_variant_sits_at_index_1000_of_2001(genome, chrom, contig, pos):
    bases = CONTIGS[contig]
    ref = bases[pos - 1]
    (record,) = read(genome, "a.vcf", vcf((chrom, pos, ref.lower(), other(ref))))
    expected = around(bases, pos - 1, 2001)
    assert expected[1000] == ref and text(record.codes) == expected
    assert text(record.alt_codes) == expected[:1000] + other(ref) + expected[1001:]
    assert (record.chrom, record.pos, record.status) == (chrom, pos, "ok")


@given(st.integers(0, 290), st.integers(1, 10), st.text("ACGT", min_size=1, max_size=10), st.integers(64, 67))
def test_the_alternative_window_is_cut_from_the_edited_contig(genome, start, length, alt, size):
    bases = CONTIGS["2"]
    (record,) = read(genome, "a.vcf", vcf(("2", start + 1, bases[start : start + length], alt)), size)
    assert text(record.codes) == around(bases, start, size)
    assert text(record.alt_codes) == around(bases[:start] + alt + bases[start + length :], start, size)


def test_alleles_are_split_and_the_unsupported_are_marked(genome):
    rows = [
        ("1", 10, ONE[9], f"{other(ONE[9])},<DEL>,*,{ONE[9]}[2:5[,{'A' * 1002},GG"),
        ("1", 11, ONE[10], "."),
        ("1", 12, "N", "<INV>"),
        ("1", 13, other(ONE[12]), "G"),
        ("1", 5001, "A", "G"),
        ("1", 0, "A", "G"),
        ("9", 5, "A", "G"),
    ]
    assert [record.status for record in read(genome, "a.vcf", vcf(*rows))] == [
        *["ok", *["unsupported_allele"] * 3, "allele_too_long", "ok", "no_alt", "unsupported_allele"],
        *["ref_mismatch", "outside_contig", "outside_contig", "unknown_contig"],
    ]


@pytest.mark.parametrize(
    "declared, info, labels",
    [
        ("Number=A,Type=Integer", "Y=0,1", ["0", "1"]),
        ("Number=A,Type=Float", "Y=.,1.0", ["", "1.0"]),
        ("Number=A,Type=String", "Y=a", ["", ""]),
        ("Number=.,Type=String", "Y=a,b", ["a,b", "a,b"]),
        ("Number=A,Type=String", "Y=a%2Cb%3B,50%", ["a,b;", "50%"]),
        ("Number=G,Type=Integer", "Y=1,2,3,4,5,6;DP=NA", ["1,2,3,4,5,6"] * 2),
        ("Number=1,Type=String", "y=other;Y=a", ["a", "a"]),
        ("Number=R,Type=String", "Y=r,a,b", ["a", "b"]),
        ("Number=1,Type=Integer", "Y=0", ["0", "0"]),
        ("Number=1,Type=Integer", "Y=.", ["", ""]),
        ("Number=1,Type=String", "Y=None", ["None", "None"]),
        ("Number=1,Type=String", "Y=.", ["", ""]),
        ("Number=1,Type=String", "Z=3", ["", ""]),
        ("Number=0,Type=Flag", "Y", ["Y", "Y"]),
        ("Number=0,Type=Flag", ".", ["not_Y", "not_Y"]),
        (None, "Y=a,b", ["a", "b"]),
        (None, "y=a", ["a", "a"]),
    ],
)
def test_each_allele_gets_its_own_label(genome, declared, info, labels):
    meta = f'##INFO=<ID=Y,{declared},Description="">\n' if declared else ""
    records = read(genome, "a.vcf", vcf(("1", 9, ONE[8], "AA,CC", info), meta=meta), label="Y", kept=())
    assert [record.label for record in records] == labels


def snvs(count, wrong):
    return vcf(*(("1", at + 1, other(ONE[at]) if at < wrong else ONE[at], "GG") for at in range(count)))


def test_a_few_wrong_refs_pass_and_more_stop_the_run(genome):
    path = save(genome, "a.vcf", snvs(200, 9))
    check_sites(path, genome)
    assert Counter(r.status for r in read_records(path, genome, 64)) == {"ok": 191, "ref_mismatch": 9}
    with pytest.raises(InputError, match=r"line 3.*21 of 200 records.*wrong assembly"):
        check_sites(save(genome, "a.vcf", snvs(200, 21)), genome)


def test_swapped_alleles_are_no_sign_of_another_assembly(genome):
    path = save(genome, "a.vcf", vcf(("1", 1, other(ONE[0]), ONE[0]), ("1", 2, ONE[1], "GG")))
    check_sites(path, genome)
    assert [record.status for record in read_records(path, genome, 64)] == ["ref_mismatch", "ok"]


def test_one_contig_of_another_assembly_stops_the_run(genome):
    rows = "".join(f"MT\t{at + 1}\t.\t{other(CONTIGS['chrM'][at])}\tGG\t.\t.\t.\n" for at in range(12))
    with pytest.raises(InputError, match="12 of 12 records on MT"):
        check_sites(save(genome, "a.vcf", snvs(2000, 0) + rows), genome)


def test_contigs_of_another_naming_scheme_are_refused(genome):
    with pytest.raises(InputError, match=r"line 3.*'CM000663.2'.*chr1, 2"):
        check_sites(save(genome, "a.vcf", vcf(("CM000663.2", 5, "A", "C"))), genome)


def test_refseq_names(genome, tmp_path):
    assert [genome.contig(name) for name in ("NC_000002.12", "NC_012920.1")] == ["2", "chrM"]
    headers = [
        "NT_1.1 Homo sapiens chromosome 1 unlocalized genomic scaffold, GRCh38.p14",
        "NC_000001.11 Homo sapiens chromosome 1, GRCh38.p14 Primary Assembly",
        "NC_012920.1 Homo sapiens mitochondrion, complete genome",
    ]
    (tmp_path / "a.fna").write_text("".join(f">{header}\nACGT\n" for header in headers))
    found = map(Genome(tmp_path / "a.fna").contig, ["chr1", "chrM", "2", "NC_000001.10"])
    assert list(found) == ["NC_000001.11", "NC_012920.1", None, None]


def test_undeclared_contigs_take_linear_time(genome):
    def seconds(count):
        path = save(genome, "a.vcf", vcf(*((f"s{n}", 1, "A", "C") for n in range(count))))
        start = time.process_time()
        assert sum(1 for _ in read_variants(path)) == count
        return time.process_time() - start

    assert seconds(40_000) < 30 * seconds(4_000)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_ticket_named_bcf_never_reaches_htslib(genome, monkeypatch, pack):
    local = save(genome, "local.vcf", snvs(1, 0))
    ticket = json.dumps({"htsget": {"format": "VCF", "urls": [{"url": str(local)}]}})
    monkeypatch.delattr(pysam, "VariantFile")
    with pytest.raises(InputError, match="no BCF file"):
        read(genome, "a.bcf", pack(ticket.encode()))


def test_every_form_of_vcf_gives_the_same_records(genome, capfd):
    plain = vcf(("1", 9, ONE[8], "AA"), ("1", 20, ONE[19], "CC"), meta="##contig=<ID=1>\n")
    path = save(genome, "plain.vcf", plain)
    pysam.tabix_compress(str(path), str(path.with_name("b.vcf.gz")))
    with (
        pysam.VariantFile(path) as source,
        pysam.VariantFile(path.with_name("b.bcf"), "wb", header=source.header) as out,
    ):
        for variant in source:
            out.write(variant)
    forms = [
        path.with_name("b.vcf.gz"),
        path.with_name("b.bcf"),
        save(genome, "c.VCF.gz", gzip.compress(plain.encode())),
        save(genome, "d.vcf", plain.replace("\n", "\r\n")),
        save(genome, "g.vcf", "\ufeff" + plain.replace("\n", " \n")),
        save(genome, "e.vcf", plain.replace("\t.\n", "\t.\n\n\n")),
        save(genome, "f.vcf", plain.replace("##contig=<ID=1>\n", "").rstrip()),
    ]
    for form in forms:
        assert [(r.pos, r.alt, r.status) for r in read_records(form, genome, 64)] == [
            (9, "AA", "ok"),
            (20, "CC", "ok"),
        ]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.vcf", snvs(2, 0) + "\n1\tx\t.\tA\tC\t.\t.\t.\n", "line 6: the POS 'x'"),
        ("a.vcf", snvs(2, 0) + "1 5 . A C . . .\n", "line 5: .* 8 columns"),
        ("a.vcf", COLUMNS.replace("\t", " "), "line 1: .*between tabs"),
        ("a.vcf", "1\t5\t.\tA\tC\t.\t.\t.\n", "line 1: .*#CHROM"),
        ("a.vcf", "", "no VCF file"),
        ("a.vcf.gz", gzip.compress(snvs(5000, 0).encode())[:-900], "cannot be read"),
        ("a.bcf", b"BCF\2\2junk", "BCF file is damaged"),
        ("a.bed", "chr1\t1\t2\nchr1\t9\t5\n", "line 2: start '9' and end '5'"),
        ("a.bed", "chr1\t1.23E+03\t2000\n", "line 1: start '1.23E"),
        ("a.bed", "chr1\t10\t90\t.\t0\t.\t9.1\t12\t-1\t7\n", "may be narrowPeak's summit"),
        ("a.narrowPeak", "chr1\t10\t90\t.\t0\t.\t9.1\t12\t-1\t700\n", "the summit '700'"),
        ("a.bed", "chr\tstart\tend\tstrand\nchr1\t10\t90\trev\n", "the strand 'rev'"),
        ("a.bed", "chr1\t1\n", "line 1: a BED line"),
        ("a.bed", "chr1\t1\t2\n2\t400\t401\n", "line 2: 2:400-401 lies outside.*wrong assembly"),
    ],
    ids=range(14),
)
def test_bad_files_are_named(genome, name, content, message):
    with pytest.raises(InputError, match=message):
        check_sites(save(genome, name, content), genome)


@pytest.mark.parametrize("size", [2001, 64])
@pytest.mark.parametrize(
    "start, end, plus, minus", [(2500, 2501, 2500, 2500), (10, 20, 15, 14), (4999, 5000, 4999, 4999)]
)
def test_a_bed_region_keeps_its_strand(genome, size, start, end, plus, minus):
    records = read(genome, "a.bed", "".join(f"1\t{start}\t{end}\tr\t0\t{s}\n" for s in "+-."), size)
    mirror = ONE[::-1].translate(str.maketrans("ACGT", "TGCA"))
    forward = around(ONE, plus, size)
    assert [text(r.codes) for r in records] == [forward, around(mirror, 4999 - minus, size), forward]
    assert [(r.strand, r.pos) for r in records] == [("+", plus + 1), ("-", minus + 1), ("", plus + 1)]


@pytest.mark.parametrize(
    "content, label",
    [
        ("chr1\t5\t6\tyes\n", "name"),
        ("track name=x\r\nbrowser hide all\r\n# note\r\n\r\nchr1 5  6 a yes\r\n", "5"),
        ("#chrom\tchromStart\tchromEnd\tname\tLabel\nchr1\t5\t6\ta\tyes\n", None),
        ("Chr\tStart\tEnd\tIs active\nchr1\t5\t6\tyes\t\n", "is_active"),
    ],
)
def test_bed_labels_come_from_a_column(genome, content, label):
    assert [(r.pos, r.label) for r in read(genome, "a.bed", content, label=label)] == [(6, "yes")]


@pytest.mark.parametrize(
    "name, content, pos, strand",
    [
        ("a.narrowPeak", "1\t1000\t2000\t.\t0\t.\t1\t1\t1\t100", 1101, ""),
        ("a.narrowPeak", "1\t1000\t2000\t.\t0\t-\t1\t1\t1\t100", 1101, "-"),
        ("a.narrowPeak", "1\t1000\t2000\t.\t0\t.\t1\t1\t1\t-1", 1501, ""),
        ("a.bed", "track type=narrowPeak\n1\t1000\t2000\t.\t0\t.\t1\t1\t1\t100", 1101, ""),
        ("a.bed", '"chr1"\t1e+03\t2000.0', 1501, ""),
        ("a.bed", "# chrom start stop strand\n1 1000 2000 -1", 1500, "-"),
    ],
)
def test_the_centre_of_a_region(genome, name, content, pos, strand):
    assert [(record.pos, record.strand) for record in read(genome, name, content)] == [(pos, strand)]


@pytest.mark.parametrize("name, track", [("a.narrowPeak", ""), ("a.broadPeak", ""), ("a.bed", "broadPeak")])
def test_the_columns_of_a_peak_file_go_by_their_usual_names(genome, name, track):
    content = f"track type={track}\n1\t10\t90\t.\t0\t.\t7.5\t8.5\t9.5\n"
    labels = [read(genome, name, content, label=key)[0].label for key in ("signalValue", "pValue", "qValue")]
    assert labels == ["7.5", "8.5", "9.5"]


def test_a_record_with_several_alleles_disagrees_once(genome):
    check_sites(save(genome, "a.vcf", snvs(20, 0) + "1\t6000\t.\tA\tC,G,T\t.\t.\t.\n"), genome)


def test_a_genome_may_be_compressed_and_gets_no_files_beside_it(tmp_path):
    (tmp_path / "a.fa").write_bytes(FASTA.replace("\n", "\r\n").encode())
    (tmp_path / "b.fa.gz").write_bytes(gzip.compress(FASTA.encode()))
    pysam.tabix_compress(str(tmp_path / "a.fa"), str(tmp_path / "c.fa.gz"))
    files = sorted(tmp_path.iterdir())
    for path in files:
        assert text(Genome(path).window("chr1", 4900, 110)) == ONE[4900:] + "N" * 10
    assert sorted(tmp_path.iterdir()) == files
    assert len({Genome(path).fingerprint() for path in files}) == 1


def write_genome(path, content):
    path.with_name("plain").write_bytes(content.encode())
    if path.suffix == ".gz":
        pysam.tabix_compress(str(path.with_name("plain")), str(path), force=True)
    else:
        path.with_name("plain").replace(path)


@pytest.mark.parametrize("name", ["a.fa", "a.fa.gz"])
@pytest.mark.parametrize(
    "changed",
    [
        ">1 note\nACG\nTA\n>2\nCC\n",
        ">2\nACG\nTA\n>1\nCC\n",
        ">1\nAC\nGT\nA\n>2\nC\n",
        ">1\nACG\nTA\n>2\nCCG\n",
        ">1\nACG\nTA\n>2\nC\n",
    ],
)
def test_a_stale_index_is_not_trusted_whatever_its_date(tmp_path, name, changed):
    write_genome(tmp_path / name, ">1\nACG\nTA\n>2\nCC\n")
    pysam.faidx(str(tmp_path / name))
    write_genome(tmp_path / name, changed)
    os.utime(tmp_path / name, (0, 0))
    genome = Genome(tmp_path / name)
    found = {contig: text(genome.window(contig, 0, size)) for contig, size in genome.lengths.items()}
    assert found == {part[0]: "".join(part.split("\n")[1:]) for part in changed.split(">")[1:]}


@pytest.mark.parametrize("name", ["a.fa", "a.fa.gz"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_fitting_index_is_used(tmp_path, monkeypatch, name, line_end):
    copies = "".join(FASTA.replace(">", f">{n}_") for n in range(40))  # several blocks of bgzip
    write_genome(tmp_path / name, copies.replace("\n", line_end))
    pysam.faidx(str(tmp_path / name))
    monkeypatch.delattr(pysam, "faidx")
    assert text(Genome(tmp_path / name).window("39_chr1", 0, 5000)) == ONE


@pytest.mark.parametrize("content", ["", ">1\nAC\nACGT\nA\n", "chr1\t1\t2\n"])
def test_a_bad_genome_is_named(tmp_path, content):
    (tmp_path / "a.fa").write_text(content)
    with pytest.raises(InputError, match=r"a\.fa: cannot be indexed"):
        Genome(tmp_path / "a.fa")
