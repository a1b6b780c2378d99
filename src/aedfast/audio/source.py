"""The decoder interface, its implementation for arrays, and warnings about signal quality."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aedfast.audio.samples import DownmixStream, check_sample_rate, check_samples
from aedfast.exceptions import InputError
from aedfast.types import Float32

BLOCK_SAMPLES = 2**19

TRUNCATED_WARNING = "the file is truncated or damaged; the readable part was analysed"
STALE_HEADER_WARNING = "its header was never finalised; all of its samples were analysed"
PARTIAL_READ_WARNING = (
    "its header was never finalised, and only the samples that the header declares were analysed"
)
NO_SAMPLES_ERROR = "it contains no samples"

type SampleBlock = tuple[Float32, int]
"""Consecutive finite mono samples, and their sample rate. 16-bit mono samples may stay int16."""

# In a shorter lossless clip, measuring the spectrum would be a large part of the analysis time.
MIN_BANDWIDTH_CHECK_SECONDS = 10
_MAX_CUTOFF_FRACTION = 2 / 3  # of fmax; a higher cutoff gets no warning
_MIN_CLIPPED_FRACTION = 0.1  # a full-scale sine has 0.09

_FRAME_LENGTH, _N_FRAMES, _N_BANDS = 256, 24, 32
_WINDOW = np.kaiser(_FRAME_LENGTH, 12).astype(np.float32)  # leakage is below 16-bit quantisation
_NO_FRAMES = np.empty((0, _FRAME_LENGTH), np.float32)
# Natural spectra roll off gradually. Only a codec's or a resampler's filter drops by 30 dB.
_MIN_STOPBAND_ATTENUATION = 10 ** (30 / 10)
_PROBE_FRACTION = 0.8  # of fmax
_MIN_PROBE_POWER = 1e-4  # relative to the mean power over all frequencies


class AudioInfo(NamedTuple):
    """A recording's native sample rate in Hz, and its duration."""

    sample_rate: int
    seconds: float


class Source(ABC):
    """An open recording. Methods raise ``InputError`` with the cause; the caller adds the path.

    A frame is one sample of every channel. A subclass that knows its length sets ``frame_count``,
    and starts reading at ``start_frame``.
    """

    warnings: tuple[str, ...] = ()
    can_seek = True
    is_lossy = False
    sample_rate = frame_count = start_frame = 0

    def read_info(self) -> AudioInfo:
        """Return the sample rate and duration, from the header if that is reliable."""
        return AudioInfo(self.sample_rate, self.frame_count / self.sample_rate)

    def measure_info(self) -> AudioInfo:
        """Return the sample rate and duration by decoding the whole recording."""
        sizes = [(len(samples), rate) for samples, rate in self.iter_blocks(10.0)]
        if not sizes:
            raise InputError(NO_SAMPLES_ERROR)
        return AudioInfo(sizes[0][1], sum(size / rate for size, rate in sizes))

    @abstractmethod
    def iter_blocks(self, block_seconds: float, channel: int = 0) -> Iterator[SampleBlock]:
        """Yield the samples from the current position, in blocks of up to ``block_seconds``.

        ``channel`` counts from 1, and 0 selects the downmix.
        """

    def seek(self, seconds: float) -> float:
        """Move forward to a time no later than ``seconds``, and return it. Needs ``can_seek``."""
        self.start_frame = int(seconds) * self.sample_rate
        return int(seconds)

    def close(self) -> None:  # noqa: B027 - an array has nothing to release
        """Release the file."""


def get_block_frames(block_seconds: float, sample_rate: int, n_channels: int = 1) -> int:
    """Return the number of frames in a block, capped to bound memory."""
    max_frames = min(2 * BLOCK_SAMPLES, 8 * BLOCK_SAMPLES // n_channels)
    return max(1, min(round(block_seconds * sample_rate), max_frames))


class ArraySource(Source):
    """Samples that are already in memory."""

    def __init__(self, samples: NDArray[Any], sample_rate: int) -> None:
        self._samples = check_samples(samples)
        self.sample_rate, self.frame_count = check_sample_rate(sample_rate), len(self._samples)

    def iter_blocks(self, block_seconds: float, channel: int = 0) -> Iterator[SampleBlock]:
        block_frames = get_block_frames(block_seconds, self.sample_rate)
        downmix = DownmixStream(self.sample_rate, channel)
        for start in range(self.start_frame, self.frame_count, block_frames):
            stop = start + block_frames
            is_last = stop >= self.frame_count
            yield downmix.mix_block(self._samples[start:stop], is_last), self.sample_rate


def get_clipping_warnings(clipped_fraction: float) -> tuple[str, ...]:
    """Return a warning if a large fraction of the samples is at full scale."""
    if clipped_fraction < _MIN_CLIPPED_FRACTION:
        return ()
    return (
        f"it is heavily clipped ({clipped_fraction:.0%} of its samples are at full scale), so its "
        "scores are less reliable; record with less gain",
    )


def select_probe_frames(samples: Float32) -> Float32:
    """Return a copy of evenly spaced frames for ``get_bandwidth_warnings``, or no frames."""
    hop = len(samples) // _N_FRAMES
    if hop < _FRAME_LENGTH:
        return _NO_FRAMES
    return samples[: hop * _N_FRAMES].reshape(_N_FRAMES, hop)[:, :_FRAME_LENGTH].astype(np.float32)


def get_bandwidth_warnings(
    frames: Float32, sample_rate: int, fmax: float, native_rate: int
) -> tuple[str, ...]:
    """Return a warning if ``native_rate`` or the spectrum of ``frames`` ends far below ``fmax``."""
    nyquist = native_rate / 2
    is_low_rate = nyquist <= _MAX_CUTOFF_FRACTION * fmax
    cutoff = nyquist if is_low_rate else _find_cutoff(frames, sample_rate, fmax)
    if cutoff is None:
        return ()
    return (
        f"it has no sound above about {cutoff / 1000:.2g} kHz, and the model analyses up to "
        f"{fmax / 1000:.3g} kHz, so its scores are less reliable",
    )


def _find_cutoff(frames: Float32, sample_rate: int, fmax: float) -> float | None:
    """Return the cutoff in Hz of a low-pass filter far below ``fmax``, as after upsampling."""
    if not len(frames):
        return None
    # Most recordings have power at one high frequency, which is far cheaper to test than an FFT.
    basis = _make_probe_basis(_PROBE_FRACTION * fmax / sample_rate)
    projections = frames @ basis
    if np.vdot(projections, projections) > _MIN_PROBE_POWER * np.vdot(frames, frames):
        return None
    spectra = np.fft.rfft(frames * _WINDOW)[:, 1:].view(np.float32)
    power = np.square(spectra, dtype=float).sum(axis=0).reshape(_N_BANDS, -1).sum(axis=1).tolist()
    band_hz = sample_rate / 2 / _N_BANDS
    top_band = min(_N_BANDS, int(fmax / band_hz))
    for edge in range(int(top_band * _MAX_CUTOFF_FRACTION), 4, -1):
        passband = min(power[edge - 5 : edge])  # five bands, so that a pure tone does not qualify
        stopband = max(power[edge + 2 : top_band], default=np.inf)
        if passband > _MIN_STOPBAND_ATTENUATION * stopband:
            return (edge + 0.5) * band_hz
    return None


@lru_cache(16)
def _make_probe_basis(cycles_per_sample: float) -> Float32:
    """Return a windowed cosine and sine with unit power gain for white noise."""
    phases = 2 * np.pi * cycles_per_sample * np.arange(_FRAME_LENGTH)
    basis = np.column_stack([np.cos(phases), np.sin(phases)]) * _WINDOW[:, np.newaxis]
    return np.asarray(basis * np.sqrt(_FRAME_LENGTH / np.square(basis).sum()), np.float32)
