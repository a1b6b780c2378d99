"""An ordered map over recordings, on threads or a Dask cluster, that returns errors as values."""

import os
import pickle
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from operator import length_hint
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

lazy from cloudpickle import dumps
lazy from dask import config, utils
lazy from distributed import KilledWorker

from aedfast import __version__
from aedfast._utils.threads import (
    BatchFunction,
    limit_threads,
    map_batches,
    run_batch,
    run_jobs_individually,
    schedule_batches,
)
from aedfast.audio.discovery import make_job_path_absolute
from aedfast.exceptions import AedfastError, AedfastWarning, AudioError, InputError

type Progress = Callable[[str, int, int], None]
"""Called with a stage's name, its completed count and its total count."""
type OnError = Callable[[int, AudioError], None]
"""Called with an unreadable recording's index and error."""

TASK_SECONDS = 0.15  # the target duration, since Dask spends a few milliseconds on each task
TASK_BYTES_PER_SECOND = 20e6  # counts transfer time as work, which limits a task's size
MAX_JOBS_PER_TASK = 2048
TASKS_PER_THREAD = 3  # in flight
POLL_SECONDS = 2  # the interval at which the cluster's threads are counted
TIMEOUT_SETTING = "distributed.comm.timeouts.connect"  # Dask's own; 30 s by default

_client: ContextVar[Any] = ContextVar("aedfast_client", default=None)


def map_recordings[Result](
    work: Callable[[Any], Result],
    jobs: Iterable[Any],
    stage: str = "",
    progress: Progress | None = None,
    *,
    n_threads: int | None = None,
    scheduler: Any = None,
) -> Iterator[Result | AudioError]:
    """Yield ``work(job)`` for each job in order, or the ``AudioError`` that it raised.

    A job is a recording, or a tuple that begins with one. ``jobs`` is consumed lazily, and closing
    the iterator cancels the running jobs. They run on ``scheduler``, on the enclosing ``cluster``,
    or else on ``n_threads`` threads. If ``work`` has a ``batch`` method, which must be a
    ``BatchFunction`` that returns its errors, that is called instead.
    """
    batch_function = getattr(
        work, "batch", partial(run_jobs_individually, partial(capture_audio_error, work))
    )
    scheduler, total = get_active_client() if scheduler is None else scheduler, length_hint(jobs)
    if scheduler is None:
        results = map_batches(batch_function, jobs, n_threads)
    else:
        working_directory = os.path.join(os.getcwd(), "")  # noqa: PTH109, PTH118
        results = map_on_cluster(batch_function, iter(jobs), scheduler, working_directory)
    return track_progress(results, total, stage, progress) if progress else results


def capture_audio_error[Result](work: Callable[[Any], Result], job: Any) -> Result | AudioError:
    """Return ``work(job)`` or its ``AudioError``, so that one failure does not stop the rest."""
    try:
        return work(job)
    except AudioError as error:
        return error.with_traceback(None)


def track_progress[Result](
    results: Iterable[Result], total: int, stage: str, progress: Progress | None
) -> Iterator[Result]:
    """Yield the results, and report each to ``progress`` as one of ``total`` in ``stage``."""
    if progress:
        progress(stage, 0, total)
    for done_count, result in enumerate(results, 1):
        if progress:
            progress(stage, done_count, total)
        yield result


def skip_failures[Result](
    results: Iterable[Result | AudioError], on_error: OnError | None = None
) -> Iterator[tuple[int, Result]]:
    """Yield each result with its index. Pass an error to ``on_error``, or else raise it."""
    for index, result in enumerate(results):
        if not isinstance(result, AudioError):
            yield index, result
        elif on_error:
            on_error(index, result)
        else:
            raise result


@contextmanager
def cluster(scheduler: Any) -> Iterator[None]:
    """Run the per-recording work inside the block on a Dask cluster.

    The workers need this release of aedfast, and the recordings under the same paths.

    Parameters
    ----------
    scheduler
        A ``distributed.Client``, or a scheduler's address. None keeps the enclosing setting.
    """
    with _connect_client(_client.get() if scheduler is None else scheduler) as client:
        token = _client.set(client)
        try:
            yield
        finally:
            _client.reset(token)


def get_active_client() -> Any:
    """Return the client of the enclosing ``cluster``, or None."""
    return _client.get()


@contextmanager
def _connect_client(scheduler: Any) -> Iterator[Any]:
    if scheduler is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise InputError("a scheduler needs Dask; install it with aedfast[dask]") from None
    if isinstance(scheduler, Client):
        yield scheduler
        return
    if not isinstance(scheduler, str) or not scheduler.strip():
        raise InputError(f"scheduler must be an address or a distributed.Client, not {scheduler!r}")
    try:
        client = Client(scheduler, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {scheduler} ({error})") from None
    with client:
        yield client


def map_on_cluster[Result](
    work: BatchFunction[Any, Result], jobs: Iterator[Any], scheduler: Any, working_directory: str
) -> Iterator[Result]:
    """Yield each job's result in order. Relative paths start from ``working_directory``."""
    with _connect_client(scheduler) as client:
        tasks = _ClusterTasks(client, work, working_directory)
        yield from schedule_batches(
            tasks.submit_batch, jobs, tasks.get_task_limit, tasks.seconds, MAX_JOBS_PER_TASK
        )


class _ClusterTasks:
    """The batches of one map on a cluster, whose workers or scheduler may be lost at any time."""

    def __init__(self, client: Any, work: BatchFunction[Any, Any], working_directory: str) -> None:
        # Each task carries the model, so it can run anywhere, and again if its worker dies. As
        # bytes, no file name can be mistaken for one of Dask's keys.
        self._pickled_work = dumps(work)
        self._client, self._working_directory = client, working_directory
        self.seconds = max(TASK_SECONDS, 10 * len(self._pickled_work) / TASK_BYTES_PER_SECOND)
        self._timeout = float(utils.parse_timedelta(config.get(TIMEOUT_SETTING)))
        self._address = getattr(client.scheduler, "address", "an unknown address")
        self._futures: WeakSet[Any] = WeakSet()
        self._poll_time, self._n_threads = -float("inf"), 1
        self._idle_since = time.monotonic()

    @contextmanager
    def _check_connection(self) -> Iterator[None]:
        try:
            if self._client.status != "running":
                raise CancelledError
            yield
        except OSError, CancelledError:
            raise AedfastError(f"lost the Dask scheduler at {self._address}") from None

    def get_task_limit(self) -> int:
        """Return how many tasks to keep in flight. Raise after a timeout without any worker."""
        if (now := time.monotonic()) > self._poll_time + POLL_SECONDS:
            with self._check_connection():
                thread_count = sum(self._client.nthreads(callback_timeout=self._timeout).values())
            message = f"the Dask cluster at {self._address} has no workers"
            if self._n_threads and not thread_count:
                self._idle_since = now
                warnings.warn(f"{message}; waiting {self._timeout:g} s", AedfastWarning, 2)
            elif not thread_count and now > self._idle_since + self._timeout:
                raise AedfastError(f"{message}; start some, or raise Dask's {TIMEOUT_SETTING}")
            self._poll_time, self._n_threads = now, thread_count
        return TASKS_PER_THREAD * max(self._n_threads, 1)

    def submit_batch(self, batch: list[Any]) -> Any:
        future = self._submit_task(batch)
        get_result = partial(self._get_batch_result, future, batch[0])
        return SimpleNamespace(done=future.done, result=get_result)

    def _submit_task(self, batch: list[Any]) -> Any:
        arguments = self._pickled_work, dumps(batch), self._working_directory, self.seconds
        key = f"aedfast-{os.urandom(16).hex()}"
        with self._check_connection():
            future = self._client.submit(_run_on_worker, __version__, *arguments, key=key)
        self._futures.add(future)
        return future

    def _wait_for_task(self, future: Any) -> Any:
        """Wait for a task, and return its result or its error."""
        while True:
            with self._check_connection(), suppress(TimeoutError):
                error = future.exception(POLL_SECONDS)
                if future.cancelled():
                    raise CancelledError
                return error or future.result(self._timeout)
            self.get_task_limit()

    def _get_batch_result(self, future: Any, first_job: Any) -> Any:
        outcome = self._wait_for_task(future)
        if isinstance(outcome, KilledWorker):
            # Dask reports every task of a dead worker as failed, so the first job is retried alone
            # on an idle cluster. The remaining jobs are then submitted one at a time.
            for other_future in list(self._futures):
                self._wait_for_task(other_future)
            outcome = self._wait_for_task(self._submit_task([first_job]))
            if isinstance(outcome, KilledWorker):
                cause = "every Dask worker that tried it died, perhaps for lack of memory"
                outcome = [AudioError(_get_recording(first_job), cause)], self.seconds
        if isinstance(outcome, ImportError):
            raise AedfastError(f"a Dask worker cannot load aedfast ({outcome})")
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome


_unpickle_work = lru_cache(maxsize=2)(pickle.loads)  # a model builds its tables once per worker


def _get_recording(job: Any) -> Any:
    return _get_recording(job[0]) if type(job) is tuple else job


def _run_on_worker(
    version: str, work: bytes, batch: bytes, working_directory: str, seconds: float
) -> tuple[list[Any], float]:
    """Run a batch on a worker. Relative paths start from the client's ``working_directory``."""
    if version != __version__:
        raise InputError(f"a worker has aedfast {__version__}, and the client has {version}")
    jobs = pickle.loads(batch)
    absolute_jobs = [make_job_path_absolute(job, working_directory) for job in jobs]
    with limit_threads(1):
        results, job_seconds = run_batch(_unpickle_work(work), absolute_jobs, 3 * seconds)
    for index, result in enumerate(results):
        if isinstance(result, AudioError) and absolute_jobs[index] is not jobs[index]:
            results[index] = AudioError(_get_recording(jobs[index]), result.cause)
    return results, max(job_seconds, len(batch) / len(jobs) / TASK_BYTES_PER_SECOND)
