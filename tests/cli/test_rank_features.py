import csv

import numpy as np
import pytest
import soundfile
from scipy.signal import butter, sosfilt


@pytest.fixture
def library(tmp_path):
    """Two classes of the same noise, of which one also has sound in the octave from 2 kHz."""
    rng, band = np.random.default_rng(0), butter(8, [2300, 3400], "band", fs=16_000, output="sos")
    for name, gain in ("=hiss", 0), ("whistle", 2):
        (tmp_path / "clips" / name).mkdir(parents=True)
        for i in range(3):
            noise, band_noise = rng.normal(0, 0.03, (2, 16_000))
            samples = np.pad(noise + gain * sosfilt(band, band_noise), (0, 8000 * gain))
            soundfile.write(tmp_path / "clips" / name / f"{i}.wav", samples, 16_000)
    return tmp_path / "clips"


def test_descriptors_are_ranked_for_each_class(run, library):
    output = library.parent / "ranks.csv"
    result = run("rank-features", library, "-o", output)
    assert result.status == 0, result.err
    assert [line.split()[0] for line in result.out.splitlines()] == ["Class", "=hiss", "whistle"]
    rows = list(csv.DictReader(output.read_text().splitlines()))
    assert [row["class"] for row in rows] == ["'=hiss"] * 79 + ["whistle"] * 79
    gains = {row["descriptor"]: float(row["information_gain"]) for row in rows[79:]}
    assert list(gains.values()) == sorted(gains.values(), reverse=True)
    assert gains["envelope_7"] > 0.9
    assert gains["envelope_3"] == 0  # so the padding of silence counted for nothing
    assert all(gains[row["descriptor"]] > 0 for row in rows[79:] if row["cfs"] == "1")


def test_unreadable_clip_is_reported_and_skipped(run, library):
    (library / "whistle/empty.wav").touch()
    result = run("rank-features", library, "--cepstrum", "plp")
    assert result.status == 1
    assert "empty.wav" in result.err
    assert "plp" in result.out


def test_single_class_raises_error(run, library):
    for path in (library / "=hiss").iterdir():
        path.rename(library / "whistle" / f"other{path.name}")
    result = run("rank-features", library)
    assert result.status == 2
    assert "without 'whistle'" in result.err
