from pathlib import Path

import pytest

from aedfast.audio.discovery import find_audio
from aedfast.exceptions import InputError


@pytest.fixture(autouse=True)
def card_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["north/a.WAV", "north/._a.WAV", "north/é b.mp3", "north/log.txt", "south/a.WAV"]:
        path = Path("card", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


@pytest.mark.parametrize(
    ("inputs", "names"),
    [
        ("card", ["north/a.WAV", "north/é b.mp3", "south/a.WAV"]),
        ("card/south", ["a.WAV"]),
        ("card/south/a.WAV", ["a.WAV"]),
        (["card/south", "card/north/a.WAV"], ["south/a.WAV", "north/a.WAV"]),
        (["card/south", "card/north/../south/a.WAV"], ["a.WAV"]),
        (["card/south", "card/south/gone.wav"], ["a.WAV", "gone.wav"]),
    ],
)
def test_names_are_relative_to_common_directory(inputs, names):
    assert [file.name for file in find_audio(inputs)] == names


def test_symlinks_are_followed_without_cycles():
    Path("card/south/more").symlink_to("../north")
    Path("card/south/again").symlink_to(".")
    assert [name for name, _ in find_audio("card/south")] == ["a.WAV", "more/a.WAV", "more/é b.mp3"]


def test_no_recordings_raises_input_error():
    Path("empty").mkdir()
    with pytest.raises(InputError, match="no audio or video files in empty"):
        find_audio("empty")
    with pytest.raises(InputError, match="no such file or directory: typo"):
        find_audio("typo")


def test_self_referencing_symlink_is_listed_once(tmp_path):
    (directory := tmp_path / "links").mkdir()
    (directory / "a.wav").touch()
    for name in ("loop", "loop.wav"):
        (directory / name).symlink_to(name)
    assert [file.name for file in find_audio(directory)] == ["a.wav", "loop.wav"]


def test_proprietary_formats_are_counted_in_one_warning(tmp_path):
    (directory := tmp_path / "sd").mkdir()
    for name in ("a.wav", "b.w4v", "c.W4V", "d.sud", "notes.txt"):
        (directory / name).touch()
    with pytest.warns(UserWarning, match=r"3 of the files.*\(2 \.w4v, 1 \.sud\)") as caught:
        assert [file.name for file in find_audio([directory, directory])] == ["a.wav"]
    assert len(caught) == 1
