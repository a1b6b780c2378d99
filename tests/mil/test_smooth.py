"""Behaviour that is specific to SmoothMax. test_contract.py covers the shared interface."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp
from sklearn.metrics import roc_auc_score

from aedfast import InputError, SmoothMax
from aedfast._utils.linear import Linear
from aedfast.mil import smooth_max
from aedfast.mil.problem import MILProblem
from aedfast.mil.smooth_scorer import SmoothScorer
from aedfast.mil.solvers.whitening import fit_whitener
from tests.mil.datasets import make_toy_bags

BAGS, LABELS, _ = make_toy_bags(90, n_classes=2)
UNSEEN = make_toy_bags(90, n_classes=2, seed=1)[0]


def make_classifier(**options):
    return SmoothMax(**{"n_steps": 60, "n_threads": 1, "random_state": 0} | options)


def make_problem(labels, subsets):
    return MILProblem(BAGS, labels > 0, np.ones(labels.shape), subsets, np.arange(len(BAGS)))


def test_bag_score_is_log_mean_exp_of_instance_scores():
    fitted = make_classifier(sharpness=3).fit(BAGS, LABELS)
    scores = fitted.instance_scores(UNSEEN)
    expected = [(logsumexp(3.0 * bag, 0) - np.log(len(bag))) / 3 for bag in scores]
    assert_allclose(fitted.decision_function(UNSEEN), expected, atol=1e-5)


def test_whitening_rows_equals_whitening_weights():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((200, 1), np.float32) + rng.random((200, 9), np.float32)
    whitener = fit_whitener([rows], 0, rng)
    weights = rng.random((9, 3), np.float32)
    assert whitener.shrinkage.max() > 0.3
    centred = rows - whitener.mean
    expected = centred @ whitener.transform_weights(weights)
    np.testing.assert_allclose(whitener.transform_rows(centred) @ weights, expected, atol=1e-4)


def test_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    loss = smooth_max._Loss(make_problem(LABELS, np.ones((1, 90), bool)), 2.0, 1.0, 1)
    (part,) = loss.draw_shards(np.arange(9), rng)
    mean, parameters = rng.random(7, np.float32), rng.normal(0, 0.3, (9, 2))

    def compute_loss(parameters):
        draws, total = np.split(part.draws, np.cumsum([len(bag) for bag in BAGS[:8]])), 0
        for i, draw in enumerate(draws):
            scores = (
                (BAGS[i] - mean) @ parameters[:7] + parameters[7] + draw[:, None] * parameters[8]
            )
            margins = (logsumexp(2 * scores, 0) - np.log(len(scores))) / 2
            costs = np.where(
                LABELS[i], 2**0.5 * np.logaddexp(0, -margins), np.logaddexp(0, margins)
            )
            total += costs.sum() / loss._sampling_weights[i]
        return total

    perturbations = 1e-5 * np.eye(18).reshape(18, 9, 2)
    expected = [
        (compute_loss(parameters + delta) - compute_loss(parameters - delta)) / 2e-5
        for delta in perturbations
    ]
    rounded = parameters.astype(np.float32)
    actual = np.vstack(
        loss.compute_gradients(
            np.arange(rounded.shape[1]),
            rounded[:7],
            rounded[7],
            rounded[8],
            part,
            np.vstack(part.rows) - mean,
        )
    )
    assert_allclose(actual.ravel(), expected, rtol=1e-3, atol=1e-3)


def test_fold_ignores_held_out_bags():
    subsets = np.array([np.ones(90, bool), np.arange(90) < 30])
    swapped_labels = np.where(subsets[1][:, None], LABELS, LABELS[:, ::-1])
    corrupted, clean = (
        s.score_bags(UNSEEN)
        for s in make_classifier().fit_scorers(make_problem(swapped_labels, subsets))
    )
    assert roc_auc_score(LABELS, clean) > 0.95 > 0.8 > roc_auc_score(LABELS, corrupted)


def test_scores_are_invariant_to_feature_scale_and_offset():
    def rescale_bags(bags):
        return [(bag + 50) * np.geomspace(1e-6, 1e6, 7) for bag in bags]

    expected = make_classifier().fit(BAGS, LABELS).decision_function(UNSEEN)
    actual = (
        make_classifier().fit(rescale_bags(BAGS), LABELS).decision_function(rescale_bags(UNSEEN))
    )
    assert_allclose(actual, expected, atol=0.01)


def test_scale_floor_limits_weight_of_low_variance_feature():
    low_variance_bags = [bag * [1, 1, 1, 1, 1, 1, 1e-4] for bag in BAGS]
    unfloored, floored = (
        make_classifier(scale_floor=f).fit(low_variance_bags, LABELS).decision_function(UNSEEN)
        for f in (0, 1)
    )
    assert np.abs(unfloored).max() > 100
    assert roc_auc_score(LABELS, floored) > 0.95


def test_split_batches_are_bitwise_identical_for_any_thread_count(monkeypatch):
    whole = make_classifier(stride=2, n_steps=20).fit(BAGS, LABELS).decision_function(UNSEEN)
    monkeypatch.setattr(smooth_max, "SHARD_VALUES", 200)
    fits = (make_classifier(stride=2, n_steps=20, n_threads=n).fit(BAGS, LABELS) for n in (1, 3))
    single_threaded, multi_threaded = (fit.decision_function(UNSEEN) for fit in fits)
    assert_array_equal(single_threaded, multi_threaded)
    assert_allclose(single_threaded, whole, atol=1e-3)


def test_three_positives_among_thousands_are_learned():
    bags, labels, _ = make_toy_bags(4000, sizes=(2, 4))
    kept = np.flatnonzero((labels[:, 0] == 0) | (np.arange(4000) < 6))
    fitted = make_classifier().fit([bags[i] for i in kept], labels[kept, 0])
    assert roc_auc_score(labels, fitted.decision_function(bags)) > 0.95


def test_step_scores_pool_neighbours_without_widening_events():
    scorer = SmoothScorer(Linear.from_arrays([[1]], [0]), 2.0, 3)
    rows = np.array([-9, -9, -9, -9, 12, -1, -9, -9, -9, -9, -9, -1, -9, -9], np.float32)[:, None]
    steps = scorer.score_steps(rows, -3, len(rows))[:, 0]
    odds = np.exp(np.pad(rows[:, 0].astype(float), 3, "edge"))
    context_logits = np.log(np.convolve(odds, np.array([1, 2, 3, 4, 3, 2, 1]) / 16, "valid"))
    assert_allclose(steps, rows[:, 0] + 0.6 * np.minimum(context_logits - rows[:, 0], 3), atol=1e-5)
    assert np.flatnonzero(steps > 0).tolist() == [4, 5]
    assert_array_equal(scorer.score_steps(rows, 2, 4)[:, 0], steps[5:9])


@pytest.mark.parametrize(
    "options",
    [{"sharpness": 0}, {"n_steps": 0}, {"stride": 1.5}, {"scale_floor": -1}, {"neighbours": -1}],
)
def test_invalid_parameter_raises_input_error(options):
    with pytest.raises(InputError, match=next(iter(options))):
        make_classifier(**options).fit(BAGS, LABELS)


def test_feature_masks_confine_each_class_to_its_features():
    rng = np.random.default_rng(0)
    bags, is_positive = rng.standard_normal((60, 5, 12), np.float32), np.arange(60) % 2 > 0
    bags[is_positive] += 4
    positive, masks = np.c_[is_positive, is_positive], np.ones((12, 2), np.float32)
    masks[4:, 0] = 0
    problem = MILProblem(
        list(bags), positive, np.ones((60, 2)), np.ones((1, 60), bool), np.arange(60)
    )
    (scorer,) = make_classifier().fit_scorers(replace(problem, feature_masks=masks))
    np.testing.assert_array_equal(scorer.linear.weights != 0, masks.T > 0)
    np.testing.assert_array_equal(scorer.score_bags(list(bags)) > 0, positive)


def test_competition_lowers_scores_but_keeps_two_confident_classes():
    scorer = SmoothScorer(Linear.from_arrays(np.eye(3), np.zeros(3)), 2.0, 0, None, 0.5)
    scores = np.array([[0, -1, -3], [9, -90, -90], [200, 7, -9]], np.float32)
    odds = 7 * np.exp(scores[:2].astype(float))
    expected = scores[:2] - np.minimum(np.log1p(odds @ (1 - np.eye(3))) / 2, 2)
    np.testing.assert_allclose(
        scorer.project_instances(scores), [*expected, [198, 5, -11]], atol=1e-3
    )
    np.testing.assert_array_equal(
        scorer.score_bags([scores]), scorer.pool_bags([scorer.project_instances(scores)])
    )


def test_run_averaging_reduces_seed_variance_of_final_fit_only():
    problem = make_problem(LABELS, np.arange(len(BAGS)) % 3 != np.array([[-1], [0]]))
    single_run, averaged = (
        np.array(
            [
                [
                    scorer.linear.weights
                    for scorer in make_classifier(random_state=seed).fit_scorers(variant)
                ]
                for seed in range(8)
            ]
        )
        for variant in (problem, replace(problem, is_first_subset_final=True))
    )
    assert_array_equal(averaged[:, 1], single_run[:, 1])
    assert averaged[:, 0].var(0).mean() < single_run[:, 0].var(0).mean() / 2
    assert_allclose(
        averaged[:, 0].mean(0), single_run[:, 0].mean(0), atol=0.1 * np.abs(single_run).max()
    )
