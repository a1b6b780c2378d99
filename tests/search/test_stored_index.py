"""An index of each format still opens, returns its stored matches, and can be updated.

``python -m tests.search.test_stored_index`` writes the newest format's directory. Never rewrite
the directory of a format that has been released.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import aedfast
from aedfast.search import store
from tests.search.helpers import write_recording
from tests.sounds import make_tagged_set
from tests.test_stored_models import PROBE, compute_bands

FIXTURES = Path(__file__).parents[1] / "indexes"


def write_archive(directory):
    return [
        write_recording(directory / f"{i}.wav", recording)
        for i, recording in enumerate(make_tagged_set(12)[0])
    ]


def run_searches(index):
    inside, outside = ("0.wav", 1, 2), (PROBE, 1.8, 2.8)
    searches = index.search([inside], n=3), index.search([outside, outside], [inside], n=3)
    return [[Path(path).name, *rest] for matches in searches for path, *rest in matches]


@pytest.mark.parametrize(
    "directory", sorted(FIXTURES.iterdir()), ids=lambda directory: directory.name
)
def test_stored_index_returns_stored_matches_and_accepts_new_audio(directory, tmp_path):
    index = aedfast.Index(
        shutil.copytree(directory / "a.idx", tmp_path / "a.idx"), features=compute_bands
    )
    stored = json.loads((directory / "matches.json").read_text("utf-8"))
    assert [match[:3] for match in run_searches(index)] == [match[:3] for match in stored]
    assert [match[3] for match in run_searches(index)] == pytest.approx(
        [match[3] for match in stored], abs=0.02
    )

    before = index.vectors(["0.wav"])[0]
    after = index.add(write_archive(tmp_path / "new")[0]).vectors([tmp_path / "new/0.wav"])[0]
    assert np.mean(before == after) > 0.99
    np.testing.assert_array_equal(index.vectors([index.recordings()[0].path])[0], before)


if __name__ == "__main__":
    directory = FIXTURES / str(store.VERSION)
    shutil.rmtree(directory, ignore_errors=True)
    with tempfile.TemporaryDirectory() as temporary:
        audio = write_archive(Path(temporary, "audio"))
        built = aedfast.Index.build(audio, Path(temporary, "a.idx"), features=compute_bands)
        shutil.copytree(
            built.path, directory / "a.idx", ignore=shutil.ignore_patterns(store.LOCK_FILE)
        )
        (directory / "matches.json").write_text(json.dumps(run_searches(built)) + "\n", "utf-8")
