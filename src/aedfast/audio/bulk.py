"""Two fast paths for FFmpeg's decoders. Both fall back to frame-by-frame decoding on any error.

Bulk decoding: frame by frame, PyAV acquires the GIL four times per 25 ms of audio, so threads gain
little. A filter graph runs the same demuxer and decoder without the GIL. It keeps only the first
timestamp and cannot skip damage, so it suits gapless MP3 and MP4 files.

Parallel MP3 decoding: an MP3 frame depends only on a few earlier ones, so a segment that is decoded
with a pre-roll is bitwise identical. AAC's is not, since its noise substitution uses one random
generator for the whole file. The serial decoder handles both ends, where padding is trimmed.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import BinaryIO, cast

import av
import av.filter

from aedfast._utils.threads import run_on_idle_threads

type DecodedFrames = Iterator[av.AudioFrame | None]
"""None stands for a frame that could not be decoded."""

_MIN_BULK_SECONDS = 3.0  # below this, reopening the file costs more than it saves
_MAX_PADDING_SECONDS = 0.1
_INDEX_CHECK_STRIDE = 16

_SEGMENT_FRAMES = 2**11
_BIT_RATES_KBPS = {  # by samples per frame
    1152: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    576: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
_MAX_FRAME_BYTES = 1441
_BIT_RESERVOIR_BYTES = 511
_MAX_SIDE_INFO_BYTES = 38  # per frame, with the header; not part of the bit reservoir
_OVERLAP_FRAMES = 3  # for the MDCT overlap and the synthesis filter bank
_SERIAL_EDGE_FRAMES = 8  # at each end of the file
_FORMAT_MASK = 0xFFFE0C00  # of a frame header: the sync word, version, layer and sample rate


def get_track_seconds(track: av.AudioStream) -> float:
    """Return a track's declared duration, or 0."""
    return float(track.duration * track.time_base) if track.duration and track.time_base else 0.0


def is_gapless(container: av.container.InputContainer, track: av.AudioStream) -> bool:
    """Return whether a track is long enough for bulk decoding, and has contiguous frames."""
    demuxer, codec = container.format.name.split(",")[0], track.codec_context
    if get_track_seconds(track) < _MIN_BULK_SECONDS or not codec.sample_rate:
        return False
    if demuxer != "mov":
        return demuxer == "mp3"  # which stores no timestamps
    entries = track.index_entries
    # A fragmented file declares no frame count, and its index grows as it is read.
    if codec.name != "aac" or not 0 < len(entries) == track.frames:
        return False
    # Audio before a video's start is dropped by whole frames, which must therefore be short.
    start_seconds = (container.start_time or 0) / av.time_base
    if track.start_time is None or float(track.start_time * track.time_base) < start_seconds - 1e-3:
        return False
    frame_ticks, remainder = divmod(
        codec.frame_size * track.time_base.denominator,
        codec.sample_rate * track.time_base.numerator,
    )
    if remainder or entries[-1].pos + entries[-1].size > (container.size or 0):
        return False
    # A gap shifts every later frame, so a subsample of the index suffices.
    first_timestamp = entries[0].timestamp
    indices = (*range(0, len(entries), _INDEX_CHECK_STRIDE), len(entries) - 1)
    return all(entries[i].timestamp == first_timestamp + i * frame_ticks for i in indices)


def decode_in_bulk(
    path: Path, track: av.AudioStream, frame_size: int, fallback: DecodedFrames
) -> DecodedFrames:
    """Yield the samples of ``fallback`` in frames of ``frame_size`` samples."""
    sample_count = 0
    with suppress(av.FFmpegError, UnicodeError):
        demuxer = track.container.format.name.split(",")[0]
        for frame in _run_filter_graph(f"file:{path}", frame_size, 0, demuxer, track.index):
            sample_count += frame.samples
            yield frame
        # The graph reports a read error as the end of the file.
        seconds = sample_count / track.codec_context.sample_rate
        if seconds > get_track_seconds(track) - _MAX_PADDING_SECONDS:
            return
    yield from _skip_samples(fallback, sample_count)


def _run_filter_graph(
    url: str, frame_size: int, skip_count: int, demuxer: str = "mp3", stream_index: int = 0
) -> Iterator[av.AudioFrame]:
    """Yield frames of ``frame_size`` samples, after the first ``skip_count`` samples."""
    graph = av.filter.Graph()
    source = graph.add(
        "amovie",
        filename=url,
        format_name=demuxer,
        stream_index=str(stream_index),
        dec_threads="1",
        format_opts="protocol_whitelist=file,subfile",
    )
    trim = [graph.add("atrim", start_sample=str(skip_count))] if skip_count else []
    reframe, sink = graph.add("asetnsamples", n=str(frame_size), p="0"), graph.add("abuffersink")
    graph.link_nodes(source, *trim, reframe, sink).configure()
    with suppress(av.EOFError):
        while isinstance(frame := sink.pull(), av.AudioFrame):
            yield frame


def _skip_samples(frames: DecodedFrames, skip_count: int) -> DecodedFrames:
    for frame in frames:
        if not skip_count:
            yield frame
        elif frame is not None and frame.samples <= skip_count:
            skip_count -= frame.samples
        elif frame is not None:
            fifo, frame.pts = av.AudioFifo(), None
            fifo.write(frame)
            fifo.read(skip_count)
            skip_count = 0
            if (remainder := fifo.read()) is not None:
                remainder.pts = None
                yield remainder


def is_long_mp3(track: av.AudioStream) -> bool:
    """Return whether a track is an MP3 with enough segments to gain from parallel decoding."""
    codec = track.codec_context
    if codec.name != "mp3float" or codec.frame_size not in _BIT_RATES_KBPS:
        return False
    return get_track_seconds(track) * codec.sample_rate > 3 * _SEGMENT_FRAMES * codec.frame_size


def decode_mp3_in_parallel(
    path: Path,
    track: av.AudioStream,
    frame_size: int,
    restart_decoder: Callable[[], DecodedFrames],
    fallback: DecodedFrames,
) -> DecodedFrames:
    """Yield the samples of ``fallback``, with idle threads decoding segments of the file.

    ``restart_decoder`` returns the frames from the container's current position.
    """
    sample_rate, frame_samples = track.codec_context.sample_rate, track.codec_context.frame_size
    frame_ticks = frame_samples * track.time_base.denominator // sample_rate
    first_index = 0
    for frame in fallback:
        index = (frame.pts or 0) // frame_ticks if frame else 0
        yield frame
        if frame is None or index >= _SERIAL_EDGE_FRAMES:
            first_index = index + 1 if frame else 0
            break
    offsets = [entry.pos for entry in track.index_entries[:1] if entry.timestamp == 0]
    if not (first_index and offsets):
        yield from fallback
        return
    stop_index = (track.duration or 0) // frame_ticks - _SERIAL_EDGE_FRAMES

    def make_tasks(file: BinaryIO) -> Iterator[Callable[[], list[av.AudioFrame]]]:
        for start in range(first_index, stop_index, _SEGMENT_FRAMES):
            stop = min(start + _SEGMENT_FRAMES, stop_index)
            if not _extend_offsets(file, offsets, stop, sample_rate, frame_samples):
                return
            preroll_start = _find_preroll_start(offsets, start)
            url = f"subfile,,start,{offsets[preroll_start]},end,{offsets[stop]},,:file:{path}"
            skip_count = (start - preroll_start) * frame_samples
            expected_count = (stop - start) * frame_samples
            yield partial(_decode_segment, url, frame_size, skip_count, expected_count)

    sample_count = 0
    with path.open("rb") as file:
        for frames in run_on_idle_threads(make_tasks(file)):
            if not frames:
                break
            sample_count += sum(frame.samples for frame in frames)
            yield from frames
    if not 0 < sample_count == (stop_index - first_index) * frame_samples:
        yield from _skip_samples(fallback, sample_count)
        return
    # This seek is exact, since the demuxer parses every frame up to the target.
    container = cast(av.container.InputContainer, track.container)
    container.seek(_find_preroll_start(offsets, stop_index) * frame_ticks, stream=track)
    for frame in restart_decoder():
        if frame is None or frame.pts is None or frame.pts >= stop_index * frame_ticks:
            yield frame


def _extend_offsets(
    file: BinaryIO, offsets: list[int], last_index: int, sample_rate: int, frame_samples: int
) -> bool:
    """Append byte offsets up to frame ``last_index``. Return False at a gap or a format change."""
    file.seek(offsets[0])
    first_header = file.read(4)
    base, position = file.seek(offsets[-1]), 0
    data = file.read((last_index + 1 - len(offsets)) * _MAX_FRAME_BYTES)
    while len(offsets) <= last_index:
        header = data[position : position + 4]
        if not (size := _get_frame_bytes(header, first_header, sample_rate, frame_samples)):
            return False
        position += size
        offsets.append(base + position)
    return True


@lru_cache(1024)
def _get_frame_bytes(header: bytes, first_header: bytes, sample_rate: int, n_samples: int) -> int:
    """Return a frame's size, or 0 for a free bit rate or another format than ``first_header``'s."""
    fields, first_fields = int.from_bytes(header), int.from_bytes(first_header)
    is_mono, is_first_mono = fields >> 6 & 3 == 3, first_fields >> 6 & 3 == 3
    kbps = _BIT_RATES_KBPS[n_samples][fields >> 12 & 15]
    if (fields ^ first_fields) & _FORMAT_MASK or is_mono != is_first_mono or not kbps:
        return 0
    padding_bytes = fields >> 9 & 1
    return n_samples * kbps * 125 // sample_rate + padding_bytes


def _find_preroll_start(offsets: list[int], target_index: int) -> int:
    """Return the frame at which decoding must start for frame ``target_index`` to be exact."""
    index, missing_bytes = max(target_index - _OVERLAP_FRAMES, 0), _BIT_RESERVOIR_BYTES
    while index and missing_bytes > 0:
        missing_bytes -= max(offsets[index] - offsets[index - 1] - _MAX_SIDE_INFO_BYTES, 1)
        index -= 1
    return index


def _decode_segment(
    url: str, frame_size: int, skip_count: int, expected_count: int
) -> list[av.AudioFrame]:
    """Return a segment's frames, or none unless they have exactly ``expected_count`` samples."""
    try:
        frames = list(_run_filter_graph(url, frame_size, skip_count))
    except av.FFmpegError, UnicodeError:
        return []
    for frame in frames:
        frame.pts = None
    return frames if sum(frame.samples for frame in frames) == expected_count else []
