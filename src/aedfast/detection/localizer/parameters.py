"""The event localizer's learned parameters, and the frame features that it computes with them.

The classifier scores steps of 0.24 s. The localizer turns those scores into boxes of 10 ms frames.
A *relative logit* is a step's log-odds minus the log-odds at which its class is tagged.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from aedfast._core import _segmenter, _snr
from aedfast._core._filterbank import BLOCK_FRAMES
from aedfast._serialization.base import SerializableModel
from aedfast._utils.linear import Linear
from aedfast.exceptions import InputError
from aedfast.types import Float32, Float64, Int64

# The rows of the frame features. _core's snr.h defines the first four.
LEVEL_ROW, EDGE_ROW, LOGIT_ROW, RECENT_LOGIT_ROW, NETWORK_ROW = range(5)
PAIRS_PER_STEP = BLOCK_FRAMES // 2  # A network's input is averaged over pairs of frames.
NETWORK_RADIUS = 3  # Steps of context on each side.
NETWORK_BATCH_SIZE = 192  # Rows of input that stay in the cache.
MAX_SHIFT_FRAMES = 20
END_TIMEOUT_FRAMES = 50  # An event ends once it has not been extended for this long.


@dataclass(frozen=True, eq=False)
class FrameNetwork(SerializableModel):
    """One hidden layer on each band's signal-to-noise ratio, averaged between ``bounds``.

    ``bounds`` are offsets in frame pairs. The network runs on one pair in every ``stride``.
    """

    bounds: Int64
    hidden: Linear
    output: Linear
    stride: int = 1

    def __post_init__(self) -> None:
        bounds, max_bound = self.bounds, NETWORK_RADIUS * PAIRS_PER_STEP
        is_ascending = bounds.ndim == 1 and len(bounds) > 1 and np.diff(bounds).min() > 0
        if not is_ascending or np.abs(bounds).max() > max_bound:
            raise InputError(f"bounds must ascend within ±{max_bound}, got {bounds.tolist()}")
        if self.stride < 1 or PAIRS_PER_STEP % self.stride:
            raise InputError(f"stride must divide {PAIRS_PER_STEP}, got {self.stride}")
        if (width := self.output.weights.shape[1]) != len(self.hidden.biases):
            raise InputError(f"output must take {len(self.hidden.biases)} inputs, got {width}")

    def __call__(self, pairs: Float32, centres: Int64) -> Float32:
        """Return log-odds, shaped (centres, outputs). ``centres`` must cover whole steps."""
        parts, centres = [], centres[self.stride // 2 :: self.stride].copy()
        for start in range(0, len(centres), NETWORK_BATCH_SIZE):
            cells = _snr.pool_cells(pairs, centres[start : start + NETWORK_BATCH_SIZE], self.bounds)
            parts.append(self.output(np.maximum(self.hidden(cells), 0)))
        return np.concatenate(parts).repeat(self.stride, 0)


@dataclass(frozen=True, eq=False)
class LocalizerParameters(SerializableModel):
    """How one class's boxes are found and scored.

    Attributes
    ----------
    slope, intercept
        They map a step's raw score to its relative logit.
    trigger_logit, sustain_logit, skip_logit
        The relative logit that starts a region, the one above which an event may continue, and
        the one below which a step is not analysed.
    band_weights, level_rule
        The weight of each mel band, and the fields of the level rule in _core's snr.h.
    evidence_weights, edge_weight, event_penalty
        The terms of the segmenter's objective; see _core's _boxes.pyx.
    score_weights
        They map a box's seven features, and a constant 1, to its log-odds.
    network_output
        The class's index among the outputs of all the networks, or -1.
    onset_shift, offset_shift
        Frames by which a box's boundaries are moved, to match the annotations.
    """

    slope: float
    intercept: float
    trigger_logit: float
    sustain_logit: float
    band_weights: Float32
    level_rule: Float32
    max_gap_frames: int
    min_frames: int
    evidence_weights: Float32
    edge_weight: float
    event_penalty: float
    score_weights: Float64
    network_output: int = -1
    onset_shift: int = 0
    offset_shift: int = 0
    skip_logit: float = -1e9

    def __post_init__(self) -> None:
        for name, size in {"level_rule": 8, "evidence_weights": 5, "score_weights": 8}.items():
            if (values := getattr(self, name)).shape != (size,) or not np.isfinite(values).all():
                raise InputError(f"{name} must be {size} finite values, got {values}")
        for name in ("slope", "event_penalty", "band_weights"):
            if not np.min(getattr(self, name)) > 0:
                raise InputError(f"{name} must be positive, got {getattr(self, name)}")
        if not 0 <= self.max_gap_frames < 2**31:
            raise InputError(f"max_gap_frames must be from 0 to 2**31, got {self.max_gap_frames}")
        if max(map(abs, shifts := (self.onset_shift, self.offset_shift))) > MAX_SHIFT_FRAMES:
            raise InputError(f"shifts must be within ±{MAX_SHIFT_FRAMES} frames, got {shifts}")

    def create_segmenter(self, sustain_logit: float) -> _segmenter.Segmenter:
        return _segmenter.Segmenter(
            self.band_weights,
            self.evidence_weights,
            sustain_logit,
            self.edge_weight,
            self.event_penalty,
            self.max_gap_frames,
            END_TIMEOUT_FRAMES,
        )


class StepInterval(NamedTuple):
    """The steps from ``start`` to ``stop`` of one class. Those below ``skip_logit`` are skipped."""

    column: int
    start: int
    stop: int
    skip_logit: float = -np.inf


@dataclass(frozen=True, eq=False)
class EventLocalizer(SerializableModel):
    """Parameters for each class. ``band_edges`` are in Hz, one more than there are mel bands."""

    band_edges: Float64
    parameters: tuple[LocalizerParameters, ...]
    networks: tuple[FrameNetwork, ...] = ()

    def __post_init__(self) -> None:
        for parameters in self.parameters:
            if (shape := parameters.band_weights.shape) != (self.band_count,):
                raise InputError(f"band_weights.shape must be ({self.band_count},), got {shape}")
            if not -1 <= (index := parameters.network_output) < self.output_count:
                raise InputError(f"network_output must be below {self.output_count}, got {index}")
        for network in self.networks:
            expected_width = self.band_count * (len(network.bounds) - 1)
            if (width := network.hidden.weights.shape[1]) != expected_width:
                raise InputError(f"hidden must take {expected_width} inputs, got {width}")

    @property
    def band_count(self) -> int:
        return len(self.band_edges) - 1

    @cached_property
    def output_count(self) -> int:
        return sum(len(network.output.biases) for network in self.networks)

    @cached_property
    def trigger_logits(self) -> Float64:
        return np.array([parameters.trigger_logit for parameters in self.parameters])

    @cached_property
    def max_gaps(self) -> list[int]:
        return [parameters.max_gap_frames for parameters in self.parameters]

    @property
    def lookahead_steps(self) -> int:
        """The steps of frames after a step that its frame features depend on."""
        radius = NETWORK_RADIUS if self.networks else _snr.SCORE_AFTER
        return max(_snr.PEAK_AFTER, radius + _snr.NOISE_AFTER)

    def get_added_latency(self, classifier_latency: int, hop: int) -> int:
        """Return the frames of latency beyond those of a classifier that runs every ``hop``."""
        lookahead = self.lookahead_steps * BLOCK_FRAMES - classifier_latency
        return BLOCK_FRAMES + max(_snr.SCORE_AFTER * hop, lookahead)

    @cached_property
    def _slopes_and_intercepts(self) -> Float32:
        return np.array([(p.slope, p.intercept) for p in self.parameters], np.float32).T

    def compute_relative_logits(self, scores: Float32) -> Float32:
        slopes, intercepts = self._slopes_and_intercepts
        return np.asarray(scores * slopes + intercepts)

    def compute_frame_features(
        self, frames: Float32, logits: Float32, intervals: Sequence[StepInterval]
    ) -> tuple[Float32, list[Float32]]:
        """Return each step's noise floor, and each interval's features shaped (rows, frames).

        Only the steps near an interval are computed.
        """
        step_count = max(len(logits), -(-len(frames) // BLOCK_FRAMES))
        is_used, needs_network = np.zeros((2, step_count), bool)
        class_logits, active_masks = np.ascontiguousarray(logits.T), []
        for column, start, stop, skip_logit in intervals:
            parameters = self.parameters[column]
            is_active = class_logits[column, start:stop] >= max(skip_logit, parameters.skip_logit)
            active_masks.append(is_active)
            is_used[start:stop] |= is_active
            if parameters.network_output >= 0:
                needs_network[start:stop] |= is_active
        context = np.ones(_snr.SPECTRUM_BEFORE + 1 + NETWORK_RADIUS, bool)
        is_used = np.convolve(is_used, context)[_snr.SPECTRUM_BEFORE : -NETWORK_RADIUS]
        noise_floor = _snr.estimate_noise_floor(frames, is_used)
        if needs_network.any():
            pairs = _snr.compute_pair_snr(frames, noise_floor, is_used)
            centres = np.flatnonzero(needs_network.repeat(PAIRS_PER_STEP))
            outputs = np.hstack([network(pairs, centres) for network in self.networks])
            outputs = outputs.reshape(-1, PAIRS_PER_STEP, outputs.shape[1])
            output_rows = np.cumsum(needs_network) - 1
        result = []
        for interval, is_active in zip(intervals, active_masks, strict=True):
            column, start, stop, skip_logit = interval
            parameters = self.parameters[column]
            features = np.zeros((NETWORK_ROW + 1, (stop - start) * BLOCK_FRAMES), np.float32)
            _snr.compute_frame_features(
                frames,
                noise_floor,
                class_logits[column],
                start,
                parameters.band_weights,
                parameters.max_gap_frames,
                max(skip_logit, parameters.skip_logit),
                parameters.level_rule,
                features[:NETWORK_ROW],
            )
            if parameters.network_output >= 0 and is_active.any():
                values = outputs[output_rows[start:stop][is_active], :, parameters.network_output]
                features[NETWORK_ROW].reshape(-1, BLOCK_FRAMES)[is_active] = values.repeat(2, 1)
            result.append(features)
        return noise_floor, result
