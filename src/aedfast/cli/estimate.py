"""``aedfast sample`` and ``aedfast estimate``."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import aedfast
from aedfast.cli import terminal
from aedfast.cli.declarations import declare_argument, declare_flag, declare_option
from aedfast.cli.jobs import select_classes
from aedfast.cli.options import (
    Audio,
    ExecutionFlags,
    FailureReporter,
    GroupPattern,
    IndexFlags,
    Model,
    SourceFlags,
    prepare_outputs,
)
from aedfast.exceptions import AudioError, InputError
lazy from aedfast._serialization.signature import is_index
lazy from aedfast.audio.discovery import find_audio, make_path_absolute
lazy from aedfast.evaluation.stratified import Estimate
lazy from aedfast.output.sample_table import SampleTable
lazy from aedfast.output.sampling import draw_sample
lazy from aedfast.output.writers import exclude_clips, make_clip_path, save_clips
lazy from aedfast.types import Event


def sample(
    model: Model,
    audio: Audio,
    output: Annotated[
        Path, declare_option("FILE", "The CSV table. Rows are appended to it.", "--output", "-o")
    ],
    source: SourceFlags,
    work: ExecutionFlags,
    index_flags: IndexFlags,
    n: Annotated[int, declare_option("N", "Windows for each class.", "-n", min=1)] = 100,
    classes: Annotated[
        list[str] | None, declare_option("A,B", "Draw for only these classes.  [default: all]")
    ] = None,
    clips: Annotated[
        Path | None, declare_option("DIRECTORY", "Also cut each window out as audio.")
    ] = None,
    min_threshold: Annotated[
        float,
        declare_option(
            "T",
            "Also evaluate event thresholds down to T, which is slower.  [default: the model's]",
            min=0.0,
            max=1.0,
        ),
    ] = 1.0,
    seed: Annotated[int, declare_option("N", "Random seed.", min=0)] = 0,
) -> None:
    """Draw windows of 5 s over the whole range of scores, for a person to check."""
    detector = work.configure_estimator(aedfast.load(model, features=index_flags.import_function()))
    selected = select_classes(classes or [], [*map(str, detector.classes_)], "the model has")
    recordings, root = _find_recordings(audio, clips, source, index_flags)
    prepare_outputs([output], [model, *audio])
    if clips:
        clips.mkdir(parents=True, exist_ok=True)
    failures = FailureReporter()
    with terminal.show_progress() as advance:
        rows = draw_sample(
            detector,
            recordings,
            output,
            n,
            selected or None,
            seed,
            min_threshold=min_threshold,
            root=root,
            model_path=model,
            progress=advance,
            on_error=failures,
        )
    if clips:
        _save_window_clips(SampleTable(output), clips, failures)
    terminal.print_message(
        f"Drew {terminal.format_count(len(rows), 'window')} into {output}. Fill its `present` "
        "column with 1 or 0, in a spreadsheet or in `aedfast review`. Then run `aedfast estimate`."
    )
    failures.exit_if_any()


def _find_recordings(
    audio: list[Path], clips: Path | None, source: SourceFlags, index_flags: IndexFlags
) -> tuple[Any, Path | None]:
    """Return an index, or the recordings and the directory that their names are relative to."""
    if any(map(is_index, audio)):
        if len(audio) > 1 or source != SourceFlags():
            raise InputError("an index comes with no other audio, and no --channel or --track")
        return index_flags.open_index(audio[0]), None
    if index_flags.archive:
        raise InputError("--audio says where an index's recordings are, and there is none")
    files = find_audio(audio)
    files = exclude_clips(files, clips, audio) if clips else files
    root = make_path_absolute(files[0].path).parents[len(Path(files[0].name).parts) - 1]
    return source.make_recordings([file.path for file in files]), root


def _save_window_clips(table: SampleTable, directory: Path, failures: FailureReporter) -> None:
    """Write a clip for each row that awaits a verdict, and name it in the ``clip`` column.

    A clip's name starts with its round and position, so a directory lists them in table order.
    """
    recordings = table.locate_recordings()
    pending: dict[str, dict[Path, Event]] = defaultdict(dict)
    for row in table.rows:
        if "round" in row.design and not row.present:
            event = Event(row.onset, row.offset, row.label)
            position = f"{row.design['round']}-{int(row.design['draw']) + 1:04}"
            path = make_clip_path(directory, f"{position}_{Path(row.filename).stem}", event)
            pending[row.filename][path] = event
            table.set_cell(row.cells, "clip", path.relative_to(directory).as_posix())
    table.write()
    for index, (name, events) in enumerate(pending.items()):
        try:
            save_clips(recordings[name], [*events.values()], [*events])
        except AudioError as error:
            failures(-1 - index, error)


def estimate(
    table: Annotated[Path, declare_argument("SAMPLE", "A table from `sample`, with verdicts.")],
    confidence: Annotated[float, declare_option("P", "The level of the intervals.")] = 0.9,
    group_pattern: GroupPattern = None,
    as_json: Annotated[bool, declare_flag("Print JSON.", "--json")] = False,
) -> None:
    """Estimate each sound's prevalence, and the model's precision and recall, with intervals."""
    result = aedfast.estimate_prevalence(table, confidence, group_pattern=group_pattern)
    if as_json:
        terminal.write_result(json.dumps(result, indent=2).encode() + b"\n")
        return
    for name, figures in result["classes"].items():
        _print_class(name, figures)
    print_summary(result)


def _format_estimate(values: Estimate, specification: str = ",.0f", scale: int = 1) -> str:
    value, low, high = ("?" if v is None else format(v * scale, specification) for v in values)
    return f"{value} ({low}-{high})"


def _format_percent(values: Estimate) -> str:
    """Show about two digits of the smallest value that is not zero."""
    smallest = min(filter(None, values), default=1.0)
    decimals = next((count for count in range(1, 6) if smallest * 10**count >= 0.1), 6)
    return _format_estimate(values, f".{decimals}f", 100)


def _print_class(name: str, figures: dict[str, Any]) -> None:
    terminal.print_line(
        f"{name}: {terminal.format_count(figures['verdicts'], 'verdict')}, "
        f"{len(figures['blank_rows']):,} blank, {len(figures['unsure_rows']):,} unsure. "
        f"The scores are from {Path(figures['model']).name}, and * marks its threshold."
    )
    rows = [
        [
            f"{entry['threshold']:.6g}" + "*" * (entry["threshold"] == figures["threshold"]),
            f"{entry['detections']:,}",
            _format_estimate(entry["precision"], ".2f"),
            _format_estimate(entry["recall"], ".2f"),
            _format_estimate(entry["false_alarms_per_hour"], ",.1f"),
        ]
        for entry in figures["thresholds"]
    ]
    headings = ["threshold", "detected", "precision", "recall", "false alarms an hour"]
    terminal.print_table(headings, rows)
    terminal.print_line()
    if figures["sites"]:
        rows = [
            [
                site or ".",
                f"{entry['windows']:,}",
                f"{entry['verdicts']:,}",
                _format_estimate(entry["count"]),
                _format_percent(entry["prevalence"]),
            ]
            for site, entry in figures["sites"].items()
        ]
        terminal.print_table(["site", "windows", "verdicts", "count", "prevalence %"], rows)
        terminal.print_line()


def print_summary(result: dict[str, Any]) -> None:
    """Print a line for each class of ``estimate_prevalence``'s result."""
    rows = [
        [
            name,
            _format_estimate(figures["count"]),
            _format_percent(figures["prevalence"]),
            f"{figures['detections']:,}",
            _format_estimate(figures["true_detections"]),
            _format_estimate(figures["precision"], ".2f"),
            _format_estimate(figures["recall"], ".2f"),
        ]
        for name, figures in result["classes"].items()
    ]
    headings = ["class", "count", "prevalence %", "detected", "true", "precision", "recall"]
    terminal.print_table(headings, rows)
    terminal.print_line(
        f"Counts are of windows of about 5 s. Intervals are at {result['confidence'] * 100:g}%."
    )
