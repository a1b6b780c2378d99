"""``aedfast info``."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import aedfast
from aedfast.cli import terminal
from aedfast.cli.declarations import declare_argument, declare_flag
from aedfast.cli.options import FeatureFlags
from aedfast.exceptions import WrongKindError
lazy from aedfast._serialization.model_file import FunctionPlaceholder

_CLASS_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "name": ("class", str),
    "positives": ("positives", str),
    "average_precision": ("held-out AP", lambda ap: "not held out" if ap is None else f"{ap:.3f}"),
    "tag_threshold": ("tag threshold", "{:.3f}".format),
    "event_threshold": ("event threshold", "{:.3f}".format),
    "band_hz": ("band (Hz)", lambda band: f"{band[0]:.0f}-{band[1]:.0f}"),
    "background_detections_per_hour": (
        "per background hour",
        lambda rate: "not measured" if rate is None else f"{rate:.1f}",
    ),
}


def info(
    model: Annotated[Path, declare_argument("MODEL", "A model, an encoder or an index.")],
    feature_flags: FeatureFlags,
    as_json: Annotated[bool, declare_flag("Print JSON.", "--json")] = False,
) -> None:
    """Show a model's classes and settings, or the settings of an encoder or an index."""
    function = feature_flags.import_function() or FunctionPlaceholder()
    try:
        load = aedfast.Index if model.is_dir() else aedfast.load
        description = load(model, features=function).describe()
    except WrongKindError:
        description = aedfast.Encoder.load(model, features=function).describe()
    if as_json:
        print(json.dumps(description, indent=2))
    elif "classes" in description:
        print_description(description)
    elif "encoding" in description:
        terminal.print_line(
            f"Encoding:     {description['encoding']}, {description['n_features']:,} values"
        )
        _print_settings(description)
    else:
        terminal.print_line(f"Index of:     {format_dataset_size(description)}")
        terminal.print_line(f"Audio:        {description['audio']}")
        _print_settings(description)


def format_dataset_size(description: dict[str, Any]) -> str:
    recordings = terminal.format_count(description["recordings"], "recording")
    return f"{recordings}, {terminal.format_duration(3600 * description['hours'])}"


def _print_settings(description: dict[str, Any]) -> None:
    settings = ", ".join(f"{name}={value}" for name, value in description["settings"].items())
    terminal.print_line(f"Sample rate:  {description['sample_rate']} Hz")
    if "features" in description:
        terminal.print_line(f"Features:     {description['features']}")
    terminal.print_line(f"Settings:     {settings}")


def print_description(description: dict[str, Any]) -> None:
    """Print what ``Detector.describe`` returned."""
    terminal.print_line(f"Method:       {description['method']}")
    terminal.print_line(f"Trained on:   {format_dataset_size(description)}")
    _print_settings(description)
    terminal.print_line()
    classes = description["classes"]
    columns = {
        heading: [format_cell(row[key]) for row in classes]
        for key, (heading, format_cell) in _CLASS_COLUMNS.items()
        if key == "average_precision" or any(row[key] is not None for row in classes)
    }
    terminal.print_table(list(columns), list(zip(*columns.values(), strict=True)))
    if (mean := description["mean_average_precision"]) is not None:
        terminal.print_line(f"Mean held-out AP: {mean:.3f}")
        terminal.print_line(
            "AP holds only for audio like the training set. `aedfast sample` measures an archive."
        )
    if weak_classes := description["weak_classes"]:
        terminal.print_line(
            f"Too weak to use, without more or better examples: {', '.join(weak_classes)}"
        )
    for note in description["notes"]:
        terminal.print_line(f"Note: {note}")
