"""``aedfast evaluate``."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from click.exceptions import Exit

import aedfast
from aedfast.cli import terminal
from aedfast.cli.declarations import declare_argument, declare_flag, declare_option
from aedfast.cli.options import EXIT_PARTIAL_FAILURE, FeatureFlags, TableFlags
from aedfast.exceptions import InputError
lazy from aedfast.evaluation import scoring
lazy from aedfast.evaluation.annotation_sets import read_reference_files

JsonSwitch = Annotated[bool, declare_flag("Print JSON, with unrounded fractions.", "--json")]
AssumeEmpty = Annotated[
    bool,
    declare_flag("Count recordings that the labels omit as having no events.", "--assume-empty"),
]

_F_COLUMNS = {"precision": "precision", "recall": "recall", "f": "F"}
_COUNT_COLUMNS = {"reference": "true", "predicted": "found"}
_LEVELS = {
    "recordings": (
        "Recordings",
        _COUNT_COLUMNS | {"average_precision": "AP", "roc_auc": "ROC AUC"} | _F_COLUMNS,
    ),
    "segments": ("Segments", _COUNT_COLUMNS | _F_COLUMNS | {"error_rate": "error rate"}),
    "events": ("Events", _COUNT_COLUMNS | _F_COLUMNS | {"error_rate": "error rate"}),
    "overlaps": (
        "Overlapping events",
        _COUNT_COLUMNS | _F_COLUMNS | {"edge_error": "edge error (s)"},
    ),
    "frames": (
        "Frames",
        {
            "true_positive_ratio": "true positives",
            "true_negative_ratio": "true negatives",
            "f": "F",
        },
    ),
    "retrieval": ("Ranked events", _COUNT_COLUMNS | {"average_precision": "AP"}),
    "false_alarms": ("False alarms", {"count": "count", "per_hour": "per hour"}),
}


def evaluate(
    predictions: Annotated[
        Path,
        declare_argument("PREDICTIONS", "What `tag` or `detect` wrote, or a model."),
    ],
    reference: Annotated[
        list[Path],
        declare_option("LABELS", "A label file, a directory of them, or class directories."),
    ],
    table: TableFlags,
    feature_flags: FeatureFlags,
    audio: Annotated[
        list[Path] | None,
        declare_option("DIRECTORY", "The recordings, for their durations or for a model."),
    ] = None,
    seconds: Annotated[
        float | None, declare_option("S", "The duration of every recording, for rates per hour.")
    ] = None,
    only: Annotated[
        list[str] | None,
        declare_option("NAME", "Evaluate only this class; may be repeated.", "--class"),
    ] = None,
    threshold: Annotated[
        float | None, declare_option("T", "The minimum score of a tag or an event.")
    ] = None,
    assume_empty: AssumeEmpty = False,
    segment_seconds: Annotated[float, declare_option("S", "The duration of a segment.")] = 1.0,
    collar_seconds: Annotated[
        float, declare_option("S", "The tolerance for onsets and offsets.")
    ] = 0.2,
    collar_share: Annotated[
        float,
        declare_option("FRACTION", "The offset tolerance, as a fraction of the event's duration."),
    ] = 0.2,
    as_json: JsonSwitch = False,
) -> None:
    """Compare tags or events with labels."""
    reference_set = read_reference_files(reference, audio, table.make_table_options())
    is_model = predictions.suffix.lower() == ".aed"
    if is_model and not reference_set.has_audio:
        raise InputError("to evaluate a model, give the recordings with --audio")
    metrics = scoring.evaluate(
        aedfast.load(predictions, features=feature_flags.import_function())
        if is_model
        else predictions,
        reference_set,
        classes=only,
        threshold=threshold,
        seconds=seconds,
        assume_empty=assume_empty,
        segment_seconds=segment_seconds,
        collar_seconds=collar_seconds,
        collar_share=collar_share,
    )
    if as_json:
        print(json.dumps(metrics, indent=2))
    else:
        print_metrics(metrics)
        if (
            metrics["false_alarms"]
            and metrics["false_alarms"]["micro"]["count"]
            and not metrics["hours"]
        ):
            terminal.print_message(
                "Rates per hour need the recordings' durations: give --audio or --seconds."
            )
    if is_model and metrics["left_out"]["failed"]:
        raise Exit(EXIT_PARTIAL_FAILURE)


def print_metrics(metrics: Mapping[str, Any]) -> None:
    """Print a table for each level that ``evaluate`` could measure."""
    duration = (
        "" if metrics["hours"] is None else f", {terminal.format_duration(3600 * metrics['hours'])}"
    )
    terminal.print_line(terminal.format_count(metrics["n_recordings"], "recording") + duration)
    for key, (title, columns) in _LEVELS.items():
        if level := metrics[key]:
            parts = [
                *level["classes"].items(),
                ("(mean)", level["macro"]),
                ("(all)", level["micro"]),
            ]
            rows = [
                [name, *(format_metric(part.get(c, "")) for c in columns)] for name, part in parts
            ]
            terminal.print_line()
            terminal.print_table([title, *columns.values()], rows)


def format_metric(value: float | str | None) -> str:
    if isinstance(value, float):
        return f"{value:,.3f}"
    return "-" if value is None else value if isinstance(value, str) else f"{value:,}"
