from typing import NamedTuple

import numpy as np
import pytest
import soundfile

import aedfast
from aedfast.cli.demo import SAMPLE_RATE, synthesize_recording

NAMES = {"horn": '</script><b id="odd">{{7*7}}', "rattle": "=1+1", "whistle": "Pfiff, schön $x^$"}


class Scene(NamedTuple):
    """A detector, and recordings with their events. Names hold markup, formulas and commas."""

    detector: aedfast.Detector
    paths: list
    events: list


@pytest.fixture(scope="session")
def scene(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("scene"), np.random.default_rng(0)
    paths, events = [], []
    for i in range(20):
        site = directory / ("=north", "south")[i % 2]
        site.mkdir(exist_ok=True)
        paths.append(path := site / f"-a&amp;b,'ü_2024050{1 + i % 3}_{4 + i:02}5956.wav")
        samples, recording_events = synthesize_recording(rng)
        soundfile.write(path, samples, SAMPLE_RATE)
        events.append([event._replace(label=NAMES[event.label]) for event in recording_events])
    detector = aedfast.Detector("mifv", n_words=16, n_synthetic=0)
    return Scene(detector.fit(paths, [[]] * 20, events=events), paths[:6], events[:6])


@pytest.fixture(scope="session")
def swapped(scene):
    """The true events, but with every horn labelled as a rattle."""
    swap = {NAMES["horn"]: NAMES["rattle"]}
    return [
        [e._replace(label=swap.get(e.label, e.label)) for e in recording_events]
        for recording_events in scene.events
    ]
