"""``aedfast report``."""

from pathlib import Path
from typing import Annotated

import aedfast
from aedfast.cli import terminal
from aedfast.cli.declarations import declare_flag, declare_option
from aedfast.cli.evaluate import AssumeEmpty
from aedfast.cli.jobs import parse_thresholds
from aedfast.cli.options import (
    Audio,
    ClockOffset,
    FailureReporter,
    FeatureFlags,
    GroupPattern,
    Jobs,
    Model,
    Overwrite,
    SourceFlags,
    TableFlags,
    Thresholds,
    write_output,
)
from aedfast.exceptions import InputError
lazy from aedfast.audio.discovery import find_audio
lazy from aedfast.evaluation.annotation_sets import read_reference_files
lazy from aedfast.labels.reader import find_label_files
lazy from aedfast.report.page import write_report


def report(
    model: Model,
    audio: Audio,
    table: TableFlags,
    feature_flags: FeatureFlags,
    source: SourceFlags,
    output: Annotated[Path, declare_option("FILE", "The page to write.", "--output", "-o")] = Path(
        "report.html"
    ),
    labels: Annotated[
        list[Path] | None,
        declare_option(
            "LABELS", "A label file or directory, or class directories.", "--labels", "--reference"
        ),
    ] = None,
    assume_empty: AssumeEmpty = False,
    clips: Annotated[
        int, declare_option("N", "The maximum number of clips per class.", min=1)
    ] = 12,
    threshold: Thresholds = None,
    clock: Annotated[
        bool, declare_flag("Draw activity by site, date and hour.", "--clock")
    ] = False,
    clock_offset: ClockOffset = None,
    group_pattern: GroupPattern = None,
    overwrite: Overwrite = False,
    jobs: Jobs = None,
) -> None:
    """Write a web page on which to see, hear and check what a model finds."""
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"the output {output} must end in .html")
    detector = aedfast.load(model, features=feature_flags.import_function())
    detector.n_threads = jobs
    thresholds = parse_thresholds(threshold or [], [*map(str, detector.classes_)])
    files = find_audio(audio)
    paths = [file.path for file in files]
    inputs = [model, *paths, *find_label_files(labels or ())]
    failures = FailureReporter()
    with (
        write_output(output, inputs, command="report", overwrite=overwrite) as page_file,
        terminal.show_progress() as advance,
    ):
        write_report(
            detector,
            dict(zip((file.name for file in files), source.make_recordings(paths), strict=True)),
            page_file,
            reference=read_reference_files(labels, None, table.make_table_options(source.channel))
            if labels
            else None,
            assume_empty=assume_empty,
            n_clips=clips,
            threshold=thresholds,
            clock=clock,
            clock_offset=clock_offset,
            group_pattern=group_pattern,
            progress=advance,
            on_error=failures,
        )
    terminal.print_line(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB)")
    failures.exit_if_any()
