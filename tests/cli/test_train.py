import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import aedfast

FAST_FLAGS = ["--method", "mifv", "--n-words", 8, "--n-components", 2, "--set", "n_synthetic=0"]


@pytest.fixture
def tags_by_name(demo, working_directory):
    """Copy a few of the demo's training files, and return their names and tags."""
    lines = (demo / "labels.csv").read_text().splitlines()[1:21]
    tags_by_name = dict(line.split(",") for line in lines)
    Path("train").mkdir()
    for name in tags_by_name:
        shutil.copy(demo / "train" / name, "train")
    Path("labels.csv").write_text("\n".join(["filename,labels", *lines, ""]))
    return {name: [*filter(None, tags.split(";"))] for name, tags in tags_by_name.items()}


def predict_scores(path):
    return aedfast.load(path).predict_proba(sorted(Path("unseen").iterdir()))


def test_train_command_matches_library_fit(run, tags_by_name):
    Path("train/extra.wav").touch()
    status, out, err = run("train", "train", "--labels", "labels.csv", "-o", "m.aed", *FAST_FLAGS)
    assert (status, "Leaving out 1 recording without labels" in err) == (0, True), err
    assert "16000 Hz" in out
    detector = aedfast.Detector("mifv", n_words=8, n_components=2, n_synthetic=0)
    detector.fit([Path("train", name) for name in tags_by_name], tags_by_name.values()).save(
        "direct.aed"
    )
    np.testing.assert_array_equal(predict_scores("m.aed"), predict_scores("direct.aed"))


def test_wide_table_gives_same_model(run, tags_by_name):
    classes = ["whistle", "horn", "rattle"]
    table_rows = [
        [name, *(str(int(class_name in tags)) for class_name in classes)]
        for name, tags in tags_by_name.items()
    ]
    Path("wide.csv").write_text("\r\n".join(map(";".join, [["File", *classes], *table_rows])))
    for name in ("labels", "wide"):
        assert (
            run("train", "train", "--labels", f"{name}.csv", "-o", f"{name}.aed", *FAST_FLAGS)[0]
            == 0
        )
    np.testing.assert_array_equal(predict_scores("wide.aed"), predict_scores("labels.aed"))


def test_class_directories_skip_unreadable_file(run, tags_by_name):
    for name, tags in tags_by_name.items():
        directory = Path("set", "=Möwe, alt" if "horn" in tags else "_background")
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path("train", name), directory)
    Path("set/_background/bad.wav").touch()
    status, _, err = run("train", "set", "-o", "m.aed", *FAST_FLAGS)
    assert (status, "bad.wav: the file is empty" in err) == (1, True), err
    assert run("tag", "m.aed", "unseen").out.startswith('filename,"\'=Möwe, alt"\n')
    out = run("detect", "m.aed", "unseen", "--classes", "=möwe, alt", "--threshold", 0).out
    assert {line.split("\t")[3] for line in out.splitlines()[1:]} == {"=Möwe, alt"}


def test_add_to_accepts_parents_backgrounds_and_cache(run, tags_by_name):
    horn_rows = [f"{name},{'horn' * ('horn' in tags)}" for name, tags in tags_by_name.items()]
    Path("horn.csv").write_text("\n".join(["file,label", *horn_rows]))
    Path("parents.csv").write_text("Parent,Children\ntonal,horn;whistle\n")
    Path("backgrounds").mkdir()
    soundfile.write("backgrounds/a.wav", np.random.default_rng(0).normal(0, 0.02, 160000), 16000)
    assert run("train", "train", "--labels", "horn.csv", "-o", "one.aed", *FAST_FLAGS).status == 0
    flags = ["--add-to", "one.aed", "--parents", "parents.csv", "--backgrounds", "backgrounds"]
    result = run(
        "train", "train", "--labels", "labels.csv", "-o", "all.aed", *flags, "--cache", "kept"
    )
    assert result.status == 0, result.err
    assert list(aedfast.load("all.aed").classes_) == ["horn", "rattle", "tonal", "whistle"]
    np.testing.assert_allclose(
        predict_scores("all.aed")[:, 0], predict_scores("one.aed")[:, 0], atol=1e-6
    )
    assert any(Path("kept").iterdir())


def test_dry_run_summarizes_training_set(run, working_directory):
    Path("set").mkdir()
    for name, rate in [("a", 8000), ("b", 8000), ("c", 44100), ("spare", 8000)]:
        soundfile.write(f"set/{name}.wav", np.zeros(12 * rate), rate)
    soundfile.write("set/nan.wav", [0.0, np.nan], 8000, "FLOAT")
    Path("l.csv").write_text(
        "file,dog,cat\na.wav,1,?\nb.wav,1,1\nc.wav,0,0\nnan.wav,1,1\ngone.wav,1,0\n"
    )
    status, out, _ = run("train", "set", "--labels", "l.csv", "--dry-run", "-o", "m.aed")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert (status, Path("m.aed").exists()) == (1, False)
    assert lines[:3] == [
        "Recordings: 3, of which 1 have no tags",
        "Length: 0.01 hours (36.0 s)",
        "Sample rates: 8000 Hz (2), 44100 Hz (1)",
    ]
    assert lines[5:7] == ["cat 1 1 1 0", "dog 2 1 0 0"]
    for title, name in [("Unreadable", "NaN"), ("Unlabelled", "spare.wav"), ("Missing", "gone")]:
        line_index = next(number for number, line in enumerate(lines) if line.startswith(title))
        assert (lines[line_index][-3:], name in lines[line_index + 1]) == (": 1", True)
    assert "'gone.wav'" in run("train", "set", "--labels", "l.csv", "-o", "m.aed").err


def test_missing_average_precision_is_shown_as_not_held_out(run, tags_by_name):
    first, *others = tags_by_name
    rows = [f"{first},rare", *(f"{name},{';'.join(tags_by_name[name])}" for name in others)]
    Path("rare.csv").write_text("\n".join(["filename,labels", *rows]))
    trained = run("train", "train", "--labels", "rare.csv", "-o", "m.aed", *FAST_FLAGS)
    for output in (trained.out, run("info", "m.aed").out):
        lines = [line for line in output.splitlines() if line.startswith("rare ")]
        assert "not held out" in lines[0]
