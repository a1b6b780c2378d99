"""The event localizer's kernels against float64 NumPy references."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from aedfast._core import _segmenter, _snr
from aedfast._utils.linear import Linear
from aedfast.detection.localizer.parameters import FrameNetwork
from aedfast.training.localizer.fitting import LEVEL_RULE

pytestmark = pytest.mark.kernel

BLOCK_FRAMES = 24


def make_energies(n_frames, n_bands, seed=0):
    """Return bands of unequal level with bursts, as some columns of a wider array."""
    rng = np.random.default_rng(seed)
    frames = rng.exponential(size=(n_frames, n_bands + 3)) * np.geomspace(1, 1e-3, n_bands + 3)
    frames[np.arange(n_frames) % 170 < 40, n_bands // 3 :] *= 300
    return frames.astype(np.float32)[:, :n_bands]


def take_clipped(values, indices):
    return values[np.clip(indices, 0, len(values) - 1)].astype(np.float64)


def reference_noise_floor(frames, n_blocks):
    block_minima = []
    for block in range(-(-len(frames) // BLOCK_FRAMES)):
        starts = range(block * BLOCK_FRAMES, min((block + 1) * BLOCK_FRAMES, len(frames)), 6)
        quarters = [take_clipped(frames, t + np.arange(6)) for t in starts]
        means = [part.mean(0) for part in quarters if part[0].any() and part[-1].any()]
        block_minima.append(np.min(means, 0) if means else None)
    rows = []
    for block in range(n_blocks):
        window = [row for row in block_minima[max(0, block - 48) : block + 5] if row is not None]
        quartile = np.quantile(window, 0.25, axis=0, method="lower")
        rows.append(quartile + 1e-6 * quartile.mean())
    return np.array(rows)


def reference_block_snr(frames, noise_floor):
    cells = (
        take_clipped(frames, np.arange(len(noise_floor) * BLOCK_FRAMES))
        .reshape(len(noise_floor), 8, 3, -1)
        .mean(2)
    )
    decibels = 10 * np.log10(np.maximum(cells / noise_floor[:, np.newaxis], 1))
    return np.maximum(decibels - LEVEL_RULE["excess_floor"], 0).mean(1)


def reference_frame_features(frames, noise_floor, scores, step, profile, max_gap):
    context = slice(max(0, step - 4), step + 2)
    step_weights = np.exp(scores[context] - scores[context].max())
    weights = profile * (step_weights @ reference_block_snr(frames, noise_floor)[context] + 0.5)
    context_frames = take_clipped(
        frames, np.arange((step - 12) * BLOCK_FRAMES, (step + 4) * BLOCK_FRAMES)
    )
    activity = np.sqrt(context_frames / noise_floor[step]) @ weights / weights.sum()
    smoothing = [LEVEL_RULE["blur"], 1 - 2 * LEVEL_RULE["blur"], LEVEL_RULE["blur"]]
    level = 20 * np.log10(np.convolve(np.pad(activity, 1, "edge"), smoothing, "valid"))
    closing_radius, valley_radius, base, rows = (
        min(max_gap // 2, 25),
        min(4 * max_gap + 9, 200),
        LEVEL_RULE["base"],
        [],
    )
    for t in range(12 * BLOCK_FRAMES, 13 * BLOCK_FRAMES):
        closed = min(
            level[u - closing_radius : u + closing_radius + 1].max()
            for u in range(t - closing_radius, t + closing_radius + 1)
        )
        valley = max(0, level[t - valley_radius : t + min(valley_radius, 72) + 1].min())
        threshold = base + LEVEL_RULE["peak_fraction"] * (level.max() - base)
        threshold += LEVEL_RULE["valley_fraction"] * (valley - base)
        drops = level.max() - LEVEL_RULE["max_drop"], level.max() - LEVEL_RULE["min_drop"]
        before, after = activity[t - 30 : t].mean(), activity[t : t + 30].mean()
        middle = step + (t % BLOCK_FRAMES + 0.5) / BLOCK_FRAMES - 0.5
        rows.append(
            [
                level[t] + LEVEL_RULE["closing"] * (closed - level[t]) - np.clip(threshold, *drops),
                (after - before) / (after + before + 1),
                np.interp(middle, np.arange(len(scores)), scores),
                scores[max(0, step - 12) : step + 2].max(),
            ]
        )
    return np.transpose(rows)


@pytest.mark.parametrize(("n_frames", "n_bands"), [(1, 12), (100, 40), (1700, 37)])
def test_noise_floor_is_running_quartile_of_non_silent_blocks(n_frames, n_bands):
    frames, block_mask = (
        make_energies(n_frames, n_bands),
        np.arange(-(-n_frames // BLOCK_FRAMES)) % 7 != 3,
    )
    frames[303:700] = 0
    noise_floor = _snr.estimate_noise_floor(frames, block_mask)
    expected = reference_noise_floor(frames, len(block_mask))
    np.testing.assert_allclose(noise_floor[block_mask], expected[block_mask], rtol=1e-5)
    actual = _snr.compute_block_snr(frames, noise_floor, LEVEL_RULE["excess_floor"])
    np.testing.assert_allclose(actual, reference_block_snr(frames, noise_floor), atol=1e-3)


@pytest.mark.parametrize(("n_bands", "max_gap"), [(13, 0), (40, 2), (62, 49), (24, 5000)])
def test_frame_features_match_reference_for_any_step_range(n_bands, max_gap):
    rng, frames = np.random.default_rng(max_gap), make_energies(530, n_bands)
    scores, profile = (rng.uniform(0.1, 4, n).astype(np.float32) for n in (23, n_bands))
    noise_floor = _snr.estimate_noise_floor(frames, np.ones(23, bool))
    options = profile, max_gap, 0, np.array([*LEVEL_RULE.values()], np.float32)
    whole, single_step = (
        np.empty((4, 23 * BLOCK_FRAMES), np.float32),
        np.empty((4, BLOCK_FRAMES), np.float32),
    )
    _snr.compute_frame_features(frames, noise_floor, scores, 0, *options, whole)
    for step in (0, 1, 7, 17, 22):
        _snr.compute_frame_features(frames, noise_floor, scores, step, *options, single_step)
        np.testing.assert_array_equal(
            single_step, whole[:, step * BLOCK_FRAMES : (step + 1) * BLOCK_FRAMES]
        )
        expected = reference_frame_features(frames, noise_floor, scores, step, profile, max_gap)
        np.testing.assert_allclose(single_step, expected, atol=2e-3)
    with_skips, is_skipped = np.empty_like(whole), (scores < 2.5).repeat(BLOCK_FRAMES)
    _snr.compute_frame_features(
        frames, noise_floor, scores, 0, profile, max_gap, 2.5, options[-1], with_skips
    )
    whole[:2, is_skipped] = [[-np.inf], [0]]
    np.testing.assert_array_equal(with_skips, whole)


def test_cells_are_means_of_log_snr():
    frames, block_mask = make_energies(101, 21), np.ones(5, bool)
    noise_floor = _snr.estimate_noise_floor(frames, block_mask)
    pairs = (
        take_clipped(frames, np.arange(102)).reshape(51, 2, -1).mean(1)
        / noise_floor.repeat(12, 0)[:51]
    )
    padded = np.pad(np.log2(1 + pairs) - 1, ((40, 50), (0, 0)))
    centres, bounds = np.array([0, 3, 30, 59]), np.array([-34, -2, 0, 1, 20])
    actual = _snr.pool_cells(
        _snr.compute_pair_snr(frames, noise_floor, block_mask), centres, bounds
    )
    expected = [
        [padded[40 + centre + bounds[i] : 40 + centre + bounds[i + 1]].mean(0) for i in range(4)]
        for centre in centres
    ]
    np.testing.assert_allclose(actual, np.reshape(expected, (4, -1)), atol=1e-5)


def reference_intervals(evidence, edges, event_penalty):
    """Return the intervals with the maximum gain, by trying every last interval."""
    totals, best = np.r_[0, np.cumsum(evidence, dtype=float)], [(0.0, [])]
    for b in range(1, len(totals)):
        gains = totals[b] - totals[:b] + edges[:b] - edges[b] - event_penalty
        best.append(
            max([best[-1], *((best[a][0] + gains[a], [*best[a][1], (a, b)]) for a in range(b))])
        )
    return best[-1][1]


@example(seed=34, n=1, event_penalty=1.0, block_size=1)  # a strongly negative edge at frame 0
@given(st.integers(0, 2**32), st.integers(1, 90), st.floats(0.1, 8), st.integers(1, 40))
def test_boxes_match_reference_intervals_for_any_block_size(seed, n, event_penalty, block_size):
    rng = np.random.default_rng(seed)
    frame_features, weights = (
        rng.normal(0, 2, (5, n)).astype("f4"),
        rng.normal(0, 0.5, 5).astype("f4"),
    )
    level, edge, logit, _, network = frame_features.astype(np.float64)
    clipped_level = level.clip(-4, 1.5)
    terms = [
        np.minimum(clipped_level, (logit + 1).clip(-4)),
        clipped_level,
        logit.clip(-6, 6),
        network.clip(-6, 6),
    ]
    np.testing.assert_allclose(
        _segmenter.compute_evidence_terms(frame_features, -1).T, terms, atol=1e-6
    )
    evidence = (weights[:4] @ terms + weights[4]).clip(-4, 4)
    edges = np.append(0.5 * edge, -event_penalty / 2)  # no penalty at the recording's ends
    edges[0] = max(edges[0], event_penalty / 2)
    segmenter, boxes = (
        _segmenter.Segmenter(np.ones(3, "f4"), weights, -1, 0.5, event_penalty, 0, 500),
        [],
    )
    for first in range(0, n, block_size):
        block = frame_features[:, first : first + block_size]
        spectra = np.ones((n, 3), "f4"), np.ones((4, 3), "f4")
        boxes += segmenter.push(first, block, *spectra, 0, False, first + block_size >= n)
    assert [box[:2] for box in boxes] == reference_intervals(evidence, edges, event_penalty)
    for onset, offset, _, _, features in boxes:
        box_frames = frame_features[2:, onset:offset]
        expected = [*box_frames.mean(1), *box_frames.max(1), np.log(offset - onset)]
        np.testing.assert_allclose(features, expected, atol=1e-5)


@pytest.mark.parametrize("stride", [2, 3, 6])
def test_strided_network_repeats_output_of_middle_pair(stride):
    rng = np.random.default_rng(0)
    layers = (
        Linear.from_arrays(rng.normal(size=shape), np.zeros(shape[0])) for shape in [(5, 8), (2, 5)]
    )
    network = FrameNetwork(np.array([-3, 0, 2]), *layers)
    pairs, centres = rng.random((48, 4), np.float32), np.r_[0:12, 24:48]
    middles = np.arange(len(centres)) // stride * stride + stride // 2
    expected = network(pairs, centres)[middles]
    np.testing.assert_array_equal(replace(network, stride=stride)(pairs, centres), expected)
