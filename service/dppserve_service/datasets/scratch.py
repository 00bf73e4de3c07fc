"""A place for files that are being written, and the limits on how much may be."""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from dppserve_service.base.errors import StorageFullError


@dataclass(frozen=True)
class Scratch:
    """A private folder. `room` is the bytes that datasets may still take, out of `quota`."""

    folder: Path
    room: float = math.inf
    quota: int = 0

    def require_room(self, n_bytes: int) -> None:
        """Refuse a file that would not fit in the quota."""
        if n_bytes > self.room:
            raise StorageFullError(
                f"This needs {n_bytes:,} bytes or more, but only {max(self.room, 0):,.0f} of the {self.quota:,} "
                "allowed for datasets are free (max_disk_bytes). Delete datasets or raise the limit."
            )

    def unnamed_file(self) -> IO[bytes]:
        """A file that is gone once it is closed and no longer mapped."""
        return tempfile.TemporaryFile(dir=self.folder)
