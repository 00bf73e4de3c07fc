"""The disk tier, shared by every process on the data folder: one file an entry, in one folder a dataset.

Whoever builds an entry holds a lock on its `.partial` file, so that other processes wait instead of building it too.
Nothing is synced: an entry torn by a power cut fails its checksum and is built again.
"""

import mmap
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from glob import glob
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from dppserve.runtime import report
from dppserve_service.cache.codec import Entry
from dppserve_service.disk.files import BLOCK_BYTES, Allowance, evict, is_unchanged, locked, note_use, remove, stamp_of

MAPPED_FROM_BYTES = 16 << 20

_MOST_ENTRIES = 1 << 15
_LEFT_FOR_DATASETS = 256 << 20


class DiskTier:
    """An entry's path is `folder / dataset id / name`."""

    def __init__(self, folder: Path, capacity: int, is_stored: Callable[[str], bool]) -> None:
        """Removes what killed processes left half written, and the entries of every dataset that is not stored."""
        self.folder, self._allowance = folder, Allowance(folder / "usage", capacity, self._evict_for)
        with suppress(OSError):
            for path in list(folder.iterdir()):
                if path.name != "usage" and not is_stored(path.name):
                    remove(path)
            for abandoned in self._files("*.partial"):
                with suppress(BlockingIOError), _claimed(abandoned):
                    pass

    def read(self, path: Path) -> tuple[NDArray[np.uint8], Callable[[], bool] | None]:
        """An entry's bytes. A large one is mapped, and comes with a check that its file is unchanged."""
        with path.open("rb") as file:
            note_use(path)
            _, size, _ = stamp = stamp_of(file.fileno())
            if size < MAPPED_FROM_BYTES:
                return np.fromfile(file, np.uint8), None
            content = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        return content, partial(is_unchanged, path, stamp)

    def claim(self, path: Path, held: ExitStack) -> IO[bytes]:
        """The file to write an entry in, once no other process is building it. The claim ends with `held`."""
        while True:
            self.folder.mkdir(0o700, exist_ok=True)
            with suppress(BlockingIOError, FileNotFoundError):  # A dataset's folder goes whenever its last file does.
                path.parent.mkdir(exist_ok=True)
                return held.enter_context(_claimed(path.with_suffix(".partial")))
            report("waiting for another worker", 0, 1)
            time.sleep(0.01)

    def write(self, path: Path, claim: IO[bytes], entry: Entry) -> None:
        """Store `entry`, unless it cannot fit or would take the disk's last free space."""
        charge = self._charge(entry.size)
        if charge > self._allowance.limit or shutil.disk_usage(self.folder).free < entry.size + _LEFT_FOR_DATASETS:
            return
        self._allowance.free(charge, take=True)
        claim.truncate(entry.size)  # A recount during the write finds its full size.
        claim.writelines(entry.pieces(4 << 20))
        claim.truncate()
        if _is_at(claim, draft := path.with_suffix(".partial")):
            draft.rename(path)

    def _charge(self, size: int) -> int:
        """Room for the file and its folder. The floor bounds the number of files, and so the cost of a scan."""
        return max(size + 2 * BLOCK_BYTES, self._allowance.limit // _MOST_ENTRIES)

    def _evict_for(self, n_bytes: int) -> int:
        """It leaves an eighth to spare, so that scans are rare."""
        return evict(self._files("*"), self._charge, self._allowance.limit * 7 // 8 - n_bytes, _delete)

    def _files(self, pattern: str) -> list[Path]:
        """Of all datasets. Unlike `Path.glob`, it goes on if another process removes a folder meanwhile."""
        return [self.folder / name for name in glob(f"*/{pattern}", root_dir=self.folder)]  # noqa: PTH207


@contextmanager
def _claimed(draft: Path) -> Iterator[IO[bytes]]:
    """`draft`, locked during the `with` block and then removed. Raises BlockingIOError if someone else has it."""
    with locked(draft, wait=False) as file:
        if not _is_at(file, draft):
            raise BlockingIOError
        try:
            yield file
        finally:
            if _is_at(file, draft):
                _delete(draft)


def _delete(path: Path) -> None:
    """Remove a file, and its folder if that is then empty."""
    with suppress(OSError):
        path.unlink()
        path.parent.rmdir()


def _is_at(file: IO[bytes], path: Path) -> bool:
    """False once an open file has gone from under its name, as it does when its dataset is deleted."""
    return is_unchanged(path, stamp_of(file.fileno()))
