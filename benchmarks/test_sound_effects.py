"""The descriptors, the kernel machine, and frame-svm from end to end."""

import librosa
import numpy as np
import pytest
from sklearn.datasets import make_classification
from sklearn.svm import SVC

import aedfast
from aedfast.features import descriptors as bands
from benchmarks.corpora import generate_noise
from tests.peers import create_kernel_machine


def compute_librosa_descriptors(samples, sample_rate):
    """Compute the same 79 descriptors, in float32 from two shared transforms."""
    hop, feature = sample_rate // 50, librosa.feature
    short, long = (
        np.abs(librosa.stft(samples, n_fft=n_fft, hop_length=hop)) ** 2 for n_fft in (hop, 4 * hop)
    )
    frequencies = librosa.fft_frequencies(sr=sample_rate, n_fft=hop).astype(np.float32)
    mel = feature.melspectrogram(S=short, sr=sample_rate, n_fft=hop, n_mels=40)
    energy = librosa.amplitude_to_db(feature.rms(y=samples, frame_length=hop, hop_length=hop))
    static = np.vstack([energy, feature.mfcc(S=librosa.power_to_db(mel), n_mfcc=19)[1:]])

    def compute_moments(axis):
        mean = feature.spectral_centroid(S=short, freq=axis)
        return mean, feature.spectral_bandwidth(S=short, freq=axis, centroid=mean)

    envelope = librosa.power_to_db(
        bands.create_octave_filters(sample_rate, hop, hop).astype(np.float32) @ short
    )
    spans, n_low = bands.compute_flatness_spans(sample_rate, hop, 4 * hop, 0, sample_rate / 2)
    flatness = [
        feature.spectral_flatness(S=(long if b < n_low else short)[first : first + n], power=1)
        if n > 1
        else np.ones_like(energy)
        for b, (first, n) in enumerate(spans)
    ]
    crossings = feature.zero_crossing_rate(samples, frame_length=hop, hop_length=hop)
    parts = [
        static,
        feature.delta(static, width=3),
        *compute_moments(frequencies),
        crossings,
        envelope,
    ]
    parts += [
        *compute_moments(bands.convert_to_octaves(frequencies) + 5),
        *flatness,
        np.linalg.norm(envelope, axis=0),
    ]
    return np.vstack(parts).T


@pytest.mark.parametrize(("sample_rate", "seconds"), [(16_000, 5), (16_000, 300), (44_100, 120)])
def test_descriptors(compare_speed, select_size, sample_rate, seconds):
    samples = generate_noise(select_size(seconds, 1), sample_rate)
    peers = {"librosa": lambda: compute_librosa_descriptors(samples, sample_rate)}
    compare_speed(
        lambda: aedfast.descriptors(samples, sample_rate), peers, min_speedup=10, target_speedup=25
    )


def test_plp_descriptors(compare_speed, select_size):
    samples = generate_noise(select_size(300, 1), 16_000)
    compare_speed(lambda: aedfast.descriptors(samples, 16_000, cepstrum="plp"))


@pytest.mark.parametrize(("n_classes", "n_rows"), [(1, 1500), (25, 200)])
def test_rbf_scoring(compare_speed, select_size, n_classes, n_rows):
    rng = np.random.default_rng(0)
    labels = np.arange(select_size(3000 if n_classes == 1 else 1500, 100)) % max(2, n_classes)
    rows = rng.standard_normal((len(labels), 150), np.float32)
    rows[np.arange(len(rows)), labels] += 1
    svcs = [SVC(C=3, gamma=1 / 150).fit(rows, labels == c) for c in range(n_classes)]
    machine = create_kernel_machine(svcs)
    test_rows = rng.standard_normal((select_size(n_rows, 10), 150), np.float32)

    def score_with_libsvm():
        return np.column_stack([svc.decision_function(test_rows) for svc in svcs])

    margins = compare_speed(
        lambda: machine.project_instances(test_rows),
        {"SVC": score_with_libsvm},
        min_speedup=30,
        target_speedup=100,
    )
    np.testing.assert_allclose(margins, score_with_libsvm(), rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def library(select_size):
    """Noisy tones in 25 classes that overlap, so that most frames become support vectors."""
    rng, time = np.random.default_rng(0), np.arange(2 * 16_000) / 16_000
    class_indices = np.repeat(np.arange(select_size(25, 3)), select_size(8, 3))
    pitches = 300 * 1.1 ** rng.normal(class_indices, 2)
    waves = [rng.normal(0, 0.1, len(time)) + np.sin(2 * np.pi * f * time) / 20 for f in pitches]
    return [(wave.astype(np.float32), 16_000) for wave in waves], [
        f"tone {n}" for n in class_indices
    ]


@pytest.mark.parametrize("use_backgrounds", [False, True], ids=["clean", "backgrounds"])
def test_frame_svm_training(compare_speed, library, use_backgrounds):
    backgrounds = [(generate_noise(30, 16_000), 16_000)] if use_backgrounds else None
    detector = aedfast.Detector("frame-svm", kernel="rbf", max_frames=2000, n_synthetic=4)
    compare_speed(lambda: detector.fit(*library, backgrounds=backgrounds), rounds=1)


def test_frame_svm_scanning(compare_speed, select_size, library):
    detector = aedfast.Detector("frame-svm", kernel="rbf", C=3, gamma=0.005, n_synthetic=4)
    detector.fit(*library)
    recording = generate_noise(select_size(600, 5), 16_000), 16_000
    compare_speed(lambda: detector.detect(recording))


def test_correlation_selector(compare_speed, select_size):
    X, y = make_classification(select_size(20_000, 200), 79, n_informative=20, random_state=0)
    compare_speed(lambda: aedfast.CorrelationSelector().fit(X, y))
