"""The frozen configuration of one training run."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from importlib import import_module
from inspect import signature
from typing import Any

import numpy as np

from aedfast._utils.validation import check_choice, check_fraction, check_integer
from aedfast.detection.model import PostprocessingConfig
from aedfast.exceptions import InputError
from aedfast.features.base import FeatureConfig
from aedfast.features.custom import CustomFeatureConfig
from aedfast.features.fitting import AnalysisSettings
from aedfast.methods import METHODS, Heuristics, Method
from aedfast.mil.problem import BagLearner

COMMON_OPTIONS = {"sample_rate": None, "fmin": None, "fmax": None, "precision": None}
MAX_SYNTHETIC = 100_000


@dataclass(frozen=True, eq=False)
class TrainingConfig:
    """A method with all its options resolved. ``settings`` holds them by name, for the model."""

    method_name: str
    method: Method
    heuristics: Heuristics
    analysis: AnalysisSettings
    feature_config: FeatureConfig
    classifier: BagLearner
    postprocessing: PostprocessingConfig
    precision: float | None
    n_synthetic: int | None
    unmarked: str | None
    seed: int
    settings: dict[str, Any]

    def create_rng(self, stream: int) -> np.random.Generator:
        """Each stage has its own stream, so that switching one off changes no other's draws."""
        return np.random.default_rng([self.seed, stream])


def create_config(
    method_name: str, options: Mapping[str, Any], seed: int, has_backgrounds: bool = False
) -> TrainingConfig:
    """Distribute ``options`` to the method's parts. An option that none of them has is an error."""
    check_choice(method_name, "method", METHODS)
    method = METHODS[method_name]
    module, _, class_name = method.classifier.rpartition(".")
    classifier_type = getattr(import_module(f"aedfast.mil.{module}"), class_name)
    recipe_type = CustomFeatureConfig if options.get("features") is not None else method.recipe
    classifier_defaults = {
        name: method.defaults.get(name, parameter.default)
        for name, parameter in sorted(signature(classifier_type).parameters.items())
        if name not in {*method.fixed, "n_threads", "random_state"}
    }
    defaults: list[dict[str, Any]] = [
        COMMON_OPTIONS | {"n_synthetic": None, "unmarked": None},
        {field.name: field.default for field in fields(recipe_type)},
        classifier_defaults,
        PostprocessingConfig().get_fields(),
    ]
    known = sorted(name for part in defaults for name in part)
    if unknown := sorted(set(options) - {*known, "features"}):
        raise InputError(
            f"{unknown[0]} does not apply to the method {method_name}; "
            f"its options are {', '.join(known)}"
        )
    parts = [{name: options.get(name, value) for name, value in part.items()} for part in defaults]
    common, feature_options, classifier_options, postprocessing_options = parts
    precision, n_synthetic, unmarked = (
        common["precision"],
        common["n_synthetic"],
        common["unmarked"],
    )
    if precision is not None:
        check_fraction(precision, "precision")
    if n_synthetic is not None:
        check_integer(n_synthetic, "n_synthetic", 0, MAX_SYNTHETIC)
    heuristics = method.heuristics
    if unmarked is not None:
        check_choice(unmarked, "unmarked", ("absent", "unknown"))
        heuristics = replace(heuristics, partial_labels=unmarked == "unknown")
    recipe = recipe_type(**feature_options)
    settings = {name: value for part in parts for name, value in part.items() if name != "features"}
    return TrainingConfig(
        method_name,
        method,
        heuristics,
        AnalysisSettings(common["sample_rate"], common["fmin"], common["fmax"]),
        recipe.apply_mixing_defaults() if has_backgrounds else recipe,
        classifier_type(**method.fixed, **classifier_options, random_state=seed),
        PostprocessingConfig(**postprocessing_options),
        precision,
        n_synthetic,
        unmarked,
        seed,
        settings | {"random_state": seed},
    )
