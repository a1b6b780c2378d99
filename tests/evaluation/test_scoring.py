"""The forms that predictions and references come in, and how their recordings are paired."""

import json

import numpy as np
import pandas as pd
import pytest
import soundfile

import aedfast
from aedfast import AedfastWarning, InputError, LabelError, evaluate

HEADER = "filename\tonset\toffset\tevent_label"
PREDICTED = {"a.wav": [(1, 2, "dog", 0.9), (4, 5, "cat", 0.4)], "b.wav": [(0, 1, "dog", 0.5)]}
REFERENCE = {"a.wav": [(1.1, 2.1, "dog")], "b.wav": [(3, 4, "cat")]}


def write_events(path, events, header=HEADER):
    rows = [
        "\t".join(map(str, (name, *event)))
        for name, rows_of_file in events.items()
        for event in rows_of_file
    ]
    path.write_text("\n".join([header, *rows]) + "\n")
    return path


def get_micro(result, level, name):
    return result[level]["micro"][name]


def test_event_input_formats_give_equal_metrics(tmp_path):
    expected = evaluate(PREDICTED, REFERENCE)
    assert get_micro(expected, "events", "f") == 0.4
    assert json.loads(json.dumps(expected, allow_nan=False)) == expected
    predicted, reference = (
        write_events(tmp_path / "f.tsv", PREDICTED, HEADER + "\tscore"),
        write_events(tmp_path / "t.tsv", REFERENCE),
    )
    (tmp_path / "tracks").mkdir()
    (tmp_path / "tracks/a.txt").write_text("1.1\t2.1\tdog\n")
    (tmp_path / "tracks/b_labels.txt").write_text("3\t4\tcat\n")
    windows_paths = {
        f"D:\\data\\{name.upper()}": events for name, events in reversed(REFERENCE.items())
    }
    for pair in [
        (predicted, str(reference)),
        (predicted, tmp_path / "tracks"),
        (PREDICTED, windows_paths),
        (list(PREDICTED.values()), list(REFERENCE.values())),
        (pd.read_csv(predicted, sep="\t"), pd.read_csv(reference, sep="\t")),
        (
            {k: [(a, b, f"{c.title()} ", s) for a, b, c, s in v] for k, v in PREDICTED.items()},
            reference,
        ),
    ]:
        assert evaluate(*pair) == expected


def test_score_input_formats_give_equal_metrics(tmp_path):
    scores, tags = np.array([[0.2, 0.9], [0.6, 0.1], [0.7, 0.3]]), [["dog"], "cat", []]
    names, expected = ["a.wav", "b.wav", "c.wav"], evaluate(scores, tags)
    assert expected["recordings"]["macro"]["average_precision"] == 0.75
    assert expected["events"] is expected["false_alarms"] is None
    frame = pd.DataFrame(scores, names, ["cat", "dog"])
    frame.to_csv(tmp_path / "tags.csv", index_label="filename")
    (tmp_path / "weak.csv").write_text("file,tags\nc.wav,\na.wav,dog\nb.wav,cat\n")
    assert evaluate(tmp_path / "tags.csv", tmp_path / "weak.csv") == expected
    assert evaluate(frame, dict(zip(names, tags, strict=True))) == expected
    assert evaluate(frame.to_dict("records"), [[0, 1], [1, 0], [0, 0]]) == expected
    assert evaluate(scores[:, ::-1], tags, classes=["dog", "cat"]) == expected
    assert evaluate(np.log(scores / (1 - scores)), tags) == expected
    assert get_micro(evaluate(scores, tags, threshold={"Cat": 0.8}), "recordings", "predicted") == 1
    assert get_micro(evaluate([["dog"], [], ["cat"]], tags), "recordings", "f") == 0.5


def test_recordings_omitted_from_timed_reference_are_left_out():
    with pytest.warns(AedfastWarning, match=r"left out \(1\): 'b.wav'.*--assume-empty"):
        result = evaluate(PREDICTED, {"a.wav": PREDICTED["a.wav"]}, seconds=1200)
    assert (result["n_recordings"], result["left_out"]["not_labelled"]) == (1, ["b.wav"])
    assert result["false_alarms"]["micro"] == {"count": 0, "per_hour": 0}


@pytest.mark.parametrize(
    ("threshold", "expected_count"), [(None, 3), (0.5, 2), (0.95, 0), ({"Dog": 0.6}, 2)]
)
def test_threshold_filters_events(threshold, expected_count):
    result = evaluate(PREDICTED, REFERENCE, threshold=threshold)
    for level in ("events", "recordings"):
        assert get_micro(result, level, "predicted") == expected_count


def test_zero_false_alarms_have_zero_rate_without_durations():
    assert get_micro(evaluate(REFERENCE, REFERENCE), "false_alarms", "per_hour") == 0
    rates = evaluate(PREDICTED, REFERENCE, threshold=0.5)["false_alarms"]
    assert [metrics["per_hour"] for metrics in rates["classes"].values()] == [0, None]
    assert rates["micro"]["per_hour"] is rates["macro"]["per_hour"] is None


def test_assume_empty_counts_false_alarms_in_omitted_recordings():
    reference = {"a.wav": REFERENCE["a.wav"], "c.wav": [(0, 1, "dog")]}
    result = evaluate(PREDICTED, reference, seconds=1200, assume_empty=True)
    assert (result["n_recordings"], result["hours"]) == (3, 1)
    assert result["false_alarms"]["micro"] == {"count": 2, "per_hour": 2}
    assert get_micro(result, "events", "recall") == 0.5


@pytest.mark.parametrize("text", [HEADER + "\n", ""])
def test_empty_predictions_score_zero(tmp_path, text):
    (tmp_path / "none.tsv").write_text(text)
    for empty in (tmp_path / "none.tsv", [], {}):
        result = evaluate(empty, REFERENCE)
        assert result["n_recordings"] == 2
        assert get_micro(result, "events", "f") == result["segments"]["macro"]["f"] == 0


def test_empty_reference_makes_all_detections_false_alarms(tmp_path):
    for empty in (write_events(tmp_path / "none.tsv", {}), [[], []]):
        assert (
            get_micro(evaluate(PREDICTED, empty, assume_empty=True), "false_alarms", "count") == 3
        )
    assert evaluate([], [])["recordings"]["classes"] == {}


def test_status_file_gives_durations_and_failures(tmp_path):
    predicted = write_events(tmp_path / "f.tsv", PREDICTED, HEADER + "\tscore")
    rows = [
        "a.wav\tdone\t600\t",
        "b.wav\tdone\t600\t",
        "c.wav\tno events\t600\t",
        "d.wav\tfailed\t\tx",
    ]
    (tmp_path / "f.status.tsv").write_text("\n".join(["filename\tstatus\tseconds\tdetail", *rows]))
    with pytest.warns(AedfastWarning, match="left out"):
        result = evaluate(
            predicted,
            REFERENCE | {name: [(0, 1, "dog")] for name in ("d.wav", "e.wav")},
            assume_empty=True,
        )
    assert result["left_out"] == {
        "failed": ["d.wav"],
        "not_analysed": ["e.wav"],
        "not_labelled": [],
    }
    assert (result["hours"], get_micro(result, "false_alarms", "per_hour")) == (0.5, 4)


def test_durations_come_from_audio_or_argument(tmp_path):
    for name in ("a.wav", "b.wav"):
        soundfile.write(tmp_path / name, np.zeros(8000 * 18), 8000)
    labels = aedfast.read_labels(write_events(tmp_path / "t.tsv", {"a.wav": REFERENCE["a.wav"]}))
    assert (
        evaluate(PREDICTED, labels, assume_empty=True)["hours"]
        == evaluate(PREDICTED, REFERENCE, seconds={"a": 6, "b": 30})["hours"]
        == 0.01
    )
    unknown = evaluate(PREDICTED, REFERENCE)
    assert get_micro(unknown, "false_alarms", "per_hour") is None
    assert get_micro(unknown, "frames", "true_negative_ratio") is None


def test_unchecked_tags_are_excluded(tmp_path):
    (tmp_path / "wide.csv").write_text("filename,dog,cat\na.wav,1,?\nb.wav,0,1\n")
    with pytest.warns(AedfastWarning, match="not in the reference"):
        result = evaluate(
            PREDICTED | {"c.wav": [(0, 1, "dog")]}, tmp_path / "wide.csv", seconds=3600
        )
    assert result["events"] is None
    assert result["recordings"]["classes"]["cat"]["predicted"] == 0
    assert result["false_alarms"]["classes"] == {
        "cat": {"count": 0, "per_hour": None},
        "dog": {"count": 1, "per_hour": 1},
    }


def test_class_without_scores_counts_as_missed():
    with pytest.warns(AedfastWarning, match="no scores.*'owl'"):
        result = evaluate([{"dog": 0.9}, {"dog": 0.1}], ["dog", "owl"])
    assert result["recordings"]["macro"]["f"] == 0.5
    assert (
        evaluate([{"dog": 0.9}, {"dog": 0.1}], ["dog", "owl"], classes=["dog"])["recordings"][
            "macro"
        ]["f"]
        == 1
    )


@pytest.mark.parametrize(
    ("predicted", "reference", "options", "message"),
    [
        (PREDICTED, {"x.wav": []}, {}, "no recording is named on both sides"),
        (PREDICTED, {"n/a.wav": [], "s/a.wav": []}, {}, "could be"),
        ([[], [], []], REFERENCE, {}, "paired in order"),
        ([(2, 1, "dog")], [], {}, "onset <= offset"),
        ([(0, np.inf, "dog")], [], {}, "onset <= offset"),
        ([[(0, 1)]], [[]], {}, "an event must be"),
        ([[(0, 1, 7)]], [[]], {}, "must be a string"),
        (np.zeros((2, 3)), ["dog", "cat"], {}, "3 columns for 2 classes"),
        (np.full((2, 2), np.nan), ["dog", "cat"], {}, "NaN"),
        (["dog"], np.array([[0.4]]), {}, "a reference must contain"),
        ([{"Dog": 1, "dog": 0}], ["dog"], {}, "two columns"),
        (np.eye(2), ["dog", "cat"], {"threshold": "high"}, "threshold must be"),
        (PREDICTED, REFERENCE, {"classes": ["emu"]}, "neither side"),
        (PREDICTED, REFERENCE, {"segment_seconds": 0}, "segment_seconds"),
        (None, REFERENCE, {}, "must be a file"),
        (aedfast.Detector(), REFERENCE, {}, "needs audio"),
    ],
)
def test_invalid_input_error_names_cause(predicted, reference, options, message):
    with pytest.raises((InputError, LabelError), match=message):
        evaluate(predicted, reference, **options)
