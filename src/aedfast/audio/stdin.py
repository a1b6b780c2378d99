"""Audio that is read from a pipe."""

import io
import math
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import BinaryIO, cast
lazy import fcntl

import numpy as np

from aedfast.audio.containers import (
    TRAILER_BYTES,
    AudioChunk,
    FileBytes,
    find_declared_chunk,
    has_placeholder_size,
    is_audio_data,
    is_chunk_truncated,
)
from aedfast.audio.discovery import AudioPath
from aedfast.audio.metadata import apply_metadata, get_time_expansion, read_metadata
from aedfast.audio.reader import RecordingReader
from aedfast.audio.samples import DownmixStream, check_channels, check_sample_rate, is_int16_mono
from aedfast.audio.source import (
    PARTIAL_READ_WARNING,
    STALE_HEADER_WARNING,
    TRUNCATED_WARNING,
    SampleBlock,
    Source,
    get_block_frames,
)
from aedfast.audio.wav import PcmFormat, parse_pcm_format
from aedfast.exceptions import InputError
lazy from aedfast.audio.ffmpeg import FFmpegSource

_PIPE_BYTES = 2**20  # Linux's default limit for the capacity of a pipe
_MAX_HEADER_BYTES = 2**24
_MAX_BLOCK_SECONDS = 60.0
_POLL_INTERVAL_SECONDS = 0.005
_LATE_GUANO_WARNING = (
    "the metadata after its samples declares a time expansion, so it was analysed at the wrong "
    "sample rate; pass the file's path instead"
)


def _enlarge_pipe(stream: io.BufferedIOBase) -> bool:
    """Raise the pipe's capacity, since each block has a fixed cost. Return True on success."""
    if sys.platform == "linux":
        with suppress(OSError):  # the stream may not be a pipe
            return fcntl.fcntl(stream.fileno(), fcntl.F_SETPIPE_SZ, _PIPE_BYTES) >= _PIPE_BYTES
    return False


class _PipeReader:
    """A file object that returns the available bytes instead of waiting for a full buffer.

    It omits metadata after the samples, which FFmpeg would decode as audio.
    """

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream, self._is_enlarged = stream, _enlarge_pipe(stream)
        self._unread = memoryview(b"")
        self._warnings: tuple[str, ...] = ()
        self.parts = self._read_parts(math.inf)  # the bytes after the header
        self.pcm_format: PcmFormat | None = None
        self.is_wav = False

    def read_header(self) -> bytes:
        """Wait for the header and parse it. ``read`` still starts from the first byte."""
        header = bytearray()

        def read_at(offset: int, size: int) -> bytes:
            if len(header) < offset + size <= _MAX_HEADER_BYTES:
                header.extend(self._stream.read(offset + size - len(header)))
            return bytes(header[offset : offset + size])

        if chunk := find_declared_chunk(read_at):
            self.is_wav = header[8:12] == b"WAVE"
            self.pcm_format = parse_pcm_format(chunk.wav_format)
            self.parts = self._read_samples(chunk, len(header))
        else:
            header.extend(self._stream.read1(_PIPE_BYTES))  # a FLAC stream's comments
        self._unread = memoryview(header)
        return bytes(header)

    def read(self, size: int) -> bytes:
        data = self._unread or memoryview(next(self.parts, b""))
        self._unread = data[size:]
        return bytes(data[:size])

    def drain_stream(self) -> tuple[str, ...]:
        """Read to the end, so that the writer gets no broken pipe, and return the warnings."""
        for _ in chain(self.parts, self._read_parts(math.inf)):
            pass
        return self._warnings

    def _read_parts(self, n_bytes: float) -> Iterator[bytes]:
        while n_bytes > 0 and (part := self._stream.read1(int(min(n_bytes, _PIPE_BYTES)))):
            n_bytes -= len(part)
            yield part
            if self._is_enlarged and len(part) < _PIPE_BYTES // 16:  # the writer is the slower side
                time.sleep(_POLL_INTERVAL_SECONDS)

    def _read_samples(self, chunk: AudioChunk, offset: int) -> Iterator[bytes]:
        n_bytes = math.inf if has_placeholder_size(chunk) else chunk.stop - offset
        for part in self._read_parts(n_bytes):
            offset += len(part)
            yield part
        if is_chunk_truncated(chunk, offset):
            self._warnings = (TRUNCATED_WARNING,)
        elif is_audio_data(trailer := self._stream.read(TRAILER_BYTES)):
            if chunk.stop > chunk.start:  # a recorder that writes to a pipe may declare 0 samples
                self._warnings = (STALE_HEADER_WARNING if self.is_wav else PARTIAL_READ_WARNING,)
            yield trailer
            yield from self._read_parts(math.inf)
        elif self.pcm_format and get_time_expansion(trailer, self.pcm_format.sample_rate) > 1:
            self._warnings = (_LATE_GUANO_WARNING,)


class _PipedPcmSource(Source):
    """Uncompressed samples. A block holds all that has arrived, whatever size is requested."""

    can_seek = False

    def __init__(self, parts: Iterator[bytes], pcm_format: PcmFormat) -> None:
        self._parts, self._dtype = parts, pcm_format.dtype
        self.sample_rate = check_sample_rate(pcm_format.sample_rate)
        self._n_channels = check_channels(pcm_format.n_channels)

    def iter_blocks(self, block_seconds: float, channel: int = 0) -> Iterator[SampleBlock]:
        dtype, n_channels, rate = self._dtype, self._n_channels, self.sample_rate
        keep_int16 = is_int16_mono(dtype, check_channels(n_channels, channel))
        block_frames = get_block_frames(_MAX_BLOCK_SECONDS, rate, n_channels)
        downmix = DownmixStream(rate, channel)
        frame_bytes, remainder = dtype.itemsize * n_channels, b""
        for part in self._parts:
            data = remainder + part
            frame_count = len(data) // frame_bytes
            remainder = data[frame_count * frame_bytes :]
            available = np.ndarray((frame_count, n_channels), dtype, data)
            for start in range(0, frame_count, block_frames):
                frames = available[start : start + block_frames]
                block = frames.ravel() if keep_int16 else downmix.mix_block(frames, False)
                yield block, rate
                yield block[:0], rate  # the resampler buffers a block until it has the next
        if downmix.n_buffered:
            yield downmix.mix_block(np.empty((0, n_channels), dtype), True), rate


class PipedRecording(RecordingReader):
    """A stream in any format that needs no seeking, as an input to ``read_blocks``.

    With ``raw_format``, a (sample rate, channel count) pair, it is headerless 16-bit little-endian
    PCM.
    """

    is_live = True

    def __init__(
        self,
        stream: io.BufferedIOBase,
        *,
        raw_format: tuple[int, int] | None = None,
        channel: int | None = None,
        track: int | None = None,
    ) -> None:
        super().__init__(AudioPath("standard input", channel=channel, track=track))
        self._pipe, self._raw = _PipeReader(stream), raw_format

    def collect_warnings(self) -> tuple[str, ...]:
        return self._pipe.drain_stream() or self.source.warnings

    def open_source(self) -> Source:
        if self._raw:
            sample_rate, n_channels = self._raw
            return self._open_pcm(PcmFormat(np.dtype("<i2"), n_channels, sample_rate))
        header = self._pipe.read_header()
        pcm_format = self._pipe.pcm_format
        source = self._open_pcm(pcm_format) if pcm_format else self._open_compressed()
        metadata = read_metadata(FileBytes(-1, len(header), header))
        return apply_metadata(source, metadata, "", len(header))

    def _open_pcm(self, pcm_format: PcmFormat) -> Source:
        if (self.track or 1) > 1:
            raise InputError(f"it has no audio track {self.track}, only 1")
        return _PipedPcmSource(self._pipe.parts, pcm_format)

    def _open_compressed(self) -> Source:
        options = {"analyzeduration": "100000"}
        if self._pipe.is_wav:  # a recorder writes the header before it knows the length
            options["ignore_length"] = "1"
        try:
            return FFmpegSource(cast(BinaryIO, self._pipe), self.track, demuxer=None, **options)
        except InputError as error:
            raise InputError(f"{error}; samples without a header need --raw-rate") from None
