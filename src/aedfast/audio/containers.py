"""Parsing of container headers, to detect truncated files and stale sizes.

Decoders either trust a stale header and read part of the file, or correct it without a warning.
"""

import os
import re
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aedfast.audio.source import STALE_HEADER_WARNING, TRUNCATED_WARNING

SMALL_FILE_BYTES = 2**17  # a file up to this size is read with its header, in one system call
TRAILER_BYTES = 2**12  # after the declared samples; enough to tell audio from metadata
# Without O_NONBLOCK, opening a pipe waits for a writer.
OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
_HEADER_BYTES = 2**13
_MAX_CHUNKS = 1000
_SIZE_TOLERANCE_BYTES = 16  # writers disagree by a few bytes on what a size includes
_MAX_OGG_PAGE_BYTES = 2**16
# A tag, or the ID and size of a chunk under 16 MB, after any padding. In W64 the ID continues as
# a GUID. A second RIFF chunk contains more audio.
_METADATA_PATTERN = re.compile(
    rb"\0{0,7}(ID3[\2-\4]|TAG[ -~\0]{27}|APETAGEX|(?!RIFF)[\w ]{4}(...[\0\x11]|\0...))",
    re.DOTALL,
)
_CANONICAL_WAV_PATTERN = re.compile(rb"RIFF....WAVEfmt \x10\0\0\0.{16}data(....)", re.DOTALL)
_FLAC_FRAME_PATTERN = re.compile(rb"\xff\xf8..([\0-\x7f]|[\xc0-\xfd][\x80-\xbf]+)", re.DOTALL)

type ByteReader = Callable[[int, int], bytes]
"""Returns the bytes at (offset, size), or fewer at the end of the input."""


class _ChunkLayout(NamedTuple):
    first_offset: int
    header: struct.Struct  # a chunk's ID and size
    alignment: int = 2
    audio_id: bytes = b"data"
    audio_prefix_bytes: int = 0  # in the audio chunk, before the samples
    size_includes_header: bool = False


_RIFF_LAYOUT = _ChunkLayout(12, struct.Struct("<4sI"))
_CHUNK_LAYOUTS = {
    **dict.fromkeys([b"RIFF", b"RF64", b"BW64"], _RIFF_LAYOUT),
    b"RIFX": _ChunkLayout(12, struct.Struct(">4sI")),
    b"FORM": _ChunkLayout(12, struct.Struct(">4sI"), audio_id=b"SSND", audio_prefix_bytes=8),
    b"riff": _ChunkLayout(40, struct.Struct("<4s12xQ"), 8, size_includes_header=True),
    b"caff": _ChunkLayout(8, struct.Struct(">4sQ"), 1, audio_prefix_bytes=4),
}


class FileBytes:
    """Random access to an open file of ``size`` bytes, whose first bytes are cached in ``head``."""

    def __init__(self, descriptor: int, size: int, head: bytes | None = None) -> None:
        self.descriptor, self.size = descriptor, size
        if head is None:
            head = os.read(descriptor, size if size <= SMALL_FILE_BYTES else _HEADER_BYTES)
        self.head = head

    def read(self, offset: int, size: int) -> bytes:
        if offset >= self.size or min(offset + size, self.size) <= len(self.head):
            return self.head[offset : offset + size]
        os.lseek(self.descriptor, offset, os.SEEK_SET)
        return os.read(self.descriptor, size)

    def read_array(self, offset: int, size: int) -> NDArray[np.uint8]:
        if self.size <= len(self.head):
            return np.frombuffer(self.read(offset, size), np.uint8)
        array = np.empty(size, np.uint8)
        os.lseek(self.descriptor, offset, os.SEEK_SET)
        return array[: os.readinto(self.descriptor, array.data)]

    def read_tail(self, size: int) -> bytes:
        return self.read(max(0, self.size - size), size)


class AudioChunk(NamedTuple):
    """The byte range of the samples. ``wav_format`` is a little-endian WAV's ``fmt`` chunk."""

    start: int
    stop: int
    wav_format: bytes
    warnings: tuple[str, ...] = ()


def iter_chunks(read: ByteReader) -> Iterator[tuple[bytes, int, int]]:
    """Yield the ID, offset and size of each chunk of a WAV, W64, AIFF or CAF file."""
    if not (layout := _CHUNK_LAYOUTS.get(read(0, 4))):
        return
    offset, rf64_size = layout.first_offset, None
    for _ in range(_MAX_CHUNKS):
        header = read(offset, layout.header.size)
        if len(header) < layout.header.size:
            break
        chunk_id, size = layout.header.unpack(header)
        offset += len(header)
        if layout.size_includes_header:
            size = max(0, size - len(header))
        if chunk_id == b"ds64":
            rf64_size = int.from_bytes(read(offset + 8, 8), "little")
        elif chunk_id == layout.audio_id and rf64_size is not None:
            size = rf64_size
        yield chunk_id, offset, size
        offset += size + -size % layout.alignment


def find_declared_chunk(read: ByteReader) -> AudioChunk | None:
    """Return the audio chunk as the header declares it, or None for another format."""
    if not (layout := _CHUNK_LAYOUTS.get(read(0, 4))):
        return None
    wav_format, prefix_bytes = b"", layout.audio_prefix_bytes
    for chunk_id, offset, size in iter_chunks(read):
        if chunk_id == layout.audio_id:
            return AudioChunk(offset + prefix_bytes, offset + max(size, prefix_bytes), wav_format)
        if chunk_id == b"fmt " and layout is _RIFF_LAYOUT:
            wav_format = read(offset, min(size, 40))
    return None


def find_audio_chunk(file: FileBytes) -> AudioChunk | None:
    """Return the audio chunk corrected to the file's contents, or None for another format."""
    if is_canonical_wav(file):
        return AudioChunk(44, file.size, file.head[20:36])
    chunk = find_declared_chunk(file.read)
    if chunk is None or chunk.stop == file.size:
        return chunk
    if chunk.stop > file.size:
        warnings = (TRUNCATED_WARNING,) if is_chunk_truncated(chunk, file.size) else ()
        return chunk._replace(stop=max(chunk.start, file.size), warnings=warnings)
    if is_audio_data(file.read(chunk.stop, TRAILER_BYTES)):
        return chunk._replace(stop=file.size, warnings=(STALE_HEADER_WARNING,))
    return chunk


def is_canonical_wav(file: FileBytes) -> bool:
    """Return whether a file is only the usual 44-byte WAV header and its samples."""
    match = _CANONICAL_WAV_PATTERN.match(file.head)
    return match is not None and int.from_bytes(match[1], "little") == file.size - 44


def has_placeholder_size(chunk: AudioChunk) -> bool:
    """Return whether the size is one that writers declare when they cannot seek back."""
    size = chunk.stop - chunk.start
    return size >= 2**62 or any(abs(size - value) < 8192 for value in (2**31, 2**32, 0x7F000000))


def is_chunk_truncated(chunk: AudioChunk, file_size: int) -> bool:
    """Return whether the file ends before its declared samples do."""
    missing_bytes = chunk.stop - file_size
    size_includes_header = missing_bytes in (chunk.start, chunk.start - 8)  # a common writer bug
    if missing_bytes <= _SIZE_TOLERANCE_BYTES or size_includes_header:
        return False
    return not has_placeholder_size(chunk)


def is_audio_data(trailer: bytes) -> bool:
    """Return whether the ``TRAILER_BYTES`` after the declared samples are more samples."""
    is_padding = len(trailer) < TRAILER_BYTES and not any(trailer)
    if is_padding or len(trailer) <= _SIZE_TOLERANCE_BYTES:
        return False
    return not _METADATA_PATTERN.match(trailer)


def has_extra_flac_frames(file: FileBytes) -> bool:
    """Return whether a FLAC file ends in frames beyond the length in its header."""
    head = file.head
    total_samples = int.from_bytes(head[21:26]) % 2**36
    if head[:4] != b"fLaC" or not total_samples:
        return False
    block_size, max_frame_bytes = int.from_bytes(head[10:12]), int.from_bytes(head[15:18])
    tail = file.read_tail(3 * (max_frame_bytes or 2**15) + 1024)
    numbers = set()
    for match in _FLAC_FRAME_PATTERN.finditer(tail):
        number, code_bytes = parse_flac_frame_number(match[1])
        header = tail[match.start() : match.start() + 16]
        if number * block_size < total_samples or _is_flac_header(header, code_bytes):
            numbers.add(number)
    # Two consecutive frame numbers do not occur by chance.
    return any(n - 1 in numbers and n * block_size >= total_samples for n in numbers)


def parse_flac_frame_number(code: bytes) -> tuple[int, int]:
    """Return a number that is coded as in UTF-8, and the length of its code in bytes."""
    leading_ones = 8 - (code[0] ^ 0xFF).bit_length()
    number = code[0] & 0x7F >> leading_ones
    for byte in code[1:leading_ones]:
        number = number << 6 | byte & 0x3F
    return number, max(leading_ones, 1)


def _is_flac_header(header: bytes, code_bytes: int) -> bool:
    """Verify the CRC-8, so that samples that resemble a frame header are rejected."""
    block_size_bytes = {6: 1, 7: 2}.get(header[2] >> 4, 0)
    rate_bytes = {12: 1, 13: 2, 14: 2}.get(header[2] & 15, 0)
    crc = 0
    for byte in header[: 5 + code_bytes + block_size_bytes + rate_bytes]:
        crc ^= byte
        for _ in range(8):
            crc = crc << 1 ^ (0x107 if crc & 0x80 else 0)
    return not crc and header[3] >> 4 <= 10 and not header[3] & 1


def is_container_truncated(file: FileBytes) -> bool:
    """Return whether an Ogg, AVI or Matroska file ends before its declared end."""
    head = file.head
    if head[:4] == b"OggS":
        tail = file.read_tail(_MAX_OGG_PAGE_BYTES)
        page = tail[tail.rfind(b"OggS\0") :]
        lacing = page[27 : 27 + page[26]] if len(page) > 27 else b""
        is_end_of_stream = lacing and page[5] & 4
        return not is_end_of_stream or len(page) < 27 + len(lacing) + sum(lacing)
    if head[8:12] == b"AVI ":
        return file.size + _SIZE_TOLERANCE_BYTES < int.from_bytes(head[4:8], "little") < 2**32 - 1
    if head[:4] == b"\x1aE\xdf\xa3":
        offset = head.find(b"\x18S\x80g") + 4  # of the Segment element's variable-length size
        if 4 <= offset < len(head):
            width = 9 - head[offset].bit_length()
            unknown_size = (1 << 7 * width) - 1
            declared_size = int.from_bytes(head[offset : offset + width]) & unknown_size
            return file.size - offset < declared_size < unknown_size
    return False
