"""Working files, and arrays that live in them. The system can reclaim their pages, so the heap stays small."""

import errno
import math
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dppserve.runtime import BLOCK_BYTES
from dppserve_service.base.errors import StorageFullError

HEAP_BYTES = 128 << 20


@dataclass(frozen=True)
class Scratch:
    """A private folder to write a dataset in. `require_room(n_bytes)` refuses one that would be too large to keep."""

    folder: Path
    require_room: Callable[[int], None] = lambda n_bytes: None

    def unnamed_file(self) -> IO[bytes]:
        """A file that is gone once it is closed and no longer mapped."""
        return tempfile.TemporaryFile(dir=self.folder)


class HeapThenDisk:
    """One request's `allocate`: the heap, which is quicker, until HEAP_BYTES of it are in use, and then files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._on_heap: list[tuple[weakref.ref[NDArray[Any]], int]] = []

    def __call__(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = _size(shape, dtype)
        if size <= BLOCK_BYTES:
            return np.empty(shape, dtype)
        self._on_heap = [held for held in self._on_heap if held[0]() is not None]
        if size + sum(n_bytes for _, n_bytes in self._on_heap) > HEAP_BYTES:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                return np.ndarray(shape, dtype, _mapped(file, size, self._folder))
        array = np.empty(shape, dtype)
        self._on_heap.append((weakref.ref(array), size))
        return array


def spilled(blocks: Iterable[NDArray[Any]], folder: Path) -> NDArray[Any]:
    """The rows of one or more `blocks` as one read-only array, in a file that goes when the array does."""
    with tempfile.TemporaryFile(dir=folder) as file:
        for block in blocks:
            file.write(block.data)
        file.flush()
        return np.asarray(np.memmap(file, block.dtype, "r")).reshape(-1, *block.shape[1:])


def _size(shape: tuple[int, ...], dtype: DTypeLike) -> int:
    return math.prod(map(int, shape)) * np.dtype(dtype).itemsize


def _mapped(file: IO[bytes], size: int, folder: Path) -> mmap.mmap:
    """Takes the disk space now: running out of it during a write through the map would end the process."""
    try:
        if size > shutil.disk_usage(folder).free:
            raise OSError(errno.ENOSPC, "No space")
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.writelines(bytes(min(BLOCK_BYTES, size - start)) for start in range(0, size, BLOCK_BYTES))
            file.flush()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise StorageFullError(
            f"This needs {size:,} bytes of working space in the data folder, and its disk has too little free. "
            "Delete datasets, add space or ask for less."
        ) from None
    return mmap.mmap(file.fileno(), size)
