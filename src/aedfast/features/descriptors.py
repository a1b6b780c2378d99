"""Samples to the descriptors of Bugalho et al. (2009), section 4."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aedfast._core import _descriptors, _spectrum
from aedfast._serialization.base import SerializableModel
from aedfast._utils.streams import SlidingWindowStream
from aedfast._utils.threads import get_kernel_threads
from aedfast._utils.validation import check_choice, check_integer, make_non_finite_error
from aedfast.audio.samples import convert_to_mono
from aedfast.exceptions import InputError
from aedfast.features.spectrum import (
    MAX_FFT,
    MelFrames,
    MelGeometryMixin,
    compute_mel_edges,
    create_bank_arguments,
    create_dct_matrix,
    create_hann_window,
    create_mel_extractor,
    create_triangular_filters,
    find_fast_fft_length,
)
from aedfast.types import Float32, Float64, Mask

# Eight octaves from 62.5 Hz to 16 kHz, with one band below and one above.
OCTAVE_EDGES = np.array([0, *(1000 * 2.0 ** np.arange(-4, 5)), np.inf])
FLATNESS_EDGES = 250 * 2 ** (np.arange(26) / 4)
FLATNESS_OVERLAP = 0.05
MIN_FLATNESS_BINS = 6  # a tone spans four bins under a Hann window, so fewer resemble noise

N_MELS = 40
LONG_WINDOW_SECONDS = 0.08  # puts six bins in the lowest flatness band


def convert_to_octaves(hertz: Float64) -> Float64:
    """Return octaves from 1 kHz. MPEG-7 puts everything under 62.5 Hz at 31.25 Hz."""
    return np.asarray(np.log2(np.where(hertz < OCTAVE_EDGES[1], OCTAVE_EDGES[1] / 2, hertz) / 1000))


def create_octave_filters(sample_rate: int, n_fft: int, window_length: int) -> Float64:
    """Return bands whose energies sum to the mean square. A bin on an edge is split."""
    spacing = sample_rate / n_fft
    bin_edges = np.clip((np.arange(n_fft // 2 + 2) - 0.5) * spacing, 0, sample_rate / 2)
    widths = np.diff(np.clip(bin_edges, OCTAVE_EDGES[:-1, None], OCTAVE_EDGES[1:, None]))
    window_energy = np.square(create_hann_window(window_length)).sum()
    return np.asarray(widths / spacing * 2 / (n_fft * window_energy))


def compute_flatness_spans(
    sample_rate: int, n_fft: int, long_fft: int, fmin: float, fmax: float
) -> tuple[NDArray[np.int32], int]:
    """Return each band's first bin and number of bins, and how many bands need ``long_fft``."""
    low = FLATNESS_EDGES[:-1] * (1 - FLATNESS_OVERLAP)
    high = FLATNESS_EDGES[1:] * (1 + FLATNESS_OVERLAP)
    short_bin_counts = np.round((high - low) * n_fft / sample_rate)
    narrow = (short_bin_counts < MIN_FLATNESS_BINS) & (long_fft > n_fft)
    bins_per_hertz = np.where(narrow, long_fft, n_fft) / sample_rate
    first = np.ceil(np.maximum(low, fmin) * bins_per_hertz - 1e-9)
    count = np.maximum(np.floor(np.minimum(high, fmax) * bins_per_hertz + 1e-9) + 1 - first, 0)
    return np.column_stack([first * (count > 0), count]).astype(np.int32), int(narrow.sum())


def create_bark_filters(
    sample_rate: int, n_fft: int, fmin: float, fmax: float, order: int
) -> Float64:
    """Return the critical bands of Hermansky (1990), weighted for equal loudness.

    They lie about a Bark apart, or closer if a model of this order needs more of them. The first
    and the last extend beyond the spectrum, so they are copies of their neighbours.
    """
    hertz = np.fft.rfftfreq(n_fft, 1 / sample_rate)
    low, high = 6 * np.arcsinh(np.array([fmin, fmax]) / 600)
    centers = np.linspace(low, high, max(int(np.ceil(high - low)) + 1, order + 2))
    centers[[0, -1]] = centers[[1, -2]]
    below = centers[:, np.newaxis] - 6 * np.arcsinh(hertz / 600)
    masking = 10 ** np.minimum(0, np.minimum(2.5 * (below + 0.5), 0.5 - below))
    masking *= (below >= -1.3) & (below <= 2.5) & (hertz >= fmin) & (hertz <= fmax)
    square = (2 * np.pi * 600 * np.sinh(centers / 6)) ** 2
    loudness = (square + 56.8e6) * square**2 / ((square + 6.3e6) ** 2 * (square + 0.38e9))
    return np.asarray(masking * loudness[:, np.newaxis])


def create_autocorrelation_matrix(n_bands: int, order: int) -> Float64:
    """Return the inverse DFT of bands that span half a circle, shaped (bands, order + 1)."""
    return np.asarray(np.fft.irfft(np.eye(n_bands))[:, : order + 1])


@dataclass(frozen=True, eq=False)
class DescriptorFrames(MelGeometryMixin, SerializableModel):
    """Descriptors with the framing, the frequency range and the number of cepstra of ``mel``.

    Without ``mpeg7`` the last column is the zero-crossing rate, which gives section 3's set.
    """

    accepts_int16: ClassVar[bool] = False

    mel: MelFrames
    cepstrum: Literal["mfcc", "plp"]
    mpeg7: bool

    def __post_init__(self) -> None:
        check_choice(self.cepstrum, "cepstrum", ("mfcc", "plp"))
        max_cepstra = min(_descriptors.MAX_CEPSTRA, self.mel.n_mels - 1)
        check_integer(self.mel.n_mfcc, "n_mfcc", 1, max_cepstra)
        check_integer(self.hop, "hop_seconds, converted to samples,", maximum=MAX_FFT)
        check_integer(
            self.window_length, "window_seconds plus two hops, in samples,", maximum=MAX_FFT
        )

    @property
    def _overhang(self) -> int:
        """The number of samples by which the long window extends beyond each end of the frame."""
        excess = round(LONG_WINDOW_SECONDS * self.sample_rate) - self.mel.window_length
        return max(0, excess // 2) * self.mpeg7

    @property
    def window_length(self) -> int:
        """The samples that a frame depends on, through its deltas or its long window."""
        return self.mel.window_length + 2 * max(self.hop, self._overhang)

    @property
    def width(self) -> int:
        return len(self.names)

    @cached_property
    def names(self) -> tuple[str, ...]:
        def list_names(prefix: str, count: int) -> list[str]:
            return [f"{prefix}_{i + 1}" for i in range(count)]

        static = ["energy", *list_names(self.cepstrum, self.mel.n_mfcc)]
        names = [*static, *(f"delta_{name}" for name in static), "brightness", "bandwidth", "zcr"]
        if self.mpeg7:
            names += [*list_names("envelope", len(OCTAVE_EDGES) - 1), "centroid", "spread"]
            names += [*list_names("flatness", len(FLATNESS_EDGES) - 1), "envelope_norm"]
        return tuple(names)

    def _create_cepstral_tables(self) -> tuple[Float64, Float64]:
        mel = self.mel
        if self.cepstrum == "plp":
            bank = create_bark_filters(mel.sample_rate, mel.n_fft, mel.fmin, mel.fmax, mel.n_mfcc)
            return bank, create_autocorrelation_matrix(len(bank), mel.n_mfcc)
        edges = compute_mel_edges(mel.n_mels, mel.fmin, mel.fmax)
        from_log2 = create_dct_matrix(mel.n_mels, mel.n_mfcc + 1)[:, 1:] * 10 * np.log10(2)
        return create_triangular_filters(edges, mel.sample_rate, mel.n_fft), from_log2

    @cached_property
    def _kernel(self) -> _descriptors.Descriptors:
        mel, rate, length = self.mel, self.sample_rate, self.mel.window_length
        long_length = length + 2 * self._overhang
        long_fft = find_fast_fft_length(long_length)
        hertz = np.fft.rfftfreq(mel.n_fft, 1 / rate).astype(np.float64)
        in_band = np.flatnonzero((hertz >= mel.fmin) & (hertz <= mel.fmax * (1 + 1e-12)))
        if len(in_band) < 2:
            raise InputError(
                f"fmin and fmax must be at least {2 * hertz[1]:g} Hz apart for this window, "
                f"not {mel.fmin:g} and {mel.fmax:g}"
            )
        envelope = np.zeros((len(OCTAVE_EDGES) - 1, len(hertz)))
        envelope[:, in_band] = create_octave_filters(rate, mel.n_fft, length)[:, in_band]
        spans, n_low = compute_flatness_spans(rate, mel.n_fft, long_fft, mel.fmin, mel.fmax)
        one_bin = np.eye(1, long_fft // 2 + 1)  # only this bank's transform is used

        def create_bank(length: int, n_fft: int, *tables: Float64) -> _descriptors.Bank:
            return _descriptors.Bank(*create_bank_arguments(length, self.hop, n_fft, *tables))

        return _descriptors.Descriptors(
            create_bank(length, mel.n_fft, *self._create_cepstral_tables()),
            create_bank(length, mel.n_fft, envelope, envelope[:, :0]),
            create_bank(long_length, long_fft, one_bin, one_bin[:, :0]),
            mel.n_mfcc,
            self.cepstrum == "plp",
            self.mpeg7,
            in_band[0],
            np.array([hertz[in_band], convert_to_octaves(hertz[in_band])], np.float32),
            2 / rate,
            n_low,
            spans,
            np.ones(length + _spectrum.PAD, np.float32),
        )

    def compute_frames(
        self, samples: Float32, start: int, n_frames: int, n_threads: int | None = None
    ) -> Float32:
        """Return frames whose first short window begins at ``start``, with zero padding."""
        out = np.empty((n_frames + 2, self.width), np.float32)
        n_threads = get_kernel_threads(n_threads)
        try:
            self._kernel.compute_descriptors(samples, start - self.hop, out, n_threads)
        except FloatingPointError:
            raise make_non_finite_error(samples, "samples") from None
        return out[1:-1]

    def create_stream(self) -> SlidingWindowStream:
        """Frame ``i`` is centred on the hop that begins at ``i * hop``, which is its step."""
        radius = max(self.hop, self._overhang)
        return SlidingWindowStream(
            lambda samples, first, n_frames: self.compute_frames(samples, first + radius, n_frames),
            lambda n_samples: 1 + n_samples // self.hop,
            length=self.window_length,
            hop=self.hop,
            width=self.width,
            start=(self.hop - self.mel.window_length) // 2 - radius,
        )

    def transform_batch(self, clips: Sequence[Float32]) -> list[Float32]:
        return [self.create_stream().push(clip, True) for clip in clips]

    def get_non_silent_mask(self, frames: Float32) -> Mask:
        return np.asarray(frames[:, 0] >= _descriptors.SILENCE_DB)


@lru_cache(maxsize=32, typed=True)
def create_descriptor_extractor(
    sample_rate: int,
    window_seconds: float = 0.02,
    hop_seconds: float = 0.02,
    cepstrum: Literal["mfcc", "plp"] = "mfcc",
    fmin: float | None = None,
    fmax: float | None = None,
    mpeg7: bool = True,
) -> DescriptorFrames:
    """Use the paper's 18 cepstra for the full set, or its 19 for the baseline."""
    n_cepstra = 18 if mpeg7 else 19
    mel = create_mel_extractor(
        sample_rate, window_seconds, hop_seconds, N_MELS, n_cepstra, fmin, fmax
    )
    return DescriptorFrames(mel, cepstrum, mpeg7)


class Descriptors(NamedTuple):
    """``values`` is shaped (frames, descriptors), and ``names`` has one name per column."""

    values: Float32
    names: tuple[str, ...]


def descriptors(
    samples: ArrayLike,
    sample_rate: int,
    *,
    cepstrum: Literal["mfcc", "plp"] = "mfcc",
    window_seconds: float = 0.02,
    hop_seconds: float = 0.02,
    fmin: float | None = None,
    fmax: float | None = None,
    n_threads: int | None = None,
) -> Descriptors:
    """Return 79 descriptors of each frame, and their names.

    They are the energy, 18 cepstra, the deltas of those, brightness, bandwidth, zero-crossing rate,
    and MPEG-7's spectrum envelope (10), centroid, spread, flatness (25) and envelope norm.

    Parameters
    ----------
    cepstrum
        Mel-frequency or perceptual linear prediction cepstra.
    samples, sample_rate, window_seconds, hop_seconds, fmin, fmax, n_threads
        As for ``mfcc``. Frame ``i`` is centred on sample ``i * hop``.

    Returns
    -------
    values : float32 array of shape (frames, 79)
    names : tuple of 79 strings

    Examples
    --------
    >>> values, names = descriptors(np.zeros(16_000), 16_000)
    >>> values.shape, names[38]
    ((51, 79), 'brightness')
    """
    extractor = create_descriptor_extractor(
        sample_rate, window_seconds, hop_seconds, cepstrum, fmin, fmax
    )
    mono = convert_to_mono(samples)
    if not len(mono):
        raise InputError("samples is empty")
    n_frames = 1 + len(mono) // extractor.hop
    values = extractor.compute_frames(mono, extractor.mel.start, n_frames, n_threads)
    return Descriptors(values, extractor.names)
