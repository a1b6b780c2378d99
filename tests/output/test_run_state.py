import os
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from aedfast.exceptions import InputError
from aedfast.output.run_state import Codec, get_state_path, open_run_state

OUTPUT, MODEL = Path("out?#%41.csv"), Path("model")
PATHS = [Path(name) for name in "abc"]


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in [MODEL, *PATHS]:
        path.write_text(path.name * 30)


def run_job(*, resume=True, settings=1, file_settings=None, keep_results=True, interrupt_at=None):
    """Check the results of one run, and return the indices that had to be computed."""
    computed = []

    def compute_results(indices):
        for index in indices:
            if index == interrupt_at:
                raise KeyboardInterrupt
            computed.append(index)
            yield PATHS[index].read_bytes()

    with open_run_state(OUTPUT, "tag", [OUTPUT]) as state:
        journal = state.journal
        journal.start_run(MODEL, settings, resume=resume)
        results = [
            *journal.iter_results(PATHS, compute_results, Codec(bytes, bytes), file_settings)
        ]
        journal.mark_complete(keep_results=keep_results)
    assert results == [path.read_bytes() for path in PATHS]
    return computed


def test_truncated_or_corrupted_database_never_gives_wrong_results():
    run_job()
    path = get_state_path(OUTPUT)
    original = path.read_bytes()
    # The header, the end of each page, where SQLite puts rows, and a sample of the rest.
    offsets = [*range(0, 110, 3), *range(3700, 4096, 7), *range(len(original) - 330, len(original))]
    offsets += np.random.default_rng(0).integers(len(original), size=30).tolist()
    recomputed_counts = set()
    for offset in offsets:
        corrupted = bytearray(original)
        corrupted[offset] ^= 1
        for data in (original[:offset], corrupted):
            path.write_bytes(data)
            recomputed_counts.add(len(run_job()))
            assert run_job() == []
    assert recomputed_counts >= {0, 1, 3}


def test_omitting_resume_keeps_interrupted_results():
    for settings, interrupt_at in [(1, 2), (2, 1), (1, 0)]:
        with pytest.raises(KeyboardInterrupt):
            run_job(resume=False, settings=settings, interrupt_at=interrupt_at)
    assert run_job() == [2]


def test_repeated_runs_do_not_accumulate_results():
    run_job()
    assert run_job(resume=False) == [0, 1, 2]
    with closing(sqlite3.connect(get_state_path(OUTPUT))) as database:
        assert database.execute("SELECT count(*) FROM results").fetchone() == (3,)
    run_job(keep_results=False)
    assert list(Path().glob(".*")) == []


def test_changed_file_settings_invalidate_result():
    run_job(file_settings=[[], [(0, 1)], []])
    assert run_job(file_settings=[[], [(0, 2)], []]) == [1]


def test_file_with_same_name_size_and_mtime_is_recomputed():
    for content in (b"1", b"2"):
        PATHS[1].write_bytes(content * 2**20)
        os.utime(PATHS[1], (0, 0))
        assert 1 in run_job()
    assert run_job() == []


def test_concurrent_run_raises_input_error():
    with open_run_state(OUTPUT, "tag"), pytest.raises(InputError, match="another run"):
        run_job()


def test_refused_run_keeps_journal_of_another_format():
    OUTPUT.write_text("verdicts")
    get_state_path(OUTPUT).write_text("a review's examples")
    with pytest.raises(InputError, match="--overwrite"):
        run_job()
    assert get_state_path(OUTPUT).read_text() == "a review's examples"


def test_edit_during_run_is_kept():
    with (
        open_run_state(OUTPUT, "tag", [OUTPUT]) as state,
        pytest.raises(InputError, match="--overwrite"),
        state.write_file(OUTPUT),
    ):
        OUTPUT.write_text("edited")
    assert OUTPUT.read_text() == "edited"
