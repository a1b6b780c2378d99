"""Table 2 of the weak-labels paper, on aedfast and on librosa, scikit-learn and scikit-image.

The peers get the same optimizations: each file is decoded once, a fold's soft counts serve every
K, and both mixtures are fitted to samples of aedfast's size and to its tolerance. They also share
each K's mixture between the two methods, and use every core.
"""

from functools import partial

import numpy as np
import soundfile
from joblib import Parallel, delayed
from sklearn.metrics import average_precision_score
from sklearn.mixture import GaussianMixture
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits
lazy from skimage.feature import fisher_vector

import aedfast
from benchmarks.peer_pipelines import HOP_FRAMES, compute_librosa_mfcc

METHODS = ("mifv", "misup")
COMPONENT_COUNTS = (1, 4, 8, 16, 32, 64, 128)
N_WORDS, SVM_C, RELEVANCE = 64, 0.25, 16


def run_aedfast_sweep(labels, component_counts=COMPONENT_COUNTS):
    """Return the mean AP by (method, K)."""
    sweep, mean_aps = {"n_components": component_counts}, {}
    for result in aedfast.crossval(labels, method=METHODS, sweep=sweep, calibrate=False):
        key = result["method"], *result["settings"].values()
        mean_aps[key] = result["recordings"]["macro"]["average_precision"]
    return mean_aps


def run_peer_sweep(labels, component_counts=COMPONENT_COUNTS):
    """Return the mean AP by (method, K)."""
    targets, frames = build_tag_matrix(labels), extract_frames(labels.paths)
    scores = {(method, k): np.zeros(targets.shape) for method in METHODS for k in component_counts}
    for fold in sorted(set(labels.folds)):
        is_test = np.array(labels.folds) == fold
        for key, margins in score_fold(frames, targets, is_test, component_counts).items():
            scores[key][is_test] = margins
    return {key: average_precision_score(targets, values) for key, values in scores.items()}


def build_tag_matrix(labels):
    classes = sorted({name for tags in labels.tags for name in tags})
    return np.array([[name in tags for name in classes] for tags in labels.tags])


def extract_frames(paths):
    return Parallel(-1, prefer="threads")(delayed(_read_mfcc)(path) for path in paths)


def _read_mfcc(path):
    return compute_librosa_mfcc(*soundfile.read(path, dtype="float32"))


def _map_parallel(function, items):
    with threadpool_limits(1):
        return Parallel(-1, prefer="threads")(map(delayed(function), items))


def score_fold(frames, targets, is_test, component_counts=COMPONENT_COUNTS):
    """Return the test recordings' margins by (method, K)."""
    train, margins = np.flatnonzero(~is_test), {}
    frame_gmm = _fit_mixture([frames[index] for index in train], N_WORDS, 2000 * N_WORDS, 1e-3)
    bags = _map_parallel(partial(_compute_soft_counts, frame_gmm), frames)
    for k in component_counts:
        max_rows = max(2**22 // N_WORDS, 500 * k)
        gmm = _fit_mixture([bags[index] for index in train], k, max_rows, 1e-2)
        encoders = _compute_fisher_vector, _compute_supervector
        for method, encode_bag in zip(METHODS, encoders, strict=True):
            vectors = np.array(_map_parallel(partial(encode_bag, gmm), bags), np.float64)
            vectors -= vectors[train].mean(0)
            vectors /= np.sqrt(vectors[train].var(0).sum())
            score_class = partial(_compute_margins, vectors[train], vectors[is_test])
            margins[method, k] = np.transpose(_map_parallel(score_class, targets[train].T))
    return margins


def _fit_mixture(bags, n_components, max_rows, relative_variance_floor):
    rows = np.concatenate(bags)
    rows = rows[np.random.default_rng(0).permutation(len(rows))[:max_rows]]
    return GaussianMixture(
        n_components,
        covariance_type="diag",
        tol=1e-2,
        reg_covar=relative_variance_floor * float(np.median(rows.var(0))),
        init_params="k-means++",
        random_state=0,
    ).fit(rows)


def _compute_soft_counts(gmm, frames):
    hop_starts = np.arange(0, len(frames) - 1, HOP_FRAMES)
    hop_sums = np.add.reduceat(gmm.predict_proba(frames), hop_starts)
    counts = hop_sums[:-1] + hop_sums[1:]
    return counts / counts.sum(1, keepdims=True)


def _compute_fisher_vector(gmm, bag):
    return fisher_vector(bag, gmm, improved=True)[gmm.n_components :]


def _compute_supervector(gmm, bag):
    """Equations 9 and 10, as offsets from the mixture, with the improved normalization."""
    posteriors, means, variances = gmm.predict_proba(bag), gmm.means_, gmm.covariances_
    counts = posteriors.sum(0)[:, np.newaxis] + RELEVANCE
    first = (posteriors.T @ bag + RELEVANCE * means) / counts
    second = (posteriors.T @ bag**2 + RELEVANCE * (means**2 + variances)) / counts - first**2
    offsets = [(first - means) / np.sqrt(variances), (second / variances - 1) / np.sqrt(2)]
    vector = np.ravel(offsets * np.sqrt(gmm.weights_)[:, np.newaxis])
    vector = np.sign(vector) * np.sqrt(np.abs(vector))
    return vector / np.linalg.norm(vector)


def _compute_margins(train, test, is_positive):
    if is_positive.all() or not is_positive.any():
        return np.zeros(len(test))
    svm = LinearSVC(C=SVM_C, class_weight="balanced")
    return svm.fit(train, is_positive).decision_function(test)
