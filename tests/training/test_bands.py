import numpy as np
import pytest
from scipy.signal import butter, sosfilt

import aedfast
from aedfast.cli.info import print_description
from tests.sounds import RATE, make_scene

pytestmark = pytest.mark.filterwarnings("ignore::aedfast.AedfastWarning")


def make_clip(seed, band=None, seconds=3):
    """Return faint noise, with a second of loud noise in ``band`` if it is given."""
    samples, _ = make_scene(seconds, [], seed)
    if band:
        noise = np.random.default_rng(seed).standard_normal(RATE) / 10
        samples[RATE : 2 * RATE] += sosfilt(butter(6, band, "band", fs=RATE, output="sos"), noise)
    return samples, RATE


def fit_clips(band, *, events=None, **options):
    clips = [make_clip(seed, band if seed < 6 else None) for seed in range(12)]
    detector = aedfast.Detector(n_synthetic=4, **options)
    return detector.fit(clips, [["call"]] * 6 + [[]] * 6, events=events)


def get_bands(detector):
    return [row["band_hz"] for row in detector.describe()["classes"]]


@pytest.fixture(scope="module")
def detector():
    return fit_clips((500, 800))


def test_band_is_learned_from_clips_and_printed(detector, capsys):
    ((low, high),) = get_bands(detector)
    assert 250 < low < 500 < 800 < high < 1300
    print_description(detector.describe())
    output = capsys.readouterr().out
    assert f"{low:.0f}-{high:.0f}" in output
    assert "AP holds only for audio like the training set" in output


def test_sound_outside_the_band_is_not_detected(detector):
    assert len(detector.detect(make_clip(20, (500, 800)))) == 1
    assert detector.detect(make_clip(20, (2500, 3300))) == []


def test_broadband_sound_keeps_the_whole_range():
    ((low, high),) = get_bands(fit_clips((20, 3900)))
    assert low < 100
    assert high == 3600


def test_boxes_give_the_band_and_the_options_override_it():
    events = [[aedfast.Event(1, 2, "call", low_hz=520, high_hz=1000)]] * 6 + [None] * 6
    assert get_bands(fit_clips((500, 800), events=events)) == [[400, 1300]]
    assert get_bands(fit_clips((500, 800), events=events, fmin=100, fmax=3000)) == [[100, 3000]]


def test_added_class_is_not_confined_to_the_existing_band():
    detector = fit_clips((500, 800))
    clips = [make_clip(seed, (2500, 3300) if seed < 36 else None) for seed in range(30, 42)]
    detector.fit(clips, [["trill"]] * 6 + [[]] * 6, add=True)
    assert get_bands(detector)[1][0] > 1500
    assert [event.label for event in detector.detect(make_clip(50, (2500, 3300)))] == ["trill"]
