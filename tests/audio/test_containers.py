"""Files with incorrect container metadata give exactly their samples, or a warning."""

import io
import os
import struct

import numpy as np
import pytest
import soundfile

from aedfast.audio.reader import probe_recording
from aedfast.audio.stdin import PipedRecording
from aedfast.exceptions import AudioError
from tests.audio.media import encode_media, find_loud_spans, make_tone, read_all

RATE = 16000
NOISE = np.random.default_rng(0).integers(-20000, 20000, 3 * RATE, dtype=np.int16)
FORMATS = [
    ("a.wav", {}),
    ("a.wav", {"subtype": "FLOAT"}),
    ("a.wav", {"subtype": "PCM_U8"}),
    ("a.wav", {"subtype": "ULAW"}),
    ("a.wav", {"format": "RF64"}),
    ("a.w64", {}),
    ("a.aiff", {}),
    ("a.aiff", {"subtype": "PCM_24"}),
    ("a.caf", {}),
]


class ShortReadStream(io.BytesIO):
    def read1(self, size):
        return super().read1(min(size, 777))


def write_audio(path, samples=NOISE, **options):
    soundfile.write(path, samples / 2**15, RATE, **options)
    return path


def open_pipe(path):
    return PipedRecording(ShortReadStream(path.read_bytes()))


@pytest.mark.parametrize(("name", "options"), FORMATS)
def test_samples_after_stale_header_are_read_with_warning(tmp_path, name, options):
    path = tmp_path / name
    stale = write_audio(path, NOISE[:RATE], **options).read_bytes()
    expected, _ = read_all(write_audio(path, **options), RATE)
    path.write_bytes(stale + path.read_bytes()[len(stale) :])
    samples, end = read_all(path, RATE)
    np.testing.assert_array_equal(samples, expected)
    assert "header was never finalised" in end.notes[0]
    assert probe_recording(path) == (RATE, pytest.approx(3))
    if name != "a.caf":  # which FFmpeg cannot read without seeking
        assert "header" in read_all(open_pipe(path), RATE)[1].notes[0]


def test_samples_resembling_flac_header_give_no_warning(tmp_path):
    samples = np.random.default_rng(0).integers(-(2**15), 2**15, 4 * 4096, np.int16)  # verbatim
    samples[-100:-97] = np.frombuffer(b"\xff\xf8\xc5\x08\x04\x00", ">i2")
    assert (
        b"\xff\xf8\xc5\x08\x04" in (path := write_audio(tmp_path / "a.flac", samples)).read_bytes()
    )
    assert read_all(path, RATE)[1].notes == ()


def test_flac_frames_beyond_declared_length_are_read(tmp_path):
    data = bytearray(write_audio(path := tmp_path / "a.flac", np.tile(NOISE, 12)).read_bytes())
    assert read_all(path, RATE)[1].notes == ()
    for declared in (RATE, 35 * RATE):
        data[22:26] = struct.pack(">I", declared)
        path.write_bytes(data)
        samples, end = read_all(path, RATE)
        np.testing.assert_array_equal(samples, np.tile(NOISE, 12) / 2**15)
        assert (len(end.notes), probe_recording(path).seconds) == (1, pytest.approx(36))


@pytest.mark.parametrize(("extra", "is_complete"), [(44, True), (36, True), (4000, False)])
def test_chunk_size_including_header_gives_no_warning(tmp_path, extra, is_complete):
    data = bytearray(write_audio(path := tmp_path / "a.wav").read_bytes())
    data[4:8], data[40:44] = (struct.pack("<I", NOISE.nbytes + extra + n) for n in (36, 0))
    path.write_bytes(data)
    for recording in (path, open_pipe(path)):
        samples, end = read_all(recording, RATE)
        np.testing.assert_array_equal(samples, NOISE / 2**15)
        assert (end.notes == ()) == is_complete


@pytest.mark.parametrize("subtype", ["PCM_16", "FLOAT", "ULAW"])
@pytest.mark.parametrize("name", [b"wamd", b"iXML", b"_PMX", b"ID3\x03", b"\0guan"])
def test_trailing_metadata_is_not_decoded(tmp_path, subtype, name):
    expected, _ = read_all(path := write_audio(tmp_path / "a.wav", subtype=subtype), RATE)
    path.write_bytes(path.read_bytes() + name + struct.pack("<I", 9000) + b"<a>text</a>" * 818)
    for recording in (path, open_pipe(path)):
        samples, end = read_all(recording, RATE)
        np.testing.assert_array_equal(samples, expected)
        assert end.notes == ()


@pytest.mark.parametrize(
    ("name", "codec", "video"),
    [
        ("a.mp3", "libmp3lame", None),
        ("a.opus", "libopus", None),
        ("a.mka", "aac", None),
        ("a.mkv", "aac", (0, 8)),
        ("a.mp4", "aac", (0, 8)),
        ("a.avi", "mp2", (0, 8)),
        ("a.wv", "wavpack", None),
        ("a.caf", "pcm_s16le", None),
    ],
)
def test_truncated_container_gives_warning(tmp_path, name, codec, video):
    options = {"movflags": "faststart"} if name == "a.mp4" else None
    parts = [(0, np.tile(NOISE, 6) / 2**15)]
    path = encode_media(tmp_path / name, codec, parts, 48000, video=video, options=options)
    assert read_all(path, RATE)[1].notes == ()
    os.truncate(path, path.stat().st_size * 2 // 3)
    assert "truncated" in read_all(path, RATE)[1].notes[0]


def test_missing_page_preserves_times_and_gives_warning(tmp_path):
    path = encode_media(tmp_path / "a.opus", "libopus", [(0, make_tone(6, 48000))], 48000)
    pages = path.read_bytes().split(b"OggS")
    path.write_bytes(b"OggS".join(pages[:5] + pages[6:]))
    samples, end = read_all(path, RATE)
    np.testing.assert_allclose(find_loud_spans(samples, RATE), [[0, 2], [3, 6]], atol=0.05)
    assert "missing, first for 1 s at 2.0 s" in end.notes[0]


@pytest.mark.parametrize("length", [512, 8192])
def test_decoding_continues_after_damage(tmp_path, length):
    path = encode_media(tmp_path / "a.aac", "aac", [(0, np.tile(NOISE, 10) / 2**15)], 48000)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2] + bytes(length) + data[len(data) // 2 + length :])
    _, end = read_all(path, RATE)
    assert end.seconds == pytest.approx(10 * (1 - length / len(data)), abs=0.15)
    assert "damaged" in end.notes[0]


@pytest.mark.parametrize("has_video", [False, True])
def test_transport_stream_discontinuity_gives_warning(tmp_path, has_video):
    path, data = tmp_path / "a.ts", b""
    for start in (1, 600):
        video = (start, start + 3) if has_video else None
        data += encode_media(
            path, "mp2", [(start, make_tone(3, 32000))], 32000, video=video
        ).read_bytes()
    path.write_bytes(data)
    _, end = read_all(path, RATE)
    assert [end.seconds, probe_recording(path).seconds] == pytest.approx([6, 6], abs=0.1)
    assert "clock jumps" in end.notes[0]


def test_transport_stream_audio_gaps_during_video_preserve_times(tmp_path):
    parts = [(12, make_tone(2, 32000)), (30, make_tone(2, 32000))]
    path = encode_media(tmp_path / "a.ts", "mp2", parts, 32000, video=(0, 32))
    assert probe_recording(path) == (32000, pytest.approx(32, abs=0.1))
    spans = find_loud_spans(read_all(path, RATE)[0], RATE)
    np.testing.assert_allclose(spans[[0, -1], [0, 1]], [12, 32], atol=0.1)


@pytest.mark.parametrize("name", ["list.mp3", "list.wav", "list.m3u8"])
@pytest.mark.parametrize(
    "text",
    ["ffconcat version 1.0\nfile x.ts\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nx.ts\n"],
)
def test_playlist_raises_audio_error(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    encode_media(tmp_path / "x.ts", "mp2", [(0, make_tone(1, 32000))], 32000)
    (path := tmp_path / name).write_text(text)
    for recording in (path, open_pipe(path)):
        with pytest.raises(AudioError, match="not audio"):
            read_all(recording, RATE)


@pytest.mark.skipif(os.name == "nt", reason="Windows forbids the name")
def test_file_name_is_not_parsed_as_protocol(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_audio(tmp_path / "a.mp3", NOISE[:RATE]).rename("file:a.mp3")
    write_audio(tmp_path / "a.mp3")
    assert read_all("file:a.mp3", RATE)[1].seconds == 1
