"""Soft counts of audio words: section 2.1 of Kumar and Raj (2016)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from aedfast._utils.bags import sample_rows
from aedfast._utils.streams import Stream, concatenate_blocks
from aedfast._utils.validation import check_choice, check_integer
from aedfast.features.base import (
    FeatureConfig,
    FrameExtractor,
    SegmentFeatureExtractor,
    SegmentLayout,
)
from aedfast.features.spectrum import create_mel_extractor
from aedfast.gmm.mixture import Mixture, fit_mixture
from aedfast.types import Float32, Mask

MAX_WORDS = 8192
FRAMES_PER_WORD = 2000  # in the sample that the words are learned from
MIN_FRAMES_PER_WORD = 10
EXCERPT_FRAMES = 10
RARE_FRAMES_PER_WORD = 300  # the size of the subsample for rare_words
RARE_SAMPLING_ODDS = 20  # of keeping the least likely frame, relative to the most likely
N_DENSITY_COMPONENTS = 16  # of the mixture that estimates the likelihood of a frame


@dataclass(frozen=True, eq=False)
class SoftCounts(SegmentFeatureExtractor):
    """Each segment's mean posterior over the words, or with ``roots`` its square root.

    No word models digital silence, so ``skips_silence`` excludes silent frames from the mean.
    """

    words: Mixture
    skips_silence: bool = False
    roots: bool = False

    def __post_init__(self) -> None:
        check_integer(self.layout.margin, "margin", 0, 0)

    @property
    def width(self) -> int:
        return self.words.n_components

    def create_stream(self) -> Stream:
        def compute_rows(frames: Float32, first: int, n_segments: int) -> Float32:
            return self._compute_batch([frames[first:]], [n_segments])

        return self.layout.create_stream(compute_rows, self.width)

    def transform_batch(self, clips: Sequence[Float32]) -> list[Float32]:
        counts = [self.layout.count_segments(len(clip)) for clip in clips]
        rows = self._compute_batch(clips, counts)
        return [rows[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]

    def _compute_batch(self, clips: Sequence[Float32], counts: list[int]) -> Float32:
        length, hop = self.layout.length, self.layout.hop
        rows = self.words.compute_soft_counts(clips, length, hop, counts)
        if self.skips_silence and (trimmed := self._trim_silence(clips, counts)):
            segments, ones = list(trimmed.values()), [1] * len(trimmed)
            rows[list(trimmed)] = self.words.compute_soft_counts(segments, length, hop, ones)
        return np.sqrt(rows, out=rows) if self.roots else rows

    def _trim_silence(self, clips: Sequence[Float32], counts: list[int]) -> dict[int, Float32]:
        """Return the non-silent frames of each partly silent segment, by its row index."""
        trimmed: dict[int, Float32] = {}
        if self.frame_extractor.get_non_silent_mask(concatenate_blocks(list(clips))).all():
            return trimmed
        for clip, count, first in zip(clips, counts, accumulate(counts, initial=0), strict=False):
            mask = self.frame_extractor.get_non_silent_mask(clip)
            for index in range(0 if mask.all() else count):
                span = slice(index * self.layout.hop, index * self.layout.hop + self.layout.length)
                if mask[span].any() and not mask[span].all():
                    trimmed[first + index] = clip[span][_erode_mask(mask[span])]
        return trimmed


def _erode_mask(is_non_silent: Mask) -> Mask:
    """Clear the frames whose windows overlap silence, unless that would clear all of them."""
    eroded = np.convolve(~is_non_silent, np.ones(5))[2:-2] == 0
    return eroded if eroded.any() else is_non_silent


@dataclass(frozen=True)
class SoftCountConfig(FeatureConfig):
    n_words: int = 64
    n_mfcc: int = 21
    n_mels: int = 40
    segment_seconds: float = 1.0
    hop_seconds: float = 0.5

    def create_frame_extractor(
        self, sample_rate: int, fmin: float | None, fmax: float | None
    ) -> FrameExtractor:
        n_mfcc = check_integer(self.n_mfcc, "n_mfcc")
        extractor = create_mel_extractor(sample_rate, 0.02, 0.01, self.n_mels, n_mfcc, fmin, fmax)
        self._create_layout(extractor)
        return extractor

    def _create_layout(self, extractor: FrameExtractor) -> SegmentLayout:
        return SegmentLayout.from_seconds(
            extractor, self.segment_seconds, self.hop_seconds, centered=False
        )

    def get_sample_size(self) -> tuple[int, int]:
        n_words = check_integer(self.n_words, "n_words", maximum=MAX_WORDS)
        return max(n_words, 64) * FRAMES_PER_WORD // EXCERPT_FRAMES, EXCERPT_FRAMES

    def fit(
        self, frame_extractor: FrameExtractor, excerpts: list[Float32], rng: np.random.Generator
    ) -> SoftCounts:
        frames = np.concatenate(excerpts)
        # Silent frames are identical, and would collapse a component.
        frames = frames[frame_extractor.get_non_silent_mask(frames)]
        return self._fit_features(frame_extractor, frames, rng)

    def _fit_features(
        self, frame_extractor: FrameExtractor, frames: Float32, rng: np.random.Generator
    ) -> SoftCounts:
        words = _fit_words(frames, self.n_words, rng)
        layout = self._create_layout(frame_extractor)
        return SoftCounts(frame_extractor, layout, words, skips_silence=True)


@dataclass(frozen=True)
class LinearCountConfig(SoftCountConfig):
    """Soft counts for a classifier that is linear in one segment. The paper has neither option.

    A linear score of plain counts is the mean of per-frame scores, so it cannot accept noise bursts
    and reject steady noise. With ``roots``, a mix of words can outscore each word alone. Most
    frames are background, so few words model the targets. ``rare_words`` oversamples rare frames.
    """

    roots: bool = True
    rare_words: bool = True

    def create_frame_extractor(
        self, sample_rate: int, fmin: float | None, fmax: float | None
    ) -> FrameExtractor:
        check_choice(self.roots, "roots", (True, False))
        check_choice(self.rare_words, "rare_words", (True, False))
        return super().create_frame_extractor(sample_rate, fmin, fmax)

    def _fit_features(
        self, frame_extractor: FrameExtractor, frames: Float32, rng: np.random.Generator
    ) -> SoftCounts:
        n_kept = RARE_FRAMES_PER_WORD * max(self.n_words, 64)
        if self.rare_words and len(frames) > n_kept:
            density = _fit_words(sample_rows([frames], n_kept, rng), N_DENSITY_COMPONENTS, rng)
            quantiles = density.compute_log_likelihood(frames).argsort().argsort() / len(frames)
            draws = rng.random(len(frames)) * (1 + RARE_SAMPLING_ODDS * quantiles)
            frames = frames[np.sort(draws.argsort()[:n_kept])]
        features = super()._fit_features(frame_extractor, frames, rng)
        return replace(features, roots=bool(self.roots))


def _fit_words(frames: Float32, max_words: int, rng: np.random.Generator) -> Mixture:
    n_words = min(max_words, max(1, len(frames) // MIN_FRAMES_PER_WORD))
    return fit_mixture(frames, n_words, rng, variance_floor=1e-3, tol=1e-2).mixture
