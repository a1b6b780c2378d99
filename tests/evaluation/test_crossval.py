from dataclasses import replace

import numpy as np
import pytest
import soundfile
from sklearn.metrics import average_precision_score

import aedfast
from aedfast import AedfastWarning, AudioError, InputError, Labels, crossval
from aedfast.cli.demo import SAMPLE_RATE, synthesize_recording
from aedfast.evaluation.cross_validation import assign_folds
from aedfast.features import reading
from aedfast.features.fitting import FeatureTrainer
from aedfast.training.dataset import make_examples

SMALL_MODEL = {"method": "mifv", "n_words": 8, "n_synthetic": 0}
N = 24


@pytest.fixture(scope="module")
def timed_labels(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("sounds"), np.random.default_rng(0)
    paths, events = [directory / f"{i}.wav" for i in range(N)], []
    for path in paths:
        samples, recording_events = synthesize_recording(rng)
        soundfile.write(path, samples, SAMPLE_RATE)
        events.append(recording_events)
    tags = [sorted({event.label for event in recording_events}) for recording_events in events]
    return Labels(paths, tags, events, [[]] * N, None, ["x", "y"] * (N // 2), [])


@pytest.fixture(scope="module")
def tag_labels(timed_labels):
    return replace(timed_labels, events=[None] * N)


def test_fold_scores_match_detector_fit(tag_labels, timed_labels):
    (result,) = crossval(tag_labels, reference=timed_labels, **SMALL_MODEL)
    analyses = [None] * N
    for tested in (0, 1):
        detector = aedfast.Detector(**SMALL_MODEL).fit(
            tag_labels.paths[1 - tested :: 2], tag_labels.tags[1 - tested :: 2]
        )
        analyses[tested::2] = detector.scan(tag_labels.paths[tested::2])
    np.testing.assert_array_equal(result["scores"], [item.probabilities for item in analyses])
    expected = aedfast.evaluate(analyses, timed_labels)
    assert {key: result[key] for key in expected} == expected
    assert result["segments"]["micro"]["right"] > 0


def test_sweep_decodes_once_and_shares_fold_features(tag_labels, monkeypatch):
    opened, learned, reader, features = [], [], reading.read_blocks, FeatureTrainer.fit_features
    monkeypatch.setattr(
        reading, "read_blocks", lambda path, *a, **k: opened.append(path) or reader(path, *a, **k)
    )
    monkeypatch.setattr(
        FeatureTrainer, "fit_features", lambda *a: learned.append(a[3]) or features(*a)
    )
    sweep = {"n_mfcc": [13, 21], "n_components": [1, 2]}
    results = crossval(
        tag_labels, method=["mifv", "witness-svm"], sweep=sweep, calibrate=False, n_words=8
    )
    assert sorted(opened) == sorted(tag_labels.paths)
    # Each fold has words for each n_mfcc and method. Both sizes of mifv's mixture share theirs.
    assert [{example.index % 2 for example in examples} for examples in learned] == [{1}] * 4 + [
        {0}
    ] * 4
    assert [(r["method"], *r["settings"].values()) for r in results] == [
        *(("mifv", n, k) for n in (13, 21) for k in (1, 2)),
        *(("witness-svm", n) for n in (13, 21)),
    ]
    (single,) = crossval(tag_labels, calibrate=False, n_mfcc=21, n_components=2, **SMALL_MODEL)
    np.testing.assert_array_equal(results[3]["scores"], single["scores"])
    is_positive = [[name in tags for name in single["classes"]] for tags in tag_labels.tags]
    macro = single["recordings"]["macro"]
    assert macro["average_precision"] == pytest.approx(
        average_precision_score(is_positive, single["scores"])
    )
    assert macro["roc_auc"] > 0.7
    assert macro["f"] is None


def test_held_out_fold_does_not_leak_into_its_model(tag_labels):
    (before,) = crossval(tag_labels, calibrate=False, **SMALL_MODEL)
    paths, tags = list(tag_labels.paths), list(tag_labels.tags)
    paths[0] = (np.random.default_rng(0).uniform(-1, 1, 90 * SAMPLE_RATE), SAMPLE_RATE)
    tags[::2] = tags[::2][::-1]
    (after,) = crossval(paths, tags, folds=tag_labels.folds, calibrate=False, **SMALL_MODEL)
    np.testing.assert_array_equal(after["scores"][2::2], before["scores"][2::2])
    assert not np.allclose(after["scores"][1::2], before["scores"][1::2])


def test_backgrounds_are_learned_from_but_not_scored(tag_labels):
    hum = (np.sin(np.arange(8 * SAMPLE_RATE) / 9) / 10, SAMPLE_RATE)
    subset = (tag_labels.paths[:12], tag_labels.tags[:12])
    baseline, mixed = (
        crossval(*subset, folds=2, calibrate=False, backgrounds=b, **SMALL_MODEL)[0]
        for b in (None, [hum])
    )
    assert mixed["n_recordings"] == 12
    assert not np.allclose(baseline["scores"], mixed["scores"])


def test_unreadable_silent_and_single_fold_recordings_are_handled(tag_labels, tmp_path):
    (tmp_path / "empty.wav").touch()
    soundfile.write(tmp_path / "silent.wav", np.zeros(SAMPLE_RATE), SAMPLE_RATE)
    paths = [tmp_path / "empty.wav", tmp_path / "silent.wav", *tag_labels.paths[2:]]
    tags, failed = [[], [], ["owl"], *tag_labels.tags[3:]], []
    with pytest.raises(AudioError, match=r"empty\.wav"):
        crossval(paths, tags, **SMALL_MODEL)
    with pytest.warns(AedfastWarning) as caught:
        (result,) = crossval(
            paths,
            tags,
            folds=2,
            calibrate=False,
            on_error=lambda i, _: failed.append(i),
            **SMALL_MODEL,
        )
    assert any("one fold only" in str(warning.message) for warning in caught)
    assert (failed, result["n_recordings"]) == ([0], N - 1)
    assert np.isnan(result["scores"][0]).all()
    assert np.isneginf(result["scores"][1]).all()


def test_generated_folds_are_grouped_and_stratified():
    tags, sites = [["rare"] if i < 10 else [] for i in range(100)], np.arange(100) // 2
    folds = assign_folds(make_examples(range(100), tags, None, None, sites), None, 0)
    assert (folds[::2] == folds[1::2]).all()
    assert np.bincount(folds[:10]).tolist() == [2] * 5
    assert np.bincount(folds).tolist() == [20] * 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": ["north"] * 2 + [None] * (N - 2)}, "'north' lies in folds x and y"),
        ({"groups": ["north", "south"] * (N // 2), "folds": 3}, "there are 2"),
        ({"folds": [1] * N}, "one fold"),
        ({"folds": [""] + [1, 2] * (N // 2 - 1) + [1]}, "has no fold"),
        ({"folds": [1, 2]}, "2 entries"),
        ({"method": "mifv", "relevance": 3}, "does not apply to mifv"),
        ({"sweep": {"C": 1}}, "list of values"),
        ({"sweep": {"C": [1]}, "C": 2}, "both set and swept"),
        ({"method": "magic"}, "method must be one of"),
    ],
)
def test_invalid_option_raises_input_error(tag_labels, options, message):
    with pytest.raises(InputError, match=message):
        crossval(tag_labels, **options)


def test_group_metrics_match_evaluation_of_each_group(tag_labels, timed_labels):
    sites = ["north", "south", "east", "west"] * (N // 4)
    (result,) = crossval(replace(tag_labels, groups=sites), reference=timed_labels, **SMALL_MODEL)
    detector = aedfast.Detector(**SMALL_MODEL).fit(
        tag_labels.paths[::2], tag_labels.tags[::2], groups=sites[::2]
    )
    assert [*result["groups"]] == ["east", "north", "south", "west"]
    for name, first in (("south", 1), ("west", 3)):
        expected = aedfast.evaluate(detector, timed_labels[first::4])
        del expected["left_out"]
        assert result["groups"][name] == expected
