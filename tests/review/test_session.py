"""Verdicts and examples survive changes to the index, and edits of the table."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest

import aedfast
from aedfast.cli.indexes import read_examples
from aedfast.labels.columns import TableOptions
from aedfast.review.history import ClassExamples
from aedfast.review.search_review import open_review
from aedfast.review.session import open_sample_review
from aedfast.search.queries import QueryInterval
from tests.review.serving import serve_review
from tests.search.helpers import write_recording
from tests.sounds import make_scene, make_tagged_set

TABLE, JOURNAL = Path("v.csv"), Path(".v.csv.sqlite")


@pytest.fixture(scope="module")
def first_year(tmp_path_factory):
    directory = tmp_path_factory.mktemp("first-year")
    for number, recording in enumerate(make_tagged_set(6)[0]):
        write_recording(directory / f"survey/2024/{number}.wav", recording)
    aedfast.Index.build(directory / "survey/2024", directory / "a.idx")
    return directory


@pytest.fixture
def index(first_year, tmp_path, monkeypatch):
    """An index of survey/2024, whose review has an example in 0.wav and verdicts on 1 and 2.wav."""
    monkeypatch.chdir(shutil.copytree(first_year, tmp_path / "copy"))
    index = aedfast.Index("a.idx").add("survey/2024")
    examples = ClassExamples([QueryInterval("survey/2024/0.wav", 1, 2)])
    with open_review(index, TABLE, {"owl": examples}) as review:
        record_verdict(review, "1.wav", "1")
        record_verdict(review, "2.wav", "0")
    return index


def record_verdict(review, name, present):
    review.record_verdict("owl", (name, 1.0, 2.0), {"owl": {"present": present}}, batch=0)


def read_table():
    return [*csv.reader(TABLE.read_text().splitlines())]


def get_training_labels(review):
    """Return the ``present`` values that a saved model would learn from, by path below survey."""
    return {
        Path(path).relative_to(Path("survey").absolute()).as_posix(): [a.present for a in rows]
        for path, rows in review.collect_annotations().items()
    }


def add_equal_names(directory):
    return [
        write_recording(f"{directory}/{n}.wav", make_scene(5, [], seed=50 + n)) for n in range(3)
    ]


@pytest.mark.parametrize("directory", ["survey/2025", "survey"])
def test_verdicts_follow_their_recordings_when_the_index_grows(index, directory):
    index.add(add_equal_names(directory))
    with open_review(index, TABLE, {}) as review:
        expected = {"2024/0.wav": [True], "2024/1.wav": [True], "2024/2.wav": [False]}
        assert get_training_labels(review) == expected
        assert review.collect_warnings() == []
        assert review.summarize_class("owl")["batches"] == [{True: 1, False: 1}]
    assert [row[0] for row in read_table()[1:]] == ["2024/1.wav", "2024/2.wav"]


def test_verdicts_follow_moves_and_renames_during_a_review(index):
    with open_review(index, TABLE, {}) as review:
        os.renames("survey/2024/0.wav", "survey/2024/may/0.wav")
        os.renames("survey/2024/1.wav", "survey/2024/may/1.wav")
        os.renames("survey/2024/2.wav", "survey/2024/renamed.wav")
        aedfast.Index.build("survey/2024", "a.idx")
        assert get_training_labels(review) == {
            "2024/may/0.wav": [True],
            "2024/may/1.wav": [True],
            "2024/renamed.wav": [False],
        }


def test_verdicts_follow_their_recordings_into_a_rebuilt_index(index):
    add_equal_names("survey/2025")
    with open_review(aedfast.Index.build("survey", "b.idx"), TABLE, {}) as review:
        assert [*get_training_labels(review)] == ["2024/0.wav", "2024/1.wav", "2024/2.wav"]


def test_a_search_reads_verdicts_under_former_names(index):
    index.add(add_equal_names("survey/2025"))
    like, unlike = read_examples(index, [TABLE], [], TableOptions())["owl"]
    assert [index.find(e.path).name for e in like + unlike] == ["2024/1.wav", "2024/2.wav"]


def test_a_journal_of_release_0_2_0_is_imported(index):
    JOURNAL.unlink()
    records = [
        ["start", "owl", [[["0.wav", 0.0, float("inf")]], [["3.wav", 1.0, 2.0]], []]],
        ["guess", "owl", [["1.wav", 1.0, 2.0], [0, True, True, 0.7]]],
    ]
    lines = ["", *map(json.dumps, records), '["guess", "ow']
    JOURNAL.with_suffix(".journal").write_text("\n".join(lines))
    index.add(add_equal_names("survey/2025"))
    with open_review(index, TABLE, {}) as review:
        assert get_training_labels(review) == {
            "2024/0.wav": [True],
            "2024/1.wav": [True],
            "2024/2.wav": [False],
            "2024/3.wav": [False],
        }
        assert review.summarize_class("owl")["batches"] == [{True: 1}]


def test_saving_lists_the_verdicts_that_it_leaves_out(index):
    Path("survey/2024/2.wav").unlink()
    write_recording("survey/2024/1.wav", make_scene(5, [(1, 2, "hum")]))
    with serve_review(aedfast.Index.build("survey/2024", "a.idx"), TABLE, {}) as site:
        *_, changed, missing = site.post("model")["lines"]
    assert "'1.wav': the audio has changed" in changed
    assert missing == "Left out: the verdicts on '2.wav', which the index lacks."


def test_saving_an_older_copy_of_the_table_loses_no_verdict(index):
    older_copy = TABLE.read_text().replace("present", "present,note").replace(",1\n", ",1,faint\n")
    expected = [["1.wav", "1", "faint"], ["2.wav", "?", ""], ["3.wav", "1", ""], ["4.wav", "0", ""]]

    def check_restored(review):
        (warning,) = review.collect_warnings()
        assert "lacked the 3 newest" in warning
        assert [[row[0], *row[4:]] for row in read_table()[1:]] == expected

    with open_review(index, TABLE, {}) as review:
        for name, present in (("3.wav", "1"), ("2.wav", "?"), ("4.wav", "0")):
            record_verdict(review, name, present)
        TABLE.write_text(older_copy)
        check_restored(review)
    TABLE.write_text(older_copy)
    with open_review(index, TABLE, {}) as review:
        check_restored(review)


@pytest.mark.parametrize(
    ("old", "new"), [("1.wav,1.000,2.000,owl,1\n", ""), (",0\n", ",1\n"), ("owl", "boobook")]
)
def test_deliberate_edits_of_the_table_are_kept(index, old, new):
    edited = TABLE.read_text().replace(old, new)
    assert edited != TABLE.read_text()
    TABLE.write_text(edited)
    with open_review(index, TABLE, {}) as review:
        assert review.collect_warnings() == []
    assert TABLE.read_text() == edited


def test_the_users_own_columns_stay_verbatim_and_in_their_rows(index):
    header, first, second = read_table()
    rows = [[*header, "=A1", "x"], [*first, "=C2-B2", "-5"], [""] * 7, [*second, "'=text", "a,b"]]
    with TABLE.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    with open_review(index, TABLE, {}) as review:
        record_verdict(review, "1.wav", "0")
    rows[1][4] = "0"
    assert read_table() == rows


def test_a_sample_regains_lost_verdicts_but_not_those_of_another_draw(survey, sample, model_path):
    blank = sample.read_bytes()
    with open_sample_review(sample) as review:
        clips = review.select_batch("chirp").clips
        for clip in clips:
            review.record_verdict("chirp", clip[:3], {"chirp": {"present": "0"}})
    judged = sample.read_bytes()
    sample.write_bytes(blank)
    with open_sample_review(sample) as review:
        assert "lacked the 8 newest" in review.collect_warnings()[0]
    assert sample.read_bytes() == judged
    sample.unlink()
    aedfast.load(model_path).draw_sample([survey.index.root], sample, n=2)
    with open_sample_review(sample) as review:
        assert (review.collect_warnings(), review.read_verdicts("chirp")) == ([], {})
