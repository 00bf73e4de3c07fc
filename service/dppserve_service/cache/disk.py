"""The disk tier, shared by every process on the data folder: one file an entry, in one folder a dataset.

Whoever builds an entry holds a lock on its `.partial` file, so that other processes wait instead of building it too.
Nothing is synced: an entry torn by a power cut fails its checksum and is built again.
"""

import mmap
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dppserve.runtime import report
from dppserve_service.cache.codec import Entry
from dppserve_service.disk.files import BLOCK_BYTES, Allowance, is_unchanged, note_use, remove, stamp_of, try_lock

MAPPED_FROM_BYTES = 16 << 20

_MOST_ENTRIES = 1 << 15
_LEFT_FOR_DATASETS = 256 << 20


class Claim:
    """The right to write one entry. It ends with `close`, or with the process."""

    def __init__(self, target: Path) -> None:
        """Raises BlockingIOError if someone else has it."""
        self.target = target
        self.path = target.with_suffix(".partial")
        self.path.parent.mkdir(exist_ok=True)
        self.file = self.path.open("ab", buffering=0)
        if not try_lock(self.file) or self.is_revoked():
            self.file.close()
            raise BlockingIOError

    def is_revoked(self) -> bool:
        """Whether the file has gone from under its name, as it does when its dataset is deleted."""
        return not is_unchanged(self.path, stamp_of(self.file.fileno()))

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
        self._allowance = Allowance(folder / "usage", capacity, self._evict_for)
        with suppress(OSError):
            for path in list(folder.iterdir()):
                if path.name != "usage" and not is_stored(path.name):
                    remove(path)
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
            note_use(path)
            _, size, _ = stamp = stamp_of(file.fileno())
            if size < MAPPED_FROM_BYTES:
                return np.fromfile(file, np.uint8), None
            content = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        return content, partial(is_unchanged, path, stamp)

    def touch(self, dataset_id: str, name: str) -> None:
        """Count the entry as just read, so that it is the last to be evicted."""
        note_use(self._folder / dataset_id / name)

    def claim(self, dataset_id: str, name: str) -> Claim:
        """Wait until no other process is building this entry."""
        while True:
            self._folder.mkdir(0o700, exist_ok=True)
            # A dataset's folder vanishes whenever its last file does.
            with suppress(BlockingIOError, FileNotFoundError):
                return Claim(self._folder / dataset_id / name)
            report("waiting for another worker", 0, 1)
            time.sleep(0.01)

    def write(self, claim: Claim, entry: Entry) -> None:
        """Store `entry`, unless it cannot fit or would take the disk's last free space."""
        charge = self._charge(entry.size)
        if charge > self._capacity or shutil.disk_usage(self._folder).free < entry.size + _LEFT_FOR_DATASETS:
            return
        self._allowance.free(charge, take=True)
        claim.file.truncate(entry.size)  # A recount during the write finds its full size.
        if not claim.is_revoked():
            with claim.path.open("r+b") as file:
                file.writelines(entry.pieces(4 << 20))
                file.truncate()
        if not claim.is_revoked():
            claim.path.rename(claim.target)

    def drop(self, dataset_id: str, name: str = "") -> None:
        """Remove one entry, or all of a dataset's."""
        remove(self._folder / dataset_id / name)

    def _charge(self, size: int) -> int:
        """Room for the file and its folder. The floor bounds the number of files, and so the cost of a scan."""
        return max(size + 2 * BLOCK_BYTES, self._capacity // _MOST_ENTRIES)

    def _evict_for(self, n_bytes: int) -> int:
        """Remove the entries read longest ago, with an eighth to spare. Returns the bytes still in use."""
        files = []
        for path in self._folder.glob("*/*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_atime_ns, self._charge(status.st_size), path))
        used = sum(charge for _, charge, _ in files)
        for _, charge, path in sorted(files):
            if used + n_bytes > self._capacity * 7 // 8 and not path.suffix:
                used -= charge
                with suppress(OSError):
                    path.unlink()
                    path.parent.rmdir()
        return used
