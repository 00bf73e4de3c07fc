"""The small steps by which several processes share files safely."""

import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

#: A file's inode, size and time of change. If all three are as they were, so are its bytes.
Stamp = tuple[int, int, int]

BLOCK_BYTES = 4096


def stamp_of(path: str | Path | int) -> Stamp:
    status = os.stat(path)  # noqa: PTH116  Building a Path would double the cost of opening a dataset.
    return status.st_ino, status.st_size, status.st_mtime_ns


def is_unchanged(path: str | Path, stamp: Stamp) -> bool:
    try:
        return stamp_of(path) == stamp
    except OSError:
        return False


def note_use(path: Path) -> None:
    """Set a file's time of last access, by which caches evict, and leave its stamp as it is."""
    with suppress(OSError), path.open("rb") as file:
        os.utime(file.fileno(), ns=(time.time_ns(), os.fstat(file.fileno()).st_mtime_ns))


def make_private(folder: Path) -> None:
    """Create a folder that only this user may enter. One that exists keeps its mode."""
    folder.mkdir(0o700, parents=True, exist_ok=True)


def remove(path: Path) -> None:
    """Remove a file or a folder, if it is there."""
    try:
        path.unlink(missing_ok=True)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)


def sync(path: Path) -> None:
    """Put a file, or a folder's list of entries, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[IO[bytes]]:
    """Excludes other threads and processes alike. The system releases the lock if its holder is killed.

    Unless it may `wait`, it raises BlockingIOError while someone else has the lock.
    """
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield file


def try_lock(file: IO[bytes], kind: int = fcntl.LOCK_EX) -> bool:
    """Lock `file` until it is closed, unless someone else has it."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Allowance:
    """A limit on the bytes in a folder, kept without counting them at every write.

    The file at `path` holds an upper bound, which only grows. When that leaves no room, `recount(n_bytes)` gives the
    true use; a cache first evicts until `n_bytes` more would fit.
    """

    def __init__(self, path: Path, limit: int, recount: Callable[[int], int]) -> None:
        self._path, self.limit, self._recount = path, limit, recount

    def free(self, n_bytes: int, *, take: bool) -> int:
        """The bytes that are free; exactly, if they are fewer than `n_bytes`. Otherwise `take` uses up `n_bytes`."""
        with locked(self._path) as file:
            noted = file.read(8)
            bound = used = int.from_bytes(noted, "little") if len(noted) == 8 else self.limit + 1
            if used + n_bytes > self.limit:
                used = self._recount(n_bytes)
            free = self.limit - used
            if (used := used + n_bytes * (take and n_bytes <= free)) != bound:
                os.pwrite(file.fileno(), used.to_bytes(8, "little"), 0)
            return free


def evict(files: Iterable[Path], charge: Callable[[int], int], most: int, delete: Callable[[Path], None]) -> int:
    """Delete the files read longest ago until the `charge`s for the others' sizes add up to `most`. Returns their sum.

    A file with a suffix is being written, and stays.
    """
    found = []
    for path in files:
        with suppress(FileNotFoundError):
            found.append(((status := path.stat()).st_atime_ns, charge(status.st_size), path))
    used = sum(charged for _, charged, _ in found)
    for _, charged, path in sorted(found):
        if used > most and not path.suffix:
            used -= charged
            delete(path)
    return used
