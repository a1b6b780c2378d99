"""Contents and threading behaviour of the installed package."""

import os
import subprocess
import sys
from ctypes.util import find_library
from importlib import import_module
from importlib.resources import files
from pathlib import Path

import pytest
from joblib import cpu_count

from aedfast._core._runtime import get_openmp_threads

SOURCE = Path(__file__).parents[1] / "src/aedfast"

# Runs in a new process, since a thread limit applies only to libraries that are already loaded.
COUNT_STARTED_THREADS_SCRIPT = """
import os, sys
import numpy as np, scipy.linalg, threadpoolctl
import aedfast
from contextlib import nullcontext

def count_threads():
    return len(os.listdir("/proc/self/task"))

with threadpoolctl.threadpool_limits(1) if "limited" in sys.argv else nullcontext():
    mfcc, before = aedfast.mfcc, count_threads()
    mfcc(np.random.default_rng(0).random(60 * 16000, np.float32), 16000)
    print(count_threads() - before)
"""

requires_multiple_cores = pytest.mark.skipif(cpu_count() < 2, reason="there is one core")


def run_python(code, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.check_output(command, env=environment | variables, text=True)


def test_stubs_type_marker_and_templates_are_installed():
    expected = [
        path.relative_to(SOURCE).as_posix()
        for suffix in ("py", "pyi", "typed", "html", "css", "js")
        for path in SOURCE.rglob(f"*.{suffix}")
    ]
    assert {"py.typed", "_core/_gmm.pyi", "report/page.html"} < set(expected)
    assert [name for name in expected if not (files("aedfast") / name).is_file()] == []


@pytest.mark.parametrize("name", sorted(path.stem for path in SOURCE.glob("_core/**/*.pyx")))
def test_each_extension_is_built_and_has_a_stub(name):
    assert import_module(f"aedfast._core.{name}").__file__.endswith((".so", ".pyd"))
    assert (files("aedfast") / "_core" / f"{name}.pyi").is_file()


@requires_multiple_cores
@pytest.mark.skipif(sys.platform != "linux", reason="threads are counted in /proc")
@pytest.mark.skipif(not get_openmp_threads(), reason="this build has no OpenMP")
def test_threadpoolctl_limit_applies_to_first_call():
    assert int(run_python(COUNT_STARTED_THREADS_SCRIPT)) > 0
    assert int(run_python(COUNT_STARTED_THREADS_SCRIPT, "limited")) == 0


@requires_multiple_cores
def test_omp_num_threads_limits_thread_count():
    code = "from aedfast._utils.threads import get_thread_count; print(get_thread_count())"
    assert int(run_python(code, OMP_NUM_THREADS="1")) == 1


FORK_SCRIPT = """
import ctypes, os, signal, sys
import numpy as np
if "early" in sys.argv:
    import aedfast
callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)
ctypes.CDLL("libgomp.so.1").GOMP_parallel(callback, None, 2, 0)  # as any other package might
if not os.fork():
    signal.alarm(120)  # timeout in case of a deadlock
    import aedfast
    samples = np.random.default_rng(0).random(60 * 16000, np.float32)
    parallel, serial = (aedfast.mfcc(samples, 16000, n_threads=n) for n in (2, 1))
    print(len(parallel), (parallel == serial).all())
else:
    os.wait()
"""


@pytest.mark.skipif(not find_library("gomp"), reason="there is no libgomp")
@pytest.mark.parametrize("imported", ["early", "late"])
def test_kernels_run_in_forked_child_after_openmp_use(imported):
    assert run_python(FORK_SCRIPT, imported) == "6001 True\n"
