"""The right of workers to touch a pass's arrays.

Dask cannot stop a running task, and reruns that of a worker it has given up on, which may yet wake and write. So a task
holds a shared lock on a file while it runs, and the pass ends only when the file is gone and nobody holds that lock.
"""

import fcntl
import pickle
import secrets
import time
from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dppserve.runtime.blocks import Rows
from dppserve_service.disk.files import try_lock


class Lease:
    """The server's side."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"lease-{secrets.token_hex(8)}"
        self._file = self.path.open("xb")

    def revoke(self) -> None:
        """No task starts another block after this."""
        self.path.unlink(missing_ok=True)

    def wait_for_tasks(self, waiting: Callable[[], None]) -> None:
        while not try_lock(self._file):
            waiting()
            time.sleep(0.01)

    def close(self) -> None:
        self.revoke()
        self._file.close()


def run_blocks(content: bytes, lease: Path, server_version: str, ranges: Sequence[Rows]) -> list[Any]:
    """The worker's side: the results of the task in a parcel's `content`, for each of `ranges`."""
    if server_version != own_version():
        raise RuntimeError(f"a worker has dppserve {own_version()}, and the server {server_version}")
    with lease.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        task, results = pickle.loads(content), []
        for rows in ranges:
            lease.stat()  # Raises once the lease is revoked.
            results.append(task.on(rows))
        return results


@cache
def own_version() -> str:
    return version("dppserve")
