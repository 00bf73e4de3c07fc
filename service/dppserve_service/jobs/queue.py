"""The jobs in a folder, shared by every process that opens it. A change is durable when its method returns."""

import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3

from dppserve_service.base.errors import OverloadedError, StorageFullError
from dppserve_service.base.limits import Limits
from dppserve_service.datasets.mapped import no_such_dataset
from dppserve_service.disk.files import try_lock
from dppserve_service.disk.folder import Edits, File, Folder
from dppserve_service.disk.sealed import seal
from dppserve_service.jobs.job import (
    LOCK,
    MATRIX,
    REQUEST,
    RESULT,
    Job,
    Outcome,
    Run,
    Submission,
    digest_of,
    no_such_job,
)

# Each job counts as at least this share of max_job_bytes, which bounds their number and so the cost of a listing.
_MOST_JOBS = 10_000
_JOB_NAME = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{64})?")


class _Ended(NamedTuple):
    at: float
    size: int


class JobQueue:
    """`arrived` is set when this process adds a job."""

    def __init__(self, folder: Folder, limits: Limits) -> None:
        self._folder, self._limits = folder, limits
        self._ended: dict[str, _Ended] = {}
        self.arrived = threading.Event()

    def add(self, dataset_id: str | None, submission: Submission, body: list[bytes], matrix: Any = None) -> Job:
        """Queue a request, which is the pieces of `body` and perhaps an array. This fills in its `digests`."""
        self._require_place()
        with self._folder.stage() as stage:
            with (stage / REQUEST).open("wb") as file:
                file.writelines(body)
            if matrix is not None:
                np.save(stage / MATRIX, matrix, allow_pickle=False)
            size, files = 0, dict[str, File]()
            for name in (REQUEST,) if matrix is None else (REQUEST, MATRIX):
                with (stage / name).open("rb") as written:
                    submission.digests[name] = digest_of(written)
                size += (stage / name).stat().st_size
                files[name] = self._folder.keep(stage / name)
            job_id = f"{time.time_ns():016x}{secrets.token_hex(8)}"  # Ids sort in the order of the queue.
            job = Job(self._folder, f"{job_id}.{dataset_id}" if dataset_id else job_id)

            def decide(edits: Edits) -> None:
                if dataset_id and not self._folder.has(f"datasets/{dataset_id}"):
                    raise no_such_dataset(dataset_id)
                self._require_place()
                self._require_room(max(size, self._limits.max_job_bytes // _MOST_JOBS))
                edits.append((job.key, files | {Submission.FILE: seal(asdict(submission))}))

            self._folder.commit(decide)
        self.arrived.set()
        return job

    def find(self, job_id: str) -> Job:
        if (job := self._find(job_id)) is None:
            self._folder.refresh()
            if (job := self._find(job_id)) is None:
                raise no_such_job(job_id)
        return job

    def unfinished(self) -> list[Job]:
        """Queued and running jobs, oldest first."""
        return self._survey()[0]

    @contextmanager
    def claim(self, job: Job) -> Iterator[Run | None]:
        """The right to run `job` during the `with` block, or None if it is taken or over."""

        def decide(edits: Edits) -> Run | None:
            if not job.is_open() or job.runs_elsewhere():
                return None
            starting = {"stage": "starting", "done": 0, "total": 1}
            job.write(edits, run := Run(job.run().number + 1, self._folder.replica, starting))
            return run

        with ExitStack() as held:
            lock = None
            with suppress(FileNotFoundError):
                lock = held.enter_context((job.path / LOCK).open("ab"))
            yield self._folder.commit(decide) if lock and not job.runs_elsewhere() and try_lock(lock) else None

    def is_own(self, job: Job) -> bool:
        """Whether a job that this process has claimed is still open, and has not gone to another replica."""
        return job.is_open() and job.run().replica == self._folder.replica

    def renew(self, job: Job) -> None:
        """Tell the other replicas that this one is still running `job`."""
        if self._folder.replica:
            self._rewrite_run(job, lambda run: replace(run, progress=job.progress() or run.progress))

    def release(self, job: Job) -> None:
        """Say that a run is stopping in good order, so that it does not count as cut short."""
        self._rewrite_run(job, lambda run: Run())

    def succeed(self, job: Job, result: bytes) -> bool:
        """`end` a job with its result."""
        with self._folder.stage() as stage:
            (stage / RESULT).write_bytes(result)
            outcome = Outcome("succeeded", time.time(), digest=blake3(result).hexdigest())
            return self.end(job, outcome, self._folder.keep(stage / RESULT), len(result))

    def end(self, job: Job, outcome: Outcome, result: File | None = None, n_bytes: int = 0) -> bool:
        """False if the job has ended already, or is gone."""

        def decide(edits: Edits) -> bool:
            if is_open := job.is_open():
                if result:
                    self._require_room(n_bytes - job.size())
                    edits.append((f"{job.key}/{RESULT}", result))
                job.end(edits, outcome)
            return is_open

        return self._folder.commit(decide)

    def remove(self, *jobs: Job) -> None:
        """This works on a full disk too. A job that is running stops."""
        self._folder.commit(lambda edits: edits.extend((job.key, None) for job in jobs if self._folder.has(job.key)))

    def sweep(self) -> None:
        """Remove the jobs that have been kept for long enough."""
        oldest = time.time() - self._limits.keep_job_seconds
        if expired := [Job(self._folder, name) for name, ended in self._survey()[1].items() if ended.at < oldest]:
            self.remove(*expired)

    def _rewrite_run(self, job: Job, rewritten: Callable[[Run], Run]) -> None:
        self._folder.commit(lambda edits: job.write(edits, rewritten(job.run())) if self.is_own(job) else None)

    def _find(self, job_id: str) -> Job | None:
        return next((Job(self._folder, name) for name in self._names() if name.partition(".")[0] == job_id), None)

    def _names(self) -> list[str]:
        return list(filter(_JOB_NAME.fullmatch, self._folder.entries("jobs")))

    def _survey(self) -> tuple[list[Job], dict[str, _Ended]]:
        """The unfinished jobs and the others. A job that has ended never changes, so it is looked at once."""
        known, unfinished, ended = self._ended, [], {}
        for name in sorted(self._names()):
            if name in known:
                ended[name] = known[name]
            elif (at := (job := Job(self._folder, name)).ended_at()) is None:
                unfinished.append(job)
            else:
                ended[name] = _Ended(at, job.size())
        self._ended = ended
        return unfinished, ended

    def _require_place(self) -> None:
        if len(self.unfinished()) >= self._limits.max_queued_jobs:
            raise OverloadedError(
                f"{self._limits.max_queued_jobs:,} jobs are unfinished, which is the limit (max_queued_jobs). "
                "Try again when one has ended, or cancel one."
            )

    def _require_room(self, n_bytes: int) -> None:
        limit = self._limits.max_job_bytes
        unfinished, ended = self._survey()
        sizes = [*(job.size() for job in unfinished), *(each.size for each in ended.values())]
        free = limit - sum(max(size, limit // _MOST_JOBS) for size in sizes)
        if n_bytes > free:
            raise StorageFullError(
                f"This job needs {n_bytes:,} bytes more, but only {max(free, 0):,} of the {limit:,} allowed for jobs "
                "are free (max_job_bytes). Delete finished jobs or raise the limit."
            )
