import json
import re
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import soundfile

import aedfast
from aedfast.output.sample_table import SampleTable
from tests.cluster import start_cluster
from tests.evaluation.test_prevalence import read_records, write_records
from tests.sounds import make_tagged_set

pytestmark = pytest.mark.usefixtures("working_directory")
SAMPLE = Path("sample.csv")


def get_windows(records):
    return [(record["filename"], record["onset"], record["label"]) for record in records]


def fill_verdicts(path, is_present):
    write_records(path, [r | {"present": int(is_present(r))} for r in read_records(path)])


def test_demo_intervals_contain_true_counts(demo_run):
    out = demo_run[1].out
    true_counts = re.findall(r"(\w+) (\d+)", out.split("The true counts are")[1].splitlines()[0])
    assert len(true_counts) == 3
    for name, count in true_counts:
        low, high = re.search(rf"^{name} +\d+ \((\d+)-(\d+)\)", out, re.M).groups()
        assert int(low) <= int(count) <= int(high)


@pytest.mark.parametrize("flags", [[], ["--min-threshold", 0.001]])
def test_detected_windows_are_those_that_events_overlap(run, flags):
    samples = np.concatenate([soundfile.read(path)[0] for path in sorted(Path("unseen").iterdir())])
    soundfile.write("long.wav", samples[: 53 * 16_000], 16_000)
    assert run("sample", "model.aed", "long.wav", "-o", SAMPLE, *flags).status == 0
    edges = [f"{53 * index / 11:.3f}" for index in range(12)]
    times = {(record["onset"], record["offset"]) for record in read_records(SAMPLE)}
    assert times == set(pairwise(edges))
    events = aedfast.load("model.aed").detect("long.wav")
    fill_verdicts(
        SAMPLE,
        lambda r: any(
            e.label == r["label"] and e.onset < float(r["offset"]) and float(r["onset"]) < e.offset
            for e in events
        ),
    )
    rattle = json.loads(run("estimate", SAMPLE, "--json").out)["classes"]["rattle"]
    assert rattle["precision"] == rattle["recall"] == [1, 1, 1]
    assert rattle["thresholds"][0]["threshold"] == pytest.approx(
        flags[1] if flags and len(rattle["thresholds"]) > 1 else rattle["threshold"], rel=0.01
    )


@pytest.mark.parametrize("method", ["smooth-max", "misup"])
def test_detected_clips_are_those_that_are_tagged(method):
    recordings, tags, _ = make_tagged_set(16)
    options = {"n_steps": 20, "n_synthetic": 8} if method == "smooth-max" else {}
    detector = aedfast.Detector(method, parents={"any": ["hum", "tick"]}, **options)
    detector.fit(recordings, tags)
    paths = [f"={index}.wav" for index in range(12)]
    for path, recording in zip(paths, make_tagged_set(12, seed=1)[0], strict=True):
        soundfile.write(path, *recording)
    detector.draw_sample(paths, SAMPLE, classes=["any", "hum"])
    tagged, classes = detector.predict(paths), list(detector.classes_)
    fill_verdicts(
        SAMPLE, lambda r: tagged[paths.index(r["filename"][1:]), classes.index(r["label"])]
    )
    results = aedfast.estimate_prevalence(SAMPLE)["classes"]
    assert [*results] == ["any", "hum"]
    for figures in results.values():
        assert figures["precision"] == figures["recall"] == (1, 1, 1)


def test_appending_keeps_verdicts_and_user_cells_and_repeats_no_window(run):
    arguments = "sample", "model.aed", "unseen", "-o", SAMPLE, "-n", 5
    run(*arguments)
    first = [r | {"present": "1", "notes": "=1+1", "gain": "-3"} for r in read_records(SAMPLE)]
    write_records(SAMPLE, first[::-1], delimiter=";")
    run(*arguments)
    run(*arguments)
    records = read_records(SAMPLE)
    assert len(records) == len(set(get_windows(records))) == 3 * 12
    assert [r | {"design": ""} for r in records[:15]] == [r | {"design": ""} for r in first[::-1]]
    assert "already has every window" in run(*arguments).err
    assert read_records(SAMPLE) == records


def test_sample_adapt_sample_gives_an_estimate(run, demo):
    shutil.copytree(demo / "survey", "survey")
    shutil.copy(demo / "survey.csv", SAMPLE)
    status, _, err = run(
        "train", "survey", "--labels", SAMPLE, "--adapt", "model.aed", "-o", "b.aed"
    )
    assert (status, "warning" in err) == (0, False), err
    assert (
        run("sample", "b.aed", "survey/ridge", "survey/valley", "-o", SAMPLE, "-n", 4).status == 0
    )
    assert SampleTable(SAMPLE).find_model() == Path("b.aed").absolute()
    status, out, err = run("estimate", SAMPLE, "--group-pattern", r"([a-z]+)\d")
    assert (status, "12 rows are blank" in err) == (0, True)
    assert len(re.findall(r"^(ridge|valley) +40 ", out, re.M)) == 6


def test_clips_hold_the_windows_of_the_selected_channel(run):
    samples = np.random.default_rng(0).integers(-3000, 3000, (160_000, 2), np.int16)
    soundfile.write("stereo.wav", samples, 16_000)
    run("sample", "model.aed", "stereo.wav", "-o", SAMPLE, "--clips", "clips", "--channel", 2)
    records = read_records(SAMPLE)
    assert len(records) == 6
    for record in records:
        expected = samples[round(float(record["onset"]) * 16_000) :][:80_000, 1]
        actual = soundfile.read(Path("clips", record["clip"]), dtype="int16")[0]
        np.testing.assert_allclose(actual, expected, atol=100)


def test_unreadable_recording_is_named_and_left_out(run):
    Path("unseen/broken.wav").write_bytes(b"RIFF")
    status, _, err = run("sample", "model.aed", "unseen", "-o", SAMPLE)
    assert (status, "broken.wav" in err, len(read_records(SAMPLE))) == (1, True, 36)


@pytest.mark.parametrize(
    ("audio", "output", "cause"),
    [
        ("unseen", "other.csv", "is not a sample table"),
        ("unseen", "sample.xlsx", "must be a .csv file"),
        ("elsewhere", "sample.csv", "draw them into a new table"),
    ],
)
def test_unsuitable_output_is_unchanged(run, audio, output, cause):
    Path("other.csv").write_text("filename,labels\na.wav,dog\n")
    Path("elsewhere").mkdir()
    soundfile.write("elsewhere/unseen01.wav", np.zeros(16_000), 16_000)
    run("sample", "model.aed", "unseen", "-o", SAMPLE, "-n", 2)
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    status, _, err = run("sample", "model.aed", audio, "-o", output)
    assert (status, cause in err) == (2, True), err
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


def test_archive_is_found_after_a_move(run):
    Path("project").mkdir()
    Path("unseen").rename("project/audio")
    run("sample", "model.aed", "project/audio", "-o", "project/sample.csv", "-n", 2)
    shutil.copy("project/sample.csv", SAMPLE)
    assert SampleTable(SAMPLE).find_archive() == Path("project/audio").absolute()
    Path("project").rename("moved")
    assert SampleTable("moved/sample.csv").find_archive() == Path("moved/audio").absolute()
    run("sample", "model.aed", "moved/audio", "-o", SAMPLE)
    assert len(set(get_windows(read_records(SAMPLE)))) == len(read_records(SAMPLE)) == 36


def test_index_is_sampled_under_its_recordings_names(run, demo):
    index, labels = demo / "archive.idx", demo / "labels.csv"
    run("train", demo / "train", "--labels", labels, "--index", index, "-o", "indexed.aed")
    assert run("sample", "indexed.aed", index, "-o", SAMPLE, "-n", 10).status == 0
    recordings = SampleTable(SAMPLE).locate_recordings()
    assert recordings
    assert all(path == demo / "train" / name for name, path in recordings.items())


def test_cluster_draws_the_same_table(run, tmp_path):
    pytest.importorskip("distributed")
    run("sample", "model.aed", "unseen", "-o", SAMPLE, "-n", 5, "--jobs", 1)
    with start_cluster(tmp_path, 1) as (address, _):
        run("sample", "model.aed", "unseen", "-o", "remote.csv", "-n", 5, "--scheduler", address)
    assert Path("remote.csv").read_bytes() == SAMPLE.read_bytes()


@pytest.mark.parametrize("directories", [("survey/ridge", "survey"), ("survey", "survey/ridge")])
def test_rounds_of_a_site_and_of_the_archive_share_file_names(run, demo, directories):
    for directory in directories:
        run("sample", "model.aed", demo / directory, "-o", SAMPLE, "-n", 30)
    windows = get_windows(read_records(SAMPLE))
    assert len(set(windows)) == len(windows) > 90
    assert all((demo / "survey" / name).is_file() for name, _, _ in windows)


def test_concurrent_verdicts_are_not_overwritten(run):
    run("sample", "model.aed", "unseen", "-o", SAMPLE, "-n", 2)
    table = SampleTable(SAMPLE)
    fill_verdicts(SAMPLE, lambda record: True)
    with pytest.raises(aedfast.InputError, match="changed by another program"):
        table.write()
    assert {record["present"] for record in read_records(SAMPLE)} == {"1"}
