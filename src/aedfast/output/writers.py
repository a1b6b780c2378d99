"""Writing result files, status files and audio clips."""

import errno
import os
import re
import wave
import zlib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from aedfast._serialization.atomic import atomic_write
from aedfast.audio.discovery import AudioFile, has_audio_suffix, make_path_absolute
from aedfast.audio.metadata import read_start_time
from aedfast.audio.reader import iter_interval_blocks, probe_recording
from aedfast.exceptions import AudioError, InputError
from aedfast.features.encoding import EncodingResult
from aedfast.labels.tables import encode_rows, quote_cell
from aedfast.output.formats import EventFormat, Format, Formats
from aedfast.output.run_state import RunState
from aedfast.types import Analysis, Event, Recording

DONE, NO_EVENTS, FAILED = "done", "no events", "failed"
_MAX_NAME_BYTES = 255  # on every common file system
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)

type Outcome = tuple[AudioFile, Analysis | AudioError]

_MAX_CLIP_SAMPLES = 2**31 - 64  # of 16 bits, in a WAV file
# Characters and names that some file system rejects, and a percent sign that resembles an escape.
_UNSAFE_CHARACTERS = re.compile(
    r'[\x00-\x1f<>:"/\\|?*]|^[. -]|[. ]$|%(?=[0-9a-f]{2})'
    r"|^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)).",
    re.IGNORECASE,
)
_CLIP_SUFFIX = re.compile(r"_\d{5,}\.\d{3}-\d{5,}\.\d{3}\.wav$")


def select_format(formats: Formats, name: str | None, path: Path | None) -> type[Format]:
    """Return the format called ``name``, or else the format of ``path``'s suffix."""
    if name is not None:
        if name.lower() not in formats:
            raise InputError(f"--format must be one of {', '.join(formats)}, got {name!r}")
        return formats[name.lower()]
    if path is None:
        return next(iter(formats.values()))
    for format_class in formats.values():
        if path.name.lower().endswith(format_class.suffix) and not path.is_dir():
            return format_class
    suffixes = ", ".join(dict.fromkeys(format_class.suffix for format_class in formats.values()))
    raise InputError(
        f"the output {path} must be a file that ends in one of {suffixes}; "
        f"or give --format, one of {', '.join(formats)}"
    )


def get_status_path(path: Path) -> Path:
    """Return an output's status file: ``events.status.tsv`` for ``events.tsv``."""
    path = path if path.name not in ("", "..") else make_path_absolute(path)
    if path.suffix.lower() in (".csv", ".tsv"):
        return path.with_suffix(".status" + path.suffix.lower())
    return path.with_name(path.name + ".status.tsv")


def get_provenance_path(path: Path) -> Path:
    """Return the file that names an output's model: ``events.tsv.run.json`` for ``events.tsv``."""
    path = make_path_absolute(path)
    return path.with_name(f"{path.name}.run.json")


def make_output_stems(files: Sequence[AudioFile]) -> list[str]:
    """Return a unique relative name for each recording's outputs: ``a/b`` for ``a/b.wav``."""
    # The name of a file that is missing, or on another drive, is an absolute path.
    names = [file.name.lstrip("/").replace(":/", "/") for file in files]
    stems = [name.rpartition(".")[0] if has_audio_suffix(name) else name for name in names]
    name_counts = Counter(
        text.casefold() for pair in zip(stems, names, strict=True) for text in {*pair}
    )
    return [
        stem if name_counts[stem.casefold()] == 1 else name
        for stem, name in zip(stems, names, strict=True)
    ]


def shorten_name(stem: str, suffix: str = "") -> str:
    """Return ``stem + suffix``. A name over 255 bytes has its stem truncated and a CRC added."""
    directory, separator, name = stem.rpartition("/")
    if len(os.fsencode(name + suffix)) > _MAX_NAME_BYTES:
        suffix = f"~{zlib.crc32(os.fsencode(name)):08x}{suffix}"
        while len(os.fsencode(name + suffix)) > _MAX_NAME_BYTES:
            name = name[:-1]
    return directory + separator + name + suffix


def list_result_paths(
    directory: Path, result_format: Format, files: Sequence[AudioFile]
) -> list[Path]:
    """Return each recording's result file in ``directory``, mirroring the input directories."""
    return [
        directory / shorten_name(stem, result_format.suffix) for stem in make_output_stems(files)
    ]


class StatusLog:
    """Counts the recordings by status, and passes the status file's rows to ``write``, if given."""

    def __init__(
        self,
        write: Callable[[bytes], object] | None = None,
        delimiter: str = "\t",
        clock_offset_hours: float = 0,
    ) -> None:
        self.counts: Counter[str] = Counter()
        self.seconds = 0.0
        self._write, self._delimiter = write, delimiter
        self._clock_offset_hours = clock_offset_hours
        if write:
            write(encode_rows([["filename", "status", "seconds", "detail", "start"]], delimiter))

    def add_result(
        self, file: AudioFile, seconds: float, notes: Sequence[str], status: str = DONE
    ) -> None:
        self.seconds += seconds
        self._add_row(file, status, f"{seconds:.3f}", "; ".join(notes))

    def iter_successes[Result: (Analysis, EncodingResult)](
        self,
        outcomes: Iterable[tuple[AudioFile, Result | AudioError]],
        result_format: Format | None = None,
    ) -> Iterator[tuple[AudioFile, Result]]:
        """Log every outcome, and yield the results. Raise ``InputError`` if there is none."""
        for file, outcome in outcomes:
            if isinstance(outcome, AudioError):
                self._add_row(file, FAILED, "", outcome.cause)
                continue
            lists_events = isinstance(result_format, EventFormat)
            is_empty = lists_events and isinstance(outcome, Analysis) and not outcome.events
            self.add_result(file, outcome.seconds, outcome.notes, NO_EVENTS if is_empty else DONE)
            yield file, outcome
        if self.counts[FAILED] == self.counts.total():
            raise InputError("no recording could be read or saved, so nothing was written")

    def _add_row(self, file: AudioFile, status: str, seconds: str, detail: str) -> None:
        self.counts[status] += 1
        if self._write is None:
            return
        name, detail = quote_cell(file.name, self._delimiter), quote_cell(detail, self._delimiter)
        start = read_start_time(file.path, self._clock_offset_hours)
        row = [name, status, seconds, detail, start.isoformat() if start else ""]
        self._write(encode_rows([row], self._delimiter))


@contextmanager
def open_status_log(
    output: Path, state: RunState, clock_offset_hours: float = 0
) -> Iterator[StatusLog]:
    """Yield the status log of ``output``. Its file is written if the block succeeds."""
    path = get_status_path(output)
    with state.write_file(path) as file:
        yield StatusLog(file.write, "," if path.suffix == ".csv" else "\t", clock_offset_hours)


def save_results(
    path: Path, result_format: Format, outcomes: Iterable[Outcome], state: RunState
) -> StatusLog:
    """Write one result file and its status file.

    Both are replaced atomically, and only if at least one recording has a result.
    """
    with (
        open_status_log(path, state, result_format.clock_offset_hours) as log,
        state.write_file(path) as file,
    ):
        return write_results(file.write, result_format, outcomes, log)


def write_results(
    write: Callable[[bytes], object],
    result_format: Format,
    outcomes: Iterable[Outcome],
    log: StatusLog,
) -> StatusLog:
    """Pass the header and each encoded result to ``write``, and return ``log``."""
    write(result_format.encode_header())
    for file, analysis in log.iter_successes(outcomes, result_format):
        write(result_format.encode_recording(file, analysis))
    return log


def save_in_directory(
    directory: Path,
    result_format: Format,
    files: Sequence[AudioFile],
    outcomes: Iterable[Outcome],
    state: RunState,
) -> Iterator[Outcome]:
    """Write a file for each analysis, and yield the outcomes. A failed write becomes an error."""
    created_directories: set[str] = set()
    for path, (file, outcome) in zip(
        list_result_paths(directory, result_format, files), outcomes, strict=True
    ):
        source = state.expect_files(
            file.path, result_format.suffix.encode(), [path] * isinstance(outcome, Analysis)
        )
        if isinstance(outcome, Analysis):
            file_format = replace(result_format)  # resets Raven's selection count
            approve = partial(state.approve_write, source)
            try:
                parent = str(path).rpartition(os.sep)[0]  # faster than path.parent
                if parent not in created_directories:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    created_directories.add(parent)
                with atomic_write(path, sole_writer=True, durable=False, approve=approve) as output:
                    output.write(
                        file_format.encode_header() + file_format.encode_recording(file, outcome)
                    )
                if state.edited_paths and path in state.edited_paths:
                    outcome = replace(outcome, notes=(*outcome.notes, f"the edited {path} is kept"))
            except OSError as error:
                outcome = AudioError(file.path, describe_write_error(error))
        yield file, outcome


def describe_write_error(error: OSError) -> str:
    """Return the cause of one failed write. Raise ``error`` if every other write would fail too."""
    if error.errno in _DISK_ERRORS:
        raise error
    return f"{error.filename}: {error.strerror}" if error.filename else str(error)


def make_clip_path(directory: Path, stem: str, event: Event) -> Path:
    """Return ``directory/label/stem_onset-offset.wav``, a layout that ``train`` accepts."""
    label = _UNSAFE_CHARACTERS.sub(lambda match: f"%{ord(match[0]):02X}", event.label)
    suffix = f"_{event.onset:09.3f}-{event.offset:09.3f}.wav"
    return directory / shorten_name(label) / shorten_name(stem, suffix)


def exclude_clips(files: list[AudioFile], directory: Path, inputs: list[Path]) -> list[AudioFile]:
    """Return ``files`` without the clips of earlier runs, if ``directory`` is inside an input."""
    real_directory = Path(os.path.realpath(directory))

    def select_inside(paths: Iterable[Path]) -> set[Path]:
        return {
            path for path in {*paths} if Path(os.path.realpath(path)).is_relative_to(real_directory)
        }

    clip_directories = select_inside(file.path.parent for file in files)
    clip_paths = [file.path for file in files if file.path.parent in clip_directories]
    recordings = [file for file in files if file.path.parent not in clip_directories]
    if clip_paths and (
        not recordings
        or select_inside(inputs)
        or not all(_CLIP_SUFFIX.search(path.name) for path in clip_paths)
    ):
        raise InputError(
            f"--clips {directory} contains input recordings; choose a separate directory"
        )
    return recordings


@dataclass
class ClipWriter:
    """Writes a clip per event. Existing clips are kept, except those of ``analyzed_indices``."""

    directory: Path
    files: Sequence[AudioFile]
    recordings: Sequence[Recording]
    state: RunState
    analyzed_indices: Container[int]
    incomplete_count: int = 0

    def write_clips(self, outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
        """Write each analysis's clips, and yield the outcomes, with a note if a clip failed."""
        self.directory.mkdir(parents=True, exist_ok=True)
        stems, kind = make_output_stems(self.files), self.state.make_key(self.directory)
        for index, (file, outcome) in enumerate(outcomes):
            events = outcome.events if isinstance(outcome, Analysis) else []
            clips = {make_clip_path(self.directory, stems[index], event): event for event in events}
            causes = self._save_recording_clips(
                index, self.state.expect_files(file.path, kind, clips), clips
            )
            if causes and isinstance(outcome, Analysis):
                self.incomplete_count += 1
                note = f"some clips are missing: {causes[0]}"
                outcome = replace(outcome, notes=(*outcome.notes, note))
            yield file, outcome

    def _save_recording_clips(
        self, index: int, source: bytes, clips: dict[Path, Event]
    ) -> list[str]:
        """Write the clips of the recording at ``index``, and return the cause of each failure."""
        causes = []

        def is_up_to_date(path: Path) -> bool:
            entry = self.state.entries.get(self.state.make_key(path))
            if not entry or entry.source != source or not path.is_file():
                return False
            status = path.stat()
            return status.st_size > 0 and status.st_mtime >= self.files[index].path.stat().st_mtime

        def approve_clip(path: Path, finished: Path) -> bool:
            if path.exists() and not path.stat().st_size:  # left by a power failure
                path.unlink()
            try:
                return self.state.approve_write(source, path, finished)
            except FileExistsError as error:  # the recording's other clips are still written
                causes.append(str(error))
                return False

        try:
            if not (index in self.analyzed_indices or self.state.overwrite):
                clips = {path: event for path, event in clips.items() if not is_up_to_date(path)}
            save_clips(self.recordings[index], [*clips.values()], [*clips], approve_clip)
        except AudioError as error:
            causes.append(error.cause)
        except OSError as error:
            causes.append(describe_write_error(error))
        return causes


def save_clips(
    recording: Recording,
    events: Sequence[Event],
    paths: Sequence[Path],
    approve: Callable[[Path, Path], bool] | None = None,
) -> None:
    """Write each event as mono 16-bit WAV, at the recording's own rate."""
    if not events:
        return
    sample_rate = probe_recording(recording).sample_rate
    if any((event.offset - event.onset) * sample_rate > _MAX_CLIP_SAMPLES for event in events):
        raise AudioError(recording, "an event is too long for a WAV clip, which holds 4 GB")
    clips: dict[int, tuple[wave.Wave_write, ExitStack]] = {}
    try:
        for index, block in iter_interval_blocks(
            recording, [event[:2] for event in events], sample_rate
        ):
            if index not in clips:
                clips[index] = _open_clip(paths[index], sample_rate, approve)
            if block is None:
                clips.pop(index)[1].close()
            else:
                samples = np.clip(np.rint(block * 2**15), -(2**15), 2**15 - 1).astype(np.int16)
                clips[index][0].writeframesraw(samples.tobytes())
    except BaseException:
        with ExitStack() as unfinished:  # passes the error to each, so that none is kept
            for _, stack in clips.values():
                unfinished.push(stack)
            raise


def _open_clip(
    path: Path, sample_rate: int, approve: Callable[[Path, Path], bool] | None
) -> tuple[wave.Wave_write, ExitStack]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        file = stack.enter_context(
            atomic_write(path, sole_writer=True, durable=False, approve=approve)
        )
        clip = stack.enter_context(wave.open(file, "wb"))
        clip.setparams((1, 2, sample_rate, 0, "NONE", ""))
        return clip, stack.pop_all()
