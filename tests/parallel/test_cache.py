import errno
import os
import shutil

import numpy as np
import pytest
import soundfile

import aedfast
from aedfast._parallel import cache as cache_module
from aedfast._parallel.cache import Cache
from aedfast._serialization import arrays
from aedfast.audio.discovery import AudioPath
from aedfast.features import reading as frames_module
from aedfast.features.fitting import (
    MAX_SAMPLE_RECORDINGS,
    MIN_SAMPLE_RECORDINGS,
    InputRecording,
    read_excerpts,
    read_segments,
    sample_recordings,
)
from aedfast.features.reading import populate_cache, read_frames
from aedfast.features.spectrum import create_mel_extractor
from tests.sounds import RATE, make_scene, make_tagged_set

EXTRACTOR = create_mel_extractor(RATE, 0.02, 0.01, 8, 3, None, None)


@pytest.fixture
def cache(tmp_path):
    (tmp_path / "cache").mkdir()
    return Cache(tmp_path / "cache")


@pytest.fixture
def path(tmp_path):
    """Three blocks, and cut short, which leaves a note."""
    soundfile.write(path := tmp_path / "long.wav", *make_scene(480, []))
    os.truncate(path, path.stat().st_size - 1000)
    return path


def read_all_frames(audio, cache=None, extractor=EXTRACTOR):
    blocks = [(frames.tobytes(), ending) for frames, ending in read_frames(audio, extractor, cache)]
    return blocks, *blocks[-1][1]


def forbid_decoding(monkeypatch):
    read_blocks = frames_module.read_blocks

    def read_arrays_only(recording, *args, **options):
        assert isinstance(recording, tuple), f"{recording} was decoded"
        return read_blocks(recording, *args, **options)

    monkeypatch.setattr(frames_module, "read_blocks", read_arrays_only)


def test_entry_matches_decoding(path, cache, monkeypatch):
    expected = read_all_frames(path)
    assert (len(expected[0]), len(expected[2])) == (3, 1)
    assert read_all_frames(path, cache) == expected
    forbid_decoding(monkeypatch)
    assert read_all_frames(str(path), cache) == expected


def test_damaged_entry_is_recomputed(path, cache):
    expected, entry = read_all_frames(path, cache), cache.get_entry_path(path, EXTRACTOR)
    intact, rng = entry.read_bytes(), np.random.default_rng(0)
    second = 16 + len(expected[0][0][0])
    offsets = [0, 1, 4, 11, 12, 16, second, second + 3, -1, -30, *rng.integers(len(intact), size=4)]
    flipped = [
        intact[:offset] + bytes([intact[offset] ^ 1]) + intact[offset:][1:] for offset in offsets
    ]
    for damaged in [
        *flipped,
        *(intact[:offset] for offset in offsets),
        intact[second:],
        bytes(len(intact)),
    ]:
        entry.write_bytes(damaged)
        assert read_all_frames(path, cache) == expected
        assert entry.read_bytes() == intact


def test_entry_of_another_file_is_rejected(path, cache, tmp_path):
    soundfile.write(other := tmp_path / "other.wav", *make_scene(1, []))
    read_all_frames(other, cache)
    shutil.copy(cache.get_entry_path(other, EXTRACTOR), cache.get_entry_path(path, EXTRACTOR))
    assert read_all_frames(path, cache) == read_all_frames(path)


def test_interrupted_read_leaves_no_entry(path, cache):
    blocks = read_frames(path, EXTRACTOR, cache)
    next(blocks)
    assert not cache.get_entry_path(path, EXTRACTOR).exists()
    blocks.close()
    assert not list(cache.directory.iterdir())


def test_key_depends_on_content_channel_and_settings(path, cache, tmp_path):
    before, old = read_all_frames(path, cache), path.stat()
    data = path.read_bytes()
    while path.stat().st_ctime_ns == old.st_ctime_ns:
        path.write_bytes(data[:100] + bytes(9000) + data[9100:])
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert read_all_frames(path, cache) == read_all_frames(path) != before
    other = create_mel_extractor(RATE, 0.02, 0.01, 8, 3, 50, None)
    assert read_all_frames(path, cache, other) == read_all_frames(path, None, other)
    soundfile.write(stereo := tmp_path / "two.wav", make_scene(2, [])[0].reshape(-1, 2), RATE)
    for audio in (stereo, AudioPath(stereo, channel=1), AudioPath(stereo, channel=2)):
        assert read_all_frames(audio, cache) == read_all_frames(audio)


def test_changed_content_is_detected_without_ctime(path, cache, monkeypatch):
    before, old, stat = read_all_frames(path, cache), path.stat(), os.stat
    path.write_bytes(path.read_bytes()[:44] + bytes(old.st_size - 44))
    monkeypatch.setattr(os, "stat", lambda p, **options: old if p == path else stat(p, **options))
    assert read_all_frames(path, cache) == read_all_frames(path) != before


def test_directory_may_be_deleted_during_read(path, cache):
    expected, blocks = read_all_frames(path), read_frames(path, EXTRACTOR, cache)
    first = next(blocks)
    shutil.rmtree(cache.directory)
    assert [(frames.tobytes(), last) for frames, last in (first, *blocks)] == expected[0]
    assert read_all_frames(path, cache) == expected


def test_full_disk_raises_only_for_requested_cache(path, cache, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache_module, "_update_crc", raise_disk_full)
    assert read_all_frames(path, Cache(cache.directory, temporary=True)) == read_all_frames(path)
    with pytest.raises(OSError, match=r"No space.*cache"):
        read_all_frames(path, cache)
    assert not list(cache.directory.iterdir())


def test_one_decoding_fills_several_entries(path, cache, monkeypatch):
    extractors = [EXTRACTOR, create_mel_extractor(RATE, 0.03, 0.01, 9, 0, None, None)]
    expected = [read_all_frames(path, None, extractor) for extractor in extractors]
    populate_cache(extractors, cache, path)
    forbid_decoding(monkeypatch)
    populate_cache(extractors, cache, path)
    assert [read_all_frames(path, cache, extractor) for extractor in extractors] == expected


def test_retraining_with_new_labels_decodes_nothing(tmp_path, monkeypatch):
    recordings, tags, _ = make_tagged_set(12)
    paths = [tmp_path / f"{i}.flac" for i in range(12)]
    for path, recording in zip(paths, recordings, strict=True):
        soundfile.write(path, *recording)
    options = {"method": "mifv", "n_words": 8, "n_synthetic": 2}
    renamed = [[name[0] for name in item] for item in tags]
    aedfast.Detector(**options).fit(paths, renamed).save(tmp_path / "plain.aed")
    detector = aedfast.Detector(**options, cache=tmp_path / "new/cache").fit(paths, tags)
    forbid_decoding(monkeypatch)
    detector.fit(paths, renamed).save(tmp_path / "cached.aed")
    assert (tmp_path / "cached.aed").read_bytes() == (tmp_path / "plain.aed").read_bytes()


def test_long_recording_segments_spill_to_disk(path, monkeypatch):
    features = aedfast.Encoder("segments", n_words=4).fit([make_scene(3, [])]).model_.features
    in_memory = read_segments(features, None, path).rows
    monkeypatch.setattr(arrays, "MAX_BUFFER_BYTES", 3000)
    spilled = read_segments(features, None, path).rows
    assert isinstance(spilled.base, np.memmap)
    np.testing.assert_array_equal(spilled, in_memory)


def test_sample_is_bounded_and_uniform():
    def draw_sample(count, seconds):
        opened = [InputRecording("a.wav", index=i, seconds=seconds) for i in range(count)]
        return [item.index for item in sample_recordings(opened, np.random.default_rng(0))]

    assert draw_sample(9, 5.0) == list(range(9))
    assert len(draw_sample(50_000, 1.0)) == MAX_SAMPLE_RECORDINGS
    assert len(indices := draw_sample(2000, 3600.0)) == MIN_SAMPLE_RECORDINGS
    assert 700 < np.mean(indices) < 1300
    clip = make_scene(1, [])
    excerpts = [read_excerpts(EXTRACTOR, 10, None, (clip, 0.0, seed)) for seed in range(30)]
    assert len({excerpt.tobytes() for (excerpt,) in excerpts}) > 7
