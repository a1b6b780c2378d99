import sys
from pathlib import Path

import numpy as np
import pytest

from aedfast._serialization import arrays


def read_resident_bytes():
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) * 1024


@pytest.fixture
def npy_path(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "MIN_EVICTED_BYTES", 1000)
    np.save(tmp_path / "rows.npy", np.ones(2**22))
    return tmp_path / "rows.npy"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_eviction_frees_pages_and_keeps_values(npy_path):
    rows = np.asarray(np.load(npy_path, mmap_mode="r"))
    total, before = rows.sum(), read_resident_bytes()
    arrays.evict_mapped_pages([rows[5:9], np.ones(3)])
    assert before - read_resident_bytes() > rows.nbytes / 2
    assert rows.sum() == total


def test_eviction_keeps_changes_to_private_map(npy_path):
    rows = np.load(npy_path, mmap_mode="c")
    rows[7] = 5
    arrays.evict_mapped_pages([rows])
    assert rows[7] == 5
