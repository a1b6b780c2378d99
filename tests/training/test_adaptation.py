import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression

import aedfast
from aedfast._utils.numerics import logit
from aedfast.labels.annotations import Annotation, convert_verdicts_to_labels
from aedfast.training import adaptation
from aedfast.training.dataset import make_examples
from aedfast.training.verdicts import find_labelled_intervals
from tests.sounds import RATE, make_scene, make_tagged_set
from tests.test_stored_models import MODEL_PATHS, PROBE, get_test_id, load_stored

WINDOW_COUNT = 36
SOUNDS = ("chirp", "falling", None)  # A falling chirp is not of the class, but scores as one.


def write_archive(path, seed):
    """Write one recording whose windows cycle through ``SOUNDS``."""
    windows = []
    for index in range(WINDOW_COUNT):
        sound = SOUNDS[index % 3]
        samples, _ = make_scene(5, [(1.5, 3.5, "chirp")] if sound else [], [seed, index])
        if sound == "falling":
            samples = samples[::-1]
        windows.append(samples)
    soundfile.write(path, np.concatenate(windows), RATE)
    return path


def make_verdicts(path, indices=range(WINDOW_COUNT), flipped=(), name="chirp"):
    rows = [Annotation(name, (i % 3 == 0) != (i in flipped), 5.0 * i, 5.0 * i + 5) for i in indices]
    return convert_verdicts_to_labels({path: rows})


def adapt(detector, *label_sets, **options):
    detector = copy.copy(detector)
    for labels in label_sets:
        detector.partial_fit(labels, **options)
    return detector


def get_class_results(detector, path, name):
    (analysis,) = detector.scan([path], timeline=True)
    column = list(detector.classes_).index(name)
    events = [event for event in analysis.events if event.label == name]
    timeline = analysis.timeline.scores[:, column].tolist()
    return analysis.margins[column], analysis.tagged[column], timeline, events


def get_detected_windows(detector, path):
    return {int((e.onset + e.offset) / 10) for e in detector.detect(path) if e.label == "chirp"}


def serialize(detector, directory):
    detector.save(path := directory / "model.aed")
    return path.read_bytes()


@pytest.fixture(scope="module")
def training_set():
    return make_tagged_set(18, classes=("chirp", "hum"))[:2]


@pytest.fixture(scope="module")
def detector(training_set):
    return aedfast.Detector(n_synthetic=4).fit(*training_set)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return write_archive(tmp_path_factory.mktemp("archive") / "night.wav", 1)


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    return write_archive(tmp_path_factory.mktemp("unseen") / "night.wav", 2)


@pytest.fixture(scope="module")
def adapted(detector, archive):
    return adapt(detector, make_verdicts(archive))


def test_verdicts_remove_false_alarms_from_unseen_audio(detector, adapted, unseen):
    expected = set(range(0, WINDOW_COUNT, 3))
    assert len(get_detected_windows(detector, unseen) - expected) >= 6
    assert get_detected_windows(adapted, unseen) == expected


def test_class_without_verdicts_is_bitwise_identical(detector, adapted, archive):
    expected = get_class_results(detector, PROBE, "hum")
    assert expected[3]
    assert get_class_results(adapted, PROBE, "hum") == expected
    later = adapt(adapted, make_verdicts(archive, [0, 1, 2], name="hum"))  # The prior misses 0.
    assert get_class_results(later, PROBE, "hum") != expected
    assert get_class_results(later, PROBE, "chirp") == get_class_results(adapted, PROBE, "chirp")


def test_three_verdicts_change_little(detector, adapted, archive, unseen):
    before, few, many = (
        logit(model.timeline(unseen).scores[:, 0].astype(float).clip(1e-3, 1 - 1e-3))
        for model in (detector, adapt(detector, make_verdicts(archive, range(3))), adapted)
    )
    assert 0 < np.abs(few - before).mean() < min(0.5, np.abs(many - before).mean() / 2)


def test_repeated_verdicts_count_once(adapted, archive, tmp_path):
    expected = serialize(adapted, tmp_path)
    renamed = shutil.copy(archive, tmp_path / "renamed.wav")
    loaded = aedfast.load(tmp_path / "model.aed")
    repeated = adapt(loaded, make_verdicts(renamed), make_verdicts(archive, range(4, 9)))
    assert serialize(repeated, tmp_path) == expected


def test_corrections_and_rounds_equal_one_call(detector, adapted, archive, unseen):
    first, second = make_verdicts(archive, range(20), [3, 4]), make_verdicts(archive, range(20, 36))
    wrong = adapt(detector, first, second)
    corrected = adapt(wrong, make_verdicts(archive, [3, 4]))
    expected = adapted.timeline(unseen).scores
    assert np.abs(wrong.timeline(unseen).scores - expected).max() > 0.1
    assert_allclose(corrected.timeline(unseen).scores, expected, atol=0.01)
    assert [row["verdicts"] for row in corrected.describe()["classes"]] == [WINDOW_COUNT, 0]


def test_training_labels_are_not_learned_again(detector, training_set):
    recordings, tags = training_set
    with pytest.warns(aedfast.AedfastWarning, match="same labels: 'recording 0'"):
        assert copy.copy(detector).partial_fit(recordings, tags).model_ is detector.model_
    corrected = copy.copy(detector).partial_fit(recordings[:1], [["hum"]])
    assert [row["verdicts"] for row in corrected.describe()["classes"]] == [1, 1]


def test_stored_rows_predict_the_adapted_scores(detector):
    recordings, tags, _ = make_tagged_set(12, seed=5, classes=("chirp", "hum"))
    tags[:2] = tags[1], tags[0]  # Without errors of the prior, there is nothing to correct.
    adapted = copy.copy(detector).partial_fit(recordings, tags)
    untimed = copy.copy(adapted)  # The localizer's events would raise some of the scores.
    untimed.model_ = copy.replace(adapted.model_, localizer=None)
    actual = untimed.decision_function(recordings)
    for column, update in enumerate(adapted.model_.updates):
        verdicts = update.verdicts
        corrections = update.correction(verdicts.rows)[:, 0]
        expected = update.gain * verdicts.prior_logits + update.offset + corrections
        assert np.abs(corrections).max() > 0.05
        assert_allclose(np.sort(actual[:, column]), np.sort(expected), atol=1e-3)


def test_excerpts_give_the_features_of_a_whole_scan(detector, adapted, archive):
    (excerpts,) = adapt(detector, make_verdicts(archive, [12, 30])).model_.updates
    whole = adapted.model_.updates[0].verdicts
    order = [whole.intervals.tolist().index(row) for row in excerpts.verdicts.intervals.tolist()]
    assert_allclose(excerpts.verdicts.prior_logits, whole.prior_logits[order], atol=0.02)
    assert np.abs(excerpts.verdicts.rows - whole.rows[order]).mean() < 0.01 * whole.rows.std()


def test_thresholds_and_localizer_move_together(detector, adapted):
    old, new = detector.model_, adapted.model_
    shift = logit(new.calibration.tag_thresholds) - logit(old.calibration.tag_thresholds)
    assert abs(shift[0]) > 0.01
    assert_allclose(new.calibration.event_logits - old.calibration.event_logits, shift, atol=1e-9)
    scores = np.linspace(-5, 5, 12, dtype=np.float32).reshape(-1, 2)
    expected = new.calibration.compute_logits(scores) - logit(new.calibration.tag_thresholds)
    assert_allclose(new.localizer.compute_relative_logits(scores), expected, atol=1e-4)


def test_negatives_alone_never_lower_a_threshold(detector, archive):
    model = adapt(detector, make_verdicts(archive, range(2, WINDOW_COUNT, 3))).model_
    assert model.updates[0].threshold_shift >= 0


def test_precision_raises_the_threshold(detector, archive):
    labels = make_verdicts(archive, flipped=[0, 1, 3, 4])
    lenient = adapt(copy.copy(detector).set_params(precision=0.4), labels)
    strict = adapt(copy.copy(lenient).set_params(precision=0.9), labels)
    (low, _), (high, _) = (item.model_.calibration.tag_thresholds for item in (lenient, strict))
    assert high > low + 0.1
    assert strict.describe()["settings"]["precision"] == 0.9


def test_stream_matches_detect(adapted, unseen):
    samples = soundfile.read(unseen, dtype="float32")[0][: 40 * RATE]
    stream = adapted.stream(RATE)
    events = [event for block in np.array_split(samples, 23) for event in stream.push(block)]
    assert sorted(events + stream.close()) == adapted.detect((samples, RATE)) != []


def test_description_says_what_its_figures_cover(adapted):
    description = adapted.describe()
    chirp, hum = description["classes"]
    assert chirp["average_precision"] is None is chirp["background_detections_per_hour"]
    assert description["mean_average_precision"] == hum["average_precision"] > 0.9
    assert description["notes"][-1].startswith("adapted to verdicts: chirp (36).")


def test_added_class_keeps_the_adaptation(adapted, archive):
    recordings, tags, _ = make_tagged_set(8, classes=("tick",))
    renamed = [["a tick"] * len(row) for row in tags]  # It sorts first, so the columns move.
    added = copy.copy(adapted).fit(recordings, renamed, add=True)
    expected = get_class_results(adapted, PROBE, "chirp")
    assert get_class_results(added, PROBE, "chirp") == expected
    later = adapt(added, make_verdicts(archive), make_verdicts(archive, [1, 2], name="a tick"))
    assert [row["verdicts"] for row in later.describe()["classes"]] == [2, WINDOW_COUNT, 0]
    assert get_class_results(later, PROBE, "chirp") == expected


@pytest.mark.parametrize(
    "path", [path for path in MODEL_PATHS if "encoder" not in path.stem], ids=get_test_id
)
def test_stored_models_adapt(path):
    detector = load_stored(path)
    first, *others = detector.classes_.tolist()
    recordings = [make_scene(3, [(0.2, 2.8, first)], seed) for seed in range(100, 108)]
    adapted = copy.copy(detector).partial_fit(recordings, [[]] * 8, unchecked=[others] * 8)
    before, after = (model.decision_function(recordings)[:, 0] for model in (detector, adapted))
    assert after.mean() < before.mean() - 0.3
    for name in others:
        assert get_class_results(adapted, PROBE, name) == get_class_results(detector, PROBE, name)
    is_recalibrated = "recalibrated" in adapted.describe()["notes"][-1]
    assert is_recalibrated == detector.method.startswith(("mifv", "misup"))


@pytest.mark.filterwarnings("ignore:no recording of these classes could be held out")
def test_index_replaces_the_audio(archive, tmp_path):
    directory = Path(shutil.copytree(archive.parent, tmp_path / "audio"))
    path, index = directory / archive.name, aedfast.Index.build(directory, tmp_path / "a.idx")
    detector = aedfast.Detector(n_synthetic=4).fit(make_verdicts(path, [0, 2, 3, 5]), index=index)
    labels = make_verdicts(path)
    expected = adapt(detector, labels)
    path.unlink()
    actual = adapt(detector, labels, index=index)
    assert_allclose(actual.timeline(archive).scores, expected.timeline(archive).scores, atol=0.02)
    assert adapt(expected, labels, index=index).model_.updates == expected.model_.updates


def test_unusable_labels_are_named(detector, archive, tmp_path):
    with pytest.raises(aedfast.InputError, match="mark no audio"):
        adapt(detector, convert_verdicts_to_labels({archive: [Annotation("chirp", None, 0, 5)]}))
    with pytest.raises(aedfast.InputError, match="labelled at 495 s"):
        adapt(detector, make_verdicts(archive, [99]))
    rows = [Annotation("owl", False, 0, 5), Annotation("chirp", True, 0, 5)]
    with pytest.warns(aedfast.AedfastWarning, match="these classes: owl"):
        adapt(detector, convert_verdicts_to_labels({archive: rows}))
    labels = convert_verdicts_to_labels({archive: rows[1:], tmp_path / "missing.wav": rows[1:]})
    with pytest.raises(aedfast.AudioError, match="missing"):
        adapt(detector, labels)
    failures = []
    adapted = adapt(detector, labels, on_error=lambda index, _: failures.append(index))
    assert (failures, adapted.describe()["classes"][0]["verdicts"]) == ([1], 1)


def test_parent_tag_implies_no_absence(detector, archive):
    detector = copy.copy(detector).set_params(parents={"machine": ["chirp", "hum"]})
    with pytest.warns(aedfast.AedfastWarning, match="machine"):
        detector.partial_fit([archive], [["machine", "hum"]])
    assert [row["verdicts"] for row in detector.describe()["classes"]] == [0, 1]


def test_highest_scores_are_kept_over_the_limit(detector, adapted, archive, monkeypatch):
    monkeypatch.setattr(adaptation, "MAX_VERDICTS", 10)
    (update,) = adapt(detector, make_verdicts(archive)).model_.updates
    expected = np.sort(adapted.model_.updates[0].verdicts.prior_logits)[-10:]
    assert_array_equal(np.sort(update.verdicts.prior_logits), expected)


def test_adjacent_absent_rows_are_separate_verdicts():
    rows = [(False, 0, 4.667), (False, 4.667, 9.333), (True, 10, 10.2), (None, 11, 14)]
    labels = convert_verdicts_to_labels({Path("a.wav"): [Annotation("owl", *row) for row in rows]})
    (example,) = make_examples(labels)
    actual = find_labelled_intervals(copy.replace(example, seconds=14), ["owl", "frog"])
    expected = [[0, 10, 10.2, 1], [0, 0, 4.667, 0], [0, 4.667, 9.333, 0]]
    assert_allclose([[c, *interval, flag] for c, interval, flag in actual], expected, atol=1e-3)


def test_held_out_logits_match_refits():
    rng = np.random.default_rng(0)
    design = rng.standard_normal((60, 9)) * [1e-9, *[1] * 8]  # The first column has no effect.
    targets = design[:, 1] + rng.standard_normal(60) > 0
    fit = adaptation._fit_regression(design, targets, np.ones(60), np.ones(9))
    reference = LogisticRegression(fit_intercept=False)  # Its prior has unit variance.
    expected = [
        reference.fit(design[mask], targets[mask]).decision_function(design[~mask])[0]
        for mask in ~np.eye(60, dtype=bool)
    ]
    assert np.abs(design @ fit.coefficients - expected).max() > 0.5
    assert_allclose(fit.held_out_logits, expected, rtol=0.05, atol=0.02)
