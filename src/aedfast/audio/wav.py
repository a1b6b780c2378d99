"""PCM and float WAV files, read without a decoding library.

Opening a file through libsndfile costs more than analysing a one-second clip.
"""

import os
import stat
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from aedfast.audio.containers import (
    OPEN_FLAGS,
    SMALL_FILE_BYTES,
    AudioChunk,
    FileBytes,
    find_audio_chunk,
)
from aedfast.audio.metadata import may_change_time_axis, read_metadata
from aedfast.audio.samples import (
    PCM_24,
    SAMPLE_TYPES,
    DownmixStream,
    check_channels,
    check_sample_rate,
    is_int16_mono,
    make_offset_remover,
)
from aedfast.audio.source import (
    BLOCK_SAMPLES,
    MIN_BANDWIDTH_CHECK_SECONDS,
    TRUNCATED_WARNING,
    SampleBlock,
    Source,
    get_block_frames,
    get_clipping_warnings,
)
from aedfast.types import Float32

_MAX_CLIP_BYTES = 2**18
_FORMAT_CHUNK = struct.Struct("<HHIIHH")
_EXTENSIBLE_TAG = 0xFFFE
# By format tag and bits per sample.
_DTYPES: dict[tuple[int, int], np.dtype[Any]] = {
    (1, 8): np.dtype("u1"),
    (1, 16): np.dtype("<i2"),
    (1, 24): PCM_24,
    (1, 32): np.dtype("<i4"),
    (3, 32): np.dtype("<f4"),
    (3, 64): np.dtype("<f8"),
}


class PcmFormat(NamedTuple):
    """The layout of uncompressed, interleaved samples."""

    dtype: np.dtype[Any]
    n_channels: int
    sample_rate: int


def parse_pcm_format(wav_format: bytes) -> PcmFormat | None:
    """Parse the contents of a ``fmt`` chunk. Return None for a compressed or invalid format."""
    if len(wav_format) < _FORMAT_CHUNK.size:
        return None
    tag, n_channels, sample_rate, _, frame_bytes, bits = _FORMAT_CHUNK.unpack_from(wav_format)
    if tag == _EXTENSIBLE_TAG and len(wav_format) >= 40:
        tag = int.from_bytes(wav_format[24:28], "little")
    if (tag, bits) not in _DTYPES or not 8 * frame_bytes == bits * n_channels > 0:
        return None
    return PcmFormat(_DTYPES[tag, bits], n_channels, sample_rate)


class WavSource(Source):
    """An uncompressed WAV file. It owns the descriptor of ``file``."""

    def __init__(self, file: FileBytes, chunk: AudioChunk, pcm_format: PcmFormat) -> None:
        self._file, self._start_offset, self.warnings = file, chunk.start, chunk.warnings
        self._dtype, self._n_channels = pcm_format.dtype, check_channels(pcm_format.n_channels)
        self.sample_rate = check_sample_rate(pcm_format.sample_rate)
        self.frame_count = (chunk.stop - chunk.start) // (self._dtype.itemsize * self._n_channels)

    def iter_blocks(self, block_seconds: float, channel: int = 0) -> Iterator[SampleBlock]:
        n_channels, dtype, descriptor = self._n_channels, self._dtype, self._file.descriptor
        frame_bytes = dtype.itemsize * check_channels(n_channels, channel)
        if is_int16_mono(dtype, n_channels):  # no floats are allocated, so blocks may be longer
            block_frames = max(1, min(round(block_seconds * self.sample_rate), 3 * BLOCK_SAMPLES))
            downmix = None
        else:
            block_frames = get_block_frames(block_seconds, self.sample_rate, n_channels)
            downmix = DownmixStream(self.sample_rate, channel)
        for start in range(self.start_frame, self.frame_count, block_frames):
            offset = self._start_offset + start * frame_bytes
            expected_count = min(block_frames, self.frame_count - start)
            is_last = start + block_frames >= self.frame_count
            if downmix and expected_count * frame_bytes > SMALL_FILE_BYTES:
                os.lseek(descriptor, offset, os.SEEK_SET)
                out = np.empty(expected_count + downmix.n_buffered, np.float32)
                count, written_count = downmix.read_samples(
                    descriptor, SAMPLE_TYPES[dtype], n_channels, expected_count, out
                )
                block = downmix.finish_block(out, written_count, is_last or count < expected_count)
            else:
                data = self._file.read_array(offset, expected_count * frame_bytes)
                count = len(data) // frame_bytes
                block = data[: count * frame_bytes].view(dtype)
                if downmix:
                    frames = block.reshape(count, n_channels)
                    block = downmix.mix_block(frames, is_last or count < expected_count)
            yield block, self.sample_rate
            if count < expected_count:  # the file was truncated while it was open
                self.warnings = (TRUNCATED_WARNING,)
                return

    def close(self) -> None:
        os.close(self._file.descriptor)


def read_wav_clips(recordings: Sequence[object], sample_rate: int, n_bytes: int) -> list[Float32]:
    """Return the single block that ``read_blocks`` yields for each of the first recordings.

    Reading stops after about ``n_bytes``, or before any recording that is not a small PCM WAV file
    at ``sample_rate`` without warnings. For such files ``read_blocks`` is mostly Python overhead.
    """
    # Reading every file before decoding any reduces contention for the GIL. After an error,
    # including InputError, read_blocks reports the cause.
    files, clips = [], []
    with suppress(OSError, ValueError):
        for recording in recordings:
            path = os.fspath(recording) if isinstance(recording, str | PurePath) else ""
            if n_bytes <= 0 or path[-4:].lower() != ".wav" or not (data := _read_small_file(path)):
                break
            files.append((data, path))
            n_bytes -= len(data)
    with suppress(ValueError):
        for data, path in files:
            if (clip := _decode_clip(data, path, sample_rate)) is None:
                break
            clips.append(clip)
    return clips


def _read_small_file(path: str) -> bytes:
    """Return the contents of a regular file up to ``_MAX_CLIP_BYTES``, and otherwise no bytes."""
    status = os.stat(path)  # noqa: PTH116 - a Path costs as much as the system call
    if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_CLIP_BYTES:
        return b""
    descriptor = os.open(path, OPEN_FLAGS)
    try:
        return os.read(descriptor, status.st_size)
    finally:
        os.close(descriptor)


def _decode_clip(data: bytes, path: str, sample_rate: int) -> Float32 | None:
    file = FileBytes(-1, len(data), data)
    chunk = find_audio_chunk(file)
    pcm_format = parse_pcm_format(chunk.wav_format) if chunk else None
    if not (chunk and pcm_format) or chunk.warnings:
        return None
    dtype, n_channels, rate = pcm_format
    frame_count = (chunk.stop - chunk.start) // (dtype.itemsize * n_channels)
    if rate != sample_rate or not 0 < frame_count < MIN_BANDWIDTH_CHECK_SECONDS * rate:
        return None
    if may_change_time_axis(read_metadata(file), path):
        return None
    frames = np.ndarray((frame_count, n_channels), dtype, data, chunk.start)
    keep_int16 = is_int16_mono(dtype, n_channels) and frames.flags.aligned
    remover = make_offset_remover(rate)
    clip = remover.push(
        frames.ravel() if keep_int16 else DownmixStream(rate).mix_block(frames, True), True
    )
    return None if get_clipping_warnings(remover.clipped_fraction) else clip
