"""Synthetic negatives. Class directories hold none, so noise could land in any class."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from aedfast.features.reading import SyntheticRecording
from aedfast.features.spectrum import find_fast_fft_length
from aedfast.training.dataset import Example
from aedfast.types import Mask, Recording

MAX_SECONDS = 5.0
LEVEL_RANGE_DB = (-75, -10)  # Most levels are near the top, as those of real sounds are.
GATED_INTERVAL = 5  # Every fifth noise is gated.
NOTE_SECONDS, KEY_HZ = (0.1, 1.2), (100, 2000)  # The ranges of a melody's note length and key.


@dataclass(frozen=True)
class SyntheticNoise(SyntheticRecording):
    """Noise of a random colour and level: plain, filtered, modulated, or with mains hum.

    Some is gated, as by a recorder with an amplitude trigger.
    """

    sample_rate: int
    sample_count: int
    index: int
    seed: int

    @property
    def is_gated(self) -> bool:
        return self.index % GATED_INTERVAL == GATED_INTERVAL - 1

    @property
    def is_plain(self) -> bool:
        """Whether it has no filter, hum or gate."""
        return self.index % 2 == 0 and not self.is_gated

    def render(self) -> Recording:
        rng, count = np.random.default_rng([self.seed, self.index]), self.sample_count
        frequencies = np.fft.rfftfreq(count, 1 / self.sample_rate)
        style, colour = self.index % 4, self.index // 4 % 4
        exponent = colour / 2 if colour < 3 else rng.uniform(-0.5, 1.2)  # white, pink, brown, any
        gains = (frequencies + rng.uniform(1, 30)) ** -exponent
        if style == 1:
            knots = np.geomspace(20, self.sample_rate / 2, 9)
            gains *= 10 ** (np.interp(frequencies, knots, rng.normal(0, 10, len(knots))) / 20)
        spectrum = rng.standard_normal(2 * len(frequencies), np.float32).view(np.complex64)
        samples = np.fft.irfft(spectrum * gains.astype(np.float32), count)
        samples /= samples.std()
        times = np.arange(count, dtype=np.float32) / self.sample_rate
        if style == 2:
            modulation = np.sin(2 * np.pi * (rng.uniform(0.05, 0.5) * times + rng.random()))
            samples *= 1 + rng.uniform(0.1, 0.6) * modulation
        elif style == 3:
            phases = 2 * np.pi * float(rng.choice([50, 60])) * times
            samples *= 10 ** rng.uniform(-2, 0)
            samples += sum(np.sin(k * phases) * rng.random() / k for k in range(1, 6))
        # Multiples of the golden ratio spread each colour's levels evenly, for any count.
        position = (self.index // 16 * 4 + style) * (1 + 5**0.5) / 2 % 1
        level_db = np.interp(1 - position**2, (0, 1), LEVEL_RANGE_DB)
        samples *= np.float32(10 ** (level_db / 20) / samples.std())
        if self.is_gated:
            samples[_draw_gate_mask(times, rng)] = 0
        return samples, self.sample_rate


@dataclass(frozen=True)
class SyntheticMelody(SyntheticRecording):
    """Random sustained or decaying notes. Without them, a steady pitch passes for a voice."""

    sample_rate: int
    sample_count: int
    index: int
    seed: int

    def render(self) -> Recording:
        rng, rate = np.random.default_rng([self.seed, self.index]), self.sample_rate
        note_seconds, key_hz = np.exp(rng.uniform(*np.log([NOTE_SECONDS, KEY_HZ]).T)).tolist()
        samples = rng.standard_normal(self.sample_count, np.float32) * 10 ** rng.uniform(-5, -2.5)
        note_length = min(round(1.5 * note_seconds * rate), self.sample_count)
        times = np.arange(note_length, dtype=np.float32) / rate
        envelope = 0.1 * np.exp(-times / note_seconds * rng.uniform(1, 5) * (self.index % 2))
        harmonics, exponent = np.arange(1, 10, dtype=np.float32), rng.uniform(0.5, 2.5)
        for start in range(0, self.sample_count, max(1, round(note_seconds * rate))):
            frequencies = harmonics * key_hz * 2 ** (int(rng.integers(-9, 10)) / 12)
            gains = harmonics**-exponent * (frequencies < rate / 2)
            note = (np.sin(2 * np.pi * np.outer(times, frequencies)) * gains).sum(1) * envelope
            samples[start : start + len(note)] += note[: self.sample_count - start]
        return samples, rate


def _draw_gate_mask(times: NDArray[np.floating], rng: np.random.Generator) -> Mask:
    """Tell when a gate is closed. After digital silence, any background looks like an onset."""
    durations = np.exp(rng.uniform(np.log([0.03, 0.2]), np.log([0.6, 3]), (32, 2)))  # open, closed
    start = rng.uniform(0, min(1, times[-1] / 2))
    return np.asarray((start + np.cumsum([0, *durations.ravel()])).searchsorted(times) % 2 == 0)


def make_synthetic_examples(
    noise_count: int, melody_count: int, seconds: float, sample_rate: int, seed: int
) -> list[Example]:
    """Return negatives about as long as the user's recordings, so that length predicts nothing."""
    sample_count = find_fast_fft_length(max(64, round(min(seconds, MAX_SECONDS) * sample_rate)))
    types: list[type[SyntheticNoise | SyntheticMelody]] = [SyntheticNoise] * noise_count
    types += [SyntheticMelody] * melody_count
    return [
        Example(cls(sample_rate, sample_count, i, seed), group=("synthetic", i), kind="synthetic")
        for i, cls in enumerate(types)
    ]
