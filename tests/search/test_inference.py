"""Training with an index, and a detector run on it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import aedfast
from aedfast.labels.annotations import Annotation, convert_verdicts_to_labels
from aedfast.search import inference
from tests.search.helpers import write_recording
from tests.sounds import RATE, make_scene

LONG_EVENTS = [(0.1, 1.5, "hum"), (70.3, 72, "chirp"), (81, 82.5, "hum"), (198.5, 200, "tick")]


@pytest.fixture(scope="module")
def detector(collection, tmp_path_factory):
    """Trained on verdicts for half of the recordings, and loaded from its file."""
    verdicts = {
        path: [Annotation(name, True, a, b) for a, b, name in events] or [Annotation("?", False)]
        for path, events in zip(collection.paths[:16], collection.events, strict=False)
    }
    path = tmp_path_factory.mktemp("model") / "m.aed"
    aedfast.Detector().fit(convert_verdicts_to_labels(verdicts), index=collection.index).save(path)
    return aedfast.load(path)


@pytest.fixture
def index(copied):
    samples, _ = make_scene(200, LONG_EVENTS)
    samples[120 * RATE : 130 * RATE] = 0
    return copied.add(write_recording("audio/long.wav", (samples, RATE)))


def test_model_detects_events_in_new_audio(detector):
    events = detector.detect(make_scene(200, LONG_EVENTS, seed=3))
    assert [event.label for event in events] == [name for *_, name in LONG_EVENTS]
    np.testing.assert_allclose([e[:2] for e in events], [e[:2] for e in LONG_EVENTS], atol=0.25)


@pytest.mark.parametrize(
    "options",
    [{"timeline": True}, {"events": False}, {"threshold": 0.1}, {"skip": [[(0, 75)]] * 25}],
    ids=lambda options: next(iter(options)),
)
def test_index_results_match_audio_results(detector, index, options, monkeypatch):
    monkeypatch.setattr(inference, "ROW_BATCH_SIZE", 100)
    monkeypatch.setattr(inference, "DECODE_BATCH_BLOCKS", 60)
    paths = [recording.path for recording in index.recordings()]
    pairs = [*zip(detector.scan(index, **options), detector.scan(paths, **options), strict=True)]
    for actual, expected in pairs:
        np.testing.assert_allclose(actual.probabilities, expected.probabilities, rtol=1e-5)
        assert [e.label for e in actual.events] == [e.label for e in expected.events]
        for event, other in zip(actual.events, expected.events, strict=True):
            assert (*event[:2], event.score) == pytest.approx((*other[:2], other.score), abs=1e-5)
            assert (event.low_hz, event.high_hz) == (other.low_hz, other.high_hz)
        if actual.timeline:
            np.testing.assert_array_equal(actual.timeline.scores, expected.timeline.scores)
    assert bool(pairs[-1][0].events) == options.get("events", True)


def test_only_candidates_are_decoded(detector, index, monkeypatch):
    spans_by_name, iter_intervals = {}, inference.iter_intervals

    def count_reads(audio, spans, *options):
        spans_by_name[Path(audio).name] = spans
        return iter_intervals(audio, spans, *options)

    monkeypatch.setattr(inference, "iter_intervals", count_reads)
    list(detector.scan(index))
    assert not any(onset < 45 and offset > 15 for onset, offset in spans_by_name["long.wav"])


def test_missing_audio_gives_approximate_events_and_changed_audio_fails(detector, index):
    Path("audio/long.wav").unlink()
    shutil.copy("audio/a/02.wav", "audio/a/01.wav")
    first, changed, *_, approximate = detector.scan(index)
    assert (first.notes, changed.cause) == ((), "it has changed; run `aedfast index` again")
    assert "its results are approximate" in approximate.notes[0]
    assert [event.label for event in approximate.events] == [name for *_, name in LONG_EVENTS]


def test_mismatched_features_raise_input_error(detector, collection, tmp_path):
    other = aedfast.Index.build(collection.paths[:3], tmp_path / "b.idx")
    with pytest.raises(aedfast.InputError, match="not trained with this index"):
        detector.predict_proba(other)
    for setting in ({"fmax": 2000}, {"segment_seconds": 2}):
        with pytest.raises(aedfast.InputError, match="has its features already"):
            aedfast.Detector(**setting).fit(collection.paths[:2], ["a", "b"], index=other)
