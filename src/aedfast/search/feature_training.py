"""Unsupervised training of an index's features, on a sample of the archive of bounded size.

The source features are projected by linear discriminant analysis: a direction is kept, and weighs
more, if it varies over the archive but little within one sound. Within-sound variation is
estimated from successive steps of a recording, and from augmented copies of its audio.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from aedfast._parallel.mapping import Progress, map_recordings
from aedfast._utils.linear import Linear
from aedfast._utils.numerics import fit_randomized_pca, fit_spherical_kmeans, normalize_rows
from aedfast._utils.threads import limit_blas_threads
from aedfast.audio.reader import iter_intervals
from aedfast.exceptions import AudioError, InputError
from aedfast.features.base import FeatureConfig, SegmentFeatureExtractor
from aedfast.features.custom import CustomFeatureConfig, FeatureFunction
from aedfast.features.filterbank.learning import FilterBankConfig
from aedfast.features.fitting import AnalysisSettings, FeatureTrainer, InputRecording
from aedfast.features.projection import (
    VECTOR_WIDTH,
    ProjectedFeatures,
    average_steps,
    compute_centroid_similarity,
)
from aedfast.features.segments import extract_segment_batch
from aedfast.types import Float32, Float64, Interval, Mask, Recording

STEP_SECONDS = 0.48
EXCERPT_COUNT, EXCERPT_STEPS = 1000, 10
MAX_TRAINING_SECONDS = EXCERPT_COUNT * EXCERPT_STEPS * STEP_SECONDS
# The source features need little variety, and read whole recordings. Both minimums apply.
MIN_SOURCE_RECORDINGS, MIN_SOURCE_SECONDS = 32, 1800

AUGMENTATION_PERIOD = 3  # one excerpt in this many is augmented
MAX_LOG_SPEED = 0.15
EQUALIZER_STD_DB, EQUALIZER_OCTAVES = 5.0, 7  # one random gain per octave

DISCRIMINANT_COUNT = 192  # the other values of a vector embed its similarity to the centroids
PCA_COMPONENT_COUNT = 512  # the discriminants lie in this subspace
LAG_STEPS = (1, 2)
AUGMENTATION_WEIGHT = 2.0  # in the within-sound scatter, where each lag weighs 1
RIDGE = 0.0025  # added to each within-sound variance; those of one lag sum to 1
RIDGE_ROW_COUNT = 2500  # a sample with fewer rows gets a larger ridge
MAX_CENTROIDS, MIN_ROWS_PER_CENTROID, KMEANS_ITERATIONS = 512, 4, 5
MIN_CENTROID_SIMILARITY = 0.17  # a lower cosine counts as 0
MAX_FIT_ROWS = 6000  # for the PCA and k-means


class ExcerptRows(NamedTuple):
    """An excerpt's non-silent rows, and the change that augmentation made to some of them."""

    rows: Float32
    differences: Float32


def make_feature_config(
    function: FeatureFunction | None, options: Mapping[str, Any]
) -> FeatureConfig:
    """Return the configuration of the default features, or of ``function``, with ``options``."""
    config = (
        FilterBankConfig(surround_seconds=0)
        if function is None
        else CustomFeatureConfig(function, hop_seconds=STEP_SECONDS)
    )
    names = [field.name for field in fields(config) if field.name != "features"]
    if unknown := sorted(options.keys() - names):
        raise InputError(
            f"{unknown[0]} does not apply to this index; its options are sample_rate, fmin, fmax, "
            f"random_state, {', '.join(names)}"
        )
    return replace(config, **options)


def train_index_features(
    recordings: Sequence[Recording],
    config: FeatureConfig,
    band: AnalysisSettings,
    seed: int,
    progress: Progress | None,
) -> tuple[ProjectedFeatures, float]:
    """Return the features, and the total duration of the recordings that were sampled.

    Unreadable recordings are skipped here, and reported when they are indexed.
    """
    rng = np.random.default_rng(seed)
    shuffled = [recordings[index] for index in rng.permutation(len(recordings))]
    opened = _open_sample(shuffled, progress)
    durations = [recording.seconds for recording in opened]
    count = max(MIN_SOURCE_RECORDINGS, int(np.cumsum(durations).searchsorted(MIN_SOURCE_SECONDS)))
    extractor = band.create_frame_extractor(config, opened)
    source = FeatureTrainer(progress=progress).fit_features(config, extractor, opened[:count], rng)

    stride = max(1, round(STEP_SECONDS / source.step_seconds))
    excerpts = _draw_excerpts(durations, EXCERPT_STEPS * stride * source.step_seconds, rng)
    seeds = [int(rng.integers(2**63)) for _ in opened]
    jobs = [
        (recording.audio, intervals, job_seed)
        for recording, intervals, job_seed in zip(opened, excerpts, seeds, strict=True)
        if intervals
    ]
    encode = partial(_encode_excerpts, source, stride)
    results = list(map_recordings(encode, jobs, "Learning", progress))
    sample = [excerpt for result in results if isinstance(result, list) for excerpt in result]
    if not sample:
        failure = next((result for result in results if isinstance(result, AudioError)), None)
        raise failure or InputError("the recordings hold nothing but digital silence")
    with limit_blas_threads():
        return _fit_projection(source, stride, sample, rng), sum(durations)


def _open_sample(
    recordings: Sequence[Recording], progress: Progress | None
) -> list[InputRecording]:
    """Return the readable recordings of the first batch of ``EXCERPT_COUNT`` that has any."""
    failures: dict[int, AudioError] = {}
    trainer = FeatureTrainer(progress=progress, on_error=failures.__setitem__)
    for start in range(0, len(recordings), EXCERPT_COUNT):
        with suppress(InputError):
            return trainer.probe_recordings(
                [*map(InputRecording, recordings[start : start + EXCERPT_COUNT])]
            )
    raise InputError(f"none of the recordings can be read, such as {failures[-1]}")


def _draw_excerpts(
    durations: Sequence[float], excerpt_seconds: float, rng: np.random.Generator
) -> list[list[Interval]]:
    """Return each recording's excerpts, drawn uniformly from all the audio."""
    counts = np.maximum(1, np.round(np.divide(durations, excerpt_seconds))).astype(np.int64)
    stops = np.cumsum(counts)
    drawn = np.sort(rng.choice(stops[-1], min(stops[-1], EXCERPT_COUNT), replace=False))
    excerpts = []
    by_recording = np.split(drawn, drawn.searchsorted(stops[:-1]))
    for indices, start in zip(by_recording, stops - counts, strict=True):
        onsets = ((indices - start) * excerpt_seconds).tolist()
        excerpts.append([(onset, onset + excerpt_seconds) for onset in onsets])
    return excerpts


def _encode_samples(
    source: SegmentFeatureExtractor, stride: int, samples: Float32
) -> tuple[Float32, Mask]:
    (rows,), (is_non_silent,) = extract_segment_batch(
        source, source.frame_extractor.transform_batch([samples])
    )
    starts = np.arange(0, len(rows), stride)
    return average_steps(rows, stride), np.logical_or.reduceat(is_non_silent, starts)


def _encode_excerpts(
    source: SegmentFeatureExtractor, stride: int, job: tuple[Recording, Sequence[Interval], int]
) -> list[ExcerptRows]:
    recording, intervals, seed = job
    rng, excerpts = np.random.default_rng(seed), []
    for _, samples in iter_intervals(recording, intervals, source.frame_extractor.sample_rate):
        if not samples.any():
            continue
        rows, is_non_silent = _encode_samples(source, stride, samples)
        differences = rows[:0]
        if rng.integers(AUGMENTATION_PERIOD) == 0:
            augmented_samples, speed = _augment_samples(samples, rng)
            augmented, _ = _encode_samples(source, stride, augmented_samples)
            # Each augmented step is compared with the original, interpolated at the same moment.
            positions = ((np.arange(len(augmented)) + 0.5) * speed - 0.5).clip(0, len(rows) - 1)
            before, after = np.floor(positions).astype(int), np.ceil(positions).astype(int)
            fractions = (positions - before).astype(np.float32)[:, np.newaxis]
            differences = augmented - rows[before] - fractions * (rows[after] - rows[before])
            differences = differences[is_non_silent[before] & is_non_silent[after]]
        if is_non_silent.any():
            excerpts.append(ExcerptRows(rows[is_non_silent], differences))
    return excerpts


def _augment_samples(samples: Float32, rng: np.random.Generator) -> tuple[Float32, float]:
    """Return the samples at a random speed and through a random equaliser, and that speed."""
    # Both lengths are a small number times a power of two, which keeps the FFTs fast.
    block_size = 1 << max(0, len(samples).bit_length() - 6)
    input_blocks = math.ceil(len(samples) / block_size)
    output_blocks = max(1, round(input_blocks * np.exp(rng.uniform(-MAX_LOG_SPEED, MAX_LOG_SPEED))))
    spectrum = np.fft.rfft(samples, input_blocks * block_size)
    octaves = np.log2(len(spectrum) / np.arange(1, len(spectrum) + 1))
    gains = 10 ** (rng.normal(0, EQUALIZER_STD_DB, EQUALIZER_OCTAVES) / 20)
    spectrum *= np.interp(octaves, np.arange(EQUALIZER_OCTAVES), gains).astype(np.float32)
    augmented = np.fft.irfft(spectrum, output_blocks * block_size).astype(np.float32)
    return augmented, input_blocks / output_blocks


def _fit_projection(
    source: SegmentFeatureExtractor,
    stride: int,
    sample: Sequence[ExcerptRows],
    rng: np.random.Generator,
) -> ProjectedFeatures:
    rows = np.concatenate([excerpt.rows for excerpt in sample])
    subset = np.sort(rng.permutation(len(rows))[:MAX_FIT_ROWS])
    excerpt_ids = np.repeat(np.arange(len(sample)), [len(excerpt.rows) for excerpt in sample])
    mean = rows.mean(0)
    rows -= mean
    axes = _fit_standardized_pca(rows[subset], rng)
    pca = Linear.from_arrays(axes.T, np.zeros(axes.shape[1]))
    reduced = pca(rows)

    within = RIDGE * max(1, RIDGE_ROW_COUNT / len(rows)) ** 2 * np.eye(axes.shape[1])
    for lag in LAG_STEPS:
        is_same_excerpt = excerpt_ids[lag:] == excerpt_ids[:-lag]
        within += _compute_scatter((reduced[lag:] - reduced[:-lag])[is_same_excerpt])
    differences = [excerpt.differences for excerpt in sample if len(excerpt.differences)]
    within += AUGMENTATION_WEIGHT * _compute_scatter(pca.transform_bags(differences))
    discriminants = _compute_discriminants(_compute_scatter(reduced), within)
    directions = _rotate_randomly(discriminants, DISCRIMINANT_COUNT, rng)
    weights = (axes @ directions).T

    points = normalize_rows(reduced[subset] @ directions)
    centroid_count = min(MAX_CENTROIDS, 1 + len(points) // MIN_ROWS_PER_CENTROID)
    centres = fit_spherical_kmeans(points, centroid_count, KMEANS_ITERATIONS, rng, antipodal=False)
    centroids = Linear.from_arrays(centres, np.full(centroid_count, -MIN_CENTROID_SIMILARITY))
    embedding = _fit_embedding(compute_centroid_similarity(centroids, points), rng)
    projection = Linear.from_arrays(weights, -weights @ mean)
    return ProjectedFeatures.from_source(source, stride, projection, centroids, embedding)


def _compute_scatter(rows: Float32) -> Float64:
    """Return the matrix of second moments, scaled to a trace of 1."""
    moments = (rows.T @ rows).astype(np.float64)
    return moments / (np.trace(moments) or 1)


def _fit_standardized_pca(rows: Float32, rng: np.random.Generator) -> Float32:
    """Return the principal axes of centred ``rows`` as columns, scaled to standardise them."""
    variances = np.square(rows).mean(0)
    # Adding the mean variance keeps a nearly constant feature from being amplified.
    scales = (1 / np.sqrt(variances + (variances.mean() or 1))).astype(np.float32)
    return fit_randomized_pca(rows * scales, PCA_COMPONENT_COUNT, rng)[1] * scales[:, np.newaxis]


def _compute_discriminants(total: Float64, within: Float64) -> Float64:
    """Return the generalised eigenvectors, best first, scaled to a total variance below 1."""
    whitening = np.linalg.inv(np.linalg.cholesky(within))
    ratios, vectors = np.linalg.eigh(whitening @ total @ whitening.T)
    return np.asarray((whitening.T @ vectors / np.sqrt(1 + ratios))[:, ::-1])


def _rotate_randomly(columns: Float64, count: int, rng: np.random.Generator) -> Float32:
    """Mix the first ``count`` columns, so that one quantisation step suits all their variances."""
    rotation = np.linalg.qr(rng.standard_normal((count, count)))[0]
    return np.asarray(columns[:, :count] @ rotation[: columns.shape[1]], np.float32)


def _fit_embedding(similarities: Float32, rng: np.random.Generator) -> Linear:
    mean = similarities.mean(0)
    axes = np.linalg.eigh(_compute_scatter(similarities - mean))[1][:, ::-1]
    weights = _rotate_randomly(axes, VECTOR_WIDTH - DISCRIMINANT_COUNT, rng).T
    return Linear.from_arrays(weights, -weights @ mean)
