"""Sends blocks to the cluster. What it cannot do is done by the server's threads, with the same results."""

import logging
import pickle
import resource
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from dppserve.runtime.blocks import BLOCK_BYTES, Rows, Task, Workspace, in_order
from dppserve_service.base.metrics import CLUSTER_STAGES
from dppserve_service.base.settings import Settings
from dppserve_service.disk.folder import Folder
from dppserve_service.disk.scratch import named_array
from dppserve_service.process.cluster.connection import Connection
from dppserve_service.process.cluster.leases import Lease, own_version, run_blocks
from dppserve_service.process.cluster.parcels import Parcel

# A task costs as much as several blocks, so it carries many.
_MOST_BLOCKS_A_TASK = 32
_CHECK_SECONDS = 2.0

logger = logging.getLogger("dppserve")


class _ClusterError(Exception):
    """The rest of a pass has to run on the server."""


class Cluster:
    """One for each server process. Its files lie in a staging folder, which the next start removes after a crash."""

    def __init__(self, address: str, data_dir: Path) -> None:
        self._opened = ExitStack()
        self._connection = self._opened.enter_context(closing(Connection(address)))
        self._data_dir = data_dir.resolve()
        self._scratch = self._opened.enter_context(Folder(Settings(data_dir=self._data_dir)).stage())
        self.allocate = partial(named_array, self._scratch)
        # Even small results are mapped here, and each that the cache keeps holds a file descriptor.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def results(self, task: Task, ranges: Sequence[Rows], waiting: Callable[[], None], lease: Lease) -> Iterator[Any]:
        """Each range's result, in order. The first is computed here, and its size bounds what a task may return."""
        with _failing_over():
            executor, n_threads = self._connection.executor()
            parcel = Parcel(task, self._data_dir, self._scratch)
        yield (first := task.on(ranges[0]))
        fitting = 4 * BLOCK_BYTES // len(pickle.dumps(first))
        step = max(1, min(_MOST_BLOCKS_A_TASK, fitting, len(ranges) // (4 * n_threads)))
        batches = [ranges[start : start + step] for start in range(1, len(ranges), step)]
        checked = time.monotonic()

        def submit(batch: Sequence[Rows]) -> Any:
            with _failing_over():
                return executor.submit(run_blocks, parcel.content, lease.path, own_version(), batch)

        def watch() -> None:
            nonlocal checked
            waiting()
            if time.monotonic() > checked + _CHECK_SECONDS:
                with _failing_over():
                    self._connection.executor()
                checked = time.monotonic()

        with closing(in_order(submit, batches, 2 * n_threads, watch)) as futures:
            for future in futures:
                with _failing_over():
                    results = future.result()
                yield from results

    def lease(self) -> Lease:
        return Lease(self._scratch)

    def close(self) -> None:
        self._opened.close()


@dataclass(frozen=True)
class ClusterWorkspace(Workspace):
    cluster: Cluster = field(kw_only=True)

    def results(self, task: Task, ranges: Sequence[Rows], waiting: Callable[[], None]) -> Generator[Any, None, None]:
        done = 0
        with closing(self.cluster.lease()) as lease:
            try:
                for result in self.cluster.results(task, ranges, waiting, lease):
                    done += 1
                    yield result
            except _ClusterError as error:
                logger.warning("Dask is passed over, and %d blocks run on the server: %s.", len(ranges) - done, error)
            CLUSTER_STAGES.labels("cluster" if done == len(ranges) else "server").inc()
            lease.revoke()
            lease.wait_for_tasks(waiting)
        yield from super().results(task, ranges[done:], waiting)


@contextmanager
def _failing_over() -> Iterator[None]:
    """An error that is the block's own, not the cluster's, comes again when the server runs that block."""
    try:
        yield
    except Exception as error:
        raise _ClusterError(str(error) or type(error).__name__) from error
