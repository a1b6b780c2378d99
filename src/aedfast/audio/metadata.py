"""Recorder metadata: time expansion, triggered recording, groups (sites) and start times."""

import os
import re
import stat
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aedfast._utils.streams import concatenate_blocks
from aedfast.audio.containers import OPEN_FLAGS, FileBytes, is_canonical_wav, iter_chunks
from aedfast.audio.discovery import make_path_absolute
from aedfast.audio.samples import check_sample_rate
from aedfast.audio.source import AudioInfo, SampleBlock, Source, get_block_frames
from aedfast.exceptions import AedfastWarning, InputError
from aedfast.types import Float32, Recording

_MAX_TEXT_BYTES = 2**16
_HEAD_BYTES = 2**12
_MAX_OFFSET_HOURS = 24
_AUDIOMOTH_HEADER_BYTES = 488
_TRIGGERED_NAME_PATTERN = re.compile(r"\d{6}T\.\w+$", re.IGNORECASE)
_MARKER_SAMPLES, _MARKER_BITS = 256, 32
_MAX_MARKER_VALUE = 2**23  # blocks of 512 bytes in the largest WAV file
_MARKERS_LOST_WARNING = (
    "it is named as a triggered AudioMoth recording, but has no silence markers; if a conversion "
    "removed them, all times after the first pause are too early, so use the original WAV file"
)

_DATE_TIME_REGEXES = [
    # 20240501_053000 (AudioMoth, Song Meter, Swift), 20240501T053000123 (Frontier Labs),
    # 2024-05-01-birdnet-05:30:00 (BirdNET-Pi) and 2024-05-01 at 5.30.00 PM.
    r"(?<!\d)((?:19|20)\d\d)[-_.]?(\d\d)[-_.]?(\d\d)(?:[-_T $]?|[-_ ][A-Za-z]+[-_ ](?:RTSP_\d+-)?)"
    r"(\d\d|\d(?=[-_.:h]))[-_.:h]?(\d\d)[-_.:m]?(\d\d)(\d{3}|\d{6})?(?!\d)",
    # With a two-digit year: 240501_053000, and SoundTrap's 5678.240501053000.
    r"(?<!\d)(\d\d)(\d\d)(\d\d)(?:[-_T]|(?<=\d\.\d{6}))(\d\d)(\d\d)(\d\d)()(?!\d)",
]
# AM and PM also occur in recorder and site IDs, as in _AM01 or _PM_3. Recorders write HHMMSS on a
# 24-hour clock, so after a hyphen or an underscore they apply only to a time with separators.
_MERIDIEM_REGEX = r"(?:(?:\s?|(?<!\d{3})[-_](?!..[-_]\d))([AaPp])\.?[Mm](?![A-Za-z\d]))?"
_ZONE_REGEX = r"(Z(?![A-Za-z\d])|[-+](?:0\d|1[0-4]):?(?:00|30|45)(?!\d)|\+\d\d(?!\d))?"
_NAME_PATTERNS = [re.compile(regex + _MERIDIEM_REGEX + _ZONE_REGEX) for regex in _DATE_TIME_REGEXES]

_GUANO_TIME_PATTERN = re.compile(
    rb"^\s*Timestamp\s*:\s*(\d{4})-(\d\d)-(\d\d)[T ](\d\d):(\d\d):(\d\d)(?:\.(\d{1,6})\d*)?"
    rb"(?P<zone>Z|[-+][\d:]+)?",
    re.MULTILINE,
)
_AUDIOMOTH_TIME_PATTERN = re.compile(
    rb"Recorded at (\d\d):(\d\d):(\d\d) (\d\d)/(\d\d)/(\d{4})(?: \(UTC(?P<zone>[-+][\d:]+|)\))?"
)
_BWF_TIME_PATTERN = re.compile(rb"(\d{4})\D(\d\d)\D(\d\d)(\d\d)\D(\d\d)\D(\d\d)")
_BWF_TIME_BYTES = slice(320, 338)  # OriginationDate and OriginationTime, in EBU Tech 3285


class Metadata(NamedTuple):
    """A file's text fields: GUANO, comments and BWF's ``bext`` chunk."""

    guano: bytes
    comment: bytes
    bext: bytes


_NO_METADATA = Metadata(b"", b"", b"")


def read_metadata(file: FileBytes) -> Metadata:
    """Read the metadata chunks. Formats without chunks, such as FLAC, have theirs in the head."""
    if is_canonical_wav(file):
        return _NO_METADATA
    head = file.head[:_HEAD_BYTES]
    chunks = {b"guan": b"", b"LIST": head, b"bext": b""}
    for chunk_id, start, size in iter_chunks(file.read):
        if chunk_id in chunks:
            chunks[chunk_id] += file.read(start, min(size, _MAX_TEXT_BYTES))
    guano = chunks[b"guan"] or head.partition(b"GUANO|Version")[2]
    return Metadata(guano, chunks[b"LIST"], chunks[b"bext"])


def read_file_metadata(path: str | os.PathLike[str]) -> Metadata:
    """Read a file's metadata. An unreadable file has none, and fails when it is analysed."""
    try:
        descriptor = os.open(path, OPEN_FLAGS)  # a file object would cost more, for every clip
        try:
            if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                return _NO_METADATA
            head = os.read(descriptor, _HEAD_BYTES)
            return read_metadata(FileBytes(descriptor, status.st_size, head))
        finally:
            os.close(descriptor)
    except OSError:
        return _NO_METADATA


def _parse_guano_number(guano: bytes, field: bytes) -> float:
    """Return the value of a numeric GUANO field, or 0 if it is absent."""
    match = re.search(rb"^\s*%b\s*:\s*(\d{1,9}(?:\.\d+)?)" % field, guano, re.MULTILINE)
    return float(match[1]) if match else 0.0


def get_time_expansion(guano: bytes, header_rate: int = 0) -> int:
    """Return the true sample rate divided by ``header_rate``, from GUANO's ``TE`` field."""
    if not guano:
        return 1
    factor = round(_parse_guano_number(guano, b"TE"))
    # GUANO's Samplerate is the true rate. Some converters have already put it in the header.
    if factor < 2 or 0 < header_rate == _parse_guano_number(guano, b"Samplerate"):
        return 1
    return factor


def is_triggered(metadata: Metadata, path: str) -> bool:
    """Return whether the name or the comment is that of a triggered AudioMoth recording."""
    if b"AudioMoth" in metadata.comment and re.search(b"threshold|trigger", metadata.comment):
        return True
    return _has_triggered_name(path)


def _has_triggered_name(path: str) -> bool:
    return bool(_TRIGGERED_NAME_PATTERN.search(path[-16:]))


def may_change_time_axis(metadata: Metadata, path: str) -> bool:
    """Return False if ``apply_metadata`` would leave any source as it is."""
    return is_triggered(metadata, path) or get_time_expansion(metadata.guano) > 1


def apply_metadata(source: Source, metadata: Metadata, path: str, header_bytes: int) -> Source:
    """Return a source on the time axis of the original signal."""
    if is_triggered(metadata, path):
        # An original that never paused has no markers, and neither has a file that AudioMoth's
        # own software has expanded. That software removes the T from the name.
        is_copy = header_bytes != _AUDIOMOTH_HEADER_BYTES
        return TriggeredSource(source, expects_markers=is_copy and _has_triggered_name(path))
    if (factor := get_time_expansion(metadata.guano, source.sample_rate)) > 1:
        return TimeExpandedSource(source, factor)
    return source


class TimeExpandedSource(Source):
    """A recording that was stored ``factor`` times slower than real time, at its true rate."""

    def __init__(self, source: Source, factor: int) -> None:
        self._source, self._factor = source, factor
        self.sample_rate = source.sample_rate * factor
        self.can_seek, self.is_lossy = source.can_seek, source.is_lossy

    def read_info(self) -> AudioInfo:
        return AudioInfo(
            check_sample_rate(self.sample_rate), self._source.read_info().seconds / self._factor
        )

    def seek(self, seconds: float) -> float:
        return self._source.seek(int(seconds) * self._factor) / self._factor

    def iter_blocks(self, block_seconds: float, channel: int = 0) -> Iterator[SampleBlock]:
        for samples, rate in self._source.iter_blocks(block_seconds * self._factor, channel):
            yield samples, check_sample_rate(rate * self._factor)
        self.warnings = self._source.warnings

    def close(self) -> None:
        self._source.close()


class TriggeredSource(Source):
    """A triggered AudioMoth recording, or a lossless copy, with the omitted silence restored.

    The recorder replaces each run of silent 256-sample blocks with one marker block. Its first 32
    samples are 1 or -1, the bits of the run's length from the lowest up, and the others are 0.
    Markers are found at any offset, since a copy's header has another length.
    """

    can_seek = False

    def __init__(self, source: Source, *, expects_markers: bool) -> None:
        self._source, self._expects_markers = source, expects_markers
        self.sample_rate, self.is_lossy = source.sample_rate, source.is_lossy
        self.marker_count = 0

    def read_info(self) -> AudioInfo:
        return self.measure_info()

    def iter_blocks(self, block_seconds: float, channel: int = 0) -> Iterator[SampleBlock]:
        block_frames = get_block_frames(block_seconds, self.sample_rate)
        pending: list[Float32] = []  # the last samples, in which a marker may begin
        for samples, _ in self._source.iter_blocks(block_seconds, channel):
            samples, position = concatenate_blocks([*pending, samples]), 0
            for start, block_count in _find_markers(samples):
                self.marker_count += 1
                yield samples[position:start], self.sample_rate
                for remaining in range(block_count * _MARKER_SAMPLES, 0, -block_frames):
                    yield np.zeros(min(remaining, block_frames), samples.dtype), self.sample_rate
                position = start + _MARKER_SAMPLES
            stop = max(position, len(samples) - _MARKER_SAMPLES + 1)
            yield samples[position:stop], self.sample_rate
            pending = [samples[stop:]]
        yield from ((samples, self.sample_rate) for samples in pending)
        self.warnings = self._source.warnings
        if self._expects_markers and not self.marker_count:
            self.warnings += (_MARKERS_LOST_WARNING,)

    def close(self) -> None:
        self._source.close()


def _find_markers(samples: Float32) -> Iterator[tuple[int, int]]:
    """Yield the start index and the value of each complete marker in int16 or float samples."""
    unit = 1 if samples.dtype == np.int16 else 2**-15
    if len(samples) < _MARKER_SAMPLES:
        return
    # The highest bit is always 0, and is stored as -1 just before the zeros.
    tail = samples[_MARKER_BITS - 1 :]
    count = len(samples) - _MARKER_SAMPLES + 1
    is_candidate = (tail[:count] == -unit) & (tail[1 : count + 1] == 0) & (samples[-count:] == 0)
    starts = np.flatnonzero(is_candidate)
    for bit in range(_MARKER_BITS):
        starts = starts[abs(samples[starts + bit]) == unit]
    for start in starts.tolist():
        bits, zeros = np.split(samples[start : start + _MARKER_SAMPLES], [_MARKER_BITS])
        value = int((bits > 0) @ 2 ** np.arange(_MARKER_BITS))
        if value <= _MAX_MARKER_VALUE and not zeros.any():
            yield start, value


def extract_groups(
    names: Sequence[str], pattern: str | None, recordings: Sequence[Recording] | None = None
) -> list[str]:
    """Return each recording's group, such as its site, from its relative path in ``names``.

    The group is the text of the first capture group that takes part in the first match of
    ``pattern``, or else the whole match. A name without a group raises ``InputError``.

    If ``pattern`` is None, the group is the name's directory. A name without a directory gets the
    parent directory of its file in ``recordings``, or an empty string.
    """
    if pattern is None:
        groups = [name.rpartition("/")[0] for name in names]
        for index, recording in enumerate(recordings or ()):
            if not groups[index] and not isinstance(recording, tuple | list):
                groups[index] = make_path_absolute(Path(recording)).parent.name
        return groups
    try:
        matches = map(re.compile(pattern).search, names)
    except re.PatternError as error:
        raise InputError(f"the group pattern '{pattern}' is invalid: {error}") from None
    groups = [
        next(filter(None, match.groups() or [match[0]]), "") if match else "" for match in matches
    ]
    if unmatched := [name for name, group in zip(names, groups, strict=True) if not group]:
        raise InputError(
            f"the group pattern '{pattern}' finds no group in {len(unmatched):,} of the "
            f"{len(names):,} recordings' relative paths, such as {unmatched[0]!r}"
        )
    spellings: dict[str, str] = {}  # "Ridge" and "ridge" are one site
    return [spellings.setdefault(group.casefold(), group) for group in groups]


def read_start_time(path: str | os.PathLike[str], offset_hours: float = 0) -> datetime | None:
    """Return the time in a file's name or else in its metadata, plus ``offset_hours``."""
    path = os.fspath(path)
    start = parse_start_time(os.path.basename(path)) or _read_embedded_start(path)  # noqa: PTH119
    return start and start + timedelta(hours=offset_hours)


def read_start_times(
    names: Sequence[str], audio: Sequence[Recording], offset_hours: float = 0
) -> list[datetime | None]:
    """Return each recording's start time, with a warning for missing times or mixed time zones.

    Raises ``InputError`` if no recording has a start time.
    """
    if not abs(offset_hours) <= _MAX_OFFSET_HOURS:
        raise InputError(
            f"the clock offset must be within {_MAX_OFFSET_HOURS} hours of 0, got {offset_hours!r}"
        )
    starts, name_by_zone = [], dict[str, str]()
    for name, recording in zip(names, audio, strict=True):
        path = None if isinstance(recording, tuple) else recording
        base_name = name.rpartition("/")[2]
        start = parse_start_time(base_name) if path is None else read_start_time(path)
        starts.append(start and start + timedelta(hours=offset_hours))
        if (zone := _read_zone(base_name, path)) is not None:
            name_by_zone.setdefault(_format_zone(zone), name)
    if undated := [name for name, start in zip(names, starts, strict=True) if start is None]:
        more = f" and {len(undated) - 1:,} more" if len(undated) > 1 else ""
        message = (
            f"no start time, such as 20240501_053000, is in the name or the header of "
            f"{undated[0]!r}{more}"
        )
        if len(undated) == len(starts):
            raise InputError(f"clock times were requested, but {message}")
        warnings.warn(f"{message}, so they get no clock times", AedfastWarning, stacklevel=3)
    if len(name_by_zone) > 1:
        examples = ", ".join(f"{zone} in {name!r}" for zone, name in name_by_zone.items())
        warnings.warn(
            f"the recordings' time zones differ ({examples}); clock times stay in each recording's "
            "own zone, so they cannot be compared between these recordings",
            AedfastWarning,
            stacklevel=3,
        )
    name_by_zone.pop("UTC", None)
    if offset_hours and name_by_zone:
        zone, name = name_by_zone.popitem()
        message = (
            f"the clock offset {offset_hours:+g} is added to {name!r}, which is already in {zone}"
        )
        warnings.warn(message, AedfastWarning, stacklevel=3)
    return starts


def parse_start_time(name: str) -> datetime | None:
    """Return the first valid date and time in a file name, or None."""
    for pattern in _NAME_PATTERNS:
        for *fields, fraction, meridiem, _ in pattern.findall(name):
            year, month, day, hour, minute, second = map(int, fields)
            if year < 100:
                year += 2000
            if meridiem and 1 <= hour <= 12:
                hour = hour % 12 + (12 if meridiem in "Pp" else 0)
            with suppress(ValueError):  # a serial number
                return datetime(year, month, day, hour, minute, second, int(fraction.ljust(6, "0")))
    return None


def _read_embedded_start(path: str) -> datetime | None:
    """GUANO has priority, and BWF comes last, since editors store their export time there."""
    metadata = read_file_metadata(path)
    candidates: list[tuple[bytes, ...]] = []
    if match := _GUANO_TIME_PATTERN.search(metadata.guano):
        candidates.append((*match.groups()[:6], (match[7] or b"").ljust(6, b"0")))
    if match := _AUDIOMOTH_TIME_PATTERN.search(metadata.comment):
        candidates.append(match.group(6, 5, 4, 1, 2, 3))
    if match := _BWF_TIME_PATTERN.fullmatch(metadata.bext[_BWF_TIME_BYTES]):
        candidates.append(match.groups())
    for fields in candidates:
        with suppress(ValueError):  # the zeros of a clock that was never set
            return datetime(*map(int, fields))  # type: ignore[arg-type]
    return None


def _read_zone(name: str, path: str | os.PathLike[str] | None) -> str | None:
    """Return the UTC offset as written in the file name or else in the metadata, or None."""
    for pattern in _NAME_PATTERNS:
        for *_, zone in pattern.findall(name):
            if zone:
                return str(zone)
    if path is not None:
        metadata = read_file_metadata(path)
        guano_match = _GUANO_TIME_PATTERN.search(metadata.guano)
        for match in (guano_match, _AUDIOMOTH_TIME_PATTERN.search(metadata.comment)):
            if match and match["zone"] is not None:
                return match["zone"].decode()
    return None


def _format_zone(zone: str) -> str:
    """Return ``UTC+10:00`` for ``+10``, ``+1000`` or ``+10:00``, and ``UTC`` for a zero offset."""
    digits = zone[1:].replace(":", "")
    if not digits.strip("0"):
        return "UTC"
    hours, minutes = (digits, "00") if len(digits) <= 2 else (digits[:-2], digits[-2:])
    return f"UTC{zone[0]}{hours:0>2}:{minutes}"
