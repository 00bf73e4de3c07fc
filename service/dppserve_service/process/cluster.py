"""Sends blocks of rows to a Dask cluster. What it cannot do is done by the server's threads, with the same results."""

import importlib.util
import logging
import math
import pickle
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from dppserve.errors import InvalidInputError
from dppserve.runtime import BLOCK_BYTES, Rows, Task, Workspace, in_order
from dppserve_service.base.metrics import CLUSTER_STAGES
from dppserve_service.process.parcels import Parcel, own_version, run_blocks

# A task costs as much as several blocks, so it carries many.
_TASK_SECONDS, _MOST_BLOCKS_A_TASK = 0.014, 32
_SENT_BYTES_A_SECOND = 1e8
_TIMEOUT_SECONDS, _RETRY_SECONDS, _CHECK_SECONDS = 3, 10, 2

logger = logging.getLogger("dppserve")


class _ClusterError(Exception):
    """The rest of a pass has to run on the server."""


class Cluster:
    """A server process's connection to the scheduler. It is made on first use, and again after it is lost."""

    def __init__(self, address: str, store_url: str | None) -> None:
        if importlib.util.find_spec("distributed") is None:
            raise InvalidInputError("dask_scheduler is set, but Dask is missing. Run pip install '.[dask]'.")
        self._address, self.store_url = address, store_url
        self._client: Any = None
        self._failed_at = -math.inf
        self._lock = threading.Lock()

    def workspace(self, *fields: Any) -> Workspace:
        return _ClusterWorkspace(*fields, cluster=self)

    def results(
        self, parcel: Parcel, ranges: Sequence[Rows], result_bytes: int, waiting: Callable[[], None]
    ) -> Iterator[Any]:
        """Each range's result, in order. Raises _ClusterError when the cluster cannot go on."""
        with _failing_over():
            n_threads = self._count_threads()
            executor = self._client.get_executor(pure=False)
            (arrays,) = self._client.scatter([parcel.arrays], broadcast=True, hash=False, timeout=_TIMEOUT_SECONDS)
        step = max(1, min(_MOST_BLOCKS_A_TASK, 4 * BLOCK_BYTES // result_bytes, len(ranges) // (4 * n_threads)))
        batches = [ranges[start : start + step] for start in range(0, len(ranges), step)]
        checked = time.monotonic()

        def submit(batch: Sequence[Rows]) -> Any:
            with _failing_over():
                return executor.submit(run_blocks, parcel.content, arrays, own_version(), batch)

        def watch() -> None:
            nonlocal checked
            waiting()
            if time.monotonic() > checked + _CHECK_SECONDS:
                with _failing_over():
                    self._count_threads()
                checked = time.monotonic()

        with closing(in_order(submit, batches, 2 * n_threads, watch)) as futures:
            for future in futures:
                with _failing_over():
                    results = future.result()
                yield from results

    def close(self) -> None:
        if self._client is not None:
            with suppress(OSError):
                self._client.close(timeout=_TIMEOUT_SECONDS)

    def _count_threads(self) -> int:
        """The threads of all workers. Raises ConnectionError if there are none to be reached."""
        with self._lock:
            if time.monotonic() < self._failed_at + _RETRY_SECONDS:
                raise ConnectionError("the scheduler did not answer a moment ago")
            try:
                if self._client is None or self._client.status == "closed":
                    from distributed import Client  # Importing it takes a second.

                    self._client = Client(self._address, timeout=_TIMEOUT_SECONDS, set_as_default=False)
                n_threads = sum(self._client.nthreads(callback_timeout=_TIMEOUT_SECONDS).values())
            except Exception as error:
                self._failed_at = time.monotonic()
                raise ConnectionError(f"the scheduler does not answer ({type(error).__name__})") from error
        if not n_threads:
            raise ConnectionError("the cluster has no workers")
        return n_threads


@dataclass(frozen=True)
class _ClusterWorkspace(Workspace):
    """Sends a pass to the cluster only where that can gain.

    One that fills an array stays here, since its rows take longer to send back than to compute. So does any that takes
    less time to run than to send, as judged by its first block, which always runs here.
    """

    cluster: Cluster = field(kw_only=True)

    def results(self, task: Task, ranges: Sequence[Rows], waiting: Callable[[], None]) -> Generator[Any, None, None]:
        parcel, done = Parcel(task, self.cluster.store_url), 0
        if not any(array.flags.writeable and ranges[-1][1] in array.shape for array in parcel.arrays):
            began = time.perf_counter()
            first = task.on(ranges[0])
            seconds, result_bytes, done = time.perf_counter() - began, len(pickle.dumps(first)), 1
            yield first
            if first is not None and _sending_seconds(parcel, len(ranges), result_bytes) < seconds * len(ranges):
                try:
                    for result in self.cluster.results(parcel, ranges[1:], result_bytes, waiting):
                        done += 1
                        yield result
                except _ClusterError as error:
                    logger.warning("Dask is passed over, and %d blocks run here: %s.", len(ranges) - done, error)
                CLUSTER_STAGES.labels("cluster" if done == len(ranges) else "server").inc()
        yield from super().results(task, ranges[done:], waiting)


def _sending_seconds(parcel: Parcel, n_blocks: int, result_bytes: int) -> float:
    """What a pass costs beside its work: a few trips to start it, its tasks, and the bytes that go each way."""
    n_bytes = sum(array.nbytes for array in parcel.arrays) + n_blocks * result_bytes
    return (4 + n_blocks / _MOST_BLOCKS_A_TASK) * _TASK_SECONDS + n_bytes / _SENT_BYTES_A_SECOND


@contextmanager
def _failing_over() -> Iterator[None]:
    """An error that is the block's own, not the cluster's, comes again when the server runs that block."""
    try:
        yield
    except Exception as error:
        raise _ClusterError(str(error) or type(error).__name__) from error
