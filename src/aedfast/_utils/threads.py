"""Thread management: a thread pool over many jobs, or OpenMP within one job, but never both.

A long job submits its tasks to the pool's idle threads. OpenMP is unsuitable for that, because its
threads spin between calls on the core that the decoder needs.
"""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol

lazy from threadpoolctl import ThreadpoolController

from aedfast import _core
from aedfast._core import _runtime
from aedfast._utils.validation import check_integer

MAX_THREADS = 1024
MAX_PENDING_BATCHES = 4  # per thread; enough that one long job does not stall the others
BATCH_SECONDS = 0.03  # of work: far more than the cost of dispatching a batch
MAX_BATCH_SIZE = 96
MAX_PENDING_TASKS = 32
CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
QUOTA_FILES = ("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")  # versions 2 and 1

type BatchFunction[Job, Result] = Callable[[list[Job]], Iterable[list[Result]]]
"""Processes a list of jobs, and yields their results in order, in lists of any length."""

_thread_limit: ContextVar[int | None] = ContextVar("aedfast_threads", default=None)
_current_pool: ContextVar[_WorkerPool | None] = ContextVar("aedfast_workers", default=None)
_blas_lock = threading.Lock()
_blas_user_count = 0
_blas_limit = ExitStack()


def _reset_blas_lock() -> None:
    global _blas_lock
    _blas_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_blas_lock)


@cache
def _count_usable_cores() -> int:
    """Return the cores that CPU affinity and any cgroup quota allow. joblib is slow to import."""
    cores = os.process_cpu_count() or 1
    for names in QUOTA_FILES:
        with suppress(OSError, ValueError):  # both "max" and -1 mean no quota
            text = " ".join((CGROUP_DIRECTORY / name).read_text("ascii") for name in names)
            quota, period = map(int, text.split())
            cores = min(cores, -(-quota // period)) if quota > 0 else cores
    return cores


def get_thread_count(n_threads: int | None = None) -> int:
    """Return ``n_threads``, or for None or -1 the ``limit_threads`` in force, or every core.

    The last default respects ``OMP_NUM_THREADS`` and threadpoolctl.
    """
    if n_threads is not None and n_threads != -1:
        return check_integer(n_threads, "n_threads", maximum=MAX_THREADS)
    if limit := _thread_limit.get():
        return limit
    openmp_count, configured = _runtime.get_openmp_threads(), _runtime.get_omp_num_threads()
    if configured > 0:
        return openmp_count or min(configured, MAX_THREADS)  # 0 in a build without OpenMP
    return min(openmp_count or MAX_THREADS, _count_usable_cores())


def get_kernel_threads(n_threads: int | None = None) -> int:
    """Return the threads for one kernel call. After a fork it is 1, since libgomp would hang."""
    count = get_thread_count(n_threads)
    return 1 if _core.is_forked_child else count


@contextmanager
def limit_threads(n_threads: int | None) -> Iterator[None]:
    """Make ``n_threads`` the default for everything that this thread calls."""
    token = _thread_limit.set(get_thread_count(n_threads))
    try:
        yield
    finally:
        _thread_limit.reset(token)


@lru_cache(maxsize=1)
def _get_threadpool_controller(n_modules: int) -> Any:
    """Cached by ``n_modules``: the search is slow, and only an import can load another BLAS."""
    return ThreadpoolController()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, for a deterministic summation order and no oversubscription.

    The limit is process-wide, so the last of several concurrent users restores it.
    """
    global _blas_user_count
    with _blas_lock:
        if not _blas_user_count:
            _blas_limit.enter_context(
                _get_threadpool_controller(len(sys.modules)).limit(limits=1, user_api="blas")
            )
        _blas_user_count += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_user_count -= 1
            if not _blas_user_count:
                _blas_limit.close()


class _WorkerPool:
    """The thread pool of one ``map_batches`` call. ``queued`` contains the unfinished batches."""

    def __init__(self, size: int) -> None:
        self.size, self.is_stopped = size, False
        self.queued: set[Future[Any]] = set()
        self.executor = ThreadPoolExecutor(max(size, 1), "aedfast")  # threads start when needed

    def run_task[Result](self, task: Callable[[], Result], n_threads: int = 1) -> Result:
        pool_token, limit_token = _current_pool.set(self), _thread_limit.set(n_threads)
        try:
            return task()
        finally:
            _current_pool.reset(pool_token)
            _thread_limit.reset(limit_token)

    def submit_task[Result](self, task: Callable[[], Result]) -> Future[Result]:
        future = self.executor.submit(self.run_task, task)
        self.queued.add(future)
        future.add_done_callback(self.queued.discard)
        return future

    def stop_workers(self) -> None:
        self.is_stopped = True
        self.executor.shutdown(wait=False, cancel_futures=True)


class PendingBatch(Protocol):
    def done(self) -> bool: ...
    def result(self) -> Any: ...


def run_batch[Job, Result](
    work: BatchFunction[Job, Result], jobs: list[Job], seconds: float
) -> tuple[list[Result], float]:
    """Return the results that are ready after about ``seconds``, and the mean seconds per job."""
    start, results = time.perf_counter(), []
    for partial_results in work(jobs):
        results += partial_results
        if time.perf_counter() - start > seconds:
            break
    return results, (time.perf_counter() - start) / len(results)


def schedule_batches[Job](
    submit: Callable[[list[Job]], PendingBatch],
    jobs: Iterator[Job],
    get_max_pending: Callable[[], int],
    seconds: float,
    max_batch_size: int,
) -> Iterator[Any]:
    """Yield every job's result in order, from batches that are sized to take about ``seconds``.

    ``submit`` starts ``run_batch`` on a worker. The unfinished jobs of a batch are resubmitted,
    so that long jobs that follow short ones are not all left to one worker.
    """
    pending: deque[tuple[list[Job], PendingBatch]] = deque()
    size, has_more = 1, True
    while has_more or pending:
        must_collect = pending and (len(pending) >= get_max_pending() or pending[0][1].done())
        if has_more and not must_collect:
            batch = list(islice(jobs, size))
            has_more = len(batch) == size
            if batch:
                pending.append((batch, submit(batch)))
            continue
        batch, future = pending.popleft()
        results, job_seconds = future.result()
        size = max(1, min(int(seconds / max(job_seconds, 1e-9)), 4 * len(results), max_batch_size))
        parts = [batch[start : start + size] for start in range(len(results), len(batch), size)]
        pending.extendleft(reversed([(part, submit(part)) for part in parts]))
        yield from results


def map_batches[Job, Result](
    work: BatchFunction[Job, Result],
    jobs: Iterable[Job],
    n_threads: int | None = None,
    max_batch_size: int = MAX_BATCH_SIZE,
) -> Iterator[Result]:
    """Yield every job's result in order, consuming ``jobs`` with a bounded lookahead.

    Batches share a pool, with one thread each. A single job gets every thread. Once the iterator
    is closed, running jobs stop at their next ``raise_if_cancelled``.
    """
    count, jobs = get_thread_count(n_threads), iter(jobs)
    first = list(islice(jobs, 2 if count > 1 else 0))
    jobs, is_pooled = chain(first, jobs), len(first) == 2
    workers = _WorkerPool(count if is_pooled else count - 1)

    def submit_batch(batch: list[Job]) -> PendingBatch:
        task = partial(run_batch, work, batch, 3 * BATCH_SECONDS)
        if is_pooled:
            return workers.submit_task(task)
        return _make_finished_future(workers.run_task(task, count))

    try:
        yield from schedule_batches(
            submit_batch, jobs, lambda: MAX_PENDING_BATCHES * count, BATCH_SECONDS, max_batch_size
        )
    finally:
        workers.stop_workers()


def run_jobs_individually[Job, Result](
    function: Callable[[Job], Result], jobs: list[Job]
) -> Iterator[list[Result]]:
    return ([function(job)] for job in jobs)


def map_jobs[Job, Result](
    function: Callable[[Job], Result], jobs: Iterable[Job], n_threads: int | None = None
) -> Iterator[Result]:
    """Yield ``function(job)`` in order, as ``map_batches`` does, with one job per batch."""
    return map_batches(partial(run_jobs_individually, function), jobs, n_threads, max_batch_size=1)


def run_on_idle_threads[Result](tasks: Iterable[Callable[[], Result]]) -> Iterator[Result]:
    """Yield the results of a job's tasks in order, running them on any idle threads.

    Producing the next task, such as by decoding, can only happen on the calling thread, so it has
    priority there. The caller should limit its kernels to one thread.
    """
    workers = _current_pool.get()
    if workers is None:
        yield from (task() for task in tasks)
        return
    pending: deque[list[Any]] = deque()  # [future, task] pairs
    max_pending = min(2 * workers.size + 2, MAX_PENDING_TASKS)

    def pop_result() -> Any:
        for entry in pending:
            if pending[0][0].done():
                break
            if entry[0].cancel():  # it has not started, so run it here instead of waiting
                entry[0] = _make_finished_future(entry[1]())
        return pending.popleft()[0].result()

    for task in tasks:
        if not pending and len(workers.queued) >= workers.size:
            yield task()
            continue
        pending.append([workers.executor.submit(workers.run_task, task), task])
        while pending and (len(pending) >= max_pending or pending[0][0].done()):
            yield pop_result()
    while pending:
        yield pop_result()


def has_idle_threads() -> bool:
    """Return whether ``run_on_idle_threads`` would now find an idle thread."""
    workers = _current_pool.get()
    return workers is not None and len(workers.queued) < workers.size


def raise_if_cancelled() -> None:
    """Raise ``CancelledError`` if the result is no longer needed, so that Ctrl-C is prompt."""
    # At exit, Python waits for the pool before it closes an iterator that is still referenced.
    if (workers := _current_pool.get()) and (
        workers.is_stopped or getattr(threading, "_SHUTTING_DOWN", False)
    ):
        raise CancelledError


def _make_finished_future[Result](result: Result) -> Future[Result]:
    future: Future[Result] = Future()
    future.set_result(result)
    return future
