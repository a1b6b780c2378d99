import numpy as np
import pytest

from aedfast.mil.solvers.adam import Adam


@pytest.mark.parametrize("shape", [(1, 1), (7, 3), (5, 37)])
def test_steps_match_reference_equations(shape):
    rng = np.random.default_rng(0)
    start, decay = rng.standard_normal(shape, np.float32), rng.random(shape[1], np.float32)
    adam, point, mean, square = Adam(start.copy(), 0.3), start.astype(float), 0, 0
    for t in range(1, 15):
        adam.apply_gradient(gradient := rng.standard_normal(shape, np.float32), decay)
        total = gradient + decay * point
        mean, square = 0.9 * mean + 0.1 * total, 0.99 * square + 0.01 * (total**2).sum(0)
        point -= 0.3 * min(1, t / 10) * mean / (1 - 0.9**t) / np.sqrt(square / (1 - 0.99**t))
    np.testing.assert_allclose(adam.parameters, point, atol=1e-5)
    np.testing.assert_allclose(adam.squared_norms, (point**2).sum(0), atol=1e-4)
