"""``aedfast tag`` and ``aedfast detect``."""

import io
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, cast
lazy import hashlib
lazy import json

from click.exceptions import Exit

import aedfast
from aedfast.cli import terminal
from aedfast.cli.declarations import declare_option
from aedfast.cli.jobs import ResultJob, ResumableRun, parse_thresholds, select_classes
from aedfast.cli.options import (
    EXIT_PARTIAL_FAILURE,
    Audio,
    Clock,
    ClockOffset,
    EventFlags,
    ExecutionFlags,
    IndexFlags,
    Model,
    ScanFlags,
    SourceFlags,
    write_output,
)
from aedfast.exceptions import AudioError, InputError
lazy from aedfast._serialization.atomic import open_output
lazy from aedfast._serialization.signature import is_index
lazy from aedfast.audio.discovery import AudioFile, find_audio
lazy from aedfast.audio.metadata import extract_groups
lazy from aedfast.audio.reader import read_blocks
lazy from aedfast.audio.stdin import PipedRecording
lazy from aedfast.detection.inference import resolve_thresholds
lazy from aedfast.labels.matching import normalize_path
lazy from aedfast.labels.reader import find_label_files, read_regions
lazy from aedfast.output.activity import Activity
lazy from aedfast.output.formats import EVENT_FORMATS, TAG_FORMATS, EventFormat, Formats
lazy from aedfast.output.run_state import ANALYSIS_CODEC, RunState
lazy from aedfast.output.writers import (
    DONE,
    NO_EVENTS,
    ClipWriter,
    Outcome,
    StatusLog,
    exclude_clips,
    get_provenance_path,
    get_status_path,
    open_status_log,
    save_in_directory,
    save_results,
    write_results,
)
lazy from aedfast.types import Analysis, Event, Recording


def tag(
    model: Model,
    audio: Audio,
    flags: ScanFlags,
    source: SourceFlags,
    work: ExecutionFlags,
    index_flags: IndexFlags,
    format_name: Annotated[
        str | None, declare_option("NAME", "csv, tsv or jsonl.  [default: by suffix]", "--format")
    ] = None,
    clock: Clock = False,
    clock_offset: ClockOffset = None,
) -> None:
    """Score each recording for each class, from 0 to 1."""
    events = EventFlags(clock=clock, clock_offset=clock_offset)
    job = ScanJob(model, TAG_FORMATS, format_name, flags, events, source, work, index_flags)
    job.scan("tag", audio)


def detect(
    model: Model,
    audio: Audio,
    flags: ScanFlags,
    events: EventFlags,
    source: SourceFlags,
    work: ExecutionFlags,
    index_flags: IndexFlags,
    format_name: Annotated[
        str | None,
        declare_option(
            "NAME",
            "tsv, csv, jsonl, raven, audacity, vtt or scores.  [default: by suffix]",
            "--format",
        ),
    ] = None,
) -> None:
    """List the events in each recording, with their times.

    Give - as the AUDIO to listen to standard input, and print each event as it ends.
    """
    job = ScanJob(model, EVENT_FORMATS, format_name, flags, events, source, work, index_flags)
    if audio == [Path("-")]:
        _detect_from_stdin(job)
    else:
        job.scan("detect", audio)


class ScanJob(ResultJob):
    """One pass of a detector over recordings, written in the selected format."""

    def __init__(
        self,
        model: Path,
        formats: Formats,
        format_name: str | None,
        flags: ScanFlags,
        events: EventFlags,
        source: SourceFlags,
        work: ExecutionFlags,
        index_flags: IndexFlags,
    ) -> None:
        super().__init__(formats, format_name, flags, events)
        self.model, self.source, self.work, self.index_flags = model, source, work, index_flags
        self.detector = work.configure_estimator(
            aedfast.load(model, features=index_flags.import_function())
        )
        model_classes = [str(name) for name in self.detector.classes_]
        self.classes = select_classes(events.classes or [], model_classes, "the model has") or None
        self.threshold = parse_thresholds(events.threshold or [], model_classes)
        band = (self.detector.fmin or 0.0, self.detector.fmax or self.detector.sample_rate_ / 2)
        self.result_format = self.format_class(
            self.classes or model_classes,
            band,
            source.channel or 1,
            self.has_clock,
            events.clock_offset or 0,
        )
        if events.group_pattern is not None and not events.activity:
            raise InputError("--group-pattern applies to --activity, which was not given")
        if events.activity and events.activity.suffix.lower() not in (".csv", ".tsv"):
            raise InputError(f"--activity must name a .csv or .tsv file, got {events.activity}")

    @contextmanager
    def open_run(
        self, command: str, files: list[AudioFile], inputs: list[Path]
    ) -> Iterator[RunState]:
        """Call ``open_state``, and write the output's provenance file if the block succeeds."""
        paths = [get_provenance_path(self.output)] if self.output else []
        with self.open_state(command, files, inputs, paths) as state, ExitStack() as stack:
            for path in paths:
                text = json.dumps(self._describe_run(command), indent=2)
                stack.enter_context(state.write_file(path)).write(f"{text}\n".encode())
            yield state

    def _describe_run(self, command: str) -> dict[str, object]:
        model = self.detector.model_
        thresholds = model.calibration.tag_thresholds
        if command == "detect":
            thresholds = resolve_thresholds(model, self.detector.parents, self.threshold)
        return {
            "release": aedfast.__version__,
            "command": command,
            "model": str(self.model),
            "model_sha256": hashlib.sha256(self.model.read_bytes()).hexdigest(),
            "method": model.method,
            "classes": self.result_format.classes,
            "thresholds": dict(zip(model.classes, thresholds.tolist(), strict=True)),
            "clock_offset": self.result_format.clock_offset_hours,
        }

    @contextmanager
    def _open_activity(
        self, files: list[AudioFile], inputs: list[Path]
    ) -> Iterator[Activity | None]:
        """Yield the counts for ``--activity``, and write their table if the block succeeds."""
        if (path := self.events.activity) is None:
            yield None
            return
        outputs = [self.output, get_status_path(self.output)] if self.output else []
        if path.resolve() in map(Path.resolve, outputs):
            raise InputError(f"--activity {path} is also a result file; name another file")
        names, paths = [normalize_path(file.name) for file in files], [file.path for file in files]
        sites = extract_groups(names, self.events.group_pattern, paths)
        activity = Activity(self.result_format.classes, sites, self.start_times)
        with write_output(
            path, inputs, command="detect --activity", overwrite=self.flags.overwrite
        ) as file:
            yield activity
            file.writelines(activity.encode_table("," if path.suffix.lower() == ".csv" else "\t"))

    def scan(self, command: str, audio: list[Path]) -> None:
        """Analyse the recordings, and write the results."""
        flags, events, output = self.flags, self.events, self.output
        if Path("-") in audio or events.raw_rate:
            raise InputError(
                "standard input is read by `aedfast detect MODEL -`, with no other audio"
            )
        files, recordings, scan_inputs = self._resolve_inputs(audio)
        result_format, run = self.result_format, ResumableRun(files, output, resume=flags.resume)
        skip_files = find_label_files(flags.skip) if flags.skip else []
        skip = read_regions(skip_files, files) if flags.skip else None
        inputs = [self.model, *audio, *skip_files, *(file.path for file in files)]
        requested_outputs = {
            "events": isinstance(result_format, EventFormat)
            or bool(events.clips or events.activity),
            "timeline": result_format.needs_timeline,
        }

        analyzed_indices: set[int] = set()

        def analyze_recordings(indices: list[int]) -> Iterator[Analysis | AudioError]:
            analyzed_indices.update(indices)
            return self.detector.scan(
                [scan_inputs[index] for index in indices],
                threshold=self.threshold,
                classes=self.classes,
                skip=None if skip is None else [skip[index] for index in indices],
                **requested_outputs,
            )

        is_index_scan = scan_inputs is not recordings
        settings = self.threshold, self.classes, self.source, requested_outputs, is_index_scan
        with (
            self.open_run(command, files, inputs) as state,
            self._open_activity(files, inputs) as activity,
            run.use_journal(state, keep_results=not result_format.needs_timeline),
        ):
            clips = events.clips and ClipWriter(
                events.clips, files, recordings, state, analyzed_indices
            )
            outcomes = run.iter_outcomes(
                self.model, settings, analyze_recordings, ANALYSIS_CODEC, skip
            )
            outcomes = _count_activity(activity, outcomes) if activity else outcomes
            outcomes = clips.write_clips(outcomes) if clips else outcomes
            if output and self.is_directory:
                outcomes = save_in_directory(output, result_format, files, outcomes, state)
            outcomes = run.report_outcomes(outcomes)
            if output is None:
                log = write_results(terminal.write_result, result_format, outcomes, StatusLog())
            elif self.is_directory:
                with open_status_log(output, state, result_format.clock_offset_hours) as log:
                    deque(log.iter_successes(outcomes, result_format), maxlen=0)
            else:
                log = save_results(output, result_format, outcomes, state)
        run.finish_run(log)
        if clips and (count := clips.incomplete_count):
            terminal.print_message(
                f"Clips are missing for {terminal.format_count(count, 'recording')}."
            )
            raise Exit(EXIT_PARTIAL_FAILURE)

    def _resolve_inputs(
        self, audio: list[Path]
    ) -> tuple[list[AudioFile], Sequence[Recording], Sequence[Recording]]:
        """Return the files, their audio, and what to scan: that audio, or an index's vectors."""
        clips = self.events.clips
        if not any(map(is_index, audio)):
            if self.index_flags.archive:
                raise InputError("--audio says where an index's recordings are, and there is none")
            files = find_audio(audio)
            files = exclude_clips(files, clips, audio) if clips else files
            recordings = self.source.make_recordings([file.path for file in files])
            return files, recordings, recordings
        if len(audio) > 1 or self.source != SourceFlags():
            raise InputError("an index comes with no other audio, and no --channel or --track")
        archive = self.index_flags.open_index(audio[0]).archive
        archive.check_features(self.detector.model_.features)
        stored = [*map(archive.get_stored_recording, archive.entries)]
        files = [
            AudioFile(entry.name, Path(recording))
            for entry, recording in zip(archive.entries, stored, strict=True)
        ]
        self.result_format = replace(
            self.result_format, channel=archive.snapshot.settings["options"].get("channel", 1)
        )
        return files, [recording.audio for recording in stored], stored


def _count_activity(activity: Activity, outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
    for index, (file, outcome) in enumerate(outcomes):
        if isinstance(outcome, Analysis):
            activity.add_recording(index, outcome)
        yield file, outcome


_BLOCK_SECONDS = 0.1
_SIGNAL_POLL_SECONDS = 0.5


def _end_input(*_: object) -> None:
    # An exception would be lost inside the decoder. Redirecting makes it read end-of-file.
    with Path(os.devnull).open("rb") as null_file:
        os.dup2(null_file.fileno(), sys.stdin.fileno())


def _end_input_on_signals(stack: ExitStack) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        stack.callback(signal.signal, signal_number, signal.signal(signal_number, _end_input))
    if sys.platform != "win32":
        # A signal that comes just before a read is not handled until that is interrupted.
        previous = signal.signal(signal.SIGALRM, lambda *_: None)
        stack.callback(signal.signal, signal.SIGALRM, previous)
        signal.setitimer(signal.ITIMER_REAL, _SIGNAL_POLL_SECONDS, _SIGNAL_POLL_SECONDS)
        stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)


def _detect_from_stdin(job: ScanJob) -> None:
    """Write each event as it ends, until end-of-file. Ctrl-C ends the input."""
    stdin_file = AudioFile("-", Path("-"))
    result_format, events, output = job.result_format, job.events, job.output
    for flag, value in {
        "--resume": job.flags.resume,
        "--skip": job.flags.skip,
        "--clips": events.clips,
        "--clock": job.has_clock,
        "--activity": events.activity,
        "--scheduler": job.work.scheduler,
    }.items():
        if value:
            raise InputError(f"{flag} does not apply to standard input")
    if job.is_directory or not isinstance(result_format, EventFormat):
        raise InputError("standard input gives one list of events, not scores or a directory")
    if sys.stdin.isatty():
        raise InputError("standard input is the terminal; pipe audio into it, or name a file")

    rate = job.detector.sample_rate_
    recording = PipedRecording(
        cast(io.BufferedIOBase, sys.stdin.buffer),
        raw_format=None if events.raw_rate is None else (events.raw_rate, events.raw_channels),
        channel=job.source.channel,
        track=job.source.track,
    )
    block_samples = round(_BLOCK_SECONDS * rate)
    blocks = read_blocks(recording, rate, fmax=result_format.band[1], block_samples=block_samples)
    stream = job.detector.stream(rate, threshold=job.threshold, classes=job.classes)
    n_samples = n_events = 0
    with ExitStack() as stack:
        state = stack.enter_context(
            job.open_run("detect", [stdin_file], [job.model, Path("/dev/stdin")])
        )
        _end_input_on_signals(stack)
        block = next(blocks)  # an earlier output is kept if the input is not audio
        write: Callable[[bytes], object] = terminal.write_result
        flush = sys.stdout.flush
        if output is not None:
            get_status_path(output).unlink(missing_ok=True)
            get_provenance_path(output).unlink(missing_ok=True)
            file = stack.enter_context(open_output(output))
            write, flush = file.write, file.flush

        def write_events(finished_events: list[Event], seconds: float) -> None:
            nonlocal n_events
            if finished_events:
                n_events += len(finished_events)
                write(result_format.encode_events(stdin_file, finished_events, seconds))
                flush()

        write(result_format.encode_header())
        flush()
        for samples, ending in chain([block], blocks):
            n_samples += len(samples)
            write_events(stream.push_decoded(samples), n_samples / rate)
            if ending:
                write_events(stream.close(), ending.seconds)
        assert ending
        if output is not None:
            state.approve_write(b"", output, output)
            with open_status_log(output, state) as log:
                log.add_result(
                    stdin_file, n_samples / rate, ending.notes, DONE if n_events else NO_EVENTS
                )
    for note in ending.notes:
        terminal.print_message(f"warning: standard input: {note}")
    event_count = terminal.format_count(n_events, "event")
    terminal.print_message(f"Found {event_count} in {terminal.format_duration(n_samples / rate)}.")
