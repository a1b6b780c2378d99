import itertools
import threading
import time
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aedfast import InputError
from aedfast._utils import threads
from aedfast._utils.threads import (
    MAX_BATCH_SIZE,
    MAX_PENDING_BATCHES,
    get_thread_count,
    limit_threads,
    map_batches,
    map_jobs,
    raise_if_cancelled,
    run_jobs_individually,
    run_on_idle_threads,
)

TIMEOUT_SECONDS = 300  # reached only by a failing test


@given(st.integers(0, 400), st.integers(1, 4))
def test_results_preserve_input_order(n, n_threads):
    expected = [str(i) for i in range(n)]
    assert list(map_jobs(str, range(n), n_threads)) == expected
    assert list(map_batches(partial(run_jobs_individually, str), range(n), n_threads)) == expected


def test_pooled_jobs_get_one_thread_and_single_job_gets_all():
    assert list(map_jobs(lambda _: get_thread_count(), range(3), 5)) == [1, 1, 1]
    assert list(map_jobs(lambda _: get_thread_count(), range(1), 5)) == [5]
    with limit_threads(3):
        assert (get_thread_count(), get_thread_count(7)) == (3, 7)


@pytest.mark.parametrize("n_threads", [0, -2, 1.5, 10**6])
def test_invalid_thread_count_raises_input_error(n_threads):
    with pytest.raises(InputError, match="n_threads"):
        get_thread_count(n_threads)


def test_exception_is_raised_at_its_job_index():
    results = map_jobs(lambda n: 6 // n, [3, 2, 0, 1], 2)
    assert (next(results), next(results)) == (2, 3)
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_short_jobs_are_batched_with_bounded_lookahead():
    jobs, sizes = itertools.count(), []

    def run_jobs(batch):
        sizes.append(len(batch))
        yield batch

    for done in itertools.islice(map_batches(run_jobs, jobs, 2), 5000):
        assert sum(sizes) - done <= 2 * MAX_PENDING_BATCHES * MAX_BATCH_SIZE
    assert max(sizes) == MAX_BATCH_SIZE


def test_unfinished_jobs_of_batch_run_exactly_once():
    done = []

    def run_job(i):
        done.append(i)
        time.sleep(0.1 if 150 <= i < 156 else 0)
        return i

    assert list(map_batches(partial(run_jobs_individually, run_job), range(300), 2)) == list(
        range(300)
    )
    assert sorted(done) == list(range(300))


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_idle_threads_run_tasks_of_long_job(n_jobs):
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def run_job(is_long):
        return sorted(run_on_idle_threads([barrier.wait] * 6)) if is_long else []

    results = list(map_jobs(run_job, [False, True][-n_jobs:], 3))
    assert results[-1] == [0, 0, 0, 1, 1, 1]


@given(st.integers(1, 4), st.lists(st.integers(0, 30), max_size=5))
def test_task_results_preserve_order(n_threads, sizes):
    def run_job(size):
        return list(run_on_idle_threads(partial(abs, -i) for i in range(size)))

    assert list(map_jobs(run_job, sizes, n_threads)) == [list(range(size)) for size in sizes]


def test_closing_iterator_cancels_running_jobs():
    started, finished = threading.Event(), threading.Event()

    def run_job(is_endless):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        try:
            while is_endless and time.monotonic() < deadline:
                started.set()
                raise_if_cancelled()
                time.sleep(0.001)
        finally:
            if is_endless:
                finished.set()
        return started.wait(TIMEOUT_SECONDS)

    results = map_jobs(run_job, [False, True], 2)
    next(results)
    results.close()
    assert finished.wait(TIMEOUT_SECONDS / 2)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "1600000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_cgroup_quota_limits_core_count(files, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(threads, "CGROUP_DIRECTORY", tmp_path)
    monkeypatch.setattr("os.process_cpu_count", lambda: 8)
    assert threads._count_usable_cores.__wrapped__() == expected
