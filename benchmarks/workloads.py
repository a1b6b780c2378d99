"""Kernel workloads and their peers, for test_kernels.py and speed/kernels.py.

Peers get float32 inputs and every core.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from scipy import fft
lazy from skimage.feature import fisher_vector

import aedfast
from benchmarks import blocked, vlfeat
from benchmarks.corpora import SAMPLE_RATE, generate_noise, list_recordings
from benchmarks.peer_pipelines import compute_librosa_mfcc, get_fft_length
from tests.peers import convert_to_sklearn


class Workload(NamedTuple):
    function: Callable
    peers: dict[str, Callable]  # existing libraries, to which the speed-up targets refer
    n_items: float  # frames, instances or seconds of audio
    n_flops: float  # required by the equations, excluding exponentials, moments and shuffles
    n_bytes: int  # read and written
    blocked_peers: dict[str, Callable] | None = None  # each has the same result as ``function``


def generate_mixture_data(n_rows, n_features, n_components):
    """Return a mixture with unequal weights and variances, and shuffled rows sampled from it."""
    rng = np.random.default_rng(0)
    weights = rng.dirichlet(np.full(n_components, 5.0))
    means = rng.standard_normal((n_components, n_features), np.float32)
    deviations = np.sqrt(rng.uniform(0.5, 2, means.shape), dtype=np.float32)
    components = rng.choice(n_components, n_rows, p=weights)
    noise = rng.standard_normal((n_rows, n_features), np.float32)
    rows = noise * deviations[components] + means[components]
    return aedfast.DiagonalGMM.from_parameters(weights, means, deviations**2), rows


def fit_gmm(rows, n_components):
    return aedfast.DiagonalGMM(n_components, max_iter=30, tol=0, random_state=0).fit(rows)


@cache
def _read_mix_samples(mix):
    paths = list_recordings(mix)
    return np.concatenate([soundfile.read(path, dtype="float32")[0] for path in paths])


@cache
def _fit_mix_frames(mix, n_words):
    frames = aedfast.mfcc(_read_mix_samples(mix), SAMPLE_RATE)
    return fit_gmm(frames[::10], n_words), frames


class InputSource(NamedTuple):
    """Inputs from a soundscape mix, or random ones if ``mix`` is None, with sizes times ``scale``.

    ``get_frames`` and ``get_instances`` return a fitted mixture and its rows.
    """

    mix: Path | None
    scale: float = 1

    def get_samples(self, seconds, sample_rate=SAMPLE_RATE):
        seconds = max(1, seconds * self.scale)
        if self.mix:
            return _read_mix_samples(self.mix)[: int(seconds * sample_rate)]
        return generate_noise(seconds, sample_rate)

    def get_frames(self, n_rows, n_features=21, n_words=128):
        n_rows = max(int(n_rows * self.scale), min(n_rows, 200))
        if not self.mix:
            return generate_mixture_data(n_rows, n_features, n_words)
        gmm, frames = _fit_mix_frames(self.mix, n_words)
        return gmm, frames[:: max(1, len(frames) // n_rows)][:n_rows].copy()

    def get_instances(self, n_rows, n_components, n_features=128):
        if not self.mix:
            return self.get_frames(n_rows, n_features, n_components)
        counts = aedfast.soft_counts(*_fit_mix_frames(self.mix, n_features))
        rows = np.resize(counts, (int(n_rows * self.scale), n_features))
        return fit_gmm(counts, n_components), rows


def split_rows(rows, chunk_size):
    return [rows[start : start + chunk_size] for start in range(0, len(rows), chunk_size)]


def _make_gmm_workload(function, peers, run_blocked, gmm, rows, n_outputs=0, n_passes=1):
    n_rows, n_bytes = n_passes * len(rows), n_passes * rows.nbytes + 4 * n_outputs
    blocked_peers = {
        name: partial(run_blocked, mixture) for name, mixture in blocked.make_mixtures(gmm).items()
    }
    return Workload(function, peers, n_rows, 4 * gmm.means_.size * n_rows, n_bytes, blocked_peers)


def make_soft_counts(source, *shape, convert=np.asarray):
    """VLFeat computes only the posteriors. ``convert`` changes the frames' dtype or layout."""
    gmm, frames = source.get_frames(*shape)
    frames, peer = convert(frames), vlfeat.Mixture(gmm)
    buffer = np.empty((20_000, gmm.n_components), np.float32)  # reused, to avoid page faults

    def run_vlfeat():
        return [peer.compute_posteriors(chunk, buffer) for chunk in split_rows(frames, len(buffer))]

    return _make_gmm_workload(
        partial(aedfast.soft_counts, gmm, frames),
        {"VLFeat": run_vlfeat},
        lambda mixture: mixture.compute_soft_counts(frames),
        gmm,
        frames,
    )


def make_em_steps(source, *shape, n_steps=5):
    """All implementations start from a fitted mixture, so initialization is not timed."""
    gmm, rows = source.get_frames(*shape)
    peer, variance_floor = (
        convert_to_sklearn(gmm, np.float32),
        gmm.variance_floor * rows.var(0, np.float64),
    )

    def run_aedfast():
        copy = aedfast.DiagonalGMM.from_parameters(gmm.weights_, gmm.means_, gmm.variances_)
        copy.set_params(warm_start=True, max_iter=n_steps, tol=0).fit(rows)
        return np.c_[copy.weights_, copy.means_, copy.variances_]

    def run_blocked(mixture):
        for _ in range(n_steps):
            mixture = mixture.run_em_step(rows, variance_floor)
        return np.c_[mixture.weights, mixture.means, mixture.variances]

    def run_scikit_learn():
        # fit() would add a final E step, which would bias the comparison.
        for _ in range(n_steps):
            peer._m_step(rows, peer._e_step(rows)[1])

    peers = {"scikit-learn": run_scikit_learn}
    return _make_gmm_workload(run_aedfast, peers, run_blocked, gmm, rows, n_passes=n_steps)


def make_fisher_vectors(source, *shape, bag_size=350):
    gmm, rows = source.get_instances(*shape)
    bags = split_rows(rows, bag_size)
    stacked_bags = rows.reshape(-1, *bags[0].shape)
    vlfeat_gmm, sklearn_gmm = vlfeat.Mixture(gmm), convert_to_sklearn(gmm, np.float32)
    peers = {
        "VLFeat": lambda: [vlfeat_gmm.compute_fisher_vector(bag) for bag in bags],
        "scikit-image": lambda: [fisher_vector(bag, sklearn_gmm, improved=True) for bag in bags],
    }
    return _make_gmm_workload(
        partial(aedfast.fisher_vectors, gmm, bags),
        peers,
        lambda mixture: mixture.compute_fisher_vectors(stacked_bags),
        gmm,
        rows,
        n_outputs=2 * gmm.means_.size * len(bags),
    )


def make_supervectors(source, *shape):
    fisher = make_fisher_vectors(source, *shape)
    return fisher._replace(
        function=partial(aedfast.supervectors, *fisher.function.args),
        peers={"aedfast's Fisher vectors": fisher.function},
        blocked_peers=None,
    )


def make_mfcc(source, seconds, sample_rate=SAMPLE_RATE, clip_seconds=30):
    samples = source.get_samples(seconds, sample_rate)
    clips, n_fft = split_rows(samples, clip_seconds * sample_rate), get_fft_length(sample_rate)

    def run_librosa():
        with fft.set_workers(-1):
            return [compute_librosa_mfcc(clip, sample_rate) for clip in clips]

    # The window, a real FFT, the power spectrum, the mel bands and the DCT.
    flops_per_frame = n_fft * (1 + 2.5 * np.log2(n_fft) + 1.5 + 2) + 2 * 40 * 21
    n_frames = 100 * len(samples) // sample_rate
    return Workload(
        lambda: [aedfast.mfcc(clip, sample_rate) for clip in clips],
        {"librosa": run_librosa},
        len(samples) / sample_rate,
        flops_per_frame * n_frames,
        samples.nbytes + 4 * 21 * n_frames,
    )


# Each workload's factory, and its minimum and target speed-ups over ``peers`` with AVX-512.
TARGETS = {
    "soft counts, D=21, M=128": (lambda source: make_soft_counts(source, 200_000), 25, 35),
    "MFCC, 16 kHz, 30 s clips": (lambda source: make_mfcc(source, 600), 12, 20),
    "EM step, D=21, M=128": (lambda source: make_em_steps(source, 100_000), 25, 60),
    "Fisher vectors, K=4": (lambda source: make_fisher_vectors(source, 105_000, 4), 8, 15),
    "Fisher vectors, K=16": (lambda source: make_fisher_vectors(source, 70_000, 16), 20, 40),
    "Fisher vectors, K=128": (lambda source: make_fisher_vectors(source, 21_000, 128), 20, 40),
    "supervectors, K=16": (lambda source: make_supervectors(source, 70_000, 16), 1, None),
}

FRAME_CONVERSIONS = {
    "float64": np.float64,
    "strided": lambda rows: np.tile(rows, 2)[:, :21],
    "column-major": np.asfortranarray,
}
OTHER_SHAPES = {
    "soft counts, D=13, M=37": lambda source: make_soft_counts(source, 200_000, 13, 37),
    "soft counts, D=39, M=501": lambda source: make_soft_counts(source, 30_000, 39, 501),
    "soft counts, 100 frames": lambda source: make_soft_counts(source, 100, 21, 64),
    **{
        f"soft counts, {name}": lambda source, convert=convert: make_soft_counts(
            source, 200_000, convert=convert
        )
        for name, convert in FRAME_CONVERSIONS.items()
    },
    "EM step, 2,000 rows, M=16": lambda source: make_em_steps(source, 2000, 21, 16),
    "EM step, D=1024, M=16": lambda source: make_em_steps(source, 10_000, 1024, 16),
    "Fisher vectors, D=67, K=7": lambda source: make_fisher_vectors(source, 70_000, 7, 67),
    "Fisher vectors, D=1024, K=16": lambda source: make_fisher_vectors(source, 7000, 16, 1024),
    "Fisher vectors, bags of 1": lambda source: make_fisher_vectors(source, 1000, 16, bag_size=1),
    "Fisher vectors, a bag of 100,000": lambda source: make_fisher_vectors(
        source, 100_000, 16, bag_size=100_000
    ),
    "MFCC, 1 s clips": partial(make_mfcc, seconds=100, clip_seconds=1),
    **{
        f"MFCC, {rate / 1000:g} kHz": partial(make_mfcc, seconds=120, sample_rate=rate)
        for rate in (8000, 44_100, 48_000, 192_000)
    },
}
