import os
import struct
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pytest
import soundfile

MEMORY_LIMITED_SCRIPT = """
import resource, sys
from pathlib import Path
import av, clevercsv, ftfy, python_calamine, soundfile
from aedfast.exceptions import AedfastError
from aedfast.audio.reader import read_blocks
from aedfast.labels.parser import TableOptions, read_entries

used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 250_000_000,) * 2)
for path in map(Path, sys.argv[1:]):
    try:
        if path.suffix == ".wav":
            print(sum(len(block) for block, _ in read_blocks(path, 16000)), "samples")
        else:
            print(len(read_entries(path, TableOptions())), "entries")
    except AedfastError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory in Linux's way")
def test_oversized_input_raises_within_memory_limit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bytes.csv").touch()
    os.truncate("bytes.csv", 500_000_001)
    (tmp_path / "rows.csv").write_text("file,label\n" + "a\n" * 10_000_001)
    header = ",".join(["file", *(f"c{n}x" for n in range(10_000))])
    (tmp_path / "ragged.csv").write_text(header + "\na.wav,1" * 10_001)
    for name, cell in [("far.xlsx", "XFD1048576"), ("sparse.xlsx", "CA1000000")]:
        book = openpyxl.Workbook()
        book.active["A1"] = book.active[cell] = "file"
        book.save(name)
    with zipfile.ZipFile("packed.xlsx", "w") as packed:
        packed.writestr("xl/worksheets/sheet1.xml", "")
        packed.infolist()[0].file_size = 2_100_000_000
    for name, position, fields in [
        ("rate.wav", 24, struct.pack("<I", 2**31 - 1)),
        ("channels.wav", 22, struct.pack("<HIIH", 30000, 16000, 0, 60000)),
        ("length.wav", 40, struct.pack("<I", 2**32 - 99)),
    ]:
        soundfile.write(name, np.zeros(60000), 16000)
        with (tmp_path / name).open("r+b") as file:
            file.seek(position)
            file.write(fields)
    expected = {
        "bytes.csv": "over 500,000,000 bytes",
        "rows.csv": "over 10,000,000 rows",
        "ragged.csv": "over 100,000,000 cells",
        "far.xlsx": "limit",
        "sparse.xlsx": "limit",
        "packed.xlsx": "over 2,000,000,000 unpacked bytes",
        "rate.wav": "2,000,000 Hz",
        "channels.wav": "the limit is 256",
        "length.wav": "60000 samples",
    }
    lines = subprocess.check_output(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *expected], text=True
    )
    for cause, line in zip(expected.values(), lines.splitlines(), strict=True):
        assert cause in line
