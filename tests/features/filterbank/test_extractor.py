from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from aedfast import InputError
from aedfast.features.filterbank.layers import FilterBankShape
from aedfast.features.filterbank.learning import FilterBankConfig
from tests.features.filterbank.test_norm_compressor import compute_reference_compression
from tests.features.filterbank.test_texture import compute_reference_texture

pytestmark = pytest.mark.kernel


def generate_frames(n_frames, n_mels=60, seed=0):
    """Return modulated energies with a wide dynamic range and an interval of digital silence."""
    rng = np.random.default_rng(seed)
    modulation = np.sin(np.arange(n_frames)[:, None] / 17 + np.arange(n_mels) / 5)
    frames = np.exp(rng.normal(3 * modulation - np.arange(n_mels) / 8, 1)).astype(np.float32)
    frames[100:190] = 0
    return frames


def fit_features(excerpts=None, **options):
    config = FilterBankConfig(**options)
    extractor = config.create_frame_extractor(16_000, None, None)
    return config.fit(
        extractor, excerpts or [generate_frames(9600, extractor.width)], np.random.default_rng(0)
    )


@pytest.fixture(scope="module")
def features():
    return fit_features()


def compute_rows(features, frames):
    return features.create_stream().push(frames, True)


def compute_reference_levels(normalizer, frames, n_blocks, block):
    emphasized = frames.astype(float) * normalizer.pre_emphasis
    means = np.array(
        [emphasized[start : start + block].mean() for start in range(0, len(frames), block)]
    )
    emphasized, out = np.pad(emphasized, ((0, 24), (0, 0)), "symmetric"), []

    def compute_moving_average(values, b, before, after):
        weights = np.interp(np.arange(len(means)) - b, [-before - 1, 0, after + 1], [0, 1, 0])
        return np.average(values, weights=weights * (means > 0)) if weights @ means else np.inf

    for b in range(n_blocks):
        max_level = normalizer.cap_ratio * compute_moving_average(
            means, b, normalizer.cap_radius, normalizer.cap_radius
        )
        level = compute_moving_average(
            np.minimum(means, max_level), b, normalizer.past_blocks, normalizer.future_blocks
        )
        ratios = emphasized[block * b : block * (b + 1)] / level
        out.append(
            (ratios + normalizer.floor) ** normalizer.exponent
            - normalizer.floor**normalizer.exponent
        )
    return np.concatenate(out) / normalizer.exponent


def compute_reference_energies(bank: FilterBankShape, weights, inhibition, levels):
    """Return (blocks, zones, 64)."""
    padded = np.pad(levels, ((24, 24), (0, 0)), "symmetric")
    energies = []
    for time in range(24, 24 + len(levels), bank.stride):
        start = time - bank.n_times // 2 * bank.cell_frames
        cells = padded[start : start + bank.n_times * bank.cell_frames]
        cells = cells.reshape(bank.n_times, bank.cell_frames, -1, bank.cell_bands).mean((1, 3))
        n = cells.shape[1] - bank.n_bands + 1
        responses = np.array([cells[:, f : f + bank.n_bands].ravel() for f in range(n)]) @ weights
        threshold = inhibition * np.abs(responses).mean(1, keepdims=True)
        squares = np.maximum(np.hstack([responses, -responses]) - threshold, 0) ** 2
        is_evaluated = (np.arange(n) + time % 24 // bank.stride) % 2 == 0
        both = np.column_stack([squares, np.ones(n)]) * is_evaluated[:, None]
        zones = np.split(both, np.arange(1, bank.n_zones) * n // bank.n_zones)
        energies.append([zone.sum(0) for zone in zones])
    sums = np.reshape(energies, (-1, 24 // bank.stride, bank.n_zones, 65)).sum(1)
    return sums[..., :-1] / sums[..., -1:]


def compute_reference_branch(branch, inhibition, levels):
    weights = np.split(branch.weights, np.cumsum([bank.n_taps for bank in branch.banks])[:-1])
    pairs = zip(branch.banks, weights, strict=True)
    return np.hstack([compute_reference_energies(*pair, inhibition, levels) for pair in pairs])


def compute_reference_row(pooling, energies, pairs, step):
    blocks = np.arange(len(pooling.window)) + step - len(pooling.window) // 2
    inside = (blocks >= 0) & (blocks < len(energies))
    blocks, weights = blocks[inside], pooling.window[inside] / pooling.window[inside].sum()
    zones = np.tensordot(weights, energies[blocks], 1)
    groups = np.array([g.mean(0) for g in np.split(zones, np.cumsum(pooling.group_sizes)[:-1])])
    shapes = np.log2(1 + groups / (pooling.mean_weight * groups.mean(1) + pooling.floors)[:, None])
    mean, square = (weights @ (pairs[blocks] ** power).mean(1) for power in (1, 2))
    bands = [mean, np.log2(square - mean**2 + 0.05), pairs[blocks].max((0, 1))]
    return np.concatenate([shapes.ravel(), *bands, np.log2(groups.mean(1) + pooling.floors)])


@pytest.mark.parametrize(
    ("n_frames", "options"),
    [
        *((n_frames, {}) for n_frames in (1, 13, 25, 38, 1700)),
        (300, {"n_mels": 26, "segment_seconds": 0.7, "fine_seconds": 0}),
        (300, {"surround_seconds": 3}),
    ],
)
def test_rows_match_reference(features, n_frames, options):
    features = replace(fit_features(**options) if options else features, is_quantized=False)
    frames = generate_frames(n_frames, features.frame_extractor.width, seed=1)
    n, n_mels = features.layout.count_segments(n_frames), options.get("n_mels", 40)
    levels = compute_reference_levels(features.normalizer, frames[:, :n_mels], n, 24)
    texture = compute_reference_texture(features.texture, levels, features.poolings[0].window)
    energies = compute_reference_branch(features, features.lateral_inhibition, levels)
    pairs = levels.reshape(n, 24, -1, 2).mean(3)
    expected = [
        np.concatenate([compute_reference_row(p, energies, pairs, step) for p in features.poolings])
        for step in range(n)
    ]
    if fine := features.narrowband:
        spectra = frames[: n_frames // 12 * 12, n_mels:].reshape(-1, 240)
        levels = compute_reference_levels(
            fine.normalizer, spectra if len(spectra) else np.zeros((1, 240)), n, 2
        )
        energies = compute_reference_branch(fine, features.lateral_inhibition, levels.repeat(12, 0))
        first = [
            compute_reference_row(fine.pooling, energies, pairs[..., :0], step) for step in range(n)
        ]
        expected = np.hstack([first, expected])
    expected = compute_reference_compression(
        features.norm_compressor, np.hstack([texture, expected])
    )
    assert_allclose(compute_rows(features, frames), expected, atol=2e-3)


def test_gain_cap_limits_effect_of_loud_neighbor(features):
    frames = generate_frames(1900)[192:]
    with_neighbor = frames.copy()
    with_neighbor[960:1080] *= 1e4
    uncapped = replace(features, normalizer=replace(features.normalizer, cap_ratio=0.0))
    changes = [
        np.linalg.norm(
            (compute_rows(extractor, with_neighbor) - compute_rows(extractor, frames))[52:60]
        )
        / np.linalg.norm(compute_rows(extractor, frames)[52:60])
        for extractor in (features, uncapped)
    ]
    assert changes[0] < min(0.25, changes[1] / 3)


@pytest.mark.parametrize("n_frames", [2, 24, 49, 1441, 1500])
@pytest.mark.parametrize("block", [1, 23, 24, 700])
def test_rows_are_independent_of_block_size(features, n_frames, block):
    frames, stream = generate_frames(n_frames), features.create_stream()
    parts = [
        stream.push(frames[start : start + block], False) for start in range(0, n_frames, block)
    ]
    parts.append(stream.push(frames[:0], True))
    assert_array_equal(np.concatenate(parts), compute_rows(features, frames))


def test_long_block_may_start_inside_narrowband_group(features):
    frames, stream = np.tile(generate_frames(1000), (300, 1)), features.create_stream().stages[0]
    parts = stream.push(frames[:1205], False), stream.push(frames[1205:], True)
    assert_array_equal(np.concatenate(parts), features.create_stream().stages[0].push(frames, True))


def test_row_latency_equals_lookahead(features):
    n_frames = features.layout.length - features.layout.margin + features.lookahead
    assert [
        len(features.create_stream().push(generate_frames(n_frames - i), False)) for i in (0, 1)
    ] == [
        1,
        0,
    ]


@pytest.mark.parametrize("decibels", [-120, -20, 20, 90])
def test_rows_are_invariant_to_gain(features, decibels):
    frames = generate_frames(600)
    louder = frames * np.float32(10 ** (decibels / 10))
    exact = replace(features, is_quantized=False)
    assert_allclose(compute_rows(exact, louder), compute_rows(exact, frames), atol=5e-4)
    # A level on a quantisation boundary may round in either direction.
    changes = abs(compute_rows(features, louder) - compute_rows(features, frames))
    assert changes.mean() < 5e-5
    assert changes.max() < 0.05


@pytest.mark.parametrize(
    "excerpt", [np.ones((1, 60), "f"), np.zeros((30, 60), "f"), generate_frames(3)]
)
def test_degenerate_training_excerpts_return_finite_rows(excerpt):
    features = fit_features([excerpt])
    for frames in (generate_frames(300), np.zeros((300, 60), np.float32)):
        assert np.isfinite(compute_rows(features, frames)).all()


def test_filters_match_training_pattern_orientation():
    ripple = np.exp(3 * np.sin(np.arange(40) * 2)) * np.ones((480, 1))
    noise = np.random.default_rng(0).uniform(0.8, 1.2, ripple.shape)
    over_time = []
    for frames in (ripple, np.exp(3 * np.sin(np.arange(480) * 2))[:, None] * np.ones(40)):
        features = fit_features([(frames * noise).astype(np.float32)], fine_seconds=0)
        assert_allclose(features.weights[:35].sum(0), 0, atol=1e-4)
        filters = features.weights[:35].reshape(5, 7, -1)
        over_time.append(filters.var(0).mean() / filters.var())
    assert over_time[0] < 0.1 < 0.5 < over_time[1]


@pytest.mark.parametrize(
    "option",
    [
        {"n_mels": 41},
        {"n_mels": 8},
        {"segment_seconds": 0},
        {"surround_seconds": 100},
        {"fine_seconds": -1},
    ],
)
def test_invalid_option_error_includes_option_name(option):
    with pytest.raises(InputError, match=next(iter(option))):
        FilterBankConfig(**option).create_frame_extractor(16_000, None, None)


def test_default_n_mels_increases_with_sample_rate():
    rates = (8000, 16_000, 44_100, 192_000)
    assert [
        FilterBankConfig().create_frame_extractor(rate, None, None).mel.width for rate in rates
    ] == [40, 40, 60, 64]


def test_inconsistent_fields_raise_input_error(features):
    for extractor_factory, message in (
        (lambda: replace(features, weights=features.weights[1:]), "weights.shape"),
        (lambda: replace(features, banks=()), "group_sizes"),
        (lambda: replace(features, poolings=()), "group_sizes"),
        (lambda: replace(features, narrowband=None), "narrowband"),
    ):
        with pytest.raises(InputError, match=message):
            extractor_factory()
    for fields in ((1, 5, 1, 5, 7, 4), (12, 12, 1, 7, 7, 4), (3, 2, 1, 5, 7, 4)):
        with pytest.raises(InputError, match="incompatible with blocks"):
            FilterBankShape(*fields)
    with pytest.raises(InputError, match="floors must be a vector of positive"):
        replace(features.poolings[0], floors=0 * features.poolings[0].floors)
