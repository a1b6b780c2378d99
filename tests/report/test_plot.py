import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle, StepPatch

import aedfast
from aedfast.report.plot import compute_spectrogram
from tests.report.conftest import NAMES


def get_curves(ax):
    return [patch.get_data() for patch in ax.patches if isinstance(patch, StepPatch)]


def test_lanes_show_scores_and_events(scene):
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    path, events = scene.paths[0], scene.events[0]
    timeline = scene.detector.timeline(path)
    ax = timeline.plot(path, events=events)
    ax.figure.savefig(io.BytesIO(), format="png")  # "$x^$" would fail as mathematics
    pyplot.close(ax.figure)
    assert [label.get_text() for label in ax.get_yticklabels()[:3]] == sorted(NAMES.values())
    assert ax.images[0].get_extent()[:2] == [0, 10]
    levels = [line.get_ydata()[0] % 1 / 0.86 for line in ax.lines if line.get_ls() == "--"]
    classes = scene.detector.describe()["classes"]
    assert levels == pytest.approx([item["event_threshold"] for item in classes])
    assert sum(len(bars.get_paths()) for bars in ax.collections) == len(events) > 0
    for (values, edges, base), scores in zip(get_curves(ax), timeline.scores.T, strict=True):
        np.testing.assert_allclose(values - base, 0.86 * scores, atol=1e-6)
        np.testing.assert_array_equal(edges[:-1], timeline.onsets)


def test_event_box_contains_tone():
    time = np.arange(4 * 8000) / 8000
    recording = np.sin(2000 * np.pi * time) * (np.abs(time - 2) < 0.5), 8000
    timeline = aedfast.Timeline(np.arange(4.0), np.arange(1.0, 5), np.ones((4, 1), "f4"), ("a",))
    events = [aedfast.Event(1.5, 2.5, "a", 1, 900, 1100), aedfast.Event(3, 4, "a")]
    ax = timeline.plot(recording, events=events, ax=Figure().subplots())
    (box,) = (patch.get_bbox() for patch in ax.patches if isinstance(patch, Rectangle))
    intensities, (*_, bottom, top) = ax.images[0].get_array(), ax.images[0].get_extent()
    tone = bottom + (top - bottom) * (intensities.mean(1).argmax() + 0.5) / len(intensities)
    assert (box.x0, box.x1) == (1.5, 2.5)
    assert tone - 0.2 < box.y0 < tone < box.y1 < tone + 0.2


def test_long_timeline_keeps_peaks_and_top_classes():
    onsets, scores = np.arange(100_000) / 2, np.zeros((100_000, 12), np.float32)
    scores[54_321, 11] = 1
    timeline = aedfast.Timeline(onsets, onsets + 0.5, scores, tuple("abcdefghijkl"))
    assert len(get_curves(timeline.plot(ax=Figure().subplots()))) == 10
    ((values, edges, _),) = get_curves(timeline.plot(classes=["L"], ax=Figure().subplots()))
    assert len(values) <= 2000
    assert edges[values.argmax()] <= onsets[54_321] < edges[values.argmax() + 1]
    with pytest.raises(aedfast.InputError, match="no class 'emu'"):
        timeline.plot(classes=["emu"], ax=Figure().subplots())


@pytest.mark.parametrize(("rate", "kilohertz"), [(8000, 1), (44_100, 4), (250_000, 64)])
def test_spectrogram_locates_short_tone(rate, kilohertz):
    time = np.arange(8 * rate) / rate
    samples = np.sin(2000 * np.pi * kilohertz * time) * (np.abs(time - 6.1) < 0.02)
    intensities, ticks = compute_spectrogram((samples, rate), 8, rate, 40)
    band, column = np.unravel_index(intensities.argmax(), intensities.shape)
    assert column == 30
    heights = {text: height for height, text in ticks}
    assert (band + 0.5) / len(intensities) == pytest.approx(heights[str(kilohertz)], abs=0.01)


@pytest.mark.parametrize("frequency_range", [(600, 1400), (0, 1500), (950, 1050)])
def test_ranges_zoom_and_show_threshold_and_reference(frequency_range):
    time = np.arange(8 * 16_000) / 16_000
    recording = np.sin(2000 * np.pi * time) * (np.abs(time - 5.5) < 0.25), 16_000
    scores = np.ones((8, 1), "f4")
    timeline = aedfast.Timeline(np.arange(8.0), np.arange(1.0, 9), scores, ("a",), np.array([0.25]))
    reference = [aedfast.Event(5.25, 5.75, "A"), aedfast.Event(0, 1, "a")]
    ranges = {"time_range": (4, 99), "frequency_range": frequency_range}
    ax = timeline.plot(recording, reference=reference, ax=Figure().subplots(), **ranges)
    intensities, (start, stop, bottom, top) = ax.images[0].get_array(), ax.images[0].get_extent()
    assert ax.get_xlim() == (start, stop) == (4, 8)
    loud_times = 4 + 4 * np.flatnonzero(intensities.max(0) > 0.9) / intensities.shape[1]
    assert loud_times[[0, -1]] == pytest.approx([5.25, 5.75], abs=0.05)
    n_bands = len(intensities)
    tone = bottom + (top - bottom) * (intensities.mean(1).argmax() + 0.5) / n_bands
    heights = {label.get_text(): label.get_position()[1] for label in ax.get_yticklabels()}
    assert heights["1 kHz"] == pytest.approx(tone, abs=(top - bottom) / n_bands)
    assert [line.get_ydata()[0] for line in ax.lines if line.get_ls() == "--"] == [0.86 * 0.25]
    (bar,) = (path for bars in ax.collections for path in bars.get_paths())
    assert [*bar.get_extents().intervalx] == [5.25, 5.75]


@pytest.mark.parametrize(
    "options", [{"time_range": (3, 1)}, {"time_range": (9, 10)}, {"frequency_range": (0, 100)}]
)
def test_invalid_range_raises_input_error(options):
    timeline = aedfast.Timeline(np.arange(4.0), np.arange(1.0, 5), np.ones((4, 1), "f4"), ("a",))
    with pytest.raises(aedfast.InputError, match=next(iter(options))):
        timeline.plot(**options)
