"""A task as it travels to a Dask worker. A stored dataset does not travel: the worker reads it from the store."""

import io
import pickle
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dppserve.runtime import Rows, Task
from dppserve_service.base.settings import Settings
from dppserve_service.disk.array_file import STORED_AT, mapping_of, read_arrays
from dppserve_service.disk.files import Stamp, note_use, stamp_of
from dppserve_service.disk.sealed import hash_of

_opening = threading.Lock()


class Place(NamedTuple):
    """Where an array lies in a stored file. With `store_url`, the file's name is that of an object in the bucket."""

    path: Path
    store_url: str | None
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]


class Parcel(pickle.Pickler):
    """`content` is the pickled task, less the `arrays` that must be sent beside it.

    Every array arrives read-only: what a worker wrote would be lost, so its attempt fails instead.
    """

    def __init__(self, task: Task, store_url: str | None) -> None:
        super().__init__(buffer := io.BytesIO(), protocol=5)
        self._store_url = store_url
        self.arrays: list[NDArray[Any]] = []
        self.dump(task)
        self.content = buffer.getvalue()

    def reducer_override(self, value: Any) -> Any:
        # A compiled function goes by name, so that workers use their compiled cache.
        return value.__qualname__ if hasattr(value, "py_func") else NotImplemented

    def persistent_id(self, value: Any) -> Place | int | None:
        if not isinstance(value, np.ndarray):
            return None
        if value.size and (mapping := mapping_of(value)) is not None and mapping in STORED_AT:
            offset = value.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
            return Place(STORED_AT[mapping], self._store_url, offset, value.shape, value.strides, value.dtype)
        if not any(value is array for array in self.arrays):
            self.arrays.append(value)
        return next(number for number, array in enumerate(self.arrays) if value is array)


class _Unpacker(pickle.Unpickler):
    def __init__(self, content: bytes, arrays: list[NDArray[Any]]) -> None:
        super().__init__(io.BytesIO(content))
        self._arrays = arrays

    def persistent_load(self, found: Place | int) -> NDArray[Any]:
        if isinstance(found, int):
            (array := self._arrays[found].view()).flags.writeable = False
            return array
        path = found.path
        if found.store_url:
            with _opening:
                mirror = _mirror_of(found.store_url)
            note_use(path := mirror.objects.download(path.name))
            _verify(path, stamp_of(path))
        return np.ndarray(found.shape, found.dtype, np.memmap(path, np.uint8, "r"), found.offset, found.strides)


def run_blocks(content: bytes, arrays: list[NDArray[Any]], server_version: str, ranges: Sequence[Rows]) -> list[Any]:
    """The worker's side: the result of a parcel's task for each of `ranges`."""
    if server_version != own_version():
        raise RuntimeError(f"a worker has dppserve {own_version()}, and the server {server_version}")
    task = _Unpacker(content, arrays).load()
    return [task.on(rows) for rows in ranges]


@cache
def own_version() -> str:
    return version("dppserve")


@cache
def _mirror_of(store_url: str) -> Any:
    """A worker keeps what it downloads as a replica does: in its own data_dir, until that is evicted or deleted."""
    from dppserve_service.disk.mirror import Mirror  # It needs obstore, which is optional.

    folder = Settings().data_dir / hash_of(store_url)[:16]  # One cluster may work for several stores.
    return Mirror(Settings(data_dir=folder, store_url=store_url))


@lru_cache(maxsize=1024)
def _verify(path: Path, stamp: Stamp) -> None:
    read_arrays(np.memmap(path, np.uint8, "r"), path.name)
