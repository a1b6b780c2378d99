import errno
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import aedfast
from aedfast.features import reading
from aedfast.search import store, updating
from tests.search.helpers import get_change_counts, read_index_contents, write_recording
from tests.sounds import RATE, make_scene


def test_vectors_are_bitwise_identical_for_any_thread_count_and_block_size(
    collection, tmp_path, monkeypatch
):
    monkeypatch.setattr(reading, "READ_BLOCK_SAMPLES", 9001)
    index = aedfast.Index.build(collection.directory / "audio", tmp_path / "b.idx", n_threads=1)
    assert read_index_contents(index) == read_index_contents(collection.index)
    assert [recording.path for recording in index.recordings()] == collection.paths


def test_update_adds_replaces_and_drops(copied):
    before = read_index_contents(copied)
    assert get_change_counts(aedfast.Index.build("audio", "a.idx")) == {"unchanged": 24}
    shutil.copy("audio/a/01.wav", "audio/new.wav")
    status = Path("audio/a/00.wav").stat()
    shutil.copy("audio/a/02.wav", "audio/a/00.wav")  # with the same size and mtime
    os.utime("audio/a/00.wav", ns=(status.st_atime_ns, status.st_mtime_ns))
    Path("audio/b/12.wav").unlink()
    index = aedfast.Index.build("audio", "a.idx")
    assert get_change_counts(index) == {"added": 1, "replaced": 1, "dropped": 1, "unchanged": 22}
    del before["b/12.wav"]
    expected = before | {"new.wav": before["a/01.wav"], "a/00.wav": before["a/02.wav"]}
    assert read_index_contents(index) == read_index_contents(copied) == expected


def test_compaction_keeps_an_older_ranking_valid(copied):
    before, ranking = read_index_contents(copied), copied.rank([("a/00.wav", 0, 8)])
    expected = ranking.find_best(20)
    shutil.rmtree("audio/a")
    assert read_index_contents(aedfast.Index.build("audio", "a.idx")) == dict(
        [*before.items()][12:]
    )
    assert [path.stat().st_size for path in Path("a.idx").glob("*.bin")] == [12 * 17 * 128]
    assert ranking.find_best(20) == expected


def test_missing_files_outside_the_inputs_are_kept(copied):
    before = read_index_contents(copied)
    shutil.rmtree("audio/b")
    assert read_index_contents(aedfast.Index.build("audio/a", "a.idx")) == before
    copied.add("audio")
    assert read_index_contents(copied) == before


def test_adding_a_sibling_directory_moves_the_root_to_the_common_parent(copied):
    before = read_index_contents(copied)
    copied.add(write_recording("more/00.wav", make_scene(3, [])))
    assert copied.root == Path.cwd()
    assert [*read_index_contents(copied)] == [*(f"audio/{name}" for name in before), "more/00.wav"]
    assert [*read_index_contents(copied).values()][:-1] == [*before.values()]


def test_a_moved_archive_is_not_analysed_again(copied):
    before = read_index_contents(copied)
    os.renames("audio", "disk/sound")
    relocated = aedfast.Index("a.idx", audio="disk/sound")
    assert all(Path(match.path).exists() for match in relocated.search(["disk/sound/a/00.wav"]))
    assert get_change_counts(aedfast.Index.build("disk/sound", "a.idx")) == {"moved": 24}
    assert (read_index_contents(copied), copied.root) == (before, Path("disk/sound").absolute())


def test_an_index_finds_its_audio_whether_it_moves_with_it_or_alone(collection, tmp_path):
    copy = shutil.copytree(collection.directory, tmp_path / "copy")
    assert aedfast.Index(copy / "a.idx").root == copy / "audio"
    assert (
        aedfast.Index(shutil.move(copy / "a.idx", tmp_path)).root == collection.directory / "audio"
    )


def test_an_unreadable_file_fails_alone_and_keeps_its_vectors(copied):
    Path("audio/a/00.wav").write_text("not audio")
    write_recording("audio/good.wav", make_scene(0.001, []))
    with pytest.warns(aedfast.AedfastWarning, match="left out of the index: audio/a/00.wav"):
        index = aedfast.Index.build("audio", "a.idx")
    assert get_change_counts(index) == {"added": 1, "failed": 1, "unchanged": 23}
    assert (index.find("a/00.wav").seconds, index.find("good.wav").seconds) == (8, 0.001)


KILLED_BUILD_SCRIPT = """
import os, sys, aedfast
from aedfast.search import store, updating
updating.COMMIT_SECONDS, append, calls = 0, store._append_durably, []
def append_then_exit(path, parts):
    append(path, parts)
    if calls.append(1) or len(calls) == 5:
        os._exit(9)
store._append_durably = append_then_exit
aedfast.Index.build(*sys.argv[1:])
"""


def test_killed_build_resumes(collection, tmp_path):
    arguments = collection.directory / "audio", tmp_path / "b.idx"
    assert subprocess.run([sys.executable, "-c", KILLED_BUILD_SCRIPT, *arguments]).returncode == 9
    assert len(aedfast.Index(arguments[1]).search(collection.paths[:1], per_recording=1)) == 4
    index = aedfast.Index.build(*arguments)
    assert get_change_counts(index) == {"added": 20, "unchanged": 4}
    assert read_index_contents(index) == read_index_contents(collection.index)


def test_a_full_disk_loses_nothing(copied, monkeypatch):
    before = read_index_contents(copied)
    shutil.copy("audio/a/01.wav", "audio/a/00.wav")

    def fail_with_full_disk(path, parts):
        with path.open("ab") as file:
            file.write(b"half a row")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(store, "_append_durably", fail_with_full_disk)
        with pytest.raises(OSError, match="No space"):
            copied.add("audio")
    assert read_index_contents(copied) == before
    assert read_index_contents(copied.add("audio")) == before | {"a/00.wav": before["a/01.wav"]}


def test_index_is_searchable_but_locked_during_an_update(copied, monkeypatch):
    monkeypatch.setattr(updating, "COMMIT_SECONDS", 0)
    shutil.copytree("audio/a", "audio/c")
    match_counts = []

    def search_and_write(stage, done, total):
        match_counts.append(len(copied.search([("a/00.wav", 0, 8)], n=99, per_recording=1)))
        with pytest.raises(aedfast.InputError, match="another run is writing"):
            copied.add("audio")

    aedfast.Index.build("audio", "a.idx", progress=search_and_write)
    assert sorted(set(match_counts)) == [*range(24, 36)]


def test_channel_is_fixed_at_creation(tmp_path):
    left, right = (make_scene(6, [(2, 4, name)])[0] for name in ("hum", "tick"))
    stereo = write_recording(tmp_path / "audio/a.wav", (np.column_stack([left, right]), RATE))
    index = aedfast.Index.build(aedfast.AudioPath(stereo, channel=2), tmp_path / "a.idx")
    index.add(shutil.copy(stereo, tmp_path / "audio/b.wav"))
    mono, *indexed = index.vectors(
        [write_recording(tmp_path / "right.wav", (right, RATE)), stereo, "b.wav"]
    )
    np.testing.assert_array_equal(indexed, [mono, mono])
    with pytest.raises(aedfast.InputError, match="made with channel=2, which cannot change"):
        index.add(aedfast.AudioPath(stereo, channel=1))


def test_occupied_directory_or_invalid_option_raises_input_error(copied):
    Path("models").mkdir()
    Path("models/features.aed").write_text("a user's file")
    for path, options, message in (
        ("models", {}, "models is in use"),
        ("audio", {}, "audio is in use and is not an index"),
        ("audio/a/00.wav", {}, "is in use"),
        ("a.idx", {"sample_rate": 16000}, "made with sample_rate=8000"),
        ("b.idx", {"n_words": 8}, "n_words does not apply"),
    ):
        with pytest.raises(aedfast.InputError, match=message):
            aedfast.Index.build("audio", path, **options)
    assert not Path("b.idx").exists()
    assert sorted(path.name for path in Path("audio").iterdir()) == ["a", "b"]
    with pytest.raises(aedfast.InputError, match="audio is not an index"):
        aedfast.Index("audio")


def test_an_absent_sibling_of_the_given_directories_is_kept(copied):
    before = read_index_contents(copied)
    write_recording("audio/c/new.wav", make_scene(3, []))
    Path("audio/b").rename("away")
    index = aedfast.Index.build(["audio/a", "audio/c"], "a.idx")
    assert get_change_counts(index) == {"added": 1, "unchanged": 12}
    assert before.items() < read_index_contents(index).items()
    assert get_change_counts(aedfast.Index.build(["audio/a/00.wav"], "a.idx")) == {"unchanged": 1}


@pytest.mark.parametrize("make_stub", [Path.mkdir, lambda path: path.symlink_to("nowhere")])
def test_an_empty_mount_point_or_a_dangling_link_drops_nothing(copied, make_stub):
    before = read_index_contents(copied)
    shutil.rmtree("audio/b")
    make_stub(Path("audio/b"))
    Path("audio/a/00.wav").unlink()
    Path("audio/a/00.wav").symlink_to("nowhere.wav")
    index = aedfast.Index.build("audio", "a.idx", on_error=lambda *_: None)
    assert read_index_contents(index) == before
    assert sum("kept, since" in note for note in index.changes.notes) == 12


def test_a_file_has_one_entry_through_any_symbolic_link(copied):
    names = [*read_index_contents(copied)]
    Path("link").symlink_to("audio")
    assert get_change_counts(aedfast.Index.build("link", "a.idx")) == {"unchanged": 24}
    write_recording("audio/new.wav", make_scene(3, []))
    Path("audio/b/12.wav").unlink()
    Path("audio/same.wav").symlink_to("a/00.wav")
    index = aedfast.Index.build("link", "a.idx")
    assert get_change_counts(index) == {"added": 1, "dropped": 1, "unchanged": 23}
    assert [*read_index_contents(index)] == [*names[:12], *names[13:], "new.wav"]
    assert index.changes.notes == ("link/same.wav: it is the same file as link/a/00.wav",)


def test_an_index_beside_another_archive_with_equal_names_keeps_its_own(collection, tmp_path):
    for number, recording in enumerate(collection.index.recordings()):
        write_recording(tmp_path / "audio" / recording.name, make_scene(8, [], seed=100 + number))
    index = aedfast.Index(shutil.copytree(collection.index.path, tmp_path / "a.idx"))
    assert index.root == collection.index.root


def test_ultrasound_warns_on_adding_and_raises_as_an_example(copied):
    times = np.arange(96_000) / 96_000
    noise = 0.003 * np.random.default_rng(0).standard_normal(len(times))
    for name, frequency in (("bat", 40_000), ("bird", 3000)):
        call = 0.2 * np.sin(2 * np.pi * frequency * times) * (times % 0.2 < 0.02)
        write_recording(f"audio/{name}.wav", (call + noise, 96_000))
    with pytest.warns(aedfast.AedfastWarning, match="above 4,000 Hz in .*bat.wav.* 96,000 Hz"):
        copied.add("audio")
    for example in ("audio/bat.wav", ("bat.wav", 0.1, 0.7), shutil.copy("audio/bat.wav", "x.wav")):
        with pytest.raises(aedfast.InputError, match="above the index's band"):
            copied.search([example])
    assert copied.search(["audio/bird.wav"])[0].path.endswith("bird.wav")


def zero_vectors(start_row, stop_row):
    with Path("a.idx/vectors-0.bin").open("r+b") as file:
        file.seek(128 * start_row)
        file.write(bytes(128 * (stop_row - start_row)))


def replace_features():
    other = aedfast.Index.build("audio/a/00.wav", "b.idx")
    shutil.copy(other.path / "features.aed", "a.idx")


def test_a_large_index_is_sampled_on_opening_and_fully_verified_on_updating(copied, monkeypatch):
    monkeypatch.setattr(store, "CHUNK_ROWS", 4)
    index = aedfast.Index.build("audio", "b.idx")
    shutil.rmtree("a.idx")
    index.path.rename("a.idx")
    zero_vectors(4, 5)
    with pytest.raises(aedfast.ModelFileError, match="wrong checksum at row 4"):
        aedfast.Index("a.idx").add("audio")
    zero_vectors(200, 210)
    with pytest.raises(aedfast.ModelFileError, match="wrong checksum"):
        aedfast.Index("a.idx")


def execute_sql(statement):
    with closing(sqlite3.connect("a.idx/recordings.sqlite")) as connection, connection:
        connection.execute(statement)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: os.truncate("a.idx/vectors-0.bin", 1000), "missing or truncated"),
        (lambda: Path("a.idx/recordings.sqlite").write_text("text" * 99), "is damaged"),
        (lambda: execute_sql("DROP TABLE recordings"), "is damaged"),
        (lambda: execute_sql("UPDATE recordings SET n_rows = 99"), "rows overlap"),
        (lambda: execute_sql("UPDATE recordings SET n_rows = -1"), "rows overlap"),
        (lambda: execute_sql("DELETE FROM settings WHERE name = 'root'"), "is damaged"),
        (lambda: execute_sql("PRAGMA user_version = 3"), "has format 3.*upgrade aedfast"),
        (lambda: os.truncate("a.idx/features.aed", 1000), "features.aed is damaged"),
        (lambda: zero_vectors(204, 408), "wrong checksum"),
        (lambda: zero_vectors(100, 101), "wrong checksum"),
        (replace_features, "features.aed is damaged"),
    ],
)
def test_damaged_index_raises_error_with_cause(copied, damage, message):
    damage()
    with pytest.raises(aedfast.ModelFileError, match=message):
        aedfast.Index("a.idx")
