import csv
from pathlib import Path

import numpy as np
import pytest

import aedfast

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize("encoding", ["fisher", "segments"])
def test_index_file_locates_rows_of_each_recording(run, encoding):
    readable = sorted(Path("unseen").iterdir())
    Path("unseen/unseen03b.wav").touch()
    status, _, err = run("encode", "unseen", "-o", "x.npy", "--encoding", encoding, "--n-words", 8)
    assert (status, err.count("unseen03b.wav: the file is empty")) == (1, 1)
    matrix = np.load("x.npy")
    index = list(csv.DictReader(Path("x.index.csv").read_text().splitlines()))
    assert [row["filename"] for row in index] == [path.name for path in readable]
    expected = aedfast.Encoder(encoding, n_words=8).fit_transform(readable)
    for row, values in zip(index, expected, strict=True):
        actual = matrix[int(row["row"]) :][: int(row["n_rows"])]
        np.testing.assert_array_equal(actual, np.atleast_2d(values))


def test_concurrent_run_is_refused_and_keeps_first_encoder(run, monkeypatch):
    scan, second_results = aedfast.Encoder.scan, []

    def scan_after_a_second_run(self, recordings):
        monkeypatch.setattr(aedfast.Encoder, "scan", scan)
        second_results.append(run("encode", "unseen", "-o", "x.npy", "--n-words", 4))
        return scan(self, recordings)

    monkeypatch.setattr(aedfast.Encoder, "scan", scan_after_a_second_run)
    assert run("encode", "unseen", "-o", "x.npy", "--n-words", 8).status == 0
    assert (second_results[0].status, "another run" in second_results[0].err) == (2, True)
    reloaded_rows = aedfast.Encoder.load("x.encoder.aed").transform(
        sorted(Path("unseen").iterdir())
    )
    np.testing.assert_array_equal(reloaded_rows, np.load("x.npy"))
    run("encode", "unseen", "-o", "y.npy", "--n-words", 4)
    assert (
        "x.encoder.aed is from an earlier"
        in run("encode", "y.encoder.aed", "unseen", "-o", "x.npy").err
    )


def test_saved_encoder_reproduces_rows(run):
    assert run("encode", "unseen", "-o", "x.npy", "--n-words", 8).status == 0
    assert run("encode", "x.encoder.aed", "unseen/unseen02.wav", "-o", "y.npy").status == 0
    np.testing.assert_allclose(np.load("y.npy"), np.load("x.npy")[1:2], atol=1e-6)
    assert sorted(path.name for path in Path().glob(".*")) == [".x.npy.journal", ".y.npy.journal"]
    result = run("encode", "x.encoder.aed", "unseen", "-o", "y.npy", "--n-words", 4)
    assert (result.status, "has its settings already" in result.err) == (2, True)
    result = run("encode", "model.aed", "unseen", "-o", "y.npy")
    assert (result.status, "it holds a detector, and not an encoder" in result.err) == (2, True)
    assert "Encoding:     fisher" in run("info", "x.encoder.aed").out
