import gzip
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import soundfile

from fsconv.data.errors import InputError
from fsconv.fields.sound.layouts import read_survey

RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq (Hz)"


def folder(root, files):
    """A sound file of that many seconds for each number, a text file for each string."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (root / name).write_text(content, encoding="utf-8")
        else:
            soundfile.write(root / name, np.zeros(content * 8000), 8000)
    return root


def raven(columns, *rows):
    lines = [f"{n}\tSpectrogram 1\t1\t" + "\t".join(map(str, row)) for n, row in enumerate(rows, 1)]
    return "\n".join(["\t".join([RAVEN, *columns]), *lines]) + "\n"


def calls(root, *inputs, **options):
    survey = read_survey([root / name for name in inputs] or [root], **options)
    return {
        r.sound.path.relative_to(root).as_posix(): [(c.label, c.start, c.end) for c in r.calls]
        for r in survey.recordings.values()
    }


def left_out(survey):
    return {Path(omission.path).name: omission.cause for omission in survey.omissions}


def test_class_folders_keep_files_of_one_name_apart(tmp_path):
    folder(tmp_path, {"owl/a.wav": 1, "owl/2024/a.FLAC": 2, "wren/a.wav": 3, "README.txt": "My notes"})
    expected = {
        "owl/2024/a.FLAC": [("owl", 0, 2)],
        "owl/a.wav": [("owl", 0, 1)],
        "wren/a.wav": [("wren", 0, 3)],
    }
    assert calls(tmp_path) == expected
    assert len({r.group for r in read_survey([tmp_path]).recordings.values()}) == 3


def test_a_label_table_with_and_without_times(tmp_path):
    table = "File;Species;Recording;Start;End\nx\\a.wav;owl;night;0,5;1,5\ny/a.wav;wren;night;;\n"
    folder(tmp_path, {"x/a.wav": 2, "y/a.wav": 3, "labels.csv": table})
    assert (
        calls(tmp_path)
        == calls(tmp_path, "labels.csv")
        == {
            "x/a.wav": [("owl", 0.5, 1.5)],
            "y/a.wav": [("wren", 0, 3)],
        }
    )
    assert {r.group for r in read_survey([tmp_path]).recordings.values()} == {"night"}


@pytest.mark.parametrize(
    "row, cause",
    [
        ("x/b.wav,owl,0,1", "x/b.wav was not found"),
        ("y/a.wav,owl,0,1", "y/a.wav was not found"),
        ("x/a.wav,owl,1,", "end is empty"),
        ("x/a.wav,owl,1,0.5", "must run forward"),
        ("x/a.wav,owl,1,9", "past the end"),
        ("x/a.wav,owl,soon,9", "not a number"),
    ],
)
def test_a_bad_row_is_named_with_its_line(tmp_path, row, cause):
    folder(tmp_path, {"x/a.wav": 2, "labels.csv": f"path,label,start,end\nx/a.wav,owl,0,1\n{row}\n"})
    with pytest.raises(InputError, match=rf"labels\.csv, line 3: .*{cause}"):
        calls(tmp_path)


def test_an_empty_raven_table_is_a_file_with_no_calls_and_no_table_is_no_evidence(tmp_path):
    files = {"a.wav": 2, "b.wav": 2, "c.wav": 2, "b.Table.1.selections.txt": raven([])}
    folder(tmp_path, {**files, "a.Table.1.selections.txt": raven(["Species"], (0.5, 1, 100, 900, "owl"))})
    assert calls(tmp_path) == {"a.wav": [("owl", 0.5, 1)], "b.wav": []}
    for annotated in (False, True):
        survey = read_survey([tmp_path], annotated=annotated)
        assert [r.complete for r in survey.recordings.values()] == [annotated, True]
        assert left_out(survey) == {"c.wav": "no table mentions it"}


def test_a_selection_listed_once_per_view_counts_once(tmp_path):
    rows = [f"1\t{view} 1\t1\t0.5\t1\t100\t900\towl\n" for view in ("Waveform", "Spectrogram")]
    folder(tmp_path, {"a.wav": 2, "a.txt": raven(["Species"]) + "".join(rows)})
    assert calls(tmp_path) == {"a.wav": [("owl", 0.5, 1)]}


@pytest.mark.parametrize("column", ["Species", "species", "Annotation"])
def test_the_label_column_has_several_names(tmp_path, column):
    folder(tmp_path, {"a.wav": 2, "a.txt": raven([column], (0.5, 1, 100, 900, "owl"))})
    assert calls(tmp_path) == {"a.wav": [("owl", 0.5, 1)]}


def test_an_unknown_label_column_lists_those_found_and_can_be_named(tmp_path):
    folder(tmp_path, {"a.wav": 2, "a.txt": raven(["Vogel"], (0.5, 1, 100, 900, "owl"))})
    with pytest.raises(InputError, match=r"columns found are: Selection, View, .*Vogel"):
        calls(tmp_path)
    assert calls(tmp_path, label_column="Vogel") == {"a.wav": [("owl", 0.5, 1)]}


@pytest.mark.parametrize(
    "column, names",
    [("Begin File", ["a.wav", "b.wav"]), ("Begin Path", [r"D:\field\x\a.wav", "/Volumes/card/x/b.wav"])],
)
def test_a_table_over_several_files_has_cumulative_times(tmp_path, column, names):
    rows = (1, 2, 0, 900, names[0], 1, "owl"), (5.5, 6, 0, 900, names[1], 1.5, "wren")
    folder(
        tmp_path,
        {"x/a.wav": 4, "x/b.wav": 8, "all.txt": raven([column, "File Offset (s)", "Species"], *rows)},
    )
    assert calls(tmp_path) == {"x/a.wav": [("owl", 1, 2)], "x/b.wav": [("wren", 1.5, 2)]}
    folder(tmp_path, {"all.txt": raven([column, "Other", "Species"], *rows)})
    with pytest.raises(InputError, match=r"line 3: .*File Offset"):
        calls(tmp_path)


def test_a_selection_across_two_files_is_marked_in_both(tmp_path):
    table = raven(
        ["Begin File", "End File", "File Offset (s)", "Species"], (3, 5, 0, 9, "a.wav", "b.wav", 3, "owl")
    )
    folder(tmp_path, {"a.wav": 4, "b.wav": 4, "all.txt": table})
    assert calls(tmp_path) == {"a.wav": [("owl", 3, 4)], "b.wav": [("owl", 0, 1)]}


def test_moved_paths_find_their_own_folder_or_fail(tmp_path):
    def table(*sites):
        rows = [(1, 2, 0, 900, rf"D:\{site}\a.wav", 1, site) for site in sites]
        return {"all.txt": raven(["Begin Path", "File Offset (s)", "Species"], *rows)}

    folder(tmp_path, {"north/a.wav": 4, **table("north", "south")})
    with pytest.raises(InputError, match="one is missing"):
        calls(tmp_path)
    folder(tmp_path, {"south/a.wav": 4})
    assert calls(tmp_path) == {"north/a.wav": [("north", 1, 2)], "south/a.wav": [("south", 1, 2)]}


@pytest.mark.parametrize("layout", ["{site}/{name}", "{kind}/{site}/{name}", "{site}/{kind}/{name}"])
def test_tables_find_the_recording_of_their_own_site(tmp_path, layout):
    for site in ("north", "south"):
        folder(tmp_path, {layout.format(site=site, kind="audio", name="a.wav"): 2})
        folder(tmp_path, {layout.format(site=site, kind="tables", name="a_labels.txt"): f"0\t1\t{site}\n"})
    found = calls(tmp_path)
    assert len(found) == 2 and all(marks[0][0] in path for path, marks in found.items())


def test_a_table_is_never_given_to_a_recording_with_a_shorter_name(tmp_path):
    folder(tmp_path, {"rec1.wav": 2, "rec1_2.txt": "0\t1\towl\n"})
    with pytest.raises(InputError, match=r"rec1_2\.txt: no sound file"):
        calls(tmp_path)


def test_audacity_labels_with_and_without_frequency_rows(tmp_path):
    track = "0.25\t0.5\tbarn owl\n\\\t800.0\t4000.0\n1\t1\twren\n\n1.5\t1.75\twren\n\\\t-1.000000\t900\n"
    (recording,) = read_survey([folder(tmp_path, {"a.wav": 2, "a.txt": track})]).recordings.values()
    assert [(c.label, c.start, c.end, c.low, c.high) for c in recording.calls] == [
        ("barn owl", 0.25, 0.5, 800, 4000),
        ("wren", 1, 1, None, None),
        ("wren", 1.5, 1.75, None, 900),
    ]


@pytest.mark.parametrize(
    ("cell", "label"),
    [
        ('"barn\towl"', "barn owl"),
        ('"barn owl"\t"far"', "barn owl"),
        ('"tsip" call\t', '"tsip" call'),
        ("owl\tfar", "owl"),
    ],
)
def test_quotes_and_tabs_in_an_audacity_label(tmp_path, cell, label):
    folder(tmp_path, {"a.wav": 2, "a.txt": f"0.25\t0.5\t{cell}\n1\t1.5\twren\n"})
    assert calls(tmp_path) == {"a.wav": [(label, 0.25, 0.5), ("wren", 1, 1.5)]}


def test_a_background_folder_is_no_class(tmp_path):
    folder(tmp_path, {"owl/a.wav": 1, "noise/a.wav": 1})
    assert calls(tmp_path, background=[tmp_path / "noise"]) == {
        "owl/a.wav": [("owl", 0, 1)],
        "noise/a.wav": [],
    }


def test_all_bad_files_are_named_at_once(tmp_path):
    folder(tmp_path, {"owl/a.wav": "", "owl/b.wav": 1, "wren/c.wav": "junk"})
    with pytest.raises(InputError, match=r"a\.wav: the file is empty; .*c\.wav: not readable"):
        calls(tmp_path)


TRACK = "0.5\t1.25\tMésange bleue\n"
MARKS = {
    "labels.csv": "path\tstart\tend\tlabel\na.wav\t" + TRACK,
    "a.raven.txt": "Begin Time (s)\tEnd Time (s)\tSpecies\n" + TRACK,
    "a.txt": TRACK,
}
SAVED = {
    "byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\t\t\n"),
    "quoted cells": lambda text: '"' + text.replace("\t", '"\t"').replace("\n", '"\n"')[:-1],
    "padded cells": lambda text: text.replace("\t", " \t "),
    "decimal commas": lambda text: text.replace("0.5", "0,5").replace("1.25", "1,25"),
    "exponents": lambda text: text.replace("0.5", "5E-01"),
    "underscores": lambda text: text.replace(" Time (s)", "_time_s"),
    "decomposed accents": lambda text: text.replace("é", "e\u0301"),
    "odd spaces": lambda text: text.replace(" bleue", "\u00a0 bleue"),
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("name", MARKS)
def test_marks_as_people_save_them(tmp_path, name, way):
    folder(tmp_path, {"a.wav": 2, name: SAVED[way](MARKS[name])})
    assert calls(tmp_path) == {"a.wav": [("Mésange bleue", 0.5, 1.25)]}


@pytest.mark.parametrize("name", MARKS)
def test_gzipped_marks_are_not_passed_over(tmp_path, name):
    folder(tmp_path, {"a.wav": 2})
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(MARKS[name].encode()))
    assert calls(tmp_path) == {"a.wav": [("Mésange bleue", 0.5, 1.25)]}


@pytest.mark.parametrize(
    "name, text",
    [
        ("labels.csv", "path;label;start;end;low;high\na.wav;owl;0,5;1;800;4.000\n"),
        ("a.txt", raven(["Species"], ("0,5", 1, 800, "4.000", "owl"))),
    ],
)
def test_a_point_beside_decimal_commas_may_mark_thousands(tmp_path, name, text):
    with pytest.raises(InputError, match=r"line 2: the high '4\.000' is ambiguous"):
        calls(folder(tmp_path, {"a.wav": 2, name: text}))


@pytest.mark.parametrize("text", ["My marks\n" + TRACK, TRACK.replace("\t", ";"), TRACK.replace("\t", " ")])
def test_garbled_audacity_labels_do_not_make_their_folder_a_class(tmp_path, text):
    folder(tmp_path, {"north/a.wav": 2, "south/b.wav": 2, "north/a.txt": "Recorded in 2020, 5 May"})
    assert len(calls(tmp_path)) == 2
    with pytest.raises(InputError, match=r"a\.txt: named like a recording.*between tabs"):
        calls(folder(tmp_path, {"north/a.txt": text}))


@pytest.mark.parametrize("table", ["north/a.txt", "north/tables/a.txt"])
def test_a_table_whose_recording_is_missing_does_not_mark_another_sites(tmp_path, table):
    folder(tmp_path, {table: TRACK, "north/b.wav": 2, "south/a.wav": 2})
    with pytest.raises(InputError, match=r"north.*a\.txt: no sound file"):
        calls(tmp_path)


def test_links_to_one_recording_are_not_ambiguous(tmp_path):
    folder(tmp_path, {"audio/a.wav": 2, "tables/a.txt": TRACK})
    (tmp_path / "best").mkdir()
    (tmp_path / "best/a.wav").symlink_to(tmp_path / "audio/a.wav")
    assert list(calls(tmp_path).values()) == [[("Mésange bleue", 0.5, 1.25)]]


def test_splits_are_not_classes(tmp_path):
    folder(tmp_path, {"train/owl/a.wav": 1, "test/wren/a.wav": 1})
    with pytest.raises(InputError, match="test, train are splits"):
        calls(tmp_path)
    assert [marks[0][0] for marks in calls(tmp_path, "train", "test").values()] == ["owl", "wren"]


@pytest.mark.parametrize("missing", ["", "NA"])
@pytest.mark.parametrize("name", MARKS)
def test_a_mark_with_no_label_is_left_out_and_counted(tmp_path, name, missing):
    extra = "a.wav\t" * (name == "labels.csv") + f"1.5\t1.75\t{missing}\n"
    survey = read_survey([folder(tmp_path, {"a.wav": 2, name: MARKS[name] + extra})])
    (recording,), (omission,) = survey.recordings.values(), survey.omissions
    assert [(call.start, call.end) for call in recording.calls + recording.unusable] == [
        (0.5, 1.25),
        (1.5, 1.75),
    ]
    assert (omission.records, omission.cause) == (1, "marked, but with no label")
    assert survey.tables == [tmp_path / name]


@pytest.mark.parametrize("name", MARKS)
def test_spellings_of_a_label_are_one_class(tmp_path, name):
    extra = "a.wav\t" * (name == "labels.csv") + "1.5\t1.75\tMÉSANGE  bleue\n"
    found = calls(folder(tmp_path, {"a.wav": 2, name: MARKS[name] + extra}))
    assert [label for label, _, _ in found["a.wav"]] == ["Mésange bleue"] * 2


@pytest.mark.parametrize("name", MARKS)
def test_three_decimals_after_a_comma(tmp_path, name):
    text = MARKS[name].replace("0.5", "0,5").replace("1.25", "1,125")
    assert calls(folder(tmp_path, {"a.wav": 2, name: text})) == {"a.wav": [("Mésange bleue", 0.5, 1.125)]}


@pytest.mark.parametrize("stored, written", [("NFD", "NFC"), ("NFC", "NFD")])
@pytest.mark.parametrize("name", MARKS)
def test_accents_in_names_match_however_they_are_stored(tmp_path, name, stored, written):
    sound, stem = unicodedata.normalize(stored, "été/forêt.wav"), unicodedata.normalize(written, "forêt")
    table = name if name == "labels.csv" else stem + name[1:]
    text = MARKS[name].replace("a.wav", unicodedata.normalize(written, "été/forêt.wav"))
    assert list(calls(folder(tmp_path, {sound: 2, table: text})).values()) == [[("Mésange bleue", 0.5, 1.25)]]


@pytest.mark.parametrize("columns", ["start_seconds,stop_seconds", "t_min,t_max", "Start (sec),End (sec)"])
def test_times_in_seconds_have_several_names(tmp_path, columns):
    folder(tmp_path, {"a.wav": 2, "labels.csv": f"path,label,{columns}\na.wav,owl,0.5,1\n"})
    assert calls(tmp_path) == {"a.wav": [("owl", 0.5, 1)]}


@pytest.mark.parametrize(
    "columns", ["onset_sample,offset_sample", "start_ms,end_ms", "start,duration", "from,to", "debut,fin"]
)
def test_times_that_are_not_understood_are_refused(tmp_path, columns):
    folder(tmp_path, {"a.wav": 9, "labels.csv": f"path,label,{columns}\na.wav,owl,1,2\na.wav,wren,3,4\n"})
    with pytest.raises(InputError, match=r"the columns .* named start and end"):
        calls(tmp_path)


def test_a_clips_date_and_length_are_not_the_times_of_a_call(tmp_path):
    table = "path,label,time,start_date,duration_seconds\na.wav,owl,06:30,20200501,2\n"
    folder(tmp_path, {"a.wav": 2, "labels.csv": table})
    assert calls(tmp_path) == {"a.wav": [("owl", 0, 2)]}


@pytest.mark.parametrize("column, yes, no", [("Present", 1, 0), ("valid", "Y", "N"), ("absent", "", "x")])
def test_a_column_that_denies_a_label_is_not_dropped(tmp_path, column, yes, no):
    table = raven(["Species", column], (0, 1, 0, 900, "owl", yes), (1, 2, 0, 900, "wren", no))
    with pytest.raises(InputError, match=r"line 3: .* denies the label"):
        calls(folder(tmp_path, {"a.wav": 2, "a.txt": table}))


def test_birdnets_folders(tmp_path):
    folder(tmp_path, {f"{name}/a.wav": 1 for name in ("-owl", "Noise", "owl", "owl,wren")})
    recordings = read_survey([tmp_path]).recordings.values()
    found = [([call.label for call in recording.calls], recording.complete) for recording in recordings]
    assert found == [([], True), ([], True), (["owl"], False), (["owl", "wren"], False)]


def test_nocall_makes_background_only_of_a_file_that_it_covers(tmp_path):
    rows = "a.wav,owl,0,1\na.wav,nocall,1,4\nb.wav,nocall,0,2\nb.wav,nocall,2,4\nc.wav,nocall,0,1\n"
    folder(tmp_path, {"a.wav": 4, "b.wav": 4, "c.wav": 4, "labels.csv": "path,label,start,end\n" + rows})
    folder(tmp_path, {"d.wav": 9, "d.txt": raven(["Common Name", "Confidence"], (0, 3, 0, 900, "nocall", 1))})
    survey = read_survey([tmp_path / "labels.csv", tmp_path / "d.txt"])
    found = [(len(recording.calls), recording.complete) for recording in survey.recordings.values()]
    assert found == [(1, False), (0, True), (0, False), (0, True)]
    assert list(left_out(survey)) == ["c.wav"]


def test_recordings_in_other_formats_are_named(tmp_path):
    folder(tmp_path, {"owl/a.wav": 1, "owl/b.M4A": "x", "wren/c.wav": 1, "wind/d.wav": 1, "wind/e.w4v": "x"})
    causes = left_out(read_survey([tmp_path], background=[tmp_path / "wind"]))
    assert set(causes) == {"b.M4A", "e.w4v"} and all("convert it" in cause for cause in causes.values())


def test_marks_in_the_lost_end_of_a_file_are_left_out(tmp_path):
    folder(tmp_path, {"a.wav": 4, "a.txt": "0.5\t1\towl\n3\t3.5\towl\n"})
    (tmp_path / "a.wav").write_bytes((tmp_path / "a.wav").read_bytes()[:32000])
    assert calls(tmp_path) == {"a.wav": [("owl", 0.5, 1)]}
    assert "breaks off" in left_out(read_survey([tmp_path]))["a.wav"]


def test_sites_are_not_taken_for_classes_beside_a_table_of_labels(tmp_path):
    folder(tmp_path, {"north/a.wav": 1, "south/b.wav": 1})
    folder(tmp_path, {"notes.csv": "path,label\nnorth/a.wav,north\n"})
    assert calls(tmp_path)["north/a.wav"] == [("north", 0, 1)]
    with pytest.raises(InputError, match=r"notes\.csv: this table's labels differ"):
        calls(folder(tmp_path, {"notes.csv": "path,label\nnorth/a.wav,owl\n"}))
    folder(
        tmp_path,
        {"north/labels.csv": "path,label\na.wav,owl\n", "south/labels.csv": "path,label\nb.wav,wren\n"},
    )
    assert calls(tmp_path) == {"north/a.wav": [("owl", 0, 1)], "south/b.wav": [("wren", 0, 1)]}


@pytest.mark.parametrize(
    "columns, cells, expected",
    [
        ("Low Freq (kHz),High Freq (kHz)", "1.5,2.5", (1500, 2500)),
        ("bottom.freq,top.freq", "1.5,2.5", (1500, 2500)),
        ("min_frequency_hz,max_frequency_hz", "1500,2500", (1500, 2500)),
        ("low,high", "NA,2500", (None, 2500)),
    ],
)
def test_frequencies_have_several_names_and_units(tmp_path, columns, cells, expected):
    folder(tmp_path, {"a.wav": 1, "labels.csv": f"path,label,start,end,{columns}\na.wav,owl,0,1,{cells}\n"})
    (recording,) = read_survey([tmp_path]).recordings.values()
    assert [(call.low, call.high) for call in recording.calls] == [expected]


@pytest.mark.parametrize("seconds, is_background", [(4, True), (6, False)])
def test_nocall_rows_that_overlap_count_once(tmp_path, seconds, is_background):
    table = "path,label,start,end\na.wav,owl,0,1\nb.wav,nocall,0,3\nb.wav,nocall,1,4\n"
    survey = read_survey([folder(tmp_path, {"a.wav": 1, "b.wav": seconds, "labels.csv": table})])
    assert [recording.complete for recording in survey.recordings.values()] == [False, is_background]
