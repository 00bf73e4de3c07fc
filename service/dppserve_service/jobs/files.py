"""One job's folder.

job.json        what was submitted, written once
request.json    the body, and matrix.npy if it had a large matrix; both go when the job ends
lock            held by the process that runs the job; its length counts the runs that were cut short
progress.json   the latest stage
result.json     the answer
outcome.json    how the job ended, written once and last
"""

import fcntl
from contextlib import suppress
from dataclasses import asdict, dataclass
from hashlib import file_digest
from pathlib import Path
from typing import IO, Any, TypeVar

import orjson
from blake3 import blake3

from dppserve_service.base.errors import DamagedJobError, NotFoundError
from dppserve_service.disk.folder import move, write_synced
from dppserve_service.disk.locks import try_lock
from dppserve_service.disk.sealed import BrokenSealError, seal, unseal

Document = TypeVar("Document", "Submission", "Outcome")

REQUEST, MATRIX, RESULT = "request.json", "matrix.npy", "result.json"

_SUBMISSION, _LOCK, _PROGRESS, _OUTCOME = "job.json", "lock", "progress.json", "outcome.json"


@dataclass(frozen=True)
class Submission:
    """`call` is the plain call's path, `matrix` the field that matrix.npy fills, and `digests` the files' hashes."""

    call: str
    parameters: dict[str, str]
    seed: int | None
    submitted_at: float
    matrix: str | None
    digests: dict[str, str]


@dataclass(frozen=True)
class Outcome:
    """`error` is a problem document, and `digest` the result's hash."""

    status: str
    finished_at: float
    error: dict[str, Any] | None = None
    digest: str | None = None


class JobFiles:
    """The folder is named `<job id>.<dataset id>`, or by the job alone. Any process may remove it at any time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.id, _, dataset = path.name.partition(".")
        self.dataset = dataset or None

    def create(self, submission: Submission) -> None:
        write_synced(self.path / _SUBMISSION, seal(asdict(submission)))
        (self.path / _LOCK).touch()

    def submission(self) -> Submission:
        return self._read(_SUBMISSION, Submission)

    def has_ended(self) -> bool:
        return (self.path / _OUTCOME).exists()

    def outcome(self) -> Outcome | None:
        return self._read(_OUTCOME, Outcome) if self.has_ended() else None

    def ended_at(self) -> float | None:
        """From the file's time, which a damaged outcome still has."""
        with suppress(FileNotFoundError):
            return (self.path / _OUTCOME).stat().st_mtime
        return None

    def end(self, outcome: Outcome) -> None:
        """Call it while `committing`, unless the job has ended."""
        move(write_synced(self.path / "outcome.partial", seal(asdict(outcome))), self.path / _OUTCOME)
        for name in (REQUEST, MATRIX, _PROGRESS, *([] if outcome.digest else [RESULT])):
            (self.path / name).unlink(missing_ok=True)

    def claim(self) -> IO[bytes] | None:
        """The locked file that gives the right to run the job until it is closed; None if there is nothing to run."""
        try:
            lock = (self.path / _LOCK).open("ab", buffering=0)
        except FileNotFoundError:
            return None
        if try_lock(lock) and not self.has_ended():
            return lock
        lock.close()
        return None

    def progress(self) -> dict[str, Any] | None:
        """The latest stage, if a living process is running the job."""
        with suppress(OSError, orjson.JSONDecodeError), (self.path / _LOCK).open("rb") as lock:
            progress = orjson.loads((self.path / _PROGRESS).read_bytes())
            return None if try_lock(lock, fcntl.LOCK_SH) else progress
        return None

    def note_progress(self, stage: str, done: int, total: int) -> None:
        with suppress(OSError):
            partial = self.path / "progress.partial"
            partial.write_bytes(orjson.dumps({"stage": stage, "done": int(done), "total": int(total)}))
            partial.replace(self.path / _PROGRESS)

    def open(self, name: str, digest: str | None = None) -> IO[bytes]:
        """One of the files, checked against `digest`."""
        try:
            file = (self.path / name).open("rb")
        except FileNotFoundError:
            raise (self._damaged(f"{name} is missing") if self.path.exists() else no_such_job(self.id)) from None
        if digest is not None and digest_of(file) != digest:
            file.close()
            raise self._damaged(f"{name} does not match its checksum")
        return file

    def size(self) -> int:
        total = 0
        for name in (_SUBMISSION, REQUEST, MATRIX, RESULT, _OUTCOME):
            with suppress(FileNotFoundError):
                total += (self.path / name).stat().st_size
        return total

    def _read(self, name: str, cls: type[Document]) -> Document:
        with self.open(name) as file:
            try:
                return cls(**unseal(file.read(), name))
            except BrokenSealError as error:
                raise self._damaged(str(error)) from None

    def _damaged(self, cause: str) -> DamagedJobError:
        return DamagedJobError(f"Job {self.id} is damaged: {cause}. Delete it and submit it again.")


def digest_of(file: Any) -> str:
    """The hash of an open file, which is left at its start."""
    hasher: Any = blake3
    digest = file_digest(file, hasher).hexdigest()
    file.seek(0)
    return digest


def no_such_job(job_id: str) -> NotFoundError:
    return NotFoundError(
        f"No job has the id {job_id!r}. A job goes when it or its dataset is deleted, and after keep_job_seconds."
    )
