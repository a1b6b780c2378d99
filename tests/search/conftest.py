import shutil
from typing import NamedTuple

import pytest

import aedfast
from tests.search.helpers import write_recording
from tests.sounds import make_tagged_set


class Collection(NamedTuple):
    directory: object
    paths: list
    events: list
    index: aedfast.Index


@pytest.fixture(scope="session")
def collection(tmp_path_factory):
    """24 recordings of 8 s in two directories, and their index. Do not write to them."""
    directory = tmp_path_factory.mktemp("collection")
    recordings, _, events = make_tagged_set(24, seconds=8)
    paths = [
        write_recording(directory / f"audio/{'ab'[index // 12]}/{index:02}.wav", recording)
        for index, recording in enumerate(recordings)
    ]
    return Collection(
        directory, paths, events, aedfast.Index.build(directory / "audio", directory / "a.idx")
    )


@pytest.fixture
def copied(collection, tmp_path, monkeypatch):
    """Work in a new directory with copies of ``audio`` and ``a.idx``, and return that index."""
    monkeypatch.chdir(shutil.copytree(collection.directory, tmp_path / "here"))
    return aedfast.Index("a.idx").add("audio")  # stores the copy as its root
