from dataclasses import replace

import numpy as np
import pytest

from aedfast import Event, InputError
from aedfast.training import mixing
from aedfast.training.dataset import Example
from aedfast.training.mixing import make_mixtures

RATE = 4000


def make_example(samples, tags=(), **fields):
    audio = (np.asarray(samples, np.float32), RATE)
    return Example(audio, frozenset(tags), seconds=len(samples) / RATE, sample_rate=RATE, **fields)


def make_beeps(seconds, *spans):
    time = np.arange(round(seconds * RATE)) / RATE
    return np.sin(2 * np.pi * 1200 * time) * sum((a <= time) & (time < b) for a, b in spans)


def make_background(seconds, level=0.01):
    return make_example(level * np.sin(2 * np.pi * 50 * np.arange(round(seconds * RATE)) / RATE))


def measure_beep_envelope(samples):
    """Return the beep's amplitude every 10 ms. Second differences remove the background."""
    return np.abs(np.diff(samples, 2))[: (len(samples) - 2) // 40 * 40].reshape(-1, 40).max(1)


def assert_event_times_match(mix):
    samples, rate = mix.audio.render()
    assert len(samples) / rate == pytest.approx(mix.seconds, abs=1e-3)
    is_active = measure_beep_envelope(samples) > measure_beep_envelope(samples).max() / 3
    edges = np.flatnonzero(np.diff(is_active, prepend=False, append=False)) / 100
    np.testing.assert_allclose(edges, np.ravel([event[:2] for event in mix.events]), atol=0.035)


@pytest.mark.parametrize("max_samples", [0, 2**26])
def test_mixture_events_match_the_audio(max_samples, monkeypatch):
    monkeypatch.setattr(mixing, "MAX_HELD_SAMPLES", max_samples)
    clip = make_example(make_beeps(5, (1, 1.5), (3, 3.8)), ["beep"], group="site")
    mixes = make_mixtures([clip], [make_background(1.3)], RATE, 0)
    assert len(mixes) == mixing.COPY_COUNT
    for mix in mixes:
        assert (mix.tags, mix.group, mix.kind) == ({"beep"}, "site", "mixture")
        assert_event_times_match(mix)


def test_timed_labels_are_shifted_with_the_audio():
    events = (Event(40, 41, "a"), Event(42, 50, "b"), Event(90, 90.5, "a"))
    long_example = make_example(
        make_beeps(100, *(e[:2] for e in events)), ["a", "b", "untimed"], events=events
    )
    mixes = make_mixtures([long_example], [make_background(30)], RATE, 0)
    assert {"".join(sorted(mix.tags)) for mix in mixes} == {"a", "b", "ab"}
    for mix in mixes:
        assert set(mix.unchecked) == {"untimed"}
        assert_event_times_match(mix)


def test_ambiguous_tags_give_no_timed_labels():
    clips = [
        make_example(make_beeps(3, (1, 2)), ["a", "b"]),
        make_example(make_beeps(60, (5, 6)), ["a"]),
    ]
    mixes = make_mixtures(clips, [make_background(2)], RATE, 0)
    assert [mix.events for mix in mixes] == [None] * 2 * mixing.COPY_COUNT
    for mix in mixes:
        assert mix.seconds == pytest.approx(3 if "b" in mix.tags else 60, rel=0.2)


def test_snr_and_gain_are_applied():
    mix = make_mixtures(
        [make_example(make_beeps(2, (0, 2)), ["a"])], [make_background(9)], RATE, 0
    )[0].audio
    samples, _ = replace(mix, snr_db=6, gain_db=-20).render()
    background_only, with_beep = (
        samples[: RATE // 5],
        samples[round((mix.padding_seconds + 0.5) * RATE) :][:RATE],
    )
    assert 10 * np.log10(with_beep.var() / background_only.var() - 1) == pytest.approx(6, abs=0.3)
    assert samples.std() == pytest.approx(0.001 / np.sqrt(2), rel=0.02)


def test_work_and_memory_are_bounded(monkeypatch):
    monkeypatch.setattr(mixing, "MAX_MIXTURES_PER_CLASS", 10)
    monkeypatch.setattr(mixing, "MAX_HELD_SAMPLES", 2 * 8 * RATE)
    clips = [make_example(make_beeps(0.2, (0, 1)), ["a"], index=i) for i in range(40)]
    mixes = make_mixtures(clips, [make_background(100), make_background(100)], RATE, 0)
    assert len(mixes) == len({mix.index for mix in mixes}) == 10
    assert len({id(mix.audio.background) for mix in mixes}) == 2


def test_seed_determines_the_mixtures():
    def render_first_mixture(seed):
        mixes = make_mixtures(
            [make_example(make_beeps(1, (0, 1)), ["a"])], [make_background(3)], RATE, seed
        )
        return mixes[0].audio.render()[0].tobytes()

    assert render_first_mixture(1) == render_first_mixture(1) != render_first_mixture(2)


def test_silence_is_never_mixed():
    clips = [
        make_example(np.zeros(RATE), ["a"]),
        make_example([np.nan], ["a"]),
        make_example(make_beeps(1, (0, 1))),
    ]
    mixes = make_mixtures(clips, [make_background(1, 0), make_background(1)], RATE, 0)
    assert [(mix.tags, mix.audio.background.any()) for mix in mixes] == [
        (set(), True)
    ] * mixing.COPY_COUNT
    with pytest.raises(InputError, match="digital silence"):
        make_mixtures(clips, [make_background(1, 0)], RATE, 0)
