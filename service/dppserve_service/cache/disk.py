"""The disk tier, shared by every process on the data folder: one file an entry, in one folder a dataset.

Whoever builds an entry holds a lock on its `.partial` file, so that other processes wait instead of building it too.
Nothing is synced: an entry torn by a power cut fails its checksum and is built again.
"""

import fcntl
import mmap
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dppserve.runtime.blocks import report
from dppserve_service.cache.codec import Entry

MAPPED_FROM_BYTES = 16 << 20

_MOST_ENTRIES = 1 << 15
_BLOCK_BYTES = 4096
_LEFT_FOR_DATASETS = 256 << 20


class Claim:
    """The right to write one entry. It ends with `close`, or with the process."""

    def __init__(self, target: Path) -> None:
        """Raises BlockingIOError if someone else has it."""
        self.target = target
        self.path = target.with_suffix(".partial")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.file = self.path.open("ab", buffering=0)
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self.is_revoked():
                raise BlockingIOError
        except OSError:
            self.file.close()
            raise

    def is_revoked(self) -> bool:
        """Whether the file has gone from under its name, as it does when its dataset is deleted."""
        try:
            return not os.path.samestat(self.path.stat(), os.fstat(self.file.fileno()))
        except OSError:
            return True

    def close(self) -> None:
        with self.file, suppress(OSError):
            if not self.is_revoked():
                self.path.unlink()
                self.path.parent.rmdir()


class DiskTier:
    def __init__(self, folder: Path, capacity: int, is_stored: Callable[[str], bool]) -> None:
        """Removes what killed processes left half written, and the entries of every dataset that is not stored."""
        self._folder = folder
        self._capacity = capacity
        with suppress(OSError):
            folder.mkdir(0o700, exist_ok=True)
            for dataset_id in [path.name for path in folder.iterdir() if path.is_dir() and not is_stored(path.name)]:
                self.drop(dataset_id)
            for abandoned in folder.glob("*/*.partial"):
                with suppress(BlockingIOError):
                    Claim(abandoned.with_suffix("")).close()

    def holds(self, dataset_id: str, name: str) -> bool:
        return os.access(self._folder / dataset_id / name, os.R_OK)

    def read(self, dataset_id: str, name: str) -> tuple[NDArray[np.uint8], Callable[[], bool] | None] | None:
        """The entry's bytes, if any. A large one is mapped, and comes with a check that its file is unchanged."""
        path = self._folder / dataset_id / name
        try:
            file = path.open("rb")
        except FileNotFoundError:
            return None
        with file:
            status = os.fstat(file.fileno())
            self.touch(dataset_id, name)
            if status.st_size < MAPPED_FROM_BYTES:
                return np.fromfile(file, np.uint8), None
            content = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        return content, lambda: _is_unchanged(path, status)

    def touch(self, dataset_id: str, name: str) -> None:
        """Count the entry as just read, so that it is the last to be evicted."""
        with suppress(OSError):
            path = self._folder / dataset_id / name
            os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))

    def claim(self, dataset_id: str, name: str) -> Claim:
        """Wait until no other process is building this entry."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        while True:
            # The folder vanishes whenever its last file does.
            with suppress(BlockingIOError, FileNotFoundError):
                return Claim(self._folder / dataset_id / name)
            report("waiting for another worker", 0, 1)
            time.sleep(0.01)

    def write(self, claim: Claim, entry: Entry) -> None:
        """Store `entry`, unless it cannot fit or would take the disk's last free space."""
        if self._charge(entry.size) > self._capacity or claim.is_revoked():
            return
        with self._usage() as usage:
            claim.file.truncate(0)
            used = int.from_bytes(os.pread(usage, 8, 0), "little") or self._capacity
            if used + self._charge(entry.size) > self._capacity:
                used = self._shrink_to(self._capacity * 7 // 8 - self._charge(entry.size))
            if shutil.disk_usage(self._folder).free < entry.size + _LEFT_FOR_DATASETS:
                return
            os.pwrite(usage, (used + self._charge(entry.size)).to_bytes(8, "little"), 0)
            claim.file.truncate(entry.size)
        with claim.path.open("r+b") as file:
            file.writelines(entry.chunks(4 << 20))
        if not claim.is_revoked():
            claim.path.rename(claim.target)

    def discard(self, dataset_id: str, name: str) -> None:
        with suppress(OSError):
            (self._folder / dataset_id / name).unlink()

    def drop(self, dataset_id: str) -> None:
        shutil.rmtree(self._folder / dataset_id, ignore_errors=True)

    def _charge(self, size: int) -> int:
        """Room for the file and its folder. The floor bounds the number of files, and so the cost of a scan."""
        return max(size + 2 * _BLOCK_BYTES, self._capacity // _MOST_ENTRIES)

    @contextmanager
    def _usage(self) -> Iterator[int]:
        """The locked file that holds an upper bound on the bytes in use. While it is empty, they are counted anew."""
        descriptor = os.open(self._folder / "usage", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)

    def _shrink_to(self, target: int) -> int:
        """Remove the entries read longest ago, and return the bytes still in use."""
        files = []
        for path in self._folder.glob("*/*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_atime_ns, self._charge(status.st_size), path))
        used = sum(charge for _, charge, _ in files)
        for _, charge, path in sorted(files):
            if used > target and not path.suffix:
                used -= charge
                with suppress(OSError):
                    path.unlink()
                    path.parent.rmdir()
        return used


def _is_unchanged(path: Path, before: os.stat_result) -> bool:
    try:
        now = path.stat()
    except OSError:
        return False
    return (now.st_ino, now.st_size, now.st_mtime_ns) == (before.st_ino, before.st_size, before.st_mtime_ns)
