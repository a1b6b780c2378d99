"""``evaluate``, ``crossval`` and ``report``."""

import json
import re
import shutil

import numpy as np
import pytest
import soundfile

import aedfast
from aedfast.evaluation.annotation_sets import read_reference
from aedfast.report.highlights import AlignedReference


def test_evaluate_output_matches_python_result(run, demo):
    files = demo / "events.tsv", demo / "truth.tsv"
    expected = aedfast.evaluate(*files)
    assert json.loads(run("evaluate", files[0], "--reference", files[1], "--json").out) == expected
    status, out, _ = run("evaluate", files[0], "--reference", files[1])
    assert status == 0
    pooled = re.search(r"Segments.*?\(all\)(.*?)\n", out, re.S)[1].split()
    assert float(pooled[4]) == pytest.approx(expected["segments"]["micro"]["f"], abs=5e-4)


def test_evaluate_applies_model(run, demo):
    reference = ("--reference", demo / "truth.tsv", "--assume-empty", "--json")
    status, _, err = run("evaluate", demo / "model.aed", *reference)
    assert (status, "--audio" in err) == (2, True)
    direct = json.loads(
        run("evaluate", demo / "model.aed", *reference, "--audio", demo / "unseen").out
    )
    saved = json.loads(run("evaluate", demo / "events.tsv", *reference).out)
    assert direct["segments"]["micro"] == saved["segments"]["micro"]
    assert direct["hours"] == pytest.approx(1 / 60)


@pytest.fixture
def partial_labels(working_directory):
    """Timed labels for two of the six recordings, one with a class that the model lacks."""
    rows = "unseen01.wav,0,1,horn\nunseen02.wav,0,1,emu\n"
    (working_directory / "partial.csv").write_text(f"filename,onset,offset,label\n{rows}")
    return "partial.csv"


def test_evaluate_counts_unlabelled_recordings(run, partial_labels):
    command = (
        "evaluate",
        "model.aed",
        "--audio",
        "unseen",
        "--reference",
        partial_labels,
        "--json",
    )
    _, out, err = run(*command)
    figures = json.loads(out)
    assert (figures["n_recordings"], len(figures["left_out"]["not_labelled"])) == (2, 4)
    assert re.search(r"'emu'.*left out \(4\)", err, re.S)
    assert json.loads(run(*command, "--assume-empty").out)["n_recordings"] == 6


def test_report_counts_unlabelled_recordings_and_names_unknown_classes(
    run, working_directory, partial_labels
):
    command = ("report", "model.aed", "unseen", "--labels", partial_labels, "--clips", 1)
    assert re.search(r"lacks.*'emu'.*left out \(4\)", run(*command).err, re.S)
    page = (working_directory / "report.html").read_text("utf-8")
    assert re.search("comparison: 4.*not evaluated: emu.*labels for 2 recordings", page, re.S)
    assert run(*command, "--assume-empty").status == 0
    assert "labels for 6 recordings" in (working_directory / "report.html").read_text("utf-8")


def test_report_does_not_replace_edited_page(run, working_directory):
    (working_directory / "report.html").write_text("notes")
    command = ("report", "model.aed", "unseen/unseen01.wav", "--clips", 1)
    assert (run(*command).status, (working_directory / "report.html").read_text()) == (2, "notes")
    assert run(*command, "--overwrite").status == 0
    assert "aedfast report" in (working_directory / "report.html").read_text("utf-8")


def test_dry_run_names_identical_files_with_opposite_labels(run, working_directory):
    shutil.copy(working_directory / "unseen/unseen01.wav", working_directory / "unseen/copy.wav")
    (working_directory / "t.csv").write_text(
        "file,label\nunseen01.wav,owl\nunseen02.wav,\ncopy.wav,\n"
    )
    err = run("train", "unseen", "--labels", "t.csv", "--dry-run").err
    assert re.search(r"opposite labels: \S+01.wav, \S+copy.wav \(class 'owl'\)$", err, re.M)


def test_evaluate_reads_class_directories(run, working_directory):
    for name, label in (("unseen01.wav", "dog"), ("unseen02.wav", "cat")):
        (working_directory / "sorted" / label).mkdir(parents=True)
        shutil.copy(working_directory / "unseen" / name, working_directory / "sorted" / label)
    (working_directory / "tags.csv").write_text(
        "filename,cat,dog\ndog/unseen01.wav,.3,.4\ncat/unseen02.wav,.9,.1\n"
    )
    for flags, recall in (((), 0.5), (("--threshold", 0.35), 1), (("--class", "dog"), 0)):
        out = run("evaluate", "tags.csv", "--reference", "sorted", "--json", *flags).out
        assert json.loads(out)["recordings"]["micro"]["recall"] == recall


def test_crossval_prints_precision_and_timing_tables(run, demo, working_directory):
    (working_directory / "few.csv").write_text(
        "".join((demo / "labels.csv").read_text().splitlines(True)[:17])
    )
    command = ("crossval", demo / "train", "--labels", "few.csv", "--folds", 2, "--ranking-only")
    command += ("--methods", "misup,witness-svm", "--sweep", "n-components=1,2", "--n-words", 8)
    results = json.loads(run(*command, "--json").out)
    assert [item["settings"] for item in results] == [{"n_components": 1}, {"n_components": 2}, {}]
    status, out, _ = run(*command)
    assert status == 0
    assert out.startswith("16 recordings, 2.7 min, 2 folds")
    means = [f"{item['recordings']['macro']['average_precision']:.3f}" for item in results]
    assert [row.split() for row in re.findall(r"\(mean\)(.*)", out)] == [means[2:], means[:2]]
    assert re.search(r"witness-svm +#+ +\d", out)
    assert run(*command, "--sweep", "C").status == 2


def test_crossval_applies_channel_to_backgrounds(run, demo, working_directory):
    noise = np.random.default_rng(0).normal(0, 0.02, 160_000)
    for directory, samples in (
        ("mono", noise),
        ("stereo", np.column_stack([noise, noise * np.nan])),
    ):
        (working_directory / directory).mkdir()
        soundfile.write(working_directory / directory / "bed.wav", samples, 16000, "FLOAT")
    (working_directory / "few.csv").write_text(
        "".join((demo / "labels.csv").read_text().splitlines(True)[:17])
    )
    command = ("crossval", demo / "train", "--labels", "few.csv", "--folds", 2, "--ranking-only")
    command += ("--methods", "misup", "--n-words", 8, "--channel", 1, "--json", "--backgrounds")
    mono, stereo = (json.loads(run(*command, directory).out)[0] for directory in ("mono", "stereo"))
    assert stereo["recordings"] == mono["recordings"]


def test_report_continues_after_unreadable_file(run, demo, working_directory):
    (working_directory / "unseen/broken.wav").touch()
    status, out, err = run(
        "report", "model.aed", "unseen", "--labels", demo / "truth.tsv", "--clips", 1
    )
    assert (status, "report.html" in out, "broken.wav" in err) == (1, True, True)
    assert 'id="curves"' in (working_directory / "report.html").read_text("utf-8")
    assert run("report", "model.aed", "unseen", "-o", "model.aed").status == 2


def test_evaluate_uses_class_directories_as_audio(run, working_directory):
    for name, file in (("horn", "unseen01.wav"), ("whistle", "unseen02.wav")):
        (working_directory / "sounds" / name).mkdir(parents=True)
        shutil.copy(working_directory / "unseen" / file, working_directory / "sounds" / name)
    command = ("evaluate", "model.aed", "--reference", "sounds", "--json")
    both = run(*command, "--audio", "sounds")
    assert (both, json.loads(both.out)["n_recordings"]) == (run(*command), 2)


def test_report_ignores_detections_in_unchecked_time(working_directory):
    (working_directory / "v.csv").write_text(
        "filename,onset,offset,label,present\nunseen01.wav,0,0.1,horn,0\n"
    )
    detector = aedfast.load("model.aed")
    reference = AlignedReference(read_reference("v.csv"), ["unseen01.wav"], 1, [*detector.classes_])
    (analysis,) = detector.scan(["unseen/unseen01.wav"])
    assert analysis.events
    assert [*reference.find_mistakes(0, analysis)] == []
    analysis.events.append(aedfast.Event(0, 0.1, "horn"))
    assert [item.event.label for item in reference.find_mistakes(0, analysis)] == ["horn"]
