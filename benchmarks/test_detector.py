"""Each method's training and scanning, the model file, and start-up."""

import subprocess
import sys

import pytest

import aedfast
from aedfast.methods import METHODS
from tests.sounds import make_class_clips, make_scene


@pytest.fixture(scope="module")
def clips(select_size):
    return make_class_clips(select_size(40, 2), seconds=select_size(5, 1))


@pytest.fixture(scope="module", params=METHODS)
def detector(request, clips, select_size):
    return aedfast.Detector(request.param, n_synthetic=select_size(48, 4)).fit(*clips)


def test_fit(compare_speed, detector, clips):
    compare_speed(lambda: aedfast.Detector(**detector.get_params()).fit(*clips), rounds=3)


@pytest.mark.parametrize("seconds", [1, 600])
def test_detect(compare_speed, detector, seconds, select_size):
    recording = make_scene(select_size(seconds, 1), [(0, 1, "hum")])
    compare_speed(lambda: detector.detect(recording))


def test_load(compare_speed, detector, tmp_path):
    detector.save(tmp_path / "m.aed")
    compare_speed(lambda: aedfast.load(tmp_path / "m.aed"))


@pytest.mark.parametrize(
    "arguments", [["-c", "import aedfast"], ["-m", "aedfast", "--help"]], ids=["import", "help"]
)
def test_startup(compare_speed, arguments):
    command = [sys.executable, *arguments]
    compare_speed(lambda: subprocess.run(command, check=True, capture_output=True), rounds=5)
