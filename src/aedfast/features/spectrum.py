"""Samples to frames of mel energies or MFCCs, and the tables that the kernel needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aedfast._core import _spectrum
from aedfast._core._spectrum import PAD
from aedfast._serialization.base import SerializableModel
from aedfast._utils.streams import SlidingWindowStream
from aedfast._utils.threads import get_kernel_threads
from aedfast._utils.validation import check_integer, check_positive, make_non_finite_error
from aedfast.audio.samples import check_sample_rate, convert_to_mono
from aedfast.exceptions import InputError
from aedfast.types import Float32, Float64, Mask

FFT_PRIMES = (2, 7, 5, 3)  # the FFT kernel's prime factors, in the order of its passes

# Slaney's mel scale is linear up to 1 kHz, which is 15 mel, and then gains 27 mel per factor 6.4.
BREAK_HZ, BREAK_MEL, LOG_STEP = 1000.0, 15.0, np.log(6.4) / 27

ENERGY_FLOOR = 1e-10  # librosa's: -100 dB
MAX_FFT = 2**17
MAX_MELS = 512
# The default fmax over the Nyquist frequency. A resampler's roll-off would reveal the source rate.
PASSBAND_FRACTION = 0.9


class FFTPlan(NamedTuple):
    """The tables of the FFT kernel, in the order of its struct."""

    passes: NDArray[np.int32]
    twiddles: Float32
    output_indices: NDArray[np.int32]
    input_indices: NDArray[np.int32]


def _factorize_radices(n: int) -> list[list[int]] | None:
    """Return the radices of each prime's power in ``n``, or None if it has other primes."""
    groups = []
    for prime in FFT_PRIMES:
        power = math.gcd(n, prime ** int(n).bit_length())
        count, n = round(math.log(power, prime)), n // power
        if prime == 2 and count > 1:  # two passes of 4 are faster than an 8 and a 2
            n_fours = -count % 3
            groups.append([8] * ((count - 2 * n_fours) // 3) + [4] * n_fours)
        else:
            groups.append([prime] * count)
    return groups if n == 1 else None


def find_fast_fft_length(n: int) -> int:
    """Return the smallest FFT size of at least ``n``: even, with no prime factor over 7."""
    half = max(2, -(-n // 2))
    while not _factorize_radices(half):
        half += 1
    return 2 * half


def create_fft_plan(n_fft: int) -> FFTPlan:
    """Plan a prime-factor FFT: each prime power is one array axis with a mixed-radix transform."""
    n = stride = n_fft // 2
    sources, order = np.zeros(1, np.int64), np.zeros(n + 1, np.int64)
    passes: list[tuple[int, int, int, int]] = []
    phases: list[Float64] = []
    for radices in _factorize_radices(n) or []:
        length = math.prod(radices)
        sources = np.add.outer(sources, np.arange(0, n, n // length)).ravel() % n
        bins, repeats = np.arange(n + 1) % length, stride // length
        for radix in radices:
            stride //= radix
            passes.append((radix, stride, repeats, 2 * sum(map(len, phases))))
            n_rows = stride // repeats
            phases.append(np.outer(range(1, n_rows), range(1, radix)).ravel() / (radix * n_rows))
            bins, digit = np.divmod(bins, radix)
            order += digit * stride
    passes.append((0, 0, 0, 2 * sum(map(len, phases))))
    phases.append(np.arange(n // 2 + 1) / n_fft)
    twiddles = np.exp(-2j * np.pi * np.concatenate(phases)).astype(np.complex64).view(np.float32)
    input_indices = np.concatenate([np.argsort(sources), np.arange(n, n + PAD)])
    return FFTPlan(
        np.array(passes, np.int32), twiddles, order.astype("i4"), input_indices.astype("i4")
    )


def create_hann_window(length: int) -> Float64:
    """Return the periodic Hann window."""
    return np.asarray(np.sin(np.pi * np.arange(length) / length) ** 2)


def compute_mel_edges(n_mels: int, fmin: float, fmax: float) -> Float64:
    """Return the band edges in Hz: band ``b`` starts at edge ``b`` and peaks at ``b + 1``."""
    low, high = (
        hz * BREAK_MEL / BREAK_HZ if hz < BREAK_HZ else BREAK_MEL + np.log(hz / BREAK_HZ) / LOG_STEP
        for hz in (fmin, fmax)
    )
    mels = np.linspace(low, high, n_mels + 2)
    above = BREAK_HZ * np.exp(LOG_STEP * (mels - BREAK_MEL))
    return np.where(mels < BREAK_MEL, mels * BREAK_HZ / BREAK_MEL, above)


def create_triangular_filters(edges: Float64, sample_rate: int, n_fft: int) -> Float64:
    """Return triangular bands of unit area in Hz, shaped (bands, bins)."""
    hz = np.fft.rfftfreq(n_fft, 1 / sample_rate)
    bank = np.zeros((len(edges) - 2, len(hz)))
    for offset in (1, 2):  # a bin lies on the rising side of one band, and the falling of another
        bands = edges.searchsorted(hz) - offset
        (bins,) = np.nonzero((bands >= 0) & (bands < len(bank)))
        low, middle, high = edges[bands[bins] + np.arange(3)[:, np.newaxis]]
        shape = np.minimum((hz[bins] - low) / (middle - low), (high - hz[bins]) / (high - middle))
        bank[bands[bins], bins] = shape * 2 / (high - low)
    return bank


def create_dct_matrix(n_bands: int, n_cepstra: int) -> Float64:
    """Return the orthonormal DCT-II, shaped (bands, cepstra)."""
    basis = np.cos(np.pi * np.outer(np.arange(n_bands) + 0.5, np.arange(n_cepstra)) / n_bands)
    return np.asarray(basis * np.sqrt(np.where(np.arange(n_cepstra), 2, 1) / n_bands))


def create_bank_arguments(
    window_length: int, hop: int, n_fft: int, bank: Float64, matrix: Float64
) -> tuple[Any, ...]:
    """Return the constructor arguments of a filter bank kernel.

    ``bank`` (bands, bins) is positive over one run of bins in each band. ``matrix`` (bands,
    cepstra) is applied to the log2 of the bands' energies.
    """
    n_cepstra = matrix.shape[1]
    window = create_hann_window(window_length) / 2
    return (
        np.pad(window, (0, -window_length % _spectrum.PAD)).astype("f4"),
        window_length,
        hop,
        *create_fft_plan(n_fft),
        np.stack([(bank > 0).argmax(1), (bank > 0).sum(1)], 1).astype(np.int32),
        bank[bank > 0].astype(np.float32),
        np.pad(matrix, ((0, 0), (0, -n_cepstra % _spectrum.PAD))).astype(np.float32, order="C"),
        n_cepstra,
        ENERGY_FLOOR,
    )


@lru_cache(maxsize=8)  # a model and its index hold several equal extractors
def _create_kernel(*fields: Any) -> _spectrum.FilterBank:
    sample_rate, window_length, hop, n_fft, n_mels, n_mfcc, fmin, fmax = fields
    bank = create_triangular_filters(compute_mel_edges(n_mels, fmin, fmax), sample_rate, n_fft)
    matrix = create_dct_matrix(n_mels, n_mfcc) * 10 * np.log10(2)
    return _spectrum.FilterBank(*create_bank_arguments(window_length, hop, n_fft, bank, matrix))


@dataclass(frozen=True, eq=False)
class MelFrames(SerializableModel):
    """Hann-windowed frames on a Slaney mel bank: MFCCs, or the energies if ``n_mfcc`` is 0.

    Lengths are in samples. Frame ``i`` is centred on sample ``i * hop``.
    """

    accepts_int16: ClassVar[bool] = True

    sample_rate: int
    window_length: int
    hop: int
    n_fft: int
    n_mels: int
    n_mfcc: int
    fmin: float
    fmax: float

    def __post_init__(self) -> None:
        nyquist = check_sample_rate(self.sample_rate) / 2
        check_integer(self.window_length, "window_seconds, converted to samples,", 2, MAX_FFT)
        check_integer(self.hop, "hop_seconds, converted to samples,")
        check_integer(self.n_fft, "n_fft", self.window_length, MAX_FFT)
        check_integer(self.n_mels, "n_mels", maximum=MAX_MELS)
        check_integer(self.n_mfcc, "n_mfcc", 0, self.n_mels)
        if (next_length := find_fast_fft_length(self.n_fft)) != self.n_fft:
            raise InputError(
                f"n_fft must be even with no prime factor over 7, like {next_length}, "
                f"not {self.n_fft}"
            )
        if not 0 <= self.fmin < self.fmax <= nyquist:
            raise InputError(
                f"fmin must be below fmax, and fmax at most half the sample rate, "
                f"{nyquist:g} Hz, not fmin={self.fmin:g} and fmax={self.fmax:g}"
            )

    @cached_property
    def _kernel(self) -> _spectrum.FilterBank:
        return _create_kernel(*self.get_fields().values())

    @property
    def width(self) -> int:
        return self.n_mfcc or self.n_mels

    @property
    def window_offset(self) -> int:
        """The zero padding before the window in each FFT input, in samples."""
        return (self.n_fft - self.window_length) // 2

    @property
    def start(self) -> int:
        """The sample at which the first frame's window begins."""
        return self.window_offset - self.n_fft // 2

    def transform_batch(self, clips: Sequence[Float32]) -> list[Float32]:
        counts = [1 + len(clip) // self.hop for clip in clips]
        frames = self.compute_batch(clips, self.start, counts)
        return [frames[first:stop] for first, stop in pairwise(accumulate(counts, initial=0))]

    def compute_batch(
        self,
        clips: Sequence[Float32],
        start: int,
        counts: list[int],
        n_threads: int | None = None,
        out: Float32 | None = None,
    ) -> Float32:
        """Return ``counts[i]`` frames of each clip, concatenated, from one call of the kernel.

        Each clip's first window begins at sample ``start``. Samples outside a clip are zero.
        """
        out = np.empty((sum(counts), self.width), np.float32) if out is None else out
        sizes = np.array(counts, np.int64)
        try:
            self._kernel.compute_frames(clips, start, sizes, out, get_kernel_threads(n_threads))
        except FloatingPointError:
            raise make_non_finite_error(np.concatenate(clips), "samples") from None
        return out

    def create_stream(self) -> SlidingWindowStream:
        return SlidingWindowStream(
            lambda samples, start, n_frames: self.compute_batch([samples], start, [n_frames]),
            lambda n_samples: 1 + n_samples // self.hop,
            length=self.window_length,
            hop=self.hop,
            width=self.width,
            start=self.start,
        )

    def get_non_silent_mask(self, frames: Float32) -> Mask:
        if self.n_mfcc:
            silent_c0 = 10 * math.log10(ENERGY_FLOOR) * self.n_mels**0.5
            return np.asarray(frames[:, 0] > silent_c0 + 0.01)
        mask = frames[:, 0] != 0  # a fast path: the first band is rarely zero
        return np.asarray(mask if mask.all() else frames.any(1))


class MelGeometryMixin:
    """Delegates the sample rate, the hop and the bandwidth of a frame extractor to its ``mel``."""

    mel: MelFrames

    @property
    def sample_rate(self) -> int:
        return self.mel.sample_rate

    @property
    def hop(self) -> int:
        return self.mel.hop

    @property
    def fmax(self) -> float:
        return self.mel.fmax


@lru_cache(maxsize=32, typed=True)
def create_mel_extractor(
    sample_rate: int,
    window_seconds: float,
    hop_seconds: float,
    n_mels: int,
    n_mfcc: int,
    fmin: float | None,
    fmax: float | None,
    n_fft: int | None = None,
) -> MelFrames:
    """Convert seconds to samples, and apply the defaults."""
    rate = check_sample_rate(sample_rate)
    length = round(check_positive(window_seconds, "window_seconds") * rate)
    return MelFrames(
        rate,
        length,
        round(check_positive(hop_seconds, "hop_seconds") * rate),
        find_fast_fft_length(min(length, MAX_FFT)) if n_fft is None else n_fft,
        n_mels,
        n_mfcc,
        check_positive(fmin or 0, "fmin", allow_zero=True),
        rate / 2 if fmax is None else check_positive(fmax, "fmax"),
    )


def mfcc(
    samples: ArrayLike,
    sample_rate: int,
    n_mfcc: int = 21,
    n_mels: int = 40,
    *,
    window_seconds: float = 0.02,
    hop_seconds: float = 0.01,
    n_fft: int | None = None,
    fmin: float | None = None,
    fmax: float | None = None,
    center: bool = True,
    n_threads: int | None = None,
) -> Float32:
    """Return mel-frequency cepstral coefficients.

    They equal the transpose of ``librosa.feature.mfcc(S=power_to_db(mel, top_db=None))`` with the
    same ``n_fft``, window, hop and ``center``.

    Parameters
    ----------
    samples : (n,) or (n, channels)
        Channels are averaged, and integers are scaled to [-1, 1].
    sample_rate, fmin, fmax
        In Hz. The mel bands span 0 to half the sample rate by default.
    n_mfcc, n_mels
        The number of coefficients, and of mel bands.
    window_seconds, hop_seconds
        The length of the Hann window, and the time between frames.
    n_fft
        Defaults to the window length, rounded up to an even number with no prime factor over 7.
    center
        Centre frame ``i`` on sample ``i * hop``, with zero padding. Otherwise it starts there.
    n_threads
        None uses every core. The result does not depend on it.

    Returns
    -------
    float32 array of shape (frames, n_mfcc)

    Examples
    --------
    >>> mfcc(np.zeros(16_000), 16_000).shape
    (101, 21)
    """
    n_mfcc = check_integer(n_mfcc, "n_mfcc")
    mel = create_mel_extractor(
        sample_rate, window_seconds, hop_seconds, n_mels, n_mfcc, fmin, fmax, n_fft
    )
    mono = convert_to_mono(samples)
    if not len(mono):
        raise InputError("samples is empty")
    padding = mel.n_fft // 2 if center else 0
    n_frames = 1 + max(0, len(mono) + 2 * padding - mel.n_fft) // mel.hop
    return mel.compute_batch([mono], mel.window_offset - padding, [n_frames], n_threads)
