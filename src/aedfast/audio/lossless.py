"""WAV, RF64, W64, AIFF and FLAC through libsndfile, which is far faster than FFmpeg for them.

Ordinary FLAC frames go through our own kernel, on every idle thread: libFLAC restores one sample at
a time, which takes longer than the analysis. libsndfile continues from the first frame that the
kernel rejects, and FFmpeg from the first that libsndfile rejects.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import soundfile
from numpy.typing import NDArray

from aedfast._core._flac import PADDING_BYTES, FrameDecoder
from aedfast._utils.threads import run_on_idle_threads
from aedfast.audio.containers import AudioChunk, FileBytes, has_extra_flac_frames
from aedfast.audio.samples import DownmixStream, check_channels, check_sample_rate, is_int16_mono
from aedfast.audio.source import (
    STALE_HEADER_WARNING,
    TRUNCATED_WARNING,
    AudioInfo,
    SampleBlock,
    Source,
    get_block_frames,
)
from aedfast.types import Int64
lazy from aedfast.audio.ffmpeg import FFmpegSource, open_with_ffmpeg

_UNKNOWN_FRAME_COUNT = 2**62  # or more; FLAC that was written to a pipe declares no length
_MAX_METADATA_BLOCKS = 1000
# libsndfile's own conversion to float is several times slower than the downmix kernel's.
_NATIVE_DTYPES = {
    **dict.fromkeys(["PCM_S8", "PCM_U8", "PCM_16", "ULAW", "ALAW"], "int16"),
    **dict.fromkeys(["PCM_24", "PCM_32"], "int32"),
}

type _DecodeResult = tuple[NDArray[Any], bool]
"""Samples, and whether every requested frame was decoded."""


def open_lossless(path: Path, file: FileBytes, chunk: AudioChunk | None) -> Source:
    """Open a file that has the suffix of a lossless format.

    Recorders that lose power leave stale headers, and phones store MP3 and AAC as ``.wav``.
    libsndfile misreads or rejects both, so they go to FFmpeg.
    """
    warnings = chunk.warnings if chunk else ()
    if STALE_HEADER_WARNING not in warnings and not has_extra_flac_frames(file):
        with suppress(soundfile.LibsndfileError), ExitStack() as stack:
            name = str(path) if sys.platform == "win32" else os.fsencode(path)
            sound_file = stack.enter_context(soundfile.SoundFile(name))
            if not (sound_file.format == "OGG" or sound_file.subtype.startswith("MPEG")):
                source = _SndfileSource(path, sound_file, warnings)
                stack.pop_all()
                return source
    return open_with_ffmpeg(path, file, chunk)


class _SndfileSource(Source):
    def __init__(self, path: Path, file: soundfile.SoundFile, warnings: tuple[str, ...]) -> None:
        self._path, self._file, self.warnings = path, file, warnings
        self.sample_rate, self.frame_count = check_sample_rate(file.samplerate), file.frames
        check_channels(file.channels)
        self._has_length = file.frames < _UNKNOWN_FRAME_COUNT
        self.can_seek = file.seekable() and self._has_length

    def read_info(self) -> AudioInfo:
        return super().read_info() if self._has_length else self.measure_info()

    def seek(self, seconds: float) -> float:
        seconds = super().seek(seconds)
        with suppress(soundfile.LibsndfileError):  # reading then fails too, and FFmpeg takes over
            self._file.seek(min(self.start_frame, self.frame_count))
        return seconds

    def iter_blocks(self, block_seconds: float, channel: int = 0) -> Iterator[SampleBlock]:
        n_channels = check_channels(self._file.channels, channel)
        dtype = _NATIVE_DTYPES.get(self._file.subtype, "float32")
        block_frames = get_block_frames(block_seconds, self.sample_rate, n_channels)
        keep_int16 = is_int16_mono(dtype, n_channels)
        position, downmix = self.start_frame, DownmixStream(self.sample_rate, channel)
        for frames in self._read_frames(block_frames, dtype):
            position += len(frames)
            is_last = position >= self.frame_count
            samples = frames[:, 0] if keep_int16 else downmix.mix_block(frames, is_last)
            yield samples, self.sample_rate
        if position < self.frame_count:
            position -= downmix.n_buffered
            for samples, rate in self._recover_tail(position, block_seconds, channel):
                yield (samples * 2**15).astype(dtype) if keep_int16 else samples, rate

    def _read_frames(self, block_frames: int, dtype: str) -> Iterator[NDArray[Any]]:
        """Yield arrays shaped (n, channels), up to any damage."""
        position = self.start_frame
        if self._file.format == "FLAC" and not position:
            for frames in decode_flac(self._path, block_frames):
                position += len(frames)
                yield frames
        with suppress(soundfile.LibsndfileError):
            if self.start_frame < position < self.frame_count:
                self._file.seek(position)
            while position < self.frame_count:
                shape = min(block_frames, self.frame_count - position), self._file.channels
                frames = np.empty(shape, dtype)
                if not (count := self._file.buffer_read_into(frames, dtype)):
                    return
                position += count
                yield frames[:count]

    def _recover_tail(
        self, start: int, block_seconds: float, channel: int
    ) -> Iterator[SampleBlock]:
        """Yield the samples from frame ``start`` through FFmpeg, which continues past damage."""
        position = 0
        with closing(FFmpegSource(self._path)) as source:
            for samples, rate in source.iter_blocks(block_seconds, channel):
                yield samples[max(0, start - position) :], rate
                position += len(samples)
        is_truncated = self._has_length and position < self.frame_count
        self.warnings = source.warnings or ((TRUNCATED_WARNING,) if is_truncated else ())

    def close(self) -> None:
        self._file.close()


def decode_flac(path: Path, max_samples: int) -> Iterator[NDArray[Any]]:
    """Yield a FLAC file's samples, up to the first unsupported or damaged frame.

    Arrays are shaped (n, channels) with n up to ``max_samples``. As in libsndfile, they are int32
    for 24-bit files and otherwise int16.
    """
    with path.open("rb", buffering=0) as file:
        for samples, is_complete in run_on_idle_threads(_make_flac_tasks(file, max_samples)):
            if len(samples):
                yield samples
            if not is_complete:
                return


def _make_flac_tasks(file: BinaryIO, max_samples: int) -> Iterator[Callable[[], _DecodeResult]]:
    """Read the file in order, and yield a decoding task for each batch of FLAC frames."""
    head = file.read(26)
    block_size, fields = int.from_bytes(head[10:12]), int.from_bytes(head[18:26])
    n_channels, bit_depth = (fields >> 41 & 7) + 1, (fields >> 36 & 31) + 1
    total_samples = fields % 2**36
    if head[:4] != b"fLaC" or not 0 < block_size <= max_samples or bit_depth not in (8, 16, 24):
        return
    decoder = FrameDecoder(block_size, n_channels, bit_depth, total_samples)
    dtype = np.int32 if bit_depth > 16 else np.int16

    def decode_batch(data: NDArray[np.uint8], first_index: int, starts: Int64) -> _DecodeResult:
        expected_count = len(starts) - 1
        length = min(expected_count * block_size, total_samples - first_index * block_size)
        samples = np.empty((length, n_channels), dtype)
        output = samples.ravel().view(np.uint8)
        count = decoder.decode_frames(data, first_index, starts, _make_crc_table(), output)
        return samples[: count * block_size], count == expected_count

    offset, index, frame_count = _find_first_frame(file), 0, -(-total_samples // block_size)
    frame_bytes = max_frame_bytes = block_size * n_channels * (bit_depth + 1) // 8 + 128
    while batch_size := min(max_samples // block_size, frame_count - index):
        data = np.empty(batch_size * frame_bytes + max_frame_bytes + PADDING_BYTES, np.uint8)
        file.seek(offset)
        size = file.readinto(data[:-PADDING_BYTES])  # type: ignore[attr-defined]
        data, starts = data[: size + PADDING_BYTES], np.full(batch_size + 1, size)
        count = decoder.find_frames(data, index, starts)
        # A frame ends where the next one starts, and the last one at the end of the file.
        if index + count < frame_count or count > batch_size:
            count -= 1
        if count <= 0:
            return
        yield partial(decode_batch, data, index, starts[: count + 1])
        offset, index = offset + int(starts[count]), index + count
        frame_bytes = min(int(starts[count]) // count * 5 // 4, max_frame_bytes)


def _find_first_frame(file: BinaryIO) -> int:
    """Return the byte offset that follows the metadata blocks."""
    offset = 4
    for _ in range(_MAX_METADATA_BLOCKS):
        file.seek(offset)
        header = int.from_bytes(file.read(4))
        offset += 4 + header % 2**24
        if header >> 31:
            break
    return offset


@cache
def _make_crc_table() -> NDArray[np.uint16]:
    """Return the CRC-16 of each byte followed by 0 to 7 zero bytes, shaped (8, 256)."""
    crc, rows = np.arange(256, dtype=np.uint16) << 8, []
    for _ in range(64):
        crc = (crc << 1) ^ (crc >> 15) * np.uint16(0x8005)
        rows.append(crc)
    return np.array(rows[7::8])
