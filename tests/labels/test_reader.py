import csv
import io
from contextlib import suppress
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from aedfast.exceptions import AedfastWarning, LabelError
from aedfast.labels.annotations import Annotation
from aedfast.labels.columns import TableOptions
from aedfast.labels.parser import read_entries
from aedfast.labels.reader import load_labels_by_name, read_labels, read_parents
from aedfast.types import Event

CRY = "Baby cry, infant cry"
TAGS = {"a.wav": ["Möwe", "dog"], "b.wav": [], "c.wav": [CRY], "d.wav": ["dog"]}
FORMS = {
    "joined": [
        ["filename", "labels"],
        *(["a.wav", "dog,Möwe"], ["b.wav", ""], ["c.wav", CRY], ["d.wav", "dog"]),
    ],
    "joined with spaces": [
        ["Tags", "Recording"],
        *(["dog, Möwe", "a"], ["NA", "b"], [CRY, "c"], ["dog", "d"]),
    ],
    "python lists": [
        ["", "path", "labels"],
        *([0, "a.wav", "['dog', 'Möwe']"], [1, "b.wav", "[]"]),
        *([2, "c.wav", f"['{CRY}']"], [3, "d.wav", "['dog']"]),
    ],
    "numbered columns": [
        ["file", "label 1", "label 2"],
        *(["a.wav", "dog", "Möwe"], ["b.wav", "", ""], ["c.wav", CRY, ""], ["d.wav", "", "dog"]),
    ],
    "row per tag": [
        ["FILE NAME", "Label"],
        *(["a.wav", "dog"], ["b.wav", ""], ["c.wav", CRY], ["a.wav", "Möwe"], ["d.wav", "Dog "]),
    ],
    "own headings": [
        ["Datei", "Art"],
        *(["a.wav", "dog;Möwe"], ["b.wav", ""], ["c.wav", CRY], ["d.wav", "dog"]),
    ],
    "column per class": [
        ["file", "dog", "Möwe", CRY, "notes"],
        *(["a.wav", 1, "x", 0, "windy"], ["b.wav", 0, "", 0, ""]),
        *(["c.wav", 0, "", True, ""], ["d.wav", 1, "", 0, ""]),
    ],
    "timed": [
        ["filename", "onset", "offset", "event_label"],
        *(["a.wav", 0, 1.5, "dog"], ["a.wav", "0,5", "2,25", "Möwe"], ["b.wav", "", "", ""]),
        *(["c.wav", 1, 2, CRY], ["d.wav", "0:01.5", "0:02", "dog"]),
    ],
}


@pytest.fixture(autouse=True)
def audio(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_recordings(*(f"audio/{name}" for name in TAGS))


def write_recordings(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(name, np.zeros(3000), 1000)


def read_table(text, name="labels.csv", audio="audio", **options):
    Path(name).write_text(text, encoding="utf-8")
    return read_labels(name, audio, **options)


def get_unchecked_classes(labels):
    return [
        [name for name, intervals in unchecked.items() if intervals and name != "?"]
        for unchecked in labels.unchecked
    ]


def get_tags_by_name(labels):
    return {path.name: tags for path, tags in zip(labels.paths, labels.tags, strict=True)}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("has_extra_rows", [False, True])
def test_text_formats_give_equal_tags(form, delimiter, encoding, has_extra_rows):
    header, *rows = FORMS[form]
    blank = [""] * len(header)
    title = ["Survey of 2024", *blank[1:]]
    table = [title, blank, header, rows[0], [], *rows[1:], blank] if has_extra_rows else FORMS[form]
    text = io.StringIO()
    csv.writer(
        text, delimiter=delimiter, lineterminator="\r\n" if has_extra_rows else "\n"
    ).writerows(table)
    Path("labels.csv").write_bytes(text.getvalue().encode(encoding))
    assert get_tags_by_name(read_labels("labels.csv", "audio")) == TAGS


@pytest.mark.parametrize("form", FORMS)
def test_workbook_formats_give_equal_tags(form):
    book = openpyxl.Workbook()
    for row in [["Survey"], [], *FORMS[form]]:
        book.active.append(row)
    book.create_sheet("Empty")
    book.save("labels.xlsx")
    assert get_tags_by_name(read_labels("labels.xlsx")) == TAGS


def test_multiple_sheets_require_sheet_option():
    book = openpyxl.Workbook()
    for title in ("dog", "cat"):
        sheet = book.create_sheet(title)
        sheet.append(["file", "label"])
        sheet.append(["a.wav", title])
    book.save("labels.xlsx")
    with pytest.raises(LabelError, match="--sheet"):
        read_labels("labels.xlsx")
    assert read_labels("labels.xlsx", sheet="cat").tags == [["cat"]]


@pytest.mark.parametrize(
    ("text", "options", "tags"),
    [
        ("file,labels\na.wav,dog,cat\n", {}, [["cat", "dog"]]),
        ("a.wav,dog\nb.wav\n", {}, [["dog"], []]),
        ("file;label\na.wav;Jay, Blue\nb.wav;Tit, Blue", {}, [["Jay, Blue"], ["Tit, Blue"]]),
        (f"file\tlabels\na.wav\t{CRY},dog\n", {}, [[CRY, "dog"]]),
        ("file;label\na.wav;dog, cat\nb.wav;dog", {"separator": ","}, [["cat", "dog"], ["dog"]]),
        ("file\tlabel\na.wav\tdog,cat\n", {"separator": ""}, [["dog,cat"]]),
        ("file,label,class\na.wav,dog,pet\n", {"label_column": "Class"}, [["pet"]]),
        ("file,class,label\na.wav,3,dog\n", {}, [["dog"]]),
        ("take,label\na,dog\n", {"file_column": "take"}, [["dog"]]),
        ("file,ab,bis,Art\na.wav,0,1,dog\n", {"onset_column": "ab", "offset_column": "bis"},
         [["dog"]]),
        ("```csv\nfile,label\na.wav,dog\nTotal,1\n```\n", {}, [["dog"]]),
        ("file,dog\na.wav,1.00e+00\nb.wav,0.00\nSum,1\n", {}, [["dog"], []]),
        ('file,labels\na.wav,"dog\ncat"\n', {}, [["cat", "dog"]]),
        ("file,label\na.wav,dog\nb.wav,Dog.\nc.wav,\uff44og\nd.wav,dog", {}, [["dog"]] * 4),
        ("file,label\na.wav,'=1+1\n", {}, [["=1+1"]]),
        ("a.wav\t60\t70\tdog\n", {"ignore_times": True}, [["dog"]]),
    ],
)  # fmt: skip
def test_label_cells_are_parsed(text, options, tags):
    assert read_table(text, **options).tags == tags


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,label\na.wav,dog\nx.wav,dog\ny.wav,\n", r"2 of its recordings: 'x.wav', 'y.wav'"),
        ("file,label,class\na.wav,dog,pet\n", "'label', 'class' could be the label column"),
        ("file\tlabel\na.wav\tdog, barking\nb.wav\tdog\n", "could be one tag or 2"),
        ("file,label\na.wav,dog\n,cat\n", "row 3 has no file name"),
        ('file,label\na.wav,"dog\nb.wav,cat\n', "row 2 has a stray quotation mark"),
        ("file,dog\na.wav,1\nb.wav,0\nc.wav,maybe\n", "row 4 has 'maybe' under 'dog'"),
        ("file,size\na.wav,17\n", "no labels were found"),
        ("file,label,fold\na.wav,dog,1\na.wav,cat,2\n", "row 3 is in fold '2'"),
        ("file,start,end,label\na.wav,2,1,dog\n", "row 2 ends at 1 s, before"),
        ("file,start,end,label\na.wav,soon,1,dog\n", "row 2 has 'soon'"),
        ("file,start,end,label\na.wav,0,5,1,5,dog\n", "row 2 has cells beyond"),
        ("file,start,label\na.wav,0,dog\n", "no end times"),
        ("a.wav\t60\t70\tdog\n", "starts at 60 s .* 3 s long.*--ignore-times"),
        ("file,label\nx/a.wav,dog\ny/a.wav,cat\n", "both lead to"),
        ("file,label\n", "no labels were found"),
        ("file,label\na.wav,#REF!\n", "row 2 has the spreadsheet error '#REF!'"),
        ("file;start;end;label\na.wav;0.5;1.5;x\na.wav;1,204;1,300;x\n", "row 3 .* could be"),
        ("soon\t1\tdog\n1\t2\tdog\n", "row 1 has 'soon', '1' where two times"),
        ("", "no recording is named like it"),
    ],
)
def test_invalid_table_error_names_cause(text, cause):
    with pytest.raises(LabelError, match=cause):
        read_table(text)


def test_audio_without_row_is_unlabelled():
    labels = read_table("file,label,Fold,group\nb.wav,,1,\na.wav,dog,2,pond\n")
    assert labels.paths == [Path("audio/b.wav"), Path("audio/a.wav")]
    assert labels.unlabelled == [Path("audio/c.wav"), Path("audio/d.wav")]
    assert (labels.folds, labels.groups) == (["1", "2"], [str(labels.paths[0]), "pond"])
    assert labels.events == [None, None]


def test_question_mark_is_unchecked():
    labels = read_table("file,dog,cat\na.wav,1,?\nb.wav,?,1\nc.wav,0,0\n")
    assert (labels.tags, get_unchecked_classes(labels)) == (
        [["dog"], ["cat"], []],
        [["cat"], ["dog"], []],
    )
    labels = read_table("file,labels\na.wav,dog;?\nb.wav,cat\nc.wav,?\n")
    assert get_unchecked_classes(labels) == [["cat"], [], ["cat", "dog"]]


def test_column_with_question_mark_is_class():
    labels = read_table("file,stop,note,owl\na.wav,1,?,?\nb.wav,?,1,0\n")
    assert labels.tags == [["stop"], ["note"]]
    assert get_unchecked_classes(labels) == [["note", "owl"], ["stop"]]


@pytest.mark.parametrize("other", ["class2", "dog"])
def test_numbered_class_column_is_not_label_column(other):
    labels = read_table(f"filename,class1,{other}\na.wav,1,0\nb.wav,0,0\nc.wav,1,1\n")
    assert get_tags_by_name(labels) == {
        "a.wav": ["class1"],
        "b.wav": [],
        "c.wav": ["class1", other],
    }


@pytest.mark.parametrize("name", ["stop", "start", "no", "note", "Length", "score"])
@pytest.mark.parametrize(("on", "off"), [("1", "0"), ("1.0", "0.0"), ("TRUE", "FALSE"), ("x", "")])
def test_class_name_may_equal_role_heading(name, on, off):
    rows = f"a.wav,{on},{off},0,0\nb.wav,{off},{on},1,1\nc.wav,{on},{on},0,1\n"
    labels = read_table(f"filename,yes,{name},channel,fold\n{rows}")
    assert [set(tags) for tags in labels.tags] == [{"yes"}, {name}, {"yes", name}]
    assert len(set(labels.folds)) == 2


def test_notes_sheet_is_skipped_and_formula_error_raises():
    book = openpyxl.Workbook()
    book.active.append(["Read me", "the labels are on the next sheet"])
    sheet = book.create_sheet()
    for row in [["file", "label"], ["a.wav", "dog"]]:
        sheet.append(row)
    book.save("labels.xlsx")
    assert read_labels("labels.xlsx").tags == [["dog"]]
    sheet.append(["b.wav", "#N/A"])
    book.save("labels.xlsx")
    with pytest.raises(LabelError, match="row 3 has the spreadsheet error"):
        read_labels("labels.xlsx")


@pytest.mark.parametrize(
    "time", ["1,204.5", "1.204,5", "1\xa0204,5", "20:04.5", "1204.5 s", "\uff11204\uff0e5"]
)
def test_time_formats_are_parsed(time):
    Path("a.txt").write_text(f"0\t{time}\tdog\n", "utf-8")
    assert read_entries(Path("a.txt"), TableOptions())[""].events == [Event(0, 1204.5, "dog")]


def test_merged_cell_applies_to_all_rows():
    book = openpyxl.Workbook()
    for row in [["file", "label"], ["a.wav", "dog"], [None, "cat"]]:
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.save("labels.xlsx")
    assert read_labels("labels.xlsx").tags == [["cat", "dog"]]


def test_labels_load_without_audio():
    Path("audio/a_labels.txt").write_text("1\t2\tdog\n")
    Path("more.csv").write_text("file,start,end,label\na,0,1,Dog\nx/y.wav,,,\n")
    labels, _ = load_labels_by_name(["audio", "more.csv"], TableOptions())
    assert labels.paths == [Path("a"), Path("x/y.wav")]
    assert labels.events == [[Event(0, 1, "dog"), Event(1, 2, "dog")], []]


def test_read_parents():
    Path("p.csv").write_text(f'Concepts\nChild,Parent\ndog,animal\n"{CRY}",human\ncat,animal\n')
    assert read_parents(Path("p.csv")) == {"animal": ["dog", "cat"], "human": [CRY]}
    for text, cause in [("animal,dog\n", "headings"), ("parent,child\nanimal,\n", "row 2")]:
        Path("p.csv").write_text(text)
        with pytest.raises(LabelError, match=cause):
            read_parents(Path("p.csv"))


def test_class_without_positives_warns():
    with pytest.warns(AedfastWarning, match="mark no recording.*'cat'"):
        assert read_table("file,dog,cat\na.wav,1,0\n").tags == [["dog"]]


@pytest.mark.parametrize(
    "text",
    [
        "file,start (ms),end (ms),label\na.wav,500,1250,dog\nb.wav,,,\n",
        "file,onset,duration,label\na.wav,0.5,0.75,dog\nb.wav\n",
        "b/../a.wav\tpark\t0.5\t1.25\tdog\nb.wav\n",
    ],
)
def test_times_convert_to_seconds(text):
    assert read_table(text).events == [[Event(0.5, 1.25, "dog")], []]


def test_untimed_row_in_timed_table_is_tag():
    with pytest.warns(AedfastWarning, match=r"present somewhere \(row 3"):
        labels = read_table("file,start,end,label\na.wav,0,1,dog\na.wav,,,cat\n")
    assert (labels.tags, labels.events) == ([["cat", "dog"]], [[Event(0, 1, "dog")]])


RAVEN = "Selection\tView\tBegin Time (s)\tEnd Time (s)\tAnnotation"


def test_directory_of_audacity_and_raven_files_is_read():
    Path("notes").mkdir()
    Path("notes/a.txt").write_text(f"0,5\t1,25\t{CRY}\n\\\t100,0\t900,5\n2,0\t2,0\tdog\n")
    Path("notes/b.Table.1.selections.txt").write_text(f"{RAVEN}\n")
    Path("notes/c.Table.1.selections.txt").write_text(
        f"{RAVEN}\n1\tWaveform 1\t1\t2\tdog\n1\tSpectrogram 1\t1\t2\tdog\n"
    )
    Path("notes/d_labels.txt").touch()
    labels = read_labels("notes", "audio")
    assert [path.name for path in labels.paths] == list(TAGS)
    assert labels.events == [
        [Event(0.5, 1.25, CRY, 1, 100, 900.5), Event(2, 2, "dog")],
        [],
        [Event(1, 2, "dog")],
        [],
    ]


def test_multi_file_raven_table_uses_file_offsets():
    rows = ["1\tS\t1\t2\tdog\tC:\\audio\\a.wav\t1", "2\tS\t3.5\t4.25\tdog\tC:\\audio\\b.wav\t0.5"]
    labels = read_table("\n".join([f"{RAVEN}\tBegin Path\tFile Offset (s)", *rows]))
    assert labels.events == [[Event(1, 2, "dog")], [Event(0.5, 1.25, "dog")]]
    with pytest.raises(LabelError, match="File Offset"):
        read_table("\n".join([f"{RAVEN}\tBegin Path\tOther", *rows]))


def test_equal_names_in_two_directories_are_distinct():
    write_recordings("field/north/x.wav", "field/south/x.wav", "field/north/Mo\u0308we.WAV")
    labels = read_table(
        "file,label\nsouth\\x.wav,a\nfield/north/x.wav,b\nmöwe.wav,c\n", audio="field"
    )
    assert [path.parent.name for path in labels.paths] == ["south", "north", "north"]
    with pytest.raises(LabelError, match=r"could be any of 'north/x.wav', 'south/x.wav'"):
        read_table("file,label\nx.wav,a\n", audio="field")
    with pytest.raises(LabelError, match="no audio was found"):
        read_table("file,label\nsouth/möwe.wav,a\n", audio="field")


def test_relative_paths_may_leave_table_directory():
    Path("meta").mkdir()
    labels = read_table("file,label\n../audio/a.wav,dog\n", "meta/labels.csv", None)
    assert labels.paths[0].samefile("audio/a.wav")


def test_class_directories_give_tags():
    write_recordings(
        "set/Dog/1.wav", "set/Dog/3.wav", "set/Dog/x/2.wav", "set/_background/4.wav", "set/5.wav"
    )
    write_recordings("set/cat/6.wav", "more/dog/7.wav")
    expected = {"1.wav": ["Dog"], "2.wav": ["Dog"], "3.wav": ["Dog"], "4.wav": [], "6.wav": ["cat"]}
    labels = read_labels("set")
    assert (get_tags_by_name(labels), labels.unlabelled) == (expected, [Path("set/5.wav")])
    assert get_tags_by_name(read_labels(["set/Dog", "set/cat", "set/_background"])) == expected
    assert get_tags_by_name(read_labels(["set", "more"])) == expected | {"7.wav": ["Dog"]}
    assert read_labels(["set/Dog/1.wav", "set/cat/6.wav"]).tags == [["Dog"], ["cat"]]
    with pytest.raises(LabelError, match="classes are unclear"):
        read_labels(["more", "set/cat"])


@pytest.mark.parametrize("directory", [".", "audio"])
def test_flat_audio_directory_raises_label_error(directory):
    with pytest.raises(LabelError, match="--labels"):
        read_labels(directory)


WORDS = ["file", "label", "labels", "start", "end", "fold", "a.wav", "b", "1", "0.5", "?", '"', ""]
RANDOM_ROWS = st.lists(st.lists(st.sampled_from(WORDS), max_size=5).map(",".join), max_size=5)
HEADERS = st.sampled_from(
    ["file,label", "file,labels,fold", "file,dog,cat", "file,start,end,label"]
)
CELLS = st.lists(st.sampled_from(["1", "0", "0.5", "?", "dog", ""]), min_size=1, max_size=3)
DATA_ROWS = st.lists(CELLS.map(lambda cells: ",".join(["a.wav", *cells])), min_size=1, max_size=3)
TABLES = st.builds(lambda header, rows: [header, *rows], HEADERS, DATA_ROWS)


@pytest.mark.filterwarnings("ignore::aedfast.exceptions.AedfastWarning")
@pytest.mark.parametrize(
    ("name", "min_accepted"), [("labels.csv", 10), ("a.txt", 10), ("a.xlsx", 0)]
)
def test_arbitrary_bytes_give_labels_or_label_error(name, min_accepted):
    accepted = []

    @settings(max_examples=150)
    @given(st.binary() | (RANDOM_ROWS | TABLES).map(lambda rows: "\n".join(rows).encode()))
    def check_bytes(data):
        Path(name).write_bytes(data)
        with suppress(LabelError):
            labels = read_labels(name, "audio")
            assert len(labels.paths) == len(labels.tags) == len(labels.events) > 0
            accepted.append(data)

    check_bytes()
    # None of the inputs is a workbook.
    assert len(accepted) >= min_accepted if min_accepted else not accepted


@pytest.mark.parametrize(
    ("name", "recording", "first"),
    [
        ("desed_weak.tsv", "YKK227gPpRn4_30.000_40.000.wav", "Alarm_bell_ringing"),
        ("esc50.csv", "1-100038-A-14.wav", "chirping_birds"),
        ("fsdkaggle2018.csv", "00044347.wav", "Hi-hat"),
        ("desed_strong.tsv", "Y00pbt6aJV8Y_350.000_360.000.wav", (0, 9.971, "Vacuum_cleaner", 1)),
        ("dcase2017_weak.csv", "-5QrBL6MzLg_60.000_70.000.wav", (60, 70, "Train horn", 1)),
        ("street_fold1_detected.txt", "audio/street/b099.wav", (0, 10.16, "car", 1)),
        ("street_fold1_reference.txt", "audio/street/b099.wav", (0.186989, 2.558792, "car", 1)),
        ("audacity_plain.txt", "", (0, 0.35, "SIL", 1)),
        ("audacity_frequency_rows.txt", "", (0.101385, 0.36752, "SP", 1)),
        ("Recording_1_Segment_09.Table.1.selections.txt", "",
         (0.676305919, 2.1361938680000003, "WOTH", 1)),
    ],
)  # fmt: skip
def test_published_label_files_are_parsed(shared, name, recording, first):
    entry = read_entries(shared / "data/labels" / name, TableOptions())[recording]
    assert (entry.events or entry.annotations[0])[0] == first


def test_published_label_files_match_their_documentation(shared):
    def read_published(name, **options):
        return read_entries(shared / "data/labels" / name, TableOptions(**options))

    assert {entry.fold for entry in read_published("esc50.csv").values()} <= set("12345")
    weak = read_published("desed_weak.tsv")["YKK227gPpRn4_30.000_40.000.wav"]
    assert [annotation[0] for annotation in weak.annotations] == ["Alarm_bell_ringing", "Speech"]
    clips = read_published("dcase2017_weak.csv", ignore_times=True)
    assert clips["-5QrBL6MzLg_60.000_70.000.wav"].annotations == [Annotation("Train horn")]
    for name in ("street_fold1_detected.txt", "street_fold1_reference.txt", "audacity_plain.txt"):
        n_lines = len((shared / "data/labels" / name).read_text().splitlines())
        assert sum(len(entry.events) for entry in read_published(name).values()) == n_lines
