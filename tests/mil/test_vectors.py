import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.svm import LinearSVC

from aedfast import DiagonalGMM, FisherVector, MiFV, MiSup, Supervector, fisher_vectors
from aedfast.mil.solvers import liblinear
from tests.mil.datasets import make_toy_bags


@pytest.mark.parametrize(
    ("classifier_class", "encoder"), [(MiFV, FisherVector), (MiSup, Supervector)]
)
@pytest.mark.parametrize("n_features", [3, 40])  # more bags than dimensions, and fewer
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_classifiers_match_liblinear_on_scaled_vectors(
    classifier_class, encoder, n_features, class_weight
):
    (bags, labels, _), (unseen, _, _) = (make_toy_bags(45, n_features, 2, seed=s) for s in (0, 1))
    bags[3] = bags[0]  # makes the vectors rank-deficient
    encode = encoder(2, random_state=0).fit(bags).transform
    mean = encode(bags).mean(0)
    train, test = ((encode(b) - mean) / np.sqrt(encode(bags).var(0).sum()) for b in (bags, unseen))
    svm = LinearSVC(C=3, class_weight=class_weight, dual=False, tol=1e-8)
    expected = np.column_stack([svm.fit(train, y).decision_function(test) for y in labels.T])
    model = classifier_class(2, C=3, class_weight=class_weight, random_state=0).fit(bags, labels)
    assert_allclose(model.decision_function(unseen), expected, atol=2e-3)


def test_fit_path_matches_separate_fits_and_projects_once(monkeypatch):
    bags, labels, _ = make_toy_bags(45, 40, 2)
    spans, span = [], liblinear._project_onto_span
    monkeypatch.setattr(
        liblinear, "_project_onto_span", lambda vectors: spans.append(1) or span(vectors)
    )
    base = MiFV(random_state=0)
    path = base.fit_path(bags, labels, [0.01, 1, 100])
    assert (len(spans), [model.C for model in path]) == (1, [0.01, 1, 100])
    assert not hasattr(base, "classes_")
    for model in path:
        alone = MiFV(C=model.C, random_state=0).fit(bags, labels)
        assert_allclose(model.decision_function(bags), alone.decision_function(bags), atol=1e-5)


def test_weight_gradients_detect_a_positive_only_component():
    (bags, labels, _), (unseen, _, _) = (make_toy_bags(200, shift=12, seed=s) for s in (0, 1))
    assert MiFV(2, weights=True, random_state=0).fit(bags, labels).score(unseen, labels) > 0.95


def test_transformer_matches_fisher_vectors_function():
    bags = make_toy_bags()[0]
    transformer = FisherVector(3, weights=True, random_state=0).fit(bags)
    gmm = DiagonalGMM.from_parameters(*transformer.mixture_.get_fields().values())
    assert_array_equal(transformer.transform(bags), fisher_vectors(gmm, bags, weights=True))
    assert transformer.get_feature_names_out()[-1] == "fishervector44"


def test_identical_bags_score_zero():
    bags = [np.arange(40.0).reshape(2, 20)] * 4
    assert_allclose(MiFV(1).fit(bags, [0, 1, 0, 1]).decision_function(bags), 0, atol=1e-6)
