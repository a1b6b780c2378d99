"""Compressed audio and the audio tracks of videos, decoded by FFmpeg through PyAV."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any, BinaryIO, Final, Literal

import av
import numpy as np

from aedfast._core import _downmix
from aedfast._utils.threads import has_idle_threads
from aedfast.audio.bulk import (
    DecodedFrames,
    decode_in_bulk,
    decode_mp3_in_parallel,
    get_track_seconds,
    is_gapless,
    is_long_mp3,
)
from aedfast.audio.containers import (
    AudioChunk,
    FileBytes,
    has_extra_flac_frames,
    is_container_truncated,
    parse_flac_frame_number,
)
from aedfast.audio.samples import DownmixStream, check_channels, check_sample_rate
from aedfast.audio.source import (
    PARTIAL_READ_WARNING,
    STALE_HEADER_WARNING,
    TRUNCATED_WARNING,
    AudioInfo,
    SampleBlock,
    Source,
    get_block_frames,
)
from aedfast.exceptions import InputError

type _Packets = Iterator[av.Packet[Any]]

# The largest difference between a frame's timestamp and the sample count that is not a gap. For
# video it is one picture at 25 per second. Vorbis and WMA timestamps jitter by more than that.
_VIDEO_TOLERANCE_SECONDS = 0.04
_AUDIO_TOLERANCE_SECONDS = 0.25
_FLAC_TOLERANCE_SECONDS = 1e-4  # frames are numbered, so a single lost one is detectable
_MAX_LOST_FLAC_SAMPLES = 2**14  # a later first frame means that the stream starts there
_MAX_OVERLAP_SECONDS = 1.0  # a larger step back is a concatenation, and not clock drift
_MAX_GAP_SECONDS = 6 * 3600.0  # a larger step is a damaged timestamp
# As in the ffmpeg command, a longer step in a broadcast is a clock discontinuity, unless the file
# has video data in between: at least this fraction of its mean byte rate.
_MIN_DISCONTINUITY_SECONDS = 10.0
_MIN_VIDEO_RATE_FRACTION = 0.02
_MAX_DEMUX_FAILURES = 100_000  # consecutive; each skips a few damaged bytes
_PREROLL_SECONDS = 1.0  # decoded before a seek target, to restore the decoder's state
_FRAME_BATCH_SIZE = 16  # decoded consecutively, so that the decoder stays in the cache
_MAX_BULK_FRAME_SIZE = 2**16  # samples; stays in the cache
_END: Final[Literal[False]] = False  # of the frames, since None stands for a lost frame

# Only demuxers that read a single file. Others, such as playlists, open any path that it names.
_ALLOWED_DEMUXERS = (
    "aac,ac3,aiff,amr,amrnb,amrwb,ape,asf,au,avi,avr,caf,dsf,dss,dts,dtshd,dv,eac3,flac,flv,gsm,"
    "iff,ircam,loas,matroska,mlp,mov,mp3,mpc,mpc8,mpeg,mpegts,mxf,nistsphere,nut,ogg,oma,qcp,qoa,"
    "rm,shn,sox,tak,truehd,tta,voc,w64,wav,wtv,wv,xwma"
)
_BROADCAST_DEMUXERS = {"mpegts", "mpeg"}
_DECLARED_DURATION_DEMUXERS = {"ape", "asf", "au", "caf", "flac", "flv", "matroska", "tta", "wv"}
# FFmpeg estimates the duration of these elementary streams from the bit rate of the first frames.
_ESTIMATED_DURATION_DEMUXERS = {"aac", "ac3", "amr", "amrnb", "amrwb", "dts", "eac3", "loas", "mp3"}
# Their timestamps are monotonic, and exact after a seek.
_SEEKABLE_DEMUXERS = {"mp3", "mov", "matroska", "flac", "wav", "caf"}
# Their frames have checksums, which FFmpeg verifies only on request.
_CHECKSUMMED_CODECS = {"flac", "tta", "wavpack"}
_SAMPLE_TYPES = {  # a planar format's name has the suffix "p"
    "u8": _downmix.U8,
    "s16": _downmix.S16,
    "s32": _downmix.S32,
    "flt": _downmix.F32,
    "dbl": _downmix.F64,
}


def open_with_ffmpeg(
    path: Path, file: FileBytes, chunk: AudioChunk | None, track: int | None = None
) -> Source:
    """Open a file, with warnings for any missing or undeclared audio that its container shows."""
    source = FFmpegSource(path, track)
    if chunk and STALE_HEADER_WARNING in chunk.warnings:
        return source.reopen_ignoring_length(path, chunk.start)
    if chunk:
        source.warnings = chunk.warnings
    elif is_container_truncated(file):
        source.warnings = (TRUNCATED_WARNING,)
    elif has_extra_flac_frames(file):
        source.warnings, source.has_duration = (STALE_HEADER_WARNING,), False
    return source


class FFmpegSource(Source):
    """One audio track of any file or stream that FFmpeg reads. Tracks count from 1."""

    is_lossy = True

    def __init__(
        self,
        file: Path | BinaryIO,
        track: int | None = None,
        *,
        demuxer: str | None = None,
        **options: str,
    ) -> None:
        options |= {"protocol_whitelist": "file", "format_whitelist": demuxer or _ALLOWED_DEMUXERS}
        # FFmpeg would parse the start of a relative path, such as "file:", as a protocol.
        path = file.absolute() if isinstance(file, Path) else None
        try:
            self._container = av.open(path or file, "r", demuxer, container_options=options)
        except av.FFmpegError as error:
            raise InputError(f"it is not audio, or it is damaged ({error.strerror})") from None
        streams = self._container.streams
        try:
            self._track = _select_track(streams.audio, track)
        except InputError:
            self.close()
            raise
        for stream in streams:
            if stream.index != self._track.index:
                stream.discard = av.stream.Discard.all
        codec = self._track.codec_context
        codec.thread_count = 1  # threads work on files, not on frames
        if codec.name in _CHECKSUMMED_CODECS:
            codec.options = {"err_detect": "crccheck+explode"}
        self._demuxer = self._container.format.name.split(",")[0]
        self.sample_rate = codec.sample_rate
        self.has_duration = path is not None and self._demuxer not in _BROADCAST_DEMUXERS
        self.can_seek = self._demuxer in _SEEKABLE_DEMUXERS
        self._is_video = any(
            not stream.disposition & av.stream.Disposition.attached_pic for stream in streams.video
        )
        # The timestamp of time zero. Players start a video's clock at its earliest stream, and an
        # audio file's at its first sample.
        self._origin = (self._container.start_time or 0) / av.time_base if self._is_video else None
        self._start_timestamp = self._origin
        self._discontinuities: set[int | None] = set()  # the PTS that follows each
        self._batch_size = _FRAME_BATCH_SIZE if path else 1  # a pipe's frames must not wait
        self._frames = self._decode_frames()
        self._unread_path = path

    def reopen_ignoring_length(self, path: Path, start_offset: int) -> Source:
        """Return a source for all the samples from byte ``start_offset`` to the end of the file."""
        codec = self._track.codec_context
        demuxer = codec.name.removeprefix("pcm_")
        if self._demuxer == "wav":
            demuxer, options = "wav", {"ignore_length": "1"}
        elif codec.name.startswith("pcm_") and demuxer in av.formats_available:
            options = {
                "skip_initial_bytes": str(start_offset),
                "sample_rate": str(codec.sample_rate),
                "ch_layout": f"{codec.channels}C",
            }
        else:
            self.warnings = (PARTIAL_READ_WARNING,)
            return self
        self.close()
        source = FFmpegSource(path, None, demuxer=demuxer, **options)
        source.warnings = (STALE_HEADER_WARNING,)
        source.has_duration = source.can_seek = False
        return source

    def read_info(self) -> AudioInfo:
        duration = self._container.duration
        # A browser's WebM declares no duration, and audio that starts late may declare no rate.
        if not (self.sample_rate and duration is not None and self.has_duration):
            return self.measure_info()
        seconds = duration / av.time_base
        if self._demuxer in _ESTIMATED_DURATION_DEMUXERS:
            ticks = 0
            with suppress(av.FFmpegError):  # decoding reports the damage
                for packet in self._container.demux(self._track):
                    ticks += packet.duration or 0
            packet_seconds = float(ticks * self._track.time_base)
            # Only a Xing header declares the encoder's padding, so it is preferred if it agrees.
            has_xing_header = bool(self._track.start_time)
            if not has_xing_header or abs(packet_seconds - seconds) > _AUDIO_TOLERANCE_SECONDS:
                seconds = packet_seconds
        return AudioInfo(check_sample_rate(self.sample_rate), seconds)

    def _get_declared_seconds(self) -> float:
        """Return the audio's duration if the header declares it, and otherwise 0."""
        track, container = self._track, self._container
        seconds = get_track_seconds(track)
        if self._demuxer == "mov":
            return seconds
        if self._demuxer == "mp3":
            # An estimate comes from the file size, so a duration that exceeds it is declared.
            declared_bytes = seconds * (track.codec_context.bit_rate or 0) / 8
            exceeds_file = declared_bytes > 1.01 * (container.size or 0) > 0
            return seconds if track.start_time or exceeds_file else 0.0
        if len(container.streams) == 1 and self._demuxer in _DECLARED_DURATION_DEMUXERS:
            return (container.duration or 0) / av.time_base
        return 0.0

    def _set_warning(self, message: str) -> None:
        """Keep only the first warning."""
        self.warnings = self.warnings or (message,)

    def seek(self, seconds: float) -> float:
        self._unread_path = None
        if self._origin is None:
            self._origin = self._find_origin()
        target = self._origin + seconds - _PREROLL_SECONDS
        try:
            self._container.seek(int(target / self._track.time_base), stream=self._track)
        except av.FFmpegError as error:
            raise InputError(f"seeking to {seconds:g} s failed ({error.strerror})") from None
        self._frames = self._decode_frames()
        timestamp = self._peek_timestamp()
        self._start_timestamp = min(
            self._origin + seconds, math.inf if timestamp is None else timestamp
        )
        return self._start_timestamp - self._origin

    def _find_origin(self) -> float:
        timestamp = self._peek_timestamp() or 0.0
        if self._demuxer == "flac" and timestamp * self.sample_rate <= _MAX_LOST_FLAC_SAMPLES:
            return 0.0
        return timestamp

    def _peek_timestamp(self) -> float | None:
        frame = next((frame for frame in self._frames if frame is not None), None)
        self._frames = chain([frame], self._frames)
        return None if frame is None else frame.time

    def _select_fast_path(self, block_seconds: float) -> None:
        path, self._unread_path = self._unread_path, None
        if path is None:
            return
        size = min(get_block_frames(block_seconds, self.sample_rate), _MAX_BULK_FRAME_SIZE)
        if self._demuxer == "mp3" and has_idle_threads() and is_long_mp3(self._track):
            self._frames = decode_mp3_in_parallel(
                path, self._track, size, self._decode_frames, self._frames
            )
        # Without contention for the GIL, the main thread is faster without the graph's extra copy.
        elif current_thread() is not main_thread() and is_gapless(self._container, self._track):
            self._frames = decode_in_bulk(path, self._track, size, self._frames)

    def iter_blocks(self, block_seconds: float, channel: int = 0) -> Iterator[SampleBlock]:
        is_flac = self._demuxer == "flac"
        warning_seconds = _FLAC_TOLERANCE_SECONDS if is_flac else _AUDIO_TOLERANCE_SECONDS
        tolerance = _VIDEO_TOLERANCE_SECONDS if self._is_video else warning_seconds
        self._select_fast_path(block_seconds)
        if self._start_timestamp is None:
            self._origin = self._start_timestamp = self._find_origin()
        expected_timestamp, skipped_seconds, follows_loss = self._start_timestamp, 0.0, False
        # Converting each small frame to NumPy would cost more than decoding it, so the kernel
        # reads FFmpeg's buffers directly. FFmpeg's own downmix is 3 dB louder than the mean.
        buffer, filled_count, buffer_rate = np.empty(0, np.float32), 0, 0
        downmix = DownmixStream(0, channel)
        frames = self._frames
        frame: av.AudioFrame | Literal[False] | None = next(frames, _END)
        while frame is not _END:
            if frame is None or not frame.samples or not frame.sample_rate:
                follows_loss = follows_loss or frame is None
                frame = next(frames, _END)
                continue
            count, rate, timestamp = frame.samples, frame.sample_rate, frame.time
            gap_seconds = 0.0 if timestamp is None else timestamp - expected_timestamp
            silence_count = 0
            if follows_loss or abs(gap_seconds) > tolerance:
                elapsed = expected_timestamp - (self._origin or 0.0) - skipped_seconds
                is_discontinuity = frame.pts in self._discontinuities
                if is_discontinuity:
                    self._set_warning(
                        f"its clock jumps by {gap_seconds:.0f} s at {elapsed:.1f} s; "
                        "the reported times omit the jump"
                    )
                if is_discontinuity or not -_MAX_OVERLAP_SECONDS < gap_seconds < _MAX_GAP_SECONDS:
                    expected_timestamp += gap_seconds
                    skipped_seconds += gap_seconds
                elif gap_seconds > 0:
                    expected_timestamp += gap_seconds
                    silence_count = round(gap_seconds * rate)
                    if (buffer_rate or is_flac) and gap_seconds > warning_seconds:
                        self._set_warning(
                            f"audio is damaged or missing, first for {gap_seconds:.2g} s at "
                            f"{elapsed:.1f} s; it was replaced with silence"
                        )
                elif gap_seconds < -tolerance and self._is_video:
                    frame = next(frames, _END)
                    continue
                follows_loss = False
            must_flush = bool(silence_count) or rate != buffer_rate
            if must_flush or filled_count + downmix.n_buffered + count > len(buffer):
                samples = downmix.finish_block(buffer, filled_count, must_flush)
                if len(samples):
                    yield samples, buffer_rate
                block_frames = get_block_frames(block_seconds, check_sample_rate(rate))
                for remaining in range(silence_count, 0, -block_frames):
                    yield np.zeros(min(remaining, block_frames), np.float32), rate
                if rate != buffer_rate:
                    downmix = DownmixStream(rate, channel)
                buffer = buffer[len(samples) :][: block_frames + downmix.n_buffered]
                filled_count, buffer_rate = 0, rate
                if len(buffer) < downmix.n_buffered + count:
                    buffer = np.empty(downmix.n_buffered + max(block_frames, count), np.float32)
            check_channels(frame.layout.nb_channels, channel)
            sample_type = _SAMPLE_TYPES.get(frame.format.name.removesuffix("p"))
            if sample_type is None:
                raise InputError(f"its sample format, {frame.format.name}, is not supported")
            frame, count, written_count = downmix.push_frames(
                frame, frames, sample_type, buffer[filled_count:], expected_timestamp, tolerance
            )
            filled_count += written_count
            expected_timestamp += count / rate
        if len(samples := downmix.finish_block(buffer, filled_count, True)):
            yield samples, buffer_rate
        if expected_timestamp - skipped_seconds < self._get_declared_seconds() - warning_seconds:
            self._set_warning(TRUNCATED_WARNING)

    def _decode_frames(self) -> DecodedFrames:
        """Yield the frames, and None for each packet that cannot be decoded."""
        decode, failure_count = self._track.decode, 0
        frames: list[av.AudioFrame | None] = []
        while failure_count < _MAX_DEMUX_FAILURES:
            packets: _Packets = self._container.demux(self._track)
            if self._demuxer in _BROADCAST_DEMUXERS:
                packets = self._record_discontinuities(packets)
            elif self._demuxer == "flac":
                packets = _restamp_flac_packets(packets, self._track.codec_context.extradata or b"")
            try:
                for packet in packets:
                    failure_count = 0
                    try:
                        frames += decode(packet)
                    except av.FFmpegError:
                        self._set_warning(TRUNCATED_WARNING)
                        frames.append(None)
                    if len(frames) >= self._batch_size:
                        yield from frames
                        frames = []
                break
            except av.FFmpegError as error:
                self._set_warning(TRUNCATED_WARNING)
                if not isinstance(error, av.InvalidDataError):
                    break
                failure_count += 1
        yield from frames

    def _record_discontinuities(self, packets: _Packets) -> _Packets:
        tick_seconds, elapsed = float(self._track.time_base), 0.0
        # A muxer may delay the last packet before a pause, so bytes are counted over two packets.
        recent: deque[tuple[int, int]] = deque(maxlen=2)
        for packet in packets:
            pts, offset = packet.pts, packet.pos
            if pts is not None and offset is not None:
                step = (pts - recent[-1][0]) * tick_seconds if recent else 0.0
                if step > _MIN_DISCONTINUITY_SECONDS and (
                    (offset - recent[0][1]) * elapsed <= _MIN_VIDEO_RATE_FRACTION * step * offset
                ):
                    self._discontinuities.add(pts)
                else:
                    elapsed += max(step, 0.0)
                recent.append((pts, offset))
            yield packet

    def close(self) -> None:
        self._frames = iter(())  # breaks the generator's reference cycle
        self._container.close()


def _restamp_flac_packets(packets: _Packets, stream_info: bytes) -> _Packets:
    """Set each timestamp from the frame header. FFmpeg's own hide the frames that it skips."""
    block_size = int.from_bytes(stream_info[2:4])
    for packet in packets:
        if block_size and packet.size > 4:
            header = bytes(memoryview(packet)[:11])
            number, _ = parse_flac_frame_number(header[4:])
            is_sample_number = header[1] & 1
            packet.pts = packet.dts = number if is_sample_number else number * block_size
        yield packet


def _select_track(tracks: Sequence[av.AudioStream], number: int | None) -> av.AudioStream:
    if not tracks:
        raise InputError("it has no audio track")
    if number is not None:
        if number > len(tracks):
            raise InputError(f"it has no audio track {number}, only {len(tracks)}")
        tracks = [tracks[number - 1]]
    decodable = [track for track in tracks if track.codec_context is not None]
    if not decodable:
        raise InputError("its audio codec is not supported")
    return max(decodable, key=lambda track: bool(track.disposition & av.stream.Disposition.default))
