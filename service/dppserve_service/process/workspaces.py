"""Where the work on blocks of rows runs for a request or a job."""

import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from dppserve.runtime import Cost, Rows, Task, Workspace, one_blas_thread
from dppserve_service.base.errors import DeadlineError
from dppserve_service.base.settings import Settings
from dppserve_service.base.waiting import QUICK_SECONDS
from dppserve_service.disk.scratch import HeapThenDisk
from dppserve_service.process.tuning import give_way

Listener = Callable[[str, int, int], None]
Admit = Callable[[float, float], None]

# Below this, sending tasks to a cluster costs more than it saves.
_CLUSTER_FROM_SECONDS = 2.0
_SPARED_SECONDS = 0.1
_BLOCKS_A_THREAD = 2


class _HeavyThreads(ThreadPoolExecutor):
    """Until the time `spared_until`, one thread fewer works.

    A low priority is not enough: a request that finds every core busy can wait for the scheduler's next tick.
    """

    def __init__(self, n_threads: int) -> None:
        super().__init__(n_threads, "heavy-blocks", give_way)
        self.spared_until = 0.0
        self._all_but_one = threading.Semaphore(max(1, n_threads - 1))

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        def run() -> Any:
            with self._all_but_one if time.perf_counter() < self.spared_until else nullcontext():
                return function(*arguments, **keywords)

        return super().submit(run)


class _QuickWorkspace(Workspace):
    """If each block can have a core, the request's own thread runs the first. That saves waking two threads in turn."""

    def results(self, task: Task, ranges: Sequence[Rows], waiting: Callable[[], None]) -> Generator[Any, None, None]:
        if self.executor is None or _BLOCKS_A_THREAD * len(ranges) > self.in_flight:
            yield from super().results(task, ranges, waiting)
            return
        alone = replace(self, executor=None, report=None)

        def run(rows: Rows) -> Any:
            with one_blas_thread(), alone.active():
                return task.on(rows)

        others = [self.executor.submit(run, rows) for rows in ranges[1:]]
        yield from map(run, ranges[:1])
        yield from (other.result() for other in others)


class Workspaces:
    """One for each server process. Quick requests have threads of their own, so they never wait for heavy blocks."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._threads = settings.threads
        self._spill = settings.data_dir / "staging"
        self._quick = ThreadPoolExecutor(self._threads, "quick-blocks")
        self._heavy = _HeavyThreads(self._threads)
        self._cluster = None
        if settings.dask_scheduler:
            from dppserve_service.process.cluster import Cluster  # A command has no need of it.

            self._cluster = Cluster(settings.dask_scheduler, settings.store_url)

    def for_request(
        self, deadline: float, cost: Cost, listener: Listener | None = None, admit: Admit | None = None
    ) -> Workspace:
        """A workspace that stops its work once `time.perf_counter()` passes `deadline`."""
        seconds = self._settings.max_request_seconds

        def report(stage: str, done: int, total: int) -> None:
            if time.perf_counter() > deadline:
                raise DeadlineError.after(seconds)
            if listener:
                listener(stage, done, total)

        executor = self._quick if cost.seconds <= QUICK_SECONDS else self._heavy
        return self._workspace(executor, report, seconds, admit, far=cost.seconds >= _CLUSTER_FROM_SECONDS)

    def spare_a_core(self) -> None:
        """Call when a request has been answered on the event loop: more are likely to follow."""
        self._heavy.spared_until = time.perf_counter() + _SPARED_SECONDS

    def for_job(self, report: Listener) -> Workspace:
        """A workspace with a job's limits. `report` hears of its progress, and may raise to stop it."""
        return self._workspace(self._heavy, report, self._settings.max_job_seconds, None, far=True)

    def for_upload(self, admit: Admit) -> Workspace:
        """A workspace with a job's limits and threads, since an upload has no deadline. It uses no cluster."""
        return self._workspace(self._heavy, None, self._settings.max_job_seconds, admit, far=False)

    def close(self) -> None:
        for executor in (self._quick, self._heavy):
            executor.shutdown(wait=False)
        if self._cluster:
            self._cluster.close()

    def _workspace(
        self, executor: Executor, report: Listener | None, seconds: float, admit: Admit | None, *, far: bool
    ) -> Workspace:
        threads = executor if self._threads > 1 else None
        limits = seconds, self._settings.memory_budget_bytes, _BLOCKS_A_THREAD * self._threads, admit
        local = _QuickWorkspace if executor is self._quick else Workspace
        kind = self._cluster.workspace if far and self._cluster else local
        return kind(threads, HeapThenDisk(self._spill), report, *limits)
