"""With many classes, ``SmoothMax`` divides its columns among threads."""

import numpy as np

from aedfast import SmoothMax
from aedfast.mil import smooth_max


def test_column_blocks_match_joint_training(monkeypatch):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(41), 3)
    centres = rng.normal(size=(41, 19))
    bags = [centres[c] + rng.normal(0, 0.5, (rng.integers(1, 3), 19)) for c in labels]
    weights = rng.uniform(0.5, 2, len(bags))

    def compute_scores(n_threads):
        model = SmoothMax(n_steps=31, n_threads=n_threads, random_state=0)
        return model.fit(bags, labels, weights).decision_function(bags)

    expected = compute_scores(1)
    monkeypatch.setattr(smooth_max, "SHARD_COLUMNS", 8)
    monkeypatch.setattr(smooth_max, "SHARD_VALUES", 5000)
    np.testing.assert_allclose(actual := compute_scores(1), expected, atol=1e-3)
    np.testing.assert_array_equal(compute_scores(3), actual)
    assert np.mean(actual.argmax(1) == labels) > 0.9
