import numpy as np
import pytest
from numpy.testing import assert_allclose

import aedfast
from aedfast.mil.problem import MILProblem
from aedfast.training.long_recordings import rank_windows, select_positive_windows
from tests.sounds import make_scene

WINDOW = 10


def make_long_bag_problem(n_short):
    """Return a problem with two classes, and the window of each long bag that holds its class.

    A row's last feature is its window's index, and the one before it is its bag's index.
    """
    rng, lengths = np.random.default_rng(0), [WINDOW] * 2 * n_short + [30 * WINDOW] * 8
    bags, window_indices = [rng.standard_normal((n, 12), np.float32) for n in lengths], {}
    for i, bag in enumerate(bags):
        window_indices[i] = int(rng.integers(len(bag) // WINDOW))
        bag[window_indices[i] * WINDOW + 2 :][:5, i % 2] += 7
        bag[:, -2], bag[:, -1] = i * 1e-4, np.arange(len(bag)) // WINDOW * 1e-4
    positive, indices = np.arange(len(bags))[:, None] % 2 == [0, 1], np.arange(len(bags))
    subsets = np.array([indices >= 0, indices % 4 < 2, indices % 4 > 1])
    return MILProblem(bags, positive, np.ones(positive.shape), subsets, indices), window_indices


def get_source_indices(bag):
    return tuple(np.rint(bag[0, -2:] * 1e4).astype(int))


@pytest.mark.parametrize("n_short", [0, 6])
def test_each_subset_selects_its_own_positive_windows(n_short):
    problem, window_indices = make_long_bag_problem(n_short)
    result = select_positive_windows(
        problem, 5 * WINDOW, WINDOW, aedfast.SmoothMax(scale_floor=1, random_state=0)
    )
    assert {len(bag) for bag in result.bags} == {WINDOW}
    for before, after in zip(problem.subsets, result.subsets, strict=True):
        learned = {get_source_indices(result.bags[i]) for i in np.flatnonzero(after)}
        assert {bag for bag, _ in learned} == set(np.flatnonzero(before))
        is_confident = after & ((result.weights * result.positive).max(1) > 0.5)
        positives = {get_source_indices(result.bags[i]) for i in np.flatnonzero(is_confident)}
        assert positives >= {(i, window_indices[i]) for i in np.flatnonzero(before)}
        assert len(positives) <= 3 * before.sum()
    negative = (result.weights > 0) & ~result.positive
    assert all(
        get_source_indices(result.bags[i])[0] % 2 != column for i, column in np.argwhere(negative)
    )
    assert negative.sum() == sum(map(len, problem.bags)) // WINDOW


def test_short_bags_need_no_preliminary_fit():
    problem, _ = make_long_bag_problem(2)
    assert select_positive_windows(problem, 30 * WINDOW, WINDOW, None) is problem


def test_window_probabilities_are_conditional_on_a_positive_bag():
    windows, probabilities = rank_windows(
        np.log([1 / 999, 1 / 4, 1 / 9], dtype=np.float32), False, True
    )
    assert windows.tolist() == [1, 2]
    assert_allclose(probabilities, np.array([0.2, 0.1]) / (1 - 0.8 * 0.9 * 0.999), rtol=1e-5)
    assert rank_windows(np.array([-500, 500], np.float32), False, True)[1].tolist() == [1]
    assert_allclose(
        rank_windows(np.log([1 / 9], dtype=np.float32), False, False)[1], [0.1], rtol=1e-5
    )


@pytest.fixture(scope="module")
def detections():
    """The events of a model that has learned from six long files, with one tag each."""
    names = ["chirp", "hum"] * 3
    files = [make_scene(130, [(t, t + 2, c) for t in (9 + i, 100)], i) for i, c in enumerate(names)]
    detector = aedfast.Detector(n_synthetic=4).fit(files, names)
    return detector.detect(make_scene(40, [(5, 7, "hum"), (30, 32, "chirp")], 9))


def test_long_tagged_files_give_exact_event_times(detections):
    assert [event.label for event in detections] == ["hum", "chirp"]
    assert_allclose([event.offset for event in detections], [7, 32], atol=0.1)
    assert detections[0].onset == pytest.approx(5, abs=0.1)
    assert detections[1].onset == pytest.approx(30, abs=0.1)
