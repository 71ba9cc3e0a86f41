import gzip
from pathlib import Path

import numpy as np
import pytest

from fsconv.data.errors import InputError
from fsconv.fields.dna import sequences
from fsconv.fields.dna.source import read_records

FASTA = ">one chr2:11-18\nACGT\nacgn\n>two\nGGRA\n"
BGZIP_START = bytes.fromhex("1f8b08040000000000ff060042430200") + bytes(40)


def read(tmp_path, name, content, **how):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_records(tmp_path / name, None, 0, **how))


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.fasta", FASTA),
        ("a.FA.gz", gzip.compress(FASTA.encode())),
        ("a.fna", "\ufeff" + FASTA.replace("\n", "\r\n")),
        ("a.fa", "My sequences\n\n" + FASTA.replace("\n", " \n\n")),
        ("a.fa", FASTA.rstrip()),
        ("a.csv", "id,sequence\none chr2:11-18,ACGTacgn\ntwo,GGRA\n"),
        ("a.csv", "Export\n\nSeq;Name\r\nACGTacgn;one chr2:11-18\r\n;\r\nGGRA;two"),
        ("a.tsv.gz", gzip.compress(b"ID\tDNA\none chr2:11-18\tACGTacgn\ntwo\tGGRA\n")),
    ],
    ids=range(8),
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert [(r.name, r.chrom, r.span, r.codes.tolist()) for r in read(tmp_path, name, content)] == [
        ("one chr2:11-18", "chr2", (11, 18), [0, 1, 2, 3, 0, 1, 2, -1]),
        ("two", "", None, [2, 2, -1, 0]),
    ]


@pytest.mark.parametrize(
    "header, chrom",
    [
        ("Human| chr16:86429656-86431155 | element 1", "chr16"),
        ("peak7::X:100-200(+)", "X"),
        ("hg38_dna range=chrUn_KI270302v1:1,000-2,000 strand=+", "chrUn_KI270302v1"),
        ("NC_000001.11:5-9", "NC_000001.11"),
        ("NC_000001.11:c200-100 Homo sapiens", "NC_000001.11"),
        ("7 dna:chromosome chromosome:GRCh38:7:100:200:-1", "7"),
        ("peak12_chr3:100-200", "chr3"),
        ("scaffold-7:100-200", "scaffold-7"),
        ("sample date:2020-01", ""),
        ("FP000001 AT1G01020_1 :+U  EU:NC; range  -200 to    50.", ""),
    ],
)
def test_the_chromosome_in_a_header(tmp_path, header, chrom):
    assert read(tmp_path, "a.fa", f">{header}\nACGT\n")[0].chrom == chrom


def test_records_with_nothing_to_score_keep_their_place(tmp_path):
    records = read(tmp_path, "a.fa", ">a\n>b\nNNN\n>c\nNA\n")
    assert [record.status for record in records] == ["no_known_bases", "no_known_bases", "ok"]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.fa", FASTA + ">protein\nACGT\nMKLV\n", "a.fa, line 8: 'L' is not a base"),
        ("a.fa", ">a\nAC\n+GT\n>b\nAA\n", r"line 3: '\+' is not a base"),
        ("a.fa", ">a\nAC\n+\nGT\n", r"line 3: '\+' is not a base"),
        ("a.fa", "ACGT\n" + FASTA, "line 1: bases come before any header"),
        ("a.fa", "", "no sequence here"),
        ("a.fa", FASTA.replace("\n", "\r"), "carriage return"),
        ("a.fa", FASTA.encode("utf-16"), "not UTF-8"),
        ("a.fa.gz", gzip.compress(FASTA.encode() * 9000)[:-40], "cannot be read"),
        ("a.csv", "label,sequence\n1,ACGT\n0,AC?T\n", r"a.csv, line 3: '\?' is not a base"),
        ("a.fa.gz", BGZIP_START, "cut short"),
        ("a.csv", "label,bases\n1,ACGT\n", "columns found are: label, bases"),
        ("a.vcf", "", "genome option"),
        ("a.docx", "", "must tell the format"),
    ],
    ids=range(13),
)
def test_bad_files_are_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_the_length_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(sequences, "MAX_BASES", 8)
    assert np.size(read(tmp_path, "a.fa", FASTA)[0].codes) == 8
    with pytest.raises(InputError, match=r"9 bases, and the limit is 8.*genome"):
        read(tmp_path, "a.fa", ">a\nACGTA\nACGT\n")


def test_a_name_that_htslib_knows_as_a_scheme_is_a_local_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.fa").write_text(">other\nGG\n")
    assert [record.name for record in read(Path(), "preload:other.fa", ">meant\nAC\n")] == ["meant"]
