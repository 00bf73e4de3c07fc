"""The disk space that datasets take."""

from contextlib import suppress
from pathlib import Path

from dppserve_service.datasets.scratch import Scratch
from dppserve_service.disk.folder import Folder

_BLOCK = 4096


class Quota:
    """Counts a file once, however many versions share it. Datasets never change, so each is measured once."""

    def __init__(self, folder: Folder, limit: int) -> None:
        self._datasets, self._limit = folder.datasets, limit
        self._files: dict[str, dict[tuple[int, int], int]] = {}

    def scratch(self, stage: Path) -> Scratch:
        """`stage`, with the room that is left now."""
        return Scratch(stage, self._limit - self.used(), self._limit)

    def used(self) -> int:
        """Bytes, in whole blocks."""
        known, files = self._files, {}
        for folder in self._datasets.iterdir():
            with suppress(FileNotFoundError, NotADirectoryError):
                files[folder.name] = known.get(folder.name) or _measure(folder)
        self._files = files
        return sum({file: size for own in files.values() for file, size in own.items()}.values())


def _measure(folder: Path) -> dict[tuple[int, int], int]:
    statuses = [path.stat() for path in folder.iterdir()]
    return {(status.st_ino, status.st_mtime_ns): -(-status.st_size // _BLOCK) * _BLOCK for status in statuses}
