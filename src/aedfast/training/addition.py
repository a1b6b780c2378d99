"""Adds classes to a model, whose existing classes must keep their scores and events."""

from dataclasses import fields, replace

import numpy as np

from aedfast.detection.localizer.parameters import EventLocalizer
from aedfast.detection.model import Calibration, Model
from aedfast.exceptions import InputError
from aedfast.features.custom import get_custom_features
from aedfast.mil.scorers import MergedScorer
from aedfast.training.config import TrainingConfig
from aedfast.types import Float64, Int64


def check_addition(base: Model, config: TrainingConfig) -> None:
    """Refuse new values for what all classes share: the method, features and postprocessing."""
    if base.method != config.method_name:
        raise InputError(f"classes added to this model must use its method, {base.method}")
    base_function = getattr(get_custom_features(base.features), "function", None)
    if base_function != getattr(config.feature_config, "features", None):
        raise InputError(
            "classes added to this model must use its features; retrain to change them"
        )
    shared_fields = *fields(config.feature_config), *fields(config.postprocessing)
    defaults = {"fmin": None, "fmax": None} | {field.name: field.default for field in shared_fields}
    shared = {name: base.settings.get(name, default) for name, default in defaults.items()}
    if config.analysis.sample_rate is not None:
        shared["sample_rate"] = base.features.frame_extractor.sample_rate
    for name, value in shared.items():
        if (requested := config.settings.get(name, value)) != value:
            raise InputError(
                f"added classes share this model's {name}={value}, so it cannot be {requested}; "
                "leave it as it is, or retrain all the classes"
            )


def merge_models(base: Model, added: Model) -> Model:
    """Return ``base`` with the classes of ``added``. A note lists the settings that differ."""
    classes, scorers = (*base.classes, *added.classes), (base.scorer, added.scorer)
    order, row = np.argsort(classes), np.zeros((1, base.features.width), np.float32)
    bounds = np.cumsum([0, *(scorer.project_instances(row).shape[1] for scorer in scorers)])
    arrays = zip(*(model.calibration.get_fields().values() for model in (base, added)), strict=True)
    differences = ", ".join(
        f"{name}={value}"
        for name, value in added.settings.items()
        if name != "sample_rate" and value != base.settings.get(name, value)
    )
    notes = [f"added with {differences}: {', '.join(added.classes)}"] if differences else []
    old, new = base.training_fingerprints, added.training_fingerprints
    return replace(
        base,
        classes=tuple(sorted(classes)),
        scorer=MergedScorer(scorers, bounds, order),
        calibration=Calibration(*(np.concatenate(pair)[order] for pair in arrays)),
        n_recordings=base.n_recordings + added.n_recordings,
        seconds=base.seconds + added.seconds,
        localizer=_merge_localizers(base.localizer, added.localizer, order),
        frequency_bands=_merge_rows(base.frequency_bands, added.frequency_bands, order),
        background_rates=_merge_rows(_get_rates(base), _get_rates(added), order),
        notes=tuple(dict.fromkeys([*base.notes, *notes, *added.notes])),
        training_fingerprints=None if old is None or new is None else np.union1d(old, new),
    )


def _get_rates(model: Model) -> Float64:
    rates = model.background_rates
    return np.full(len(model.classes), np.nan) if rates is None else rates


def _merge_rows(base: Float64 | None, added: Float64 | None, order: Int64) -> Float64 | None:
    return None if base is None or added is None else np.concatenate([base, added])[order]


def _merge_localizers(
    base: EventLocalizer | None, added: EventLocalizer | None, order: Int64
) -> EventLocalizer | None:
    if not (base and added):
        return None
    merged = list(base.parameters)
    for parameters in added.parameters:
        output = parameters.network_output
        merged.append(
            replace(parameters, network_output=output + base.output_count * (output >= 0))
        )
    networks = (*base.networks, *added.networks)
    return EventLocalizer(base.band_edges, tuple(merged[column] for column in order), networks)
