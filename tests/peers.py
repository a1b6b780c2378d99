"""Equivalent computations in other libraries, for the tests and the benchmarks."""

import numpy as np


def run_librosa_mfcc(samples, rate, **options):
    import librosa

    frames = {"win_length": round(0.02 * rate), "hop_length": round(0.01 * rate)}
    mel = librosa.feature.melspectrogram(y=samples, sr=rate, n_mels=40, **frames, **options)
    return librosa.feature.mfcc(S=librosa.power_to_db(mel, top_db=None), n_mfcc=21).T


def convert_to_sklearn(gmm, dtype=np.float64):
    from sklearn.mixture import GaussianMixture

    mixture = GaussianMixture(gmm.n_components, covariance_type="diag")
    parameters = gmm.weights_, gmm.means_, gmm.variances_, gmm.variances_**-0.5
    mixture.weights_, mixture.means_, mixture.covariances_, mixture.precisions_cholesky_ = (
        np.array(values, dtype) for values in parameters
    )
    return mixture


def create_kernel_machine(svcs):
    """Convert fitted binary ``SVC``s with equal kernels to one ``KernelMachine``."""
    from aedfast.mil.kernel_machine import Kernel, KernelMachine

    first, duals = svcs[0], [svc.dual_coef_[0] for svc in svcs]
    settings = () if first.kernel == "linear" else (first.gamma, first.degree, first.coef0)
    owners = np.repeat(np.arange(len(svcs)), list(map(len, duals)))
    return KernelMachine.from_duals(
        Kernel(first.kernel, *settings),
        np.concatenate([svc.support_vectors_ for svc in svcs]),
        np.concatenate(duals) * (owners == np.arange(len(svcs))[:, np.newaxis]),
        [svc.intercept_[0] for svc in svcs],
    )
