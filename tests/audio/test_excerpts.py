from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from aedfast.audio.reader import read_interval, read_intervals
from aedfast.exceptions import AudioError
from aedfast.output.writers import make_clip_path, save_clips
from aedfast.types import Event
from tests.audio.media import encode_media, read_all

RATE = 8000
TIME = np.arange(40 * RATE) / RATE
SWEEP = 0.5 * np.sin(2 * np.pi * (50 + 2 * TIME) * TIME)  # no two intervals are equal
SPANS = [(33.25, 36), (0, 0.5), (17, 19.5), (18, 18.25), (5, 5), (38, 39), (70, 71)]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *((name, None) for name in ("a.wav", "a.aiff", "a.flac", "a.mp3", "a.ogg", "a.caf")),
        *(("a.m4a", "aac"), ("a.ts", "aac"), ("late.mp4", "aac"), ("late.mkv", "pcm_s16le")),
    ],
)
def test_span_equals_slice_of_whole_recording(tmp_path, name, codec):
    path, is_late = tmp_path / name, name.startswith("late")
    if codec:
        encode_media(path, codec, [(18 * is_late, SWEEP)], RATE, video=(0, 1) if is_late else None)
    else:
        soundfile.write(path, SWEEP, RATE)
    whole, _ = read_all(path, RATE)
    parts, rate = read_intervals(path, SPANS)
    for (onset, offset), part in zip(SPANS, parts, strict=True):
        np.testing.assert_allclose(part, whole[int(onset * rate) : int(offset * rate)], atol=0.01)
    np.testing.assert_allclose(read_interval(path, *SPANS[0])[0], parts[0], atol=0.01)


def test_resampled_span_is_clipped_to_recording():
    samples, rate = read_interval((SWEEP, RATE), 39, 45, 11025)
    np.testing.assert_allclose(samples, read_all((SWEEP, RATE), rate)[0][39 * rate :], atol=1e-4)


@pytest.mark.parametrize("label", ["..", "../up", "a\\b:c", "-x"])
def test_clip_label_maps_to_one_directory(tmp_path, label):
    path = make_clip_path(tmp_path, "a", Event(1, 2, label))
    assert path.resolve().parent.parent == tmp_path.resolve()


@given(st.sets(st.text("a/%2F.", min_size=1, max_size=4), min_size=2), st.integers(0, 300))
def test_clip_paths_are_unique_and_within_length_limit(labels, length):
    labels = {*labels, "a/b", "a%2Fb", "é" * length + "1", "é" * length + "2"}
    stems = ["x/" + "犬" * length + end for end in "12"]
    paths = {make_clip_path(Path(), stem, Event(1, 2, label)) for label in labels for stem in stems}
    assert len(paths) == 2 * len(labels)
    assert all(len(part.encode()) <= 255 for path in paths for part in path.parts)


def test_incomplete_clip_is_deleted(tmp_path):
    samples = SWEEP.copy()
    samples[5 * RATE] = np.nan
    paths = [tmp_path / "whole.wav", tmp_path / "broken.wav"]
    with pytest.raises(AudioError, match="NaN"):
        save_clips((samples, RATE), [Event(0, 1, "a"), Event(0.5, 7, "b")], paths)
    assert list(tmp_path.iterdir()) == paths[:1]
