"""Which files a run replaces, keeps and removes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import aedfast

pytestmark = pytest.mark.usefixtures("working_directory")

DETECT = ["detect", "model.aed", "unseen", "-o", "labels/", "--format", "audacity"]
USER_LABELS = "1\t2\tmine\n"


def read_files(*directories):
    files = (path for directory in directories for path in Path(directory).rglob("*"))
    return {path: path.read_bytes() for path in files if path.is_file()}


@pytest.fixture(scope="module")
def event_stems(demo):
    """The stems of the recordings that have events."""
    detector = aedfast.load(demo / "model.aed")
    return [path.stem for path in sorted((demo / "unseen").iterdir()) if detector.detect(path)]


@pytest.mark.parametrize(
    ("command", "suffix"),
    [(DETECT, ".txt"), (["tag", *DETECT[1:-1], "csv"], ".csv"), ([*DETECT[:-1], "scores"], ".tsv")],
)
def test_edited_and_foreign_files_in_directory_require_overwrite(run, command, suffix):
    edited, foreign = Path(f"labels/unseen01{suffix}"), Path(f"labels/new{suffix}")
    assert run(*command).status == 0
    original = edited.read_bytes()
    edited.write_text(USER_LABELS)
    status, _, err = run(*command, "--resume")
    assert (status, f"the edited {edited} is kept" in err) == (0, True)
    foreign.write_text(USER_LABELS)
    for name in ("new", "other"):
        shutil.copy("unseen/unseen02.wav", f"unseen/{name}.wav")
    status, _, err = run(*command, "--resume")
    assert (status, f"{foreign} is there already" in err) == (1, True)
    assert edited.read_text() == foreign.read_text() == USER_LABELS
    assert Path(f"labels/other{suffix}").exists()
    assert run(*command, "--resume", "--overwrite").status == 0
    assert (edited.read_bytes(), foreign.read_text() == USER_LABELS) == (original, False)


@pytest.mark.parametrize("resume", [[], ["--resume"]])
def test_single_output_is_replaced_only_if_unedited(run, resume):
    command, table = ["detect", "model.aed", "unseen", "-o", "e.tsv", *resume], Path("e.tsv")
    for cause in ("is there already", "has changed since"):
        table.write_text(USER_LABELS)
        status, _, err = run(*command)
        assert (status, cause in err, table.read_text()) == (2, True, USER_LABELS)
        assert run(*command, "--overwrite").status == 0
        next(Path("unseen").iterdir()).unlink()
        assert run(*command).status == 0


def test_resumed_run_matches_new_run(run, event_stems):
    command = [*DETECT, "--clips", "clips"]
    assert run(*command).status == 0
    Path(f"unseen/{event_stems[0]}.wav").write_bytes(b"")
    soundfile.write(f"unseen/{event_stems[1]}.wav", np.zeros(16000), 16000)
    samples, rate = soundfile.read(f"unseen/{event_stems[2]}.wav")
    soundfile.write(
        f"unseen/{event_stems[2]}.wav", -samples, rate
    )  # the same events, but other clips
    assert run(*command, "--resume").status == 1
    resumed = read_files("labels", "clips")
    shutil.rmtree("labels")
    shutil.rmtree("clips")
    assert run(*command).status == 1
    assert resumed == read_files("labels", "clips")


def test_edited_files_and_clips_of_other_runs_are_never_removed(run, event_stems):
    command = [*DETECT, "--clips", "clips"]
    run(*command)
    for stem in event_stems[:2]:
        for path in [Path(f"labels/{stem}.txt"), *Path("clips").glob(f"*/{stem}*")]:
            path.write_text(USER_LABELS)
    Path(f"unseen/{event_stems[0]}.wav").write_bytes(b"")
    Path(f"unseen/{event_stems[2]}.wav").unlink()
    before = read_files("labels", "clips")
    assert "outdated files that were edited" in run(*command, "--resume").err
    status, _, err = run("detect", "model.aed", f"unseen/{event_stems[1]}.wav", "--clips", "clips")
    assert (status, "is there already" in err) == (1, True)
    run("detect", "model.aed", "unseen", "-o", "e.tsv", "--clips", "clips", "--threshold", 1)
    assert read_files("labels", "clips").items() >= before.items()


def test_long_names_are_shortened_and_failed_clip_keeps_events(run, event_stems):
    Path(f"unseen/{event_stems[0]}.wav").rename(f"unseen/{'x' * 250}.wav")
    assert run(*DETECT[:-1], "raven", "--clips", "clips").status == 0
    expected = run("detect", "model.aed", "unseen").out
    assert len(read_files("labels")) == 6
    assert len(read_files("clips")) == len(expected.splitlines()) - 1
    blocked = next(Path("clips").iterdir())
    shutil.rmtree(blocked)
    blocked.touch()
    status, out, err = run("detect", "model.aed", "unseen", "--clips", "clips")
    assert (status, out, str(blocked) in err) == (1, expected, True)


def test_clips_inside_input_directory_are_not_analyzed(run):
    command = ["detect", "model.aed", "unseen", "-o", "e.tsv", "--clips", "unseen/clips"]
    assert run(*command).status == 0
    expected = read_files("unseen"), Path("e.status.tsv").read_bytes()
    assert run(*command, "--resume").status == 0
    assert (read_files("unseen"), Path("e.status.tsv").read_bytes()) == expected
    shutil.copy("unseen/unseen01.wav", "unseen/clips")
    assert "a separate directory" in run(*command, "--resume").err
