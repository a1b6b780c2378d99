import csv
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aedfast.audio.discovery import AudioFile
from aedfast.exceptions import AudioError, InputError
from aedfast.labels.columns import TableOptions
from aedfast.labels.parser import read_entries
from aedfast.output.formats import EVENT_FORMATS, TAG_FORMATS
from aedfast.output.run_state import open_run_state
from aedfast.output.writers import save_results, select_format
from aedfast.types import Analysis, Event


def make_outcome(name, events=(), notes=(), seconds=700.0):
    scores = np.array([0.25, 1.0])
    return AudioFile(name, Path(name)), Analysis(
        seconds, scores, scores, scores > 0.5, [*events], None, notes
    )


FAILURE = (AudioFile("bad.wav", Path("in/bad.wav")), AudioError(Path("in/bad.wav"), "empty"))


def save_and_read_rows(path, formats, outcomes, classes=("cat", "dog")):
    with open_run_state(path, "detect") as state:
        save_results(path, select_format(formats, None, path)(classes), outcomes, state)
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter="," if path.suffix == ".csv" else "\t"))


def test_status_file_distinguishes_no_events_from_failure(tmp_path):
    outcome = make_outcome("a.wav", [Event(6067 * 0.1, 608.0, "dog", 0.5)])
    rows = save_and_read_rows(
        tmp_path / "e.tsv", EVENT_FORMATS, [outcome, make_outcome("b.wav", (), ("cut",)), FAILURE]
    )
    assert rows == [
        ["filename", "onset", "offset", "event_label", "score"],
        ["a.wav", "606.700", "608.000", "dog", "0.500000"],
    ]
    assert (tmp_path / "e.status.tsv").read_text().splitlines() == [
        "filename\tstatus\tseconds\tdetail\tstart",
        "a.wav\tdone\t700.000\t\t",
        "b.wav\tno events\t700.000\tcut\t",
        "bad.wav\tfailed\t\tempty\t",
    ]


def test_rounding_keeps_event_inside_recording(tmp_path):
    outcome = make_outcome("a.wav", [Event(0, 1.9999, "dog")], seconds=1.9999)
    assert save_and_read_rows(tmp_path / "e.tsv", EVENT_FORMATS, [outcome])[1][2] == "1.999"


def test_formulas_are_escaped_in_csv_only(tmp_path):
    classes = ["=1+1", "Baby cry, infant cry"]
    assert save_and_read_rows(
        tmp_path / "t.csv", TAG_FORMATS, [make_outcome("-a.wav"), FAILURE], classes
    ) == [
        ["filename", "'=1+1", "Baby cry, infant cry"],
        ["'-a.wav", "0.250000", "1.000000"],
    ]
    save_and_read_rows(tmp_path / "t.tsv", TAG_FORMATS, [make_outcome("-a.wav")], classes)
    assert (tmp_path / "t.tsv").read_text().splitlines() == [
        "filename\t=1+1\tBaby cry, infant cry",
        "-a.wav\t0.250000\t1.000000",
    ]


@pytest.mark.parametrize("name", ["e.csv", "e.tsv"])
def test_events_round_trip(tmp_path, name):
    @given(st.text("=+-@'\",;\t\n <ö犬", max_size=6))
    def check_round_trip(start):
        text = f"{start}x".strip()
        events = [Event(0.5, 1.25, text, 0.75)]
        save_and_read_rows(tmp_path / name, EVENT_FORMATS, [make_outcome(f"{text}.wav", events)])
        entries = read_entries(tmp_path / name, TableOptions())
        assert {key: entry.events for key, entry in entries.items()} == {f"{text}.wav": events}

    check_round_trip()


def test_run_without_results_keeps_earlier_output(tmp_path):
    save_and_read_rows(tmp_path / "t.csv", TAG_FORMATS, [make_outcome("a.wav")])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match="no recording could be read"):
        save_and_read_rows(tmp_path / "t.csv", TAG_FORMATS, [FAILURE])
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
