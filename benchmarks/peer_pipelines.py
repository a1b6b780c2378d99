"""File-processing pipelines on librosa, scikit-learn and scikit-image, with a process per core."""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import av
import numpy as np
import soundfile
from joblib import cpu_count
from scipy.fft import next_fast_len
from threadpoolctl import threadpool_limits
lazy import librosa
lazy from skimage.feature import fisher_vector

import aedfast
from benchmarks.corpora import SAMPLE_RATE
from tests.peers import convert_to_sklearn, run_librosa_mfcc

HOP_FRAMES = 50  # a segment is two hops long


def get_fft_length(sample_rate):
    """Return the shortest fast, even FFT length that holds 20 ms, as aedfast uses."""
    return 2 * next_fast_len((round(0.02 * sample_rate) + 1) // 2)


def compute_librosa_mfcc(samples, sample_rate):
    return run_librosa_mfcc(samples, sample_rate, n_fft=get_fft_length(sample_rate))


def count_mfcc_frames(path):
    """Load a file and compute its MFCCs, which is the baseline for the default method."""
    return len(compute_librosa_mfcc(*librosa.load(path, sr=None)))


def decode_file(path):
    """Decode a file with the fastest library for its format, and discard the samples."""
    if path.suffix == ".flac":
        soundfile.read(path, dtype="int16")
        return
    with av.open(path) as container:
        for _ in container.decode(audio=0):
            pass


def fit_mixtures(encoder, paths):
    """Return scikit-learn frame and instance mixtures, in float32 and of the encoder's sizes."""
    frames = np.concatenate(
        [aedfast.mfcc(*soundfile.read(path, dtype="float32")) for path in paths[:32]]
    )
    frame_gmm = aedfast.DiagonalGMM(encoder.n_words, random_state=0).fit(frames)
    instance_gmm = aedfast.DiagonalGMM(encoder.n_components, random_state=0)
    instance_gmm.fit(aedfast.soft_counts(frame_gmm, frames))
    return convert_to_sklearn(frame_gmm, np.float32), convert_to_sklearn(instance_gmm, np.float32)


def compute_fisher_vector(mixtures, path):
    frame_gmm, instance_gmm = mixtures
    frames = compute_librosa_mfcc(*librosa.load(path, sr=SAMPLE_RATE))
    posteriors = frame_gmm.predict_proba(frames)[: len(frames) // HOP_FRAMES * HOP_FRAMES]
    hop_means = posteriors.reshape(-1, HOP_FRAMES, frame_gmm.n_components).mean(1)
    return fisher_vector((hop_means[1:] + hop_means[:-1]) / 2, instance_gmm, improved=True)


def _initialize_worker():
    import librosa.feature  # noqa: F401 - threadpool_limits affects only loaded libraries

    threadpool_limits(1)
    warnings.simplefilter("ignore")


@contextmanager
def open_process_pool(parallel=True):
    """Yield ``map_paths(function, paths)``, whose workers persist between calls.

    Without ``parallel`` it runs in this process, which is enough for a smoke test.
    """
    if not parallel:
        yield lambda function, paths: list(map(function, paths))
        return
    n_workers, context = cpu_count(), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(n_workers, context, _initialize_worker) as pool:
        yield lambda function, paths: list(
            pool.map(function, paths, chunksize=1 + len(paths) // (16 * n_workers))
        )
