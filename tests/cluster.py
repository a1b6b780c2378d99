"""A real Dask scheduler and two workers, on loopback. The benchmarks use them too."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

TIMEOUT_SECONDS = 300  # seconds; reached only if a test is about to fail
LOOPBACK_FLAGS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def start_cluster(directory, n_workers=2):
    """Yield the address, and the processes with the scheduler last. They run in ``directory``."""
    processes = []
    paths = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    environment = os.environ | {"PYTHONPATH": paths, "DASK_TEMPORARY_DIRECTORY": str(directory)}
    environment["DASK_LOGGING__DISTRIBUTED"] = "warning"

    def start_process(*arguments):
        command = [
            sys.executable,
            "-m",
            "dask",
            *arguments,
            *LOOPBACK_FLAGS,
            "--scheduler-file",
            "s.json",
        ]
        processes.append(subprocess.Popen(command, cwd=directory, env=environment))

    try:
        start_process("scheduler", "--port", "0")
        for _ in range(n_workers):
            start_process("worker", "--nthreads", "1", "--no-nanny")
        deadline, file = time.monotonic() + TIMEOUT_SECONDS, directory / "s.json"
        while not (file.exists() and file.read_text().rstrip().endswith("\n}")):
            assert time.monotonic() < deadline
            assert processes[0].poll() is None
            time.sleep(0.05)
        yield json.loads(file.read_text())["address"], processes[::-1]
    finally:
        for process in processes:
            process.kill()
            process.wait()
