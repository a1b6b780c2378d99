"""The table of methods: segment features plus a bag classifier. Nothing else knows their names."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from aedfast.features.base import FeatureConfig
from aedfast.features.context import ContextConfig
from aedfast.features.filterbank.learning import FilterBankConfig
from aedfast.features.soft_counts import LinearCountConfig, SoftCountConfig


@dataclass(frozen=True)
class Heuristics:
    """One switch for each optional step of training. The ablation benchmark measures each."""

    augmentation: bool = False  # Train on stretched, shifted and equalised copies too.
    synthetic_noise: bool = False  # Add noise as negatives, even if there are real negatives.
    synthetic_melodies: bool = False
    mixing: bool = True  # Mix the labelled sounds into the backgrounds.
    background_filtering: bool = False  # Set aside backgrounds that hold a class.
    partial_labels: bool = False  # Set aside unannotated time that resembles the annotations.
    frequency_bands: bool = False  # Confine each class to the features in its band.
    window_selection: bool = False  # Locate the sounds in long tagged recordings.
    run_averaging: bool = False  # Average the final fit over several optimiser runs.
    open_set: bool = False  # Calibrate on classes that are left out.
    distance_allowance: bool = False  # Lower the thresholds for fainter sounds.
    noise_floor: bool = False  # Keep the thresholds above the scores of plain noise.
    localizer: bool = False  # Find boxes in frames. The rest are its parts.
    band_weights: bool = False
    step_threshold: bool = False  # Raise the event thresholds where negatives often score high.
    learned_gap: bool = False
    annotation_threshold: bool = False  # Lower the threshold to a few annotations' scores.
    frame_network: bool = False
    event_separation: bool = False  # Train the network to leave a gap between adjacent events.
    boundary_shifts: bool = False


@dataclass(frozen=True)
class Method:
    """One way to learn.

    Attributes
    ----------
    classifier
        A class under ``aedfast.mil``, which is imported only for training.
    fixed, defaults
        Its parameters that define the method, and those that a user may override.
    n_folds
        The number of further fits that calibration takes.
    n_synthetic
        The default number of synthetic noise recordings.
    max_clip_seconds
        For a method that takes every segment as an example: the duration above which a tag alone
        says too little.
    """

    recipe: type[FeatureConfig]
    classifier: str
    fixed: Mapping[str, Any] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    n_folds: int = 4
    n_synthetic: int = 48
    max_clip_seconds: float | None = None
    heuristics: Heuristics = field(default_factory=Heuristics)


METHODS = {
    "smooth-max": Method(
        FilterBankConfig,
        "smooth_max.SmoothMaxLearner",
        defaults={
            "C": 0.7,
            "sharpness": None,
            "competition": 0.5,
            "stride": 3,
            "scale_floor": 1.0,
            "neighbours": 10,
            "class_weight": None,
        },
        n_synthetic=24,
        heuristics=Heuristics(*(switch.name != "noise_floor" for switch in fields(Heuristics))),
    ),
    "mifv": Method(
        SoftCountConfig,
        "vectors.MiFV",
        defaults={"C": 0.25},
    ),
    "misup": Method(
        SoftCountConfig,
        "vectors.MiSup",
        fixed={"variances": True},
        defaults={"C": 0.25},
    ),
    "misup-mean": Method(
        SoftCountConfig,
        "vectors.MiSup",
        fixed={"variances": False},
        defaults={"C": 0.25},
    ),
    "instance-svm": Method(
        LinearCountConfig,
        "svm.InstanceSVM",
        defaults={"class_weight": None, "max_iter": 200},
        n_folds=3,
        heuristics=Heuristics(synthetic_noise=True, noise_floor=True),
    ),
    "witness-svm": Method(
        LinearCountConfig,
        "svm.WitnessSVM",
        defaults={"C": 0.1},
        n_folds=3,
        heuristics=Heuristics(synthetic_noise=True, noise_floor=True),
    ),
    "frame-svm": Method(
        ContextConfig,
        "frame_svm.FrameSVM",
        n_folds=3,
        max_clip_seconds=20,
        heuristics=Heuristics(synthetic_noise=True),
    ),
}
DEFAULT_METHOD = "smooth-max"
