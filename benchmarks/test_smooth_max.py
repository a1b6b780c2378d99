"""The default method against librosa's loading and MFCCs, and its classifier alone."""

import numpy as np
import pytest

import aedfast
from benchmarks.corpora import read_tags
from benchmarks.peer_pipelines import count_mfcc_frames, open_process_pool


@pytest.fixture(scope="module")
def labels(make_mix):
    return read_tags(make_mix())


@pytest.fixture(scope="module")
def peers(labels, select_size):
    paths = labels.paths[: select_size(None, 2)]
    with open_process_pool(parallel=select_size(True, False)) as map_paths:
        yield {"librosa's MFCCs alone": lambda: map_paths(count_mfcc_frames, paths)}


@pytest.fixture(scope="module")
def fit_detector(labels, select_size):
    options = select_size({}, {"n_steps": 5, "n_synthetic": 4})
    return lambda: aedfast.Detector("smooth-max", **options).fit(labels.paths, labels.tags)


@pytest.fixture(scope="module")
def detector(fit_detector):
    return fit_detector()


def test_fit(compare_speed, fit_detector, peers):
    compare_speed(fit_detector, peers, min_speedup=1 / 15, target_speedup=1 / 5, rounds=2)


def test_predict_proba(compare_speed, detector, labels, peers):
    compare_speed(
        lambda: detector.predict_proba(labels.paths),
        peers,
        min_speedup=1.5,
        target_speedup=4,
        rounds=3,
    )


def test_scan_with_events(compare_speed, detector, labels, peers):
    compare_speed(lambda: list(detector.scan(labels.paths)), peers, rounds=3)


def test_fit_on_embeddings(compare_speed, select_size):
    bags = np.random.default_rng(0).standard_normal((select_size(2000, 40), 20, 512), np.float32)
    labels = np.arange(len(bags)) % 10
    model = aedfast.SmoothMax(n_steps=select_size(200, 5), random_state=0)
    compare_speed(lambda: model.fit(bags, labels), rounds=3)
