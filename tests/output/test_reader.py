"""Exported results read back exactly, or raise an error that includes the path."""

import numpy as np
import pytest
import soundfile

import aedfast
from aedfast.audio.discovery import AudioFile
from aedfast.exceptions import AedfastWarning, LabelError
from aedfast.output.formats import EVENT_FORMATS
from aedfast.output.reader import read_results
from aedfast.types import Analysis, Event, Timeline

CLASSES = ("cat", "cat, dog", "cat,dog", "cat;dog", "cat|dog", "dog")


def export_events(directory, name):
    soundfile.write(directory / "a.wav", np.zeros(1000), 100)
    events = [Event(onset, onset + 0.5, label) for onset, label in enumerate(CLASSES)]
    scores = np.random.default_rng(0).random((10, 6), np.float32)
    timeline = Timeline(np.arange(10.0), np.arange(1.0, 11), scores, CLASSES)
    result_format, file = EVENT_FORMATS[name](CLASSES), AudioFile("a.wav", directory / "a.wav")
    body = result_format.encode_recording(
        file, Analysis(10.0, *[np.ones(6)] * 3, events, timeline, ())
    )
    (path := directory / f"a{result_format.suffix}").write_bytes(
        result_format.encode_header() + body
    )
    return path


@pytest.mark.filterwarnings("ignore:.*is read as one class")
@pytest.mark.parametrize("name", sorted(EVENT_FORMATS.keys() - {"scores"}))
def test_class_names_with_separators_round_trip(tmp_path, name):
    labels = aedfast.read_labels(export_events(tmp_path, name), tmp_path)
    assert [e[:3] for e in labels.events[0]] == [(i, i + 0.5, c) for i, c in enumerate(CLASSES)]


def test_audacity_saved_label_is_split_with_warning(tmp_path):
    (path := export_events(tmp_path, "audacity")).write_text("1.000000\t2.000000\tcat;dog\n")
    with pytest.warns(AedfastWarning, match="'cat;dog' is read as several classes"):
        assert aedfast.read_labels(path, tmp_path).tags == [["cat", "dog"]]
    assert aedfast.read_labels(path, tmp_path, separator="").tags == [["cat;dog"]]


def test_timeline_raises_label_error(tmp_path):
    for path in (export_events(tmp_path, "scores"), tmp_path):
        with pytest.raises(LabelError, match=r"a\.tsv: it is a timeline of scores"):
            read_results(path)
