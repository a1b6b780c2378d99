"""Helpers that generate and read the tests' audio and video files."""

from fractions import Fraction

import av
import numpy as np

from aedfast.audio.reader import read_blocks


def make_tone(seconds, rate, frequency_hz=440.0, amplitude=0.5):
    return amplitude * np.sin(2 * np.pi * frequency_hz * np.arange(round(seconds * rate)) / rate)


def read_all(recording, rate, **options):
    blocks, endings = zip(*read_blocks(recording, rate, **options), strict=True)
    return np.concatenate(blocks), endings[-1]


def iter_blocks(recording, rate, **options):
    return (block for block, _ in read_blocks(recording, rate, **options))


def find_loud_spans(samples, rate):
    """Return the (start, end) seconds of each loud interval, rounded to 10 ms."""
    step = rate // 100
    loud = np.abs(samples[: len(samples) // step * step]).reshape(-1, step).max(axis=1) > 0.1
    return np.flatnonzero(np.diff(loud, prepend=False, append=False)).reshape(-1, 2) / 100


def encode_media(
    path, codec, parts, rate, *, layout="mono", video=None, options=None, **stream_fields
):
    """Write ``parts``, pairs of a start in seconds and (n, channels) samples, through FFmpeg.

    ``video`` is the (start, end) of a blank video track.
    """
    with av.open(str(path), "w", options=options or {}) as container:
        container.metadata["title"] = "TITLE-XX"
        if video:
            video_track = container.add_stream("mpeg4", rate=25, width=32, height=32)
        if codec:
            track = container.add_stream(codec, rate=rate, layout=layout, **stream_fields)
        packets = []
        if video:
            for index in range(round(video[0] * 25), round(video[1] * 25)):
                frame = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), format="rgb24")
                frame.pts, frame.time_base = index, Fraction(1, 25)
                packets += video_track.encode(frame)
            packets += video_track.encode()
        for start, samples in parts:
            for first in range(0, len(samples), 1024):
                chunk = np.float32(samples[first : first + 1024]).reshape(1, -1)
                frame = av.AudioFrame.from_ndarray(chunk, format="flt", layout=layout)
                frame.sample_rate, frame.time_base = rate, Fraction(1, rate)
                frame.pts = round(start * rate) + first
                packets += track.encode(frame)
        if codec:
            packets += track.encode()
        container.mux(sorted(packets, key=lambda packet: (packet.pts or 0) * packet.time_base))
    return path
