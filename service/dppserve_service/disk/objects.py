"""A bounded local cache of a bucket's large files, and the count of who uses each.

In a mirror a large file is a symbolic link into objects/, which dangles until the object is downloaded and again once
it is evicted. All such links to one object are hard links of links/<object>, so the file system counts its users.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dppserve_service.disk.bucket import Bucket, objects_in, size_of
from dppserve_service.disk.files import BLOCK_BYTES, Allowance, evict, locked, remove
from dppserve_service.disk.folder import Folder


class Objects:
    def __init__(self, bucket: Bucket, folder: Folder, limit: int) -> None:
        self._bucket, self._folder = bucket, folder
        self._copies, self._links = folder.root / "objects", folder.root / "links"
        self._allowance = Allowance(folder.root / "usage", limit, self._evict_for)
        self._unused_before: set[str] = set()

    def path(self, name: str) -> Path:
        """Where the local copy of an object is, if there is one."""
        return self._copies / name

    def link(self, name: str) -> Path:
        """The symbolic link that a dataset's or a job's folder takes a hard link of."""
        with suppress(FileExistsError):
            (self._links / name).symlink_to(f"../../objects/{name}")
        return self._links / name

    def n_users(self, name: str) -> int | None:
        """None for an object that this folder does not know."""
        with suppress(FileNotFoundError):
            return (self._links / name).lstat().st_nlink - 1
        return None

    def upload(self, staged: Path) -> str:
        """Make an object of a file, which stays here as its local copy, and return the object's name."""
        name = self._bucket.upload(staged)
        self._allowance.free(size_of(name) + BLOCK_BYTES, take=True)
        os.link(staged, self.path(name))
        return name

    def download(self, name: str, *, again: bool = False) -> Path:
        """The local copy of an object. Threads and workers that ask at once download it once."""
        self._folder.require_room(size_of(name))
        with locked(self._folder.locks / f"objects-{name[:2]}"):
            if again or not self.path(name).exists():
                with self._folder.stage() as stage:
                    self._allowance.free(size_of(name) + BLOCK_BYTES, take=True)
                    with (stage / name).open("wb") as file:
                        self._bucket.download(name, file)
                    (stage / name).replace(self.path(name))
        return self.path(name)

    def forget(self, names: Iterable[str]) -> None:
        """Remove the local copies and links of objects that nothing uses."""
        for name in names:
            remove(self.path(name))
            remove(self._links / name)

    def sweep(self) -> None:
        """Delete the objects that nothing used, now or at the last sweep: those of writers that died."""
        names = self._bucket.keys("objects").keys() | self._folder.entries("objects")
        unused = {name for name in names if not self.n_users(name)}
        if doomed := unused & self._unused_before:
            # The folder is only a cache, so the log has the last word.
            doomed -= objects_in(self._bucket.state()[2].values())
            self._bucket.delete("objects", list(doomed))
            self.forget(doomed)
        self._unused_before = unused

    def _evict_for(self, n_bytes: int) -> int:
        return evict(self._copies.iterdir(), lambda size: size + BLOCK_BYTES, self._allowance.limit - n_bytes, remove)
