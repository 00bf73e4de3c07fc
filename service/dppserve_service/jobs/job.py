"""One job's files.

job.json        what was submitted, written once
request.json    the body, and matrix.npy if it had a large matrix; both go when the job ends
run.json        who runs it, and how many runs have been cut short
lock            held by the process that runs it
progress.json   that process's latest stage
result.json     the answer
outcome.json    how the job ended, written once and last
"""

import fcntl
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from hashlib import file_digest
from typing import IO, Any, TypeVar, cast

import orjson
from blake3 import blake3

from dppserve_service.base.errors import DamagedJobError, NotFoundError
from dppserve_service.disk.files import try_lock
from dppserve_service.disk.folder import Edits, Folder
from dppserve_service.disk.sealed import BrokenSealError, seal, unseal

REQUEST, MATRIX, RESULT, LOCK = "request.json", "matrix.npy", "result.json", "lock"

#: A replica that has not renewed its run for this long is taken for dead.
LEASE_SECONDS = 12

_PROGRESS = "progress.json"


@dataclass(frozen=True)
class Submission:
    """`call` is the plain call's path, `matrix` the field that matrix.npy fills, and `digests` the files' hashes."""

    call: str
    parameters: dict[str, str]
    seed: int | None
    submitted_at: float
    matrix: str | None
    digests: dict[str, str]

    FILE = "job.json"


@dataclass(frozen=True)
class Run:
    """`number` counts the runs since the last one that stopped in good order, this one included.

    Replicas on a bucket cannot see each other's locks, so the one that runs a job renews this, with its `progress`.
    """

    number: int = 0
    replica: str | None = None
    progress: dict[str, Any] | None = None

    FILE = "run.json"


@dataclass(frozen=True)
class Outcome:
    """`error` is a problem document, and `digest` the result's hash."""

    status: str
    finished_at: float
    error: dict[str, Any] | None = None
    digest: str | None = None

    FILE = "outcome.json"


Document = TypeVar("Document", Submission, Run, Outcome)


class Job:
    """Its folder's `name` is `<job id>.<dataset id>`, or the job's id alone. Any process may remove it at any time."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self.key = folder, f"jobs/{name}"
        self.path = folder.root / self.key
        self.id, _, dataset = name.partition(".")
        self.dataset = dataset or None

    def submission(self) -> Submission:
        return self._read(Submission)

    def run(self) -> Run:
        with suppress(DamagedJobError, NotFoundError):
            return self._read(Run)
        return Run()

    def runs_elsewhere(self) -> bool:
        """Whether another replica has the job. Time in which its renewals could not arrive does not count."""
        with suppress(FileNotFoundError):
            heard = max((self.path / Run.FILE).stat().st_mtime, self._folder.in_touch_since)
            return self.run().replica not in (None, self._folder.replica) and time.time() - heard < LEASE_SECONDS
        return False

    def has_ended(self) -> bool:
        return self._folder.has(f"{self.key}/{Outcome.FILE}")

    def is_open(self) -> bool:
        """Whether it has neither ended nor been removed."""
        return not self.has_ended() and self._folder.has(self.key)

    def outcome(self) -> Outcome | None:
        return self._read(Outcome) if self.has_ended() else None

    def ended_at(self) -> float | None:
        with suppress(NotFoundError, FileNotFoundError):
            try:
                return outcome.finished_at if (outcome := self.outcome()) else None
            except DamagedJobError:
                return (self.path / Outcome.FILE).stat().st_mtime
        return None

    def write(self, edits: Edits, document: Run | Outcome) -> None:
        edits.append((f"{self.key}/{document.FILE}", seal(asdict(document))))

    def end(self, edits: Edits, outcome: Outcome) -> None:
        self.write(edits, outcome)
        spent = (REQUEST, MATRIX, _PROGRESS, Run.FILE, *([] if outcome.digest else [RESULT]))
        edits += [(f"{self.key}/{name}", None) for name in spent]

    def progress(self) -> dict[str, Any] | None:
        """The latest stage, if a living process is running the job."""
        if self.runs_elsewhere():
            return self.run().progress
        with suppress(OSError, orjson.JSONDecodeError), (self.path / LOCK).open("rb") as lock:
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
        self._folder.fetch(self.path / name)
        try:
            file = (self.path / name).open("rb")
        except FileNotFoundError:
            raise (self._damaged(f"{name} is missing") if self.path.exists() else no_such_job(self.id)) from None
        if digest is not None and digest_of(file) != digest:
            file.close()
            self._folder.fetch(self.path / name, again=True)  # The next try may find a sound copy.
            raise self._damaged(f"{name} does not match its checksum")
        return file

    def size(self) -> int:
        total = 0
        for name in (Submission.FILE, REQUEST, MATRIX, RESULT, Outcome.FILE):
            with suppress(FileNotFoundError):
                total += self._folder.size(self.path / name)
        return total

    def _read(self, cls: type[Document]) -> Document:
        with self.open(cls.FILE) as file:
            try:
                return cls(**unseal(file.read(), cls.FILE))
            except BrokenSealError as error:
                raise self._damaged(str(error)) from None

    def _damaged(self, cause: str) -> DamagedJobError:
        return DamagedJobError(f"Job {self.id} is damaged: {cause}. Delete it and submit it again.")


def no_such_job(job_id: str) -> NotFoundError:
    return NotFoundError(
        f"No job has the id {job_id!r}. A job goes when it or its dataset is deleted, and after keep_job_seconds."
    )


def digest_of(file: Any) -> str:
    """The hash of an open file, which is left at its start."""
    digest = file_digest(file, cast(Any, blake3)).hexdigest()
    file.seek(0)
    return digest
