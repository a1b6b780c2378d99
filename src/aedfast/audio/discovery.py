"""Discovery of recordings in files and directories, and validation of lists of recordings."""

import os
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from aedfast._utils.validation import check_integer
from aedfast.exceptions import AedfastWarning, AudioError, InputError
from aedfast.types import Recording

LOSSLESS_SUFFIXES = frozenset(
    {".wav", ".wave", ".bwf", ".rf64", ".w64", ".aif", ".aiff", ".aifc", ".flac"}
)
AUDIO_SUFFIXES: frozenset[str] = LOSSLESS_SUFFIXES | {
    *(".mp3", ".mp2", ".ogg", ".oga", ".opus", ".m4a", ".m4b", ".aac", ".wma", ".ac3", ".amr"),
    *(".au", ".caf", ".wv", ".ape", ".mka", ".weba"),
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg"),
    *(".wmv", ".flv", ".3gp", ".ogv"),
}
# Proprietary compressed formats, which only the recorder vendors' software decodes.
_PROPRIETARY_SUFFIXES = frozenset({".w4v", ".wac", ".sud", ".zc"})
# Created by operating systems and file servers on memory cards and network shares.
_SYSTEM_DIRECTORIES = frozenset({"__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir"})

type InputPaths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
"""One file or directory, or several."""


@dataclass(frozen=True)
class AudioPath:
    """A recording's path, with the channel or audio track to read.

    It is accepted wherever a recording's path is. ``str`` gives only the path.

    Parameters
    ----------
    path : str or path-like
    channel : int, optional
        The channel to read, counted from 1. By default the channels are averaged.
    track : int, optional
        The audio track to read, counted from 1. By default a video's default track is read.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    channel: int | None = None
    track: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", os.fspath(self.path))
        for name in ("channel", "track"):
            if (number := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_integer(number, name))

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    __str__ = __fspath__


class AudioFile(NamedTuple):
    """A recording's name in results, and its path."""

    name: str
    path: Path


def convert_to_paths(inputs: InputPaths) -> list[Path]:
    """Return one path or several as a list."""
    return [Path(inputs)] if isinstance(inputs, str | os.PathLike) else [*map(Path, inputs)]


def make_path_absolute(path: Path) -> Path:
    """Return the normalised absolute path, without resolving symbolic links."""
    return Path(os.path.abspath(path))  # noqa: PTH100 - resolve() would rename linked files


def iter_absolute_paths(paths: Iterable[Path]) -> Iterator[str]:
    """Yield ``make_path_absolute`` of each path as a string, many times faster."""
    prefix = str(Path.cwd()).rstrip(os.sep) + os.sep
    for path in paths:
        text = str(path)
        if ".." in text or text == "." or os.sep != "/":
            yield str(make_path_absolute(path))
        else:
            yield text if text[0] == "/" else prefix + text


def find_audio(inputs: InputPaths) -> list[AudioFile]:
    """Return the recordings in ``inputs`` once each: inputs in order, and each directory sorted.

    Directories are searched recursively for the known suffixes, in any case, skipping hidden files.
    A file that is given directly is always included, even if it does not exist, so that it fails
    individually when it is read. A recording's name is its POSIX path relative to the deepest
    directory that contains all the inputs. Raises ``InputError`` if there are no recordings.
    """
    paths = convert_to_paths(inputs)
    # A shell wildcard may expand to a hundred thousand files in a few directories.
    directories = {path for path in paths if path.is_dir()}
    parents = {path.parent for path in paths if path not in directories and path.exists()}
    if not (directories or parents):
        raise InputError(
            f"no such file or directory: {paths[0]}" if paths else "no audio was given"
        )
    try:
        root = os.path.commonpath(iter_absolute_paths(directories | parents))
        root = root.rstrip(os.sep) + os.sep
    except ValueError:  # on different Windows drives
        root = ""
    path_by_name: dict[str, Path] = {}
    skipped_suffixes: dict[str, str] = {}  # by absolute path
    for path, absolute_path in zip(paths, iter_absolute_paths(paths), strict=True):
        if path not in directories:
            path_by_name.setdefault(absolute_path.removeprefix(root), path)
            continue
        prefix = absolute_path.rstrip(os.sep) + os.sep
        for relative in walk_directory(path, AUDIO_SUFFIXES | _PROPRIETARY_SUFFIXES):
            if (suffix := get_suffix(relative)) in _PROPRIETARY_SUFFIXES:
                skipped_suffixes[prefix + relative] = suffix
            else:
                path_by_name.setdefault((prefix + relative).removeprefix(root), path / relative)
    if skipped_suffixes:
        counts = Counter(skipped_suffixes.values())
        summary = ", ".join(f"{count:,} {suffix}" for suffix, count in counts.items())
        warnings.warn(
            f"skipped {counts.total():,} of the files, which are in a proprietary recorder format "
            f"({summary}); convert them to WAV or FLAC with the vendor's software",
            AedfastWarning,
            stacklevel=2,
        )
    if not path_by_name:
        raise InputError(f"there are no audio or video files in {', '.join(map(str, paths))}")
    return [AudioFile(name.replace(os.sep, "/"), path) for name, path in path_by_name.items()]


def has_audio_suffix(name: str) -> bool:
    """Return whether a file name has the suffix of a supported audio or video format."""
    return get_suffix(name) in AUDIO_SUFFIXES


def get_suffix(name: str) -> str:
    """Return the lower-case suffix, including its dot."""
    return name[name.rfind(".") :].lower()


def walk_directory(
    directory: Path | str, suffixes: Set[str], prefix: str = "", ancestors: Set[str] = frozenset()
) -> Iterator[str]:
    """Yield the relative path of each visible file below ``directory`` with one of ``suffixes``."""
    real_path = os.path.realpath(directory)
    if real_path in ancestors:  # a cycle of symbolic links
        return
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError:
        if not prefix:
            raise
        yield prefix.rstrip(os.sep)  # it fails under its own name, like an unreadable recording
        return
    for entry in entries:
        if entry.name[0] == "." or entry.name in _SYSTEM_DIRECTORIES:
            continue
        if _is_directory(entry):
            child_prefix = prefix + entry.name + os.sep
            yield from walk_directory(entry.path, suffixes, child_prefix, ancestors | {real_path})
        elif get_suffix(entry.name) in suffixes:
            yield prefix + entry.name


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself, or to a directory without permission; reading reports it
        return False


def check_recordings(recordings: Iterable[Recording]) -> Iterable[Recording]:
    """Return ``recordings``, or raise ``InputError`` for a data frame or a single recording."""
    if hasattr(recordings, "columns"):  # iterating would give the column names
        raise InputError(
            "recordings must be a list of paths, got a data frame; pass its column or index of "
            'paths, as in frame["filename"] or frame.index'
        )
    is_pair = isinstance(recordings, tuple) and len(recordings) == 2
    if isinstance(recordings, str | PathLike) or (is_pair and isinstance(recordings[1], Real)):  # type: ignore[index]
        raise InputError(
            f"recordings must be a list, got a {type(recordings).__name__}; "
            "put a single recording in brackets"
        )
    if not isinstance(recordings, Iterable):
        raise InputError(f"recordings must be a list, got {type(recordings).__name__}")
    return recordings


class _HasWarnings(Protocol):
    @property
    def notes(self) -> tuple[str, ...]: ...


def scan_with_warnings[Result: _HasWarnings](
    scan: Callable[[Iterable[Recording]], Iterator[Result | AudioError]],
    recordings: Iterable[Recording],
) -> Iterator[Result]:
    """Return the results of ``scan``, emitting their warnings and raising any ``AudioError``."""
    names: deque[object] = deque()

    def record_name(recording: Recording) -> Recording:
        names.append("the array" if isinstance(recording, tuple | list) else recording)
        return recording

    def check_result(result: Result | AudioError) -> Result:
        if isinstance(result, AudioError):
            raise result
        name = names.popleft()
        for message in result.notes:
            warnings.warn(f"{name}: {message}", AedfastWarning, stacklevel=3)
        return result

    return map(check_result, scan(map(record_name, check_recordings(recordings))))


def make_job_path_absolute(job: Any, directory: str | None = None) -> Any:
    """Return a recording, or a tuple that starts with one, with any relative path made absolute."""
    if type(job) is tuple and job:
        first = make_job_path_absolute(job[0], directory)
        return job if first is job[0] else (first, *job[1:])
    if not isinstance(job, str | PathLike) or os.path.isabs(job):  # noqa: PTH117
        return job
    path = os.path.join(directory or Path.cwd(), job)  # noqa: PTH118 - Path would normalise it
    return replace(job, path=path) if isinstance(job, AudioPath) else path
