"""The default method's events: one box for each call."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.signal import butter, sosfilt

import aedfast
from aedfast import Event
from tests.sounds import RATE, make_scene, make_tagged_set

pytestmark = pytest.mark.filterwarnings("ignore::aedfast.AedfastWarning")

CALLS = [(1.03, 2.41, "hum"), (3.37, 4.2, "chirp"), (5.11, 6.72, "chirp"), (8.5, 9.95, "hum")]


def assert_boundaries_close(actual, expected, tolerance=0.03):
    assert [event[2] for event in actual] == [event[2] for event in expected]
    np.testing.assert_allclose([e[:2] for e in actual], [e[:2] for e in expected], atol=tolerance)


def list_boxes(events):
    return [(*event, event.low_hz, event.high_hz) for event in sorted(events)]


def detect_in_blocks(detector, samples, sizes):
    stream = detector.stream(RATE)
    actual = [
        event for block in np.split(samples, np.cumsum(sizes)) for event in stream.push(block)
    ]
    return actual + stream.close()


@pytest.fixture(scope="module")
def tagged_set():
    return make_tagged_set(24)[:2]


@pytest.fixture(scope="module")
def detector(tagged_set):
    return aedfast.Detector(n_synthetic=8).fit(*tagged_set)


def test_boundaries_learned_from_tags_match_the_sound(detector):
    assert_boundaries_close(detector.detect(make_scene(12, CALLS)), CALLS)


def test_frequency_bounds_enclose_the_sound_tightly(detector):
    """A hum has three harmonics of 380 to 460 Hz. A chirp rises 1,200 Hz from 1,800 to 2,200."""
    for event in detector.detect(make_scene(12, CALLS)):
        (min_low_hz, max_low_hz), span = (
            ((250, 460), 1100) if event.label == "hum" else ((1600, 2200), 1200)
        )
        assert min_low_hz < event.low_hz < max_low_hz
        assert span - 350 < event.high_hz - event.low_hz < span + 550  # two bands a side


def test_event_unpacks_as_four_values():
    event = Event(1.0, 2.0, "owl", 0.5, 300.0, 900.0)
    assert tuple(event) == (1.0, 2.0, "owl", 0.5) == event
    for copy in (pickle.loads(pickle.dumps(event)), event._replace(label="bat")):
        assert (copy.low_hz, copy.high_hz) == (300, 900)
    assert eval(repr(event)).high_hz == 900
    assert Event(1, 2, "owl").low_hz is None
    assert event != event._replace(low_hz=200.0)
    assert len({event, event._replace(), event._replace(low_hz=200.0)}) == 2
    frame = pd.DataFrame(item._asdict() for item in [event])
    assert frame.iloc[0].tolist() == [1, 2, "owl", 0.5, 300, 900]


def test_gap_seconds_selects_syllables_or_phrases(tagged_set):
    syllables = [(2 + 0.2 * i, 2.14 + 0.2 * i, "hum") for i in range(10)]
    recordings = tagged_set[0] + [make_scene(5, syllables, seed) for seed in range(1, 7)]
    syllable_options = {"gap_seconds": 0.02, "min_event_seconds": 0.02}
    for options, expected in ((syllable_options, syllables), ({}, [(2, 3.94, "hum")])):
        detector = aedfast.Detector(n_synthetic=8, **options)
        detector.fit(recordings, tagged_set[1] + [["hum"]] * 6)
        assert_boundaries_close(detector.detect(make_scene(7, syllables)), expected, 0.025)


def test_long_sound_is_one_event_in_bounded_memory(detector):
    samples, _ = make_scene(190, [(5.5, 185.5, "hum")])
    stream, actual = detector.stream(RATE), []
    for i, block in enumerate(np.split(samples, 38)):
        if i == 8:
            tracemalloc.start()
        actual += stream.push(block)
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert allocated_bytes < 1.2e6  # the frames of those 150 s take 3.6 MB
    assert_boundaries_close(actual + stream.close(), [(5.5, 185.5, "hum")])
    assert list_boxes(actual) == list_boxes(detector.detect((samples, RATE)))[: len(actual)]
    assert 250 < detector.detect((samples, RATE))[0].low_hz < 460


@pytest.mark.parametrize("level", [0, 1e-5])
def test_boundaries_are_exact_in_silence(detector, level):
    samples = make_scene(6, [])[0] * level
    samples[2 * RATE : 4 * RATE] = make_scene(2, [(0, 2, "chirp")])[0]
    assert_boundaries_close(detector.detect((samples, RATE)), [(2, 4, "chirp")])


def test_event_implies_tag_and_exceeds_threshold(detector):
    """The sounds fade, so that some fall on each side of the thresholds."""
    rng, recordings = np.random.default_rng(0), []
    for i, seconds in enumerate([0.05, 0.3, *[3] * 24, *[40] * 12]):
        name, onset = ("chirp", "hum", "tick")[i % 3], seconds / 3
        calls = [(onset, onset + 0.4, name)] if seconds > 1 else []
        sound, noise = make_scene(seconds, calls, i)[0], make_scene(seconds, [], i)[0]
        recordings.append((noise + (sound - noise) * 10 ** rng.uniform(-1.7, -0.3), RATE))
    analyses = list(detector.scan(recordings))
    tagged = np.array([analysis.tagged for analysis in analyses])
    actual = [
        [c in {event.label for event in a.events} for c in detector.classes_] for a in analyses
    ]
    assert 5 < tagged.sum() < 36
    assert 5 < np.sum(actual) == (tagged & actual).sum()
    event_thresholds = {
        row["name"]: row["event_threshold"] for row in detector.describe()["classes"]
    }
    assert all(event.score >= event_thresholds[event.label] for a in analyses for event in a.events)
    np.testing.assert_array_equal(tagged, detector.predict(recordings))
    thresholds = [row["tag_threshold"] for row in detector.describe()["classes"]]
    probabilities = detector.predict_proba(recordings)
    np.testing.assert_array_equal(tagged, probabilities >= thresholds)
    strict = [analysis.probabilities for analysis in detector.scan(recordings, threshold=1)]
    np.testing.assert_array_equal(probabilities, strict)


def test_threshold_can_be_set_per_class(detector):
    recording = make_scene(12, CALLS)
    hums = [event for event in detector.detect(recording) if event.label == "hum"]
    assert detector.detect(recording, threshold={"Chirp": 1}) == hums
    with pytest.raises(aedfast.InputError, match="no class 'owl'"):
        detector.detect(recording, threshold={"owl": 0.5})


def test_parent_class_merges_child_events_in_time_and_frequency(detector, monkeypatch):
    monkeypatch.setattr(detector, "parents", {"tone": ["chirp", "hum"]})
    samples, _ = make_scene(22, [(1, 3, "hum"), (3.3, 5, "chirp"), (9, 11, "hum")])
    events = detector.detect((samples, RATE))
    tones = [event for event in events if event.label == "tone"]
    assert_boundaries_close(tones, [(1, 5, "tone"), (9, 11, "tone")], 0.35)
    assert tones[0].low_hz < 460 < 3000 < tones[0].high_hz
    assert list_boxes(detect_in_blocks(detector, samples, [1500] * 110)) == list_boxes(events)


def make_song(seed):
    """Return a recording with every class, its syllables, and the phrases that they make.

    Syllables of 50 to 90 ms lie 30 ms apart, and the three parts of a phrase 0.8 s apart.
    """
    rng, syllables, phrases, time = np.random.default_rng(seed), [], [], 1.0
    for _ in range(3):
        first = time
        for _ in range(3):
            for name in rng.permutation(["chirp", "hum", "hum"]).tolist():
                syllables.append((time, time + rng.uniform(0.05, 0.09), name))
                time = syllables[-1][1] + 0.03
            time += 0.77
        phrases.append((first, syllables[-1][1], "song"))
        time += rng.uniform(2, 3)
    return make_scene(18, syllables, seed), syllables, phrases


@pytest.mark.parametrize(("unit", "n", "tolerance"), [(1, 8, 0.03), (2, 4, 0.12), (2, 16, 0.1)])
def test_timed_labels_determine_event_granularity(unit, n, tolerance, tmp_path):
    """Twelve phrases are too few to train a network, and forty-eight are enough.

    Without one, a phrase may lose a syllable and its gap to a louder band.
    """
    songs = [make_song(seed) for seed in range(n)]
    detector = aedfast.Detector(n_synthetic=8)
    detector.fit([item[0] for item in songs], [[]] * n, events=[item[unit] for item in songs])
    assert bool(detector.model_.localizer.networks) == (n > 4)
    unseen = make_song(99)
    actual = detector.detect(unseen[0])
    assert_boundaries_close(actual, unseen[unit], tolerance)
    detector.save(tmp_path / "model.aed")
    sizes = np.random.default_rng(0).choice([1, 80, 1900, 9000], 60)
    assert list_boxes(
        detect_in_blocks(aedfast.load(tmp_path / "model.aed"), unseen[0][0], sizes)
    ) == list_boxes(actual)


def test_timed_labels_train_minute_long_events():
    def make_machine_noise(seed):
        rng = np.random.default_rng(seed)
        samples, onset = make_scene(110, [], seed)[0], rng.uniform(10, 30)
        offset = onset + rng.uniform(50, 70)
        band = butter(4, [900, 1500], "band", fs=RATE, output="sos")
        span = slice(round(onset * RATE), round(offset * RATE))
        samples[span] += sosfilt(band, rng.standard_normal(span.stop - span.start)) / 10
        return (samples, RATE), [(onset, offset, "machine")]

    recordings, events = zip(*map(make_machine_noise, range(5)), strict=True)
    detector = aedfast.Detector(n_synthetic=2).fit(recordings[:4], [[]] * 4, events=events[:4])
    assert_boundaries_close(detector.detect(recordings[4]), events[4], 0.1)


def test_padded_verdicts_do_not_shift_boundaries():
    """A verdict states only that its 2 s contain a hum. The rest of its recording is unchecked."""
    calls = [(2.5 + 5 * i, 3.5 + 5 * i, "hum") for i in range(9)]
    verdicts = [(onset - 0.5, offset + 0.5, name) for onset, offset, name in calls]
    recordings = [make_scene(47, calls, seed) for seed in range(5)]
    recordings += [make_scene(9, [(3, 5, "chirp")], seed) for seed in range(5)]
    labels = {"events": [verdicts] * 5 + [None] * 5, "unchecked": ["hum"] * 5 + [[]] * 5}
    detector = aedfast.Detector(n_synthetic=8).fit(recordings, [[]] * 10, **labels)
    assert_boundaries_close(detector.detect(make_scene(12, calls[:2], 9)), calls[:2])
