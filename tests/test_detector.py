"""The contract of every method, through the public API."""

import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
import soundfile
import soxr
from sklearn.base import clone

import aedfast
from aedfast.methods import METHODS
from tests.sounds import CLASSES, RATE, make_class_clips, make_scene, make_sound, make_tagged_set

EVENTS = [(2, 4, "chirp"), (7, 9, "tick"), (12, 14, "hum")]


@pytest.fixture(scope="module", params=METHODS)
def detector(request):
    recordings, tags, events = make_tagged_set()
    timed_labels = events if METHODS[request.param].max_clip_seconds else None
    return aedfast.Detector(request.param).fit(recordings, tags, events=timed_labels)


def test_unseen_recordings_are_tagged_correctly(detector):
    recordings, tags, _ = make_tagged_set(12, seed=1)
    expected = np.array([[name in names for name in CLASSES] for names in tags])
    assert list(detector.classes_) == list(CLASSES)
    assert (detector.predict(recordings) == expected).all()
    probabilities = detector.predict_proba(recordings)
    assert probabilities[expected].min() > 0.5 > probabilities[~expected].max()
    margins = detector.decision_function(recordings)
    np.testing.assert_allclose(1 / (1 + np.exp(-margins)), probabilities)


def test_event_times_match_annotations(detector):
    events = detector.detect(make_scene(16, EVENTS, 5))
    assert [event.label for event in events] == [name for *_, name in EVENTS]
    # The papers' methods draw events on their steps. A tick fades out 0.1 s before its label ends.
    tolerance = {"smooth-max": 0.1, "frame-svm": 0.4}.get(detector.method, 0.8)
    np.testing.assert_allclose([e[:2] for e in events], [e[:2] for e in EVENTS], atol=tolerance)
    assert [e.label for e in detector.detect(make_scene(16, EVENTS, 5), classes=["HUM"])] == ["hum"]
    assert detector.detect(make_scene(16, EVENTS, 5), skip=[(0, 10.5)])[0].label == "hum"


@pytest.mark.parametrize("n_samples", [1, 70, 2400, RATE, RATE + 1, 3 * RATE - 1, 41_234])
def test_timeline_covers_recording_without_gaps(detector, n_samples):
    samples, rate = make_scene(6, [(0, 6, "hum")])
    timeline = detector.timeline((samples[:n_samples], rate))
    assert (timeline.onsets[0], timeline.offsets[-1]) == (0, n_samples / rate)
    assert (timeline.onsets[1:] == timeline.offsets[:-1]).all()
    assert (timeline.onsets < timeline.offsets).all()
    assert timeline.scores.shape == (len(timeline.onsets), 3)
    assert 0 <= timeline.scores.min() <= timeline.scores.max() <= 1


def test_silence_has_no_tags_and_no_events(detector):
    silence = (np.zeros(3 * RATE), RATE)
    assert not detector.predict_proba([silence]).any()
    assert np.isfinite(detector.decision_function([silence])).all()
    assert detector.detect(silence, threshold=0) == []
    samples, _ = make_scene(9, [(3, 6, "hum")])
    samples[: 3 * RATE] = samples[6 * RATE :] = 0
    events = detector.detect((samples, RATE), threshold=0)
    assert min(e.onset for e in events) >= 2.5
    assert max(e.offset for e in events) <= 6.5


def test_tags_do_not_depend_on_recording_length(detector):
    empty, _ = make_scene(3600, [], 7)
    with_chirp = empty.copy()
    with_chirp[1800 * RATE : 1802 * RATE] += make_sound("chirp", 2, np.random.default_rng(7))
    empty_analysis, actual = detector.scan([(empty, RATE), (with_chirp, RATE)])
    assert actual.tagged.tolist() == [True, False, False]
    assert not empty_analysis.tagged.any()
    assert empty_analysis.events == []
    ((onset, offset, label, _),) = actual.events
    assert (label, onset < 1801 < offset) == ("chirp", True)
    assert onset == round(onset, 3)


def test_other_sample_rates_and_layouts_give_similar_scores(detector):
    samples, _ = make_scene(5, [(1, 3, "tick")], 3)
    stereo = np.column_stack([samples * 1.5, samples * 0.5])
    variants = [(stereo, RATE), ((samples * 2**15).astype(np.int16), RATE)]
    variants.append((soxr.resample(samples, RATE, 44_100), 44_100))
    expected = detector.predict_proba([(samples, RATE)] * 3)
    np.testing.assert_allclose(detector.predict_proba(variants), expected, atol=0.05)


def test_saved_model_is_bitwise_identical(detector, tmp_path):
    detector.save(tmp_path / "a.aed")
    loaded, recording = aedfast.load(tmp_path / "a.aed"), make_scene(16, EVENTS, 5)
    assert loaded.describe() == detector.describe()
    for other in (loaded, pickle.loads(pickle.dumps(detector))):
        assert (other.timeline(recording).scores == detector.timeline(recording).scores).all()
        assert other.detect(recording) == detector.detect(recording)
    loaded.save(tmp_path / "b.aed")
    assert (tmp_path / "a.aed").read_bytes() == (tmp_path / "b.aed").read_bytes()


def test_inference_does_not_import_scikit_learn(detector, tmp_path):
    detector.save(tmp_path / "m.aed")
    code = """import sys, aedfast, numpy
aedfast.load(sys.argv[1]).detect((numpy.ones(9000), 8000))
print({"sklearn", "scipy"} & set(sys.modules))"""
    command = [sys.executable, "-c", code, tmp_path / "m.aed"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "set()\n"


def make_steady_noises(*levels):
    white = np.random.default_rng(0).standard_normal(20 * RATE)
    pink = np.fft.irfft(np.fft.rfft(white) / np.sqrt(np.arange(10 * RATE + 1) + 20))
    return [(n / n.std() * level, RATE) for n in (white, pink) for level in levels]


@pytest.mark.parametrize("method", ["instance-svm", "witness-svm"])
def test_relabeling_svms_reject_loud_noise_after_training_on_quiet_negatives(method):
    recordings, tags, _ = make_tagged_set()
    tags = [[*names, "unheard"] if i % 3 == 0 else names for i, names in enumerate(tags)]
    detector = aedfast.Detector(method).fit(recordings, tags)
    for analysis in detector.scan(make_steady_noises(0.1, 0.3)):
        assert (analysis.tagged.any(), analysis.events) == (False, [])
    assert detector.predict([make_scene(5, [(1, 3, "tick")], 9)])[0, :3].tolist() == [0, 0, 1]


@pytest.mark.parametrize("method", METHODS)
def test_single_label_training_rejects_noise_for_any_thread_count(method):
    clips, names = make_class_clips()
    single_threaded, multi_threaded = (
        aedfast.Detector(method, n_threads=n).fit(clips, names) for n in (1, 2)
    )
    unseen, expected = make_class_clips(2, seed=1)
    assert (single_threaded.predict_proba(unseen) == multi_threaded.predict_proba(unseen)).all()
    assert (
        list(single_threaded.classes_[single_threaded.predict_proba(unseen).argmax(1)]) == expected
    )
    noises = make_steady_noises(0.002, 0.1)
    assert single_threaded.predict_proba(noises).max() < 0.5
    assert sum(len(analysis.events) for analysis in single_threaded.scan(noises)) <= 1


@pytest.mark.parametrize("method", METHODS)
def test_fit_accepts_one_short_clip_per_class(method):
    clips, names = make_class_clips(1, seconds=0.4)
    with warnings.catch_warnings(action="ignore"):
        detector = aedfast.Detector(method).fit(clips, names)
    assert list(detector.classes_[detector.predict_proba(clips).argmax(1)]) == names
    assert [row["average_precision"] for row in detector.describe()["classes"]] == [None] * 3


def test_unchecked_class_is_not_treated_as_negative():
    recordings, tags, _ = make_tagged_set(48)
    hidden = [i for i, names in enumerate(tags) if names == ["hum"]][5:]
    partial = [[] if i in hidden else names for i, names in enumerate(tags)]
    unchecked = [["hum"] if i in hidden else [] for i in range(len(tags))]
    unseen = [make_scene(5, [(1, 3, "hum")], seed) for seed in range(4)]
    with_unchecked, without_unchecked = (
        aedfast.Detector().fit(recordings, partial, unchecked=value).predict_proba(unseen)[:, 1]
        for value in (unchecked, None)
    )
    assert with_unchecked.min() > 0.6 > without_unchecked.mean()


def test_timed_labels_separate_sounds_that_always_occur_together():
    events = [[(1 + i % 3, 3 + i % 3, "chirp"), (8, 10, "hum")] for i in range(8)]
    recordings = [make_scene(12, annotations, i) for i, annotations in enumerate(events)]
    detector = aedfast.Detector().fit(recordings, [[]] * 8, events=events)
    actual = detector.detect(make_scene(12, [(1, 3, "hum"), (7, 9, "chirp")], 99))
    assert [(event.label, event.onset < 5) for event in actual] == [("hum", True), ("chirp", False)]


def test_backgrounds_are_learned_as_negative():
    clips, names = make_class_clips(classes=("chirp", "tick"))
    backgrounds = [make_scene(6, [(0, 6, "hum")], seed) for seed in range(4)]
    detector = aedfast.Detector().fit(clips, names, backgrounds=backgrounds)
    actual = detector.detect(make_scene(12, [(0, 12, "hum"), (5, 7, "tick")], 9))
    assert [(event.label, event.onset < 6 < event.offset) for event in actual] == [("tick", True)]
    assert detector.describe()["recordings"] == len(clips)


def test_surround_features_survive_saving_and_streaming(tmp_path):
    clips, names = make_class_clips(classes=("chirp", "hum"))
    quiet = [make_scene(6, [], seed) for seed in range(4)]
    aedfast.Detector("frame-svm").fit(clips, names, backgrounds=quiet).save(tmp_path / "m.aed")
    detector = aedfast.load(tmp_path / "m.aed")
    samples, rate = recording = make_scene(30, [(3, 5, "chirp"), (10, 26, "hum")], 9)
    assert detector.model_.features.surround_radius
    actual = detector.detect(recording)
    assert [event.label for event in actual] == ["chirp", "hum"]
    np.testing.assert_allclose([event[:2] for event in actual], [(3, 5), (10, 26)], atol=0.6)
    stream, streamed = detector.stream(rate), []
    for start in range(0, len(samples), rate // 10):
        streamed += (ended := stream.push(samples[start : start + rate // 10]))
        assert all(start / rate <= event.offset + stream.delay for event in ended)
    assert streamed == actual


def test_adding_classes_leaves_existing_scores_unchanged(tmp_path):
    recordings, tags, _ = make_tagged_set(24, classes=("chirp", "tick"))
    detector = aedfast.Detector().fit(recordings, tags)
    probe = make_scene(16, EVENTS, 5)
    before = detector.timeline(probe).scores
    detector.fit(*make_tagged_set(24, seed=2, classes=("hum", "tick"))[:2], add=True)
    detector.save(tmp_path / "m.aed")
    loaded = aedfast.load(tmp_path / "m.aed")
    assert list(loaded.classes_) == list(CLASSES)
    assert (loaded.timeline(probe).scores[:, [0, 2]] == before).all()
    assert any(event.onset < 13 < event.offset for event in loaded.detect(probe, classes=["hum"]))


def test_parent_classes_inherit_child_events_and_scores(detector, tmp_path):
    detector, recording = pickle.loads(pickle.dumps(detector)), make_scene(16, EVENTS, 5)
    leaf_events = detector.detect(recording)
    detector.parents = {"tone": ["chirp", "Hum"], "any": ["tone", "tick"]}
    detector.save(tmp_path / "m.aed")
    detector = aedfast.load(tmp_path / "m.aed")
    assert list(detector.classes_) == ["any", "chirp", "hum", "tick", "tone"]
    tones = [event._replace(label="tone") for event in leaf_events if event.label != "tick"]
    assert detector.detect(recording, classes=["tone"]) == tones
    (scores,) = detector.predict_proba([recording])
    assert scores[0] == scores[1:4].max()


def compute_spectrum_features(segments, sample_rate):
    assert (segments.shape[1], sample_rate) == (RATE, RATE)
    power = np.abs(np.fft.rfft(segments.reshape(len(segments), -1, 50))) ** 2
    with np.errstate(divide="ignore"):
        return np.log(np.hstack([power.mean(1), power.max(1)]))


def test_custom_features_give_events(tmp_path):
    recordings, tags, _ = make_tagged_set()
    recordings[0][0][-2 * RATE :] = 0
    aedfast.Detector(features=compute_spectrum_features).fit(recordings, tags).save(
        tmp_path / "m.aed"
    )
    with pytest.raises(aedfast.ModelFileError, match="features=that_function"):
        aedfast.load(tmp_path / "m.aed")
    detector = aedfast.load(tmp_path / "m.aed", features=compute_spectrum_features)
    assert [e.label for e in detector.detect(make_scene(16, EVENTS, 5))] == ["chirp", "tick", "hum"]
    with pytest.raises(aedfast.InputError, match="1 rows for 4 segments"):
        aedfast.Detector(features=lambda segments, rate: segments[:1]).fit(recordings, tags)


def test_unreadable_file_raises_or_calls_on_error(tmp_path):
    clips, names = make_class_clips(3)
    (tmp_path / "bad.wav").write_bytes(b"RIFF")
    soundfile.write(tmp_path / "nan.wav", np.full(RATE, np.nan), RATE, "FLOAT")
    clips, names = [tmp_path / "nan.wav", *clips, tmp_path / "bad.wav"], ["hum", *names, "hum"]
    with pytest.raises(aedfast.AudioError, match=r"bad\.wav"):
        aedfast.Detector().fit(clips, names)
    failed = []
    detector = aedfast.Detector().fit(clips, names, on_error=lambda i, _: failed.append(i))
    assert sorted(failed) == [0, 10]
    assert [isinstance(result, aedfast.AudioError) for result in detector.scan(clips[:2])] == [1, 0]


def test_class_names_are_merged_and_class_without_positives_warns():
    clips, _ = make_class_clips(3, classes=("hum",))
    with pytest.warns(aedfast.AedfastWarning, match="left out.*owl"):
        detector = aedfast.Detector().fit(clips, ["Dog", ["dog "], "dog"], unchecked=["owl"] * 3)
    assert list(detector.classes_) == ["dog"]


def test_default_sample_rate_is_lowest_class_median():
    clips, names = make_class_clips(3, seconds=0.5)
    high = [(soxr.resample(samples, RATE, 16_000), 16_000) for samples, _ in clips]
    with pytest.warns(aedfast.AedfastWarning):  # the copies have no high frequencies
        with_outlier = aedfast.Detector("mifv").fit(high * 4 + clips[:1], names * 4 + names[:1])
    assert with_outlier.sample_rate_ == 16_000
    mixed = aedfast.Detector("mifv").fit(high[3:] * 6 + clips[:3], names[3:] * 6 + names[:3])
    assert mixed.sample_rate_ == RATE


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"method": "svm"}, {}, "method must be one of"),
        ({"method": "mifv", "relevance": 4}, {}, "relevance does not apply to the method mifv"),
        ({"method": "misup", "variances": False}, {}, "variances does not apply"),
        ({"precision": 1.5}, {}, "precision must be at most 1"),
        ({"fmax": 9000}, {}, "half the sample rate"),
        ({"parents": {"a": ["b"], "b": ["a"]}}, {}, "its own parent"),
        ({"parents": {"a": ["owl"]}}, {}, "no class 'owl'"),
        ({}, {"tags": ["hum"]}, "1 entries for 3 recordings"),
        ({}, {"tags": [["hum"], 1, 0]}, "a name or a list of names"),
        ({}, {"tags": [[], [], []]}, "nothing to learn"),
        ({"n_synthetic": 0}, {"tags": ["hum"] * 3}, "without 'hum'"),
        ({}, {"events": [[(30, 40, "hum")], None, None]}, "labelled at 30 s"),
        ({}, {"recordings": "one.wav"}, "single recording in brackets"),
    ],
)
def test_invalid_argument_raises_input_error(options, arguments, message):
    clips, names = make_class_clips(1, seconds=0.5)
    with pytest.raises(aedfast.InputError, match=message):
        aedfast.Detector(**options).fit(**{"recordings": clips, "tags": names} | arguments)


def test_detector_follows_estimator_protocol():
    detector = clone(aedfast.Detector("misup", n_words=8).set_params(C=3, fmin=50))
    assert repr(detector) == "Detector(method='misup', fmin=50, n_words=8, C=3)"
    assert not hasattr(detector, "classes_")
    with pytest.raises(aedfast.InputError, match="not fitted"):
        detector.predict([make_scene(1, [])])


@pytest.mark.parametrize("detector", ["smooth-max"], indirect=True)
def test_decoder_warnings_are_emitted(detector, tmp_path):
    soundfile.write(path := tmp_path / "a.wav", *make_scene(3, []))
    path.write_bytes(path.read_bytes()[:30_000])
    for method in (detector.detect, detector.timeline, lambda item: detector.predict_proba([item])):
        with pytest.warns(aedfast.AedfastWarning, match="a.wav: the file is truncated"):
            method(path)
        with pytest.warns(aedfast.AedfastWarning, match="the array: it has no sound above"):
            method((make_scene(1, [])[0], 2000))
