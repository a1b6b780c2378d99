import itertools
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import aedfast
from aedfast.encoder import Encoder
from tests.sounds import RATE, make_scene, make_tagged_set

SMALL = {"n_words": 9, "n_components": 3}


@pytest.fixture(scope="module")
def data():
    return make_tagged_set(16)


@pytest.fixture(scope="module")
def recordings(data):
    return data[0]


@pytest.fixture(scope="module")
def encoder(recordings):
    return Encoder(**SMALL).fit(recordings)


@pytest.fixture(scope="module")
def segmenter(recordings):
    return Encoder("segments", **SMALL).fit(recordings)


@pytest.fixture(scope="module")
def long_recording():
    return make_scene(300, [(3, 50, "hum"), (60, 70, "chirp"), (120, 190, "tick")])


def convert_to_gmm(mixture):
    return aedfast.DiagonalGMM.from_parameters(mixture.weights, mixture.means, mixture.variances)


def test_segments_are_mean_mfcc_posteriors(segmenter, long_recording):
    posteriors = convert_to_gmm(segmenter.model_.features.words).predict_proba(
        aedfast.mfcc(*long_recording)
    )
    expected = [posteriors[start : start + 100].mean(0) for start in range(0, 29_901, 50)]
    (bag,) = segmenter.transform([long_recording])
    np.testing.assert_allclose(bag, expected, atol=1e-5)


@pytest.mark.parametrize("encoding", ["fisher", "supervector"])
def test_vectors_match_array_functions(encoding, recordings, segmenter, long_recording):
    encoder, audio = Encoder(encoding, **SMALL).fit(recordings), [*recordings[:3], long_recording]
    gmm, bags = convert_to_gmm(encoder.model_.mixture), segmenter.transform(audio)
    if encoding == "fisher":
        expected = aedfast.fisher_vectors(gmm, bags)
    else:
        expected = aedfast.supervectors(gmm, bags, normalization="improved")
    vectors = encoder.transform(audio)
    assert vectors.dtype == np.float32
    assert vectors.shape == (4, encoder.n_features_out_) == (4, 2 * 3 * 9)
    np.testing.assert_allclose(vectors, expected, atol=1e-4)


def test_rows_do_not_depend_on_batching_or_threads(encoder, recordings, long_recording):
    clips = [(long_recording[0][i * 999 :][: 1 + i * 211], RATE) for i in range(150)]
    audio = [*clips[:90], long_recording, *recordings[:2], *clips[90:]]
    expected = np.concatenate([encoder.transform([item]) for item in audio])
    for n_threads in (1, 3):
        copy = pickle.loads(pickle.dumps(encoder)).set_params(n_threads=n_threads)
        np.testing.assert_array_equal(copy.transform(audio), expected)


def test_encoder_is_thread_safe(encoder, recordings, long_recording):
    audio = [[item] for item in recordings] + [[long_recording], recordings] * 2
    with ThreadPoolExecutor(8) as pool:
        for actual, item in zip(pool.map(encoder.transform, audio), audio, strict=True):
            np.testing.assert_array_equal(actual, encoder.transform(item))


def test_digital_silence_is_excluded(encoder, long_recording):
    def pad_with_silence(seconds):
        return np.pad(long_recording[0][: 10 * RATE], seconds * RATE), RATE

    silent = [(np.zeros(n), RATE) for n in (1, 140 * RATE)]
    short_padding, long_padding, *silent_rows = encoder.transform(
        [pad_with_silence(2), pad_with_silence(100), *silent]
    )
    np.testing.assert_allclose(short_padding, long_padding, atol=1e-4)
    assert not np.any(silent_rows)


def test_infinite_input_has_bounded_read_ahead(encoder, recordings):
    counter = itertools.count()
    copy = pickle.loads(pickle.dumps(encoder)).set_params(n_threads=2)
    rows = copy.iter_transform(recordings[i % 16] for i in counter)
    assert next(counter) == 0
    first = list(itertools.islice(rows, 15))
    np.testing.assert_array_equal(first, encoder.transform(recordings[1:]))
    assert next(counter) < 300


def test_unreadable_file_does_not_affect_others(encoder, recordings, tmp_path):
    audio = [recordings[0], tmp_path / "absent.wav", recordings[1]] * 20
    results = list(encoder.scan(audio))
    assert all("absent.wav" in str(error) for error in results[1::3])
    np.testing.assert_array_equal(
        [result.values for result in results[2::3]], encoder.transform(audio[2::3])
    )
    assert results[0].seconds == 5
    for call in (encoder.transform, Encoder().fit):
        with pytest.raises(aedfast.AudioError, match=r"absent\.wav"):
            call(audio)
    failed = []
    Encoder(**SMALL).fit(audio[:6], on_error=lambda index, error: failed.append(index))
    assert failed == [1, 4]


def test_truncated_file_warns(encoder, recordings, tmp_path):
    soundfile.write(path := tmp_path / "cut.wav", *recordings[0])
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.warns(aedfast.AedfastWarning, match=r"cut\.wav: .*truncated"):
        encoder.transform([recordings[0], path])


def test_small_files_match_their_samples(encoder, long_recording, tmp_path):
    encodings = [
        ("PCM_16", 1, RATE),
        ("PCM_24", 2, RATE),
        ("FLOAT", 1, RATE),
        ("ULAW", 1, RATE),
    ] * 3
    encodings += [("PCM_U8", 3, RATE), ("PCM_16", 1, 16_000), ("PCM_16", 1, RATE)]
    paths = [tmp_path / f"{i} é.WAV" for i in range(len(encodings))]
    for i, (path, (subtype, channels, rate)) in enumerate(zip(paths, encodings, strict=True)):
        soundfile.write(
            path, long_recording[0][: 600 * (1 + i * i)].reshape(-1, channels), rate, subtype
        )
    expected = encoder.transform([soundfile.read(path, dtype="float32") for path in paths])
    soundfile.write(tmp_path / "nan.wav", [0, np.nan], RATE, "FLOAT")
    (tmp_path / "empty.wav").touch()
    (tmp_path / "folder.wav").mkdir()
    unreadable = [tmp_path / f"{name}.wav" for name in ("nan", "empty", "folder", "absent")]
    results = list(encoder.scan([*paths, *unreadable] * 4))[-len(paths) - len(unreadable) :]
    np.testing.assert_allclose([item.values for item in results[:-4]], expected, atol=1e-4)
    assert all(
        str(path) in str(error) for path, error in zip(unreadable, results[-4:], strict=True)
    )


def test_transform_fills_out(encoder, recordings, tmp_path):
    expected = encoder.transform(recordings)
    out = np.lib.format.open_memmap(tmp_path / "map.npy", "w+", np.float32, expected.shape)
    assert encoder.transform(recordings, out=out) is out
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(encoder.transform(iter(recordings)), expected)
    assert isinstance(encoder.transform(iter(recordings), out=tmp_path / "x.npy"), np.memmap)
    with pytest.raises(aedfast.AudioError):
        encoder.transform([recordings[0], "absent.wav"], out=tmp_path / "x.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), expected)
    assert encoder.transform([]).shape == (0, 54)
    assert encoder.transform([], out=tmp_path / "x.npy").shape == (0, 54)


@pytest.mark.parametrize("wrap", [list, iter])
@pytest.mark.parametrize(
    "out",
    [np.empty((15, 54)), np.empty((17, 54)), np.empty((16, 5)), np.empty((16, 54), int), "a.wav"],
)
def test_invalid_out_raises_input_error(encoder, recordings, out, wrap):
    with pytest.raises(aedfast.InputError, match="out "):
        encoder.transform(wrap(recordings), out=out)


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "vlad"},
        {"n_words": 0},
        {"n_components": 1.5},
        {"hop_seconds": 9},
        {"n_threads": 0},
    ],
)
def test_invalid_option_error_includes_name(options, recordings):
    with pytest.raises(aedfast.InputError, match=next(iter(options))):
        Encoder(**options).fit(recordings)


def test_invalid_use_raises_input_error(encoder, recordings):
    with pytest.raises(aedfast.InputError, match="not fitted"):
        Encoder().transform(recordings)
    with pytest.raises(aedfast.InputError, match="brackets"):
        encoder.transform(recordings[0])
    with pytest.raises(aedfast.InputError, match="no readable recordings"):
        Encoder().fit([])
    with pytest.raises(aedfast.InputError, match="silence"):
        Encoder().fit([(np.zeros(RATE), RATE)])


def test_encoder_works_in_scikit_learn_pipeline(data, encoder):
    from sklearn.base import clone
    from sklearn.linear_model import RidgeClassifier
    from sklearn.pipeline import make_pipeline

    pipeline = make_pipeline(clone(encoder), RidgeClassifier(0.01))
    pipeline.fit(data[0], list(map(str, data[1])))
    unseen, tags, _ = make_tagged_set(12, seed=1)
    assert pipeline.score(unseen, list(map(str, tags))) > 0.7
    np.testing.assert_array_equal(pipeline[0].transform(unseen), encoder.transform(unseen))
    assert len(pipeline[:-1].get_feature_names_out()) == 54


def test_saved_encoder_runs_without_scikit_learn(encoder, recordings, tmp_path):
    soundfile.write(tmp_path / "a.wav", *recordings[0], "FLOAT")
    encoder.save(tmp_path / "e.aed")
    assert Encoder.load(tmp_path / "e.aed").get_params() == encoder.get_params()
    script = (
        "import sys; from aedfast.encoder import Encoder\n"
        f"encoder = Encoder.load(r'{tmp_path}/e.aed')\n"
        f"encoder.transform([r'{tmp_path}/a.wav'], out=r'{tmp_path}/a.npy')\n"
        "assert not {'sklearn', 'scipy', 'dask'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), encoder.transform(recordings[:1]))
    with pytest.raises(aedfast.ModelFileError):
        aedfast.load(tmp_path / "e.aed")


@given(st.integers(1, 40_000), st.sampled_from([RATE, 11_025, 44_100]), st.data())
def test_stream_matches_transform(segmenter, long_recording, n, rate, data):
    samples, stream = long_recording[0][:n], segmenter.stream(rate)
    split_indices = sorted(data.draw(st.lists(st.integers(0, n), max_size=8)))
    rows = [*map(stream.push, np.split(samples, split_indices)), stream.close(), stream.close()]
    np.testing.assert_array_equal(np.concatenate(rows), segmenter.transform([(samples, rate)])[0])


@pytest.mark.parametrize("rate", [RATE, 44_100])
def test_stream_latency_is_within_delay(encoder, long_recording, rate):
    stream, n_rows, step = encoder.stream(rate), 0, rate // 100
    for stop in range(step, 4 * rate + 1, step):
        n_rows += len(stream.push(long_recording[0][stop - step : stop]))
        assert stop / rate < n_rows * stream.hop_seconds + 1 + stream.delay
    assert stream.delay < 0.6
