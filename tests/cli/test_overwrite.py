"""The overwrite rule: a command replaces only its own unedited kind of output, and no input."""

import shutil
from pathlib import Path

import pytest

import aedfast

pytestmark = pytest.mark.usefixtures("training_set")

TRAIN = "train train --labels labels.csv --method mifv --n-words 4 --set n_synthetic=0 -o"
ENCODE = "encode unseen --n-words 4 --n-components 2 -o out/x.npy"
RANK = "rank-features train --labels labels.csv --max-frames 200 -o out/ranks.csv"
OUTPUTS = {
    "tag model.aed unseen -o out/t.csv": ["t.csv", "t.status.csv"],
    "detect model.aed unseen -o out/e.tsv": ["e.tsv", "e.status.tsv"],
    "detect model.aed unseen -o out/d/ --format raven": [
        "d/unseen06.selections.txt",
        "d.status.tsv",
    ],
    ENCODE: ["x.npy", "x.index.csv", "x.encoder.aed", "x.npy.status.tsv"],
    RANK: ["ranks.csv"],
}


@pytest.fixture
def training_set(demo, working_directory):
    lines = (demo / "labels.csv").read_text().splitlines()[:13]
    Path("labels.csv").write_text("\n".join(lines))
    Path("train").mkdir()
    for line in lines[1:]:
        shutil.copy(demo / "train" / line.split(",")[0], "train")


def read_tree():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(run, command, message):
    """Assert that the command fails before it analyzes a recording, and changes no file."""
    before = read_tree()
    with pytest.MonkeyPatch.context() as patch:
        for estimator in (aedfast.Detector, aedfast.Encoder):
            for method in ("fit", "scan"):
                patch.setattr(estimator, method, lambda *_, **__: pytest.fail("work started"))
        status, _, stderr = run(*command.split())
    assert (status, message in stderr) == (2, True), stderr
    assert read_tree() == before


@pytest.mark.parametrize("command", OUTPUTS)
def test_only_unedited_output_is_replaced(run, command):
    for _ in range(2):
        assert run(*command.split()).status == 0
    for name in OUTPUTS[command]:
        path = Path("out", name)
        original = path.read_bytes()
        path.write_bytes(original + b"edit\n")
        assert_refused(run, command, f"{path} has changed")
        assert run(*command.split(), "--overwrite").status == 0
        assert path.read_bytes() == original


@pytest.mark.parametrize("command", OUTPUTS)
def test_user_file_at_any_output_path_is_kept(run, command):
    for name in OUTPUTS[command]:
        path = Path("out", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("user data")
        assert_refused(run, command, f"{path} is there already")
        path.unlink()


def test_edited_copy_without_journal_is_kept(run):
    assert run("detect", "model.aed", "unseen", "-o", "a/e.tsv").status == 0
    shutil.copytree("a", "b", ignore=shutil.ignore_patterns(".*"))
    with Path("b/e.tsv").open("a") as file:
        file.write("edit\n")
    for flags in ("", "--resume"):
        assert_refused(run, f"detect model.aed unseen -o b/e.tsv {flags}", "--overwrite")


def test_output_of_another_command_is_kept(run):
    Path("t.csv").touch()
    assert run("tag", "model.aed", "unseen", "-o", "t.csv").status == 0
    assert_refused(run, "detect model.aed unseen -o t.csv", "`aedfast detect`")


def test_train_replaces_only_a_detector(run):
    stored_models = Path(__file__).parents[1] / "models" / "1"
    Path("thesis.docx").write_text("user data")
    for name in ("encoder.aed", "mifv.aed"):
        shutil.copy(stored_models / name, name)
    for name in ("thesis.docx", "encoder.aed"):
        assert_refused(run, f"{TRAIN} {name}", "is not a detector model")
    for arguments in (["mifv.aed"], ["thesis.docx", "--overwrite"]):
        assert run(*TRAIN.split(), *arguments).status == 0
        assert "horn" in aedfast.load(arguments[0]).classes_


def test_input_is_never_replaced(run, demo):
    shutil.copytree(demo / "archive.idx", "k.idx")
    Path("link.aed").symlink_to("k.idx/features.aed")
    for command in (
        "train train --labels labels.csv --index k.idx -o k.idx/features.aed",
        "train train --labels labels.csv --index k.idx -o link.aed",
        "train train --labels labels.csv --add-to model.aed -o model.aed",
        "rank-features train --labels labels.csv -o labels.csv",
    ):
        assert_refused(run, f"{command} --overwrite", "also an input")


def test_commands_printed_by_demo_replace_its_results(run, demo, monkeypatch):
    monkeypatch.chdir(shutil.copytree(demo, "copy", ignore=shutil.ignore_patterns("train")))
    assert run("tag", "model.aed", "unseen", "-o", "tags.csv").status == 0
    assert run("detect", "model.aed", "unseen", "-o", "events.tsv").status == 0
