"""The arguments, flag groups, exit statuses and output checks that commands share.

A command declares one parameter of a group's type, and ``make_command`` expands it to the flags.
"""

import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, BinaryIO
lazy from pkgutil import resolve_name

from click.exceptions import Exit

import aedfast
from aedfast.cli import terminal
from aedfast.cli.declarations import declare_argument, declare_flag, declare_option
from aedfast.exceptions import AudioError, InputError, ModelFileError
lazy from aedfast._serialization.model_file import FunctionPlaceholder
lazy from aedfast._serialization.signature import is_index, list_index_files
lazy from aedfast._utils.validation import EstimatorMixin
lazy from aedfast.audio.discovery import AudioPath, has_audio_suffix
lazy from aedfast.labels.annotations import Labels
lazy from aedfast.labels.columns import TableOptions
lazy from aedfast.labels.reader import find_label_files, load_training_labels, read_parents
lazy from aedfast.output.run_state import open_run_state
lazy from aedfast.search.index import Index
lazy from aedfast.types import Recording

EXIT_PARTIAL_FAILURE = 1
EXIT_ERROR = 2


# Click would refuse the whole run for one unreadable recording.
Audio = Annotated[
    list[Path],
    declare_argument("AUDIO", "Audio or video files, or directories.", readable=False),
]
Model = Annotated[Path, declare_argument("MODEL", "A model that `train` wrote.")]
Jobs = Annotated[int | None, declare_option("N", "Threads.  [default: all]", "--jobs", "-j", min=1)]
Resume = Annotated[
    bool, declare_flag("Skip the files that an earlier run has finished.", "--resume")
]
Overwrite = Annotated[
    bool,
    declare_flag("Replace outputs even if edited, or not this command's.", "--overwrite"),
]
SampleRate = Annotated[
    int | None, declare_option("HZ", "The analysis rate. [default: the lowest common one]")
]
Fmin = Annotated[float | None, declare_option("HZ", "Ignore sound below this frequency.")]
Fmax = Annotated[float | None, declare_option("HZ", "Ignore sound above this frequency.")]
GroupPattern = Annotated[
    str | None,
    declare_option(
        "REGEX", "Takes each recording's site or other group from its relative path, as '^[^/]+'."
    ),
]
Thresholds = Annotated[
    list[str] | None,
    declare_option(
        "[CLASS=]T",
        "The score an event needs, for all classes or for one; may be repeated.  "
        "[default: the model's]",
    ),
]
ClockOffset = Annotated[
    float | None, declare_option("HOURS", "Add this to clock times, as 10 to make UTC into UTC+10.")
]

_SETTING_LITERALS = {"true": True, "false": False, "none": None}


class FailureReporter:
    """An ``on_error`` callback that prints each unreadable recording's error."""

    def __init__(self) -> None:
        self._indices: set[int] = set()

    def __call__(self, index: int, error: AudioError) -> None:
        self._indices.add(index)
        terminal.print_message(f"failed: {error}")

    def exit_if_any(self) -> None:
        if count := len(self._indices):
            terminal.print_message(
                f"Left out {terminal.format_count(count, 'unreadable recording')}."
            )
            raise Exit(EXIT_PARTIAL_FAILURE)


def prepare_outputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse, before the work starts, outputs that would replace an input or cannot be written.

    An index directory among the ``inputs`` stands for the index's files.
    """
    existing, directories = {}, set()
    for output in outputs:
        with suppress(FileNotFoundError):
            status = output.stat()
            if not stat.S_ISREG(status.st_mode):
                raise InputError(f"the output {output} is a directory or a device; name a file")
            existing[status.st_dev, status.st_ino] = output
        # "-o *.wav" makes the first recording the output, and leaves it out of the inputs.
        if has_audio_suffix(output.name):
            raise InputError(f"the output {output} is named like a recording; name another file")
        directories.add(output.parent)
    pending = list(inputs) if existing else []
    while pending:
        with suppress(OSError):  # a missing input is reported when it is read
            status = (path := pending.pop()).stat()
            if stat.S_ISDIR(status.st_mode) and is_index(path):
                pending += list_index_files(path)
            if conflict := existing.get((status.st_dev, status.st_ino)):
                raise InputError(f"the output {conflict} is also an input; name another file")
    for directory in directories:
        directory.mkdir(parents=True, exist_ok=True)
    for path in (*existing.values(), *directories):
        if not os.access(path, os.W_OK):
            raise InputError(f"there is no permission to write {path}")


def check_model_output(output: Path, *, overwrite: bool) -> None:
    """Raise ``InputError`` if ``output`` holds anything but a detector, unless ``overwrite``."""
    if overwrite or not output.exists() or not output.stat().st_size:
        return
    try:
        aedfast.load(output, features=FunctionPlaceholder())
    except ModelFileError:
        raise InputError(
            f"{output} is there already, and is not a detector model; choose another output, "
            "or pass --overwrite to replace it"
        ) from None


@contextmanager
def write_output(
    output: Path, inputs: Iterable[Path], *, command: str, overwrite: bool
) -> Iterator[BinaryIO]:
    """Check that ``command`` may replace ``output``, and yield a file that atomically does so."""
    prepare_outputs([output], inputs)
    with (
        open_run_state(output, command, [output], overwrite=overwrite) as state,
        state.write_file(output) as file,
    ):
        yield file


@dataclass(frozen=True)
class SourceFlags:
    """The channel and the track to read from each file."""

    channel: Annotated[
        int | None,
        declare_option("N", "Read only this channel, from 1.  [default: their mean]", min=1),
    ] = None
    track: Annotated[int | None, declare_option("N", "Read this audio track, from 1.", min=1)] = (
        None
    )

    def make_recordings(self, paths: Sequence[Path]) -> list[Recording]:
        """Return the paths as recordings that select this channel and track."""
        if self.channel is None and self.track is None:
            return list(paths)
        return [AudioPath(path, channel=self.channel, track=self.track) for path in paths]

    def apply_to_labels(self, labels: Labels) -> Labels:
        """Return ``labels`` with paths that select this channel and track."""
        paths: list[Any] = self.make_recordings(labels.paths)
        return replace(labels, paths=paths)


@dataclass(frozen=True)
class ExecutionFlags:
    """Threads, cache and cluster. Results do not depend on these."""

    jobs: Jobs = None
    cache: Annotated[
        Path | None,
        declare_option("DIRECTORY", "Where training keeps features, to skip decoding next time."),
    ] = None
    scheduler: Annotated[
        str | None, declare_option("ADDRESS", "Spread the files over this Dask cluster.")
    ] = None

    def get_params(self) -> dict[str, Any]:
        """Return the arguments for a detector, an encoder or an index."""
        values = {"n_threads": self.jobs, "cache": self.cache, "scheduler": self.scheduler}
        return {name: value for name, value in values.items() if value is not None}

    def configure_estimator[Estimator: EstimatorMixin[Any]](
        self, estimator: Estimator
    ) -> Estimator:
        """Set these parameters on a detector or an encoder, and return it."""
        return estimator.set_params(**self.get_params())


@dataclass(frozen=True)
class FeatureFlags:
    """A custom feature function. No other code imports a function by name."""

    features: Annotated[
        str | None, declare_option("MODULE:FUNCTION", "Your own function from audio to features.")
    ] = None

    def import_function(self) -> Any:
        """Import the function, also from the working directory, or return None."""
        if self.features is None:
            return None
        if not re.fullmatch(r"[\w.]+:[\w.]+", self.features):
            raise InputError(f"--features takes MODULE:FUNCTION, got {self.features!r}")
        working_directory = str(Path.cwd())
        if working_directory not in sys.path:
            sys.path.append(working_directory)  # last, so that no file here shadows a library
        try:
            function = resolve_name(self.features)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"--features {self.features}: {error}") from None
        if not callable(function):
            raise InputError(f"--features {self.features} is not a function")
        return function


@dataclass(frozen=True)
class IndexFlags(FeatureFlags):
    """The flags that opening an index may need."""

    archive: Annotated[
        Path | None,
        declare_option("DIRECTORY", "Where an index's audio is, if it has moved.", "--audio"),
    ] = None

    def open_index(self, path: Path, **keywords: Any) -> Index:
        """Open the index in the directory ``path``."""
        return Index(path, audio=self.archive, features=self.import_function(), **keywords)


Clock = Annotated[
    bool, declare_flag("Add clock times, from the files' names or headers.", "--clock")
]


@dataclass(frozen=True)
class ScanFlags:
    """The flags of ``tag`` and ``detect``."""

    output: Annotated[
        str | None,
        declare_option("PATH", "The results.  [default: standard output]", "--output", "-o"),
    ] = None
    resume: Resume = False
    overwrite: Overwrite = False
    skip: Annotated[
        list[Path] | None, declare_option("LABELS", "Skip the timed regions in this label file.")
    ] = None


@dataclass(frozen=True)
class EventFlags:
    """The flags of ``detect`` alone."""

    threshold: Thresholds = None
    classes: Annotated[
        list[str] | None, declare_option("A,B", "Find only these classes.  [default: all]")
    ] = None
    clips: Annotated[
        Path | None, declare_option("DIRECTORY", "Also cut each event out as audio.")
    ] = None
    clock: Clock = False
    clock_offset: ClockOffset = None
    activity: Annotated[
        Path | None, declare_option("FILE", "Also write the detections by site, date and hour.")
    ] = None
    group_pattern: GroupPattern = None
    raw_rate: Annotated[
        int | None, declare_option("HZ", "Standard input is raw 16-bit samples at this rate.")
    ] = None
    raw_channels: Annotated[
        int, declare_option("N", "The number of channels of raw input.", min=1)
    ] = 1


@dataclass(frozen=True)
class TableFlags:
    """How to read label tables."""

    file_column: Annotated[str | None, declare_option("HEADING", "The column of file names.")] = (
        None
    )
    label_column: Annotated[str | None, declare_option("HEADING", "The column of labels.")] = None
    onset_column: Annotated[str | None, declare_option("HEADING", "The column of start times.")] = (
        None
    )
    offset_column: Annotated[str | None, declare_option("HEADING", "The column of end times.")] = (
        None
    )
    fold_column: Annotated[str | None, declare_option("HEADING", "The column of folds.")] = None
    group_column: Annotated[
        str | None,
        declare_option("HEADING", "The column that marks related recordings, such as a site."),
    ] = None
    separator: Annotated[
        str | None,
        declare_option("TEXT", "What separates the tags in a cell; '' keeps cells whole."),
    ] = None
    ignore_times: Annotated[
        bool, declare_flag("Read a timed table as tags on whole files.", "--ignore-times")
    ] = False
    encoding: Annotated[str | None, declare_option("NAME", "The label file's text encoding.")] = (
        None
    )
    sheet: Annotated[str | None, declare_option("NAME", "The sheet of a workbook to read.")] = None
    class_name: Annotated[
        str | None,
        declare_option("NAME", "The class of the rows that have no label, such as plain boxes."),
    ] = None

    def make_table_options(self, channel: int | None = None) -> TableOptions:
        """Return these flags as ``TableOptions``."""
        values = {field.name: getattr(self, field.name) for field in fields(TableFlags)}
        return TableOptions(**values, channel=channel)


@dataclass(frozen=True)
class LabelFlags(TableFlags):
    """Where the labels are, and how to read them."""

    labels: Annotated[
        list[Path] | None,
        declare_option("FILE", "A label file, or a directory of them.  [default: directory names]"),
    ] = None
    group_pattern: GroupPattern = None

    def list_files(self) -> list[Path]:
        """Return the label files, which no output may replace."""
        return find_label_files(self.labels) if self.labels else []

    def read_training_set(
        self, audio: list[Path], source: SourceFlags, missing: list[str] | None = None
    ) -> Labels:
        """Read the training set. Given ``missing``, collect the rows without audio in it."""
        for path in audio:
            if not path.exists():
                raise InputError(f"no such file or directory: {path}")
            if not self.labels and path.suffix.lower() in (".csv", ".tsv", ".xlsx"):
                raise InputError(f"{path} is not audio; if it holds labels, put --labels before it")
        sources, audio_paths = (self.labels, audio) if self.labels else (audio, None)
        options = self.make_table_options(source.channel)
        return load_training_labels(sources, audio_paths, options, missing, self.group_pattern)


@dataclass(frozen=True)
class DetectorFlags(FeatureFlags):
    """The settings of a new detector."""

    method: Annotated[
        str | None, declare_option("NAME", "How to learn, such as mifv or misup.")
    ] = None
    precision: Annotated[
        float | None,
        declare_option("P", "Set thresholds so that this fraction of detections is correct."),
    ] = None
    unmarked: Annotated[
        str | None,
        declare_option(
            "MODE", "Time between timed labels: absent or unknown.  [default: by its sound]"
        ),
    ] = None
    sample_rate: SampleRate = None
    fmin: Fmin = None
    fmax: Fmax = None
    parents: Annotated[
        Path | None,
        declare_option("FILE", "A table of parent and child classes, as in animal,dog."),
    ] = None
    n_words: Annotated[int | None, declare_option("M", "Components of the frame GMM.")] = None
    n_components: Annotated[int | None, declare_option("K", "Components of the segment GMM.")] = (
        None
    )
    C: Annotated[float | None, declare_option("C", "The SVM's cost of an error.", "-C")] = None
    random_state: Annotated[
        int | None, declare_option("N", "Random seed.  [default: 0]", "--seed")
    ] = None
    settings: Annotated[
        list[str] | None, declare_option("NAME=VALUE", "Any other option of the method.", "--set")
    ] = None

    def get_params(self) -> dict[str, Any]:
        """Return the arguments for ``Detector``."""
        values = {name: value for name, value in vars(self).items() if value is not None}
        if self.features:
            values["features"] = self.import_function()
        if self.parents:
            values["parents"] = read_parents(self.parents)
        for setting in values.pop("settings", ()):
            name, value = parse_setting(setting)
            if name in values:
                raise InputError(f"{name} is set twice, once by --set {setting}")
            values[name] = value
        return values


def parse_setting(setting: str) -> tuple[str, object]:
    """Return the name and the value in ``NAME=VALUE``."""
    name, equals, text = (part.strip() for part in setting.partition("="))
    name = name.replace("-", "_")
    if not (equals and name.isidentifier()) or name == "self":
        raise InputError(f"--set takes NAME=VALUE, such as relevance=8, got {setting!r}")
    for number_type in (int, float):
        try:
            return name, number_type(text)
        except ValueError:
            continue
    return name, _SETTING_LITERALS.get(text.lower(), text)
