"""Training with an index: its features are used as they are, and its vectors as backgrounds."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from os import PathLike
from typing import Any

import numpy as np

from aedfast.exceptions import InputError
from aedfast.features.fitting import AnalysisSettings
from aedfast.search.archive import Archive
from aedfast.search.store import mask_non_silent, unpack_codes
from aedfast.training.config import TrainingConfig
from aedfast.training.dataset import Example, ExampleFeatures

INTERVAL_COUNT, INTERVAL_STEPS = 600, 20


def use_index_features(
    archive: Archive, config: TrainingConfig, options: Mapping[str, Any]
) -> TrainingConfig:
    """Return the config without settings for the features, which the index has fixed."""
    stored = archive.snapshot.settings["options"]
    feature_options = {field.name for field in fields(config.feature_config)}
    for name in sorted({*feature_options, *AnalysisSettings._fields} - {"features"}):
        if options.get(name) not in (None, stored.get(name)):
            raise InputError(f"the index has its features already, so {name} cannot be set")
    settings = {
        name: value for name, value in config.settings.items() if name not in feature_options
    }
    return replace(
        config, settings=settings | {name: stored.get(name) for name in AnalysisSettings._fields}
    )


def sample_index_backgrounds(
    archive: Archive, examples: Sequence[Example], rng: np.random.Generator
) -> list[ExampleFeatures]:
    """Return random intervals of the archive, apart from those that the labels cover."""
    labelled: dict[str, list[Example]] = {}
    for example in examples:
        if isinstance(example.audio, str | PathLike) and (
            entry := archive.find_entry(example.audio)
        ):
            labelled.setdefault(entry.name, []).append(example)
    snapshot, step_seconds = archive.snapshot, archive.features.step_seconds
    counts = np.maximum(1, (snapshot.stops - snapshot.starts) // INTERVAL_STEPS)
    stops, total, items = np.cumsum(counts), int(counts.sum()), []
    for draw in np.sort(rng.choice(total, min(total, INTERVAL_COUNT), replace=False)).tolist():
        index = int(stops.searchsorted(draw, "right"))
        entry, start = snapshot[index], int(draw - stops[index] + counts[index]) * INTERVAL_STEPS
        codes = snapshot.get_codes(entry)[start : start + INTERVAL_STEPS]
        onset, seconds = start * step_seconds, len(codes) * step_seconds
        is_non_silent, labels = mask_non_silent(codes), labelled.get(entry.name, [])
        if is_non_silent.any() and all(_is_unlabelled(e, onset, onset + seconds) for e in labels):
            example = Example(
                archive.get_path(entry),
                group=("background", -1 - draw),
                kind="background",
                index=-1 - draw,
                seconds=seconds,
            )
            items.append(
                ExampleFeatures(example, unpack_codes(codes[is_non_silent]), is_non_silent)
            )
    return items


def _is_unlabelled(example: Example, onset: float, offset: float) -> bool:
    """Tell whether an interval lies between the verdicts of an otherwise unchecked recording."""
    events = example.events or ()
    is_timed = example.tags <= {event.label for event in events}
    overlaps_event = any(event.onset < offset and onset < event.offset for event in events)
    return any(example.unchecked.values()) and is_timed and not overlaps_event
