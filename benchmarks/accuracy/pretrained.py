"""BirdNET 2.4's embeddings on NIPS4B. benchmarks/birdnet.py says what to install."""

from functools import cache, partial

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from threadpoolctl import threadpool_limits

import aedfast
from benchmarks import data
from benchmarks.accuracy import datasets, scoring
lazy from benchmarks import birdnet


def _load_embeddings(path):
    """Return a recording's embeddings at a hop of 1 s. They are cached on disk."""
    cache_path = data.get_generated_directory() / "birdnet" / f"{path.stem}.npy"
    if not cache_path.exists():
        cache_path.parent.mkdir(exist_ok=True)
        temporary_path = cache_path.with_suffix(".tmp.npy")
        np.save(temporary_path, birdnet.embed(birdnet.read_windows(path, 1), birdnet.SAMPLE_RATE))
        temporary_path.replace(cache_path)
    return np.load(cache_path)


def _make_logistic_probe(C):
    max_pooling = FunctionTransformer(lambda bags: np.array([bag.max(0) for bag in bags]))
    classifier = OneVsRestClassifier(LogisticRegression(alpha=1 / C))
    return make_pipeline(max_pooling, StandardScaler(), classifier)


def evaluate_birdnet(make_detector, quick):
    """Choose a classifier by cross-validation inside each fold. Quick: a quarter of the classes."""
    seed = scoring.get_seed(make_detector)
    examples = datasets.load_nips4b(quick, seed)
    bags = [_load_embeddings(example.audio) for example in examples]
    classes = datasets.get_classes(examples)
    targets = np.array([[name in example.tags for name in classes] for example in examples])
    folds = np.array([example.fold for example in examples])
    factories = [partial(_make_logistic_probe, C) for C in (0.1, 1, 10)] + [
        partial(aedfast.SmoothMax, C, sharpness=sharpness, random_state=seed)
        for C in (1, 10)
        for sharpness in (0.5, 2)
    ]

    @cache
    def fit_classifier(factory, train_folds):
        rows = np.flatnonzero(np.isin(folds, list(train_folds)))
        return factory().fit([bags[row] for row in rows], targets[rows])

    def cross_validate(fold_set, select_factory):
        scores = np.zeros(targets.shape)
        for fold in fold_set:
            rows, train_folds = np.flatnonzero(folds == fold), fold_set - {fold}
            classifier = fit_classifier(select_factory(train_folds), train_folds)
            scores[rows] = expit(classifier.decision_function([bags[row] for row in rows]))
        is_scored = np.isin(folds, list(fold_set))
        return average_precision_score(targets[is_scored], scores[is_scored])

    def select_best_factory(train_folds):
        return max(factories, key=lambda factory: cross_validate(train_folds, lambda _: factory))

    with threadpool_limits(1, "blas"):  # the matrix products are too small for threads
        return {"mean_ap": cross_validate(frozenset(folds), select_best_factory)}
