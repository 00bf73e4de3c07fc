"""Runs queued jobs, one at a time in each server process. A lock on the job keeps other processes from running it."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from dppserve.errors import DppError
from dppserve.runtime import Cost
from dppserve_service.base import errors
from dppserve_service.base.metrics import JOBS
from dppserve_service.base.waiting import REQUEST_ID
from dppserve_service.jobs.job import LEASE_SECONDS, MATRIX, REQUEST, Job, Outcome
from dppserve_service.operations.context import ServerContext
from dppserve_service.operations.jobs import checked_plan
from dppserve_service.operations.plan import to_json
from dppserve_service.operations.table import OPERATIONS
from dppserve_service.process.tuning import give_way
from dppserve_service.process.workspaces import Workspaces
from dppserve_service.schemas.parsing import parse

MOST_RUNS = 3

_INTERRUPTED = (
    f"The server died {MOST_RUNS} times while it ran this job, so it is not run again. If memory ran out, lower "
    "memory_budget_bytes or ask for less; otherwise submit it again."
)
_POLL_SECONDS = 0.5
_PROGRESS_SECONDS = 0.1
_SHUTDOWN_SECONDS = 3.0
_STORAGE_FAILURES = (OSError, errors.StorageUnavailableError, errors.OverloadedError)

logger = logging.getLogger("dppserve")


class _Stopped(BaseException):
    """The job was cancelled or removed, or the server is stopping. Not an `Exception`, so no work catches it."""


class Runner:
    """Starts work once `is_ready()`. `within_budget(cost, work)` calls `work` once there is memory for it."""

    def __init__(
        self,
        context: ServerContext,
        workspaces: Workspaces,
        within_budget: Callable[[Cost, Callable[[], bytes]], bytes],
        is_ready: Callable[[], bool],
    ) -> None:
        self._context, self._jobs, self._settings = context, context.jobs, context.settings
        self._workspaces, self._within_budget, self._is_ready = workspaces, within_budget, is_ready
        self._operations = {each.path: each for each in OPERATIONS if not each.writes}
        self._closed = threading.Event()
        self._running: Job | None = None
        self._worker = threading.Thread(target=self._work, name="jobs", daemon=True)
        self._worker.start()
        threading.Thread(target=self._keep_up, name="jobs-upkeep", daemon=True).start()

    def close(self) -> None:
        """Leave the running job to another process, or the next start. This does not count as a crash."""
        job = self._running
        self._closed.set()
        self._jobs.arrived.set()
        if job is not None:
            with suppress(*_STORAGE_FAILURES):
                self._jobs.release(job)
        self._worker.join(_SHUTDOWN_SECONDS)

    def _work(self) -> None:
        give_way()
        failure = ""
        while not self._closed.is_set():
            self._jobs.arrived.clear()
            try:
                if self._is_ready() and any(map(self._try, self._jobs.unfinished())):
                    continue
                failure = ""
            except _STORAGE_FAILURES as error:
                if not failure:
                    logger.warning("Jobs are waiting: %s", failure := str(error))
            self._jobs.arrived.wait(_POLL_SECONDS)

    def _keep_up(self) -> None:
        while True:
            with suppress(*_STORAGE_FAILURES):
                if (job := self._running) is not None:
                    self._jobs.renew(job)
                self._jobs.sweep()
                self._context.store.expire()
            if self._closed.wait(min(LEASE_SECONDS / 4, max(self._settings.keep_job_seconds / 2, _POLL_SECONDS))):
                return

    def _try(self, job: Job) -> bool:
        """Run `job` unless another process is. True if it was this one's to run."""
        with self._jobs.claim(job) as run:
            if run is None:
                return False
            self._running = job
            REQUEST_ID.set(job.id.encode())
            try:
                report = self._listener(job)
                report("starting", 0, 1)
                if run.number > MOST_RUNS:  # A job that brings its server down must not do so for ever.
                    raise errors.JobInterruptedError(_INTERRUPTED)
                with self._workspaces.for_job(report).active():
                    result = self._through_outages(job, lambda: self._run(job))
                JOBS.labels("succeeded").inc(self._through_outages(job, lambda: self._jobs.succeed(job, result)))
            except _Stopped:
                pass
            except Exception as error:
                if not self._is_over(job):
                    self._fail(job, errors.problem_of(error))
            self._running = None
        return True

    def _through_outages(self, job: Job, step: Callable[[], Any]) -> Any:
        """`step()`, tried again for as long as the storage is away: that is no fault of the job's."""
        while not self._is_over(job):
            with suppress(errors.StorageUnavailableError, errors.OverloadedError):
                return step()
            self._closed.wait(_POLL_SECONDS)
        raise _Stopped

    def _fail(self, job: Job, problem: dict[str, Any]) -> None:
        """On a full disk, wait until the failure can be written: running the job again would not help."""
        while not self._is_over(job):
            try:
                JOBS.labels("failed").inc(self._jobs.end(job, Outcome("failed", time.time(), problem)))
            except _STORAGE_FAILURES:
                self._closed.wait(_POLL_SECONDS)

    def _run(self, job: Job) -> bytes:
        submission = job.submission()
        if (operation := self._operations.get(submission.call)) is None:
            raise DppError(f"This version of dppserve has no call {submission.call}.")
        with job.open(REQUEST, submission.digests[REQUEST]) as file:
            request = parse(operation.request_model, file.read(), self._settings.memory_budget_bytes)
        if submission.matrix:
            with job.open(MATRIX, submission.digests[MATRIX]) as file:
                request = request.model_copy(update={submission.matrix: np.load(file, allow_pickle=False)})
        plan = checked_plan(self._context, operation.plan, request, submission.parameters)
        return self._within_budget(plan.cost, lambda: to_json(plan.run()))

    def _listener(self, job: Job) -> Callable[[str, int, int], None]:
        seconds = self._settings.max_job_seconds
        deadline, due = time.monotonic() + seconds, 0.0

        def report(stage: str, done: int, total: int) -> None:
            nonlocal due
            if (now := time.monotonic()) < due:
                return
            if self._is_over(job):
                raise _Stopped
            if now > deadline:
                raise errors.DeadlineError(f"This job passed {seconds:g} seconds (max_job_seconds). Ask for less.")
            job.note_progress(stage, done, total)
            due = now + _PROGRESS_SECONDS

        return report

    def _is_over(self, job: Job) -> bool:
        return self._closed.is_set() or not self._jobs.is_own(job)
