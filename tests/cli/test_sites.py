"""Sites, clock offsets, the activity table and the provenance file."""

import csv
import hashlib
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

import aedfast

pytestmark = pytest.mark.usefixtures("working_directory")

SITE_FLAGS = ("--group-pattern", "^[^/]+")


@pytest.fixture
def archive(working_directory):
    """Two sites with a directory per day. Each recording starts 4 s before 14:00."""
    paths = []
    for index, source in enumerate(sorted(Path("unseen").iterdir())):
        date = f"2024050{1 + index // 2}"
        paths.append(Path("archive", ("ridge", "=pond")[index % 2], date, f"{date}_135956.wav"))
        paths[-1].parent.mkdir(parents=True)
        shutil.copy(source, paths[-1])
    return paths


def read_table(path, delimiter=","):
    return [*csv.DictReader(Path(path).read_text("utf-8").splitlines(), delimiter=delimiter)]


def test_activity_table_matches_shifted_events(run, archive):
    detector, expected = aedfast.load("model.aed"), Counter()
    for path in archive:
        site, day = path.parts[1].replace("=", "'="), int(path.parts[2][-1])
        for event in detector.detect(path):  # ten hours later, 14:00 is midnight
            date_and_hour = (day + 1, "0") if event.onset >= 4 else (day, "23")
            expected[site, event.label, *date_and_hour] += 1
    Path("archive/ridge/20240501/20240501_120000.wav").touch()  # it fails, so it is no effort
    command = ("detect", "model.aed", "archive", *SITE_FLAGS, "--clock-offset", 10)
    assert run(*command, "--activity", "a.csv", "-o", "e.tsv", "--clock").status == 1
    rows = read_table("a.csv")
    keys = [(row["site"], row["label"], int(row["date"][-1]), row["hour"]) for row in rows]
    assert len({*keys}) == len(keys) == 2 * 3 * 6
    assert +Counter({k: int(r["detections"]) for k, r in zip(keys, rows, strict=True)}) == expected
    for row in rows:
        hours = {"23": 4, "0": 6}[row["hour"]] / 3600
        assert float(row["hours_recorded"]) == pytest.approx(hours)
        assert float(row["per_hour"]) == pytest.approx(int(row["detections"]) / hours)
    assert read_table("e.status.tsv", "\t")[0]["start"] == "2024-05-01T23:59:56"
    assert {row["clock_onset"][11:16] for row in read_table("e.tsv", "\t")} == {"23:59", "00:00"}

    table = Path("a.csv").read_bytes()
    for flags in (["-o", "e.tsv", "--resume"], [], ["-o", "scores/", "--format", "scores"]):
        Path("a.csv").unlink()
        run(*command, "--activity", "a.csv", *flags)
        assert Path("a.csv").read_bytes() == table


def test_default_site_is_the_directory(run, archive):
    for _ in range(2):  # its own table is replaced
        assert run("detect", "model.aed", "archive/ridge", "--activity", "a.tsv").status == 0
    assert {row["site"] for row in read_table("a.tsv", "\t")} == {path.parts[2] for path in archive}


def test_clock_offset_implies_clock(run, archive):
    out = run("tag", "model.aed", archive[0], "--clock-offset", -3.5).out
    assert "2024-05-01T10:29:56.000" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--activity", "e.tsv"], "also a result file"),
        (["--activity", "notes.csv"], "is there already"),
        (["--activity", "a.xlsx"], "a .csv or .tsv file"),
        (["--activity", "a.csv", "--group-pattern", "ridge"], "no group in 3 of the 6"),
        (["--group-pattern", "ridge"], "applies to --activity"),
        (["--clock-offset", "nan"], "within 24 hours"),
    ],
)
def test_bad_flags_write_nothing(run, archive, flags, message):
    Path("notes.csv").write_text("notes")
    before = {*Path().iterdir()}
    status, _, err = run("detect", "model.aed", "archive", "-o", "e.tsv", *flags)
    assert (status, message in err) == (2, True), err
    assert ({*Path().iterdir()}, Path("notes.csv").read_text()) == (before, "notes")


def test_provenance_names_model_thresholds_and_release(run):
    assert (
        run("detect", "model.aed", "unseen", "-o", "e.tsv", "--threshold", "horn=0.9").status == 0
    )
    provenance = json.loads(Path("e.tsv.run.json").read_text())
    classes = aedfast.load("model.aed").describe()["classes"]
    thresholds = {item["name"]: item["event_threshold"] for item in classes}
    assert provenance["thresholds"] == thresholds | {"horn": 0.9}
    assert (provenance["model"], provenance["release"]) == ("model.aed", aedfast.__version__)
    assert provenance["model_sha256"] == hashlib.sha256(Path("model.aed").read_bytes()).hexdigest()


def test_report_takes_sites_offset_and_class_thresholds(run, archive):
    flags = (*SITE_FLAGS, "--clock-offset", 10, "--threshold", "horn=0.99", "--clips", 1)
    assert run("report", "model.aed", "archive", *flags).status == 0
    page = Path("report.html").read_text("utf-8")
    assert re.findall(r'<option value="site \d+">(.*?)<', page) == ["=pond", "ridge"]
    assert {*re.findall(r'data-start-time=".*T(.*?)"', page)} == {"23:59:56"}
    detector = aedfast.load("model.aed")
    events = [e for path in archive for e in detector.detect(path, threshold={"horn": 0.99})]
    rows = re.findall(r'">(\w+)</a></th>\s*<td>(.*?)</td>\s*<td>(.*?)</td>', page)
    assert Counter({name: int(n) for name, _, n in rows}) == Counter(e.label for e in events)
    assert rows[0][:2] == ("horn", "0.99")


def test_crossval_prints_a_row_for_each_group(run, demo):
    Path("few.csv").write_text("".join((demo / "labels.csv").read_text().splitlines(True)[:17]))
    flags = ("--ranking-only", "--method", "misup", "--n-words", 8, "--folds", 2)
    out = run(
        "crossval", demo / "train", "--labels", "few.csv", *flags, "--group-pattern", r"(\d)\d\."
    ).out
    counts = Counter(row["filename"][-6] for row in read_table("few.csv"))
    assert re.findall(r"^(\d) +(\d+) ", out, re.MULTILINE) == [
        (k, str(n)) for k, n in counts.items()
    ]
