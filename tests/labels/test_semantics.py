"""Other tools' tables, absent and unchecked labels, and merging several tables."""

import math
import os
import sys
import warnings
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import aedfast
from aedfast.audio.discovery import find_audio
from aedfast.exceptions import AedfastWarning, LabelError
from aedfast.labels.annotations import Annotation, convert_verdicts_to_labels, invert_intervals
from aedfast.labels.reader import read_labels
from aedfast.output.formats import EVENT_FORMATS
from aedfast.output.reader import read_results
from aedfast.output.run_state import open_run_state
from aedfast.output.writers import open_status_log, save_in_directory, save_results
from aedfast.types import Analysis, Event
from tests.labels.test_reader import audio, get_unchecked_classes, read_table, write_recordings  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::aedfast.exceptions.AedfastWarning")

RAVEN = "Selection|View|Channel|Begin Time (s)|End Time (s)|Low Freq (Hz)"
VERDICT_HEADER = "filename,onset,offset,label,present\n"


def make_tsv(*lines):
    return "\n".join(lines).replace("|", "\t") + "\n"


def get_event_tuples(labels):
    return [item and [event[:3] for event in item] for item in labels.events]


def merge_tables(*texts):
    for number, text in enumerate(texts):
        Path(f"{number}.csv").write_text(text)
    return read_labels([f"{number}.csv" for number in range(len(texts))], "audio")


@pytest.mark.parametrize(
    ("text", "options", "tags"),
    [
        ("file,start,end,primary_label\na.wav,0,1,owl;frog\n", {}, [["frog", "owl"]]),
        ("file,start,end,label\na.wav,0,1,owl+frog\n", {"separator": "+"}, [["frog", "owl"]]),
        ('# YTID, start_seconds, end_seconds, positive_labels\na, 30, 40, "owl,frog"\n',
         {"ignore_times": True}, [["frog", "owl"]]),
        ("file,species,present\na.wav,owl,1\na.wav,frog,0\nb.wav,owl,no\n", {}, [["owl"], []]),
        ("file,Art,Detected\na.wav,owl,TRUE\nb.wav,owl,FALSE\n", {}, [["owl"], []]),
        ("file,present\na.wav,1\nb.wav,0\n", {"class_name": "owl"}, [["owl"], []]),
        ("file,label\na.wav,POS\nb.wav,NEG\n", {"class_name": "owl"}, [["owl"], []]),
        ("file,start,end,label,confidence\na.wav,0,1,x;y,2\n", {}, [["x", "y"]]),
        ("filename,onset,offset,event_label,score\na.wav,0,1,x;y,0.5\n", {}, [["x;y"]]),
        ("primary_label,secondary_labels,common_name,filename\nx,[],X,a.wav\ny,['x'],Y,b.wav\n",
         {}, [["x"], ["x", "y"]]),
        ("file,start,end,label\na.wav,0,3,nocall\n", {}, [[]]),
        ("file,start,end,owl\na.wav,0,1,1.0\na.wav,1,2,0.0\n", {"ignore_times": True}, [["owl"]]),
    ],
)  # fmt: skip
def test_presence_and_secondary_columns_are_used(text, options, tags):
    assert read_table(text, **options).tags == tags


@pytest.mark.parametrize(
    ("heading", "first", "second"),
    [
        ("verdict", "right", "wrong"),
        ("ok", "y", "n"),
        ("count", "3", "0"),
        ("status", "confirmed", "rejected"),
        ("times", "1.5-2.5", "0-1"),
        ("background species", "wren", ""),
        ("also", "frog", ""),
        ("time", "1.5", "0:02"),
        ("end", "1.5", "2"),
        ("extra", '"{""start"": 1}"', ""),
    ],
)
def test_unused_relevant_column_warns(heading, first, second):
    with pytest.warns(AedfastWarning, match=f"not read.*'{heading}'"):
        read_table(f"file,label,{heading}\na.wav,owl,{first}\nb.wav,frog,{second}\n")


@pytest.mark.parametrize("heading", ["verify", "ok"])
@pytest.mark.parametrize(
    "cells",
    [
        "y y y n n n",
        "y n unsure NA y y",
        "y NA NA NA NA NA",
        "song n call NA song call",
        "1 ? 1 1 1 1",
    ],
)
def test_unused_verification_column_warns(heading, cells):
    rows = zip(["owl"] * 3 + ["frog"] * 3, cells.split(), strict=True)
    body = "".join(f"a.wav,0,1,{label},{cell}\n" for label, cell in rows)
    with pytest.warns(AedfastWarning, match=f"not read.*'{heading}'"):
        read_table(f"recordingID,start,end,common_name,{heading}\n{body}")


def test_attribute_of_many_classes_does_not_warn():
    body = "".join(f"a.wav,class {n % 20},{n % 2 == 0}\n" for n in range(60))
    assert len(read_table(f"file,label,esc10\n{body}").tags[0]) == 20


def test_measurement_and_note_columns_do_not_warn():
    text = "file,start,end,label,low_hz,high_hz,notes,rating\na.wav,0,1,owl,0,900,far,3\n"
    assert get_event_tuples(read_table(text)) == [[(0, 1, "owl")]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('audio,label\na.wav,"[{""start"":1.5,""labels"":[""owl""]}]"\n', "row 2 has JSON"),
        ('[{"id": 1, "annotations": []}]', "it is JSON"),
        ('File type = "ooTextFile"\nObject class = "TextGrid"\n', "Praat"),
        ('file,label\na.wav,"[owl, frog]"\n', "row 2 has JSON or similar"),
        ("file,start,end,present\na.wav,1,2,1\n", "--class-name"),
        (make_tsv(f"{RAVEN}|Species", '1|"S', 'more"|1|1|2|3|owl'), "row 3 .* line break"),
        ("0.5,1.5,800,1200,owl\n", "Sonic Visualiser.*add a first row"),
        (make_tsv("calls||00:00:00.000|0.0|00:00:02.000|2.0|owl"), "ELAN.*add a first row"),
        (make_tsv(f"{RAVEN}|Begin Date", "1|S|1|1|2|0|1 May 2024"), "--class-name"),
        (
            make_tsv(f"{RAVEN}|File Offset (s)|Annotation", "1|S|1|8|9|0|2|owl"),
            "does not say which",
        ),
        ('file,label,notes\na.wav,owl,"\nb.wav,frog,"\n', "row 2 has a stray quotation mark"),
        ("file,label,present\na.wav,owl,perhaps\n", "row 2 has 'perhaps' under 'present'"),
    ],
)
def test_unsupported_format_error_names_cause(text, cause):
    with pytest.raises(LabelError, match=cause):
        read_table(text, "a.txt")


def test_formula_without_stored_value_raises():
    book = openpyxl.Workbook()
    for row in [["file", "label", "notes"], ["a.wav", "dog", "=1+1"]]:
        book.active.append(row)
    book.save("labels.xlsx")
    assert read_labels("labels.xlsx").tags == [["dog"]]
    book.active.append(["b.wav", '=LOWER("DOG")'])
    book.save("labels.xlsx")
    with pytest.raises(LabelError, match="row 3 has a formula with no stored value"):
        read_labels("labels.xlsx")


@pytest.mark.parametrize(
    ("text", "options", "events"),
    [
        (make_tsv('0|1|"good', '1|2|all"'), {}, [(0, 1, '"good'), (1, 2, 'all"')]),
        (make_tsv(f"{RAVEN}|Species|Notes", '1|S|1|0|1|0|owl|"', '2|S|1|1|2|0|owl|"'), {},
         [(0, 1, "owl"), (1, 2, "owl")]),
        (make_tsv(f"{RAVEN}|Species", '1|S|1|0|1|0|"Jay, Blue"'), {}, [(0, 1, "Jay, Blue")]),
        (make_tsv(f"{RAVEN}|Species", "1|S|1|0|1|0|owl", "1|S|2|0|1|0|owl", "2|S|1|1|2|0|frog"),
         {"channel": 2}, [(0, 1, "owl")]),
        (make_tsv(RAVEN, "1|S|1|1|2|0"), {"class_name": "owl"}, [(1, 2, "owl")]),
        ("0.5 1.5 tawny owl\n2 3 dog\n", {}, [(0.5, 1.5, "tawny owl"), (2, 3, "dog")]),
        (make_tsv("Begin Time - ss.msec|End Time - ss.msec|calls", "0|2|owl"), {}, [(0, 2, "owl")]),
    ],
)  # fmt: skip
def test_single_recording_table_is_parsed(text, options, events):
    labels = read_table(text, "a.txt", **options)
    assert get_event_tuples(labels) == [events]
    assert getattr(labels.paths[0], "channel", None) == options.get("channel")


@pytest.mark.parametrize("extra_rows", [[], ["2|S|1|5|5.5|0|b.wav|b.wav|2|frog"]])
def test_raven_selection_splits_at_file_boundary(extra_rows):
    header = f"{RAVEN}|Begin File|End File|File Offset (s)|Species"
    first, second = get_event_tuples(
        read_table(make_tsv(header, "1|S|1|2|4|0|a.wav|b.wav|2|owl", *extra_rows))
    )
    assert (first, second[0]) == ([(2, 3, "owl")], (0, 1, "owl"))


def test_unlabelled_interval_is_unchecked():
    with pytest.warns(AedfastWarning, match=r"unknown \(row 2\).*--class-name"):
        labels = read_table(make_tsv("0|1|owl", "2|2.5|"), "a.txt")
    assert (get_event_tuples(labels), get_unchecked_classes(labels)) == (
        [[(0, 1, "owl")]],
        [["owl"]],
    )
    assert labels.unchecked == [{"owl": [(2, 2.5)], "?": [(2, 2.5)]}]


def test_placeholder_row_is_unchecked():
    with pytest.warns(AedfastWarning, match=r"not checked \(row 3"):
        labels = read_table(
            "name,start_seconds,stop_seconds\nsine,1,2\npulse,,\n", "a_annotations.csv"
        )
    assert (get_event_tuples(labels), labels.tags) == ([[(1, 2, "sine")]], [["sine"]])
    assert get_unchecked_classes(labels) == [["pulse"]]


def test_kaleidoscope_table_is_parsed():
    write_recordings("bats/north/x.wav", "bats/south/x.wav")
    rows = (
        "FOLDER,IN FILE,OFFSET,DURATION,AUTO ID*,MANUAL ID\nnorth,x.wav,1,2,B,A\nsouth,x.wav,1,2,A,"
    )
    labels = read_table(rows, audio="bats")
    assert [path.parent.name for path in labels.paths] == ["north", "south"]
    assert (get_event_tuples(labels), get_unchecked_classes(labels)) == (
        [[(1, 3, "A")], []],
        [[], ["A"]],
    )


@pytest.mark.parametrize(
    "text",
    [
        f"{VERDICT_HEADER}a.wav,0,1,C1,1\na.wav,0,1,C2,0\na.wav,1,2,C1,?\na.wav,2,3,C1,0\na.wav,2,3,C2,1",
        "file,start_time,end_time,C1,C2\na.wav,0,1,1.0,0.0\na.wav,1,2,NA,NA\na.wav,2,3,0.0,1.0",
        "Audiofilename,Starttime,Endtime,C1,C2\na.wav,0,1,POS,NEG\na.wav,1,2,UNK,UNK\na.wav,2,3,NEG,POS",
    ],
)
def test_presence_table_checks_only_listed_intervals(text):
    labels = read_table(text)
    assert (get_event_tuples(labels), get_unchecked_classes(labels)) == (
        [[(0, 1, "C1"), (2, 3, "C2")]],
        [["C1", "C2"]],
    )
    assert labels.unchecked == [
        {"C1": [(0, 2), (3, math.inf)], "C2": [(1, math.inf)], "?": [(0, math.inf)]}
    ]


def test_merged_verdicts_prefer_known_values():
    verdict = st.tuples(
        st.sampled_from("xy"), st.sampled_from([True, False, None]), st.integers(0, 4)
    )

    @given(st.lists(verdict, min_size=1, max_size=8))
    def check_merge(rows):
        with warnings.catch_warnings(record=True, action="always") as caught:
            labels = convert_verdicts_to_labels(
                {"a": [Annotation(c, p, t, t + 1) for c, p, t in rows]}
            )
        intervals = [(name, invert_intervals(item)) for name, item in labels.unchecked[0].items()]
        absent = {(c, t) for c, item in intervals for a, b in item for t in range(int(a), int(b))}
        assert absent == {(c, t) for c, present, t in rows if present is False}
        present = {(event.label, event.onset) for event in labels.events[0]}
        assert present == {(c, t) for c, present, t in rows if present}
        assert bool(caught) == bool(present & absent)

    check_merge()


@pytest.mark.parametrize("order", [1, -1])
def test_known_value_overrides_unknown(order):
    tags, wide = "file,label\na.wav,owl\nb.wav,frog\n", "file,owl,frog\na.wav,?,?\nc.wav,1,?\n"
    labels = merge_tables(*[tags, wide][::order])
    names = [path.stem for path in labels.paths]
    assert dict(zip(names, get_unchecked_classes(labels), strict=True)) == {
        "a": [],
        "b": [],
        "c": ["frog"],
    }
    # A table with no column for frogs knows nothing of them.
    labels = merge_tables(*["file,owl\na.wav,1\n", "file,frog\na.wav,?\nb.wav,1\n"][::order])
    assert get_unchecked_classes(labels) == [["frog"], []]


@pytest.mark.parametrize("first", ["file,label\na.wav,Owl", "file,start,end,label\na.wav,0,1,owl"])
def test_conflicting_sources_warn(first):
    with pytest.warns(AedfastWarning, match=r"both present and absent.*owl in audio.a\.wav"):
        assert merge_tables(first, "file,owl\na.wav,0\nb.wav,1\n").tags == [["owl"], ["owl"]]


def test_tags_merge_with_events_and_verdicts():
    labels = merge_tables("file,label\na.wav,owl;frog\n", "file,start,end,label\na.wav,0,1,owl\n")
    assert (labels.tags, get_event_tuples(labels)) == ([["frog", "owl"]], [[(0, 1, "owl")]])
    assert get_unchecked_classes(labels) == [[]]
    labels = merge_tables(
        "file,label\na.wav,owl\nb.wav,frog\n", f"{VERDICT_HEADER}a.wav,0,1,owl,1\n"
    )
    assert get_unchecked_classes(labels) == [["owl"], []]


@pytest.mark.parametrize("columns", ["", "|Begin Path|File Offset (s)|Species"])
def test_empty_table_is_negative_and_other_files_are_skipped(columns):
    Path("audio/a.selections.txt").write_text(make_tsv(f"{RAVEN}|Species", "1|S|1|0|1|0|owl"))
    Path("audio/b.selections.txt").write_text(make_tsv(RAVEN + columns))
    Path("audio/CONFIG.TXT").write_text("Sample rate (Hz) : 48000\n")
    with pytest.warns(AedfastWarning, match="skipped.*CONFIG.TXT"):
        assert read_labels("audio", "audio", label_column="Species").tags == [["owl"], []]


def test_birdnet_negative_directories_warn():
    write_recordings("set/owl/1.wav", "set/owl,toad/2.wav", "set/noise/3.wav", "set/-owl/4.wav")
    for directory in (None, "set"):
        with pytest.warns(AedfastWarning, match="'-owl', 'noise'.*_background"):
            assert read_labels("set", directory).tags[2:] == [["owl"], ["owl", "toad"]]


def test_birdnet_result_directory_is_evaluated():
    Path("found").mkdir()
    header = f"{RAVEN}|Common Name|Species Code|Confidence|Begin Path|File Offset (s)"
    for name, cells in (("a", "Tawny Owl|tawowl1|0.7"), ("b", "nocall|nocall|1.0")):
        row = f"1|S|1|0|3|0|{cells}|/elsewhere/{name}.wav|0"
        Path(f"found/{name}.BirdNET.selection.table.txt").write_text(make_tsv(header, row))
    reference = read_table("file,start,end,label\na.wav,0,3,Tawny Owl\nb.wav,,,\n")
    figures = aedfast.evaluate("found", reference)
    assert (figures["n_recordings"], figures["events"]["micro"]["f"]) == (2, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs names of any bytes and either case")
@pytest.mark.parametrize("form", ["tsv", "csv", "jsonl", "raven", "audacity", "vtt"])
def test_exports_round_trip(form):
    write_recordings(
        "card/Case.wav", "card/case.wav", "card/quiet.wav", "card/x/é.wav", "card/x/raw.wav"
    )
    Path("card/x/raw.wav").rename(os.fsdecode(b"card/x/\xe9.wav"))
    files, classes = find_audio("card"), ["Möwe", '"q', "=1", "a, b", "Ünk"]
    events = [[Event(i / 4, 2, name)] * (i != 2) for i, name in enumerate(classes)]
    analysed = [
        (file, Analysis(3.0, *[np.ones(5)] * 3, recording_events, None, ()))
        for file, recording_events in zip(files, events, strict=True)
    ]
    form = EVENT_FORMATS[form](classes)
    with open_run_state(Path("out"), "detect") as state, open_status_log(Path("out"), state) as log:
        list(log.iter_successes(save_in_directory(Path("out"), form, files, analysed, state)))
    outputs = [Path("out")]
    if form.has_filenames:
        with open_run_state(None, "detect") as state:
            save_results(Path(f"all{form.suffix}"), form, analysed, state)
        outputs.append(Path(f"all{form.suffix}"))
    for output in outputs:
        results = read_results(output)
        assert (results.names, results.events) == ([file.name for file in files], events)
        if output.is_file() or form.suffix not in (".jsonl", ".vtt"):
            labels = read_labels(output, "card")
            by_path = dict(zip(labels.paths, labels.events, strict=True))
            assert [by_path.get(file.path, []) for file in files] == events
            assert aedfast.evaluate(output, labels, assume_empty=True)["events"]["micro"]["f"] == 1
