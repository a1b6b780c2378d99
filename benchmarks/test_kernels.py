"""The MFCC and mixture kernels, through the public API, on random and on real inputs."""

import numpy as np
import pytest
from sklearn.mixture import GaussianMixture

import aedfast
from benchmarks.workloads import OTHER_SHAPES, TARGETS, InputSource, generate_mixture_data

BLOCKED_TARGETS = [name for name in TARGETS if name.startswith(("soft", "EM", "Fisher"))]


@pytest.fixture(params=["random", "real"])
def mix(request):
    return request.getfixturevalue("make_mix")("scapes-dev") if request.param == "real" else None


@pytest.mark.parametrize("name", TARGETS)
def test_target(compare_speed, select_size, mix, name):
    make_workload, minimum, target = TARGETS[name]
    workload = make_workload(InputSource(mix, select_size(1, 0.01)))
    compare_speed(workload.function, workload.peers, min_speedup=minimum, target_speedup=target)


@pytest.mark.parametrize("name", BLOCKED_TARGETS)
def test_against_blocked_matrix_products(compare_speed, select_size, mix, name):
    # Fewer rows would leave components empty, and only aedfast's EM reinitializes those.
    workload = TARGETS[name][0](InputSource(mix, select_size(1, 0.4)))
    expected = workload.function()
    for peer_name, run_peer in workload.blocked_peers.items():
        assert np.linalg.norm(run_peer() - expected) < 1e-3 * np.linalg.norm(expected), peer_name
    compare_speed(workload.function, workload.blocked_peers)


@pytest.mark.parametrize("name", OTHER_SHAPES)
def test_shape(compare_speed, select_size, name):
    workload = OTHER_SHAPES[name](InputSource(None, select_size(1, 0.01)))
    compare_speed(workload.function, workload.peers)


def test_fit_with_initialization(compare_speed, select_size):
    _, rows = generate_mixture_data(select_size(50_000, 500), 21, 64)
    gmm = aedfast.DiagonalGMM(64, random_state=0)
    peer = GaussianMixture(64, covariance_type="diag", random_state=0)
    compare_speed(lambda: gmm.fit(rows), {"scikit-learn": lambda: peer.fit(rows)})
    assert np.isfinite(gmm.lower_bound_)
