"""What a stored dataset is, and which files hold it."""

from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

from dppserve_service.datasets.content import ATTRIBUTE, TAG, TARGET, Kind
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.disk.folder import write_synced
from dppserve_service.disk.sealed import BrokenSealError, seal, unseal

_FILE = "manifest.json"


@dataclass(frozen=True)
class Manifest:
    """`parts` are file names: the base, then any layers of changes. Only a version made by a change has a `parent`."""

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

    @classmethod
    def of(cls, dataset: Dataset, parts: list[Path], parent: str | None) -> "Manifest":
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
            size_bytes=sum(part.stat().st_size for part in parts),
            created_at=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            parent=parent,
            parts=[part.name for part in parts],
        )

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """The manifest of the dataset in `folder`."""
        manifest = cls(**unseal((folder / _FILE).read_bytes(), _FILE))
        if manifest.id != folder.name:
            raise BrokenSealError(f"{_FILE} is that of another dataset")
        return manifest

    def write(self, folder: Path) -> None:
        write_synced(folder / _FILE, seal(asdict(self)))
