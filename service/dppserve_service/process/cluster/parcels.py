"""A task as the bytes that go to a worker. Large arrays stay in the data folder, and only their places travel."""

import io
import mmap
import os
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from dppserve.runtime.blocks import Task
from dppserve_service.disk.scratch import named_array

_SENT_WHOLE_BYTES = 64 << 10
# On these, one machine does not see another's writes to a mapped file, and whole pages overwrite each other.
_INCOHERENT = ("nfs", "cifs", "smb", "ceph", "fuse", "9p")


class NotSharedError(Exception):
    """A file is not shared well enough for a worker to use it. The message says why."""


class Place(NamedTuple):
    """Where an array lies in a file."""

    path: str
    inode: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    writable: bool


class Parcel(pickle.Pickler):
    """`content` is the pickled task. Keep the parcel while workers use it: it owns the copies made in `scratch`.

    An array that is not in a file arrives read-only, so that a block cannot write to a copy unnoticed.
    """

    def __init__(self, task: Task, data_dir: Path, scratch: Path) -> None:
        super().__init__(buffer := io.BytesIO(), protocol=5)
        self._scratch = scratch
        self._mappings = _mappings_below(data_dir)
        self._copies: list[NDArray[Any]] = []
        self.places: list[Place] = []
        self.dump(task)
        self.content = buffer.getvalue()
        if not is_coherent(data_dir):
            _require_read_only(self.places)
            for place in self.places:
                with Path(place.path).open("rb") as file:
                    os.fsync(file.fileno())

    def reducer_override(self, value: Any) -> Any:
        if hasattr(value, "py_func"):  # A compiled function goes by name, so that workers use their compiled cache.
            return value.__qualname__
        if not isinstance(value, np.ndarray):
            return NotImplemented
        place = self._place_of(value)
        if place is None and value.nbytes <= _SENT_WHOLE_BYTES:
            return _from_bytes, (value.tobytes(_order(value)), value.shape, value.dtype, _order(value))
        self.places.append(place or self._place_of_copy(value))
        return _from_file, (self.places[-1],)

    def _place_of(self, array: NDArray[Any]) -> Place | None:
        low, _ = byte_bounds(array)
        for start, stop, offset, path in self._mappings:
            if start <= low < stop and array.size:
                offset += array.ctypes.data - start
                inode = path.stat().st_ino
                return Place(str(path), inode, offset, array.shape, array.strides, array.dtype, array.flags.writeable)
        return None

    def _place_of_copy(self, array: NDArray[Any]) -> Place:
        flat = named_array(self._scratch, (array.size,), array.dtype)
        copy = flat.reshape(array.shape, order=_order(array))
        copy[...] = array
        self._copies.append(copy)
        self._mappings = _mappings_below(self._scratch) + self._mappings
        if (place := self._place_of(copy)) is None:
            raise NotSharedError("this system does not list its mapped files")
        return place._replace(writable=False)


def is_coherent(path: Path) -> bool:
    """Whether every process that maps the file at `path` sees the same bytes at once."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    nearest = sorted(mounts, key=lambda mount: len(mount.mountpoint))[-1:]
    return not any(mount.fstype.startswith(_INCOHERENT) for mount in nearest)


def _require_read_only(places: list[Place]) -> None:
    if any(place.writable for place in places):
        raise NotSharedError("the data folder's file system does not keep mapped files alike on every machine")


def _mappings_below(folder: Path) -> list[tuple[int, int, int, Path]]:
    """The first and last address, offset and path of each mapped file. The system's list follows renames."""
    found = []
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).split("\n"):
        if f" {folder}/" in line and not line.endswith(" (deleted)"):
            addresses, _, offset, _, _, path = line.split(maxsplit=5)
            start, stop = addresses.split("-")
            found.append((int(start, 16), int(stop, 16), int(offset, 16), Path(path)))
    return found


def _order(array: NDArray[Any]) -> Any:
    return "F" if np.isfortran(array) else "C"


def _from_bytes(content: bytes, shape: tuple[int, ...], dtype: np.dtype[Any], order: Any) -> NDArray[Any]:
    return np.frombuffer(content, dtype).reshape(shape, order=order)


def _from_file(place: Place) -> NDArray[Any]:
    path = Path(place.path)
    if place.writable and not is_coherent(path):
        _require_read_only([place])
    with path.open("r+b" if place.writable else "rb") as file:
        if os.fstat(file.fileno()).st_ino != place.inode:
            raise NotSharedError(f"{path} is another file on the worker")
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_WRITE if place.writable else mmap.ACCESS_READ)
    return np.ndarray(place.shape, place.dtype, mapping, place.offset, place.strides)
