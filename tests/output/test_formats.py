"""Each format is read back with a third-party reader."""

import json
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

import aedfast
from aedfast.audio.discovery import AudioFile
from aedfast.audio.metadata import parse_start_time
from aedfast.exceptions import LabelError
from aedfast.output.formats import EVENT_FORMATS
from aedfast.output.reader import read_results
from aedfast.output.run_state import ANALYSIS_CODEC, open_run_state
from aedfast.output.writers import list_result_paths, save_in_directory, save_results, select_format
from aedfast.types import Analysis, Event, Timeline

pytestmark = pytest.mark.filterwarnings("ignore")  # the other readers' own

CLASSES = ("<b>&-->", "=1+1", "Baby cry, infant cry", "Möwe")
EVENTS = [Event(1199.5 * i + 0.25, 1199.5 * i + 2, name, 0.75) for i, name in enumerate(CLASSES)]
EXPECTED = [event[:3] for event in EVENTS]
EDGES = np.arange(6101) * 0.1
SCORES = np.random.default_rng(0).random((6100, 4), np.float32)
TIMELINE = Timeline(EDGES[:-1], EDGES[1:], SCORES, CLASSES)


def make_outcomes(*names):
    return [
        (
            AudioFile(name, Path("/card", name)),
            Analysis(3601.0, *[np.ones(4)] * 3, [] if "quiet" in name else EVENTS, TIMELINE, ()),
        )
        for name in names
    ]


def export_events(path, *names, **options):
    result_format = select_format(EVENT_FORMATS, None, path)(CLASSES, (0, 8000), **options)
    with open_run_state(path, "detect") as state:
        save_results(path, result_format, make_outcomes(*names or ["a.wav"]), state)
    return path


@pytest.mark.parametrize("name", ["e.tsv", "e.csv"])
def test_sed_eval_reads_event_tables(tmp_path, name):
    import sed_eval

    events = sed_eval.io.load_event_list(str(export_events(tmp_path / name)), file_format="CSV")
    labels = [event.event_label.removeprefix("'" * (name == "e.csv")) for event in events]
    assert [(e.onset, e.offset, x) for e, x in zip(events, labels, strict=True)] == EXPECTED
    assert {event.filename for event in events} == {"a.wav"}


def test_pandas_reads_csv_and_json_lines(tmp_path):
    import pandas

    table = pandas.read_csv(export_events(tmp_path / "e.csv"))
    assert list(table.event_label) == [CLASSES[0], "'=1+1", *CLASSES[2:]]
    lines = pandas.read_json(export_events(tmp_path / "e.jsonl"), lines=True)
    assert lines.to_numpy().tolist() == [["a.wav", *event] for event in EVENTS]


def test_crowsetta_reads_audacity(tmp_path):
    from crowsetta.formats.seq import AudSeq

    track = AudSeq.from_file(export_events(tmp_path / "a.txt"))
    assert [*zip(track.start_times, track.end_times, track.labels, strict=True)] == EXPECTED


def test_crowsetta_reads_raven_with_cumulative_times(tmp_path):
    from crowsetta.formats.bbox import Raven

    table = Raven.from_file(
        export_events(tmp_path / "e.selections.txt", "a.wav", "quiet.wav", "b.wav")
    )
    shifted = [(onset + 7202, offset + 7202, label) for onset, offset, label in EXPECTED]
    assert [(box.onset, box.offset, box.label) for box in table.to_bbox()] == EXPECTED + shifted
    assert list(table.df["Selection"]) == list(range(1, 9))
    assert list(table.df["File Offset (s)"]) == [event.onset for event in EVENTS] * 2
    assert [Path(path).name for path in table.df["Begin Path"]] == ["a.wav"] * 4 + ["b.wav"] * 4


def test_frequency_bounds_are_exported(tmp_path):
    import pandas
    from crowsetta.formats.bbox import AudBBox, Raven

    events = [Event(0.5, 1, "Möwe", 0.75, 310.0, 2900.0), Event(2, 2.25, "Möwe", 0.5, 0.0, 800.0)]
    analysis = ANALYSIS_CODEC.load(
        ANALYSIS_CODEC.dump(Analysis(3.0, *[np.ones(4)] * 3, events, None, ()))
    )
    for name in ("a.txt", "e.selections.txt", "e.jsonl"):
        result_format = select_format(EVENT_FORMATS, None, tmp_path / name)(CLASSES, (0, 8000))
        with open_run_state(None, "detect") as state:
            save_results(
                tmp_path / name,
                result_format,
                [(AudioFile("a.wav", Path("/a.wav")), analysis)],
                state,
            )
    expected = [[*event[:2], event.low_hz, event.high_hz] for event in events]
    for reader, name in ((AudBBox, "a.txt"), (Raven, "e.selections.txt")):
        boxes = reader.from_file(tmp_path / name).to_bbox()
        assert [[b.onset, b.offset, b.low_freq, b.high_freq] for b in boxes] == expected
    lines = pandas.read_json(tmp_path / "e.jsonl", lines=True)
    assert lines[["onset", "offset", "low_hz", "high_hz"]].to_numpy().tolist() == expected
    for name in ("a.txt", "e.selections.txt", "e.jsonl"):
        assert aedfast.evaluate(tmp_path / name, [events])["events"]["micro"]["f"] == 1


def test_webvtt_parser_reads_captions(tmp_path):
    import webvtt

    cues = webvtt.read(str(export_events(tmp_path / "a.vtt")))
    assert [cue.raw_text for cue in cues] == ["&lt;b&gt;&amp;--&gt;", *CLASSES[1:]]
    assert (cues[3].start, cues[3].end) == ("00:59:58.750", "01:00:00.500")


def test_sed_scores_eval_reads_score_tables(tmp_path):
    from sed_scores_eval.base_modules.io import read_sed_scores

    result_format, outcomes, directory = (
        EVENT_FORMATS["scores"](CLASSES),
        make_outcomes("a.wav"),
        tmp_path / "scores",
    )
    with open_run_state(directory, "detect") as state:
        list(save_in_directory(directory, result_format, [outcomes[0][0]], outcomes, state))
    ((name, table),) = read_sed_scores(directory).items()
    assert (name, list(table)) == ("a", ["onset", "offset", *CLASSES])
    assert table.onset[6067] == 606.7
    np.testing.assert_allclose(table[list(CLASSES)], SCORES, atol=1e-6)


def test_colliding_stems_keep_audio_suffix():
    files = [AudioFile(name, Path(name)) for name in ("a.wav", "A.mp3", "x/a.wav", "/gone/b.wav")]
    paths = list_result_paths(Path("out"), EVENT_FORMATS["vtt"](CLASSES), files)
    names = ["a.wav.vtt", "A.mp3.vtt", "x/a.vtt", "gone/b.vtt"]
    assert paths == [Path("out", name) for name in names]


@pytest.mark.parametrize(
    "name",
    [
        *("20240501_053000.WAV", "S4A01234_20240501_053000.wav", "20240501T053000Z.flac"),
        *("2024-05-01 05-30-00.mp3", "20249999123456_20240501$053000.wav", "20240501053000.wav"),
        *("5678.240501053000.wav", "REC_240501_053000.wav", "2024-05-01-birdnet-05:30:00.wav"),
        *("S20240501T053000000+1000_E20240501T053500000+1000.wav", "20240501_053000_PMX.wav"),
    ],
)
def test_start_times_in_file_names(name):
    assert parse_start_time(name) == datetime(2024, 5, 1, 5, 30)


@pytest.mark.parametrize(
    ("name", "time"),
    [
        ("2024-05-01 05.30.00 PM.wav", (17, 30)),
        ("2024-05-01 at 5.30.00\u202fp.m..m4a", (17, 30)),
        ("2024-05-01 12.30.00 AM.wav", (0, 30)),
        ("2024-05-01 12.30.00 PM.wav", (12, 30)),
        ("20240501T053000250.wav", (5, 30, 0, 250_000)),
    ],
)
def test_start_times_parse_meridiem_and_milliseconds(name, time):
    assert parse_start_time(name) == datetime(2024, 5, 1, *time)


def test_clock_times_cross_midnight(tmp_path):
    path = export_events(
        tmp_path / "e.jsonl", "20241231_233000.WAV", "1-100032-A-0.wav", clock=True
    )
    lines = [json.loads(line) for line in path.read_bytes().splitlines()]
    assert [line["clock_offset"] for line in lines[3:5]] == ["2025-01-01T00:30:00.500", None]


@pytest.mark.parametrize("name", ["e.tsv", "e.csv", "e.jsonl", "e.selections.txt"])
@pytest.mark.parametrize("names", [("-20240501_053000.wav", "x/quiet.wav"), ("quiet.wav",)])
def test_exported_events_round_trip(tmp_path, name, names):
    results = read_results(export_events(tmp_path / name, *names, clock=True))
    band = (0, 8000) if name.endswith(".selections.txt") else ()  # Raven requires one
    events = [Event(*event, *band) for event in EVENTS]
    assert (results.names, results.events) == ([*names], [events, []][-len(names) :])
    assert results.seconds == dict.fromkeys(names, 3601)


@pytest.mark.parametrize(("name", "text"), [("a.jsonl", "[1]"), ("a.csv", "filename,a\nx.wav,nan")])
def test_invalid_results_raise_label_error(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(LabelError, match=name):
        read_results(tmp_path / name)
