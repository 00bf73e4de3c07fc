"""The data folder's layout, and the locks and atomic steps by which several processes share it.

Nothing is ever changed in place: it is written under staging/, synced, and renamed to where readers look.
"""

import fcntl
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from dppserve_service.base.errors import DamagedDataError
from dppserve_service.disk.sealed import BrokenSealError, seal, unseal

DATASET_ID = re.compile(r"[0-9a-f]{64}")
#: Shorter than an id, so that a reference is never both.
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")

_NAME_LOCKS = 16


class Folder:
    """Creates what is missing, and refuses a folder in another format."""

    def __init__(self, root: Path) -> None:
        self.root = root = root.absolute()
        self.datasets, self.names, self.staging = root / "datasets", root / "names", root / "staging"
        self.expiring = root / "expiring"
        for folder in (root, self.datasets, self.names, self.staging, self.expiring, root / "locks"):
            make_private(folder)
        marker = root / "format.json"
        if not marker.exists():
            with self.stage() as stage:
                move(write_synced(stage / marker.name, seal({})), marker)
            sync(root.parent)
        try:
            unseal(marker.read_bytes(), str(marker))
        except BrokenSealError as error:
            raise DamagedDataError(f"The data folder cannot be used: {error}.") from None

    def committing(self) -> AbstractContextManager[None]:
        """The lock under which datasets and names appear and vanish. It is held briefly; readers never take it."""
        return _locked(self.root / "locks" / "commit")

    def turn_of(self, name: str) -> AbstractContextManager[None]:
        """The lock by which the writers of one name take turns. Take it before `committing`."""
        return _locked(self.root / "locks" / f"names-{zlib.crc32(name.encode()) % _NAME_LOCKS}")

    @contextmanager
    def stage(self) -> Iterator[Path]:
        """A new folder for the `with` block, locked so that `abandoned` can tell whether its process lives."""
        stage = self.staging / secrets.token_hex(8)
        with ExitStack() as held:
            held.callback(shutil.rmtree, stage, ignore_errors=True)
            with self.committing():
                stage.mkdir()
                held.enter_context(_locked(stage / "owner"))
            yield stage

    def abandoned(self) -> Iterator[Path]:
        """The staging folders of processes that died. Call it while `committing`."""
        for stage in list(self.staging.iterdir()):
            try:
                with (stage / "owner").open("r+b") as owner:
                    fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, NotADirectoryError):
                continue
            except FileNotFoundError:
                pass
            yield stage

    def discard(self, dataset_id: str) -> None:
        """Remove a dataset in one step, which works on a full disk too. Call it while `committing`."""
        doomed = self.staging / secrets.token_hex(8)
        (self.datasets / dataset_id).rename(doomed)
        sync(self.datasets)
        shutil.rmtree(doomed, ignore_errors=True)


def make_private(folder: Path) -> None:
    """Create a folder that only this user may enter. One that exists keeps its mode."""
    folder.mkdir(0o700, parents=True, exist_ok=True)


def write_synced(path: Path, data: bytes) -> Path:
    """Write a new file through to the disk."""
    path.write_bytes(data)
    sync(path)
    return path


def move(source: Path, destination: Path) -> None:
    """Rename atomically and durably."""
    source.replace(destination)
    sync(destination.parent)


def sync(path: Path) -> None:
    """Put a file, or a folder's list of entries, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Excludes other threads and processes alike. The system releases it if the holder is killed."""
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
