"""Trains the network that tells, every 20 ms, whether a frame lies in an event of each class.

It is an ensemble of small networks that share each batch. Every member leaves out one fold of the
audio, so one run also gives out-of-fold outputs for all of it. Their mean is again one network.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aedfast._core import _snr
from aedfast._core._filterbank import BLOCK_FRAMES
from aedfast._utils.linear import Linear
from aedfast._utils.numerics import expit
from aedfast._utils.threads import limit_blas_threads, map_jobs
from aedfast.detection.localizer.parameters import NETWORK_RADIUS, PAIRS_PER_STEP, FrameNetwork
from aedfast.mil.solvers.adam import Adam
from aedfast.training.localizer.annotations import AnnotatedFrames, DurationStatistics, is_inside
from aedfast.types import Float32, Int64

MEMBER_COUNT, UNIT_COUNT = 4, 32
# In frame pairs: the pair itself, and cells of 20, 60, 160 and 440 ms on each side.
CELL_BOUNDS = np.array([-34, -12, -4, -1, 0, 1, 2, 5, 13, 35])
STEP_COUNT, BATCH_SIZE = 400, 192
HIDDEN_STEP_SIZE, OUTPUT_STEP_SIZE = 0.04, 0.02
INPUT_NOISE_STD = 0.5
# Training frames that are drawn inside events, near their boundaries, at high scores, and anywhere.
FRAME_COUNTS = (8000, 6000, 5400, 600)
NEAR_FRAMES, HIGH_LOGIT = 50, -2.0
EASY_NEGATIVE_WEIGHT = 0.02  # For a frame that is neither near an event nor has a high score.


class TrainingFrames(NamedTuple):
    """A weight is zero where a class is unknown."""

    cells: Float32
    targets: Float32
    weights: Float32
    folds: Int64


def sample_training_frames(
    parts: Sequence[AnnotatedFrames],
    durations: dict[int, DurationStatistics],
    rng: np.random.Generator,
) -> TrainingFrames:
    """Draw frames, favouring events and hard negatives. The parts' scores are relative logits."""
    columns = list(durations)
    starts = np.cumsum([0, *(len(part.scores) * BLOCK_FRAMES for part in parts)])
    annotations = np.vstack(
        [part.annotations + np.array([0, s, s]) for part, s in zip(parts, starts, strict=False)]
    )
    classes, onsets, offsets = annotations[np.isin(annotations[:, 0], columns)].T
    class_weights = np.array([durations[column].total ** -0.5 for column in classes.tolist()])
    is_known = np.concatenate([part.is_known[:, columns] for part in parts])
    is_high = is_known & (np.concatenate([part.scores[:, columns] for part in parts]) > HIGH_LOGIT)
    steps = np.arange(len(is_known))[:, np.newaxis] * BLOCK_FRAMES + [0, BLOCK_FRAMES]
    boundaries = np.r_[onsets, offsets][:, np.newaxis] + [-NEAR_FRAMES, NEAR_FRAMES]
    strata = [
        (np.c_[onsets, offsets], (offsets - onsets) * class_weights),
        (boundaries, np.tile(class_weights, 2)),
        (steps, is_high.any(1) + 1e-9),
        (steps, is_known.any(1) + 1e-9),
    ]
    draws = [
        rng.integers(*spans[rng.choice(len(spans), count, p=weights / weights.sum())].T)
        for (spans, weights), count in zip(strata, FRAME_COUNTS, strict=True)
    ]
    frames = np.sort(np.concatenate(draws).clip(0, starts[-1] - 1))
    groups = np.split(frames, frames.searchsorted(starts[1:-1]))
    jobs = [
        (p, group - s) for p, group, s in zip(parts, groups, starts, strict=False) if len(group)
    ]
    results = map_jobs(lambda job: _extract_frames(*job, durations), jobs)
    return TrainingFrames(*map(np.concatenate, zip(*results, strict=True)))


def _extract_frames(
    part: AnnotatedFrames, frames: Int64, durations: dict[int, DurationStatistics]
) -> TrainingFrames:
    centres, columns = frames // 2, list(durations)
    steps, is_used = centres // PAIRS_PER_STEP, np.zeros(len(part.scores), bool)
    for step in np.unique(steps).tolist():
        is_used[max(0, step - NETWORK_RADIUS) : step + 1 + NETWORK_RADIUS] = True
    pairs = _snr.compute_pair_snr(
        part.frames, _snr.estimate_noise_floor(part.frames, is_used), is_used
    )
    is_hard = part.scores[steps][:, columns] > HIGH_LOGIT
    targets = np.zeros(is_hard.shape, np.float32)
    for output, column in enumerate(columns):
        if part.is_tagged[column] and len(spans := part.get_spans(column)):
            pair_frames = 2 * centres + np.arange(2)[:, np.newaxis]
            targets[:, output] = durations[column].compute_targets(spans, pair_frames).mean(0)
            is_hard[:, output] |= is_inside(spans, 2 * centres, NEAR_FRAMES)
    weights = part.is_known[steps][:, columns] * np.where(is_hard, 1, EASY_NEGATIVE_WEIGHT)
    cells = _snr.pool_cells(pairs, centres, CELL_BOUNDS)
    return TrainingFrames(
        cells, targets, weights.astype(np.float32), np.full(len(steps), part.fold)
    )


def compute_gradients(
    hidden: NDArray[Any],
    output: NDArray[Any],
    inputs: NDArray[Any],
    targets: NDArray[Any],
    weights: NDArray[Any],
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the gradients of the weighted cross-entropy by ``hidden`` and by ``output``.

    ``hidden`` is (inputs, members * units) and ``output`` (members, units + 1, classes), with the
    biases last. ``inputs`` ends in a column of ones. ``weights`` is (members, batch, classes).
    """
    activations = inputs @ hidden
    units = np.ones((MEMBER_COUNT, len(inputs), output.shape[1]), inputs.dtype)
    units[..., :-1] = _split_members(np.maximum(activations, 0))
    errors = (expit(units @ output) - targets) * weights
    unit_errors = _join_members(errors @ output[:, :-1].transpose(0, 2, 1)) * (activations > 0)
    return inputs.T @ unit_errors, units.transpose(0, 2, 1) @ errors


def train_ensemble(frames: TrainingFrames, rng: np.random.Generator) -> list[FrameNetwork]:
    """Return the members, with weights averaged over the later steps. Member k omits fold k."""
    cells, class_count = frames.cells, frames.targets.shape[1]
    mean, std = cells.mean(), max(cells.std(), np.float32(1e-3))
    input_count, hidden_count = cells.shape[1], MEMBER_COUNT * UNIT_COUNT
    initial = rng.standard_normal((input_count + 1, hidden_count), np.float32)
    hidden = Adam(initial / np.float32(input_count**0.5), HIDDEN_STEP_SIZE)
    output = Adam(
        np.zeros((UNIT_COUNT + 1, MEMBER_COUNT * class_count), np.float32), OUTPUT_STEP_SIZE
    )
    # One more output is added to all classes, and learns what they share, such as syllable ends.
    shared = Adam(np.zeros((UNIT_COUNT + 1, MEMBER_COUNT), np.float32), OUTPUT_STEP_SIZE)
    # Batches take slices of this, which is cheaper than drawing new values.
    noise = rng.standard_normal((5 * BATCH_SIZE, input_count), np.float32) * np.float32(
        INPUT_NOISE_STD
    )
    noise -= mean / std
    inputs = np.ones((BATCH_SIZE, input_count + 1), np.float32)
    totals = [np.zeros_like(_split_members(layer.parameters)) for layer in (hidden, output)]
    with limit_blas_threads():
        for step in range(STEP_COUNT):
            rows = rng.integers(len(cells), size=BATCH_SIZE)
            draws = slice(start := rng.integers(len(noise) - BATCH_SIZE), start + BATCH_SIZE)
            np.add(cells[rows] / std, noise[draws], out=inputs[:, :-1])
            heads = _split_members(output.parameters) + _split_members(shared.parameters)
            is_trained = frames.folds[rows] != np.arange(MEMBER_COUNT)[:, np.newaxis]
            weights = frames.weights[rows] * is_trained[..., np.newaxis]
            hidden_gradient, output_gradient = compute_gradients(
                hidden.parameters, heads, inputs, frames.targets[rows], weights
            )
            hidden.apply_gradient(hidden_gradient)
            output.apply_gradient(_join_members(output_gradient))
            shared.apply_gradient(output_gradient.sum(2).T.copy())
            if step >= STEP_COUNT // 2:
                totals[0] += _split_members(hidden.parameters)
                totals[1] += heads
    return [
        FrameNetwork(
            CELL_BOUNDS,
            Linear.from_arrays(first[:-1].T / std, first[-1] - first[:-1].sum(0) * mean / std),
            Linear.from_arrays(second[:-1].T, second[-1]),
        )
        for first, second in zip(*(total / (STEP_COUNT // 2) for total in totals), strict=True)
    ]


def _split_members(columns: NDArray[Any]) -> NDArray[Any]:
    return columns.reshape(len(columns), MEMBER_COUNT, -1).transpose(1, 0, 2)


def _join_members(members: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(members.transpose(1, 0, 2)).reshape(members.shape[1], -1)


def average_networks(members: Sequence[FrameNetwork]) -> FrameNetwork:
    hidden, output = [member.hidden for member in members], [member.output for member in members]
    return FrameNetwork(
        CELL_BOUNDS,
        Linear.from_arrays(
            np.vstack([h.weights for h in hidden]), np.hstack([h.biases for h in hidden])
        ),
        Linear.from_arrays(
            np.hstack([layer.weights for layer in output]) / len(members),
            np.mean([layer.biases for layer in output], 0),
        ),
        members[0].stride,
    )
