"""The SIMD tier is selected at import, so each tier's kernel tests run in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from aedfast._core._runtime import BEST_TIER, TIER, TIERS

TEST_FILE = Path(__file__)


def run_python(tier, *arguments):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=TEST_FILE.parents[1],
        env={**os.environ, "AEDFAST_SIMD": tier},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("tier", TIERS)
def test_kernel_tests_pass_on_tier(tier):
    if TIERS.index(tier) > BEST_TIER:
        pytest.skip(f"this processor has no {tier}")
    if tier == TIERS[TIER] and "AEDFAST_EVERY_TIER" not in os.environ:
        pytest.skip("the kernel tests run on this tier in this process")
    # Collecting the other files would import every optional library.
    files = [
        path for path in TEST_FILE.parent.rglob("test_*.py") if b"mark.kernel" in path.read_bytes()
    ]
    options = "-q", "--capture=sys", "-p", "no:cacheprovider"  # preserves sanitizer output
    result = run_python(tier, "-m", "pytest", *options, "-m", "kernel", *sorted(files))
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.kernel
def test_requested_tier_is_selected():
    from aedfast._core._runtime import run_multiply_adds

    requested_tier = os.environ.get("AEDFAST_SIMD", "").lower() or TIERS[BEST_TIER]
    n_lanes = 4 * 2 ** min(TIERS.index(requested_tier), BEST_TIER)
    assert run_multiply_adds(1, 1) == 2 * 12 * n_lanes  # twelve vectors, each multiplied and added


def test_unknown_tier_error_includes_value():
    result = run_python("sse9", "-c", "import aedfast._core._gmm")
    assert "AEDFAST_SIMD must be one of baseline, avx2, avx512, got 'sse9'" in result.stderr
