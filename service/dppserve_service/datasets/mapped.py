"""The stored datasets that this process has open. Each use first checks that their files are still as they were."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from dppserve_service.base.errors import DamagedDataError, NotFoundError
from dppserve_service.base.waiting import leave_event_loop
from dppserve_service.datasets.changed import ChangedDataset
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.datasets.manifest import Manifest
from dppserve_service.datasets.part import read_part
from dppserve_service.disk.folder import Folder
from dppserve_service.disk.sealed import BrokenSealError

_MOST_OPEN = 256
_SWEEP_SECONDS = 1.0

_Stamp = tuple[int, int, int]


class _Open(NamedTuple):
    dataset: Dataset
    stamps: list[tuple[str, _Stamp]]


class MappedDatasets:
    """A part is checksummed once a process, and again if its file changes. Versions share their common parts."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._open: OrderedDict[str, _Open] = OrderedDict()
        self._parts: WeakValueDictionary[_Stamp, Dataset] = WeakValueDictionary()
        self._verifying: WeakValueDictionary[_Stamp, threading.Semaphore] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._sweep, name="unmap-deleted", daemon=True).start()

    def peek(self, dataset_id: str) -> Dataset | None:
        """The dataset if it is open and unchanged on disk: one `stat` a part."""
        try:
            dataset, stamps = self._open[dataset_id]
            for path, stamp in stamps:
                if _stamp(path) != stamp:
                    return None
            self._open.move_to_end(dataset_id)
        except (KeyError, OSError):
            return None
        return dataset

    def load(self, dataset_id: str) -> Dataset:
        """Open a dataset, in O(size of the parts that this process has not yet verified)."""
        leave_event_loop()
        with self._reading(dataset_id) as folder:
            paths = [folder / name for name in Manifest.read(folder).parts]
            stamps = [(str(path), _stamp(path)) for path in paths]
            dataset = self.assemble(dataset_id, [self.part(path) for path in paths])
        with self._lock:
            self._open[dataset_id] = _Open(dataset, stamps)
            while len(self._open) > _MOST_OPEN:
                self._open.popitem(last=False)
        return dataset

    def manifest(self, dataset_id: str) -> Manifest:
        """A dataset's manifest; its parts are not read."""
        with self._reading(dataset_id) as folder:
            return Manifest.read(folder)

    def part(self, path: Path, *, verify: bool = True) -> Dataset:
        """The part in a file, which is not read again while anything holds the result."""
        stamp = _stamp(path)
        with self._lock:
            turn = self._verifying.setdefault(stamp, threading.Semaphore())
        with turn:
            if (part := self._parts.get(stamp)) is None:
                self._parts[stamp] = part = read_part(path, verify=verify)
        if part.id != path.stem:
            raise BrokenSealError(f"{path.name} holds other data")
        return part

    def assemble(self, dataset_id: str, parts: list[Dataset]) -> Dataset:
        """The dataset that `parts` make."""
        if len(parts) > 1:
            return ChangedDataset(parts, dataset_id, self._folder.staging)
        return Dataset(parts[0].content, parts[0].index, dataset_id, parts)

    def forget(self, dataset_id: str) -> None:
        """Let go of a dataset; its files are unmapped when the last request that uses it ends."""
        with self._lock:
            self._open.pop(dataset_id, None)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._open.clear()

    def _sweep(self) -> None:
        """A mapped file keeps its disk space, so let go of what other processes have deleted."""
        while not self._closed.wait(_SWEEP_SECONDS):
            for dataset_id in list(self._open):
                if not os.access(f"{self._folder.datasets}/{dataset_id}", os.F_OK):
                    self.forget(dataset_id)

    @contextmanager
    def _reading(self, dataset_id: str) -> Iterator[Path]:
        folder = self._folder.datasets / dataset_id
        try:
            yield folder
        except (BrokenSealError, FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
            self.forget(dataset_id)
            if not folder.exists():
                raise no_such_dataset(dataset_id) from None
            cause = error if isinstance(error, BrokenSealError) else f"{Path(error.filename).name} is missing"
            raise DamagedDataError(
                f"Dataset {dataset_id} is damaged: {cause}. Upload it again, or restore it from a backup."
            ) from None


def no_such_dataset(dataset_id: str) -> NotFoundError:
    return NotFoundError(f"No dataset has the id {dataset_id}. GET /v1/datasets lists them.")


def _stamp(path: str | Path) -> _Stamp:
    status = os.stat(path)  # noqa: PTH116  Building a Path would double the cost of opening a dataset.
    return status.st_ino, status.st_size, status.st_mtime_ns
