"""A stored dataset's manifest, and the datasets that this process has mapped from their files."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from dppserve_service.base.errors import DamagedDataError, NotFoundError
from dppserve_service.base.waiting import leave_event_loop
from dppserve_service.datasets.changed import ChangedDataset
from dppserve_service.datasets.content import ATTRIBUTE, TAG, TARGET, Kind
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.datasets.part import read_part
from dppserve_service.datasets.rounded import RoundedCopy
from dppserve_service.disk.array_file import STORED_AT, mapping_of
from dppserve_service.disk.files import Stamp, is_unchanged, stamp_of
from dppserve_service.disk.folder import Folder
from dppserve_service.disk.sealed import BrokenSealError, seal, unseal

MANIFEST = "manifest.json"

_MOST_OPEN = 256
_SWEEP_SECONDS = 1.0


@dataclass(frozen=True)
class Manifest:
    """`parts` are file names: the base, then any layers of changes. Only a version made by a change has a `parent`.

    `encoding` and `reading` are the dataset's own.
    """

    id: str
    kind: Kind
    n_items: int
    dimension: int | None
    precision: str | None
    n_edges: int | None
    has_quality: bool
    attributes: list[str]
    tags: list[str]
    target_columns: list[str]
    size_bytes: int
    created_at: str
    parent: str | None
    parts: list[str]
    encoding: dict[str, Any] | None = None
    reading: dict[str, Any] | None = None

    @classmethod
    def of(cls, dataset: Dataset, parent: str | None) -> "Manifest":
        graph = dataset.kind == "graph"
        return cls(
            id=dataset.id,
            kind=dataset.kind,
            n_items=dataset.n_items,
            dimension=None if graph else dataset.dimension,
            precision=None if graph else dataset.dtype.name,
            n_edges=len(dataset.edges.sources) if graph else None,
            has_quality=dataset.has_quality,
            attributes=dataset.names(ATTRIBUTE),
            tags=dataset.names(TAG),
            target_columns=dataset.names(TARGET),
            size_bytes=sum({part.id: part.file_bytes for part in dataset.parts}.values()),
            created_at=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            parent=parent,
            parts=[f"{part.id}.part" for part in dataset.parts],
            encoding=dataset.encoding,
            reading=dataset.reading,
        )

    def sealed(self) -> bytes:
        """Without an encoding or a reading, this is what version 0.1 writes and reads."""
        unset = [name for name in ("encoding", "reading") if getattr(self, name) is None]
        return seal({name: value for name, value in vars(self).items() if name not in unset})


class MappedDatasets:
    """A part is checksummed once a process, and again if its file changes. Versions share their common parts."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._open: OrderedDict[str, tuple[Dataset, list[tuple[str, Stamp]]]] = OrderedDict()
        self._parts: WeakValueDictionary[Stamp, Dataset] = WeakValueDictionary()
        self._verifying: WeakValueDictionary[Stamp, threading.Semaphore] = WeakValueDictionary()
        self._used: set[str] = set()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._sweep, name="unmap-deleted", daemon=True).start()

    def peek(self, dataset_id: str) -> Dataset | None:
        """The dataset if it is open and unchanged on disk: one `stat` a part."""
        try:
            dataset, stamps = self._open[dataset_id]
            for path, stamp in stamps:
                if not is_unchanged(path, stamp):
                    return None
            self._open.move_to_end(dataset_id)
            self._used.add(dataset_id)
        except KeyError:
            return None
        return dataset

    def load(self, dataset_id: str) -> Dataset:
        """Open a dataset, in O(size of the parts that this process has not yet verified)."""
        leave_event_loop()
        manifest, parts, stamps = self.manifest(dataset_id), [], []
        with self._naming_damage(dataset_id) as folder:
            if self._folder.replica:
                self._folder.require_room(manifest.size_bytes)
            for path in [folder / name for name in manifest.parts]:
                self._folder.note_use(path)
                try:
                    self._folder.fetch(path)
                    parts.append(self.part(path))
                except BrokenSealError:
                    self._folder.fetch(path, again=True)
                    parts.append(self.part(path))
                if (mapping := mapping_of(next(iter(parts[-1].content.numbers.values())))) is not None:
                    STORED_AT[mapping] = path.resolve()
                stamps.append((str(path), stamp_of(path)))
        dataset = self.assemble(dataset_id, parts, manifest.reading)
        with self._lock:
            self._open[dataset_id] = dataset, stamps
            while len(self._open) > _MOST_OPEN:
                self._open.popitem(last=False)
        return dataset

    def manifest(self, dataset_id: str) -> Manifest:
        """A dataset's manifest; its parts are not read."""
        with self._naming_damage(dataset_id) as folder:
            manifest = Manifest(**unseal((folder / MANIFEST).read_bytes(), MANIFEST))
            if manifest.id != dataset_id:
                raise BrokenSealError(f"{MANIFEST} is that of another dataset")
            return manifest

    def part(self, path: Path, *, verify: bool = True) -> Dataset:
        """The part in a file, which is not read again while anything holds the result."""
        stamp = stamp_of(path)
        with self._lock:
            turn = self._verifying.setdefault(stamp, threading.Semaphore())
        with turn:
            if (part := self._parts.get(stamp)) is None:
                self._parts[stamp] = part = read_part(path, verify=verify)
                if part.kind == "features" and RoundedCopy.pays_for(part.n_items, part.dimension):
                    part.rounded = RoundedCopy(part.values, self._folder.staging)
        if part.id != path.stem:
            raise BrokenSealError(f"{path.name} holds other data")
        return part

    def assemble(self, dataset_id: str, parts: list[Dataset], reading: dict[str, Any] | None) -> Dataset:
        """The dataset that `parts` make."""
        if len(parts) > 1:
            dataset: Dataset = ChangedDataset(parts, dataset_id, self._folder.staging)
        else:
            dataset = Dataset(parts[0].content, parts[0].index, dataset_id, parts)
        dataset.reading = reading
        return dataset

    def forget(self, dataset_id: str) -> None:
        """Let go of a dataset; its files are unmapped when the last request that uses it ends."""
        with self._lock:
            self._open.pop(dataset_id, None)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._open.clear()

    def _sweep(self) -> None:
        """A mapped file keeps its disk space, so let go of what other processes have deleted or evicted."""
        while not self._closed.wait(_SWEEP_SECONDS):
            used, self._used = self._used, set()
            for dataset_id, (_, stamps) in list(self._open.items()):
                if not all(is_unchanged(*stamped) for stamped in stamps):
                    self.forget(dataset_id)
                for path, _ in stamps if dataset_id in used else ():
                    self._folder.note_use(Path(path))

    @contextmanager
    def _naming_damage(self, dataset_id: str) -> Iterator[Path]:
        folder = self._folder.root / "datasets" / dataset_id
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
