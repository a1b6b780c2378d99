"""The rest of the public API, on tiny, large and unusual inputs, against a peer if there is one."""

import numpy as np
import pytest
from scipy.special import logsumexp
from sklearn.feature_selection import mutual_info_classif
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import aedfast
from benchmarks.corpora import generate_noise
from benchmarks.peer_pipelines import compute_librosa_mfcc
from benchmarks.test_sound_effects import compute_librosa_descriptors
from benchmarks.workloads import generate_mixture_data, split_rows
from tests.peers import convert_to_sklearn

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
# The class_indices of bags, of instances per bag, and of features.
BAG_SHAPES = {
    "tiny": (20, 5, 7),
    "bags of 1": (20_000, 1, 64),
    "D=1024": (1000, 20, 1024),
    "bags of 100,000": (4, 100_000, 33),
}


def generate_labelled_bags(select_size, name, n_classes=2):
    n_bags, bag_size, n_features = BAG_SHAPES[name]
    n_bags, bag_size = (
        select_size(n_bags, min(n_bags, 20)),
        select_size(bag_size, min(bag_size, 20)),
    )
    rows = np.random.default_rng(0).standard_normal((n_bags * bag_size, n_features), np.float32)
    y = np.arange(n_bags) % min(n_classes, n_bags // 2)
    rows[np.arange(n_bags) * bag_size, y % n_features] += 5
    return split_rows(rows, bag_size), y


@pytest.mark.parametrize("method", ["score_samples", "predict_proba", "predict"])
@pytest.mark.parametrize("shape", [(10, 5, 3), (100_000, 37, 50), (5000, 1024, 200)], ids=str)
def test_mixture(compare_speed, select_size, method, shape):
    gmm, rows = generate_mixture_data(select_size(shape[0], 10), *shape[1:])
    subject, peer = getattr(gmm, method), getattr(convert_to_sklearn(gmm, np.float32), method)
    compare_speed(lambda: subject(rows), {"scikit-learn": lambda: peer(rows)}, min_speedup=2)


@pytest.mark.parametrize("shape", [(100, 5, 3), (20_000, 2, 5), (5000, 1024, 16)], ids=str)
def test_mixture_fit(compare_speed, select_size, shape):
    rows, k = generate_mixture_data(select_size(shape[0], 100), *shape[1:])[1], shape[2]
    subject = aedfast.DiagonalGMM(k, max_iter=10, tol=0, random_state=0)
    peer = GaussianMixture(k, covariance_type="diag", max_iter=10, tol=0, random_state=0)
    compare_speed(
        lambda: subject.fit(rows), {"scikit-learn": lambda: peer.fit(rows)}, min_speedup=2
    )


@pytest.mark.parametrize("rate", [8000, 192_000])
def test_descriptors(compare_speed, select_size, rate):
    samples = generate_noise(select_size(30, 1), rate)
    peers = {"librosa": lambda: compute_librosa_descriptors(samples, rate)}
    compare_speed(lambda: aedfast.descriptors(samples, rate), peers, min_speedup=2)


@pytest.mark.parametrize("layout", ["50 ms", "float64", "strided stereo"])
def test_mfcc(compare_speed, select_size, layout):
    samples = generate_noise(select_size(60, 1), 16_000)
    inputs = {
        "50 ms": samples[:800],
        "float64": samples.astype(float),
        "strided stereo": np.tile(samples[:, np.newaxis], 4)[:, ::2],
    }[layout]

    def run_librosa():
        mono = inputs.mean(1) if inputs.ndim == 2 else inputs.astype(np.float32)
        return compute_librosa_mfcc(mono, 16_000)

    compare_speed(lambda: aedfast.mfcc(inputs, 16_000), {"librosa": run_librosa}, min_speedup=2)


@pytest.mark.parametrize("name", BAG_SHAPES)
def test_mifv(compare_speed, select_size, name):
    from skimage.feature import fisher_vector

    bags, y = generate_labelled_bags(select_size, name)

    def run_peers():
        rows = np.concatenate(bags)
        gmm = GaussianMixture(4, covariance_type="diag", tol=1e-2, init_params="k-means++")
        gmm.fit(rows[:: 1 + rows.size // 2**22])
        # scikit-image rejects a bag of one instance.
        vectors = [fisher_vector(b.repeat(1 + (len(b) < 2), 0), gmm, improved=True) for b in bags]
        return LinearSVC(class_weight="balanced").fit(vectors, y)

    subject = aedfast.MiFV(random_state=0)
    compare_speed(
        lambda: subject.fit(bags, y),
        {"scikit-learn, scikit-image": run_peers},
        min_speedup=2,
        rounds=2,
    )


@pytest.mark.parametrize("estimator", ["SmoothMax", "MiSup", "WitnessSVM", "FrameSVM"])
@pytest.mark.parametrize("name", [*BAG_SHAPES, "200 classes"])
def test_bag_fit(compare_speed, select_size, estimator, name):
    has_many_classes = name not in BAG_SHAPES
    bags, y = generate_labelled_bags(
        select_size, "D=1024" if has_many_classes else name, 200 if has_many_classes else 2
    )
    bags = [bag[:4, :200].copy() for bag in bags] if has_many_classes else bags
    model = getattr(aedfast, estimator)(random_state=0)
    model.set_params(**select_size({}, {"n_steps": 2} if estimator == "SmoothMax" else {}))
    compare_speed(lambda: model.fit(bags, y), rounds=1)


@pytest.mark.parametrize("estimator", ["SmoothMax", "WitnessSVM"])
@pytest.mark.parametrize("name", BAG_SHAPES)
def test_bag_scores(compare_speed, select_size, estimator, name):
    bags, y = generate_labelled_bags(select_size, name)
    model = getattr(aedfast, estimator)().fit([bag[:20] for bag in bags[:20]], y[:20])
    # A bag of one instance scores `instance @ weights + bias`.
    basis = np.eye(bags[0].shape[1], dtype=np.float32)[:, np.newaxis]
    (bias,) = model.decision_function(np.zeros_like(basis[:1])).astype(np.float32)
    weights = model.decision_function(basis).astype(np.float32) - bias

    def run_numpy():
        sizes = np.array([len(bag) for bag in bags])
        if sizes[0] < 20:
            scores = np.concatenate(bags) @ weights + bias
        else:
            scores = np.concatenate([bag @ weights for bag in bags]) + bias
        if estimator == "WitnessSVM":
            return np.maximum.reduceat(scores, sizes.cumsum() - sizes)
        return (logsumexp(2 * scores.reshape(len(bags), -1), 1) - np.log(sizes)) / 2

    margins = compare_speed(
        lambda: model.decision_function(bags), {"NumPy, unchecked": run_numpy}, min_speedup=2
    )
    np.testing.assert_allclose(margins, run_numpy(), atol=1e-3)


@pytest.mark.parametrize("name", BAG_SHAPES)
def test_per_instance(compare_speed, select_size, name):
    bags, scaler = (
        generate_labelled_bags(select_size, name)[0],
        aedfast.PerInstance(StandardScaler()),
    )
    compare_speed(lambda: scaler.fit_transform(bags))


@pytest.mark.parametrize("shape", [(100, 4), (20_000, 79), (2000, 1024)], ids=str)
def test_information_gain(compare_speed, select_size, shape):
    rows = np.random.default_rng(0).standard_normal(
        (select_size(shape[0], 50), select_size(shape[1], 4))
    )
    y = rows[:, :4].sum(1) > 0
    peers = {"mutual_info_classif": lambda: mutual_info_classif(rows, y)}
    compare_speed(lambda: aedfast.InformationGain().fit(rows, y), peers, min_speedup=2, rounds=2)


@pytest.mark.parametrize("shape", [(20, 2), (10_000, 200)], ids=str)
def test_evaluating_tags(compare_speed, select_size, shape):
    rng = np.random.default_rng(0)
    targets = rng.random((select_size(shape[0], 20), select_size(shape[1], 2))) < 0.3
    scores = (rng.random(targets.shape) + targets / 2) / 1.5

    def run_scikit_learn():
        areas = (metric(targets, scores) for metric in (average_precision_score, roc_auc_score))
        return *areas, f1_score(targets, scores >= 0.5, average=None)

    compare_speed(
        lambda: aedfast.evaluate(scores, targets),
        {"scikit-learn": run_scikit_learn},
        min_speedup=2,
        rounds=3,
    )


@pytest.fixture(scope="module")
def tones(select_size):
    """Four clips per class, for 200 classes."""
    rng, time = np.random.default_rng(0), np.arange(16_000) / 16_000
    class_indices = np.repeat(np.arange(select_size(200, 2)), 4)
    waves = (
        rng.normal(0, 0.05, len(time)) + np.sin(200 * (n + 5) * time) / 10 for n in class_indices
    )
    return [(wave.astype(np.float32), 16_000) for wave in waves], [
        f"tone {n}" for n in class_indices
    ]


@pytest.mark.parametrize("method", ["smooth-max", "mifv", "witness-svm", "frame-svm"])
@pytest.mark.parametrize("operation", ["fit", "detect"])
def test_200_classes(compare_speed, select_size, tones, method, operation):
    detector = aedfast.Detector(method, n_synthetic=4)
    if operation == "fit":
        compare_speed(lambda: detector.fit(*tones), rounds=1)
    else:
        recording, _ = (generate_noise(select_size(600, 1), 16_000), 16_000), detector.fit(*tones)
        compare_speed(lambda: detector.detect(recording), rounds=3)


@pytest.mark.parametrize("model_rate", [16_000, None], ids=["resampled", "native rate"])
@pytest.mark.parametrize("rate", [8000, 22_050, 96_000, 192_000])
def test_encoder_rates(compare_speed, select_size, rate, model_rate):
    import soxr

    samples = generate_noise(select_size(120, 1), rate)
    encoder = aedfast.Encoder(sample_rate=model_rate).fit([(samples[: 10 * rate], rate)])
    analysis_rate = encoder.sample_rate_

    def run_librosa():
        resampled = (
            samples if analysis_rate == rate else soxr.resample(samples, rate, analysis_rate)
        )
        return compute_librosa_mfcc(resampled, analysis_rate)

    compare_speed(
        lambda: encoder.transform([(samples, rate)]),
        {"librosa's MFCCs alone": run_librosa},
        min_speedup=2,
    )
