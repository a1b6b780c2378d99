from typing import NamedTuple

import pytest

import aedfast
from aedfast.cli import main
from aedfast.review.history import ClassExamples
from aedfast.search.queries import QueryInterval
from tests.review.serving import serve_review
from tests.search.helpers import find_overlapping_label, write_recording
from tests.sounds import make_tagged_set

LABEL = '=<b id="odd">chirp, schön'


class Survey(NamedTuple):
    """``events`` maps each recording's name in the index to its true events."""

    index: aedfast.Index
    events: dict
    start: ClassExamples

    def get_true_label(self, clip):
        """Return the class that a clip's box overlaps, or None."""
        return find_overlapping_label(self.events[clip["file"]], clip["onset"], clip["offset"])

    def label_clips(self, site, clips):
        return [
            site.post_verdict(clip, str(int(self.get_true_label(clip) == "chirp")))
            for clip in clips
        ][-1]


@pytest.fixture(scope="session")
def survey(tmp_path_factory):
    """32 recordings of 6 s with names that need escaping, and one example. Read only."""
    directory = tmp_path_factory.mktemp("survey")
    recordings, _, events = make_tagged_set(32, seconds=6)
    names = [f"={'ab'[i // 16]}/<i id=odd>{i:02},'ü&amp;.wav" for i in range(32)]
    paths = [
        write_recording(directory / "audio" / name, recording)
        for name, recording in zip(names, recordings, strict=True)
    ]
    index = aedfast.Index.build(directory / "audio", directory / "a.idx")
    start = ClassExamples([QueryInterval(paths[0], *events[0][0][:2])])
    return Survey(index, dict(zip(names, events, strict=True)), start)


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    """A model of every class of the survey, which does not have the index's features."""
    path = tmp_path_factory.mktemp("model") / "m.aed"
    aedfast.Detector("mifv", n_words=8, n_synthetic=0).fit(*make_tagged_set(16, 5)[:2]).save(path)
    return path


@pytest.fixture
def sample(survey, model_path, tmp_path):
    """A table of 20 windows for each class."""
    path = tmp_path / "sample.csv"
    with pytest.raises(SystemExit, match="0"):
        main(["sample", *map(str, [model_path, survey.index.root, "-o", path, "-n", 20])])
    return path


@pytest.fixture
def table(tmp_path):
    return tmp_path / "verdicts.csv"


@pytest.fixture
def site(survey, table):
    with serve_review(survey.index, table, {LABEL: survey.start}) as client:
        yield client
