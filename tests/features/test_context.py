from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aedfast import InputError
from aedfast.features.base import SegmentLayout
from aedfast.features.context import ContextConfig, compute_context_statistics
from tests.streams import push_blocks


@pytest.mark.kernel
@given(st.integers(1, 70), st.integers(1, 25), st.sampled_from([0, 0.3, 0.95]))
def test_context_statistics_exclude_silent_frames(n_frames, hop, silent_fraction):
    rng = np.random.default_rng(n_frames)
    frames = rng.normal(3000, 1, (n_frames, 79)).astype(np.float32)
    frames[rng.random(n_frames) < silent_fraction, 0] = -120
    centers = range(0, n_frames, hop)
    rows = compute_context_statistics(frames, -12, len(centers), SegmentLayout(25, hop, 0)).reshape(
        -1, 3, 79
    )
    for center, row in zip(centers, rows, strict=True):
        segment = frames[max(0, center - 12) : center + 13].astype(float)
        segment = segment[segment[:, 0] > -120]
        if len(segment):
            center_frame = frames[center] if frames[center, 0] > -120 else segment.mean(0)
            np.testing.assert_allclose(
                row, [center_frame, segment.mean(0), segment.std(0)], atol=5e-4
            )
        else:
            assert not row.any()


def test_contrast_equals_mean_standardized_over_surround():
    frames = np.random.default_rng(0).normal(0, 1, (200, 79)).astype(np.float32)
    frames[90:120] += 5
    frames[:, 7] = 3000
    rows = compute_context_statistics(frames, -12, 40, SegmentLayout(25, 5, 0), 30).reshape(
        -1, 3, 79
    )
    for center, row in zip(range(0, 200, 5), rows, strict=True):
        segment, surround = (
            frames[max(0, center - radius) : center + radius + 1] for radius in (12, 42)
        )
        contrast = (segment.mean(0) - surround.mean(0)) / (surround.std(0) + 1e-3)
        np.testing.assert_allclose(row, [contrast, segment.mean(0), segment.std(0)], atol=5e-4)


def test_surround_defaults_to_zero_unless_mixing():
    def get_radius(**options):
        return ContextConfig(**options).apply_mixing_defaults()._surround_radius

    assert (ContextConfig()._surround_radius, get_radius()) == (0, 62)
    assert get_radius(surround_seconds=0) == get_radius(front_end="baseline") == 0


@given(st.lists(st.integers(0, 400), max_size=6))
def test_contrast_is_independent_of_block_size(split_indices):
    features, _ = fit_features(surround_seconds=2)
    frames = np.random.default_rng(1).normal(0, 1, (400, 79)).astype(np.float32)
    blocks = push_blocks(features.create_stream(), np.split(frames, sorted(split_indices)))
    assert np.array_equal(np.concatenate(list(blocks)), features.create_stream().push(frames, True))


@cache
def fit_features(**options):
    rng, config = np.random.default_rng(0), ContextConfig(**options)
    extractor = config.create_frame_extractor(8000, None, None)
    envelope = np.repeat(rng.uniform(0.01, 0.3, 400), 800)
    frames = extractor.create_stream().push(
        (rng.standard_normal(len(envelope)) * envelope).astype("f4"), True
    )
    features = config.fit(extractor, [frames], rng)
    return features, features.create_stream().push(frames, True)


def test_default_config_returns_150_uncorrelated_components():
    features, rows = fit_features()
    assert (features.layout.length * features.frame_extractor.hop, features.step_seconds) == (
        4000,
        0.1,
    )
    assert features.projection.weights.shape == (150, 3 * 79)
    _, rows = fit_features(hop_seconds=0.02)
    np.testing.assert_allclose(np.corrcoef(rows[::5].T), np.eye(150), atol=0.02)
    assert (np.diff(rows[::5].var(0)) < 0.01).all()


def test_fractional_n_pca_keeps_requested_variance():
    all_variances, kept_variances = (
        fit_features(n_pca=n, hop_seconds=0.02)[1][::5].var(0) for n in (0, 0.9)
    )
    assert set(all_variances.round(1).tolist()) == {0, 1}
    assert kept_variances[:-1].sum() < 0.9 * all_variances.sum() < kept_variances.sum()


def test_baseline_returns_43_descriptors_per_half_second_window():
    features, rows = fit_features(front_end="baseline", cepstrum="plp")
    assert (features.frame_extractor.mel.window_length, features.step_seconds) == (4000, 0.25)
    assert features.frame_extractor.names[19:21] == ("plp_19", "delta_energy")
    assert rows.shape == (160, 43)
    np.testing.assert_allclose(rows.std(0), 1, atol=0.5)


@pytest.mark.parametrize(
    "options",
    [
        {"front_end": "x"},
        {"cepstrum": "x"},
        {"n_pca": 2.5},
        {"n_pca": -1},
        {"hop_seconds": 3},
        {"surround_seconds": 0.2},
        {"surround_seconds": 3, "front_end": "baseline"},
    ],
)
def test_invalid_option_error_includes_option_name(options):
    with pytest.raises(InputError, match=next(iter(options))):
        ContextConfig(**options).create_frame_extractor(16_000, None, None)
