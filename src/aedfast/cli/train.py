"""``aedfast train``."""

from pathlib import Path
from typing import Annotated, Any

from click.exceptions import Exit

import aedfast
from aedfast.cli import terminal
from aedfast.cli.declarations import declare_flag, declare_option
from aedfast.cli.info import print_description
from aedfast.cli.options import (
    EXIT_PARTIAL_FAILURE,
    Audio,
    DetectorFlags,
    ExecutionFlags,
    FailureReporter,
    LabelFlags,
    Overwrite,
    SourceFlags,
    check_model_output,
    prepare_outputs,
)
from aedfast.exceptions import InputError
lazy from aedfast.audio.discovery import find_audio
lazy from aedfast.cli.dry_run import show_training_set
lazy from aedfast.detector import Detector
lazy from aedfast.labels.annotations import Labels
lazy from aedfast.labels.tables import TABLE_SUFFIXES, format_list


def train(
    audio: Audio,
    labels: LabelFlags,
    settings: DetectorFlags,
    source: SourceFlags,
    work: ExecutionFlags,
    output: Annotated[
        Path | None, declare_option("FILE", "The model to write.", "--output", "-o")
    ] = None,
    dry_run: Annotated[
        bool, declare_flag("Only show what training would see.", "--dry-run")
    ] = False,
    backgrounds: Annotated[
        list[Path] | None,
        declare_option("DIRECTORY", "Background audio to mix the training clips into."),
    ] = None,
    index: Annotated[
        Path | None, declare_option("INDEX", "Use its features, and its archive as backgrounds.")
    ] = None,
    add_to: Annotated[
        Path | None,
        declare_option("MODEL", "Keep this model's classes, and learn only the new ones."),
    ] = None,
    adapt: Annotated[
        Path | None,
        declare_option("MODEL", "Update this model and its thresholds from verdicts."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Learn a model from tagged recordings."""
    keywords = settings.get_params()
    training_only = [
        flag for flag, value in [("--add-to", add_to), ("--backgrounds", backgrounds)] if value
    ]
    training_only += sorted(keywords.keys() - {"features", "parents", "precision"})
    if adapt and training_only:
        raise InputError(
            f"--adapt keeps the model's classes and settings, so it takes no {training_only[0]}"
        )
    if dry_run:
        missing: list[str] = []
        training_set = labels.read_training_set(audio, source, missing)
        if not show_training_set(
            training_set, source.make_recordings(training_set.paths), missing, work
        ):
            raise Exit(EXIT_PARTIAL_FAILURE)
        return
    if output is None:
        raise InputError("name the model to write, as in: -o model.aed")
    if output.suffix.lower() in TABLE_SUFFIXES:
        raise InputError(f"the output {output} is named like a table; name the model, as in m.aed")

    training_set = labels.read_training_set(audio, source)
    background_paths = [file.path for file in find_audio(backgrounds)] if backgrounds else []
    other_inputs = [
        *background_paths,
        *labels.list_files(),
        *filter(None, [add_to, adapt, index, settings.parents]),
    ]
    prepare_outputs(
        [output], [*audio, *training_set.paths, *training_set.unlabelled, *other_inputs]
    )
    check_model_output(output, overwrite=overwrite)
    if not adapt:  # Verdicts cover a small part of an archive.
        report_unlabelled(training_set)

    function, base = keywords.get("features"), add_to or adapt
    detector = aedfast.load(base, features=function) if base else aedfast.Detector()
    work.configure_estimator(detector.set_params(**keywords))
    fit_params: dict[str, Any] = {"index": index and aedfast.Index(index, features=function)}
    if not adapt:
        fit_params["backgrounds"] = source.make_recordings(background_paths) or None
        fit_params["add"] = add_to is not None
    failures = fit_detector(detector, training_set, source, adapt=bool(adapt), **fit_params)
    detector.save(output)
    print_description(detector.describe())
    terminal.print_line()
    terminal.print_line(f"Wrote {output}")
    failures.exit_if_any()


def report_unlabelled(labels: Labels) -> None:
    if labels.unlabelled:
        count = terminal.format_count(len(labels.unlabelled), "recording")
        terminal.print_message(
            f"Leaving out {count} without labels: {format_list(labels.unlabelled, 3)}"
        )


def fit_detector(
    detector: Detector,
    labels: Labels,
    source: SourceFlags,
    *,
    adapt: bool = False,
    **fit_params: Any,
) -> FailureReporter:
    """Fit with progress bars, and print the error of each unreadable recording."""
    failures, fit = FailureReporter(), detector.partial_fit if adapt else detector.fit
    with terminal.show_progress() as advance:
        fit(source.apply_to_labels(labels), progress=advance, on_error=failures, **fit_params)
    return failures
