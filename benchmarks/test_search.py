"""Building an index, searching it, and detecting from it."""

import itertools

import pytest

import aedfast
from benchmarks.corpora import read_tags
from benchmarks.indexes import make_peer_searches, make_query, tile_index


@pytest.fixture(scope="module")
def index(make_mix, tmp_path_factory):
    return aedfast.Index.build(make_mix() / "audio", tmp_path_factory.mktemp("index") / "a.idx")


@pytest.fixture(scope="module")
def detector(make_mix, index):
    return aedfast.Detector().fit(read_tags(make_mix()), index=index)


def test_build(compare_speed, make_mix, tmp_path):
    directories = (tmp_path / str(run) for run in itertools.count())
    compare_speed(lambda: aedfast.Index.build(make_mix() / "audio", next(directories)), rounds=2)


def test_search(compare_speed, select_size, index, tmp_path):
    for peer in ("faiss", "usearch"):
        pytest.importorskip(peer)
    large = tile_index(index, tmp_path / "large.idx", select_size(200, 1), select_size(200, 3))
    query = make_query(large)
    peers = make_peer_searches(large, query)
    compare_speed(lambda: large.search([query]), peers, min_speedup=1, target_speedup=2)


def test_search_with_fifty_verdicts(compare_speed, index):
    matches = index.search([make_query(index)], n=50)
    compare_speed(lambda: index.search(matches[:20], matches[20:]))


def test_detect_one_class(compare_speed, index, detector):
    paths, classes = [recording.path for recording in index.recordings()], detector.classes_[:1]
    peers = {"WAV files": lambda: list(detector.scan(paths, classes=classes))}
    compare_speed(lambda: list(detector.scan(index, classes=classes)), peers, rounds=2)
