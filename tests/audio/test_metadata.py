"""Triggered and time-expanded recordings are read on the time axis of the original sound."""

import io
import struct
import warnings

import numpy as np
import pytest
import soundfile

from aedfast.audio.reader import probe_recording, read_interval, warn_editor_time_mismatch
from aedfast.audio.stdin import PipedRecording
from aedfast.audio.wav import read_wav_clips
from aedfast.exceptions import AedfastWarning
from tests.audio.media import read_all

RATE = 16000
NOISE = np.random.default_rng(0).integers(-20000, 20000, 12 * RATE, dtype=np.int16)
COMMENT = "Recorded by AudioMoth. Amplitude threshold was 512."


def make_chunk(name, data):
    return struct.pack("<4sI", name, len(data)) + data + b"\0" * (len(data) % 2)


def write_wav(path, samples, rate=RATE, before=b"", after=b""):
    layout = make_chunk(b"fmt ", struct.pack("<HHIIHH", 1, 1, rate, 2 * rate, 2, 16))
    audio = make_chunk(b"data", samples.astype("<i2").tobytes())
    path.write_bytes(make_chunk(b"RIFF", b"WAVE" + layout + before + audio + after))
    return path


def open_pipe(path):
    return PipedRecording(io.BytesIO(path.read_bytes()))


def make_marker(count):
    return np.r_[[1 if count >> bit & 1 else -1 for bit in range(32)], np.zeros(224)]


def write_audiomoth(path, samples):
    comment = make_chunk(b"ICMT", COMMENT.encode().ljust(424, b"\0"))
    return write_wav(path, samples, before=make_chunk(b"LIST", b"INFO" + comment))


FIRST, SECOND = NOISE[: 12 + 256 * 40], NOISE[: 256 * 30]  # the header takes 488 bytes
STORED = np.int16(np.r_[FIRST, make_marker(1250), SECOND, make_marker(3), SECOND, make_marker(2)])
RESTORED = np.r_[FIRST, np.zeros(1250 * 256), SECOND, np.zeros(768), SECOND, np.zeros(512)] / 2**15


@pytest.mark.parametrize("block_samples", [200, 1000, 2**19])
def test_triggered_audiomoth_silence_is_restored(tmp_path, block_samples):
    path = write_audiomoth(tmp_path / "a.WAV", STORED)
    for recording in (path, open_pipe(path)):
        samples, end = read_all(recording, RATE, block_samples=block_samples)
        np.testing.assert_array_equal(samples, RESTORED)
        assert end.notes == ()
    assert probe_recording(path).seconds == pytest.approx(len(RESTORED) / RATE)
    np.testing.assert_array_equal(read_interval(path, 20, 21)[0], RESTORED[20 * RATE : 21 * RATE])
    assert read_wav_clips([path], RATE, 10**6) == []


@pytest.mark.parametrize(
    ("name", "subtype"),
    [
        ("20240501_053000T.flac", "PCM_16"),
        ("20240501_053000T.wav", "PCM_24"),
        ("20240501_053000T.caf", "PCM_16"),
        ("renamed.flac", "PCM_16"),
    ],
)
def test_lossless_copy_of_triggered_recording_has_equal_times(tmp_path, name, subtype):
    with soundfile.SoundFile(path := tmp_path / name, "w", RATE, 1, subtype) as file:
        if name == "renamed.flac":
            file.comment = COMMENT
        file.write(STORED)
    for recording in (path, open_pipe(path)) if name == "renamed.flac" else (path,):
        samples, end = read_all(recording, RATE)
        np.testing.assert_array_equal(samples, RESTORED)
        assert end.notes == ()


def test_lossy_copy_of_triggered_recording_gets_a_warning(tmp_path):
    soundfile.write(path := tmp_path / "20240501_053000T.mp3", STORED, RATE)
    assert "no silence markers" in read_all(path, RATE)[1].notes[0]
    original = write_audiomoth(path.with_suffix(".WAV"), NOISE)  # which never paused
    assert read_all(original, RATE)[1].notes == ()


def make_guano(factor, true_rate=RATE):
    return make_chunk(
        b"guan", b"GUANO|Version: 1.0\nSamplerate: %d\nTE: %d\n" % (true_rate, factor)
    )


@pytest.mark.parametrize("position", ["before", "after"])
@pytest.mark.parametrize(("factor", "header_rate"), [(10, 1600), (1, RATE), (10, RATE)])
def test_time_expanded_recording_is_read_at_its_true_rate(tmp_path, position, factor, header_rate):
    path = write_wav(tmp_path / "a.wav", NOISE, header_rate, **{position: make_guano(factor)})
    samples, end = read_all(path, RATE)
    np.testing.assert_array_equal(samples, NOISE / 2**15)
    assert (end, probe_recording(path)) == ((12, ()), (RATE, 12))
    np.testing.assert_array_equal(read_interval(path, 10.5, 11)[0], samples[168_000:176_000])
    piped_end = read_all(open_pipe(path), RATE)[1]
    if position == "after" and header_rate != RATE:
        assert "time expansion" in piped_end.notes[0]
    else:
        assert piped_end == end


def test_short_time_expanded_clip_is_not_read_at_its_header_rate(tmp_path):
    path = write_wav(tmp_path / "a.wav", NOISE[:RATE], after=make_guano(10, 10 * RATE))
    assert read_wav_clips([path], RATE, 10**6) == []


def test_editor_time_warning_names_only_the_affected_files(tmp_path):
    unaffected = [
        write_wav(tmp_path / "plain.wav", NOISE),
        write_wav(tmp_path / "direct.wav", NOISE, after=make_guano(1)),
        write_audiomoth(tmp_path / "restored.wav", NOISE),
        tmp_path / "missing_053000T.wav",
    ]
    with warnings.catch_warnings(action="error"):
        warn_editor_time_mismatch(unaffected)
    triggered = write_audiomoth(tmp_path / "triggered.wav", STORED)
    expanded = write_wav(tmp_path / "expanded.wav", NOISE, 1600, after=make_guano(10))
    with pytest.warns(AedfastWarning) as caught:
        warn_editor_time_mismatch([*unaffected, triggered, expanded])
    assert [f"in {triggered}, {expanded} are" in str(item.message) for item in caught] == [True]
