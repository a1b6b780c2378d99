"""Writing a command's results: the output format, the overwrite checks and resumable runs."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
lazy from datetime import datetime

from click.exceptions import Exit

from aedfast.cli import terminal
from aedfast.cli.options import EXIT_PARTIAL_FAILURE, EventFlags, ScanFlags, prepare_outputs
from aedfast.exceptions import AedfastError, AudioError, InputError
lazy from aedfast._parallel.mapping import track_progress
lazy from aedfast._utils.validation import check_fraction
lazy from aedfast.audio.discovery import AudioFile
lazy from aedfast.audio.metadata import read_start_times
lazy from aedfast.audio.reader import warn_editor_time_mismatch
lazy from aedfast.features.encoding import EncodingResult
lazy from aedfast.labels.class_names import get_name_key
lazy from aedfast.labels.tables import format_list
lazy from aedfast.output import writers
lazy from aedfast.output.formats import Format, Formats
lazy from aedfast.output.run_state import Codec, Journal, RunState, open_run_state
lazy from aedfast.output.writers import FAILED, StatusLog, get_status_path
lazy from aedfast.types import Analysis


class ResultJob:
    """The output that a command's flags select.

    A subclass sets ``result_format`` from ``format_class``.
    """

    result_format: Format
    has_status_file = True
    start_times: Sequence[datetime | None] = ()

    def __init__(
        self, formats: Formats, format_name: str | None, flags: ScanFlags, events: EventFlags
    ) -> None:
        self.flags, self.events = flags, events
        output_argument = flags.output or "-"
        self.output = None if output_argument in ("-", "/dev/stdout") else Path(output_argument)
        self.format_class = format_class = writers.select_format(formats, format_name, self.output)
        self.is_directory = self.output is not None and (
            self.output.is_dir()
            or output_argument.endswith(("/", os.sep))
            or not (
                format_class.has_filenames or output_argument.lower().endswith(format_class.suffix)
            )
        )
        # An offset without --activity can only be meant for the clock columns.
        self.has_clock = events.clock or (events.clock_offset is not None and not events.activity)
        if self.has_clock and not format_class.has_clock:
            clock_formats = ", ".join(name for name in formats if formats[name].has_clock)
            raise InputError(f"--clock needs a format with room for more columns: {clock_formats}")

    @contextmanager
    def open_state(
        self,
        command: str,
        files: list[AudioFile],
        inputs: list[Path],
        side_paths: Sequence[Path] = (),
    ) -> Iterator[RunState]:
        """Check that ``command`` may write the results for ``files``, and yield the run state.

        ``side_paths`` are further files that it writes through that state.
        Outdated result files are removed or reported when the block succeeds.
        """
        output, result_format = self.output, self.result_format
        if self.has_clock or self.events.activity:
            self.start_times = read_start_times(
                [file.name for file in files],
                [file.path for file in files],
                self.events.clock_offset or 0,
            )
        if not (self.is_directory or result_format.has_filenames or len(files) <= 1):
            raise InputError(
                f"a {result_format.suffix} file of this format holds one recording, and there are "
                f"{len(files):,}; give a directory and the format, as in -o labels/ --format "
                "audacity, or write one table, as in -o events.tsv"
            )
        if result_format.opens_in_editor:
            warn_editor_time_mismatch(file.path for file in files)
        paths, recording_paths = [*side_paths], []
        if output and self.is_directory:
            recording_paths = writers.list_result_paths(output, result_format, files)
        elif output:
            paths.append(output)
        if output and self.has_status_file:
            paths.append(writers.get_status_path(output))
        prepare_outputs([*paths, *recording_paths], inputs)
        if output:  # a search may have no matches, and so no path in the output directory
            output.parent.mkdir(parents=True, exist_ok=True)
        resume, overwrite = self.flags.resume, self.flags.overwrite
        with open_run_state(output, command, paths, overwrite=overwrite) as state:
            # A resumed run keeps and reports each conflicting file, and writes the others.
            if not (resume and state.entries):
                state.check_replaceable(recording_paths)
            yield state
            # Unless this run continues the earlier one, the same path may be another card's file.
            remove = resume or overwrite
            if outdated := state.find_outdated_files(remove=remove):
                reason = "were edited" if remove else "only --resume or --overwrite would remove"
                terminal.print_message(
                    f"warning: keeping outdated files that {reason}: {format_list(outdated, 3)}"
                )


def select_classes(values: list[str], known: list[str], error_prefix: str) -> list[str]:
    """Return the ``known`` classes that ``values`` list. A class name may contain a comma."""
    names_by_key = {get_name_key(name): name for name in known}
    selected = set()
    for value in values:
        parts = value.split(",")
        while parts:
            prefixes = (",".join(parts[:count]) for count in range(len(parts), 0, -1))
            name = next(
                (prefix for prefix in prefixes if get_name_key(prefix) in names_by_key), None
            )
            if name is None:
                raise InputError(
                    f"{error_prefix} no class {parts[0]!r}, only {format_list(known, 50)}"
                )
            selected.add(names_by_key[get_name_key(name)])
            parts = parts[name.count(",") + 1 :]
    return [name for name in known if name in selected]


def parse_thresholds(texts: list[str], model_classes: list[str]) -> float | dict[str, float] | None:
    """Parse ``--threshold`` values. One without a class applies to the remaining classes."""
    thresholds: dict[str, float] = {}  # the key "" is for the remaining classes
    for text in texts:
        name, equals, number = text.rpartition("=")
        try:
            value = check_fraction(float(number), "threshold", allow_zero=True)
        except ValueError:
            raise InputError(
                f"--threshold takes a score from 0 to 1, as 0.7 or dog=0.7, got {text!r}"
            ) from None
        keys = select_classes([name], model_classes, "the model has") if equals else [""]
        if thresholds.keys() & keys:
            raise InputError(f"--threshold {text} repeats an earlier --threshold; give one value")
        thresholds |= dict.fromkeys(keys, value)
    default = thresholds.pop("", None)
    if not thresholds:
        return default
    return thresholds if default is None else dict.fromkeys(model_classes, default) | thresholds


_MAX_PRINTED_WARNINGS = 10


class ResumableRun:
    """One pass over recordings. Its results are journaled if there is an ``output``."""

    def __init__(self, files: Sequence[AudioFile], output: Path | None, *, resume: bool) -> None:
        if resume and output is None:
            raise InputError("--resume needs an output file; name it with -o")
        self._files, self._output, self._resume = files, output, resume
        self._journal: Journal | None = None
        self._has_results = self._has_failures = False
        self._start_time = time.perf_counter()

    @contextmanager
    def use_journal(self, state: RunState, *, keep_results: bool) -> Iterator[None]:
        """Store results in the block. Without ``keep_results``, a complete run deletes them."""
        if self._output is None:
            yield
            return
        self._journal = state.journal
        try:
            yield
        except BaseException as error:
            is_refusal = isinstance(error, AedfastError) and not self._has_results
            if not is_refusal and self._journal.has_results:
                terminal.print_message("Stopped. To continue, add --resume to the same command.")
            raise
        if not self._has_failures:
            self._journal.mark_complete(keep_results=keep_results)

    def iter_outcomes[Result: (Analysis, EncodingResult)](
        self,
        model: Path,
        settings: object,
        compute: Callable[[list[int]], Iterable[Result | AudioError]],
        codec: Codec[Result],
        file_settings: Sequence[object] | None = None,
    ) -> Iterator[tuple[AudioFile, Result | AudioError]]:
        """Return each file with its result, in order. See ``Journal`` for the parameters."""
        if self._journal is None:
            return zip(self._files, compute(list(range(len(self._files)))), strict=True)
        self._journal.start_run(model, settings, resume=self._resume)
        results = self._journal.iter_results(
            [file.path for file in self._files], compute, codec, file_settings
        )
        if self._resume:
            count = terminal.format_count(len(self._files), "recording")
            terminal.print_message(
                f"Resuming: {self._journal.resumed_count:,} of {count} are already done."
            )
        return zip(self._files, results, strict=True)

    def report_outcomes[Result: (Analysis, EncodingResult)](
        self, outcomes: Iterable[tuple[AudioFile, Result | AudioError]]
    ) -> Iterator[tuple[AudioFile, Result | AudioError]]:
        """Yield the outcomes, and print progress, failures and the first warnings."""
        n_warnings = 0
        # A bar would be drawn over results that go to the same terminal.
        show_bars = bool(self._output) or not sys.stdout.isatty()
        with terminal.show_progress(enabled=show_bars) as advance:
            for file, result in track_progress(outcomes, len(self._files), "Analysing", advance):
                if isinstance(result, AudioError):
                    terminal.print_message(f"failed: {result}")
                    self._has_failures = True
                elif result.notes:
                    n_warnings += 1
                    if n_warnings <= _MAX_PRINTED_WARNINGS or self._output is None:
                        terminal.print_message(f"warning: {file.path}: {'; '.join(result.notes)}")
                self._has_results |= not isinstance(result, AudioError)
                yield file, result
        if n_warnings > _MAX_PRINTED_WARNINGS and self._output:
            terminal.print_message(
                f"warning: the status file has {n_warnings - _MAX_PRINTED_WARNINGS:,} more"
            )

    def finish_run(self, log: StatusLog) -> None:
        """Print the summary, and exit with the status for failed files if there were any."""
        n_failed = log.counts[FAILED]
        terminal.print_message(
            f"Analysed {terminal.format_count(len(self._files) - n_failed, 'recording')} "
            f"({terminal.format_duration(log.seconds)}) in "
            f"{time.perf_counter() - self._start_time:.1f} s."
            + (f" {n_failed:,} failed." if n_failed else "")
            + (f" Wrote {self._output} and {get_status_path(self._output)}" if self._output else "")
        )
        if n_failed:
            raise Exit(EXIT_PARTIAL_FAILURE)
