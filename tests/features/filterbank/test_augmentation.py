import numpy as np
import pytest

from aedfast.features.filterbank.augmentation import augment_frames
from aedfast.features.filterbank.learning import FilterBankConfig
from tests.sounds import RATE


@pytest.mark.parametrize("fine_seconds", [0, 0.2])
def test_augmentation_preserves_high_tone_band_and_relative_onset(fine_seconds):
    extractor = FilterBankConfig(fine_seconds=fine_seconds).create_frame_extractor(RATE, None, None)
    time = np.arange(4 * RATE)
    tone = np.sin(2 * np.pi * 3100 * time / RATE) * (time >= 3 * RATE)
    (frames,) = extractor.transform_batch([tone.astype(np.float32)])
    rng, lengths = np.random.default_rng(0), set()
    for _ in range(20):
        augmented = augment_frames(extractor, frames, rng)
        lengths.add(len(augmented))
        pairs = [(frames[:, :40], augmented[:, :40], 1)]
        pairs += (
            [(extractor.unpack_narrowband(frames), extractor.unpack_narrowband(augmented), 3)]
            if fine_seconds
            else []
        )
        for before, after, tolerance in pairs:
            assert abs(after.sum(0).argmax() - before.sum(0).argmax()) <= tolerance
            assert np.mean(after.sum(1) > after.sum(1).max() / 4) == pytest.approx(0.25, abs=0.05)
    assert 0.84 * 400 < min(lengths) < 0.95 * 400 < 1.05 * 400 < max(lengths) < 1.18 * 400


def test_low_tone_shifts_by_at_most_two_bands():
    extractor, rng = (
        FilterBankConfig(fine_seconds=0).create_frame_extractor(RATE, None, None),
        np.random.default_rng(0),
    )
    (frames,) = extractor.transform_batch(
        [np.sin(2 * np.pi * 600 * np.arange(RATE) / RATE).astype(np.float32)]
    )
    bands = {augment_frames(extractor, frames, rng).sum(0).argmax() for _ in range(60)}
    assert bands == set(frames.sum(0).argmax() + np.arange(-2, 3))


def test_single_frame_input_returns_one_group():
    extractor = FilterBankConfig().create_frame_extractor(RATE, None, None)
    augmented = augment_frames(
        extractor, np.ones((1, extractor.width), np.float32), np.random.default_rng(0)
    )
    assert augmented.shape == (12, extractor.width)
