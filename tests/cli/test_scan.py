import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import aedfast
from aedfast.output.reader import read_results
from tests.audio.test_metadata import STORED, write_audiomoth

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.fixture(scope="module")
def expected(demo):
    detector = aedfast.load(demo / "model.aed")
    return {path.name: detector.detect(path) for path in sorted((demo / "unseen").iterdir())}


@pytest.fixture
def event_path(expected):
    """The recording with the most events."""
    return Path("unseen", max(expected, key=lambda name: len(expected[name])))


def round_events(events):
    return [(round(onset, 3), round(offset, 3), label) for onset, offset, label, _ in events]


@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "t.jsonl"])
def test_tag_matches_predict_proba(run, name):
    assert run("tag", "model.aed", "unseen", "-o", name).status == 0
    results, detector = read_results(name), aedfast.load("model.aed")
    assert results.classes == list(detector.classes_)
    expected_scores = detector.predict_proba([Path("unseen", name) for name in results.names])
    np.testing.assert_allclose(results.scores, expected_scores, atol=1e-6)
    assert len(expected_scores) == 6


@pytest.mark.parametrize("name", ["e.tsv", "e.csv", "e.jsonl", "e.selections.txt"])
def test_detect_matches_library_events(run, expected, name):
    assert run("detect", "model.aed", "unseen", "-o", name).status == 0
    results = read_results(name)
    assert results.names == list(expected)
    assert [*map(round_events, results.events)] == [*map(round_events, expected.values())]


def test_stdout_matches_file_output(run):
    run("detect", "model.aed", "unseen", "-o", "e.tsv", "--jobs", 1)
    assert run("detect", "model.aed", "unseen").out == Path("e.tsv").read_text()


def test_unreadable_file_does_not_affect_others(run, expected, event_path):
    Path("unseen/a_empty.wav").touch()
    soundfile.write("unseen/silent.wav", np.zeros(48000), 16000)
    soundfile.write("unseen/phone.wav", np.zeros(48000), 8000)
    soundfile.write("unseen/tiny.wav", soundfile.read(event_path)[0][:50], 16000)
    os.truncate(shutil.copy(event_path, "unseen/cut.wav"), 100_044)
    status, _, err = run("detect", "model.aed", "unseen", "-o", "e.tsv")
    assert (status, "a_empty.wav: the file is empty" in err) == (1, True)
    lines = Path("e.status.tsv").read_text().splitlines()
    log = {name: rest for name, *rest, _ in (line.split("\t") for line in lines)}
    assert log["a_empty.wav"] == ["failed", "", "the file is empty (0 bytes)"]
    assert log["silent.wav"] == ["no events", "3.000", ""]
    assert log[event_path.name] == ["done", "10.000", ""]
    assert (log["cut.wav"][1], "truncated" in log["cut.wav"][2]) == ("3.125", True)
    assert "no sound above about 4 kHz" in log["phone.wav"][2]
    results = read_results("e.tsv")
    actual = dict(zip(results.names, results.events, strict=True))
    assert all(event.offset <= 50 / 16000 for event in actual["tiny.wav"])
    assert round_events(actual[event_path.name]) == round_events(expected[event_path.name])


def test_scores_are_stable_across_sample_rates(run, event_path):
    import soxr

    Path("rates").mkdir()
    samples, _ = soundfile.read(event_path)
    for rate in (16000, 44100, 192000):
        soundfile.write(f"rates/{rate}.wav", soxr.resample(samples, 16000, rate, "VHQ"), rate)
    run("tag", "model.aed", "rates", "-o", "t.csv")
    assert np.ptp(read_results("t.csv").scores, axis=0).max() < 0.05


def test_channel_flag_selects_channel(run, expected, event_path):
    samples, rate = soundfile.read(event_path, dtype="int16")
    soundfile.write("two.wav", np.column_stack([0 * samples, samples]), rate)
    for channel, events in [(1, []), (2, expected[event_path.name])]:
        run("detect", "model.aed", "two.wav", "--channel", channel, "-o", "e.tsv")
        assert round_events(read_results("e.tsv").events[0]) == round_events(events)


def test_directory_output_has_file_per_recording_and_keeps_user_labels(run, expected, event_path):
    for destination in ("card/north/a.wav", "card/south/a.wav"):
        Path(destination).parent.mkdir(parents=True)
        shutil.copy(event_path, destination)
    Path("card/north/a.txt").write_text("1\t2\tmine\n")
    command = ["detect", "model.aed", "card", "-o", "card", "--format", "audacity"]
    assert "--overwrite" in run(*command).err
    assert "--overwrite" in run(*command, "--resume").err
    assert Path("card/north/a.txt").read_text() == "1\t2\tmine\n"
    assert run(*command, "--overwrite").status == 0
    events = aedfast.read_labels("card", "card").events
    assert [*map(round_events, events)] == [round_events(expected[event_path.name])] * 2
    assert len(Path("card.status.tsv").read_text().splitlines()) == 3


def test_score_tables_match_timeline(run, expected, event_path):
    assert run("detect", "model.aed", "unseen", "-o", "s", "--format", "scores").status == 0
    assert sorted(path.name for path in Path("s").iterdir()) == [n[:-3] + "tsv" for n in expected]
    timeline = aedfast.load("model.aed").timeline(event_path)
    table = np.column_stack([timeline.onsets, timeline.offsets, timeline.scores])
    np.testing.assert_allclose(np.loadtxt(f"s/{event_path.stem}.tsv", skiprows=1), table, atol=1e-6)


def test_clips_match_event_samples(run, expected, event_path):
    assert run("detect", "model.aed", event_path, "--clips", "clips").status == 0
    samples, rate = soundfile.read(event_path, dtype="int16")
    assert len(list(Path("clips").glob("*/*"))) == len(expected[event_path.name]) > 0
    for onset, offset, label, _ in expected[event_path.name]:
        path = f"clips/{label}/{event_path.stem}_{onset:09.3f}-{offset:09.3f}.wav"
        clip, _ = soundfile.read(path, dtype="int16")
        np.testing.assert_array_equal(clip, samples[round(onset * rate) : round(offset * rate)])


def test_clock_flag_adds_clock_times(run, expected, event_path):
    shutil.copy(event_path, "20240501_053000.WAV")
    _, out, err = run("detect", "model.aed", "20240501_053000.WAV", event_path, "--clock")
    rows = [line.split("\t") for line in out.splitlines()]
    assert rows[1][5] == f"2024-05-01T05:30:{expected[event_path.name][0].onset:06.3f}"
    assert (rows[-1][5:], event_path.name in err) == (["", ""], True)


def test_skipped_regions_give_no_events(run, expected, event_path):
    Path("skip.csv").write_text(f"file,start,end\n{event_path.name},0,10\nelsewhere.wav,0,1\n")
    assert run("detect", "model.aed", "unseen", "--skip", "skip.csv", "-o", "e.tsv").status == 0
    remaining = (expected | {event_path.name: []}).values()
    assert [*map(round_events, read_results("e.tsv").events)] == [*map(round_events, remaining)]
    assert (
        "also an input"
        in run("tag", "model.aed", event_path, "--skip", "skip.csv", "-o", "skip.csv").err
    )
    Path("skip.csv").write_text("file,start,end\nelsewhere.wav,0,1\n")
    assert (
        "none of these recordings" in run("tag", "model.aed", event_path, "--skip", "skip.csv").err
    )


def test_tags_and_status_file_include_start_times(run, working_directory):
    Path("unseen/unseen01.wav").rename("unseen/20240501_235955.wav")
    with soundfile.SoundFile("unseen/moth.wav", "w", 16000, 1) as file:
        file.comment = "Recorded at 05:30:00 02/05/2024 (UTC) by AudioMoth 0123456789ABCDEF"
        file.write(np.zeros(8000))
    files = ["unseen/20240501_235955.wav", "unseen/moth.wav", "unseen/unseen02.wav"]
    result = run("tag", "model.aed", *files, "--clock", "-o", "clock.tsv")
    assert (result.status, "'unseen02.wav', so they get no clock times" in result.err) == (0, True)
    assert [line.split("\t")[-2:] for line in Path("clock.tsv").read_text().splitlines()] == [
        ["clock_onset", "clock_offset"],
        ["2024-05-01T23:59:55.000", "2024-05-02T00:00:05.000"],
        ["2024-05-02T05:30:00.000", "2024-05-02T05:30:00.500"],
        ["", ""],
    ]
    assert run("tag", "model.aed", *files, "-o", "plain.tsv").status == 0
    starts = [line.split("\t")[-1] for line in Path("plain.status.tsv").read_text().splitlines()]
    assert starts == ["start", "2024-05-01T23:59:55", "2024-05-02T05:30:00", ""]
    without_clock, with_clock = map(read_results, ("plain.tsv", "clock.tsv"))
    assert (with_clock.classes, with_clock.scores.tolist()) == (
        without_clock.classes,
        without_clock.scores.tolist(),
    )
    assert run("tag", "model.aed", files[2], "--clock").status == 2


def test_threshold_accepts_class_name(run, demo):
    def detect_labels(*thresholds):
        flags = [part for item in thresholds for part in ("--threshold", item)]
        rows = run("detect", demo / "model.aed", demo / "unseen", *flags).out.splitlines()[1:]
        return {row.split("\t")[3] for row in rows}

    assert detect_labels() == {"rattle", "whistle"}
    assert detect_labels("Rattle=1") == {"whistle"}
    assert detect_labels("rattle=0.6", "1") == {"rattle"}
    for text, cause in (("owl=0.5", "no class 'owl'"), ("horn=2", "from 0 to 1"), ("x", "dog=0.7")):
        status, _, err = run("detect", demo / "model.aed", demo / "unseen", "--threshold", text)
        assert (status, cause in err) == (2, True)


def test_clock_warns_of_mixed_time_zones(run, event_path):
    paths = [shutil.copy(event_path, f"20240407T023000+{zone}.wav") for zone in (1000, 1100)]
    assert "time zones differ" in run("detect", "model.aed", *paths, "--clock").err
    assert "time zones" not in run("detect", "model.aed", paths[0], "--clock").err


def test_editor_formats_warn_of_triggered_recording(run):
    path = write_audiomoth(Path("triggered.wav"), STORED)
    for format_name, expects_warning in [("audacity", True), ("raven", True), ("tsv", False)]:
        result = run("detect", "model.aed", path, "--format", format_name)
        assert (result.status, "an audio editor" in result.err) == (0, expects_warning)
