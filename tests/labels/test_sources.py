"""Merging class directories, label tables and metadata tables, and matching them to audio."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from aedfast import AedfastWarning, Event, InputError, LabelError, evaluate, read_labels
from aedfast.labels.annotations import normalize_unchecked
from aedfast.labels.columns import TableOptions
from aedfast.labels.reader import load_labels_by_name, load_training_labels
from tests.audio.test_metadata import STORED, write_audiomoth
from tests.labels.test_reader import RAVEN, audio, get_tags_by_name, read_table, write_recordings  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::aedfast.exceptions.AedfastWarning")

VERDICT_HEADER = "filename,onset,offset,label,present\n"


@pytest.fixture
def class_directories():
    write_recordings("set/owl/1.wav", "set/frog/2.wav")


@pytest.mark.parametrize("table", ["verdicts.csv", "set/verdicts.csv"])
@pytest.mark.parametrize("search_paths", [["set", "audio"], "audio", "."])
@pytest.mark.parametrize("directories", [["set"], ["set/owl", "set/frog"]])
@pytest.mark.parametrize("order", [1, -1])
def test_class_directories_merge_with_table(
    class_directories, table, search_paths, directories, order
):
    Path(table).write_text(f"{VERDICT_HEADER}a.wav,0,1,owl,1\nb.wav,0,1,owl,0\n")
    labels = read_labels([*directories, table][::order], search_paths)
    assert get_tags_by_name(labels) == {
        "1.wav": ["owl"],
        "2.wav": ["frog"],
        "a.wav": ["owl"],
        "b.wav": [],
    }


def test_sources_merge_without_audio_argument(class_directories):
    Path("verdicts.csv").write_text(f"{VERDICT_HEADER}2.wav,0,1,owl,1\na.wav,0,1,owl,1\n")
    sources = ["set", "verdicts.csv"]
    expected = {"1.wav": ["owl"], "2.wav": ["frog", "owl"], "a.wav": ["owl"]}
    assert get_tags_by_name(read_labels(sources)) == expected
    assert get_tags_by_name(load_labels_by_name(sources, TableOptions())[0]) == expected


def test_single_class_directory_merges_with_table():
    write_recordings("_background/1.wav")
    Path("tags.csv").write_text("file,label\na.wav,owl\n")
    assert get_tags_by_name(read_labels(["tags.csv", "_background"], ".")) == {
        "a.wav": ["owl"],
        "1.wav": [],
    }


def test_source_without_labels_raises():
    Path("empty").mkdir()
    Path("tags.csv").write_text("file,label\na.wav,owl\n")
    for directory in ("empty", "audio"):
        with pytest.raises(LabelError, match=f"no .*label files.* in '{directory}'"):
            read_labels([directory, "tags.csv"], "audio")


@pytest.mark.parametrize(
    ("header", "options"),
    [("filename,group,lat", {}), ("filename,site,lat", {"group_column": "site"})],
)
@pytest.mark.parametrize(("label", "class_name"), [("", "owl"), ("owl", None)])
def test_metadata_table_adds_groups_but_no_labels(header, options, label, class_name):
    Path("audio/a.selections.txt").write_text(f"{RAVEN}\n1\tS\t1\t2\t{label}\n")
    Path("audio/b.selections.txt").write_text(f"{RAVEN}\n")
    rows = "a.wav,north,51.5\nb.wav,south,50.5\nc.wav,south,50.5\nelsewhere.wav,west,3\n"
    Path("sites.csv").write_text(f"{header}\n{rows}")
    labels = read_labels(["sites.csv", "audio"], "audio", class_name=class_name, **options)
    assert (labels.events, labels.groups) == ([[Event(1, 2, "owl")], []], ["north", "south"])
    assert not any(labels.unchecked)
    assert [path.name for path in labels.unlabelled] == ["c.wav", "d.wav"]


def test_class_name_applies_to_metadata_table_only_without_other_labels():
    text = "filename,site\na.wav,north\n"
    assert read_table(text, class_name="owl", group_column="site").tags == [["owl"]]
    with pytest.raises(LabelError, match="no labels were found"):
        read_table(text, group_column="site")
    Path("b.txt").write_text("0\t1\t\n")
    with pytest.warns(AedfastWarning, match="no column of labels.*labels.csv"):
        labels = read_labels(["labels.csv", "b.txt"], "audio", class_name="owl")
    assert get_tags_by_name(labels) == {"b.wav": ["owl"]}


def test_named_column_must_exist_in_one_table():
    Path("own.csv").write_text("file,Art,label\na.wav,owl,x\n")
    Path("plain.csv").write_text("file,label\nb.wav,frog\n")
    sources = ["own.csv", "plain.csv"]
    assert read_labels(sources, "audio", label_column="Art").tags == [["owl"], ["frog"]]
    with pytest.raises(LabelError, match="no group column 'site'"):
        read_labels(sources, "audio", group_column="site")


def test_converted_recording_matches_by_stem():
    write_recordings("card/x/a.flac", "card/x/b.flac", "card/y/b.flac", "card/c.flac", "card/c.wav")
    labels = read_table("file,label\na.wav,owl\ny/b.WAV,owl\nc.wav,owl\n", audio="card")
    assert labels.paths == [Path("card/x/a.flac"), Path("card/y/b.flac"), Path("card/c.wav")]
    assert evaluate({"a.flac": ["owl"]}, {"a.wav": ["owl"]})["recordings"]["micro"]["f"] == 1
    for name in ("b.wav", "c.mp3"):
        with pytest.raises(LabelError, match=f"'{name}' could be any of"):
            read_table(f"file,label\n{name},owl\n", audio="card")


@pytest.mark.parametrize(
    ("rows", "is_conflict"),
    [
        ("a.wav,,,owl,1\ncopy.wav,,,owl,0", True),
        ("a.wav,1,2,owl,1\ncopy.wav,0,2,owl,0", True),
        ("a.wav,1,2,owl,1\ncopy.wav,2,3,owl,0", False),
        ("a.wav,,,owl,1\ncopy.wav,,,owl,?", False),
        ("a.wav,,,owl,1\ncopy.wav,,,owl,1", False),
        ("a.wav,,,owl,1\nb.wav,,,owl,0", False),
    ],
)
def test_identical_files_warn_only_if_labels_conflict(rows, is_conflict, recwarn):
    shutil.copy("audio/a.wav", "audio/copy.wav")
    soundfile.write(
        "audio/b.wav", (np.arange(3000) == 9) / 2, 1000
    )  # differs only outside the sample
    Path("labels.csv").write_text(VERDICT_HEADER + rows)
    load_training_labels("labels.csv", "audio", TableOptions())
    messages = [str(warning.message) for warning in recwarn]
    assert ["a.wav, audio" in message for message in messages] == [True] * is_conflict


def test_labels_support_indexing():
    labels = read_table("file,dog,cat,group\na.wav,1,?,x\nb.wav,0,1,y\nc.wav,?,1,z\n")
    assert repr(labels) == "<Labels: n_recordings=3, n_classes=2, n_events=0, n_unlabelled=1>"
    for key in (slice(None, None, 2), [0, -1], np.array([True, False, True])):
        subset = labels[key]
        assert (subset.paths, subset.tags) == (labels.paths[::2], [["dog"], ["cat"]])
        assert (subset.groups, subset.unchecked) == (["x", "z"], labels.unchecked[::2])
        assert (len(subset), subset.folds, subset.unlabelled) == (2, None, [])
    assert len(labels[[]]) == 0


def test_group_spellings_are_merged():
    labels = read_table("file,label,group\na.wav,owl,north\nb.wav,owl,North\nc.wav,owl,south\n")
    assert labels.groups == ["north", "north", "south"]


def test_presence_column_without_label_column_warns():
    with pytest.warns(AedfastWarning, match="'present' is read as a class"):
        read_table("file,onset,offset,present,ok\na.wav,0,2,1,y\nb.wav,0,2,0,n\n")


def test_timed_labels_on_triggered_recording_warn():
    write_audiomoth(Path("audio/triggered.wav"), STORED)
    assert read_table("file,label\ntriggered.wav,owl\n").tags == [["owl"]]
    with pytest.warns(AedfastWarning, match="triggered.wav.*audio editor"):
        read_table("file,onset,offset,label\ntriggered.wav,0,0.1,owl\n")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, {}),
        (np.nan, {}),
        ("owl", {"owl": [(0, np.inf)]}),
        (["owl", ""], {"owl": [(0, np.inf)]}),
        ({"owl": [[4, 6], (1, 2), (5, 7)]}, {"owl": [(1, 2), (4, 7)]}),
    ],
)
def test_unchecked_is_normalized(value, expected):
    assert normalize_unchecked(value) == expected


@pytest.mark.parametrize("value", [[3], {"owl": (1, 2)}, {"owl": [(2, 1)]}, {1: []}])
def test_invalid_unchecked_raises_input_error(value):
    with pytest.raises(InputError, match="each entry of unchecked"):
        normalize_unchecked(value)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "0\t1\towl\n\\\t400.5\t900\n1\t2\towl\n2\t3\towl\n\\\t-1.0\t-1.0\n"),
        (
            "a.Table.1.selections.txt",
            "Selection\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq (Hz)\tSpecies\n"
            "1\t0\t1\t400,5\t900\towl\n2\t1\t2\t\t\towl\n3\t2\t3\t0\t0\towl\n",
        ),
        (
            "boxes.csv",
            "filename,onset,offset,label,low_hz,high_hz\n"
            "a.wav,0,1,owl,400.5,900\na.wav,1,2,owl,,\na.wav,2,3,owl,NA,NA\n",
        ),
    ],
)
def test_events_have_frequency_bounds(name, text):
    Path(name).write_text(text)
    Path("duplicate.csv").write_text("filename,onset,offset,label\na.wav,0,1,owl\n")
    expected = [Event(0, 1, "owl", 1, 400.5, 900), Event(1, 2, "owl"), Event(2, 3, "owl")]
    assert read_labels(name, "audio").events == [expected]
    assert read_labels([name, "duplicate.csv"], "audio").events == [expected]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("[^/]+(?=/2024)", ["Ridge", "Ridge", "pond"]),
        (r"/(\w+)/2024", ["Ridge", "Ridge", "pond"]),
        ("(pond)|(2024050.)", ["20240501", "20240502", "pond"]),
    ],
)
def test_group_pattern_sets_groups(pattern, expected):
    names = ["frog/Ridge/20240501/1.wav", "frog/Ridge/20240502/2.wav", "owl/pond/20240501/3.wav"]
    write_recordings(*(f"set/{name}" for name in names))
    assert read_labels("set", group_pattern=pattern).groups == expected


@pytest.mark.parametrize(
    ("pattern", "message"), [("owl", "1 of the 2 .* 'frog/2.wav'"), ("(", "is invalid")]
)
def test_bad_group_pattern_raises_input_error(class_directories, pattern, message):
    with pytest.raises(InputError, match=message):
        read_labels("set", group_pattern=pattern)


@pytest.mark.parametrize("present", ["", "1"])
def test_sample_table_is_read_without_warning(present):
    labels = read_table(
        f"{VERDICT_HEADER.strip()},score,sampling_probability,model,archive,design,census,clip\n"
        f'a.wav,0,1,owl,{present},0.5,1,m.aed,audio,"{{""n"": 2}}",1,clips/owl/a_0-1.wav\n'
        f"b.wav,0,1,owl,,,,,,,,\n"
    )
    assert get_tags_by_name(labels) == {"a.wav": ["owl"] if present else [], "b.wav": []}


@pytest.fixture
def raven_boxes():
    """Two recordings with unlabelled Raven boxes in different rows."""
    write_recordings("positive/x_1.wav", "positive/y_2.wav")
    for stem, n_boxes in (("x_1", 1), ("y_2", 2)):
        rows = "".join(f"{n + 1}\t{n / 2}\t{n / 2 + 0.25}\t\n" for n in range(n_boxes))
        header = "Selection\tBegin Time (s)\tEnd Time (s)\tAnnotation\n"
        Path(f"positive/{stem}.Table.1.selections.txt").write_text(header + rows)


@pytest.mark.parametrize("name", ["negative", "Negatives", "_background"])
def test_directory_of_negatives_merges_with_raven_tables(raven_boxes, name):
    write_recordings(f"{name}/y_3.wav")
    sources = ["positive", name]
    labels = read_labels(sources, sources, class_name="owl", group_pattern=r"/(.)_")
    assert get_tags_by_name(labels) == {"x_1.wav": ["owl"], "y_2.wav": ["owl"], "y_3.wav": []}
    assert labels.groups == [path.name[0] for path in labels.paths]
    assert labels.unchecked == [{}] * 3


def test_tables_with_one_problem_share_a_warning(raven_boxes):
    with pytest.warns(AedfastWarning, match="x_1.*--class-name. Likewise in .*y_2") as caught:
        read_labels("positive", "positive")
    assert len(caught) == 1
