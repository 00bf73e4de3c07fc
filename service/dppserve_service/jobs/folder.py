"""The jobs in the data folder, shared by every process that opens it. A change is on disk when its method returns."""

import os
import re
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from dppserve_service.base.errors import OverloadedError, StorageFullError
from dppserve_service.base.settings import Settings
from dppserve_service.datasets.mapped import no_such_dataset
from dppserve_service.disk.folder import Folder, make_private, move, sync, write_synced
from dppserve_service.jobs.files import RESULT, JobFiles, Outcome, Submission, digest_of, no_such_job

# Each job counts as at least this share of max_job_bytes, which bounds their number and so the cost of a listing.
_MOST_JOBS = 10_000
_JOB_NAME = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{64})?")


class _Ended(NamedTuple):
    at: float
    size: int


class JobFolder:
    """`arrived` is set when this process adds a job."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._folder = Folder(settings.data_dir)
        self._root = self._folder.root / "jobs"
        make_private(self._root)
        self._ended: dict[str, _Ended] = {}
        self.arrived = threading.Event()

    def add(self, dataset_id: str | None, write: Callable[[Path], Submission]) -> tuple[JobFiles, Submission]:
        """Queue the job whose request `write` puts in the folder that it is given."""
        self._require_place()
        with self._folder.stage() as stage:
            (staged := JobFiles(stage / "job")).path.mkdir()
            staged.create(submission := write(staged.path))
            sync(staged.path)
            job_id = f"{time.time_ns():016x}{secrets.token_hex(8)}"  # Ids sort in the order of the queue.
            job = JobFiles(self._root / (f"{job_id}.{dataset_id}" if dataset_id else job_id))
            with self._folder.committing():
                if dataset_id and self._is_orphan(job.path.name):
                    raise no_such_dataset(dataset_id)
                self._require_place()
                self._require_room(max(staged.size(), self._settings.max_job_bytes // _MOST_JOBS))
                move(staged.path, job.path)
        self.arrived.set()
        return job, submission

    def find(self, job_id: str) -> JobFiles:
        for name in self._names():
            if name.partition(".")[0] == job_id:
                return JobFiles(self._root / name)
        raise no_such_job(job_id)

    def unfinished(self) -> list[JobFiles]:
        """Queued and running jobs, oldest first."""
        return self._survey()[0]

    def datasets(self) -> set[str]:
        """The ids of the datasets that jobs use."""
        return {name.partition(".")[2] for name in self._names()} - {""}

    def succeed(self, job: JobFiles, result: bytes) -> bool:
        """End a job with its result. False if it has ended already, or is gone."""
        with self._folder.stage() as stage:
            with write_synced(stage / RESULT, result).open("rb") as file:
                digest = digest_of(file)
            with self._ending(job) as is_open:
                if is_open:
                    self._require_room(len(result) - job.size())
                    move(stage / RESULT, job.path / RESULT)
                    job.end(Outcome("succeeded", time.time(), digest=digest))
                return is_open

    def end(self, job: JobFiles, outcome: Outcome) -> bool:
        """End a job without a result. False if it has ended already, or is gone."""
        with self._ending(job) as is_open:
            if is_open:
                job.end(outcome)
            return is_open

    def remove(self, job: JobFiles) -> None:
        """Remove a job in one step, which works on a full disk too. If it is running, it stops."""
        doomed = self._folder.staging / secrets.token_hex(8)
        with self._folder.committing(), suppress(FileNotFoundError):
            job.path.rename(doomed)
            sync(self._root)
        shutil.rmtree(doomed, ignore_errors=True)

    def drop(self, dataset_id: str) -> None:
        """Remove a dataset's jobs."""
        for name in self._names():
            if name.endswith(f".{dataset_id}"):
                self.remove(JobFiles(self._root / name))

    def sweep(self) -> None:
        """Remove the jobs that have expired, and those whose dataset was deleted just before a crash."""
        oldest = time.time() - self._settings.keep_job_seconds
        expired = {name for name, ended in self._survey()[1].items() if ended.at < oldest}
        for name in expired | set(filter(self._is_orphan, self._names())):
            self.remove(JobFiles(self._root / name))

    def _names(self) -> list[str]:
        names = os.listdir(self._root)  # noqa: PTH208  Building a Path for each would cost several times as much.
        return list(filter(_JOB_NAME.fullmatch, names))

    def _is_orphan(self, name: str) -> bool:
        return not os.access(f"{self._folder.datasets}/{name.partition('.')[2]}", os.F_OK)

    def _survey(self) -> tuple[list[JobFiles], dict[str, _Ended]]:
        """The unfinished jobs and the others. A job that has ended never changes, so it is looked at once."""
        known, unfinished, ended = self._ended, [], {}
        for name in sorted(self._names()):
            if name in known:
                ended[name] = known[name]
            elif (at := (job := JobFiles(self._root / name)).ended_at()) is None:
                unfinished.append(job)
            else:
                ended[name] = _Ended(at, job.size())
        self._ended = ended
        return unfinished, ended

    @contextmanager
    def _ending(self, job: JobFiles) -> Iterator[bool]:
        with self._folder.committing():
            yield job.path.exists() and not job.has_ended()

    def _require_place(self) -> None:
        if len(self.unfinished()) >= self._settings.max_queued_jobs:
            raise OverloadedError(
                f"{self._settings.max_queued_jobs:,} jobs are unfinished, which is the limit (max_queued_jobs). "
                "Try again when one has ended, or cancel one."
            )

    def _require_room(self, n_bytes: int) -> None:
        limit = self._settings.max_job_bytes
        unfinished, ended = self._survey()
        sizes = [*(job.size() for job in unfinished), *(each.size for each in ended.values())]
        free = limit - sum(max(size, limit // _MOST_JOBS) for size in sizes)
        if n_bytes > free:
            raise StorageFullError(
                f"This job needs {n_bytes:,} bytes more, but only {max(free, 0):,} of the {limit:,} allowed for jobs "
                "are free (max_job_bytes). Delete finished jobs or raise the limit."
            )
