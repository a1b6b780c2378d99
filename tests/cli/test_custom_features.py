"""``--features MODULE:FUNCTION``."""

import sys
from pathlib import Path

import numpy as np
import pytest

import aedfast
from tests.search.helpers import write_recording
from tests.sounds import make_tagged_set

MODULE = """
import numpy as np
calls = []
def embed(segments, rate):
    calls.append(len(segments))
    return np.log(np.abs(np.fft.rfft(segments.reshape(len(segments), -1, 20))).mean(1) + 1e-6)
def other(segments, rate):
    return embed(segments, rate)[:, ::-1]
"""
FEATURE_FLAGS = "--features", "network:embed"


@pytest.fixture(scope="module")
def project_directory(run, tmp_path_factory):
    """Has class directories in ``audio``, ``network.py``, and ``m.aed`` trained with both."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory := tmp_path_factory.mktemp("own"))
        patch.setattr(sys, "path", [*sys.path])
        Path("network.py").write_text(MODULE)
        for i, (recording, tags, _) in enumerate(zip(*make_tagged_set(16), strict=True)):
            write_recording(f"audio/{tags[0] if tags else '_background'}/{i}.wav", recording)
        result = run("train", "audio", *FEATURE_FLAGS, "--cache", "cache", "-o", "m.aed")
        assert result.status == 0, result.err
        yield directory
        del sys.modules["network"]


@pytest.mark.parametrize(
    "arguments",
    [
        "tag m.aed audio",
        "detect m.aed audio",
        "evaluate m.aed --reference audio --audio audio",
        "report m.aed audio/hum --clips 1",
    ],
)
def test_model_requires_its_feature_function(run, project_directory, arguments):
    assert run(*arguments.split(), *FEATURE_FLAGS).status == 0
    result = run(*arguments.split())
    assert (result.status, "'network:embed'" in result.err, "--features" in result.err) == (
        2,
        True,
        True,
    )
    assert "other values" in run(*arguments.split(), "--features", "network:other").err


def test_info_prints_function_name_without_import(run, project_directory, monkeypatch):
    monkeypatch.delitem(sys.modules, "network")
    assert "Features:     network:embed" in run("info", "m.aed").out
    assert "network" not in sys.modules


def test_cached_embeddings_are_reused_only_by_same_function(run, project_directory):
    network, paths = sys.modules["network"], sorted(Path("audio").glob("*/*.wav"))
    uncached = aedfast.load("m.aed", features=network.embed)
    cached = aedfast.load("m.aed", features=network.embed).set_params(cache="cache")
    expected, network.calls[:] = uncached.predict_proba(paths), []
    np.testing.assert_array_equal(cached.predict_proba(paths), expected)
    assert network.calls == []
    assert (
        run(
            "crossval", "audio", *FEATURE_FLAGS, "--cache", "cache", "--set", "n_synthetic=0"
        ).status
        == 0
    )
    assert set(network.calls) == {4}  # only the probe signals of the function's fingerprint
    network.calls.clear()
    aedfast.Detector(features=network.other, cache="cache", n_synthetic=0).fit(
        paths, ["a", "b"] * 8
    )
    assert sum(network.calls) > 16 * 20


def test_index_requires_function_only_for_new_audio(run, project_directory):
    assert run("index", "audio", *FEATURE_FLAGS, "-o", "a.idx").status == 0
    assert "network:embed" in run("info", "a.idx").out
    matches = run("search", "a.idx", "audio/hum/1.wav", "-n", 4, *FEATURE_FLAGS).out
    assert matches.count("\nhum/") == 4
    assert run("search", "a.idx", "audio/hum/1.wav").status == 0
    write_recording("new.wav", make_tagged_set(2, seed=1)[0][1])
    assert "needs the features function 'network:embed'" in run("search", "a.idx", "new.wav").err
    assert run("search", "a.idx", "new.wav", "-n", 4, *FEATURE_FLAGS).out.count("\nhum/") == 4


def test_encode_writes_rows_of_feature_function(run, project_directory):
    assert (
        run("encode", "audio/hum", *FEATURE_FLAGS, "--encoding", "segments", "-o", "x.npy").status
        == 0
    )
    assert np.load("x.npy").shape == (4 * 10, 11)


@pytest.mark.parametrize("name", ["network", "nothing:embed", "network:nothing", "network:calls"])
def test_invalid_function_name_error_includes_name(run, project_directory, name):
    result = run("tag", "m.aed", "audio", "--features", name)
    assert (result.status, name in result.err, "Traceback" in result.err) == (2, True, False)
