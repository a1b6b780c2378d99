"""Model files of earlier releases still load, and give their original results.

``python -m tests.test_stored_models`` rewrites the newest format's directory, which needs only the
classes and fields that the older ones lack. Never rewrite the directory of a released format.
"""

import json
import zipfile
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import soundfile

import aedfast
from aedfast._serialization.base import MODEL_REGISTRY
from aedfast._serialization.migrations import FORMAT_VERSION, migrate_tree
from aedfast._serialization.model_file import TREE_MEMBER
from aedfast.labels.annotations import Annotation, convert_verdicts_to_labels
from tests.sounds import make_class_clips, make_scene, make_tagged_set

MODELS_DIRECTORY = Path(__file__).parent / "models"
PROBE = MODELS_DIRECTORY / "1/probe.flac"  # a chirp from 0.2 to 1.2 s, and a hum from 1.8 to 2.8 s
PROBE_VERDICTS = convert_verdicts_to_labels({PROBE: [Annotation("chirp", True, 0.2, 1.2)]})
MODEL_PATHS = sorted(MODELS_DIRECTORY.glob("*/*.aed"))


def compute_bands(segments, sample_rate):
    return np.log(np.abs(np.fft.rfft(segments.reshape(len(segments), -1, 10))).mean(1) + 1e-6)


def iter_current_models():
    """Yield names and small models that cover what the older formats do not."""
    clips, names = make_class_clips(4, classes=("chirp", "hum"))
    detector = aedfast.Detector(n_synthetic=4, n_mels=22, fine_seconds=0)
    detector.fit(clips, names, backgrounds=[make_scene(20, [])])
    yield "smooth-max", detector
    recordings, tags, _ = make_tagged_set(9, classes=("chirp", "tick"))
    # Ticks are judged to be chirps too, so that the correction is far from zero.
    tags = [["chirp"] * len(row) for row in tags]
    detector.partial_fit(recordings, tags, unchecked=["hum"] * 9)
    yield "adapted", detector.partial_fit(PROBE_VERDICTS)


def load_stored(path):
    if path.stem.startswith("encoder"):
        return aedfast.Encoder.load(path)
    return aedfast.load(path, features=compute_bands if path.stem == "own-features" else None)


def compute_scores(model):
    if isinstance(model, aedfast.Encoder):
        return model.transform([PROBE])
    (analysis,) = model.scan([PROBE], timeline=True)
    return np.vstack([analysis.probabilities, analysis.timeline.scores])


def detect_events(detector):
    """Return the events of the probe, and of its sounds repeated with short and long pauses."""
    samples, rate = soundfile.read(PROBE, dtype="float32")
    chirp, quiet = samples[: round(1.25 * rate)], samples[round(1.25 * rate) : round(1.75 * rate)]
    long = [np.tile(samples[round(onset * rate) :][:rate], 5) for onset in (0.2, 1.8)]
    mixed = np.concatenate([chirp, chirp, *[quiet] * 8, chirp, *[quiet] * 6, *long]), rate
    actual = detector.detect(PROBE), detector.detect(mixed)
    return [[list(event) for event in events] for events in actual]


def get_test_id(path):
    return f"{path.parent.name}-{path.stem}"


@pytest.mark.parametrize("path", MODEL_PATHS, ids=get_test_id)
def test_scores_match_stored_values(path):
    np.testing.assert_allclose(
        compute_scores(load_stored(path)), np.load(path.with_suffix(".npy")), atol=5e-3
    )


@pytest.mark.parametrize(
    "path", [p for p in MODEL_PATHS if "encoder" not in p.stem], ids=get_test_id
)
def test_events_match_stored_values(path):
    stored = json.loads(path.with_suffix(".json").read_text("utf-8"))
    assert any(stored)
    detector = load_stored(path)
    thresholds = {row["name"]: row["event_threshold"] for row in detector.describe()["classes"]}
    for actual, events in zip(detect_events(detector), stored[:2], strict=True):
        expected = [event for event in events if event[3] >= thresholds[event[2]]]
        assert [event[:3] for event in actual] == [event[:3] for event in expected]
        assert [e[3] for e in actual] == pytest.approx([e[3] for e in expected], abs=5e-3)


def test_stored_verdict_is_not_learned_again():
    detector = load_stored(MODELS_DIRECTORY / "3/adapted.aed")
    expected = compute_scores(detector)
    np.testing.assert_array_equal(compute_scores(detector.partial_fit(PROBE_VERDICTS)), expected)


def test_fixtures_cover_every_stored_class_and_field():
    _ = aedfast.Detector, aedfast.Encoder  # they define the classes
    stored = set()

    def record_fields(node):
        stored.update((node.get("kind"), name) for name in node.get("fields", ()))
        return node

    for path in [*MODEL_PATHS, *MODELS_DIRECTORY.parent.glob("indexes/*/*/*.aed")]:
        tree = json.loads(zipfile.Path(path, TREE_MEMBER).read_text("utf-8"))
        migrate_tree(tree["root"], tree["version"])
        json.loads(json.dumps(tree), object_hook=record_fields)
    leaves = [cls for cls in MODEL_REGISTRY.values() if not cls.__subclasses__()]
    library_classes = [cls for cls in leaves if cls.__module__.startswith("aedfast.")]
    assert {
        (cls.__name__, field.name) for cls in library_classes for field in fields(cls)
    } <= stored


if __name__ == "__main__":
    directory = MODELS_DIRECTORY / str(FORMAT_VERSION)
    directory.mkdir(exist_ok=True)
    for name, model in iter_current_models():
        model.save(path := directory / f"{name}.aed")
        np.save(path.with_suffix(".npy"), compute_scores(model).astype(np.float32))
        if isinstance(model, aedfast.Detector):
            path.with_suffix(".json").write_text(json.dumps(detect_events(model)) + "\n", "utf-8")
