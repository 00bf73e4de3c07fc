"""Sends blocks of rows to a Dask cluster. What it cannot do is done by the server's threads, with the same results.

A stored dataset does not travel with a task: the worker reads it from the store.
"""

import asyncio
import importlib.util
import io
import logging
import math
import pickle
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dppserve.errors import InvalidInputError
from dppserve.runtime import BLOCK_BYTES, Rows, Task, Workspace, in_order
from dppserve_service.base.metrics import CLUSTER_STAGES
from dppserve_service.base.settings import Settings
from dppserve_service.disk.array_file import STORED_AT, mapping_of, read_arrays
from dppserve_service.disk.files import Stamp, note_use, stamp_of
from dppserve_service.disk.sealed import hash_of

# A task costs as much as several blocks, so it carries many.
_TASK_SECONDS, _MOST_BLOCKS_A_TASK = 0.014, 32
_SENT_BYTES_A_SECOND = 1e8
_TIMEOUT_SECONDS, _RETRY_SECONDS, _CHECK_SECONDS = 3, 10, 2
_VERSION = version("dppserve")

logger = logging.getLogger("dppserve")
_opening = threading.Lock()
# The time that sending takes has been weighed already, by `_sending_seconds`.
warnings.filterwarnings("ignore", "Sending large graph")


class _ClusterError(Exception):
    """The rest of a pass has to run on the server."""


class Parcel(pickle.Pickler):
    """`content` is the pickled task, less the `arrays` that must be sent beside it."""

    def __init__(self, task: Task) -> None:
        super().__init__(buffer := io.BytesIO(), protocol=5)
        self.arrays: list[NDArray[Any]] = []
        self.dump(task)
        self.content = buffer.getvalue()

    def reducer_override(self, value: Any) -> Any:
        # A compiled function goes by name, so that workers use their compiled cache.
        return value.__qualname__ if hasattr(value, "py_func") else NotImplemented

    def persistent_id(self, value: Any) -> Any:
        """What stands for an array: where it lies in a stored file, or else its place among `arrays`."""
        if not isinstance(value, np.ndarray):
            return None
        if value.size and (mapping := mapping_of(value)) is not None and mapping in STORED_AT:
            offset = value.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
            return STORED_AT[mapping], offset, value.shape, value.strides, value.dtype
        if not any(value is array for array in self.arrays):
            self.arrays.append(value)
        return next(number for number, array in enumerate(self.arrays) if value is array)


class Cluster:
    """A server process's connection to the scheduler. It is made on first use, and again after it is lost."""

    def __init__(self, address: str, store_url: str | None) -> None:
        if importlib.util.find_spec("distributed") is None:
            raise InvalidInputError("dask_scheduler is set, but Dask is missing. Run pip install '.[dask]'.")
        self._address, self._store_url = address, store_url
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
            n_threads, client = self._count_threads(), self._client
            # As a task's result, which the scheduler can make again. Scattered data dies with its last holder.
            arrays = client.submit(list, parcel.arrays, pure=False)
        step = max(1, min(_MOST_BLOCKS_A_TASK, 4 * BLOCK_BYTES // result_bytes, len(ranges) // (4 * n_threads)))
        batches = [ranges[start : start + step] for start in range(0, len(ranges), step)]
        checked = time.monotonic()

        def submit(batch: Sequence[Rows]) -> Any:
            # Dask's own executor reports an error if a worker dies just after it has handed over a result.
            with _failing_over():
                sent = client.submit(_run_blocks, parcel.content, arrays, _VERSION, self._store_url, batch, pure=False)
                return asyncio.run_coroutine_threadsafe(_result_of(sent), client.loop.asyncio_loop)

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
        parcel, done = Parcel(task), 0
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


async def _result_of(future: Any) -> Any:
    return await future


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


def _run_blocks(
    content: bytes, arrays: list[NDArray[Any]], server_version: str, store_url: str | None, ranges: Sequence[Rows]
) -> list[Any]:
    """The worker's side: the result of a parcel's task for each of `ranges`."""
    if server_version != _VERSION:
        raise RuntimeError(f"a worker has dppserve {_VERSION}, and the server {server_version}")

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, found: Any) -> NDArray[Any]:
            if isinstance(found, int):  # What a worker wrote would be lost, so its attempt fails instead.
                (array := arrays[found].view()).flags.writeable = False
                return array
            path, offset, shape, strides, dtype = found
            if store_url:
                with _opening:
                    mirror = _mirror_of(store_url)
                note_use(path := mirror.objects.download(path.name))
                _verify(path, stamp_of(path))
            return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)

    task = Unpacker(io.BytesIO(content)).load()
    return [task.on(rows) for rows in ranges]


@cache
def _mirror_of(store_url: str) -> Any:
    """A worker keeps what it downloads as a replica does: in its own data_dir, until that is evicted or deleted."""
    from dppserve_service.disk.mirror import Mirror  # It needs obstore, which is optional.

    folder = Settings().data_dir / hash_of(store_url)[:16]  # One cluster may work for several stores.
    return Mirror(Settings(data_dir=folder, store_url=store_url))


@lru_cache(maxsize=1024)
def _verify(path: Path, stamp: Stamp) -> None:
    read_arrays(np.memmap(path, np.uint8, "r"), path.name)
