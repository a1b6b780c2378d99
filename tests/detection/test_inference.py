"""Batched, threaded and streaming inference give bitwise identical results."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from scipy.special import logit

import aedfast
from aedfast.methods import METHODS
from tests.sounds import RATE, make_scene, make_tagged_set

EVENTS = [(0, 1.5, "hum"), (4, 6, "chirp"), (6.6, 8, "chirp"), (11, 12, "tick"), (15, 17, "hum")]


@pytest.fixture(scope="module", params=METHODS)
def detector(request, samples):
    """The training set is tiny, so the calibration is rescaled to give each class some events."""
    recordings, tags, events = make_tagged_set(12, seconds=4.5)
    timed_labels = [[aedfast.Event(*event) for event in annotations] for annotations in events]
    timed_labels = timed_labels if METHODS[request.param].max_clip_seconds else None
    detector = aedfast.Detector(request.param, n_synthetic=2).fit(
        recordings, tags, events=timed_labels
    )
    model, scores = detector.model_, detector.timeline((samples, RATE)).scores
    if model.localizer:
        return detector
    low, middle, high = np.quantile(logit(scores[scores.any(1)].astype(float)), [0.1, 0.7, 0.9], 0)
    gain, calibration = 600 / (high - low), model.calibration
    rescaled = replace(
        calibration,
        slopes=calibration.slopes * gain,
        intercepts=(calibration.intercepts - middle) * gain + 3,
    )
    detector.model_ = replace(model, calibration=rescaled)
    return detector


@pytest.fixture(scope="module")
def samples():
    samples = make_scene(17, EVENTS)[0]
    samples[round(8.7 * RATE) : round(10.6 * RATE)] = 0
    return samples


def convert_to_lists(analysis):
    timeline = analysis.timeline
    arrays = analysis.margins, analysis.probabilities, analysis.tagged
    arrays += timeline.onsets, timeline.offsets, timeline.scores
    events = [(*event, event.low_hz, event.high_hz) for event in analysis.events]
    return analysis.seconds, events, [array.tolist() for array in arrays]


@pytest.mark.parametrize("parents", [None, {"any": ["hum", "tick"]}])
def test_batched_clips_are_bitwise_identical_to_single_clips(
    detector, samples, parents, monkeypatch
):
    monkeypatch.setattr(detector, "parents", parents)
    spans = [(0, 0.001), (0, 1), (0.5, 1.4), (3, 8.5), (4, 5), (9, 10), (8, 12), (11, 17), (5, 6)]
    clips = [(samples[round(a * RATE) : round(b * RATE)], RATE) for a, b in spans]
    scanner = detector._create_scanner(threshold=0.2, timeline=True)
    batches = scanner.batch([(clip, None) for clip in clips])
    batched = [analysis for batch in batches for analysis in batch]
    assert sum(len(analysis.events) for analysis in batched) > 3
    assert [*map(convert_to_lists, batched)] == [
        convert_to_lists(scanner((clip, None))) for clip in clips
    ]


def test_long_recording_is_bitwise_identical_for_any_thread_count_and_streamed(
    detector, samples, monkeypatch
):
    long_samples, results = np.tile(samples, 16), []
    for n_threads in (1, 3):
        monkeypatch.setattr(detector, "n_threads", n_threads)
        results += detector.scan([(long_samples, RATE)], threshold=0.5, timeline=True)
    assert convert_to_lists(results[0]) == convert_to_lists(results[1])
    stream = detector.stream(RATE, threshold=0.5)
    assert sorted(stream.push(long_samples) + stream.close()) == results[0].events != []


@pytest.mark.parametrize("rate", [RATE, 11_025, 7000])
def test_stream_matches_detect_for_any_block_sizes(detector, samples, rate):
    rng = np.random.default_rng(rate)
    for n in (1, 300, rate, len(samples)):
        expected = detector.detect((samples[:n], rate), threshold=0.2)
        stream = detector.stream(rate, threshold=0.2)
        split_indices = np.cumsum(rng.choice([0, 1, 79, 80, 1000, 4000, 15_000], 50))
        actual = [
            event for block in np.split(samples[:n], split_indices) for event in stream.push(block)
        ]
        assert sorted(actual + stream.close()) == expected
    assert expected


@pytest.mark.parametrize("rate", [RATE, 8400])
def test_stream_latency_is_within_declared_delay(detector, rate):
    samples = np.concatenate([make_scene(17, EVENTS)[0], make_scene(8, [])[0]])
    stream, lags = detector.stream(rate, threshold=0.5), []
    timeline = detector.timeline((samples, rate))

    def may_be_merged(event):
        if detector.model_.localizer:
            return False
        is_within_gap = (timeline.onsets >= event.offset) & (timeline.onsets <= event.offset + 0.5)
        return (timeline.scores[is_within_gap, timeline.classes.index(event.label)] >= 1 / 3).any()

    for start, stop in pairwise(range(0, len(samples), rate // 25)):
        events = stream.push(samples[start:stop])
        lags += [start / rate - event.offset for event in events if not may_be_merged(event)]
    assert all(stop / rate - event.offset < stream.delay for event in stream.close())
    assert stream.delay - 0.6 < min(lags) <= max(lags) < stream.delay
    assert stream.delay < (3 if detector.method == "smooth-max" else 4)


@pytest.mark.parametrize("parents", [None, {"any": ["hum", "chirp"]}])
def test_raising_a_threshold_only_removes_events(detector, parents, monkeypatch):
    monkeypatch.setattr(detector, "parents", parents)
    calls = [(1 + 3 * i, 2.5 + 3 * i, ("hum", "chirp", "tick")[i % 3]) for i in range(30)]
    noise = make_scene(95, [])[0]
    fading = noise + (make_scene(95, calls)[0] - noise) * np.geomspace(
        1, 0.01, len(noise), dtype="f4"
    )
    all_events = detector.detect((fading, RATE), threshold=0)
    counts = set()
    for threshold in (0.001, 0.05, 0.3, 0.65, 0.9, 0.999, all_events[-1].score):
        (analysis,) = detector.scan([(fading, RATE)], threshold=threshold)
        assert analysis.events == [event for event in all_events if event.score >= threshold]
        if detector.model_.localizer:
            assert {e.label for e in analysis.events} <= {*detector.classes_[analysis.tagged]}
        counts.add(len(analysis.events))
    assert max(counts) > 2
    assert len(counts) > 1 or not detector.model_.localizer
    for name in detector.classes_:
        times = np.ravel([event[:2] for event in all_events if event.label == name])
        assert (np.diff(times) >= 0).all()


def test_invalid_block_leaves_stream_state_unchanged(detector, samples):
    stream = detector.stream(RATE)
    actual = stream.push(samples[:9999])
    with pytest.raises(aedfast.InputError, match="NaN"):
        stream.push([0.1, np.nan])
    actual += stream.push(samples[9999:]) + stream.close() + stream.close()
    assert sorted(actual) == detector.detect((samples, RATE))
    with pytest.raises(aedfast.InputError, match="closed"):
        stream.push(samples)
