"""The bindings reject arguments that would make a kernel access memory out of bounds."""

import numpy as np
import pytest

from aedfast._core import _linear

pytestmark = pytest.mark.kernel

SCORES = np.zeros((5, 3), np.float32)


@pytest.mark.parametrize(
    ("sizes", "gradients", "message"),
    [
        ([2, 4], None, "len(scores) must be 6, got 5"),
        ([5, 0], None, "sizes[i] must be at least 1, got 0"),
        ([2, 3], np.zeros((5, 2), np.float32), "gradients.shape must be (5, 3), got (5, 2)"),
    ],
)
def test_size_error_includes_argument_and_value(sizes, gradients, message):
    with pytest.raises(ValueError, match="must be") as error:
        _linear.pool_scores(SCORES, np.array(sizes, np.int64), 1.0, gradients)
    assert str(error.value) == message


def test_invalid_bag_error_includes_index():
    affine = _linear.Affine(np.ones((2, 3), np.float32), np.ones(2, np.float32))
    with pytest.raises(ValueError, match=r"bags\[1\] must be .* with 3 columns"):
        affine.score_bags([SCORES, SCORES.T], None, 1)
