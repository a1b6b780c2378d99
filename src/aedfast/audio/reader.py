"""Reading any recording, or intervals of it, as mono float32 blocks at one sample rate."""

import math
import os
import stat
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from aedfast._utils.streams import concatenate_blocks
from aedfast._utils.threads import raise_if_cancelled
from aedfast.audio.containers import OPEN_FLAGS, FileBytes, find_audio_chunk
from aedfast.audio.discovery import LOSSLESS_SUFFIXES, AudioPath, get_suffix
from aedfast.audio.metadata import (
    TimeExpandedSource,
    TriggeredSource,
    apply_metadata,
    may_change_time_axis,
    read_file_metadata,
    read_metadata,
)
from aedfast.audio.samples import Resampler, check_sample_rate, convert_to_mono, make_offset_remover
from aedfast.audio.source import (
    BLOCK_SAMPLES,
    MIN_BANDWIDTH_CHECK_SECONDS,
    NO_SAMPLES_ERROR,
    ArraySource,
    AudioInfo,
    SampleBlock,
    Source,
    get_bandwidth_warnings,
    get_clipping_warnings,
    select_probe_frames,
)
from aedfast.audio.wav import WavSource, parse_pcm_format
from aedfast.exceptions import AedfastWarning, AudioError, InputError
from aedfast.types import EndOfStream, Float32, Recording
lazy from aedfast.audio.ffmpeg import open_with_ffmpeg
lazy from aedfast.audio.lossless import open_lossless

_NO_SAMPLES = np.empty(0, np.float32)

_MIN_BLOCK_SECONDS, _MAX_BLOCK_SECONDS = 2.0, 64.0
_MIN_SEEK_SECONDS = 8.0
_RESAMPLER_PADDING_SECONDS = 0.1


def probe_recording(recording: Recording) -> AudioInfo:
    """Return a recording's native sample rate and duration, or raise ``AudioError``."""
    with RecordingReader(recording) as reader:
        return reader.source.read_info()


def read_sample_rate(recording: Recording) -> int:
    """Return a recording's native sample rate, without counting its samples."""
    with RecordingReader(recording) as reader:
        return check_sample_rate(reader.source.sample_rate or reader.source.read_info().sample_rate)


def verify_recording(recording: Recording) -> tuple[int, EndOfStream]:
    """Decode a whole recording, and return its native sample rate, duration and warnings."""
    sample_rate = read_sample_rate(recording)
    return sample_rate, next(end for _, end in read_blocks(recording, sample_rate) if end)


def read_blocks(
    recording: Recording | RecordingReader,
    sample_rate: int,
    *,
    fmax: float | None = None,
    block_samples: int = BLOCK_SAMPLES,
    allow_int16: bool = False,
) -> Iterator[tuple[Float32, EndOfStream | None]]:
    """Yield mono blocks without a DC offset, the last with its ``EndOfStream``.

    A block may be a view of the caller's array. Only a live recording's blocks may be empty or much
    longer than ``block_samples``. A recording whose spectrum ends far below ``fmax`` Hz gets a
    warning. With ``allow_int16``, a 16-bit mono file's blocks may stay int16.
    """
    sample_rate = check_sample_rate(sample_rate)
    reader = recording if isinstance(recording, RecordingReader) else RecordingReader(recording)
    with reader:
        parts = reader.iter_mono_blocks(sample_rate, block_samples / sample_rate, allow_int16)
        blocks = _merge_short_blocks(parts, block_samples)
        if reader.is_live:  # a block must not wait for the next one to be recorded
            blocks = chain.from_iterable((block, _NO_SAMPLES) for block in blocks)
        block = next(blocks, np.zeros(1, np.float32))  # resampling may reduce an input to nothing
        probe_frames = select_probe_frames(block[:block_samples] if reader.is_live else block)
        for next_block in blocks:
            yield block, None
            block = next_block
        seconds = sum(count / rate for rate, count in reader.frame_counts.items())
        if not seconds:
            raise InputError(NO_SAMPLES_ERROR)
        messages = reader.collect_warnings() + get_clipping_warnings(reader.clipped_fraction)
        if fmax:
            if seconds < MIN_BANDWIDTH_CHECK_SECONDS and not reader.source.is_lossy:
                probe_frames = probe_frames[:0]
            native_rate = max(reader.frame_counts)
            messages += get_bandwidth_warnings(probe_frames, sample_rate, fmax, native_rate)
    yield block, EndOfStream(seconds, messages)


def _merge_short_blocks(blocks: Iterator[Float32], max_length: int) -> Iterator[Float32]:
    """Concatenate short blocks, such as the resampler's tail, so that a short file is one block.

    A full block is yielded immediately, without a copy.
    """
    pending: list[Float32] = []
    pending_length = 0
    for block in blocks:
        if pending and pending_length + len(block) > max_length:
            yield concatenate_blocks(pending)
            pending, pending_length = [], 0
        pending.append(block)
        pending_length += len(block)
        if pending_length >= max_length:
            yield concatenate_blocks(pending)
            pending, pending_length = [], 0
    if pending:
        yield concatenate_blocks(pending)


class RecordingReader:
    """A context manager that opens a recording, and converts errors to ``AudioError``."""

    source: Source
    is_live = False
    clipped_fraction = 0.0

    def __init__(self, recording: Recording) -> None:
        is_pair = isinstance(recording, tuple | list) and len(recording) == 2
        if not (is_pair or isinstance(recording, str | os.PathLike)):
            raise InputError(
                "recording must be a path or a (samples, sample_rate) pair, "
                f"got {type(recording).__name__}"
            )
        self.recording = recording
        self.channel, self.track = (
            (recording.channel, recording.track) if type(recording) is AudioPath else (None, None)
        )
        self.frame_counts: dict[int, int] = {}  # by sample rate, which a broadcast may change

    def collect_warnings(self) -> tuple[str, ...]:
        """Return the decoder's warnings, once the recording has been read."""
        return self.source.warnings

    def open_source(self) -> Source:
        if isinstance(self.recording, tuple | list):
            return ArraySource(*self.recording)
        return _open_file(os.fsdecode(self.recording), self.track)

    def __enter__(self) -> RecordingReader:
        try:
            self.source = self.open_source()
        except (InputError, OSError) as error:
            raise self._convert_error(error) from None
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.source.close()
        if isinstance(error, InputError | OSError):
            raise self._convert_error(error) from None

    def _convert_error(self, error: Exception) -> AudioError:
        cause = error.strerror if isinstance(error, OSError) else error
        return AudioError(self.recording, str(cause))

    def iter_mono_blocks(
        self, sample_rate: int, block_seconds: float, allow_int16: bool = False
    ) -> Iterator[Float32]:
        """Yield non-empty blocks of up to about ``block_seconds``, from the current position."""
        source_blocks = self.source.iter_blocks(block_seconds, self.channel or 0)
        for native_rate, group in groupby(source_blocks, itemgetter(1)):
            blocks = self._remove_dc_offset(group, native_rate)
            if native_rate != sample_rate:
                blocks = Resampler(native_rate, sample_rate).resample_blocks(blocks)
            elif not allow_int16:
                blocks = map(convert_to_mono, blocks)
            yield from filter(len, blocks)

    def _remove_dc_offset(self, blocks: Iterator[SampleBlock], rate: int) -> Iterator[Float32]:
        remover = make_offset_remover(rate)
        for block, _ in blocks:
            self.frame_counts[rate] = self.frame_counts.get(rate, 0) + len(block)
            output = remover.push(block, False)
            if len(output) >= 2 * len(block):  # buffered samples must not lengthen a block much
                yield from np.array_split(output, len(output) // max(len(block), 1) or 1)
            else:
                yield output
        if len(output := remover.push(_NO_SAMPLES, True)):
            yield output
        self.clipped_fraction = max(self.clipped_fraction, remover.clipped_fraction)


def _open_file(path: str, track: int | None) -> Source:
    descriptor = os.open(path, OPEN_FLAGS)
    source: Source | None = None
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise InputError("it is a directory, a pipe or a device, and not a regular file")
        if status.st_size == 0:
            raise InputError("the file is empty (0 bytes)")
        file = FileBytes(descriptor, status.st_size)
        chunk, metadata = find_audio_chunk(file), read_metadata(file)
        is_first_track = (track or 1) == 1
        if is_first_track and chunk and (pcm_format := parse_pcm_format(chunk.wav_format)):
            source = WavSource(file, chunk, pcm_format)
        elif is_first_track and get_suffix(path) in LOSSLESS_SUFFIXES:
            source = open_lossless(Path(path), file, chunk)
        else:
            source = open_with_ffmpeg(Path(path), file, chunk, track)
    finally:
        if type(source) is not WavSource:  # which owns the descriptor
            os.close(descriptor)
    return apply_metadata(source, metadata, path, chunk.start if chunk else 0)


def warn_editor_time_mismatch(paths: Iterable[str | os.PathLike[str]]) -> None:
    """Warn once about the files whose times in an audio editor differ from the reported times."""
    if names := [os.fspath(path) for path in paths if _has_different_editor_times(path)]:
        more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
        warnings.warn(
            f"times in {', '.join(names[:3])}{more} are real times, which differ from those that "
            "an audio editor shows for a triggered AudioMoth or time-expanded recording; labels "
            "match only in a copy with the silence or the true sample rate restored",
            AedfastWarning,
            stacklevel=2,
        )


def _has_different_editor_times(path: str | os.PathLike[str]) -> bool:
    if not may_change_time_axis(read_file_metadata(path), os.fspath(path)):
        return False
    with suppress(AudioError), RecordingReader(path) as reader:
        source = reader.source
        if isinstance(source, TriggeredSource):
            return any(source.marker_count for _ in source.iter_blocks(10.0))
        return isinstance(source, TimeExpandedSource)
    return False


def read_interval(
    recording: Recording, onset: float, offset: float, sample_rate: int | None = None
) -> tuple[Float32, int]:
    """Return the mono samples between two times in seconds, and their (by default native) rate."""
    (samples,), sample_rate = read_intervals(recording, [(onset, offset)], sample_rate)
    return samples, sample_rate


def read_intervals(
    recording: Recording, spans: Sequence[tuple[float, float]], sample_rate: int | None = None
) -> tuple[list[Float32], int]:
    """Return the samples of each (onset, offset), clipped to the recording, and their rate."""
    sample_rate = sample_rate or read_sample_rate(recording)
    samples_by_index = dict(iter_intervals(recording, spans, sample_rate))
    return [samples_by_index[index].copy() for index in range(len(spans))], sample_rate


def iter_intervals(
    recording: Recording, spans: Sequence[tuple[float, float]], rate: int, allow_int16: bool = False
) -> Iterator[tuple[int, Float32]]:
    """Yield each span's index and samples as soon as they are complete. They may be a view."""
    pending: dict[int, list[Float32]] = {}
    for index, block in iter_interval_blocks(recording, spans, rate, allow_int16):
        raise_if_cancelled()
        if block is not None:
            pending.setdefault(index, []).append(block)
            continue
        yield index, concatenate_blocks(pending.pop(index, [_NO_SAMPLES]))


def iter_interval_blocks(
    recording: Recording, spans: Sequence[tuple[float, float]], rate: int, allow_int16: bool = False
) -> Iterator[tuple[int, Float32 | None]]:
    """Yield (span index, next block of samples), and (span index, None) when a span is complete.

    Spans may overlap and be in any order. The file is read once, in constant memory. Long gaps are
    skipped if the format supports exact seeking.
    """
    bounds = [(max(0, round(onset * rate)), round(offset * rate)) for onset, offset in spans]
    waiting = sorted(range(len(bounds)), key=bounds.__getitem__, reverse=True)
    active: list[int] = []
    position, seek_index = 0, None

    def start_reading(index: int) -> Iterator[Float32]:
        """Read in a few long blocks that end near the end of span ``index``."""
        seconds = (bounds[index][1] - position) / rate + _RESAMPLER_PADDING_SECONDS
        block_count = max(1, math.ceil(seconds / _MAX_BLOCK_SECONDS))
        block_seconds = max(seconds / block_count, _MIN_BLOCK_SECONDS)
        return reader.iter_mono_blocks(rate, block_seconds, allow_int16)

    with RecordingReader(recording) as reader:
        blocks = start_reading(waiting[-1]) if waiting else iter(())
        while waiting or active:
            if reader.source.can_seek and not active and seek_index != waiting[-1]:
                seek_index = waiting[-1]
                onset = bounds[seek_index][0] / rate
                if onset - position / rate > _MIN_SEEK_SECONDS:
                    position = round(reader.source.seek(onset - _RESAMPLER_PADDING_SECONDS) * rate)
                    blocks = start_reading(seek_index)
            if (block := next(blocks, None)) is None:
                break
            block_stop = position + len(block)
            while waiting and bounds[waiting[-1]][0] < block_stop:
                active.append(waiting.pop())
            for index in tuple(active):
                start, stop = bounds[index]
                yield index, block[max(0, start - position) : max(0, stop - position)]
                if stop <= block_stop:
                    active.remove(index)
                    yield index, None
            position = block_stop
    for index in active + waiting:
        yield index, None
