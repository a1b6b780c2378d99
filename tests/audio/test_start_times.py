import os
import struct
import warnings
from datetime import datetime

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from aedfast.audio.metadata import read_start_time, read_start_times
from aedfast.exceptions import AedfastWarning

START_TIME = datetime(2024, 5, 1, 5, 30, 7)
COMMENT = "Recorded at 05:30:07 01/05/2024 (UTC+2) by AudioMoth 0123456789ABCDEF at medium gain"


def make_chunk(name, data):
    return struct.pack("<4sI", name, len(data)) + data + b"\0" * (len(data) % 2)


def write_wav(path, before=b"", after=b""):
    layout = make_chunk(b"fmt ", struct.pack("<HHIIHH", 1, 1, 8000, 8000, 1, 8))
    audio = make_chunk(b"data", b"\x80" * 20_001)  # odd, so that a padding byte follows
    path.write_bytes(make_chunk(b"RIFF", b"WAVE" + layout + before + audio + after))
    return path


def make_guano_chunk(timestamp):
    return make_chunk(
        b"guan", f"GUANO|Version: 1.0\r\nWA|Timestamp: 1\nTimestamp: {timestamp}\n".encode()
    )


def make_bext_chunk(timestamp):
    return make_chunk(b"bext", bytes(320) + timestamp + bytes(264))


@pytest.mark.parametrize(
    "header",
    [
        {"after": make_guano_chunk("2024-05-01T05:30:07")},
        {"before": make_guano_chunk("2024-05-01 05:30:07-04:00")},
        {"before": make_bext_chunk(b"2024-05-0105:30:07")},
        {"before": make_bext_chunk(b"2024:05:0105.30.07")},
        {"after": make_chunk(b"LIST", b"INFO" + make_chunk(b"ICMT", COMMENT.encode()))},
        {
            "before": make_bext_chunk(b"2025-01-0112:00:00"),
            "after": make_guano_chunk("2024-05-01T05:30:07Z"),
        },
        {
            "before": make_bext_chunk(b"2024-05-0105:30:07"),
            "after": make_guano_chunk("0000-00-00T00:00:00"),
        },
    ],
)
def test_start_time_is_read_from_header(header, tmp_path):
    assert read_start_time(write_wav(tmp_path / "a.wav", **header)) == START_TIME


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_audiomoth_comment_is_read_from_converted_file(name, tmp_path):
    with soundfile.SoundFile(tmp_path / name, "w", 8000, 1) as file:
        file.comment = COMMENT
        file.write(np.zeros(8000))
    assert read_start_time(tmp_path / name) == START_TIME


def test_file_name_has_priority_and_fractions_are_parsed(tmp_path):
    header = make_guano_chunk("2020-01-01T00:00:00.25")
    assert read_start_time(write_wav(tmp_path / "20240501_053007.wav", header)) == START_TIME
    assert read_start_time(write_wav(tmp_path / "a.wav", header)) == datetime(
        2020, 1, 1, 0, 0, 0, 250000
    )


@pytest.mark.parametrize(
    ("name", "hour"),
    [
        *((f"20240501_120000{end}.WAV", 12) for end in ("_AM01", "_AM", "-AM_2", " AM7", "AM1")),
        *((f"20240501_050000{end}.wav", 5) for end in ("_PM1", "_PM", "_pm-3")),
        *((f"2024-05-01_05-00-00{end}.wav", 5) for end in ("_PM1", "_PM_1")),
        *((f"2024-05-01_05-00-00{end}.wav", 17) for end in ("_PM", "PM", " PM 2", " PM-1")),
        ("20240501_050000PM.wav", 17),
    ],
)
def test_a_recorder_id_is_not_am_or_pm(name, hour):
    assert read_start_time(name) == datetime(2024, 5, 1, hour)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("+1000", "+1100", r"UTC\+10:00 in .*UTC\+11:00 in"),
        ("Z", "-0330", "UTC in .*UTC-03:30 in"),
        ("+0300", make_guano_chunk("2024-05-01T05:30:07-04:00"), r"UTC\+03:00 in .*UTC-04:00 in"),
        ("Z", make_chunk(b"LIST", COMMENT.encode()), r"UTC in .*UTC\+02:00 in"),
        ("+0200", make_chunk(b"LIST", COMMENT.encode()), None),
        ("+10", "+1000", None),
        ("Z", "+0000", None),
        ("", "+1000", None),
        ("-0001", "-0002", None),
    ],
)
def test_different_time_zones_get_a_warning(tmp_path, first, second, expected):
    suffix, header = ("", second) if isinstance(second, bytes) else (second, b"")
    names = [f"a_20240501T053007{first}.wav", f"b_20240501T053007{suffix}.wav"]
    paths = [write_wav(tmp_path / names[0]), write_wav(tmp_path / names[1], header)]
    with (
        pytest.warns(AedfastWarning, match=expected)
        if expected
        else warnings.catch_warnings(action="error")
    ):
        assert read_start_times(names, paths) == [START_TIME, START_TIME]


def test_start_time_is_read_from_real_files(shared):
    starts = {
        "audiomoth_gps.wav": datetime(2024, 5, 28, 10),
        "sounddevices_A101_3.WAV": datetime(2018, 12, 31, 12, 40, 6),
        "8bit_pcm.wav": None,
        "vbr8.mp3": None,
    }
    assert {name: read_start_time(shared / "data/formats" / name) for name in starts} == starts


def test_non_regular_file_has_no_start_time(tmp_path):
    os.mkfifo(tmp_path / "pipe.wav")
    paths = tmp_path / "pipe.wav", tmp_path / "missing.wav", tmp_path
    assert [*map(read_start_time, paths)] == [None] * 3


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 700), st.binary(max_size=12))
def test_damaged_header_gives_correct_time_or_none(tmp_path_factory, index, random_bytes):
    path = write_wav(
        tmp_path_factory.getbasetemp() / "damaged.wav", make_bext_chunk(b"2024-05-0105:30:07")
    )
    path.write_bytes(path.read_bytes()[:index] + random_bytes)
    assert read_start_time(path) == (START_TIME if index >= 382 else None)


def test_offset_warns_of_recordings_in_local_time():
    names, audio = ["20240501T053007+1000.wav"], [([0.0], 8000)]
    with pytest.warns(AedfastWarning, match=r"offset \+10 .* already in UTC\+10:00"):
        assert read_start_times(names, audio, 10) == [START_TIME.replace(hour=15)]
