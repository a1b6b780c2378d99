import pytest

import aedfast


def test_adapt_matches_partial_fit(run, demo, working_directory):
    table, audio = demo / "survey.csv", demo / "survey"
    result = run("train", audio, "--labels", table, "--adapt", "model.aed", "-o", "adapted.aed")
    assert (result.status, result.err) == (0, "")
    assert "adapted to verdicts" in result.out
    aedfast.load("model.aed").partial_fit(aedfast.read_labels(table, audio)).save("expected.aed")
    actual, expected = (working_directory / name for name in ("adapted.aed", "expected.aed"))
    assert actual.read_bytes() == expected.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "new.aed", "--fmax", "2000"], "takes no fmax"),
        (["-o", "new.aed", "--add-to", "model.aed"], "takes no --add-to"),
        (["-o", "model.aed"], "model.aed"),
    ],
)
def test_conflicting_options_raise_errors(run, demo, working_directory, arguments, message):
    labels = "--labels", demo / "survey.csv"
    result = run("train", demo / "survey", *labels, "--adapt", "model.aed", *arguments)
    assert result.status != 0
    assert message in result.err
    assert not (working_directory / "new.aed").exists()
    assert (working_directory / "model.aed").read_bytes() == (demo / "model.aed").read_bytes()
