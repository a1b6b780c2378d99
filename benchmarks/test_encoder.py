"""End-to-end conversion of files to vectors and events, on every core."""

from functools import partial

import pytest

import aedfast
from benchmarks import corpora, peer_pipelines


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("corpora")


@pytest.fixture(scope="module")
def paths(make_mix, select_size):
    return corpora.list_recordings(make_mix())[: select_size(120, 6)]


@pytest.fixture(scope="module")
def encoder(paths):
    return aedfast.Encoder().fit(paths)


@pytest.fixture(scope="module")
def detector(make_mix, select_size):
    labels, count = corpora.read_tags(make_mix()), select_size(120, 10)
    return aedfast.Detector(n_synthetic=2).fit(labels.paths[:count], labels.tags[:count])


@pytest.fixture(scope="module")
def map_paths(select_size):
    with peer_pipelines.open_process_pool(parallel=select_size(True, False)) as map_paths:
        yield map_paths


@pytest.fixture(scope="module")
def clips(make_mix, directory, select_size):
    return corpora.make_clips(make_mix(), directory / "clips", select_size(1000, 20))


@pytest.fixture(scope="module")
def long_file(make_mix, directory, select_size):
    return corpora.make_long_file(make_mix(), directory, select_size(3600, 70))


@pytest.fixture
def compare_with_librosa(compare_speed, encoder, map_paths, paths):
    mixtures = peer_pipelines.fit_mixtures(encoder, paths)
    encode_file = partial(peer_pipelines.compute_fisher_vector, mixtures)

    def run_comparison(inputs, **speedups):
        peers = {"librosa + scikit-learn + scikit-image": lambda: map_paths(encode_file, inputs)}
        compare_speed(lambda: encoder.transform(inputs), peers, rounds=3, **speedups)

    return run_comparison


def test_fisher_vectors_of_16_khz_wav(compare_with_librosa, paths):
    compare_with_librosa(paths, min_speedup=10, target_speedup=15)


def test_fisher_vectors_of_44_khz_wav(compare_with_librosa, make_mix, directory, select_size):
    paths = corpora.convert_recordings(make_mix(), directory, "wav", 44_100, select_size(60, 2))
    compare_with_librosa(paths, min_speedup=3, target_speedup=8)


def test_fisher_vectors_of_one_second_clips(compare_with_librosa, clips):
    compare_with_librosa(clips, min_speedup=10, target_speedup=20)


@pytest.mark.parametrize("suffix", ["flac", "mp3", "mp4"])
def test_fisher_vectors_of_compressed_files(
    compare_speed, encoder, map_paths, make_mix, directory, select_size, suffix
):
    paths = corpora.convert_recordings(make_mix(), directory, suffix, 44_100, select_size(24, 1))
    peers = {"decoding alone": lambda: map_paths(peer_pipelines.decode_file, paths)}
    compare_speed(
        lambda: encoder.transform(paths), peers, min_speedup=0.7, target_speedup=0.9, rounds=3
    )


def test_fisher_vector_of_one_long_file(compare_speed, encoder, long_file):
    compare_speed(lambda: encoder.transform([long_file]))


def test_events_in_one_second_clips(compare_speed, detector, clips):
    compare_speed(lambda: list(detector.scan(clips)))


def test_events_in_one_long_file(compare_speed, detector, long_file):
    compare_speed(lambda: detector.detect(long_file))


def test_streaming_in_blocks_of_20_ms(compare_speed, detector, select_size):
    blocks = corpora.generate_noise(select_size(60, 2)).reshape(-1, 320)

    def stream_blocks():
        stream = detector.stream(corpora.SAMPLE_RATE)
        return [*map(stream.push, blocks), stream.close()]

    compare_speed(stream_blocks)
