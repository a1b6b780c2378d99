"""Validation, downmixing and resampling of sample arrays. This module imports no decoder."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import lru_cache, partial
from math import ceil, lcm
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
lazy import soxr

from aedfast._core import _downmix
from aedfast._core._dc_offset import MAX_BUFFERED_CELLS, OffsetRemover
from aedfast._core._polyphase import GROUP_OUTPUTS, MAX_HALF_BANDS, PolyphaseFilter
from aedfast._utils.streams import (
    SlidingWindowStream,
    concatenate_blocks,
    flag_last_block,
    run_stream,
)
from aedfast.exceptions import InputError
from aedfast.types import Float32, Float64

# Seismic and ultrasonic recorders are inside these limits; a damaged header is usually outside.
MIN_SAMPLE_RATE = 100
MAX_SAMPLE_RATE = 2_000_000
MAX_CHANNELS = _downmix.MAX_CHANNELS
_MAX_SOXR_DELAY = 2000  # samples at the lower rate
_NON_FINITE_ERROR = "it contains samples that are NaN, infinite or larger than 2**40"
PCM_24: np.dtype[np.void] = np.dtype("V3")

SAMPLE_TYPES: dict[np.dtype[Any], int] = {
    np.dtype(np.uint8): _downmix.U8,
    np.dtype(np.int16): _downmix.S16,
    PCM_24: _downmix.S24,
    np.dtype(np.int32): _downmix.S32,
    np.dtype(np.float32): _downmix.F32,
    np.dtype(np.float64): _downmix.F64,
}

_CUTOFF, _STOPBAND_EDGE = 0.965, 1.04  # relative to the output's Nyquist frequency
_FILTER_RADIUS = 40  # output samples
_KAISER_BETA = 9.0
# Output samples per period. Fewer would mostly load overlap, and more would overflow the cache.
_PERIOD_LENGTHS = range(160, 641)
_MIN_HALF_BAND_RATIO = 2.6  # at a lower ratio, the half-band filter would be too long
_HALF_BAND_BETA = 11.0
_HALF_BAND_LENGTH_FACTOR = 1.7  # tap pairs times the transition width


def check_sample_rate(sample_rate: Any) -> int:
    """Return the rate as an ``int``, or raise ``InputError`` if it is unsupported."""
    # The isinstance test for Real is slow, and this runs for every clip.
    is_real = type(sample_rate) is int or isinstance(sample_rate, Real)
    if not (is_real and MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE and sample_rate % 1 == 0):
        raise InputError(
            f"the sample rate must be an integer from {MIN_SAMPLE_RATE} to "
            f"{MAX_SAMPLE_RATE:,} Hz, got {sample_rate!r}"
        )
    return int(sample_rate)


def check_channels(n_channels: int, requested_channel: int = 0) -> int:
    """Return a file's channel count, or raise ``InputError`` if it is too high or too low."""
    if n_channels > MAX_CHANNELS:
        raise InputError(f"it has {n_channels:,} channels, and the limit is {MAX_CHANNELS}")
    if requested_channel > n_channels:
        raise InputError(f"it has no channel {requested_channel}, only {n_channels}")
    return n_channels


def check_samples(samples: ArrayLike) -> NDArray[Any]:
    """Return the samples as an array, or raise ``InputError`` for an invalid shape or dtype."""
    array = np.asarray(samples)
    if array.ndim not in (1, 2) or (array.ndim == 2 and not 0 < array.shape[1] <= MAX_CHANNELS):
        raise InputError(
            f"samples must be shaped (n,) or (n, channels) with 1 to {MAX_CHANNELS} channels, "
            f"got {array.shape}; transpose an array that has its channels first"
        )
    # No recorder produces 64-bit integers. They come from arithmetic or from Python lists, and
    # dividing them by 2**63 would give silence.
    if not (array.dtype.kind == "f" or (array.dtype.kind in "iu" and array.itemsize <= 4)):
        raise InputError(
            f"samples must be floats, or integers of 8, 16 or 32 bits, got {array.dtype}, "
            "whose full scale is unknown; convert them to floats from -1 to 1"
        )
    return array


def convert_to_mono(samples: ArrayLike) -> Float32:
    """Return the plain channel mean as C-contiguous float32, shaped (n,).

    ``samples`` is shaped (n,) or (n, channels). Integers are scaled from their dtype's range to
    [-1, 1]. Contiguous float32 mono is returned without a copy. Values are not validated.
    """
    array = check_samples(samples)
    if _is_float32_mono(array):
        return array.reshape(-1)
    mono = np.empty(len(array), np.float32)
    _downmix.downmix_channels(*_get_channel_buffers(array), mono)
    return mono


def check_finite_samples(mono: Float32) -> Float32:
    """Return the samples, or raise ``InputError`` if any is NaN or its power would overflow."""
    if not _downmix.is_valid_audio(mono):
        raise InputError(_NON_FINITE_ERROR)
    return mono


def is_int16_mono(dtype: DTypeLike, n_channels: int) -> bool:
    """Return whether samples are 16-bit mono, which the kernels accept without conversion."""
    return n_channels == 1 and dtype == np.dtype(np.int16)


def _is_float32_mono(array: NDArray[Any]) -> bool:
    is_native = array.dtype == np.float32 and array.flags.c_contiguous and array.flags.aligned
    return is_native and array.size == len(array)


def _get_channel_buffers(array: NDArray[Any]) -> tuple[tuple[object, ...], int, int]:
    """Return the buffers, the sample type and the channel count that the kernels take."""
    n_channels = array.shape[1] if array.ndim == 2 else 1
    if array.dtype not in SAMPLE_TYPES:  # only in users' arrays
        full_scale = 1 if array.dtype.kind == "f" else 2 ** (8 * array.itemsize - 1)
        array = array.astype(float) / full_scale - (array.dtype.kind == "u")
    is_planar = n_channels > 1 and array.strides[0] == array.itemsize
    buffers = tuple(array.T) if is_planar else (np.ascontiguousarray(array),)
    return buffers, SAMPLE_TYPES[array.dtype], n_channels


def _get_cell_length(sample_rate: int) -> int:
    """Return the samples, about 50 ms, over which polarity, delay and DC offset are measured."""
    return min(max(sample_rate // 20, 64), 4096)


def get_latency_seconds(sample_rate: int) -> tuple[float, float]:
    """Return the latency of a ``DownmixStream``, and the initial latency of an offset remover."""
    seconds = _get_cell_length(sample_rate) / sample_rate
    return seconds, MAX_BUFFERED_CELLS * seconds


def make_offset_remover(sample_rate: int) -> OffsetRemover:
    """Return a stream that removes any DC offset from mono samples.

    It precedes the resampler, which would turn an offset into a click at each end.
    """
    return OffsetRemover(_get_cell_length(sample_rate), concatenate_blocks)


class DownmixStream(_downmix.Downmixer):
    """A stream that selects one channel, counted from 1, or for 0 mixes all of them."""

    def __init__(self, sample_rate: int, channel: int = 0) -> None:
        super().__init__(_get_cell_length(sample_rate), channel)
        self._channel = channel

    def mix_block(self, samples: NDArray[Any], is_last: bool) -> Float32:
        """Return the output that ``samples`` completes. Raises ``InputError`` for NaN."""
        check_channels(samples.shape[1] if samples.ndim == 2 else 1, self._channel)
        if _is_float32_mono(samples) and not self.n_buffered:
            return check_finite_samples(samples.reshape(-1))
        out = np.empty(len(samples) + self.n_buffered, np.float32)
        count = self.push(*_get_channel_buffers(samples), len(samples), out) if len(samples) else 0
        return self.finish_block(out, count, is_last)

    def finish_block(self, out: Float32, count: int, is_last: bool) -> Float32:
        """Return the ``count`` samples written to ``out``, and if ``is_last`` the buffered ones."""
        if not self.is_valid_audio:
            raise InputError(_NON_FINITE_ERROR)
        if is_last:
            count += self.flush(out[count:])
        return out[:count]


class Resampler:
    """A stream that resamples mono float32 blocks. The output does not depend on the block sizes.

    Output sample ``k`` lies at ``k / rate_out`` seconds. To compensate for the filter's delay, up
    to ``delay`` seconds are buffered until the last block. Equal rates pass blocks unchanged.
    """

    def __init__(self, rate_in: int, rate_out: int) -> None:
        self.rate_in = check_sample_rate(rate_in)
        self.rate_out = check_sample_rate(rate_out)
        self._polyphase: SlidingWindowStream | None = None  # emits one row per period
        self._soxr: Any = None
        self._input_count = self._output_count = 0
        self.delay = 0.0
        if design := design_polyphase_filter(self.rate_in, self.rate_out):
            kernel, filter_delay = design
            self.delay = (kernel.length - filter_delay) / self.rate_in
            self._polyphase = SlidingWindowStream(
                partial(_compute_periods, kernel),
                lambda n_samples: -(-n_samples // kernel.hop),
                length=kernel.length,
                hop=kernel.hop,
                width=kernel.width,
                start=-filter_delay,
            )
        elif self.rate_in != self.rate_out:
            self.delay = _MAX_SOXR_DELAY / min(self.rate_in, self.rate_out)
            self._soxr = soxr.ResampleStream(self.rate_in, self.rate_out, 1, dtype="float32")

    def push(self, block: Float32, last: bool = False) -> Float32:
        """Return the output that ``block`` completes, which may be empty."""
        self._input_count += len(block)
        if self._polyphase:
            return self._trim_output(self._polyphase.push(block, last))
        output: Float32 = self._soxr.resample_chunk(block, last=last) if self._soxr else block
        return output

    def resample_blocks(self, blocks: Iterable[Float32]) -> Iterator[Float32]:
        """Resample a whole input of float32 or int16 blocks, using idle threads."""
        if not self._polyphase:
            yield from map(self.push, map(convert_to_mono, blocks))
            yield self.push(np.empty(0, np.float32), True)
            return

        def count_input() -> Iterator[tuple[Float32, bool]]:
            for block, is_last in flag_last_block(blocks):
                self._input_count += len(block)
                yield block, is_last

        for rows, _ in run_stream(self._polyphase, count_input()):
            yield self._trim_output(rows)

    def _trim_output(self, rows: Float32) -> Float32:
        """Flatten the filter's periods, and drop any samples past the end of the input."""
        total_count = (2 * self._input_count * self.rate_out + self.rate_in) // (2 * self.rate_in)
        samples = rows.ravel()[: total_count - self._output_count]
        self._output_count += len(samples)
        return samples


def _compute_periods(
    kernel: PolyphaseFilter, samples: Float32, start: int, n_periods: int
) -> Float32:
    out = np.empty((n_periods, kernel.width), np.float32)
    kernel.resample_signal(samples, start, out)
    return out


def _evaluate_kaiser_window(offsets: Float64, radius: float, beta: float) -> Float64:
    inside = (1 - (offsets / radius) ** 2).clip(0)
    return np.asarray(np.i0(beta * np.sqrt(inside)) * (inside > 0))


def _design_half_band(ratio: float) -> Float32:
    """Return the odd taps of a half-band filter that keeps aliases out of the final passband."""
    transition = 0.5 - _STOPBAND_EDGE / ratio  # cycles per sample
    offsets = 2.0 * np.arange(ceil(_HALF_BAND_LENGTH_FACTOR / transition)) + 1
    window = _evaluate_kaiser_window(offsets, 2 * len(offsets), _HALF_BAND_BETA)
    taps = np.sinc(offsets / 2) * window
    return np.asarray(taps / taps.sum() / 4, np.float32)


@lru_cache(maxsize=16)
def design_polyphase_filter(rate_in: int, rate_out: int) -> tuple[PolyphaseFilter, int] | None:
    """Return the filter and its delay in input samples, or None for an unsupported ratio.

    It downsamples by common ratios, such as 44.1 to 16 kHz, at twice the speed of soxr. It is a
    Kaiser-windowed sinc that passes as much power into the top mel band as soxr's. Relative to the
    output's Nyquist frequency it is flat up to 0.89, and 90 dB down from 1.04.
    """
    ratio, half_bands = Fraction(rate_in, rate_out), list[Float32]()
    while ratio >= _MIN_HALF_BAND_RATIO and len(half_bands) < MAX_HALF_BANDS:
        half_bands.append(_design_half_band(float(ratio)))
        ratio /= 2
    shortest_period = lcm(ratio.denominator, GROUP_OUTPUTS)
    period = shortest_period * ceil(_PERIOD_LENGTHS.start / shortest_period)
    if not (1 < ratio < _MIN_HALF_BAND_RATIO and period in _PERIOD_LENGTHS):
        return None
    # Indices count samples after the half-band stages, from the first that a period reads.
    step, filter_delay = float(ratio), ceil(_FILTER_RADIUS * ratio)
    centres = np.arange(period, dtype=float).reshape(-1, 1, GROUP_OUTPUTS) * step + filter_delay
    starts = np.ceil(centres[:, :, :1] - _FILTER_RADIUS * step).clip(0)
    indices = (
        starts + np.arange(ceil((2 * _FILTER_RADIUS + GROUP_OUTPUTS - 1) * ratio))[:, np.newaxis]
    )
    offsets = (indices - centres) / step
    window = _evaluate_kaiser_window(offsets, _FILTER_RADIUS, _KAISER_BETA)
    taps = np.sinc(_CUTOFF * offsets) * window
    taps /= taps.sum(1, keepdims=True)
    for half_band in reversed(half_bands):
        filter_delay = 2 * (filter_delay + len(half_band)) - 1
    tables = starts.ravel().astype(np.int32), taps.astype(np.float32)
    return PolyphaseFilter(period * rate_in // rate_out, tuple(half_bands), *tables), filter_delay
