"""Everything that training learns, and that a detector's file holds."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aedfast._serialization.base import SerializableModel
from aedfast._utils.linear import Linear
from aedfast._utils.numerics import expit, logit
from aedfast._utils.validation import check_integer, check_positive
from aedfast.detection.localizer.parameters import EventLocalizer
from aedfast.exceptions import InputError
from aedfast.features import projection  # noqa: F401 - registers its stored classes
from aedfast.features.base import SegmentFeatureExtractor
from aedfast.features.custom import describe_custom_function
from aedfast.mil import kernel_machine, smooth_scorer  # noqa: F401 - the same
from aedfast.mil.scorers import Scorer
from aedfast.types import Float32, Float64, Int64, Mask

MAX_LOGIT = 30  # Larger log-odds do not survive conversion to a probability and back.
DEFAULT_GAP_SECONDS, DEFAULT_MIN_EVENT_SECONDS = 0.5, 0.1
MAX_POSTPROCESSING_SECONDS = 600
# A class is too weak to use if its AP is under this fraction of the way from chance to 1.
MIN_RELATIVE_AP = 0.4


@dataclass(frozen=True, eq=False)
class Calibration(SerializableModel):
    """Maps raw scores to probabilities and decisions. Every field has one value per class.

    Above ``tail_starts``, the scores of negative windows follow an exponential distribution with
    ``tail_scales``. Thresholds are probabilities. ``average_precision`` is measured on held-out
    recordings, and is NaN where none could be held out.
    """

    nan_allowed_fields = ("average_precision",)

    tail_starts: Float64
    tail_scales: Float64
    slopes: Float64
    intercepts: Float64
    tag_thresholds: Float64
    event_thresholds: Float64
    average_precision: Float64
    positives: Int64

    def __post_init__(self) -> None:
        for name, values in self.get_fields().items():
            if values.shape != (self.slopes.size,):
                raise InputError(f"{name}.shape must be ({self.slopes.size},), got {values.shape}")
        for name in ("tail_scales", "slopes"):
            if not ((values := getattr(self, name)) > 0).all():
                raise InputError(f"{name} must be positive, got {values}")
        for name in ("tag_thresholds", "event_thresholds", "average_precision"):
            if (((values := getattr(self, name)) < 0) | (values.round(9) > 1)).any():
                raise InputError(f"{name} must be from 0 to 1, got {values}")

    @cached_property
    def event_logits(self) -> Float64:
        return logit(self.event_thresholds).clip(-MAX_LOGIT, MAX_LOGIT)

    def compute_logits(self, scores: NDArray[Any]) -> Float64:
        return np.asarray(scores * self.slopes + self.intercepts)

    def compute_probabilities(self, scores: NDArray[Any]) -> Float64:
        return expit(self.compute_logits(scores))


@dataclass(frozen=True, eq=False)
class PostprocessingConfig(SerializableModel):
    """Its fields are options of ``Detector``, for every method.

    None means that the value is learned from timed labels where possible, or else is the default.
    """

    smoothing_seconds: float = 0.5
    gap_seconds: float | None = None
    min_event_seconds: float | None = None

    def __post_init__(self) -> None:
        for name, value in self.get_fields().items():
            if value is None and name != "smoothing_seconds":
                continue
            if check_positive(value, name, allow_zero=True) > MAX_POSTPROCESSING_SECONDS:
                raise InputError(
                    f"{name} must be at most {MAX_POSTPROCESSING_SECONDS}, got {value}"
                )

    def get_smoothing_radius(self, step_seconds: float) -> int:
        return int(self.smoothing_seconds / step_seconds / 2 + 1e-9)

    def get_max_gap(self, step_seconds: float) -> int:
        seconds = DEFAULT_GAP_SECONDS if self.gap_seconds is None else self.gap_seconds
        return int(seconds / step_seconds + 1e-9)

    def get_min_length(self, step_seconds: float) -> int:
        seconds = self.min_event_seconds
        seconds = DEFAULT_MIN_EVENT_SECONDS if seconds is None else seconds
        return math.ceil(seconds / step_seconds - 1e-9)


@dataclass(frozen=True, eq=False)
class LearnedVerdicts(SerializableModel):
    """The verdicts of one class. Every field has one entry per verdict.

    Attributes
    ----------
    fingerprints, intervals
        The recording, and the onset and offset in seconds.
    prior_logits
        The interval's log-odds before any adaptation.
    rows, step_variances
        A weighted mean of its steps' features, and their variance averaged over the features.
    """

    fingerprints: Int64
    intervals: Float64
    is_present: Mask
    prior_logits: Float64
    rows: Float32
    step_variances: Float64

    def __post_init__(self) -> None:
        count = self.is_present.size
        shapes = {"intervals": (count, 2), "rows": (count, self.rows.shape[-1])}
        for name, values in self.get_fields().items():
            if values.shape != (shape := shapes.get(name, (count,))):
                raise InputError(f"{name}.shape must be {shape}, got {values.shape}")


@dataclass(frozen=True, eq=False)
class ClassUpdate(SerializableModel):
    """A step's log-odds become ``gain * prior_logit + offset + correction(features)``.

    ``threshold_shift`` is added to the log-odds of the class's thresholds.
    """

    name: str
    verdicts: LearnedVerdicts
    gain: float
    offset: float
    correction: Linear
    threshold_shift: float


@dataclass(frozen=True, eq=False)
class Adaptation(SerializableModel):
    """What a later ``partial_fit`` starts from. Inference uses none of it."""

    prior: Model
    updates: tuple[ClassUpdate, ...]

    def __post_init__(self) -> None:
        classes, width = self.prior.classes, self.prior.features.width
        for update in self.updates:
            widths = {update.verdicts.rows.shape[1], update.correction.weights.shape[1]}
            if update.name not in classes or widths != {width}:
                raise InputError(
                    f"an update must have one of the classes {classes} and {width} features, "
                    f"got {update.name!r} and {widths}"
                )


@dataclass(frozen=True, eq=False)
class Model(SerializableModel):
    """A fitted detector.

    Attributes
    ----------
    settings
        The ``Detector``'s parameters.
    window_length
        The number of segments in a training bag. Longer recordings are scored in such windows.
    notes
        Sentences that qualify the settings and the held-out figures.
    training_fingerprints
        The fingerprints of the training recordings, or None if they are not known.
    localizer
        None means that events come from hysteresis thresholding of the timeline.
    frequency_bands : (classes, 2)
        The range in Hz that each class was trained to attend to. None means the whole range.
    background_rates : (classes,)
        Detections per hour in the backgrounds of training, out of fold. NaN if there were none.
    label_fingerprints
        A hash of each fully labelled training recording with its labels, or None if not known.
    adaptation
        None if the model has learned no verdicts since its training.
    """

    nan_allowed_fields = ("background_rates",)

    method: str
    settings: dict[str, Any]
    classes: tuple[str, ...]
    features: SegmentFeatureExtractor
    scorer: Scorer
    window_length: int
    calibration: Calibration
    postprocessing: PostprocessingConfig
    n_recordings: int
    seconds: float
    notes: tuple[str, ...] = ()
    training_fingerprints: Int64 | None = None
    localizer: EventLocalizer | None = None
    frequency_bands: Float64 | None = None
    background_rates: Float64 | None = None
    label_fingerprints: Int64 | None = None
    adaptation: Adaptation | None = None

    def __post_init__(self) -> None:
        check_integer(self.window_length, "window_length")
        scores = self.scorer.score_bags([np.zeros((1, self.features.width), np.float32)])
        counts = {"scorer": scores.shape[1], "calibration": len(self.calibration.slopes)}
        if localizer := self.localizer:
            counts["localizer"] = len(localizer.parameters)
            mel = self.features.mel_extractor
            if localizer.band_count != (band_count := mel.width if mel else 0):
                raise InputError(
                    f"the localizer must have {band_count} bands, got {localizer.band_count}"
                )
        if (bands := self.frequency_bands) is not None:
            if bands.shape[1:] != (2,):
                raise InputError(f"frequency_bands must have 2 columns, got shape {bands.shape}")
            counts["frequency_bands"] = len(bands)
        if (rates := self.background_rates) is not None:
            if rates.ndim != 1 or ((rates < 0) | np.isinf(rates)).any():
                raise InputError(f"background_rates must be NaN or finite and >= 0, got {rates}")
            counts["background_rates"] = len(rates)
        for name, count in counts.items():
            if count != len(set(self.classes)):
                raise InputError(f"{name} must have {len(set(self.classes))} classes, got {count}")

    @property
    def prior(self) -> Model:
        """The model before any adaptation."""
        return self.adaptation.prior if self.adaptation else self

    @property
    def updates(self) -> tuple[ClassUpdate, ...]:
        return self.adaptation.updates if self.adaptation else ()

    def validate_output(self) -> None:
        rows = self.features.compute_probe_rows()
        with np.errstate(all="ignore"):
            step_scores = self.scorer.score_clip_steps([self.scorer.project_instances(rows)])
            scores = np.vstack([self.scorer.score_bags([rows]), step_scores])
            logits = self.calibration.compute_logits(scores)
        if not np.isfinite(logits).all():
            raise InputError("its scores on test noise are NaN or infinity")

    def describe(self) -> dict[str, Any]:
        """Return the summary that ``Detector.describe`` documents."""
        calibration = self.calibration
        bands, rates = self.frequency_bands, self.background_rates
        missing = [None] * len(self.classes)
        verdict_counts = {update.name: len(update.verdicts.is_present) for update in self.updates}
        figures = {
            "name": self.classes,
            "positives": calibration.positives.tolist(),
            "verdicts": [verdict_counts.get(name, 0) for name in self.classes],
            "average_precision": _replace_nan(calibration.average_precision),
            "tag_threshold": calibration.tag_thresholds.tolist(),
            "event_threshold": calibration.event_thresholds.tolist(),
            "band_hz": missing if bands is None else bands.tolist(),
            "background_detections_per_hour": missing if rates is None else _replace_nan(rates),
        }
        rows, scores = zip(*figures.values(), strict=True), calibration.average_precision
        chance, measured = calibration.positives / self.n_recordings, scores[~np.isnan(scores)]
        chance[chance >= 1] = 0.5  # Each recording also gave one negative: its time between events.
        weak = scores < chance + MIN_RELATIVE_AP * (1 - chance)
        return {
            "method": self.method,
            "sample_rate": self.features.frame_extractor.sample_rate,
            **describe_custom_function(self.features),
            "settings": {name: value for name, value in self.settings.items() if value is not None},
            "recordings": self.n_recordings,
            "hours": self.seconds / 3600,
            "classes": [dict(zip(figures, row, strict=True)) for row in rows],
            "mean_average_precision": float(measured.mean()) if len(measured) else None,
            "weak_classes": np.compress(weak, self.classes).tolist(),
            "notes": list(self.notes),
        }


def _replace_nan(values: Float64) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]
