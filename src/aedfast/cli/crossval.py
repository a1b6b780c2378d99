"""``aedfast crossval``."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from aedfast.cli import terminal
from aedfast.cli.declarations import declare_flag, declare_option
from aedfast.cli.evaluate import AssumeEmpty, JsonSwitch, format_metric
from aedfast.cli.options import (
    Audio,
    DetectorFlags,
    FailureReporter,
    Jobs,
    LabelFlags,
    SourceFlags,
    parse_setting,
)
from aedfast.cli.train import report_unlabelled
from aedfast.exceptions import InputError
lazy from aedfast.audio.discovery import find_audio
lazy from aedfast.evaluation.annotation_sets import read_reference, read_reference_files
lazy from aedfast.evaluation.cross_validation import crossval as run_crossval
lazy from aedfast.labels.columns import TableOptions
lazy from aedfast.methods import METHODS

Result = Mapping[str, Any]

_SUMMARY = {
    "mean AP": ("recordings", "macro", "average_precision"),
    "ROC AUC": ("recordings", "macro", "roc_auc"),
    "accuracy": ("recordings", "micro", "accuracy"),
    "F": ("recordings", "macro", "f"),
    "segment F": ("segments", "macro", "f"),
    "event F": ("events", "macro", "f"),
    "overlap F": ("overlaps", "macro", "f"),
    "edge error (s)": ("overlaps", "micro", "edge_error"),
    "true events": ("overlaps", "micro", "reference"),
    "found": ("overlaps", "micro", "predicted"),
    "false alarms/h": ("false_alarms", "micro", "per_hour"),
}
_BAR_WIDTH_PER_DECADE = 10


def crossval(
    audio: Audio,
    labels: LabelFlags,
    settings: DetectorFlags,
    source: SourceFlags,
    methods: Annotated[
        list[str] | None, declare_option("A,B", "The methods to compare, or 'all'.", "--methods")
    ] = None,
    sweep: Annotated[
        list[str] | None, declare_option("NAME=A,B", "Values to try, as in n_components=1,4,8.")
    ] = None,
    folds: Annotated[
        int | None,
        declare_option("N", "Make this many folds.  [default: those in the labels, or 5]", min=2),
    ] = None,
    ranking_only: Annotated[
        bool, declare_flag("Skip calibration: faster, but no F or events.", "--ranking-only")
    ] = False,
    reference: Annotated[
        list[Path] | None,
        declare_option("LABELS", "Score against these labels, such as timed ones."),
    ] = None,
    assume_empty: AssumeEmpty = False,
    backgrounds: Annotated[
        list[Path] | None, declare_option("AUDIO", "Also learn the recordings mixed into these.")
    ] = None,
    cache: Annotated[
        Path | None, declare_option("DIRECTORY", "Cache the frames here for other runs.")
    ] = None,
    jobs: Jobs = None,
    as_json: JsonSwitch = False,
) -> None:
    """Compare methods and settings on recordings that they did not learn from."""
    keywords: dict[str, Any] = {"n_threads": jobs, "cache": cache} | settings.get_params()
    method_lists = [
        *(methods or ()),
        *([str(keywords.pop("method"))] if "method" in keywords else ()),
    ]
    if names := [name.strip() for item in method_lists for name in item.split(",")]:
        keywords["method"] = list(METHODS) if names == ["all"] else names
    grid = _parse_sweeps(sweep or ())
    training_labels = labels.read_training_set(audio, source)
    report_unlabelled(training_labels)
    background_paths = [file.path for file in find_audio(backgrounds)] if backgrounds else []
    reference_set = None
    if reference:
        reference_set = read_reference_files(reference, None, TableOptions(channel=source.channel))
        reference_set = read_reference(reference_set, assume_empty)
    elif assume_empty:
        raise InputError("--assume-empty applies to --reference, which was not given")
    failures = FailureReporter()
    with terminal.show_progress() as advance:
        results = run_crossval(
            source.apply_to_labels(training_labels),
            backgrounds=source.make_recordings(background_paths),
            folds=folds,
            sweep=grid,
            calibrate=not ranking_only,
            reference=reference_set,
            progress=advance,
            on_error=failures,
            **keywords,
        )
    if as_json:
        summaries = [{k: v for k, v in r.items() if k not in ("scores", "folds")} for r in results]
        print(json.dumps(summaries, indent=2))
    else:
        _print_results(results)
    failures.exit_if_any()


def _parse_sweeps(sweeps: Sequence[str]) -> dict[str, list[object]]:
    grid: dict[str, list[object]] = {}
    for sweep in sweeps:
        name, equals, values = sweep.partition("=")
        if not (equals and name.strip().replace("-", "_").isidentifier() and values.strip(" ,")):
            raise InputError(f"--sweep takes NAME=A,B, such as n_components=1,4,8, not {sweep!r}")
        for text in filter(str.strip, values.split(",")):
            key, value = parse_setting(f"{name}={text}")
            grid.setdefault(key, []).append(value)
    return grid


def _print_results(results: Sequence[Result]) -> None:
    first = results[0]
    recordings = terminal.format_count(first["n_recordings"], "recording")
    duration = (
        "" if first["hours"] is None else f", {terminal.format_duration(3600 * first['hours'])}"
    )
    terminal.print_line(f"{recordings}{duration}, {len(set(first['folds']))} folds")
    by_method = {
        r["method"]: [item for item in results if item["method"] == r["method"]] for r in results
    }
    unswept = [r for r in results if not r["settings"]]
    if unswept:
        _print_average_precisions("AP", [r["method"] for r in unswept], unswept)
    for method, method_results in by_method.items():
        if method_results[0]["settings"]:
            headings = [",".join(map(str, r["settings"].values())) for r in method_results]
            _print_average_precisions(
                f"AP of {method} by {','.join(method_results[0]['settings'])}",
                headings,
                method_results,
            )

    names = [
        " ".join([r["method"], *(f"{k}={v}" for k, v in r["settings"].items())]) for r in results
    ]
    _print_summary(["Overall"], [[name] for name in names], results)
    for name, result in zip(names, results, strict=True):
        if groups := result["groups"]:
            cells = [[key, f"{group['n_recordings']:,}"] for key, group in groups.items()]
            _print_summary([f"{name} by group", "recordings"], cells, [*groups.values()])
    _print_times(names, results)
    if len(results) > 1:
        terminal.print_line()
        terminal.print_line(
            "The best of these is selected on the test folds, so its score is optimistic."
        )


def _print_summary(
    headings: list[str], first_cells: Sequence[list[str]], results: Sequence[Result]
) -> None:
    """Print a row for each result: its ``first_cells``, then the metrics that any result has."""
    columns = {
        title: [(r[level] or {}).get(part, {}).get(key) for r in results]
        for title, (level, part, key) in _SUMMARY.items()
    }
    columns = {title: values for title, values in columns.items() if set(values) != {None}}
    rows = zip(first_cells, *columns.values(), strict=True)
    terminal.print_line()
    terminal.print_table(
        [*headings, *columns], [[*cells, *map(format_metric, values)] for cells, *values in rows]
    )


def _print_average_precisions(
    title: str, headings: Sequence[str], results: Sequence[Result]
) -> None:
    levels = [result["recordings"] for result in results]
    rows = [
        [
            name,
            format_metric(class_metrics["reference"]),
            *(format_metric(v["classes"][name]["average_precision"]) for v in levels),
        ]
        for name, class_metrics in levels[0]["classes"].items()
    ]
    rows.append(
        ["(mean)", "", *(format_metric(level["macro"]["average_precision"]) for level in levels)]
    )
    terminal.print_line()
    terminal.print_table([title, "true", *headings], rows)


def _print_times(names: Sequence[str], results: Sequence[Result]) -> None:
    per_class = [result["training_seconds"] / len(result["classes"]) for result in results]
    bars = [
        "#" * (1 + round(_BAR_WIDTH_PER_DECADE * math.log10(t / min(per_class)))) for t in per_class
    ]
    rows = [
        [
            name,
            bar,
            f"{seconds:.4f}",
            format_metric(r["training_seconds"]),
            format_metric(r["feature_seconds"]),
        ]
        for name, bar, seconds, r in zip(names, bars, per_class, results, strict=True)
    ]
    terminal.print_line()
    headings = ["CPU seconds a fold", "log scale", "a class", "all classes", "features"]
    terminal.print_table(headings, rows, text_columns=2)
    if any(result["settings"] for result in results):
        terminal.print_line("Work that settings share may count towards the first of them alone.")
