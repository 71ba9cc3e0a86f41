import csv
import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsconv.atomic import atomic
from fsconv.data.dataset import ArrayCache
from fsconv.data.errors import InputError
from fsconv.data.files import find_files
from fsconv.data.table import read_table, with_decimal_marks, write_table

CLEAN = "path,label,start\na.wav,wren,0.5\nb.wav,crow,12\n"


def read(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    rows = read_table(path, {"path": [], "label": ["species"]}, {"start": ["begin time (s)"]})
    return [(row["path"], row["label"], row.number("start")) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace("0.5", "0,5"),
        CLEAN.replace(",", " , ").replace("\n", ",,\n\n,,\n"),
        'Survey of 2020, "final\n\n' + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("path,label,start", '"PATH", Species ,Begin_Time_s'),
        CLEAN.replace("b.wav", "path,label,start\nb.wav"),  # two files joined
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    assert read(tmp_path / "t.csv", content) == [("a.wav", "wren", 0.5), ("b.wav", "crow", 12)]


@pytest.mark.parametrize("notes", [['"', '"'], ['"kewick" call', ""], ['"far', 'near"'], ['"a ""b"""', '""']])
def test_a_quote_between_tabs_hides_no_row(tmp_path, notes):
    content = 'path\tlabel\tstart\tnote\na.wav\t"wren"\t0.5\t{}\nb.wav\tcrow\t12\t{}\n'.format(*notes)
    assert read(tmp_path / "t.tsv", content) == [("a.wav", "wren", 0.5), ("b.wav", "crow", 12)]


def test_ditto_marks_between_commas_are_refused_and_a_note_of_two_lines_is_not(tmp_path):
    content = "path,label,start,note\na.wav,wren,0.5,{}\nb.wav,crow,12,{}\n"
    assert len(read(tmp_path / "t.csv", content.format('"far,\nfaint, brief"', ""))) == 2
    with pytest.raises(InputError, match=r"line 2: a quote .* runs over the rows below"):
        read(tmp_path / "t.csv", content.format('"', '"'))


@pytest.mark.parametrize(
    ("separator", "cell", "other", "value"),
    [
        (";", "3,125", "4", 3.125),
        ("\t", "3,125", "0,5", 3.125),
        (";", "3.125", "4", 3.125),
        ("\t", "3,125", "4", None),
        (";", "3,125", "0.5", None),
        (";", "3.125", "0,5", None),
    ],
)
def test_the_rest_of_a_table_shows_whether_a_mark_is_decimal(tmp_path, separator, cell, other, value):
    (tmp_path / "t.csv").write_text(f"a{separator}b\n{cell}{separator}1\n1{separator}{other}\n")
    row, _ = with_decimal_marks(read_table(tmp_path / "t.csv", {"a": [], "b": []}), "ab")
    if value is None:
        with pytest.raises(InputError, match=r"line 2: .* ambiguous"):
            row.number("a")
    else:
        assert row.number("a") == value


def test_gzip_is_told_by_content_not_by_name(tmp_path):
    assert read(tmp_path / "t.csv", gzip.compress(CLEAN.encode())) == read(tmp_path / "t.csv.gz", CLEAN)


def test_gzip_and_a_bare_header(tmp_path):
    assert len(read(tmp_path / "t.csv.gz", gzip.compress(CLEAN.encode()))) == 2
    assert read(tmp_path / "t.csv", "path,label\n") == []
    with pytest.raises(InputError, match="cannot be read"):
        read(tmp_path / "t.csv.gz", gzip.compress(CLEAN.encode())[:-12])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the table is empty"),
        (CLEAN.replace("label", "kind"), "line 1: no column 'label' or 'species'; .* path, kind, start"),
        (CLEAN.replace("start", "Label"), "two columns are named 'label'"),
        (CLEAN.replace("crow", ""), "line 3: the label is empty"),
        (CLEAN.replace("12", "inf"), "line 3: the start 'inf' is not a number"),
        (CLEAN.replace("12", '"1,234"'), "line 3: .* ambiguous"),
        (CLEAN.replace("wren", "wren, winter"), "line 2: 4 cells under 3 columns"),
        (CLEAN.replace("wren", '"wren'), "line 2: a quote"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_faults_are_named_with_their_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "t.csv", content)


def test_written_text_is_no_formula(tmp_path):
    row = [
        "=1+1",
        " @x",
        "-2+cmd",
        "x;=1+1;-2",
        "+",
        "-1",
        -0.5,
        np.float32(0.1),
        36000.01234,
        1e-9,
        None,
        np.nan,
        np.int64(3),
    ]
    write_table(tmp_path / "t.tsv", ["=name"], [row])
    cells = [
        "'=1+1",
        "' @x",
        "'-2+cmd",
        "x;'=1+1;-2",
        "+",
        "-1",
        "-0.5",
        "0.1",
        "36000.01234",
        "1e-09",
        "",
        "",
        "3",
    ]
    assert (tmp_path / "t.tsv").read_text() == "'=name\n" + "\t".join(cells) + "\n"


@given(st.lists(st.text('ab ,;\t"\n\ré', min_size=1).map("x{}x".format), min_size=2, max_size=2))
def test_any_text_survives_writing(tmp_path, cells):
    write_table(tmp_path / "t.csv", ["one", "two"], [cells])
    with open(tmp_path / "t.csv", newline="", encoding="utf-8") as file:
        assert list(csv.reader(file)) == [["one", "two"], cells]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "t").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(tmp_path / "t") as scratch:
        scratch.write_text("new")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_finding_files_skips_hidden_ones_and_survives_a_loop(tmp_path):
    (tmp_path / "b").mkdir()
    for name in ("b/x.FA.gz", "a.fa", "._a.fa", "c.txt"):
        (tmp_path / name).touch()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert find_files([tmp_path], [".fa"]) == [tmp_path / "a.fa", tmp_path / "b/x.FA.gz"]


def test_the_cache_returns_what_it_was_given_between_writes(tmp_path):
    cache, rng = ArrayCache(tmp_path), np.random.default_rng(0)
    arrays = [rng.random((3, 5)).T, np.zeros((0, 4)), np.arange(7, dtype=np.uint8), np.ones(9, np.float16)]
    views = [cache[cache.add(array)] for array in arrays]
    for view, array in zip(views, arrays, strict=True):
        np.testing.assert_array_equal(view, array, strict=True)
        assert not view.flags.writeable
    assert not list(tmp_path.iterdir())
