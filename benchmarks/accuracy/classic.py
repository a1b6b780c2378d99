"""The bag estimators on the classic multiple-instance sets."""

import numpy as np
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

import aedfast
from benchmarks import data
from benchmarks.accuracy import scoring

SVM_GRID = [
    {"model__solver": ["newton"], "model__C": [0.001, 0.01]},
    {"model__kernel": ["rbf"], "model__C": [1, 10]},
]
MIFV_GRID = {"pca__transformer__n_components": [0.9, 0.99], "model__n_components": [1, 2, 3]}


def evaluate_bag_estimators(make_detector, quick, *, name):
    """Stratified ten-fold accuracy, with a grid search inside each fold. Quick: two folds."""
    seed = scoring.get_seed(make_detector)
    with np.load(data.get_dataset_directory("mil") / f"{name}.npz") as arrays:
        bags = aedfast.Bags.from_sizes(arrays["instances"], arrays["bag_sizes"])
        labels = arrays["labels"]
    mifv_steps = [("pca", aedfast.PerInstance(PCA())), ("model", aedfast.MiFV(random_state=seed))]
    estimators = {
        "instance_svm": ([("model", aedfast.InstanceSVM())], SVM_GRID),
        "witness_svm": ([("model", aedfast.WitnessSVM())], SVM_GRID),
        "mifv": (mifv_steps, MIFV_GRID),
    }
    inner_folds = StratifiedKFold(3, shuffle=True, random_state=seed)
    outer_folds = StratifiedKFold(2 if quick else 10, shuffle=True, random_state=seed)
    metrics = {}
    for method, (steps, grid) in estimators.items():
        pipeline = Pipeline([("scale", aedfast.PerInstance(StandardScaler())), *steps])
        search = GridSearchCV(pipeline, grid, cv=inner_folds, error_score="raise")
        scores = cross_val_score(search, bags, labels, cv=outer_folds, error_score="raise")
        metrics[f"{method}_accuracy"] = scores.mean()
    return metrics
