import csv
import io
import json
import shutil
from pathlib import Path

import pytest
import soundfile

import aedfast
from tests.search.helpers import write_recording
from tests.sounds import make_scene, make_tagged_set


def parse_rows(text):
    return [*csv.DictReader(io.StringIO(text), delimiter="\t")]


@pytest.fixture(scope="module")
def built(run, tmp_path_factory):
    directory, (recordings, _, events) = (
        tmp_path_factory.mktemp("built"),
        make_tagged_set(16, seconds=8),
    )
    for i, recording in enumerate(recordings):
        write_recording(directory / f"audio/{i:02}.wav", recording)
    write_recording(directory / "my hum.wav", make_scene(2, [(0.5, 1.5, "hum")], seed=5))
    result = run("index", directory / "audio", "-o", directory / "a.idx")
    assert (result.status, result.out) == (
        0,
        f"{directory / 'a.idx'} holds 16 recordings, 2.1 min.\n",
    )
    return directory, events


@pytest.fixture
def events(built, tmp_path, monkeypatch):
    """Work in a copy of ``audio``, ``a.idx`` and ``my hum.wav``. Classes cycle in fours."""
    monkeypatch.chdir(shutil.copytree(built[0], tmp_path / "here"))
    return built[1]


def get_file_numbers(matches_table):
    return sorted(int(row["filename"][:2]) for row in matches_table)


def test_update_reports_counts_and_unreadable_files(run, events):
    Path("audio/bad.wav").write_text("no audio")
    Path("audio/03.wav").unlink()
    result = run("index", "audio", "-o", "a.idx")
    assert result.status == 1
    assert "failed: audio/bad.wav" in result.err
    assert "1 dropped, 15 unchanged, 1 failed." in result.err


def test_a_setting_given_twice_is_a_usage_error(run, events):
    result = run("index", "audio", "-o", "b.idx", "--fmax", 2000, "--set", "fmax=3000")
    assert (result.status, "fmax is given twice" in result.err) == (2, True)
    result = run("index", "audio", "-o", "b.idx", "--set", "fmin=0", "--set", "fmin=100")
    assert (result.status, "fmin is given twice" in result.err) == (2, True)


def test_search_by_clip_matches_python_api(run, events):
    matches_table = parse_rows(run("search", "a.idx", "my hum.wav", "-n", 12).out)
    assert (get_file_numbers(matches_table[:4]), {row["event_label"] for row in matches_table}) == (
        [1, 5, 9, 13],
        {"my hum"},
    )
    matches = aedfast.Index("a.idx").search(["my hum.wav"], n=12)
    assert [float(r["score"]) for r in matches_table] == pytest.approx(
        [m.score for m in matches], abs=1e-6
    )


def test_label_file_of_an_external_clip_sets_the_class(run, events):
    Path("my hum.txt").write_text("0.5\t1.5\tengine\n")
    matches_table = parse_rows(run("search", "a.idx", "my hum.txt", "-n", 4).out)
    assert (get_file_numbers(matches_table), matches_table[0]["event_label"]) == (
        [1, 5, 9, 13],
        "engine",
    )


def test_verdicts_of_two_classes_need_no_audio(run, events):
    lines = [
        f"{i:02}.wav,{file_events[0][0]},{file_events[0][1]},{file_events[0][2]},1"
        for i, file_events in enumerate(events[:2])
    ]
    lines.append(f"02.wav,{events[2][0][0]},{events[2][0][1]},chirp,0")
    Path("v.csv").write_text("\n".join(["filename,onset,offset,label,present", *lines]))
    assert run("index", "audio", "-o", "a.idx").status == 0
    shutil.rmtree("audio")
    matches_table = parse_rows(run("search", "a.idx", "v.csv", "-n", 4).out)
    assert (get_file_numbers(matches_table[:4]), get_file_numbers(matches_table[4:])) == (
        [0, 4, 8, 12],
        [1, 5, 9, 13],
    )
    assert (
        parse_rows(run("search", "a.idx", "v.csv", "-n", 4, "--classes", "Hum").out)
        == matches_table[4:]
    )
    assert "choose the clips' class" in run("search", "a.idx", "v.csv", "my hum.wav").err


@pytest.mark.parametrize("output", ["m.csv", "m.jsonl", "m.selections.txt"])
def test_results_and_clips_from_an_archive_that_has_moved(run, events, output):
    shutil.move("audio", "moved")
    flags = "-n", 4, "-o", output, "--clips", "clips", "--audio", "moved"
    assert run("search", "a.idx", "my hum.wav", *flags).status == 0
    if output == "m.jsonl":
        assert get_file_numbers(map(json.loads, Path(output).read_text().splitlines())) == [
            1,
            5,
            9,
            13,
        ]
    else:
        labels = aedfast.read_labels(output, "moved")
        assert sorted(int(path.stem) for path in labels.paths) == [1, 5, 9, 13]
    seconds = [soundfile.info(clip).duration for clip in Path("clips/my hum").iterdir()]
    assert seconds == pytest.approx([2.4] * 4, abs=1)


def test_output_directory_gets_one_label_track_per_recording(run, events):
    run("search", "a.idx", "my hum.wav", "-n", 4, "-o", "tracks", "--format", "audacity")
    assert sorted(int(path.stem) for path in Path("tracks").iterdir()) == [1, 5, 9, 13]


def test_search_keeps_user_file_and_warns_about_changed_recording(run, events):
    Path("mine.tsv").write_text("notes")
    assert run("search", "a.idx", "my hum.wav", "-o", "mine.tsv").status == 2
    assert Path("mine.tsv").read_text() == "notes"
    write_recording("audio/05.wav", make_scene(3, []))
    result = run("search", "a.idx", "my hum.wav")
    assert (result.status, result.err) == (
        1,
        "warning: changed since they were indexed: '05.wav'\n",
    )


def test_model_trained_on_an_index_accepts_it_as_audio(run, events):
    tags = [
        f"{i:02}.wav,{file_events[0][2] if file_events else ''}"
        for i, file_events in enumerate(events[:12])
    ]
    Path("tags.csv").write_text("\n".join(["filename,labels", *tags]))
    assert run("train", "audio", "--labels", "tags.csv", "--index", "a.idx", "-o", "m.aed")[0] == 0
    expected = {command: run(command, "m.aed", "audio").out for command in ("tag", "detect")}
    assert {"12.wav", "13.wav", "14.wav"} < {
        row["filename"] for row in parse_rows(expected["detect"])
    }
    shutil.move("audio", "moved")
    for command, out in expected.items():
        assert run(command, "m.aed", "a.idx", "--audio", "moved").out == out
    assert "no other audio" in run("tag", "m.aed", "a.idx", "moved").err
